// One signal's problem, iterate and certificate, in double for either precision of the data.
#pragma once

#include <algorithm>
#include <vector>

#include "core/cpu/team.h"
#include "group_lasso/params.h"
#include "group_lasso/products.h"
#include "lasso/gap.h"

namespace pycsx {

class GroupLassoProblem {
 public:
  GroupLassoProblem(const GroupLassoSetup& setup, bool is_single)
      : setup(setup),
        plane_count(setup.plane_count()),
        x(int64_t(plane_count) * setup.n),
        gradient(x.size()),
        inverse_scales(setup.group_count),
        thresholds(setup.group_count),
        violations(setup.group_count),
        is_single_(is_single),
        own_correlations_(x.size()),
        residual_(setup.gram ? 0 : int64_t(plane_count) * setup.m),
        column_energies_(setup.n),
        dual_norms_(setup.group_count) {
    support_.reserve(setup.n);
    for (int group = 0; group < setup.group_count; ++group) {
      const Span span = get_columns(group);
      const double scale = *std::max_element(setup.norms + span.begin, setup.norms + span.end);
      inverse_scales[group] = scale > 0 ? 1 / scale : 0;
    }
  }

  const GroupLassoSetup& setup;
  const int plane_count;
  std::vector<double> x, gradient;     // (planes, n); the gradient is A'(y - A x)
  std::vector<double> inverse_scales;  // for each group, 1 / its largest column norm, or 0
  std::vector<double> thresholds;      // for each group

  // Set by update_gradient_and_gap().
  std::vector<double> violations;  // for each group, (dual norm - threshold) / scale
  double max_violation, gap;
  GapTerms terms;

  Span get_columns(int group) const {
    return {setup.group_offsets[group], setup.group_offsets[group + 1]};
  }
  const double* get_column(int column) const {
    return setup.columns + int64_t(column) * setup.matrix_part_count() * setup.m;
  }
  const double* get_gram_row(int column) const {
    return setup.gram + int64_t(column) * setup.matrix_part_count() * setup.n;
  }

  // Initializes the iterate for `signal`. Returns whether y is finite.
  template <typename T>
  bool load_signal(const GroupLassoParams<T>& params, int64_t signal) {
    const int64_t y_size = int64_t(plane_count) * setup.m;
    const double* y = y_ = params.y + signal * y_size;
    const double y_norm = terms.y_norm =
        std::sqrt(SimdTeam::reduce_sum(y_size, [=](int i) { return y[i] * y[i]; }));
    if (!(y_norm < INFINITY)) return false;
    if (!params.correlations && !setup.row_powers) correlate_columns(y, own_correlations_.data());
    correlations_ =
        params.correlations ? params.correlations + signal * x.size() : own_correlations_.data();

    std::fill(thresholds.begin(), thresholds.end(), params.lam[signal]);
    for (int group = 0; params.weights && group < setup.group_count; ++group) {
      thresholds[group] *= params.weights[params.has_batched_weights * signal * setup.n +
                                          setup.column_order[get_columns(group).begin]];
    }
    std::fill(x.begin(), x.end(), 0);
    if (params.x0 && y_norm > 0) {
      const double lower_bound = setup.positive ? 0 : -INFINITY;
      for_each_unknown(params.x0 + signal * x.size(), [&](T value, int64_t index, int column) {
        if (value > lower_bound && value < INFINITY && setup.norms[column] > 0) x[index] = value;
      });
    }
    return true;
  }

  template <typename T>
  void store_result(const GroupLassoParams<T>& params, int64_t signal, bool is_finite) const {
    for_each_unknown(params.x + signal * x.size(),
                     [&](T& value, int64_t index, int) { value = is_finite ? x[index] : NAN; });
    params.gap[signal] = is_finite ? gap : NAN;
  }

  // Returns the groups in which x is not zero.
  std::vector<int> find_active_groups() {
    compute_group_norms(x.data(), -INFINITY);
    std::vector<int> groups(setup.group_count);
    groups.resize(SimdTeam::select_indices(dual_norms_.data(), setup.group_count, 0, groups.data(),
                                           setup.group_count));
    return groups;
  }

  int get_support_size() const { return support_.size(); }
  const double* get_measurements() const { return y_; }

  // x must be zero outside `groups`.
  void update_gradient_and_gap(const std::vector<int>& groups) {
    update_support(groups);
    setup.is_matrix_complex ? update_gradient<true>() : update_gradient<false>();
    terms.gradient_dot_x = multiply_by_iterate(gradient.data());
    terms.residual_energy = std::fmax(
        0, terms.y_norm * terms.y_norm - multiply_by_iterate(correlations_) - terms.gradient_dot_x);
    update_violations();
    set_gap(terms.dual_shrinkage * terms.dual_shrinkage * terms.residual_energy);
  }

  // Sets the gap to that at a multiple of `dual` (planes, m). There must be no Gram matrix.
  void update_gap_at(const double* dual) {
    update_support(find_active_groups());
    setup.is_matrix_complex ? update_residual<true>() : update_residual<false>();
    correlate_columns(dual, gradient.data());
    const double* r = residual_.data();
    terms.gradient_dot_x = multiply_by_iterate(gradient.data());
    terms.residual_energy =
        SimdTeam::reduce_sum(residual_.size(), [=](int i) { return r[i] * r[i]; });
    update_violations();
    set_gap(SimdTeam::reduce_sum(residual_.size(), [=, scale = 1 - terms.dual_shrinkage](int i) {
      return (r[i] - scale * dual[i]) * (r[i] - scale * dual[i]);
    }));
  }

