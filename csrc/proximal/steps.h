// The arithmetic of each ProximalMode, for CPU and CUDA.
#pragma once

#include <cmath>

#include "proximal/params.h"

namespace pycsx {

// A group of kParts adjacent values, or if kParts is 0, the members that the parameters list.
template <int kParts, typename T>
struct ProximalGroup {
  const ProximalParams<T>& params;
  int64_t signal, index;

  PYCSX_INLINE T get_threshold() const {
    if (!params.has_entry_thresholds) return params.thresholds[signal];
    const int64_t entry = kParts ? index : params.group_members[params.group_offsets[index]];
    return params.thresholds[signal * params.n + entry];
  }

  // Calls body(offset) for each real value of the group.
  template <typename F>
  PYCSX_INLINE void for_each_value(F&& body) const {
    if constexpr (kParts > 0) {
      PYCSX_UNROLL
      for (int part = 0; part < kParts; ++part) body((signal * params.n + index) * kParts + part);
    } else {
      const int part_count = 1 + params.is_complex;
      for (int64_t k = params.group_offsets[index]; k < params.group_offsets[index + 1]; ++k) {
        const int64_t first = (signal * params.n + params.group_members[k]) * part_count;
        body(first);
        if (params.is_complex) body(first + 1);
      }
    }
  }

  PYCSX_INLINE T clamp_to_domain(T value) const {
    const T lower_bound = params.positive ? 0 : -INFINITY;
    return kParts != 2 && value < lower_bound ? lower_bound : value;
  }

  // Returns the Euclidean norm of the feasible part of read(offset).
  template <typename Read>
  PYCSX_INLINE T compute_norm(Read&& read) const {
    T total = 0;
    for_each_value([&](int64_t e) PYCSX_LAMBDA {
      const T value = clamp_to_domain(read(e));
      total += kParts == 1 ? std::fabs(value) : value * value;
    });
    return kParts == 1 ? total : std::sqrt(total);
  }

  // Calls write(offset, output, input - output) with the proximal operator of read(offset). The
  // difference is computed without cancellation, because the certificate depends on its precision.
  template <typename Read, typename Write>
  PYCSX_INLINE void apply_prox(Read&& read, Write&& write) const {
    T inputs[kParts ? kParts : 1];
    int part = 0;
    const T norm =
        compute_norm([&](int64_t e) PYCSX_LAMBDA { return inputs[kParts ? part++ : 0] = read(e); });
    const T threshold = get_threshold(), shrinkage = norm <= threshold ? 1 : threshold / norm;
    part = 0;
    for_each_value([&](int64_t e) PYCSX_LAMBDA {
      const T input = kParts ? inputs[part++] : read(e), feasible = clamp_to_domain(input);
      write(e, feasible * (1 - shrinkage), (input - feasible) + feasible * shrinkage);
    });
  }
};

// Updates one group, and accumulates two sums and one maximum for its tile.
//
// kDouglasRachford: none.
// kFista:   the restart criterion <point - x, change of x>; and as the maximum, `step_count`.
// kGapSums: the penalty; <direction, x>; and the maximum over the penalized groups of
//           dual norm / threshold.
template <int kMode, int kParts, typename T>
PYCSX_INLINE void process_group(const ProximalParams<T>& params, int64_t signal, int64_t index,
                                T step_count, T& first_sum, T& second_sum, T& maximum) {
  const ProximalGroup<kParts, T> group{params, signal, index};
  T *x = params.x, *point = params.point, *dual = params.dual;
  const T *direction = params.direction, step_size = params.step_size;
  if constexpr (kMode == kDouglasRachford) {
    group.apply_prox(
        [&](int64_t e)
            PYCSX_LAMBDA { return x[e] + (dual[e] + step_size * (direction[e] - dual[e])); },
        [&](int64_t e, T output, T difference)
            PYCSX_LAMBDA { x[e] = output, dual[e] = difference, point[e] = output - difference; });
  } else if constexpr (kMode == kFista) {
    const T momentum = step_count / (step_count + 3);
    group.apply_prox([&](int64_t e) PYCSX_LAMBDA { return point[e] + step_size * direction[e]; },
                     [&](int64_t e, T output, T) PYCSX_LAMBDA {
                       const T change = output - x[e];
                       first_sum += (point[e] - output) * change;
                       x[e] = output, point[e] = output + momentum * change;
                     });
  } else {
    const T threshold = group.get_threshold();
    const T norm = group.compute_norm([&](int64_t e) PYCSX_LAMBDA { return x[e]; });
    const T dual_norm = group.compute_norm([&](int64_t e) PYCSX_LAMBDA { return direction[e]; });
    const T ratio = threshold > 0 ? dual_norm / threshold : 0;
    first_sum += norm == 0 ? 0 : threshold * norm;
    group.for_each_value([&](int64_t e) PYCSX_LAMBDA { second_sum += direction[e] * x[e]; });
    maximum = ratio > maximum ? ratio : maximum;
  }
}

// Returns FISTA's number of steps since the last restart. `criterion` is the total over the tiles
// of the previous step's first sum: using it one step late avoids a second pass.
template <typename T>
PYCSX_INLINE T count_momentum_steps(const ProximalParams<T>& params, int64_t signal, T criterion) {
  const T* sums = params.previous_sums + signal * params.tile_count * kProximalSumCount;
  return criterion > 0 ? 0 : sums[2] + 1;
}

// For a tile past the last group, `end` is not above `begin`.
template <typename T>
PYCSX_INLINE Span get_tile_groups(const ProximalParams<T>& params, int tile) {
  const int64_t size = round_up(ceil_div(params.group_count, params.tile_count), 32);
  return {tile * size, min_i64((tile + 1) * size, params.group_count)};
}

// Calls body(Constant<kMode>, Constant<kParts>).
template <typename T, typename F>
void dispatch_proximal(const ProximalParams<T>& params, F&& body) {
  const auto dispatch_parts = [&](auto mode) {
    if (params.group_offsets) return body(mode, Constant<0>{});
    params.is_complex ? body(mode, Constant<2>{}) : body(mode, Constant<1>{});
  };
  if (params.mode == kDouglasRachford) return dispatch_parts(Constant<kDouglasRachford>{});
  if (params.mode == kFista) return dispatch_parts(Constant<kFista>{});
  dispatch_parts(Constant<kGapSums>{});
}

}  // namespace pycsx
