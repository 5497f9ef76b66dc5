// Vectors of the widest size that this translation unit's instruction set has.
#pragma once

#include <cstring>
#include <utility>

#include "core/base.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace pycsx {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisterCount = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisterCount = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisterCount = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisterCount = 16;
#endif

template <typename T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};

template <typename T>
using Vec = typename VectorOf<T>::Type;

template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename V>
using Element = std::decay_t<decltype(V{}[0])>;

template <typename T>
PYCSX_INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(source);
}

template <typename T>
PYCSX_INLINE void store(T* destination, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(destination) = value;
}

template <typename T>
PYCSX_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Prevents the compiler from reloading `value` for each use, which makes the loop load-bound.
template <typename V>
PYCSX_INLINE V keep_in_register(V value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Lane j is row[offset + j] if `valid` contains that index, else zero. No other address is read.
template <typename T>
PYCSX_INLINE Vec<T> load_masked(const T* row, int64_t offset, Span valid) {
  if (offset >= valid.begin && offset + kLanes<T> <= valid.end) return load(row + offset);
  const Span lanes = valid.shift_by(-offset).intersect({0, kLanes<T>});
  Vec<T> value{};
  if (lanes.size() == 0) return value;
#if defined(__AVX512F__)
  const int words = sizeof(T) / 4;
  const __mmask16 mask = (1u << lanes.end * words) - (1u << lanes.begin * words);
  value = Vec<T>(_mm512_maskz_loadu_ps(mask, row + offset));
#else
  for (int64_t j = lanes.begin; j < lanes.end; ++j) value[j] = row[offset + j];
#endif
  return value;
}

// Loads a vector of U from values of type U or of a narrower type.
template <typename U, typename T>
PYCSX_INLINE Vec<U> load_as(const T* source) {
  if constexpr (sizeof(T) == sizeof(U)) {
    return load(source);
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(source));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(_mm_loadu_ps(source));
#else
    return Vec<U>{source[0], source[1]};
#endif
  }
}

// Loads only `count` values, and zeroes the other lanes.
template <typename U, typename T>
PYCSX_INLINE Vec<U> load_as(const T* source, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(U) == 4) {
    return _mm512_maskz_loadu_ps(mask, source);
  } else if constexpr (sizeof(T) == 8) {
    return _mm512_maskz_loadu_pd(mask, source);
  } else {
    return _mm512_maskz_cvtps_pd(0xff, _mm256_maskz_loadu_ps(mask, source));
  }
#else
  Vec<U> value{};
  PYCSX_UNROLL
  for (int j = 0; j < kLanes<U>; ++j) value[j] = j < count ? source[j] : 0;
  return value;
#endif
}

template <typename T>
PYCSX_INLINE void store_masked(T* row, int64_t offset, Span valid, Vec<T> value) {
  if (offset >= valid.begin && offset + kLanes<T> <= valid.end) return store(row + offset, value);
  const Span lanes = valid.shift_by(-offset).intersect({0, kLanes<T>});
  if (lanes.size() == 0) return;
#if defined(__AVX512F__)
  const int words = sizeof(T) / 4;
  const __mmask16 mask = (1u << lanes.end * words) - (1u << lanes.begin * words);
  _mm512_mask_storeu_ps(row + offset, mask, __m512(value));
#else
  for (int64_t j = lanes.begin; j < lanes.end; ++j) row[offset + j] = value[j];
#endif
}

template <typename V>
PYCSX_INLINE V absolute(V value) {
  using Bits = decltype(value < value);
  return V(Bits(value) & ~Bits(-V{}));
}

// Returns `a` in lanes where `b` is NaN.
template <typename V>
PYCSX_INLINE V maximum(V a, V b) {
  return b > a ? b : a;
}

// maximum(peak, |value|), for a peak that is not negative.
template <typename V>
PYCSX_INLINE V max_magnitude(V peak, V value) {
#if defined(__AVX512DQ__)
  constexpr int kLargerMagnitudeWithoutSign = 0b1011;
  if constexpr (sizeof(Element<V>) == 4) {
    return _mm512_range_ps(peak, value, kLargerMagnitudeWithoutSign);
  } else {
    return _mm512_range_pd(peak, value, kLargerMagnitudeWithoutSign);
  }
#else
  return maximum(peak, absolute(value));
#endif
}

