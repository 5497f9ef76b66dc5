// Runs the forward and backward passes of a stack, tile by tile.
#include "conv_stack/cpu/channel_lanes.h"
#include "conv_stack/cpu/spectral.h"
#include "core/cpu/memory.h"

namespace pycsx {
namespace {

template <typename T>
class StackExecutor {
 public:
  StackExecutor(const ConvStackPlan<T>& plan, const ConvStackParams<T>& params)
      : plan_(plan),
        stack_(plan.stack),
        params_(params),
        scratch_((plan.shared_size + plan.worker_count * plan.worker_size) * sizeof(T)) {
    prefer_huge_pages(scratch_.as<T>(),
                      (plan.shared_size + plan.worker_count * plan.worker_size) * sizeof(T));
    prepare_filters();
  }

  void forward() const {
    if (plan_.has_channel_lanes) return forward_whole_batch();
    parallel_for_dynamic(plan_.worker_count, tile_count(), [&](int64_t index, int worker) {
      const Tile tile = get_tile(index, worker);
      const auto level = [&](int l) { return rows(tile, l, plan_.rows_offsets[l % 2]); };
      read_input(tile, level(0), plan_.threads_per_tile);
      for (int l = 0; l < stack_.depth; ++l) apply_layer(tile, l, level(l), level(l + 1));
      write_output(tile, level(stack_.depth), plan_.threads_per_tile);
    });
  }

  void backward() const {
    const bool needs_weight_grad = params_.grad_weight[0];
    // Neighboring tiles add to the same input gradients, so even and odd tiles run in separate
    // phases.
    const int phase_count = stack_.tiles_per_signal() > 1 && params_.grad_x ? 2 : 1;
    if (needs_weight_grad)
      run_workers(plan_.worker_count, [&](int worker) { clear_sums(memory(worker)); });
    for (int parity = 0; parity < phase_count; ++parity) {
      parallel_for_ranges(
          plan_.worker_count, (tile_count() + phase_count - 1 - parity) / phase_count,
          [&](Span range, int worker) {
            for (int64_t n = range.begin; n < range.end; ++n) {
              backward_tile(get_tile(n * phase_count + parity, worker), needs_weight_grad);
              const bool should_flush = (n - range.begin + 1) % kTilesPerFlush == 0;
              if (needs_weight_grad && (should_flush || n + 1 == range.end)) flush(memory(worker));
            }
          });
    }
    if (needs_weight_grad) write_gradients();
  }

 private:
  // Spectra are summed in T and flushed to the double sums at this interval to bound rounding
  // error.
  static constexpr int64_t kTilesPerFlush = 256;

  struct Tile {
    Span signals;
    int64_t index;
    T* memory;
  };

  T* memory(int worker) const {
    return scratch_.as<T>() + plan_.shared_size + worker * plan_.worker_size;
  }
  int64_t tile_count() const {
    return ceil_div(stack_.batch, plan_.lanes) * stack_.tiles_per_signal();
  }
  Tile get_tile(int64_t index, int worker) const {
    const int64_t tiles_per_signal = stack_.tiles_per_signal(),
                  first = index / tiles_per_signal * plan_.lanes;
    return {{first, min_i64(stack_.batch, first + plan_.lanes)},
            index % tiles_per_signal,
            memory(worker)};
  }
  Rows<T> rows(const Tile& tile, int level, int64_t offset) const {
    return {tile.memory + offset, stack_.channels(level), plan_.pitch,
            stack_.span(tile.index, level), plan_.lanes};
  }
  SpectralLayer<T> make_spectral_layer(int l, T* memory) const {
    return {plan_, l, scratch_.as<T>(), memory};
  }
  Filters<T> filters(int l) const {
    return Filters<T>::from_layer(stack_.layers[l], params_.weight[l], params_.bias[l]);
  }
  // A layer's weight gradient, then its bias gradient.
  double* sums(int l, T* memory) const {
    return reinterpret_cast<double*>(memory + stack_.layers[l].sums_offset);
  }

  void forward_whole_batch() const {
    const auto level = [&](int l) { return rows(get_tile(0, 0), l, plan_.rows_offsets[l % 2]); };
    const auto for_each_signal = [&](auto body) {
      parallel_for(plan_.threads_per_tile, stack_.batch, [&](int64_t s, int) { body(s); });
    };
    for_each_signal([&](int64_t s) { read_input(get_tile(s, 0), level(0).skip_signals(s), 1); });
    for (int l = 0; l < stack_.depth; ++l) {
      if (stack_.layers[l].is_spectral()) {
        ChannelLaneLayer<T>(plan_, l, filters(l), memory(0)).forward(level(l), level(l + 1));
        continue;
      }
      for (int64_t s = 0; s < stack_.batch; ++s) {
        convolve_direct(filters(l), level(l).skip_signals(s), level(l + 1).skip_signals(s),
                        plan_.threads_per_tile);
      }
    }
    for_each_signal(
        [&](int64_t s) { write_output(get_tile(s, 0), level(stack_.depth).skip_signals(s), 1); });
  }

