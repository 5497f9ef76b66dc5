// One layer in the frequency domain: overlap-save forward, overlap-add backward.
//
// A pass transforms kLanes blocks of each channel. In a multi-signal tile they are the same range
// of each signal; in a single-signal tile they are consecutive ranges.
#pragma once

#include "conv_stack/cpu/direct.h"
#include "conv_stack/cpu/spectral_products.h"

namespace pycsx {

template <typename T>
class SpectralLayer {
  static constexpr int kWidth = kLanes<T>;
  using Point = Complex<Vec<T>>;

 public:
  SpectralLayer(const ConvStackPlan<T>& plan, int index, T* shared, T* worker)
      : plan_(plan),
        layer_(plan.stack.layers[index]),
        filters_{shared + layer_.filters_offset, FilterSpectra<T>::compute_pitch(layer_)},
        gains_(shared + layer_.gains_offset),
        worker_(worker) {}

  // Returns the elements of scratch space per thread: one peak vector, then either the FFT points
  // and a block of samples, or the transposed spectra.
  static int64_t thread_scratch_size(const Layer& layer, bool backward) {
    const int64_t transposed_size =
        backward ? (layer.in_channels + layer.out_channels) * 2 * kWidth : 0;
    return (1 + max_i64(2 * layer.fft.samples(), transposed_size)) * kWidth;
  }

  // Transforms kLanes filters, scaled by 1 / bins to normalize the inverse transform.
  void prepare_filters(const T* weight, int64_t first_filter, int thread) const {
    const T scale = T(1) / layer_.fft.bins;
    int64_t offsets[kWidth];
    const int filter_count = compute_filter_offsets(first_filter, offsets);
    const Block<T> taps{samples(thread), {0, layer_.taps}};
    gather(taps, [&](int lane, int64_t k) PYCSX_LAMBDA {
      return lane < filter_count ? load_masked(weight + offsets[lane], k, taps.valid) * scale
                                 : Vec<T>{};
    });
    fft(thread).forward(taps, filters_.lanes(first_filter));
  }

  void prepare_gain(const T* weight, int64_t o) const {
    const int64_t count = layer_.in_channels * layer_.stored_taps;
    Vec<T> magnitudes{}, squares{};
    for (int64_t offset = 0; offset < count; offset += kWidth) {
      const Vec<T> w = load_masked(weight + o * count, offset, {0, count});
      magnitudes += absolute(w), squares += w * w;
    }
    gains_[o] = compute_rounding_gain(sum_lanes(magnitudes), sum_lanes(squares));
  }

  void forward(const Filters<T>& filters, const Rows<T>& in, const Rows<T>& out) const {
    // If all outputs fit in one register block, they can overwrite the inputs.
    const bool in_place = layer_.out_channels <= kSpectralBlockChannels &&
                          __builtin_popcount(layer_.out_channels) == 1;
    const Spectra<T> source = spectra(
        0, in_place ? max_i64(layer_.in_channels, layer_.out_channels) : layer_.in_channels);
    const Spectra<T> destination = in_place ? source : spectra(1, layer_.out_channels);
    for (int64_t start = out.span.begin; start < out.span.end; start += pass_length()) {
      const Vec<T> peak =
          transform_blocks(in, start - layer_.left_padding, layer_.fft.samples(), source);
      multiply_spectra<false>(layer_, filters_, source, destination, plan_.threads_per_tile);

      const auto bias = [&](int64_t o) { return filters.get_bias(o); };
      const auto may_need_recompute = [&](int64_t o) {
        return any(peak * gains_[o] > std::fabs(bias(o)));
      };
      bool is_padded = false;
      for (int64_t o = 0; o < layer_.out_channels && !is_padded; ++o) {
        if ((is_padded = may_need_recompute(o))) pad_for_blocks(in, layer_.taps);
      }
      parallel_for(plan_.threads_per_tile, layer_.out_channels, [&](int64_t o, int thread) {
        const bool needs_recompute = is_padded && may_need_recompute(o);
        if (needs_recompute && out.lanes > 1) {
          // Usually no output is below the error bound, and one inverse transform suffices.
          const Block<T> block = get_block(out, o, start, layer_.hop);
          const Vec<T> minimum =
              fft(thread, destination, o + 1, out, o)
                  .inverse(destination.channel(o), block, bias(o), filters.slope, true);
          if (!any(minimum < peak * gains_[o])) return;
        }
        inverse_transform_blocks(destination, out, o, start, bias(o),
                                 needs_recompute ? 1 : filters.slope, thread);
        if (!needs_recompute) return;
        const int64_t first = (start - out.span.begin) * out.lanes / kWidth;
        recompute_small_outputs(filters, in, out, o,
                                {first, min_i64(out.vectors(), first + layer_.hop)},
                                peak * gains_[o]);
      });
    }
  }