// min(minimum, |value|), for a `minimum` that is not negative.
template <typename V>
PYCSX_INLINE V min_magnitude(V minimum, V value) {
#if defined(__AVX512DQ__)
  constexpr int kSmallerMagnitudeWithoutSign = 0b1010;
  if constexpr (sizeof(Element<V>) == 4) {
    return _mm512_range_ps(minimum, value, kSmallerMagnitudeWithoutSign);
  } else {
    return _mm512_range_pd(minimum, value, kSmallerMagnitudeWithoutSign);
  }
#else
  return absolute(value) < minimum ? absolute(value) : minimum;
#endif
}

template <typename Index, typename V, int... kLane>
PYCSX_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index::get_index(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Index::get_index(kLane)...});
#endif
}

// Lane j of the result is element Index::get_index(j) of the concatenation of a and b.
template <typename Index, typename V>
PYCSX_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Index>(a, b, std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

template <int kDistance>
struct XorShuffle {
  static constexpr int get_index(int j) { return j ^ kDistance; }
};

// Reduces all lanes to one value, in a fixed order.
template <int kDistance = 1, typename V, typename F>
PYCSX_INLINE Element<V> reduce(V value, F&& combine) {
  if constexpr (kDistance == kLanes<Element<V>>) {
    return value[0];
  } else {
    const V partner = shuffle<XorShuffle<kDistance>>(value, value);
    return reduce<2 * kDistance>(combine(value, partner), combine);
  }
}

template <typename V>
PYCSX_INLINE Element<V> sum_lanes(V value) {
  return reduce(value, [](V a, V b) PYCSX_LAMBDA { return a + b; });
}

template <typename V>
PYCSX_INLINE Element<V> max_lanes(V value) {
  return reduce(value, [](V a, V b) PYCSX_LAMBDA { return maximum(a, b); });
}

template <typename Mask>
PYCSX_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#else
  uint64_t halves[2];
  std::memcpy(halves, &mask, sizeof mask);
  return halves[0] | halves[1];
#endif
}

// Bit j of the result is set if lane j exceeds `threshold`.
template <typename T>
PYCSX_INLINE uint64_t mask_lanes_above(Vec<T> value, T threshold) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    return _mm512_cmp_ps_mask(value, splat(threshold), _CMP_GT_OQ);
  } else {
    return _mm512_cmp_pd_mask(value, splat(threshold), _CMP_GT_OQ);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_movemask_ps(Vec<T>(value > threshold));
  } else {
    return _mm256_movemask_pd(Vec<T>(value > threshold));
  }
#else
  uint64_t bits = 0;
  PYCSX_UNROLL
  for (int j = 0; j < kLanes<T>; ++j) bits |= uint64_t(value[j] > threshold) << j;
  return bits;
#endif
}

template <typename T>
PYCSX_INLINE auto make_lane_indices() {
  decltype(Vec<T>{} < 0) numbers;
  PYCSX_UNROLL
  for (int j = 0; j < kLanes<T>; ++j) numbers[j] = j;
  return numbers;
}

PYCSX_INLINE Vec<float> splat_lane(Vec<float> value, int lane) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, _mm512_set1_epi32(lane), value);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(value, _mm256_set1_epi32(lane));
#else
  return splat(value[lane]);
#endif
}

// Interleaves one half of each kGroup lanes of a with the same half of b.
template <int kWidth, int kGroup, int kHalf>
struct InterleaveLanes {
  static constexpr int get_index(int j) {
    return j / kGroup * kGroup + j % kGroup / 2 + kHalf * kGroup / 2 + j % 2 * kWidth;
  }
};

// Alternates the even (or odd) blocks of kBlock lanes of a and b.
template <int kWidth, int kBlock, int kOdd>
struct InterleaveBlocks {
  static constexpr int get_index(int j) {
    return (j & ~kBlock) + kOdd * kBlock + (j & kBlock ? kWidth : 0);
  }
};

