// The CPU's decoder stages, bound to a copy of their weights.
#pragma once

#include <algorithm>
#include <functional>

#include "refine/windows.h"

namespace pycsx {

// The most signals that share one pass over a matrix.
inline constexpr int64_t kMaxTileSignals = 24;

template <typename T>
class RefineStages {
 public:
  explicit RefineStages(const RefineWeights<T>& weights)
      : n_(weights.n),
        m_pitch_(compute_row_pitch(weights.m)),
        network_scratch_size_(WindowNetwork<T>::compute_scratch_size(weights)),
        windows_(weights),
        matrix_(weights.matrix, weights.m, n_) {
    for (int64_t s = 0; s < weights.stage_count; ++s)
      stages_.push_back(
          {{weights, s}, {weights.backprojections + s * n_ * weights.m, n_, weights.m}});
  }

  int64_t scratch_size() const {
    return max_i64(kMaxTileSignals * m_pitch_, network_scratch_size_ + compute_row_pitch(n_));
  }

  // Replaces up to kMaxTileSignals rows of `detail`, which are padded to whole vectors, by
  // `coarse` plus the final detail.
  void run(Rows<const T> coarse, Rows<T> detail, int64_t signal_count, T* scratch,
           int thread_count) const {
    const Rows<T> measurements{scratch, m_pitch_};
    T* estimate = scratch + network_scratch_size_;
    const auto add_coarse = [&](int64_t b, T* out) {
      std::transform(coarse[b], coarse[b] + n_, detail[b], out, std::plus{});
    };
    for (const Stage& stage : stages_) {
      for (int64_t b = 0; b < signal_count; ++b) {
        add_coarse(b, estimate);
        stage.network.add_detail(windows_, estimate, detail[b], scratch, nullptr);
      }
      matrix_.apply(detail, signal_count, {measurements}, thread_count);
      stage.backprojection.apply(measurements, signal_count, {detail, Epilogue::kAdd, detail, -1},
                                 thread_count);
    }
    for (int64_t b = 0; b < signal_count; ++b) add_coarse(b, detail[b]);
  }

 private:
  struct Stage {
    WindowNetwork<T> network;
    DenseLayer<T> backprojection;
  };

  int64_t n_, m_pitch_, network_scratch_size_;
  Windows windows_;
  DenseLayer<T> matrix_;
  std::vector<Stage> stages_;
};

}  // namespace pycsx
