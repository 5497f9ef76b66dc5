// The plan, the filter spectra and the forward pass of the layout in cuda/lanes.cuh.
#include <limits>

#include "conv_stack/cuda/direct.cuh"
#include "conv_stack/cuda/lane_block.cuh"

namespace pycsx {
namespace {

// Block l stores layer l's spectra as [bin][output][padded input], scaled to normalize the inverse.
// For the backward pass, block depth + l stores the adjoint's, and the rounding gains.
__global__ void __launch_bounds__(kMaxLaneChannels* kMaxLaneChannels)
    lane_filters_kernel(const __grid_constant__ LaneArguments args) {
  const int l = blockIdx.x % args.plan.stack.depth;
  const bool is_adjoint = l != int(blockIdx.x);
  const Layer& layer = args.plan.stack.layers[l];
  const float* weight = args.params.weight[l];
  if (is_adjoint) store_rounding_gains(layer, weight, args.params.workspace, 0, 1);
  const int source_count = is_adjoint ? layer.out_channels : layer.in_channels;
  const int padded_count = pad_channel_count(source_count);
  const int filter_count = (is_adjoint ? layer.in_channels : layer.out_channels) * padded_count;
  if (int(threadIdx.x) >= filter_count) return;
  const int target = threadIdx.x / padded_count, source = threadIdx.x % padded_count;
  const int filter =
      is_adjoint ? source * layer.in_channels + target : target * layer.in_channels + source;
  const int left_padding = layer.left_padding, taps = source < source_count ? layer.taps : 0;
  const int center = filter * layer.stored_taps + layer.first_tap + left_padding;
  Samples samples;
  PYCSX_UNROLL
  for (int t = -kLaneBins; t < kLaneBins; ++t) {
    const float w = unsigned(t + left_padding) < unsigned(taps) ? weight[center + t] : 0;
    samples.values[t < 0 ? t + kLaneSamples : t] = w * ((t < 0 ? -1.0f : 1.0f) / kLaneBins);
  }
  Point* spectra = args.get_filters(layer, is_adjoint);
  samples.transform(args.fft, [&](int bin, Point point) {
    spectra[bin * filter_count + threadIdx.x] = {point.re, is_adjoint ? -point.im : point.im};
  });
}

class ForwardBlock : public LaneBlock {
 public:
  using LaneBlock::LaneBlock;

  PYCSX_DEVICE void run() {
    run_forward<kMaxLaneChannels>(blockIdx.x, stack_.depth, *this);
    store_level(stack_.depth, args_.params.out, [](float value, Normalization<float> norm) {
      return value * norm.scale + norm.offset;
    });
  }

  PYCSX_DEVICE void on_convolved(int, float, SampleMask, Samples&) const {}
  PYCSX_DEVICE void on_input(int, Samples&) const {}
  PYCSX_DEVICE void on_output(Samples& samples) const { write_staged(stack_.depth, samples); }
};

__global__ void __launch_bounds__(kMaxLaneChannels* kWarpSize, 1)
    lane_forward_kernel(const __grid_constant__ LaneArguments args) {
  ForwardBlock(args).run();
}

void assign_workspace_offsets(StackLayout& plan, bool backward) {
  OffsetAllocator shared{Packet<float>::kSize}, worker{Packet<float>::kSize};
  for (int l = 0; l < plan.stack.depth; ++l) {
    Layer& layer = plan.stack.layers[l];
    layer.fft = LaneFft::get_shape(1);
    layer.filters_offset =
        shared.allocate(count_lane_filter_values(layer.in_channels, layer.out_channels));
    if (!backward) continue;
    const int adjoint_size = count_lane_filter_values(layer.out_channels, layer.in_channels);
    shared.allocate(adjoint_size);
    layer.gains_offset = shared.allocate(layer.out_channels);
    layer.spectral_sums_offset = worker.allocate(adjoint_size);
    layer.sums_offset = worker.allocate(layer.out_channels);
  }
  // The sums are contiguous at the start, so that one loop can clear or add them.
  for (int l = 0; backward && l < plan.stack.depth; ++l) {
    plan.stack.layers[l].level_offset = worker.allocate(plan.stack.channels(l) * kSavedChannelSize);
  }
  if (backward)
    plan.rows_offsets[0] = worker.allocate((plan.stack.depth + 1) * plan.threads_per_tile *
                                           sizeof(SampleMask) / sizeof(float));
  plan.shared_size = shared.total, plan.worker_size = worker.total;
  plan.workspace_size = shared.total + plan.worker_count * worker.total;
}

}  // namespace

double plan_lane_kernel(StackLayout& plan, bool backward, const DeviceGuard& device) {
  constexpr double kTransformInstructions = 1400;
  constexpr double kInstructionLatency = 256;  // one warp issues every other cycle at best
  Stack& stack = plan.stack;
  const Segmentation segmentation(stack);
  const int64_t channel_count = stack.max_channel_count();
  // With margins, two blocks would add to one input gradient.
  if (segmentation.stride <= 0 || (backward && segmentation.margin) ||
      channel_count > (backward ? kMaxBackwardChannels : kMaxLaneChannels) ||
      count_lane_shared_bytes(channel_count) > device.shared_memory_limit()) {
    return INFINITY;
  }
  const int64_t tile_count = ceil_div(stack.batch * segmentation.per_signal, segmentation.stride);
  if (tile_count > std::numeric_limits<int>::max()) return INFINITY;
  const int64_t resident_count = kMaxLaneChannels / channel_count;  // the registers' limit
  stack.tile_length = stack.length;
  plan.lanes = kWarpSize, plan.threads_per_tile = channel_count * kWarpSize;
  plan.worker_count =
      backward ? min_i64(tile_count, resident_count * device.multiprocessor_count()) : tile_count;
  assign_workspace_offsets(plan, backward);
  // Instructions per lane, in total and on the critical path. Copies cost about one transform.
  double total = (stack.channels(0) + stack.channels(stack.depth)) * kTransformInstructions;
  double critical = 2 * kTransformInstructions;
  for (int l = 0; l < stack.depth; ++l) {
    const Layer& layer = stack.layers[l];
    const double products = 2.3 * count_lane_filter_values(layer.in_channels, layer.out_channels);
    total += (layer.in_channels + layer.out_channels) * kTransformInstructions + products;
    critical += 2 * kTransformInstructions + products / channel_count;
  }
  const int64_t tiles_per_sm = ceil_div(tile_count, device.multiprocessor_count());
  return std::fmax(total * kWarpSize * tiles_per_sm,
                   critical * kInstructionLatency * ceil_div(tiles_per_sm, resident_count));
}

void run_lane_kernel(const StackLayout& plan, const ConvStackParams<float>& params,
                     const DeviceGuard& device) {
  static const LaneFft fft(1);
  const LaneArguments args{plan, params, Segmentation(plan.stack), fft};
  device.launch(lane_filters_kernel,
                {plan.stack.depth * (params.grad_out ? 2 : 1), kMaxLaneChannels * kMaxLaneChannels},
                args);
  if (params.grad_out) return launch_lane_backward(args, device);
  device.launch(lane_forward_kernel,
                {plan.worker_count, plan.threads_per_tile,
                 count_lane_shared_bytes(plan.stack.max_channel_count())},
                args);
}

}  // namespace pycsx
