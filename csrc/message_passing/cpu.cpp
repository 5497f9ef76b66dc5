// Runs all iterations on one tile of signals at a time, so that its state stays in cache.
#include <algorithm>

#include "core/cpu/memory.h"
#include "core/cpu/team.h"
#include "matmul/matvec.h"
#include "matmul/panels.h"
#include "matmul/sparse_panels.h"
#include "message_passing/denoise.h"

namespace pycsx {
namespace {

constexpr int kTileSize = 8 * kBlockRows;
constexpr int kMinPackedBatchSize = 2 * kBlockRows;  // smaller batches do not amortize packing
constexpr int kStreamCount = 8, kColumnAlignment = 128;
constexpr int64_t kMaxCachedBytes = 1 << 20;
constexpr int64_t kSharedBlockBytes = 1 << 18, kMinSharedRows = 32;
constexpr int64_t kMinSharedProductBytes = 1 << 18;  // below this, a second thread does not pay

// The right factor of a product: row-major and, for a large batch, packed into panels.
template <typename T>
struct RightFactor {
  const T* row_major;
  T* panels;
  int inner, columns;
  bool has_sparse_left;        // whether the left factor is x
  bool is_transposed = false;  // whether `row_major` has shape (columns, inner)

  int get_panel_width() const { return has_sparse_left ? kSparsePanelWidth<T> : kPanelWidth<T>; }
  int64_t panels_size() const { return round_up(columns, get_panel_width()) * inner; }
  RightFactor get_matrix(int64_t index) const {
    return {row_major + index * inner * columns,
            panels ? panels + index * panels_size() : nullptr,
            inner,
            columns,
            has_sparse_left,
            is_transposed};
  }
  void pack(int thread_count, int count) const {
    const int64_t panel_count = ceil_div(columns, get_panel_width());
    parallel_for(thread_count, count * panel_count, [&](int64_t task, int) {
      const RightFactor matrix = get_matrix(task / panel_count);
      const int64_t first = task % panel_count * get_panel_width();
      T* panel = matrix.panels + first * inner;
      if (has_sparse_left) return pack_sparse_panel(matrix.row_major, inner, columns, first, panel);
      pack_panel<T>({nullptr, matrix.row_major, nullptr, 0, inner, columns, is_transposed},
                    {0, inner}, first, panel);
    });
  }
};

template <typename T>
class TileSolver {
 public:
  TileSolver(const MessagePassingParams<T>& params, const RightFactor<T> (&factors)[3], T* memory,
             int product_thread_count)
      : product_thread_count_(product_thread_count),
        params_(params),
        scheme_(params.scheme),
        factors_(factors),
        pitch_(compute_pitch(scheme_)),
        memory_(memory),
        measurement_products_(memory + kTileSize * pitch_),
        signal_products_(measurement_products_ + kTileSize * pitch_),
        nonzeros_(reinterpret_cast<int*>(signal_products_ + kTileSize * pitch_)) {}

  static int64_t compute_pitch(const MessageScheme<T>& scheme) {
    return round_up(max_i64(SignalState<T>::size(scheme), 2 * kSparsePanelWidth<T>), 16) | 16;
  }
  static int64_t size(const MessageScheme<T>& scheme) {
    return (3 * kTileSize + 4) * compute_pitch(scheme);
  }

  void solve(Span signals) {
    for (active_count_ = 0; active_count_ < signals.size(); ++active_count_)
      load_signal(active_count_, signals.begin + active_count_);
    for (int iteration = 0; active_count_ && !Interruptible::is_stopped(); ++iteration) {
      const T* x = get_state(0).x;
      multiply(x, factors_[0], measurement_products_, false);
      run_step(false, iteration, measurement_products_);
      multiply(measurement_products_,
               factors_[1].get_matrix(params_.has_per_iteration_backprojections * iteration),
               signal_products_, false);
      if (params_.couplings) multiply(x, factors_[2].get_matrix(iteration), signal_products_, true);
      run_step(true, iteration, signal_products_);
      for (int slot = active_count_ - 1; slot >= 0; --slot) {
        if (iteration + 1 == params_.max_iter || get_state(slot).summary->is_finished)
          store_signal(slot);
      }
    }
  }

 private:
  SignalState<T> get_state(int slot) const { return {scheme_, memory_ + slot * pitch_}; }

