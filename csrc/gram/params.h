#pragma once

#include "core/base.h"

namespace pycsx {

// out = vectors @ vectors'. There is no CUDA kernel: torch computes the product on a GPU.
template <typename T>
struct GramParams {
  const T* vectors;  // (count, length), contiguous; or (length, count) if `is_transposed`
  bool is_transposed;
  T* out;  // (count, count), contiguous
  int64_t count, length;
};

template <typename T>
PYCSX_KERNEL void gram(const GramParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
