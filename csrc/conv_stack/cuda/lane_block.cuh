// The steps of the lane kernels that the forward and the backward pass share.
#pragma once

#include "conv_stack/cuda/lanes.cuh"
#include "core/cuda/packet.cuh"

namespace pycsx {

using SampleMask = unsigned __int128;  // bit t describes sample t
using LaneFft = RegisterFft<1>;

inline constexpr int kChannelSize = kLaneSamples * kWarpSize;  // floats of shared memory
inline constexpr int kStagingPitch = kWarpSize + 1;
// In the products of spectra, a thread owns one bin of a packet of adjacent lanes.
inline constexpr int kThreadsPerBin = kWarpSize / Packet<Point>::kSize;

struct LaneArguments {
  StackLayout plan;
  ConvStackParams<float> params;
  Segmentation segmentation;
  LaneFft fft;

  // Returns a layer's filter spectra, or those of its adjoint.
  PYCSX_DEVICE Point* get_filters(const Layer& layer, bool is_adjoint) const {
    const int offset =
        is_adjoint ? count_lane_filter_values(layer.in_channels, layer.out_channels) : 0;
    return reinterpret_cast<Point*>(params.workspace + layer.filters_offset + offset);
  }
};

void launch_lane_backward(const LaneArguments& args, const DeviceGuard& device);

// One thread's samples. All indices must be compile-time constants, to keep them in registers.
struct Samples {
  float values[kLaneSamples];

  template <typename Store>
  PYCSX_DEVICE void transform(const LaneFft& fft, Store&& store_bin) const {
    fft.transform<false>(
        0, 1, [&](int j) { return Point{values[j], values[j + kLaneBins]}; }, store_bin);
  }

  template <typename Load>
  PYCSX_DEVICE void invert_transform(const LaneFft& fft, Load&& load_bin) {
    fft.transform<true>(0, 1, load_bin, [&](int j, Point point) {
      values[j] = point.re, values[j + kLaneBins] = point.im;
    });
  }

  // Calls body(index, sample) for every sample that a segment can own.
  template <typename F>
  PYCSX_DEVICE void for_each(F&& body) {
    PYCSX_UNROLL
    for (int t = 0; t < kMaxSegmentLength; ++t) body(t, values[t]);
  }

  // Returns the bits predicate(sample) of `count` samples from index `first`.
  template <typename F>
  PYCSX_DEVICE SampleMask test_each(int first, int count, F&& predicate) const {
    unsigned words[kMaskWordCount] = {};
    PYCSX_UNROLL
    for (int j = 0; j < kLaneSamples; ++j) {
      if (j < count && predicate(values[(first + j + kLaneSamples) % kLaneSamples]))
        words[j / 32] |= 1u << j % 32;
    }
    return (SampleMask(words[2]) << 32 | words[1]) << 32 | words[0];
  }

  PYCSX_DEVICE void truncate(int length) {
    PYCSX_UNROLL
    for (int t = 0; t < kLaneSamples; ++t)
      values[t] = t < kMaxSegmentLength && t < length ? values[t] : 0;
  }

  // The transform is negacyclic: sample -t is stored negated at index kLaneSamples - t.
  PYCSX_DEVICE void receive_halos(bool has_left_neighbor, bool has_right_neighbor) {
    constexpr int kLength = kLaneSamples - 2 * kLaneHalo;
    PYCSX_UNROLL
    for (int t = 0; t < kLaneHalo; ++t) {
      const float right = __shfl_sync(0xffffffffu, values[t], get_lane_index() + 1);
      const float left = __shfl_sync(0xffffffffu, values[kLength - kLaneHalo + t],
                                     get_lane_index() + kWarpSize - 1);
      values[kLength + t] = has_right_neighbor ? right : 0;
      values[kLength + kLaneHalo + t] = has_left_neighbor ? -left : 0;
    }
  }

