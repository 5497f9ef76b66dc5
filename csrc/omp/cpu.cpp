#include "core/cpu/memory.h"
#include "core/cpu/team.h"
#include "matmul/matvec.h"
#include "omp/cpu_projections.h"

namespace pycsx {
namespace {

struct OmpTeam : SimdTeam {
  template <typename T>
  static void compute_gram_row(const OmpParams<T>& params, int j, T* row, double*, double*) {
    multiply_vector(params.columns, params.n, params.m, params.columns + j * int64_t(params.m), row,
                    1);
  }
};

}  // namespace

int64_t get_omp_workspace_size(const OmpWorkspaceParams&, const LaunchContext&) { return 0; }

template <typename T>
void omp(const OmpParams<T>& params, const LaunchContext& context) {
  const OmpLayout layout(params.m, params.n, params.max_nonzero_count);
  const int worker_count = min_i64(context.thread_count, params.batch);
  const int64_t worker_size =
      layout.total + round_up(CpuProjections<T>::get_size(params) * sizeof(T) / sizeof(double), 16);
  const int64_t chunk_size = ceil_div(params.batch, 32 * worker_count);
  const Scratch scratch(worker_count * worker_size * sizeof(double));
  prefer_huge_pages(params.x, params.batch * params.n * sizeof(T));
  std::atomic<int64_t> next{0};
  Interruptible(context).run(worker_count, [&](int worker) {
    double* memory = scratch.as<double>() + worker * worker_size;
    CpuProjections<T> projections(params, reinterpret_cast<T*>(memory + layout.total));
    Pursuit<T, OmpTeam, CpuProjections<T>> pursuit(params, layout, memory, projections);
    for (int64_t first; (first = next.fetch_add(chunk_size)) < params.batch;) {
      const int64_t end = min_i64(params.batch, first + chunk_size);
      for (int64_t signal = first; signal < end && !SimdTeam::is_stopped(); ++signal)
        pursuit.solve_signal(signal);
    }
  });
}

template void omp(const OmpParams<float>&, const LaunchContext&);
template void omp(const OmpParams<double>&, const LaunchContext&);

}  // namespace pycsx
