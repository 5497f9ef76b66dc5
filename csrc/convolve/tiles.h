// Copies between a tensor and a group of tiles, one per SIMD lane.
#pragma once

#include "convolve/floats.h"
#include "convolve/params.h"
#include "core/cpu/transpose.h"

namespace pycsx {

using LaneBits = uint16_t;
inline constexpr LaneBits kAllLanes = (1u << kWidth) - 1;
inline constexpr int kMaxWindowSize = 256;  // a tile's samples along one axis, before folding

PYCSX_INLINE LaneBits to_bits(LaneMask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(mask));
#else
  return mask_lanes_above<float>(Floats(mask & LaneMask(splat(1.f))), 0);
#endif
}

// Unlike a multiplication, this also clears NaN.
PYCSX_INLINE Floats keep_lanes(Floats value, LaneMask mask) {
  return Floats(LaneMask(value) & mask);
}

// Returns the concatenation of four floats from each of data + offsets[0], data + offsets[4], ...
PYCSX_INLINE Floats load_quads(const float* data, const int64_t* offsets) {
#if defined(__AVX512F__)
  const __m512 low =
      _mm512_castps256_ps512(_mm256_loadu2_m128(data + offsets[4], data + offsets[0]));
  return _mm512_insertf32x8(low, _mm256_loadu2_m128(data + offsets[12], data + offsets[8]), 1);
#elif defined(__AVX2__)
  return _mm256_loadu2_m128(data + offsets[4], data + offsets[0]);
#else
  return load(data + offsets[0]);
#endif
}

PYCSX_INLINE void store_quad(float* destination, Floats value, int quad) {
  typedef float Quad __attribute__((vector_size(16), aligned(4)));
  *reinterpret_cast<Quad*>(destination) =
      Quad{value[4 * quad], value[4 * quad + 1], value[4 * quad + 2], value[4 * quad + 3]};
}

// Matrices of vectors, one plane per channel. Strides are in floats.
struct Grid {
  float* data;
  int64_t row_stride, column_stride, plane_stride, plane_count;
  PYCSX_INLINE float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  PYCSX_INLINE Grid plane(int64_t index) const {
    return {data + index * plane_stride, row_stride, column_stride, plane_stride, 1};
  }
};

// The samples that a group of tiles covers along one axis.
struct WindowAxis {
  int64_t count, step;             // `step` is the distance between samples in the tensor
  LaneMask is_last;                // lanes in the last block
  LaneMask masks[kMaxWindowSize];  // lanes whose sample is inside the tensor
  LaneBits bits[kMaxWindowSize];
};

// The samples that one group of tiles covers in each channel of the source or the target.
class Window {
 public:
  WindowAxis rows, columns;

  Window(const ConvolvePlan& plan, bool is_source, int64_t group) {
    const TileAxis* axes[2] = {&plan.rows, &plan.columns};
    const TensorAxis sides[2] = {is_source ? plan.rows.source : plan.rows.target,
                                 is_source ? plan.columns.source : plan.columns.target};
    const int64_t channels =
        is_source ? plan.stored_source_channels() : plan.stored_target_channels();
    plane_size_ = sides[0].size * sides[1].size;
    tensor_size_ = plan.shape.batch * channels * plane_size_;

    // A tile's index has these digits, of which the last varies fastest.
    const int64_t radices[5] = {INT64_MAX, plan.rows.block_count, plan.rows.dilation,
                                plan.columns.block_count, plan.columns.dilation};
    int64_t digits[5], index = group * kWidth;
    for (int d = 4; d >= 0; index /= radices[d--]) digits[d] = index % radices[d];
    LaneMask starts[2], is_used;
    for (int lane = 0; lane < kWidth; ++lane) {
      for (int a = 0; a < 2; ++a) {
        const int64_t block = digits[1 + 2 * a], phase = digits[2 + 2 * a];
        starts[a][lane] =
            sides[a].origin + (block * axes[a]->hop * axes[a]->dilation + phase) * sides[a].fold;
        (a ? columns : rows).is_last[lane] = -(block + 1 == axes[a]->block_count);
      }
      // Lanes past the last tile read, and then discard, the samples next to those of lane 0.
      is_used[lane] = -(digits[0] < plan.shape.batch);
      offsets_[lane] = is_used[lane] ? digits[0] * channels * plane_size_ +
                                           starts[0][lane] * sides[1].size + starts[1][lane]
                                     : (lane ? offsets_[0] : 0) + lane % 4;
      offset_range_ = {lane ? min_i64(offset_range_.begin, offsets_[lane]) : offsets_[0],
                       lane ? max_i64(offset_range_.end, offsets_[lane] + 1) : offsets_[0] + 1};
      for (int d = 4; ++digits[d] == radices[d];) digits[d--] = 0;
    }
    for (int a = 0; a < 2; ++a) {
      WindowAxis& axis = a ? columns : rows;
      axis.count = (is_source ? axes[a]->size : axes[a]->hop) * sides[a].fold;
      axis.step = axes[a]->dilation * (a ? 1 : sides[1].size);
      LaneMask position = starts[a];
      for (int64_t j = 0; j < axis.count; ++j, position += int(axes[a]->dilation)) {
        axis.masks[j] = is_used & (position >= 0) & (position < int(sides[a].size));
        axis.bits[j] = to_bits(axis.masks[j]);
      }
    }
    list_cache_lines();
  }

