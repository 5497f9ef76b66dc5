// Rows are transformed with one row in each lane of the real part and another in the imaginary
// part. Their half spectra are stored as strips of kLanes bins, whose columns are transformed,
// multiplied and inverted in one visit.
#include <algorithm>

#include "core/cpu/lane_fft.h"
#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "image_filter/params.h"

namespace pycsx {
namespace {

template <int kPart>
struct PartShuffle {
  static constexpr int get_index(int j) { return 2 * j + kPart; }
};

template <typename T>
class ImageFilter {
 public:
  using Value = Complex<Vec<T>>;

  explicit ImageFilter(const ImageFilterParams<T>& params)
      : params_(params),
        row_fft_(LaneFft<T>::get_plan(params.columns)),
        column_fft_(LaneFft<T>::get_plan(params.rows)),
        bin_count_(params.columns / 2 + 1),
        strip_count_(ceil_div(bin_count_, kWidth)),
        strip_pitch_(round_up(params.rows, kBlockRows) + 1),  // odd, against cache conflicts
        plane_count_(1 + (params.measurement.data || params.convolved.data)) {}

  // The sizes of the workspaces of an image and of a thread, in Values.
  int64_t get_spectrum_size() const { return plane_count_ * strip_count_ * strip_pitch_; }
  int64_t get_line_size() const { return round_up(params_.columns, kWidth); }

  void filter_image(int64_t index, int thread_count, Value* spectra, Value* lines) const {
    Value* planes[] = {spectra, spectra + (plane_count_ - 1) * strip_count_ * strip_pitch_};
    const auto for_each_block = [&](auto first, auto second, auto&& body) {
      parallel_for_ranges(thread_count, thread_count, [&](Span, int worker) {
        for (int plane = 0; plane < 2; ++plane) {
          auto images = plane ? second : first;
          if (!images.data) continue;
          images.data += index * images.rows * images.columns;
          const Span blocks =
              get_worker_range(ceil_div(images.rows, kBlockRows), worker, thread_count);
          for (int64_t row = blocks.begin * kBlockRows; row < blocks.end * kBlockRows;
               row += kBlockRows) {
            body(images, row, planes[plane] + row, lines + worker * get_line_size());
          }
        }
      });
    };
    for_each_block(params_.signal, params_.measurement,
                   [&](auto... arguments) { transform_rows(arguments...); });
    parallel_for(thread_count, strip_count_, [&](int64_t strip, int) {
      filter_strip(index, strip * kWidth, planes[0] + strip * strip_pitch_,
                   planes[1] + strip * strip_pitch_);
    });
    for_each_block(params_.filtered, params_.convolved,
                   [&](auto... arguments) { invert_rows(arguments...); });
  }

 private:
  static constexpr int kWidth = kLanes<T>, kBlockRows = 2 * kWidth, kPrefetchRows = 16;
  static constexpr Vec<T> Value::* kParts[] = {&Value::re, &Value::im};

  // The positions of a bin and of its negative frequency. Bins past the half repeat the last one.
  PYCSX_INLINE std::pair<int64_t, int64_t> get_positions(int64_t bin) const {
    bin = min_i64(bin, bin_count_ - 1);
    return {row_fft_->get_position(bin), row_fft_->get_position(bin ? params_.columns - bin : 0)};
  }

  // Writes twice the half spectra of kBlockRows rows.
  void transform_rows(GridImages<const T> image, int64_t first_row, Value* strips,
                      Value* line) const {
    for (int part = 0; part < 2; ++part) {
      const int64_t row_count = image.rows - first_row - part * kWidth;
      const T* source = image.data + (first_row + part * kWidth) * image.columns;
      for (int64_t column = 0; column < image.columns; column += kWidth) {
        const auto write = [&](int c, Vec<T> v)
                               PYCSX_LAMBDA { line[column + c].*kParts[part] = v; };
        if (row_count > kWidth && image.columns >= kWidth) {  // reads may extend into the next row
          transpose_square<T>(
              [&](int r) PYCSX_LAMBDA { return load(source + r * image.columns + column); }, write);
        } else {
          transpose_square<T>(
              [&](int r) PYCSX_LAMBDA {
                if (r >= row_count) return Vec<T>{};
                return load_masked(source + r * image.columns, column, {0, image.columns});
              },
              write);
        }
      }
    }
    std::fill(line + image.columns, line + params_.columns, Value{});
    row_fft_->transform(line);
    for (int64_t strip = 0; strip < strip_count_; ++strip) {
      Value halves[2][kWidth];
      PYCSX_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const auto [positive, negative] = get_positions(strip * kWidth + j);
        const Value a = line[positive], b = line[negative];
        halves[0][j] = {a.re + b.re, a.im - b.im}, halves[1][j] = {a.im + b.im, b.re - a.re};
      }
      transpose_halves(halves[0], strips + strip * strip_pitch_);
    }
  }