 private:
  void update_support(const std::vector<int>& groups) {
    const int64_t n = setup.n;
    double penalty = 0, weighted_norm = 0;
    support_.clear();
    for (const int group : groups) {
      double group_energy = 0;
      for (int64_t j = get_columns(group).begin; j < get_columns(group).end; ++j) {
        double energy = 0;
        for (int plane = 0; plane < plane_count; ++plane)
          energy += x[plane * n + j] * x[plane * n + j];
        if (energy == 0) continue;
        support_.push_back(j);
        group_energy += energy, weighted_norm += setup.norms[j] * std::sqrt(energy);
      }
      penalty += thresholds[group] * std::sqrt(group_energy);
    }
    terms.penalty = penalty, terms.weighted_l1_norm = weighted_norm;
  }

  double multiply_by_iterate(const double* values) const {
    double total = 0;
    for (int64_t first = 0; first < int64_t(x.size()); first += setup.n) {
      for (const int j : support_) total += values[first + j] * x[first + j];
    }
    return total;
  }

  void set_gap(double squared_distance) {
    gap = is_single_ ? terms.compute_relative_gap<float>(squared_distance)
                     : terms.compute_relative_gap<double>(squared_distance);
  }

  void update_violations() {
    const double margin = terms.get_rounding_margin();
    compute_group_norms(gradient.data(), setup.positive ? 0 : -INFINITY);
    const double *dual_norms = dual_norms_.data(), *t = thresholds.data();
    double* violation = violations.data();
    max_violation = SimdTeam::reduce_max(
        setup.group_count,
        [=, factors = inverse_scales.data()](int g) {
          return (dual_norms[g] - t[g]) * factors[g] - margin;
        },
        [=](int g, double value) { violation[g] = value; });
    terms.dual_shrinkage =
        SimdTeam::reduce_max(setup.group_count, [=, factors = inverse_scales.data()](int g) {
          return violation[g] > 0 ? violation[g] / (dual_norms[g] * factors[g]) : 0;
        });
  }

  // Calls body(value, index in x, column) for each value of one signal in the caller's layout.
  template <typename T, typename F>
  void for_each_unknown(T* values, F&& body) const {
    const int64_t n = setup.n, part_count = 1 + setup.is_complex;
    for (int plane = 0; plane < plane_count; ++plane) {
      T* first = values + plane / part_count * n * part_count + plane % part_count;
      for (int j = 0; j < n; ++j) body(first[setup.column_order[j] * part_count], plane * n + j, j);
    }
  }

  // Sets dual_norms_ to the group norms of max(values, lower_bound).
  void compute_group_norms(const double* values, double lower_bound) {
    const bool has_single_columns = setup.group_count == setup.n;
    double *norms = dual_norms_.data(),
           *energies = has_single_columns ? norms : column_energies_.data();
    std::fill_n(energies, setup.n, 0);
    for (int plane = 0; plane < plane_count; ++plane, values += setup.n) {
      SimdTeam::for_each(setup.n, [=](int j) {
        const double value = values[j] < lower_bound ? lower_bound : values[j];
        energies[j] += value * value;
      });
    }
    for (int group = 0, j = 0; !has_single_columns && group < setup.group_count; ++group) {
      double energy = 0;
      for (; j < setup.group_offsets[group + 1]; ++j) energy += energies[j];
      norms[group] = energy;
    }
    SimdTeam::for_each(setup.group_count, [=](int g) { norms[g] = std::sqrt(norms[g]); });
  }

  void correlate_columns(const double* vectors, double* out) const {
    const auto column = [&](int j) { return get_column(j); };
    const auto store = [&](int j, int64_t plane, double value) {
      out[plane * setup.n + j] = value;
    };
    if (setup.is_matrix_complex) {
      correlate_rows<true>(vectors, plane_count, setup.m, 0, setup.n, column, store);
    } else {
      correlate_rows<false>(vectors, plane_count, setup.m, 0, setup.n, column, store);
    }
  }

  // Sets `out` (planes, length) to `base` minus the rows of the support times x.
  template <bool kIsComplex, typename Row>
  void subtract_support(std::vector<double>& out, const double* base, int length, Row get_row) {
    std::copy_n(base, out.size(), out.data());
    subtract_row_products<kIsComplex>(
        out.data(), plane_count, length, length, support_.size(),
        [&](int k) { return get_row(support_[k]); },
        [&](int k, int64_t plane) { return x[plane * setup.n + support_[k]]; });
  }

  template <bool kIsComplex>
  void update_residual() {
    subtract_support<kIsComplex>(residual_, y_, setup.m, [&](int j) { return get_column(j); });
  }

  template <bool kIsComplex>
  void update_gradient() {
    if (setup.gram || support_.empty()) {
      return subtract_support<kIsComplex>(gradient, correlations_, setup.n,
                                          [&](int j) { return get_gram_row(j); });
    }
    update_residual<kIsComplex>();
    correlate_columns(residual_.data(), gradient.data());
  }

  const bool is_single_;  // whether x is rounded to float
  const double *y_, *correlations_;
  std::vector<double> own_correlations_, residual_, column_energies_, dual_norms_;
  std::vector<int> support_;
};

}  // namespace pycsx
