#include "core/cpu/parallel.h"
#include "proximal/steps.h"

namespace pycsx {
namespace {

template <int kMode, int kParts, bool kHasEntryThresholds, typename T>
void process_tile(ProximalParams<T> params, int64_t signal, int tile, T step_count) {
  params.has_entry_thresholds = kHasEntryThresholds;  // a constant, so that the loop vectorizes
  const Span groups = get_tile_groups(params, tile);
  T first_sum = 0, second_sum = 0, maximum = step_count;
#pragma omp simd reduction(+ : first_sum, second_sum) reduction(max : maximum)
  for (int64_t index = groups.begin; index < groups.end; ++index)
    process_group<kMode, kParts>(params, signal, index, step_count, first_sum, second_sum, maximum);
  if (kMode == kDouglasRachford) return;
  T* sums = params.sums + (signal * params.tile_count + tile) * kProximalSumCount;
  sums[0] = first_sum, sums[1] = second_sum, sums[2] = maximum;
}

template <int kMode, int kParts, typename T>
void process_tiles(const ProximalParams<T>& params, Span tasks) {
  T step_count = 0;
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    const int64_t signal = task / params.tile_count, tile = task % params.tile_count;
    if (kMode == kFista && (tile == 0 || task == tasks.begin)) {
      T criterion = 0;
      for (int64_t k = task - tile; k < task - tile + params.tile_count; ++k)
        criterion += params.previous_sums[k * kProximalSumCount];
      step_count = count_momentum_steps(params, signal, criterion);
    }
    const auto process = params.has_entry_thresholds ? process_tile<kMode, kParts, true, T>
                                                     : process_tile<kMode, kParts, false, T>;
    process(params, signal, tile, step_count);
  }
}

}  // namespace

template <typename T>
void proximal(const ProximalParams<T>& params, const LaunchContext& context) {
  const int thread_count = select_thread_count(context, 4 * params.batch * params.n * sizeof(T));
  parallel_for_ranges(thread_count, params.batch * params.tile_count, [&](Span tasks, int) {
    dispatch_proximal(params, [&](auto mode, auto parts) {
      process_tiles<decltype(mode)::value, decltype(parts)::value>(params, tasks);
    });
  });
}

template void proximal(const ProximalParams<float>&, const LaunchContext&);
template void proximal(const ProximalParams<double>&, const LaunchContext&);

}  // namespace pycsx
