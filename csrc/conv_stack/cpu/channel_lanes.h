// One layer's forward pass in the frequency domain, with one channel per lane.
//
// With few signals and many long filters, storing the filters' spectra and reading them back takes
// longer than using them. Here the whole batch is transformed first. Then a thread takes kLanes
// output channels, and multiplies by each chunk of their filters as soon as it is transformed.
#pragma once

#include "conv_stack/cpu/direct.h"
#include "conv_stack/cpu/fft.h"

namespace pycsx {

// The sizes of a layer's arrays, in elements. A block is one transform of one signal.
template <typename T>
struct ChannelLayout {
  static constexpr int64_t kPointSize = 2 * kLanes<T>, kLine = 64 / sizeof(T);
  int64_t block_count, in_vectors, out_vectors;
  int64_t chunk_vectors, chunk_count;  // of input channels
  // Per bin: [block][vector of the chunk], [block] and [channel of the chunk].
  int64_t input_stride, sum_stride, filter_stride;
  int64_t peaks_offset, shared_size, thread_size;

  ChannelLayout(const Stack& stack, const Layer& layer)
      : block_count(stack.batch * ceil_div(stack.length, layer.hop)),
        in_vectors(ceil_div(layer.in_channels, kLanes<T>)),
        out_vectors(ceil_div(layer.out_channels, kLanes<T>)) {
    // Each chunk reads and writes all sums, so with more blocks it may fill the L2 cache.
    const int64_t chunk_bytes = min_i64(320 << 10, block_count * (32 << 10));
    const int64_t vector_bytes = layer.fft.samples() * kLanes<T> * kVectorBytes;
    chunk_count = ceil_div(in_vectors, max_i64(1, chunk_bytes / vector_bytes));
    chunk_vectors = ceil_div(in_vectors, chunk_count);
    // An odd number of cache lines, so that the bins map to different cache sets.
    const auto pad = [](int64_t points) {
      return (ceil_div(points * kPointSize, kLine) | 1) * kLine;
    };
    input_stride = pad(block_count * chunk_vectors), sum_stride = pad(block_count);
    filter_stride = pad(chunk_vectors * kLanes<T>);
    peaks_offset = chunk_count * layer.fft.bins * input_stride;
    shared_size = peaks_offset + block_count * in_vectors;
    thread_size =
        layer.fft.bins * (sum_stride + filter_stride + 2 * kPointSize) + kLanes<T> * kLanes<T>;
  }
};

template <typename T>
class ChannelLaneLayer {
  static constexpr int kWidth = kLanes<T>, kPointSize = 2 * kWidth;
  using Point = Complex<Vec<T>>;

 public:
  ChannelLaneLayer(const ConvStackPlan<T>& plan, int index, const Filters<T>& filters, T* memory)
      : plan_(plan),
        layer_(plan.stack.layers[index]),
        layout_(plan.stack, layer_),
        blocks_per_signal_(layout_.block_count / plan.stack.batch),
        filters_(filters),
        memory_(memory),
        inputs_(memory + plan.spectra_offsets[0]) {}

  // `in` and `out` are the first signal's rows.
  void forward(const Rows<T>& in, const Rows<T>& out) const {
    for (int64_t signal = 0; signal < plan_.stack.batch; ++signal)
      pad_for_blocks(in.skip_signals(signal), layer_.taps);
    parallel_for(plan_.threads_per_tile, layout_.block_count * layout_.in_vectors,
                 [&](int64_t task, int thread) { transform_input(in, task, thread); });
    parallel_for(plan_.threads_per_tile, layout_.out_vectors, [&](int64_t v, int thread) {
      Vec<T> magnitudes{}, squares{};
      for (int64_t chunk = 0; chunk < layout_.chunk_count; ++chunk) {
        const int64_t size = layout_.chunk_vectors * kWidth;
        const Span channels =
            Span{chunk * size, (chunk + 1) * size}.intersect({0, layer_.in_channels});
        for (int64_t i = channels.begin; i < channels.end; ++i)
          transform_filters(v * kWidth, i, i - channels.begin, thread, magnitudes, squares);
        multiply_chunk(chunk, channels.size(), thread);
      }
      for (int64_t signal = 0; signal < plan_.stack.batch; ++signal) {
        write_signal(in.skip_signals(signal), out.skip_signals(signal), signal, v * kWidth, thread,
                     magnitudes, squares);
      }
    });
  }

