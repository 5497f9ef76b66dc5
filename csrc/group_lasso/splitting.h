// Over-relaxed Douglas-Rachford steps in float, for a matrix with orthogonal rows.
//
// A step is one product with A and one with its adjoint. Several signals share each product, and a
// signal that has finished passes its slot to the next. y and each group of columns are normalized.
#pragma once

#include <functional>

#include "group_lasso/problem.h"
#include "matmul/panels.h"

namespace pycsx {

// The normalized matrix and its adjoint, packed into panels. A complex product takes three real
// ones: with the real parts, the imaginary parts, and their sums.
class SplittingMatrix {
 public:
  explicit SplittingMatrix(const GroupLassoProblem& problem)
      : m_(problem.setup.m), n_(problem.setup.n), is_complex_(problem.setup.is_matrix_complex) {
    for (int term = 0; term < (is_complex_ ? 3 : 1); ++term) {
      forward_[term].resize(n_ * get_pitch(m_)), adjoint_[term].resize(m_ * get_pitch(n_));
      for (int group = 0; group < problem.setup.group_count; ++group) {
        const double scale = problem.inverse_scales[group];
        for (int64_t j = problem.get_columns(group).begin; j < problem.get_columns(group).end;
             ++j) {
          const double* column = problem.get_column(j);
          for (int64_t i = 0; i < m_; ++i) {
            const double real = term == 1 ? 0 : column[i], imaginary = term ? column[m_ + i] : 0;
            forward_[term][(i / kWidth * n_ + j) * kWidth + i % kWidth] =
                (real + imaginary) * scale;
            adjoint_[term][(j / kWidth * m_ + i) * kWidth + j % kWidth] =
                (real - imaginary) * scale;
          }
        }
      }
    }
  }

  // The distance between the planes of vectors of this length. The padding must be finite.
  static int64_t get_pitch(int length) { return round_up(length, kWidth) | kWidth; }

  // `scratch` holds half as many planes as `in` and `out` together.
  void multiply(bool is_adjoint, const float* in, int plane_count, float* out,
                float* scratch) const {
    const int inner = is_adjoint ? m_ : n_, outer = is_adjoint ? n_ : m_;
    const int64_t in_pitch = get_pitch(inner), out_pitch = get_pitch(outer);
    const int stride = 1 + is_complex_, count = plane_count / stride;
    const auto multiply_term = [&](int term, const float* left, int left_stride, float* result,
                                   int result_stride) {
      const float* panels = (is_adjoint ? adjoint_ : forward_)[term].data();
      for (int64_t first = 0; first < outer; first += kWidth) {
        multiply_panel(left, left_stride * in_pitch, count, panels + first * inner, inner,
                       result + first, result_stride * out_pitch, kWidth, false);
      }
    };
    multiply_term(0, in, stride, out, stride);
    if (!is_complex_) return;
    float *sums = scratch, *mixed = scratch + count * in_pitch;
    for (int64_t k = 0; k < count; ++k) {
      SimdTeam::for_each(inner, [=, real = in + 2 * k * in_pitch](int i) {
        sums[k * in_pitch + i] = real[i] + real[in_pitch + i];
      });
    }
    multiply_term(1, in + in_pitch, 2, out + out_pitch, 2);
    multiply_term(2, sums, 1, mixed, 1);
    for (int64_t k = 0; k < count; ++k) {
      SimdTeam::for_each(outer, [=, real = out + 2 * k * out_pitch](int i) {
        const float first = real[i], second = real[out_pitch + i];
        real[i] = first - second, real[out_pitch + i] = mixed[k * out_pitch + i] - first - second;
      });
    }
  }

 private:
  static constexpr int kWidth = kPanelWidth<float>;

  const int m_, n_;
  const bool is_complex_;
  std::vector<float> forward_[3], adjoint_[3];
};

class Splitting {
 public:
  // One signal. `u` is the scaled dual variable, and the next step starts from the point x - u.
  struct Slot {
    GroupLassoProblem problem;
    int64_t signal = -1, *iterations = nullptr;
    int step = 0, next_check = 0, best_step = 0;
    int dual_index = -1;  // of its dual point among the adjoint's inputs, if this step has a check
    float rho = 0, best_gap = 0;
    std::vector<float> x{}, u{}, previous_x{}, previous_dual{};  // (planes, n pitch)
    std::vector<float> y{}, residual{}, image{};  // (planes, m pitch); `image` is A (x + u)
    std::vector<float> thresholds{};              // (n pitch): of each column's group
  };

