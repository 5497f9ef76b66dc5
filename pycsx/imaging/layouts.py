"""The orders in which single-pixel cameras store patterns and number Hadamard rows."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx import ops
from pycsx._core.arguments import as_shape, fill_masked

type Indices = npt.NDArray[np.int_]

ORDERINGS = ("natural", "sequency", "walsh-2d", "zigzag", "cake-cutting")


def compute_pixel_indices(shape: tuple[int, ...], order: str) -> Indices:
    """Return, for each pixel in row-major order, its index in an image flattened in `order`."""
    if order not in ("C", "F"):
        raise ValueError(f"order must be C (row by row) or F (column by column), got {order!r}")
    indices = np.arange(math.prod(shape))
    return indices if order == "C" else indices.reshape(shape, order="F").ravel()


def as_pattern_matrix(
    patterns: Tensor, shape: Sequence[int] | None, order: str
) -> tuple[Tensor, tuple[int, ...]]:
    """Return `patterns` as `[m, N]` with pixels in row-major order, and the image's shape."""
    actual, image_shape = tuple(patterns.shape), None if shape is None else as_shape(shape)
    if len(actual) == 3:
        # Without `shape`, only square images show which axis counts the patterns.
        is_last, is_first = (
            sizes == image_shape if image_shape else sizes[0] == sizes[1]
            for sizes in (actual[:2], actual[1:])
        )
        if is_last != is_first:
            stack = patterns.movedim(-1, 0) if is_last else patterns
            return stack.flatten(1), tuple(stack.shape[1:])
        if is_last or not image_shape:
            remedy = "flatten them to a matrix" if is_last else "pass the image's `shape`"
            raise ValueError(
                f"patterns of shape {actual} could be [H, W, m] or [m, H, W]; {remedy}"
            )
    elif len(actual) == 2 and image_shape is None:
        raise ValueError(f"shape must be given for a matrix of patterns, of shape {actual}")
    elif len(actual) == 2 and image_shape and math.prod(image_shape) in actual:
        matrix = patterns if actual[1] == math.prod(image_shape) else patterns.mT
        indices = torch.from_numpy(compute_pixel_indices(image_shape, order))
        return matrix if order == "C" else matrix[:, indices], image_shape
    raise ValueError(f"patterns of shape {actual} do not fit images of shape {image_shape}")


def resolve_hadamard_rows(
    shape: tuple[int, ...], rows: int | npt.ArrayLike, ordering: str, order: str
) -> Indices:
    """Return the natural-order indices of `rows`, for images flattened row by row."""
    if ordering not in ORDERINGS:
        raise ValueError(f"ordering must be one of {', '.join(ORDERINGS)}, got {ordering!r}")
    if (pixel_count := math.prod(shape)).bit_count() != 1:
        raise ValueError(f"shape must have sizes that are powers of two, got {shape}")
    values = fill_masked(np.asanyarray(rows))
    values = np.arange(min(int(values), pixel_count + 1)) if values.ndim == 0 else values.ravel()
    if not (len(values) and np.isin(values, np.arange(pixel_count)).all()):
        raise ValueError(
            f"rows must be integers from 0 to {pixel_count - 1} for shape {shape}, got "
            f"{len(values)} up to {values.max(initial=0)}"
        )
    indices = values.astype(np.int64)
    if repeat_count := len(indices) - len(np.unique(indices)):
        raise ValueError(f"rows must be unique, got {repeat_count} repeats; average their readings")
    if ordering == "sequency":
        indices = _convert_sequency(indices, pixel_count)
    elif ordering != "natural":
        indices = _list_2d_patterns(shape if order == "C" else shape[::-1], ordering)[indices]
    # A pattern is an outer product of two rows, so transposing the image transposes its index.
    return compute_pixel_indices(shape, order).argsort()[indices]


def identify_hadamard_rows(signs: Tensor) -> Indices | None:
    """Return the natural-order indices if `signs` are distinct +-1 Hadamard rows, else None."""
    size = signs.shape[1]
    if size.bit_count() != 1 or not (signs.abs() == 1).all():
        return None
    # One wrong sign lowers a row's unnormalized peak by two.
    peaks, indices = ops.hadamard(signs).max(dim=1)
    is_exact = (peaks.double() * size**0.5 > size - 1).all()
    return indices.numpy(force=True) if is_exact and len(indices.unique()) == len(indices) else None


def _convert_sequency(sequencies: Indices, size: int) -> Indices:
    """Return the natural indices of rows with these sign change counts: reversed Gray codes."""
    bit_count, gray = size.bit_length() - 1, sequencies ^ (sequencies >> 1)
    return sum((((gray >> bit) & 1) << (bit_count - 1 - bit) for bit in range(bit_count)), 0 * gray)


def _list_2d_patterns(shape: tuple[int, ...], ordering: str) -> Indices:
    """Return the natural indices of all patterns, sorted by their sign changes along each axis."""
    if len(shape) != 2:
        raise ValueError(f"shape must be (height, width) for ordering {ordering!r}, got {shape}")
    vertical, horizontal = np.indices(shape).reshape(2, -1)
    diagonal = vertical + horizontal
    keys = {
        "walsh-2d": [vertical],
        "zigzag": [np.where(diagonal % 2, vertical, horizontal), diagonal],
        "cake-cutting": [(vertical + 1) * (horizontal + 1)],  # the number of connected regions
    }
    indices = _convert_sequency(vertical, shape[0]) * shape[1]
    return (indices + _convert_sequency(horizontal, shape[1]))[np.lexsort(keys[ordering])]
