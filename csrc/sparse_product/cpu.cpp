// Signals are interleaved in groups that fill 16 bytes, so one pass over the matrix serves a group
// at the cost of one signal. Each signal's sums have the same order in any group.
#include <algorithm>

#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "sparse_product/params.h"

namespace pycsx {
namespace {

template <typename T>
struct SignalGroup {
  typedef T Type __attribute__((vector_size(16)));
};

template <typename T, typename V>
void gather_rows(const SparseProductParams<T> params, Span rows, const V* x, V* out) {
  constexpr int kChainCount = 4;  // hides the latency of the additions
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    V sums[kChainCount] = {};
    int64_t k = params.row_offsets[row], end = params.row_offsets[row + 1];
    for (; k + kChainCount <= end; k += kChainCount) {
      PYCSX_UNROLL
      for (int j = 0; j < kChainCount; ++j)
        sums[j] += params.values[k + j] * x[params.column_indices[k + j]];
    }
    for (; k < end; ++k) sums[0] += params.values[k] * x[params.column_indices[k]];
    out[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

template <typename T, typename V>
void scatter_rows(const SparseProductParams<T> params, Span rows, const V* x, V* out) {
  std::fill_n(out, params.columns, V{});
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const V factor = x[row];
    const int64_t end = params.row_offsets[row + 1];
#pragma GCC unroll 4
    for (int64_t k = params.row_offsets[row]; k < end; ++k)
      out[params.column_indices[k]] += params.values[k] * factor;
  }
}

// In the transposed product each worker has its own output, and the outputs are summed.
template <typename V, typename T>
void multiply_group(const SparseProductParams<T>& params, int64_t first, int thread_count) {
  constexpr int kSize = sizeof(V) / sizeof(T);
  const int count = min_i64(kSize, params.batch - first);
  const int64_t input_size = params.transposed ? params.rows : params.columns;
  const int64_t output_size = params.transposed ? params.columns : params.rows;
  const int part_count = params.transposed ? thread_count : 1;
  const Scratch scratch((input_size + part_count * output_size) * sizeof(V));
  V *x = scratch.as<V>(), *out = x + input_size;
  std::fill_n(x, input_size, V{});
  for (int s = 0; s < count; ++s) {
    for (int64_t i = 0; i < input_size; ++i)
      reinterpret_cast<T*>(x)[i * kSize + s] = params.x[(first + s) * input_size + i];
  }
  run_workers(thread_count, [&](int worker) {
    const Span rows = get_worker_range(params.rows, worker, thread_count);
    if (params.transposed) return scatter_rows(params, rows, x, out + worker * output_size);
    gather_rows(params, rows, x, out);
  });
  for (int part = 1; part < part_count; ++part) {
    for (int64_t i = 0; i < output_size; ++i) out[i] += out[part * output_size + i];
  }
  for (int s = 0; s < count; ++s) {
    for (int64_t i = 0; i < output_size; ++i)
      params.out[(first + s) * output_size + i] = reinterpret_cast<T*>(out)[i * kSize + s];
  }
}

}  // namespace

template <typename T>
void sparse_product(const SparseProductParams<T>& params, const LaunchContext& context) {
  using Group = typename SignalGroup<T>::Type;
  const int64_t entry_count = params.row_offsets[params.rows];
  const int thread_count = min_i64(select_thread_count(context, entry_count * sizeof(T)),
                                   1 + entry_count / (4 * params.columns));
  if (params.batch == 1 && params.transposed) return multiply_group<T>(params, 0, thread_count);
  for (int64_t first = 0; first < params.batch; first += sizeof(Group) / sizeof(T))
    multiply_group<Group>(params, first, thread_count);
}

template void sparse_product(const SparseProductParams<float>&, const LaunchContext&);
template void sparse_product(const SparseProductParams<double>&, const LaunchContext&);

}  // namespace pycsx
