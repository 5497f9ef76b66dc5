#include <algorithm>
#include <vector>

#include "core/cpu/memory.h"
#include "core/cpu/team.h"
#include "lasso/cholesky.h"
#include "lasso/params.h"

namespace pycsx {
namespace {

// The least squared sine of the angle between a column and the span of the previous ones.
constexpr double kMinPivot = 1e-8;

// One worker's arrays, for supports of up to `capacity` columns.
struct SupportLayout {
  int64_t pitch, inverse_diagonal, inverse_norms, values, indices, columns, total;

  SupportLayout(const SupportSolveParams& params, int capacity)
      : pitch(align_up<double>(capacity) | kPadding<double>) {
    OffsetAllocator offsets{kPadding<double>, capacity * pitch};  // the factor comes first
    for (int64_t* offset : {&inverse_diagonal, &inverse_norms, &values, &indices})
      *offset = offsets.allocate(pitch);
    columns = offsets.allocate(params.gram ? 0 : int64_t(capacity) * params.m);
    total = offsets.total;
  }
};

// Returns whether the support's columns are linearly independent.
bool solve_on_support(const SupportSolveParams& params, int64_t signal, const SupportLayout& layout,
                      double* memory) {
  const int64_t m = params.m, n = params.n;
  int* support = reinterpret_cast<int*>(memory + layout.indices);
  double *inverse_norms = memory + layout.inverse_norms, *values = memory + layout.values;
  const int size = SimdTeam::select_indices(params.x + signal * n, n, 0, support, layout.pitch);
  const Cholesky<SimdTeam> factor(memory, layout.pitch, memory + layout.inverse_diagonal);
  for (int k = 0; k < size; ++k) std::fill(factor.row(k), factor.row(k + 1), 0);
  if (params.gram) {
    for (int k = 0; k < size; ++k) {
      for (int i = k; i < size; ++i) factor.row(k)[i] = params.gram[support[k] * n + support[i]];
    }
  } else {
    double* columns = memory + layout.columns;
    for (int64_t i = 0; i < m; ++i) {
      for (int k = 0; k < size; ++k) columns[k * m + i] = params.matrix[i * n + support[k]];
    }
    SimdTeam::compute_lower_gram(
        0, size, [=](int k) { return columns + k * m; }, m,
        [&](int i, int k, double product) { factor.row(k)[i] = product; });
  }
  for (int k = 0; k < size; ++k) inverse_norms[k] = 1 / std::sqrt(factor.row(k)[k]);
  for (int k = 0; k < size; ++k) {
    SimdTeam::for_each(size - k, [=, row = factor.row(k) + k, scale = inverse_norms[k]](int i) {
      row[i] *= scale * inverse_norms[k + i];
    });
  }
  factor.extend(0, size, values);
  for (int k = 0; k < size; ++k) {
    const double inverse_pivot = memory[layout.inverse_diagonal + k];
    if (!(inverse_pivot * inverse_pivot * kMinPivot < 1)) return false;
    values[k] = params.b[signal * n + support[k]] * inverse_norms[k];
  }
  factor.solve(values, size);
  std::fill_n(params.out + signal * n, n, 0);
  for (int k = 0; k < size; ++k) params.out[signal * n + support[k]] = values[k] * inverse_norms[k];
  return true;
}

}  // namespace

bool solve_on_supports(const SupportSolveParams& params, const LaunchContext& context) {
  int64_t capacity = 0;
  for (const double* x = params.x; x < params.x + params.batch * params.n; x += params.n) {
    const auto is_nonzero = [=](int j) { return int64_t(x[j] != 0); };
    capacity = max_i64(capacity, SimdTeam::reduce_sum(params.n, is_nonzero));
  }
  if (capacity > params.m) return false;
  const SupportLayout layout(params, capacity);
  const int worker_count = std::clamp<int64_t>(params.batch, 1, context.thread_count);
  const Scratch scratch(worker_count * layout.total * sizeof(double));
  std::atomic<int64_t> next{0};
  std::atomic<bool> is_regular{true};
  Interruptible(context).run(worker_count, [&](int worker) {
    double* memory = scratch.as<double>() + worker * layout.total;
    for (int64_t signal; (signal = next++) < params.batch && !SimdTeam::is_stopped();) {
      if (!solve_on_support(params, signal, layout, memory)) is_regular = false;
    }
  });
  return is_regular;
}

}  // namespace pycsx
