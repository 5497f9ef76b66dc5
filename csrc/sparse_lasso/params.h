// The LASSO on a real matrix in compressed sparse column form. There is no CUDA kernel.
#pragma once

#include "core/base.h"

namespace pycsx {

template <typename T>
struct SparseLassoParams {
  int64_t batch;
  int m, n;
  const int64_t* column_starts;  // (n + 1)
  const int32_t* row_indices;    // no duplicates within a column
  const T* values;
  // (m) of norm 1, or null. It is projected out of y and of every column, which fits an intercept.
  const double* intercept_direction;

  const T* y;        // (batch, m)
  const T* lam;      // (batch)
  const T* weights;  // (n), (batch, n) or null
  bool has_batched_weights;
  const T* x0;  // (batch, n) or null
  bool positive;
  double tol;
  int64_t max_iter;

  T* x;                 // (batch, n)
  T* gap;               // (batch): duality gap divided by the objective
  int64_t* iterations;  // (batch): sweeps over the working set
};

template <typename T>
PYCSX_KERNEL void sparse_lasso(const SparseLassoParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
