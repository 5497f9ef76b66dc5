// Inference as a fixed list of steps, bound to their weights once; CPU only.
//
// Steps read and write vectors at offsets in a workspace, which each signal has to itself. A vector
// starts at a multiple of kVectorPadding elements and is zero-padded to one. The weights that a
// step points to must outlive the program, and must not change.
#pragma once

#include <functional>
#include <vector>

#include "core/base.h"
#include "intervals/params.h"
#include "message_passing/params.h"
#include "refine/params.h"

namespace pycsx {

inline constexpr int64_t kVectorPadding = 16;

struct Program {
  // A step runs on a tile of signals, whose workspaces are `pitch` elements apart. `scratch` has
  // `scratch_bytes` of uninitialized memory.
  using Step = std::function<void(void* workspaces, int64_t pitch, int64_t signal_count,
                                  void* scratch, const LaunchContext&)>;
  std::vector<Step> steps;
  int64_t scratch_bytes = 0;

  // The input is copied to the start of the workspace, and the result from offset `output`.
  int64_t input_size = 0, output = 0, output_size = 0, workspace_size = 0;
  int64_t score = -1;  // the offset of a value to compare with `max_score`, if any
  double max_score = 0;

  // Memory that the weights were derived from. Each run compares it with `expected`.
  struct Guard {
    const char *actual, *expected;
    int64_t bytes;
  };
  std::vector<Guard> guards;
  int64_t guarded_bytes = 0;

  // Splits the memory into parts that threads can share.
  void add_guard(uintptr_t actual, uintptr_t expected, int64_t bytes) {
    constexpr int64_t kPartBytes = 1 << 17;
    for (int64_t first = 0; first < bytes; first += kPartBytes) {
      guards.push_back({reinterpret_cast<const char*>(actual) + first,
                        reinterpret_cast<const char*>(expected) + first,
                        min_i64(kPartBytes, bytes - first)});
    }
    guarded_bytes += bytes;
  }

  // Appends body(workspaces, pitch, signal_count, scratch, context) for elements of type T.
  template <typename T, typename F>
  void add_tile_step(int64_t scratch_size, F body) {
    scratch_bytes = max_i64(scratch_bytes, scratch_size * sizeof(T));
    steps.push_back([body](void* workspaces, int64_t pitch, int64_t signal_count, void* scratch,
                           const LaunchContext& context) {
      body(static_cast<T*>(workspaces), pitch, signal_count, static_cast<T*>(scratch), context);
    });
  }

  // Appends body(workspace, scratch, context) for each signal.
  template <typename T, typename F>
  void add_step(int64_t scratch_size, F body) {
    add_tile_step<T>(scratch_size, [body](T* workspaces, int64_t pitch, int64_t signal_count,
                                          T* scratch, const LaunchContext& context) {
      for (int64_t b = 0; b < signal_count; ++b) body(workspaces + b * pitch, scratch, context);
    });
  }
};

// target = sigmoid(source + addend + constant), where the sigmoid and each term but the first are
// optional.
template <typename T>
struct SumStepParams {
  Program* program;
  int64_t source, addend, target, size;  // addend is -1 if absent
  const T* constant;
  bool applies_sigmoid;
};

// target = matrix @ source + constant, for each of `count` consecutive padded vectors.
template <typename T>
struct ProductStepParams {
  Program* program;
  int64_t source, target, rows, inner, count;
  const T* matrix;    // read only while adding
  const T* constant;  // zero-padded, or null
};

// target[0] = |numerator| / |denominator|, in the 1-norm or in the squared 2-norm.
template <typename T>
struct NormRatioStepParams {
  Program* program;
  int64_t numerator, numerator_size, denominator, denominator_size, target;
  bool is_l1;
};

// target[j] = workspace[indices[j]] - workspace[subtracted_indices[j]], or, if `accumulates`,
// target[j] += factor * workspace[indices[j]].
template <typename T>
struct GatherStepParams {
  Program* program;
  int64_t target, size;
  const int32_t *indices, *subtracted_indices;  // the second may be null
  double factor;
  bool accumulates;
};

// A 2-D convolution between images (height, width, pitch), with a leaky ReLU unless it
// `accumulates`. The first output reads from pixel (origin, origin).
template <typename T>
struct ImageConvolutionStepParams {
  Program* program;
  int64_t source, in_channels, in_height, in_width, in_pitch;
  int64_t target, out_channels, out_height, out_width, out_pitch;
  int64_t taps, origin;
  bool is_winograd;
  // (36 bins, out_channels, in_channels) or (filter rows, out_channels, taps, in_pitch); read only
  // while adding.
  const T* matrices;
  double slope;
  bool accumulates;
};

// The stages of csrc/refine. Their weights are read only while adding.
template <typename T>
struct RefineStepParams : RefineWeights<T> {
  Program* program;
  int64_t coarse_source, detail_source, target;
};

// Convolutions with "same" padding and leaky ReLUs, between a normalization and its inverse.
template <typename T>
struct ConvolutionStepParams {
  Program* program;
  int64_t source, target, length;
  std::vector<int64_t> channels, taps;
  std::vector<double> slopes;  // at most 1
  const T* parameters;  // each layer's weight (out, in, taps) and bias; read only while adding
  const int32_t *input_indices, *output_indices;  // (channels, length), into source and target
  const T *input_units, *output_units;            // (channels, 2): offset and scale
};

// All iterations of csrc/message_passing on the real form of a dense matrix. Every matrix is
// zero-padded along its last axis.
template <typename T>
struct MessagePassingStepParams {
  Program* program;
  MessageScheme<T> scheme;
  int64_t source, target, variance;       // y, x, and the last iteration's noise variance
  int64_t unprojected, unprojected_size;  // y before its projection onto the range of A
  int iteration_count;
  const T* columns;          // (n, m): A transposed
  const T* backprojections;  // (n, m), or one per iteration
  bool has_per_iteration_backprojections;
  const T* couplings;      // (iteration_count, n, n) or null: x @ coupling is added to r
  const T* output_scales;  // (n)
};

// The `predict_intervals` kernel, for the program's input. It writes the estimate, the gradient,
// the center, the scale and the summary one after another from `target`.
template <typename T>
struct IntervalStepParams {
  Program* program;
  const IntervalPredictor<T>* predictor;
  int64_t estimate, coefficients, target, y_size;
  const T* matrix;  // zero-padded along its last axis
};

template <typename T>
struct RunProgramParams {
  const Program* program;
  const T* x;  // (batch, input_size)
  T* out;      // (batch, output_size)
  int64_t batch;
};

template <typename T>
PYCSX_KERNEL void add_sum_step(const SumStepParams<T>& params, const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_product_step(const ProductStepParams<T>& params, const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_norm_ratio_step(const NormRatioStepParams<T>& params, const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_gather_step(const GatherStepParams<T>& params, const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_image_convolution_step(const ImageConvolutionStepParams<T>& params,
                                             const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_refine_step(const RefineStepParams<T>& params, const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_convolution_step(const ConvolutionStepParams<T>& params,
                                       const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_message_passing_step(const MessagePassingStepParams<T>& params,
                                           const LaunchContext&);
template <typename T>
PYCSX_KERNEL void add_interval_step(const IntervalStepParams<T>& params, const LaunchContext&);

inline constexpr int64_t kInputNotFinite = -1, kGuardFailed = -2;

// Returns the number of signals whose score exceeds `max_score`, or one of the two codes above, in
// which case `out` is undefined.
template <typename T>
PYCSX_KERNEL int64_t run_program(const RunProgramParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
