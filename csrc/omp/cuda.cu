// Each warp solves one signal at a time.
#include "core/cuda/warp_team.cuh"
#include "omp/pursuit.h"

namespace pycsx {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;     // more would spill registers
constexpr int64_t kMaxWorkspaceSize = 1 << 21;  // doubles per multiprocessor

struct OmpTeam : WarpTeam {
  // `column` and `products` are workspaces of m and n values.
  template <typename T>
  static PYCSX_DEVICE void compute_gram_row(const OmpParams<T>& params, int j, T* row,
                                            double* column, double* products) {
    for_each(params.m, [=, source = params.columns + j * int64_t(params.m)](int i) {
      column[i] = source[i];
    });
    multiply_rows(params.columns, params.n, params.m, column, products);
    for_each(params.n, [=](int i) { row[i] = products[i]; });
  }

  template <typename Row, typename Store>
  static PYCSX_DEVICE void multiply_selected_rows(int rows, Row row, int length,
                                                  const double* vector, Store store) {
    for (int k = 0; k < rows; ++k) {
      const double product =
          reduce_sum(length, [=, values = row(k)](int i) { return values[i] * vector[i]; });
      run_once([&] { store(k, product); });
    }
  }
};

// The `Projections` of omp/pursuit.h: the correlations, and then the rows.
template <typename T>
struct WarpProjections {
  T* correlations;
  int n;
  int64_t pitch;

  PYCSX_DEVICE void reset(const T* source, double scale) const {
    OmpTeam::for_each(n, [=, out = correlations](int j) { out[j] = source[j] * scale; });
  }

  PYCSX_DEVICE T get_correlation(int column) const { return correlations[column]; }

  // Returns the first index of the largest magnitude.
  PYCSX_DEVICE int find_best_column() const {
    T peak = 0;
    int index = 0;
    OmpTeam::gather(
        n, [values = correlations](int i) { return T(fabs(values[i])); },
        [&](int i, T magnitude) {
          if (magnitude > peak) peak = magnitude, index = i;
        });
    const bool has_peak = peak == warp_max(peak);
    return n - int(warp_max(has_peak ? double(n - index) : 0.0));
  }

  // Copies the first `count` entries of a column to `out`, and returns their squared norm.
  PYCSX_DEVICE T copy_column(int column, int count, T* out) const {
    OmpTeam::for_each(count, [=, source = correlations + pitch + column, stride = pitch](int k) {
      out[k] = source[k * stride];
    });
    return OmpTeam::reduce_sum(count, [=](int k) { return out[k] * out[k]; });
  }

  PYCSX_DEVICE void append_row(const NewRow<T> row) const {
    T *gradient = correlations, *rows = correlations + pitch, *out = rows + row.index * pitch;
    OmpTeam::gather(
        n,
        [=, stride = pitch](int j) {
          T total = 0;
          for (int k = 0; k < row.index; ++k) total += rows[k * stride + j] * row.factors[k];
          return (row.gram_row[j] - total) * row.inverse_pivot;
        },
        [=](int j, T value) { out[j] = value, gradient[j] -= row.coordinate * value; });
  }
};

PYCSX_INLINE int64_t get_row_pitch(int n) { return round_up(n, 16); }

// Returns the number of doubles in one warp's workspace.
PYCSX_INLINE int64_t get_worker_size(const OmpLayout& layout, int n, int max_nonzero_count) {
  return layout.total + (max_nonzero_count + 1) * get_row_pitch(n);
}

int64_t count_workers(int64_t batch, int64_t worker_size, const DeviceGuard& device) {
  const int64_t per_multiprocessor =
      kBlocksPerMultiprocessor * OmpTeam::kThreadsPerBlock / kWarpSize;
  const int64_t count = device.multiprocessor_count();
  return max_i64(1, min_i64(min_i64(batch, per_multiprocessor * count),
                            kMaxWorkspaceSize * count / worker_size));
}

template <typename T>
__global__ void __launch_bounds__(OmpTeam::kThreadsPerBlock, kBlocksPerMultiprocessor)
    omp_kernel(const __grid_constant__ OmpParams<T> params,
               const __grid_constant__ OmpLayout layout, int64_t worker_count) {
  const int64_t worker = OmpTeam::get_team_index();
  if (worker >= worker_count) return;
  double* memory =
      params.workspace + worker * get_worker_size(layout, params.n, params.max_nonzero_count);
  WarpProjections<T> projections{reinterpret_cast<T*>(memory + layout.total), params.n,
                                 get_row_pitch(params.n)};
  Pursuit<T, OmpTeam, WarpProjections<T>> pursuit(params, layout, memory, projections);
  for (int64_t signal = worker; signal < params.batch; signal += worker_count)
    pursuit.solve_signal(signal);
}

}  // namespace

int64_t get_omp_workspace_size(const OmpWorkspaceParams& params, const LaunchContext& context) {
  const OmpLayout layout(params.m, params.n, params.max_nonzero_count);
  const int64_t worker_size = get_worker_size(layout, params.n, params.max_nonzero_count);
  return count_workers(params.batch, worker_size, DeviceGuard(context)) * worker_size;
}

template <typename T>
void omp(const OmpParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  const OmpLayout layout(params.m, params.n, params.max_nonzero_count);
  const int64_t worker_count = count_workers(
      params.batch, get_worker_size(layout, params.n, params.max_nonzero_count), device);
  device.launch(omp_kernel<T>, OmpTeam::make_grid(worker_count), params, layout, worker_count);
}

template void omp(const OmpParams<float>&, const LaunchContext&);
template void omp(const OmpParams<double>&, const LaunchContext&);

}  // namespace pycsx
