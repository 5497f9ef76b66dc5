// One signal's problem and iterate, in double for either precision of the data.
//
// The solver is generic over a Team: a SIMD thread (core/cpu/team.h) or a warp
// (core/cuda/warp_team.cuh). Every thread of a team executes the same scalar code, and only the
// Team's functions write to memory.
#pragma once

#include <cmath>

#include "lasso/gap.h"
#include "lasso/layout.h"
#include "lasso/params.h"

namespace pycsx {

// `Matrix` is the class in lasso/cpu_matrix.h, or void to read `params.columns` through the Team.
template <typename T, typename TeamType, typename Matrix = void>
class LassoProblem {
 public:
  using Team = TeamType;
  static constexpr bool kHasMatrix = !std::is_void_v<Matrix>;

  PYCSX_TEAM LassoProblem(const LassoParams<T>& params, const LassoLayout& layout, double* memory,
                          Matrix* A = nullptr)
      : params(params), layout(layout), memory_(memory), A_(A) {
    double *norm = column_array(LassoLayout::kNorm),
           *inverse_norms = column_array(LassoLayout::kInverseNorm);
    if (params.norms) {
      Team::for_each(n(), [=, source = params.norms](int j) { norm[j] = source[j]; });
    } else {
      if constexpr (kHasMatrix) {
        A_->compute_squared_norms(norm);
      } else {
        Team::compute_squared_norms(params.columns, n(), params.m, norm);
      }
      Team::for_each(n(), [=, l2 = params.l2](int j) { norm[j] = std::sqrt(norm[j] + l2); });
    }
    Team::for_each(n(), [=](int j) { inverse_norms[j] = norm[j] > 0 ? 1 / norm[j] : 0; });
  }

  const LassoParams<T>& params;
  const LassoLayout& layout;
  double tol;
  int64_t iterations, max_iter;
  int size;  // of the working set
  double y_norm;

  // Set by update_gradient_and_gap().
  double gap, objective, residual_energy;
  double weighted_l1_norm;  // the sum of norm * |x|
  double max_violation;     // the maximum of (|gradient| - threshold) / norm

  PYCSX_TEAM int n() const { return params.n; }
  PYCSX_TEAM const double* norm() const { return column_array(LassoLayout::kNorm); }
  PYCSX_TEAM const double* inverse_norm() const { return column_array(LassoLayout::kInverseNorm); }
  PYCSX_TEAM double* threshold() const { return column_array(LassoLayout::kThreshold); }
  PYCSX_TEAM double* x() const { return column_array(LassoLayout::kX); }
  // A'(y - A x).
  PYCSX_TEAM double* gradient() const { return column_array(LassoLayout::kGradient); }
  // 1 outside the working set, else 0.
  PYCSX_TEAM double* is_inactive() const { return column_array(LassoLayout::kIsInactive); }
  PYCSX_TEAM double* score() const { return column_array(LassoLayout::kScore); }
  PYCSX_TEAM int support_size() const { return support_size_; }
  PYCSX_TEAM int* working_set() const { return reinterpret_cast<int*>(slot_array(0)); }

  // Both stages use the slot arrays from index 2 on, and the matrix, as scratch space.
  PYCSX_TEAM double* slot_array(int index) const {
    return memory_ + layout.slot_arrays_offset + index * layout.pitch;
  }
  PYCSX_TEAM double* matrix() const { return memory_ + layout.matrix_offset; }

  PYCSX_TEAM bool is_converged() const { return gap <= tol / 2; }
  PYCSX_TEAM bool is_at_capacity() const {
    return layout.has_reduced_capacity && size == layout.capacity;
  }
  PYCSX_TEAM bool should_stop() const {
    return iterations >= max_iter || is_at_capacity() || Team::is_stopped();
  }

