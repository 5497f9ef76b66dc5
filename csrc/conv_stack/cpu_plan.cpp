// Selects the tile layout, the tile length and each layer's algorithm by estimated time.
#include "conv_stack/cpu/channel_lanes.h"
#include "conv_stack/cpu/spectral.h"

namespace pycsx {
namespace {

// Estimates are in cycles of a core with two vector multiply-add units.
constexpr double kForkJoinCycles = 6000;  // starting and joining threads
constexpr double kTransposeCycles = 3.0;  // per vector
constexpr int64_t kCacheBytes = 768 << 10;
constexpr int64_t kMaxRowBytes = 1280 << 10;  // per level of a tile, unless the halo needs more
constexpr int64_t kMaxBatchBytes = 6 << 20;   // per level, if one tile holds the whole batch

double estimate_fft_cycles(const FftShape& shape) {
  const double spill = shape.samples() * kVectorBytes > (24 << 10) ? 1.4 : 1;
  return 40 + shape.samples() * shape.passes * 1.6 * spill;
}

// Returns the slowdown factor of a working set of `bytes`, which is 1 within the L2 cache.
double estimate_cache_penalty(double bytes) {
  return 1 + 0.5 * std::log2(std::fmax(1, bytes / kCacheBytes));
}

template <typename T>
struct Planner {
  static constexpr int kWidth = kLanes<T>;
  Method method;
  bool backward;
  int thread_count;

  // Returns the cycles of one layer for `tile_count` tiles of `span` outputs each.
  double estimate_layer_cycles(const Layer& layer, int lanes, int64_t span,
                               double tile_count) const {
    const double vectors = ceil_div(span * lanes, kWidth),
                 channels = layer.in_channels + layer.out_channels;
    const double row_bytes = vectors * kVectorBytes * channels;
    if (!layer.is_spectral()) {
      const double rate = layer.out_channels >= 4  ? 0.55
                          : layer.out_channels > 1 ? 0.65
                          : lanes > 1              ? 0.7
                                                   : 1.1;
      const double taps = min_i64(layer.taps, span + kBlockVectors * kWidth / lanes);
      const double sums = layer.filter_count() * (taps + 0.3) * std::fmax(vectors * rate, 1.5);
      const double reductions = backward ? layer.filter_count() * layer.taps * 5.0 : 0;
      const double moves = channels * (vectors * estimate_cache_penalty(row_bytes) + 15);
      return tile_count * (150 + (backward ? 3 : 1) * (sums + moves) + reductions);
    }
    const double samples = layer.fft.samples(), fft = estimate_fft_cycles(layer.fft);
    const double pass_count = ceil_div(span, layer.hop * (kWidth / lanes));
    const double filter_bytes = layer.filter_count() * samples * sizeof(T);
    const double penalty = estimate_cache_penalty(row_bytes + samples * kVectorBytes * channels);
    const double transforms =
        channels * (fft + (lanes == 1) * samples * kTransposeCycles) * penalty;
    const bool waits_for_filters =
        exceeds_cache<T>(layer) && layer.out_channels % kSpectralBlockChannels;
    const double product_rate = waits_for_filters ? 1.7 : filter_bytes > (4 << 20) ? 1.3 : 1.1;
    const double products = layer.filter_count() * samples * product_rate;
    const double prepare = ceil_div(layer.filter_count(), kWidth) *
                           estimate_cache_penalty(filter_bytes) *
                           (fft + (samples + layer.taps) * kTransposeCycles);
    return (backward ? 3 : 1) * (tile_count * pass_count * (200 + transforms + products) + prepare);
  }

