// Products of a real matrix in compressed sparse row format with dense vectors, for the CPU only.
#pragma once

#include "core/base.h"

namespace pycsx {

template <typename T>
struct SparseProductParams {
  const T* values;                // (row_offsets[rows])
  const int32_t* column_indices;  // (row_offsets[rows]), each below `columns`
  const int32_t* row_offsets;     // (rows + 1)
  const T* x;                     // (batch, columns), or (batch, rows) if `transposed`
  T* out;                         // (batch, rows), or (batch, columns) if `transposed`
  int64_t batch, rows, columns;
  bool transposed;
};

template <typename T>
PYCSX_KERNEL void sparse_product(const SparseProductParams<T>& params,
                                 const LaunchContext& context);

}  // namespace pycsx
