#include "core/cpu/memory.h"
#include "group_lasso/descent.h"
#include "group_lasso/splitting.h"

namespace pycsx {

namespace {

// Calls solve(worker, get_next_signal) on each worker. That function returns -1 after the last.
template <typename F>
void distribute_signals(int64_t batch, int worker_count, const LaunchContext& context, F&& solve) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> is_out_of_memory{false};
  Interruptible(context).run(worker_count, [&](int worker) {
    try {
      solve(worker, [&] {
        const int64_t signal = next++;
        return signal < batch && !SimdTeam::is_stopped() ? signal : -1;
      });
    } catch (const std::bad_alloc&) {  // an exception must not leave an OpenMP region
      is_out_of_memory = true;
    }
  });
  if (is_out_of_memory) throw std::bad_alloc();
}

template <typename T>
void run_descent(const GroupLassoParams<T>& params, int worker_count,
                 const LaunchContext& context) {
  const int64_t scratch_size = BlockDescent::get_scratch_size(params);
  const Scratch scratch(worker_count * scratch_size * sizeof(float));
  distribute_signals(params.batch, worker_count, context, [&](int worker, auto get_next_signal) {
    GroupLassoProblem problem(params, std::is_same_v<T, float>);
    BlockDescent descent(problem, scratch.as<float>() + worker * scratch_size);
    for (int64_t signal; (signal = get_next_signal()) >= 0;) {
      const bool is_finite = problem.load_signal(params, signal);
      params.iterations[signal] = is_finite ? descent.run() : 0;
      problem.store_result(params, signal, is_finite);
    }
  });
}

template <typename T>
void run_splitting(const GroupLassoParams<T>& params, int worker_count,
                   const LaunchContext& context) {
  const GroupLassoProblem prototype(params, std::is_same_v<T, float>);
  const SplittingMatrix matrix(prototype);
  distribute_signals(params.batch, worker_count, context, [&](int, auto get_next_signal) {
    Splitting splitting(prototype, matrix, ceil_div(params.batch, worker_count));
    splitting.run(
        [&](Splitting::Slot& slot) {
          if ((slot.signal = get_next_signal()) < 0) return false;
          slot.problem.load_signal(params, slot.signal);
          slot.iterations = params.iterations + slot.signal;
          return true;
        },
        [&](const Splitting::Slot& slot) { slot.problem.store_result(params, slot.signal, true); });
  });
}

}  // namespace

template <typename T>
void group_lasso(const GroupLassoParams<T>& params, const LaunchContext& context) {
  const auto run = params.row_powers ? run_splitting<T> : run_descent<T>;
  run(params, min_i64(context.thread_count, params.batch), context);
}

template void group_lasso(const GroupLassoParams<float>&, const LaunchContext&);
template void group_lasso(const GroupLassoParams<double>&, const LaunchContext&);

}  // namespace pycsx
