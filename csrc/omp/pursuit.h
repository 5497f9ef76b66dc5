// One signal's pursuit, for CPU and CUDA.
//
// Let A_S = Q R be the QR factorization of the selected columns. `Projections` holds the rows q_k'A
// and the correlations A'r, so R is its columns S, and a step touches neither A nor r.
#pragma once

#include <cmath>

#include "omp/params.h"

namespace pycsx {

// Offsets, in doubles, of one worker's arrays.
struct OmpLayout {
  int64_t triangle, products, gram_row, residual, support, inverse_diagonal, coordinates,
      coefficients, correction, total;

  OmpLayout(int m, int n, int max_nonzero_count) {
    OffsetAllocator allocator{16};
    products = allocator.allocate(n), gram_row = allocator.allocate(n);
    residual = allocator.allocate(m);
    for (int64_t* array : {&support, &inverse_diagonal, &coordinates, &coefficients, &correction})
      *array = allocator.allocate(max_nonzero_count);
    triangle = allocator.allocate(int64_t(max_nonzero_count) * max_nonzero_count / 2);
    total = allocator.total;
  }
};

// Row `index` of the projections is (gram_row - the sum of factors[k] * row k) * inverse_pivot.
// The correlations decrease by `coordinate` times that row.
template <typename T>
struct NewRow {
  int index, column;
  const T *gram_row, *factors;
  T inverse_pivot, coordinate;
};

template <typename T>
struct SelectedColumns {
  const T* columns;
  const int* support;
  int64_t m;
  PYCSX_INLINE const T* operator()(int k) const { return columns + support[k] * m; }
};

// The selection works on y scaled to norm 1.
template <typename T, typename Team, typename Projections>
class Pursuit {
 public:
  PYCSX_TEAM Pursuit(const OmpParams<T>& params, const OmpLayout& layout, double* memory,
                     Projections& projections)
      : params_(params),
        layout_(layout),
        memory_(memory),
        projections_(projections),
        step_cost_(2 * std::log(params.n + 1.0)) {}

  PYCSX_TEAM void solve_signal(int64_t signal) {
    y_ = params_.y + signal * params_.m;
    norm_ = std::sqrt(Team::reduce_sum(params_.m, [y = y_](int i) { return double(y[i]) * y[i]; }));
    const bool is_finite = T(norm_) < T(INFINITY);
    int count = 0;
    double residual_norm = is_finite ? norm_ : NAN;
    if (is_finite && norm_ > params_.target_residual) {
      projections_.reset(params_.correlations + signal * params_.n, 1 / norm_);
      count = select_columns(params_.target_residual / norm_);
      // One step of iterative refinement removes the rounding errors of the updates in T.
      residual_norm = std::sqrt(fit_columns(count));
      refine_coefficients(count);
    }
    T* x = params_.x + signal * params_.n;
    Team::for_each(params_.n, [=, fill = is_finite ? T(0) : T(NAN)](int j) { x[j] = fill; });
    Team::for_each_scalar(count, [=, support = support(), values = array(layout_.coefficients),
                                  scales = params_.column_scales](int i) {
      x[support[i]] = values[i] * scales[support[i]];
    });
    Team::run_once([&] {
      params_.residual_norm[signal] = residual_norm;
      params_.nonzero_count[signal] = count;
    });
  }

 private:
  // A column closer than this squared distance to the span of the selected ones is dependent.
  static constexpr double kMinPivot = 100 * kEpsilon<T>;
  // For y of norm 1, a smaller correlation is rounding error.
  static constexpr double kMinCorrelation = 8 * kEpsilon<T>;
  static constexpr int kMinPolledCount = 32;  // earlier steps are too short to poll for Ctrl-C
  // While more than this fraction of y's energy remains, a poor score does not end the search.
  static constexpr double kMaxUnexplainedEnergy = 0.05;

  PYCSX_TEAM double* array(int64_t offset) const { return memory_ + offset; }
  PYCSX_TEAM int* support() const { return reinterpret_cast<int*>(array(layout_.support)); }
  PYCSX_TEAM SelectedColumns<T> make_column_getter() const {
    return {params_.columns, support(), params_.m};
  }
  // The k entries of column k of R that are above the diagonal.
  PYCSX_TEAM T* get_factors(int k) const {
    return reinterpret_cast<T*>(array(layout_.triangle)) + int64_t(k) * (k - 1) / 2;
  }

