// Johnson's dynamic program, which takes linear time in the worst case.
//
// The least cost of the samples up to i, as a function of out[i], has a piecewise linear
// derivative. A step clips that to [-weight, weight] and adds the next sample's term. The two
// clipping points then bound out[i], given out[i + 1].
#include <algorithm>
#include <cmath>

#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "fused_lasso/params.h"

namespace pycsx {
namespace {

template <typename T>
void solve_signal(const T* x, double weight, int64_t n, T* out, double* memory) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < n; ++i) total += std::fabs(double(x[i]) - x[0]);
  weight = std::min(weight, 2 * total);  // the result is constant, and more would cost precision
  // The knots are a double-ended queue, [first, last]. Each holds the line to its right minus the
  // line to its left.
  struct Knot {
    double position, slope, intercept;
  };
  Knot *first = reinterpret_cast<Knot*>(memory) + n, *last = first - 1;
  double *lower = memory + 6 * n, *upper = lower + n;
  for (int64_t i = 0;; ++i) {
    const double tail = i ? weight : 0, level = i + 1 < n ? weight : 0;
    // Each intercept is relative to its clipping level.
    double low_slope = 1, low_intercept = level - tail - x[i];
    for (; first <= last && low_slope * first->position + low_intercept <= 0; ++first)
      low_slope += first->slope, low_intercept += first->intercept;
    lower[i] = -low_intercept / low_slope;
    if (i + 1 == n) break;
    double high_slope = 1, high_intercept = tail - level - x[i];
    for (; first <= last && high_slope * last->position + high_intercept >= 0; --last)
      high_slope -= last->slope, high_intercept -= last->intercept;
    upper[i] = -high_intercept / high_slope;
    *--first = {lower[i], low_slope, low_intercept};
    *++last = {upper[i], -high_slope, -high_intercept};
  }
  double value = lower[n - 1];
  out[n - 1] = value;
  for (int64_t i = n - 2; i >= 0; --i)
    out[i] = value = std::min(std::max(value, lower[i]), upper[i]);
}

}  // namespace

template <typename T>
void variation_prox(const VariationProxParams<T>& params, const LaunchContext& context) {
  const int64_t n = params.n, size = round_up(8 * n, 16);
  const int thread_count =
      min_i64(params.batch, select_thread_count(context, 128 * params.batch * n));
  const Scratch scratch(thread_count * size * sizeof(double));
  parallel_for(thread_count, params.batch, [&](int64_t signal, int worker) {
    solve_signal(params.x + signal * n, params.weights[signal], n, params.out + signal * n,
                 scratch.as<double>() + worker * size);
  });
}

template void variation_prox(const VariationProxParams<float>&, const LaunchContext&);
template void variation_prox(const VariationProxParams<double>&, const LaunchContext&);

}  // namespace pycsx
