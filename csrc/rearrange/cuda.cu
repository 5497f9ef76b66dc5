#include "core/cuda/block.cuh"
#include "core/cuda/packet.cuh"
#include "rearrange/params.h"

namespace pycsx {
namespace {

constexpr int kThreadsPerBlock = 256, kPrefetchDepth = 4;
constexpr int kMaxTileElements = 4096,
              kMaxTileBytes = kPrefetchDepth * kThreadsPerBlock * kPacketBytes;

// A tile is a submatrix of one large matrix, or several whole small matrices. It is staged in
// shared memory so that both the reads and the writes are coalesced.
struct Tiling {
  int matrices, rows, columns;
  int64_t row_tile_count, column_tile_count;

  PYCSX_INLINE int pitch() const { return columns | 1; }  // odd, to avoid bank conflicts
};

// Division by multiplication, exact for values up to kMaxTileElements.
struct SmallDivisor {
  unsigned factor;

  PYCSX_DEVICE explicit SmallDivisor(int divisor) : factor((1u << 31) / divisor + 1) {}
  PYCSX_DEVICE int operator()(int value) const { return uint64_t(2u * value) * factor >> 32; }
};

// A tile in global memory: `count` elements in runs of `length`, which start `stride` apart.
template <typename T>
struct Runs {
  T* data;
  int count, length;
  int64_t stride;
  SmallDivisor divide_by_length{length};

  PYCSX_DEVICE T* locate(int j) const { return data + divide_by_length(j) * (stride - length) + j; }
  // Whether every packet is aligned and contiguous.
  PYCSX_DEVICE bool has_whole_packets() const {
    constexpr int kSize = kPacketBytes / sizeof(T);
    return is_packet_aligned(data) && (stride == length ? count : stride | length) % kSize == 0;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock, 4)
    transpose_kernel(const RearrangeParams params, const Tiling tiling) {
  constexpr int kSize = Packet<T>::kSize;
  const unsigned strip = blockIdx.x / unsigned(tiling.column_tile_count);
  const unsigned group = strip / unsigned(tiling.row_tile_count);
  const int64_t matrix = int64_t(group) * tiling.matrices;
  const int64_t first_row = (strip - group * tiling.row_tile_count) * tiling.rows;
  const int64_t first_column = (blockIdx.x - strip * tiling.column_tile_count) * tiling.columns;
  const int rows = min_i64(tiling.rows, params.rows - first_row);
  const int columns = min_i64(tiling.columns, params.columns - first_column);
  const int count = min_i64(tiling.matrices, params.batch - matrix) * rows * columns;
  const Runs<const T> x{static_cast<const T*>(params.x) +
                            (matrix * params.rows + first_row) * params.columns + first_column,
                        count, columns, params.columns};
  const Runs<T> out{static_cast<T*>(params.out) +
                        (matrix * params.columns + first_column) * params.rows + first_row,
                    count, rows, params.rows};
  // These return the staged copy of element j of the input, and of the output.
  const auto locate_input = [&](int j) {
    return get_shared_memory<T>() + x.divide_by_length(j) * (tiling.pitch() - columns) + j;
  };
  const auto locate_output = [&](int j) {
    const int c = out.divide_by_length(j), r = j - c * rows, matrix_index = x.divide_by_length(c);
    return get_shared_memory<T>() + (matrix_index * rows + r) * tiling.pitch() + c -
           matrix_index * columns;
  };
  if (x.has_whole_packets()) {
    for_each_prefetched<kPrefetchDepth>(
        threadIdx.x * kSize, count, kThreadsPerBlock * kSize,
        [&](int j) { return load_packet(x.locate(j)); },
        [&](int j, const Packet<T>& packet) {
          PYCSX_UNROLL
          for (int k = 0; k < kSize; ++k) *locate_input(j + k) = packet.values[k];
        });
  } else {
    for_each_prefetched<2 * kPrefetchDepth>(
        threadIdx.x, count, kThreadsPerBlock, [&](int j) { return *x.locate(j); },
        [&](int j, T value) { *locate_input(j) = value; });
  }
  __syncthreads();
  if (out.has_whole_packets()) {
    for (int j = threadIdx.x * kSize; j < count; j += kThreadsPerBlock * kSize) {
      Packet<T> packet;
      PYCSX_UNROLL
      for (int k = 0; k < kSize; ++k) packet.values[k] = *locate_output(j + k);
      store_packet(out.locate(j), packet);
    }
  } else {
    for (int j = threadIdx.x; j < count; j += kThreadsPerBlock) *out.locate(j) = *locate_output(j);
  }
}

}  // namespace

void rearrange(const RearrangeParams& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  const int64_t tile_size = min_i64(kMaxTileElements, kMaxTileBytes / params.element_bytes);
  // A side that is split is cut at a multiple of 16 elements, which keeps the packets aligned.
  Tiling tiling{};
  tiling.columns = min_i64(params.columns, max_i64(kWarpSize, tile_size / params.rows / 16 * 16));
  tiling.rows = params.rows * tiling.columns <= tile_size ? params.rows
                                                          : tile_size / tiling.columns / 16 * 16;
  tiling.matrices = max_i64(1, tile_size / (params.rows * params.columns));
  tiling.row_tile_count = ceil_div(params.rows, tiling.rows);
  tiling.column_tile_count = ceil_div(params.columns, tiling.columns);
  const int64_t tile_count =
      ceil_div(params.batch, tiling.matrices) * tiling.row_tile_count * tiling.column_tile_count;
  const int64_t bytes = tiling.matrices * tiling.rows * tiling.pitch() * params.element_bytes;
  dispatch_element_size(params.element_bytes, [&](auto element) {
    device.launch(transpose_kernel<decltype(element)>, {tile_count, kThreadsPerBlock, bytes},
                  params, tiling);
  });
}

}  // namespace pycsx
