// One layer on a channels-last region, by Winograd's algorithm or by the direct sum.
#pragma once

#include "conv_chain/params.h"
#include "conv_chain/pixels.h"
#include "conv_chain/products.h"
#include "convolve/winograd.h"

namespace pycsx {

// The tiles whose spectra are multiplied together. The weight gradient sums over them in registers.
inline int64_t get_block_size(const ChainShape& shape) {
  return shape.needs_grad_parameters ? 48 : 24;
}

// Larger tiles lose too much accuracy.
template <int kRowTaps, int kColumnTaps>
struct WinogradTile {
  static constexpr int kTaps[2] = {kRowTaps, kColumnTaps};
  static constexpr int kSize[2] = {kRowTaps == 1 ? 1 : 6, kRowTaps == 1 ? 8 : 6};
  static constexpr int kHop[2] = {kSize[0] - kRowTaps + 1, kSize[1] - kColumnTaps + 1};
};

inline bool supports_winograd(const ChainLayer& layer) {
  const int64_t taps = layer.columns.taps;
  return layer.rows.taps == 1 ? taps >= 2 && taps <= 5 : layer.rows.taps == 3 && taps == 3;
}

template <typename F>
void dispatch_tile(const ChainLayer& layer, F&& body) {
  if (layer.rows.taps == 3) return body(WinogradTile<3, 3>{});
  dispatch_count<4>(layer.columns.taps - 1, [&](auto n) { body(WinogradTile<1, n + 1>{}); });
}

// A layer's sizes, with strides in floats. For the direct sum a tile is one pixel.
struct LayerLayout {
  int64_t in_pitch, out_pitch, hop[2] = {1, 1}, bins = 1, depth, filter_stride;

  explicit LayerLayout(const ChainLayer& layer)
      : in_pitch(get_pitch(layer.in_channels)), out_pitch(get_pitch(layer.out_channels)) {
    if (layer.is_winograd) {
      dispatch_tile(layer, [&](auto tile) {
        hop[0] = tile.kHop[0], hop[1] = tile.kHop[1], bins = tile.kSize[0] * tile.kSize[1];
      });
    }
    depth = layer.in_channels * (layer.is_winograd ? 1 : layer.rows.taps * layer.columns.taps);
    filter_stride = pad_stride(depth * round_up(out_pitch, kPanelSize));
  }
};

// A matrix of vectors. Strides are in floats.
template <typename Pointer>
struct TileView {
  Pointer data;
  int64_t row_stride, column_stride;
};

// Transforms the rows and then the columns of a tile, and stores map(value).
template <int kInRows, int kInColumns, int kOutRows, int kOutColumns, typename Map>
PYCSX_INLINE void transform_tile(TileView<const float*> in, TileView<float*> out, Map&& map) {
  Floats rows[kInRows][kOutColumns];
  PYCSX_UNROLL
  for (int r = 0; r < kInRows; ++r, in.data = hide_from_optimizer(in.data + in.row_stride)) {
    Floats x[kInColumns];
    PYCSX_UNROLL
    for (int j = 0; j < kInColumns; ++j) x[j] = load(in.data + j * in.column_stride);
    apply_winograd(x, rows[r]);
  }
  PYCSX_UNROLL
  for (int j = 0; j < kOutColumns;
       ++j, out.data = hide_from_optimizer(out.data + out.column_stride)) {
    Floats x[kInRows], y[kOutRows];
    PYCSX_UNROLL
    for (int r = 0; r < kInRows; ++r) x[r] = rows[r][j];
    apply_winograd(x, y);
    PYCSX_UNROLL
    for (int r = 0; r < kOutRows; ++r) store(out.data + r * out.row_stride, map(y[r]));
  }
}

// Transforms `pitch` channels of one tile.
template <int kInRows, int kInColumns, int kOutRows, int kOutColumns>
__attribute__((noinline)) void transform_channels(const TileView<const float*>& source,
                                                  const TileView<float*>& target, int64_t pitch) {
  TileView<const float*> in = source;
  TileView<float*> out = target;
  for (; pitch > 0; pitch -= kWidth, in.data += kWidth, out.data += kWidth) {
    transform_tile<kInRows, kInColumns, kOutRows, kOutColumns>(
        in, out, [](Floats value) PYCSX_LAMBDA { return value; });
  }
}

// The spectra of a block of tiles, indexed as [bin][tile][channel].
struct TileSpectra {
  float* data;
  int64_t pitch, bin_stride;

