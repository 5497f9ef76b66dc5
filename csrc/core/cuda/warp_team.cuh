// The loop primitives of core/cpu/team.h, for a warp. Each function that writes memory synchronizes
// the warp before and after, so the scalar code between calls may read any address.
//
// The loops are bound by memory latency, so they issue several loads before using the first.
#pragma once

#include "core/complex.h"
#include "core/cuda/block.cuh"

namespace pycsx {

struct WarpTeam {
  static constexpr unsigned kFullMask = 0xffffffffu;
  static constexpr int kThreadsPerBlock = 128;
  static constexpr bool kFillsLazily = false;

  static Grid make_grid(int64_t team_count) {
    return {ceil_div(team_count, kThreadsPerBlock / kWarpSize), kThreadsPerBlock};
  }
  static PYCSX_DEVICE int64_t get_team_index() {
    return int64_t(blockIdx.x) * get_warp_count() + get_warp_index();
  }

  static PYCSX_DEVICE bool is_stopped() { return false; }

  template <typename F>
  static PYCSX_DEVICE void for_each(int count, F body) {
    __syncwarp();
    for (int i = get_lane_index(); i < count; i += kWarpSize) body(i);
    __syncwarp();
  }

  template <typename F>
  static PYCSX_DEVICE void for_each_scalar(int count, F body) {
    for_each(count, body);
  }

  template <typename Value, typename Store>
  static PYCSX_DEVICE void gather(int count, Value value, Store store) {
    __syncwarp();
    for_each_prefetched<kPrefetchDepth>(get_lane_index(), count, kWarpSize, value, store);
    __syncwarp();
  }

  template <typename F>
  static PYCSX_DEVICE void run_once(F&& body) {
    for_each(1, [&](int) { body(); });
  }

  template <typename F>
  static PYCSX_DEVICE auto reduce_sum(int count, F term) {
    decltype(term(0)) total = 0;
    for_each_prefetched<kPrefetchDepth>(get_lane_index(), count, kWarpSize, term,
                                        [&](int, auto t) { total += t; });
    return warp_sum(total);
  }

  template <typename F>
  static PYCSX_DEVICE double reduce_max(int count, F term) {
    double max_value = 0;
    gather(count, term, [&](int, double value) { max_value = fmax(max_value, value); });
    return warp_max(max_value);
  }

  template <typename Term, typename Store>
  static PYCSX_DEVICE double reduce_max(int count, Term term, Store store) {
    double max_value = 0;
    gather(count, term,
           [&](int i, double value) { store(i, value), max_value = fmax(max_value, value); });
    return warp_max(max_value);
  }

  static PYCSX_DEVICE int select_indices(const double* values, int count, double threshold,
                                         int* indices, int max_count) {
    int selected_count = 0;
    gather(
        ceil_div_i32(count, kWarpSize) * kWarpSize,
        [=](int i) { return values[min(i, count - 1)]; },
        [&](int i, double value) {
          const bool is_selected = i < count && fabs(value) > threshold;
          const unsigned ballot = __ballot_sync(kFullMask, is_selected);
          const int output_index = selected_count + __popc(ballot & ((1u << get_lane_index()) - 1));
          if (is_selected && output_index < max_count) indices[output_index] = i;
          selected_count += __popc(ballot);
        });
    return min(selected_count, max_count);
  }

