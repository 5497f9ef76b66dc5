"""Selection by name and metadata, shared by the formats that hold several arrays."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pycsx.io.data import Data
from pycsx.io.limits import FileError

type Shapes = Mapping[str, tuple[int, ...] | None]  # None for a variable that is not numeric

RATE_NAMES = ("rate", "fs", "sampling_rate", "sample_rate", "samplerate", "srate")
_FIELDS = ("rate", "units", "channels", "time_axis")
_MAX_LISTED_NAMES = 12


def select_variable(name: str | None, shapes: Shapes) -> str:
    """Return `name`, or the only array in the group or struct `name`, or in the whole file."""
    if name is not None:
        prefixes = (f"{name}/", f"{name}.", f"{name}(")
        if children := {key: shape for key, shape in shapes.items() if key.startswith(prefixes)}:
            return name if shapes.get(name) is not None else select_variable(None, children)
        if name in shapes:
            return name
    numeric = {key: shape for key, shape in shapes.items() if shape is not None}
    arrays = [key for key, shape in numeric.items() if math.prod(shape) > 1] or list(numeric)
    if name is None and len(arrays) == 1:
        return arrays[0]
    listing = format_names(
        f"{key} {numeric.get(key, '(not an array)')}" for key in arrays or shapes
    )
    if name is not None:
        raise FileError(f"there is no variable {name}; it holds {listing}")
    if not arrays:
        raise FileError(f"expected an array of numbers, but it holds {listing}")
    raise FileError(f"it holds {listing}; select one by adding :NAME to the file name")


def find_name(name: str, names: Sequence[str], noun: str) -> int:
    """Return the index of `name`, which must occur once among the columns or leads `names`."""
    if name not in names:
        raise FileError(f"there is no {noun} {name}; it holds {format_names(names)}")
    if (count := names.count(name)) > 1:
        raise FileError(f"{count} {noun}s are named {name}; rename them, or omit :{name}")
    return names.index(name)


def format_names(names: Iterable[str]) -> str:
    """Join the first few of `names` for an error message."""
    names = list(names)
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if names[_MAX_LISTED_NAMES:] else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix or "nothing"


def read_metadata(
    names: Collection[str], load: Callable[[str], Any], ndim: int, variable: str = ""
) -> dict[str, Any]:
    """Return the attributes of `Data` that the variables or attributes `names` define.

    For the `variable` `s.x`, `s.x_rate` overrides `s.rate`, which overrides `rate`.
    """
    metadata: dict[str, Any] = {}
    for prefix in dict.fromkeys(["", re.sub(r"[^./]*$", "", variable), f"{variable}_"]):
        rates = set()
        for name in names:
            key = name.removeprefix(prefix).lower()
            if name == variable or not name.startswith(prefix) or key not in RATE_NAMES + _FIELDS:
                continue
            items = np.asarray(load(name)).ravel().tolist()
            if key in ("units", "channels"):
                texts = [
                    item.decode(errors="replace") if type(item) is bytes else item for item in items
                ]
                if texts and all(isinstance(text, str) for text in texts):
                    metadata[key] = tuple(text.strip() for text in texts)
            elif len(items) == 1 and isinstance(items[0], int | float):
                if key in RATE_NAMES and 0 < items[0] < math.inf:
                    rates.add(float(items[0]))
                elif key == "time_axis" and items[0] in range(ndim):
                    metadata[key] = int(items[0])
        if rates:  # rates that contradict each other leave it unknown
            metadata["rate"] = rates.pop() if len(rates) == 1 else None
    return metadata


def get_metadata(data: Data, name: str = "", existing: Collection[str] = ()) -> dict[str, Any]:
    """Return the metadata to store with the variable `name`, next to the `existing` variables."""
    metadata = {key: value for key in _FIELDS if (value := getattr(data, key)) is not None}
    if {"time_axis", f"{name}_time_axis"} & set(existing):
        metadata.setdefault("time_axis", data.ndim - 1)  # the stored one describes other values
    return {f"{name}_{key}" if existing else key: value for key, value in metadata.items()}


def list_names_and_units(data: Data) -> list[tuple[str, str]]:
    """Return the name and unit of each channel of `[time, channels]` data, with defaults."""
    count, units = math.prod(data.shape[1:]), data.units or ("",)
    names = data.channels or [f"channel {index + 1}" for index in range(count)]
    if len(names) != count or len(units) not in (1, count):
        raise FileError(
            f"channels and units must have {count} entries, got {len(names)} and {len(units)}"
        )
    return list(zip(names, units * (count // len(units)), strict=True))


def wrap_sparse_matrix(matrix: Any, **metadata: Any) -> Data:
    """Wrap a SciPy sparse array after validating its indices, which SciPy trusts."""
    if matrix.format in ("csr", "csc", "bsr"):
        matrix.check_format(full_check=True)
        # check_format skips this test if the last pointer is 0.
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("its index pointers decrease")
    if max(matrix.shape) > max(1 << 24, 100 * matrix.nnz):
        raise FileError(f"its header declares shape {matrix.shape} for {matrix.nnz} entries")
    matrix = matrix.tocsr() if matrix.ndim < 3 else matrix
    return Data(
        matrix.shape, matrix.dtype, lambda box: matrix[box].toarray(), sparse=matrix, **metadata
    )
