// Runs a chain region by region.
#include "conv_chain/layer.h"
#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"

namespace pycsx {
namespace {

class ChainExecutor {
 public:
  ChainExecutor(const ChainParams& params, const ChainPlan& plan)
      : params_(params), plan_(plan), buffer_size_(get_buffer_size(plan)) {}

  void run() {
    const Scratch scratch(assign_offsets() * sizeof(float));
    memory_ = scratch.as<float>();
    for (size_t l = 0; l < plan_.layers.size(); ++l) {
      const LayerLayout layout(plan_.layers[l]);
      float* filters = memory_ + filter_offsets_[l];
      layers_.push_back({plan_.layers[l], layout, plan_.backward, filters,
                         filters + layout.bins * layout.filter_stride,
                         plan_.backward ? 1 : params_.slopes[l]});
    }
    if (params_.target) run_workers(plan_.worker_count, [&](int worker) { prepare(worker); });
    const auto run_task = [&](int64_t index, int worker) { run_region(index, get_memory(worker)); };
    if (!params_.grad_weight)
      return parallel_for_dynamic(plan_.worker_count, plan_.region_count(), run_task);
    parallel_for_ranges(plan_.worker_count, plan_.region_count(), [&](Span range, int worker) {
      std::fill_n(get_memory(worker) + sums_offset_, sum_count_, 0.f);
      std::fill_n(get_bias_sums(get_memory(worker)), layers_[0].layout.in_pitch, 0.0);
      for (int64_t index = range.begin; index < range.end; ++index) run_task(index, worker);
    });
    write_parameter_gradients();
  }

 private:
  // Returns the size of the scratch memory, in floats.
  int64_t assign_offsets() {
    OffsetAllocator shared{kCacheLineFloats}, worker{kCacheLineFloats};
    int64_t max_pitch = 0, spectra_size = 0;
    for (const ChainLayer& layer : plan_.layers) {
      const LayerLayout layout(layer);
      const int64_t block_size = get_block_size(plan_);
      filter_offsets_.push_back(
          shared.allocate(layout.bins * layout.filter_stride + layout.out_pitch));
      max_pitch = max_i64(max_pitch, max_i64(layout.in_pitch, layout.out_pitch));
      spectra_size =
          max_i64(spectra_size, layer.is_winograd
                                    ? layout.bins * (pad_stride(block_size * layout.in_pitch) +
                                                     pad_stride(block_size * layout.out_pitch))
                                    : 2 * layout.depth);
      if (plan_.needs_grad_parameters)
        sum_count_ = layout.bins * pad_stride(layer.out_channels * layout.in_pitch);
    }
    for (int64_t& offset : buffer_offsets_)
      offset = worker.allocate(buffer_size_.first * get_row_stride(max_pitch));
    spectra_offset_ = worker.allocate(spectra_size);
    sums_offset_ = worker.allocate(sum_count_), bias_sums_offset_ = worker.allocate(2 * max_pitch);
    shared_size_ = shared.total, worker_size_ = worker.total;
    return shared_size_ + plan_.worker_count * worker_size_;
  }

  float* get_memory(int worker) const { return memory_ + shared_size_ + worker * worker_size_; }
  double* get_bias_sums(float* memory) const {
    return reinterpret_cast<double*>(memory + bias_sums_offset_);
  }
  int64_t get_row_stride(int64_t pitch) const { return pad_stride(buffer_size_.second * pitch); }

  Planes get_planes(int64_t image, int64_t channels) const {
    if (plan_.are_rows_signals) return {0, channels, plan_.width, channels * plan_.width};
    const int64_t size = plan_.height * plan_.width;
    return {image * channels * size, channels, size, plan_.width};
  }

  void prepare(int worker) const {
    for (size_t l = 0; l < layers_.size(); ++l) {
      const Span vectors =
          get_worker_range(layers_[l].layout.out_pitch / kWidth, worker, plan_.worker_count);
      for (int64_t v = vectors.begin; v < vectors.end; ++v)
        layers_[l].prepare_filters(params_.get_weight(l), params_.get_bias(l), v * kWidth);
    }
  }

  // Returns the part of the input of layer `level` that `region` of the last output depends on.
  Rectangle get_area(Rectangle region, size_t level) const {
    const auto expand = [](Span span, const ChainAxis& axis, int64_t size) {
      return Span{span.begin, span.end + axis.taps - 1}
          .shift_by(-axis.padding_before)
          .intersect({0, size});
    };
    for (size_t l = level; l < layers_.size(); ++l) {
      region = {expand(region.rows, plan_.layers[l].rows, plan_.height),
                expand(region.columns, plan_.layers[l].columns, plan_.width)};
    }
    return region;
  }

  // Returns the buffer for the input of layer `level`, or for the last output.
  Pixels get_buffer(Rectangle region, size_t level, float* memory) const {
    memory += buffer_offsets_[level % 2];
    if (level == layers_.size()) {
      const int64_t pitch = layers_.back().layout.out_pitch;
      return {memory, region.rows.begin, region.columns.begin, pitch, get_row_stride(pitch)};
    }
    const ChainLayer& layer = plan_.layers[level];
    const Rectangle outputs = get_area(region, level + 1);
    const int64_t pitch = layers_[level].layout.in_pitch;
    return {memory, outputs.rows.begin - layer.rows.padding_before,
            outputs.columns.begin - layer.columns.padding_before, pitch, get_row_stride(pitch)};
  }

