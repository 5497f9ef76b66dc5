// Direct convolution with register blocking.
#pragma once

#include "conv_stack/cpu/rows.h"
#include "core/cpu/parallel.h"

namespace pycsx {

// A block accesses at most this many vectors past the end of a row.
inline constexpr int kBlockVectors = kRegisterCount / 4;
inline constexpr int kBlockChannels = kRegisterCount == 32 ? 6 : 4;

// Returns how many elements past the end of an input row the valid outputs read.
template <typename T>
int64_t compute_direct_padding(int64_t taps, int lanes) {
  return round_up(taps * lanes, kLanes<T>) + kLanes<T>;
}

// Writes the zero padding that convolve_block reads.
template <typename T>
void pad_for_blocks(const Rows<T>& in, int64_t taps) {
  in.pad(min_i64(compute_direct_padding<T>(taps, in.lanes), kBlockVectors * kLanes<T>));
}

// Computes kOutChannels channels by kVectors vectors of `out`, from channel `o` and `offset`.
template <int kOutChannels, int kVectors, typename T>
__attribute__((noinline)) void convolve_block(const Filters<T>& filters, const Rows<T>& in,
                                              const Rows<T>& out, int64_t o, int64_t offset) {
  constexpr int kWidth = kLanes<T>;
  const int64_t step = in.lanes, step_bits = __builtin_ctz(in.lanes);
  const int64_t origin = (out.span.begin - filters.left_padding - in.span.begin) * step + offset;
  // Skip the taps that multiply only padding.
  const int64_t first = max_i64(0, ((-origin - kVectors * kWidth) >> step_bits) + 1);
  const int64_t end = min_i64(filters.taps, (in.elements() - origin + step - 1) >> step_bits);
  const int64_t out_stride = filters.out_stride, tap_stride = filters.tap_stride;

  Vec<T> sums[kOutChannels][kVectors] = {};
  for (int64_t i = 0; i < in.channels; ++i) {
    const T* x = in.row(i) + origin + first * step;
    const T* w = filters.weight + o * out_stride + i * filters.in_stride + first * tap_stride;
    for (int64_t k = first; k < end; ++k, x += step, w += tap_stride) {
      Vec<T> samples[kVectors];
      PYCSX_UNROLL
      for (int v = 0; v < kVectors; ++v) samples[v] = keep_in_register(load(x + v * kWidth));
      PYCSX_UNROLL
      for (int c = 0; c < kOutChannels; ++c) {
        PYCSX_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[c][v] += samples[v] * w[c * out_stride];
      }
    }
  }
  const T slope = filters.slope;
  PYCSX_UNROLL
  for (int c = 0; c < kOutChannels; ++c) {
    const T bias = filters.get_bias(o + c);
    T* row = out.row(o + c) + offset;
    PYCSX_UNROLL
    for (int v = 0; v < kVectors; ++v) store(row + v * kWidth, activate(sums[c][v] + bias, slope));
  }
}

template <typename T>
void convolve_direct(const Filters<T>& filters, const Rows<T>& in, const Rows<T>& out,
                     int threads_per_tile) {
  pad_for_blocks(in, filters.taps);
  // A strip's inputs stay in the L1 cache while all output channels read them.
  constexpr int kNarrowBlockVectors = kRegisterCount == 32 ? 4 : 3,
                kStrip = kRegisterCount == 32 ? 8 : 12;
  const int64_t strip_count = ceil_div(out.vectors(), kStrip);
  const int64_t group_count = ceil_div(out.channels, kBlockChannels);
  parallel_for(threads_per_tile, strip_count * group_count, [&](int64_t task, int) {
    const int64_t first = task / group_count * kStrip, end = min_i64(out.vectors(), first + kStrip);
    const int64_t group = task % group_count, o = out.channels * group / group_count;
    dispatch_count<kBlockChannels>(
        out.channels * (group + 1) / group_count - o, [&](auto out_channels) {
          for_each_block<(out_channels <= 2 ? kBlockVectors : kNarrowBlockVectors)>(
              first, end, [&](auto vectors, int64_t v) {
                convolve_block<out_channels, vectors>(filters, in, out, o, v * kLanes<T>);
              });
        });
  });
}

// Applies the activation to these `vectors` of channel o, and recomputes by the direct sum the
// blocks with a value below `error_bound`.
template <typename T>
void recompute_small_outputs(const Filters<T>& filters, const Rows<T>& in, const Rows<T>& out,
                             int64_t o, Span vectors, Vec<T> error_bound) {
  constexpr int kWidth = kLanes<T>;
  T* row = out.row(o);
  // Overwrite the stale lanes of the last vector, or the result would be nondeterministic.
  store(row + out.elements(), error_bound);
  for_each_block<4>(vectors.begin, vectors.end, [&](auto count, int64_t v) {
    decltype(error_bound < error_bound) needs_recompute{};
    for (T* values = row + v * kWidth; values < row + (v + count) * kWidth; values += kWidth) {
      needs_recompute |= absolute(load(values)) < error_bound;
      store(values, activate(load(values), filters.slope));
    }
    if (any(needs_recompute)) convolve_block<1, count>(filters, in, out, o, v * kWidth);
  });
}

// Adds to the weight gradients of kOutChannels output channels, for kTaps (input, tap) pairs.
template <int kOutChannels, int kTaps, typename T>
__attribute__((noinline)) void correlate_block(const Layer& layer, const Rows<T>& in,
                                               const Rows<T>& grad, int64_t o, int64_t first,
                                               double* sums) {
  const T* x[kTaps];
  int64_t index[kTaps];
  for (int64_t j = 0, i = first / layer.taps, k = first % layer.taps; j < kTaps; ++j) {
    x[j] = in.row(i) + (grad.span.begin + k - layer.left_padding - in.span.begin) * in.lanes;
    index[j] = i * layer.stored_taps + layer.first_tap + k;
    if (++k == layer.taps) k = 0, ++i;
  }
  Vec<T> products[kOutChannels][kTaps] = {};
  for (int64_t offset = 0; offset < grad.elements(); offset += kLanes<T>) {
    Vec<T> g[kOutChannels];
    PYCSX_UNROLL
    for (int c = 0; c < kOutChannels; ++c) g[c] = keep_in_register(load(grad.row(o + c) + offset));
    PYCSX_UNROLL
    for (int j = 0; j < kTaps; ++j) {
      const Vec<T> samples = keep_in_register(load(x[j] + offset));
      PYCSX_UNROLL
      for (int c = 0; c < kOutChannels; ++c) products[c][j] += g[c] * samples;
    }
  }
  PYCSX_UNROLL
  for (int c = 0; c < kOutChannels; ++c) {
    PYCSX_UNROLL
    for (int j = 0; j < kTaps; ++j) {
      sums[(o + c) * layer.in_channels * layer.stored_taps + index[j]] += sum_lanes(products[c][j]);
    }
  }
}

// Adds this tile's contribution to the weight gradient in `sums`. The rows of `grad` must be
// zero-padded.
template <typename T>
void correlate_direct(const Layer& layer, const Rows<T>& in, const Rows<T>& grad, double* sums,
                      int threads_per_tile) {
  in.pad(compute_direct_padding<T>(layer.taps, in.lanes));
  parallel_for_ranges(threads_per_tile, layer.in_channels * layer.taps, [&](Span range, int) {
    for_each_block<kRegisterCount == 32 ? 4 : 3>(
        0, layer.out_channels, [&](auto out_channels, int64_t o) {
          for_each_block<kRegisterCount == 32 ? 6 : 3>(
              range.begin, range.end, [&](auto taps, int64_t first) {
                correlate_block<out_channels, taps>(layer, in, grad, o, first, sums);
              });
        });
  });
}

}  // namespace pycsx
