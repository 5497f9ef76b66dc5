// A task transforms one line of the array in each SIMD lane. Lanes never mix, so a signal's result
// does not depend on the others.
#include <algorithm>
#include <complex>

#include "axis_transform/params.h"
#include "core/cpu/lane_fft.h"
#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"

namespace pycsx {
namespace {

// Within each 128 bits, the even or the odd lanes of a and then those of b.
template <typename T, int kPart>
struct SplitParts {
  static constexpr int kGroup = 16 / sizeof(T);
  static constexpr int get_index(int j) {
    return j / kGroup * kGroup + 2 * j % kGroup + kPart + j % kGroup / (kGroup / 2) * kLanes<T>;
  }
};

template <typename T>
class AxisTransform {
 public:
  using Value = Complex<Vec<T>>;

  explicit AxisTransform(const AxisTransformParams<T>& params)
      : params_(params),
        part_count_(params.is_cosine ? 1 : 2),
        size_(params.length * part_count_),
        fft_(LaneFft<T>::get_plan(size_ / 2)),
        block_count_(ceil_div(params.inner == 1 ? params.outer : params.inner, kWidth)) {
    if (params.is_cosine) compute_twiddles();
    if (params.indices) find_row_offsets();
  }

  int64_t get_task_count() const { return block_count_ * (params_.inner == 1 ? 1 : params_.outer); }
  // In vectors. The padding keeps the two lines of a task in different cache sets.
  int64_t get_line_size() const { return round_up(size_, kWidth) + 2 * kWidth; }

  void run_task(int64_t task, Vec<T>* line) const {
    Vec<T>* other = line + get_line_size();
    const bool is_last_axis = params_.inner == 1;
    const int64_t first = task % block_count_ * kWidth;
    const int64_t count = min_i64(kWidth, (is_last_axis ? params_.outer : params_.inner) - first);
    const int64_t offset = is_last_axis
                               ? first * size_
                               : task / block_count_ * size_ * params_.inner + first * part_count_;
    if (params_.indices && params_.inverse) {
      std::fill_n(line, size_, Vec<T>{});
      for_each_sample(first, count,
                      [values = reinterpret_cast<T*>(line), x = params_.x](int64_t i, int64_t j)
                          PYCSX_LAMBDA { values[i] = x[j]; });
    } else {
      is_last_axis ? read_rows(params_.x + offset, count, line)
                   : read_columns(params_.x + offset, count, line);
    }
    if (!params_.is_cosine) {
      transform_fourier(reinterpret_cast<Value*>(line), reinterpret_cast<Value*>(other));
      line = other;
    } else {
      params_.inverse ? invert_cosine(line, other) : transform_cosine(line, other);
    }
    if (params_.indices && !params_.inverse) {
      for_each_sample(first, count,
                      [values = reinterpret_cast<T*>(line), out = params_.out](int64_t i, int64_t j)
                          PYCSX_LAMBDA { out[j] = values[i]; });
    } else {
      is_last_axis ? write_rows(line, count, params_.out + offset)
                   : write_columns(line, count, params_.out + offset);
    }
  }

 private:
  static constexpr int kWidth = kLanes<T>, kGroup = 16 / sizeof(T), kPrefetchDistance = 16;

  void find_row_offsets() {
    const int64_t *indices = params_.indices, count = params_.sample_count;
    int64_t invalid_count =
        indices[0] < 0 || indices[count - 1] >= params_.signal_rows * params_.length;
    for (int64_t j = 1; j < count; ++j) invalid_count += indices[j] <= indices[j - 1];
    if (invalid_count)
      throw std::invalid_argument("indices must increase and be within the signal");
    row_offsets_.assign(params_.signal_rows + 1, 0);
    for (int64_t row = 0; row < params_.signal_rows; ++row) {
      const int64_t* first = indices + row_offsets_[row];
      const int64_t* last = std::min(first + params_.length, indices + count);
      row_offsets_[row + 1] = std::lower_bound(first, last, (row + 1) * params_.length) - indices;
    }
  }