  // Completes a plan whose `lanes` and `tile_length` are set, and returns its estimated cycles.
  double complete_plan(ConvStackPlan<T>& plan) const {
    Stack& stack = plan.stack;
    const int64_t tile_count = ceil_div(stack.batch, plan.lanes) * stack.tiles_per_signal();
    const double edge_vectors = (stack.channels(0) + stack.channels(stack.depth)) *
                                ceil_div(stack.max_span_length(0) * plan.lanes, kWidth);
    double cycles = tile_count * (300 + edge_vectors * (plan.lanes > 1 ? kTransposeCycles : 1));
    double fork_join_count = 2;
    for (int l = 0; l < stack.depth; ++l) {
      const int64_t span = stack.max_span_length(l + 1);
      Layer& layer = stack.layers[l];
      cycles += select_algorithm(layer, span, plan.lanes > 1, method, [&](const Layer& trial) {
        return estimate_layer_cycles(trial, plan.lanes, span, tile_count);
      });
      fork_join_count +=
          layer.is_spectral() ? 3 * ceil_div(span, layer.hop * (kWidth / plan.lanes)) : 1;
    }
    const int worker_count = min_i64(thread_count, tile_count);
    const double across_tiles_cycles =
        cycles / tile_count * ceil_div(tile_count, worker_count) + kForkJoinCycles;
    // Threads that share a tile transfer its rows between cores at every step.
    const double within_tile_cycles =
        cycles * (0.2 + 1.0 / thread_count) + tile_count * fork_join_count * kForkJoinCycles;
    const double min_cost = std::fmin(cycles, std::fmin(across_tiles_cycles, within_tile_cycles));
    plan.worker_count = min_cost == across_tiles_cycles ? worker_count : 1;
    plan.threads_per_tile =
        min_cost == within_tile_cycles && min_cost != across_tiles_cycles ? thread_count : 1;
    return min_cost;
  }

  // Returns the cycles of one layer for the whole batch, with one channel per lane.
  double estimate_channel_lane_cycles(const Stack& stack, const Layer& layer, int threads) const {
    const double fork_join = (threads > 1) * kForkJoinCycles;
    if (!layer.is_spectral()) {
      return estimate_layer_cycles(layer, 1, stack.length, stack.batch) / threads +
             stack.batch * fork_join;
    }
    const ChannelLayout<T> layout(stack, layer);
    if (layer.taps < kWidth || layout.shared_size * sizeof(T) > 2 * kMaxBatchBytes) return INFINITY;
    const double samples = layer.fft.samples(), fft = estimate_fft_cycles(layer.fft);
    const double blocks = layout.block_count;
    const double penalty =
        estimate_cache_penalty((layout.shared_size + layout.thread_size) * sizeof(T));
    const double transforms = blocks * (fft + samples * kTransposeCycles) * penalty;
    const double filters = fft + layer.taps * kTransposeCycles + samples * (1 + 1.15 * blocks);
    return transforms * layout.in_vectors / threads + 2 * fork_join +
           ceil_div(layout.out_vectors, threads) * (layer.in_channels * filters + transforms);
  }

  // Completes a plan with one channel per lane, and returns its estimated cycles.
  double complete_channel_lane_plan(ConvStackPlan<T>& plan, int threads) const {
    Stack& stack = plan.stack;
    plan.has_channel_lanes = true, plan.lanes = 1, stack.tile_length = stack.length;
    plan.worker_count = 1, plan.threads_per_tile = threads;
    const double row_vectors = stack.batch * (stack.length / kWidth + 10);
    if (row_vectors * stack.max_channel_count() * kVectorBytes > kMaxBatchBytes) return INFINITY;
    double cycles = 2 * (threads > 1) * kForkJoinCycles;
    for (int l = 0; l < stack.depth; ++l) {
      cycles += select_algorithm(
          stack.layers[l], stack.length, true, method,
          [&](const Layer& trial) { return estimate_channel_lane_cycles(stack, trial, threads); });
      cycles += 3 * row_vectors * (stack.channels(l) + stack.channels(l + 1)) / threads;
    }
    return cycles;
  }

