// The passes over the image in a primal-dual iteration for total variation.
//
// K takes forward differences along all axes. Signals are real or interleaved complex. A dual
// variable has one real plane for each axis and part, which is zero at that axis's last index.
#pragma once

#include <cmath>

#include "core/base.h"

namespace pycsx {

inline constexpr int kMaxVariationAxes = 4;

enum VariationMode {
  kAscendDual,      // dual += relaxation * (projection of dual + step * K x onto |.| <= lam - dual)
  kSubtractAdjoint  // x = minuend - K' dual
};

struct VariationShape {
  int axis_count;
  int64_t lengths[kMaxVariationAxes];
};

template <typename T>
struct VariationParams {
  VariationMode mode;
  int64_t batch, size;  // `size` samples per signal
  VariationShape shape;
  bool is_complex;
  T* x;                 // (batch, size)
  const T* minuend;     // (batch, size), or null for zeros; it may be x
  T* dual;              // (batch, axis_count, parts, size)
  const T *lam, *step;  // (batch); null for kSubtractAdjoint
  T relaxation;
};

// For each axis, the distance to the next sample (for kAscendDual) or to the previous one. It is 0
// if that is outside the signal.
template <int kAxes>
struct Neighbors {
  int64_t distances[kAxes];
};

// Index is 32 bits wide if possible, because a GPU emulates 64-bit division.
template <int kMode, int kAxes, typename Index>
PYCSX_INLINE Neighbors<kAxes> find_neighbors(const VariationShape& shape, Index sample) {
  Neighbors<kAxes> neighbors;
  int64_t stride = 1;
  PYCSX_UNROLL
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Index length = shape.lengths[axis], coordinate = axis ? sample % length : sample;
    neighbors.distances[axis] = coordinate == (kMode == kAscendDual ? length - 1 : 0) ? 0 : stride;
    sample /= length, stride *= length;
  }
  return neighbors;
}

// The arrays and factors of one signal.
template <int kMode, int kAxes, int kParts, typename T>
struct VariationSignal {
  T *x, *dual;
  const T* minuend;
  int64_t size;
  T lam = 0, step = 0, relaxation;

  PYCSX_INLINE VariationSignal(const VariationParams<T>& params, int64_t signal)
      : x(params.x + signal * params.size * kParts),
        dual(params.dual + signal * params.size * kParts * kAxes),
        minuend(params.minuend ? params.minuend + signal * params.size * kParts : nullptr),
        size(params.size),
        relaxation(params.relaxation) {
    if constexpr (kMode == kAscendDual) lam = params.lam[signal], step = params.step[signal];
  }

  template <bool kHasMinuend>
  PYCSX_INLINE void process_sample(int64_t i, const Neighbors<kAxes>& neighbors) const {
    if constexpr (kMode == kAscendDual) {
      T previous[kAxes * kParts], ascended[kAxes * kParts], energy = 0;
      PYCSX_UNROLL
      for (int k = 0; k < kAxes * kParts; ++k) {
        const T* value = x + i * kParts + k % kParts;
        previous[k] = dual[k * size + i];
        ascended[k] =
            previous[k] + step * (value[neighbors.distances[k / kParts] * kParts] - value[0]);
        energy += ascended[k] * ascended[k];
      }
      const T norm = std::sqrt(energy), factor = lam / (norm > lam ? norm : lam);
      PYCSX_UNROLL
      for (int k = 0; k < kAxes * kParts; ++k)
        dual[k * size + i] = previous[k] + relaxation * (factor * ascended[k] - previous[k]);
    } else {
      PYCSX_UNROLL
      for (int part = 0; part < kParts; ++part) {
        T sum = kHasMinuend ? minuend[i * kParts + part] : 0;
        PYCSX_UNROLL
        for (int axis = 0; axis < kAxes; ++axis) {
          const T* value = dual + (axis * kParts + part) * size + i;
          const int64_t distance = neighbors.distances[axis];
          sum += value[0] - T(distance != 0) * value[-distance];
        }
        x[i * kParts + part] = sum;
      }
    }
  }
};

// Calls body(Constant<mode>, Constant<axes>, Constant<parts>).
template <int kAxes = kMaxVariationAxes, typename T, typename F>
void dispatch_variation(const VariationParams<T>& params, F&& body) {
  if constexpr (kAxes > 1) {
    if (params.shape.axis_count < kAxes) return dispatch_variation<kAxes - 1>(params, body);
  }
  const auto dispatch_parts = [&](auto mode) {
    if (params.is_complex) return body(mode, Constant<kAxes>{}, Constant<2>{});
    body(mode, Constant<kAxes>{}, Constant<1>{});
  };
  if (params.mode == kAscendDual) return dispatch_parts(Constant<kAscendDual>{});
  dispatch_parts(Constant<kSubtractAdjoint>{});
}

template <typename T>
PYCSX_KERNEL void total_variation(const VariationParams<T>& params, const LaunchContext& context);

// The primal step and the data term's dual step, if A samples the orthonormal FFT. The iterate is
// kept as a spectrum, so an iteration needs one pair of FFTs. Complex arrays are interleaved.
template <typename T>
struct FourierStepParams {
  int64_t batch, size, measurement_count;
  const int64_t* positions;  // (size): each bin's index among the measurements, or -1
  const int64_t* bins;       // (measurement_count), ascending: the inverse of `positions`
  T* spectrum;  // (batch, size): FFT(-K' dual) on entry, FFT(extrapolated x) / size on exit
  T* x;         // (batch, size): FFT(x) / size
  const T* preconditioner;   // (batch, size), real
  const T* y;                // (batch, measurement_count)
  T* data_dual;              // (batch, measurement_count)
  const T* data_relaxation;  // (batch)
  T relaxation, root_size, inverse_size;

  // Precedes update_bin for a measured bin.
  PYCSX_INLINE void add_measurement(int64_t signal, int64_t bin, int64_t position) const {
    const int64_t i = signal * size + bin, j = signal * measurement_count + position;
    const T gain = preconditioner[i] * inverse_size;
    PYCSX_UNROLL
    for (int part = 0; part < 2; ++part) {
      const T dual = data_dual[2 * j + part], mismatch = spectrum[2 * i + part] += root_size * dual;
      const T residual = y[2 * j + part] - root_size * (x[2 * i + part] + 2 * gain * mismatch);
      data_dual[2 * j + part] = dual + data_relaxation[signal] * (residual - dual);
    }
  }

  PYCSX_INLINE void update_bin(int64_t signal, int64_t bin) const {
    const int64_t i = signal * size + bin;
    const T gain = preconditioner[i] * inverse_size;
    PYCSX_UNROLL
    for (int part = 0; part < 2; ++part) {
      const T change = gain * spectrum[2 * i + part], previous = x[2 * i + part];
      spectrum[2 * i + part] = previous + 2 * change;
      x[2 * i + part] = previous + relaxation * change;
    }
  }
};

template <typename T>
PYCSX_KERNEL void fourier_step(const FourierStepParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
