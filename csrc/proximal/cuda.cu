// One warp processes each tile, so the kernel needs no shared memory and no barrier.
#include "core/cuda/block.cuh"
#include "proximal/steps.h"

namespace pycsx {
namespace {

constexpr int kWarpsPerBlock = 4;

template <int kMode, int kParts, typename T>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize)
    proximal_kernel(const __grid_constant__ ProximalParams<T> params) {
  const int64_t task = int64_t(blockIdx.x) * kWarpsPerBlock + get_warp_index();
  const int64_t signal = task / params.tile_count;
  if (signal >= params.batch) return;
  T step_count = 0;
  if constexpr (kMode == kFista) {
    T criterion = 0;
    for (int k = get_lane_index(); k < params.tile_count; k += kWarpSize)
      criterion += params.previous_sums[(signal * params.tile_count + k) * kProximalSumCount];
    step_count = count_momentum_steps(params, signal, warp_sum(criterion));
  }
  const Span groups = get_tile_groups(params, task - signal * params.tile_count);
  T first_sum = 0, second_sum = 0, maximum = step_count;
  for (int64_t index = groups.begin + get_lane_index(); index < groups.end; index += kWarpSize)
    process_group<kMode, kParts>(params, signal, index, step_count, first_sum, second_sum, maximum);
  if constexpr (kMode != kDouglasRachford) {
    first_sum = warp_sum(first_sum), second_sum = warp_sum(second_sum), maximum = warp_max(maximum);
    T* sums = params.sums + task * kProximalSumCount;
    if (get_lane_index() == 0) sums[0] = first_sum, sums[1] = second_sum, sums[2] = maximum;
  }
}

}  // namespace

template <typename T>
void proximal(const ProximalParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  const Grid grid{ceil_div(params.batch * params.tile_count, kWarpsPerBlock),
                  kWarpsPerBlock * kWarpSize};
  dispatch_proximal(params, [&](auto mode, auto parts) {
    device.launch(proximal_kernel<decltype(mode)::value, decltype(parts)::value, T>, grid, params);
  });
}

template void proximal(const ProximalParams<float>&, const LaunchContext&);
template void proximal(const ProximalParams<double>&, const LaunchContext&);

}  // namespace pycsx