  // Calls body(offset in the line, offset in the samples) for each sampled real value of the rows.
  template <typename F>
  PYCSX_INLINE void for_each_sample(int64_t first_row, int64_t count, F body) const {
    const int64_t* indices = params_.indices;
    int64_t signal = first_row / params_.signal_rows, row = first_row % params_.signal_rows;
    for (int lane = 0; lane < count; ++lane) {
      const int64_t start = row * params_.length, offset = signal * params_.sample_count;
      const Span samples{row_offsets_[row], row_offsets_[row + 1]};
      if (part_count_ == 1) {
        for (int64_t j = samples.begin; j < samples.end; ++j)
          body((indices[j] - start) * kWidth + lane, offset + j);
      } else {
        for (int64_t j = samples.begin; j < samples.end; ++j) {
          const int64_t i = (indices[j] - start) * 2 * kWidth + lane;
          body(i, 2 * (offset + j)), body(i + kWidth, 2 * (offset + j) + 1);
        }
      }
      if (++row == params_.signal_rows) row = 0, ++signal;
    }
  }

  // Rows past `count` repeat the last one.
  void read_rows(const T* rows, int64_t count, Vec<T>* line) const {
    const int64_t size = size_;
    int64_t first = 0;
    const auto write = [&](int c, Vec<T> v) PYCSX_LAMBDA { line[first + c] = v; };
    for (; first + kWidth <= size; first += kWidth) {
      transpose_square<T>(
          [&](int r) PYCSX_LAMBDA { return load(rows + min_i64(r, count - 1) * size + first); },
          write);
    }
    for (; first < size; ++first) {
      for (int r = 0; r < kWidth; ++r) line[first][r] = rows[min_i64(r, count - 1) * size + first];
    }
  }

  void write_rows(const Vec<T>* line, int64_t count, T* rows) const {
    const int64_t size = size_;
    int64_t first = 0;
    for (; first + kWidth <= size; first += kWidth) {
      transpose_square<T>([&](int c) PYCSX_LAMBDA { return line[first + c]; },
                          [&](int r, Vec<T> v) PYCSX_LAMBDA {
                            if (r < count) store(rows + r * size + first, v);
                          });
    }
    for (; first < size; ++first) {
      for (int r = 0; r < count; ++r) rows[r * size + first] = line[first][r];
    }
  }

  void read_columns(const T* row, int64_t count, Vec<T>* line) const {
    const int64_t pitch = params_.inner * part_count_, length = params_.length;
    const Span valid{0, count * part_count_};
    for (int64_t i = 0; i < length; ++i, row += pitch) {
      __builtin_prefetch(row + kPrefetchDistance * pitch);
      const Vec<T> a = load_masked(row, 0, valid);
      if (part_count_ == 1) {
        line[i] = a;
      } else {
        const Vec<T> b = load_masked(row, kWidth, valid);
        line[2 * i] = shuffle<SplitParts<T, 0>>(a, b),
                 line[2 * i + 1] = shuffle<SplitParts<T, 1>>(a, b);
      }
    }
  }

  void write_columns(const Vec<T>* line, int64_t count, T* row) const {
    const int64_t pitch = params_.inner * part_count_, length = params_.length;
    const Span valid{0, count * part_count_};
    for (int64_t i = 0; i < length; ++i, row += pitch) {
      __builtin_prefetch(row + kPrefetchDistance * pitch, 1);
      if (part_count_ == 1) {
        store_masked(row, 0, valid, line[i]);
      } else {
        const Vec<T> re = line[2 * i], im = line[2 * i + 1];
        store_masked(row, 0, valid, shuffle<InterleaveLanes<kWidth, kGroup, 0>>(re, im));
        store_masked(row, kWidth, valid, shuffle<InterleaveLanes<kWidth, kGroup, 1>>(re, im));
      }
    }
  }

  // The inverse transform is the forward one with the frequencies negated.
  void transform_fourier(Value* values, Value* out) const {
    const int64_t length = params_.length;
    const T scale = 1 / std::sqrt(double(length));
    fft_->transform(values);
    for (int64_t k = 0; k < length; ++k)
      out[k] =
          scale_complex(values[fft_->get_position(params_.inverse && k ? length - k : k)], scale);
  }

