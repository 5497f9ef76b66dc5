// Register-blocked matrix products. The BLAS in torch does not use AVX-512 on AMD processors, and
// cannot be called between the steps of a fused kernel.
#pragma once

#include "core/cpu/transpose.h"
#include "matmul/params.h"

namespace pycsx {

inline constexpr int kPanelVectors = kRegisterCount == 32 ? 4 : 2, kBlockRows = 6;

// The right factor is packed into row-major panels of this many columns.
template <typename T>
inline constexpr int kPanelWidth = kPanelVectors * kLanes<T>;

// Packs rows `inner` of the panel that starts at column `first`, zero-padding the last panel.
template <typename T>
void pack_panel(const MatmulParams<T>& params, Span inner, int64_t first, T* panel) {
  const int64_t width = min_i64(kPanelWidth<T>, params.columns - first);
  if (params.is_right_transposed) {
    if (width < kPanelWidth<T>) std::memset(panel, 0, inner.size() * kPanelWidth<T> * sizeof(T));
    return transpose_matrix(params.right + first * params.inner + inner.begin, params.inner, panel,
                            kPanelWidth<T>, width, inner.size());
  }
  for (int64_t k = inner.begin; k < inner.end; ++k, panel += kPanelWidth<T>) {
    for (int offset = 0; offset < kPanelWidth<T>; offset += kLanes<T>) {
      store(panel + offset,
            load_masked(params.right + k * params.columns + first, offset, {0, width}));
    }
  }
}

template <int kRows, typename T>
__attribute__((noinline)) void multiply_block(const T* left, int64_t left_pitch, const T* panel,
                                              int64_t inner, T* out, int64_t out_pitch,
                                              int64_t width, bool accumulates) {
  Vec<T> sums[kRows][kPanelVectors] = {};
  for (int64_t k = 0; k < inner; ++k, panel += kPanelWidth<T>) {
    Vec<T> values[kPanelVectors];
    PYCSX_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      values[v] = keep_in_register(load(panel + v * kLanes<T>));
    PYCSX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = keep_in_register(splat(left[r * left_pitch + k]));
      PYCSX_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += values[v] * factor;
    }
  }
  PYCSX_UNROLL
  for (int r = 0; r < kRows; ++r, out += out_pitch) {
    PYCSX_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      if (accumulates) sums[r][v] += load_masked(out, v * kLanes<T>, {0, width});
      store_masked(out, v * kLanes<T>, {0, width}, sums[r][v]);
    }
  }
}

// Writes left @ panel to `width` columns of `out`, or adds it if `accumulates`.
template <typename T>
void multiply_panel(const T* left, int64_t left_pitch, int64_t rows, const T* panel, int64_t inner,
                    T* out, int64_t out_pitch, int64_t width, bool accumulates) {
  for_each_block<kBlockRows>(0, rows, [&](auto count, int64_t r) {
    multiply_block<count>(left + r * left_pitch, left_pitch, panel, inner, out + r * out_pitch,
                          out_pitch, width, accumulates);
  });
}

}  // namespace pycsx
