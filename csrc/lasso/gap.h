// The LASSO's duality gap, at the dual point (1 - dual_shrinkage) * residual.
#pragma once

#include <cmath>

#include "core/base.h"

namespace pycsx {

struct GapTerms {
  double y_norm, residual_energy;
  double weighted_l1_norm = 0;  // the sum of column norm * |x|
  double penalty = 0, gradient_dot_x = 0, dual_shrinkage = 0;

  PYCSX_INLINE double get_objective() const { return residual_energy / 2 + penalty; }

  // A gradient within this many column norms of its threshold counts as equal to it. Otherwise no
  // dual point would be feasible for an unpenalized column.
  PYCSX_INLINE double get_rounding_margin() const {
    return 16 * kEpsilon<double> * (y_norm + weighted_l1_norm);
  }

  // The gap divided by the objective, plus a bound on the error from rounding x to T.
  template <typename T>
  PYCSX_INLINE double compute_relative_gap() const {
    return compute_relative_gap<T>(dual_shrinkage * dual_shrinkage * residual_energy);
  }

  // The same for any dual point, at this squared distance from the residual. The gradient is then
  // A' times that point before its shrinkage.
  template <typename T>
  PYCSX_INLINE double compute_relative_gap(double squared_distance) const {
    const double gap = squared_distance / 2 + penalty - (1 - dual_shrinkage) * gradient_dot_x -
                       get_rounding_margin() * weighted_l1_norm;
    // An objective below the rounding error of the data counts as zero.
    const double scale = std::fmax(get_objective(), kEpsilon<T> * y_norm * y_norm);
    const double rounding = kEpsilon<T> * weighted_l1_norm;
    return (gap <= 0 ? 0 : gap / scale) +
           (rounding > 0 ? kEpsilon<T> + rounding * rounding / (8 * scale) : 0);
  }
};

}  // namespace pycsx
