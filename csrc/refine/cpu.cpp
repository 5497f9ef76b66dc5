#include "core/cpu/interrupt.h"
#include "core/cpu/memory.h"
#include "core/cpu/transpose.h"
#include "refine/stages.h"

namespace pycsx {
namespace {

// Calls body(first signal, signal count, left, right, scratch) on tiles of the columns of `left`
// and `right`, (n, batch), transposed to rows. The rows of `right` then go to the columns of `out`.
template <typename T, typename F>
void for_each_tile(const T* left, const T* right, T* out, int64_t n, int64_t batch,
                   int64_t tile_size, int64_t scratch_size, const LaunchContext& context, F body) {
  if (batch == 0) return;
  const int worker_count = min_i64(context.thread_count, ceil_div(batch, tile_size));
  const int64_t pitch = compute_row_pitch(n), size = 2 * tile_size * pitch + scratch_size;
  const Scratch scratch(worker_count * size * sizeof(T));
  std::atomic<int64_t> next{0};
  Interruptible(context).run(worker_count, [&](int worker) {
    const Rows<T> left_rows{scratch.as<T>() + worker * size, pitch},
        right_rows = left_rows.skip(tile_size);
    std::fill_n(left_rows[0], size, T(0));  // the padding
    for (int64_t first;
         (first = next.fetch_add(tile_size)) < batch && !Interruptible::is_stopped();) {
      const int64_t count = min_i64(tile_size, batch - first);
      transpose_matrix(left + first, batch, left_rows[0], pitch, n, count);
      transpose_matrix(right + first, batch, right_rows[0], pitch, n, count);
      body(first, count, left_rows, right_rows, right_rows[tile_size]);
      transpose_matrix(right_rows[0], pitch, out + first, batch, count, n);
    }
  });
}

}  // namespace

template <typename T>
void refine(const RefineParams<T>& params, const LaunchContext& context) {
  const RefineStages<T> stages(params);
  for_each_tile(params.coarse, params.detail, params.out, params.n, params.batch,
                min_i64(kMaxTileSignals, ceil_div(params.batch, context.thread_count)),
                stages.scratch_size(), context,
                [&](int64_t, int64_t count, Rows<T> coarse, Rows<T> detail, T* scratch) {
                  stages.run(coarse, detail, count, scratch, 1);
                });
}

template <typename T>
void window_network(const WindowNetworkParams<T>& params, const LaunchContext& context) {
  const Windows windows(params);
  const WindowNetwork<T> network(params, 0);
  const int64_t saved_size = 2 * params.window_count * params.activation_pitch();
  for_each_tile(params.x, params.detail, params.out, params.n, params.batch, kGradientTileSignals,
                network.compute_scratch_size(params), context,
                [&](int64_t first, int64_t count, Rows<T> x, Rows<T> detail, T* scratch) {
                  for (int64_t b = 0; b < count; ++b) {
                    network.add_detail(windows, x[b], detail[b], scratch,
                                       params.activations + (first + b) * saved_size);
                  }
                });
}

template <typename T>
void window_network_backward(const WindowNetworkParams<T>& params, const LaunchContext& context) {
  constexpr int kTileWindows = 72;  // the terms of a weight's gradient that are summed in registers
  const int64_t length = params.window_length, width = params.hidden_width,
                pitch = params.activation_pitch();
  const Windows windows(params);
  const DenseLayer<T> first_layer(params.first_weights, length, width, true),
      middle_layer(params.middle_weights, width, width, true),
      last_layer(params.last_weights, width, length, true);
  // Every gradient is halved at its end, as the forward pass halves its output.
  const auto run_signal = [&](const T* x, T* grad, const T* activations, Rows<T> first_grad,
                              T* scratch) {
    const Rows<T> middle_grad = first_grad.skip(width), last_grad = middle_grad.skip(width),
                  even{scratch, pitch}, odd = even.skip(kTileWindows);
    T* x_grad = odd[kTileWindows];
    std::fill_n(x_grad, params.n, T(0));
    for (int64_t begin = 0; begin < params.window_count; begin += kTileWindows) {
      const Span tile{begin, min_i64(params.window_count, begin + kTileWindows)};
      const int64_t count = tile.size();
      const Rows<const T> first{activations + begin * pitch, pitch},
          second = first.skip(params.window_count);
      windows.gather(grad, tile, even);
      add_outer_products<T>(even, length, second, width, count, 0.5, last_grad);
      last_layer.apply(even, count, {odd, Epilogue::kMask, second});
      add_outer_products<T>(odd, width, first, width, count, 0.5, middle_grad);
      middle_layer.apply(odd, count, {even, Epilogue::kMask, first});
      windows.gather(x, tile, odd);
      add_outer_products<T>(even, width, odd, length, count, 0.5, first_grad);
      first_layer.apply(even, count, {odd});
      windows.add_half(x_grad, tile, odd);
    }
    std::copy_n(x_grad, params.n, grad);
  };
  for_each_tile(params.x, params.detail, params.out, params.n, params.batch, kGradientTileSignals,
                2 * kTileWindows * pitch + compute_row_pitch(params.n), context,
                [&](int64_t first, int64_t count, Rows<T> x, Rows<T> grad, T* scratch) {
                  const int64_t size = (2 * width + length) * pitch;
                  T* sums = params.weight_grads + first / kGradientTileSignals * size;
                  std::fill_n(sums, size, T(0));
                  for (int64_t b = 0; b < count; ++b) {
                    run_signal(x[b], grad[b],
                               params.activations + (first + b) * 2 * params.window_count * pitch,
                               {sums, pitch}, scratch);
                  }
                });
}

#define PYCSX_INSTANTIATE(T)                                                         \
  template void refine(const RefineParams<T>&, const LaunchContext&);                \
  template void window_network(const WindowNetworkParams<T>&, const LaunchContext&); \
  template void window_network_backward(const WindowNetworkParams<T>&, const LaunchContext&);
PYCSX_INSTANTIATE(float)
PYCSX_INSTANTIATE(double)

}  // namespace pycsx