  // The adjoint of receive_halos.
  PYCSX_DEVICE void return_halos(bool has_left_neighbor, bool has_right_neighbor) {
    constexpr int kLength = kLaneSamples - 2 * kLaneHalo;
    PYCSX_UNROLL
    for (int t = 0; t < kLaneHalo; ++t) {
      const float left =
          __shfl_sync(0xffffffffu, values[kLength + t], get_lane_index() + kWarpSize - 1);
      const float right =
          __shfl_sync(0xffffffffu, values[kLength + kLaneHalo + t], get_lane_index() + 1);
      if (has_left_neighbor) values[t] += left;
      if (has_right_neighbor) values[kLength - kLaneHalo + t] -= right;
    }
  }
};

// Runs a tile of 32 segments with one warp per channel.
class LaneBlock {
 public:
  PYCSX_DEVICE explicit LaneBlock(const LaneArguments& args)
      : args_(args), stack_(args.plan.stack) {}

  // Computes levels 0 to `last_level`. Each warp passes its channel's samples to `observer`:
  //   on_convolved(layer index, bias, support, samples), before the bias and the activation;
  //   on_input(level, samples), with the halos, before the transform;
  //   on_output(samples), at the last level of the stack.
  template <int kMaxChannels, typename Observer>
  PYCSX_DEVICE void run_forward(int64_t tile, int last_level, Observer& observer) const {
    if (get_warp_index() == 0) get_header().segments[threadIdx.x] = locate_segment(tile);
    clear_nonzero_mask(0);
    __syncthreads();
    load_level(0, args_.params.x, [](float value, Normalization<float> norm) {
      return (value - norm.offset) * (1 / norm.scale);
    });
    SampleMask support = 0;
    for (int level = 0;; ++level) {
      if (level < last_level) prefetch_filters(stack_.layers[level], false);
      if (get_warp_index() < stack_.channels(level)) process_channel(level, support, observer);
      __syncthreads();
      if (level == last_level) break;
      const Layer& layer = stack_.layers[level];
      mix_channels<kMaxChannels>(args_.get_filters(layer, false), layer.in_channels,
                                 layer.out_channels, [](int, int, const auto&) {});
      support = compute_output_support(level);
      clear_nonzero_mask(level + 1);
      __syncthreads();
    }
  }

  static PYCSX_DEVICE LaneHeader& get_header() { return *get_shared_memory<LaneHeader>(); }
  static PYCSX_DEVICE float* get_channel(int channel) {
    return reinterpret_cast<float*>(&get_header() + 1) + channel * kChannelSize;
  }
  static PYCSX_DEVICE Point& get_bin(int channel, int bin, int lane) {
    return as_aligned(reinterpret_cast<Point*>(get_channel(channel)) + bin * kWarpSize + lane);
  }
  static PYCSX_DEVICE unsigned& get_nonzero_mask(int level, int word) {
    return get_header().nonzero_masks[level % 2][word][get_lane_index()];
  }
  // The input and the output pass through their channel's memory as [sample][lane], so that global
  // accesses are coalesced. The pitch and the offset per phase avoid bank conflicts.
  static PYCSX_DEVICE float* get_staging(int channel, int fold) {
    return get_channel(channel) + channel % fold * ceil_div_i32(kWarpSize, fold);
  }

  PYCSX_DEVICE Segment locate_segment(int64_t tile) const {
    const Segmentation& segmentation = args_.segmentation;
    const int lane = threadIdx.x - segmentation.margin;
    const int64_t index = tile * segmentation.stride + lane;
    const int64_t signal = index / segmentation.per_signal;
    if (index < 0 || signal >= stack_.batch || lane >= segmentation.stride + segmentation.margin)
      return {};
    const int64_t start = (index - signal * segmentation.per_signal) * segmentation.length;
    const int length = min_i64(segmentation.length, stack_.length - start);
    return {signal * stack_.channels(0) * stack_.length + start * stack_.fold,
            signal * stack_.channels(stack_.depth) * stack_.length + start * stack_.unfold,
            length,
            lane >= 0 && lane < segmentation.stride ? length : 0,
            start > 0 && threadIdx.x > 0,
            start + length < stack_.length && threadIdx.x + 1 < kWarpSize};
  }