  void prepare_filters() const {
    if (plan_.shared_size == 0) return;
    const int thread_count = plan_.worker_count * plan_.threads_per_tile;
    run_workers(thread_count, [&](int thread) {
      for (int l = 0; l < stack_.depth; ++l) {
        const Layer& layer = stack_.layers[l];
        if (!layer.is_spectral()) continue;
        const SpectralLayer<T> spectral_layer =
            make_spectral_layer(l, memory(thread / plan_.threads_per_tile));
        const Span tasks =
            get_worker_range(ceil_div(layer.filter_count(), kLanes<T>), thread, thread_count);
        for (int64_t task = tasks.begin; task < tasks.end; ++task) {
          spectral_layer.prepare_filters(params_.weight[l], task * kLanes<T>,
                                         thread % plan_.threads_per_tile);
        }
        const Span out_channels = get_worker_range(layer.out_channels, thread, thread_count);
        for (int64_t o = out_channels.begin; o < out_channels.end; ++o)
          spectral_layer.prepare_gain(params_.weight[l], o);
      }
    });
  }

  void read_input(const Tile& tile, const Rows<T>& in, int thread_count) const {
    const auto source =
        make_signal_view(params_.x, tile.signals, in.channels, stack_.length, stack_.fold);
    parallel_for(thread_count, in.channels / stack_.fold, [&](int64_t c, int) {
      const Normalization<T> normalization = get_normalization(params_.input_normalization, c);
      read_channel(source, c, normalization.offset, 1 / normalization.scale, in);
    });
  }

  void write_output(const Tile& tile, const Rows<T>& out, int thread_count) const {
    const auto destination =
        make_signal_view(params_.out, tile.signals, out.channels, stack_.length, stack_.unfold);
    parallel_for(thread_count, out.channels / stack_.unfold, [&](int64_t c, int) {
      const Normalization<T> normalization = get_normalization(params_.output_normalization, c);
      write_channel(out, c, normalization.offset, normalization.scale, destination);
    });
  }

  void apply_layer(const Tile& tile, int l, const Rows<T>& in, const Rows<T>& out) const {
    if (stack_.layers[l].is_spectral()) {
      make_spectral_layer(l, tile.memory).forward(filters(l), in, out);
    } else {
      convolve_direct(filters(l), in, out, plan_.threads_per_tile);
    }
  }

  void backward_tile(const Tile& tile, bool needs_weight_grad) const {
    const int depth = stack_.depth;
    // The last level aliases a gradient buffer, and is read before that buffer is written.
    const auto level = [&](int l) {
      return rows(tile, l,
                  l < depth ? stack_.layers[l].level_offset : plan_.rows_offsets[(l + 1) % 2]);
    };
    read_input(tile, level(0), plan_.threads_per_tile);
    for (int l = 0; l < depth; ++l) {
      const bool needs_output = l + 1 < depth || stack_.layers[l].slope != 1;
      if (needs_output) apply_layer(tile, l, level(l), level(l + 1));
    }

    Rows<T> grad = rows(tile, depth, plan_.rows_offsets[depth % 2]);
    const auto source = make_signal_view(params_.grad_out, tile.signals, grad.channels,
                                         stack_.length, stack_.unfold);
    parallel_for(plan_.threads_per_tile, grad.channels / stack_.unfold, [&](int64_t c, int) {
      read_channel(source, c, T(0), get_normalization(params_.output_normalization, c).scale, grad);
    });
    for (int l = depth - 1; l >= 0; --l) {
      const Layer& layer = stack_.layers[l];
      const Rows<T> grad_in = rows(tile, l, plan_.rows_offsets[l % 2]);
      const bool needs_input_grad = l > 0 || params_.grad_x;
      double* layer_sums = sums(l, tile.memory);
      backpropagate_activation(level(l + 1), layer.slope, grad,
                               needs_weight_grad ? layer_sums + layer.weight_count() : nullptr);
      if (layer.is_spectral()) {
        make_spectral_layer(l, tile.memory)
            .backward(level(l), grad, needs_weight_grad, needs_input_grad ? &grad_in : nullptr);
      } else {
        if (needs_weight_grad)
          correlate_direct(layer, level(l), grad, layer_sums, plan_.threads_per_tile);
        if (needs_input_grad)
          convolve_direct(filters(l).adjoint(), grad, grad_in, plan_.threads_per_tile);
      }
      grad = grad_in;
    }
    if (params_.grad_x) write_input_gradient(tile, grad);
  }

