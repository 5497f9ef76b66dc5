// Consecutive float32 layers with short filters that keep the size of their input, on the CPU.
//
// A region of the output passes through all layers while it is in cache. Inside the kernel it is
// stored channels-last, with one channel per SIMD lane, so only the first input and the last output
// are transposed, and the Winograd transforms need no shuffles.
//
// The backward pass has one layer. It correlates the output's gradient with the flipped and
// transposed filters, and sums the products of its spectra with those of x for the weight gradient.
#pragma once

#include "convolve/params.h"

namespace pycsx {

inline constexpr int kMaxChainTaps = 7;  // along an axis; longer filters are faster by FFT

struct ChainAxis {
  int64_t taps, padding_before;
};

struct ChainLayer {
  int64_t in_channels, out_channels;
  ChainAxis rows, columns;
  bool is_winograd;  // else the direct sum; set by the planner
};

struct ChainShape {
  int64_t batch, height, width;  // a 1-D signal has one row
  std::vector<ChainLayer> layers;
  bool backward, needs_grad_x, needs_grad_parameters;
};

// It depends only on sizes and is immutable, so threads may share it. In a backward plan, the layer
// is the adjoint of the one that was given.
struct ChainPlan : ChainShape {
  bool are_rows_signals;  // a batch of 1-D signals is treated as one image
  int64_t region_height, region_width;
  int worker_count;
  double cycles;  // the estimated time; infinite if the kernel does not support the layers

  int64_t region_count() const {
    return batch * ceil_div(height, region_height) * ceil_div(width, region_width);
  }
};

using ChainParams = PassParams<ChainPlan>;

PYCSX_KERNEL ChainPlan plan_conv_chain(const ChainShape& shape, const LaunchContext& context);
PYCSX_KERNEL void conv_chain(const ChainParams& params, const LaunchContext& context);

}  // namespace pycsx