  Splitting(const GroupLassoProblem& prototype, const SplittingMatrix& matrix, int64_t signal_count)
      : setup_(prototype.setup),
        matrix_(matrix),
        plane_count_(prototype.plane_count),
        m_pitch_(SplittingMatrix::get_pitch(setup_.m)),
        n_pitch_(SplittingMatrix::get_pitch(setup_.n)),
        m_size_(plane_count_ * m_pitch_),
        n_size_(plane_count_ * n_pitch_),
        powers_(m_size_),
        norms_(n_pitch_) {
    const int64_t slot_count =
        min_i64(signal_count, ceil_div(kRowCount * setup_.matrix_part_count(), plane_count_));
    slots_.reserve(slot_count);
    for (int64_t i = 0; i < slot_count; ++i) slots_.push_back({prototype});
    // The adjoint also takes one dual point for each slot.
    short_vectors_.resize(2 * slot_count * m_size_), long_vectors_.resize(2 * slot_count * n_size_);
    scratch_.resize(slot_count * (m_size_ + n_size_));
    for (int plane = 0; plane < plane_count_; ++plane)
      std::copy_n(setup_.row_powers, setup_.m, powers_.data() + plane * m_pitch_);
    mean_power_ = SimdTeam::reduce_sum(setup_.m, [&](int i) { return powers_[i]; }) / setup_.m;
  }

  // `load_signal` fills a slot's signal, problem and iterations, or returns false. `store_result`
  // receives a slot whose problem has the final x and gap.
  void run(const std::function<bool(Slot&)>& load_signal,
           const std::function<void(const Slot&)>& store_result) {
    std::vector<Slot*> active;
    for (Slot& slot : slots_) {
      if (load_signal(slot)) start(slot), active.push_back(&slot);
    }
    float *short_vectors = short_vectors_.data(), *long_vectors = long_vectors_.data();
    while (!active.empty() && !SimdTeam::is_stopped()) {
      const int64_t count = active.size();
      for (int64_t k = 0; k < count; ++k) {
        SimdTeam::for_each(n_size_, [point = long_vectors + k * n_size_, x = active[k]->x.data(),
                                     u = active[k]->u.data()](int e) { point[e] = x[e] - u[e]; });
      }
      matrix_.multiply(false, long_vectors, count * plane_count_, short_vectors, scratch_.data());
      int64_t total = count;
      for (int64_t k = 0; k < count; ++k) {
        Slot& slot = *active[k];
        slot.dual_index = slot.step == slot.next_check && slot.step > 0 ? total++ : -1;
        take_data_step(slot, short_vectors + k * m_size_);
      }
      matrix_.multiply(true, short_vectors, total * plane_count_, long_vectors, scratch_.data());
      for (int64_t k = 0; k < count; ++k) {
        Slot& slot = *active[k];
        if (slot.dual_index < 0 || !check_gap(slot)) {
          take_proximal_step(slot, long_vectors + k * n_size_);
          continue;
        }
        store_result(slot);
        load_signal(slot) ? start(slot) : void(active[k] = nullptr);
      }
      active.erase(std::remove(active.begin(), active.end(), nullptr), active.end());
    }
  }

 private:
  static constexpr int kRowCount = 4 * kBlockRows, kMaxStalledSteps = 100, kMaxSteps = 1000;
  static constexpr int kRhoInterval = 10, kFirstCheck = 20;
  static constexpr float kRelaxation = 1.8f;
  // Times rho: the weight of the residual in the dual point, for rows whose power is near zero.
  static constexpr float kResidualWeight = 1.f / 16;

  // Calls body(index in the problem, index in the slot, scale of the group) for each unknown.
  template <typename F>
  void for_each_unknown(const Slot& slot, F&& body) const {
    for (int64_t plane = 0; plane < plane_count_; ++plane) {
      for (int group = 0, j = 0; group < setup_.group_count; ++group) {
        for (; j < setup_.group_offsets[group + 1]; ++j)
          body(plane * setup_.n + j, plane * n_pitch_ + j, group);
      }
    }
  }

