// The reverse mode of one step on one signal. `d_NAME` is the loss's derivative by NAME.
#pragma once

#include "message_passing/denoise.h"
#include "message_passing_grad/params.h"

namespace pycsx {

// An entry's posterior probabilities. Index 0 and 1 are the Gaussians, and 2 is the spike at zero.
template <int kReals, typename T>
struct Posterior {
  static constexpr T kMinGain = T(0.03), kExponentFactor = kReals / T(2);
  T q, shrinkage[3], probability[3], mean, variance;

  PYCSX_INLINE Posterior(const T* prior, int n, int j, T relative_energy, T odds, T relative_scale)
      : q(relative_energy) {
    PYCSX_UNROLL
    for (int c = 0; c < 2; ++c) {
      shrinkage[c] = 1 / (1 + relative_scale * prior[(2 * c + 1) * n + j]);
      probability[c] =
          odds * prior[2 * c * n + j] * (kReals == 1 ? std::sqrt(shrinkage[c]) : shrinkage[c]);
    }
    shrinkage[2] = 1;
    probability[0] *= exp_negative(kExponentFactor * q * (shrinkage[0] - shrinkage[1]));
    probability[2] = exp_negative(kExponentFactor * q * (1 - shrinkage[1]));
    const T inverse = 1 / (probability[0] + probability[1] + probability[2]);
    mean = variance = 0;
    PYCSX_UNROLL
    for (int c = 0; c < 3; ++c) probability[c] *= inverse, mean += probability[c] * shrinkage[c];
    PYCSX_UNROLL
    for (int c = 0; c < 3; ++c)
      variance += probability[c] * (shrinkage[c] - mean) * (shrinkage[c] - mean);
  }

  PYCSX_INLINE bool is_retained() const { return 1 - mean > kMinGain; }
  PYCSX_INLINE T get_energy(int c) const { return shrinkage[c] * (q * (1 - shrinkage[c]) + 1); }
};

template <int kReals, typename Team, typename T>
class StepBackward {
 public:
  PYCSX_TEAM StepBackward(const MessageGradientParams<T>& params, int64_t signal)
      : params_(params),
        scheme_(params.scheme),
        signal_(signal),
        before_(get_state(params.before)),
        after_(get_state(params.after)),
        d_state_(get_state(params.adjoint)),
        d_summary_(*d_state_.summary) {}

  PYCSX_TEAM void run() {
    if (params_.is_denoising) {
      differentiate_denoiser();
    } else if (scheme_.rule != Rule::kVector) {
      differentiate_onsager_residual();
    } else if (params_.iteration > 0) {  // the first one depends on no setting
      differentiate_vector_residual();
    } else {
      return;
    }
    Team::run_once([&] { *d_state_.summary = d_summary_; });
  }

 private:
  using Settings = IterationSettings<T>;
  static constexpr T kMaxDivergence = T(0.95), kMinGain = Posterior<kReals, T>::kMinGain;

  PYCSX_TEAM SignalState<T> get_state(const T* memory) const {
    return {scheme_, const_cast<T*>(memory) + signal_ * SignalState<T>::size(scheme_)};
  }

  PYCSX_TEAM void add_to_setting(int iteration, T Settings::* field, T value) const {
    const int64_t length = scheme_.schedule_length;
    Settings& row = params_.schedule_gradient[signal_ * length + min_i64(iteration, length - 1)];
    Team::run_once([&] { row.*field += value; });
  }

  PYCSX_TEAM void differentiate_damping(int iteration, T damping, T d_damping) {
    if (damping == scheme_.get_settings(iteration).step_size) {
      add_to_setting(iteration, &Settings::step_size, d_damping);
    } else {
      d_summary_.divergence -= T(1.5) * d_damping;
    }
  }

  // VAMP's update of `base` and `error`. Returns the derivative by `error_ratio`.
  PYCSX_TEAM T differentiate_extrinsic_message(const T* r, T damping, T error_ratio) {
    const SignalSummary<T>&input = *before_.summary, &output = *after_.summary;
    const T divergence = output.divergence, gain = damping / (1 - divergence);
    T sums[4];
    Team::accumulate(scheme_.n * kReals, sums,
                     [=, x = after_.x, base = before_.base, d_base = d_state_.base](
                         int j, T& a, T& b, T& c, T&) PYCSX_LAMBDA {
                       a += d_base[j] * (x[j] - divergence * r[j]);
                       b += d_base[j] * r[j], c += d_base[j] * base[j];
                     });
    const T ratio = std::fmin(error_ratio, kMaxDivergence),
            fresh = std::sqrt(input.variance * ratio / (1 - ratio)), old = std::sqrt(input.error),
            d_deviation =
                output.error > kMinVariance<T> ? 2 * d_summary_.error / std::sqrt(output.error) : 0;
    d_summary_.divergence += gain * (sums[0] / (1 - divergence) - sums[1]);
    differentiate_damping(params_.iteration + 1, damping,
                          sums[0] / (1 - divergence) - sums[2] + d_deviation * (fresh - old));
    if (divergence == kMaxDivergence) d_summary_.divergence = 0;
    d_summary_.variance = d_deviation * damping * fresh / 2;
    d_summary_.error = d_deviation * (1 - damping) * old / 2;
    const bool is_clamped = ratio == kMaxDivergence || ratio < kMinVariance<T>;
    return is_clamped ? 0 : d_summary_.variance / (ratio * (1 - ratio));
  }

