// The FFT and Winograd transforms of a group of tiles.
//
// For a full tile d and a short tile g, the valid correlation of d with g is
// synthesize(analyze(d) * conj(evaluate(g))). With the filter as g this gives the target, and with
// a tile of x it gives the weight gradient.
#pragma once

#include "convolve/tiles.h"
#include "convolve/winograd.h"

namespace pycsx {

// Bin b is the vector at data + b * bin_stride, with its imaginary part `imaginary` floats later.
struct TileSpectrum {
  float* data;
  int64_t bin_stride, imaginary, plane_stride;
};

// Parallel one-dimensional sequences of vectors. Strides are in floats.
struct Lines {
  float* data;
  int64_t point_stride, line_stride, plane_stride, imaginary;
};

struct LineCount {
  int64_t lines, planes;
};

// Calls body(source line, destination line) for each line.
template <typename F>
PYCSX_INLINE void for_each_line(const Lines& in, const Lines& out, LineCount count, F&& body) {
  for (int64_t plane = 0; plane < count.planes; ++plane) {
    const float* x = in.data + plane * in.plane_stride;
    float* y = out.data + plane * out.plane_stride;
    for (int64_t line = count.lines; line > 0; --line, x += in.line_stride, y += out.line_stride)
      body(x, y);
  }
}

// One pass of the FFT of core/fft.h. `twiddles` are those of the whole transform.
template <int R, bool kInverse>
__attribute__((noinline)) void run_fft_pass(const Lines& source, const Lines& destination,
                                            LineCount count, int64_t modulus_count, int64_t stride,
                                            const Complex<float>* twiddles) {
  const int64_t in_step = stride * source.point_stride,
                out_step = stride * destination.point_stride;
  const int64_t in_imaginary = source.imaginary, out_imaginary = destination.imaginary;
  twiddles += modulus_count - 1;
  for (int64_t modulus = 0; modulus < modulus_count; ++modulus, twiddles += R - 1) {
    for (int64_t j = modulus * R * stride; j < (modulus * R + 1) * stride; ++j) {
      const int64_t in_offset = j * source.point_stride, out_offset = j * destination.point_stride;
      for_each_line(source, destination, count, [&](const float* x, float* y) PYCSX_LAMBDA {
        x += in_offset, y += out_offset;
        apply_butterfly<R, kInverse>(
            twiddles,
            [&](int) PYCSX_LAMBDA {
              const Complex<Floats> value{load(x), load(x + in_imaginary)};
              x = hide_from_optimizer(x + in_step);
              return value;
            },
            [&](int, Complex<Floats> value) PYCSX_LAMBDA {
              store(y, value.re), store(y + out_imaginary, value.im);
              y = hide_from_optimizer(y + out_step);
            });
      });
    }
  }
}

// Maps kIn points of each line to kOut.
template <int kIn, int kOut>
__attribute__((noinline)) void run_winograd_pass(const Lines& source, const Lines& destination,
                                                 LineCount count) {
  const int64_t in_step = source.point_stride, out_step = destination.point_stride;
  for_each_line(source, destination, count, [&](const float* in, float* out) PYCSX_LAMBDA {
    Floats x[kIn], y[kOut];
    PYCSX_UNROLL
    for (int j = 0; j < kIn; ++j, in = hide_from_optimizer(in + in_step)) x[j] = load(in);
    apply_winograd(x, y);
    PYCSX_UNROLL
    for (int j = 0; j < kOut; ++j, out = hide_from_optimizer(out + out_step)) store(out, y[j]);
  });
}

// Transforms rows and then columns. The FFT of a row packs its two halves into complex points.
class TileTransform {
 public:
  explicit TileTransform(const ConvolvePlan& plan)
      : rows_(plan.rows),
        columns_(plan.columns),
        is_fft_(plan.is_fft),
        row_bins_(plan.columns.size / (plan.is_fft ? 2 : 1)) {}

  // The factor that makes `inverse` of a product of two spectra a correlation.
  float get_normalization() const { return is_fft_ ? 1.f / (rows_.size * row_bins_) : 1; }