  // Adds to the weight gradient's spectra if `needs_weight_grad`, and fills `grad_in` unless it is
  // null.
  void backward(const Rows<T>& in, const Rows<T>& grad, bool needs_weight_grad,
                const Rows<T>* grad_in) const {
    const Spectra<T> inputs = spectra(0, layer_.in_channels),
                     grads = spectra(1, layer_.out_channels);
    for (int64_t i = 0; grad_in && i < layer_.in_channels; ++i) {
      std::fill_n(grad_in->row(i), grad_in->elements(), T(0));
    }
    for (int64_t start = grad.span.begin; start < grad.span.end; start += pass_length()) {
      transform_blocks(grad, start, layer_.hop, grads);
      if (needs_weight_grad) {
        transform_blocks(in, start - layer_.left_padding, layer_.fft.samples(), inputs);
        parallel_for(plan_.threads_per_tile, SpectralSums<T>::chunk_count(layer_),
                     [&](int64_t chunk, int thread) {
                       correlate_spectra(layer_, inputs, grads, chunk, points(thread),
                                         spectral_sums());
                     });
      }
      if (!grad_in) continue;
      multiply_spectra<true>(layer_, filters_, grads, inputs, plan_.threads_per_tile);
      parallel_for(plan_.threads_per_tile, layer_.in_channels, [&](int64_t i, int thread) {
        overlap_add(inputs.channel(i), *grad_in, i, start - layer_.left_padding, thread);
      });
    }
  }

  // Inverse-transforms the accumulated spectra, adds them to `sums` and clears them.
  void flush(double* sums) const {
    const int64_t filter_count = layer_.filter_count(), bins = layer_.fft.bins;
    parallel_for(
        plan_.threads_per_tile, ceil_div(filter_count, kWidth), [&](int64_t task, int thread) {
          int64_t offsets[kWidth];
          const int count = compute_filter_offsets(task * kWidth, offsets);
          const Spectrum<T> spectrum = Spectra<T>{samples(thread), 1}.channel(0);
          for (int64_t bin = 0; bin < bins; bin += kWidth) {
            Point* chunk = spectral_sums().data + bin / kWidth * filter_count + task * kWidth;
            for (int component = 0; component < 2; ++component) {
              transpose_square<T>(
                  [&](int lane) PYCSX_LAMBDA {
                    if (lane >= count) return Vec<T>{};
                    return std::exchange(component ? chunk[lane].im : chunk[lane].re, Vec<T>{});
                  },
                  [&](int j, Vec<T> value) PYCSX_LAMBDA {
                    if (bin + j < bins) store(spectrum.bin(bin + j) + component * kWidth, value);
                  });
            }
          }
          const Block<T> taps{samples(thread), {0, layer_.taps}};
          fft(thread).inverse(spectrum, taps);
          const double scale = 1.0 / bins;
          for (int lane = 0; lane < count; ++lane) {
            for (int64_t k = 0; k < layer_.taps; ++k) {
              sums[offsets[lane] + k] += taps.sample(k)[lane] * scale;
            }
          }
        });
  }

 private:
  int64_t pass_length() const { return layer_.hop * (kWidth / plan_.lanes); }
  T* get_peak(int thread) const {
    return worker_ + plan_.thread_scratch_offset + thread * plan_.thread_scratch_size;
  }
  Point* points(int thread) const { return reinterpret_cast<Point*>(get_peak(thread) + kWidth); }
  T* samples(int thread) const { return reinterpret_cast<T*>(points(thread) + layer_.fft.bins); }
  LaneFft<T> fft(int thread) const {
    return {layer_.fft, plan_.twiddles.data() + layer_.twiddles_offset, points(thread)};
  }
  // Returns a transform that prefetches one channel of `spectra` and of `rows` if they exceed the
  // L2 cache.
  LaneFft<T> fft(int thread, const Spectra<T>& spectra, int64_t spectra_channel,
                 const Rows<T>& rows, int64_t rows_channel) const {
    LaneFft<T> transform = fft(thread);
    const int64_t channels = layer_.in_channels + layer_.out_channels,
                  group_count = layer_.fft.bins / kLastRadix;
    if (rows.lanes == 1 || Spectra<T>::size(layer_.fft, channels) * sizeof(T) < (256 << 10))
      return transform;
    constexpr int64_t kLength = Spectra<T>::kChannelStride;
    const Spectrum<T> spectrum = spectra.channel(spectra_channel);
    transform.prefetches[0] = {spectrum.data, group_count, kLength, spectrum.group_stride};
    transform.prefetches[1] = {rows.row(rows_channel),
                               min_i64(group_count, rows.elements() / kLength), kLength, kLength};
    return transform;
  }
  Spectra<T> spectra(int index, int64_t channels) const {
    return {worker_ + plan_.spectra_offsets[index], channels};
  }
  SpectralSums<T> spectral_sums() const {
    return {reinterpret_cast<Point*>(worker_ + layer_.spectral_sums_offset)};
  }

  // Writes the weight-array offsets of up to kLanes filters and returns their count.
  int compute_filter_offsets(int64_t first_filter, int64_t* offsets) const {
    const int count = min_i64(kWidth, layer_.filter_count() - first_filter);
    int64_t i = first_filter / layer_.out_channels, o = first_filter % layer_.out_channels;
    for (int lane = 0; lane < count; ++lane) {
      offsets[lane] = (o * layer_.in_channels + i) * layer_.stored_taps + layer_.first_tap;
      if (++o == layer_.out_channels) o = 0, ++i;
    }
    return count;
  }