  PYCSX_TEAM void differentiate_denoiser() {
    const int n = scheme_.n, iteration = params_.iteration;
    const Settings settings = scheme_.get_settings(iteration);
    const SignalSummary<T>&input = *before_.summary, &output = *after_.summary;
    const T *r = params_.product + signal_ * n * kReals, *prior = scheme_.prior;
    T *gradient = params_.gradient + signal_ * n * kReals, *d_base = d_state_.base,
      *d_prior = params_.log_prior_gradient + signal_ * 4 * n, sums[4];
    const T precision = 1 / (input.variance * settings.threshold_factor), odds = input.odds;
    const auto get_posterior = [=, scale = input.scale * precision](int j) PYCSX_LAMBDA {
      return Posterior<kReals, T>(prior, n, j, compute_energy<kReals>(r, j) * precision, odds,
                                  scale);
    };
    Team::accumulate(n, sums, [=](int j, T& error, T& active, T& energy, T& expected) PYCSX_LAMBDA {
      const auto p = get_posterior(j);
      error += 1 - p.mean + p.q * p.variance, active += p.probability[0] + p.probability[1];
      energy += p.probability[0] * p.get_energy(0) + p.probability[1] * p.get_energy(1);
      const T total_odds = odds * (prior[j] + prior[2 * n + j]);
      expected += total_odds / (1 + total_odds);
    });

    // base = base_from_x * x + base_from_r * r + base_from_base * base. In AMP, `base` is x.
    T base_from_x = 1, base_from_r = 0, base_from_base = 0, d_error = 0;
    d_summary_.variance = 0;
    if (scheme_.rule == Rule::kVector) {
      const T damping = compute_damping(scheme_.get_settings(iteration + 1), output.divergence);
      base_from_x = damping / (1 - output.divergence), base_from_base = 1 - damping;
      base_from_r = -base_from_x * output.divergence;
      d_error = differentiate_extrinsic_message(r, damping, sums[0] / n) / n;
    }

    // The expectation-maximization step. Its counts have a pseudocount of 1/2.
    const T active = sums[1] + T(0.5), energy = sums[2] + T(0.5), expected = sums[3] + T(0.5),
            inactive = n - sums[1] + T(0.5), unexpected = n - sums[3] + T(0.5);
    if (output.odds <= T(1e-6)) d_summary_.odds = 0;
    add_to_setting(iteration, &Settings::odds_rate,
                   d_summary_.odds * std::log(active / inactive * (unexpected / expected)));
    add_to_setting(iteration, &Settings::scale_rate, d_summary_.scale * std::log(energy / active));
    const T d_odds_ratio = d_summary_.odds * settings.odds_rate,
            d_scale_ratio = d_summary_.scale * settings.scale_rate,
            d_active = d_odds_ratio * (1 / active + 1 / inactive) - d_scale_ratio / active,
            d_energy = d_scale_ratio / energy,
            d_expected = -d_odds_ratio * (1 / expected + 1 / unexpected),
            d_divergence = d_summary_.divergence / (n * (1 - kMinGain));

    Team::accumulate(n, sums, [=](int j, T& d_odds, T& d_scale, T& d_precision, T&) PYCSX_LAMBDA {
      constexpr T kExponentFactor = Posterior<kReals, T>::kExponentFactor;
      const auto p = get_posterior(j);
      const T gain_factor = p.is_retained() ? 1 / (1 - kMinGain) : T(0);
      T d_x[kReals], d_gain = 0;
      PYCSX_UNROLL
      for (int part = 0; part < kReals; ++part) {
        d_x[part] = gradient[j * kReals + part] + base_from_x * d_base[j * kReals + part];
        d_gain += d_x[part] * r[j * kReals + part];
      }
      const T d_term = d_error + (p.is_retained() ? d_divergence : T(0)),
              d_mean = -d_term - gain_factor * d_gain, d_variance = d_term * p.q;
      T d_probability[3], average = 0, d_q = d_term * p.variance;
      PYCSX_UNROLL
      for (int c = 0; c < 3; ++c) {
        const T deviation = p.shrinkage[c] - p.mean;
        d_probability[c] = (d_mean + d_variance * deviation) * deviation +
                           (c < 2 ? d_active + d_energy * p.get_energy(c) : T(0));
        average += p.probability[c] * d_probability[c];
      }
      const T denominator = 1 + odds * (prior[j] + prior[2 * n + j]),
              d_prior_odds = d_expected * odds / (denominator * denominator);
      // The probabilities are a softmax of log(odds) + kExponentFactor * (log(s) - q s).
      PYCSX_UNROLL
      for (int c = 0; c < 3; ++c) {
        const T s = p.shrinkage[c], d_logit = p.probability[c] * (d_probability[c] - average);
        d_q -= kExponentFactor * d_logit * (s - p.shrinkage[1]);
        if (c == 2) continue;
        d_q += d_energy * p.probability[c] * s * (1 - s);
        const T d_shrinkage =
                    d_mean + 2 * d_variance * (s - p.mean) + d_energy * (p.q * (1 - 2 * s) + 1),
                d_log_variance = (s - 1) * (p.probability[c] * s * d_shrinkage +
                                            kExponentFactor * d_logit * (1 - p.q * s)),
                d_log_odds = d_logit + d_prior_odds * prior[2 * c * n + j];
        d_prior[2 * c * n + j] += d_log_odds, d_odds += d_log_odds;
        d_prior[(2 * c + 1) * n + j] += d_log_variance, d_scale += d_log_variance;
      }
      d_precision += d_q * p.q;
      const T gain = gain_factor * (1 - kMinGain - p.mean);
      PYCSX_UNROLL
      for (int part = 0; part < kReals; ++part) {
        const int k = j * kReals + part;
        gradient[k] = gain * d_x[part] + 2 * precision * d_q * r[k] + base_from_r * d_base[k];
        d_base[k] = base_from_base * d_base[k] + gradient[k];
      }
    });
    const T d_log_noise = -sums[1] - sums[2];
    d_summary_.odds += sums[0], d_summary_.scale += sums[1];
    d_summary_.variance = input.variance > kMinVariance<T> ? d_summary_.variance + d_log_noise : 0;
    add_to_setting(iteration, &Settings::threshold_factor, d_log_noise / settings.threshold_factor);
  }

