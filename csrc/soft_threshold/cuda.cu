#include "core/cuda/packet.cuh"
#include "soft_threshold/params.h"

namespace pycsx {
namespace {

constexpr int kThreadsPerBlock = 256;
constexpr int kPacketsPerThread = 2;  // loads in flight, per input

// Yields the thresholds of consecutive elements, with divisions for the first one only.
template <typename T>
class ThresholdIterator {
 public:
  PYCSX_DEVICE ThresholdIterator(const SoftThresholdParams<T>& params, int64_t element)
      : params_(params) {
    if (params.threshold_count == 1) return;
    const int64_t run = element / params.repeat;
    repeat_index_ = element - run * params.repeat, index_ = run % params.threshold_count;
  }

  PYCSX_DEVICE T read_next() {
    const T threshold = __ldg(params_.threshold + index_);
    if (++repeat_index_ == params_.repeat) {
      repeat_index_ = 0;
      if (++index_ == params_.threshold_count) index_ = 0;
    }
    return threshold;
  }

 private:
  const SoftThresholdParams<T>& params_;
  int64_t repeat_index_ = 0, index_ = 0;
};

template <typename E, bool kBackward, bool kThresholdGrad, typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    shrink_kernel(const ShrinkElement<E, kBackward, kThresholdGrad, T> operation, bool is_aligned) {
  constexpr int kSize = Packet<E>::kSize, kStep = kThreadsPerBlock * kSize;
  const SoftThresholdParams<T>& params = operation.params;
  const int64_t tile_start = int64_t(blockIdx.x) * kStep * kPacketsPerThread;
  const int64_t tile_end = tile_start + kStep * kPacketsPerThread;
  if (!is_aligned || tile_end > params.count) {
#pragma unroll 1
    for (int64_t e = tile_start + threadIdx.x; e < min_i64(tile_end, params.count);
         e += kThreadsPerBlock) {
      operation.write(e, operation.read(e), ThresholdIterator(params, e).read_next());
    }
    return;
  }
  const int64_t first = tile_start + threadIdx.x * kSize;
  Packet<E> x[kPacketsPerThread], grad[kPacketsPerThread];
  PYCSX_UNROLL
  for (int p = 0; p < kPacketsPerThread; ++p) {
    x[p] = load_packet(reinterpret_cast<const E*>(params.x) + first + p * kStep);
    if (kBackward)
      grad[p] = load_packet(reinterpret_cast<const E*>(params.grad) + first + p * kStep);
  }
  PYCSX_UNROLL
  for (int p = 0; p < kPacketsPerThread; ++p) {
    ThresholdIterator thresholds(params, first + p * kStep);
    PYCSX_UNROLL
    for (int j = 0; j < kSize; ++j) {
      E& value = x[p].values[j];
      if constexpr (kBackward) {
        T term;
        value = shrink_backward(value, thresholds.read_next(), grad[p].values[j], term);
        if (kThresholdGrad) params.grad_threshold[first + p * kStep + j] = term;
      } else {
        value = shrink(value, thresholds.read_next());
      }
    }
    store_packet(reinterpret_cast<E*>(params.out) + first + p * kStep, x[p]);
  }
}

template <typename E, bool kBackward, bool kThresholdGrad, typename T>
void launch_shrink_kernel(const DeviceGuard& device,
                          const ShrinkElement<E, kBackward, kThresholdGrad, T>& operation) {
  const SoftThresholdParams<T>& params = operation.params;
  const int64_t tile_size = kThreadsPerBlock * kPacketsPerThread * Packet<E>::kSize;
  device.launch(shrink_kernel<E, kBackward, kThresholdGrad, T>,
                {ceil_div(params.count, tile_size), kThreadsPerBlock}, operation,
                is_packet_aligned(params.x) && is_packet_aligned(params.grad) &&
                    is_packet_aligned(params.out));
}

}  // namespace

template <typename T>
void soft_threshold(const SoftThresholdParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  dispatch_shrink_element(params, [&](auto operation) { launch_shrink_kernel(device, operation); });
}

template void soft_threshold(const SoftThresholdParams<float>&, const LaunchContext&);
template void soft_threshold(const SoftThresholdParams<double>&, const LaunchContext&);

}  // namespace pycsx
