// The signal-domain step of an iteration.
#pragma once

#include "message_passing/residual.h"

namespace pycsx {

// Returns exp(-x) for x >= 0, and exactly zero for x >= 60. Unlike std::exp, it vectorizes.
template <typename T>
PYCSX_INLINE T exp_negative(T x) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52, kTerms = sizeof(T) == 4 ? 6 : 12;
  // Adding this constant leaves the nearest integer plus the exponent bias in the lowest bits.
  constexpr T kRoundingConstant = T(Bits(3) << (kMantissa - 1)) + (sizeof(T) == 4 ? 127 : 1023);
  const T log2_value = -T(1.4426950408889634) * x, rounded = log2_value + kRoundingConstant;
  const T remainder = (log2_value - (rounded - kRoundingConstant)) * T(0.6931471805599453);
  T series = 1;
  PYCSX_UNROLL
  for (int k = kTerms; k > 0; --k) series = 1 + series * (remainder * (T(1) / k));
  union {
    T value;
    Bits bits;
  } power_of_two{rounded};
  power_of_two.bits <<= kMantissa;
  return x < 60 ? series * power_of_two.value : T(0);
}

// Each denoiser sets gain[j] such that x = gain * r, and returns the ratio of its error variance to
// the noise variance.

template <int kReals, typename Team, typename T>
PYCSX_TEAM T compute_soft_threshold_gains(int n, const IterationSettings<T>& settings, const T* r,
                                          T* gain, SignalSummary<T>& summary) {
  const T threshold = settings.threshold_factor * std::sqrt(summary.variance);
  T cutoff = INFINITY, sums[4];
  if (const int retained = settings.support_size; retained > 0) {
    Team::for_each(n, [=](int j) { gain[j] = compute_energy<kReals>(r, j); });
    T low = 0;
    cutoff = Team::reduce_max(n, [=](int j) { return gain[j]; });
    for (int bisection = 0, count = 0; count != retained && bisection < 60; ++bisection) {
      const T middle = low ? std::sqrt(low) * std::sqrt(cutoff) : cutoff / 16;
      count = Team::reduce_sum(n, [=](int j) { return T(gain[j] > middle); });
      (count > retained ? low : cutoff) = middle;
    }
  }
  Team::accumulate(n, sums, [=](int j, T& divergence, T&, T&, T&) PYCSX_LAMBDA {
    const T square = compute_energy<kReals>(r, j),
            magnitude = kReals == 1 ? std::fabs(r[j]) : std::sqrt(square);
    const T shrinkage = square > cutoff ? T(0) : threshold / magnitude;
    gain[j] = magnitude <= threshold ? T(0) : 1 - shrinkage;
    divergence += magnitude <= threshold ? T(0) : kReals == 1 ? T(1) : 1 - shrinkage / 2;
  });
  return summary.divergence = sums[0] / n;
}

// The posterior mean under a Bernoulli-Gaussian mixture, and one expectation-maximization step.
template <int kReals, int kComponents, typename Team, typename T>
PYCSX_TEAM T compute_mixture_gains(int n, const T* prior, const IterationSettings<T>& settings,
                                   const T* r, T* gain, SignalSummary<T>& summary) {
  // Gains below kMinGain become exact zeros, which costs about 0.02 dB and makes x sparse.
  constexpr T kMinGain = T(0.03), kExponentFactor = kReals / T(2);
  const T noise = summary.variance * settings.threshold_factor, precision = 1 / noise,
          odds = summary.odds, scale = summary.scale;
  T sums[4];
  Team::accumulate(n, sums, [=](int j, T& divergence, T& error, T& active, T& energy) PYCSX_LAMBDA {
    const T q = compute_energy<kReals>(r, j) * precision;
    T shrinkage[kComponents], total = 0, first_moment = 0, second_moment = 0, relative = 0;
    PYCSX_UNROLL
    for (int c = 0; c < kComponents; ++c)
      shrinkage[c] = noise / (noise + scale * prior[(2 * c + 1) * n + j]);
    PYCSX_UNROLL
    for (int c = 0; c < kComponents; ++c) {
      T weight =
          odds * prior[2 * c * n + j] * (kReals == 1 ? std::sqrt(shrinkage[c]) : shrinkage[c]);
      if (c + 1 < kComponents)
        weight *= exp_negative(kExponentFactor * q * (shrinkage[c] - shrinkage[kComponents - 1]));
      total += weight, first_moment += weight * shrinkage[c],
          second_moment += weight * shrinkage[c] * shrinkage[c];
      relative += weight * shrinkage[c] * (q * (1 - shrinkage[c]) + 1);
    }
    // Use moments of the shrinkage (1 - gain): those of the gain cancel when q is large.
    const T spike = exp_negative(kExponentFactor * q * (1 - shrinkage[kComponents - 1])),
            inverse = 1 / (total + spike);
    const T mean = (first_moment + spike) * inverse, retained = 1 - mean;
    const T shrinkage_variance = kComponents == 1 ? spike * inverse * (total * inverse) *
                                                        (1 - shrinkage[0]) * (1 - shrinkage[0])
                                                  : (second_moment + spike) * inverse - mean * mean;
    const T variance_term = q * std::fabs(shrinkage_variance);
    gain[j] = retained <= kMinGain ? T(0) : 1 - mean * (1 / (1 - kMinGain));
    divergence += retained <= kMinGain ? T(0) : retained - kMinGain + variance_term;
    error += retained + variance_term, active += total * inverse, energy += relative * inverse;
  });
  const T expected = Team::reduce_sum(n, [=](int j) {
    const T total_odds = odds * (prior[j] + (kComponents > 1 ? prior[2 * n + j] : 0));
    return total_odds / (1 + total_odds);
  });
  const auto compute_odds = [=](T count) { return (count + T(0.5)) / (n - count + T(0.5)); };
  summary.odds = clamp_min(
      odds * std::pow(compute_odds(sums[2]) / compute_odds(expected), settings.odds_rate), T(1e-6));
  summary.scale *= std::pow((sums[3] + T(0.5)) / (sums[2] + T(0.5)), settings.scale_rate);
  summary.divergence = sums[0] / (n * (1 - kMinGain));
  return sums[1] / n;
}