  // The steps of 32 coordinates stay in registers and are applied to the other entries of g
  // together.
  template <typename Row, typename Update>
  static PYCSX_DEVICE float sweep_coordinates(float* x, float* g, const float* upper,
                                              const float* lower, int size, Row row,
                                              Update update_coordinate) {
    float max_step = 0;
    for (int first = 0; first < size; first += kWarpSize) {
      const int i = min(first + get_lane_index(), size - 1);
      const float previous = x[i], high = upper[i], low = lower[i];
      float gradient = g[i], applied_step = 0;
      const bool is_active = previous != 0 || update_coordinate(previous, gradient, high, low) != 0;
      for_each_lane<16>(
          __ballot_sync(kFullMask, is_active && first + get_lane_index() < size),
          [=](int source_lane) { return row(first + source_lane)[i]; },
          [&](int source_lane, float cosine) {
            const float step = update_coordinate(previous, gradient, high, low) - previous;
            if (get_lane_index() == source_lane) applied_step = step;
            gradient -= __shfl_sync(kFullMask, step, source_lane) * cosine;
          });
      if (applied_step != 0) x[i] = previous + applied_step;
      max_step = fmaxf(max_step, fabsf(applied_step));
      const unsigned updated_lanes = __ballot_sync(kFullMask, applied_step != 0);
      for (int chunk = 0; updated_lanes && chunk < size; chunk += 4 * kWarpSize) {
        // Accesses past `size` are in padding, whose values are never used.
        const int k = chunk + 4 * get_lane_index(), load_index = k < size ? k : 0;
        Float4 gradients = k < size ? *reinterpret_cast<const Float4*>(g + k) : Float4{};
        for_each_lane<8>(
            updated_lanes,
            [=](int source_lane) {
              return *reinterpret_cast<const Float4*>(row(first + source_lane) + load_index);
            },
            [&](int source_lane, const Float4& cosines) {
              const float step = __shfl_sync(kFullMask, applied_step, source_lane);
              PYCSX_UNROLL
              for (int j = 0; j < 4; ++j) gradients.values[j] -= step * cosines.values[j];
            });
        if (k < size) *reinterpret_cast<Float4*>(g + k) = gradients;
      }
      __syncwarp();
    }
    return warp_max(max_step);
  }

  static PYCSX_DEVICE void prefetch(const double* row, int begin, int end) {
    if (const int k = begin + 16 * get_lane_index(); k < end + 15) {
      asm("prefetch.global.L1 [%0];" ::"l"(row + min(k, end - 1)));
    }
  }

  static PYCSX_DEVICE void subtract_scaled(double* destination, const double* row, double factor,
                                           int begin, int end) {
    gather(
        end - begin, [=](int k) { return destination[begin + k] - row[begin + k] * factor; },
        [=](int k, double value) { destination[begin + k] = value; });
  }

  template <typename U, typename V>
  static PYCSX_DEVICE double dot(const U* a, const V* b, int begin, int end) {
    return reduce_sum(end - begin, [=](int k) { return double(a[begin + k]) * b[begin + k]; });
  }

  static PYCSX_DEVICE void store_element(double* values, int index, double value) {
    run_once([=] { values[index] = value; });
  }

  static PYCSX_DEVICE void apply_rotation(double* a, double* b, double cosine, double sine,
                                          int begin, int end) {
    gather(
        end - begin, [=](int k) { return Complex<double>{a[begin + k], b[begin + k]}; },
        [=](int k, Complex<double> pair) {
          const auto rotated = multiply_complex<true>(pair, Complex<double>{cosine, sine});
          a[begin + k] = rotated.re, b[begin + k] = rotated.im;
        });
  }

  template <typename Base, typename Row, typename Factor>
  static PYCSX_DEVICE void subtract_rows(double* out, const Base* base, int length, int rows,
                                         Row row, Factor factor) {
    __syncwarp();
    for (int first = 0; first < length;) {
      first += length - first > 2 * kWarpSize
                   ? subtract_columns<4, 4>(out, base, first, length, rows, row, factor)
                   : subtract_columns<1, 16>(out, base, first, length, rows, row, factor);
    }
    __syncwarp();
  }

  template <typename U>
  static PYCSX_DEVICE void multiply_rows(const U* matrix, int rows, int length,
                                         const double* vector, double* out) {
    for_each_product(
        rows, [=](int i) { return dot(matrix + int64_t(i) * length, vector, 0, length); },
        [=](int i, double value) { out[i] = value; });
  }

