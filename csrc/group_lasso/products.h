// Products of the rows of a real or complex matrix with vectors that are stored as real planes.
#pragma once

#include "core/cpu/simd.h"

namespace pycsx {

// Subtracts the sum of row(k) * factor(k, plane) over k < kCount from each plane of `out`. If
// kIsComplex, planes are (real, imaginary) pairs, and a row's imaginary part follows at `pitch`.
template <bool kIsComplex, int kCount, typename U, typename Row, typename Factor>
PYCSX_INLINE void subtract_row_block(U* out, int plane_count, int64_t pitch, int length, Row row,
                                     Factor factor) {
  constexpr int kTerms = kCount * (1 + kIsComplex);
  const U* rows[kTerms];
  for (int k = 0; k < kCount; ++k) {
    rows[k] = row(k);
    if constexpr (kIsComplex) rows[kCount + k] = rows[k] + pitch;
  }
  for (int plane = 0; plane < plane_count; ++plane, out += pitch) {
    U factors[kTerms];
    for (int k = 0; k < kCount; ++k) {
      factors[k] = factor(k, plane);
      if constexpr (kIsComplex) factors[kCount + k] = (plane % 2 ? 1 : -1) * factor(k, plane ^ 1);
    }
    int i = 0;
    for (; i + kLanes<U> <= length; i += kLanes<U>) {
      Vec<U> value = load(out + i);
      PYCSX_UNROLL
      for (int k = 0; k < kTerms; ++k) value -= load(rows[k] + i) * factors[k];
      store(out + i, value);
    }
    if constexpr (sizeof(U) == 8) {  // the float rows are padded
      for (; i < length; ++i) {
        for (int k = 0; k < kTerms; ++k) out[i] -= rows[k][i] * factors[k];
      }
    }
  }
}

// subtract_row_block for any number of rows.
template <bool kIsComplex, typename U, typename Row, typename Factor>
PYCSX_INLINE void subtract_row_products(U* out, int plane_count, int64_t pitch, int length,
                                        int row_count, Row row, Factor factor) {
  for_each_block<4>(0, row_count, [&](auto count, int first) PYCSX_LAMBDA {
    subtract_row_block<kIsComplex, count>(
        out, plane_count, pitch, length, [&](int k) { return row(first + k); },
        [&](int k, int plane) { return factor(first + k, plane); });
  });
}

// Calls store(k, plane, product) with the inner products of row(k), for k in [first, end), and
// each plane of `vectors`. The layout is that of subtract_row_block, with a pitch of `length`.
template <bool kIsComplex, typename Row, typename Store>
void correlate_rows(const double* vectors, int plane_count, int length, int first, int end, Row row,
                    Store store) {
  constexpr int kRows = 4, kParts = 1 + kIsComplex, kWidth = kLanes<double>;
  for (; first < end; first += kRows) {
    const double* rows[kRows];
    for (int k = 0; k < kRows; ++k) rows[k] = row(min_i64(first + k, end - 1));
    for (int plane = 0; plane < plane_count; plane += kParts) {
      const double* vector = vectors + int64_t(plane) * length;
      Vec<double> sums[kRows * kParts] = {};
      const auto accumulate = [&](int i, auto... remaining) PYCSX_LAMBDA {
        const auto read = [&](const double* values, int part) PYCSX_LAMBDA {
          return load_as<double>(values + part * length + i, remaining...);
        };
        const Vec<double> re = read(vector, 0), im = read(vector, kIsComplex);
        PYCSX_UNROLL
        for (int k = 0; k < kRows; ++k) {
          const Vec<double> row_re = read(rows[k], 0);
          sums[k] += row_re * re;
          if constexpr (kIsComplex) {
            const Vec<double> row_im = read(rows[k], 1);
            sums[k] += row_im * im;
            sums[kRows + k] = sums[kRows + k] + row_re * im - row_im * re;
          }
        }
      };
      int i = 0;
      for (; i + kWidth <= length; i += kWidth) accumulate(i);
      if (i < length) accumulate(i, length - i);
      double totals[kRows * kParts];
      sum_each_vector(sums, totals);
      for (int k = 0; k < min_i64(kRows, end - first); ++k) {
        for (int part = 0; part < kParts; ++part)
          store(first + k, plane + part, totals[part * kRows + k]);
      }
    }
  }
}

}  // namespace pycsx
