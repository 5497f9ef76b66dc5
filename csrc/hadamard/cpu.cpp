#include <cmath>

#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "core/cpu/simd.h"
#include "hadamard/params.h"

namespace pycsx {
namespace {

// Transforms each group of `length` consecutive lanes.
template <int kDistance = 1, typename T>
PYCSX_INLINE Vec<T> transform_lanes(Vec<T> value, T scale, int64_t length) {
  if constexpr (kDistance < kLanes<T>) {
    if (kDistance < length) {
      const Vec<T> sign = (make_lane_indices<T>() & kDistance) != 0 ? splat(T(-1)) : splat(T(1));
      const Vec<T> sums = shuffle<XorShuffle<kDistance>>(value, value) + value * sign;
      return transform_lanes<2 * kDistance>(sums, scale, length);
    }
  }
  return value * scale;
}

template <typename T>
struct Unaligned {
  Vec<T> value;
  PYCSX_INLINE Unaligned operator+(Unaligned other) const { return {value + other.value}; }
  PYCSX_INLINE Unaligned operator-(Unaligned other) const { return {value - other.value}; }
} __attribute__((packed, may_alias));

// Recurses depth first, so that all but the last passes run in cache.
template <typename T>
void transform_vectors(const T* x, T* out, int64_t vectors, T scale) {
  dispatch_hadamard_radix(vectors, [&](auto radix) {
    const int64_t stride = vectors / radix;
    for (int64_t offset = 0; offset < vectors * kLanes<T>; offset += stride * kLanes<T>) {
      stride > 1 ? transform_vectors(x + offset, out + offset, stride, scale)
                 : store(out + offset, transform_lanes(load(x + offset), scale, kLanes<T>));
    }
    for (int64_t j = 0; j < stride; ++j) {
      apply_hadamard_butterfly<radix>(reinterpret_cast<Unaligned<T>*>(out) + j, stride);
    }
  });
}

}  // namespace

template <typename T>
void hadamard(const HadamardParams<T>& params, const LaunchContext& context) {
  const int64_t length = params.length, count = params.batch * length;
  const int64_t chunk_size = max_i64(length, kLanes<T>);
  const T scale = 1 / std::sqrt(double(length));
  prefer_huge_pages(params.out, count * sizeof(T));
  parallel_for(select_thread_count(context, count * sizeof(T)), ceil_div(count, chunk_size),
               [&](int64_t task, int) {
                 const int64_t offset = task * chunk_size;
                 if (length > kLanes<T>)
                   return transform_vectors(params.x + offset, params.out + offset,
                                            length / kLanes<T>, scale);
                 store_masked(
                     params.out, offset, {0, count},
                     transform_lanes(load_masked(params.x, offset, {0, count}), scale, length));
               });
}

template void hadamard(const HadamardParams<float>&, const LaunchContext&);
template void hadamard(const HadamardParams<double>&, const LaunchContext&);

}  // namespace pycsx