  void start(Slot& slot) const {
    const GroupLassoProblem& problem = slot.problem;
    const double inverse_norm = 1 / problem.terms.y_norm;
    for (auto* values : {&slot.x, &slot.u, &slot.previous_x, &slot.previous_dual})
      values->assign(n_size_, 0);
    for (auto* values : {&slot.y, &slot.residual, &slot.image}) values->assign(m_size_, 0);
    slot.thresholds.assign(n_pitch_, 0);
    for_each_unknown(slot, [&](int64_t source, int64_t e, int group) {
      const double factor = problem.inverse_scales[group];
      slot.x[e] = factor > 0 ? problem.x[source] * inverse_norm / factor : 0;
      if (e < n_pitch_) slot.thresholds[e] = problem.thresholds[group] * factor * inverse_norm;
    });
    for (int64_t plane = 0; plane < plane_count_; ++plane) {
      for (int i = 0; i < setup_.m; ++i)
        slot.y[plane * m_pitch_ + i] =
            problem.get_measurements()[plane * setup_.m + i] * inverse_norm;
    }
    // The ratio of the expected norms of the dual variable and of x.
    const float* t = slot.thresholds.data();
    const float dual_energy = SimdTeam::reduce_sum(setup_.n, [=](int j) { return t[j] * t[j]; });
    slot.rho = limit_rho(2.5f * std::sqrt(dual_energy * setup_.group_count / setup_.n));
    slot.step = slot.best_step = 0, slot.best_gap = INFINITY;
    slot.next_check = std::clamp<int64_t>(setup_.max_iter - *slot.iterations, 1, kFirstCheck);
  }

  float limit_rho(float rho) const {
    return std::fmin(std::fmax(rho, 1e-5f * mean_power_), 3 * mean_power_);
  }

  // Replaces A (x - u) in `values` by the weighted residual of the data step. A x and A u follow
  // from it and from A (x + u), whose recursion shrinks its own error tenfold in each step.
  void take_data_step(Slot& slot, float* values) {
    const float *y = slot.y.data(), *powers = powers_.data();
    float *image = slot.image.data(), *residual = slot.residual.data();
    if (slot.step == 0) std::copy_n(values, m_size_, image);
    if (slot.dual_index >= 0) {
      // The splitting's dual variable is feasible, and equals A' residual at the optimum. The
      // regularized solution of that equation is a better dual point than the residual.
      SimdTeam::for_each(m_size_, [=, dual = short_vectors_.data() + slot.dual_index * m_size_,
                                   rho = slot.rho](int i) {
        residual[i] = y[i] - (image[i] + values[i]) / 2;
        dual[i] = ((image[i] - values[i]) / 2 + kResidualWeight * residual[i]) * rho /
                  (powers[i] + kResidualWeight * rho);
      });
    }
    SimdTeam::for_each(m_size_, [=, rho = slot.rho](int i) {
      const float x = (image[i] + values[i]) / 2, point = values[i];
      values[i] = (y[i] - point) / (powers[i] + rho);
      image[i] += kRelaxation * (point + powers[i] * values[i] - x);
    });
  }

  void take_proximal_step(Slot& slot, const float* direction) {
    float *x = slot.x.data(), *u = slot.u.data(), *factors = norms_.data();
    SimdTeam::for_each(n_size_, [=](int e) { u[e] += x[e] + kRelaxation * (direction[e] - u[e]); });
    const float lower_bound = get_lower_bound();
    compute_group_norms(u, lower_bound);
    SimdTeam::for_each(n_pitch_, [=, t = slot.thresholds.data(), step = 1 / slot.rho](int j) {
      factors[j] = factors[j] > t[j] * step ? 1 - t[j] * step / factors[j] : 0;
    });
    for (int plane = 0; plane < plane_count_; ++plane, x += n_pitch_, u += n_pitch_) {
      SimdTeam::for_each(n_pitch_, [=](int j) {
        x[j] = (u[j] < lower_bound ? lower_bound : u[j]) * factors[j];
        u[j] -= x[j];
      });
    }
    ++slot.step, ++*slot.iterations;
    adapt_rho(slot);
  }

  // Both variables should move equally far. rho changes finitely often, so the steps converge.
  void adapt_rho(Slot& slot) const {
    const int count = slot.step / kRhoInterval;
    if (slot.step % kRhoInterval || (count & (count - 1))) return;
    float *x = slot.x.data(), *u = slot.u.data();
    float *previous_x = slot.previous_x.data(), *previous_dual = slot.previous_dual.data();
    float totals[4];
    SimdTeam::accumulate(
        n_size_, totals, [=, rho = slot.rho](int e, float& primal, float& dual, float&, float&) {
          const float dx = x[e] - previous_x[e], du = rho * u[e] - previous_dual[e];
          primal += dx * dx, dual += du * du;
          previous_x[e] = x[e], previous_dual[e] = rho * u[e];
        });
    const float ratio = 1.3f * std::sqrt(totals[1] / totals[0]) / slot.rho;
    if (count == 1 || !(ratio > 0 && ratio < INFINITY)) return;
    const float rho = limit_rho(slot.rho * std::clamp(ratio, 0.1f, 10.f));
    // The error that this leaves in `image` has decayed by the next check.
    SimdTeam::for_each(n_size_, [=, factor = slot.rho / rho](int e) { u[e] *= factor; });
    slot.rho = rho;
    const int remaining = min_i64(setup_.max_iter - *slot.iterations, kMaxSteps);
    slot.next_check = max_i64(slot.next_check, slot.step + min_i64(remaining, 4));
  }

