#pragma once

#include "lasso/schedules.h"

namespace pycsx {

template <bool kIsSearch, typename Problem>
PYCSX_TEAM void solve_signal(Problem& problem, int64_t signal) {
  using Schedule = std::conditional_t<kIsSearch, SearchSchedule<Problem>, PathSchedule<Problem>>;
  const auto& params = problem.params;
  if (!problem.load_signal(signal)) {
    for (int64_t step = 0; step < params.path_length; ++step)
      problem.store_nan(step * params.batch + signal);
    if (kIsSearch) Problem::Team::run_once([&] { params.lam[signal] = 0; });
    return;
  }
  // The solver has one call site, because CUDA inlines it.
  LassoSolver<Problem> solver(problem);
  Schedule schedule(problem, signal);
  do {
    solver.solve(schedule.forces_newton_step());
  } while (schedule.advance(solver));
}

}  // namespace pycsx