  // Returns the number of columns to keep. The score sums each step's likelihood-ratio statistic
  // minus 2 log(n), which the best of n columns seldom reaches on noise.
  PYCSX_TEAM int select_columns(double target_residual) {
    double energy = 1, exact_energy = 1, score = 0, best_score = 0, best_energy = 1;
    int count = 0, best_count = 0;
    while (count < params_.max_nonzero_count && energy > target_residual * target_residual &&
           !(count >= kMinPolledCount && Team::is_stopped())) {
      const double coordinate = add_best_column(count), previous_energy = energy;
      if (coordinate == 0) break;
      ++count;
      energy -= coordinate * coordinate;
      // Cancellation leaves the running energy only two digits at this point.
      if (energy < 400 * kEpsilon<T> * exact_energy)
        energy = exact_energy = fit_columns(count) / (norm_ * norm_);
      if (!params_.selects_count) continue;
      score += (params_.m - count) * std::log(previous_energy / (energy + 1e-300)) - step_cost_;
      if (score > best_score) best_score = score, best_count = count, best_energy = energy;
      if (score < best_score - step_cost_ && best_energy < kMaxUnexplainedEnergy) break;
    }
    return params_.selects_count ? best_count : count;
  }

  // Selects column number k. Returns q_k'y, or 0 if no column can reduce the residual.
  PYCSX_TEAM double add_best_column(int k) {
    const int j = projections_.find_best_column();
    const T correlation = projections_.get_correlation(j);
    if (!(std::fabs(correlation) > kMinCorrelation)) return 0;
    const T* gram_row = params_.gram ? params_.gram + j * int64_t(params_.n) : compute_gram_row(j);
    const T pivot = gram_row[j] - projections_.copy_column(j, k, get_factors(k));
    if (!(pivot > kMinPivot)) return 0;
    const T inverse_pivot = 1 / std::sqrt(pivot), coordinate = correlation * inverse_pivot;
    if (k + 1 < params_.max_nonzero_count)
      projections_.append_row({k, j, gram_row, get_factors(k), inverse_pivot, coordinate});
    Team::run_once([&] {
      support()[k] = j;
      array(layout_.inverse_diagonal)[k] = inverse_pivot;
      array(layout_.coordinates)[k] = coordinate;
    });
    return coordinate;
  }

  PYCSX_TEAM const T* compute_gram_row(int j) const {
    T* row = reinterpret_cast<T*>(array(layout_.gram_row));
    Team::compute_gram_row(params_, j, row, array(layout_.residual), array(layout_.products));
    return row;
  }

  // Solves R v = v in place.
  PYCSX_TEAM void substitute_backward(double* v, int count) const {
    for (int k = count - 1; k >= 0; --k) {
      const double value = v[k] * array(layout_.inverse_diagonal)[k];
      Team::for_each(k, [=, column = get_factors(k)](int i) { v[i] -= column[i] * value; });
    }
    Team::for_each(count,
                   [=, scales = array(layout_.inverse_diagonal)](int k) { v[k] *= scales[k]; });
  }

  // Computes the coefficients and r = y - A x in double, at the scale of y. Returns |r|^2.
  PYCSX_TEAM double fit_columns(int count) const {
    double *x = array(layout_.coefficients), *r = array(layout_.residual);
    Team::for_each(
        count, [=, z = array(layout_.coordinates), norm = norm_](int k) { x[k] = z[k] * norm; });
    substitute_backward(x, count);
    Team::subtract_rows(r, y_, params_.m, count, make_column_getter(), [=](int k) { return x[k]; });
    return Team::reduce_sum(params_.m, [=](int i) { return r[i] * r[i]; });
  }

  // The residual must be current.
  PYCSX_TEAM void refine_coefficients(int count) const {
    double* v = array(layout_.correction);
    Team::multiply_selected_rows(count, make_column_getter(), params_.m, array(layout_.residual),
                                 [=](int k, double product) { v[k] = product; });
    for (int k = 0; k < count; ++k) {  // solves R'v = A_S'r
      const double sum =
          Team::reduce_sum(k, [=, column = get_factors(k)](int i) { return column[i] * v[i]; });
      Team::run_once([&] { v[k] = (v[k] - sum) * array(layout_.inverse_diagonal)[k]; });
    }
    substitute_backward(v, count);
    Team::for_each(count, [=, x = array(layout_.coefficients)](int k) { x[k] += v[k]; });
  }

  const OmpParams<T>& params_;
  const OmpLayout& layout_;
  double* memory_;
  Projections& projections_;
  const double step_cost_;
  const T* y_;
  double norm_;  // of y
};

}  // namespace pycsx
