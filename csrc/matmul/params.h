#pragma once

#include "core/base.h"

namespace pycsx {

// out = left @ right. There is no CUDA kernel: torch computes the product on a GPU.
template <typename T>
struct MatmulParams {
  const T* left;   // (rows, inner), contiguous
  const T* right;  // contiguous (inner, columns), or its transpose
  T* out;          // (rows, columns), contiguous
  int64_t rows, inner, columns;
  bool is_right_transposed;
};

template <typename T>
PYCSX_KERNEL void matmul(const MatmulParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
