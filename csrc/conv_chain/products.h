// Matrix products of broadcast scalars with vectors of channels.
#pragma once

#include "convolve/floats.h"

namespace pycsx {

inline constexpr int kPanelVectors = kRegisterCount / 8, kPanelSize = kPanelVectors * kWidth;

// out[r][j] = sum over k < depth of left(r, k) * right(k, j). Strides are in floats.
struct Product {
  const float *left, *right;
  float* out;
  int64_t rows, columns, depth;  // `columns` is a multiple of kWidth, and the row stride of `out`
  int64_t left_stride;
  const int64_t* left_offsets;
};

enum class ProductKind {
  // left(r, k) is left[r * left_stride + k], and `right` is indexed as [panel][k][kPanelSize].
  kFilters,
  // The same, with left_offsets[k] in place of k.
  kIndexedFilters,
  // left(r, k) is left[k * left_stride + r], `right` is row-major, and the sum is added to `out`.
  kGradient,
};

template <ProductKind kKind, int kRows, int kVectors>
PYCSX_INLINE void multiply_block(const Product& product, const float* left, const float* right,
                                 float* out) {
  Floats sums[kRows][kVectors] = {};
  constexpr bool kIsGradient = kKind == ProductKind::kGradient;
  const int64_t stride = kIsGradient ? 1 : product.left_stride;
#pragma GCC unroll 2
  for (int64_t k = 0; k < product.depth; ++k, right += kIsGradient ? product.columns : kPanelSize) {
    const float* scalars = left;
    if (kKind == ProductKind::kIndexedFilters) {
      scalars = hide_from_optimizer(left + product.left_offsets[k]);
    } else {
      left = hide_from_optimizer(left + (kIsGradient ? product.left_stride : 1));
    }
    Floats values[kVectors];
    PYCSX_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = keep_in_register(load(right + v * kWidth));
    PYCSX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = keep_in_register(splat(scalars[r * stride]));
      PYCSX_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += values[v] * factor;
    }
  }
  PYCSX_UNROLL
  for (int r = 0; r < kRows; ++r, out = hide_from_optimizer(out + product.columns)) {
    PYCSX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kIsGradient) sums[r][v] += load(out + v * kWidth);
      store(out + v * kWidth, sums[r][v]);
    }
  }
}

template <ProductKind kKind, int kVectors>
__attribute__((noinline)) void multiply_panel(const Product& arguments, const float* right,
                                              float* out) {
  const Product product = arguments;
  const int64_t stride = kKind == ProductKind::kGradient ? 1 : product.left_stride;
  const auto run_block = [&](auto rows, int64_t r) PYCSX_LAMBDA {
    multiply_block<kKind, rows, kVectors>(product, product.left + r * stride, right,
                                          out + r * product.columns);
  };
  // Blocks of under four rows have too few independent sums, so 8 rows are split as 4 + 4.
  constexpr int kRows = kVectors == 1 ? 8 : 6;
  int64_t r = 0;
  for (; r + kRows <= product.rows && (kVectors == 1 || product.rows - r != 8); r += kRows)
    run_block(Constant<kRows>{}, r);
  for_each_block<4>(r, product.rows, run_block);
}

template <ProductKind kKind>
void multiply_matrices(const Product& product) {
  for_each_block<kPanelVectors>(0, product.columns / kWidth, [&](auto count, int64_t v) {
    const int64_t panel_stride = (kKind == ProductKind::kGradient ? 1 : product.depth) * kPanelSize;
    const float* right =
        product.right + v / kPanelVectors * panel_stride + v % kPanelVectors * kWidth;
    multiply_panel<kKind, count>(product, right, product.out + v * kWidth);
  });
}

}  // namespace pycsx
