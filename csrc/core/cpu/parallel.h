// Parallel loops on the OpenMP thread pool.
#pragma once

#include <atomic>

#include "core/base.h"

namespace pycsx {

// Calls body(worker) for each worker, even if OpenMP provides fewer threads.
template <typename F>
void run_workers(int worker_count, F&& body) {
  if (worker_count == 1) return body(0);
#pragma omp parallel for num_threads(worker_count) schedule(static, 1)
  for (int worker = 0; worker < worker_count; ++worker) body(worker);
}

inline Span get_worker_range(int64_t count, int worker, int worker_count) {
  if (worker_count == 1) return {0, count};
  return {count * worker / worker_count, count * (worker + 1) / worker_count};
}

// Calls body(range, worker) on equal, consecutive ranges of [0, count). The partition is static, so
// per-worker sums are bitwise reproducible.
template <typename F>
void parallel_for_ranges(int thread_count, int64_t count, F&& body) {
  const int worker_count = max_i64(1, min_i64(thread_count, count));
  run_workers(worker_count,
              [&](int worker) { body(get_worker_range(count, worker, worker_count), worker); });
}

template <typename F>
void parallel_for(int thread_count, int64_t count, F&& body) {
  parallel_for_ranges(thread_count, count, [&](Span range, int worker) {
    for (int64_t task = range.begin; task < range.end; ++task) body(task, worker);
  });
}

// Like parallel_for, with dynamic scheduling of chunks of tasks.
template <typename F>
void parallel_for_dynamic(int thread_count, int64_t count, F&& body) {
  const int worker_count = max_i64(1, min_i64(thread_count, count));
  const int64_t chunk_size = ceil_div(count, 16 * worker_count);
  std::atomic<int64_t> next{0};
  run_workers(worker_count, [&](int worker) {
    for (int64_t first; (first = next.fetch_add(chunk_size, std::memory_order_relaxed)) < count;) {
      for (int64_t task = first; task < min_i64(count, first + chunk_size); ++task)
        body(task, worker);
    }
  });
}

// Waking a thread costs about as much as streaming 64 KB.
inline int select_thread_count(const LaunchContext& context, int64_t bytes) {
  return min_i64(context.thread_count, 1 + bytes / (128 << 10));
}

}  // namespace pycsx