  // Estimates the gap in float, and verifies it in double. Returns whether the signal has finished.
  bool check_gap(Slot& slot) {
    const float *dual = short_vectors_.data() + slot.dual_index * m_size_,
                *gradient = long_vectors_.data() + slot.dual_index * n_size_;
    const float *x = slot.x.data(), *t = slot.thresholds.data(), *r = slot.residual.data(),
                *norms = norms_.data();
    compute_group_norms(gradient, get_lower_bound());
    const float scale = 1 - SimdTeam::reduce_max(setup_.n, [=](int j) {
                          return norms[j] > t[j] ? 1 - t[j] / norms[j] : 0;
                        });
    compute_group_norms(x, -INFINITY);
    float penalty = 0, totals[4];
    for (int group = 0; group < setup_.group_count; ++group)
      penalty += t[setup_.group_offsets[group]] * norms[setup_.group_offsets[group]];
    SimdTeam::accumulate(
        m_size_, totals, [=](int i, float& energy, float& distance, float&, float&) {
          energy += r[i] * r[i], distance += (r[i] - scale * dual[i]) * (r[i] - scale * dual[i]);
        });
    const float product = SimdTeam::reduce_sum(n_size_, [=](int e) { return gradient[e] * x[e]; });
    const float gap = (totals[1] / 2 + penalty - scale * product) / (totals[0] / 2 + penalty);
    if (gap < slot.best_gap) slot.best_gap = gap, slot.best_step = slot.step;
    const int64_t remaining = min_i64(setup_.max_iter - *slot.iterations, kMaxSteps - slot.step);
    const bool is_last =
        remaining <= 0 || slot.step > slot.best_step + kMaxStalledSteps || std::isnan(gap);
    if (gap <= 0.9 * setup_.tol || is_last) {
      verify_gap(slot, dual);
      if (slot.problem.gap <= 0.99 * setup_.tol || is_last) return true;
    }
    // The gap is expected to keep falling at its mean rate.
    const float steps_per_factor = slot.step / std::fmax(-std::log(std::fmax(gap, 1e-9f)), 1.f);
    const float expected = 0.7f * steps_per_factor * std::log(std::fmax(gap / setup_.tol, 1));
    slot.next_check = slot.step + min_i64(remaining, std::clamp<float>(expected, 3, 30));
    return false;
  }

  void verify_gap(Slot& slot, const float* dual) {
    GroupLassoProblem& problem = slot.problem;
    const double norm = problem.terms.y_norm;
    for_each_unknown(slot, [&](int64_t destination, int64_t e, int group) {
      problem.x[destination] = slot.x[e] * norm * problem.inverse_scales[group];
    });
    dual_.resize(int64_t(plane_count_) * setup_.m);
    for (int64_t plane = 0; plane < plane_count_; ++plane) {
      for (int i = 0; i < setup_.m; ++i)
        dual_[plane * setup_.m + i] = dual[plane * m_pitch_ + i] * norm;
    }
    problem.update_gap_at(dual_.data());
  }

  float get_lower_bound() const { return setup_.positive ? 0 : -INFINITY; }

  // Sets each column's entry of norms_ to the norm of max(values, lower_bound) in its group.
  void compute_group_norms(const float* values, float lower_bound) {
    float* norms = norms_.data();
    std::fill_n(norms, n_pitch_, 0);
    for (int plane = 0; plane < plane_count_; ++plane, values += n_pitch_) {
      SimdTeam::for_each(setup_.n, [=](int j) {
        const float value = values[j] < lower_bound ? lower_bound : values[j];
        norms[j] += value * value;
      });
    }
    for (int group = 0; setup_.group_count < setup_.n && group < setup_.group_count; ++group) {
      const int begin = setup_.group_offsets[group], end = setup_.group_offsets[group + 1];
      float energy = 0;
      for (int j = begin; j < end; ++j) energy += norms[j];
      for (int j = begin; j < end; ++j) norms[j] = energy;
    }
    SimdTeam::for_each(n_pitch_, [=](int j) { norms[j] = std::sqrt(norms[j]); });
  }

  const GroupLassoSetup& setup_;
  const SplittingMatrix& matrix_;
  const int plane_count_;
  const int64_t m_pitch_, n_pitch_, m_size_, n_size_;
  std::vector<float> powers_, norms_;  // (planes, m pitch) and (n pitch)
  float mean_power_;
  std::vector<Slot> slots_;
  std::vector<float> short_vectors_, long_vectors_, scratch_;  // the operands of the products
  std::vector<double> dual_;
};

}  // namespace pycsx
