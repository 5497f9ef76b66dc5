"""Write an array in any supported format, whole or in chunks."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import numpy.typing as npt

from pycsx._core.files import PathLike, atomic_write, create_temporary_path
from pycsx._core.files import check_output as check_output_path
from pycsx.io.data import Data, Values, as_plain_array
from pycsx.io.formats import BY_SUFFIX, Target, npy
from pycsx.io.limits import FileError, check_dtype, wrap_file_errors
from pycsx.io.reading import list_input_files, split_spec


def check_output(spec: PathLike, *inputs: PathLike | None, exact: bool = False) -> None:
    """Validate an output before a long computation.

    Args:
        spec: The output, as for `write`.
        *inputs: Input files, which the output must not replace. None is ignored.
        exact: Whether to reject formats that round values (PNG, WFDB and BART).

    Raises:
        FileNotFoundError: If the output directory does not exist.
        ValueError: If the output is also an input, or is not a regular file.
        FileError: If the format cannot be written, or rounds values while `exact` is true.
    """
    path, _ = split_spec(spec)
    input_paths = list_input_files(*inputs)
    suffix = (file_format := BY_SUFFIX.get(path.suffix.lower())) and file_format.companion_suffix
    for output in (path, path.with_suffix(suffix)) if suffix else (path,):
        check_output_path(output, *input_paths)
    if not (target := _resolve_target(spec)).format.is_exact and exact:
        raise FileError(
            f"cannot write {path}: {target.format.title} rounds values that must be stored "
            "exactly; use .npy, .mat or .h5"
        )


def write(
    spec: PathLike,
    array: npt.ArrayLike,
    *,
    columns: bool = False,
    rate: float | None = None,
    units: Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
) -> str | None:
    """Write an array atomically: after a failure, an existing file is unchanged.

    Args:
        spec: A path, whose suffix determines the format. `path:name` adds or replaces one
            variable of a .mat, .npz or HDF5 file and keeps the others.
        array: Signals of shape `[..., N]`, or an image. Masked entries become NaN.
        columns: Whether to store the last axis first. WAV files, WFDB records and tables with
            `rate` or `channels` always do.
        rate: Sampling rate in Hz. WAV and WFDB require it.
        units: Unit of each channel, or one unit for all.
        channels: Name of each channel.

    Returns:
        A note for the user if the format rounded or rescaled the values, otherwise None.

    Raises:
        FileError: If the format cannot hold the array.
        OSError: If the file cannot be written.
    """
    target = _resolve_target(spec)
    data = array if isinstance(array, Data) else Data.of(np.atleast_1d(as_plain_array(array)))
    data = _prepare_data(target, data, columns, rate, units, channels)
    module = target.format.module
    if target.format.companion_suffix:
        return cast(str | None, module.write_record(target.path, data))
    with atomic_write(target.path) as file:
        return cast(str | None, module.write_array(file, target, data))


@dataclasses.dataclass
class Appender:
    """The callable that `writing` yields. Call it with each chunk.

    Attributes:
        count: Number of values written so far.
        note: The return value of `write`, once the file is complete.
    """

    write_chunk: Callable[[Values], object]
    dtype: np.dtype[Any]
    count: int = 0
    note: str | None = None

    def __call__(self, block: npt.ArrayLike) -> None:
        if self.dtype.kind not in "fc" and np.ma.is_masked(block):
            raise FileError(f"masked values need a floating-point dtype, got {self.dtype}")
        values = np.ascontiguousarray(as_plain_array(block), self.dtype)
        self.write_chunk(values)
        self.count += values.size


@contextlib.contextmanager
def writing(
    spec: PathLike,
    shape: Sequence[int],
    dtype: npt.DTypeLike,
    *,
    time_first: bool = False,
    columns: bool = False,
    rate: float | None = None,
    units: Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
) -> Iterator[Appender]:
    """Write an array of any size atomically, in chunks along its first axis.

    Args:
        spec: The output, as for `write`.
        shape: Shape of the whole array.
        dtype: NumPy dtype to which the chunks are converted.
        time_first: Whether `shape` and the chunks are `[time, channels]`. The file is then that
            of their transpose.
        columns: As for `write`.
        rate: As for `write`.
        units: As for `write`.
        channels: As for `write`.

    Yields:
        A function to call with each chunk, in order.

    Raises:
        FileError: If the format cannot hold the array, or the chunks do not fill `shape`.
        OSError: If the file cannot be written.
    """
    target, shape, dtype = _resolve_target(spec), tuple(shape), np.dtype(dtype)
    is_direct = target.format.title == ".npy" and (len(shape) < 3 or not (time_first or columns))

    def move_time_last(data: Data) -> Data:
        return data.moved(0, -1) if time_first else data

    placeholder = Data.of(np.broadcast_to(np.zeros((), dtype), shape))
    _prepare_data(target, move_time_last(placeholder), columns, rate, units, channels)
    with atomic_write(target.path) if is_direct else _open_spool_file(target.path) as file:
        npy.write_header(file, shape, dtype, transposed=is_direct and time_first != columns)
        yield (append := Appender(lambda values: file.write(values.data), dtype))
        if append.count != placeholder.size:
            raise FileError(
                f"cannot write {spec}: expected {placeholder.size} values, got {append.count}"
            )
        if not is_direct:
            file.flush()
            data = move_time_last(npy.read_array(Path(file.name), None))
            append.note = write(
                spec, data, columns=columns, rate=rate, units=units, channels=channels
            )


@contextlib.contextmanager
def _open_spool_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary .npy file in the output directory, since /tmp may be too small."""
    try:
        with create_temporary_path(path) as spool_path, spool_path.open("xb") as file:
            yield file
    except OSError as error:
        cause = str(error.strerror or error).removeprefix(prefix := f"cannot write {path}: ")
        raise OSError(error.errno, prefix + cause) from error


