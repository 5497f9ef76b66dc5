// Conversion between the text of a table and its numbers, on the CPU only.
#pragma once

#include "core/base.h"

namespace pycsx {

// Each line must be `width` plain numbers. An empty cell is NaN, unless the whole row is empty.
struct ParseTableParams {
  const char* text;  // lines end in "\n" or "\r\n"
  int64_t size;
  int64_t first_line;  // the number of lines to skip
  char separator;      // ' ' means any run of spaces and tabs
  char decimal;
  bool skips_blank_lines;
  double* values;  // (row_capacity, width), contiguous
  int64_t row_capacity, width;
};

// Returns the number of rows, or -1 if a line has another form or the lines exceed the capacity.
// If `values` is null, it only counts the lines.
PYCSX_KERNEL int64_t parse_table(const ParseTableParams& params, const LaunchContext& context);

constexpr int64_t kMaxTableCellBytes = 25;  // as in "-2.2250738585072014e-308,"

// Writes each value as Python's repr does.
struct FormatTableParams {
  const double* values;  // (row_count, width), contiguous
  int64_t row_count, width;
  char separator;
  char* text;  // has kMaxTableCellBytes for each value
};

// Returns the length of the text.
PYCSX_KERNEL int64_t format_table(const FormatTableParams& params, const LaunchContext& context);

}  // namespace pycsx
