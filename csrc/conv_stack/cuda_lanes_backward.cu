// The backward pass of the layout in cuda/lanes.cuh.
//
// A block recomputes a tile's activations into its section of the workspace, and then applies the
// adjoint of each step. Weight gradients are summed as spectra, per block, in a fixed order.
#include "conv_stack/cuda/lane_block.cuh"

namespace pycsx {
namespace {

constexpr int kSumThreadCount = 128;
// Only these GPUs have the shared memory for two blocks. The others may use more registers.
#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
[[maybe_unused]] constexpr int kMinResidentBlocks = 2;
#else
[[maybe_unused]] constexpr int kMinResidentBlocks = 1;
#endif

PYCSX_DEVICE float* get_worker_memory(const LaneArguments& args, int worker) {
  return args.params.workspace + args.plan.shared_size + worker * args.plan.worker_size;
}

PYCSX_INLINE int count_sums(const Stack& stack) { return stack.layers[0].level_offset; }

// Adds the sum of `values` over kThreadsPerBin adjacent threads to `totals`. At each step a thread
// passes half of its values to its partner, so the shuffle count is about kCount in all.
template <int kCount, int kDistance = kThreadsPerBin / 2>
PYCSX_DEVICE void add_over_threads(const float (&values)[kCount], float* totals,
                                   bool is_writer = true) {
  const bool is_upper = threadIdx.x & kDistance;
  if constexpr (kDistance == 0) {
    static_assert(kCount == 1);
    if (is_writer)
      atomicAdd(totals, values[0]);  // the only writer, but this does not wait for a load
  } else if constexpr (kCount == 1) {
    const float sum[] = {values[0] + __shfl_xor_sync(0xffffffffu, values[0], kDistance)};
    add_over_threads<1, kDistance / 2>(sum, totals, is_writer && !is_upper);
  } else {
    constexpr int kHalf = kCount / 2;
    float sums[kHalf];
    PYCSX_UNROLL
    for (int j = 0; j < kHalf; ++j) {
      const float lower = values[j], upper = values[j + kHalf];
      sums[j] = (is_upper ? upper : lower) +
                __shfl_xor_sync(0xffffffffu, is_upper ? lower : upper, kDistance);
    }
    add_over_threads<kHalf, kDistance / 2>(sums, totals + is_upper * kHalf);
  }
}

class BackwardBlock : public LaneBlock {
 public:
  using LaneBlock::LaneBlock;

  PYCSX_DEVICE void run(unsigned tile) const {
    const int depth = stack_.depth;
    run_forward<kMaxBackwardChannels>(tile, stack_.layers[depth - 1].slope == 1 ? depth - 1 : depth,
                                      *this);
    load_level(depth, args_.params.grad_out,
               [](float value, Normalization<float> norm) { return value * norm.scale; });
    for (int level = depth;; --level) {
      if (level > 0) prefetch_filters(stack_.layers[level - 1], true);
      if (get_warp_index() < stack_.channels(level) && (level > 0 || args_.params.grad_x))
        backpropagate_channel(level);
      if (level > 0 && get_warp_index() < stack_.channels(level - 1)) transform_saved(level - 1);
      __syncthreads();
      if (level == 0) break;
      const Layer& layer = stack_.layers[level - 1];
      mix_channels<kMaxBackwardChannels>(args_.get_filters(layer, true), layer.out_channels,
                                         layer.in_channels,
                                         [&](int bin, int lane, const auto& gradients) {
                                           correlate(level - 1, bin, lane, gradients);
                                         });
      __syncthreads();
    }
    if (!args_.params.grad_x) return;
    store_level(0, args_.params.grad_x,
                [](float value, Normalization<float> norm) { return value * (1 / norm.scale); });
    __syncthreads();
  }

  // Recomputes results within rounding error of zero by the direct sum, as SpectralLayer does.
  PYCSX_DEVICE void on_convolved(int l, float bias, SampleMask support, Samples& samples) const {
    const Layer& layer = stack_.layers[l];
    const int channel = get_warp_index(), lane = get_lane_index();
    float peak = 0;
    for (int i = 0; i < layer.in_channels; ++i) peak = fmaxf(peak, get_saved_peak(l, i));
    const float error_bound = peak * args_.params.workspace[layer.gains_offset + channel];
    if (!(fabsf(bias) < error_bound)) return;
    const SampleMask uncertain =
        support & ((SampleMask(1) << get_header().segments[lane].loaded_length) - 1) &
        samples.test_each(0, kMaxSegmentLength,
                          [&](float sample) { return fabsf(sample + bias) < error_bound; });
    if (!uncertain) return;
    // Registers cannot be indexed at run time, so the samples pass through this lane's bins.
    const auto at = [&](int t) -> float& {
      Point& point = get_bin(channel, t / 2, lane);
      return t % 2 ? point.im : point.re;
    };
    samples.for_each([&](int t, float sample) { at(t) = sample; });
    for (int t = 0; t < kMaxSegmentLength; ++t) {
      if (uncertain >> t & 1) at(t) = sum_taps(l, t);
    }
    samples.for_each([&](int t, float& sample) { sample = at(t); });
  }

