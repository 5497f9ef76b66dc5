// Each block differentiates one step of one signal.
#include "core/cuda/block_team.cuh"
#include "message_passing_grad/backward.h"

namespace pycsx {
namespace {

template <typename T>
__global__ void __launch_bounds__(BlockTeam::kMaxThreadsPerBlock, sizeof(T) == 4 ? 2 : 1)
    step_backward_kernel(const __grid_constant__ MessageGradientParams<T> params) {
  run_signal_step_backward<BlockTeam>(params, blockIdx.x);
}

}  // namespace

template <typename T>
void message_step_backward(const MessageGradientParams<T>& params, const LaunchContext& context) {
  const int size = params.is_denoising ? params.scheme.n : params.scheme.m,
            thread_count = min_i64(BlockTeam::kMaxThreadsPerBlock, round_up(size, kWarpSize));
  const DeviceGuard device(context);
  device.launch(step_backward_kernel<T>, {params.batch, thread_count, BlockTeam::kSharedBytes},
                params);
}

template void message_step_backward(const MessageGradientParams<float>&, const LaunchContext&);
template void message_step_backward(const MessageGradientParams<double>&, const LaunchContext&);

}  // namespace pycsx
