// The elementwise part of a proximal iteration for the LASSO, and the sums of its duality gap.
//
// The groups of each signal are split into tiles. One CPU thread or one warp processes a tile and
// writes its sums, so the results do not depend on the batch or on the thread count.
#pragma once

#include "core/base.h"

namespace pycsx {

enum ProximalMode { kDouglasRachford, kFista, kGapSums };

inline constexpr int kProximalSumCount = 3;

template <typename T>
struct ProximalParams {
  int mode;
  int64_t batch, n, group_count;
  int tile_count;
  bool is_complex, positive;
  const int64_t* group_offsets;  // (group_count + 1) into group_members; null if groups are entries
  const int64_t* group_members;  // (n)
  const T* thresholds;           // (batch) or (batch, n); equal within each group
  bool has_entry_thresholds;

  // All (batch, n), real or interleaved complex.
  const T* direction;  // the output of the adjoint operator
  T* x;
  T* point;  // the input of the next operator product; null for kGapSums
  T* dual;   // the input of the proximal operator minus x; null except for kDouglasRachford

  T step_size;             // the relaxation for kDouglasRachford
  const T* previous_sums;  // `sums` of the previous step; null except for kFista
  T* sums;                 // (batch, tile_count, kProximalSumCount); null for kDouglasRachford
};

template <typename T>
PYCSX_KERNEL void proximal(const ProximalParams<T>& params, const LaunchContext& context);

}  // namespace pycsx