  PYCSX_TEAM void differentiate_onsager_residual() {
    const int m = scheme_.m;
    const T step = scheme_.get_settings(params_.iteration).step_size, ratio = T(scheme_.n) / m,
            coefficient = before_.summary->divergence * ratio,
            d_energy = d_summary_.variance / (after_.summary->variance * m);
    T *gradient = params_.gradient + signal_ * m * kReals, *d_z = d_state_.z, sums[4];
    Team::accumulate(m * kReals, sums,
                     [=, z = after_.z, old_z = before_.z](int i, T& d_step, T& d_coefficient, T&,
                                                          T&) PYCSX_LAMBDA {
                       const T total = d_z[i] + step * gradient[i] + 2 * d_energy * z[i];
                       d_step += gradient[i] * z[i], d_coefficient += total * old_z[i];
                       d_z[i] = coefficient * total, gradient[i] = -total;
                     });
    d_summary_.divergence = sums[1] * ratio;
    add_to_setting(params_.iteration, &Settings::step_size, sums[0]);
  }

  // One fixed-point step of split_variance, which depends on its start only through their ratio.
  struct VarianceSplit {
    T ridge, error_energy, noise_energy, error_count, noise_count, error, noise;
  };

  PYCSX_TEAM VarianceSplit split_variance_once(T ridge) const {
    T sums[4];
    Team::accumulate(scheme_.m, sums,
                     [=, z = after_.z, power = scheme_.row_energies](int i, T& a, T& b, T& c, T& d)
                         PYCSX_LAMBDA {
                           const T weight = 1 / (power[i] + ridge), fraction = ridge * weight,
                                   energy = compute_energy<kReals>(z, i);
                           a += power[i] * weight * weight * energy, c += power[i] * weight;
                           b += fraction * fraction * energy, d += fraction;
                         });
    const T prior_weight = T(0.05) * scheme_.m;
    VarianceSplit split{ridge,
                        sums[0] + prior_weight * before_.summary->error,
                        sums[1] + before_.summary->out_of_range_energy,
                        sums[2] + prior_weight,
                        sums[3] + scheme_.out_of_range_dimensions,
                        0,
                        0};
    split.error = clamp_min(split.error_energy / split.error_count, kMinVariance<T>);
    split.noise = clamp_min(split.noise_energy / split.noise_count,
                            std::fmax(kMinVariance<T>, T(1e-3) * split.error));
    return split;
  }

