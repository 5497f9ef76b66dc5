// A stack of "same" convolutions with leaky ReLUs: its description and its division into tiles.
//
// A tile is a range of `tile_length` output positions and, at each lower level, the wider range
// that those outputs depend on. Level 0 is the input and level l + 1 is the output of layer l. A
// tile passes through all layers before the next tile starts. The backward pass recomputes a tile's
// levels, reads the output gradient of the tile's own positions, and adds the overlapping input
// gradients of neighboring tiles.
#pragma once

#include <cmath>
#include <vector>

#include "core/fft.h"

namespace pycsx {

inline constexpr int kMaxLayers = 16;  // keeps a stack within the 4 KB of CUDA kernel parameters

enum class Method { kAuto, kDirect, kSpectral };

// out[o, t] = activate(bias[o] + sum of weight[o, i, first_tap + k] * in[i, t + k - left_padding]).
struct Layer {
  int64_t in_channels, out_channels;
  int64_t stored_taps;
  int64_t first_tap, taps;  // excludes the taps that only ever multiply padding
  int64_t left_padding;
  double slope;

  // Spectral layers only: each block of fft.samples() inputs produces `hop` outputs.
  FftShape fft;
  int64_t hop;

  // Offsets of this layer's arrays in the workspace.
  int64_t twiddles_offset, filters_offset, gains_offset, level_offset, sums_offset,
      spectral_sums_offset;

  PYCSX_INLINE bool is_spectral() const { return fft.bins > 0; }
  PYCSX_INLINE int64_t right_padding() const { return taps - 1 - left_padding; }
  PYCSX_INLINE int64_t filter_count() const { return in_channels * out_channels; }
  PYCSX_INLINE int64_t weight_count() const { return filter_count() * stored_taps; }
};

struct Stack {
  int depth;
  Layer layers[kMaxLayers];
  int64_t batch, length;
  // The input is stored as (batch, in_channels / fold, length * fold), as before a rearrange; the
  // output as (batch, out_channels / unfold, length * unfold), as after a sub-pixel shuffle.
  int64_t fold, unfold;
  int64_t tile_length;

  PYCSX_INLINE int64_t channels(int level) const {
    return level > 0 ? layers[level - 1].out_channels : layers[0].in_channels;
  }
  PYCSX_INLINE int64_t tiles_per_signal() const { return ceil_div(length, tile_length); }

  PYCSX_INLINE Span span(int64_t tile, int level) const {
    Span span{tile * tile_length, (tile + 1) * tile_length};
    for (int l = level; l < depth; ++l)
      span.begin -= layers[l].left_padding, span.end += layers[l].right_padding();
    return span.intersect({0, length});
  }

  // tile_length is at least halo_length(0), so at most two tiles read any input sample.
  int64_t halo_length(int level = 0) const {
    int64_t total = 0;
    for (int l = level; l < depth; ++l) total += layers[l].taps - 1;
    return total;
  }
  int64_t max_span_length(int level) const {
    return min_i64(length, tile_length + halo_length(level));
  }
  int64_t max_channel_count() const {
    int64_t max_count = 0;
    for (int level = 0; level <= depth; ++level) max_count = max_i64(max_count, channels(level));
    return max_count;
  }
};

inline Layer make_layer(int64_t in_channels, int64_t out_channels, int64_t taps, double slope,
                        int64_t length) {
  const int64_t left_padding = (taps - 1) / 2, right_padding = taps - 1 - left_padding;
  Layer layer{};
  layer.in_channels = in_channels, layer.out_channels = out_channels, layer.stored_taps = taps,
  layer.slope = slope;
  layer.left_padding = min_i64(left_padding, length - 1);
  layer.first_tap = left_padding - layer.left_padding;
  layer.taps = layer.left_padding + 1 + min_i64(right_padding, length - 1);
  return layer;
}

// Sets `layer` to the direct or spectral algorithm with the lowest cost(layer) and returns that
// cost. With `allows_wraparound`, a block that contains the whole signal needs padding on one side
// only, because the wraparound supplies the other side's.
template <typename Cost>
double select_algorithm(Layer& layer, int64_t span, bool allows_wraparound, Method method,
                        Cost&& cost) {
  Layer trial = layer;
  trial.fft = {};
  double min_cost = method == Method::kSpectral ? INFINITY : cost(trial);
  layer = trial;
  if (method == Method::kDirect) return min_cost;
  const int64_t full_length =
      span +
      (allows_wraparound ? max_i64(layer.left_padding, layer.right_padding()) : layer.taps - 1);
  // Blocks longer than 16 filter lengths reduce the cost negligibly.
  const int64_t max_length = min_i64(full_length, 16 * layer.taps);
  for (int64_t samples = layer.taps;;
       samples = min_i64(max_length, trial.fft.samples() * 33 / 32)) {
    trial.fft = select_fft_shape(samples);
    trial.hop = trial.fft.samples() >= full_length ? span : trial.fft.samples() - layer.taps + 1;
    if (const double trial_cost = cost(trial); trial_cost < min_cost)
      min_cost = trial_cost, layer = trial;
    if (trial.fft.samples() >= max_length) return min_cost;
  }
}

// Calls evaluate_candidate(tile_length) for decreasing lengths from about `max_length`, each a
// multiple of `multiple` or the whole signal.
template <typename F>
void for_each_tile_length(const Stack& stack, int64_t max_length, int64_t multiple,
                          F&& evaluate_candidate) {
  const int64_t min_length = max_i64(stack.halo_length(), 4 * multiple);
  int64_t tile_count = ceil_div(stack.length, max_i64(max_length, 4 * min_length));
  for (;; tile_count = ceil_div(tile_count * 9, 8)) {
    const int64_t tile_length =
        min_i64(stack.length, round_up(ceil_div(stack.length, tile_count), multiple));
    if (tile_count == 1 || tile_length >= min_length) evaluate_candidate(tile_length);
    if (tile_length <= min_length) return;
  }
}

// A strided view of a layer's filters, or of their adjoint, for the direct kernels.
template <typename T>
struct Filters {
  const T* weight;
  int64_t out_stride, in_stride, tap_stride, taps, left_padding;
  const T* bias;
  T slope;

