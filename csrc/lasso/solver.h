// Solves a sequence of problems that differ only in lam. Each solve continues from the iterate, the
// working set, and the cosines or the factorization of the previous one.
#pragma once

#include "lasso/active_set.h"
#include "lasso/descent.h"

namespace pycsx {

template <typename Problem>
class LassoSolver {
 public:
  PYCSX_TEAM explicit LassoSolver(Problem& problem)
      : problem_(problem), descent_(problem), active_set_(problem) {}

  // The next solve keeps only the iterate.
  PYCSX_TEAM void reset() { is_reset_pending_ = true; }

  // Whether a column may have left the working set since the last reset.
  PYCSX_TEAM bool is_factorized() const { return is_factorized_; }

  // `forces_newton_step` takes one even if the gap is already within the tolerance.
  PYCSX_TEAM void solve(bool forces_newton_step) {
    if (is_reset_pending_) {
      // The active set leaves the slots of removed columns in the working set.
      if (is_factorized_) problem_.reset_working_set(problem_.slot_array(2));
      descent_.reset(), is_factorized_ = is_reset_pending_ = false;
    }
    if (is_factorized_ || forces_newton_step) {
      problem_.update_gradient_and_gap();
    } else {
      descent_.run();
    }
    if ((problem_.is_converged() && !forces_newton_step) || problem_.should_stop()) return;
    active_set_.run(is_factorized_);
    is_factorized_ = true;
  }

 private:
  Problem& problem_;
  LassoDescent<Problem> descent_;
  LassoActiveSet<Problem> active_set_;
  bool is_factorized_ = false, is_reset_pending_ = false;
};

}  // namespace pycsx