 private:
  // A thread's memory holds the sums, the filters' spectra, the FFT's points and the samples.
  T* get_sums(int thread) const {
    return memory_ + plan_.thread_scratch_offset + thread * plan_.thread_scratch_size;
  }
  T* get_filters(int thread) const {
    return get_sums(thread) + layer_.fft.bins * layout_.sum_stride;
  }
  T* get_points(int thread) const {
    return get_filters(thread) + layer_.fft.bins * layout_.filter_stride;
  }
  T* get_samples(int thread) const { return get_points(thread) + layer_.fft.bins * kPointSize; }
  T* get_inputs(int64_t chunk) const {
    return inputs_ + chunk * layer_.fft.bins * layout_.input_stride;
  }
  LaneFft<T> get_fft(int thread) const {
    return {layer_.fft, plan_.twiddles.data() + layer_.twiddles_offset,
            reinterpret_cast<Point*>(get_points(thread))};
  }
  static Spectrum<T> make_spectrum(T* data, int64_t bin_stride) {
    return {data, kLastRadix * bin_stride, bin_stride, kWidth};
  }

  // Transforms kWidth channels of one block. Lanes past the last channel repeat it.
  void transform_input(const Rows<T>& in, int64_t task, int thread) const {
    const int64_t block = task / layout_.in_vectors, v = task % layout_.in_vectors;
    const Rows<T> rows = in.skip_signals(block / blocks_per_signal_);
    const int64_t start = block % blocks_per_signal_ * layer_.hop - layer_.left_padding;
    const Span covered = Span{start, start + layer_.fft.samples()}.intersect(rows.span);
    T* samples = get_samples(thread);
    const T scale = T(1) / layer_.fft.bins;  // normalizes the inverse transform
    for (int64_t j = 0; j < covered.size(); j += kWidth) {
      transpose_square<T>(
          [&](int lane) PYCSX_LAMBDA {
            const T* row = rows.row(min_i64(v * kWidth + lane, rows.channels - 1));
            return load(row + covered.begin + j) * scale;
          },
          [&](int k, Vec<T> value) PYCSX_LAMBDA { store(samples + (j + k) * kWidth, value); });
    }
    T* spectrum = get_inputs(v / layout_.chunk_vectors) +
                  (block * layout_.chunk_vectors + v % layout_.chunk_vectors) * kPointSize;
    const Vec<T> peak = get_fft(thread).forward({samples, covered.shift_by(-start)},
                                                make_spectrum(spectrum, layout_.input_stride));
    inputs_[layout_.peaks_offset + task] = max_lanes(peak) * layer_.fft.bins;
  }

  // Transforms the filters from input channel i to the kWidth output channels from `first`, and
  // adds to the sums of compute_rounding_gain. The last square of taps overlaps the one before it.
  __attribute__((noinline)) void transform_filters(int64_t first, int64_t i, int64_t index,
                                                   int thread, Vec<T>& magnitudes,
                                                   Vec<T>& squares) const {
    const T* rows[kWidth];
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t o = min_i64(first + lane, layer_.out_channels - 1);
      rows[lane] = filters_.weight + o * filters_.out_stride + i * filters_.in_stride;
    }
    T* samples = get_samples(thread);
    const int64_t taps = layer_.taps, next_filter = filters_.in_stride;
    Vec<T> magnitude_sums[2] = {}, square_sums[2] = {};
    for (int64_t next = 0; next < taps; next += kWidth) {
      const int64_t j = min_i64(next, taps - kWidth);
      transpose_square<T>(
          [&](int lane) PYCSX_LAMBDA {
            __builtin_prefetch(rows[lane] + j + next_filter, 0, 2);
            return load(rows[lane] + j);
          },
          [&](int k, Vec<T> value) PYCSX_LAMBDA {
            store(samples + (j + k) * kWidth, value);
            magnitude_sums[k % 2] += absolute(value), square_sums[k % 2] += value * value;
          });
    }
    magnitudes += magnitude_sums[0] + magnitude_sums[1], squares += square_sums[0] + square_sums[1];
    get_fft(thread).forward(
        {samples, {0, taps}},
        make_spectrum(get_filters(thread) + index * kPointSize, layout_.filter_stride));
  }

