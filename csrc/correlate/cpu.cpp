#include <algorithm>

#include "core/cpu/simd.h"
#include "correlate/params.h"

namespace pycsx {
namespace {

constexpr int kMaxBlockRows = 16;  // rows that stay in cache for all signals

// A hash of `row` in [1, 2), so that edits to several rows do not cancel in the checksum.
double compute_row_weight(uint64_t row) {
  uint64_t hash = (row + 1) * 0x9E3779B97F4A7C15ull;
  hash = (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9ull;
  return 1 + int64_t((hash ^ hash >> 29) >> 12) * 0x1p-52;
}

// Adds factors[i] * row i to `out` and, if kWithChecksum, weights[i] * row i to `checksum`.
template <bool kWithChecksum, typename T>
void accumulate_rows(const T* rows, int row_count, int n, const double* factors, double* out,
                     const double* weights, double* checksum) {
  constexpr int kWidth = kLanes<double>;
  for_each_block<4>(0, n / kWidth, [&](auto count, int64_t first) PYCSX_LAMBDA {
    constexpr int kCount = count;
    const int64_t offset = first * kWidth;
    Vec<double> sums[kCount], checksums[kCount];
    PYCSX_UNROLL
    for (int v = 0; v < kCount; ++v) {
      sums[v] = load(out + offset + v * kWidth),
      checksums[v] = load(checksum + offset + v * kWidth);
    }
    const T* row = rows + offset;
    for (int i = 0; i < row_count; ++i, row += n) {
      PYCSX_UNROLL
      for (int v = 0; v < kCount; ++v) {
        const Vec<double> values = load_as<double>(row + v * kWidth);
        sums[v] += values * factors[i];
        if (kWithChecksum) checksums[v] += values * weights[i];
      }
    }
    PYCSX_UNROLL
    for (int v = 0; v < kCount; ++v) {
      store(out + offset + v * kWidth, sums[v]);
      if (kWithChecksum) store(checksum + offset + v * kWidth, checksums[v]);
    }
  });
  for (int j = n / kWidth * kWidth; j < n; ++j) {
    for (int64_t i = 0; i < row_count; ++i) {
      out[j] += rows[i * n + j] * factors[i];
      if (kWithChecksum) checksum[j] += rows[i * n + j] * weights[i];
    }
  }
}

}  // namespace

template <typename T>
void correlate(const CorrelateParams<T>& params, const LaunchContext&) {
  const int n = params.n;
  std::fill_n(params.correlations, params.batch * n, 0.0);
  std::fill_n(params.checksum, n, 0.0);
  // Rows that are a page or more apart compete for the ways of one cache set.
  const int block_rows = n * sizeof(T) < 4096 ? kMaxBlockRows : kMaxBlockRows / 2;
  for (int first = 0; first < params.m; first += block_rows) {
    const int row_count = min_i64(block_rows, params.m - first);
    double factors[kMaxBlockRows], weights[kMaxBlockRows];
    for (int i = 0; i < row_count; ++i) weights[i] = compute_row_weight(first + i);
    for (int64_t signal = 0; signal < params.batch; ++signal) {
      std::copy_n(params.y + signal * params.m + first, row_count, factors);
      const auto accumulate = signal == 0 ? accumulate_rows<true, T> : accumulate_rows<false, T>;
      accumulate(params.matrix + int64_t(first) * n, row_count, n, factors,
                 params.correlations + signal * n, weights, params.checksum);
    }
  }
}

template void correlate(const CorrelateParams<float>&, const LaunchContext&);
template void correlate(const CorrelateParams<double>&, const LaunchContext&);

}  // namespace pycsx
