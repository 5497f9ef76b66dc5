#include "core/cuda/block.cuh"
#include "core/cuda/packet.cuh"
#include "hadamard/params.h"

namespace pycsx {
namespace {

constexpr int kThreadsPerBlock = 256, kValuesPerThread = 16;
constexpr int kWarpTileSize = kWarpSize * kValuesPerThread,
              kTileSize = kThreadsPerBlock * kValuesPerThread;

// Runs one pass over `count` values. `thread` is this thread's index among `thread_count`.
template <typename T>
PYCSX_DEVICE void run_butterfly_pass(T* values, int64_t count, int64_t stride, int64_t length,
                                     int64_t thread, int64_t thread_count) {
  dispatch_hadamard_radix(length >> (__ffsll(stride) - 1), [&](auto radix) {
    constexpr int R = decltype(radix)::value;
    for (int64_t task = thread; task < count / R; task += thread_count) {
      const int64_t j = task & (stride - 1);
      apply_hadamard_butterfly<R>(values + (task - j) * R + j, stride);
    }
  });
}

// Runs the passes with stride < min(length, kWarpTileSize) in registers. From the lowest, the bits
// of an index select the element of a packet, the lane and the packet.
template <typename T, int kPacketCount>
PYCSX_DEVICE void transform_in_warp(Packet<T> (&packets)[kPacketCount], int length) {
  constexpr int kSize = Packet<T>::kSize;
  const auto at = [&](int j) -> T& { return packets[j / kSize].values[j % kSize]; };
  PYCSX_UNROLL
  for (int half = 1; half < kValuesPerThread; half *= 2) {
    if ((half < kSize ? half : half * kWarpSize) >= length) break;
    PYCSX_UNROLL
    for (int j = 0; j < kValuesPerThread; ++j) {
      if (j & half) continue;
      const T a = at(j), b = at(j + half);
      at(j) = a + b, at(j + half) = a - b;
    }
  }
  for (int distance = 1; distance < min(kWarpSize, length / kSize); distance *= 2) {
    const T sign = get_lane_index() & distance ? -1 : 1;
    PYCSX_UNROLL
    for (int j = 0; j < kValuesPerThread; ++j) {
      at(j) = sign * at(j) + __shfl_xor_sync(0xffffffffu, at(j), distance);
    }
  }
}

// Runs the passes with stride < kTileSize. Only the one across warps uses shared memory.
template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    tile_kernel(const HadamardParams<T> params, T scale, bool is_aligned) {
  constexpr int kSize = Packet<T>::kSize, kPacketCount = kValuesPerThread / kSize;
  const int64_t first = int64_t(blockIdx.x) * kTileSize;
  const int count = min_i64(kTileSize, params.batch * params.length - first);
  const int length = min_i64(params.length, kTileSize);
  const auto get_offset = [](int p) {
    return get_warp_index() * kWarpTileSize + (p * kWarpSize + get_lane_index()) * kSize;
  };
  Packet<T> packets[kPacketCount];
  PYCSX_UNROLL
  for (int p = 0; p < kPacketCount; ++p) {
    packets[p] = load_packet(params.x + first + get_offset(p), count - get_offset(p), is_aligned);
  }
  PYCSX_UNROLL
  for (int j = 0; j < kValuesPerThread; ++j) packets[j / kSize].values[j % kSize] *= scale;
  if (get_warp_index() * kWarpTileSize < count) transform_in_warp(packets, length);
  if (length > kWarpTileSize) {
    T* tile = get_shared_memory<T>();
    PYCSX_UNROLL
    for (int p = 0; p < kPacketCount; ++p) store_packet(tile + get_offset(p), packets[p]);
    __syncthreads();
    run_butterfly_pass(tile, count, kWarpTileSize, length, threadIdx.x, kThreadsPerBlock);
    __syncthreads();
    PYCSX_UNROLL
    for (int p = 0; p < kPacketCount; ++p) packets[p] = load_packet(tile + get_offset(p));
  }
  PYCSX_UNROLL
  for (int p = 0; p < kPacketCount; ++p) {
    store_packet(params.out + first + get_offset(p), packets[p], count - get_offset(p), is_aligned);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    pass_kernel(const HadamardParams<T> params, int64_t stride) {
  run_butterfly_pass(params.out, params.batch * params.length, stride, params.length,
                     int64_t(blockIdx.x) * kThreadsPerBlock + threadIdx.x,
                     int64_t(gridDim.x) * kThreadsPerBlock);
}

}  // namespace

template <typename T>
void hadamard(const HadamardParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  const int64_t blocks = ceil_div(params.batch * params.length, kTileSize);
  device.launch(tile_kernel<T>, {blocks, kThreadsPerBlock, kTileSize * sizeof(T)}, params,
                T(1 / sqrt(double(params.length))),
                is_packet_aligned(params.x) && is_packet_aligned(params.out));
  for (int64_t stride = kTileSize; stride < params.length; stride *= 8) {
    device.launch(pass_kernel<T>, {blocks, kThreadsPerBlock}, params, stride);
  }
}

template void hadamard(const HadamardParams<float>&, const LaunchContext&);
template void hadamard(const HadamardParams<double>&, const LaunchContext&);

}  // namespace pycsx
