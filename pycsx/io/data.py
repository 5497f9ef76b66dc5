"""A lazily read array with its metadata."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from pycsx._core.arguments import fill_masked
from pycsx.io.limits import FileError, check_memory, escape_control_characters

type Values = npt.NDArray[Any]
type Box = tuple[slice, ...]  # one slice per axis, each with an explicit start and stop

_BLOCK_SIZE = 1 << 20
_MIN_TIME_AXIS_RATIO = 8  # of samples to channels, for the longer axis to be taken as time
_RATE_TOLERANCE, _MEAN_RATE_TOLERANCE = 1e-3, 0.02


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """An array in a file. Slicing reads only that part; `values` reads all of it.

    Values are physical: where the file stores scaled integers, `(stored - offset) / gain`.

    Attributes:
        shape: Shape of the array.
        dtype: NumPy dtype of the values.
        fetch: Function that reads a block, given one slice per axis.
        source: Name of the file, for error messages.
        rate: Sampling rate in Hz, if known.
        units: Unit of each channel. Control characters are escaped.
        channels: Name of each channel. Control characters are escaped.
        gain: Stored integer steps per physical unit, for each channel.
        offset: Stored integer that means zero, for each channel.
        time_axis: Index of the time axis, if the file specifies it.
        either_way: Whether signals in this format are as often columns as rows.
        transposed: Whether the last axis is the file's first.
        sparse: The SciPy sparse matrix, if the file holds one.
        mean_rate: Mean sampling rate in Hz of a time column too irregular to give `rate`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[Box], Values] = dataclasses.field(repr=False)
    source: str = "the array"
    rate: float | None = None
    units: tuple[str, ...] | None = None
    channels: tuple[str, ...] | None = None
    gain: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
    time_axis: int | None = None
    either_way: bool = False
    transposed: bool = False
    sparse: Any = None
    mean_rate: float | None = None

    def __post_init__(self) -> None:
        for field, texts in (("units", self.units), ("channels", self.channels)):
            if texts is not None:
                escaped = tuple(escape_control_characters(str(text)) for text in texts)
                object.__setattr__(self, field, escaped)

    @classmethod
    def of(cls, array: Values, **metadata: Any) -> Data:
        """Wrap an array that is in memory.

        Args:
            array: The values. Masked entries become NaN.
            **metadata: Other attributes of `Data`, such as `rate`.

        Returns:
            A `Data` with the shape of `array`.
        """
        array = as_plain_array(array)
        return cls(array.shape, array.dtype, lambda box: array[box], **metadata)

    @property
    def ndim(self) -> int:
        """Number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """Number of values."""
        return math.prod(self.shape)

    @property
    def values(self) -> Values:
        """The whole array, read into memory."""
        return self[...]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Values:
        return np.array(self.values, dtype) if copy else np.asarray(self.values, dtype)

    def __getitem__(self, index: Any) -> Values:
        """Read the part that `index` selects with integers, slices and an ellipsis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipsis = next((axis for axis, part in enumerate(parts) if part is ...), len(parts))
        implied_count = self.ndim - len(parts) + (ellipsis < len(parts))
        parts[ellipsis : ellipsis + 1] = [slice(None)] * implied_count
        box, block_index = [], []
        for part, size in zip(parts, self.shape, strict=True):
            selected = range(size)[part]
            ends = [selected] if isinstance(selected, int) else [*selected[:1], *selected[-1:]]
            box.append(slice(min(ends), max(ends) + 1) if ends else slice(0, 0))
            block_index.append(0 if isinstance(selected, int) else slice(None, None, selected.step))
        shape = [span.stop - span.start for span in box]
        check_memory(self.source, shape, self.dtype)
        block = np.empty(shape, self.dtype) if 0 in shape else self.fetch(tuple(box))
        return np.asarray(block, self.dtype)[(*block_index, ...)]

    def blocks(self) -> Iterator[Values]:
        """Read the array in order along its first axis.

        Yields:
            Blocks of about a million values, or of one row if a row is larger.
        """
        row_count = max(1, _BLOCK_SIZE // max(1, math.prod(self.shape[1:])))
        for start in range(0, len(self), row_count):
            yield self[start : start + row_count]

    def batches(self, count: int, axes: int = 1, within: tuple[int, ...] = ()) -> Iterator[Values]:
        """Read the signals in order, in batches.

        Args:
            count: Maximum number of signals in a batch.
            axes: Number of trailing axes that one signal has.
            within: Indices of the first axes, to read only the signals under them.

        Yields:
            Arrays of shape `[batch, *shape[-axes:]]`.
        """
        batch_shape = self.shape[len(within) : self.ndim - axes]
        signal_shape, inner_count = self.shape[self.ndim - axes :], math.prod(batch_shape[1:])
        if not batch_shape:
            yield self[within][None]
        elif inner_count > count:
            for index in range(batch_shape[0]):
                yield from self.batches(count, axes, (*within, index))
        else:
            for start in range(0, batch_shape[0], step := count // max(1, inner_count)):
                yield self[(*within, slice(start, start + step))].reshape(-1, *signal_shape)

    def moved(self, axis: int, destination: int) -> Data:
        """Move an axis as `numpy.moveaxis` does, without reading any values.

        Args:
            axis: Index of the axis to move.
            destination: Its new index.

        Returns:
            A view with the new axis order.
        """
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(axis))

        def fetch(box: Box) -> Values:
            return self.fetch(tuple(box[index] for index in np.argsort(order))).transpose(order)

        return dataclasses.replace(
            self,
            shape=tuple(self.shape[index] for index in order),
            fetch=fetch,
            time_axis=None if self.time_axis is None else order.index(self.time_axis),
            sparse=None,
        )

    def signals(self, length: int | None = None, columns: bool | None = None) -> Data:
        """Orient the array so that each signal lies along the last axis.

        Args:
            length: Expected length of a signal, if known.
            columns: Whether signals lie along the file's first axis. By default `length` or
                the format decides.

        Returns:
            A view of shape `[..., length]`.

        Raises:
            FileError: If `columns` is None and both orientations are possible.
        """
        if self.ndim < 2:
            return self
        if columns is None:
            first, last = self.shape[0], self.shape[-1]
            if length in (first, last) and first != last:
                columns = first == length
            elif self.time_axis is not None:
                columns = self.time_axis == 0
            elif self.ndim == 2 and 1 in self.shape and length != 1:
                columns = last == 1
            elif self.either_way and length in (None, first):
                raise self._make_orientation_error()
        return dataclasses.replace(self.moved(0, -1), transposed=True) if columns else self

    def recording(self, columns: bool | None = None) -> Data:
        """Orient a recording so that time is the last axis.

        Args:
            columns: Whether time is the file's first axis. By default the format decides, or
                else an axis at least 8 times longer than the other is time.

        Returns:
            A view of shape `[channels, time]` or `[time]`.

        Raises:
            FileError: If `columns` is None and both orientations are possible.
        """
        if columns is None and self.time_axis is None and self.ndim == 2:
            if max(self.shape) >= _MIN_TIME_AXIS_RATIO * min(self.shape):
                columns = self.shape[0] > self.shape[1]
            elif self.shape[0] > self.shape[1] > 1:
                raise self._make_orientation_error()
        return self.signals(columns=columns)

    def with_rate(self, rate: float | None) -> Data:
        """Set the sampling rate, which must agree with the file's rate or time column.

        Args:
            rate: Sampling rate in Hz, or None to change nothing.

        Returns:
            A view with the file's own rate if it has one, and otherwise with `rate`.

        Raises:
            FileError: If `rate` is not positive and finite, or the file contradicts it.
        """
        if rate is None:
            return self
        if not 0 < rate < math.inf:
            raise FileError(f"rate must be positive and finite, got {rate}")
        expected = self.rate or self.mean_rate
        tolerance = _RATE_TOLERANCE if self.rate else _MEAN_RATE_TOLERANCE
        if expected is not None and not math.isclose(rate, expected, rel_tol=tolerance):
            origin = "the recording's own" if self.rate else "the mean rate of the time column"
            raise FileError(f"rate must be {origin}, {expected:g} Hz, got {rate:g}")
        return dataclasses.replace(self, rate=self.rate or float(rate))

    def _make_orientation_error(self) -> FileError:
        return FileError(
            f"{self.source}: with shape {self.shape}, the signals could be its rows or its "
            "columns; pass `columns=True` or `columns=False`"
        )


def as_plain_array(array: npt.ArrayLike) -> Values:
    """Return an ndarray with NaN in the masked entries of a masked array, or of a list of them."""
    return array if type(array) is np.ndarray else fill_masked(np.ma.asanyarray(array))
