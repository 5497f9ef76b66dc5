// One worker's access to A on a CPU.
//
// A is read in place, in either layout, and is centered as it is read. Only the columns that enter
// the working set are copied.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/cpu/team.h"
#include "lasso/layout.h"
#include "lasso/screen.h"
#include "matmul/panels.h"

namespace pycsx {

template <typename T>
class CpuMatrix {
 public:
  // The number of doubles that the constructor's `memory` must hold.
  static int64_t get_scratch_size(const LassoParams<T>& params, const LassoLayout& layout,
                                  int thread_count) {
    if (params.gram) return 0;
    return (layout.capacity + thread_count * kPanelWidth<float>)*get_pitch(params) / 2;
  }

  // `thread_count` threads share each pass. `quantized` enables screening, and may be null.
  CpuMatrix(const LassoParams<T>& params, double* memory, const QuantizedColumns* quantized,
            int thread_count)
      : params_(params),
        pitch_(get_pitch(params)),
        thread_count_(thread_count),
        panels_(reinterpret_cast<float*>(memory)),
        unit_columns_(panels_ + (params.gram ? 0 : thread_count * kPanelWidth<float> * pitch_)) {
    if (quantized) screen_.emplace(params, *quantized);
    if (params.gram || !params.is_indirect()) return;
    storage_.reset(next_copy_ = new T[params.n * pitch_]);  // few of its pages are ever touched
    prefer_huge_pages(next_copy_, params.n * pitch_ * sizeof(T));
    copies_.resize(params.n), missing_.reserve(params.n);
  }

  bool has_screen() const { return screen_.has_value(); }
  void reset_screen() {
    if (screen_) screen_->reset();
  }

  // For an indirect matrix, the column must have been passed to load_columns.
  const T* get_column(int j) const {
    return copies_.empty() ? params_.columns + int64_t(j) * params_.m : copies_[j];
  }

  void load_columns(const int* indices, int count) {
    if (copies_.empty()) return;
    missing_.clear();
    for (int i = 0; i < count; ++i) {
      if (!copies_[indices[i]]) missing_.push_back(indices[i]);
    }
    if (!missing_.empty()) copy_missing_columns();
  }

  // This must precede every other pass over a matrix that has means.
  void compute_means() const {
    const auto term = [](auto value, auto) PYCSX_LAMBDA { return value; };
    double* means = params_.means;
    sum_over_rows<false>(means, term, nullptr);
    SimdTeam::for_each(params_.n, [=, m = params_.m](int j) { means[j] /= m; });
  }

  void compute_squared_norms(double* out) const {
    sum_over_rows(out, [](auto value, auto) PYCSX_LAMBDA { return value * value; }, nullptr);
  }

  // out = A' vector.
  void correlate(const double* vector, double* out) const {
    sum_over_rows(out, [](auto value, auto factor) PYCSX_LAMBDA { return value * factor; }, vector);
  }

  // As Screen::correlate.
  void correlate_screened(const double* residual, const double* norms, const double* thresholds,
                          const double* is_inactive, double* out) {
    if (!screen_) return correlate(residual, out);
    screen_->correlate(residual, norms, thresholds, is_inactive, out);
  }

  // Sets entries (i, k) and (k, i) of `out` to the cosine of the columns in slots i and k, for i in
  // [first, size) and k <= i. The slots below `first` must be those of the earlier calls.
  void compute_cosines(int first, int size, const int* working_set, const double* inverse_norms,
                       float* out, int64_t out_pitch) {
    const int m = params_.m, thread_count = count_threads(int64_t(size - first) * size * m / 4);
    for (int i = first; i < size; ++i) {
      float* unit = unit_columns_ + i * pitch_;
      SimdTeam::for_each(
          m, [=, column = get_column(working_set[i]),
              scale = inverse_norms[working_set[i]]](int k) { unit[k] = column[k] * scale; });
    }
    constexpr int kWidth = kPanelWidth<float>;
    parallel_for_dynamic(
        thread_count, ceil_div(size - first, kWidth), [&](int64_t task, int worker) {
          const int begin = first + task * kWidth, width = min_i64(kWidth, size - begin);
          float* panel = panels_ + worker * kWidth * pitch_;
          pack_panel<float>({nullptr, unit_columns_, nullptr, 0, pitch_, size, true}, {0, m}, begin,
                            panel);
          multiply_panel(unit_columns_, pitch_, begin + width, panel, m, out + begin, out_pitch,
                         width, false);
          transpose_matrix(out + begin, out_pitch, out + begin * out_pitch, out_pitch, begin,
                           width);
        });
  }

 private:
  static constexpr int64_t kMinSharedValues = 1 << 19;

  // An odd number of cache lines, to avoid cache-set conflicts.
  static int64_t get_pitch(const LassoParams<T>& params) {
    return align_up<float>(params.m) | kPadding<float>;
  }

  int count_threads(int64_t value_count) const {
    return min_i64(thread_count_, 1 + value_count / kMinSharedValues);
  }

