// Circular filtering of real images on a periodic grid, for the CPU only.
//
// With F the 2-D FFT of an image padded with zeros to the grid, and H a frequency response:
//
//   S = gains * (F signal + measurement_weight * conj(H) * F measurement)
//   filtered = inverse F of S,  convolved = inverse F of H * S
//
// That is a convolution, its adjoint, a preconditioner, or the linear step of a splitting method.
// The spectra stay in cache, and rows of padding are not transformed.
#pragma once

#include "core/base.h"

namespace pycsx {

// A batch of contiguous images that cover the first rows and columns of the grid.
template <typename T>
struct GridImages {
  T* data;  // null if absent
  int64_t rows, columns;
};

template <typename T>
struct ImageFilterParams {
  int64_t batch;
  int64_t rows, columns;                    // of the grid: products of 2, 3 and 5
  GridImages<const T> signal, measurement;  // an absent input is zero
  GridImages<T> filtered, convolved;        // out
  const T* response;                        // (rows, columns / 2 + 1, 2), or null if unused
  const T* gains;                           // (batch or 1, rows, columns / 2 + 1), or null for 1
  const T* measurement_weights;             // (batch), or null for 1
  bool has_batch_gains;
};

template <typename T>
PYCSX_KERNEL void image_filter(const ImageFilterParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