  template <typename U>
  static PYCSX_DEVICE void compute_squared_norms(const U* matrix, int rows, int length,
                                                 double* out) {
    const auto row = [=](int i) { return matrix + int64_t(i) * length; };
    for_each_product(
        rows, [=](int i) { return dot(row(i), row(i), 0, length); },
        [=](int i, double value) { out[i] = value; });
  }

  template <typename Row, typename Store>
  static PYCSX_DEVICE void compute_lower_gram(int first, int end, Row row, int length,
                                              Store store) {
    for (int i = first; i < end; ++i) {
      for_each_product(
          i + 1, [=](int k) { return dot(row(i), row(k), 0, length); },
          [=](int k, double value) { store(i, k, value); });
    }
  }

 private:
  static constexpr int kPrefetchDepth = 4;

  struct alignas(16) Float4 {
    float values[4];
  };

  // Calls consume(n, load(n)) for each set bit n in order, with kDepth loads in flight.
  template <int kDepth, typename Load, typename Consume>
  static PYCSX_DEVICE void for_each_lane(unsigned lanes, Load load, Consume consume) {
    while (lanes) {
      decltype(load(0)) loaded[kDepth];
      unsigned remaining = lanes;
      PYCSX_UNROLL
      for (int j = 0; j < kDepth; ++j, remaining &= remaining - 1)
        loaded[j] = load(__ffs(remaining ? remaining : lanes) - 1);
      PYCSX_UNROLL
      for (int j = 0; j < kDepth; ++j, lanes &= lanes - 1) {
        if (lanes) consume(__ffs(lanes) - 1, loaded[j]);
      }
    }
  }

  // Computes kColumns columns per lane, starting at `first`. Returns the number of columns covered.
  template <int kColumns, int kRows, typename Base, typename Row, typename Factor>
  static PYCSX_DEVICE int subtract_columns(double* out, const Base* base, int first, int length,
                                           int rows, Row row, Factor factor) {
    double totals[kColumns] = {};
    int columns[kColumns];
    PYCSX_UNROLL
    for (int c = 0; c < kColumns; ++c)
      columns[c] = min(first + c * kWarpSize + get_lane_index(), length - 1);
    for (int first_row = 0; first_row < rows; first_row += kWarpSize) {
      // Each lane loads one row's address. Lanes past the end repeat the last row with weight 0.
      const int row_index = min(first_row + get_lane_index(), rows - 1);
      const auto address = reinterpret_cast<uintptr_t>(row(row_index));
      const double weight = row_index == first_row + get_lane_index() ? factor(row_index) : 0;
      for (int k = 0; k < min(kWarpSize, rows - first_row); k += kRows) {
        std::decay_t<decltype(*row(0))> values[kRows][kColumns];
        PYCSX_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto* line =
              reinterpret_cast<decltype(row(0))>(__shfl_sync(kFullMask, address, k + r));
          PYCSX_UNROLL
          for (int c = 0; c < kColumns; ++c) values[r][c] = line[columns[c]];
        }
        PYCSX_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const double row_factor = __shfl_sync(kFullMask, weight, k + r);
          PYCSX_UNROLL
          for (int c = 0; c < kColumns; ++c) totals[c] += values[r][c] * row_factor;
        }
      }
    }
    PYCSX_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      if (first + c * kWarpSize + get_lane_index() < length)
        out[columns[c]] = base[columns[c]] - totals[c];
    }
    return kColumns * kWarpSize;
  }

  // The whole warp computes each product, and lane 0 stores it.
  template <typename Product, typename Store>
  static PYCSX_DEVICE void for_each_product(int count, Product product, Store store) {
    for (int i = 0; i < count; ++i) {
      const double value = product(i);
      if (get_lane_index() == 0) store(i, value);
    }
    __syncwarp();
  }
};

}  // namespace pycsx
