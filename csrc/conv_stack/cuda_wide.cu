// The forward pass of float32 batches whose spectra do not fit in shared memory: many channels, or
// long filters.
//
// Each signal is one FFT block, and the spectra stay in global memory as [channel][bin][signal].
// Two kernels alternate. One multiplies each bin by its matrix of filters. The other takes one
// channel of 32 signals through the inverse transform, the activation and the next transform.
#include "conv_stack/cuda/lanes.cuh"
#include "core/cuda/packet.cuh"

namespace pycsx {
namespace {

constexpr int kMaxWarpCount = 8, kMixThreadCount = 128, kClearThreadCount = 256;
constexpr int kOutputsPerThread = 16;
constexpr int kSharedPitch = kWarpSize + 1;
constexpr int kMaskBits = 32;
constexpr int64_t kMaxSpectraBytes = 256 << 20;  // larger batches run in chunks

using WideFft = RegisterFft<kMaxWarpCount>;

enum class Source { kSpectra, kSignals, kWeights };

struct TransformArguments {
  WideFft fft;
  Source source;
  Layer layer;         // whose weights or outputs are transformed
  const float* input;  // the signals or the weights
  float* out;          // null unless this is the last level
  Point* spectra;
  const float* bias;
  const Normalization<float>* normalization;
  // [word][signal]: the samples that are nonzero in any channel, in the previous and this level.
  const unsigned* input_masks;
  unsigned* output_masks;
  int signal_count, pitch, channel_count, length, fold;
};

PYCSX_INLINE int pad_output_count(const Layer& layer) {
  return round_up(layer.out_channels, kOutputsPerThread);
}

// A block has one signal per lane, and one warp per modulus of the first FFT pass.
class ChannelTransform {
 public:
  PYCSX_DEVICE explicit ChannelTransform(const TransformArguments& args)
      : args_(args),
        bins_(get_warp_count() * kLaneBins),
        channel_(blockIdx.x / (args.pitch / kWarpSize)),
        first_signal_(blockIdx.x % (args.pitch / kWarpSize) * kWarpSize) {}

  PYCSX_DEVICE void run() const {
    const int first_bin = get_warp_index() * kLaneBins;
    Point* spectrum = args_.spectra + (channel_ * bins_ + first_bin) * args_.pitch + first_signal_ +
                      get_lane_index();
    if (args_.source == Source::kSpectra) {
      args_.fft.transform<true>(
          get_warp_index(), get_warp_count(),
          [&](int j) { return as_aligned(spectrum + j * args_.pitch); },
          [&](int j, Point point) { get_point(first_bin + j) = point; });
      __syncthreads();
      run_first_pass<true>();
    } else {
      load_samples();
    }
    __syncthreads();
    if (args_.source != Source::kWeights) activate_samples();
    __syncthreads();
    if (args_.out) return store_samples();
    run_first_pass<false>();
    __syncthreads();
    args_.fft.transform<false>(
        get_warp_index(), get_warp_count(), [&](int j) { return get_point(first_bin + j); },
        [&](int j, Point point) { as_aligned(spectrum + j * args_.pitch) = point; });
  }

 private:
  static PYCSX_DEVICE Point& get_point(int index) {
    return as_aligned(get_shared_memory<Point>() + index * kSharedPitch + get_lane_index());
  }
  // Returns sample t of lane 0. The lanes are two floats apart.
  PYCSX_DEVICE float* get_samples(int t) const {
    return get_shared_memory<float>() +
           (t < bins_ ? 2 * t * kSharedPitch : 2 * (t - bins_) * kSharedPitch + 1);
  }
  PYCSX_DEVICE int64_t locate_stored(int lane, int t) const {
    const int64_t row =
        int64_t(first_signal_ + lane) * args_.channel_count + channel_ - channel_ % args_.fold;
    return row * args_.length + t * args_.fold + channel_ % args_.fold;
  }

  template <bool kInverse>
  PYCSX_DEVICE void run_first_pass() const {
    dispatch_radix(get_warp_count(), [&](auto radix) {
      constexpr int R = decltype(radix)::value;
#pragma unroll 1
      for (int j = get_warp_index(); j < kLaneBins; j += R) {
        apply_butterfly<R, kInverse>(
            args_.fft.twiddles, [&](int q) { return get_point(j + q * kLaneBins); },
            [&](int q, Point point) { get_point(j + q * kLaneBins) = point; });
      }
    });
  }

