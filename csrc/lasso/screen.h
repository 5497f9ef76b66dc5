// Safe screening, for a CPU: skips the entries of A'r that are provably below their thresholds.
//
// Each column a has an upper bound on |a'u|, where u = r / |r|. The bound grows by |a| times the
// distance that u moves. A bound that exceeds the threshold is recomputed from an 8-bit copy of A,
// and only if it still exceeds the threshold is the exact product computed.
#pragma once

#include <algorithm>
#include <vector>

#include "core/cpu/memory.h"
#include "core/cpu/team.h"
#include "lasso/params.h"

namespace pycsx {

// Quantization costs about as much as the gradients of one solve.
template <typename T>
bool benefits_from_screening(const LassoParams<T>& params) {
  const bool has_several_lams = params.lam_rule != LamRule::kGiven || params.path_length > 2;
  return has_several_lams && !params.gram && !params.is_indirect() && params.n > 2 * params.m &&
         params.m >= 32 && params.m <= 1 << 16;
}

// Entry i of column j is within scale j / 2 of scale j * values[j * pitch + i].
struct QuantizedColumns {
  static constexpr int kMaxValue = 127;

  template <typename T>
  QuantizedColumns(const LassoParams<T>& params, const LaunchContext& context)
      : pitch(round_up(params.m, 32)), values(new int8_t[pitch * params.n]), scales(params.n) {
    prefer_huge_pages(values.get(), pitch * params.n);
    const int thread_count = select_thread_count(context, pitch * params.n);
    parallel_for(thread_count, params.n, [&, m = params.m](int64_t j, int) {
      const T* column = params.columns + j * m;
      int8_t* out = values.get() + j * pitch;
      const double peak = SimdTeam::reduce_max(m, [=](int i) { return std::fabs(column[i]); });
      const T factor = peak > 0 ? kMaxValue / peak : 0;
      scales[j] = factor < INFINITY ? peak / kMaxValue : INFINITY;
      SimdTeam::for_each(m, [=](int i) {
        const T value = column[i] * factor;
        out[i] = int((std::fabs(value) < kMaxValue + T(0.4) ? value : 0) + T(128.5)) - 128;
      });
      std::fill(out + m, out + pitch, 0);
    });
  }

  int64_t pitch;
  std::unique_ptr<int8_t[]> values;
  std::vector<double> scales;
};

template <typename T>
class Screen {
 public:
  Screen(const LassoParams<T>& params, const QuantizedColumns& quantized)
      : params_(params),
        quantized_(quantized),
        bounds_(params.n),
        excess_(params.n),
        direction_(params.m),
        quantized_direction_(quantized.pitch),
        candidates_(params.n) {}

  void reset() {
    std::fill(bounds_.begin(), bounds_.end(), INFINITY);
    std::fill(direction_.begin(), direction_.end(), 0);
    distance_ = 0;
  }

  // Sets gradient[j] to the product of column j and `residual`, or to 0 if the column is inactive
  // and the magnitude of that product is below its threshold.
  void correlate(const double* residual, const double* norms, const double* thresholds,
                 const double* is_inactive, double* gradient) {
    const int m = params_.m, n = params_.n;
    const double residual_norm =
        std::sqrt(SimdTeam::reduce_sum(m, [=](int i) { return residual[i] * residual[i]; }));
    if (!(residual_norm > 1e-140 && residual_norm < INFINITY))
      return SimdTeam::multiply_rows(params_.columns, n, m, residual, gradient);
    const auto [step, slack] = update_direction(residual, 1 / residual_norm);

    double *bounds = bounds_.data(), *excess = excess_.data();
    SimdTeam::for_each(n, [=, distance = distance_](int j) {
      const double bound = (bounds[j] + norms[j] * distance) * residual_norm;
      excess[j] = bound < thresholds[j] * is_inactive[j] ? 0 : 1;
      gradient[j] = 0;
    });
    int* candidates = candidates_.data();
    const int count = SimdTeam::select_indices(excess, n, 0, candidates, n);
    int exact_count = 0;
    for (int k = 0; k < count; ++k) {
      const int j = candidates[k];
      prefetch_column(candidates[std::min(k + kPrefetchDistance, count - 1)]);
      double bound = INFINITY;
      if (is_inactive[j])
        bound = quantized_.scales[j] * (step * std::abs(multiply_quantized(j)) + slack);
      bounds[j] = bound - norms[j] * distance_;
      if (!(bound * residual_norm < thresholds[j])) candidates[exact_count++] = j;
    }
    SimdTeam::multiply_selected_rows(
        exact_count, [&](int k) { return params_.columns + int64_t(candidates[k]) * m; }, m,
        residual,
        [&](int k, double product) {
          const int j = candidates[k];
          gradient[j] = product;
          bounds[j] = std::fabs(product) / residual_norm + norms[j] * (kRoundingError - distance_);
        });
  }

 private:
  static constexpr int kPrefetchDistance = 4;  // columns
  static constexpr double kRoundingError = 1e-10;

  // |a'u| is at most the scale of a times (step * |the quantized product| + slack).
  struct Quantization {
    double step, slack;
  };

  Quantization update_direction(const double* residual, double inverse_norm) {
    const int m = params_.m;
    double* u = direction_.data();
    const double squared_distance = SimdTeam::reduce_sum(m, [=](int i) {
      const double change = residual[i] * inverse_norm - u[i];
      u[i] = residual[i] * inverse_norm;
      return change * change;
    });
    distance_ += std::sqrt(squared_distance) + kRoundingError;
    const auto get_magnitude = [=](int i) { return std::fabs(u[i]); };
    const int max_value = min_i64(INT16_MAX, INT32_MAX / QuantizedColumns::kMaxValue / m) - 1;
    const double step = SimdTeam::reduce_max(m, get_magnitude) / max_value;
    SimdTeam::for_each(m, [=, out = quantized_direction_.data()](int i) { out[i] = u[i] / step; });
    return {step, 0.51 * SimdTeam::reduce_sum(m, get_magnitude) + 128.0 * m * step};
  }

  int multiply_quantized(int j) const {
    const int8_t* column = quantized_.values.get() + j * quantized_.pitch;
    const int16_t* u = quantized_direction_.data();
    int total = 0;
    for (int i = 0, end = quantized_.pitch & -32; i < end; ++i) total += column[i] * u[i];
    return total;
  }

  void prefetch_column(int j) const {
    for (int offset = 0; offset < quantized_.pitch; offset += 64)
      __builtin_prefetch(quantized_.values.get() + j * quantized_.pitch + offset);
  }

  const LassoParams<T>& params_;
  const QuantizedColumns& quantized_;
  std::vector<double> bounds_;  // on |a'u|, minus |a| times distance_
  std::vector<double> excess_, direction_;
  std::vector<int16_t> quantized_direction_;
  std::vector<int> candidates_;
  double distance_;  // the total that u has moved
};

}  // namespace pycsx
