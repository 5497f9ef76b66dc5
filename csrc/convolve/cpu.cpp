// Runs one pass of a convolution, block by block.
#include "convolve/filters.h"
#include "convolve/products.h"
#include "convolve/zeros.h"
#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"

namespace pycsx {
namespace {

// Offsets, in floats, within the scratch memory.
struct Layout {
  int64_t source_stride, target_stride, filter_stride, sum_stride;  // per bin
  int64_t sample_pitch, plane_stride, plane_count;                  // of the samples
  int64_t zeros_size, channels_per_pack;
  bool are_sources_in_lanes;                            // in the weight gradient's sums
  int64_t source, target, zeros, sums, worker_size;     // per worker
  int64_t samples, transposed, bias_sums, thread_size;  // per thread
  int64_t filters, workers, threads, size;

  explicit Layout(const ConvolvePlan& plan) {
    const int64_t sources = plan.source_channels(), targets = plan.target_channels();
    const int64_t packs = plan.packs_per_block, bins = plan.bins();
    source_stride = pad_stride(packs * sources * kPackSize);
    target_stride = pad_stride(packs * targets * kPackSize);
    filter_stride = get_filter_stride(plan);
    channels_per_pack = kWidth * plan.groups_per_pack();
    const int64_t by_source = ceil_div(sources, channels_per_pack) * targets,
                  by_target = ceil_div(targets, channels_per_pack) * sources;
    are_sources_in_lanes = by_source < by_target || (by_source == by_target && sources < targets);
    sum_stride = pad_stride(min_i64(by_source, by_target) * kPackSize);
    sample_pitch = pad_stride(plan.columns.size * plan.shape.columns.stride * kWidth);
    plane_stride = pad_stride(plan.rows.size * plan.shape.rows.stride * sample_pitch);
    // Small tiles are processed for several channels at once, as many as fit in the L1 cache.
    plane_count = max_i64(1, (12 << 10) / (plane_stride * sizeof(float)));
    zeros_size = round_up(ZeroTracker::count_entries(plan), 32) / 2;

    OffsetAllocator worker{kCacheLineFloats}, thread{kCacheLineFloats}, all{kCacheLineFloats};
    source = worker.allocate(bins * source_stride), target = worker.allocate(bins * target_stride);
    zeros = worker.allocate(packs * plan.groups_per_pack() * zeros_size);
    sums = worker.allocate(plan.shape.needs_grad_parameters * bins * sum_stride);
    samples = thread.allocate(plane_count * plane_stride);
    transposed = thread.allocate(packs * kPackSize * kPackSize);
    bias_sums = thread.allocate(2 * plan.shape.out_channels);
    worker_size = worker.total, thread_size = thread.total;
    filters = all.allocate(plan.needs_target() * bins * filter_stride);
    workers = all.allocate(plan.worker_count * worker_size);
    threads = all.allocate(plan.worker_count * plan.threads_per_block * thread_size);
    size = all.total;
  }
};

class PassExecutor {
 public:
  explicit PassExecutor(const ConvolveParams& params)
      : params_(params),
        plan_(*params.plan),
        rows_(plan_.rows),
        columns_(plan_.columns),
        thread_count_(plan_.worker_count * plan_.threads_per_block),
        transform_(plan_),
        weight_index_(plan_),
        layout_(plan_),
        scratch_(layout_.size * sizeof(float)) {
    prefer_huge_pages(scratch_.as<float>(), layout_.size * sizeof(float));
  }

  void run() const {
    if (params_.target) {
      const int64_t filter_count = plan_.source_channels() * plan_.target_channels();
      parallel_for(thread_count_, ceil_div(filter_count, kWidth), [&](int64_t task, int thread) {
        transform_filters(plan_, weight_index_, params_.get_weight(0), task * kWidth,
                          get_samples(thread), scratch_.as<float>() + layout_.filters);
      });
    }
    for (int thread = 0; params_.grad_weight && thread < thread_count_; ++thread)
      std::fill_n(get_bias_sums(thread), plan_.shape.out_channels, 0.0);
    const int64_t pack_count = ceil_div(plan_.tile_count(), kWidth * plan_.groups_per_pack());
    parallel_for_ranges(plan_.worker_count, pack_count, [&](Span packs, int worker) {
      const int64_t block_count = ceil_div(packs.size(), plan_.packs_per_block);
      for (int64_t block = 0; block < block_count; ++block) {
        const Span range{packs.size() * block / block_count,
                         packs.size() * (block + 1) / block_count};
        run_block(range.shift_by(packs.begin), block == 0, worker);
      }
    });
    if (params_.grad_weight) write_parameter_gradients();
  }