  // Loads the data of `signal`. Returns whether y and A are finite.
  PYCSX_TEAM bool load_signal(int64_t signal) {
    y_ = params.y + signal * params.m;
    weights_ =
        params.weights ? params.weights + params.has_batched_weights * signal * n() : nullptr;
    const T* y = y_;
    double* c = column_array(LassoLayout::kCorrelation);
    const double* a = norm();
    y_norm = std::sqrt(Team::reduce_sum(params.m, [=](int i) { return double(y[i]) * y[i]; }));
    if (!(y_norm + Team::reduce_sum(n(), [=](int j) { return a[j]; }) < INFINITY)) return false;

    if (params.correlations) {
      Team::for_each(n(),
                     [=, source = params.correlations + signal * n()](int j) { c[j] = source[j]; });
    } else {
      Team::for_each(params.m, [=, r = residual()](int i) { r[i] = y[i]; });
      correlate_residual(c);
    }
    if constexpr (kHasMatrix) A_->reset_screen();
    return true;
  }

  // Sets the iterate to `source`, or to zero if that is null, and the working set to its support.
  PYCSX_TEAM void load_iterate(const T* source) {
    size = 0, is_gradient_current_ = false;
    Team::for_each(n(),
                   [x = x(), is_inactive = is_inactive()](int j) { x[j] = 0, is_inactive[j] = 1; });
    if (source && y_norm > 0) load_warm_start(source);
  }

  // Sets the iterate to `source`, whose support must be in the working set, which is kept.
  PYCSX_TEAM void restore_iterate(const T* source) {
    Team::for_each(n(), [=, x = x()](int j) { x[j] = source[j]; });
    is_gradient_current_ = false;
  }

  // Sets the thresholds and the limits of the next solve.
  PYCSX_TEAM void set_lam(double lam, double tol, int64_t max_iter) {
    this->tol = tol, this->max_iter = max_iter, iterations = 0;
    double* t = threshold();
    if (const T* weights = weights_) {
      Team::for_each(n(), [=](int j) { t[j] = lam * weights[j]; });
    } else {
      Team::for_each(n(), [=](int j) { t[j] = lam; });
    }
    // A screened gradient depends on the thresholds.
    if constexpr (kHasMatrix) is_gradient_current_ &= !A_->has_screen();
  }

  // Each change of x() must be followed by this call.
  PYCSX_TEAM void invalidate_gradient() { is_gradient_current_ = false; }

  // Computes the gradient and the duality gap, and sets the score of each column outside the
  // working set to its KKT violation.
  PYCSX_TEAM void update_gradient_and_gap() {
    if (!is_gradient_current_) update_gradient();
    is_gradient_current_ = true;
    const double *a = norm(), *inverse_norms = inverse_norm(), *t = threshold(), *g = gradient();
    const double *x = this->x(), *c = column_array(LassoLayout::kCorrelation),
                 *is_inactive = this->is_inactive();
    const double negative_factor = params.positive ? 0 : -1;
    const auto get_dual_norm = [=](int j) {
      return g[j] > negative_factor * g[j] ? g[j] : negative_factor * g[j];
    };
    const auto sum_over_support = [&](auto&& term) {
      return Team::reduce_sum(support_size_,
                              [=, support = support()](int i) { return term(support[i]); });
    };
    weighted_l1_norm = sum_over_support([=](int j) { return a[j] * std::fabs(x[j]); });
    const double penalty = sum_over_support([=](int j) { return t[j] * std::fabs(x[j]); });
    const double gradient_dot_x = sum_over_support([=](int j) { return g[j] * x[j]; });
    const double correlation_dot_x = sum_over_support([=](int j) { return c[j] * x[j]; });
    residual_energy = std::fmax(0, y_norm * y_norm - correlation_dot_x - gradient_dot_x);

    GapTerms terms{y_norm, residual_energy, weighted_l1_norm, penalty, gradient_dot_x};
    const double rounding_margin = terms.get_rounding_margin();
    max_violation = Team::reduce_max(
        n(), [=](int j) { return (get_dual_norm(j) - t[j]) * inverse_norms[j] - rounding_margin; },
        [=, score = score()](int j, double violation) {
          score[j] = violation > 0 ? violation * is_inactive[j] : 0;
        });
    terms.dual_shrinkage = Team::reduce_max(n(), [=](int j) {
      const double violation = get_dual_norm(j) - t[j] - rounding_margin * a[j];
      return violation > 0 ? violation / get_dual_norm(j) : 0;
    });
    objective = terms.get_objective(), gap = terms.compute_relative_gap<T>();
  }

