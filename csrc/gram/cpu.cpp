// Multiplies the lower triangle and mirrors it, as BLAS's syrk does. torch does not expose syrk.
#include <algorithm>

#include "core/cpu/interrupt.h"
#include "core/cpu/memory.h"
#include "gram/params.h"
#include "matmul/panels.h"

namespace pycsx {
namespace {

// A tile's rows stay in the L2 cache. Tiles begin on panel boundaries, so no two write one entry.
template <typename T>
constexpr int64_t kTileRows = std::max(16 * kBlockRows, 3 * kPanelWidth<T>);

// Adds the terms `inner` to the entries of `rows` that are on or below the diagonal.
template <typename T>
void multiply_tile(const GramParams<T>& params, Span rows, Span inner, const T* panels, T* left,
                   int64_t left_pitch) {
  const int64_t count = params.count;
  // The panels hold the same vectors, and are in the cache whatever the layout of the source.
  for (int64_t r = rows.begin; r < rows.end; r += kPanelWidth<T>) {
    transpose_matrix(panels + r * inner.size(), kPanelWidth<T>,
                     left + (r - rows.begin) * left_pitch, left_pitch, inner.size(),
                     min_i64(kPanelWidth<T>, rows.end - r));
  }
  for (int64_t column = 0; column < rows.end; column += kPanelWidth<T>) {
    const int64_t width = min_i64(kPanelWidth<T>, count - column);
    for_each_block<kBlockRows>(max_i64(rows.begin, column), rows.end, [&](auto height, int64_t r) {
      T* out = params.out + r * count + column;
      for (int i = 0; i < height; ++i) __builtin_prefetch(out + i * count + width - 1, 1);
      multiply_block<height>(left + (r - rows.begin) * left_pitch, left_pitch,
                             panels + column * inner.size(), inner.size(), out, count, width,
                             inner.begin > 0);
    });
  }
}

// Copies the entries of `rows` that are below the diagonal to their transposed positions.
template <typename T>
void mirror_tile(T* out, int64_t count, Span rows) {
  transpose_matrix(out + rows.begin * count, count, out + rows.begin, count, rows.size(),
                   rows.begin);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    for (int64_t c = rows.begin; c < r; ++c) out[c * count + r] = out[r * count + c];
  }
}

}  // namespace

template <typename T>
void gram(const GramParams<T>& params, const LaunchContext& context) {
  // An odd number of cache lines per row keeps the rows of a block in different cache sets.
  constexpr int64_t kMaxInnerSize = 2048 / sizeof(T), kLeftPitch = kMaxInnerSize + 64 / sizeof(T);
  const int64_t count = params.count, length = params.length;
  const int64_t tile_count = ceil_div(count, kTileRows<T>),
                panel_count = ceil_div(count, kPanelWidth<T>),
                inner_size = ceil_div(length, ceil_div(length, kMaxInnerSize));
  const int worker_count = min_i64(min_i64(context.thread_count, tile_count),
                                   1 + count * count * inner_size / 1'000'000);
  const int64_t left_size = kTileRows<T> * kLeftPitch;
  const Scratch scratch((worker_count * left_size + panel_count * kPanelWidth<T> * inner_size) *
                        sizeof(T));
  T* panels = scratch.as<T>() + worker_count * left_size;
  prefer_huge_pages(params.out, count * count * sizeof(T));
  Interruptible interruptible(context);
  for (int64_t k = 0; k < length; k += inner_size) {
    const Span inner{k, min_i64(length, k + inner_size)};
    const MatmulParams<T> factors{nullptr, params.vectors,       nullptr, 0, length,
                                  count,   !params.is_transposed};
    // Packing a transposed source reads a part of each row, so it follows a few rows at a time.
    const int64_t block_size = params.is_transposed ? 16 : inner_size;
    parallel_for_ranges(worker_count, panel_count, [&](Span range, int) {
      for (int64_t begin = inner.begin; begin < inner.end; begin += block_size) {
        const Span block{begin, min_i64(inner.end, begin + block_size)};
        for (int64_t panel = range.begin; panel < range.end; ++panel) {
          pack_panel(factors, block, panel * kPanelWidth<T>,
                     panels + (panel * inner.size() + begin - inner.begin) * kPanelWidth<T>);
        }
      }
    });
    std::atomic<int64_t> remaining{tile_count};  // the last tile is the widest, so it starts first
    interruptible.run(worker_count, [&](int worker) {
      for (int64_t tile; (tile = --remaining) >= 0 && !Interruptible::is_stopped();) {
        const Span rows{tile * kTileRows<T>, min_i64(count, (tile + 1) * kTileRows<T>)};
        multiply_tile(params, rows, inner, panels, scratch.as<T>() + worker * left_size,
                      kLeftPitch);
        if (inner.end == length) mirror_tile(params.out, count, rows);
      }
    });
  }
}

template void gram(const GramParams<float>&, const LaunchContext&);
template void gram(const GramParams<double>&, const LaunchContext&);

}  // namespace pycsx
