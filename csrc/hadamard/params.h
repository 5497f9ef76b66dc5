// The orthonormal Walsh-Hadamard transform, in natural order.
#pragma once

#include "core/base.h"

namespace pycsx {

template <typename T>
struct HadamardParams {
  const T* x;  // (batch, length), contiguous; the length is a power of two
  T* out;
  int64_t batch, length;
};

template <typename T>
PYCSX_KERNEL void hadamard(const HadamardParams<T>& params, const LaunchContext& context);

// Applies the unnormalized transform in place to R scalars or vectors at intervals of `stride`.
template <int R, typename V>
PYCSX_INLINE void apply_hadamard_butterfly(V* first, int64_t stride) {
  V values[R];
  PYCSX_UNROLL
  for (int q = 0; q < R; ++q) values[q] = first[q * stride];
  PYCSX_UNROLL
  for (int half = 1; half < R; half *= 2) {
    PYCSX_UNROLL
    for (int q = 0; q < R; ++q) {
      if (q & half) continue;
      const V a = values[q], b = values[q + half];
      values[q] = a + b, values[q + half] = a - b;
    }
  }
  PYCSX_UNROLL
  for (int q = 0; q < R; ++q) first[q * stride] = values[q];
}

// Calls `body` with the largest radix in {2, 4, 8} that is at most `count`. Requires count >= 2.
template <typename F>
PYCSX_INLINE void dispatch_hadamard_radix(int64_t count, F&& body) {
  count >= 8 ? body(Constant<8>{}) : count == 4 ? body(Constant<4>{}) : body(Constant<2>{});
}

}  // namespace pycsx
