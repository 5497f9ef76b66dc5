// Dense layers on a few signals or windows, which are the rows of the left factor.
//
// Every output sums its terms in the same order, so a row's result has the same bits whatever the
// other rows and the number of threads.
#pragma once

#include <memory>

#include "core/cpu/simd.h"

namespace pycsx {

template <typename T>
struct Rows {
  T* values = nullptr;
  int64_t pitch = 0;  // 0 repeats one row

  T* operator[](int64_t row) const { return values + row * pitch; }
  Rows skip(int64_t row_count) const { return {values + row_count * pitch, pitch}; }
  operator Rows<const T>() const { return {values, pitch}; }
};

// What is written: the product, its ReLU, the product where `operand` is positive, or
// `operand + factor * product`.
enum class Epilogue { kNone, kRelu, kMask, kAdd };

// The rows of `out` and `operand` are padded to whole vectors, and may be the same memory.
template <typename T>
struct DenseOutput {
  Rows<T> out;
  Epilogue epilogue = Epilogue::kNone;
  Rows<const T> operand = {};
  T factor = 1;
};

// A copy of a weight matrix, as strips of kLanes outputs: (strips, inputs, kLanes).
template <typename T>
class DenseLayer {
 public:
  // `weights` has shape (output_count, input_count), or the reverse if `is_transposed`.
  DenseLayer(const T* weights, int64_t output_count, int64_t input_count,
             bool is_transposed = false);

  // Writes `row_count` rows of in @ weights^T.
  void apply(Rows<const T> in, int64_t row_count, const DenseOutput<T>& output,
             int thread_count = 1) const;

 private:
  struct Lanes {
    Vec<T> values;  // a vector type cannot be a template argument without losing its alignment
  };
  int64_t input_count_, strip_count_;
  std::unique_ptr<Lanes[]> strips_;
};

// out += factor * left^T @ right, over `row_count` rows. `right` and `out` are padded to whole
// vectors.
template <typename T>
void add_outer_products(Rows<const T> left, int64_t left_size, Rows<const T> right,
                        int64_t right_size, int64_t row_count, T factor, Rows<T> out);

}  // namespace pycsx