  // Returns a cutoff of at least `min_cutoff` that between max_count / 2 and max_count scores
  // exceed, or fewer if the cutoff is `min_cutoff`.
  PYCSX_TEAM double find_top_k_threshold(int max_count, double min_cutoff) const {
    const double* score = this->score();
    const auto count_above = [&](double cutoff) {
      return Team::reduce_sum(n(), [=](int j) { return int64_t(score[j] > cutoff); });
    };
    if (count_above(min_cutoff) <= max_count) return min_cutoff;
    double low = min_cutoff, high = Team::reduce_max(n(), [=](int j) { return score[j]; });
    for (int iteration = 0; iteration < 30; ++iteration) {
      const double middle = (low + high) / 2;
      const int count = count_above(middle);
      if (count <= max_count && 2 * count >= max_count) return middle;
      (count > max_count ? low : high) = middle;
    }
    return low;
  }

  // Appends up to `max_count` columns whose score exceeds `cutoff`.
  PYCSX_TEAM void add_to_working_set(double cutoff, int max_count) {
    int* new_slots = working_set() + size;
    const int count = Team::select_indices(score(), n(), cutoff, new_slots,
                                           min_i64(max_count, layout.capacity - size));
    Team::for_each(count,
                   [=, is_inactive = is_inactive()](int i) { is_inactive[new_slots[i]] = 0; });
    if constexpr (kHasMatrix) A_->load_columns(new_slots, count);
    size += count;
  }

  // Sets the working set to the support in order of decreasing magnitude, so the columns most
  // likely to be removed come last.
  PYCSX_TEAM void reset_working_set(double* scratch) {
    const int count = size = Team::select_indices(x(), n(), 0, support(), layout.capacity);
    const double *a = norm(), *x = this->x();
    const int* support_indices = support();
    Team::for_each(n(), [=, is_inactive = is_inactive()](int j) { is_inactive[j] = x[j] == 0; });
    Team::for_each(count, [=](int i) {
      scratch[i] = a[support_indices[i]] * std::fabs(x[support_indices[i]]);
    });
    Team::for_each_scalar(count, [=, working_set = working_set()](int i) {
      int rank = 0;
      for (int k = 0; k < i; ++k) rank += !(scratch[k] < scratch[i]);
      for (int k = i + 1; k < count; ++k) rank += scratch[k] > scratch[i];
      working_set[rank] = support_indices[i];
    });
  }

  // Calls store(i, k, cosine) for the columns in slots i >= first and k <= i.
  template <typename Store>
  PYCSX_TEAM void compute_cosines(int first, Store&& store) const {
    const int* working_set = this->working_set();
    const double* inverse_norms = inverse_norm();
    if (!params.gram) {
      const auto store_cosine = [=, l2 = params.l2](int i, int k, double product) {
        if (i == k) product += l2;
        store(i, k, product * inverse_norms[working_set[i]] * inverse_norms[working_set[k]]);
      };
      const auto column = [=, get_column = make_column_getter()](int i) {
        return get_column(working_set[i]);
      };
      return Team::compute_lower_gram(first, size, column, params.m, store_cosine);
    }
    for (int i = first; i < size; ++i) {
      const double* row = params.gram + working_set[i] * int64_t(n());
      Team::gather(
          i + 1,
          [=, scale = inverse_norms[working_set[i]]](int k) {
            return row[working_set[k]] * scale * inverse_norms[working_set[k]];
          },
          [=](int k, double cosine) { store(i, k, cosine); });
    }
  }