  // Fills `block` from read(lane, j), which returns that lane's samples starting at j.
  template <typename Read>
  static PYCSX_INLINE void gather(Block<T> block, Read&& read) {
    for (int64_t j = 0; j < block.valid.end; j += kWidth) {
      transpose_square<T>([&](int lane) PYCSX_LAMBDA { return read(lane, j); },
                          [&](int k, Vec<T> value)
                              PYCSX_LAMBDA { store(block.sample(j + k), value); });
    }
  }

  // Calls write(row, offset, limits, vector) with each lane's samples and their offset in a
  // single-signal row.
  template <typename Write>
  PYCSX_INLINE void scatter(Block<T> block, const Rows<T>& rows, int64_t c, int64_t start,
                            Write&& write) const {
    T* row = rows.row(c);
    const int64_t origin = start - rows.span.begin, hop = layer_.hop, count = block.valid.end;
    const int64_t size = rows.span.size();
    for (int64_t j = 0; j < count; j += kWidth) {
      transpose_square<T>([&](int k) PYCSX_LAMBDA { return load(block.sample(j + k)); },
                          [&](int lane, Vec<T> value) PYCSX_LAMBDA {
                            const int64_t offset = origin + lane * hop;
                            write(row, offset + j, Span{0, min_i64(size, offset + count)}, value);
                          });
    }
  }

  // Returns the part of a multi-signal row in [start, start + count).
  static Block<T> get_block(const Rows<T>& rows, int64_t c, int64_t start, int64_t count) {
    const Span covered = Span{start, start + count}.intersect(rows.span);
    return {rows.row(c) + (covered.begin - rows.span.begin) * kWidth, covered.shift_by(-start)};
  }

  // Transforms `count` samples of each block and channel. Returns each signal's maximum magnitude.
  Vec<T> transform_blocks(const Rows<T>& rows, int64_t start, int64_t count,
                          Spectra<T> destination) const {
    for (int thread = 0; thread < plan_.threads_per_tile; ++thread)
      store(get_peak(thread), Vec<T>{});
    parallel_for(plan_.threads_per_tile, rows.channels, [&](int64_t c, int thread) {
      Block<T> block{samples(thread), {0, count}};
      if (rows.lanes == 1) {
        const T* row = rows.row(c);
        const int64_t origin = start - rows.span.begin, hop = layer_.hop, size = rows.span.size();
        gather(block, [&](int lane, int64_t j) PYCSX_LAMBDA {
          return load_masked(row, origin + lane * hop + j, {0, size});
        });
      } else {
        block = get_block(rows, c, start, count);
      }
      const Vec<T> peak =
          fft(thread, destination, c, rows, c + 1).forward(block, destination.channel(c));
      store(get_peak(thread), maximum(load(get_peak(thread)), peak));
    });
    Vec<T> peak{};
    for (int thread = 0; thread < plan_.threads_per_tile; ++thread)
      peak = maximum(peak, load(get_peak(thread)));
    return rows.lanes == 1 ? splat(max_lanes(peak)) : peak;
  }

  void inverse_transform_blocks(const Spectra<T>& source, const Rows<T>& out, int64_t o,
                                int64_t start, T bias, T slope, int thread) const {
    if (out.lanes > 1) {
      fft(thread, source, o + 1, out, o)
          .inverse(source.channel(o), get_block(out, o, start, layer_.hop), bias, slope);
      return;
    }
    const Block<T> block{samples(thread), {0, layer_.hop}};
    fft(thread).inverse(source.channel(o), block, bias, slope);
    scatter(block, out, o, start,
            [](T* row, int64_t offset, Span limits, Vec<T> value)
                PYCSX_LAMBDA { store_masked(row, offset, limits, value); });
  }

  void overlap_add(const Spectrum<T>& source, const Rows<T>& destination, int64_t i, int64_t start,
                   int thread) const {
    const int64_t count = min_i64(layer_.fft.samples(), layer_.hop + layer_.taps - 1);
    if (destination.lanes > 1) {
      const Block<T> target = get_block(destination, i, start, count),
                     block{samples(thread), target.valid};
      fft(thread).inverse(source, block);
      for (int64_t j = block.valid.begin; j < block.valid.end; ++j) {
        store(target.sample(j), load(target.sample(j)) + load(block.sample(j)));
      }
      return;
    }
    const Block<T> block{samples(thread), {0, count}};
    fft(thread).inverse(source, block);
    scatter(block, destination, i, start,
            [](T* row, int64_t offset, Span limits, Vec<T> value) PYCSX_LAMBDA {
              store_masked(row, offset, limits, load_masked(row, offset, limits) + value);
            });
  }

  const ConvStackPlan<T>& plan_;
  const Layer& layer_;
  FilterSpectra<T> filters_;
  T* gains_;
  T* worker_;
};

}  // namespace pycsx