  PYCSX_DEVICE void on_input(int level, const Samples& samples) const {
    save_signs(level, samples);
    Point* saved = get_saved(level, get_warp_index()) + get_lane_index();
    float peak = 0;
    PYCSX_UNROLL
    for (int j = 0; j < kLaneBins; ++j) {
      const Point point{samples.values[j], samples.values[j + kLaneBins]};
      as_aligned(saved + j * kWarpSize) = point;
      peak = fmaxf(peak, fmaxf(fabsf(point.re), fabsf(point.im)));
    }
    get_saved_peak(level, get_warp_index()) = peak;
  }

  PYCSX_DEVICE void on_output(const Samples& samples) const { save_signs(stack_.depth, samples); }

 private:
  // The mask of positive samples in this thread's segment and channel.
  PYCSX_DEVICE SampleMask& get_signs(int level) const {
    float* masks = get_worker_memory(args_, blockIdx.x) + args_.plan.rows_offsets[0];
    return reinterpret_cast<SampleMask*>(masks)[level * blockDim.x + threadIdx.x];
  }
  PYCSX_DEVICE void save_signs(int level, const Samples& samples) const {
    get_signs(level) =
        samples.test_each(0, kMaxSegmentLength, [](float sample) { return sample > 0; });
  }

  PYCSX_DEVICE Point* get_saved(int level, int channel) const {
    return reinterpret_cast<Point*>(get_worker_memory(args_, blockIdx.x) +
                                    stack_.layers[level].level_offset +
                                    channel * kSavedChannelSize);
  }
  PYCSX_DEVICE float& get_saved_peak(int level, int channel) const {
    return reinterpret_cast<float*>(get_saved(level, channel))[kChannelSize + get_lane_index()];
  }

  PYCSX_DEVICE float sum_taps(int l, int t) const {
    const Layer& layer = stack_.layers[l];
    const int first = t - layer.left_padding;
    float sum = 0;
    for (int i = 0; i < layer.in_channels; ++i) {
      const float* weight = args_.params.weight[l] +
                            (get_warp_index() * layer.in_channels + i) * layer.stored_taps +
                            layer.first_tap;
      const float* saved = reinterpret_cast<float*>(get_saved(l, i) + get_lane_index());
      for_each_prefetched<8>(
          0, layer.taps, 1,
          [&](int k) {
            const unsigned j = unsigned(first + k + kLaneSamples) % kLaneSamples;
            const float sample = saved[j % kLaneBins * 2 * kWarpSize + j / kLaneBins];
            return weight[k] * (first + k < 0 ? -sample : sample);
          },
          [&](int, float product) { sum += product; });
    }
    return sum;
  }

  // Replaces this warp's saved channel by its spectrum.
  PYCSX_DEVICE void transform_saved(int level) const {
    if (!args_.params.grad_weight[0]) return;
    Point* saved = get_saved(level, get_warp_index()) + get_lane_index();
    args_.fft.transform<false>(
        0, 1, [&](int j) { return as_aligned(saved + j * kWarpSize); },
        [&](int bin, Point point) { as_aligned(saved + bin * kWarpSize) = point; });
  }

  // The adjoint of process_channel.
  PYCSX_DEVICE void backpropagate_channel(int level) const {
    const int channel = get_warp_index(), lane = get_lane_index();
    const Segment& segment = get_header().segments[lane];
    Samples samples;
    if (level == stack_.depth) {
      read_staged(level, samples);
    } else {
      samples.invert_transform(args_.fft, [&](int bin) { return get_bin(channel, bin, lane); });
      if (args_.segmentation.per_signal > 1)
        samples.return_halos(segment.has_left_neighbor, segment.has_right_neighbor);
    }
    if (level == 0) return write_staged(0, samples);
    samples.truncate(segment.loaded_length);
    if (const float slope = stack_.layers[level - 1].slope; slope != 1) {
      const SampleMask signs = get_signs(level);
      samples.for_each([&](int t, float& sample) {
        if (!(signs >> t & 1)) sample *= slope;
      });
    }
    float sum = 0;
    samples.for_each([&](int, float sample) { sum += sample; });
    samples.transform(args_.fft,
                      [&](int bin, Point point) { get_bin(channel, bin, lane) = point; });
    sum = warp_sum(sum);
    if (lane == 0)
      atomicAdd(
          get_worker_memory(args_, blockIdx.x) + stack_.layers[level - 1].sums_offset + channel,
          sum);
  }

