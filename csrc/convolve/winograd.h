// Winograd's minimal filtering algorithm, on vectors of independent lanes.
//
// For N samples d and a shorter sequence g, the valid correlation of d with g is
// synthesize(analyze(d) * evaluate(g)).
#pragma once

#include "convolve/floats.h"

namespace pycsx {

// The N points are 0, +-p and infinity. The values of p minimize rounding error.
template <int N>
struct Winograd {
  static constexpr int kPairs = N / 2 - 1;

  static constexpr double get_point(int pair) {
    return N == 6 ? (pair ? 1.5 : 0.625) : pair == 0 ? 0.5 : pair;
  }
  static constexpr float get_power(int pair, int exponent) {
    double power = 1;
    for (int j = 0; j < exponent; ++j) power *= get_point(pair);
    return power;
  }

  // Row k < kPairs has the coefficients of the product of (y - p^2) over the other pairs, and the
  // next two rows are for the points 0 and infinity. `scales` are the reciprocals of the Lagrange
  // denominators. `evaluate` applies them, because `analyze` runs more often.
  struct Coefficients {
    float values[kPairs + 2][kPairs + 1] = {}, scales[kPairs + 2] = {};
    constexpr Coefficients() {
      for (int k = 0; k < kPairs + 2; ++k) {
        const double y = k < kPairs ? get_point(k) * get_point(k) : 0;
        double polynomial[kPairs + 1] = {1}, denominator = k < kPairs ? 2 * y : 1;
        for (int other = 0; other < kPairs; ++other) {
          if (other == k) continue;
          const double root = get_point(other) * get_point(other);
          for (int j = kPairs; j >= 0; --j)
            polynomial[j] = (j ? polynomial[j - 1] : 0) - root * polynomial[j];
          if (k <= kPairs) denominator *= y - root;
        }
        for (int j = 0; j <= kPairs; ++j) values[k][j] = polynomial[j];
        scales[k] = 1 / denominator;
      }
    }
  };

  static PYCSX_INLINE void analyze(const Floats (&d)[N], Floats (&out)[N]) {
    constexpr Coefficients kCoefficients;
    const auto dot = [&](int k, int first, int count) PYCSX_LAMBDA {
      Floats sum = d[first + 2 * (count - 1)];
      PYCSX_UNROLL
      for (int j = 0; j < count - 1; ++j) sum += d[first + 2 * j] * kCoefficients.values[k][j];
      return sum;
    };
    out[0] = dot(kPairs, 0, kPairs + 1), out[N - 1] = dot(kPairs + 1, 1, kPairs + 1);
    PYCSX_UNROLL
    for (int k = 0; k < kPairs; ++k) {
      const Floats even = dot(k, 2, kPairs), odd = dot(k, 1, kPairs);
      out[1 + 2 * k] = even + odd * get_power(k, 1), out[2 + 2 * k] = even - odd * get_power(k, 1);
    }
  }

  template <int kCount>
  static PYCSX_INLINE void evaluate(const Floats (&g)[kCount], Floats (&out)[N]) {
    constexpr Coefficients kCoefficients;
    out[0] = g[0] * kCoefficients.scales[kPairs], out[N - 1] = g[kCount - 1];
    PYCSX_UNROLL
    for (int k = 0; k < kPairs; ++k) {
      Floats parts[2] = {-Floats{}, -Floats{}};
      PYCSX_UNROLL
      for (int j = 0; j < kCount; ++j)
        parts[j % 2] += g[j] * (kCoefficients.scales[k] * get_power(k, j));
      out[1 + 2 * k] = parts[0] + parts[1], out[2 + 2 * k] = parts[0] - parts[1];
    }
  }

  // The transpose of `evaluate`.
  template <int kCount>
  static PYCSX_INLINE void synthesize(const Floats (&m)[N], Floats (&out)[kCount]) {
    PYCSX_UNROLL
    for (int j = 0; j < kCount; ++j) {
      out[j] = j == 0 ? m[0] : j == kCount - 1 ? m[N - 1] : -Floats{};  // -0 + x is x
      PYCSX_UNROLL
      for (int k = 0; k < kPairs; ++k)
        out[j] +=
            (j % 2 ? m[1 + 2 * k] - m[2 + 2 * k] : m[1 + 2 * k] + m[2 + 2 * k]) * get_power(k, j);
    }
  }
};

// Analysis if kIn equals kOut, else evaluation or synthesis.
template <int kIn, int kOut>
PYCSX_INLINE void apply_winograd(const Floats (&x)[kIn], Floats (&y)[kOut]) {
  if constexpr (kIn == 1) y[0] = x[0];
  if constexpr (kIn > 1 && kIn == kOut) Winograd<kIn>::analyze(x, y);
  if constexpr (kIn < kOut) Winograd<kOut>::evaluate(x, y);
  if constexpr (kIn > kOut) Winograd<kIn>::synthesize(x, y);
}

}  // namespace pycsx