  // Writes the rows [first, size) of the cosines, and their transposes, in float. The slots below
  // `first` must be unchanged since the last call.
  PYCSX_TEAM void compute_float_cosines(int first, float* out) const {
    const int64_t pitch = layout.pitch;
    if constexpr (kHasMatrix) {
      A_->compute_cosines(first, size, working_set(), inverse_norm(), out, pitch);
      for (int i = first; i < size; ++i) out[i * pitch + i] = 1;
    } else {
      compute_cosines(first, [=](int i, int k, double cosine) {
        out[i * pitch + k] = out[k * pitch + i] = cosine;
      });
    }
  }

  // `index` is the position in the first two axes of the outputs.
  PYCSX_TEAM void store_result(int64_t index) const {
    Team::for_each(n(), [x = x(), out = params.x + index * n()](int j) { out[j] = x[j]; });
    Team::run_once([&] {
      params.gap[index] = gap, params.iterations[index] = iterations;
      if (params.objective) params.objective[index] = objective;
    });
  }

  PYCSX_TEAM void store_nan(int64_t index) const {
    Team::for_each(n(), [out = params.x + index * n()](int j) { out[j] = NAN; });
    Team::run_once([&] { params.gap[index] = NAN, params.iterations[index] = 0; });
  }

 private:
  PYCSX_TEAM double* column_array(int index) const {
    return memory_ + index * layout.column_array_size;
  }
  PYCSX_TEAM double* residual() const { return memory_ + layout.residual_offset; }
  PYCSX_TEAM int* support() const { return reinterpret_cast<int*>(slot_array(1)); }

  PYCSX_TEAM void correlate_residual(double* out) const {
    if constexpr (kHasMatrix) {
      A_->correlate(residual(), out);
    } else {
      Team::multiply_rows(params.columns, n(), params.m, residual(), out);
    }
  }

  // Returns a function from the index of a column that has entered the working set to its values.
  PYCSX_TEAM auto make_column_getter() const {
    if constexpr (kHasMatrix) {
      return [A = A_](int j) { return A->get_column(j); };
    } else {
      return [A = params.columns, m = int64_t(params.m)](int j) { return A + j * m; };
    }
  }

  PYCSX_TEAM void update_gradient() {
    const int* support = this->support();
    const double *x = this->x(), *c = column_array(LassoLayout::kCorrelation);
    support_size_ = Team::select_indices(x, n(), 0, this->support(), layout.capacity);
    const auto factor = [=](int i) { return x[support[i]]; };
    if (params.gram || support_size_ == 0) {
      const auto row = [=, gram = params.gram, n = int64_t(n())](int i) {
        return gram + support[i] * n;
      };
      return Team::subtract_rows(gradient(), c, n(), support_size_, row, factor);
    }
    const auto column = [=, get_column = make_column_getter()](int i) {
      return get_column(support[i]);
    };
    Team::subtract_rows(residual(), y_, params.m, support_size_, column, factor);
    if constexpr (kHasMatrix) {
      A_->correlate_screened(residual(), norm(), threshold(), is_inactive(), gradient());
    } else {
      correlate_residual(gradient());
    }
    if (params.l2 > 0)
      Team::for_each(n(), [=, g = gradient(), l2 = params.l2](int j) { g[j] -= l2 * x[j]; });
  }

  // Copies the largest feasible entries of `source` that fit in the working set.
  PYCSX_TEAM void load_warm_start(const T* source) {
    const double lower_bound = params.positive ? 0 : -INFINITY, *a = norm();
    Team::for_each(n(), [=, score = score()](int j) {
      const double contribution = a[j] * std::fabs(double(source[j]));
      score[j] = source[j] > lower_bound && contribution < INFINITY ? contribution : 0;
    });
    const int max_count = layout.capacity - 16;
    add_to_working_set(find_top_k_threshold(max_count, 0), max_count);
    Team::for_each(size, [=, x = x(), working_set = working_set()](int i) {
      x[working_set[i]] = source[working_set[i]];
    });
  }

  double* memory_;
  Matrix* A_;
  const T *y_, *weights_;
  int support_size_;
  bool is_gradient_current_;
};

}  // namespace pycsx