  // Makhoul's algorithm: the even samples and then the odd ones reversed, read as h complex values,
  // have a spectrum Z. Coefficients k and -k are the parts of conj(a[k] Z[k] + b[k] conj(Z[-k])).
  void compute_twiddles() {
    using Double = std::complex<double>;
    const double angle = -M_PI / (2 * size_), scale = std::sqrt(0.5 / size_);
    const Double step = std::polar(1.0, angle);
    Double shift;
    twiddles_.resize(size_ + 2);
    for (int64_t k = 0; k <= size_ / 2; ++k, shift *= step) {
      if (k % 16 == 0) shift = std::polar(1.0, angle * k);  // bounds the rounding error
      const Double square = shift * shift, rotation = square * square * Double(0, 1);
      for (int i = 0; i < 2; ++i) {
        const Double twiddle =
            shift * (i ? 1.0 + rotation : 1.0 - rotation) * (k ? scale : scale * M_SQRT1_2);
        twiddles_[2 * k + i] = {T(twiddle.real()), T(twiddle.imag())};
      }
    }
  }

  static PYCSX_INLINE Value conjugate(Value value) { return {value.re, -value.im}; }

  void transform_cosine(Vec<T>* line, Vec<T>* workspace) const {
    const int64_t size = size_, half = size / 2;
    const Complex<T>* twiddles = twiddles_.data();
    Value* spectrum = reinterpret_cast<Value*>(workspace);
    for (int64_t i = 0; i < half; ++i)
      workspace[i] = line[2 * i], workspace[size - 1 - i] = line[2 * i + 1];
    fft_->transform(spectrum);
    const auto combine = [=](int64_t k, Value a, Value b) PYCSX_LAMBDA {
      return multiply_add<false>(multiply_complex<false>(a, twiddles[2 * k]), conjugate(b),
                                 twiddles[2 * k + 1]);
    };
    const Value mean = spectrum[fft_->get_position(0)];
    line[0] = combine(0, mean, mean).re, line[half] = combine(half, mean, mean).re;
    for (int64_t k = 1; k < half; ++k) {
      const Value sum =
          combine(k, spectrum[fft_->get_position(k)], spectrum[fft_->get_position(half - k)]);
      line[k] = sum.re, line[size - k] = -sum.im;
    }
  }

  // The transpose of `transform_cosine`.
  void invert_cosine(Vec<T>* line, Vec<T>* workspace) const {
    const int64_t size = size_, half = size / 2;
    const Complex<T>* twiddles = twiddles_.data();
    Value* spectrum = reinterpret_cast<Value*>(workspace);
    const auto combine = [=](int64_t k, Value a, int64_t j, Value b) PYCSX_LAMBDA {
      return multiply_add<false>(multiply_complex<true>(a, twiddles[2 * k]), b,
                                 twiddles[2 * j + 1]);
    };
    const Value first{line[0], {}}, middle{line[half], {}};
    spectrum[fft_->get_position(0)] =
        combine(0, first, 0, first) + combine(half, middle, half, middle);
    for (int64_t k = 1; k < half; ++k) {
      spectrum[fft_->get_position(k)] =
          combine(k, {line[k], -line[size - k]}, half - k, {line[half - k], line[half + k]});
    }
    fft_->invert(spectrum);
    for (int64_t i = 0; i < half; ++i)
      line[2 * i] = workspace[i], line[2 * i + 1] = workspace[size - 1 - i];
  }

  const AxisTransformParams<T> params_;
  const int part_count_;
  const int64_t size_;  // real values in a line
  const std::shared_ptr<const LaneFft<T>> fft_;
  const int64_t block_count_;
  std::vector<int64_t> row_offsets_;  // into `indices`
  std::vector<Complex<T>> twiddles_;  // a[k] and b[k], for k from 0 to h
};

}  // namespace

template <typename T>
void axis_transform(const AxisTransformParams<T>& params, const LaunchContext& context) {
  const AxisTransform<T> transform(params);
  const int64_t bytes =
      params.outer * params.length * params.inner * sizeof(T) * (2 - params.is_cosine);
  const int thread_count = select_thread_count(context, bytes / 2);
  const int64_t size = 2 * transform.get_line_size();
  const Scratch scratch(thread_count * size * kVectorBytes);
  if (params.out != params.x && (params.inverse || !params.indices))
    prefer_huge_pages(params.out, bytes);
  parallel_for(thread_count, transform.get_task_count(), [&](int64_t task, int worker) {
    transform.run_task(task, scratch.as<Vec<T>>() + worker * size);
  });
}

template void axis_transform(const AxisTransformParams<float>&, const LaunchContext&);
template void axis_transform(const AxisTransformParams<double>&, const LaunchContext&);

}  // namespace pycsx