  TileSpectra(float* data, int64_t pitch, int64_t tile_count)
      : data(data), pitch(pitch), bin_stride(pad_stride(pitch * tile_count)) {}

  template <typename Tile, typename Pointer = float*>
  TileView<Pointer> get_tile(int64_t index) const {
    return {data + index * pitch, Tile::kSize[1] * bin_stride, bin_stride};
  }
};

struct LayerExecutor {
  const ChainLayer& layer;
  const LayerLayout layout;
  const bool is_adjoint;
  float* filters;  // indexed as [bin][panel][depth][kPanelSize]
  float* bias;     // out_pitch values
  const std::optional<float> slope;

  // Prepares the kWidth output channels from `first`. `biases` may be null.
  void prepare_filters(const float* weight, const float* biases, int64_t first) const {
    const int64_t taps = layer.rows.taps * layer.columns.taps;
    store(bias + first, biases ? load_masked(biases, first, {0, layer.out_channels}) : Floats{});
    float* panel = filters + first / kPanelSize * layout.depth * kPanelSize + first % kPanelSize;
    for (int64_t start = 0; start < layer.in_channels; start += kWidth) {
      const Span channels{start, min_i64(layer.in_channels, start + kWidth)};
      Floats values[kWidth * kMaxChainTaps * kMaxChainTaps];
      gather_filters(weight, first, channels, values);
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        const float* filter = reinterpret_cast<float*>(values + (c - start) * taps);
        if (!layer.is_winograd) {
          for (int64_t tap = 0; tap < taps; ++tap)
            store(panel + (tap * layer.in_channels + c) * kPanelSize, load(filter + tap * kWidth));
          continue;
        }
        dispatch_tile(layer, [&](auto tile) {
          using Tile = decltype(tile);
          transform_channels<Tile::kTaps[0], Tile::kTaps[1], Tile::kSize[0], Tile::kSize[1]>(
              {filter, Tile::kTaps[1] * kWidth, kWidth},
              {panel + c * kPanelSize, Tile::kSize[1] * layout.filter_stride, layout.filter_stride},
              kWidth);
        });
      }
    }
  }

  // `offsets` is scratch space for layout.depth values.
  void run_direct(const Pixels& in, const Pixels& out, const Rectangle& area,
                  int64_t* offsets) const {
    int64_t* offset = offsets;
    for (int64_t r = 0; r < layer.rows.taps; ++r) {
      for (int64_t j = 0; j < layer.columns.taps; ++j) {
        for (int64_t c = 0; c < layer.in_channels; ++c)
          *offset++ = r * in.row_stride + j * in.pitch + c;
      }
    }
    constexpr int64_t kStrip = 24;
    for (int64_t row = area.rows.begin; row < area.rows.end; ++row) {
      for (int64_t column = area.columns.begin; column < area.columns.end; column += kStrip) {
        const int64_t count = min_i64(kStrip, area.columns.end - column);
        float* sums = out.at(row, column);
        multiply_matrices<ProductKind::kIndexedFilters>({get_window(in, row, column), filters, sums,
                                                         count, out.pitch, layout.depth, in.pitch,
                                                         offsets});
        for (int64_t j = 0; j < count; ++j) activate_pixel(sums + j * out.pitch, true);
        if (!slope) apply_tanh(sums, count * out.pitch / kWidth);
      }
    }
  }