  void copy_missing_columns() {
    const int64_t m = params_.m, n = params_.n, count = missing_.size();
    const int64_t row_stride = params_.is_row_major ? n : 1,
                  column_stride = params_.is_row_major ? 1 : m;
    constexpr int kBlockRows = 8;
    const int thread_count = count_threads(8 * count * m);
    parallel_for(thread_count, ceil_div(m, kBlockRows), [&](int64_t block, int) {
      const int64_t first = block * kBlockRows, row_count = min_i64(kBlockRows, m - first);
      for (int64_t k = 0; k < count; ++k) {
        const T* source = params_.columns + missing_[k] * column_stride + first * row_stride;
        const T mean = params_.means ? params_.means[missing_[k]] : 0;
        T* destination = next_copy_ + k * pitch_ + first;
        for (int i = 0; i < row_count; ++i) destination[i] = source[i * row_stride] - mean;
      }
    });
    for (const int j : missing_) copies_[j] = next_copy_, next_copy_ += pitch_;
  }

  // Sets out[j] to the sum of term(A[i][j], vector[i]) over the rows i. `vector` may be null if
  // `term` ignores it.
  template <bool kMayHaveMeans = sizeof(T) == 8, typename Term>
  void sum_over_rows(double* out, Term term, const double* vector) const {
    constexpr int kAlignment = 32;  // so that no sum depends on the number of threads
    const int thread_count = count_threads(int64_t(params_.m) * params_.n);
    parallel_for_ranges(thread_count, ceil_div(params_.n, kAlignment), [&](Span range, int) {
      const Span columns{range.begin * kAlignment, min_i64(params_.n, range.end * kAlignment)};
      const auto run = [&](auto has_means) {
        params_.is_row_major ? sum_row_major<has_means>(out, term, vector, columns)
                             : sum_column_major<has_means>(out, term, vector, columns);
      };
      if constexpr (kMayHaveMeans) {
        if (params_.means) return run(std::true_type{});
      }
      run(std::false_type{});
    });
  }

  template <bool kHasMeans, typename Term>
  void sum_row_major(double* out, Term term, const double* vector, Span columns) const {
    constexpr int kBlockRows = 8;
    const int64_t n = params_.n;
    const double* means = params_.means;
    std::fill(out + columns.begin, out + columns.end, 0);
    const auto add_rows = [&](auto row_count, int64_t first) PYCSX_LAMBDA {
      const T* rows = params_.columns + first * n;
      double factors[kBlockRows] = {};
      if (vector) std::copy_n(vector + first, int(row_count), factors);
      constexpr int kCount = decltype(row_count)::value;
      SimdTeam::for_each(columns.size(), [=](int k) PYCSX_LAMBDA {
        const int64_t j = columns.begin + k;
        double total = 0;
        PYCSX_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const double value = rows[i * n + j];
          total += term(kHasMeans ? value - means[j] : value, factors[i]);
        }
        out[j] += total;
      });
    };
    int64_t first = 0;
    for (; first + kBlockRows <= params_.m; first += kBlockRows)
      add_rows(Constant<kBlockRows>{}, first);
    for (; first < params_.m; ++first) add_rows(Constant<1>{}, first);
  }

  template <bool kHasMeans, typename Term>
  void sum_column_major(double* out, Term term, const double* vector, Span columns) const {
    constexpr int kCount = kHasMeans ? 4 : 8, kWidth = kLanes<double>;
    const int m = params_.m;
    for (int64_t first = columns.begin; first < columns.end; first += kCount) {
      const T* values[kCount];
      double means[kCount], totals[kCount];
      for (int k = 0; k < kCount; ++k) {
        const int64_t j = min_i64(first + k, columns.end - 1);
        values[k] = params_.columns + j * m, means[k] = kHasMeans ? params_.means[j] : 0;
      }
      Vec<double> sums[kCount] = {};
      const auto add = [&](int i, auto... remaining) PYCSX_LAMBDA {
        const Vec<double> factor =
            vector ? load_as<double>(vector + i, remaining...) : Vec<double>{};
        PYCSX_UNROLL
        for (int k = 0; k < kCount; ++k) {
          Vec<double> value = load_as<double>(values[k] + i, remaining...);
          if constexpr (kHasMeans) {
            value -= means[k];
            ((value = make_lane_indices<double>() < remaining ? value : Vec<double>{}), ...);
          }
          sums[k] += term(value, factor);
        }
      };
      int i = 0;
      for (; i + kWidth <= m; i += kWidth) add(i);
      if (i < m) add(i, m - i);
      sum_each_vector(sums, totals);
      for (int k = 0; k < min_i64(kCount, columns.end - first); ++k) out[first + k] = totals[k];
    }
  }

  const LassoParams<T>& params_;
  const int64_t pitch_;
  const int thread_count_;
  float* panels_;        // (threads, pitch, panel width)
  float* unit_columns_;  // (capacity, pitch): the working set, normalized
  std::unique_ptr<T[]> storage_;
  T* next_copy_ = nullptr;
  std::vector<const T*> copies_;  // (n) for an indirect matrix: null until the column is loaded
  std::vector<int> missing_;
  std::optional<Screen<T>> screen_;
};

}  // namespace pycsx