  void run_region(int64_t index, float* memory) const {
    const int64_t row_length = ceil_div(plan_.width, plan_.region_width);
    const int64_t image_size = row_length * ceil_div(plan_.height, plan_.region_height);
    const int64_t image = index / image_size, row = index % image_size / row_length;
    const auto get_span = [](int64_t position, int64_t length, int64_t size) {
      return Span{position * length, min_i64(size, (position + 1) * length)};
    };
    const Rectangle region{get_span(row, plan_.region_height, plan_.height),
                           get_span(index % row_length, plan_.region_width, plan_.width)};
    Pixels in = get_buffer(region, 0, memory);
    Rectangle inputs = get_area(region, 0);
    (params_.out ? read_pixels<true>
                 : read_pixels<false>)(params_.source, params_.out, params_.slopes[0].value_or(1),
                                       get_planes(image, plan_.layers[0].in_channels), inputs, in);
    const Planes target_planes = get_planes(image, plan_.layers.back().out_channels);
    for (size_t l = 0; l < layers_.size(); ++l) {
      const LayerExecutor& executor = layers_[l];
      const ChainLayer& layer = executor.layer;
      const Pixels out = get_buffer(region, l + 1, memory);
      const Rectangle outputs = get_area(region, l + 1);
      const int64_t row_count = round_up(outputs.rows.size(), executor.layout.hop[0]);
      const int64_t column_count = round_up(outputs.columns.size(), executor.layout.hop[1]);
      in.clear_outside(inputs, row_count + layer.rows.taps - 1,
                       column_count + layer.columns.taps - 1);
      if (params_.grad_weight) {
        // Each tile of x is transformed before its gradient overwrites it.
        read_pixels<false>(params_.x, nullptr, 1, target_planes, region, out);
        out.clear_outside(region, row_count, column_count);
        add_bias_gradient(in, region, get_bias_sums(memory));
      }
      if (layer.is_winograd) {
        dispatch_tile(layer, [&](auto tile) {
          executor.run_winograd<decltype(tile)>(
              in, params_.target ? &out : nullptr, params_.grad_weight ? &out : nullptr, outputs,
              get_block_size(plan_), memory + spectra_offset_, memory + sums_offset_);
        });
      } else {
        executor.run_direct(in, out, outputs, reinterpret_cast<int64_t*>(memory + spectra_offset_));
      }
      in = out, inputs = outputs;
    }
    if (params_.target) write_pixels(in, region, target_planes, params_.target);
  }

  static void add_bias_gradient(const Pixels& grad, const Rectangle& region, double* sums) {
    constexpr int64_t kChunkSize = 64;  // pixels that are summed in float32
    for (int64_t row = region.rows.begin; row < region.rows.end; ++row) {
      for (int64_t first = region.columns.begin; first < region.columns.end; first += kChunkSize) {
        const float* end = grad.at(row, min_i64(first + kChunkSize, region.columns.end));
        for (int64_t c = 0; c < grad.pitch; c += kWidth) {
          Floats sum{};
          for (const float* pixel = grad.at(row, first); pixel < end; pixel += grad.pitch)
            sum += load(pixel + c);
          for (int lane = 0; lane < kWidth; ++lane) sums[c + lane] += sum[lane];
        }
      }
    }
  }

  void write_parameter_gradients() const {
    const LayerExecutor& executor = layers_[0];
    for (int64_t c = 0; c < executor.layer.in_channels; ++c) {
      double sum = 0;
      for (int worker = 0; worker < plan_.worker_count; ++worker)
        sum += get_bias_sums(get_memory(worker))[c];
      params_.grad_bias[c] = sum;
    }
    float* sums = get_memory(0) + sums_offset_;
    const int64_t pitch = executor.layout.in_pitch, stride = executor.get_sum_stride();
    parallel_for(plan_.worker_count, executor.layer.out_channels, [&](int64_t c, int) {
      for (int worker = 1; worker < plan_.worker_count; ++worker) {
        const float* partial = get_memory(worker) + sums_offset_;
        for (int64_t first = c * pitch; first < sum_count_; first += stride) {
          for (int64_t j = first; j < first + pitch; j += kWidth)
            store(sums + j, load(sums + j) + load(partial + j));
        }
      }
      dispatch_tile(executor.layer, [&](auto tile) {
        executor.write_weight_gradient<decltype(tile)>(sums, c, params_.grad_weight);
      });
    });
  }

  const ChainParams& params_;
  const ChainPlan& plan_;
  const std::pair<int64_t, int64_t> buffer_size_;
  std::vector<LayerExecutor> layers_;
  float* memory_;
  // Offsets and sizes are in floats. The filters are shared, and the other arrays are per worker.
  std::vector<int64_t> filter_offsets_;
  int64_t buffer_offsets_[2], spectra_offset_, sums_offset_, bias_sums_offset_;
  int64_t sum_count_ = 0, shared_size_, worker_size_;
};

}  // namespace

void conv_chain(const ChainParams& params, const LaunchContext&) {
  const ChainPlan& plan = *params.plan;
  prefer_huge_pages(params.target, plan.batch * plan.layers.back().out_channels * plan.height *
                                       plan.width * sizeof(float));
  ChainExecutor(params, plan).run();
}

}  // namespace pycsx
