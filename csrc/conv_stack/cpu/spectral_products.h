// The products of spectra: a small complex matrix product in each frequency bin.
#pragma once

#include "conv_stack/cpu/fft.h"
#include "core/cpu/parallel.h"

namespace pycsx {

// The spectra of several channels. Each group of bins is contiguous across the channels, so that
// multiply_spectra accesses memory sequentially.
template <typename T>
struct Spectra {
  static constexpr int kChannelStride = 2 * kLastRadix * kLanes<T>;
  T* data;
  int64_t channels;

  static int64_t size(const FftShape& shape, int64_t channels) {
    return shape.samples() * kLanes<T> * channels;
  }
  Spectrum<T> channel(int64_t c) const {
    return {data + c * kChannelStride, channels * kChannelStride, 2 * kLanes<T>, kLanes<T>};
  }
};

// Filter spectra, indexed as [bin][real, imaginary][input * out_channels + output].
template <typename T>
struct FilterSpectra {
  T* data;
  int64_t pitch;

  // An odd number of vectors, so that a filter's bins map to different cache sets.
  static int64_t compute_pitch(const Layer& layer) {
    return (ceil_div(layer.filter_count(), kLanes<T>) | 1) * kLanes<T>;
  }
  // kLanes filters starting at `filter_index`, one per lane.
  Spectrum<T> lanes(int64_t filter_index) const {
    return {data + filter_index, 2 * pitch * kLastRadix, 2 * pitch, pitch};
  }
};

inline constexpr int kSpectralBlockChannels = kRegisterCount == 32 ? 8 : 4;

// Computes one group of bins for kOutChannels channels of `destination`. The forward pass
// multiplies by the conjugate filters; the adjoint maps output channels to input channels.
template <int kOutChannels, bool kAdjoint, typename T>
__attribute__((noinline)) void multiply_bin_group(const T* filters, int64_t pitch,
                                                  int64_t out_channels, const T* source,
                                                  int64_t source_channels, T* destination) {
  constexpr int kWidth = kLanes<T>, kChannel = Spectra<T>::kChannelStride;
  // With few channels, process several bins at once to have enough independent accumulators.
  constexpr int kBins = 4 * kOutChannels <= kSpectralBlockChannels   ? 4
                        : 2 * kOutChannels <= kSpectralBlockChannels ? 2
                                                                     : 1;
  const int64_t source_stride = kAdjoint ? 1 : out_channels,
                destination_stride = kAdjoint ? out_channels : 1;
  for (int bin = 0; bin < kLastRadix; bin += kBins) {
    Complex<Vec<T>> sums[kBins][kOutChannels] = {};
    const T* x = source + bin * 2 * kWidth;
    const T* w = filters + bin * 2 * pitch;
    for (int64_t i = 0; i < source_channels; ++i, x += kChannel, w += source_stride) {
      PYCSX_UNROLL
      for (int b = 0; b < kBins; ++b) {
        const Complex<Vec<T>> value{keep_in_register(load(x + 2 * b * kWidth)),
                                    keep_in_register(load(x + (2 * b + 1) * kWidth))};
        PYCSX_UNROLL
        for (int c = 0; c < kOutChannels; ++c) {
          const T* filter = w + 2 * b * pitch + c * destination_stride;
          const Complex<Vec<T>> gain{keep_in_register(splat(filter[0])),
                                     keep_in_register(splat(filter[pitch]))};
          sums[b][c] = multiply_add<!kAdjoint>(sums[b][c], value, gain);
        }
      }
    }
    PYCSX_UNROLL
    for (int b = 0; b < kBins; ++b) {
      PYCSX_UNROLL
      for (int c = 0; c < kOutChannels; ++c) {
        T* y = destination + c * kChannel + (bin + b) * 2 * kWidth;
        store(y, sums[b][c].re), store(y + kWidth, sums[b][c].im);
      }
    }
  }
}

// Returns whether the filter spectra of `layer` do not stay in the L2 cache.
template <typename T>
bool exceeds_cache(const Layer& layer) {
  return layer.filter_count() * layer.fft.samples() * sizeof(T) > (256 << 10);
}

// Computes one group of bins of a layer whose filter spectra exceed the L2 cache. It reads them
// one bin at a time, and prefetches the next bin's and the next group's data meanwhile.
template <bool kAdjoint, typename T>
__attribute__((noinline)) void multiply_wide_group(const T* filters, int64_t pitch,
                                                   int64_t out_channels, const T* source,
                                                   int64_t source_channels, T* destination,
                                                   int64_t destination_channels) {
  constexpr int kWidth = kLanes<T>, kChannel = Spectra<T>::kChannelStride;
  constexpr int kCount = kSpectralBlockChannels;
  const int64_t source_stride = kAdjoint ? 1 : out_channels,
                destination_stride = kAdjoint ? out_channels : 1;
  const T* next_source = source + source_channels * kChannel;
  const int64_t source_step = ceil_div(kChannel * kCount, kLastRadix * destination_channels);
  for (int bin = 0; bin < kLastRadix; ++bin, filters += 2 * pitch) {
    const T* next_filters = filters + 4 * pitch;
    for (int64_t first = 0; first < destination_channels; first += kCount) {
      Complex<Vec<T>> sums[kCount] = {};
      const T* x = source + bin * 2 * kWidth;
      const T* w = filters + first * destination_stride;
      T* y = destination + first * kChannel + bin * 2 * kWidth;
      for (int c = 0; c < kCount; ++c) __builtin_prefetch(y + c * kChannel);
      for (int64_t i = 0; i < source_channels; ++i, x += kChannel, w += source_stride) {
        __builtin_prefetch(next_filters), next_filters += 2 * kCount;
        __builtin_prefetch(next_source, 0, 2), next_source += source_step;
        const Complex<Vec<T>> value{keep_in_register(load(x)), keep_in_register(load(x + kWidth))};
        PYCSX_UNROLL
        for (int c = 0; c < kCount; ++c) {
          const T* filter = w + c * destination_stride;
          const Complex<Vec<T>> gain{keep_in_register(splat(filter[0])),
                                     keep_in_register(splat(filter[pitch]))};
          sums[c] = multiply_add<!kAdjoint>(sums[c], value, gain);
        }
      }
      PYCSX_UNROLL
      for (int c = 0; c < kCount; ++c)
        store(y + c * kChannel, sums[c].re), store(y + c * kChannel + kWidth, sums[c].im);
    }
  }
}

template <bool kAdjoint, typename T>
void multiply_spectra(const Layer& layer, FilterSpectra<T> filters, Spectra<T> source,
                      Spectra<T> destination, int threads_per_tile) {
  const int64_t source_count = kAdjoint ? layer.out_channels : layer.in_channels;
  const int64_t destination_count = kAdjoint ? layer.in_channels : layer.out_channels;
  const bool is_wide = destination_count % kSpectralBlockChannels == 0 && source_count >= 8 &&
                       exceeds_cache<T>(layer);
  parallel_for(threads_per_tile, layer.fft.bins / kLastRadix, [&](int64_t group, int) {
    if (is_wide) {
      return multiply_wide_group<kAdjoint>(filters.lanes(0).bin(group, 0), filters.pitch,
                                           layer.out_channels, source.channel(0).bin(group, 0),
                                           source_count, destination.channel(0).bin(group, 0),
                                           destination_count);
    }
    for_each_block<kSpectralBlockChannels>(0, destination_count, [&](auto count, int64_t c) {
      multiply_bin_group<count, kAdjoint>(
          filters.lanes(kAdjoint ? c * layer.out_channels : c).bin(group, 0), filters.pitch,
          layer.out_channels, source.channel(0).bin(group, 0), source_count,
          destination.channel(c).bin(group, 0));
    });
  });
}

// The weight gradient's spectra, indexed as [chunk of kLanes bins][input * out_channels + output],
// one complex vector each. With one bin per lane, the sum over a tile's signals needs no horizontal
// reduction.
template <typename T>
struct SpectralSums {
  Complex<Vec<T>>* data;

