// The last two passes of the FFT of core/fft.h, on 48 points in one thread's registers.
#pragma once

#include <cmath>

#include "core/cuda/runtime.cuh"
#include "core/fft.h"

namespace pycsx {

using Point = Complex<float>;

// Lets the compiler access a point with one instruction.
PYCSX_DEVICE Point& as_aligned(Point* point) {
  return *static_cast<Point*>(__builtin_assume_aligned(point, sizeof(Point)));
}

// 96 samples are the most that fit in the 128 registers of a thread.
inline constexpr int kLaneBins = 48, kLaneSamples = 2 * kLaneBins;
inline constexpr int kFirstRadix = kLaneBins / kLastRadix;

// The twiddles of a transform whose first pass, if any, leaves `modulus_count` moduli of kLaneBins
// points. They are kernel parameters, so reading them needs no memory access.
template <int kMaxModulusCount>
struct RegisterFft {
  Point twiddles[kMaxModulusCount * kLaneBins - 1];

  static FftShape get_shape(uint8_t modulus_count) {
    return {modulus_count * kLaneBins, 3, {modulus_count, kFirstRadix, kLastRadix}};
  }

  explicit RegisterFft(int modulus_count) : twiddles{} {
    const FftShape shape = get_shape(modulus_count);
    for (int j = 0; j < shape.twiddle_count(); ++j) {
      const double angle = M_PI * shape.compute_twiddle_angle(j);
      twiddles[j] = {float(std::cos(angle)), float(std::sin(angle))};
    }
  }

  // load(j) and store(j, point) access point j of `modulus`. The inverse is unnormalized.
  template <bool kInverse, typename Load, typename Store>
  PYCSX_DEVICE void transform(int modulus, int modulus_count, Load&& load, Store&& store) const {
    const Point* first = twiddles + modulus_count - 1 + modulus * (kFirstRadix - 1);
    const Point* last =
        twiddles + modulus_count * kFirstRadix - 1 + modulus * kFirstRadix * (kLastRadix - 1);
    const auto run_first_pass = [&](auto&& load, auto&& store) {
      PYCSX_UNROLL
      for (int j = 0; j < kLastRadix; ++j) {
        apply_butterfly<kFirstRadix, kInverse>(
            first, [&](int q) { return load(j + q * kLastRadix); },
            [&](int q, Point point) { store(j + q * kLastRadix, point); });
      }
    };
    const auto run_last_pass = [&](auto&& load, auto&& store) {
      PYCSX_UNROLL
      for (int j = 0; j < kFirstRadix; ++j) {
        apply_butterfly<kLastRadix, kInverse>(
            last + j * (kLastRadix - 1), [&](int q) { return load(j * kLastRadix + q); },
            [&](int q, Point point) { store(j * kLastRadix + q, point); });
      }
    };
    Point points[kLaneBins] = {};
    const auto read = [&](int j) { return points[j]; };
    const auto write = [&](int j, Point point) { points[j] = point; };
    if constexpr (kInverse) {
      run_last_pass(load, write), run_first_pass(read, store);
    } else {
      run_first_pass(load, write), run_last_pass(read, store);
    }
  }
};

}  // namespace pycsx
