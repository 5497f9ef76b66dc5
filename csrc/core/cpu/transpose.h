// Matrix transposes, specialized for matrices with few rows or columns.
#pragma once

#include "core/cpu/simd.h"

namespace pycsx {

// Transposes each 4 x 4 block.
PYCSX_INLINE void transpose_quads(Vec<float> (&v)[4]) {
  using Low = InterleaveLanes<kLanes<float>, 4, 0>;
  using High = InterleaveLanes<kLanes<float>, 4, 1>;
  const Vec<float> a = shuffle<Low>(v[0], v[2]), b = shuffle<High>(v[0], v[2]);
  const Vec<float> c = shuffle<Low>(v[1], v[3]), d = shuffle<High>(v[1], v[3]);
  v[0] = shuffle<Low>(a, c), v[1] = shuffle<High>(a, c);
  v[2] = shuffle<Low>(b, d), v[3] = shuffle<High>(b, d);
}

// Compilers permute four channels across the halves of an AVX2 vector, which is slow.
template <int kChannels, typename T>
inline constexpr bool kUsesQuads = kChannels == 4 && std::is_same_v<T, float> && kVectorBytes == 32;

// Returns the low, or the high, halves of a and b.
template <int kHigh, typename V>
PYCSX_INLINE V join_halves(V a, V b) {
  return shuffle<InterleaveBlocks<8, 4, kHigh>>(a, b);
}

// With a constant channel count, compilers turn these loops into vector shuffles.
template <int kChannels, typename T>
void deinterleave(const T* __restrict source, T* __restrict destination, int64_t destination_pitch,
                  int64_t count) {
  int64_t first = 0;
  if constexpr (kUsesQuads<kChannels, T>) {
    for (; first + 8 <= count; first += 8) {
      const T* in = source + 4 * first;
      const Vec<T> a = load(in), b = load(in + 8), c = load(in + 16), d = load(in + 24);
      Vec<T> v[4] = {join_halves<0>(a, c), join_halves<1>(a, c), join_halves<0>(b, d),
                     join_halves<1>(b, d)};
      transpose_quads(v);
      for (int j = 0; j < 4; ++j) store(destination + j * destination_pitch + first, v[j]);
    }
  }
#pragma omp simd
  for (int64_t i = first; i < count; ++i) {
    PYCSX_UNROLL
    for (int channel = 0; channel < kChannels; ++channel)
      destination[channel * destination_pitch + i] = source[i * kChannels + channel];
  }
}

template <int kChannels, typename T>
void interleave(const T* __restrict source, int64_t source_pitch, T* __restrict destination,
                int64_t count) {
  int64_t first = 0;
  if constexpr (kUsesQuads<kChannels, T>) {
    for (; first + 8 <= count; first += 8) {
      Vec<T> v[4];
      for (int j = 0; j < 4; ++j) v[j] = load(source + j * source_pitch + first);
      transpose_quads(v);
      T* out = destination + 4 * first;
      store(out, join_halves<0>(v[0], v[1])), store(out + 8, join_halves<0>(v[2], v[3]));
      store(out + 16, join_halves<1>(v[0], v[1])), store(out + 24, join_halves<1>(v[2], v[3]));
    }
  }
#pragma omp simd
  for (int64_t i = first; i < count; ++i) {
    PYCSX_UNROLL
    for (int channel = 0; channel < kChannels; ++channel)
      destination[i * kChannels + channel] = source[channel * source_pitch + i];
  }
}

template <typename F>
bool dispatch_channel_count(int64_t channel_count, F&& body) {
  const auto try_count = [&](auto n) { return channel_count == n && (body(n), true); };
  return try_count(Constant<1>{}) || try_count(Constant<2>{}) || try_count(Constant<3>{}) ||
         try_count(Constant<4>{}) || try_count(Constant<8>{});
}

// For sizes that are multiples of kLanes. The inner loop runs along the shorter axis, whose rows
// are adjacent in memory.
template <typename T>
void transpose_squares(const T* source, int64_t source_pitch, T* destination,
                       int64_t destination_pitch, int64_t rows, int64_t columns) {
  for (int64_t outer = 0; outer < max_i64(rows, columns); outer += kLanes<T>) {
    for (int64_t inner = 0; inner < min_i64(rows, columns); inner += kLanes<T>) {
      const int64_t row = rows >= columns ? outer : inner, column = outer + inner - row;
      const T* in = source + row * source_pitch + column;
      T* out = destination + column * destination_pitch + row;
      transpose_square<T>([&](int r) PYCSX_LAMBDA { return load(in + r * source_pitch); },
                          [&](int c, Vec<T> value)
                              PYCSX_LAMBDA { store(out + c * destination_pitch, value); });
    }
  }
}

// destination[c * destination_pitch + r] = source[r * source_pitch + c].
template <typename T>
void transpose_matrix(const T* source, int64_t source_pitch, T* destination,
                      int64_t destination_pitch, int64_t rows, int64_t columns) {
  if constexpr (std::is_floating_point_v<T>) {
    if (rows % kLanes<T> == 0 && columns % kLanes<T> == 0)
      return transpose_squares(source, source_pitch, destination, destination_pitch, rows, columns);
  }
  if (source_pitch == columns && dispatch_channel_count(columns, [&](auto channel_count) {
        deinterleave<channel_count>(source, destination, destination_pitch, rows);
      })) {
    return;
  }
  if (destination_pitch == rows && dispatch_channel_count(rows, [&](auto channel_count) {
        interleave<channel_count>(source, source_pitch, destination, columns);
      })) {
    return;
  }
  constexpr int kBlockSize = std::is_floating_point_v<T> ? kLanes<T> : 16;
  for (int64_t r0 = 0; r0 < rows; r0 += kBlockSize) {
    for (int64_t c0 = 0; c0 < columns; c0 += kBlockSize) {
      if constexpr (std::is_floating_point_v<T>) {
        transpose_square<T>(
            [&](int r) PYCSX_LAMBDA {
              return r0 + r < rows ? load_masked(source + (r0 + r) * source_pitch, c0, {0, columns})
                                   : Vec<T>{};
            },
            [&](int c, Vec<T> column) PYCSX_LAMBDA {
              if (c0 + c < columns)
                store_masked(destination + (c0 + c) * destination_pitch, r0, {0, rows}, column);
            });
      } else {
        for (int64_t c = c0; c < min_i64(columns, c0 + kBlockSize); ++c) {
          for (int64_t r = r0; r < min_i64(rows, r0 + kBlockSize); ++r) {
            destination[c * destination_pitch + r] = source[r * source_pitch + c];
          }
        }
      }
    }
  }
}

}  // namespace pycsx
