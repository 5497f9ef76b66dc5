// Working-set coordinate descent in double. Where the signs have settled, conjugate gradients on
// the support finish in about the square root of the sweeps that descent would need.
#include <algorithm>
#include <numeric>

#include "core/cpu/interrupt.h"
#include "lasso/gap.h"
#include "sparse_lasso/matrix.h"

namespace pycsx {
namespace {

template <typename T>
class SparseLasso {
 public:
  // `thread_count` threads share each pass over all columns.
  SparseLasso(const SparseLassoParams<T>& params, const SparseColumns<T>& A, int thread_count)
      : params_(params),
        A_(A),
        thread_count_(thread_count),
        x_(params.n),
        threshold_(params.n),
        gradient_(params.n),
        bounds_(params.n) {}

  void solve_signal(int64_t signal) {
    double gap = NAN, objective = INFINITY;
    if (load_signal(signal)) {
      for (int stalled_rounds = 0; stalled_rounds < kMaxStalledRounds;) {
        const double previous_gap = gap, previous_objective = objective;
        gap = compute_unrestricted_gap();
        objective = objective_;
        if (!(gap > params_.tol / 2) || should_stop()) break;
        stalled_rounds += objective >= previous_objective && gap > previous_gap / 2;
        if (stalled_rounds < kMaxStalledRounds) select_working_set(), solve_working_set(gap);
      }
    }
    for (int j = 0; j < params_.n; ++j)
      params_.x[signal * params_.n + j] = std::isnan(gap) ? NAN : x_[j];
    params_.gap[signal] = gap, params_.iterations[signal] = iterations_;
  }

 private:
  static constexpr int kMaxStalledRounds = 4;  // then rounding error limits the accuracy
  static constexpr double kMaxStepLength = 1e8;
  static constexpr int kMinAddedColumns = 100, kSweepsPerCheck = 4, kMaxChecksPerRound = 100;

  bool should_stop() const {
    return iterations_ >= params_.max_iter || Interruptible::is_stopped();
  }
  double get_dual_norm(int j) const {
    return params_.positive ? gradient_[j] : std::fabs(gradient_[j]);
  }

  // Returns whether y and A are finite.
  bool load_signal(int64_t signal) {
    const T* y = params_.y + signal * params_.m;
    r_ = {{y, y + params_.m}, 0};
    if (const double* u = params_.intercept_direction) {
      const double offset = std::inner_product(u, u + params_.m, y, 0.0);
      for (int i = 0; i < params_.m; ++i) r_.values[i] -= offset * u[i];
    }
    y_norm_ = std::sqrt(r_.compute_energy());
    iterations_ = 0;
    screened_residual_ = {std::vector<double>(params_.m), 0}, distance_ = 0;
    std::fill(bounds_.begin(), bounds_.end(), 0);
    const T* weights = params_.weights
                           ? params_.weights + params_.has_batched_weights * signal * params_.n
                           : nullptr;
    double total = std::accumulate(y, y + params_.m, 0.0);
    working_set_.clear();
    for (int j = 0; j < params_.n; ++j) {
      total += A_.get_norm(j);
      threshold_[j] = double(params_.lam[signal]) * (weights ? weights[j] : 1);
      const double start = params_.x0 ? params_.x0[signal * params_.n + j] : 0;
      const bool is_usable = start != 0 && std::isfinite(start) && (start > 0 || !params_.positive);
      x_[j] = is_usable && y_norm_ > 0 && A_.get_norm(j) > 0 ? start : 0;
      if (x_[j] != 0) working_set_.push_back(j), A_.subtract_column(j, x_[j], r_);
    }
    return std::isfinite(total);
  }

  // Skips each column whose gradient is provably below its threshold: since it was last computed,
  // it has changed by at most the column's norm times the distance that the residual has moved.
  double compute_unrestricted_gap() {
    double squared_distance = 0;
    for (int i = 0; i < params_.m; ++i) {
      const double change = r_.values[i] - screened_residual_.values[i];
      squared_distance += change * change;
    }
    distance_ += std::sqrt(squared_distance) * (1 + 1e-10), screened_residual_ = r_;
    candidates_.resize(params_.n);
    size_t count = 0;
    for (int j = 0; j < params_.n; ++j) {
      candidates_[count] = j;
      count += !(bounds_[j] + A_.get_norm(j) * distance_ < threshold_[j]) | (x_[j] != 0);
    }
    candidates_.resize(count);
    const double gap = compute_gap(candidates_, thread_count_);
    for (const int j : candidates_) bounds_[j] = get_dual_norm(j) - A_.get_norm(j) * distance_;
    return gap;
  }

