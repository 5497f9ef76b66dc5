// A schedule determines the sequence of lams for one signal. Its constructor sets up the first
// solve. After each solve, advance() sets up the next one, or stores the result and returns false.
#pragma once

#include "lasso/risk_search.h"
#include "lasso/solver.h"

namespace pycsx {

// The lams that the caller gave.
template <typename Problem>
class PathSchedule {
 public:
  PYCSX_TEAM PathSchedule(Problem& problem, int64_t signal) : problem_(problem), index_(signal) {
    const auto& params = problem.params;
    problem.load_iterate(params.x0 ? params.x0 + signal * params.n : nullptr);
    problem.set_lam(params.lam[index_], params.tol, params.max_iter);
  }

  PYCSX_TEAM bool forces_newton_step() const { return false; }

  PYCSX_TEAM bool advance(LassoSolver<Problem>& solver) {
    const auto& params = problem_.params;
    problem_.store_result(index_);
    // The active set does not track the signs of coefficients whose threshold is zero.
    if (params.lam[index_] == 0) solver.reset();
    index_ += params.batch;
    if (index_ >= params.path_length * params.batch || Problem::Team::is_stopped()) return false;
    problem_.set_lam(params.lam[index_], params.tol, params.max_iter);
    return true;
  }

 private:
  Problem& problem_;
  int64_t index_;
};

// The part that both searches share. The first solve fits only the unpenalized columns.
template <typename Problem>
class LamSearch {
 public:
  PYCSX_TEAM LamSearch(Problem& problem, int64_t signal) : problem_(problem), signal_(signal) {}

  PYCSX_TEAM void start_first_solve() {
    problem_.load_iterate(nullptr);
    start_trial(1, problem_.params.tol);
    const double *a = problem_.norm(), *weights = problem_.threshold();
    const double max_ratio = Team::reduce_max(
        problem_.n(), [=](int j) { return weights[j] > 0 ? a[j] / weights[j] : 0; });
    start_trial(2 * problem_.y_norm * max_ratio, problem_.params.tol);
  }

 protected:
  using Team = typename Problem::Team;

  static constexpr int kTrialMaxIter = 100'000;

  PYCSX_TEAM void start_trial(double lam, double tol) {
    problem_.set_lam(lam_ = lam, tol, kTrialMaxIter);
  }

  // After the first solve, sets lam_ to the smallest value that has the same solution.
  PYCSX_TEAM void find_lam_range() {
    start_trial(0, problem_.params.tol);  // so that no entry of the gradient is screened out
    problem_.update_gradient_and_gap();
    start_trial(1, problem_.params.tol);
    const double *g = problem_.gradient(), *weights = problem_.threshold();
    const auto get_dual_norm = [=, factor = problem_.params.positive ? 0 : -1](int j) {
      return g[j] > factor * g[j] ? g[j] : factor * g[j];
    };
    const int n = problem_.n();
    const double max_lam = Team::reduce_max(
        n, [=](int j) { return weights[j] > 0 ? get_dual_norm(j) / weights[j] : 0; });
    min_threshold_ = kMinLamFraction * Team::reduce_sum(n, get_dual_norm) / n;
    min_lam_ = max_lam > 0 ? max_lam * (min_threshold_ / Team::reduce_max(n, get_dual_norm)) : 0;
    start_trial(max_lam, problem_.params.tol);
  }

  // The gap must hold for the lam that the caller receives.
  PYCSX_TEAM double round_lam(double lam) const {
    return std::remove_pointer_t<decltype(problem_.params.lam)>(lam);
  }

  // A search that was cut short has no result, whatever the gap of its last solve.
  PYCSX_TEAM bool abort_if_stopped() {
    if (!problem_.is_at_capacity() && !Team::is_stopped()) return false;
    problem_.gap = INFINITY;
    store_result();
    return true;
  }

  PYCSX_TEAM void store_result() const {
    problem_.store_result(signal_);
    Team::run_once([&] { problem_.params.lam[signal_] = lam_; });
  }

  Problem& problem_;
  int64_t signal_;
  double lam_ = 0, min_lam_ = 0, min_threshold_ = 0;
};

// Generalized cross-validation: lam decreases until the risk has passed its minimum. If the signal
// may still be noiseless, basis pursuit decides.
template <typename Problem>
class RiskSchedule : public LamSearch<Problem> {
  using Search = LamSearch<Problem>;
  using Search::lam_, Search::min_lam_, Search::problem_, Search::signal_;
  using Team = typename Problem::Team;

 public:
  using Search::Search;

  PYCSX_TEAM bool forces_newton_step() const { return phase_ == kLeastSquares; }