  static PYCSX_INLINE Filters from_layer(const Layer& layer, const T* weight, const T* bias) {
    return {weight + layer.first_tap,
            layer.in_channels * layer.stored_taps,
            layer.stored_taps,
            1,
            layer.taps,
            layer.left_padding,
            bias,
            T(layer.slope)};
  }
  PYCSX_INLINE Filters adjoint() const {
    return {weight + taps - 1,       in_stride, out_stride, -1, taps,
            taps - 1 - left_padding, nullptr,   1};
  }
  PYCSX_INLINE T get_bias(int64_t o) const { return bias ? bias[o] : T(0); }
};

template <typename V, typename T>
PYCSX_INLINE V activate(V z, T slope) {
  return z > 0 ? z : z * slope;
}

// The rounding error of a spectral convolution is below this gain times the block's largest input.
// `magnitudes` and `squares` are the sums of |w| and w^2 over one output channel's weights. If
// |bias| is below that bound, outputs below the bound are recomputed by the direct sum, so exact
// zeros stay zero and rounding error never makes a ReLU active.
template <typename T>
PYCSX_INLINE T compute_rounding_gain(T magnitudes, T squares) {
  return kEpsilon<T> * (4 * magnitudes + 16 * std::sqrt(squares));
}

// One channel's normalization: stored value = normalized value * scale + offset.
template <typename T>
struct Normalization {
  T offset, scale;
};

template <typename T>
PYCSX_INLINE Normalization<T> get_normalization(const Normalization<T>* table, int64_t channel) {
  return table ? table[channel] : Normalization<T>{0, 1};
}

template <typename T>
struct ConvStackParams {
  const T* x;
  const T* weight[kMaxLayers];                  // (out_channels, in_channels, stored_taps)
  const T* bias[kMaxLayers];                    // or null
  const Normalization<T>* input_normalization;  // one per stored channel, or null
  const Normalization<T>* output_normalization;
  T* out;

  const T* grad_out;           // null for the forward pass
  T* grad_x;                   // null if not needed; zeroed by the caller if tiles overlap
  T* grad_weight[kMaxLayers];  // all null if not needed
  T* grad_bias[kMaxLayers];

  T* workspace;
};

// The part of a plan that depends only on sizes. It is immutable, so threads may share it.
struct StackLayout {
  Stack stack;
  int lanes;         // signals per tile
  int worker_count;  // concurrent tiles: CPU threads, or CUDA blocks
  int threads_per_tile;
  int64_t margin, pitch;  // zero padding around a channel's row, and the row stride
  // The workspace is a shared section followed by one section per worker. Sizes and offsets are in
  // elements.
  int64_t shared_size, worker_size;
  int64_t rows_offsets[2], spectra_offsets[2], thread_scratch_offset, thread_scratch_size;
  int64_t on_chip_size;    // elements of a worker's section that CUDA places in shared memory
  int64_t workspace_size;  // elements that the caller must allocate
};

template <typename T>
struct ConvStackPlan : StackLayout {
  std::vector<Complex<T>> twiddles;  // CPU only: CUDA computes them in the workspace
  bool has_channel_lanes;            // CPU only: one tile holds the whole batch, signal by signal
  double cycles;                     // CPU only: the estimated time
};

template <typename T>
ConvStackPlan<T> plan_conv_stack(const Stack& stack, Method method, bool backward,
                                 const LaunchContext& context);

template <typename T>
void conv_stack(const ConvStackPlan<T>& plan, const ConvStackParams<T>& params,
                const LaunchContext& context);

}  // namespace pycsx
