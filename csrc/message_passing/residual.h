// The measurement-domain step of an iteration.
#pragma once

#include <cmath>

#include "message_passing/params.h"

namespace pycsx {

template <typename T>
inline constexpr T kMinVariance = kEpsilon<T> * kEpsilon<T>;

template <typename T>
PYCSX_INLINE T clamp_min(T value, T minimum) {
  return value < minimum ? minimum : value;  // NaN stays NaN
}

// kReals is the number of reals per value: 2 for complex values, else 1.
template <int kReals, typename T>
PYCSX_INLINE T compute_energy(const T* values, int i) {
  if constexpr (kReals == 1) return values[i] * values[i];
  return values[2 * i] * values[2 * i] + values[2 * i + 1] * values[2 * i + 1];
}

// z = y - A base is updated recursively. This limit on damping keeps its rounding error bounded.
template <typename T>
PYCSX_INLINE T compute_damping(const IterationSettings<T>& settings, T divergence) {
  return std::fmin(settings.step_size, T(1.5) * (1 - divergence));
}

// Row i of z has variance row_energies[i] * error + noise. Takes two fixed-point steps toward the
// maximum-likelihood pair, with the denoiser's predicted error as a prior worth 5% of the rows.
template <int kReals, typename Team, typename T>
PYCSX_TEAM void split_variance(const MessageScheme<T>& scheme, const T* z,
                               SignalSummary<T>& summary) {
  const T predicted_error = summary.error, prior_weight = T(0.05) * scheme.m,
          *row_energies = scheme.row_energies;
  for (int iteration = 0; iteration < 2; ++iteration) {
    const T total = summary.error + summary.noise, error = summary.error / total,
            noise = summary.noise / total, inverse_total = 1 / total;
    T sums[4];
    Team::accumulate(scheme.m, sums, [=](int i, T& a, T& b, T& c, T& d) PYCSX_LAMBDA {
      const T weight = 1 / (row_energies[i] * error + noise),
              normalized_energy = compute_energy<kReals>(z, i) * inverse_total * weight;
      a += row_energies[i] * weight * normalized_energy, b += row_energies[i] * weight,
          c += weight * normalized_energy, d += weight;
    });
    summary.error *= (sums[0] * error + prior_weight * predicted_error / summary.error) /
                     (sums[1] * error + prior_weight);
    summary.noise *= (sums[2] * noise + summary.out_of_range_energy / summary.noise) /
                     (sums[3] * noise + scheme.out_of_range_dimensions);
    summary.error = clamp_min(summary.error, kMinVariance<T>);
    summary.noise = clamp_min(summary.noise, std::fmax(kMinVariance<T>, T(1e-3) * summary.error));
  }
}

// `product` holds A x on entry and u on return.
template <int kReals, typename Team, typename T>
PYCSX_TEAM void update_residual(const MessageScheme<T>& scheme, const SignalState<T>& state,
                                int iteration, T* product) {
  const IterationSettings<T> settings = scheme.get_settings(iteration);
  const int m = scheme.m;
  const T *y = state.y, *row_energies = scheme.row_energies;
  T *z = state.z, *extrinsic_residual = state.extrinsic_residual, sums[4];
  SignalSummary<T> summary = *state.summary;
  if (iteration == 0)
    summary.odds = summary.scale = 1, summary.error = T(m) / scheme.n, summary.noise = T(0.1);

  if (scheme.rule != Rule::kVector) {
    const T onsager_coefficient =
        scheme.rule == Rule::kOnsager ? summary.divergence * scheme.n / m : 0;
    Team::accumulate(m * kReals, sums,
                     [=, step = settings.step_size](int i, T& squares, T&, T&, T&) PYCSX_LAMBDA {
                       const T value = z[i] = y[i] - product[i] + onsager_coefficient * z[i];
                       product[i] = step * value, squares += value * value;
                     });
    summary.variance = sums[0] / m;
  } else {
    const T damping = iteration ? compute_damping(settings, summary.divergence) : 1,
            gain = damping / (1 - summary.divergence);
    Team::for_each(m * kReals, [=, divergence = summary.divergence](int i) {
      z[i] = gain * (y[i] - product[i] - divergence * extrinsic_residual[i]) + (1 - damping) * z[i];
    });
    split_variance<kReals, Team>(scheme, z, summary);
    const T noise_to_error = summary.noise / summary.error;
    Team::accumulate(m, sums, [=](int i, T& a, T& b, T&, T&) PYCSX_LAMBDA {
      const T weight = 1 / (row_energies[i] + noise_to_error);
      a += row_energies[i] * weight, b += noise_to_error * weight;
    });
    // The LMMSE estimate, scaled so that its error is uncorrelated with the error in `base`.
    const T scale = scheme.n / sums[0];
    summary.variance = summary.error * (scheme.n - m + sums[1]) / sums[0];
    Team::for_each(m, [=](int i) {
      const T weight = scale / (row_energies[i] + noise_to_error);
      PYCSX_UNROLL
      for (int part = 0; part < kReals; ++part) {
        const int k = i * kReals + part;
        product[k] = weight * z[k], extrinsic_residual[k] = z[k] - row_energies[i] * product[k];
      }
    });
  }
  summary.variance = clamp_min(summary.variance, kMinVariance<T>);
  Team::run_once([&] { *state.summary = summary; });
}

}  // namespace pycsx
