// One layer in the frequency domain: overlap-save forward, overlap-add backward.
//
// All blocks of a tile are transformed together, at spectrum index channel * block_count + block.
// Filters and their gradients are at spectrum index output * in_channels + input.
#pragma once

#include "conv_stack/cuda/direct.cuh"
#include "conv_stack/cuda/fft.cuh"

namespace pycsx {

template <typename T>
class SpectralLayer {
 public:
  // `peaks` has one element per warp.
  PYCSX_DEVICE SpectralLayer(const Layer& layer, T* shared, T* inputs, T* outputs, T* peaks)
      : layer_(layer),
        twiddles_(reinterpret_cast<const Complex<T>*>(shared + layer.twiddles_offset)),
        gains_(shared + layer.gains_offset),
        filters_(shared + layer.filters_offset, layer.fft),
        input_spectra_(inputs, layer.fft),
        output_spectra_(outputs, layer.fft),
        peaks_(peaks) {}

  PYCSX_DEVICE void forward(const Filters<T>& filters, const Rows<T>& in,
                            const Rows<T>& out) const {
    const int hop = layer_.hop, block_count = ceil_div_i32(out.size, hop);
    transform_blocks(in, out.begin - layer_.left_padding, layer_.fft.samples(), block_count,
                     input_spectra_);
    const T peak = warp_max(get_lane_index() < get_warp_count() ? peaks_[get_lane_index()] : T(0));
    multiply_spectra<false>(input_spectra_, output_spectra_, block_count);
    transform_spectra<true>(layer_.fft, twiddles_, output_spectra_, 0, out.channels * block_count);
    for_each_element(out.channels, out.size, [&](int o, int j) {
      const T bias = filters.get_bias(o), error_bound = peak * gains_[o];
      T z = output_spectra_.sample(o * block_count + j / hop, j % hop) + bias;
      if (fabs(bias) < error_bound && fabs(z) < error_bound) {
        T sum[1][1] = {};
        sum_taps(filters, in, o, out.channels, out.begin + j, sum);
        z = sum[0][0] + bias;
      }
      out.at(o, out.begin + j) = activate(z, filters.slope);
    });
  }

  // Adds to the weight gradient's spectra unless `sums` is null, and fills `grad_in` if
  // `needs_input_grad`.
  PYCSX_DEVICE void backward(const Rows<T>& in, const Rows<T>& grad, T* sums, bool needs_input_grad,
                             const Rows<T>& grad_in) const {
    const int hop = layer_.hop, block_count = ceil_div_i32(grad.size, hop),
              start = grad.begin - layer_.left_padding;
    transform_blocks(grad, grad.begin, hop, block_count, output_spectra_);
    if (sums) {
      transform_blocks(in, start, layer_.fft.samples(), block_count, input_spectra_);
      correlate(Spectra<T>(sums, layer_.fft), block_count);
      __syncthreads();
    }
    if (!needs_input_grad) return;
    multiply_spectra<true>(output_spectra_, input_spectra_, block_count);
    transform_spectra<true>(layer_.fft, twiddles_, input_spectra_, 0, in.channels * block_count);
    const int block_extent = min_i64(layer_.fft.samples(), hop + layer_.taps - 1);
    for_each_element(grad_in.channels, grad_in.size, [&](int i, int j) {
      const int offset = grad_in.begin + j - start;
      T total = 0;
      for (int b = min(block_count - 1, offset / hop); b >= 0 && offset - b * hop < block_extent;
           --b) {
        total += input_spectra_.sample(i * block_count + b, offset - b * hop);
      }
      grad_in.at(i, grad_in.begin + j) = total;
    });
  }

 private:
  // Transforms `count` samples of each block, and stores each warp's maximum magnitude in peaks_.
  PYCSX_DEVICE void transform_blocks(const Rows<T>& rows, int start, int count, int block_count,
                                     const Spectra<T>& destination) const {
    T peak = 0;
    for_each_element(rows.channels * block_count, destination.bins, [&](int n, int j) {
      const int c = n / block_count, t = start + n % block_count * int(layer_.hop) + j;
      const Complex<T> point{
          j < count ? rows.load_padded(c, t) : T(0),
          j + destination.bins < count ? rows.load_padded(c, t + destination.bins) : T(0)};
      peak = fmax(peak, fmax(fabs(point.re), fabs(point.im)));
      destination.at(n, j) = point;
    });
    peak = warp_max(peak);
    if (get_lane_index() == 0) peaks_[get_warp_index()] = peak;
    transform_spectra<false>(layer_.fft, twiddles_, destination, 0, rows.channels * block_count);
  }

  // The forward pass multiplies by the conjugate filters; the adjoint maps output channels to input
  // channels.
  template <bool kAdjoint>
  PYCSX_DEVICE void multiply_spectra(const Spectra<T>& source, const Spectra<T>& destination,
                                     int block_count) const {
    const int in_channels = layer_.in_channels, out_channels = layer_.out_channels;
    const int source_count = kAdjoint ? out_channels : in_channels,
              target_count = kAdjoint ? in_channels : out_channels;
    for_each_element(
        ceil_div_i32(target_count, kBlockChannels) * block_count, destination.bins,
        [&](int task, int bin) {
          const int first = task / block_count * kBlockChannels, b = task % block_count;
          Complex<T> sums[kBlockChannels] = {};
          struct Weights {
            Complex<T> values[kBlockChannels];
          };
          for_each_prefetched<sizeof(T) == 4 ? 4 : 2>(
              0, source_count, 1,
              [&](int source_channel) {
                Weights weights;
                PYCSX_UNROLL
                for (int c = 0; c < kBlockChannels; ++c) {
                  const int target_channel = min(first + c, target_count - 1);
                  weights.values[c] =
                      filters_.at(kAdjoint ? source_channel * in_channels + target_channel
                                           : target_channel * in_channels + source_channel,
                                  bin);
                }
                return weights;
              },
              [&](int source_channel, const Weights& weights) {
                const Complex<T> value = source.at(source_channel * block_count + b, bin);
                PYCSX_UNROLL
                for (int c = 0; c < kBlockChannels; ++c) {
                  sums[c] = multiply_add<!kAdjoint>(sums[c], value, weights.values[c]);
                }
              });
          PYCSX_UNROLL
          for (int c = 0; c < kBlockChannels; ++c) {
            if (first + c < target_count)
              destination.at((first + c) * block_count + b, bin) = sums[c];
          }
        });
  }

  PYCSX_DEVICE void correlate(const Spectra<T>& sums, int block_count) const {
    const int in_channels = layer_.in_channels;
    for_each_element(layer_.filter_count(), sums.bins, [&](int filter_index, int bin) {
      const int i = filter_index % in_channels * block_count,
                o = filter_index / in_channels * block_count;
      Complex<T> total{};
      for (int b = 0; b < block_count; ++b) {
        total = multiply_add<true>(total, input_spectra_.at(i + b, bin),
                                   output_spectra_.at(o + b, bin));
      }
      sums.at(filter_index, bin) = sums.at(filter_index, bin) + total;
    });
  }

  const Layer& layer_;
  const Complex<T>* twiddles_;
  const T* gains_;
  Spectra<T> filters_, input_spectra_, output_spectra_;
  T* peaks_;
};

}  // namespace pycsx
