// A cyclic complex FFT of one sequence per SIMD lane, in place, for products of 2, 3 and 5.
#pragma once

#include <cmath>
#include <memory>
#include <stdexcept>
#include <vector>

#include "core/cpu/simd.h"
#include "core/fft.h"

namespace pycsx {

template <typename T>
class LaneFft {
 public:
  using Value = Complex<Vec<T>>;

  // Each thread keeps its latest plans, because the twiddles cost as much as a small image.
  static std::shared_ptr<const LaneFft> get_plan(int64_t length) {
    static thread_local std::shared_ptr<const LaneFft> plans[8];
    static thread_local unsigned miss_count = 0;
    for (const auto& plan : plans) {
      if (plan && plan->length_ == length) return plan;
    }
    return plans[miss_count++ % std::size(plans)] = std::make_shared<const LaneFft>(length);
  }

  // The moduli are X^n - exp(2 pi i * exponent * n / length), as in core/fft.h.
  explicit LaneFft(int64_t length) : length_(length), positions_(length) {
    std::vector<int64_t> exponents{0};
    int64_t stride = length;
    for (const int radix : {8, 6, 5, 4, 3, 2}) {
      while (stride % radix == 0 &&
             !(radix == 8 && stride % 16 == 0 && stride % 32 && stride % 3)) {
        radices_.push_back(radix), stride /= radix;
        const int64_t modulus_count = exponents.size();
        std::vector<int64_t> factors;
        for (const int64_t exponent : exponents) {
          for (int q = 0; q < radix; ++q) {
            const double angle = 2 * M_PI * (exponent * stride * q) / length;
            if (q) twiddles_.push_back({T(std::cos(angle)), T(std::sin(angle))});
            factors.push_back(exponent + q * modulus_count);
          }
        }
        exponents = std::move(factors);
      }
    }
    if (stride != 1) throw std::invalid_argument("an FFT length must be a product of 2, 3 and 5");
    for (int64_t i = 0; i < length; ++i) positions_[(length - exponents[i]) % length] = i;
  }

  // The index at which `transform` stores a bin of numpy.fft.fft.
  PYCSX_INLINE int64_t get_position(int64_t bin) const { return positions_[bin]; }

  void transform(Value* values) const {
    int64_t modulus_count = 1;
    for (const int radix : radices_) {
      run_pass<false>(values, radix, modulus_count);
      modulus_count *= radix;
    }
  }

  // The result is `length` times too large.
  void invert(Value* values) const {
    int64_t modulus_count = length_;
    for (int pass = radices_.size() - 1; pass >= 0; --pass)
      run_pass<true>(values, radices_[pass], modulus_count /= radices_[pass]);
  }

 private:
  template <bool kInverse>
  void run_pass(Value* values, int radix, int64_t modulus_count) const {
    dispatch_radix(radix, [&](auto constant) {
      constexpr int R = constant;
      const int64_t stride = length_ / modulus_count / R;
      for (int64_t i = 0; i < stride; ++i) {  // the twiddles of the first modulus are 1
        Value points[R];
        PYCSX_UNROLL
        for (int q = 0; q < R; ++q) points[q] = values[i + q * stride];
        apply_dft<T>(points);
        PYCSX_UNROLL
        for (int q = 0; q < R; ++q) values[i + q * stride] = points[kInverse ? (R - q) % R : q];
      }
      for (int64_t modulus = 1; modulus < modulus_count; ++modulus) {
        const Complex<T>* twiddles = &twiddles_[modulus_count - 1 + modulus * (R - 1)];
        Value* first = values + modulus * R * stride;
        for (Value* point = first; point < first + stride; ++point) {
          apply_butterfly<R, kInverse>(
              twiddles, [&](int q) PYCSX_LAMBDA { return point[q * stride]; },
              [&](int q, Value value) PYCSX_LAMBDA { point[q * stride] = value; });
        }
      }
    });
  }

  int64_t length_;
  std::vector<int> radices_;
  std::vector<Complex<T>> twiddles_;
  std::vector<int32_t> positions_;
};

}  // namespace pycsx