template <int kBlock, typename V, int N>
PYCSX_INLINE void transpose_blocks(V (&rows)[N]) {
  if constexpr (kBlock < N) {
    PYCSX_UNROLL
    for (int r = 0; r < N; ++r) {
      if (r & kBlock) continue;
      const V a = rows[r], b = rows[r + kBlock];
      rows[r] = shuffle<InterleaveBlocks<N, kBlock, 0>>(a, b);
      rows[r + kBlock] = shuffle<InterleaveBlocks<N, kBlock, 1>>(a, b);
    }
    transpose_blocks<2 * kBlock>(rows);
  }
}

// Transposes within 128-bit groups first, where shuffles are cheapest, and then the groups.
template <typename V, int N>
PYCSX_INLINE void transpose(V (&rows)[N]) {
  constexpr int kGroup = 16 / sizeof(Element<V>);
  PYCSX_UNROLL
  for (int round = 1; round < kGroup; round *= 2) {
    V zipped[N];
    PYCSX_UNROLL
    for (int r = 0; r < N; r += 2) {
      const int source = r / kGroup * kGroup + r % kGroup / 2;
      zipped[r] = shuffle<InterleaveLanes<N, kGroup, 0>>(rows[source], rows[source + kGroup / 2]);
      zipped[r + 1] =
          shuffle<InterleaveLanes<N, kGroup, 1>>(rows[source], rows[source + kGroup / 2]);
    }
    PYCSX_UNROLL
    for (int r = 0; r < N; ++r) rows[r] = zipped[r];
  }
  transpose_blocks<kGroup>(rows);
}

// Lane j of the result is the sum of the lanes of vectors[j], of which there are kLanes / kBlock.
template <int kBlock = 1, typename V>
PYCSX_INLINE V sum_lanes_transposed(V* vectors) {
  constexpr int kWidth = kLanes<Element<V>>;
  if constexpr (kBlock == kWidth) {
    return vectors[0];
  } else {
    PYCSX_UNROLL
    for (int j = 0; j < kWidth / kBlock / 2; ++j) {
      const V a = vectors[2 * j], b = vectors[2 * j + 1];
      vectors[j] = shuffle<InterleaveBlocks<kWidth, kBlock, 0>>(a, b) +
                   shuffle<InterleaveBlocks<kWidth, kBlock, 1>>(a, b);
    }
    return sum_lanes_transposed<2 * kBlock>(vectors);
  }
}

// Sets totals[n] to the sum of the lanes of vectors[n]. Overwrites `vectors`.
template <typename V, int N>
PYCSX_INLINE void sum_each_vector(V (&vectors)[N], Element<V>* totals) {
  constexpr int kWidth = kLanes<Element<V>>, kFullCount = N / kWidth * kWidth;
  PYCSX_UNROLL
  for (int n = 0; n < kFullCount; n += kWidth) store(totals + n, sum_lanes_transposed(vectors + n));
  PYCSX_UNROLL
  for (int n = kFullCount; n < N; ++n) totals[n] = sum_lanes(vectors[n]);
}

// Reads the rows of a kLanes x kLanes block with read(r) and calls write(c, column) for each
// column.
template <typename T, typename Read, typename Write>
PYCSX_INLINE void transpose_square(Read&& read, Write&& write) {
  Vec<T> rows[kLanes<T>];
  PYCSX_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) rows[r] = read(r);
  transpose(rows);
  PYCSX_UNROLL
  for (int c = 0; c < kLanes<T>; ++c) write(c, rows[c]);
}

// Covers [first, end) with calls of body(Constant<N>, offset). N starts at kMaxCount and is halved
// whenever fewer than N elements remain.
template <int kMaxCount, typename F>
PYCSX_INLINE void for_each_block(int64_t first, int64_t end, F&& body) {
  for (; first + kMaxCount <= end; first += kMaxCount) body(Constant<kMaxCount>{}, first);
  if constexpr (kMaxCount > 1) for_each_block<(kMaxCount + 1) / 2>(first, end, body);
}

// Calls body(Constant<count>) for a count in [1, kMaxCount].
template <int kMaxCount, typename F>
PYCSX_INLINE void dispatch_count(int64_t count, F&& body) {
  if (count == kMaxCount) return body(Constant<kMaxCount>{});
  if constexpr (kMaxCount > 1) dispatch_count<kMaxCount - 1>(count, body);
}

}  // namespace pycsx
