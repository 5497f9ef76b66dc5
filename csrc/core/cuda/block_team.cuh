// The loop primitives of core/cpu/team.h, for a block. for_each and the reductions end with a block
// barrier.
#pragma once

#include "core/cuda/block.cuh"

namespace pycsx {

struct BlockTeam {
  static constexpr int kMaxThreadsPerBlock = 256;
  static constexpr int kSharedBytes = 4 * kMaxThreadsPerBlock / kWarpSize * sizeof(double);

  template <typename F>
  static PYCSX_DEVICE void run_once(F&& body) {
    if (threadIdx.x == 0) body();
  }

  template <typename F>
  static PYCSX_DEVICE void for_each(int count, F body) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
    __syncthreads();
  }

  template <typename U, typename F>
  static PYCSX_DEVICE void accumulate(int count, U (&totals)[4], F body) {
    for (U& total : totals) total = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      body(i, totals[0], totals[1], totals[2], totals[3]);
    }
    reduce(totals, [](U a, U b) { return a + b; });
  }

  template <typename F>
  static PYCSX_DEVICE auto reduce_sum(int count, F term) {
    return map_reduce(count, term, [](auto a, auto b) { return a + b; });
  }

  template <typename F>
  static PYCSX_DEVICE auto reduce_max(int count, F term) {
    return map_reduce(count, term, [](auto a, auto b) { return fmax(a, b); });
  }

 private:
  template <typename F, typename Combine>
  static PYCSX_DEVICE auto map_reduce(int count, F term, Combine combine) {
    decltype(term(0)) result[1] = {};
    for (int i = threadIdx.x; i < count; i += blockDim.x) result[0] = combine(result[0], term(i));
    reduce(result, combine);
    return result[0];
  }

  template <typename U, int kCount, typename Combine>
  static PYCSX_DEVICE void reduce(U (&values)[kCount], Combine combine) {
    U* partial = get_shared_memory<U>();
    PYCSX_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const U value = warp_reduce(values[k], combine);
      if (get_lane_index() == 0) partial[get_warp_index() * kCount + k] = value;
    }
    __syncthreads();
    PYCSX_UNROLL
    for (int k = 0; k < kCount; ++k) {
      values[k] = partial[k];
      for (int w = 1; w < get_warp_count(); ++w)
        values[k] = combine(values[k], partial[w * kCount + k]);
    }
    __syncthreads();
  }
};

}  // namespace pycsx
