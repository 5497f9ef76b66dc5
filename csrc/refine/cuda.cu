#include "core/cuda/block.cuh"
#include "core/cuda/packet.cuh"
#include "refine/params.h"

namespace pycsx {
namespace {

constexpr int kRowsPerWarp = 8, kMaxWarpCount = 16, kScatterThreadCount = 256;

template <typename T>
using Sums = Packet<T>[kRowsPerWarp];

// Multiplies this warp's rows of `weights` by this lane's columns of `activations`. The weights
// pass through the warp's `staging`, transposed, so that one 16-byte broadcast serves several rows.
template <typename T>
PYCSX_DEVICE void multiply_rows(const T* weights, int row_count, int inner_count,
                                const Packet<T>* activations, T* staging, Sums<T>& sums) {
  constexpr int kSize = Packet<T>::kSize;
  const int first_row = get_warp_index() * kRowsPerWarp, lane = get_lane_index();
  for (int first = 0; first_row < row_count && first < inner_count; first += kWarpSize) {
    const int count = min(kWarpSize, inner_count - first);
    Packet<T> column[kRowsPerWarp / kSize];
    PYCSX_UNROLL
    for (int r = 0; r < kRowsPerWarp; ++r) {
      column[r / kSize].values[r % kSize] = __ldg(
          weights + min(first_row + r, row_count - 1) * inner_count + first + min(lane, count - 1));
    }
    __syncwarp();
    PYCSX_UNROLL
    for (int r = 0; r < kRowsPerWarp; r += kSize) {
      store_packet(staging + lane * kRowsPerWarp + r, column[r / kSize]);
    }
    __syncwarp();
    for (int k = 0; k < count; ++k) {
      const Packet<T> inputs = activations[(first + k) * kWarpSize];
      PYCSX_UNROLL
      for (int r = 0; r < kRowsPerWarp; ++r) {
        const T weight =
            load_packet(staging + k * kRowsPerWarp + r / kSize * kSize).values[r % kSize];
        PYCSX_UNROLL
        for (int j = 0; j < kSize; ++j) sums[r].values[j] += weight * inputs.values[j];
      }
    }
  }
}

// A column is one window of one signal. A block takes 32 packets of columns through the three
// layers in shared memory, and each warp computes kRowsPerWarp rows of every layer.
template <typename T>
__global__ void __launch_bounds__(kMaxWarpCount* kWarpSize, 1)
    windows_kernel(const RefineStageParams<T> params) {
  constexpr int kSize = Packet<T>::kSize;
  const int first_row = get_warp_index() * kRowsPerWarp;
  const int window_length = params.window_length, width = params.hidden_width;
  T* staging = get_shared_memory<T>() + first_row * kWarpSize;
  Packet<T>* activations =
      reinterpret_cast<Packet<T>*>(get_shared_memory<T>() + blockDim.x * kRowsPerWarp) +
      get_lane_index();
  // A lane's columns are 32 apart, so that global accesses are coalesced.
  const int64_t first_column = int64_t(blockIdx.x) * kWarpSize * kSize + get_lane_index();
  const int64_t column_count = params.window_count * params.batch;

  Sums<T> sums = {};
  PYCSX_UNROLL
  for (int j = 0; j < kSize; ++j) {
    if (first_row >= window_length) break;
    const int64_t column = min_i64(first_column + j * kWarpSize, column_count - 1);
    const int64_t window = column / params.batch, signal = column - window * params.batch;
    PYCSX_UNROLL
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const int row = min(first_row + r, window_length - 1);
      const int64_t index = params.window_indices[row * params.window_count + window];
      const bool is_valid = uint64_t(index) < uint64_t(params.n);
      const int64_t offset = (is_valid ? index : 0) * params.batch + signal;
      sums[r].values[j] = params.coarse[offset] + params.detail[offset] + (is_valid ? 0 : T(NAN));
    }
  }
#pragma unroll 1
  for (int layer = 0; layer < 3; ++layer) {
    if (layer > 0) __syncthreads();
    PYCSX_UNROLL
    for (int r = 0; r < kRowsPerWarp; ++r) {
      PYCSX_UNROLL
      for (T& value : sums[r].values) value = layer > 0 && value < 0 ? 0 : value;
      activations[(first_row + r) * kWarpSize] = sums[r];
      sums[r] = {};
    }
    __syncthreads();
    const T* weights = layer == 0   ? params.first_weights
                       : layer == 1 ? params.middle_weights
                                    : params.last_weights;
    multiply_rows(weights, layer == 2 ? window_length : width, layer == 0 ? window_length : width,
                  activations, staging, sums);
  }
  PYCSX_UNROLL
  for (int r = 0; r < kRowsPerWarp; ++r) {
    PYCSX_UNROLL
    for (int j = 0; j < kSize; ++j) {
      const int64_t column = first_column + j * kWarpSize;
      if (first_row + r >= window_length || column >= column_count) continue;
      params.workspace[(first_row + r) * column_count + column] = sums[r].values[j];
    }
  }
}

// Each element adds its windows' outputs in a fixed order: atomic additions would not repeat.
template <typename T>
__global__ void __launch_bounds__(kScatterThreadCount)
    overlap_add_kernel(const RefineStageParams<T> params) {
  const int64_t element = int64_t(blockIdx.x) * kScatterThreadCount + threadIdx.x;
  const int64_t index = element / params.batch, signal = element - index * params.batch;
  if (index >= params.n) return;
  T sum = params.detail[element];
  for_each_prefetched<4>(
      params.source_offsets[index], params.source_offsets[index + 1], 1,
      [&](int j) { return params.workspace[params.sources[j] * params.batch + signal]; },
      [&](int, T value) { sum += value / 2; });
  params.out[element] = sum;
}

}  // namespace

template <typename T>
bool refine_stage(const RefineStageParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  const int64_t row_count =
      round_up(max_i64(params.window_length, params.hidden_width), kRowsPerWarp);
  const int64_t warp_count = row_count / kRowsPerWarp;
  const int64_t shared_bytes = row_count * kWarpSize * (sizeof(T) + kPacketBytes);
  if (warp_count > kMaxWarpCount || shared_bytes > device.shared_memory_limit()) return false;
  const int64_t block_count =
      ceil_div(params.window_count * params.batch, kWarpSize * Packet<T>::kSize);
  device.launch(windows_kernel<T>, {block_count, int(warp_count * kWarpSize), shared_bytes},
                params);
  device.launch(overlap_add_kernel<T>,
                {ceil_div(params.n * params.batch, kScatterThreadCount), kScatterThreadCount},
                params);
  return true;
}

template bool refine_stage(const RefineStageParams<float>&, const LaunchContext&);
template bool refine_stage(const RefineStageParams<double>&, const LaunchContext&);

}  // namespace pycsx