  // Converts the gradient of a layer's output to that of its pre-activation, and adds each
  // channel's sum to `bias_sums` unless it is null.
  void backpropagate_activation(const Rows<T>& out, T slope, const Rows<T>& grad,
                                double* bias_sums) const {
    parallel_for(plan_.threads_per_tile, grad.channels, [&](int64_t c, int) {
      T* row = grad.row(c);
      const T* activations = out.row(c);
      const int64_t count = grad.elements();
      store(row + count, Vec<T>{});
      // Sum each chunk in T, and the chunks in double.
      constexpr int64_t kChunkSize = 64 * kLanes<T>;
      for (int64_t first = 0; first < count; first += kChunkSize) {
        Vec<T> total{};
        for (int64_t offset = first; offset < min_i64(count, first + kChunkSize);
             offset += kLanes<T>) {
          Vec<T> value = load(row + offset);
          if (slope != 1)
            store(row + offset, value = load(activations + offset) > 0 ? value : value * slope);
          total += value;
        }
        if (bias_sums) bias_sums[c] += sum_lanes(total);
      }
    });
  }

  void write_input_gradient(const Tile& tile, const Rows<T>& grad) const {
    const auto destination =
        make_signal_view(params_.grad_x, tile.signals, grad.channels, stack_.length, stack_.fold);
    parallel_for(plan_.threads_per_tile, grad.channels / stack_.fold, [&](int64_t c, int) {
      const T factor = 1 / get_normalization(params_.input_normalization, c).scale;
      if (stack_.tiles_per_signal() == 1) return write_channel(grad, c, T(0), factor, destination);
      for (int64_t phase = 0; phase < destination.fold; ++phase) {
        const T* row = grad.row(c * destination.fold + phase);
        T* target = destination.first + c * destination.samples +
                    grad.span.begin * destination.fold + phase;
        for (int64_t t = 0; t < grad.span.size(); ++t)
          target[t * destination.fold] += row[t] * factor;
      }
    });
  }

  void clear_sums(T* memory) const {
    for (int l = 0; l < stack_.depth; ++l) {
      const Layer& layer = stack_.layers[l];
      std::fill_n(sums(l, memory), layer.weight_count() + layer.out_channels, 0.0);
      if (layer.is_spectral()) {
        std::fill_n(memory + layer.spectral_sums_offset, SpectralSums<T>::size(layer), T(0));
      }
    }
  }

  void flush(T* memory) const {
    for (int l = 0; l < stack_.depth; ++l) {
      if (stack_.layers[l].is_spectral()) make_spectral_layer(l, memory).flush(sums(l, memory));
    }
  }

  void write_gradients() const {
    for (int l = 0; l < stack_.depth; ++l) {
      const Layer& layer = stack_.layers[l];
      double* total = sums(l, memory(0));
      for (int worker = 1; worker < plan_.worker_count; ++worker) {
        const double* partial = sums(l, memory(worker));
        for (int64_t j = 0; j < layer.weight_count() + layer.out_channels; ++j)
          total[j] += partial[j];
      }
      std::copy_n(total, layer.weight_count(), params_.grad_weight[l]);
      if (T* bias = params_.grad_bias[l])
        std::copy_n(total + layer.weight_count(), layer.out_channels, bias);
    }
  }

  const ConvStackPlan<T>& plan_;
  const Stack& stack_;
  const ConvStackParams<T>& params_;
  Scratch scratch_;
};

}  // namespace

template <typename T>
void conv_stack(const ConvStackPlan<T>& plan, const ConvStackParams<T>& params,
                const LaunchContext&) {
  const Stack& stack = plan.stack;
  const int64_t row_bytes = stack.batch * stack.length * sizeof(T);
  prefer_huge_pages(params.out, row_bytes * stack.channels(stack.depth));
  prefer_huge_pages(params.grad_x, row_bytes * stack.channels(0));
  const StackExecutor<T> executor(plan, params);
  params.grad_out ? executor.backward() : executor.forward();
}

template void conv_stack(const ConvStackPlan<float>&, const ConvStackParams<float>&,
                         const LaunchContext&);
template void conv_stack(const ConvStackPlan<double>&, const ConvStackParams<double>&,
                         const LaunchContext&);

}  // namespace pycsx
