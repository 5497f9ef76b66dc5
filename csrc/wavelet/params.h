// Periodic orthonormal wavelet transforms, in place, with the coarsest coefficients first.
//
// A level transforms the first 2h samples along an axis into h approximation coefficients followed
// by h detail coefficients. An odd last sample is unchanged, so the transform is orthonormal at any
// size.
#pragma once

#include "core/base.h"

namespace pycsx {

inline constexpr int kMaxWaveletTaps = 102;

PYCSX_INLINE int wrap_index(int index, int period) {
  return index >= 0 && index < period ? index : (index % period + period) % period;
}

// Output i of band b is the sum over k of taps[b][k] * x[(2i + count / 2 - k) mod 2h].
template <typename T>
struct WaveletFilters {
  int count;  // even
  T taps[2][kMaxWaveletTaps];

  WaveletFilters() = default;
  WaveletFilters(const double* lowpass, int count) : count(count), taps{} {
    for (int k = 0; k < count; ++k) {
      taps[0][k] = lowpass[k], taps[1][k] = (k % 2 ? 1 : -1) * lowpass[count - 1 - k];
    }
  }

  // Calls term(weight, input_index) for the `count` inputs of output `index` in a level of `size`
  // samples.
  template <typename F>
  PYCSX_INLINE void for_each_input(bool inverse, int index, int size, F&& term) const {
    const int half = size / 2, band = index >= half;
    for (int k = 0; k < count; ++k) {
      if (!inverse) {
        term(taps[band][k], wrap_index(2 * (index - band * half) + count / 2 - k, size));
      } else if (((index + k - count / 2) & 1) == 0) {
        const int position = wrap_index((index + k - count / 2) >> 1, half);
        term(taps[0][k], position), term(taps[1][k], half + position);
      }
    }
  }
};

template <typename T>
struct WaveletParams {
  T* x;        // (batch, rows, columns, part_count), contiguous
  T* scratch;  // same shape as x
  int64_t batch, rows, columns;
  int part_count;  // 2 for complex values, else 1
  bool is_2d;      // transforms both axes; if false, rows is 1
  int levels;
  bool inverse;
  WaveletFilters<T> filters;

  // Calls level(rows, columns) with the top-left region that each level transforms, in order.
  template <typename F>
  void for_each_level(F&& level) const {
    for (int step = 0; step < levels; ++step) {
      const int l = inverse ? levels - 1 - step : step;
      level(is_2d ? int(rows >> l) & ~1 : 1, int(columns >> l) & ~1);
    }
  }
};

template <typename T>
PYCSX_KERNEL void wavelet(const WaveletParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