  // Updates the gradient of `columns`, which include the support, and returns the relative
  // duality gap of the problem restricted to them.
  double compute_gap(const std::vector<int>& columns, int thread_count) {
    parallel_for_dynamic(
        columns.size() < 1000 ? 1 : thread_count, columns.size(),
        [&](int64_t i, int) { gradient_[columns[i]] = A_.correlate(columns[i], r_); });
    GapTerms terms{y_norm_, r_.compute_energy()};
    for (const int j : working_set_) {
      terms.weighted_l1_norm += A_.get_norm(j) * std::fabs(x_[j]);
      terms.penalty += threshold_[j] * std::fabs(x_[j]);
      terms.gradient_dot_x += gradient_[j] * x_[j];
    }
    const double margin = terms.get_rounding_margin();
    violators_.clear();
    for (const int j : columns) {
      const double violation = get_dual_norm(j) - threshold_[j] - margin * A_.get_norm(j);
      if (!(violation > 0 && A_.get_norm(j) > 0)) continue;
      terms.dual_shrinkage = std::fmax(terms.dual_shrinkage, violation / get_dual_norm(j));
      if (x_[j] == 0) violators_.push_back({violation / A_.get_norm(j), j});
    }
    objective_ = terms.get_objective();
    return terms.compute_relative_gap<T>();
  }

  // The support, and as many again of the columns that violate their KKT condition most.
  void select_working_set() {
    copy_support(working_set_);
    const size_t count = min_i64(violators_.size(), max_i64(kMinAddedColumns, working_set_.size()));
    std::nth_element(violators_.begin(), violators_.begin() + count, violators_.end(),
                     std::greater());
    for (size_t i = 0; i < count; ++i) working_set_.push_back(violators_[i].second);
    std::sort(working_set_.begin(), working_set_.end());
  }

  void copy_support(std::vector<int>& destination) {
    if (&destination != &working_set_) destination = working_set_;
    const auto is_zero = [&](int j) { return x_[j] == 0; };
    destination.erase(std::remove_if(destination.begin(), destination.end(), is_zero),
                      destination.end());
  }

  // Runs until the restricted problem is solved, or is well below `outer_gap` after about as much
  // work as a pass over all columns.
  void solve_working_set(double outer_gap) {
    int64_t entry_count = params_.m;
    for (const int j : working_set_) entry_count += A_.count_entries(j);
    const int64_t min_iterations =
        iterations_ + (params_.column_starts[params_.n] + params_.n) / (2 * entry_count);
    for (int check = 0; check < kMaxChecksPerRound && !should_stop(); ++check) {
      size_t sign_change_count = sweep(working_set_);
      copy_support(support_);
      for (int i = 1; i < kSweepsPerCheck && !should_stop(); ++i)
        sign_change_count = sweep(support_);
      if (check > 0 && sign_change_count <= support_.size() / 50) run_newton_steps(8 * check);
      const double gap = compute_gap(working_set_, 1);
      if (gap <= params_.tol / 4 || (gap < 0.2 * outer_gap && iterations_ >= min_iterations))
        return;
    }
  }

  // Returns how many coefficients changed their sign, counting zero as one.
  size_t sweep(const std::vector<int>& columns) {
    size_t sign_change_count = 0;
    for (const int j : columns) {
      const double inverse = 1 / (A_.get_norm(j) * A_.get_norm(j)), limit = threshold_[j] * inverse;
      const double z = x_[j] + A_.correlate(j, r_) * inverse;
      const double updated =
          z - std::clamp(z, params_.positive ? -double(INFINITY) : -limit, limit);
      if (updated == x_[j]) continue;
      sign_change_count += !(updated * x_[j] > 0);
      A_.subtract_column(j, updated - x_[j], r_);
      x_[j] = updated;
    }
    ++iterations_;
    return sign_change_count;
  }

  // Takes Newton steps on the support with the signs fixed, until one crosses no zero. Coefficients
  // that cross are clipped if that lowers the objective; otherwise the step ends at the first.
  void run_newton_steps(int max_step_count) {
    for (int attempt = 0; attempt < max_step_count && !should_stop(); ++attempt) {
      copy_support(support_);
      const std::vector<double> step = run_conjugate_gradients(max_step_count);
      double feasible_fraction = 1;
      for (size_t i = 0; i < step.size(); ++i) {
        if (crosses_zero(support_[i], step[i]))
          feasible_fraction = std::fmin(feasible_fraction, -x_[support_[i]] / step[i]);
      }
      if (try_step(step, 1) || feasible_fraction == 1) return;
      if (try_step(step, std::sqrt(feasible_fraction))) continue;
      if (!try_step(step, feasible_fraction * (1 + 1e-12))) return;
    }
  }

