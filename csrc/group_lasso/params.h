// The LASSO whose penalty sums the Euclidean norms of groups, on a real or complex dense matrix.
//
// A signal is a set of real planes: one for each channel, or its real and then its imaginary part.
// A group is a range of columns of A, in all planes.
#pragma once

#include "core/base.h"

namespace pycsx {

// The fields that do not depend on the precision of the data.
struct GroupLassoSetup {
  int m, n, group_count, channel_count;
  bool is_complex, is_matrix_complex, positive;
  const int32_t* group_offsets;  // (group_count + 1): the first column of each group
  const int32_t* column_order;   // (n): the index of each column in weights, x0 and x
  const double* columns;         // (n, matrix parts, m): A transposed
  const double* norms;           // (n): column norms
  const double* gram;            // (n, matrix parts, n): A' times each column; or null
  // If the splitting can go on, descent stalls once more than this many columns have non-zeros, or
  // twice as many when it is near the solution.
  int max_support_size;
  // (m) or null. If it is set, the kernel runs Douglas-Rachford steps in place of descent, and adds
  // them to `iterations`. The rows of A must be orthogonal once each group is divided by its
  // largest column norm, and these are their squared norms.
  const double* row_powers;
  double tol;
  int64_t max_iter;

  int plane_count() const { return channel_count * (1 + is_complex); }
  int matrix_part_count() const { return 1 + is_matrix_complex; }
};

template <typename T>
struct GroupLassoParams : GroupLassoSetup {
  int64_t batch;
  const double* y;             // (batch, planes, m)
  const double* correlations;  // (batch, planes, n): A'y; or null
  const T* lam;                // (batch)
  const T* weights;            // (n), (batch, n) or null; equal within each group
  bool has_batched_weights;
  const T* x0;  // like x, or null

  T* x;                 // (batch, channels, n), real or interleaved complex
  T* gap;               // (batch): duality gap divided by the objective
  int64_t* iterations;  // (batch): fewer than max_iter with a gap above tol if descent stalled
};

template <typename T>
PYCSX_KERNEL void group_lasso(const GroupLassoParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
