// Anderson extrapolation of a linearly convergent sequence of vectors.
#pragma once

#include <array>

#include "core/cpu/team.h"

namespace pycsx {

inline constexpr int kAndersonDepth = 5;

// `iterates` holds kAndersonDepth + 1 consecutive vectors of `length` values. Returns the weights,
// with sum 1, of the combination of their differences that has the smallest norm. They are NaN if
// the iterates are equal.
inline std::array<double, kAndersonDepth> compute_anderson_weights(const double* iterates,
                                                                   int64_t length) {
  constexpr int kDepth = kAndersonDepth;
  double products[kDepth][kDepth];
  std::array<double, kDepth> weights;
  for (int i = 0; i < kDepth; ++i) {
    for (int k = i; k < kDepth; ++k) {
      const double *a = iterates + i * length, *b = iterates + k * length;
      products[i][k] = SimdTeam::reduce_sum(
          length, [=](int e) { return (a[length + e] - a[e]) * (b[length + e] - b[e]); });
    }
    products[i][i] *= 1 + 1e-7;  // bounds the weights, which amplify rounding errors
    weights[i] = 1;
  }
  // Gaussian elimination on the upper triangle of a positive definite matrix.
  for (int i = 0; i < kDepth; ++i) {
    for (int row = i + 1; row < kDepth; ++row) {
      const double factor = products[i][row] / products[i][i];
      for (int k = row; k < kDepth; ++k) products[row][k] -= factor * products[i][k];
      weights[row] -= factor * weights[i];
    }
  }
  double total = 0;
  for (int i = kDepth - 1; i >= 0; --i) {
    for (int k = i + 1; k < kDepth; ++k) weights[i] -= products[i][k] * weights[k];
    total += weights[i] /= products[i][i];
  }
  for (double& weight : weights) weight /= total;
  return weights;
}

}  // namespace pycsx
