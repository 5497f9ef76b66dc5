// A channels-last buffer, and its copies from and to the caller's channels-first tensors.
#pragma once

#include <algorithm>

#include "convolve/floats.h"

namespace pycsx {

struct Rectangle {
  Span rows, columns;
};

// The floats per pixel.
inline int64_t get_pitch(int64_t channels) { return round_up(channels, kWidth); }

// Addressed by the coordinates of the image. Lanes past the last channel hold zeros.
struct Pixels {
  float* data;
  int64_t first_row, first_column, pitch, row_stride;

  PYCSX_INLINE float* at(int64_t row, int64_t column) const {
    return data + (row - first_row) * row_stride + (column - first_column) * pitch;
  }

  // Zeroes the pixels of the first `row_count` x `column_count` that are not in `kept`.
  void clear_outside(const Rectangle& kept, int64_t row_count, int64_t column_count) const {
    for (int64_t row = first_row; row < first_row + row_count; ++row) {
      float *begin = at(row, first_column), *end = begin + column_count * pitch;
      if (kept.rows.contains(row)) {
        std::fill(begin, at(row, kept.columns.begin), 0.f);
        begin = at(row, kept.columns.end);
      }
      std::fill(begin, end, 0.f);
    }
  }

  PYCSX_INLINE bool is_zero(const float* pixel) const {
    for (int64_t c = 0; c < pitch; c += kWidth) {
      if (__builtin_expect(any(load(pixel + c) != 0), true)) return false;
    }
    return true;
  }
};

inline constexpr int64_t kPrefetchDistance = 48;  // floats

// The position of one image in a channels-first tensor.
struct Planes {
  int64_t offset, channels, channel_stride, row_stride;
};

// Calls body(is_full, offset in the tensor, pixel, channel count, column count) for squares of up
// to kWidth channels and columns that cover `area`. Their order uses whole cache lines on both
// sides. `tensor` and any `gate` are prefetched, because hardware prefetchers do not follow that
// many rows.
template <typename F>
PYCSX_INLINE void for_each_square(const Planes planes, const Pixels pixels, const Rectangle area,
                                  const float* tensor, const float* gate, F&& body) {
  constexpr int64_t kLine = kCacheLineFloats;
  const int64_t width = area.columns.size(), stride = planes.channel_stride;
  for (int64_t first = 0; first < planes.channels; first += kLine) {
    const int64_t end = min_i64(planes.channels, first + kLine);
    for (int64_t row = area.rows.begin; row < area.rows.end; ++row) {
      const int64_t offset = planes.offset + row * planes.row_stride + area.columns.begin;
      float* pixel = pixels.at(row, area.columns.begin);
      for (int64_t start = 0; start < width; start += kLine) {
        const int64_t ahead =
            start + kPrefetchDistance < width
                ? kPrefetchDistance
                : kPrefetchDistance - width +
                      (row + 1 < area.rows.end ? planes.row_stride : kLine * stride);
        for (int64_t c = first; c < end; c += kWidth) {
          PYCSX_UNROLL
          for (int k = 0; k < kWidth; ++k) {
            const int64_t index = offset + start + ahead + (c + k) * stride;
            __builtin_prefetch(tensor + index, 0, 2);
            if (gate) __builtin_prefetch(gate + index, 0, 2);
          }
          for (int64_t next = start; next < min_i64(width, start + kLine); next += kWidth) {
            const int64_t j = max_i64(0, min_i64(next, width - kWidth));
            const auto run = [&](auto is_full, int64_t channels, int64_t columns) PYCSX_LAMBDA {
              body(is_full, offset + c * stride + j, pixel + j * pixels.pitch + c, channels,
                   columns);
            };
            width >= kWidth&& c + kWidth <= end ? run(std::true_type{}, kWidth, kWidth)
                                                : run(std::false_type{}, end - c, width - j);
          }
        }
      }
    }
  }
}

// With kGated, each value is multiplied by `slope` unless the same element of `gate` is positive.
template <bool kGated>
__attribute__((noinline)) void read_pixels(const float* tensor, const float* gate, float slope,
                                           const Planes& planes, const Rectangle& area,
                                           const Pixels& pixels) {
  const int64_t stride = planes.channel_stride, pitch = pixels.pitch;
  for_each_square(planes, pixels, area, tensor, kGated ? gate : nullptr,
                  [&](auto is_full, int64_t offset, float* pixel, int64_t channels, int64_t columns)
                      PYCSX_LAMBDA {
                        const auto read = [&](const float* row) PYCSX_LAMBDA {
                          return is_full ? load(row) : load_masked(row, 0, {0, columns});
                        };
                        transpose_square<float>(
                            [&](int c) PYCSX_LAMBDA {
                              if (c >= channels) return Floats{};
                              const Floats value = read(tensor + offset + c * stride);
                              if (!kGated) return value;
                              return read(gate + offset + c * stride) > 0 ? value : value * slope;
                            },
                            [&](int j, Floats value) PYCSX_LAMBDA {
                              if (j < columns) store(pixel + j * pitch, value);
                            });
                      });
}

__attribute__((noinline)) inline void write_pixels(const Pixels& pixels, const Rectangle& area,
                                                   const Planes& planes, float* tensor) {
  const int64_t stride = planes.channel_stride, pitch = pixels.pitch;
  for_each_square(
      planes, pixels, area, tensor, nullptr,
      [&](auto is_full, int64_t offset, const float* pixel, int64_t channels,
          int64_t columns) PYCSX_LAMBDA {
        transpose_square<float>(
            [&](int j) PYCSX_LAMBDA { return j < columns ? load(pixel + j * pitch) : Floats{}; },
            [&](int c, Floats value) PYCSX_LAMBDA {
              if (c >= channels) return;
              float* row = tensor + offset + c * stride;
              is_full ? store(row, value) : store_masked(row, 0, {0, columns}, value);
            });
      });
}

}  // namespace pycsx