  // Analyzes a full tile, or evaluates a shorter one. Overwrites a full tile of `samples`.
  void forward(const Grid& samples, int64_t row_count, int64_t column_count,
               const TileSpectrum& spectrum) const {
    const bool is_short = is_fft_ && (row_count < rows_.size || column_count < columns_.size);
    for (int64_t plane = 0; is_short && plane < samples.plane_count; ++plane) {
      for (int64_t r = 0; r < rows_.size; ++r) {
        for (int64_t j = r < row_count ? column_count : 0; j < columns_.size; ++j)
          store(samples.plane(plane).at(r, j), keep_in_register(Floats{}));
      }
    }
    run_rows<false>(samples, row_count, column_count, spectrum);
    run_columns<false>(samples, row_count, spectrum);
  }

  // Synthesizes the first samples of a tile. Overwrites a full tile of `samples`.
  void inverse(const TileSpectrum& spectrum, int64_t row_count, int64_t column_count,
               const Grid& samples) const {
    run_columns<true>(samples, row_count, spectrum);
    run_rows<true>(samples, row_count, column_count, spectrum);
  }

 private:
  template <bool kInverse>
  PYCSX_INLINE void run_rows(const Grid& grid, int64_t row_count, int64_t column_count,
                             const TileSpectrum& spectrum) const {
    const int64_t half = row_bins_ * grid.column_stride;
    if (rows_.size == 1) {
      return run_axis<kInverse>(
          columns_, {grid.data, grid.column_stride, grid.plane_stride, 0, half},
          {spectrum.data, spectrum.bin_stride, spectrum.plane_stride, 0, spectrum.imaginary},
          {grid.plane_count, 1}, column_count);
    }
    const Lines rows{grid.data, grid.column_stride, grid.row_stride, grid.plane_stride, half};
    run_axis<kInverse>(columns_, rows, rows, {row_count, grid.plane_count}, column_count);
  }

  template <bool kInverse>
  PYCSX_INLINE void run_columns(const Grid& grid, int64_t row_count,
                                const TileSpectrum& spectrum) const {
    if (rows_.size == 1) return;
    run_axis<kInverse>(rows_,
                       {grid.data, grid.row_stride, grid.column_stride, grid.plane_stride,
                        row_bins_ * grid.column_stride},
                       {spectrum.data, row_bins_ * spectrum.bin_stride, spectrum.bin_stride,
                        spectrum.plane_stride, spectrum.imaginary},
                       {row_bins_, grid.plane_count}, row_count);
  }

  // Transforms lines of `count` samples to `bins`, or back.
  template <bool kInverse>
  void run_axis(const TileAxis& axis, const Lines& samples, const Lines& bins, LineCount line_count,
                int64_t count) const {
    if (!is_fft_) {
      const auto run = [&](auto size) {
        constexpr int kSize = size;
        dispatch_count<kSize>(count, [&](auto count_constant) {
          constexpr int kCount = count_constant;
          if constexpr (kCount > 1 && !kInverse)
            run_winograd_pass<kCount, kSize>(samples, bins, line_count);
          if constexpr (kCount > 1 && kCount < kSize && kInverse)
            run_winograd_pass<kSize, kCount>(bins, samples, line_count);
        });
      };
      return axis.size == 6 ? run(Constant<6>{}) : run(Constant<8>{});
    }
    const FftShape& fft = axis.fft;
    for (int step = 0; step < fft.passes; ++step) {
      const int pass = kInverse ? fft.passes - 1 - step : step;
      int64_t modulus_count = 1, stride = 1;
      for (int p = 0; p < pass; ++p) modulus_count *= fft.radix[p];
      for (int p = pass + 1; p < fft.passes; ++p) stride *= fft.radix[p];
      const Lines& later = pass + 1 == fft.passes ? bins : samples;
      dispatch_radix(fft.radix[pass], [&](auto radix) {
        run_fft_pass<radix, kInverse>(kInverse ? later : samples, kInverse ? samples : later,
                                      line_count, modulus_count, stride, axis.twiddles.data());
      });
    }
  }

  const TileAxis &rows_, &columns_;
  bool is_fft_;
  int64_t row_bins_;
};

}  // namespace pycsx