def _prepare_data(
    target: Target,
    data: Data,
    columns: bool,
    rate: float | None,
    units: Sequence[str] | None,
    channels: Sequence[str] | None,
) -> Data:
    """Return `data` with its metadata, in the file's axis order, if the format can hold it."""
    is_recording, title = rate is not None or channels is not None, target.format.title
    data = dataclasses.replace(
        data,
        rate=rate,
        units=None if units is None else (units,) if isinstance(units, str) else tuple(units),
        channels=None if channels is None else tuple(channels),
        time_axis=data.ndim - 1 if is_recording or columns else None,
    )
    if columns or title in ("WAV", "WFDB") or (title == "table" and is_recording):
        data = data.moved(-1, 0)
    try:
        check_dtype(data.dtype)
        if rate is not None and not 0 < rate < math.inf:
            raise FileError(f"rate must be positive and finite, got {rate}")
        if hasattr(target.format.module, "check_array"):
            target.format.module.check_array(data)
    except FileError as error:
        raise FileError(f"cannot write {target.path}: {error}") from None
    return data


def _resolve_target(spec: PathLike) -> Target:
    path, name = split_spec(spec)
    if not ((file_format := BY_SUFFIX.get(path.suffix.lower())) and file_format.is_writable):
        suffixes = " ".join(suffix for suffix, entry in BY_SUFFIX.items() if entry.is_writable)
        raise FileError(f"cannot write {path}: expected a name that ends in one of {suffixes}")
    if name is not None and not file_format.has_variables:
        raise FileError(f"cannot write {path}: it holds one array; omit :{name}")
    is_update = name is not None and path.is_file() and path.stat().st_size > 0
    target = Target(path, file_format, name or "x", is_update)
    if hasattr(file_format.module, "check_target"):
        with wrap_file_errors(f"cannot write {os.fspath(spec)}", file_format.title):
            file_format.module.check_target(target)
    return target
