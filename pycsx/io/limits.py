"""Size limits for untrusted files, and the errors that report a bad file."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

# Pairs of a size in bytes and a compression ratio; a file may exceed one of them but not both.
# The first pair detects false headers, since deflate cannot exceed a ratio of 1032. The second
# detects decompression bombs.
_DECODED_SIZE_LIMITS = ((1 << 26, 1100), (1 << 31, 100))
# C0 and C1 controls, line separators, bidirectional overrides and lone surrogates.
_CONTROL_CHARACTER = re.compile(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with each character that a terminal interprets as its Python escape."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class FileError(ValueError):
    """A file cannot be read or written. The message names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


@contextlib.contextmanager
def wrap_file_errors(source: str, format_title: str) -> Iterator[None]:
    """Convert any exception of a format's library to a `FileError` that starts with `source`."""
    try:
        yield
    except FileError as error:
        has_prefix = str(error).startswith(f"{escape_control_characters(source)}: ")
        raise error if has_prefix else FileError(f"{source}: {error}") from None
    except ImportError, PermissionError:
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise FileError(
            f"{source}: expected a valid {format_title} file, got one that is truncated, damaged "
            f"or in another format ({detail})"
        ) from error


def exceeds_size_limit(file_size: int, decoded_size: float) -> bool:
    """Return whether `decoded_size` bytes are too many for a file of `file_size` bytes."""
    return any(decoded_size > max(size, ratio * file_size) for size, ratio in _DECODED_SIZE_LIMITS)


def check_decoded_size(file_size: int, decoded_size: int) -> None:
    """Raise `FileError` if a header declares more bytes than the size limits allow."""
    if exceeds_size_limit(file_size, decoded_size):
        raise FileError(
            f"its header declares {decoded_size:,} bytes in a file of {file_size:,}; "
            "if that is correct, save it uncompressed"
        )


def check_memory(source: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Raise `FileError` if an array of `shape` and `dtype` exceeds the physical memory."""
    memory_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (size := math.prod(shape) * dtype.itemsize) > memory_size:
        raise FileError(f"{source}: {size:,} bytes for shape {tuple(shape)} do not fit in memory")


def check_dtype(dtype: np.dtype[Any], allow_text: bool = False) -> None:
    """Raise `FileError` unless `dtype` is numeric or, with `allow_text`, a string type."""
    if dtype.kind not in ("biufcSU" if allow_text else "biufc"):
        raise FileError(f"expected numbers, got dtype {dtype}")