  __attribute__((noinline)) void multiply_chunk(int64_t chunk, int64_t depth, int thread) const {
    const ChannelLayout<T> layout = layout_;
    const T *inputs = get_inputs(chunk), *filters = get_filters(thread);
    T* sums = get_sums(thread);
    for (int64_t bin = layer_.fft.bins; bin > 0; --bin, inputs += layout.input_stride,
                 filters += layout.filter_stride, sums += layout.sum_stride) {
      const int64_t stride = layout.chunk_vectors * kPointSize;
      const auto multiply = [&](auto count, int64_t block) PYCSX_LAMBDA {
        constexpr int kCount = count;
        Point* out = reinterpret_cast<Point*>(sums) + block;
        Point products[kCount] = {};
        const Point* filter = reinterpret_cast<const Point*>(filters);
        const T* x = inputs + block * stride;
        for (int64_t remaining = depth; remaining > 0; remaining -= kWidth, x += kPointSize) {
          for (int64_t i = 0; i < min_i64(kWidth, remaining); ++i, ++filter) {
            const Point gain{keep_in_register(filter->re), keep_in_register(filter->im)};
            PYCSX_UNROLL
            for (int b = 0; b < kCount; ++b) {
              const Point value{keep_in_register(splat(x[b * stride + i])),
                                keep_in_register(splat(x[b * stride + i + kWidth]))};
              products[b] = multiply_add<true>(products[b], value, gain);
            }
          }
        }
        PYCSX_UNROLL
        for (int b = 0; b < kCount; ++b) out[b] = chunk ? out[b] + products[b] : products[b];
      };
      // Small remainders have too few independent sums, so the blocks are split evenly.
      for (int64_t block = 0; block < layout.block_count;) {
        const int64_t remaining = layout.block_count - block;
        const int64_t count = remaining > 10 ? 6 : remaining > 6 ? remaining / 2 : remaining;
        dispatch_count<6>(count, [&](auto constant) PYCSX_LAMBDA { multiply(constant, block); });
        block += count;
      }
    }
  }

  void write_signal(const Rows<T>& in, const Rows<T>& out, int64_t signal, int64_t first,
                    int thread, Vec<T> magnitudes, Vec<T> squares) const {
    const int64_t lane_count = min_i64(kWidth, out.channels - first);
    const Vec<T> bias =
        filters_.bias ? load_masked(filters_.bias, first, {0, out.channels}) : Vec<T>{};
    T* samples = get_samples(thread);
    for (int64_t block = 0; block < blocks_per_signal_; ++block) {
      const int64_t start = block * layer_.hop, count = min_i64(layer_.hop, out.span.end - start);
      T* sums = get_sums(thread) + (signal * blocks_per_signal_ + block) * kPointSize;
      get_fft(thread).inverse(make_spectrum(sums, layout_.sum_stride), {samples, {0, count}});
      for (int64_t j = 0; j < count; j += kWidth) {
        transpose_square<T>([&](int k)
                                PYCSX_LAMBDA { return load(samples + (j + k) * kWidth) + bias; },
                            [&](int lane, Vec<T> value) PYCSX_LAMBDA {
                              if (lane < lane_count)
                                store(out.row(first + lane) + start + j, value);
                            });
      }
    }
    const int64_t peak_count = blocks_per_signal_ * layout_.in_vectors;
    const T* peaks = inputs_ + layout_.peaks_offset + signal * peak_count;
    const T peak = *std::max_element(peaks, peaks + peak_count);
    for (int lane = 0; lane < lane_count; ++lane) {
      const T bound = peak * compute_rounding_gain<T>(magnitudes[lane], squares[lane]);
      recompute_small_outputs(filters_, in, out, first + lane, {0, out.vectors()},
                              splat(bound > std::fabs(bias[lane]) ? bound : 0));
    }
  }

  const ConvStackPlan<T>& plan_;
  const Layer& layer_;
  const ChannelLayout<T> layout_;
  const int64_t blocks_per_signal_;
  const Filters<T> filters_;
  T *memory_, *inputs_;
};

}  // namespace pycsx
