// The decoder stages of Codec and Refiner. Each stage applies a three-layer MLP to every window of
// coarse + detail and adds half its output to `detail`, then subtracts backprojection @ matrix @
// detail.
#pragma once

#include "core/base.h"

namespace pycsx {

struct WindowShape {
  const int64_t* window_indices;  // (window_length, window_count), each below n
  int64_t n, window_length, window_count, hidden_width;

  int64_t activation_pitch() const { return round_up(max_i64(window_length, hidden_width), 16); }
};

template <typename T>
struct WindowWeights : WindowShape {
  const T* first_weights;   // (stages, hidden_width, window_length)
  const T* middle_weights;  // (stages, hidden_width, hidden_width)
  const T* last_weights;    // (stages, window_length, hidden_width)
};

template <typename T>
struct RefineWeights : WindowWeights<T> {
  const T* matrix;           // (m, n)
  const T* backprojections;  // (stage_count, n, m)
  int64_t m, stage_count;
};

// The CPU runs all stages in one call.
template <typename T>
struct RefineParams : RefineWeights<T> {
  const T *coarse, *detail;  // (n, batch)
  T* out;                    // (n, batch): the final coarse + detail
  int64_t batch;
};

template <typename T>
PYCSX_KERNEL void refine(const RefineParams<T>& params, const LaunchContext& context);

// Each tile of signals has its own sums, so that gradients do not depend on the number of threads.
inline constexpr int64_t kGradientTileSignals = 8;

// One MLP on the CPU, for training: out = detail + MLP(x) / 2. In the backward pass, `detail` is
// the gradient of that result and `out` the gradient of x.
template <typename T>
struct WindowNetworkParams : WindowWeights<T> {
  const T *x, *detail;  // (n, batch)
  T* activations;       // (batch, 2, window_count, activation_pitch), from the forward pass
  T* weight_grads;      // (tiles, rows of the three weights, activation_pitch); backward only
  T* out;               // (n, batch)
  int64_t batch;
};

template <typename T>
PYCSX_KERNEL void window_network(const WindowNetworkParams<T>& params, const LaunchContext&);
template <typename T>
PYCSX_KERNEL void window_network_backward(const WindowNetworkParams<T>& params,
                                          const LaunchContext&);

// CUDA runs one stage's MLP per call, and leaves the products with `matrix` to cuBLAS.
template <typename T>
struct RefineStageParams {
  const T *coarse, *detail;
  const int64_t* window_indices;  // an index outside [0, n) makes its window's outputs NaN
  // sources[source_offsets[j] : source_offsets[j + 1]] are the positions of j in window_indices.
  const int64_t *sources, *source_offsets;
  const T *first_weights, *middle_weights, *last_weights;  // of this stage
  T* workspace;                                            // (window_length, window_count, batch)
  T* out;                                                  // (n, batch): the new detail
  int64_t batch, n, window_length, window_count, hidden_width;  // none is 0
};

// Returns false, and does nothing, if the layers are too wide for shared memory.
template <typename T>
PYCSX_KERNEL bool refine_stage(const RefineStageParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