  // Copies channels from index `channel` to `grid`, with zeros outside the tensor. With kGated,
  // each value is multiplied by `slope` unless the same element of `gate` is positive.
  template <bool kGated>
  void gather(const float* tensor, const float* gate, float slope, int64_t channel,
              const Grid& grid) const {
    dispatch_run_length([&](auto run_length) {
      gather_rows<kGated, run_length>(tensor, gate, slope, channel, grid);
    });
  }

  // Writes leaky_relu(sample + bias) to the elements that are inside the tensor. `bias` may be
  // null.
  void scatter(const Grid& grid, const float* bias, float slope, int64_t channel,
               float* tensor) const {
    dispatch_run_length(
        [&](auto run_length) { scatter_rows<run_length>(grid, bias, slope, channel, tensor); });
  }

 private:
  // With a dilation of 1, 2 or a multiple of 4, runs of 1, 2 or 4 lanes are adjacent in the tensor,
  // and one access covers 4, 2 or 1 samples of a run. A run length of 0 selects scalar accesses.
  template <typename F>
  PYCSX_INLINE void dispatch_run_length(F&& body) const {
    if (columns.step == 1 && columns.count >= 4) return body(Constant<1>{});
    if (columns.step == 2 && columns.count >= 2) return body(Constant<2>{});
    columns.step % 4 == 0 ? body(Constant<4>{}) : body(Constant<0>{});
  }

  // Converts between one vector per sample and one quad per run. It is its own inverse.
  template <int kCount>
  static PYCSX_INLINE void exchange_runs(Floats (&v)[kCount]) {
    if constexpr (kCount == 4) transpose_quads(v);
    if constexpr (kCount == 2) {
      const Floats even = shuffle<InterleaveBlocks<kWidth, 2, 0>>(v[0], v[1]);
      v[1] = shuffle<InterleaveBlocks<kWidth, 2, 1>>(v[0], v[1]), v[0] = even;
    }
  }

  template <bool kGated, int kRun>
  __attribute__((noinline)) void gather_rows(const float* tensor, const float* gate, float slope,
                                             int64_t channel, const Grid& grid) const {
    constexpr int kCount = kRun ? 4 / kRun : 1;
    const int64_t count = columns.count, step = kCount > 1 ? kRun : columns.step;
    int64_t offsets[kWidth];
    std::memcpy(offsets, offsets_, sizeof offsets);
    // Vector loads also read the padding's addresses, which must be inside the tensor.
    const Span readable{-offset_range_.begin,
                        tensor_size_ - offset_range_.end - (count - 1) * step + 1};
    for (int64_t c = 0; c < grid.plane_count; ++c) {
      int64_t origin = (channel + c) * plane_size_;
      for (int64_t r = 0; r < rows.count; ++r, origin += rows.step) {
        Floats* samples = reinterpret_cast<Floats*>(grid.plane(c).at(r, 0));
        if (!kRun || !readable.contains(origin) || !rows.bits[r]) {
          gather_lanes(tensor, gate, slope, origin, r, samples);
          continue;
        }
        prefetch_row(tensor + origin);
        if (kGated) prefetch_row(gate + origin);
        const LaneMask row_mask = rows.masks[r];
        for (int64_t first = 0; first < count; first += kCount) {
          const int64_t j = min_i64(first, count - kCount);
          Floats v[kCount];
          PYCSX_UNROLL
          for (int k = 0; k < kCount; ++k) {
            v[k] = load_quads(tensor + origin + j * step, offsets + k * kRun);
            if (kGated)
              v[k] = load_quads(gate + origin + j * step, offsets + k * kRun) > 0 ? v[k]
                                                                                  : v[k] * slope;
          }
          exchange_runs(v);
          PYCSX_UNROLL
          for (int k = 0; k < kCount; ++k)
            samples[j + k] = keep_lanes(v[k], row_mask & columns.masks[j + k]);
        }
      }
    }
  }

  __attribute__((noinline)) void gather_lanes(const float* tensor, const float* gate, float slope,
                                              int64_t origin, int64_t r, Floats* samples) const {
    for (int64_t j = 0; j < columns.count; ++j) {
      samples[j] = keep_in_register(Floats{});
      for_each_lane(rows.bits[r] & columns.bits[j], [&](int lane) PYCSX_LAMBDA {
        const int64_t index = origin + offsets_[lane] + j * columns.step;
        samples[j][lane] = gate && !(gate[index] > 0) ? tensor[index] * slope : tensor[index];
      });
    }
  }

