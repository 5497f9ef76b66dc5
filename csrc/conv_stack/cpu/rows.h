// One level of a tile, and its copies from and to the caller's arrays.
#pragma once

#include <algorithm>

#include "conv_stack/params.h"
#include "core/cpu/transpose.h"

namespace pycsx {

// One row per channel, over the positions in `span`. A tile holds either one signal, with
// consecutive samples in consecutive lanes, or kLanes signals, one per lane. For a direct
// convolution the second layout equals the first with dilated taps, so one kernel handles both.
template <typename T>
struct Rows {
  T* data;
  int64_t channels, pitch;
  Span span;
  int lanes;

  T* row(int64_t channel) const { return data + channel * pitch; }
  // For rows of one signal that the rows of others follow.
  Rows skip_signals(int64_t count) const {
    return {row(count * channels), channels, pitch, span, lanes};
  }
  int64_t elements() const { return span.size() * lanes; }
  int64_t vectors() const { return ceil_div(elements(), kLanes<T>); }

  // Writes `width` zeros, a multiple of kLanes, on both sides of each row.
  void pad(int64_t width) const {
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t position = 0; position < width; position += kLanes<T>) {
        store(row(c) - width + position, Vec<T>{});
        store(row(c) + elements() + position, Vec<T>{});
      }
    }
  }
};

// The signals of one tile in the caller's array (batch, channels / fold, length * fold).
template <typename Pointer>
struct SignalView {
  Pointer first;
  int64_t signals, stride, samples, fold;
};

template <typename Pointer>
SignalView<Pointer> make_signal_view(Pointer array, Span signals, int64_t channels, int64_t length,
                                     int64_t fold) {
  const int64_t stride = channels * length;
  return {array + signals.begin * stride, signals.size(), stride, length * fold, fold};
}

// Iterates over the vectors of a multi-signal tile in the order of the stored samples.
template <typename T>
struct SampleCursor {
  T* data;
  int64_t pitch, fold, phase = 0, position = 0;

  PYCSX_INLINE T* next() {
    T* vector = data + position;
    const bool wraps = ++phase == fold;
    position += wraps ? kLanes<T> - (fold - 1) * pitch : pitch;
    phase = wraps ? 0 : phase;
    return vector;
  }
};

// Calls body(is_full, position) for each kLanes x kLanes block. `is_full` is a compile-time
// constant that removes the bounds checks from interior blocks.
template <typename T, typename Pointer, typename F>
PYCSX_INLINE void for_each_square(const SignalView<Pointer>& array, F&& body) {
  int64_t position = 0;
  if (array.signals == kLanes<T>) {
    for (; position + kLanes<T> <= array.samples; position += kLanes<T>)
      body(std::true_type{}, position);
  }
  for (; position < array.samples; position += kLanes<T>) body(std::false_type{}, position);
}

template <typename T, typename F>
PYCSX_INLINE void map_rows(const Rows<T>& rows, int64_t first, int64_t count, F&& map) {
  for (T* row = rows.row(first); count--; row += rows.pitch) {
    for (int64_t position = 0; position < rows.elements(); position += kLanes<T>)
      store(row + position, map(load(row + position)));
  }
}

// Fills the `fold` rows of stored channel `c` with (value - offset) * factor. Lanes without a
// signal are zeroed.
template <typename T>
void read_channel(const SignalView<const T*> source, int64_t c, T offset, T factor,
                  const Rows<T> rows) {
  const T* input = source.first + c * source.samples;
  const auto map = [=](Vec<T> value) PYCSX_LAMBDA { return (value - offset) * factor; };
  if (rows.lanes == 1) {
    transpose_matrix(input + rows.span.begin * source.fold, source.fold, rows.row(c * source.fold),
                     rows.pitch, rows.span.size(), source.fold);
    if (offset != 0 || factor != 1) map_rows(rows, c * source.fold, source.fold, map);
    return;
  }
  SampleCursor<T> cursor{rows.row(c * source.fold), rows.pitch, source.fold};
  for_each_square<T>(source, [&](auto is_full, int64_t position) PYCSX_LAMBDA {
    transpose_square<T>(
        [&](int lane) PYCSX_LAMBDA {
          if (is_full) return map(load(input + lane * source.stride + position));
          if (lane >= source.signals) return Vec<T>{};
          return map(load_masked(input + lane * source.stride, position, {0, source.samples}));
        },
        [&](int j, Vec<T> column) PYCSX_LAMBDA {
          if (is_full || position + j < source.samples) store(cursor.next(), column);
        });
  });
}

// Writes value * factor + offset to stored channel `c`. May overwrite `rows`.
template <typename T>
void write_channel(const Rows<T> rows, int64_t c, T offset, T factor,
                   const SignalView<T*> destination) {
  T* output = destination.first + c * destination.samples;
  const auto map = [=](Vec<T> value) PYCSX_LAMBDA { return value * factor + offset; };
  if (rows.lanes == 1) {
    if (offset != 0 || factor != 1) map_rows(rows, c * destination.fold, destination.fold, map);
    transpose_matrix(rows.row(c * destination.fold), rows.pitch,
                     output + rows.span.begin * destination.fold, destination.fold,
                     destination.fold, rows.span.size());
    return;
  }
  SampleCursor<T> cursor{rows.row(c * destination.fold), rows.pitch, destination.fold};
  for_each_square<T>(destination, [&](auto is_full, int64_t position) PYCSX_LAMBDA {
    transpose_square<T>(
        [&](int j) PYCSX_LAMBDA {
          return is_full || position + j < destination.samples ? load(cursor.next()) : Vec<T>{};
        },
        [&](int lane, Vec<T> samples) PYCSX_LAMBDA {
          if (is_full) return store(output + lane * destination.stride + position, map(samples));
          if (lane >= destination.signals) return;
          store_masked(output + lane * destination.stride, position, {0, destination.samples},
                       map(samples));
        });
  });
}

}  // namespace pycsx