  ConvStackPlan<T> select_plan(const Stack& stack) const {
    ConvStackPlan<T> best{}, trial{};
    trial.stack = stack;
    double min_cost = INFINITY;
    const auto evaluate_candidate = [&](int lanes, int64_t tile_length) {
      trial.lanes = lanes, trial.stack.tile_length = tile_length;
      if (const double cycles = complete_plan(trial); cycles < min_cost)
        min_cost = cycles, best = trial;
    };
    const int64_t max_positions = kMaxRowBytes / (stack.max_channel_count() * sizeof(T));
    if (stack.length * kWidth <= max_positions) evaluate_candidate(kWidth, stack.length);
    for_each_tile_length(stack, max_positions, kWidth,
                         [&](int64_t tile_length) { evaluate_candidate(1, tile_length); });
    const auto has_spectral_layer = [&] {
      const Layer* layers = trial.stack.layers;
      return std::any_of(layers, layers + stack.depth, [](auto& l) { return l.is_spectral(); });
    };
    for (const int threads : {1, thread_count}) {
      const double cycles = backward ? INFINITY : complete_channel_lane_plan(trial, threads);
      if (cycles < min_cost && has_spectral_layer()) min_cost = cycles, best = trial;
    }
    best.cycles = min_cost;
    return best;
  }
};

template <typename T>
void assign_workspace_offsets(ConvStackPlan<T>& plan, bool backward) {
  constexpr int kWidth = kLanes<T>;
  Stack& stack = plan.stack;
  plan.margin = kBlockVectors * kWidth;
  int64_t spectra_size = 0;
  for (int l = 0; l < stack.depth; ++l) {
    const Layer& layer = stack.layers[l];
    if (layer.is_spectral() && plan.has_channel_lanes) {
      const ChannelLayout<T> layout(stack, layer);
      spectra_size = max_i64(spectra_size, layout.shared_size);
      plan.thread_scratch_size = max_i64(plan.thread_scratch_size, layout.thread_size);
    } else if (layer.is_spectral()) {
      const int64_t channels = max_i64(layer.in_channels, layer.out_channels);
      spectra_size = max_i64(spectra_size, Spectra<T>::size(layer.fft, channels));
      plan.thread_scratch_size =
          max_i64(plan.thread_scratch_size, SpectralLayer<T>::thread_scratch_size(layer, backward));
    } else if (backward) {
      plan.margin = max_i64(plan.margin, compute_direct_padding<T>(layer.taps, plan.lanes));
    }
  }
  // An odd number of cache lines, so that the rows map to different cache sets.
  constexpr int64_t kCacheLineElements = 64 / sizeof(T);
  plan.pitch =
      (ceil_div(stack.max_span_length(0) * plan.lanes + plan.margin, kCacheLineElements) | 1) *
      kCacheLineElements;
  plan.thread_scratch_size = round_up(plan.thread_scratch_size, kCacheLineElements);

  OffsetAllocator shared{kCacheLineElements}, worker{kCacheLineElements};
  const auto allocate_rows = [&](int64_t channels) {
    return worker.allocate(plan.margin + channels * plan.pitch) + plan.margin;
  };
  const int64_t row_count = stack.max_channel_count() * (plan.has_channel_lanes ? stack.batch : 1);
  for (int64_t& offset : plan.rows_offsets) offset = allocate_rows(row_count);
  plan.spectra_offsets[0] = worker.allocate(spectra_size);
  plan.spectra_offsets[1] = worker.allocate(plan.has_channel_lanes ? 0 : spectra_size);
  plan.thread_scratch_offset = worker.allocate(plan.threads_per_tile * plan.thread_scratch_size);
  for (int l = 0; l < stack.depth; ++l) {
    Layer& layer = stack.layers[l];
    if (backward) {
      layer.level_offset = allocate_rows(layer.in_channels);
      layer.sums_offset =
          worker.allocate((layer.weight_count() + layer.out_channels) * sizeof(double) / sizeof(T));
    }
    if (!layer.is_spectral()) continue;
    if (backward) layer.spectral_sums_offset = worker.allocate(SpectralSums<T>::size(layer));
    if (!plan.has_channel_lanes) {
      layer.filters_offset =
          shared.allocate(layer.fft.samples() * FilterSpectra<T>::compute_pitch(layer));
      layer.gains_offset = shared.allocate(layer.out_channels);
    }
    layer.twiddles_offset = plan.twiddles.size();
    for (int64_t index = 0; index < layer.fft.twiddle_count(); ++index) {
      const double angle = M_PI * layer.fft.compute_twiddle_angle(index);
      plan.twiddles.push_back({T(std::cos(angle)), T(std::sin(angle))});
    }
  }
  plan.shared_size = shared.total, plan.worker_size = worker.total;
}

}  // namespace

template <typename T>
ConvStackPlan<T> plan_conv_stack(const Stack& stack, Method method, bool backward,
                                 const LaunchContext& context) {
  ConvStackPlan<T> plan = Planner<T>{method, backward, context.thread_count}.select_plan(stack);
  assign_workspace_offsets(plan, backward);
  return plan;
}

template ConvStackPlan<float> plan_conv_stack(const Stack&, Method, bool, const LaunchContext&);
template ConvStackPlan<double> plan_conv_stack(const Stack&, Method, bool, const LaunchContext&);

}  // namespace pycsx
