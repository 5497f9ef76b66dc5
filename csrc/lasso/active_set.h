// The second stage: Newton steps on the support with fixed signs, which terminate at the exact
// solution. A step is truncated where a coefficient reaches zero, and that column is removed. After
// a full step, columns whose gradient exceeds their threshold are added.
#pragma once

#include "lasso/cholesky.h"
#include "lasso/problem.h"

namespace pycsx {

template <typename Problem>
class LassoActiveSet {
  using Team = typename Problem::Team;

 public:
  PYCSX_TEAM explicit LassoActiveSet(Problem& problem)
      : problem_(problem), factor_(problem.matrix(), problem.layout.pitch, problem.slot_array(2)) {}

  // The problem's gradient and gap must be current on entry, and are current on return.
  // `is_factorized` states that the working set is unchanged since the last call.
  PYCSX_TEAM void run(bool is_factorized) {
    if (!is_factorized) refactorize();
    int max_added = is_factorized ? 4 + problem_.size / 16 : 4;
    for (int stalled_rounds = 0; stalled_rounds < kMaxStalledRounds;) {
      const int previous_removed_count = removed_count_;
      const double objective = problem_.objective, gap = problem_.gap;
      step_to_minimum();
      problem_.invalidate_gradient();
      problem_.update_gradient_and_gap();
      if (problem_.is_converged() || problem_.should_stop()) return;
      stalled_rounds += !(problem_.objective < objective || problem_.gap < gap / 2);
      const int newly_removed = removed_count_ - previous_removed_count;
      if (removed_count_ > problem_.size / 4 || problem_.size == problem_.layout.capacity) {
        max_added = max_i64(1, newly_removed > max_added ? max_added / 2 : max_added);
        refactorize();
      } else {
        max_added = newly_removed > max_added / 2 ? max_i64(3, max_added * 2 / 3) : 2 * max_added;
      }
      max_added = min_i64(max_added, 8 + problem_.size / 2);
      const int first = problem_.size;
      problem_.add_to_working_set(problem_.find_top_k_threshold(max_added, 0), max_added);
      factorize_new_columns(first);
    }
  }

 private:
  static constexpr int kMaxStalledRounds = 8;  // then rounding error limits the accuracy

  // The sign of a removed column's slot is 0.
  PYCSX_TEAM double* sign() const { return problem_.slot_array(3); }
  PYCSX_TEAM double* reduced_gradient() const { return problem_.slot_array(4); }
  PYCSX_TEAM double* direction() const { return problem_.slot_array(5); }
  PYCSX_TEAM double* zero_crossing_ratio() const { return problem_.slot_array(6); }

  PYCSX_TEAM void refactorize() {
    problem_.reset_working_set(direction());
    removed_count_ = 0;
    factorize_new_columns(0);
  }

  PYCSX_TEAM void factorize_new_columns(int first) {
    const int* working_set = problem_.working_set();
    const double *x = problem_.x(), *g = problem_.gradient();
    double* sign = this->sign();
    Team::for_each(problem_.size - first, [=](int i) {
      const int j = working_set[first + i];
      sign[first + i] = std::copysign(1.0, x[j] != 0 ? x[j] : g[j]);
    });
    problem_.compute_cosines(first, [=, factor = factor_](int i, int k, double cosine) {
      factor.row(k)[i] = sign[k] != 0 ? cosine : 0;
    });
    factor_.extend(first, problem_.size, direction());
  }

  PYCSX_TEAM void step_to_minimum() {
    const int size = problem_.size, *working_set = problem_.working_set();
    const double *inverse_norms = problem_.inverse_norm(), *a = problem_.norm(),
                 *t = problem_.threshold();
    double *x = problem_.x(), *sign = this->sign(), *reduced_gradient = this->reduced_gradient(),
           *d = direction();
    double* ratios = this->zero_crossing_ratio();
    const bool positive = problem_.params.positive;
    Team::for_each(size, [=, g = problem_.gradient()](int i) {
      const int j = working_set[i];
      reduced_gradient[i] = sign[i] != 0 ? (g[j] - sign[i] * t[j]) * inverse_norms[j] : 0;
    });
    for (double remaining_fraction = 1; !problem_.should_stop();) {
      ++problem_.iterations;
      Team::for_each(size, [=](int i) { d[i] = reduced_gradient[i] * remaining_fraction; });
      factor_.solve(d, size);
      // The full step's movement toward zero, relative to the coefficient. An unpenalized,
      // unconstrained coefficient may change sign, so its ratio is 0.
      const auto compute_zero_crossing_ratio = [=](int i) {
        const int j = working_set[i];
        const bool moves_toward_zero = sign[i] * d[i] < 0 && (positive || t[j] > 0);
        return moves_toward_zero ? std::fabs(d[i] / (a[j] * x[j])) : 0;
      };
      const double max_ratio = Team::reduce_max(size, compute_zero_crossing_ratio,
                                                [=](int i, double r) { ratios[i] = r; });
      const double step_length = max_ratio > 1 ? 1 / max_ratio : 1;
      Team::for_each_scalar(size, [=](int i) {
        if (sign[i] == 0) return;
        const int j = working_set[i];
        const double updated = x[j] + step_length * d[i] * inverse_norms[j];
        const bool is_blocking = max_ratio > 1 && ratios[i] == max_ratio;
        x[j] = ratios[i] > 0 && (updated * sign[i] < 0 || is_blocking) ? 0 : updated;
      });
      if (!(max_ratio > 1)) return;
      for (int i = size - 1; i >= 0; --i) {
        if (ratios[i] != max_ratio) continue;
        Team::run_once([=, is_inactive = problem_.is_inactive()] {
          sign[i] = reduced_gradient[i] = 0, is_inactive[working_set[i]] = 1;
        });
        factor_.remove(i, size, d);
        ++removed_count_;
      }
      remaining_fraction *= 1 - step_length;
    }
  }

  Problem& problem_;
  Cholesky<Team> factor_;
  int removed_count_ = 0;
};

}  // namespace pycsx
