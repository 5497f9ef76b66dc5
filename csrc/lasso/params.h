// The LASSO on a real, dense matrix: minimize |y - A x|^2 / 2 + lam * sum of weights[j] |x[j]|.
#pragma once

#include "core/base.h"

namespace pycsx {

enum class LamRule {
  kGiven,        // solve for each entry of `lam`
  kMinimumRisk,  // generalized cross-validation
  kResidualNorm  // |y - A x| equals the signal's entry of `residual_norms`
};

template <typename T>
struct LassoParams {
  int64_t batch;
  int m, n;
  const T* columns;  // (n, m): A transposed; or (m, n) if `is_row_major`
  // The next two fields are for a CPU.
  bool is_row_major;
  // (n) or null, and null unless T is double. It receives the means of the columns, and A is
  // centered.
  double* means;
  double l2;  // adds l2 |x|^2 / 2, as n implicit rows of A: sqrt(l2) times the identity
  // Optional precomputed values, which save time on large batches. Each may be null. They include
  // the implicit rows.
  const double* norms;         // (n): column norms
  const double* gram;          // (n, n)
  const double* correlations;  // (batch, n): A'y

  const T* y;        // (batch, m)
  const T* weights;  // (n), (batch, n) or null
  bool has_batched_weights;
  const T* x0;  // (batch, n) or null
  bool positive;
  double tol;
  int64_t max_iter;

  LamRule lam_rule;
  int64_t path_length;      // 1 unless lam_rule is kGiven
  T* lam;                   // (path_length, batch): an input for kGiven, else an output
  const T* residual_norms;  // (batch), for kResidualNorm
  int rank;                 // the number of independent measurements, for kMinimumRisk

  T* x;                 // (path_length, batch, n)
  T* gap;               // (path_length, batch): duality gap divided by the objective
  int64_t* iterations;  // (path_length, batch)
  double* objective;    // (path_length, batch) or null
  double* workspace;

  // Whether the columns of A are not stored as such.
  PYCSX_INLINE bool is_indirect() const { return is_row_major || means; }

  // Including the implicit rows.
  PYCSX_INLINE int get_row_count() const { return l2 > 0 ? m + n : m; }
};

// Solves A'A out = b on the support of each x, for the derivatives of x. There is no CUDA kernel.
struct SupportSolveParams {
  int64_t batch;
  int m, n;
  const double* matrix;  // (m, n)
  const double* gram;    // (n, n) or null
  const double *x, *b;   // (batch, n)
  double* out;           // (batch, n): zero outside the support
};

// Returns false, and leaves `out` undefined, if a system is nearly singular.
PYCSX_KERNEL bool solve_on_supports(const SupportSolveParams& params, const LaunchContext& context);

struct LassoWorkspaceParams {
  int64_t batch;
  int m, n;  // m is LassoParams::get_row_count()
};

// Returns the number of doubles that LassoParams::workspace must hold.
PYCSX_KERNEL int64_t get_lasso_workspace_size(const LassoWorkspaceParams& params,
                                              const LaunchContext& context);

template <typename T>
PYCSX_KERNEL void lasso(const LassoParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