  // Computes `area` of `out` unless it is null. Unless `x` is null, adds the products of its
  // spectra with those of `in` to `sums`, which is indexed as [bin][channel of x][channel of in].
  template <typename Tile>
  void run_winograd(const Pixels& in, const Pixels* out, const Pixels* x, const Rectangle& area,
                    int64_t block_size, float* spectra, float* sums) const {
    constexpr int kRows = Tile::kSize[0], kColumns = Tile::kSize[1];
    const TileSpectra source(spectra, layout.in_pitch, block_size);
    const TileSpectra target(spectra + layout.bins * source.bin_stride, layout.out_pitch,
                             block_size);
    const int64_t row_length = ceil_div(area.columns.size(), Tile::kHop[1]);
    const int64_t tile_count = ceil_div(area.rows.size(), Tile::kHop[0]) * row_length;
    for (int64_t first = 0; first < tile_count; first += block_size) {
      const int64_t count = min_i64(block_size, tile_count - first);
      const auto for_each_tile = [&](auto body) {
        int64_t row = area.rows.begin + first / row_length * Tile::kHop[0];
        int64_t column = area.columns.begin + first % row_length * Tile::kHop[1];
        for (int64_t index = 0; index < count; ++index) {
          body(index, row, column);
          if ((column += Tile::kHop[1]) >= area.columns.end)
            column = area.columns.begin, row += Tile::kHop[0];
        }
      };
      for_each_tile([&](int64_t index, int64_t row, int64_t column) {
        transform_channels<kRows, kColumns, kRows, kColumns>(
            {get_window(in, row, column), in.row_stride, in.pitch}, source.get_tile<Tile>(index),
            in.pitch);
        if (!x) return;
        transform_channels<Tile::kHop[0], Tile::kHop[1], kRows, kColumns>(
            {x->at(row, column), x->row_stride, x->pitch}, target.get_tile<Tile>(index), x->pitch);
      });
      for (int64_t bin = 0; bin < layout.bins; ++bin) {
        const float* source_bin = source.data + bin * source.bin_stride;
        float* target_bin = target.data + bin * target.bin_stride;
        if (x) {
          multiply_matrices<ProductKind::kGradient>(
              {target_bin, source_bin, sums + bin * get_sum_stride(), layer.out_channels,
               source.pitch, count, target.pitch});
        }
        if (!out) continue;
        multiply_matrices<ProductKind::kFilters>({source_bin, filters + bin * layout.filter_stride,
                                                  target_bin, count, target.pitch, layout.depth,
                                                  source.pitch});
      }
      if (!out) continue;
      for_each_tile([&](int64_t index, int64_t row, int64_t column) {
        write_tile<Tile>(target.get_tile<Tile, const float*>(index), in, *out, row, column);
      });
    }
  }

  int64_t get_sum_stride() const { return pad_stride(layer.out_channels * layout.in_pitch); }

  // Converts the `sums` of one channel of x to its part of the weight gradient.
  template <typename Tile>
  void write_weight_gradient(const float* sums, int64_t channel, float* grad_weight) const {
    constexpr int kTapCount = Tile::kTaps[0] * Tile::kTaps[1];
    const int64_t stride = get_sum_stride();
    for (int64_t first = 0; first < layer.in_channels; first += kWidth) {
      float filter[kTapCount][kWidth];
      transform_channels<Tile::kSize[0], Tile::kSize[1], Tile::kTaps[0], Tile::kTaps[1]>(
          {sums + channel * layout.in_pitch + first, Tile::kSize[1] * stride, stride},
          {reinterpret_cast<float*>(filter), Tile::kTaps[1] * kWidth, kWidth}, kWidth);
      for (int64_t lane = 0; lane < min_i64(kWidth, layer.in_channels - first); ++lane) {
        float* out = grad_weight + ((first + lane) * layer.out_channels + channel) * kTapCount;
        for (int tap = 0; tap < kTapCount; ++tap) out[tap] = filter[kTapCount - 1 - tap][lane];
      }
    }
  }

