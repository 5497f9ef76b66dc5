// One float32 convolution of any geometry, by FFT or Winograd transforms of small tiles.
//
// A pass correlates a source tensor with the filters to produce a target tensor: x to the output,
// or, with flipped and transposed filters, the output's gradient to that of x. Each SIMD lane holds
// one tile. A block of tiles is transformed, multiplied by one matrix per bin and transformed back
// while it is in cache. The backward pass also transforms the tiles of x that its targets cover,
// and sums their products with the source spectra for the weight gradient.
//
// A stride s folds each channel of x into s channels, one per phase, with ceil(taps / s) taps each.
// A dilation d interleaves d independent sequences of tiles.
#pragma once

#include <optional>
#include <vector>

#include "core/fft.h"

namespace pycsx {

// Padding is at most (taps - 1) * dilation on each side, and stride or dilation is 1.
struct ConvolveAxis {
  int64_t input_size, output_size, taps, padding_before, stride, dilation;
};

struct ConvolveShape {
  int64_t batch, in_channels, out_channels;
  ConvolveAxis rows, columns;  // a 1-D layer has one row
  bool backward, needs_grad_x, needs_grad_parameters;
};

// One axis of the source or the target. Sample m of the tile with index (block, phase) is at
// origin + (block * hop * dilation + phase) * fold + m * dilation.
struct TensorAxis {
  int64_t size, origin, fold;
};

struct TileAxis {
  TensorAxis source, target;
  int64_t dilation;
  int64_t stored_taps, taps;  // before and after folding
  int64_t size, hop;          // a tile's source and target samples, after folding
  int64_t block_count;
  FftShape fft;
  std::vector<Complex<float>> twiddles;
};

// It depends only on sizes and is immutable, so threads may share it.
struct ConvolvePlan {
  ConvolveShape shape;
  TileAxis rows, columns;
  bool is_fft;  // else Winograd
  // A pack is two vectors: the real and imaginary parts of kLanes tiles, or 2 kLanes real tiles.
  int64_t packs_per_block;
  int worker_count, threads_per_block;  // one of the two is 1
  double cycles, direct_cycles;         // estimates for this plan, and for a library's direct sum

  int64_t stored_source_channels() const {
    return shape.backward ? shape.out_channels : shape.in_channels;
  }
  int64_t stored_target_channels() const {
    return shape.backward ? shape.in_channels : shape.out_channels;
  }
  int64_t source_phases() const { return rows.source.fold * columns.source.fold; }
  int64_t target_phases() const { return rows.target.fold * columns.target.fold; }
  int64_t source_channels() const { return stored_source_channels() * source_phases(); }
  int64_t target_channels() const { return stored_target_channels() * target_phases(); }
  int64_t bins() const { return rows.size * columns.size / (is_fft ? 2 : 1); }
  int64_t groups_per_pack() const { return is_fft ? 1 : 2; }
  int64_t tile_count() const {
    return shape.batch * rows.block_count * rows.dilation * columns.block_count * columns.dilation;
  }
  bool needs_target() const { return !shape.backward || shape.needs_grad_x; }
};

// The tensors of a pass of this kernel or of csrc/conv_chain. All are contiguous.
template <typename Plan>
struct PassParams {
  const Plan* plan;
  const float* source;
  std::vector<uintptr_t> parameters;         // weight, bias, weight, ...; an absent bias is 0
  std::vector<std::optional<float>> slopes;  // none selects tanh, in the forward pass only
  float* target;                             // null if the gradient of x is not needed
  const float *x, *out;                      // backward only; `out` is null if the slope is 1
  float *grad_weight, *grad_bias;

  const float* get_weight(int layer) const {
    return reinterpret_cast<const float*>(parameters[2 * layer]);
  }
  const float* get_bias(int layer) const {
    return reinterpret_cast<const float*>(parameters[2 * layer + 1]);
  }
};

using ConvolveParams = PassParams<ConvolvePlan>;

// The plan's `cycles` is infinite if no tile size fits the filter.
PYCSX_KERNEL ConvolvePlan plan_convolve(const ConvolveShape& shape, const LaunchContext& context);
PYCSX_KERNEL void convolve(const ConvolveParams& params, const LaunchContext& context);

}  // namespace pycsx