  // The filters are "signals" in the order [input][padded output], centered on sample 0 and scaled
  // to normalize the inverse transform.
  PYCSX_DEVICE float read_weight(int filter, int t) const {
    const Layer& layer = args_.layer;
    const int i = filter / pad_output_count(layer), o = filter - i * pad_output_count(layer);
    const int tap = (t < bins_ ? t : t - 2 * bins_) + int(layer.left_padding);
    if (o >= layer.out_channels || tap < 0 || tap >= layer.taps) return 0;
    return args_.input[(o * layer.in_channels + i) * layer.stored_taps + layer.first_tap + tap] /
           (t < bins_ ? bins_ : -bins_);
  }

  PYCSX_DEVICE void load_samples() const {
    const auto norm = get_normalization(args_.normalization, channel_ / args_.fold);
    for (int t = threadIdx.x; t < 2 * bins_; t += blockDim.x) {
      for_each_prefetched<8>(
          0, kWarpSize, 1,
          [&](int lane) {
            if (first_signal_ + lane >= args_.signal_count) return 0.0f;
            if (args_.source == Source::kWeights) return read_weight(first_signal_ + lane, t);
            return t < args_.length ? args_.input[locate_stored(lane, t)] : 0;
          },
          [&](int lane, float value) {
            get_samples(t)[2 * lane] = (value - norm.offset) / norm.scale;
          });
    }
  }

  PYCSX_DEVICE void store_samples() const {
    const auto norm = get_normalization(args_.normalization, channel_ / args_.fold);
    for_each_element(
        min(kWarpSize, args_.signal_count - first_signal_), args_.length, [&](int lane, int t) {
          args_.out[locate_stored(lane, t)] = get_samples(t)[2 * lane] * norm.scale + norm.offset;
        });
  }

  // Returns a mask of the samples from `first` whose index is in [begin, end).
  static PYCSX_DEVICE unsigned mask_range(int first, int begin, int end) {
    const auto mask_below = [&](int t) {
      return unsigned((1ull << min(max(t - first, 0), kMaskBits)) - 1);
    };
    return mask_below(end) & ~mask_below(begin);
  }

  // Returns the outputs from `first` that have a nonzero input within the filter's range. A filter
  // has at least kMaskBits taps, so it spans every gap within a word.
  PYCSX_DEVICE unsigned compute_support(int first, int signal) const {
    const int left_padding = args_.layer.left_padding, right_padding = args_.layer.right_padding();
    const int end = min(args_.length, first + kMaskBits + right_padding);
    unsigned support = 0;
    for (int word = max(0, first - left_padding) / kMaskBits; word * kMaskBits < end; ++word) {
      if (const unsigned mask = args_.input_masks[word * args_.pitch + signal]) {
        support |= mask_range(first, word * kMaskBits + __ffs(mask) - 1 - right_padding,
                              (word + 1) * kMaskBits - __clz(mask) + left_padding);
      }
    }
    return support;
  }

  // Also clears the padding and, without a bias, the rounding error on exact zeros.
  PYCSX_DEVICE void activate_samples() const {
    const bool is_output = args_.source == Source::kSpectra;
    const float bias = args_.bias ? args_.bias[channel_] : 0,
                slope = is_output ? args_.layer.slope : 1;
    const int signal = first_signal_ + get_lane_index();
    for (int word = get_warp_index(); word * kMaskBits < 2 * bins_; word += get_warp_count()) {
      const int first = word * kMaskBits;
      unsigned support = mask_range(first, 0, args_.length), nonzeros = 0;
      if (is_output && bias == 0) support &= compute_support(first, signal);
      // Half a word never crosses from the real parts to the imaginary parts.
      PYCSX_UNROLL
      for (int j = 0; j < kMaskBits; ++j) {
        float& sample =
            get_samples(first + j / 16 * 16)[2 * (j % 16 * kSharedPitch + get_lane_index())];
        const float value = support >> j & 1 ? activate(sample + bias, slope) : 0;
        sample = value;
        if (value != 0) nonzeros |= 1u << j;
      }
      if (!args_.out) atomicOr(args_.output_masks + word * args_.pitch + signal, nonzeros);
    }
  }