  PYCSX_TEAM bool advance(LassoSolver<Problem>& solver) {
    if (this->abort_if_stopped()) return false;
    if (phase_ == kFinal) return this->store_result(), false;
    bool is_exact = false;
    if (phase_ == kLeastSquares) {
      is_exact = std::sqrt(problem_.residual_energy) < kMinLamFraction * problem_.y_norm;
      solver.reset();
    } else if (phase_ == kBasisPursuit) {
      const Recovery recovery = test_recovery();
      solver.reset();
      if (recovery == kUncertain) return phase_ = kLeastSquares, true;
      is_exact = recovery == kExact;
    } else if (continue_search()) {
      return true;
    }
    const auto& params = problem_.params;
    if (!is_exact && (lam_ != search_.get_best_lam() || phase_ != kSearch)) {
      const auto* best = params.x + signal_ * params.n;
      // Without a Gram matrix, the cosines cost more than sweeps over a larger working set.
      if (!params.gram && phase_ == kSearch && !solver.is_factorized()) {
        problem_.restore_iterate(best);
      } else {
        problem_.load_iterate(best), solver.reset();
      }
    }
    phase_ = kFinal, lam_ = this->round_lam(is_exact ? min_lam_ : search_.get_best_lam());
    problem_.set_lam(lam_, params.tol, params.max_iter);
    return true;
  }

 private:
  enum Phase { kSearch, kBasisPursuit, kLeastSquares, kFinal };
  enum Recovery { kInexact, kUncertain, kExact };

  static constexpr double kBasisPursuitTol = 1e-4;

  // Records the risk of the last solve. Returns whether another trial has been set up.
  PYCSX_TEAM bool continue_search() {
    const float residual_norm = std::sqrt(problem_.residual_energy) / problem_.y_norm;
    const int df = problem_.support_size();
    if (!search_.is_started()) this->find_lam_range();
    const auto decision = search_.record_trial(lam_, min_lam_, residual_norm, df, problem_.params.m,
                                               problem_.params.rank);
    if (decision.is_best) problem_.store_result(signal_);
    if (!decision.is_last) return this->start_trial(decision.next_lam, RiskSearch::kTrialTol), true;
    if (!decision.may_be_noiseless) return false;
    phase_ = kBasisPursuit;
    this->start_trial(min_lam_, kBasisPursuitTol);
    return true;
  }

  // Tests whether fewer than `rank` coefficients are far larger than all the others. For
  // kUncertain, it sets up the least-squares fit of those coefficients.
  PYCSX_TEAM Recovery test_recovery() {
    constexpr double kNegligibleLamRatio = 1000, kMaxBiasAmplification = 30'000;
    constexpr float kMaxRatio = 0.05f, kLogMaxProbability = -5.8f;
    problem_.reset_working_set(problem_.slot_array(2));
    const int n = problem_.n(), size = problem_.size, rank = problem_.params.rank,
              *sorted = problem_.working_set();
    const double* a = problem_.norm();
    double* x = problem_.x();
    const auto get_magnitude = [=](int i) {
      return i < size ? a[sorted[i]] * std::fabs(x[sorted[i]]) : 0;
    };
    const double power = Team::reduce_sum(n, [=](int j) { return a[j] * a[j]; }) / n;
    const double bias = this->min_threshold_ / std::sqrt(power),
                 min_remainder = std::fmax(bias, std::sqrt(problem_.residual_energy));
    const int count = Team::reduce_max(min_i64(size, rank - 1), [=](int i) {
      const double remainder = std::fmax(get_magnitude(i + 1), min_remainder);
      const float ratio = remainder / get_magnitude(i);
      const bool is_gap = remainder < kMaxBiasAmplification * bias && ratio < kMaxRatio &&
                          std::log(ratio) * (rank - 1 - i) < kLogMaxProbability;
      return is_gap ? i + 1.0 : 0.0;
    });
    if (count == 0) return kInexact;
    // Faint noise can explain a larger remainder, or a search that came this far by itself.
    if (std::fmax(get_magnitude(count), min_remainder) <= kNegligibleLamRatio * bias &&
        search_.get_best_lam() >= kNegligibleLamRatio * min_lam_)
      return kExact;
    Team::for_each(size - count, [=](int i) { x[sorted[count + i]] = 0; });
    problem_.invalidate_gradient();
    Team::for_each(n, [=, t = problem_.threshold(), barrier = 2 * problem_.y_norm](int j) {
      t[j] = x[j] == 0 ? barrier * a[j] : 0;
    });
    return kUncertain;
  }

  Phase phase_ = kSearch;
  RiskSearch search_;
};

// Finds the lam at which the residual norm equals the target. The squared norm is an increasing,
// piecewise linear function of the squared lam, so the secant method on those ends at the root.
template <typename Problem>
class ResidualSchedule : public LamSearch<Problem> {
  using Search = LamSearch<Problem>;
  using Search::lam_, Search::min_lam_, Search::problem_;

