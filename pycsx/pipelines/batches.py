"""Batchwise processing of a file's signals into files of the same layout."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pycsx import io
from pycsx._core.arguments import NumPyArray
from pycsx.io.formats import BY_SUFFIX
from pycsx.io.reading import split_spec
from pycsx.io.writers import Appender
from pycsx.pipelines.arguments import ProgressCallback
from pycsx.pipelines.operators import ArrayOperator

_BATCH_VALUES = 1 << 21


def make_sidecar_path(output: Path, name: str) -> Path:
    """Return `x.NAME.mat` for `x.mat`, or `x.NAME.npy` if the format of `output` is lossy."""
    path, _ = split_spec(output)
    file_format = BY_SUFFIX.get(path.suffix.lower())
    return path.with_suffix(
        f".{name}{path.suffix if file_format and file_format.is_exact else '.npy'}"
    )


def iter_batches(
    data: io.Data, signal_axes: int, A: ArrayOperator, on_progress: ProgressCallback
) -> Iterator[NumPyArray]:
    """Yield the signals in the last `signal_axes` axes of `data`, in batches that suit `A`.

    As in the solvers, integers become float64 and half precision becomes float32.
    """
    if not data.size:
        raise ValueError(f"{data.source}: expected signals, got shape {data.shape}")
    dtype = np.result_type(np.result_type(data.dtype, 1.0), np.float32)
    for batch in data.batches(compute_batch_size(A), signal_axes):
        yield batch.astype(dtype, copy=False)
        on_progress(batch.size / data.size)


def compute_batch_size(A: ArrayOperator) -> int:
    return max(1, _BATCH_VALUES // max(A.shape))


@np.errstate(all="ignore")
def find_finite_rows(batch: NumPyArray) -> NumPyArray:
    """Return whether each row of `batch` `[B, m]` has a finite sum."""
    return np.asarray(np.isfinite(batch.sum(axis=1)))


class BatchWriter(contextlib.ExitStack):
    """Writes results in the layout of `source`. An exception in its block replaces no file."""

    def __init__(self, source: io.Data, signal_axes: int, rate: float | None = None) -> None:
        super().__init__()
        self.source, self.signal_axes, self.rate = source, signal_axes, rate
        self.stored_shape: tuple[int, ...] = ()
        self.appenders: dict[Path, Appender] = {}

    def append(self, path: Path, values: NumPyArray) -> None:
        if path not in self.appenders:
            source, signal_shape = self.source, values.shape[1:]
            batch_shape = source.shape[: source.ndim - self.signal_axes]
            is_image = len(signal_shape) > 1
            if is_image and batch_shape == (1,) and (source.either_way or source.transposed):
                batch_shape = ()  # MATLAB has no vectors, so one signal is stored as a batch of one
            columns = source.transposed and not is_image
            time_first = source.transposed and is_image and len(batch_shape) == 1
            shape = (*batch_shape, *signal_shape)
            self.stored_shape = (*signal_shape, *batch_shape) if columns or time_first else shape
            self.appenders[path] = self.enter_context(
                io.writing(
                    path,
                    shape,
                    values.dtype,
                    rate=self.rate,
                    columns=columns,
                    time_first=time_first,
                )
            )
        self.appenders[path](values)
