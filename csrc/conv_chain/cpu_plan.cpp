// Selects each layer's algorithm, the size of a region and the thread count by estimated time.
#include "conv_chain/layer.h"
#include "convolve/costs.h"

namespace pycsx {
namespace {

constexpr double kMaxBufferBytes = 4 << 20;  // of a layer's input and output
constexpr double kCopyCycles = 4;            // per vector that is transposed

// Returns the cycles of one tile, or of one pixel of the direct sum.
double estimate_tile_cycles(const ChainShape& shape, const ChainLayer& layer) {
  const LayerLayout layout(layer);
  const double in_vectors = layout.in_pitch / kWidth, out_vectors = layout.out_pitch / kWidth;
  const double has_target = !shape.backward || shape.needs_grad_x;
  const double has_sums = shape.needs_grad_parameters;
  const double products = has_target * (0.54 * layout.depth + 1.5) * out_vectors +
                          has_sums * 0.6 * layer.out_channels * in_vectors;
  if (!layer.is_winograd) return products + 2 * out_vectors;
  const double transform = layer.rows.taps == 1 ? 2 : 3;
  return 60 + layout.bins *
                  (products + transform * (in_vectors + (has_target + has_sums) * out_vectors));
}

// Returns the cycles of a plan whose algorithms, region size and worker count are set.
double estimate_cycles(const ChainPlan& plan) {
  const auto [buffer_rows, buffer_columns] = get_buffer_size(plan);
  int64_t height = plan.region_height, width = plan.region_width;
  double cycles = 0, filter_cycles = 0;
  const auto add_copy = [&](int64_t channels, int count) {
    cycles += count * kCopyCycles * height * round_up(width, kWidth) * ceil_div(channels, kWidth);
  };
  add_copy(plan.layers.back().out_channels, 1 + plan.needs_grad_parameters);
  for (auto layer = plan.layers.rbegin(); layer != plan.layers.rend(); ++layer) {
    const LayerLayout layout(*layer);
    const double pitch = layout.in_pitch + layout.out_pitch;
    const double buffer_bytes = pitch * buffer_rows * buffer_columns * sizeof(float);
    const double filter_bytes =
        (1 + plan.needs_grad_parameters) * layout.bins * layout.filter_stride * sizeof(float);
    if (buffer_bytes > kMaxBufferBytes || filter_bytes * plan.worker_count > kMaxScratchBytes)
      return INFINITY;
    const int64_t block_size = get_block_size(plan);
    const int64_t tile_count = ceil_div(height, layout.hop[0]) * ceil_div(width, layout.hop[1]);
    const double block_bytes = filter_bytes + layout.bins * block_size * pitch * sizeof(float);
    const double block_transfer = estimate_transfer_cycles(block_bytes);
    cycles +=
        500 + (tile_count + 1) * estimate_tile_cycles(plan, *layer) +
        ceil_div(tile_count, block_size) *
            (60 * layout.bins + filter_bytes / kVectorBytes * (0.3 + block_transfer / 2)) +
        tile_count * layout.bins * pitch / kWidth * block_transfer / 2 +
        height * width * pitch / kWidth * estimate_transfer_cycles(buffer_bytes + block_bytes);
    filter_cycles += (1 + plan.needs_grad_parameters) * layer->in_channels * layout.out_pitch *
                     ((plan.backward ? 1.5 : 0.4) * layer->rows.taps * layer->columns.taps +
                      3.0 * layout.bins / kWidth);
    height = min_i64(plan.height, height + layer->rows.taps - 1);
    width = min_i64(plan.width, width + layer->columns.taps - 1);
  }
  add_copy(plan.layers[0].in_channels, 1 + plan.backward);
  // Starting a short run of the tensor waits for the cache.
  const int64_t run_count = plan.region_width < plan.width || plan.are_rows_signals ? height : 1;
  cycles += 30 * run_count * (plan.layers[0].in_channels + plan.layers.back().out_channels);
  return cycles * ceil_div(plan.region_count(), plan.worker_count) +
         filter_cycles / plan.worker_count + (plan.worker_count > 1) * 3 * kForkJoinCycles;
}

// Calls body(length) for decreasing lengths that split `size` evenly into multiples of `multiple`.
template <typename F>
void for_each_length(int64_t size, int64_t multiple, F&& body) {
  for (int64_t count = 1;; count = ceil_div(count * 9, 8)) {
    const int64_t length = min_i64(size, round_up(ceil_div(size, count), multiple));
    body(length);
    if (length <= multiple) return;
  }
}

}  // namespace

ChainPlan plan_conv_chain(const ChainShape& shape, const LaunchContext& context) {
  ChainPlan trial{shape};
  trial.cycles = INFINITY, trial.are_rows_signals = shape.height == 1;
  for (ChainLayer& layer : trial.layers) {
    if (shape.backward) {
      std::swap(layer.in_channels, layer.out_channels);
      for (ChainAxis* axis : {&layer.rows, &layer.columns})
        axis->padding_before = axis->taps - 1 - axis->padding_before;
    }
    if (max_i64(layer.rows.taps, layer.columns.taps) > kMaxChainTaps) return trial;
    trial.are_rows_signals &= layer.rows.taps == 1;
    const double direct_cycles = estimate_tile_cycles(shape, layer);
    layer.is_winograd = supports_winograd(layer);
    if (shape.backward && !layer.is_winograd) return trial;
    const LayerLayout layout(layer);
    layer.is_winograd &= shape.backward || estimate_tile_cycles(shape, layer) <
                                               direct_cycles * layout.hop[0] * layout.hop[1];
  }
  if (trial.are_rows_signals) std::swap(trial.batch, trial.height);
  ChainPlan best = trial;
  const LayerLayout last(trial.layers.back());
  for_each_length(trial.height, last.hop[0], [&](int64_t height) {
    for_each_length(trial.width, last.hop[1] * (last.hop[1] > 1 ? 2 : 24), [&](int64_t width) {
      trial.region_height = height, trial.region_width = width;
      if (height * width * last.out_pitch * sizeof(float) > kMaxBufferBytes) return;
      for (const int64_t thread_count : {1, context.thread_count}) {
        trial.worker_count = min_i64(thread_count, trial.region_count());
        trial.cycles = estimate_cycles(trial);
        if (trial.cycles < best.cycles) best = trial;
      }
    });
  });
  return best;
}

}  // namespace pycsx