  void invert_rows(GridImages<T> image, int64_t first_row, const Value* strips, Value* line) const {
    for (int64_t strip = 0; strip < strip_count_; ++strip) {
      Value halves[2][kWidth];
      transpose_halves(strips + strip * strip_pitch_, halves[0]);
      for (int j = 0; j < min_i64(kWidth, bin_count_ - strip * kWidth); ++j) {
        const auto [positive, negative] = get_positions(strip * kWidth + j);
        const Value a = halves[0][j], b = halves[1][j];
        line[negative] = {a.re + b.im, b.re - a.im}, line[positive] = {a.re - b.im, a.im + b.re};
      }
    }
    row_fft_->invert(line);
    for (int part = 0; part < 2; ++part) {
      const int64_t row_count = image.rows - first_row - part * kWidth;
      T* out = image.data + (first_row + part * kWidth) * image.columns;
      for (int64_t next = 0; next < image.columns && row_count > 0; next += kWidth) {
        const int64_t column = max_i64(0, min_i64(next, image.columns - kWidth));  // may overlap
        const auto read = [&](int c) PYCSX_LAMBDA { return line[column + c].*kParts[part]; };
        if (row_count >= kWidth && image.columns >= kWidth) {
          transpose_square<T>(read, [&](int r, Vec<T> v) PYCSX_LAMBDA {
            store(out + r * image.columns + column, v);
          });
        } else {
          transpose_square<T>(read, [&](int r, Vec<T> v) PYCSX_LAMBDA {
            if (r < row_count) store_masked(out + r * image.columns, column, {0, image.columns}, v);
          });
        }
      }
    }
  }

  // Transposes each part of two consecutive squares.
  PYCSX_INLINE static void transpose_halves(const Value* source, Value* destination) {
    for (int offset = 0; offset < kBlockRows; offset += kWidth) {
      PYCSX_UNROLL
      for (const auto part : kParts) {
        transpose_square<T>([&](int r) PYCSX_LAMBDA { return source[offset + r].*part; },
                            [&](int c, Vec<T> v)
                                PYCSX_LAMBDA { destination[offset + c].*part = v; });
      }
    }
  }

  // `first` holds the signal and receives `filtered`, and `second` the measurement and `convolved`.
  void filter_strip(int64_t index, int64_t first_bin, Value* first, Value* second) const {
    const ImageFilterParams<T> params = params_;  // which no store can alias
    for (auto [input, values] : {std::pair(params.signal, first), {params.measurement, second}}) {
      if (!input.data) continue;
      std::fill(values + input.rows, values + params.rows, Value{});
      column_fft_->transform(values);
    }
    // A vector may extend into the next row of an array; those lanes are not used.
    const int64_t size = params.rows * bin_count_;
    const T* gains = params.gains ? params.gains + index * params.has_batch_gains * size : nullptr;
    const T weight = params.measurement_weights ? params.measurement_weights[index] : 1;
    const T scale = 0.5 / (params.rows * params.columns);
    for (int64_t row = 0, offset = first_bin; row < params.rows; ++row, offset += bin_count_) {
      const int64_t position = column_fft_->get_position(row);
      // The hardware does not prefetch across pages, which this stride crosses every few rows.
      const int64_t ahead = offset + kPrefetchRows * bin_count_ + kWidth - 1;
      if (gains) __builtin_prefetch(gains + ahead);
      if (plane_count_ == 2) __builtin_prefetch(params.response + 2 * ahead);
      Value response{}, sum = params.signal.data ? first[position] : Value{};
      if (plane_count_ == 2) {
        const Vec<T> low = load_masked(params.response, 2 * offset, {0, 2 * size});
        const Vec<T> high = load_masked(params.response, 2 * offset + kWidth, {0, 2 * size});
        response = {shuffle<PartShuffle<0>>(low, high), shuffle<PartShuffle<1>>(low, high)};
      }
      if (params.measurement.data)
        sum = multiply_add<true>(sum, scale_complex(second[position], weight), response);
      sum =
          scale_complex(sum, gains ? scale * load_masked(gains, offset, {0, size}) : splat(scale));
      first[position] = sum;
      if (params.convolved.data) second[position] = multiply_complex<false>(sum, response);
    }
    for (auto [output, values] : {std::pair(params.filtered, first), {params.convolved, second}}) {
      if (!output.data) continue;
      column_fft_->invert(values);
      std::fill(values + output.rows, values + round_up(output.rows, kBlockRows), Value{});
    }
  }

  const ImageFilterParams<T>& params_;
  const std::shared_ptr<const LaneFft<T>> row_fft_, column_fft_;
  const int64_t bin_count_, strip_count_, strip_pitch_, plane_count_;
};

}  // namespace

template <typename T>
void image_filter(const ImageFilterParams<T>& params, const LaunchContext& context) {
  using Value = Complex<Vec<T>>;
  const ImageFilter<T> filter(params);
  const int64_t spectrum_size = filter.get_spectrum_size(), line_size = filter.get_line_size();
  const int thread_count =
      select_thread_count(context, 2 * params.batch * spectrum_size * sizeof(Value));
  const bool splits_batch = params.batch >= 4 * thread_count || params.batch % thread_count == 0;
  const int worker_count = splits_batch ? thread_count : 1;
  const Scratch scratch((worker_count * spectrum_size + thread_count * line_size) * sizeof(Value));
  Value* lines = scratch.as<Value>() + worker_count * spectrum_size;
  parallel_for(worker_count, params.batch, [&](int64_t index, int worker) {
    filter.filter_image(index, splits_batch ? 1 : thread_count,
                        scratch.as<Value>() + worker * spectrum_size, lines + worker * line_size);
  });
}

template void image_filter(const ImageFilterParams<float>&, const LaunchContext&);
template void image_filter(const ImageFilterParams<double>&, const LaunchContext&);

}  // namespace pycsx
