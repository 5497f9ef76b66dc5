// The loop primitives of the solvers that CPU and CUDA share, for one SIMD thread.
// core/cuda/warp_team.cuh and core/cuda/block_team.cuh implement them for a warp and a block.
#pragma once

#include <cmath>

#include "core/cpu/interrupt.h"
#include "core/cpu/simd.h"

namespace pycsx {

struct SimdTeam {
  using Doubles = Vec<double>;
  static constexpr int kWidth = kLanes<double>;

  static constexpr bool kFillsLazily = true;  // compute each row of cosines on first use

  static bool is_stopped() { return Interruptible::is_stopped(); }

  template <typename F>
  static PYCSX_INLINE void run_once(F&& body) {
    body();
  }

  // The calls of `body` are independent.
  template <typename F>
  static PYCSX_INLINE void for_each(int count, F body) {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

  // Like for_each, for a body that does not benefit from vectorization.
  template <typename F>
  static PYCSX_INLINE void for_each_scalar(int count, F body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  // Calls store(i, value(i)). value(i) must not depend on any store, and may be evaluated twice.
  template <typename Value, typename Store>
  static PYCSX_INLINE void gather(int count, Value value, Store store) {
    for_each_scalar(count, [=](int i) { store(i, value(i)); });
  }

  template <typename Term, typename Store>
  static PYCSX_INLINE double reduce_max(int count, Term term, Store store) {
    return reduce_max(count, [=](int i) PYCSX_LAMBDA {
      const double value = term(i);
      store(i, value);
      return value;
    });
  }

  static PYCSX_INLINE void prefetch(const double*, int, int) {}

  template <typename F>
  static PYCSX_INLINE auto reduce_sum(int count, F term) {
    decltype(term(0)) total = 0;
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < count; ++i) total += term(i);
    return total;
  }

  // Returns the maximum of zero and all terms, ignoring NaN.
  template <typename F>
  static PYCSX_INLINE double reduce_max(int count, F term) {
    double max_value = 0;
#pragma omp simd reduction(max : max_value)
    for (int i = 0; i < count; ++i) {
      const double value = term(i);
      max_value = value > max_value ? value : max_value;
    }
    return max_value;
  }

  // body(i, a, b, c, d) adds to four accumulators, whose sums are written to `totals`.
  template <typename U, typename F>
  static PYCSX_INLINE void accumulate(int count, U (&totals)[4], F body) {
    U a = 0, b = 0, c = 0, d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
    for (int i = 0; i < count; ++i) body(i, a, b, c, d);
    totals[0] = a, totals[1] = b, totals[2] = c, totals[3] = d;
  }

  // Writes the first `max_count` indices with |value| > threshold and returns their count.
  template <typename U>
  static int select_indices(const U* values, int count, double threshold, int* indices,
                            int max_count) {
    int selected_count = 0;
    for (int first = 0; first < count; first += 64) {
      uint64_t bits = 0;
      for (int offset = 0; offset < 64 && first + offset < count; offset += kLanes<U>) {
        bits |= mask_lanes_above(absolute(load_masked(values, first + offset, {0, count})),
                                 U(threshold))
                << offset;
      }
      for (; bits && selected_count < max_count; bits &= bits - 1)
        indices[selected_count++] = first + __builtin_ctzll(bits);
    }
    return selected_count;
  }

  // The next five functions require padded arrays, and an `end` on a padding boundary.

  // For each i in order, sets x[i] to update_coordinate(x[i], g[i], upper[i], lower[i]) and
  // subtracts that step times row(i) from g. Returns the largest step. The steps within one vector
  // stay in registers and are applied to the other entries of g together.
  template <typename Row, typename Update>
  static PYCSX_INLINE float sweep_coordinates(float* x, float* g, const float* upper,
                                              const float* lower, int size, Row row,
                                              Update update_coordinate) {
    using Floats = Vec<float>;
    constexpr int kFloats = kLanes<float>;
    const int end = round_up(size, kFloats);
    Floats max_step{};
    for (int first = 0; first < end; first += kFloats) {
      const Floats previous = load(x + first), high = load(upper + first),
                   low = load(lower + first);
      Floats gradient = load(g + first), updated = previous;
      // Zero coefficients that would stay zero are skipped until the next sweep.
      uint64_t active_lanes = mask_lanes_above(
          absolute(previous) + absolute(update_coordinate(previous, gradient, high, low)), 0.f);
      const float* rows[kFloats];
      float steps[kFloats];
      int count = 0;
      for (uint64_t remaining = active_lanes; remaining; remaining &= remaining - 1)
        rows[count++] = row(first + __builtin_ctzll(remaining));
      for (int k = 0; k < count; ++k, active_lanes &= active_lanes - 1) {
        const int lane = __builtin_ctzll(active_lanes);
        const Floats next = update_coordinate(previous, gradient, high, low),
                     step = splat_lane(next - previous, lane);
        gradient -= step * load(rows[k] + first);
        updated = make_lane_indices<float>() == lane ? next : updated;
        steps[k] = step[0];
      }
      store(x + first, updated);
      max_step = max_magnitude(max_step, updated - previous);
      subtract_row_vectors(
          g, g, end / kFloats, count, [&](int k) { return rows[k]; },
          [&](int k) { return steps[k]; });
    }
    return max_lanes(max_step);
  }

  static PYCSX_INLINE void subtract_scaled(double* destination, const double* row, double factor,
                                           int begin, int end) {
    for (int i = begin; i < end; i += kWidth)
      store(destination + i, load(destination + i) - load(row + i) * factor);
  }

  static PYCSX_INLINE double dot(const double* a, const double* b, int begin, int end) {
    // Iterate backward, so that the value that the caller stored last is loaded last.
    Doubles even{}, odd{};
    int i = end - kWidth;
    for (; i > begin; i -= 2 * kWidth) {
      even += load(a + i) * load(b + i), odd += load(a + i - kWidth) * load(b + i - kWidth);
    }
    if (i == begin) even += load(a + i) * load(b + i);
    return sum_lanes(even + odd);
  }

  // Stores a whole vector, because a scalar store cannot be forwarded to a vector load.
  static PYCSX_INLINE void store_element(double* values, int index, double value) {
    double* aligned = values + (index & -kWidth);
    store(aligned, make_lane_indices<double>() == index % kWidth ? splat(value) : load(aligned));
  }

  static PYCSX_INLINE void apply_rotation(double* a, double* b, double cosine, double sine,
                                          int begin, int end) {
    for (int i = begin & -kWidth; i < end; i += kWidth) {
      const Doubles u = load(a + i),
                    v = make_lane_indices<double>() + i >= begin ? load(b + i) : Doubles{};
      store(a + i, u * cosine + v * sine), store(b + i, v * cosine - u * sine);
    }
  }

  // out = base - the sum of row(k) * factor(k).
  template <typename U, typename Base, typename Row, typename Factor>
  static void subtract_rows(U* out, const Base* base, int length, int rows, Row row,
                            Factor factor) {
    const int vector_count = length / kLanes<U>, offset = vector_count * kLanes<U>,
              remaining = length - offset;
    // The hardware prefetcher follows only a few long rows at a time.
    const int block_rows = length * sizeof(*row(0)) < 2048 ? rows : 8;
    subtract_row_vectors(out, base, vector_count, min_i64(rows, block_rows), row, factor);
    for (int first = block_rows; first < rows; first += block_rows) {
      subtract_row_vectors(
          out, out, vector_count, min_i64(block_rows, rows - first),
          [&](int k) { return row(first + k); }, [&](int k) { return factor(first + k); });
    }
    if (remaining == 0) return;
    Vec<U> even = load_as<U>(base + offset, remaining), odd{};
    for (int k = 0; k < rows; ++k) {
      even -= load_as<U>(row(k) + offset, remaining) * factor(k);
      std::swap(even, odd);
    }
    store_masked(out, offset, {0, length}, even + odd);
  }

  // out = matrix @ vector.
  template <typename U>
  static void multiply_rows(const U* matrix, int rows, int length, const double* vector,
                            double* out) {
    multiply_selected_rows(
        rows, [=](int i) { return matrix + int64_t(i) * length; }, length, vector,
        [=](int i, double value) { out[i] = value; });
  }

  // Calls store(i, the product of row(i) and vector).
  template <typename Row, typename Store>
  static void multiply_selected_rows(int rows, Row row, int length, const double* vector,
                                     Store store) {
    for_each_block<8>(0, rows, [&](auto count, int first) {
      compute_product_block<count, 1>([=](int i) { return row(first + i); },
                                      [=](int) { return vector; }, length,
                                      [=](int i, int, double value) { store(first + i, value); });
    });
  }

  // out[i] = the squared norm of row i.
  template <typename U>
  static void compute_squared_norms(const U* matrix, int rows, int length, double* out) {
    for (int i = 0; i < rows; ++i, matrix += length) {
      const auto row = [=](int) { return matrix; };
      compute_product_block<1, 1>(row, row, length,
                                  [=](int, int, double value) { out[i] = value; });
    }
  }

  // Calls store(i, k, product of rows i and k) for i in [first, end) and k <= i.
  template <typename Row, typename Store>
  static void compute_lower_gram(int first, int end, Row row, int length, Store store) {
    constexpr int kBlockSize = kRegisterCount == 32 ? 4 : 3;
    for (int first_row = first; first_row < end; first_row += kBlockSize) {
      for (int first_column = 0; first_column < min_i64(end, first_row + kBlockSize);
           first_column += kBlockSize) {
        compute_product_block<kBlockSize, kBlockSize>(
            [=](int i) { return row(min_i64(first_row + i, end - 1)); },
            [=](int k) { return row(min_i64(first_column + k, end - 1)); }, length,
            [=](int i, int k, double value) {
              if (first_row + i < end && first_column + k <= first_row + i)
                store(first_row + i, first_column + k, value);
            });
      }
    }
  }

 private:
  // subtract_rows on a whole number of vectors, in as few passes as the registers allow.
  template <typename U, typename Base, typename Row, typename Factor>
  static PYCSX_INLINE void subtract_row_vectors(U* out, const Base* base, int vectors, int rows,
                                                Row row, Factor factor) {
    constexpr int kMaxCount = kRegisterCount / 2;
    for (int first = 0; first < vectors; first += kMaxCount) {
      dispatch_count<kMaxCount>(min_i64(kMaxCount, vectors - first), [&](auto count) PYCSX_LAMBDA {
        constexpr int kCount = count, kChains = kCount <= 2 ? 4 : kCount <= 4 ? 2 : 1;
        Vec<U> sums[kChains][kCount] = {};
        const auto accumulate_row = [&](int chain, int k) PYCSX_LAMBDA {
          const auto* values = row(k) + first * kLanes<U>;
          const U scale = factor(k);
          PYCSX_UNROLL
          for (int v = 0; v < kCount; ++v)
            sums[chain][v] += load_as<U>(values + v * kLanes<U>) * scale;
        };
        int k = 0;
        for (; k + kChains <= rows; k += kChains) {
          PYCSX_UNROLL
          for (int chain = 0; chain < kChains; ++chain) accumulate_row(chain, k + chain);
        }
        for (; k < rows; ++k) accumulate_row(0, k);
        PYCSX_UNROLL
        for (int v = 0; v < kCount; ++v) {
          PYCSX_UNROLL
          for (int chain = 1; chain < kChains; ++chain) sums[0][v] += sums[chain][v];
          store(out + (first + v) * kLanes<U>,
                load_as<U>(base + (first + v) * kLanes<U>) - sums[0][v]);
        }
      });
    }
  }

  template <int kRows, int kColumns, typename Row, typename Column, typename Store>
  static PYCSX_INLINE void compute_product_block(Row row, Column column, int length, Store store) {
    decltype(row(0)) rows[kRows];
    decltype(column(0)) columns[kColumns];
    for (int i = 0; i < kRows; ++i) rows[i] = row(i);
    for (int k = 0; k < kColumns; ++k) columns[k] = column(k);
    Doubles sums[kRows * kColumns] = {};
    const auto add = [&](int offset, auto... remaining) PYCSX_LAMBDA {
      Doubles values[kColumns];
      PYCSX_UNROLL
      for (int k = 0; k < kColumns; ++k)
        values[k] = load_as<double>(columns[k] + offset, remaining...);
      PYCSX_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Doubles value = load_as<double>(rows[i] + offset, remaining...);
        PYCSX_UNROLL
        for (int k = 0; k < kColumns; ++k) sums[i * kColumns + k] += value * values[k];
      }
    };
    int offset = 0;
    for (; offset + kWidth <= length; offset += kWidth) add(offset);
    if (offset < length) add(offset, length - offset);
    double totals[kRows * kColumns];
    sum_each_vector(sums, totals);
    PYCSX_UNROLL
    for (int n = 0; n < kRows * kColumns; ++n) store(n / kColumns, n % kColumns, totals[n]);
  }
};

}  // namespace pycsx