  // Adds one bin's products to the weight gradient's spectra, stored as [bin][input][padded
  // output].
  template <int kPaddedCount>
  PYCSX_DEVICE void correlate(int l, int bin, int lane,
                              const Packet<Point> (&gradients)[kPaddedCount]) const {
    if (!args_.params.grad_weight[0]) return;
    const int in_channels = stack_.layers[l].in_channels;
    float* sums = get_worker_memory(args_, blockIdx.x) + stack_.layers[l].spectral_sums_offset +
                  bin * in_channels * 2 * kPaddedCount;
    for_each_prefetched<4>(
        0, in_channels, 1,
        [&](int i) { return load_packet(get_saved(l, i) + bin * kWarpSize + lane); },
        [&](int i, const Packet<Point>& inputs) {
          float products[2 * kPaddedCount];
          PYCSX_UNROLL
          for (int o = 0; o < kPaddedCount; ++o) {
            const Point* gradient = gradients[o].values;
            const Point product =
                multiply_add<true>(multiply_complex<true>(inputs.values[0], gradient[0]),
                                   inputs.values[1], gradient[1]);
            products[2 * o] = product.re, products[2 * o + 1] = product.im;
          }
          add_over_threads(products, sums + 2 * i * kPaddedCount);
        });
  }
};

__global__ void __launch_bounds__(kMaxBackwardChannels* kWarpSize, kMinResidentBlocks)
    lane_backward_kernel(const __grid_constant__ LaneArguments args, unsigned tile_count) {
  for (int j = threadIdx.x; j < count_sums(args.plan.stack); j += blockDim.x)
    get_worker_memory(args, blockIdx.x)[j] = 0;
  for (unsigned tile = blockIdx.x; tile < tile_count; tile += gridDim.x)
    BackwardBlock(args).run(tile);
}

// Leaves the totals in the first worker's memory.
__global__ void __launch_bounds__(kSumThreadCount)
    lane_sums_kernel(const __grid_constant__ LaneArguments args) {
  const int j = blockIdx.x * kSumThreadCount + threadIdx.x;
  if (j >= count_sums(args.plan.stack)) return;
  double sum = 0;
  for_each_prefetched<32>(
      0, args.plan.worker_count, 1, [&](int worker) { return get_worker_memory(args, worker)[j]; },
      [&](int, float value) { sum += value; });
  get_worker_memory(args, 0)[j] = sum;
}

// Block l stores layer l's gradients, with one thread per filter.
__global__ void __launch_bounds__(kMaxBackwardChannels* kMaxBackwardChannels)
    lane_gradients_kernel(const __grid_constant__ LaneArguments args) {
  const Layer& layer = args.plan.stack.layers[blockIdx.x];
  float* sums = get_worker_memory(args, 0);
  const int padded_count = pad_channel_count(layer.out_channels);
  const int i = threadIdx.x / padded_count, o = threadIdx.x % padded_count;
  if (i >= layer.in_channels || o >= layer.out_channels) return;
  if (float* grad_bias = args.params.grad_bias[blockIdx.x]; grad_bias && i == 0)
    grad_bias[o] = sums[layer.sums_offset + o];
  Point* spectrum = reinterpret_cast<Point*>(sums + layer.spectral_sums_offset) + threadIdx.x;
  const int filter_count = layer.in_channels * padded_count, left_padding = layer.left_padding,
            taps = layer.taps;
  Samples samples;
  samples.invert_transform(args.fft,
                           [&](int bin) { return as_aligned(spectrum + bin * filter_count); });
  float* grad_weight =
      args.params.grad_weight[blockIdx.x] + (o * layer.in_channels + i) * layer.stored_taps;
  for (int k = 0; taps < layer.stored_taps && k < layer.stored_taps; ++k) grad_weight[k] = 0;
  grad_weight += layer.first_tap + left_padding;
  PYCSX_UNROLL
  for (int t = -kLaneBins; t < kLaneBins; ++t) {
    if (unsigned(t + left_padding) >= unsigned(taps)) continue;
    grad_weight[t] =
        samples.values[t < 0 ? t + kLaneSamples : t] * ((t < 0 ? -1.0f : 1.0f) / kLaneBins);
  }
}

}  // namespace

void launch_lane_backward(const LaneArguments& args, const DeviceGuard& device) {
  const Stack& stack = args.plan.stack;
  const unsigned tile_count =
      ceil_div(stack.batch * args.segmentation.per_signal, args.segmentation.stride);
  device.launch(lane_backward_kernel,
                {args.plan.worker_count, args.plan.threads_per_tile,
                 count_lane_shared_bytes(stack.max_channel_count())},
                args, tile_count);
  if (!args.params.grad_weight[0]) return;
  device.launch(lane_sums_kernel, {ceil_div(count_sums(stack), kSumThreadCount), kSumThreadCount},
                args);
  device.launch(lane_gradients_kernel, {stack.depth, kMaxBackwardChannels * kMaxBackwardChannels},
                args);
}

}  // namespace pycsx
