// Orthogonal matching pursuit on a real, dense matrix whose columns have norm 1 or 0.
#pragma once

#include "core/base.h"

namespace pycsx {

template <typename T>
struct OmpParams {
  int64_t batch;
  int m, n;
  const T* columns;       // (n, m): A transposed
  const T* gram;          // (n, n), or null to compute each selected row
  const T* y;             // (batch, m)
  const T* correlations;  // (batch, n): A'y

  // A signal stops at `max_nonzero_count` columns, or once its residual norm is at most its
  // `target_residual`. If `selects_count`, it keeps the number of columns with the best score.
  int max_nonzero_count;
  double target_residual;
  bool selects_count;

  const T* column_scales;  // (n): factors on x
  T* x;                    // (batch, n); NaN if y is not finite, as is `residual_norm`
  T* residual_norm;        // (batch)
  int64_t* nonzero_count;  // (batch)
  double* workspace;
};

struct OmpWorkspaceParams {
  int64_t batch;
  int m, n, max_nonzero_count;
};

// Returns the number of doubles that OmpParams::workspace must hold.
PYCSX_KERNEL int64_t get_omp_workspace_size(const OmpWorkspaceParams& params,
                                            const LaunchContext& context);

template <typename T>
PYCSX_KERNEL void omp(const OmpParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