 public:
  using Search::Search;

  PYCSX_TEAM bool forces_newton_step() const { return exact_count_ > 0; }

  PYCSX_TEAM bool advance() {
    if (this->abort_if_stopped()) return false;
    const auto& params = problem_.params;
    const bool is_first = trial_count_++ == 0;
    if (is_first) this->find_lam_range(), upper_ = previous_lam_ = lam_;
    const double energy = problem_.residual_energy, norm = std::sqrt(energy);
    const double target = params.residual_norms[this->signal_];
    const double scale = std::fmax(target, 1e-3 * problem_.y_norm);
    const bool is_above = norm > target;
    if (is_first) is_within_target_ = !is_above;
    const bool is_at_min_lam = lam_ <= min_lam_ * (1 + 1e-6);  // lam_ is rounded
    // At the smallest lam, the residual of an exact fit is not quite zero.
    const double slack = is_at_min_lam ? 1e-5 * problem_.y_norm : 0;
    const double mismatch =
        is_within_target_ ? 0 : std::fmax(0, std::fabs(norm - target) - slack) / scale;
    if (exact_count_ > 0) {
      const bool is_at_limit = (is_above && is_at_min_lam) || exact_count_ > kMaxExactCount ||
                               problem_.iterations >= params.max_iter;
      if (mismatch <= params.tol / 2 || is_at_limit) {
        problem_.gap = std::fmax(problem_.gap, mismatch);
        this->store_result();
        return false;
      }
    }
    // The errors of inexact solves could exclude the root from the bracket.
    if (exact_count_ > 1 && problem_.max_violation < 1e-7 * problem_.y_norm)
      (is_above ? upper_ : lower_) = lam_;

    // A trial that was within its tolerance from the start has the residual of the previous lam.
    const bool is_stale = !is_first && exact_count_ == 0 && problem_.iterations == 0;
    double next = lam_;
    if (mismatch > 0 && !is_stale) {
      const double ratio = previous_lam_ / lam_;
      double slope = (previous_energy_ - energy) / (ratio * ratio - 1);
      if (is_first || !(slope > 0 && slope < energy)) slope = energy;
      double factor = std::sqrt(std::fmax(1 + (target * target - energy) / slope, 0.0));
      // Across many changes of the support, that overshoots into slow, dense solves. A power law
      // approaches the root from above.
      if (!is_first && exact_count_ == 0) {
        const float exponent = std::log(float(ratio)) / std::log(float(previous_energy_ / energy));
        if (exponent > 0 && exponent < 10)
          factor = std::exp(exponent * std::log(float(target * target / energy)));
      }
      next *= std::fmin(std::fmax(factor, kMinDecay), 2.0);
      if (!(next > lower_ && next < upper_)) next = (lam_ + (is_above ? lower_ : upper_)) / 2;
    }
    const bool is_near = std::fabs(next - lam_) <= 0.02 * lam_ || next <= min_lam_;
    exact_count_ += exact_count_ > 0 || is_near || trial_count_ > kMaxTrialCount;
    if (!is_stale) previous_lam_ = lam_, previous_energy_ = energy;
    if (exact_count_ > 0) {
      lam_ = this->round_lam(std::fmax(next, min_lam_));
      // The secant stalls if a missing column changes the gap by less than the tolerance.
      problem_.set_lam(lam_, exact_count_ > 5 ? 0 : params.tol, params.max_iter);
    } else {
      this->start_trial(next, kTrialTol);
    }
    return true;
  }

 private:
  static constexpr double kMinDecay = 0.3, kTrialTol = 3e-3;
  static constexpr int kMaxTrialCount = 40, kMaxExactCount = 60;

  bool is_within_target_ = false;  // with all penalized coefficients at zero
  double lower_ = 0, upper_ = 0, previous_lam_ = 0, previous_energy_ = 0;
  int trial_count_ = 0, exact_count_ = 0;  // of all solves, and of those to the caller's tolerance
};

// Either search. One instantiation of the solver serves both, which halves the compile time.
template <typename Problem>
class SearchSchedule {
 public:
  PYCSX_TEAM SearchSchedule(Problem& problem, int64_t signal)
      : risk_(problem, signal),
        residual_(problem, signal),
        uses_risk_(problem.params.lam_rule == LamRule::kMinimumRisk) {
    risk_.start_first_solve();
  }

  PYCSX_TEAM bool forces_newton_step() const {
    return risk_.forces_newton_step() || residual_.forces_newton_step();
  }

  PYCSX_TEAM bool advance(LassoSolver<Problem>& solver) {
    return uses_risk_ ? risk_.advance(solver) : residual_.advance();
  }

 private:
  RiskSchedule<Problem> risk_;
  ResidualSchedule<Problem> residual_;
  bool uses_risk_;
};

}  // namespace pycsx
