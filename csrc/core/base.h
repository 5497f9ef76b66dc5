// Macros, integer helpers and types that CPU and CUDA kernels share.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define PYCSX_INLINE __host__ __device__ __forceinline__
#define PYCSX_LAMBDA
#define PYCSX_TEAM __device__ __forceinline__
#define PYCSX_UNROLL _Pragma("unroll")
#else
#define PYCSX_INLINE inline __attribute__((always_inline))
#define PYCSX_LAMBDA __attribute__((always_inline))
#define PYCSX_TEAM inline
#define PYCSX_UNROLL _Pragma("GCC unroll 64")
#endif

// Marks the declaration of an op's entry point. A module whose sources do not define it (an op
// without cuda.cu) still links, and does not list the kernel.
#define PYCSX_KERNEL __attribute__((weak))

namespace pycsx {

// The execution resources of one call. Only CUDA kernels read `device` and `stream`.
struct LaunchContext {
  int thread_count;
  int device;
  uintptr_t stream;
  bool (*is_interrupted)();  // true once a signal handler has raised; discard the results
};

template <int N>
using Constant = std::integral_constant<int, N>;

template <typename T>
inline constexpr T kEpsilon = sizeof(T) == 4 ? T(0x1p-23) : T(0x1p-52);

// std::min and std::max are not device functions.
PYCSX_INLINE constexpr int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
PYCSX_INLINE constexpr int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
PYCSX_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PYCSX_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The half-open range [begin, end).
struct Span {
  int64_t begin, end;
  PYCSX_INLINE int64_t size() const { return end - begin; }
  PYCSX_INLINE bool contains(int64_t position) const { return position >= begin && position < end; }
  PYCSX_INLINE Span shift_by(int64_t delta) const { return {begin + delta, end + delta}; }
  PYCSX_INLINE Span intersect(Span limits) const {
    const int64_t first = max_i64(begin, limits.begin);
    return {first, max_i64(first, min_i64(end, limits.end))};
  }
};

// Assigns consecutive aligned offsets within one allocation.
struct OffsetAllocator {
  int64_t alignment;
  int64_t total = 0;
  int64_t allocate(int64_t count) {
    const int64_t position = total;
    total += round_up(count, alignment);
    return position;
  }
};

}  // namespace pycsx
