// The machine model of the planners.
#pragma once

#include <cmath>

#include "core/cpu/simd.h"

namespace pycsx {

// Estimates are in cycles of a core with two vector multiply-add units.
inline constexpr double kForkJoinCycles = 6000;
inline constexpr double kL2Bytes = 448 << 10, kL3Bytes = 12 << 20;
inline constexpr double kMaxScratchBytes = 1 << 30;

// Returns the extra cycles to move one vector of a working set of `bytes` to or from the core.
inline double estimate_transfer_cycles(double bytes) {
  const auto get_miss_rate = [&](double capacity) { return std::fmax(0, 1 - capacity / bytes); };
  return kVectorBytes / 32.0 * (2 * get_miss_rate(kL2Bytes) + 5 * get_miss_rate(kL3Bytes));
}

}  // namespace pycsx
