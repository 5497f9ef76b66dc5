// The CPU's three-layer MLP on the windows of one signal.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "refine/dense.h"
#include "refine/params.h"

namespace pycsx {

// An odd number of cache lines, so that the rows of a tile fall into different sets.
inline int64_t compute_row_pitch(int64_t size) { return round_up(size, 16) | 16; }

// Moves values between a signal and rows that hold one window each.
class Windows {
 public:
  // Throws std::out_of_range if an index is invalid.
  explicit Windows(const WindowShape& shape)
      : length_(shape.window_length), indices_(shape.window_count * length_) {
    for (int64_t window = 0; window < shape.window_count; ++window) {
      int64_t* indices = indices_.data() + window * length_;
      for (int64_t k = 0; k < length_; ++k) {
        indices[k] = shape.window_indices[k * shape.window_count + window];
        if (indices[k] >= 0 && indices[k] < shape.n) continue;
        throw std::out_of_range("windows must index the signal: expected indices in [0, " +
                                std::to_string(shape.n) + "), got " + std::to_string(indices[k]));
      }
      for (int64_t k = 0; k < length_; k += kRunLength) {
        int count = 1;
        while (count < min_i64(kRunLength, length_ - k) && indices[k + count] == indices[k] + count)
          ++count;
        run_starts_.push_back(count == kRunLength ? indices[k] : -1);
      }
    }
  }

  template <typename T>
  void gather(const T* signal, Span windows, Rows<T> rows) const {
    for_each_value(signal, windows, rows, [](T value, T& element) { element = value; });
  }

  template <typename T>
  void add_half(T* signal, Span windows, Rows<T> rows) const {
    for_each_value(signal, windows, rows, [](T& value, T element) { value += element / 2; });
  }

 private:
  static constexpr int kRunLength = 8;  // the values of a window that move together

  template <typename Value, typename T, typename F>
  void for_each_value(Value* signal, Span windows, Rows<T> rows, F body) const {
    const int64_t length = length_;
    const int64_t* start = run_starts_.data() + windows.begin * ceil_div(length, kRunLength);
    for (int64_t window = windows.begin; window < windows.end; ++window) {
      T* row = rows[window - windows.begin];
      for (int64_t k = 0; k < length; k += kRunLength, ++start) {
        if (*start >= 0) {
          Value* run = signal + *start;
#pragma omp simd
          for (int j = 0; j < kRunLength; ++j) body(run[j], row[k + j]);
        } else {
          for (int64_t j = k; j < min_i64(length, k + kRunLength); ++j)
            body(signal[indices_[window * length + j]], row[j]);
        }
      }
    }
  }

  int64_t length_;
  std::vector<int64_t> indices_;  // (window_count, window_length)
  // For each run of a window, its first index if the indices are consecutive, and otherwise -1.
  std::vector<int64_t> run_starts_;
};

template <typename T>
class WindowNetwork {
 public:
  static constexpr int kTileWindows = 24;  // whose activations fit in L1, beside the weights

  WindowNetwork(const WindowWeights<T>& weights, int64_t stage)
      : window_count_(weights.window_count),
        pitch_(weights.activation_pitch()),
        first_(weights.first_weights + stage * weights.hidden_width * weights.window_length,
               weights.hidden_width, weights.window_length),
        middle_(weights.middle_weights + stage * weights.hidden_width * weights.hidden_width,
                weights.hidden_width, weights.hidden_width),
        last_(weights.last_weights + stage * weights.hidden_width * weights.window_length,
              weights.window_length, weights.hidden_width) {}

  static int64_t compute_scratch_size(const WindowShape& shape) {
    return 2 * kTileWindows * shape.activation_pitch();
  }

  // Adds half the network's output on `x` to `detail`. `saved` is null, or receives the hidden
  // activations, (2, window_count, activation_pitch).
  void add_detail(const Windows& windows, const T* x, T* detail, T* scratch, T* saved) const {
    const Rows<T> even{scratch, pitch_}, odd = even.skip(kTileWindows);
    for (int64_t begin = 0; begin < window_count_; begin += kTileWindows) {
      const Span tile{begin, min_i64(window_count_, begin + kTileWindows)};
      const Rows<T> first = saved ? Rows<T>{saved, pitch_}.skip(begin) : odd,
                    second = saved ? first.skip(window_count_) : even;
      windows.gather(x, tile, even);
      first_.apply(even, tile.size(), {first, Epilogue::kRelu});
      middle_.apply(first, tile.size(), {second, Epilogue::kRelu});
      last_.apply(second, tile.size(), {odd});
      windows.add_half(detail, tile, odd);
    }
  }

 private:
  int64_t window_count_, pitch_;
  DenseLayer<T> first_, middle_, last_;
};

}  // namespace pycsx
