// The steps of networks on images, whose channels are the last axis.
//
// csrc/convolve puts a tile in each SIMD lane and transforms the filters in each call. Here each
// lane is a channel, so that small images fill the vectors, and the filters are transformed once.
#include <algorithm>
#include <memory>

#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "program/params.h"
#include "refine/dense.h"

namespace pycsx {
namespace {

constexpr int kTileSize = 4, kPointCount = 6, kBinCount = kPointCount * kPointCount;
constexpr int kBlockTiles = 18;                 // whose transforms fit in L2, beside the filters
constexpr int kPrefetchPixels = 2 * kTileSize;  // a tile's rows are too short for the hardware
constexpr int64_t kMinSharedValues = 1 << 15;   // of a step that threads share

// Winograd's F(4, 3) on the points 0, 1, -1, 2, -2 and infinity.
template <typename V>
PYCSX_INLINE void transform_input(V (&d)[kPointCount]) {
  const V even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1], outer = d[4] - d[2], slope = d[3] - d[1];
  d[0] = 4 * d[0] - d[2] + even, d[5] = d[5] - d[3] - 4 * slope;
  d[1] = even + odd, d[2] = even - odd, d[3] = outer + 2 * slope, d[4] = outer - 2 * slope;
}

// Leaves the outputs in m[0 : kTileSize].
template <typename V>
PYCSX_INLINE void transform_output(V (&m)[kPointCount]) {
  const V sum = m[1] + m[2], difference = m[1] - m[2], outer_sum = m[3] + m[4],
          outer_difference = m[3] - m[4];
  m[0] += sum + outer_sum, m[1] = difference + 2 * outer_difference;
  m[2] = sum + 4 * outer_sum, m[3] = difference + 8 * outer_difference + m[5];
}

// Transforms the columns and then the rows of read(row, column), and calls write(row, column,
// value) on the first kOutputs of each.
template <typename T, int kOutputs, typename Transform, typename Read, typename Write>
PYCSX_INLINE void transform_tile(Transform transform, Read read, Write write) {
  Vec<T> rows[kOutputs][kPointCount], line[kPointCount];
  for (int c = 0; c < kPointCount; ++c) {
    PYCSX_UNROLL
    for (int r = 0; r < kPointCount; ++r) line[r] = read(r, c);
    transform(line);
    PYCSX_UNROLL
    for (int r = 0; r < kOutputs; ++r) rows[r][c] = line[r];
  }
  for (int r = 0; r < kOutputs; ++r) {
    PYCSX_UNROLL
    for (int c = 0; c < kPointCount; ++c) line[c] = rows[r][c];
    transform(line);
    PYCSX_UNROLL
    for (int c = 0; c < kOutputs; ++c) write(r, c, line[c]);
  }
}

template <typename T>
class ImageConvolution {
 public:
  explicit ImageConvolution(const ImageConvolutionStepParams<T>& params) : params_(params) {
    const int64_t inner = params.is_winograd ? params.in_channels : params.taps * params.in_pitch;
    const int64_t filter_rows = params.in_height - 2 * params.origin - params.out_height + 1;
    for (int64_t index = 0; index < (params.is_winograd ? kBinCount : filter_rows); ++index) {
      layers_.emplace_back(params.matrices + index * params.out_channels * inner,
                           params.out_channels, inner);
    }
  }

  void run(T* workspace, int thread_count) const {
    const auto& params = params_;
    const T* source = workspace + params.source;
    T* target = workspace + params.target;
    if (params.out_height * params.out_width * params.out_pitch < kMinSharedValues)
      thread_count = 1;
    if (!params.is_winograd) {
      return parallel_for(thread_count, params.out_height,
                          [&](int64_t row, int) { convolve_row(source, target, row); });
    }
    const int64_t tile_count =
        ceil_div(params.out_height, kTileSize) * ceil_div(params.out_width, kTileSize);
    parallel_for_ranges(thread_count, ceil_div(tile_count, kBlockTiles), [&](Span blocks, int) {
      const Scratch scratch(kBinCount * kBlockTiles * (params.in_pitch + params.out_pitch) *
                            sizeof(T));
      for (int64_t first = blocks.begin * kBlockTiles; first < blocks.end * kBlockTiles;
           first += kBlockTiles) {
        convolve_tiles(source, target, {first, min_i64(tile_count, first + kBlockTiles)},
                       scratch.as<T>());
      }
    });
  }

 private:
  static PYCSX_INLINE Vec<T> activate(Vec<T> value, T slope) {
    return value < 0 ? value * slope : value;
  }

  // The taps of one filter row read consecutive values, so each row is one product.
  void convolve_row(const T* source, T* target, int64_t row) const {
    const auto& params = params_;
    const Rows<T> out{target + row * params.out_width * params.out_pitch, params.out_pitch};
    for (size_t tap = 0; tap < layers_.size(); ++tap) {
      const int64_t pixel = (row + tap + params.origin) * params.in_width + params.origin;
      layers_[tap].apply({source + pixel * params.in_pitch, params.in_pitch}, params.out_width,
                         {out, tap ? Epilogue::kAdd : Epilogue::kNone, out});
    }
    for (T* values = out[0]; params.slope != 1 && values < out[params.out_width];
         values += kLanes<T>)
      store(values, activate(load(values), params.slope));
  }

