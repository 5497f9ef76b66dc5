// The kernels of a stack: filter spectra, tiles, and the reduction of the weight gradients.
#include "conv_stack/cuda/lanes.cuh"
#include "conv_stack/cuda/tile.cuh"

namespace pycsx {
namespace {

constexpr int kThreadsPerBlock = 256;
constexpr int kFiltersPerTask = 8;

template <typename T>
struct KernelArguments {
  StackLayout plan;
  ConvStackParams<T> params;
  int tiles_per_signal;

  PYCSX_DEVICE Complex<T>* twiddles(const Layer& layer) const {
    return reinterpret_cast<Complex<T>*>(params.workspace + layer.twiddles_offset);
  }
  PYCSX_DEVICE T* memory(int worker) const {
    return params.workspace + plan.shared_size + worker * plan.worker_size;
  }
};

// Divides the grid's blocks equally among the layers, for all kernels except tiles_kernel.
struct LayerPartition {
  int layer, block, block_count;

  PYCSX_DEVICE explicit LayerPartition(const Stack& stack)
      : layer(blockIdx.x % stack.depth),
        block(blockIdx.x / stack.depth),
        block_count(gridDim.x / stack.depth) {}

  // Calls body(first_filter, count) with all threads of the block.
  template <typename F>
  PYCSX_DEVICE void for_each_group(int filter_count, F&& body) const {
    for (int first = block * kFiltersPerTask; first < filter_count;
         first += block_count * kFiltersPerTask) {
      body(first, min(kFiltersPerTask, filter_count - first));
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    twiddles_kernel(const __grid_constant__ KernelArguments<T> args) {
  const LayerPartition partition(args.plan.stack);
  const Layer& layer = args.plan.stack.layers[partition.layer];
  for (int j = partition.block * kThreadsPerBlock + threadIdx.x; j < layer.fft.twiddle_count();
       j += partition.block_count * kThreadsPerBlock) {
    const double angle = layer.fft.compute_twiddle_angle(j);
    args.twiddles(layer)[j] = {T(cospi(angle)), T(sinpi(angle))};
  }
}

// The spectra are scaled by 1 / bins to normalize the inverse transform.
template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    filters_kernel(const __grid_constant__ KernelArguments<T> args) {
  const LayerPartition partition(args.plan.stack);
  const Layer& layer = args.plan.stack.layers[partition.layer];
  if (!layer.is_spectral()) return;
  const T* weight = args.params.weight[partition.layer];
  const Spectra<T> filters(args.params.workspace + layer.filters_offset, layer.fft);
  partition.for_each_group(layer.filter_count(), [&](int first, int count) {
    for_each_element(count, layer.fft.samples(), [&](int n, int k) {
      const int64_t offset = (first + n) * layer.stored_taps + layer.first_tap + k;
      filters.sample(first + n, k) = k < layer.taps ? weight[offset] / filters.bins : T(0);
    });
    transform_spectra<false>(layer.fft, args.twiddles(layer), filters, first, count);
  });
  store_rounding_gains(layer, weight, args.params.workspace, partition.block,
                       partition.block_count);
}

template <typename T, bool kOnChip, bool kBackward>
__global__ void __launch_bounds__(kMaxThreadsPerBlock<T>, 1)
    tiles_kernel(const __grid_constant__ KernelArguments<T> args) {
  const Stack& stack = args.plan.stack;
  if constexpr (kBackward) {
    for (int j = stack.layers[0].sums_offset + threadIdx.x; j < args.plan.worker_size;
         j += blockDim.x) {
      args.memory(blockIdx.x)[j] = 0;
    }
  }
  // Track (signal, tile_index) separately, because a 64-bit division costs registers.
  const int tiles_per_signal = args.tiles_per_signal;
  int tile_index = blockIdx.x % tiles_per_signal;
  for (int64_t signal = blockIdx.x / tiles_per_signal; signal < stack.batch;) {
    const TileExecutor<T, kOnChip> tile(args.plan, args.params, signal, tile_index);
    if constexpr (kBackward) {
      tile.backward();
    } else {
      tile.forward();
    }
    tile_index += gridDim.x;
    signal += tile_index / tiles_per_signal, tile_index %= tiles_per_signal;
  }
}

// Adds the workers' sums in a fixed order, so that gradients are bitwise reproducible.
template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    gradients_kernel(const __grid_constant__ KernelArguments<T> args) {
  const LayerPartition partition(args.plan.stack);
  const Layer& layer = args.plan.stack.layers[partition.layer];
  T* grad_weight = args.params.grad_weight[partition.layer];
  T* grad_bias = args.params.grad_bias[partition.layer];
  const auto sum_over_workers = [&](auto&& get_partial) {
    double sum = 0;
    for_each_prefetched<32>(
        0, args.plan.worker_count, 1, [&](int worker) { return get_partial(args.memory(worker)); },
        [&](int, double value) { sum += value; });
    return T(sum);
  };
  const int weight_count = layer.weight_count(),
            end = weight_count + (grad_bias ? layer.out_channels : 0);
  for (int j = (layer.is_spectral() ? weight_count : 0) + partition.block * kThreadsPerBlock +
               threadIdx.x;
       j < end; j += partition.block_count * kThreadsPerBlock) {
    (j < weight_count ? grad_weight[j] : grad_bias[j - weight_count]) = sum_over_workers(
        [&](T* memory) { return reinterpret_cast<double*>(memory + layer.sums_offset)[j]; });
  }
  if (!layer.is_spectral()) return;
  const auto sums = [&](T* memory) {
    return Spectra<T>(memory + layer.spectral_sums_offset, layer.fft);
  };
  const Spectra<T> spectra = sums(args.memory(0));
  partition.for_each_group(layer.filter_count(), [&](int first, int count) {
    for_each_element(count, layer.fft.samples(), [&](int n, int j) {
      spectra.sample(first + n, j) =
          sum_over_workers([&](T* memory) { return sums(memory).sample(first + n, j); });
    });
    transform_spectra<true>(layer.fft, args.twiddles(layer), spectra, first, count);
    for_each_element(count, layer.stored_taps, [&](int n, int stored_tap) {
      const int k = stored_tap - layer.first_tap;
      grad_weight[(first + n) * layer.stored_taps + stored_tap] =
          k >= 0 && k < layer.taps ? spectra.sample(first + n, k) / spectra.bins : T(0);
    });
  });
}

}  // namespace

template <typename T>
void conv_stack(const ConvStackPlan<T>& plan, const ConvStackParams<T>& params,
                const LaunchContext& context) {
  static_assert(sizeof(KernelArguments<T>) <= 4096);
  const DeviceGuard device(context);
  if constexpr (std::is_same_v<T, float>) {
    const auto run = plan.stack.layers[0].fft.bins > kLaneBins ? run_wide_kernels : run_lane_kernel;
    if (plan.lanes > 1) return run(plan, params, device);
  }
  const KernelArguments<T> args{plan, params, int(plan.stack.tiles_per_signal())};
  const Stack& stack = plan.stack;
  int64_t group_count = 1;
  for (int l = 0; l < stack.depth; ++l) {
    group_count = max_i64(group_count, ceil_div(stack.layers[l].filter_count(), kFiltersPerTask));
  }
  const Grid layer_grid{device.select_block_count(group_count) * stack.depth, kThreadsPerBlock};
  if (plan.shared_size) {
    device.launch(twiddles_kernel<T>, layer_grid, args);
    device.launch(filters_kernel<T>, layer_grid, args);
  }
  // Only the float32 forward pass has a kOnChip specialization, to limit compile time.
  const auto forward =
      plan.on_chip_size ? tiles_kernel<T, sizeof(T) == 4, false> : tiles_kernel<T, false, false>;
  const Grid grid{plan.worker_count, plan.threads_per_tile,
                  (kWarpSize + plan.on_chip_size) * int64_t(sizeof(T))};
  device.launch(params.grad_out ? tiles_kernel<T, false, true> : forward, grid, args);
  if (params.grad_weight[0]) device.launch(gradients_kernel<T>, layer_grid, args);
}

template void conv_stack(const ConvStackPlan<float>&, const ConvStackParams<float>&,
                         const LaunchContext&);
template void conv_stack(const ConvStackPlan<double>&, const ConvStackParams<double>&,
                         const LaunchContext&);

}  // namespace pycsx
