#pragma once

#include <cmath>

#include "core/complex.h"

namespace pycsx {

// Element e uses threshold[e / repeat % threshold_count]. All arrays are contiguous.
template <typename T>
struct SoftThresholdParams {
  const T* x;  // `count` real or interleaved complex elements
  const T* threshold;
  const T* grad;      // null for the forward pass
  T* out;             // the result, or the gradient of x
  T* grad_threshold;  // `count` terms for the caller to sum, or null
  int64_t count, threshold_count, repeat;
  bool is_complex;
};

template <typename T>
PYCSX_KERNEL void soft_threshold(const SoftThresholdParams<T>& params,
                                 const LaunchContext& context);

// These functions are branch-free so that loops over them vectorize. Each comparison is ordered so
// that NaN propagates.

template <typename T>
PYCSX_INLINE T compute_magnitude(T x) {
  return std::fabs(x);
}

// Avoids intermediate overflow and underflow.
template <typename T>
PYCSX_INLINE T compute_magnitude(Complex<T> x) {
  const T a = std::fabs(x.re), b = std::fabs(x.im), high = a > b ? a : b, low = a > b ? b : a;
  const T ratio = low == high ? T(1) : low / high;
  return high * std::sqrt(1 + ratio * ratio);
}

// Zero has no sign, so it maps to zero even for a negative threshold.
template <typename T>
PYCSX_INLINE bool shrinks_to_zero(T norm, T threshold) {
  return norm <= (threshold < 0 ? T(0) : threshold);
}

template <typename T>
PYCSX_INLINE T shrink(T x, T threshold) {
  return shrinks_to_zero(std::fabs(x), threshold) ? T(0) : x - std::copysign(T(1), x) * threshold;
}

template <typename T>
PYCSX_INLINE Complex<T> shrink(Complex<T> x, T threshold) {
  const T norm = compute_magnitude(x);
  return scale_complex(x, shrinks_to_zero(norm, threshold) ? T(0) : 1 - threshold / norm);
}

template <typename T>
PYCSX_INLINE T shrink_backward(T x, T threshold, T grad, T& grad_threshold) {
  const T grad_x = shrinks_to_zero(std::fabs(x), threshold) ? T(0) : grad;
  grad_threshold = x < 0 ? grad_x : -grad_x;
  return grad_x;
}

// The radial component of the gradient is unchanged; the tangential one is scaled like x.
template <typename T>
PYCSX_INLINE Complex<T> shrink_backward(Complex<T> x, T threshold, Complex<T> grad,
                                        T& grad_threshold) {
  const T norm = compute_magnitude(x), shrinkage = threshold / norm;
  const Complex<T> direction{x.re / norm, x.im / norm};
  const T radial = direction.re * grad.re + direction.im * grad.im;
  const Complex<T> grad_x =
      scale_complex(grad, 1 - shrinkage) + scale_complex(direction, shrinkage * radial);
  const bool is_zero = shrinks_to_zero(norm, threshold);
  grad_threshold = is_zero ? T(0) : -radial;
  return {is_zero ? T(0) : grad_x.re, is_zero ? T(0) : grad_x.im};
}

// The operation on one element, specialized for each combination of options.
template <typename E, bool kBackward, bool kThresholdGrad, typename T>
struct ShrinkElement {
  SoftThresholdParams<T> params;

  struct Inputs {
    E x, grad;
  };

  PYCSX_INLINE Inputs read(int64_t e) const {
    const E x = reinterpret_cast<const E*>(params.x)[e];
    return {x, kBackward ? reinterpret_cast<const E*>(params.grad)[e] : E{}};
  }

  PYCSX_INLINE void write(int64_t e, Inputs in, T threshold) const {
    E& out = reinterpret_cast<E*>(params.out)[e];
    if constexpr (kBackward) {
      T term;
      out = shrink_backward(in.x, threshold, in.grad, term);
      if constexpr (kThresholdGrad) params.grad_threshold[e] = term;
    } else {
      out = shrink(in.x, threshold);
    }
  }
};

template <typename T, typename F>
void dispatch_shrink_element(const SoftThresholdParams<T>& params, F&& body) {
  const auto dispatch = [&](auto element) {
    using E = decltype(element);
    if (!params.grad) return body(ShrinkElement<E, false, false, T>{params});
    if (!params.grad_threshold) return body(ShrinkElement<E, true, false, T>{params});
    body(ShrinkElement<E, true, true, T>{params});
  };
  params.is_complex ? dispatch(Complex<T>{}) : dispatch(T{});
}

}  // namespace pycsx