  const TransformArguments& args_;
  const int bins_, channel_, first_signal_;
};

__global__ void __launch_bounds__(kMaxWarpCount* kWarpSize, 2)
    transform_kernel(const __grid_constant__ TransformArguments args) {
  ChannelTransform(args).run();
}

struct MixArguments {
  const Point *inputs, *filters;
  Point* outputs;
  int in_channels, out_channels, group_count, bins, pitch, filter_pitch;
};

// A thread computes kOutputsPerThread channels of one bin of two signals. All threads of a block
// read the same filter values.
__global__ void __launch_bounds__(kMixThreadCount, 4) mix_kernel(const MixArguments args) {
  constexpr int kSize = Packet<Point>::kSize;
  const int group = blockIdx.x % args.group_count, task = blockIdx.x / args.group_count;
  const int bin = task % args.bins,
            signal = (task / args.bins * kMixThreadCount + threadIdx.x) * kSize;
  if (signal >= args.pitch) return;
  const int offset = bin * args.pitch + signal, channel_size = args.bins * args.pitch;
  const Point* filters = args.filters + bin * args.filter_pitch + group * kOutputsPerThread;
  Packet<Point> sums[kOutputsPerThread] = {};
  for_each_prefetched<4>(
      0, args.in_channels, 1,
      [&](int i) { return load_packet(args.inputs + i * channel_size + offset); },
      [&](int i, const Packet<Point>& input) {
        PYCSX_UNROLL
        for (int o = 0; o < kOutputsPerThread; ++o) {
          const Point filter =
              load_packet(filters + i * args.group_count * kOutputsPerThread + o / kSize * kSize)
                  .values[o % kSize];
          PYCSX_UNROLL
          for (int j = 0; j < kSize; ++j) {
            sums[o].values[j] = multiply_add<true>(sums[o].values[j], input.values[j], filter);
          }
        }
      });
  PYCSX_UNROLL
  for (int o = 0; o < kOutputsPerThread; ++o) {
    const int channel = group * kOutputsPerThread + o;
    if (channel < args.out_channels)
      store_packet(args.outputs + channel * channel_size + offset, sums[o]);
  }
}

__global__ void clear_kernel(unsigned* masks, int count) {
  if (const int j = blockIdx.x * kClearThreadCount + threadIdx.x; j < count) masks[j] = 0;
}

int64_t count_padded_filters(const Layer& layer) {
  return round_up(layer.in_channels * round_up(layer.out_channels, kOutputsPerThread), kWarpSize);
}

int count_shared_bytes(int bins) { return bins * kSharedPitch * sizeof(Point); }

}  // namespace

double plan_wide_kernels(StackLayout& plan, bool backward, const DeviceGuard& device) {
  if (backward) return INFINITY;
  // A multiprocessor issues about 10 instructions while it transfers a byte.
  constexpr double kByteCost = 10, kLaunchCost = 1.5e6;
  Stack& stack = plan.stack;
  int64_t sample_count = 0, channel_counts[2] = {0, 0};
  channel_counts[stack.depth % 2] = stack.channels(stack.depth);
  for (int l = 0; l < stack.depth; ++l) {
    if (stack.layers[l].taps < kMaskBits) return INFINITY;
    sample_count = max_i64(sample_count, stack.length + stack.layers[l].right_padding());
    channel_counts[l % 2] = max_i64(channel_counts[l % 2], stack.channels(l));
  }
  int64_t warp_count = max_i64(2, ceil_div(sample_count, kLaneSamples));
  warp_count += warp_count == 7;  // there is no such butterfly
  const int64_t bins = warp_count * kLaneBins;
  const int64_t warp_bytes =
      (channel_counts[0] + channel_counts[1]) * bins * sizeof(Point) * kWarpSize;
  if (warp_count > kMaxWarpCount || count_shared_bytes(bins) > device.shared_memory_limit() ||
      warp_bytes > kMaxSpectraBytes) {
    return INFINITY;
  }
  const int64_t group_count = ceil_div(stack.batch, kWarpSize);
  const int64_t chunk_count = ceil_div(group_count, kMaxSpectraBytes / warp_bytes);
  stack.tile_length = stack.length;
  plan.lanes = kWarpSize, plan.threads_per_tile = warp_count * kWarpSize;
  plan.pitch = ceil_div(group_count, chunk_count) * kWarpSize;  // signals per chunk
  OffsetAllocator workspace{Packet<float>::kSize};
  for (int j = 0; j < 2; ++j)
    plan.spectra_offsets[j] = workspace.allocate(channel_counts[j] * 2 * bins * plan.pitch);
  plan.rows_offsets[0] = workspace.allocate(stack.depth * 2 * bins / kMaskBits * plan.pitch);
  const double transform_cost = 2 * sizeof(Point) * kByteCost;  // more than its instructions
  double cost = stack.channels(0) * transform_cost * group_count * kWarpSize;  // per bin
  for (int l = 0; l < stack.depth; ++l) {
    Layer& layer = stack.layers[l];
    const int64_t filter_count = count_padded_filters(layer);
    if (filter_count * bins * int64_t(sizeof(Point)) > kMaxSpectraBytes) return INFINITY;
    layer.fft = WideFft::get_shape(warp_count);
    layer.filters_offset = workspace.allocate(filter_count * 2 * bins);
    const double mix_cost = std::fmax(
        4.5 * filter_count, (layer.in_channels + layer.out_channels) * sizeof(Point) * kByteCost);
    cost += (mix_cost + layer.out_channels * transform_cost) * group_count * kWarpSize +
            filter_count * transform_cost;
  }
  plan.workspace_size = workspace.total;
  return cost * bins / device.multiprocessor_count() +
         (stack.depth + chunk_count * (2 * stack.depth + 2)) * kLaunchCost;
}

void run_wide_kernels(const StackLayout& plan, const ConvStackParams<float>& params,
                      const DeviceGuard& device) {
  static const WideFft ffts[] = {WideFft(2), WideFft(3), WideFft(4), WideFft(5),
                                 WideFft(6), WideFft(7), WideFft(8)};
  const Stack& stack = plan.stack;
  const int bins = stack.layers[0].fft.bins;
  const auto get_points = [&](int64_t offset) {
    return reinterpret_cast<Point*>(params.workspace + offset);
  };
  const auto make_arguments = [&](Source source, const Layer& layer, int64_t offset,
                                  int signal_count) {
    TransformArguments args{ffts[bins / kLaneBins - 2], source, layer};
    args.spectra = get_points(offset), args.length = stack.length,
    args.channel_count = args.fold = 1;
    args.signal_count = signal_count, args.pitch = round_up(signal_count, kWarpSize);
    return args;
  };
  const auto launch_transform = [&](const TransformArguments& args) {
    device.launch(transform_kernel,
                  {args.channel_count * args.pitch / kWarpSize, plan.threads_per_tile,
                   count_shared_bytes(bins)},
                  args);
  };
  for (int l = 0; l < stack.depth; ++l) {
    const Layer& layer = stack.layers[l];
    auto args = make_arguments(Source::kWeights, layer, layer.filters_offset,
                               layer.in_channels * pad_output_count(layer));
    args.input = params.weight[l];
    launch_transform(args);
  }
  unsigned* masks = reinterpret_cast<unsigned*>(params.workspace + plan.rows_offsets[0]);
  const int mask_size = 2 * bins / kMaskBits * plan.pitch;
  for (int64_t first = 0; first < stack.batch; first += plan.pitch) {
    device.launch(clear_kernel,
                  {ceil_div(stack.depth * mask_size, kClearThreadCount), kClearThreadCount}, masks,
                  stack.depth * mask_size);
    for (int level = 0; level <= stack.depth; ++level) {
      const Layer& layer = stack.layers[max_i64(0, level - 1)];
      auto args =
          make_arguments(level ? Source::kSpectra : Source::kSignals, layer,
                         plan.spectra_offsets[level % 2], min_i64(plan.pitch, stack.batch - first));
      args.channel_count = stack.channels(level), args.output_masks = masks + level * mask_size;
      const int64_t offset = first * args.channel_count * stack.length;
      if (level == 0) {
        args.input = params.x + offset, args.fold = stack.fold,
        args.normalization = params.input_normalization;
      } else {
        const int group_count = ceil_div(layer.out_channels, kOutputsPerThread);
        device.launch(
            mix_kernel,
            {group_count * bins * ceil_div(args.pitch, kMixThreadCount * Packet<Point>::kSize),
             kMixThreadCount},
            MixArguments{get_points(plan.spectra_offsets[1 - level % 2]),
                         get_points(layer.filters_offset), args.spectra, int(layer.in_channels),
                         args.channel_count, group_count, bins, args.pitch,
                         int(count_padded_filters(layer))});
        args.bias = params.bias[level - 1], args.input_masks = args.output_masks - mask_size;
      }
      if (level == stack.depth) {
        args.out = params.out + offset, args.fold = stack.unfold,
        args.normalization = params.output_normalization;
      }
      launch_transform(args);
    }
  }
}

}  // namespace pycsx
