#include <optional>

#include "core/cpu/memory.h"
#include "core/cpu/team.h"
#include "lasso/cpu_matrix.h"
#include "lasso/solve.h"

namespace pycsx {

int64_t get_lasso_workspace_size(const LassoWorkspaceParams&, const LaunchContext&) { return 0; }

template <typename T>
void lasso(const LassoParams<T>& params, const LaunchContext& context) {
  const LassoLayout layout(params.get_row_count(), params.n);
  const int worker_count = min_i64(context.thread_count, params.batch);
  const int pass_thread_count = worker_count == 1 ? context.thread_count : 1;
  const int64_t worker_size =
      layout.total + CpuMatrix<T>::get_scratch_size(params, layout, pass_thread_count);
  const Scratch scratch(worker_count * worker_size * sizeof(double));
  if (!params.gram)
    prefer_huge_pages(scratch.as<double>(), worker_count * worker_size * sizeof(double));
  std::optional<QuantizedColumns> quantized;
  if (benefits_from_screening(params)) quantized.emplace(params, context);
  std::vector<CpuMatrix<T>> matrices;
  matrices.reserve(worker_count);
  for (int worker = 0; worker < worker_count; ++worker) {
    matrices.emplace_back(params, scratch.as<double>() + worker * worker_size + layout.total,
                          quantized ? &*quantized : nullptr, pass_thread_count);
  }
  if constexpr (sizeof(T) == 8) {
    if (params.means) matrices[0].compute_means();
  }
  std::atomic<int64_t> next{0};
  Interruptible(context).run(worker_count, [&](int worker) {
    LassoProblem<T, SimdTeam, CpuMatrix<T>> problem(
        params, layout, scratch.as<double>() + worker * worker_size, &matrices[worker]);
    for (int64_t signal; (signal = next++) < params.batch && !SimdTeam::is_stopped();) {
      if (params.lam_rule == LamRule::kGiven) {
        solve_signal<false>(problem, signal);
      } else {
        solve_signal<true>(problem, signal);
      }
    }
  });
}

template void lasso(const LassoParams<float>&, const LaunchContext&);
template void lasso(const LassoParams<double>&, const LaunchContext&);

}  // namespace pycsx
