#include <algorithm>

#include "core/cpu/memory.h"
#include "core/cpu/parallel.h"
#include "soft_threshold/params.h"

namespace pycsx {
namespace {

// Processes `range` in runs over which the threshold is constant or advances with the element.
template <typename T, typename Operation>
void shrink_range(const Operation operation, Span range) {
  constexpr bool kIsRealForward = std::is_same_v<Operation, ShrinkElement<T, false, false, T>>;
  const auto& params = operation.params;
  int64_t threshold_index = range.begin / params.repeat % params.threshold_count;
  for (int64_t offset = range.begin, run_offset = offset % params.repeat; offset < range.end;
       run_offset = 0) {
    const auto* threshold = params.threshold + threshold_index;
    const int64_t run_length =
        params.repeat == 1 ? params.threshold_count - threshold_index : params.repeat - run_offset;
    const int64_t count = min_i64(run_length, range.end - offset);
    if (params.repeat == 1) {
#pragma GCC ivdep
      for (int64_t e = 0; e < count; ++e)
        operation.write(offset + e, operation.read(offset + e), threshold[e]);
    } else if (kIsRealForward && *threshold >= 0 && *threshold < INFINITY) {
      const T high = *threshold, low = -high;
#pragma GCC ivdep
      for (int64_t e = offset; e < offset + count; ++e)
        params.out[e] = params.x[e] - std::min(high, std::max(low, params.x[e]));
    } else {
      const auto constant = *threshold;
#pragma GCC ivdep
      for (int64_t e = 0; e < count; ++e)
        operation.write(offset + e, operation.read(offset + e), constant);
    }
    if (params.repeat == 1 || ++threshold_index == params.threshold_count) threshold_index = 0;
    offset += count;
  }
}

}  // namespace

template <typename T>
void soft_threshold(const SoftThresholdParams<T>& params, const LaunchContext& context) {
  const int64_t bytes = params.count * sizeof(T) * (1 + params.is_complex);
  const int thread_count = select_thread_count(context, bytes);
  prefer_huge_pages(params.out, bytes);
  prefer_huge_pages(params.grad_threshold, params.count * sizeof(T));
  dispatch_shrink_element(params, [&](auto operation) {
    parallel_for_ranges(thread_count, params.count,
                        [&](Span range, int) { shrink_range<T>(operation, range); });
  });
}

template void soft_threshold(const SoftThresholdParams<float>&, const LaunchContext&);
template void soft_threshold(const SoftThresholdParams<double>&, const LaunchContext&);

}  // namespace pycsx
