"""Warnings that point at the caller's line."""

import warnings
from pathlib import Path

from pycsx._core.native import TORCH_DIRECTORY

_LIBRARY_DIRECTORIES = (f"{Path(__file__).parents[1]}/", f"{TORCH_DIRECTORY}/")


class CountedWarning(UserWarning):
    """A warning whose `count` is the number of items that it reports."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


def emit_warning(warning: Warning) -> None:
    """Attribute `warning` to the innermost frame that is outside pycsx and torch."""
    warnings.warn(warning, skip_file_prefixes=_LIBRARY_DIRECTORIES)