  bool crosses_zero(int j, double step) const {
    return (x_[j] + step) * x_[j] < 0 && (params_.positive || threshold_[j] > 0);
  }

  // Returns an approximate Newton step for the support, with a Jacobi preconditioner.
  std::vector<double> run_conjugate_gradients(int max_step_count) {
    const size_t size = support_.size();
    std::vector<double> slope(size), direction(size), step(size);
    for (size_t i = 0; i < size; ++i) {
      const int j = support_[i];
      slope[i] = A_.correlate(j, r_) - std::copysign(threshold_[j], x_[j]);
    }
    const auto precondition = [&](size_t i) {
      return slope[i] / (A_.get_norm(support_[i]) * A_.get_norm(support_[i]));
    };
    double energy = 0, initial_energy = 0;
    for (int count = 0; count < max_step_count && !should_stop(); ++count, ++iterations_) {
      const double previous_energy = energy;
      energy = 0;
      for (size_t i = 0; i < size; ++i) energy += slope[i] * precondition(i);
      if (count == 0) initial_energy = energy;
      if (!(energy > 1e-6 * initial_energy)) break;
      trial_.values.assign(params_.m, 0), trial_.offset = 0;
      for (size_t i = 0; i < size; ++i) {
        direction[i] = precondition(i) + (count ? energy / previous_energy * direction[i] : 0);
        A_.subtract_column(support_[i], -direction[i], trial_);
      }
      const double length = std::fmin(energy / trial_.compute_energy(), kMaxStepLength);
      // The curvature vanishes if the columns are dependent, and the step must then end at a zero.
      if (!(length < kMaxStepLength)) max_step_count = 0;
      for (size_t i = 0; i < size; ++i)
        step[i] += length * direction[i], slope[i] -= length * A_.correlate(support_[i], trial_);
    }
    return step;
  }

  bool try_step(const std::vector<double>& step, double fraction) {
    const auto get_updated = [&](size_t i) {
      const int j = support_[i];
      return crosses_zero(j, fraction * step[i]) ? 0 : x_[j] + fraction * step[i];
    };
    trial_ = r_;
    double penalty_change = 0;
    for (size_t i = 0; i < step.size(); ++i) {
      const int j = support_[i];
      penalty_change += threshold_[j] * (std::fabs(get_updated(i)) - std::fabs(x_[j]));
      A_.subtract_column(j, get_updated(i) - x_[j], trial_);
    }
    if (!((trial_.compute_energy() - r_.compute_energy()) / 2 + penalty_change < 0)) return false;
    for (size_t i = 0; i < step.size(); ++i) x_[support_[i]] = get_updated(i);
    std::swap(r_, trial_);
    return true;
  }

  const SparseLassoParams<T>& params_;
  const SparseColumns<T>& A_;
  const int thread_count_;
  std::vector<double> x_, threshold_, gradient_;
  std::vector<double> bounds_;  // on the dual norm, minus the column's norm times distance_
  double distance_;             // the total that the residual has moved
  std::vector<int> candidates_, working_set_, support_;
  std::vector<std::pair<double, int>> violators_;  // (KKT violation, column) of zero coefficients
  Residual r_, trial_, screened_residual_;
  double y_norm_, objective_;
  int64_t iterations_;
};

}  // namespace

template <typename T>
void sparse_lasso(const SparseLassoParams<T>& params, const LaunchContext& context) {
  const int pass_thread_count = select_thread_count(context, params.column_starts[params.n]);
  const SparseColumns<T> A(params, pass_thread_count);
  const int worker_count = min_i64(context.thread_count, params.batch);
  std::atomic<int64_t> next{0};
  Interruptible(context).run(worker_count, [&](int) {
    SparseLasso<T> solver(params, A, worker_count == 1 ? pass_thread_count : 1);
    for (int64_t signal; (signal = next++) < params.batch && !Interruptible::is_stopped();)
      solver.solve_signal(signal);
  });
}

template void sparse_lasso(const SparseLassoParams<float>&, const LaunchContext&);
template void sparse_lasso(const SparseLassoParams<double>&, const LaunchContext&);

}  // namespace pycsx
