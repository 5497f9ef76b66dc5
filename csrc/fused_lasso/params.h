// The proximal operator of total variation in one axis. There is no CUDA kernel, because the
// algorithm is sequential.
#pragma once

#include "core/base.h"

namespace pycsx {

// out minimizes 0.5 |out - x|^2 + weight * the sum of |out[i + 1] - out[i]|.
template <typename T>
struct VariationProxParams {
  const T* x;        // (batch, n), contiguous
  const T* weights;  // (batch), not negative
  T* out;
  int64_t batch, n;
};

template <typename T>
PYCSX_KERNEL void variation_prox(const VariationProxParams<T>& params,
                                 const LaunchContext& context);

}  // namespace pycsx