// `r` holds A'u on entry.
template <int kReals, typename Team, typename T>
PYCSX_TEAM void denoise(const MessageScheme<T>& scheme, const SignalState<T>& state, int iteration,
                        T* r) {
  const IterationSettings<T> settings = scheme.get_settings(iteration);
  const int n = scheme.n;
  const bool is_vamp = scheme.rule == Rule::kVector;
  T *x = state.x, *base = state.base, *gain = state.gain, sums[4];
  SignalSummary<T> summary = *state.summary;
  Team::for_each(n * kReals, [=, source = is_vamp ? base : x](int j) { r[j] += source[j]; });
  const T divergence = summary.divergence;
  T error =
      scheme.component_count == 0
          ? compute_soft_threshold_gains<kReals, Team>(n, settings, r, gain, summary)
      : scheme.component_count == 1
          ? compute_mixture_gains<kReals, 1, Team>(n, scheme.prior, settings, r, gain, summary)
          : compute_mixture_gains<kReals, 2, Team>(n, scheme.prior, settings, r, gain, summary);
  // The divergence is discontinuous where entries cross the threshold, which causes limit cycles
  // around the fixed point. When tol > 0, damp it in proportion to `change`.
  if (scheme.tol > 0 && iteration > 2 && 30 * summary.change < 1) {
    summary.divergence = divergence + 30 * summary.change * (summary.divergence - divergence);
    if (scheme.component_count == 0) error = summary.divergence;
  }
  Team::accumulate(n, sums, [=](int j, T& steps, T& squares, T&, T&) PYCSX_LAMBDA {
    PYCSX_UNROLL
    for (int part = 0; part < kReals; ++part) {
      const T next = gain[j] * r[j * kReals + part], step = next - x[j * kReals + part];
      x[j * kReals + part] = next, steps += step * step, squares += next * next;
    }
  });
  summary.change = sums[0] == 0 ? T(0) : std::sqrt(sums[0] / std::fmax(sums[1], kMinVariance<T>));
  summary.iterations = iteration + 1;
  // The first iterations can all return zero while the noise estimate is still decreasing.
  summary.is_finished = scheme.tol > 0 && ((summary.change < scheme.tol && iteration > 1) ||
                                           !(sums[1] < T(1e12) * n));
  if (is_vamp) {
    constexpr T kMaxDivergence = T(0.95);
    summary.divergence = std::fmin(summary.divergence, kMaxDivergence);
    const T damping = compute_damping(scheme.get_settings(iteration + 1), summary.divergence),
            error_ratio = std::fmin(error, kMaxDivergence);
    Team::for_each(n * kReals, [=, divergence = summary.divergence,
                                extrinsic_gain = damping / (1 - summary.divergence)](int j) {
      base[j] = extrinsic_gain * (x[j] - divergence * r[j]) + (1 - damping) * base[j];
    });
    const T deviation = damping * std::sqrt(summary.variance * error_ratio / (1 - error_ratio)) +
                        (1 - damping) * std::sqrt(summary.error);
    summary.error = clamp_min(deviation * deviation, kMinVariance<T>);
  }
  Team::run_once([&] { *state.summary = summary; });
}

// Runs one of the two steps on one signal.
template <typename Team, typename T>
PYCSX_TEAM void run_signal_step(const MessageScheme<T>& scheme, bool is_denoising, int iteration,
                                T* memory, T* product) {
  const SignalState<T> state(scheme, memory);
  if (state.summary->is_finished) return;
  if (!is_denoising) {
    return scheme.is_complex ? update_residual<2, Team>(scheme, state, iteration, product)
                             : update_residual<1, Team>(scheme, state, iteration, product);
  }
  scheme.is_complex ? denoise<2, Team>(scheme, state, iteration, product)
                    : denoise<1, Team>(scheme, state, iteration, product);
}

}  // namespace pycsx
