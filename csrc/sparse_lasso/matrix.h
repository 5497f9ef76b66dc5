// The columns of a sparse matrix, after the intercept's direction u is projected out of each.
#pragma once

#include <cmath>
#include <vector>

#include "core/cpu/parallel.h"
#include "sparse_lasso/params.h"

namespace pycsx {

// The vector `values - u * offset`, where offset = u'values. Updates then stay sparse.
struct Residual {
  std::vector<double> values;
  double offset = 0;

  double compute_energy() const {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < values.size(); ++i) total += values[i] * values[i];
    return std::fmax(0, total - offset * offset);
  }
};

template <typename T>
class SparseColumns {
 public:
  SparseColumns(const SparseLassoParams<T>& params, int thread_count)
      : params_(params), norms_(params.n), offsets_(params.n) {
    parallel_for(thread_count, params.n, [&](int64_t j, int) {
      const double* u = params.intercept_direction;
      const double offset = offsets_[j] = u ? multiply(j, u) : 0;
      double energy = 0;
      for (int64_t k = params.column_starts[j]; k < params.column_starts[j + 1]; ++k)
        energy += double(params.values[k]) * params.values[k];
      // A constant column leaves only rounding error.
      const double centered = energy - offset * offset;
      norms_[j] = centered <= 1e-13 * energy ? 0 * energy : std::sqrt(centered);
    });
  }

  double get_norm(int j) const { return norms_[j]; }
  int64_t count_entries(int j) const {
    return params_.column_starts[j + 1] - params_.column_starts[j];
  }

  double correlate(int j, const Residual& r) const {
    return multiply(j, r.values.data()) - offsets_[j] * r.offset;
  }

  void subtract_column(int j, double factor, Residual& r) const {
    double* values = r.values.data();
    for (int64_t k = params_.column_starts[j], end = params_.column_starts[j + 1]; k < end; ++k)
      values[params_.row_indices[k]] -= factor * params_.values[k];
    r.offset -= factor * offsets_[j];
  }

 private:
  double multiply(int j, const double* vector) const {
    const int32_t* rows = params_.row_indices;
    const T* values = params_.values;
    const int64_t end = params_.column_starts[j + 1];
    int64_t k = params_.column_starts[j];
    double even = 0, odd = 0;
    for (; k + 1 < end; k += 2)
      even += values[k] * vector[rows[k]], odd += values[k + 1] * vector[rows[k + 1]];
    return even + odd + (k < end ? values[k] * vector[rows[k]] : 0);
  }

  const SparseLassoParams<T>& params_;
  std::vector<double> norms_, offsets_;
};

}  // namespace pycsx
