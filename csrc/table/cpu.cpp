#include <numeric>
#include <vector>

#include "core/cpu/parallel.h"
#include "table/numbers.h"

namespace pycsx {
namespace {

const char* find_next_line(const char* position, const char* end) {
  const void* newline = std::memchr(position, '\n', end - position);
  return newline ? static_cast<const char*>(newline) + 1 : end;
}

// Counts an unterminated last line too.
int64_t count_lines(const char* position, const char* end) {
  int64_t count = position < end && end[-1] != '\n';
  for (; end - position >= 128; position += 128) {
    uint8_t block_count = 0;  // a narrow sum vectorizes well
    for (int i = 0; i < 128; ++i) block_count += position[i] == '\n';
    count += block_count;
  }
  return count + std::count(position, end, '\n');
}

// Parses whole lines into `values`, and returns the number of rows or -1.
int64_t parse_lines(ParseTableParams params, const char* position, const char* end,
                    double* values) {
  const char separator = params.separator;
  const auto peek = [&] { return position < end ? *position : '\n'; };
  const auto skip_spaces = [&] {
    while (peek() == ' ' || (peek() == '\t' && separator == ' ')) ++position;
    if (peek() == '\r' && end - position > 1 && position[1] == '\n') ++position;
  };
  int64_t row_count = 0;
  for (; position < end; position += position < end) {
    skip_spaces();
    if (peek() == '\n' && params.skips_blank_lines) continue;
    bool has_number = false;
    for (int64_t column = 0; column < params.width; ++column, ++values) {
      *values = std::numeric_limits<double>::quiet_NaN();
      if (peek() != separator && peek() != '\n') {
        position = table::read_number(position, end, params.decimal, *values);
        if (!position) return -1;
        has_number = true;
      } else if (separator == ' ') {
        return -1;
      }
      if (separator != ' ' && peek() != separator) skip_spaces();
      if (column + 1 < params.width) {
        if (peek() != separator && !(peek() == '\t' && separator == ' ')) return -1;
        ++position;
      }
      skip_spaces();
    }
    if (!has_number || peek() != '\n') return -1;
    ++row_count;
  }
  return row_count;
}

// Closes the gaps between the workers' outputs, and returns their total size.
template <typename T>
int64_t compact_parts(T* data, const std::vector<int64_t>& starts,
                      const std::vector<int64_t>& sizes, int64_t stride = 1) {
  int64_t total = 0;
  for (size_t part = 0; part < sizes.size(); total += sizes[part++]) {
    if (total == starts[part]) continue;
    std::memmove(data + total * stride, data + starts[part] * stride,
                 sizes[part] * stride * sizeof(T));
  }
  return total;
}

}  // namespace

int64_t parse_table(const ParseTableParams& params, const LaunchContext& context) {
  const char *begin = params.text, *const end = begin + params.size;
  for (int64_t line = 0; line < params.first_line; ++line) begin = find_next_line(begin, end);
  const int worker_count = select_thread_count(context, 4 * (end - begin));
  std::vector<const char*> bounds{begin};
  for (int worker = 0; worker < worker_count; ++worker) {
    const Span range = get_worker_range(end - begin, worker, worker_count);
    bounds.push_back(find_next_line(begin + range.end, end));
  }
  std::vector<int64_t> first_rows(worker_count + 1), row_counts(worker_count);
  run_workers(worker_count, [&](int worker) {
    first_rows[worker + 1] = count_lines(bounds[worker], bounds[worker + 1]);
  });
  std::partial_sum(first_rows.begin(), first_rows.end(), first_rows.begin());
  if (!params.values) return first_rows.back();
  if (first_rows.back() > params.row_capacity) return -1;
  run_workers(worker_count, [&](int worker) {
    row_counts[worker] = parse_lines(params, bounds[worker], bounds[worker + 1],
                                     params.values + first_rows[worker] * params.width);
  });
  if (*std::min_element(row_counts.begin(), row_counts.end()) < 0) return -1;
  return compact_parts(params.values, first_rows, row_counts, params.width);
}

int64_t format_table(const FormatTableParams& params, const LaunchContext& context) {
  const int64_t width = params.width, row_bytes = width * kMaxTableCellBytes;
  const int worker_count = select_thread_count(context, 4 * params.row_count * row_bytes);
  std::vector<int64_t> starts(worker_count), sizes(worker_count);
  parallel_for_ranges(worker_count, params.row_count, [&](Span rows, int worker) {
    char* const start = params.text + (starts[worker] = rows.begin * row_bytes);
    char* text = start;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = 0; column < width; ++column) {
        text = table::write_number(text, params.values[row * width + column]);
        *text++ = params.separator;
      }
      text[-1] = '\n';
    }
    sizes[worker] = text - start;
  });
  return compact_parts(params.text, starts, sizes);
}

}  // namespace pycsx
