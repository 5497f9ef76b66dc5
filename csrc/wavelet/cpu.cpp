#include <algorithm>

#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "core/cpu/simd.h"
#include "wavelet/params.h"

namespace pycsx {
namespace {

constexpr int kMinSharedValues = 1 << 16;  // a smaller level stays in one core's cache

// Selects the even or the odd samples of two vectors, for samples of kParts values.
template <int kParts, int kPhase>
struct PhaseShuffle {
  static constexpr int get_index(int j) { return (j / kParts * 2 + kPhase) * kParts + j % kParts; }
};

// Alternates the samples of one half of two vectors.
template <int kWidth, int kParts, int kHalf>
struct MergeShuffle {
  static constexpr int get_index(int j) {
    const int i = j + kHalf * kWidth;
    return i / kParts % 2 * kWidth + i / kParts / 2 * kParts + i % kParts;
  }
};

// `even` and `odd` have `length` values each.
template <int kParts, typename T>
PYCSX_INLINE void split_phases(const T* samples, T* even, T* odd, int length) {
  int i = 0;
  for (; i + kLanes<T> <= length; i += kLanes<T>) {
    const Vec<T> a = load(samples + 2 * i), b = load(samples + 2 * i + kLanes<T>);
    store(even + i, shuffle<PhaseShuffle<kParts, 0>>(a, b));
    store(odd + i, shuffle<PhaseShuffle<kParts, 1>>(a, b));
  }
  for (; i < length; ++i)
    even[i] = samples[2 * i - i % kParts], odd[i] = samples[2 * i - i % kParts + kParts];
}

template <int kParts, typename T>
PYCSX_INLINE void merge_phases(const T* even, const T* odd, T* samples, int length) {
  int i = 0;
  for (; i + kLanes<T> <= length; i += kLanes<T>) {
    const Vec<T> a = load(even + i), b = load(odd + i);
    store(samples + 2 * i, shuffle<MergeShuffle<kLanes<T>, kParts, 0>>(a, b));
    store(samples + 2 * i + kLanes<T>, shuffle<MergeShuffle<kLanes<T>, kParts, 1>>(a, b));
  }
  for (; i < length; ++i)
    samples[2 * i - i % kParts] = even[i], samples[2 * i - i % kParts + kParts] = odd[i];
}

// Two weighted sums of the same rows, which halves the loads per multiply-add.
template <typename T>
struct RowSumPair {
  int count;
  T weights[kMaxWaveletTaps][2];
  const T* rows[kMaxWaveletTaps];

  // The forward transform's two bands, or the inverse's two adjacent samples.
  RowSumPair(const WaveletParams<T>& params) : count(params.filters.count) {
    const auto& taps = params.filters.taps;
    for (int k = 0; k < count; ++k) {
      for (int b = 0; b < 2; ++b)
        weights[k][b] = params.inverse ? taps[k & 1][(k | 1) - b] : taps[b][k];
    }
  }

  void write(T* first_out, T* second_out, int length) const {
    const int vector_count = length / kLanes<T>, tail = vector_count * kLanes<T>;
    for_each_block<4>(0, vector_count, [&](auto vectors, int first) PYCSX_LAMBDA {
      constexpr int kVectors = vectors;
      const int64_t offset = first * kLanes<T>;
      Vec<T> sums[2][kVectors] = {};
      for (int k = 0; k < count; ++k) {
        PYCSX_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec<T> value = keep_in_register(load(rows[k] + offset + v * kLanes<T>));
          sums[0][v] += value * weights[k][0], sums[1][v] += value * weights[k][1];
        }
      }
      PYCSX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(first_out + offset + v * kLanes<T>, sums[0][v]);
        store(second_out + offset + v * kLanes<T>, sums[1][v]);
      }
    });
    for (int i = tail; i < length; ++i) {
      T first_sum = 0, second_sum = 0;
      for (int k = 0; k < count; ++k)
        first_sum += rows[k][i] * weights[k][0], second_sum += rows[k][i] * weights[k][1];
      first_out[i] = first_sum, second_out[i] = second_sum;
    }
  }
};

// Pair j of the inverse transform is the samples 2j + shift and 2j + shift + 1. Its term k is the
// coefficient at j + get_inverse_offset(k) in band k & 1.
inline int get_inverse_shift(int tap_count) { return ~(tap_count / 2) & 1; }
inline int get_inverse_offset(int tap_count, int k) {
  return (get_inverse_shift(tap_count) + (k | 1) - tap_count / 2) >> 1;
}

