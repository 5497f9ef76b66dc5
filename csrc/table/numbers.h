// Correctly rounded conversion of one decimal number, in both directions.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "table/params.h"

namespace pycsx::table {

constexpr int kMaxDigits = 19;  // of a significand in 64 bits

template <typename T, int kCount>
constexpr auto kPowersOfTen = [] {
  std::array<T, kCount> powers{1};
  for (int i = 1; i < kCount; ++i) powers[i] = 10 * powers[i - 1];
  return powers;
}();

inline bool is_digit(char character) { return unsigned(character - '0') < 10; }

// Appends the digits at `position` to `value`, modulo 2^64, and returns the position after them.
inline const char* read_digits(const char* position, const char* end, uint64_t& value) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
  constexpr uint64_t kOnes = 0x0101010101010101;
  while (end - position >= 8) {
    uint64_t word;
    std::memcpy(&word, position, 8);
    word ^= '0' * kOnes;
    const uint64_t non_digits = ((word + 0x76 * kOnes) | word) & (0x80 * kOnes);
    const int count = non_digits ? __builtin_ctzll(non_digits) / 8 : 8;
    if (count == 0) return position;
    // Each step merges adjacent groups of digits. The shift makes the missing ones leading zeros.
    word <<= 64 - 8 * count;
    word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
    word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
    value = value * kPowersOfTen<uint64_t, 9>[count] + uint32_t(word * 10000 + (word >> 32));
    position += count;
    if (count < 8) return position;
  }
#endif
  for (; position < end && is_digit(*position); ++position) value = 10 * value + (*position - '0');
  return position;
}

// Computes significand * 10^exponent, if one operation on exact operands gives the nearest double.
inline bool scale_exactly(uint64_t significand, int64_t exponent, double& value) {
  const uint64_t power = std::abs(exponent);
  if (significand >> 53 == 0 && power <= 22) {
    const double factor = kPowersOfTen<double, 23>[power], exact = int64_t(significand);
    value = exponent < 0 ? exact / factor : exact * factor;
    return true;
  }
  if (std::numeric_limits<long double>::digits != 64 || power > 27) return false;
  const long double factor = kPowersOfTen<long double, 28>[power];
  const long double extended = exponent < 0 ? significand / factor : significand * factor;
  uint64_t bits;
  std::memcpy(&bits, &extended, 8);
  value = extended;
  return (bits & 0x7ff) != 0x400;  // a second rounding is wrong only from a midpoint of doubles
}

// Reads any unsigned number that std::from_chars does, including inf and nan.
inline const char* read_general_number(const char* start, const char* end, char decimal,
                                       double& value) {
  char copy[64];
  const int size = std::min<int64_t>(end - start, sizeof copy);
  std::transform(start, start + size, copy, [&](char character) {
    return character == decimal ? '.' : character == '.' || character == '(' ? '?' : character;
  });
  const auto [last, error] = std::from_chars(copy, copy + size, value);
  const bool is_valid = error == std::errc() && copy[0] != '-' && last != std::end(copy);
  return is_valid ? start + (last - copy) : nullptr;
}

// Returns the position after the number at `position`, or null if there is none. position < end.
inline const char* read_number(const char* position, const char* end, char decimal, double& value) {
  const bool is_negative = *position == '-';
  const char* const start = position += is_negative | (*position == '+');
  uint64_t significand = 0;
  // Integer parts are usually short.
  for (; position < end && is_digit(*position); ++position)
    significand = 10 * significand + (*position - '0');
  int64_t digit_count = position - start, exponent = 0;
  if (position < end && *position == decimal) {
    const char* const fraction = ++position;
    position = read_digits(fraction, end, significand);
    exponent = fraction - position;
    digit_count -= exponent;
  }
  bool is_simple = digit_count > 0;
  if (digit_count > kMaxDigits) {
    for (const char* zero = start; zero < position && (*zero == '0' || *zero == decimal); ++zero)
      digit_count -= *zero == '0';
    is_simple = digit_count <= kMaxDigits;
  }
  if (end - position > 1 && (*position | 0x20) == 'e') {
    const char sign = position[1];
    const char* const digits = position + 1 + ((sign == '-') | (sign == '+'));
    uint64_t power = 0;
    position = read_digits(digits, end, power);
    is_simple = is_simple && digits < position && position - digits < 5;
    if (is_simple) exponent += sign == '-' ? -int64_t(power) : int64_t(power);
  }
  if (!(is_simple && scale_exactly(significand, exponent, value))) {
    position = read_general_number(start, end, decimal, value);
  }
  value = std::copysign(value, 0.5 - is_negative);
  return position;
}

// Writes the shortest digits that read back as `value`, and returns the position after them.
inline char* write_number(char* text, double value) {
  if (std::isnan(value)) return std::copy_n("nan", 3, text);
  const double magnitude = std::abs(value);
  const bool is_fixed = value == 0 || (1e-4 <= magnitude && magnitude < 1e16);
  const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
  text = std::to_chars(text, text + kMaxTableCellBytes - 1, value, format).ptr;
  return is_fixed && value == int64_t(value) ? std::copy_n(".0", 2, text) : text;
}

}  // namespace pycsx::table
