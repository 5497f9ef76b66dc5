#include "core/cuda/runtime.cuh"
#include "wavelet/params.h"

namespace pycsx {
namespace {

constexpr int kThreadsPerBlock = 256;

// The first pass of a level transforms the rows into `scratch`. The second transforms the columns
// back into x, or only copies for a 1-D transform.
template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    level_kernel(const __grid_constant__ WaveletParams<T> params, int rows, int columns,
                 bool is_second_pass) {
  const int length = columns * params.part_count;
  const int64_t count = params.batch * rows * length, pitch = params.columns * params.part_count;
  for (int64_t task = int64_t(blockIdx.x) * kThreadsPerBlock + threadIdx.x; task < count;
       task += int64_t(gridDim.x) * kThreadsPerBlock) {
    const int c = task % length, r = task / length % rows;
    const int64_t offset = (task / length / rows * params.rows + r) * pitch + c;
    const int position = is_second_pass ? r : c >> (params.part_count - 1);
    const int64_t stride = is_second_pass ? pitch : params.part_count;
    const T* line = (is_second_pass ? params.scratch : params.x) + offset - position * stride;
    T sum = 0;
    if (is_second_pass && !params.is_2d) {
      sum = *line;
    } else {
      params.filters.for_each_input(
          params.inverse, position, is_second_pass ? rows : columns,
          [&](T weight, int input_index) { sum += weight * line[input_index * stride]; });
    }
    (is_second_pass ? params.x : params.scratch)[offset] = sum;
  }
}

}  // namespace

template <typename T>
void wavelet(const WaveletParams<T>& params, const LaunchContext& context) {
  const DeviceGuard device(context);
  params.for_each_level([&](int rows, int columns) {
    const Grid grid{device.select_block_count(ceil_div(
                        params.batch * rows * columns * params.part_count, kThreadsPerBlock)),
                    kThreadsPerBlock};
    for (const bool is_second_pass : {false, true})
      device.launch(level_kernel<T>, grid, params, rows, columns, is_second_pass);
  });
}

template void wavelet(const WaveletParams<float>&, const LaunchContext&);
template void wavelet(const WaveletParams<double>&, const LaunchContext&);

}  // namespace pycsx