// Transforms one level of rows of `size` samples. The even and odd samples, or the two bands, are
// first copied to `scratch` and extended periodically, so a row can be transformed in place.
template <int kParts, typename T>
void transform_rows(const WaveletParams<T>& params, const T* in, T* out, Span rows, int size,
                    T* scratch) {
  const int tap_count = params.filters.count, half = size / 2, length = half * kParts;
  const int margin = (tap_count / 4 + 1) * kParts, shift = get_inverse_shift(tap_count);
  const int64_t padding = round_up(margin, 16), pitch = round_up(length, 16) + 2 * padding;
  T *first = scratch + padding, *second = first + pitch;
  T *even = scratch + 2 * pitch, *odd = even + pitch;
  RowSumPair<T> pair(params);
  for (int k = 0; k < tap_count; ++k) {
    const int index = tap_count / 2 - k;
    pair.rows[k] = params.inverse
                       ? first + (k & 1) * pitch + get_inverse_offset(tap_count, k) * kParts
                       : first + (index & 1) * pitch + (index >> 1) * kParts;
  }
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const T* source = in + r * params.columns * kParts;
    T* destination = out + r * params.columns * kParts;
    if (params.inverse) {
      std::copy_n(source, length, first), std::copy_n(source + length, length, second);
    } else {
      split_phases<kParts>(source, first, second, length);
    }
    for (int j = 0; j < margin; ++j) {
      first[length + j] = first[j], first[-1 - j] = first[length - 1 - j];
      second[length + j] = second[j], second[-1 - j] = second[length - 1 - j];
    }
    if (!params.inverse) {
      pair.write(destination, destination + length, length);
      continue;
    }
    pair.write(shift ? odd : even, shift ? even + kParts : odd, length);
    if (shift) std::copy_n(even + length, kParts, even);
    merge_phases<kParts>(even, odd, destination, length);
  }
}

// Computes the given pairs of output rows of one level of `size` rows.
template <typename T>
void transform_columns(const WaveletParams<T>& params, const T* in, T* out, Span pairs, int size,
                       int length) {
  const int tap_count = params.filters.count, half = size / 2;
  const int64_t pitch = params.columns * params.part_count;
  RowSumPair<T> pair(params);
  for (int j = pairs.begin; j < pairs.end; ++j) {
    for (int k = 0; k < tap_count; ++k) {
      pair.rows[k] =
          in + pitch * (params.inverse ? (k & 1) * half +
                                             wrap_index(j + get_inverse_offset(tap_count, k), half)
                                       : wrap_index(2 * j + tap_count / 2 - k, size));
    }
    const int first = params.inverse ? 2 * j + get_inverse_shift(tap_count) : j;
    const int second = params.inverse ? wrap_index(first + 1, size) : j + half;
    pair.write(out + first * pitch, out + second * pitch, length);
  }
}

template <typename T>
void transform_signal(const WaveletParams<T>& params, T* x, T* intermediate, int thread_count,
                      T* scratch, int64_t scratch_size) {
  const auto transform = params.part_count == 1 ? transform_rows<1, T> : transform_rows<2, T>;
  params.for_each_level([&](int rows, int columns) {
    if (!params.is_2d) return transform(params, x, x, {0, 1}, columns, scratch);
    const int length = columns * params.part_count;
    const int level_thread_count = int64_t(rows) * length >= kMinSharedValues ? thread_count : 1;
    parallel_for_ranges(level_thread_count, rows, [&](Span range, int worker) {
      transform(params, x, intermediate, range, columns, scratch + worker * scratch_size);
    });
    parallel_for_ranges(level_thread_count, rows / 2, [&](Span pairs, int) {
      transform_columns(params, intermediate, x, pairs, rows, length);
    });
  });
}

}  // namespace

template <typename T>
void wavelet(const WaveletParams<T>& params, const LaunchContext& context) {
  const int64_t length = params.columns * params.part_count, signal_size = params.rows * length;
  const int thread_count = select_thread_count(context, params.batch * signal_size * sizeof(T) * 4);
  const int64_t size = round_up(2 * length + 4 * params.filters.count + 256, 64);
  const Scratch scratch(thread_count * size * sizeof(T));
  const bool splits_batch = params.batch >= thread_count || !params.is_2d;
  parallel_for(splits_batch ? thread_count : 1, params.batch, [&](int64_t signal, int worker) {
    transform_signal(params, params.x + signal * signal_size, params.scratch + worker * signal_size,
                     splits_batch ? 1 : thread_count, scratch.as<T>() + worker * size, size);
  });
}

template void wavelet(const WaveletParams<float>&, const LaunchContext&);
template void wavelet(const WaveletParams<double>&, const LaunchContext&);

}  // namespace pycsx
