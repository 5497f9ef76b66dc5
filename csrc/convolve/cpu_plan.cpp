// Selects the transform, the tile size, the block size and the threading by estimated time.
#include <cmath>

#include "convolve/costs.h"
#include "convolve/tiles.h"

namespace pycsx {
namespace {

TileAxis make_axis(const ConvolveAxis& axis, bool backward) {
  TileAxis tiles{};
  tiles.dilation = axis.dilation;
  tiles.stored_taps = axis.taps, tiles.taps = ceil_div(axis.taps, axis.stride);
  const TensorAxis input{axis.input_size, -axis.padding_before, axis.stride},
      output{axis.output_size, 0, 1};
  tiles.source = backward ? output : input, tiles.target = backward ? input : output;
  if (backward) {
    const int64_t skipped = axis.padding_before / axis.stride;  // folded samples of padding alone
    tiles.source.origin = skipped - (tiles.taps - 1) * axis.dilation;
    tiles.target.origin += skipped * axis.stride;
  }
  return tiles;
}

// Sets the tile size, and returns whether it fits the filter.
bool resize_axis(TileAxis& axis, int64_t size, bool allows_wraparound) {
  const int64_t length =
      ceil_div(ceil_div(axis.target.size - axis.target.origin, axis.target.fold), axis.dilation);
  const int64_t fold = axis.source.fold * axis.target.fold;
  axis.size = size, axis.hop = size - axis.taps + 1;
  if (axis.hop < 1 || size * fold > kMaxWindowSize) return false;
  // In a tile that holds a whole axis, the padding before it also serves as the padding after it.
  const int64_t padding = -axis.source.origin / axis.dilation;
  const int64_t source_length = ceil_div(axis.source.size - axis.source.origin, axis.dilation);
  if (allows_wraparound && fold == 1 && length <= min_i64(size, axis.hop + padding) &&
      source_length <= size)
    axis.hop = length;
  axis.block_count = ceil_div(length, axis.hop);
  return true;
}

std::vector<FftShape> list_fft_shapes() {
  std::vector<FftShape> shapes;
  // Each decimal digit is the radix of one pass, the last digit that of the first pass.
  for (int radices :
       {4, 5, 6, 8, 52, 43, 53, 44, 63, 45, 46, 55, 56, 48, 66, 58, 68, 88, 445, 446, 448}) {
    FftShape& shape = shapes.emplace_back(FftShape{1, 0, {}});
    for (; radices && shape.passes < 3; radices /= 10)
      shape.bins *= shape.radix[shape.passes++] = radices % 10;
  }
  return shapes;
}

// Returns the cycles per vector of samples of the transform along one axis.
double estimate_axis_cycles(const TileAxis& axis, bool is_fft) {
  if (!is_fft) return axis.size > 1 ? 1.6 : 0;
  double cycles = 0;
  for (int pass = 0; pass < axis.fft.passes; ++pass) cycles += 0.9 + 0.13 * axis.fft.radix[pass];
  return cycles;
}

// Returns the cycles of a plan whose tiles, block size and threading are set.
double estimate_cycles(const ConvolvePlan& plan) {
  const double sources = plan.source_channels(), targets = plan.target_channels();
  const double samples = plan.rows.size * plan.columns.size, filters = sources * targets;
  const double has_target = plan.needs_target(), has_sums = plan.shape.needs_grad_parameters;
  const int64_t groups_per_pack = plan.groups_per_pack();
  const int64_t pack_count = ceil_div(plan.tile_count(), kWidth * groups_per_pack);
  const int64_t worker_packs = ceil_div(pack_count, plan.worker_count);
  const int64_t block_count = ceil_div(worker_packs, plan.packs_per_block);
  const int64_t block_groups = ceil_div(worker_packs, block_count) * groups_per_pack;
  const int thread_count = plan.worker_count * plan.threads_per_block;

  const double filter_bytes = filters * samples * sizeof(float);
  const double block_bytes = (sources + targets) * samples * block_groups * kVectorBytes;
  const double shared_bytes = (has_target + has_sums * plan.worker_count) * filter_bytes;
  const double total_bytes = shared_bytes + plan.worker_count * block_bytes;
  if (total_bytes > kMaxScratchBytes) return INFINITY;
  const double filter_transfer = estimate_transfer_cycles(shared_bytes + block_bytes);
  const double block_transfer =
      plan.threads_per_block > 1
          ? std::fmax(4, estimate_transfer_cycles(block_bytes))
          : estimate_transfer_cycles(block_bytes + std::fmin(shared_bytes, kL2Bytes));

  const double spill = samples * kVectorBytes > (24 << 10) ? 1.25 : 1;
  const double transform = 40 + samples * spill *
                                    (estimate_axis_cycles(plan.rows, plan.is_fft) +
                                     estimate_axis_cycles(plan.columns, plan.is_fft));
  const int64_t dilation = plan.columns.dilation;
  const double copy = dilation <= 2 || dilation % 4 == 0 ? kWidth / 4.0 : 1.5 * kWidth;
  const double group_cycles = 600 + 3 * samples +
                              (sources + (has_target + has_sums) * targets) *
                                  (transform + samples * (copy + block_transfer));

  const double product = plan.is_fft ? 1.05 : 0.53;  // per sample, pair of channels and group
  const double lane_count = kWidth * groups_per_pack;
  const double padded_filters =
      std::fmin(round_up(sources, lane_count) * targets, round_up(targets, lane_count) * sources);
  const double product_cycles =
      samples *
      (has_target * (product * filters + 1.5 * targets) +
       has_sums * (product * padded_filters + 2 * padded_filters / std::fmax(sources, targets)));
  const double stream_cycles = samples / kWidth *
                               (has_target * filters * filter_transfer / 2 +
                                has_sums * padded_filters * (1.5 + filter_transfer));
  const double filter_cycles = (has_target + has_sums) * std::ceil(filters / kWidth) *
                               (60 + transform + 1.5 * kWidth * plan.rows.taps * plan.columns.taps +
                                samples * (1 + 2 * filter_transfer));

  const double block_cycles = group_cycles * ceil_div(block_groups, plan.threads_per_block) +
                              stream_cycles / plan.threads_per_block +
                              (plan.threads_per_block > 1) * 3 * kForkJoinCycles;
  const double reduction_cycles =
      has_sums * (plan.worker_count > 1) * filter_bytes / kVectorBytes * (2 + filter_transfer);
  return block_count * block_cycles +
         worker_packs * groups_per_pack * product_cycles / plan.threads_per_block +
         filter_cycles / thread_count + reduction_cycles + (thread_count > 1) * 2 * kForkJoinCycles;
}

// oneDNN pads channels to whole vectors, and copies each tensor to and from that layout.
double estimate_direct_cycles(const ConvolveShape& shape, int thread_count) {
  const double outputs = shape.batch * shape.rows.output_size * shape.columns.output_size,
               inputs = shape.batch * shape.rows.input_size * shape.columns.input_size;
  const double in_channels =
      shape.in_channels < 4 ? shape.in_channels : round_up(shape.in_channels, kWidth);
  const double out_channels = round_up(shape.out_channels, kWidth);
  const double weights = in_channels * out_channels * shape.rows.taps * shape.columns.taps;
  const double pass_count = shape.backward ? shape.needs_grad_x + shape.needs_grad_parameters : 1;
  const double cycles = weights * outputs * 0.53 / kWidth + weights + 0.6 * inputs * in_channels +
                        0.9 * outputs * out_channels;
  return pass_count * (cycles / thread_count + 80'000);
}

}  // namespace

ConvolvePlan plan_convolve(const ConvolveShape& shape, const LaunchContext& context) {
  ConvolvePlan trial{shape, make_axis(shape.rows, shape.backward),
                     make_axis(shape.columns, shape.backward)};
  trial.cycles = INFINITY,
  trial.direct_cycles = estimate_direct_cycles(shape, context.thread_count);
  ConvolvePlan best = trial;
  const auto evaluate_tiles = [&] {
    const int64_t pack_count = ceil_div(trial.tile_count(), kWidth * trial.groups_per_pack());
    const int thread_count = context.thread_count;
    const std::pair<int, int> threadings[] = {
        {1, 1}, {min_i64(thread_count, pack_count), 1}, {1, thread_count}};
    for (const auto& [worker_count, threads_per_block] : threadings) {
      trial.worker_count = worker_count, trial.threads_per_block = threads_per_block;
      for (int64_t packs = threads_per_block; packs <= 16 * threads_per_block; packs *= 2) {
        trial.packs_per_block = min_i64(packs, pack_count);
        trial.cycles = estimate_cycles(trial);
        if (trial.cycles < best.cycles) best = trial;
      }
    }
  };

  const bool is_flat = trial.rows.taps == 1;
  // Larger Winograd tiles lose too much accuracy, and their weight gradient more.
  trial.is_fft = false;
  for (const int64_t size : {6, 8}) {
    const int64_t max_taps = size / 2 + (size == 8);
    const auto fits = [&](TileAxis& axis) {
      return axis.taps > 1 && axis.taps <= max_taps && resize_axis(axis, size, false);
    };
    if (fits(trial.columns) &&
        (is_flat ? resize_axis(trial.rows, 1, false) : size == 6 && fits(trial.rows)))
      evaluate_tiles();
  }
  trial.is_fft = true;
  static const std::vector<FftShape> shapes = list_fft_shapes(), flat_shapes{FftShape{1, 0, {}}};
  for (const FftShape& row_shape : is_flat ? flat_shapes : shapes) {
    for (const FftShape& column_shape : shapes) {
      trial.rows.fft = row_shape, trial.columns.fft = column_shape;
      if (resize_axis(trial.rows, row_shape.bins, true) &&
          resize_axis(trial.columns, column_shape.samples(), true))
        evaluate_tiles();
    }
  }
  for (TileAxis* axis : {&best.rows, &best.columns}) {
    for (int64_t index = 0; index < axis->fft.twiddle_count(); ++index) {
      const double angle = M_PI * axis->fft.compute_twiddle_angle(index);
      axis->twiddles.push_back({float(std::cos(angle)), float(std::sin(angle))});
    }
  }
  return best;
}

}  // namespace pycsx