 private:
  // Fills `values`, indexed as [input channel][tap], with the kWidth output channels from `first`.
  void gather_filters(const float* weight, int64_t first, Span channels, Floats* values) const {
    const int64_t taps = layer.rows.taps * layer.columns.taps;
    const int64_t lane_count = min_i64(kWidth, layer.out_channels - first);
    if (is_adjoint) {
      for (int64_t c = channels.begin; c < channels.end; ++c, values += taps) {
        const float* source = weight + (c * layer.out_channels + first) * taps;
        std::fill_n(values, taps, Floats{});
        for (int64_t lane = 0; lane < lane_count; ++lane) {
          for (int64_t tap = taps - 1; tap >= 0; --tap) values[tap][lane] = *source++;
        }
      }
      return;
    }
    const int64_t stride = layer.in_channels * taps;
    for (int64_t k = channels.begin * taps; k < channels.end * taps;
         k += kWidth, values += kWidth) {
      transpose_square<float>(
          [&](int lane) PYCSX_LAMBDA {
            return lane < lane_count ? load_masked(weight + (first + lane) * stride, k, {0, stride})
                                     : Floats{};
          },
          [&](int j, Floats value) PYCSX_LAMBDA { values[j] = value; });
    }
  }

  // Returns the first input pixel of an output.
  PYCSX_INLINE const float* get_window(const Pixels& in, int64_t row, int64_t column) const {
    return in.at(row - layer.rows.padding_before, column - layer.columns.padding_before);
  }

  static PYCSX_INLINE Floats apply_leaky_relu(Floats value, float factor) {
    return value > 0 ? value : value * factor;
  }

  // Applies the bias and the leaky ReLU to the sums in `pixel` or, without `has_input`, to zeros.
  PYCSX_INLINE void activate_pixel(float* pixel, bool has_input) const {
    const float factor = slope.value_or(1), *biases = bias;
    for (int64_t c = 0, pitch = layout.out_pitch; c < pitch; c += kWidth) {
      const Floats sum = has_input ? load(pixel + c) : Floats{};
      store(pixel + c, apply_leaky_relu(sum + load(biases + c), factor));
    }
  }

  template <typename Tile>
  __attribute__((noinline)) void write_tile(const TileView<const float*>& spectrum,
                                            const Pixels& in, const Pixels& out, int64_t row,
                                            int64_t column) const {
    TileView<const float*> source = spectrum;
    TileView<float*> target{out.at(row, column), out.row_stride, out.pitch};
    const float factor = slope.value_or(1);
    for (const float *offsets = bias, *end = bias + out.pitch; offsets < end;
         offsets += kWidth, source.data += kWidth, target.data += kWidth) {
      const Floats offset = load(offsets);
      transform_tile<Tile::kSize[0], Tile::kSize[1], Tile::kHop[0], Tile::kHop[1]>(
          source, target,
          [&](Floats value) PYCSX_LAMBDA { return apply_leaky_relu(value + offset, factor); });
    }
    // Where all inputs are zero, rounding error would activate ReLUs that the direct sum does not.
    for (int r = 0; r < Tile::kHop[0]; ++r) {
      const float* window = get_window(in, row + r, column);
      for (int j = 0; j < Tile::kHop[1]; ++j, window += in.pitch) {
        if (in.is_zero(window) && is_window_zero(in, window))
          activate_pixel(out.at(row + r, column + j), false);
      }
      if (!slope) apply_tanh(out.at(row + r, column), Tile::kHop[1] * out.pitch / kWidth);
    }
  }

  __attribute__((noinline)) bool is_window_zero(const Pixels& in, const float* window) const {
    for (int64_t r = layer.rows.taps - 1; r >= 0; --r) {
      for (int64_t j = layer.columns.taps - 1; j >= 0; --j) {
        if (!in.is_zero(window + r * in.row_stride + j * in.pitch)) return false;
      }
    }
    return true;
  }
};

// The rows and columns that a buffer needs for a region, its halo, its padding and whole tiles.
inline std::pair<int64_t, int64_t> get_buffer_size(const ChainPlan& plan) {
  int64_t halos[2] = {}, margins[2] = {};
  for (const ChainLayer& layer : plan.layers) {
    const LayerLayout layout(layer);
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t halo = (axis ? layer.columns : layer.rows).taps - 1;
      halos[axis] += halo, margins[axis] = max_i64(margins[axis], halo + layout.hop[axis] - 1);
    }
  }
  return {min_i64(plan.height, plan.region_height + halos[0]) + 2 * margins[0],
          min_i64(plan.width, plan.region_width + halos[1]) + 2 * margins[1]};
}

}  // namespace pycsx