  PYCSX_DEVICE int get_fold(int level) const { return level ? stack_.unfold : stack_.fold; }

  // For the first or the last level, calls body(normalization, sample index, offset in a segment's
  // storage, staged samples).
  template <typename F>
  PYCSX_DEVICE void for_each_staged_row(int level, F&& body) const {
    const int fold = get_fold(level);
    const auto* table =
        level ? args_.params.output_normalization : args_.params.input_normalization;
    for_each_element(int(stack_.channels(level)) / fold, args_.segmentation.length * fold,
                     [&](int c, int j) {
                       const int t = j / fold;
                       body(get_normalization(table, c), t, c * stack_.length * fold + j,
                            get_staging(c * fold + j % fold, fold) + t * kStagingPitch);
                     });
  }

  // Stages convert(value, normalization) for each value of `array`, and synchronizes the block.
  template <typename F>
  PYCSX_DEVICE void load_level(int level, const float* array, F&& convert) const {
    for_each_staged_row(
        level, [&](Normalization<float> norm, int t, int64_t offset, float* staged) {
          for_each_prefetched<kWarpSize>(
              0, kWarpSize, 1,
              [&](int lane) {
                const Segment& segment = get_header().segments[lane];
                const int64_t start = level ? segment.output_offset : segment.input_offset;
                return t < segment.loaded_length ? __ldg(array + offset + start) : 0;
              },
              [&](int lane, float value) { staged[lane] = convert(value, norm); });
        });
    __syncthreads();
  }

  template <typename F>
  PYCSX_DEVICE void store_level(int level, float* array, F&& convert) const {
    for_each_staged_row(
        level, [&](Normalization<float> norm, int t, int64_t offset, float* staged) {
          for_each_prefetched<8>(
              0, kWarpSize, 1, [&](int lane) { return convert(staged[lane], norm); },
              [&](int lane, float value) {
                const Segment& segment = get_header().segments[lane];
                const int64_t start = level ? segment.output_offset : segment.input_offset;
                if (t < segment.stored_length) array[offset + start] = value;
              });
        });
  }

  // A lane's staged samples overlap other lanes' bins, so both functions synchronize the warp.

  PYCSX_DEVICE void read_staged(int level, Samples& samples) const {
    const float* staged = get_staging(get_warp_index(), get_fold(level)) + get_lane_index();
    samples.for_each([&](int t, float& sample) { sample = staged[t * kStagingPitch]; });
    __syncwarp();
  }

  PYCSX_DEVICE void write_staged(int level, Samples& samples) const {
    __syncwarp();
    float* staged = get_staging(get_warp_index(), get_fold(level)) + get_lane_index();
    samples.for_each([&](int t, float sample) { staged[t * kStagingPitch] = sample; });
  }

  // A block reads each filter value once, so without this every read would wait for the L2 cache.
  PYCSX_DEVICE void prefetch_filters(const Layer& layer, bool is_adjoint) const {
    constexpr int kLineSize = 128 / sizeof(Point);
    const int size = layer.filter_count() * kLaneBins;
    for (int j = threadIdx.x * kLineSize; j < size; j += blockDim.x * kLineSize) {
      asm("prefetch.global.L1 [%0];" ::"l"(args_.get_filters(layer, is_adjoint) + j));
    }
  }

