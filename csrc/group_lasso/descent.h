// Block coordinate descent on a growing working set, with continuation on the thresholds.
//
// y and each group of columns are normalized. A round starts from a gradient computed in double,
// and only the change from it is accumulated in float, so repeated rounds reach any tolerance.
#pragma once

#include "group_lasso/anderson.h"
#include "group_lasso/problem.h"

namespace pycsx {

class BlockDescent {
 public:
  // The number of floats of scratch memory that the constructor needs.
  static int64_t get_scratch_size(const GroupLassoSetup& setup) {
    return (get_capacity(setup) * setup.matrix_part_count() + setup.plane_count()) *
           get_pitch(setup);
  }

  BlockDescent(GroupLassoProblem& problem, float* scratch)
      : problem_(problem),
        setup_(problem.setup),
        plane_count_(problem.plane_count),
        pitch_(get_pitch(setup_)),
        gradient_change_(scratch),
        cosines_(scratch + plane_count_ * pitch_) {}

  // Runs until convergence or until descent stalls, and returns the number of sweeps. The problem's
  // gap is current on return.
  int64_t run() {
    groups_.clear(), blocks_.clear(), slots_.clear();
    sweep_count_ = work_ = 0;
    const std::vector<int> active_groups = problem_.find_active_groups();
    problem_.update_gradient_and_gap(active_groups);
    if (!add_groups(active_groups)) return 0;
    const double mean_threshold =
        SimdTeam::reduce_sum(setup_.group_count,
                             [&](int group) {
                               return problem_.thresholds[group] * problem_.inverse_scales[group];
                             }) /
        setup_.group_count;
    // The splitting runs in float, and cannot certify an unpenalized group.
    const bool can_split =
        *std::min_element(problem_.thresholds.begin(), problem_.thresholds.end()) > 0 &&
        mean_threshold > 1e-4 * problem_.terms.y_norm;
    while (problem_.gap > setup_.tol / 2 && !should_stop()) {
      const bool is_growing = problem_.max_violation > 2 * mean_threshold;
      if (can_split && problem_.get_support_size() / (is_growing ? 1 : 2) > setup_.max_support_size)
        break;
      // Raising all thresholds by this offset excludes groups that would later be removed again.
      double offset = (get_fill_ratio() < 0.25 ? 0.2 : 0.4) * problem_.max_violation;
      if (offset < 0.5 * mean_threshold) offset = 0;
      if (!add_groups(select_violating_groups(offset))) break;
      const double required_step =
          0.6 * setup_.tol * problem_.terms.get_objective() /
          std::fmax(problem_.terms.weighted_l1_norm, problem_.terms.y_norm);
      const double step_tolerance =
          offset > 0 ? 0.5 * offset : std::fmin(required_step, 0.1 * problem_.max_violation);
      const bool has_moved = run_round(offset, step_tolerance / problem_.terms.y_norm);
      problem_.update_gradient_and_gap(groups_);
      if (!has_moved) break;
    }
    return sweep_count_;
  }

 private:
  static constexpr int kMaxCapacity = 2048, kInitialColumnCount = 48;

  // A group in the working set.
  struct Block {
    int first_slot, size;
    int filled_length;  // the number of computed entries in each of its rows of cosines
    double threshold;
    double step_size;  // 1 / the largest curvature that a step has encountered
  };

  struct Slot {
    int column;
    double inverse_scale;
  };

  static int64_t get_capacity(const GroupLassoSetup& setup) {
    return min_i64(setup.n, kMaxCapacity);
  }
  // An odd number of cache lines, so that rows map to different cache sets.
  static int64_t get_pitch(const GroupLassoSetup& setup) {
    return round_up(get_capacity(setup), 32) + 16;
  }

  int get_size() const { return slots_.size(); }
  int get_padded_size() const { return round_up(get_size(), kLanes<float>); }
  // Working set size over m. The condition number grows with it.
  double get_fill_ratio() const { return double(get_size()) / setup_.m; }
  float* get_row(int slot) const { return cosines_ + slot * setup_.matrix_part_count() * pitch_; }

  // Descent counts as stalled once it has done the work of a few hundred products with A.
  bool should_stop() const {
    const double max_work = (100.0 * min_i64(setup_.m, setup_.n) * setup_.n + 5e5) *
                            std::fmax(4, -std::log10(setup_.tol));
    return sweep_count_ >= setup_.max_iter || work_ > max_work || SimdTeam::is_stopped();
  }

  // Returns the groups outside the working set whose violation exceeds `offset`. If there are too
  // many, returns the largest, and raises an `offset` that is not zero to exclude the others.
  const std::vector<int>& select_violating_groups(double& offset) {
    std::vector<double>& violations = problem_.violations;
    for (const int group : groups_) violations[group] = 0;
    candidates_.clear();
    for (int group = 0; group < setup_.group_count; ++group) {
      if (violations[group] > offset) candidates_.push_back(group);
    }
    const size_t max_count = max_i64(
        groups_.size(), max_i64(8, int64_t(kInitialColumnCount) * setup_.group_count / setup_.n));
    if (candidates_.size() > max_count) {
      std::nth_element(candidates_.begin(), candidates_.begin() + max_count, candidates_.end(),
                       [&](int a, int b) { return violations[a] > violations[b]; });
      if (offset > 0) offset = violations[candidates_[max_count]];
      candidates_.resize(max_count);
    }
    return candidates_;
  }

