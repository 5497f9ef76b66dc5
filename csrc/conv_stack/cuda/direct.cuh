// Direct convolution of one tile by one block.
#pragma once

#include "conv_stack/params.h"
#include "core/cuda/block.cuh"

namespace pycsx {

// One level of a tile. Positions are relative to the tile's first input, so they fit in an int.
template <typename T>
struct Rows {
  T* data;
  int channels, pitch, begin, size;

  PYCSX_DEVICE T& at(int c, int t) const { return data[c * pitch + t - begin]; }
  PYCSX_DEVICE bool contains(int t) const { return unsigned(t - begin) < unsigned(size); }
  PYCSX_DEVICE T load_padded(int c, int t) const { return contains(t) ? at(c, t) : T(0); }
};

// Limits the block size so that threads do not spill registers.
template <typename T>
inline constexpr int kMaxThreadsPerBlock = sizeof(T) == 4 ? 512 : 256;

// Consecutive outputs per thread. An odd count avoids shared-memory bank conflicts.
inline constexpr int kWindow = 5;
inline constexpr int kBlockChannels = 4;

// Accumulates the outputs of kOutChannels channels from `o` and kPositions positions from `t`.
// Channel indices are clamped to out_channels - 1.
template <int kOutChannels, int kPositions, typename T>
PYCSX_DEVICE void sum_taps(const Filters<T>& filters, const Rows<T>& in, int o, int out_channels,
                           int t, T (&sums)[kOutChannels][kPositions]) {
  const int origin = t - filters.left_padding, step = filters.tap_stride;
  // Skip the taps that multiply only padding.
  const int first = max(0, in.begin - origin - kPositions + 1);
  const int end = min(int(filters.taps), in.begin + in.size - origin);
  int offsets[kOutChannels];
  PYCSX_UNROLL
  for (int c = 0; c < kOutChannels; ++c)
    offsets[c] = min(o + c, out_channels - 1) * filters.out_stride;
  for (int i = 0; i < in.channels; ++i) {
    const T* weight = filters.weight + i * filters.in_stride;
    T window[kPositions];
    PYCSX_UNROLL
    for (int j = 0; j + 1 < kPositions; ++j) window[j] = in.load_padded(i, origin + first + j);
    for (int first_tap = first; first_tap < end; first_tap += kPositions) {
      PYCSX_UNROLL
      for (int rotation = 0; rotation < kPositions; ++rotation) {
        const int k = first_tap + rotation;
        if (k >= end) break;
        window[(rotation + kPositions - 1) % kPositions] =
            in.load_padded(i, origin + k + kPositions - 1);
        PYCSX_UNROLL
        for (int c = 0; c < kOutChannels; ++c) {
          const T w = __ldg(weight + offsets[c] + k * step);
          PYCSX_UNROLL
          for (int j = 0; j < kPositions; ++j)
            sums[c][j] += w * window[(rotation + j) % kPositions];
        }
      }
    }
  }
}

template <int kOutChannels, typename T>
PYCSX_DEVICE void convolve_groups(const Filters<T>& filters, const Rows<T>& in,
                                  const Rows<T>& out) {
  for_each_element(ceil_div_i32(out.channels, kOutChannels), ceil_div_i32(out.size, kWindow),
                   [&](int group, int window_index) {
                     const int o = group * kOutChannels, t = out.begin + window_index * kWindow;
                     T sums[kOutChannels][kWindow] = {};
                     sum_taps(filters, in, o, out.channels, t, sums);
                     PYCSX_UNROLL
                     for (int c = 0; c < kOutChannels; ++c) {
                       PYCSX_UNROLL
                       for (int j = 0; j < kWindow; ++j) {
                         if (o + c >= out.channels || !out.contains(t + j)) continue;
                         out.at(o + c, t + j) =
                             activate(sums[c][j] + filters.get_bias(o + c), filters.slope);
                       }
                     }
                   });
}

template <typename T>
PYCSX_DEVICE void convolve_direct(const Filters<T>& filters, const Rows<T>& in,
                                  const Rows<T>& out) {
  out.channels > 2 ? convolve_groups<kBlockChannels>(filters, in, out)
                   : convolve_groups<1>(filters, in, out);
}

// Adds this tile's contribution to the weight gradient in `sums`. A warp computes kOutChannels by
// kTaps gradients of one input channel, with the positions divided among its lanes.
template <typename T>
PYCSX_DEVICE void correlate_direct(const Layer& layer, const Rows<T>& in, const Rows<T>& grad,
                                   double* sums) {
  constexpr int kOutChannels = kBlockChannels, kTaps = 4;
  const int tap_group_count = ceil_div_i32(layer.taps, kTaps),
            groups = ceil_div_i32(layer.out_channels, kOutChannels);
  for (int task = get_warp_index(); task < groups * in.channels * tap_group_count;
       task += get_warp_count()) {
    const int k = task % tap_group_count * kTaps, i = task / tap_group_count % in.channels;
    const int o = task / tap_group_count / in.channels * kOutChannels;
    T products[kOutChannels][kTaps] = {};
    for (int t = grad.begin + get_lane_index(); t < grad.begin + grad.size; t += kWarpSize) {
      T samples[kTaps];
      PYCSX_UNROLL
      for (int j = 0; j < kTaps; ++j)
        samples[j] = in.load_padded(i, t + k + j - int(layer.left_padding));
      PYCSX_UNROLL
      for (int c = 0; c < kOutChannels; ++c) {
        const T g = grad.at(min(o + c, grad.channels - 1), t);
        PYCSX_UNROLL
        for (int j = 0; j < kTaps; ++j) products[c][j] += g * samples[j];
      }
    }
    T lane_sum = 0;  // lane c * kTaps + j stores products[c][j]
    PYCSX_UNROLL
    for (int n = 0; n < kOutChannels * kTaps; ++n) {
      const T total = warp_sum(products[n / kTaps][n % kTaps]);
      if (get_lane_index() == n) lane_sum = total;
    }
    const int c = get_lane_index() / kTaps, j = get_lane_index() % kTaps;
    if (c < kOutChannels && o + c < layer.out_channels && k + j < layer.taps) {
      sums[((o + c) * layer.in_channels + i) * layer.stored_taps + layer.first_tap + k + j] +=
          lane_sum;
    }
  }
}

// Stores compute_rounding_gain for each output channel. `block_count` blocks share the work.
template <typename T>
PYCSX_DEVICE void store_rounding_gains(const Layer& layer, const T* weight, T* workspace, int block,
                                       int block_count) {
  const int count = layer.in_channels * layer.stored_taps;
  for (int o = block * get_warp_count() + get_warp_index(); o < layer.out_channels;
       o += block_count * get_warp_count()) {
    T magnitudes = 0, squares = 0;
    for (int j = get_lane_index(); j < count; j += kWarpSize) {
      const T w = weight[o * count + j];
      magnitudes += fabs(w), squares += w * w;
    }
    const T gain = compute_rounding_gain(warp_sum(magnitudes), warp_sum(squares));
    if (get_lane_index() == 0) workspace[layer.gains_offset + o] = gain;
  }
}

}  // namespace pycsx