  void convolve_tiles(const T* source, T* target, Span tiles, T* scratch) const {
    const auto& params = params_;
    const Rows<T> inputs{scratch, params.in_pitch},
        products{inputs[kBinCount * kBlockTiles], params.out_pitch};
    const int64_t tiles_per_row = ceil_div(params.out_width, kTileSize);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      transform_inputs(source, tile / tiles_per_row * kTileSize + params.origin,
                       tile % tiles_per_row * kTileSize + params.origin,
                       inputs[tile - tiles.begin]);
    }
    for (int bin = 0; bin < kBinCount; ++bin) {
      layers_[bin].apply(inputs.skip(bin * kBlockTiles), tiles.size(),
                         {products.skip(bin * kBlockTiles)});
    }
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      write_outputs(products[tile - tiles.begin], tile / tiles_per_row * kTileSize,
                    tile % tiles_per_row * kTileSize, target);
    }
  }

  // Pixels outside the image are zero.
  void transform_inputs(const T* source, int64_t top, int64_t left, T* bins) const {
    const int64_t height = params_.in_height, width = params_.in_width, pitch = params_.in_pitch,
                  channel_count = params_.in_channels;
    const auto run = [=](auto is_inside) PYCSX_LAMBDA {
      for (int64_t channel = 0; channel < channel_count; channel += kLanes<T>) {
        transform_tile<T, kPointCount>(
            [](auto& line) PYCSX_LAMBDA { transform_input(line); },
            [=](int r, int c) PYCSX_LAMBDA {
              if (!is_inside && (uint64_t(top + r) >= uint64_t(height) ||
                                 uint64_t(left + c) >= uint64_t(width))) {
                return Vec<T>{};
              }
              const T* value = source + ((top + r) * width + left + c) * pitch + channel;
              __builtin_prefetch(value + kPrefetchPixels * pitch);
              return load(value);
            },
            [=](int r, int c, Vec<T> value) PYCSX_LAMBDA {
              store(bins + (r * kPointCount + c) * kBlockTiles * pitch + channel, value);
            });
      }
    };
    if (top >= 0 && left >= 0 && top + kPointCount <= height && left + kPointCount <= width)
      return run(std::true_type{});
    run(std::false_type{});
  }

  void write_outputs(const T* bins, int64_t top, int64_t left, T* target) const {
    const int64_t height = params_.out_height, width = params_.out_width, pitch = params_.out_pitch;
    for (int64_t channel = 0; channel < params_.out_channels; channel += kLanes<T>) {
      transform_tile<T, kTileSize>(
          [](auto& line) PYCSX_LAMBDA { transform_output(line); },
          [=](int r, int c) PYCSX_LAMBDA {
            return load(bins + (r * kPointCount + c) * kBlockTiles * pitch + channel);
          },
          [=, slope = T(params_.slope), accumulates = params_.accumulates](
              int r, int c, Vec<T> value) PYCSX_LAMBDA {
            if (top + r >= height || left + c >= width) return;
            T* out = target + ((top + r) * width + left + c) * pitch + channel;
            __builtin_prefetch(out + kPrefetchPixels * pitch, 1);
            store(out, accumulates ? load(out) + value : activate(value, slope));
          });
    }
  }

  const ImageConvolutionStepParams<T> params_;
  std::vector<DenseLayer<T>> layers_;  // one for each bin, or for each row of the filter
};

}  // namespace

template <typename T>
void add_image_convolution_step(const ImageConvolutionStepParams<T>& params, const LaunchContext&) {
  const auto convolution = std::make_shared<const ImageConvolution<T>>(params);
  params.program->template add_step<T>(0, [=](T* workspace, T*, const LaunchContext& context) {
    convolution->run(workspace, context.thread_count);
  });
}

template <typename T>
void add_gather_step(const GatherStepParams<T>& params, const LaunchContext&) {
  params.program->template add_step<T>(0, [params](T* workspace, T*, const LaunchContext& context) {
    const int thread_count = params.size < kMinSharedValues ? 1 : context.thread_count;
    parallel_for_ranges(thread_count, params.size, [=](Span range, int) {
      T* target = workspace + params.target;
      const int32_t *indices = params.indices, *subtracted = params.subtracted_indices;
      const T factor = params.factor;
      if (params.accumulates) {
        for (int64_t j = range.begin; j < range.end; ++j)
          target[j] += factor * workspace[indices[j]];
      } else if (subtracted) {
        for (int64_t j = range.begin; j < range.end; ++j)
          target[j] = workspace[indices[j]] - workspace[subtracted[j]];
      } else {
        for (int64_t j = range.begin; j < range.end; ++j) target[j] = workspace[indices[j]];
      }
    });
  });
}

#define PYCSX_INSTANTIATE(T)                                                     \
  template void add_image_convolution_step(const ImageConvolutionStepParams<T>&, \
                                           const LaunchContext&);                \
  template void add_gather_step(const GatherStepParams<T>&, const LaunchContext&);
PYCSX_INSTANTIATE(float)
PYCSX_INSTANTIATE(double)

}  // namespace pycsx
