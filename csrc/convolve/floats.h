// Helpers on vectors of floats, for the tile kernel and the chain.
#pragma once

#include <initializer_list>

#include "core/cpu/simd.h"

namespace pycsx {

using Floats = Vec<float>;
using LaneMask = decltype(Floats{} < 0);
inline constexpr int kWidth = kLanes<float>;
inline constexpr int64_t kCacheLineFloats = 16;

// Returns an odd number of cache lines, so that consecutive bins map to different cache sets.
inline int64_t pad_stride(int64_t size) {
  return (ceil_div(size, kCacheLineFloats) | 1) * kCacheLineFloats;
}

// Keeps the compiler from replacing a chain of additions with more pointers than there are
// registers.
template <typename T>
PYCSX_INLINE T* hide_from_optimizer(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Replaces kCount vectors x with tanh(x + bias). It computes e / (e + 2) for e = expm1(2 |x|),
// which keeps its relative accuracy near zero. Interleaving the vectors hides the latency.
template <int kCount>
PYCSX_INLINE void apply_tanh(Floats* x, float bias) {
  typedef uint32_t Unsigned __attribute__((vector_size(kVectorBytes)));
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  Floats remainders[kCount], powers[kCount], series[kCount];
  PYCSX_UNROLL
  for (int v = 0; v < kCount; ++v) {
    const Floats magnitude = absolute(x[v] += bias), y = magnitude > 10 ? splat(10.f) : magnitude;
    const Floats shifted = y * 2.88539008f + kRounder;
    remainders[v] = y - (shifted - kRounder) * 0.346573590f;
    powers[v] = Floats(Unsigned(shifted) << 23), series[v] = splat(128.f / 5040);
  }
  PYCSX_UNROLL
  for (const float coefficient : {64.f / 720, 32.f / 120, 16.f / 24, 8.f / 6, 2.f, 2.f}) {
    PYCSX_UNROLL
    for (int v = 0; v < kCount; ++v)
      series[v] = keep_in_register(series[v] * remainders[v] + coefficient);
  }
  PYCSX_UNROLL
  for (int v = 0; v < kCount; ++v) {
    const Floats e = powers[v] * (series[v] * remainders[v]) + (powers[v] - 1);
    x[v] = Floats(LaneMask(e / (e + 2)) | (LaneMask(x[v]) & LaneMask(-Floats{})));
  }
}

// The same for `count` aligned vectors.
__attribute__((noinline)) inline void apply_tanh(float* values, int64_t count, float bias = 0) {
  for_each_block<4>(0, count, [&](auto block, int64_t first) PYCSX_LAMBDA {
    apply_tanh<block>(reinterpret_cast<Floats*>(values) + first, bias);
  });
}

}  // namespace pycsx
