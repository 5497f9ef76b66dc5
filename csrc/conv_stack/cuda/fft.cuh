// The FFT of core/fft.h, in place, by one block on many spectra at once.
#pragma once

#include "core/cuda/block.cuh"
#include "core/fft.h"

namespace pycsx {

// One padding point after each group of bins avoids bank conflicts in the last pass.
PYCSX_INLINE int64_t count_spectrum_points(const FftShape& shape) {
  return shape.bins + shape.bins / kLastRadix;
}

template <typename T>
struct Spectra {
  T* data;
  int bins, points;

  PYCSX_DEVICE Spectra(T* data, const FftShape& shape)
      : data(data), bins(shape.bins), points(count_spectrum_points(shape)) {}

  PYCSX_DEVICE Complex<T>& at(int spectrum, int bin) const {
    T* point = data + 2 * (spectrum * points + bin + unsigned(bin) / kLastRadix);
    return *static_cast<Complex<T>*>(__builtin_assume_aligned(point, sizeof(Complex<T>)));
  }
  // Time-domain access: valid before the forward transform and after the inverse.
  PYCSX_DEVICE T& sample(int spectrum, int j) const {
    return j < bins ? at(spectrum, j).re : at(spectrum, j - bins).im;
  }
};

// Synchronizes the block before each pass and after the last. The inverse is unnormalized: it
// scales by shape.bins.
template <bool kInverse, typename T>
PYCSX_DEVICE void transform_spectra(const FftShape& shape, const Complex<T>* twiddles,
                                    const Spectra<T>& spectra, int first, int count) {
  int modulus_count = kInverse ? spectra.bins : 1;
  for (int step = 0;; ++step) {
    __syncthreads();
    if (step == shape.passes) return;
    dispatch_radix(shape.radix[kInverse ? shape.passes - 1 - step : step], [&](auto radix) {
      constexpr int R = decltype(radix)::value;
      if (kInverse) modulus_count /= R;
      const int stride = spectra.bins / modulus_count / R;
      for_each_element(count, spectra.bins / R, [&](int n, int task) {
        const int modulus = task / stride, bin = task + modulus * (R - 1) * stride;
        apply_butterfly<R, kInverse>(
            twiddles + modulus_count - 1 + modulus * (R - 1),
            [&](int q) { return spectra.at(first + n, bin + q * stride); },
            [&](int q, Complex<T> value) { spectra.at(first + n, bin + q * stride) = value; });
      });
      if (!kInverse) modulus_count *= R;
    });
  }
}

}  // namespace pycsx