  // Returns whether all of `groups` fit in the working set.
  bool add_groups(const std::vector<int>& groups) {
    for (const int group : groups) {
      const Span columns = problem_.get_columns(group);
      if (get_size() + columns.size() > get_capacity(setup_)) return false;
      groups_.push_back(group);
      blocks_.push_back({get_size(), int(columns.size()), 0, 0, 1});
      for (int column = columns.begin; column < columns.end; ++column)
        slots_.push_back({column, problem_.inverse_scales[group]});
    }
    return true;
  }

  // Extends the rows of `block` to the whole working set.
  template <bool kIsComplex>
  __attribute__((noinline)) void fill_rows(Block& block) {
    const int size = get_size();
    const Slot* slots = slots_.data();
    for (int i = block.first_slot; i < block.first_slot + block.size; ++i) {
      const auto store = [=, row = get_row(i), pitch = pitch_, scale = slots[i].inverse_scale](
                             int k, int part, double product) {
        row[part * pitch + k] = product * slots[k].inverse_scale * scale;
      };
      if (!setup_.gram) {
        correlate_rows<kIsComplex>(
            problem_.get_column(slots[i].column), 1 + kIsComplex, setup_.m, block.filled_length,
            size, [&](int k) { return problem_.get_column(slots[k].column); }, store);
      }
      for (int part = 0; part < 1 + kIsComplex; ++part) {
        if (setup_.gram) {
          const double* products = problem_.get_gram_row(slots[i].column) + part * setup_.n;
          for (int k = block.filled_length; k < size; ++k)
            store(k, part, products[slots[k].column]);
        }
        pycsx::store(get_row(i) + part * pitch_ + size, Vec<float>{});
      }
    }
    block.filled_length = size;
  }

  // Takes a proximal gradient step on each block in turn, and returns the largest step's norm. A
  // template argument of 0 stands for a count that is only known at run time.
  template <bool kIsComplex, int kPlaneCount, int kBlockSize>
  __attribute__((noinline)) double sweep_blocks(double relaxation) {
    const int plane_count = kPlaneCount ? kPlaneCount : plane_count_, length = get_padded_size();
    const int64_t pitch = pitch_;
    const double lower_bound = setup_.positive ? 0 : -INFINITY;
    double max_energy = 0, local_steps[kPlaneCount * kBlockSize + 1];
    double* steps = kBlockSize ? local_steps : steps_.data();
    for (Block& block : blocks_) {
      const int first = block.first_slot, size = kBlockSize ? kBlockSize : block.size;
      double* x = x_.data() + int64_t(first) * plane_count;
      const double* initial_gradient = initial_gradient_.data() + int64_t(first) * plane_count;
      const auto for_each_value = [&, changes = gradient_change_ + first](auto body) PYCSX_LAMBDA {
        for (int k = 0; k < size; ++k) {
          for (int plane = 0; plane < plane_count; ++plane)
            body(k * plane_count + plane, changes[plane * pitch + k]);
        }
      };
      const double step_size = relaxation * block.step_size,
                   threshold = step_size * block.threshold;
      double energy = 0, step_energy = 0, curvature = 0;
      for_each_value([&](int e, double change) {
        const double value = x[e] + step_size * (initial_gradient[e] + change);
        steps[e] = !kIsComplex && value < lower_bound ? lower_bound : value;
        energy += steps[e] * steps[e];
      });
      double factor = 0;
      if (energy > threshold * threshold) factor = 1 - threshold / std::sqrt(energy);
      for_each_value([&](int e, double change) {
        const double updated = factor * steps[e];
        steps[e] = updated - x[e], x[e] = updated;
        step_energy += steps[e] * steps[e], curvature += steps[e] * change;
      });
      if (step_energy == 0) continue;
      max_energy = std::max(max_energy, step_energy);

      if (block.filled_length < get_size()) fill_rows<kIsComplex>(block);
      subtract_row_products<kIsComplex>(
          gradient_change_, plane_count, pitch, length, size,
          [&](int k) { return cosines_ + (first + k) * (1 + kIsComplex) * pitch; },
          [&](int k, int plane) { return float(steps[k * plane_count + plane]); });
      work_ += size * (length + 64);
      if (size == 1) continue;
      // The cosines are at most 1, so a larger curvature than `size` is a rounding error.
      for_each_value([&](int e, double change) { curvature -= steps[e] * change; });
      if (curvature * block.step_size > step_energy)
        block.step_size = std::max(step_energy / curvature, 1.0 / size);
    }
    return std::sqrt(max_energy);
  }