  void load_signal(int slot, int64_t signal) {
    const T* y = params_.y + signal * scheme_.y_size();
    const double scale = std::sqrt(
        SimdTeam::reduce_sum(scheme_.y_size(), [=](int i) { return double(y[i]) * y[i]; }) /
        scheme_.m);
    const double inverse = scale > 0 ? 1 / scale : 0;
    std::fill_n(memory_ + slot * pitch_, pitch_, T(0));
    SimdTeam::for_each(scheme_.y_size(), [=, destination = get_state(slot).y](int i) {
      destination[i] = y[i] * inverse;
    });
    if (params_.out_of_range_energy)
      get_state(slot).summary->out_of_range_energy =
          params_.out_of_range_energy[signal] * inverse * inverse;
    signals_[slot] = signal, scales_[slot] = scale;
  }

  void store_signal(int slot) {
    const int64_t signal = signals_[slot];
    SimdTeam::for_each(scheme_.x_size(), [scale = scales_[slot], source = get_state(slot).x,
                                          destination = params_.x + signal * scheme_.x_size()](
                                             int j) { destination[j] = source[j] * scale; });
    params_.summaries[signal] = *get_state(slot).summary;
    if (slot == --active_count_) return;
    std::copy_n(memory_ + active_count_ * pitch_, pitch_, memory_ + slot * pitch_);
    signals_[slot] = signals_[active_count_], scales_[slot] = scales_[active_count_];
  }

  void run_step(bool is_denoising, int iteration, T* products) const {
    for (int slot = 0; slot < active_count_; ++slot) {
      run_signal_step<SimdTeam>(scheme_, is_denoising, iteration, memory_ + slot * pitch_,
                                products + slot * pitch_);
    }
  }

  void multiply(const T* left, const RightFactor<T>& right, T* out, bool accumulates) const {
    if (right.panels && right.has_sparse_left) {
      return multiply_sparse(left, right.panels, out, pitch_, active_count_, right.inner,
                             right.columns, accumulates, reinterpret_cast<uint64_t*>(nonzeros_));
    }
    if (right.panels && active_count_ > 2) {
      for (int first = 0; first < right.columns; first += kPanelWidth<T>) {
        multiply_panel(left, pitch_, active_count_, right.panels + int64_t(first) * right.inner,
                       right.inner, out + first, pitch_,
                       min_i64(kPanelWidth<T>, right.columns - first), accumulates);
      }
      return;
    }
    for (int slot = 0; slot < active_count_; ++slot) {
      if (right.is_transposed) {
        multiply_vector(right.row_major, right.columns, right.inner, left + slot * pitch_,
                        out + slot * pitch_, product_thread_count_);
      } else if (!accumulates) {
        std::fill_n(out + slot * pitch_, right.columns, T(0));
      }
    }
    if (right.is_transposed) return;
    // The signals share each block of rows while it is in the L2 cache.
    const int block_size =
        active_count_ == 1 ? right.inner
                           : max_i64(kMinSharedRows, kSharedBlockBytes / sizeof(T) / right.columns);
    for (int first = 0; first < right.inner; first += block_size) {
      const Span rows{first, min_i64(right.inner, first + block_size)};
      for (int slot = 0; slot < active_count_; ++slot)
        add_sparse_product(left + slot * pitch_, right, rows, out + slot * pitch_);
    }
  }

  // Adds left[rows] @ right[rows] to `out`, skipping the zeros of `left`.
  void add_sparse_product(const T* left, const RightFactor<T>& right, Span rows, T* out) const {
    const int row_count =
        SimdTeam::select_indices(left + rows.begin, rows.size(), 0, nonzeros_, rows.size());
    SimdTeam::for_each(row_count, [=, indices = nonzeros_](int k) { indices[k] += rows.begin; });
    const int64_t bytes = int64_t(row_count) * right.columns * sizeof(T);
    const int thread_count = bytes < kMinSharedProductBytes ? 1 : product_thread_count_;
    parallel_for_ranges(
        thread_count, ceil_div(right.columns, kColumnAlignment), [&](Span range, int) {
          const int64_t end = min_i64(right.columns, range.end * kColumnAlignment);
          add_rows(left, right, row_count, {range.begin * kColumnAlignment, end}, out);
        });
  }

