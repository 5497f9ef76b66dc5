// Scratch allocation, and huge pages for large outputs.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>

#include "core/base.h"

namespace pycsx {

// Page faults at 4 KB granularity on a new array cost more than a streaming kernel does. The
// madvise call is only a hint; NumPy makes the same one.
inline void prefer_huge_pages(void* array, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (!array || bytes < 2 * kHugePage) return;
  const int64_t begin = reinterpret_cast<intptr_t>(array), first = round_up(begin, kHugePage);
  madvise(reinterpret_cast<void*>(first), (begin + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

// Uninitialized memory for the duration of one call. Each thread caches one block of up to
// kMaxCachedBytes between calls, because page faults would dominate a small call.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) : block_(std::move(cache().block)), bytes_(cache().bytes) {
    cache().bytes = 0;
    if (bytes_ >= bytes) return;
    block_.reset();
    block_.reset(new CacheLine[ceil_div(bytes, sizeof(CacheLine))]);
    bytes_ = bytes;
  }
  ~Scratch() {
    if (bytes_ <= kMaxCachedBytes) cache() = {std::move(block_), bytes_};
  }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(block_.get());
  }

 private:
  static constexpr int64_t kMaxCachedBytes = 64 << 20;
  struct alignas(64) CacheLine {
    unsigned char bytes[64];
  };
  struct Cache {
    std::unique_ptr<CacheLine[]> block;
    int64_t bytes = 0;
  };
  static Cache& cache() {
    static thread_local Cache cache;
    return cache;
  }

  std::unique_ptr<CacheLine[]> block_;
  int64_t bytes_;
};

}  // namespace pycsx