  double sweep(double relaxation) {
    ++sweep_count_;
    if (!setup_.is_matrix_complex) {
      return plane_count_ == 1 ? sweep_blocks<false, 1, 0>(relaxation)
                               : sweep_blocks<false, 0, 0>(relaxation);
    }
    const bool has_scalar_blocks = plane_count_ == 2 && setup_.group_count == setup_.n;
    return has_scalar_blocks ? sweep_blocks<true, 2, 1>(relaxation)
                             : sweep_blocks<true, 0, 0>(relaxation);
  }

  // Calls body(slot, plane, index in x_).
  template <typename F>
  PYCSX_INLINE void for_each_unknown(F&& body) const {
    for (int64_t plane = 0; plane < plane_count_; ++plane) {
      for (int64_t slot = 0; slot < get_size(); ++slot)
        body(slot, plane, slot * plane_count_ + plane);
    }
  }

  // Sweeps until every step is below `step_tolerance`, or until the working set should be checked
  // again. Returns whether x changed.
  bool run_round(double offset, double step_tolerance) {
    const int64_t count = int64_t(get_size()) * plane_count_, n = setup_.n;
    const double scale = problem_.terms.y_norm, inverse_scale = 1 / scale;
    x_.resize(count), initial_gradient_.resize(count), steps_.resize(count);
    x_history_.resize((kAndersonDepth + 1) * count), change_history_.resize(x_history_.size());
    std::fill_n(gradient_change_, plane_count_ * pitch_, 0);
    for_each_unknown([&](int64_t slot, int64_t plane, int64_t e) {
      const auto [column, factor] = slots_[slot];
      x_[e] = problem_.x[plane * n + column] / factor * inverse_scale;
      initial_gradient_[e] = problem_.gradient[plane * n + column] * factor * inverse_scale;
    });
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const double threshold = problem_.thresholds[groups_[i]];
      blocks_[i].threshold =
          (threshold * problem_.inverse_scales[groups_[i]] + offset) * inverse_scale;
    }

    const double relaxation = std::fmin(1.55, 1 + 0.25 * get_fill_ratio());
    const int64_t initial_work = work_, last_sweep = sweep_count_ + 16 + get_size() / 8;
    for (int depth = 0;;) {
      if (sweep(relaxation) <= step_tolerance || sweep_count_ == last_sweep || should_stop()) break;
      for_each_unknown([&](int64_t slot, int64_t plane, int64_t e) {
        x_history_[depth * count + e] = x_[e];
        change_history_[depth * count + e] = gradient_change_[plane * pitch_ + slot];
      });
      if (depth++ == kAndersonDepth) extrapolate(), depth = 0;
    }
    for_each_unknown([&](int64_t slot, int64_t plane, int64_t e) {
      problem_.x[plane * n + slots_[slot].column] = x_[e] * scale * slots_[slot].inverse_scale;
    });
    return work_ > initial_work;
  }

  // Replaces x_ by a combination of the last iterates if that lowers the objective. The gradient is
  // affine in x, so the same combination gives it.
  void extrapolate() {
    const int64_t count = x_.size();
    const auto weights = compute_anderson_weights(x_history_.data(), count);
    double *x = x_history_.data(), *change = change_history_.data();  // replaces the oldest
    const double* last_change = change + kAndersonDepth * count;
    double increase = 0;
    for (int64_t e = 0; e < count; ++e) {
      x[e] = change[e] = 0;
      for (int k = 0; k < kAndersonDepth; ++k) {
        x[e] += weights[k] * x[(k + 1) * count + e];
        change[e] += weights[k] * change[(k + 1) * count + e];
      }
      increase -= (x[e] - x_[e]) * (initial_gradient_[e] + (change[e] + last_change[e]) / 2);
    }
    for (const Block& block : blocks_) {
      double energy = 0, last_energy = 0;
      for (int64_t k = 0, e = int64_t(block.first_slot) * plane_count_;
           k < int64_t(block.size) * plane_count_; ++k, ++e) {
        if (setup_.positive && x[e] < 0) return;
        energy += x[e] * x[e], last_energy += x_[e] * x_[e];
      }
      increase += block.threshold * (std::sqrt(energy) - std::sqrt(last_energy));
    }
    if (!(increase < 0)) return;
    for_each_unknown([&](int64_t slot, int64_t plane, int64_t e) {
      x_[e] = x[e], gradient_change_[plane * pitch_ + slot] = change[e];
    });
  }

  GroupLassoProblem& problem_;
  const GroupLassoSetup& setup_;
  const int plane_count_;
  const int64_t pitch_;
  float* gradient_change_;  // (planes, pitch): since the start of the round
  float* cosines_;          // (capacity, matrix parts, pitch)
  std::vector<int> groups_, candidates_;
  std::vector<Block> blocks_;
  std::vector<Slot> slots_;
  std::vector<double> x_, initial_gradient_, steps_;  // (slots, planes)
  std::vector<double> x_history_, change_history_;    // (kAndersonDepth + 1, slots, planes)
  int64_t sweep_count_;
  int64_t work_;  // the number of cosines read, with an allowance for each row's overhead
};

}  // namespace pycsx
