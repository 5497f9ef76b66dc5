#include <algorithm>

#include "core/cpu/transpose.h"
#include "matmul/matvec.h"
#include "refine/dense.h"

namespace pycsx {
namespace {

constexpr int kMaxRows = 6, kMaxStrips = 4;

// The most strips whose sums stay in registers.
constexpr int count_strips(int row_count) {
  return kRegisterCount == 32 || row_count <= 2 ? kMaxStrips : 2;
}

// The factors of a product. A strip is kLanes columns of the right one.
template <typename T>
struct Factors {
  const T *left, *right;
  int64_t inner, left_row_stride, left_inner_stride, right_strip_stride, right_inner_stride;
};

template <int kRows, int kStrips, typename T>
PYCSX_INLINE void multiply_block(const Factors<T>& factors, const DenseOutput<T>& output,
                                 int64_t row, int64_t strip) {
  Vec<T> sums[kRows][kStrips] = {};
  const T *left = factors.left + row * factors.left_row_stride,
          *right = factors.right + strip * factors.right_strip_stride;
  int64_t remaining = factors.inner;
  for (; remaining--; left += factors.left_inner_stride, right += factors.right_inner_stride) {
    Vec<T> weights[kStrips];
    PYCSX_UNROLL
    for (int s = 0; s < kStrips; ++s)
      weights[s] = keep_in_register(load(right + s * factors.right_strip_stride));
    PYCSX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> value = keep_in_register(splat(left[r * factors.left_row_stride]));
      PYCSX_UNROLL
      for (int s = 0; s < kStrips; ++s) sums[r][s] += weights[s] * value;
    }
  }
  const auto write = [&, out = output.out, operand = output.operand](auto combine) PYCSX_LAMBDA {
    PYCSX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PYCSX_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        const int64_t column = (strip + s) * kLanes<T>;
        store(out[row + r] + column,
              combine(sums[r][s], [&]() PYCSX_LAMBDA { return load(operand[row + r] + column); }));
      }
    }
  };
  switch (output.epilogue) {
    case Epilogue::kNone:
      return write([](Vec<T> sum, auto) PYCSX_LAMBDA { return sum; });
    case Epilogue::kRelu:
      return write([](Vec<T> sum, auto) PYCSX_LAMBDA { return sum < 0 ? Vec<T>{} : sum; });
    case Epilogue::kMask:
      return write([](Vec<T> sum, auto read) PYCSX_LAMBDA { return read() <= 0 ? Vec<T>{} : sum; });
    case Epilogue::kAdd:
      return write([factor = output.factor](Vec<T> sum, auto read)
                       PYCSX_LAMBDA { return read() + factor * sum; });
  }
}

// All blocks of kRows rows in `rows` use a group of strips while it is in cache.
template <int kRows, typename T>
__attribute__((noinline)) void multiply_rows(const Factors<T> factors, Span rows, Span strips,
                                             const DenseOutput<T>& output) {
  for_each_block<count_strips(kRows)>(strips.begin, strips.end, [&](auto count, int64_t strip) {
    for (int64_t row = rows.begin; row < rows.end; row += kRows)
      multiply_block<kRows, count>(factors, output, row, strip);
  });
}

template <typename T>
void multiply(const Factors<T>& factors, int64_t row_count, Span strips,
              const DenseOutput<T>& output) {
  // A last block of one or two rows would wait for its sums, so it takes two from the previous one.
  int64_t end = row_count / kMaxRows * kMaxRows;
  if (end > 0 && (row_count - end == 1 || row_count - end == 2)) end -= kMaxRows;
  if (end > 0) multiply_rows<kMaxRows>(factors, {0, end}, strips, output);
  while (end < row_count) {
    dispatch_count<kMaxRows>(row_count - end > kMaxRows ? 4 : row_count - end, [&](auto count) {
      multiply_rows<count>(factors, {end, end + count}, strips, output);
      end += count;
    });
  }
}

}  // namespace

template <typename T>
DenseLayer<T>::DenseLayer(const T* weights, int64_t output_count, int64_t input_count,
                          bool is_transposed)
    : input_count_(input_count),
      strip_count_(ceil_div(output_count, kLanes<T>)),
      strips_(new Lanes[strip_count_ * input_count]) {
  for (int64_t first = 0; input_count && first < output_count; first += kLanes<T>) {
    T* strip = reinterpret_cast<T*>(strips_.get()) + first * input_count;
    const int64_t width = min_i64(kLanes<T>, output_count - first);
    if (width < kLanes<T>) std::fill_n(strip, input_count * kLanes<T>, T(0));
    if (is_transposed) {
      for (int64_t k = 0; k < input_count; ++k)
        std::copy_n(weights + k * output_count + first, width, strip + k * kLanes<T>);
    } else {
      transpose_matrix(weights + first * input_count, input_count, strip, kLanes<T>, width,
                       input_count);
    }
  }
}

template <typename T>
void DenseLayer<T>::apply(Rows<const T> in, int64_t row_count, const DenseOutput<T>& output,
                          int thread_count) const {
  const T* strips = reinterpret_cast<const T*>(strips_.get());
  const Factors<T> factors{in.values, strips, input_count_, in.pitch, 1, input_count_ * kLanes<T>,
                           kLanes<T>};
  if (thread_count == 1 ||
      row_count * strip_count_ * input_count_ * kVectorBytes < kMinSharedWeightBytes)
    return multiply(factors, row_count, {0, strip_count_}, output);
  parallel_for_ranges(thread_count, strip_count_,
                      [&](Span range, int) { multiply(factors, row_count, range, output); });
}

template <typename T>
void add_outer_products(Rows<const T> left, int64_t left_size, Rows<const T> right,
                        int64_t right_size, int64_t row_count, T factor, Rows<T> out) {
  multiply<T>({left.values, right.values, row_count, 1, left.pitch, kLanes<T>, right.pitch},
              left_size, {0, ceil_div(right_size, kLanes<T>)}, {out, Epilogue::kAdd, out, factor});
}

#define PYCSX_INSTANTIATE(T)                                                                   \
  template class DenseLayer<T>;                                                                \
  template void add_outer_products(Rows<const T>, int64_t, Rows<const T>, int64_t, int64_t, T, \
                                   Rows<T>);
PYCSX_INSTANTIATE(float)
PYCSX_INSTANTIATE(double)

}  // namespace pycsx
