// The first stage: coordinate descent on a growing working set, with continuation on the
// thresholds.
//
// It runs in float, with the columns and y normalized. Each round starts from a gradient computed
// in double.
#pragma once

#include "lasso/problem.h"

namespace pycsx {

template <typename Problem>
class LassoDescent {
  using Team = typename Problem::Team;

 public:
  PYCSX_TEAM explicit LassoDescent(Problem& problem) : problem_(problem) {}

  // Discards the cosines, which run() otherwise keeps from its last call.
  PYCSX_TEAM void reset() { prepared_size_ = 0; }

  // Runs until convergence or until descent stalls. The gradient and gap are current on return.
  PYCSX_TEAM void run() {
    const double *t = problem_.threshold(), *inverse_norms = problem_.inverse_norm();
    const double mean_threshold =
        Team::reduce_sum(problem_.n(), [=](int j) { return t[j] * inverse_norms[j]; }) /
        problem_.n();
    // If each round takes a pass over a large matrix, fewer and longer rounds are faster, until the
    // cosines of a large working set cost more than that pass.
    const bool has_long_rounds = Problem::kHasMatrix && !problem_.params.gram &&
                                 int64_t(problem_.params.m) * problem_.n() >= 1 << 20;
    const int initial_count = min_i64(48, 8 + problem_.params.m / 5);
    float target_violation = INFINITY;
    int slow_round_count = 0;
    for (bool is_stalled = false;;) {
      problem_.update_gradient_and_gap();
      if (problem_.is_converged() || problem_.should_stop() || is_stalled) return;
      // Raising all thresholds by continuation_offset excludes columns that would later be removed
      // again.
      const int max_added_count =
          max_i64(initial_count, has_long_rounds && fill_ratio() > 0.4 ? problem_.support_size() / 3
                                                                       : problem_.size);
      double continuation_offset = (fill_ratio() >= 0.25 ? 0.4
                                    : has_long_rounds    ? 0.1
                                                         : 0.2) *
                                   problem_.max_violation;
      if (continuation_offset < (has_long_rounds ? 2 : 0.5) * mean_threshold)
        continuation_offset = 0;
      // On coherent columns, many steps below the tolerance can keep the violation from falling.
      if (float violation = problem_.max_violation / problem_.y_norm;
          violation < target_violation) {
        target_violation = 0.9f * violation, slow_round_count = 0;
      } else if (continuation_offset > 0 && ++slow_round_count == kMaxSlowRounds) {
        return;
      }
      const double cutoff = problem_.find_top_k_threshold(max_added_count, continuation_offset);
      if (continuation_offset > 0) continuation_offset = std::fmax(continuation_offset, cutoff);
      const double required_step = 0.6 * problem_.tol * problem_.objective /
                                   std::fmax(problem_.weighted_l1_norm, problem_.y_norm);
      const double step_tolerance = continuation_offset > 0
                                        ? (has_long_rounds ? 0.3 : 0.5) * continuation_offset
                                        : std::fmin(required_step, 0.1 * problem_.max_violation);
      // A large support is refined further, because its factorization costs hundreds of sweeps.
      const bool is_refined = Problem::kHasMatrix && problem_.support_size() >= kMinRefinedSize &&
                              problem_.gap < 0.05 && continuation_offset == 0 &&
                              step_tolerance < kMinRelativeStep * problem_.y_norm &&
                              step_tolerance > kMinRefinedStep * problem_.y_norm;
      const double min_step = is_refined ? 0 : kMinRelativeStep * problem_.y_norm;
      if (step_tolerance < min_step &&
          (continuation_offset > 0 || problem_.max_violation < 100 * min_step))
        return;
      if (problem_.size == problem_.layout.capacity) return;
      problem_.add_to_working_set(cutoff, max_added_count);
      if (!extend_cosines(prepared_size_)) return;
      prepared_size_ = problem_.size;
      const int64_t first_iteration = problem_.iterations;
      const bool has_converged = run_sweeps(
          continuation_offset, std::fmax(step_tolerance, min_step),
          is_refined ? std::fmax(1e3 * problem_.max_violation, 1e-3 * problem_.y_norm) : INFINITY);
      is_stalled = !has_converged && continuation_offset == 0;
      // More than m non-zeros are linearly dependent, and only Newton steps remove the excess.
      if constexpr (Problem::kHasMatrix) {
        is_stalled |= problem_.support_size() > problem_.params.get_row_count() &&
                      problem_.iterations - first_iteration > kMaxDependentSweeps;
      }
    }
  }

 private:
  static constexpr double kMinRelativeStep = 1e-7;  // relative to |y|: the resolution of float
  static constexpr double kMinRefinedStep = 1e-9;
  static constexpr int kMaxSlowRounds = 12, kMinRefinedSize = 200, kMaxDependentSweeps = 14;
  static constexpr float kMaxCoherence = 0.95f;  // descent converges too slowly above this cosine

  // Working set size over m. The condition number grows with it.
  PYCSX_TEAM float fill_ratio() const {
    return float(problem_.size) / problem_.params.get_row_count();
  }

