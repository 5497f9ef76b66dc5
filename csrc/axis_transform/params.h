// The orthonormal Fourier and cosine transforms along one axis. There is no CUDA kernel: torch
// calls cuFFT.
#pragma once

#include "core/base.h"

namespace pycsx {

// The length is a product of 2, 3 and 5, and even for the cosine transform.
template <typename T>
struct AxisTransformParams {
  const T* x;  // contiguous; real for the cosine transform, else interleaved complex
  T* out;
  int64_t outer, length, inner;  // the shape of x, around the transformed axis
  bool is_cosine, inverse;
  // If `indices` is not null, `inner` is 1 and each signal is `signal_rows` lines. Its coefficients
  // (`out`, or `x` for the inverse) are then only those at these flat indices.
  const int64_t* indices;  // (sample_count)
  int64_t sample_count, signal_rows;
};

// Without `indices`, `out` may be `x`. Throws unless `indices` are in range and increase.
template <typename T>
PYCSX_KERNEL void axis_transform(const AxisTransformParams<T>& params,
                                 const LaunchContext& context);

}  // namespace pycsx
