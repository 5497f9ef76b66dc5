// Computes A'y and a checksum of A in one pass over A, so that detecting a modified matrix adds no
// memory traffic. There is no CUDA kernel.
#pragma once

#include "core/base.h"

namespace pycsx {

template <typename T>
struct CorrelateParams {
  const T* matrix;       // (m, n), contiguous
  const T* y;            // (batch, m)
  double* correlations;  // (batch, n)
  double* checksum;      // (n): A' times a fixed vector; independent of y and batch
  int64_t batch;         // at least 1
  int m, n;
};

template <typename T>
PYCSX_KERNEL void correlate(const CorrelateParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
