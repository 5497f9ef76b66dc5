// Block-wide loops and warp reductions. blockDim.x must be a multiple of the warp size.
#pragma once

#include "core/cuda/runtime.cuh"

namespace pycsx {

inline constexpr int kWarpSize = 32;

PYCSX_DEVICE int get_lane_index() { return threadIdx.x % kWarpSize; }
PYCSX_DEVICE int get_warp_index() { return threadIdx.x / kWarpSize; }
PYCSX_DEVICE int get_warp_count() { return blockDim.x / kWarpSize; }

// Like ceil_div, without its slow 64-bit division.
PYCSX_DEVICE int ceil_div_i32(int count, int size) { return (count + size - 1) / size; }

// Calls body(row, column) for each element, with adjacent threads on adjacent columns.
template <typename F>
PYCSX_DEVICE void for_each_element(int rows, int columns, F&& body) {
  const int row_step = blockDim.x / columns, column_step = blockDim.x % columns;
  for (int row = threadIdx.x / columns, column = threadIdx.x % columns; row < rows;) {
    body(row, column);
    row += row_step, column += column_step;
    if (column >= columns) column -= columns, ++row;
  }
}

// Calls consume(i, load(i)) for i in [first, end) in steps of `step`, with kPrefetchDepth loads in
// flight.
template <int kPrefetchDepth, typename Load, typename Consume>
PYCSX_DEVICE void for_each_prefetched(int first, int end, int step, Load&& load,
                                      Consume&& consume) {
  for (; first < end; first += kPrefetchDepth * step) {
    decltype(load(0)) loaded[kPrefetchDepth];
    PYCSX_UNROLL
    for (int j = 0; j < kPrefetchDepth; ++j)
      loaded[j] = load(first + j * step < end ? first + j * step : first);
    PYCSX_UNROLL
    for (int j = 0; j < kPrefetchDepth; ++j) {
      if (first + j * step < end) consume(first + j * step, loaded[j]);
    }
  }
}

// Returns the result in every lane. The order is fixed, so sums are bitwise reproducible.
template <typename T, typename F>
PYCSX_DEVICE T warp_reduce(T value, F&& combine) {
  PYCSX_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

template <typename T>
PYCSX_DEVICE T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

// Ignores NaN.
template <typename T>
PYCSX_DEVICE T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return fmax(a, b); });
}

}  // namespace pycsx
