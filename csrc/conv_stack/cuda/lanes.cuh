// The layout of the lane kernel, which runs float32 batches of narrow stacks.
//
// Signals are cut into segments, and a block takes 32 consecutive segments through all layers. Each
// lane of a warp holds one segment of one channel and transforms it in its own registers, so an FFT
// needs no barrier and no index arithmetic. Adjacent lanes exchange halos before each layer.
#pragma once

#include "conv_stack/cuda/register_fft.cuh"
#include "conv_stack/params.h"
#include "core/cuda/block.cuh"

namespace pycsx {

inline constexpr int kLaneHalo = 24;  // samples that a segment receives from each neighbor
inline constexpr int kMaxSegmentLength = kLaneSamples - kLaneHalo;
inline constexpr int kMaxLaneChannels = 16, kMaxBackwardChannels = 8;

// Lane i of block b holds segment b * stride - margin + i of the batch. The `margin` lanes at each
// end only supply halos, so the block stores `stride` segments.
struct Segmentation {
  int length, margin, stride;  // stride is not positive if the filters are too long
  int64_t per_signal;

  explicit Segmentation(const Stack& stack) {
    int64_t max_padding = 0, total_padding = 0;
    for (int l = 0; l < stack.depth; ++l) {
      const int64_t padding = stack.layers[l].right_padding();  // at least left_padding
      max_padding = max_i64(max_padding, padding), total_padding += padding;
    }
    const bool holds_whole_signal = stack.length <= kMaxSegmentLength && max_padding < kLaneBins &&
                                    stack.length + max_padding <= kLaneSamples;
    length = holds_whole_signal ? stack.length : kLaneSamples - 2 * kLaneHalo;
    per_signal = ceil_div(stack.length, length);
    margin = min_i64(kWarpSize, ceil_div(total_padding, length));
    stride = kWarpSize - 2 * margin;
    // A block of whole signals needs no margin.
    if (const int aligned_stride = kWarpSize / per_signal * per_signal; aligned_stride >= stride) {
      margin = 0, stride = aligned_stride;
    }
    if (!holds_whole_signal && max_padding > kLaneHalo) stride = 0;
  }
};

// Filter spectra are padded with zeros to this many input channels: a power of two.
PYCSX_INLINE int pad_channel_count(int channel_count) {
  int padded_count = 1;
  while (padded_count < channel_count) padded_count *= 2;
  return padded_count;
}

PYCSX_INLINE int count_lane_filter_values(int in_channels, int out_channels) {
  return out_channels * pad_channel_count(in_channels) * kLaneSamples;
}

// The backward pass saves each channel of a layer's input as [bin][lane], then each lane's peak.
inline constexpr int kSavedChannelSize = (kLaneSamples + 1) * kWarpSize;

// One lane's segment.
struct Segment {
  int64_t input_offset, output_offset;
  int loaded_length, stored_length;            // both are 0 outside the batch
  bool has_left_neighbor, has_right_neighbor;  // in the same signal and block
};

inline constexpr int kMaskWordCount = kLaneSamples / 32;

// The start of shared memory. Each channel's spectra follow it.
struct LaneHeader {
  Segment segments[kWarpSize];
  // For the even and the odd levels: the samples, from -kLaneHalo, that are nonzero in any channel.
  unsigned nonzero_masks[2][kMaskWordCount][kWarpSize];
};

inline int64_t count_lane_shared_bytes(int64_t channel_count) {
  return sizeof(LaneHeader) + channel_count * kLaneSamples * kWarpSize * sizeof(float);
}

// A planner fills `plan` and returns its cost in instructions per multiprocessor, or infinity if
// its kernels cannot run plan.stack.
double plan_lane_kernel(StackLayout& plan, bool backward, const DeviceGuard& device);
double plan_wide_kernels(StackLayout& plan, bool backward, const DeviceGuard& device);

void run_wide_kernels(const StackLayout& plan, const ConvStackParams<float>& params,
                      const DeviceGuard& device);
void run_lane_kernel(const StackLayout& plan, const ConvStackParams<float>& params,
                     const DeviceGuard& device);

}  // namespace pycsx
