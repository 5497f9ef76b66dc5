#include "core/cpu/interrupt.h"
#include "core/cpu/memory.h"
#include "matmul/panels.h"

namespace pycsx {

template <typename T>
void matmul(const MatmulParams<T>& params, const LaunchContext& context) {
  // A task's rows of `left` stay in the L2 cache, and each panel in the L1 cache.
  constexpr int64_t kInner = 32768 / (kPanelVectors * kVectorBytes) * 2, kRows = 40 * kBlockRows;
  constexpr int64_t kColumns = 4 * kPanelWidth<T>;
  const int64_t row_tile_count = ceil_div(params.rows, kRows),
                column_tile_count = ceil_div(params.columns, kColumns);
  const int64_t inner_block_size = ceil_div(params.inner, ceil_div(params.inner, kInner));
  const int64_t multiply_count = params.rows * params.inner * params.columns;
  const int worker_count =
      min_i64(min_i64(context.thread_count, row_tile_count * column_tile_count),
              1 + multiply_count / 500'000);
  prefer_huge_pages(params.out, params.rows * params.columns * sizeof(T));
  const Scratch scratch(worker_count * kInner * kPanelWidth<T> * sizeof(T));
  std::atomic<int64_t> next{0};
  Interruptible(context).run(worker_count, [&](int worker) {
    T* panel = scratch.as<T>() + worker * kInner * kPanelWidth<T>;
    for (int64_t task;
         (task = next++) < row_tile_count * column_tile_count && !Interruptible::is_stopped();) {
      const int64_t first_row = task / column_tile_count * kRows,
                    rows = min_i64(kRows, params.rows - first_row);
      const int64_t first = task % column_tile_count * kColumns,
                    end = min_i64(params.columns, first + kColumns);
      for (int64_t k = 0; k < params.inner; k += inner_block_size) {
        const Span inner{k, min_i64(params.inner, k + inner_block_size)};
        for (int64_t column = first; column < end; column += kPanelWidth<T>) {
          pack_panel(params, inner, column, panel);
          multiply_panel(params.left + first_row * params.inner + k, params.inner, rows, panel,
                         inner.size(), params.out + first_row * params.columns + column,
                         params.columns, min_i64(kPanelWidth<T>, end - column), k > 0);
        }
      }
    }
  });
}

template void matmul(const MatmulParams<float>&, const LaunchContext&);
template void matmul(const MatmulParams<double>&, const LaunchContext&);

}  // namespace pycsx
