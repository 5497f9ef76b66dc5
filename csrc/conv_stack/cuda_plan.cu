// Selects the tile length, the block size and each layer's algorithm by estimated instruction
// count.
#include <limits>
#include <utility>

#include "conv_stack/cuda/lanes.cuh"
#include "conv_stack/cuda/spectral.cuh"

namespace pycsx {
namespace {

constexpr int64_t kMaxWorkspaceBytes = 1 << 30;  // limits the number of blocks
// The latency of a barrier and of a tap, in instructions that a multiprocessor could issue.
constexpr double kBarrierLatency = 48000, kTapLatency = 5000;
constexpr int kMaxResidentBlocks = 8;

// The blocks on one multiprocessor (SM) hide each other's latency.
double estimate_layer_instructions(const Layer& layer, int64_t span, int blocks_per_sm) {
  const double barrier = kBarrierLatency / blocks_per_sm;
  if (!layer.is_spectral()) {
    const double taps = min_i64(layer.taps, span + kWindow) + 2;
    return barrier +
           std::fmax(layer.filter_count() * taps * span * (layer.out_channels > 2 ? 1.5 : 2.4),
                     layer.in_channels * taps * kTapLatency / blocks_per_sm);
  }
  const double samples = layer.fft.samples(), fft = samples * (20 + 15 * layer.fft.passes);
  const double block_instructions =
      (layer.in_channels + layer.out_channels) * fft + layer.filter_count() * samples * 5;
  return (3 + 2 * layer.fft.passes) * barrier + ceil_div(span, layer.hop) * block_instructions;
}

template <typename T>
void assign_workspace_offsets(StackLayout& plan, bool backward, int64_t shared_memory_limit) {
  Stack& stack = plan.stack;
  constexpr int64_t kAlignment = 16 / sizeof(T);
  OffsetAllocator shared{kAlignment}, worker{kAlignment};
  plan.pitch = stack.max_span_length(0) | 1;
  int64_t sizes[4] = {};  // of the two row buffers, and of the input and output spectra
  for (int level = 0; level <= stack.depth; ++level) {
    const int64_t size = stack.channels(level) * plan.pitch;
    sizes[level % 2] = max_i64(sizes[level % 2], size);
    if (backward && level == stack.depth)
      sizes[1 - level % 2] = max_i64(sizes[1 - level % 2], size);
  }
  for (int l = 0; l < stack.depth; ++l) {
    Layer& layer = stack.layers[l];
    if (!layer.is_spectral()) continue;
    const int64_t spectrum = 2 * count_spectrum_points(layer.fft);
    const int64_t blocks = ceil_div(stack.max_span_length(l + 1), layer.hop);
    sizes[2] = max_i64(sizes[2], layer.in_channels * blocks * spectrum);
    sizes[3] = max_i64(sizes[3], layer.out_channels * blocks * spectrum);
    layer.twiddles_offset = shared.allocate(2 * layer.fft.twiddle_count());
    layer.filters_offset = shared.allocate(layer.filter_count() * spectrum);
    layer.gains_offset = shared.allocate(layer.out_channels);
  }
  for (int j = 0; j < 2; ++j) {
    plan.rows_offsets[j] = worker.allocate(sizes[j]);
    plan.spectra_offsets[j] = worker.allocate(sizes[2 + j]);
  }
  const bool fits = (kWarpSize + worker.total) * int64_t(sizeof(T)) <= shared_memory_limit;
  plan.on_chip_size = fits ? std::exchange(worker.total, 0) : 0;
  for (int l = 0; backward && l < stack.depth; ++l) {
    stack.layers[l].level_offset = worker.allocate(stack.layers[l].in_channels * plan.pitch);
  }
  // The sums are contiguous at the end, so that one loop can clear them.
  for (int l = 0; backward && l < stack.depth; ++l) {
    Layer& layer = stack.layers[l];
    const int64_t spectral_sums_size =
        layer.is_spectral() ? 2 * count_spectrum_points(layer.fft) * layer.filter_count() : 0;
    layer.sums_offset =
        worker.allocate((layer.weight_count() + layer.out_channels) * sizeof(double) / sizeof(T));
    layer.spectral_sums_offset = worker.allocate(spectral_sums_size);
  }
  plan.shared_size = shared.total, plan.worker_size = worker.total;
}

}  // namespace

template <typename T>
ConvStackPlan<T> plan_conv_stack(const Stack& stack, Method method, bool backward,
                                 const LaunchContext& context) {
  const DeviceGuard device(context);
  const int64_t multiprocessor_count = device.multiprocessor_count(),
                shared_memory_limit = device.shared_memory_limit();
  ConvStackPlan<T> best{};
  double min_cost = INFINITY;
  for_each_tile_length(
      stack, shared_memory_limit / (stack.max_channel_count() * sizeof(T)), kWarpSize / 2,
      [&](int64_t tile_length) {
        ConvStackPlan<T> plan{};
        plan.stack = stack, plan.stack.tile_length = tile_length, plan.lanes = 1;
        const int64_t tile_count = stack.batch * plan.stack.tiles_per_signal();
        const int blocks_per_sm =
            min_i64(kMaxResidentBlocks, ceil_div(max_i64(1, tile_count), multiprocessor_count));
        double instructions = 2 * kBarrierLatency / blocks_per_sm;
        for (int l = 0; l < stack.depth; ++l) {
          const int64_t span = plan.stack.max_span_length(l + 1);
          instructions +=
              select_algorithm(plan.stack.layers[l], span, tile_length == stack.length, method,
                               [&](const Layer& trial) {
                                 return estimate_layer_instructions(trial, span, blocks_per_sm);
                               });
        }
        assign_workspace_offsets<T>(plan, backward, shared_memory_limit);
        // Several resident blocks hide each other's barrier latency. A single one needs the maximum
        // thread count.
        const int64_t resident_blocks = min_i64(
            blocks_per_sm, shared_memory_limit / ((kWarpSize + plan.on_chip_size) * sizeof(T)));
        const int64_t element_count = stack.max_channel_count() * plan.pitch;
        plan.threads_per_tile = resident_blocks < 2    ? kMaxThreadsPerBlock<T>
                                : element_count > 2048 ? 256
                                                       : 128;
        const int64_t max_worker_count =
            kMaxWorkspaceBytes / max_i64(1, plan.worker_size * sizeof(T));
        plan.worker_count = max_i64(
            1,
            min_i64(tile_count, min_i64(max_worker_count, resident_blocks * multiprocessor_count)));
        plan.workspace_size = plan.shared_size + plan.worker_count * plan.worker_size;
        const double penalty = !plan.on_chip_size                            ? 3
                               : resident_blocks < min_i64(2, blocks_per_sm) ? 1.3
                                                                             : 1;
        const double time = instructions * penalty *
                            ceil_div(tile_count, min_i64(plan.worker_count, multiprocessor_count));
        if (time < min_cost) min_cost = time, best = plan;
      });
  if (sizeof(T) == sizeof(float) && method != Method::kDirect) {
    for (const auto planner : {plan_lane_kernel, plan_wide_kernels}) {
      ConvStackPlan<T> plan{};
      plan.stack = stack;
      if (const double cost = planner(plan, backward, device); cost < min_cost)
        min_cost = cost, best = plan;
    }
  }
  int64_t max_element_count = max_i64(best.shared_size, best.worker_size);
  for (int l = 0; l < stack.depth; ++l)
    max_element_count = max_i64(max_element_count, stack.layers[l].weight_count());
  if (max_element_count > std::numeric_limits<int>::max() / 2) {
    throw std::length_error(
        "on CUDA, a stack's filters, spectra and tiles must each have fewer than 2^30 elements, "
        "got " +
        std::to_string(max_element_count));
  }
  return best;
}

template ConvStackPlan<float> plan_conv_stack(const Stack&, Method, bool, const LaunchContext&);
template ConvStackPlan<double> plan_conv_stack(const Stack&, Method, bool, const LaunchContext&);

}  // namespace pycsx
