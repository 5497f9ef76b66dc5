// Each block runs one step on one signal. torch computes the matrix products between the steps.
#include "core/cuda/block_team.cuh"
#include "message_passing/denoise.h"

namespace pycsx {
namespace {

constexpr int kValuesPerThread = 8;

template <typename T>
__global__ void __launch_bounds__(BlockTeam::kMaxThreadsPerBlock, sizeof(T) == 4 ? 4 : 2)
    step_kernel(const __grid_constant__ MessageStepParams<T> params) {
  const MessageScheme<T>& scheme = params.scheme;
  const int64_t signal = blockIdx.x;
  run_signal_step<BlockTeam>(
      scheme, params.is_denoising, params.iteration,
      params.memory + signal * SignalState<T>::size(scheme),
      params.product + signal * (params.is_denoising ? scheme.x_size() : scheme.y_size()));
}

}  // namespace

template <typename T>
void message_step(const MessageStepParams<T>& params, const LaunchContext& context) {
  const MessageScheme<T>& scheme = params.scheme;
  const DeviceGuard device(context);
  // Batches too small to fill the device use one value per thread.
  const int values_per_thread =
      params.batch > 4 * device.multiprocessor_count() ? kValuesPerThread : 1;
  const int warp_count =
      ceil_div(params.is_denoising ? scheme.n : scheme.m, values_per_thread * kWarpSize);
  const int thread_count = min_i64(BlockTeam::kMaxThreadsPerBlock, warp_count * kWarpSize);
  device.launch(step_kernel<T>, {params.batch, thread_count, BlockTeam::kSharedBytes}, params);
}

template void message_step(const MessageStepParams<float>&, const LaunchContext&);
template void message_step(const MessageStepParams<double>&, const LaunchContext&);

}  // namespace pycsx
