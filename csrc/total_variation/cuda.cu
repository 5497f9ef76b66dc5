// One thread processes each sample. It reads its neighbors from the cache.
#include "core/cuda/runtime.cuh"
#include "total_variation/params.h"

namespace pycsx {
namespace {

constexpr int kThreadsPerBlock = 256;

template <int kMode, int kAxes, int kParts, typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    variation_kernel(const __grid_constant__ VariationParams<T> params,
                     unsigned blocks_per_signal) {
  const VariationSignal<kMode, kAxes, kParts, T> signal(params, blockIdx.x / blocks_per_signal);
  const int64_t i = int64_t(blockIdx.x % blocks_per_signal) * kThreadsPerBlock + threadIdx.x;
  if (i >= params.size) return;
  const auto neighbors = params.size >> 32
                             ? find_neighbors<kMode, kAxes>(params.shape, i)
                             : find_neighbors<kMode, kAxes>(params.shape, unsigned(i));
  if (kMode == kSubtractAdjoint && params.minuend) {
    signal.template process_sample<true>(i, neighbors);
  } else {
    signal.template process_sample<false>(i, neighbors);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    fourier_kernel(const __grid_constant__ FourierStepParams<T> params,
                   unsigned blocks_per_signal) {
  const int64_t bin = int64_t(blockIdx.x % blocks_per_signal) * kThreadsPerBlock + threadIdx.x;
  if (bin >= params.size) return;
  const int64_t signal = blockIdx.x / blocks_per_signal, position = params.positions[bin];
  if (position >= 0) params.add_measurement(signal, bin, position);
  params.update_bin(signal, bin);
}

}  // namespace

template <typename T>
void total_variation(const VariationParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  const unsigned blocks_per_signal = ceil_div(params.size, kThreadsPerBlock);
  const Grid grid{params.batch * blocks_per_signal, kThreadsPerBlock};
  dispatch_variation(params, [&](auto mode, auto axes, auto parts) {
    device.launch(
        variation_kernel<decltype(mode)::value, decltype(axes)::value, decltype(parts)::value, T>,
        grid, params, blocks_per_signal);
  });
}

template <typename T>
void fourier_step(const FourierStepParams<T>& params, const LaunchContext& context) {
  const unsigned blocks_per_signal = ceil_div(params.size, kThreadsPerBlock);
  const Grid grid{params.batch * blocks_per_signal, kThreadsPerBlock};
  DeviceGuard(context).launch(fourier_kernel<T>, grid, params, blocks_per_signal);
}

template void fourier_step(const FourierStepParams<float>&, const LaunchContext&);
template void fourier_step(const FourierStepParams<double>&, const LaunchContext&);
template void total_variation(const VariationParams<float>&, const LaunchContext&);
template void total_variation(const VariationParams<double>&, const LaunchContext&);

}  // namespace pycsx