  // Adds to d_z. Returns the derivative by the logarithm of the predicted error.
  PYCSX_TEAM T differentiate_variance_split(const VarianceSplit& split) {
    T d_error = d_summary_.error, d_noise = d_summary_.noise, sums[4];
    if (split.noise > split.noise_energy / split.noise_count) {
      if (split.noise > kMinVariance<T>) d_error += d_noise;
      d_noise = 0;
    }
    if (split.error == kMinVariance<T>) d_error = 0;
    const T d_error_energy = d_error / split.error_energy,
            d_noise_energy = d_noise ? d_noise / split.noise_energy : 0,
            d_counts = d_error / split.error_count - d_noise / split.noise_count;
    Team::accumulate(
        scheme_.m, sums,
        [=, z = after_.z, d_z = d_state_.z, power = scheme_.row_energies, ridge = split.ridge](
            int i, T& d_ridge, T&, T&, T&) PYCSX_LAMBDA {
          const T weight = 1 / (power[i] + ridge), a = power[i] * weight, b = ridge * weight,
                  from_error = d_error_energy * weight, from_noise = d_noise_energy * b;
          d_ridge +=
              a * b * (2 * (from_noise - from_error) * compute_energy<kReals>(z, i) + d_counts);
          PYCSX_UNROLL
          for (int part = 0; part < kReals; ++part)
            d_z[i * kReals + part] += 2 * (a * from_error + b * from_noise) * z[i * kReals + part];
        });
    d_summary_.noise = sums[0], d_summary_.error = -sums[0];
    return d_error_energy * T(0.05) * scheme_.m * before_.summary->error;
  }

  PYCSX_TEAM void differentiate_vector_residual() {
    const int m = scheme_.m, n = scheme_.n;
    const SignalSummary<T>&input = *before_.summary, &output = *after_.summary;
    const T *z = after_.z, *power = scheme_.row_energies, ridge = output.noise / output.error;
    T *gradient = params_.gradient + signal_ * m * kReals, *d_z = d_state_.z,
      *d_extrinsic = d_state_.extrinsic_residual, sums[4];
    Team::accumulate(m, sums, [=](int i, T& a, T& b, T& c, T&) PYCSX_LAMBDA {
      const T weight = 1 / (power[i] + ridge);
      a += power[i] * weight, b += ridge * weight, c += power[i] * weight * ridge * weight;
    });
    const T scale = n / sums[0], scale_slope = sums[2] / sums[0],
            variance_slope = scale_slope + sums[2] / (n - m + sums[1]);
    const T d_ridge =
        d_summary_.variance * variance_slope + Team::reduce_sum(m, [=](int i) PYCSX_LAMBDA {
          const T weight = 1 / (power[i] + ridge);
          T d_log_gain = 0;
          PYCSX_UNROLL
          for (int part = 0; part < kReals; ++part) {
            const int k = i * kReals + part;
            const T through_u = scale * weight * (gradient[k] - power[i] * d_extrinsic[k]);
            d_z[k] += d_extrinsic[k] + through_u, d_log_gain += through_u * z[k];
          }
          return d_log_gain * (scale_slope - ridge * weight);
        });
    d_summary_.error += d_summary_.variance - d_ridge, d_summary_.noise += d_ridge;

    const VarianceSplit first = split_variance_once(input.noise / input.error);
    T d_predicted = differentiate_variance_split(split_variance_once(first.noise / first.error));
    d_predicted += differentiate_variance_split(first);
    d_summary_.error += d_predicted;

    const T divergence = input.divergence,
            damping = compute_damping(scheme_.get_settings(params_.iteration), divergence),
            gain = damping / (1 - divergence);
    Team::accumulate(m * kReals, sums,
                     [=, old_z = before_.z, extrinsic = before_.extrinsic_residual](
                         int i, T& a, T& b, T& c, T&) PYCSX_LAMBDA {
                       const T total = d_z[i];
                       a += total * (z[i] - old_z[i]), b += total * old_z[i];
                       c += total * extrinsic[i];
                       gradient[i] = -gain * total, d_extrinsic[i] = divergence * gradient[i];
                       d_z[i] = (1 - damping) * total;
                     });
    d_summary_.divergence = (sums[0] + damping * sums[1]) / (1 - divergence) - gain * sums[2];
    differentiate_damping(params_.iteration, damping, sums[0] / damping);
  }

  const MessageGradientParams<T>& params_;
  const MessageScheme<T>& scheme_;
  const int64_t signal_;
  const SignalState<T> before_, after_, d_state_;
  SignalSummary<T> d_summary_;
};

template <typename Team, typename T>
PYCSX_TEAM void run_signal_step_backward(const MessageGradientParams<T>& params, int64_t signal) {
  params.scheme.is_complex ? StepBackward<2, Team, T>(params, signal).run()
                           : StepBackward<1, Team, T>(params, signal).run();
}

}  // namespace pycsx
