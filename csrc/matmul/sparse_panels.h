// Products whose left factor has many zeros, which are skipped.
//
// A multiply-add then needs a load from the right factor, so the product reaches the peak rate only
// from the L1 cache. All rows of the left factor share a block of 64 rows of one panel.
#pragma once

#include "core/cpu/simd.h"

namespace pycsx {

inline constexpr int kSparsePanelVectors = kVectorBytes == 64 ? 4 : 8, kMaskBits = 64;

template <typename T>
inline constexpr int kSparsePanelWidth = kSparsePanelVectors * kLanes<T>;

// Packs the columns of a row-major matrix from `first` on, zero-padding the last panel.
template <typename T>
void pack_sparse_panel(const T* matrix, int64_t rows, int64_t columns, int64_t first, T* panel) {
  for (int64_t k = 0; k < rows; ++k, matrix += columns) {
    for (int v = 0; v < kSparsePanelVectors; ++v, panel += kLanes<T>)
      store(panel, load_masked(matrix, first + v * kLanes<T>, {0, columns}));
  }
}

// Writes left @ right to `out`, or adds it if `accumulates`. The rows of `left` and `out` are
// `pitch` apart, and those of `out` are written up to the end of the last panel. `masks` is a
// workspace of rows * ceil(inner / kMaskBits) words.
template <typename T>
void multiply_sparse(const T* left, const T* panels, T* out, int64_t pitch, int rows, int inner,
                     int columns, bool accumulates, uint64_t* masks) {
  constexpr int kWidth = kSparsePanelWidth<T>, kLineSize = 64 / sizeof(T);
  for (int r = 0; r < rows; ++r) {
    for (int first = 0; first < inner; first += kMaskBits) {
      uint64_t bits = 0;
      PYCSX_UNROLL
      for (int offset = 0; offset < kMaskBits; offset += kLanes<T>) {
        const Vec<T> values = load_masked(left + r * pitch, first + offset, {0, inner});
        bits |= mask_lanes_above(absolute(values), T(0)) << offset;
      }
      masks[first / kMaskBits * int64_t(rows) + r] = bits;
    }
  }
  for (int column = 0; column < columns; column += kWidth) {
    const uint64_t* mask = masks;
    for (int first = 0; first < inner; first += kMaskBits) {
      const T* block = panels + int64_t(column) * inner + int64_t(first) * kWidth;
      for (int r = 0; r < rows; ++r) {
        const T* factors = left + r * pitch + first;
        T* destination = out + r * pitch + column;
        // Each row fetches its share of the next block, and the factors of the next row.
        PYCSX_UNROLL
        for (int i = 0; i < 2 * kWidth; i += kLineSize)
          __builtin_prefetch(block + (kMaskBits + 2 * (r % (kMaskBits / 2))) * kWidth + i, 0, 2);
        PYCSX_UNROLL
        for (int i = 0; i < kMaskBits; i += kLineSize) __builtin_prefetch(factors + pitch + i);
        Vec<T> sums[kSparsePanelVectors] = {};
        for (uint64_t bits = *mask++; bits; bits &= bits - 1) {
          const unsigned k = __builtin_ctzll(bits);
          const Vec<T> factor = splat(factors[k]);
          const T* values = block + k * kWidth;
          PYCSX_UNROLL
          for (int v = 0; v < kSparsePanelVectors; ++v)
            sums[v] += load(values + v * kLanes<T>) * factor;
        }
        PYCSX_UNROLL
        for (int v = 0; v < kSparsePanelVectors; ++v, destination += kLanes<T>)
          store(destination, accumulates || first ? sums[v] + load(destination) : sums[v]);
      }
    }
  }
}

}  // namespace pycsx