 private:
  float* get_worker_memory(int worker) const {
    return scratch_.as<float>() + layout_.workers + worker * layout_.worker_size;
  }
  float* get_thread_memory(int thread) const {
    return scratch_.as<float>() + layout_.threads + thread * layout_.thread_size;
  }
  double* get_bias_sums(int thread) const {
    return reinterpret_cast<double*>(get_thread_memory(thread) + layout_.bias_sums);
  }
  Grid get_samples(int thread, int64_t plane_count = 1) const {
    return {get_thread_memory(thread) + layout_.samples, layout_.sample_pitch, kWidth,
            layout_.plane_stride, plane_count};
  }
  ZeroTracker get_zero_tracker(int worker, int64_t group) const {
    float* memory = get_worker_memory(worker) + layout_.zeros + group * layout_.zeros_size;
    return {plan_, reinterpret_cast<LaneBits*>(memory)};
  }

  // Calls body(samples, first channel) for consecutive ranges of channels.
  template <typename F>
  PYCSX_INLINE void for_each_range(int64_t channel_count, int thread, F&& body) const {
    for (int64_t c = 0; c < channel_count; c += layout_.plane_count)
      body(get_samples(thread, min_i64(layout_.plane_count, channel_count - c)), c);
  }

  // Calls body(grid, spectrum) for each phase of the stored channels in `samples`.
  template <typename F>
  PYCSX_INLINE void for_each_phase(const Grid& samples, const TensorAxis& rows,
                                   const TensorAxis& columns, const BlockSpectra& spectra,
                                   int64_t group, int64_t stored_channel, F&& body) const {
    float* data =
        plan_.is_fft ? spectra.at(0, group, 0) : spectra.at(0, group / 2, 0) + group % 2 * kWidth;
    data += stored_channel * rows.fold * columns.fold * kPackSize;
    for (int64_t r = 0; r < rows.fold; ++r) {
      for (int64_t j = 0; j < columns.fold; ++j, data += kPackSize) {
        body(Grid{samples.at(r, j), samples.row_stride * rows.fold, kWidth * columns.fold,
                  samples.plane_stride, samples.plane_count},
             TileSpectrum{data, spectra.bin_stride, kWidth, rows.fold * columns.fold * kPackSize});
      }
    }
  }

  void run_block(Span packs, bool is_first, int worker) const {
    float* memory = get_worker_memory(worker);
    const BlockSpectra source{memory + layout_.source, plan_.source_channels(),
                              layout_.source_stride};
    const BlockSpectra target{memory + layout_.target, plan_.target_channels(),
                              layout_.target_stride};
    const int64_t first_group = packs.begin * plan_.groups_per_pack(),
                  group_count = packs.size() * plan_.groups_per_pack();
    const int thread_count = plan_.threads_per_block;
    parallel_for(thread_count, group_count, [&](int64_t group, int thread) {
      read_group(first_group + group, group, source, target, worker, worker + thread);
    });
    parallel_for_ranges(thread_count, plan_.bins(), [&](Span bins, int thread) {
      if (params_.grad_weight) {
        const bool is_swapped = !layout_.are_sources_in_lanes;
        (plan_.is_fft
             ? correlate_bins<true>
             : correlate_bins<false>)(is_swapped ? source : target, is_swapped ? target : source,
                                      bins, packs.size(), is_swapped, is_first,
                                      get_thread_memory(worker + thread) + layout_.transposed,
                                      memory + layout_.sums, layout_.sum_stride);
      }
      if (params_.target) {
        (plan_.is_fft ? multiply_bins<true>
                      : multiply_bins<false>)(scratch_.as<float>() + layout_.filters,
                                              layout_.filter_stride, source, target, bins,
                                              packs.size());
      }
    });
    if (!params_.target) return;
    parallel_for(thread_count, group_count, [&](int64_t group, int thread) {
      write_group(first_group + group, group, target, worker, worker + thread);
    });
  }

  // Transforms a group's tiles of the source and, for the weight gradient, of x. `index` counts
  // groups in the tensor and `group` in the block.
  void read_group(int64_t index, int64_t group, const BlockSpectra& source,
                  const BlockSpectra& target, int worker, int thread) const {
    const Window source_window(plan_, true, index), target_window(plan_, false, index);
    const ZeroTracker zeros = get_zero_tracker(worker, group);
    zeros.reset();
    for_each_range(plan_.stored_source_channels(), thread, [&](const Grid& samples, int64_t c) {
      if (params_.out) {
        source_window.gather<true>(params_.source, params_.out, *params_.slopes[0], c, samples);
      } else {
        source_window.gather<false>(params_.source, nullptr, 1, c, samples);
      }
      if (params_.target) zeros.add_channels(samples, target_window);
      for (int64_t j = 0; params_.grad_weight && j < samples.plane_count; ++j)
        get_bias_sums(thread)[c + j] += sum_owned_samples(samples.plane(j), source_window);
      for_each_phase(samples, rows_.source, columns_.source, source, group, c,
                     [&](const Grid& grid, const TileSpectrum& spectrum) {
                       transform_.forward(grid, rows_.size, columns_.size, spectrum);
                     });
    });
    if (!params_.grad_weight) return;
    for_each_range(plan_.stored_target_channels(), thread, [&](const Grid& samples, int64_t c) {
      target_window.gather<false>(params_.x, nullptr, 1, c, samples);
      for_each_phase(samples, rows_.target, columns_.target, target, group, c,
                     [&](const Grid& grid, const TileSpectrum& spectrum) {
                       transform_.forward(grid, rows_.hop, columns_.hop, spectrum);
                     });
    });
  }

