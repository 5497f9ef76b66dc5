"""Argument checks that the pipelines share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pycsx._core.arguments import NumPyArray
from pycsx.io.reading import get_format_title

type ProgressCallback = Callable[[float], None]  # receives each increment, as a fraction of the job

_IMAGE_FORMATS = "PNG", "JPEG", "TIFF"


def ignore_progress(fraction: float) -> None:
    """The default `ProgressCallback`."""


def select_given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are neither None nor False, which stand for an omitted option."""
    return {k: v for k, v in arguments.items() if v is not None and v is not False}


def require_exactly_one(**arguments: object) -> None:
    given = [f"`{name}`" for name, value in arguments.items() if value is not None]
    if len(given) != 1:
        names = ", ".join(f"`{name}`" for name in arguments)
        raise ValueError(f"give one of {names}; got {' and '.join(given) or 'none'}")


def require_if_given(condition: object, requirement: str, /, **arguments: object) -> None:
    """Raise if any of `arguments` is given although `condition` is false: it would be ignored."""
    if not condition and (names := list(select_given(arguments))):
        raise ValueError(f"`{names[0]}` needs {requirement}")


def count_non_finite(values: NumPyArray) -> int:
    return values.size - int(np.count_nonzero(np.isfinite(values)))


def is_image_file(spec: Path) -> bool:
    """Return whether the name of `spec` is that of a PNG, JPEG or TIFF file."""
    return get_format_title(spec) in _IMAGE_FORMATS


def check_image_rows(spec: Path, columns: bool | None) -> None:
    """Refuse to give an image to a 1-D model, unless `columns` says that it holds signals."""
    if columns is None and is_image_file(spec):
        raise ValueError(
            f"{spec}: expected signals for a 1-D model, got an image; use a model that was trained "
            "on image files with the default `method`, or pass `columns=False` if each row is a "
            "signal"
        )


@contextlib.contextmanager
def prefix_errors_with_path(path: Path | str) -> Iterator[None]:
    """Name the file in errors about the array that was read from it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if str(error).startswith(f"{path}:"):
            raise
        raise ValueError(f"{path}: {error}") from error
