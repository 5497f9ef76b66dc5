// The `Projections` of omp/pursuit.h for a CPU.
//
// The rows are stored in blocks of columns, so that a step reads memory sequentially. One pass
// eliminates the earlier rows from the new one, updates the correlations and finds their peaks.
//
// That pass is bound by the bandwidth of the caches. The columns that correlate best are likely to
// be selected soon, so their rows share the pass and are cached. A cached row then needs only the
// later projections. The selected columns do not change.
#pragma once

#include <algorithm>

#include "core/cpu/simd.h"
#include "omp/pursuit.h"

namespace pycsx {

template <typename T>
class CpuProjections {
 public:
  // Returns the number of values of type T in `memory`.
  static int64_t get_size(const OmpParams<T>& params) {
    const int64_t block_count = ceil_div(params.n, kBlockSize);
    return block_count * (get_block_pitch(params) + (kSlotCount + 2) * kBlockSize) +
           round_up((kMaxGroupSize - 1) * params.max_nonzero_count, kBlockSize);
  }

  CpuProjections(const OmpParams<T>& params, T* memory)
      : params_(params),
        block_count_(ceil_div(params.n, kBlockSize)),
        block_pitch_(get_block_pitch(params)),
        row_size_(int64_t(block_count_) * kBlockSize),
        correlations_(memory),
        peaks_(correlations_ + row_size_),
        cached_rows_(peaks_ + row_size_),
        rows_(cached_rows_ + kSlotCount * row_size_),
        group_factors_(rows_ + block_count_ * block_pitch_) {
    std::fill(correlations_ + params.n, correlations_ + row_size_, T(0));
  }

  void reset(const T* correlations, double scale) {
    T* out = correlations_;
#pragma omp simd
    for (int j = 0; j < params_.n; ++j) out[j] = correlations[j] * scale;
    for (int block = 0; block < block_count_; ++block) update_peak(block);
    std::fill_n(cached_columns_, kSlotCount, -1), next_slot_ = 0;
  }

  T get_correlation(int column) const { return correlations_[column]; }

  // Returns the first index of the largest magnitude.
  PYCSX_INLINE int find_best_column() const {
    Vec<T> peak = load(peaks_), best_block{}, block_index{};
    for (int block = 1; block < block_count_; ++block) {
      const Vec<T> value = load(peaks_ + block * kLanes<T>);
      block_index += 1;
      best_block = value > peak ? block_index : best_block, peak = maximum(peak, value);
    }
    const T magnitude = max_lanes(peak);
    const int first = int(-max_lanes(peak == magnitude ? -best_block : -block_index)) * kBlockSize;
    uint64_t is_smaller = 0;
    PYCSX_UNROLL
    for (int offset = 0; offset < kBlockSize; offset += kLanes<T>) {
      const Vec<T> negated = -absolute(load(correlations_ + first + offset));
      is_smaller |= mask_lanes_above(negated, -magnitude) << offset;
    }
    return first + __builtin_ctzll(~is_smaller);
  }

  // Copies the first `count` entries of a column to `out`, and returns their squared norm.
  PYCSX_INLINE T copy_column(int column, int count, T* out) const {
    const T* source = rows_ + column / kBlockSize * block_pitch_ + column % kBlockSize;
    T even = 0, odd = 0;
    for (int k = 0; k < count; ++k, source += kBlockSize) {
      out[k] = *source, even += *source * *source;
      std::swap(even, odd);
    }
    return even + odd;
  }

  void append_row(const NewRow<T>& row) {
    const int slot =
        std::find(cached_columns_, cached_columns_ + kSlotCount, row.column) - cached_columns_;
    if (slot < kSlotCount) {
      cached_columns_[slot] = -1;
      return eliminate<1>(row, {cached_rows_ + slot * row_size_}, {}, cached_step_counts_[slot]);
    }
    const int64_t bytes = row.index * row_size_ * sizeof(T);
    if (!params_.gram || row.index < kMinGroupRowCount || bytes < kMinGroupBytes ||
        row.index + kMaxGroupSize > params_.max_nonzero_count) {
      return eliminate<1>(row, {row.gram_row}, {}, 0);
    }
    bytes < kMinLargeGroupBytes ? eliminate_group<2>(row) : eliminate_group<kMaxGroupSize>(row);
  }

 private:
  static constexpr int kBlockVectors = 4, kBlockSize = kBlockVectors * kLanes<T>;
  static constexpr int kMaxGroupSize = 3, kSlotCount = 8;
  // A group pays once the rows no longer fit in the L1 cache, and a larger one beyond the L2 cache.
  static constexpr int kMinGroupRowCount = 8, kMinGroupBytes = 32 << 10,
                       kMinLargeGroupBytes = 400 << 10;

  // An odd number of rows spreads the blocks over the cache sets.
  static int64_t get_block_pitch(const OmpParams<T>& params) {
    return int64_t(params.max_nonzero_count | 1) * kBlockSize;
  }

  PYCSX_INLINE void update_peak(int block) {
    Vec<T> peak{};
    PYCSX_UNROLL
    for (int offset = 0; offset < kBlockSize; offset += kLanes<T>)
      peak = max_magnitude(peak, load(correlations_ + block * kBlockSize + offset));
    store(peaks_ + block * kLanes<T>, peak);
  }

