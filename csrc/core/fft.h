// The butterflies and twiddle factors of the FFT that spectral convolution uses.
//
// A real block x of 2m samples is read as the polynomial sum (x[j] + i x[j + m]) X^j modulo X^m -
// i, and evaluated at the m roots of that modulus. Products of such spectra are negacyclic
// convolutions, which overlap-save can use in place of cyclic ones. Unlike a real FFT, this needs
// no unpacking pass, no special DC and Nyquist bins, and no reordering: the bins stay in
// digit-reversed order.
//
// A pass of radix R splits each modulus X^n - c into its R factors X^(n/R) - c^(1/R) w^j. All
// butterflies of one modulus use the same twiddles c^(q/R).
#pragma once

#include <initializer_list>

#include "core/complex.h"

namespace pycsx {

inline constexpr int kLastRadix = 8;

struct FftShape {
  static constexpr int kMaxPasses = 14;
  int64_t bins;  // m
  int passes;
  uint8_t radix[kMaxPasses];

  PYCSX_INLINE int64_t samples() const { return 2 * bins; }
  // A pass over `modulus_count` moduli stores (radix - 1) twiddles per modulus, starting at index
  // modulus_count - 1.
  PYCSX_INLINE int64_t twiddle_count() const { return bins - 1; }

  // Returns the angle of twiddle `index`, in units of pi.
  PYCSX_INLINE double compute_twiddle_angle(int64_t index) const {
    int pass = 0;
    int64_t modulus_count = 1;
    while (index >= modulus_count * radix[pass] - 1) modulus_count *= radix[pass++];
    index -= modulus_count - 1;
    const int64_t modulus = index / (radix[pass] - 1), power = index % (radix[pass] - 1) + 1;
    double angle = 0.5;
    for (int p = 0; p < pass; ++p) {
      modulus_count /= radix[p];
      angle = (angle + 2 * (modulus / modulus_count % radix[p])) / radix[p];
    }
    return angle * power / radix[pass];
  }
};

// Returns the smallest supported size of at least `samples`: 16 times a product of 2, 3 and 5.
inline FftShape select_fft_shape(int64_t samples) {
  for (int64_t groups = max_i64(2, ceil_div(samples, 2 * kLastRadix));; ++groups) {
    FftShape shape{groups * kLastRadix, 0, {}};
    int64_t remainder = groups;
    for (const int radix : {6, 5, 8, 4, 3, 2}) {
      // 16 is split as 4 * 4 rather than 8 * 2.
      while (remainder % radix == 0 && !(radix == 8 && remainder == 16)) {
        shape.radix[shape.passes++] = radix;
        remainder /= radix;
      }
    }
    shape.radix[shape.passes++] = kLastRadix;
    if (remainder == 1) return shape;
  }
}

template <typename F>
PYCSX_INLINE void dispatch_radix(int radix, F&& body) {
  switch (radix) {
    case 2:
      return body(Constant<2>{});
    case 3:
      return body(Constant<3>{});
    case 4:
      return body(Constant<4>{});
    case 5:
      return body(Constant<5>{});
    case 6:
      return body(Constant<6>{});
    default:
      return body(Constant<8>{});
  }
}

// a[j] <- sum over q of a[q] exp(2 pi i j q / R).
template <typename T, int R, typename V>
PYCSX_INLINE void apply_dft(Complex<V> (&a)[R]) {
  using C = Complex<V>;
  if constexpr (R == 2) {
    const C sum = a[0] + a[1];
    a[1] = a[0] - a[1], a[0] = sum;
  } else if constexpr (R == 3) {
    const C sum = a[1] + a[2], mid = a[0] - scale_complex(sum, T(0.5));
    const C rotated = scale_complex(multiply_by_i(a[1] - a[2]), T(0.86602540378443864676));
    a[0] = a[0] + sum, a[1] = mid + rotated, a[2] = mid - rotated;
  } else if constexpr (R == 4) {
    const C s0 = a[0] + a[2], d0 = a[0] - a[2], s1 = a[1] + a[3], d1 = multiply_by_i(a[1] - a[3]);
    a[0] = s0 + s1, a[1] = d0 + d1, a[2] = s0 - s1, a[3] = d0 - d1;
  } else if constexpr (R == 5) {
    const T cos1 = T(0.30901699437494742410), cos2 = T(-0.80901699437494742410);
    const T sin1 = T(0.95105651629515357212), sin2 = T(0.58778525229247312917);
    const C s1 = a[1] + a[4], d1 = a[1] - a[4], s2 = a[2] + a[3], d2 = a[2] - a[3];
    const C mid1 = a[0] + scale_complex(s1, cos1) + scale_complex(s2, cos2);
    const C mid2 = a[0] + scale_complex(s1, cos2) + scale_complex(s2, cos1);
    const C rotated1 = multiply_by_i(scale_complex(d1, sin1) + scale_complex(d2, sin2));
    const C rotated2 = multiply_by_i(scale_complex(d1, sin2) - scale_complex(d2, sin1));
    a[0] = a[0] + s1 + s2;
    a[1] = mid1 + rotated1, a[4] = mid1 - rotated1, a[2] = mid2 + rotated2, a[3] = mid2 - rotated2;
  } else if constexpr (R == 6) {
    // 2 and 3 are coprime, so the prime-factor index mapping needs no inner twiddles.
    C even[3] = {a[0] + a[3], a[2] + a[5], a[4] + a[1]};
    C odd[3] = {a[0] - a[3], a[2] - a[5], a[4] - a[1]};
    apply_dft<T>(even), apply_dft<T>(odd);
    a[0] = even[0], a[4] = even[1], a[2] = even[2], a[3] = odd[0], a[1] = odd[1], a[5] = odd[2];
  } else {
    static_assert(R == 8);
    C even[4] = {a[0], a[2], a[4], a[6]}, odd[4] = {a[1], a[3], a[5], a[7]};
    apply_dft<T>(even), apply_dft<T>(odd);
    const T sqrt_half = T(0.70710678118654752440);
    odd[1] = scale_complex(multiply_by_i(odd[1]) + odd[1], sqrt_half);
    odd[2] = multiply_by_i(odd[2]);
    odd[3] = scale_complex(multiply_by_i(odd[3]) - odd[3], sqrt_half);
    PYCSX_UNROLL
    for (int j = 0; j < 4; ++j) a[j] = even[j] + odd[j], a[j + 4] = even[j] - odd[j];
  }
}

// load(q) and store(q, value) access the butterfly's R points. The inverse is unnormalized.
template <int R, bool kInverse, typename T, typename Load, typename Store>
PYCSX_INLINE void apply_butterfly(const Complex<T>* twiddles, Load&& load, Store&& store) {
  decltype(load(0)) a[R];
  PYCSX_UNROLL
  for (int q = 0; q < R; ++q) {
    a[q] = load(q);
    if (!kInverse && q) a[q] = multiply_complex<false>(a[q], twiddles[q - 1]);
  }
  apply_dft<T>(a);
  store(0, a[0]);
  PYCSX_UNROLL
  for (int q = 1; q < R; ++q)
    store(q, kInverse ? multiply_complex<true>(a[R - q], twiddles[q - 1]) : a[q]);
}

}  // namespace pycsx