  // Takes this warp's channel from the previous layer's spectrum to the next layer's, in place.
  template <typename Observer>
  PYCSX_DEVICE void process_channel(int level, SampleMask support, Observer& observer) const {
    const int channel = get_warp_index(), lane = get_lane_index();
    const Segment& segment = get_header().segments[lane];
    Samples samples;
    if (level == 0) {
      read_staged(0, samples);
    } else {
      samples.invert_transform(args_.fft, [&](int bin) { return get_bin(channel, bin, lane); });
      // Removes the rounding error on exact zeros.
      if (~support << (128 - args_.segmentation.length)) {
        samples.for_each([&](int t, float& sample) { sample = support >> t & 1 ? sample : 0; });
      }
      const float* biases = args_.params.bias[level - 1];
      const float bias = biases ? biases[channel] : 0, slope = stack_.layers[level - 1].slope;
      observer.on_convolved(level - 1, bias, support, samples);
      samples.for_each([&](int, float& sample) { sample = activate(sample + bias, slope); });
    }
    if (level == stack_.depth) return observer.on_output(samples);
    samples.truncate(segment.loaded_length);
    if (args_.segmentation.per_signal > 1) {
      samples.receive_halos(segment.has_left_neighbor, segment.has_right_neighbor);
    }
    const SampleMask nonzeros =
        samples.test_each(-kLaneHalo, kLaneSamples, [](float sample) { return sample != 0; });
    PYCSX_UNROLL
    for (int word = 0; word < kMaskWordCount; ++word) {
      atomicOr(&get_nonzero_mask(level, word), unsigned(nonzeros >> 32 * word));
    }
    observer.on_input(level, samples);
    samples.transform(args_.fft,
                      [&](int bin, Point point) { get_bin(channel, bin, lane) = point; });
  }

  static PYCSX_DEVICE void clear_nonzero_mask(int level) {
    if (get_warp_index() > 0) return;
    for (int word = 0; word < kMaskWordCount; ++word) get_nonzero_mask(level, word) = 0;
  }

  // Returns the outputs of layer l that have a nonzero input within the filter's range.
  PYCSX_DEVICE SampleMask compute_output_support(int l) const {
    const int taps = stack_.layers[l].taps;
    SampleMask mask = 0;
    for (int word = kMaskWordCount - 1; word >= 0; --word)
      mask = mask << 32 | get_nonzero_mask(l, word);
    mask <<= int(stack_.layers[l].left_padding);
    for (int width = 1; width < taps; width *= 2) mask |= mask >> min(width, taps - width);
    return mask >> kLaneHalo;
  }

  // Multiplies the spectra by the conjugate `filters` in place, after calling
  // observe(bin, first lane, inputs). One filter value serves eight multiply-adds.
  template <int kPaddedCount, typename F>
  PYCSX_DEVICE void mix_channels(const Point* filters, int in_channels, int out_channels,
                                 F&& observe) const {
    if constexpr (kPaddedCount > 1) {
      if (2 * in_channels <= kPaddedCount)
        return mix_channels<kPaddedCount / 2>(filters, in_channels, out_channels, observe);
    }
    const int lane = threadIdx.x % kThreadsPerBin * Packet<Point>::kSize;
    for (int bin = threadIdx.x / kThreadsPerBin; bin < kLaneBins;
         bin += blockDim.x / kThreadsPerBin) {
      Packet<Point> inputs[kPaddedCount] = {};
      PYCSX_UNROLL
      for (int i = 0; i < kPaddedCount; ++i) {
        if (i < in_channels) inputs[i] = load_packet(&get_bin(i, bin, lane));
      }
      observe(bin, lane, inputs);
      const Point* row = filters + bin * out_channels * kPaddedCount;
      for (int o = 0; o < out_channels; ++o, row += kPaddedCount) {
        Packet<Point> sums{};
        PYCSX_UNROLL
        for (int i = 0; i < kPaddedCount; ++i) {
          const Point filter =
              kPaddedCount == 1 ? row[0] : load_packet(row + i / 2 * 2).values[i % 2];
          PYCSX_UNROLL
          for (int j = 0; j < Packet<Point>::kSize; ++j) {
            sums.values[j] = multiply_add<true>(sums.values[j], inputs[i].values[j], filter);
          }
        }
        store_packet(&get_bin(o, bin, lane), sums);
      }
    }
  }

 protected:
  const LaneArguments& args_;
  const Stack& stack_;
};

}  // namespace pycsx
