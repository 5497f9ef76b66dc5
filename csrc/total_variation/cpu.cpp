#include <algorithm>

#include "core/cpu/parallel.h"
#include "total_variation/params.h"

namespace pycsx {
namespace {

// Only the first and the last sample of a row have other neighbors than the rest.
template <int kMode, int kAxes, int kParts, typename T>
void process_rows(const VariationParams<T>& params, Span rows) {
  const int64_t length = params.shape.lengths[kAxes - 1], row_count = params.size / length;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const VariationSignal<kMode, kAxes, kParts, T> signal(params, row / row_count);
    const int64_t begin = row % row_count * length + (kMode != kAscendDual);
    const int64_t end = begin + length - 1, border = kMode == kAscendDual ? end : begin - 1;
    auto neighbors = find_neighbors<kMode, kAxes>(params.shape, border);
    const auto process_row = [&](auto has_minuend) {
      signal.template process_sample<has_minuend>(border, neighbors);
      neighbors.distances[kAxes - 1] = 1;
#pragma GCC ivdep
      for (int64_t i = begin; i < end; ++i)
        signal.template process_sample<has_minuend>(i, neighbors);
    };
    if (kMode == kSubtractAdjoint && params.minuend) {
      process_row(std::true_type{});
    } else {
      process_row(std::false_type{});
    }
  }
}

}  // namespace

template <typename T>
void total_variation(const VariationParams<T>& params, const LaunchContext& context) {
  const int64_t sample_count = params.batch * params.size;
  const int64_t row_count = sample_count / params.shape.lengths[params.shape.axis_count - 1];
  const int thread_count = select_thread_count(context, sample_count * sizeof(T));
  parallel_for_ranges(thread_count, row_count, [&](Span rows, int) {
    dispatch_variation(params, [&](auto mode, auto axes, auto parts) {
      process_rows<decltype(mode)::value, decltype(axes)::value, decltype(parts)::value>(params,
                                                                                         rows);
    });
  });
}

template <typename T>
void fourier_step(const FourierStepParams<T>& params, const LaunchContext& context) {
  const int thread_count = select_thread_count(context, params.batch * params.size * sizeof(T));
  parallel_for_ranges(thread_count, params.size, [&](Span bins, int) {
    const FourierStepParams<T> local = params;  // which no store can alias
    const auto count_measurements = [&](int64_t end) {
      return std::lower_bound(local.bins, local.bins + local.measurement_count, end) - local.bins;
    };
    const Span measurements{count_measurements(bins.begin), count_measurements(bins.end)};
    // One loop would branch on the mask, which is unpredictable and prevents vectorization.
    for (int64_t signal = 0; signal < local.batch; ++signal) {
      for (int64_t j = measurements.begin; j < measurements.end; ++j)
        local.add_measurement(signal, local.bins[j], j);
#pragma GCC ivdep
      for (int64_t bin = bins.begin; bin < bins.end; ++bin) local.update_bin(signal, bin);
    }
  });
}

template void fourier_step(const FourierStepParams<float>&, const LaunchContext&);
template void fourier_step(const FourierStepParams<double>&, const LaunchContext&);
template void total_variation(const VariationParams<float>&, const LaunchContext&);
template void total_variation(const VariationParams<double>&, const LaunchContext&);

}  // namespace pycsx