  // Sums the samples that no later tile covers.
  float sum_owned_samples(const Grid& samples, const Window& window) const {
    Floats total{};
    for (int64_t r = 0; r < rows_.size; ++r) {
      if (r == rows_.hop && !any(window.rows.is_last)) break;
      const Floats* row = reinterpret_cast<const Floats*>(samples.at(r, 0));
      Floats sums[2] = {}, tail{};
      int64_t j = 0;
      for (; j + 2 <= columns_.hop; j += 2) sums[0] += row[j], sums[1] += row[j + 1];
      if (j < columns_.hop) sums[0] += row[j++];
      for (; j < columns_.size; ++j) tail += row[j];
      const Floats sum = sums[0] + sums[1] + keep_lanes(tail, window.columns.is_last);
      total += r < rows_.hop ? sum : keep_lanes(sum, window.rows.is_last);
    }
    return sum_lanes(total);
  }

  void write_group(int64_t index, int64_t group, const BlockSpectra& target, int worker,
                   int thread) const {
    const Window window(plan_, false, index);
    const ZeroTracker zeros = get_zero_tracker(worker, group);
    for_each_range(plan_.stored_target_channels(), thread, [&](const Grid& samples, int64_t c) {
      for_each_phase(samples, rows_.target, columns_.target, target, group, c,
                     [&](const Grid& grid, const TileSpectrum& spectrum) {
                       transform_.inverse(spectrum, rows_.hop, columns_.hop, grid);
                       zeros.clear_outputs(grid);
                     });
      const float* bias = params_.get_bias(0);
      if (!params_.slopes[0]) {
        for (int64_t j = 0; j < samples.plane_count; ++j) {
          for (int64_t r = 0; r < rows_.hop; ++r)
            apply_tanh(samples.plane(j).at(r, 0), columns_.hop, bias ? bias[c + j] : 0);
        }
        return window.scatter(samples, nullptr, 1, c, params_.target);
      }
      window.scatter(samples, bias, plan_.shape.backward ? 1 : *params_.slopes[0], c,
                     params_.target);
    });
  }

  void write_parameter_gradients() const {
    for (int64_t c = 0; c < plan_.shape.out_channels; ++c) {
      double sum = 0;
      for (int thread = 0; thread < thread_count_; ++thread) sum += get_bias_sums(thread)[c];
      params_.grad_bias[c] = sum;
    }
    float* sums = get_worker_memory(0) + layout_.sums;
    parallel_for_ranges(plan_.worker_count, plan_.bins(), [&](Span bins, int) {
      for (int worker = 1; worker < plan_.worker_count; ++worker) {
        const float* partial = get_worker_memory(worker) + layout_.sums;
        for (int64_t j = bins.begin * layout_.sum_stride; j < bins.end * layout_.sum_stride;
             j += kWidth)
          store(sums + j, load(sums + j) + load(partial + j));
      }
    });
    const bool is_swapped = !layout_.are_sources_in_lanes;
    const int64_t row_count = is_swapped ? plan_.source_channels() : plan_.target_channels(),
                  column_count = is_swapped ? plan_.target_channels() : plan_.source_channels();
    const int64_t pack_count = ceil_div(column_count, layout_.channels_per_pack) * row_count;
    const float scale = transform_.get_normalization();
    parallel_for(thread_count_, pack_count, [&](int64_t pack, int thread) {
      const Grid samples = get_samples(thread);
      const int64_t row = pack % row_count, first = pack / row_count * layout_.channels_per_pack;
      const int64_t end = min_i64(column_count, first + layout_.channels_per_pack);
      for (int64_t column = first; column < end; ++column) {
        if (column % kWidth == 0) {
          transform_.inverse({sums + pack * kPackSize + column - first, layout_.sum_stride, kWidth},
                             rows_.taps, columns_.taps, samples);
        }
        const auto filter =
            is_swapped ? weight_index_.locate(row, column) : weight_index_.locate(column, row);
        const int64_t* offset = filter.taps;
        for (int64_t r = 0; r < rows_.taps; ++r) {
          const float* values = samples.at(r, 0) + column % kWidth;
          for (int64_t j = 0; j < columns_.taps; ++j, ++offset) {
            if (*offset >= 0)
              params_.grad_weight[filter.offset + *offset] = values[j * kWidth] * scale;
          }
        }
      }
    });
  }

  const ConvolveParams& params_;
  const ConvolvePlan& plan_;
  const TileAxis &rows_, &columns_;
  int thread_count_;
  TileTransform transform_;
  WeightIndex weight_index_;
  Layout layout_;
  Scratch scratch_;
};

}  // namespace

void convolve(const ConvolveParams& params, const LaunchContext&) {
  const ConvolvePlan& plan = *params.plan;
  prefer_huge_pages(params.target, plan.shape.batch * plan.stored_target_channels() *
                                       plan.rows.target.size * plan.columns.target.size *
                                       sizeof(float));
  PassExecutor(params).run();
}

}  // namespace pycsx