  // Adds the selected rows of `right`. A large matrix goes a few rows at a time, because the
  // prefetcher follows only a few streams.
  void add_rows(const T* left, const RightFactor<T>& right, int row_count, Span columns,
                T* out) const {
    const bool is_cached = int64_t(right.inner) * right.columns * sizeof(T) <= kMaxCachedBytes;
    const int block_size = is_cached ? row_count : kStreamCount;
    for (int first = 0; first < row_count; first += block_size) {
      SimdTeam::subtract_rows(
          out + columns.begin, out + columns.begin, columns.size(),
          min_i64(block_size, row_count - first),
          [rows = right.row_major + columns.begin, pitch = int64_t(right.columns),
           indices = nonzeros_ + first](int k) { return rows + indices[k] * pitch; },
          [left, indices = nonzeros_ + first](int k) { return -left[indices[k]]; });
    }
  }

  const int product_thread_count_;  // more than 1 if the batch is a single signal
  const MessagePassingParams<T>& params_;
  const MessageScheme<T>& scheme_;
  const RightFactor<T> (&factors_)[3];
  const int64_t pitch_;
  T *memory_, *measurement_products_, *signal_products_;
  int* nonzeros_;  // their indices in one row, or their masks in all
  int active_count_;
  int64_t signals_[kTileSize];
  T scales_[kTileSize];
};

}  // namespace

template <typename T>
void message_passing(const MessagePassingParams<T>& params, const LaunchContext& context) {
  const int m = params.scheme.y_size(), n = params.scheme.x_size();
  const int worker_count = min_i64(context.thread_count, params.batch);
  const int64_t tile_size = min_i64(kTileSize, ceil_div(params.batch, worker_count));
  RightFactor<T> factors[3] = {{params.columns, nullptr, n, m, true},
                               {params.backprojections, nullptr, m, n, false},
                               {params.couplings, nullptr, n, n, true}};
  // With one copy of A for both products, half as much has to stay in the cache.
  if (!params.backprojections) factors[1] = {params.columns, nullptr, m, n, false, true};
  const int counts[3] = {1, params.has_per_iteration_backprojections ? params.max_iter : 1,
                         params.couplings ? params.max_iter : 0};
  const bool is_packed = params.batch >= kMinPackedBatchSize;
  OffsetAllocator offsets{16};
  int64_t panel_offsets[3];
  offsets.allocate(worker_count * TileSolver<T>::size(params.scheme));
  for (int f = 0; f < 3; ++f)
    panel_offsets[f] = offsets.allocate(is_packed * counts[f] * factors[f].panels_size());
  const Scratch scratch(offsets.total * sizeof(T));
  for (int f = 0; is_packed && f < 3; ++f) {
    factors[f].panels = scratch.as<T>() + panel_offsets[f];
    factors[f].pack(worker_count, counts[f]);
  }
  prefer_huge_pages(params.x, params.batch * n * sizeof(T));
  std::atomic<int64_t> next{0};
  Interruptible(context).run(worker_count, [&](int worker) {
    TileSolver<T> solver(params, factors,
                         scratch.as<T>() + worker * TileSolver<T>::size(params.scheme),
                         worker_count == 1 ? context.thread_count : 1);
    for (int64_t first; (first = next.fetch_add(tile_size)) < params.batch;) {
      solver.solve({first, min_i64(params.batch, first + tile_size)});
    }
  });
}

template <typename T>
void message_step(const MessageStepParams<T>& params, const LaunchContext& context) {
  const MessageScheme<T>& scheme = params.scheme;
  const int64_t size = SignalState<T>::size(scheme),
                pitch = params.is_denoising ? scheme.x_size() : scheme.y_size();
  parallel_for(select_thread_count(context, params.batch * size * sizeof(T)), params.batch,
               [&](int64_t signal, int) {
                 run_signal_step<SimdTeam>(scheme, params.is_denoising, params.iteration,
                                           params.memory + signal * size,
                                           params.product + signal * pitch);
               });
}

template void message_passing(const MessagePassingParams<float>&, const LaunchContext&);
template void message_passing(const MessagePassingParams<double>&, const LaunchContext&);
template void message_step(const MessageStepParams<float>&, const LaunchContext&);
template void message_step(const MessageStepParams<double>&, const LaunchContext&);

}  // namespace pycsx