  // Eliminates from `row`, and from the rows of the best columns that are not cached yet.
  template <int kGroupSize>
  void eliminate_group(const NewRow<T>& row) {
    int excluded_columns[kSlotCount + kGroupSize], excluded_count = 0, column = row.column;
    T excluded_values[kSlotCount + kGroupSize];
    const auto exclude_column = [&](int j) {
      excluded_columns[excluded_count] = j;
      excluded_values[excluded_count++] = std::exchange(correlations_[j], T(0));
      update_peak(j / kBlockSize);
    };
    for (const int cached : cached_columns_) {
      if (cached >= 0) exclude_column(cached);
    }
    const T* bases[kGroupSize] = {row.gram_row};
    T* outputs[kGroupSize] = {};
    for (int g = 1; g < kGroupSize; ++g) {
      exclude_column(column);
      cached_columns_[next_slot_] = column = find_best_column();
      cached_step_counts_[next_slot_] = row.index;
      copy_column(column, row.index, group_factors_ + (g - 1) * row.index);
      bases[g] = params_.gram + column * int64_t(params_.n);
      outputs[g] = cached_rows_ + next_slot_ * row_size_;
      next_slot_ = (next_slot_ + 1) % kSlotCount;
    }
    while (excluded_count--)
      correlations_[excluded_columns[excluded_count]] = excluded_values[excluded_count];
    eliminate<kGroupSize>(row, bases, outputs, 0);
  }

  // Subtracts the projections from `first_row` on from each of `bases`. The first result becomes
  // the new row, and the others go to `outputs`.
  template <int kGroupSize>
  __attribute__((noinline)) void eliminate(const NewRow<T> row, const T* const (&bases)[kGroupSize],
                                           T* const (&outputs)[kGroupSize], int first_row) {
    const int n = params_.n, block_count = block_count_;
    const T* factors[kGroupSize] = {row.factors};
    for (int g = 1; g < kGroupSize; ++g) factors[g] = group_factors_ + (g - 1) * row.index;
    // The direction alternates, so that a pass starts with the blocks that are still in cache.
    const int direction = (is_reversed_ = !is_reversed_) ? -1 : 1;
    for (int i = 0, block = direction > 0 ? 0 : block_count - 1; i < block_count;
         ++i, block += direction) {
      const int first = block * kBlockSize;
      T* source = rows_ + block * block_pitch_ + first_row * kBlockSize;
      // A single row alternates between two sums, to hide the latency of the multiply-add.
      Vec<T> sums[kGroupSize + 1][kBlockVectors] = {};
      const auto accumulate_row = [&](int k, int chain) PYCSX_LAMBDA {
        Vec<T> scales[kGroupSize];
        PYCSX_UNROLL
        for (int g = 0; g < kGroupSize; ++g) scales[g] = splat(factors[g][k]);
        PYCSX_UNROLL
        for (int v = 0; v < kBlockVectors; ++v, source += kLanes<T>) {
          const Vec<T> value = kGroupSize > 1 ? keep_in_register(load(source)) : load(source);
          PYCSX_UNROLL
          for (int g = 0; g < kGroupSize; ++g) sums[g + chain][v] += value * scales[g];
        }
      };
      for (int g = 0; g < kGroupSize; ++g) {
        for (int offset = 0; offset < kBlockSize; offset += 64 / sizeof(T))
          __builtin_prefetch(bases[g] + first + 2 * direction * kBlockSize + offset);
      }
      int k = first_row;
      for (; kGroupSize == 1 && k + 2 <= row.index; k += 2)
        accumulate_row(k, 0), accumulate_row(k + 1, 1);
      for (; k < row.index; ++k) accumulate_row(k, 0);
      Vec<T> peak{};
      PYCSX_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const int offset = first + v * kLanes<T>;
        const Vec<T> sum = kGroupSize == 1 ? sums[0][v] + sums[1][v] : sums[0][v];
        const Vec<T> value = (load_padded(bases[0], offset, n) - sum) * row.inverse_pivot;
        const Vec<T> correlation = load(correlations_ + offset) - value * row.coordinate;
        store(source + v * kLanes<T>, value), store(correlations_ + offset, correlation);
        peak = max_magnitude(peak, correlation);
        PYCSX_UNROLL
        for (int g = 1; g < kGroupSize; ++g)
          store(outputs[g] + offset, load_padded(bases[g], offset, n) - sums[g][v]);
      }
      store(peaks_ + block * kLanes<T>, peak);
    }
  }

  static PYCSX_INLINE Vec<T> load_padded(const T* values, int offset, int size) {
    if (__builtin_expect(offset + kLanes<T> <= size, true)) return load(values + offset);
    return offset < size ? load_as<T>(values + offset, size - offset) : Vec<T>{};
  }

  const OmpParams<T>& params_;
  const int block_count_;
  const int64_t block_pitch_, row_size_;
  T* const correlations_;
  T* const peaks_;  // for each block, the largest magnitude in each lane
  T *const cached_rows_, *const rows_, *const group_factors_;
  int cached_columns_[kSlotCount], cached_step_counts_[kSlotCount];  // an empty slot has column -1
  int next_slot_ = 0;
  bool is_reversed_ = false;
};

}  // namespace pycsx