  template <int kRun>
  __attribute__((noinline)) void scatter_rows(const Grid& grid, const float* biases, float slope,
                                              int64_t channel, float* tensor) const {
    constexpr int kCount = kRun ? 4 / kRun : 1;
    const int64_t count = columns.count, step = kCount > 1 ? kRun : columns.step;
    int64_t offsets[kWidth];
    std::memcpy(offsets, offsets_, sizeof offsets);
    for (int64_t c = 0; c < grid.plane_count; ++c) {
      const Floats bias = splat(biases ? biases[channel + c] : 0);
      float* row = tensor + (channel + c) * plane_size_;
      for (int64_t r = 0; r < rows.count; ++r, row += rows.step) {
        const Floats* samples = reinterpret_cast<const Floats*>(grid.plane(c).at(r, 0));
        const LaneBits row_bits = rows.bits[r];
        if (!row_bits) continue;
        prefetch_row(row);
        for (int64_t first = 0; first < count; first += kCount) {
          const int64_t j = min_i64(first, count - kCount);
          Floats v[kCount];
          PYCSX_UNROLL
          for (int k = 0; k < kCount; ++k) {
            const Floats value = samples[j + k] + bias;
            v[k] = value > 0 ? value : value * slope;
          }
          exchange_runs(v);
          const unsigned is_full = row_bits & columns.bits[j] & columns.bits[j + kCount - 1];
          if (kRun && __builtin_expect(is_full == kAllLanes, true)) {
            PYCSX_UNROLL
            for (int lane = 0; lane < kWidth; lane += kRun + !kRun)
              store_quad(row + j * step + offsets[lane], v[lane % 4 * kCount / 4], lane / 4);
          } else {
            scatter_edge<kRun>(v, row_bits, j, row + j * step);
          }
        }
      }
    }
  }

  // Writes the parts of the quads in `v` that are inside the tensor.
  template <int kRun, int kCount>
  PYCSX_INLINE void scatter_edge(const Floats (&v)[kCount], LaneBits row_bits, int64_t j,
                                 float* row) const {
    constexpr int kLength = kRun ? kRun : 4;
    const unsigned is_full = row_bits & columns.bits[j] & columns.bits[j + kCount - 1];
    unsigned remaining = row_bits;
    PYCSX_UNROLL
    for (int lane = 0; lane < kWidth * (kRun > 0); lane += kLength) {
      const unsigned lanes = ((1 << kLength) - 1) << lane;
      if ((is_full & lanes) != lanes) continue;
      store_quad(row + offsets_[lane], v[lane % 4 / kLength], lane / 4);
      remaining ^= lanes;
    }
    PYCSX_UNROLL
    for (int k = 0; k < kCount; ++k) {
      for_each_lane(remaining & columns.bits[j + k], [&](unsigned lane) PYCSX_LAMBDA {
        float values[kCount][kWidth];
        std::memcpy(values, v, sizeof values);
        row[offsets_[lane] + k * kLength] =
            values[lane % 4 / kLength][lane / 4 * 4 + k * kLength + lane % kLength];
      });
    }
  }

  template <typename F>
  static PYCSX_INLINE void for_each_lane(unsigned lanes, F&& body) {
    for (; lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
  }

  // Hardware prefetchers do not follow short runs that are a whole channel apart.
  void list_cache_lines() {
    int64_t previous = INT64_MIN / 2;
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lane && offsets_[lane] == offsets_[lane - 1] + 1) continue;
      const int64_t end = offsets_[lane] + columns.count * columns.step;
      for (int64_t offset = offsets_[lane]; offset < end && line_count_ < kMaxLines;
           offset += max_i64(kCacheLineFloats, columns.step)) {
        if (uint64_t(offset - previous) >= kCacheLineFloats - 4)
          lines_[line_count_++] = previous = offset;
      }
    }
    const int64_t distance = plane_size_ * min_i64(4, ceil_div(24, line_count_ * rows.count));
    for (int j = 0; j < line_count_; ++j) lines_[j] += distance;
  }

  // Prefetches a row of a later channel.
  PYCSX_INLINE void prefetch_row(const float* row) const {
    for (int j = 0; j < line_count_; ++j) __builtin_prefetch(row + lines_[j], 0, 3);
  }

  static constexpr int kMaxLines = 64;
  int64_t lines_[kMaxLines];
  int line_count_ = 0;
  int64_t offsets_[kWidth];  // of each tile's first sample in channel 0
  Span offset_range_;
  int64_t plane_size_, tensor_size_;
};

}  // namespace pycsx