  static int64_t chunk_count(const Layer& layer) { return ceil_div(layer.fft.bins, kLanes<T>); }
  static int64_t size(const Layer& layer) {
    return chunk_count(layer) * layer.filter_count() * 2 * kLanes<T>;
  }
};

// Transposes one chunk of bins to [channel][lane], with one bin per lane of each output vector.
template <typename T>
void transpose_chunk(Spectra<T> spectra, int64_t bins, int64_t chunk, Complex<Vec<T>>* transposed) {
  for (int64_t c = 0; c < spectra.channels; ++c, transposed += kLanes<T>) {
    const Spectrum<T> spectrum = spectra.channel(c);
    for (int component = 0; component < 2; ++component) {
      transpose_square<T>(
          [&](int j) PYCSX_LAMBDA {
            const uint64_t bin = chunk * kLanes<T> + j;
            return int64_t(bin) < bins ? load(spectrum.bin(bin) + component * kLanes<T>) : Vec<T>{};
          },
          [&](int lane, Vec<T> value)
              PYCSX_LAMBDA { (component ? transposed[lane].im : transposed[lane].re) = value; });
    }
  }
}

template <int kInChannels, int kOutChannels, typename V>
__attribute__((noinline)) void correlate_chunk(const Complex<V>* in, const Complex<V>* grad,
                                               Complex<V>* sums, int64_t out_channels) {
  constexpr int kWidth = kLanes<Element<V>>;
  Complex<V> products[kInChannels][kOutChannels] = {};
  for (int lane = 0; lane < kWidth; ++lane) {
    PYCSX_UNROLL
    for (int o = 0; o < kOutChannels; ++o) {
      const Complex<V> g = grad[o * kWidth + lane];
      PYCSX_UNROLL
      for (int i = 0; i < kInChannels; ++i) {
        products[i][o] = multiply_add<true>(products[i][o], in[i * kWidth + lane], g);
      }
    }
  }
  PYCSX_UNROLL
  for (int i = 0; i < kInChannels; ++i) {
    PYCSX_UNROLL
    for (int o = 0; o < kOutChannels; ++o)
      sums[i * out_channels + o] = sums[i * out_channels + o] + products[i][o];
  }
}

// Adds in * conj(grad), summed over the lanes, for one chunk. `transposed` is scratch space for
// (in_channels + out_channels) * kLanes complex vectors.
template <typename T>
void correlate_spectra(const Layer& layer, Spectra<T> in, Spectra<T> grad, int64_t chunk,
                       Complex<Vec<T>>* transposed, SpectralSums<T> sums) {
  Complex<Vec<T>>* transposed_grad = transposed + layer.in_channels * kLanes<T>;
  transpose_chunk(in, layer.fft.bins, chunk, transposed);
  transpose_chunk(grad, layer.fft.bins, chunk, transposed_grad);
  for_each_block<2>(0, layer.in_channels, [&](auto in_channels, int64_t i) {
    for_each_block<kRegisterCount / 8>(0, layer.out_channels, [&](auto out_channels, int64_t o) {
      correlate_chunk<in_channels, out_channels>(
          transposed + i * kLanes<T>, transposed_grad + o * kLanes<T>,
          sums.data + chunk * layer.filter_count() + i * layer.out_channels + o,
          layer.out_channels);
    });
  });
}

}  // namespace pycsx
