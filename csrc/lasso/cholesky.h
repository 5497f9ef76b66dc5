// The Cholesky factorization R'R of a normalized Gram matrix, with column insertion and removal.
#pragma once

#include <cmath>

#include "lasso/layout.h"

namespace pycsx {

// Each stored row is zero up to and including the diagonal, and in its padding. The reciprocal of
// the diagonal is stored separately.
template <typename Team>
class Cholesky {
 public:
  PYCSX_TEAM Cholesky(double* matrix, int pitch, double* inverse_diagonal)
      : matrix_(matrix), inverse_diagonal_(inverse_diagonal), pitch_(pitch) {}

  PYCSX_TEAM double* row(int i) const { return matrix_ + i * int64_t(pitch_); }

  // Factorizes columns [first, size). The caller has stored their cosines on and above the
  // diagonal.
  PYCSX_TEAM void extend(int first, int size, double* scratch) const {
    const int end = align_up<double>(size);
    for (int i = 0; i < size && first < size; ++i) {
      // Aligned vectors are computed in `scratch`; only the new columns are copied back.
      const int first_written = i >= first ? i + 1 : first,
                begin = align_down<double>(i > first ? i : first);
      double* current_row = row(i);
      Team::subtract_rows(
          scratch + begin, current_row + begin, end - begin, i,
          [=, self = *this](int k) { return self.row(k) + begin; },
          [=, self = *this](int k) { return self.row(k)[i]; });
      const bool is_new_row = i >= first;
      const double inverse_pivot = is_new_row
                                       ? 1 / std::sqrt(kRidge + (scratch[i] > 0 ? scratch[i] : 0))
                                       : inverse_diagonal_[i];
      Team::run_once([&] { inverse_diagonal_[i] = inverse_pivot; });
      Team::for_each(end - begin, [=](int n) {
        const int k = begin + n;
        const double previous = is_new_row ? 0 : current_row[k], value = scratch[k] * inverse_pivot;
        current_row[k] = k >= size ? 0 : k >= first_written ? value : previous;
      });
    }
  }

  // Replaces column i by a unit column orthogonal to all others, so no data has to move.
  PYCSX_TEAM void remove(int i, int size, double* scratch) const {
    const int end = align_up<double>(size), begin = align_down<double>(i);
    Team::for_each(end - begin, [=, current_row = row(i)](int k) {
      scratch[begin + k] = current_row[begin + k], current_row[begin + k] = 0;
    });
    Team::for_each_scalar(i, [=, self = *this](int k) { self.row(k)[i] = 0; });
    for (int k = i + 1; k < size; ++k) {
      prefetch_row(k + kPrefetchDistance, size);
      const double ratio = scratch[k] * inverse_diagonal_[k];
      if (ratio == 0) continue;
      const double cosine = 1 / std::sqrt(1 + ratio * ratio);
      Team::run_once([&] { inverse_diagonal_[k] *= cosine; });
      Team::apply_rotation(row(k), scratch, cosine, ratio * cosine, k + 1, end);
    }
  }

  PYCSX_TEAM void solve(double* v, int size) const {
    const int end = align_up<double>(size);
    Team::for_each(end - size, [=](int k) { v[size + k] = 0; });
    for (int i = 0; i < size; ++i) {
      prefetch_row(i + kPrefetchDistance, size);
      if (v[i] != 0)
        Team::subtract_scaled(v, row(i), v[i] * inverse_diagonal_[i], align_down<double>(i), end);
    }
    Team::for_each(size,
                   [=, inverse_pivot = inverse_diagonal_](int i) { v[i] *= inverse_pivot[i]; });
    for (int i = size - 1; i >= 0; --i) {
      prefetch_row(i - kPrefetchDistance, size);
      const double value =
          (v[i] - Team::dot(row(i), v, align_down<double>(i), end)) * inverse_diagonal_[i];
      Team::store_element(v, i, value);
    }
  }

 private:
  // Keeps the Newton step finite for linearly dependent columns. The step then follows their null
  // direction until one of them is removed.
  static constexpr double kRidge = 1e-13;

  static constexpr int kPrefetchDistance = 3;  // rows

  PYCSX_TEAM void prefetch_row(int i, int size) const {
    if (i >= 0 && i < size) Team::prefetch(row(i), i, size);
  }

  double *matrix_, *inverse_diagonal_;
  int pitch_;
};

}  // namespace pycsx
