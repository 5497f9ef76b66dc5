// Complex arithmetic on scalars or on SIMD vectors.
#pragma once

#include "core/base.h"

namespace pycsx {

template <typename V>
struct Complex {
  V re, im;
};

template <typename V>
PYCSX_INLINE Complex<V> operator+(Complex<V> a, Complex<V> b) {
  return {a.re + b.re, a.im + b.im};
}

template <typename V>
PYCSX_INLINE Complex<V> operator-(Complex<V> a, Complex<V> b) {
  return {a.re - b.re, a.im - b.im};
}

template <typename V, typename S>
PYCSX_INLINE Complex<V> scale_complex(Complex<V> a, S factor) {
  return {a.re * factor, a.im * factor};
}

template <typename V>
PYCSX_INLINE Complex<V> multiply_by_i(Complex<V> a) {
  return {-a.im, a.re};
}

// a * b, or a * conj(b).
template <bool kConjugate, typename V, typename S>
PYCSX_INLINE Complex<V> multiply_complex(Complex<V> a, Complex<S> b) {
  if constexpr (kConjugate) {
    return {a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im};
  } else {
    return {a.re * b.re - a.im * b.im, a.im * b.re + a.re * b.im};
  }
}

// sum + multiply_complex(a, b), associated so that it compiles to four fused multiply-adds.
template <bool kConjugate, typename V, typename S>
PYCSX_INLINE Complex<V> multiply_add(Complex<V> sum, Complex<V> a, Complex<S> b) {
  if constexpr (kConjugate) {
    return {sum.re + a.re * b.re + a.im * b.im, sum.im + a.im * b.re - a.re * b.im};
  } else {
    return {sum.re + a.re * b.re - a.im * b.im, sum.im + a.im * b.re + a.re * b.im};
  }
}

}  // namespace pycsx
