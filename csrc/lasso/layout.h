// The layout of one worker's workspace, which is reused for each of its signals.
#pragma once

#include "core/base.h"

namespace pycsx {

// Working-set matrices and vectors are zero-padded to multiples of this many elements (64 bytes),
// so that their loops are aligned and have no remainder.
template <typename U>
inline constexpr int kPadding = 64 / sizeof(U);

template <typename U>
PYCSX_INLINE int align_up(int count) {
  return (count + kPadding<U> - 1) & -kPadding<U>;
}

template <typename U>
PYCSX_INLINE int align_down(int count) {
  return count & -kPadding<U>;
}

// Offsets and sizes are in doubles.
struct LassoLayout {
  enum ColumnArray {
    kNorm,
    kInverseNorm,
    kCorrelation,
    kThreshold,
    kX,
    kGradient,
    kIsInactive,
    kScore,
    kColumnArrayCount
  };
  static constexpr int kSlotArrayCount = 7;

  int capacity;               // of the working set; a solution needs at most min(m, n) columns
  int pitch;                  // an odd number of cache lines in float, to avoid cache-set conflicts
  bool has_reduced_capacity;  // if true, a signal stops unconverged when its working set is full
  int64_t column_array_size, slot_arrays_offset, residual_offset, matrix_offset, total;

  PYCSX_INLINE LassoLayout(int m, int n, int max_capacity = INT32_MAX) {
    const int full_capacity = min_i64(n, 2 * min_i64(m, n)) + 32;
    capacity = min_i64(full_capacity, max_capacity);
    has_reduced_capacity = max_capacity < full_capacity;
    pitch = align_up<float>(capacity) | kPadding<float>;
    column_array_size = align_up<double>(n) | kPadding<double>;
    slot_arrays_offset = kColumnArrayCount * column_array_size;
    residual_offset = slot_arrays_offset + kSlotArrayCount * pitch;
    matrix_offset = residual_offset + align_up<double>(m);
    total = matrix_offset + int64_t(capacity) * pitch;
  }
};

}  // namespace pycsx