  PYCSX_TEAM float* row(int i) const {
    return reinterpret_cast<float*>(problem_.matrix()) + i * int64_t(problem_.layout.pitch);
  }
  PYCSX_TEAM float* float_slot_array(int index) const {
    return reinterpret_cast<float*>(problem_.slot_array(2 + index));
  }

  // The number of computed entries in each row of cosines.
  PYCSX_TEAM int* filled_lengths() const { return reinterpret_cast<int*>(float_slot_array(4)); }

  PYCSX_TEAM void fill_row(int i) const {
    const int first = filled_lengths()[i], size = problem_.size,
              *working_set = problem_.working_set();
    float* cosines = row(i);
    if (const double* gram = problem_.params.gram; gram && Team::kFillsLazily) {
      const double *inverse_norms = problem_.inverse_norm(),
                   *products = gram + working_set[i] * int64_t(problem_.n());
      Team::for_each_scalar(size - first, [=, scale = inverse_norms[working_set[i]]](int k) {
        cosines[first + k] =
            products[working_set[first + k]] * inverse_norms[working_set[first + k]] * scale;
      });
    }
    Team::for_each(align_up<float>(size) - size, [=](int k) { cosines[size + k] = 0; });
    Team::run_once([&] { filled_lengths()[i] = size; });
  }

  // Prepares the rows of slots [first, size). Returns false if the columns are too coherent for
  // coordinate descent.
  PYCSX_TEAM bool extend_cosines(int first) const {
    Team::for_each(problem_.size - first,
                   [new_lengths = filled_lengths() + first](int i) { new_lengths[i] = 0; });
    if (!(problem_.params.gram && Team::kFillsLazily))
      problem_.compute_float_cosines(first, row(0));
    // The first columns are a sufficient sample, because all of them correlate with y.
    for (int i = first; i < min_i64(problem_.size, 4); ++i) {
      fill_row(i);
      const auto get_coherence = [=, r = row(i)](int k) { return k == i ? 0.0 : std::fabs(r[k]); };
      if (Team::reduce_max(problem_.size, get_coherence) > kMaxCoherence) return false;
    }
    return true;
  }

  // Sweeps until every step is below `step_tolerance`, or for about the cost of an exact solve.
  // Returns whether the tolerance was reached. The part of a coefficient beyond `max_magnitude`
  // stays fixed, in double, so that float resolves smaller steps of the rest.
  PYCSX_TEAM bool run_sweeps(double continuation_offset, double step_tolerance,
                             double max_magnitude) {
    const int size = problem_.size, padded = align_up<float>(size),
              *working_set = problem_.working_set();
    const double *a = problem_.norm(), *inverse_norms = problem_.inverse_norm(),
                 scale = problem_.y_norm, inverse_scale = 1 / scale;
    const float relaxation = std::fmin(1.4f, 1 + 0.33f * fill_ratio());
    const auto get_free_part = [=](double value, int j) {
      if constexpr (!Problem::kHasMatrix) return value;
      const double limit = max_magnitude * inverse_norms[j];
      return value > limit ? limit : value < -limit ? -limit : value;
    };
    float *x = float_slot_array(0), *g = float_slot_array(1), *upper = float_slot_array(2),
          *lower = float_slot_array(3);
    Team::for_each(size, [=, x_double = problem_.x(), gradient = problem_.gradient(),
                          t = problem_.threshold(), positive = problem_.params.positive](int i) {
      const int j = working_set[i];
      x[i] = get_free_part(x_double[j], j) * a[j] * inverse_scale;
      g[i] = gradient[j] * inverse_norms[j] * inverse_scale;
      upper[i] = relaxation * (t[j] * inverse_norms[j] + continuation_offset) * inverse_scale;
      lower[i] = positive ? -INFINITY : -upper[i];
    });
    Team::for_each(padded - size, [=](int i) {
      x[size + i] = g[size + i] = upper[size + i] = lower[size + i] = 0;
    });

    const auto get_filled_row = [&, filled_lengths = filled_lengths()](int i) {
      if (Team::kFillsLazily && filled_lengths[i] < size) fill_row(i);
      return row(i);
    };
    const auto update_coordinate = [=](auto x, auto g, auto upper, auto lower) {
      const auto z = x + relaxation * g, clamped = z < upper ? z : upper;
      return z - (clamped > lower ? clamped : lower);
    };
    bool has_converged = false;
    for (int sweep = 0; sweep < 14 + size / 10 && !has_converged && !problem_.should_stop();
         ++sweep) {
      has_converged = Team::sweep_coordinates(x, g, upper, lower, size, get_filled_row,
                                              update_coordinate) < step_tolerance * inverse_scale;
      ++problem_.iterations;
    }
    Team::for_each(size, [=, x_double = problem_.x()](int i) {
      const int j = working_set[i];
      x_double[j] = x_double[j] - get_free_part(x_double[j], j) + x[i] * scale * inverse_norms[j];
    });
    problem_.invalidate_gradient();
    return has_converged;
  }

  Problem& problem_;
  int prepared_size_ = 0;  // the number of slots that extend_cosines has prepared
};

}  // namespace pycsx
