"""Single-pixel cameras: from patterns and readings to a well-conditioned problem.

Patterns of 0 and 1 all collect half the scene's light, and a detector adds its dark offset to every
reading. Both change only the mean of the readings. A Householder reflection isolates that mean, to
be dropped or scaled down; the rest is the problem that patterns of +-1 would give.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx._core.arguments import Array, ArrayT, as_floating, as_shape, as_tensor, match_array_type
from pycsx.imaging.layouts import (
    Indices,
    as_pattern_matrix,
    identify_hadamard_rows,
    resolve_hadamard_rows,
)
from pycsx.sensing import Hadamard, Matrix, Operator
from pycsx.sensing.cameras import Permutation, ReflectedPatterns, reflect_mean, scale_mean
from pycsx.solvers.linear import to_double

KINDS = ("signed", "binary", "pairs")
_INTERLEAVED = np.s_[0::2], np.s_[1::2]
_MIN_MEAN_RESPONSE = 0.1  # to a constant scene, relative to the energy of random patterns'


@dataclasses.dataclass(frozen=True)
class Camera:
    """A single-pixel camera, for any solver: `pycsx.lasso(camera.A, camera.prepare(readings))`.

    Attributes:
        A: The operator from an image to the prepared readings.
        readings: The number of readings per image.
        mix: The function that `prepare` applies, on tensors.
        summary: The kind of the patterns, and how the dark offset is treated.
        gain: The factor between `A` and the patterns as +-1. Multiply a `lam` that refers to those
            patterns by its square.
    """

    A: Operator
    readings: int
    mix: Callable[[Tensor], Tensor] = dataclasses.field(repr=False)
    summary: str = ""
    gain: float = 1

    def prepare(self, y: ArrayT) -> ArrayT:
        """Convert the detector's readings to measurements of `A`.

        Args:
            y: Readings `[..., readings]`.

        Returns:
            Measurements `[..., A.shape[0]]`, in the array type of `y`.

        Raises:
            ValueError: If `y` has another number of readings.
        """
        values = as_floating(as_tensor(y, "y"))
        if values.shape[-1:] != (self.readings,):
            raise ValueError(
                f"y must have shape (..., {self.readings}) to match {self.readings} patterns of "
                f"shape {self.A.signal_shape}, got {tuple(values.shape)}"
            )
        return match_array_type(y, self.mix(values))


def single_pixel(
    patterns: Array,
    shape: Sequence[int] | None = None,
    order: str = "C",
    dark: float | None = None,
) -> Camera:
    """Build a camera from its patterns.

    Values of 0 and 1, complementary pairs (interleaved, or in two halves) and Hadamard rows are
    detected.

    Args:
        patterns: A matrix `[m, N]` or `[N, m]`, or a stack `[H, W, m]` or `[m, H, W]`.
        shape: The image's `(H, W)`. It is optional for a stack of square patterns.
        order: "F" if a matrix holds the pixels column by column, as MATLAB flattens them.
        dark: The detector's offset. None removes any offset.

    Returns:
        The camera.

    Raises:
        ValueError: If `patterns` does not fit `shape`, is ambiguous, or is not finite.
    """
    matrix, shape = as_pattern_matrix(as_tensor(patterns, "patterns"), shape, order)
    # Small integers are exact in single precision, and solvers use the precision of the readings.
    matrix = as_floating(matrix) if matrix.is_floating_point() else matrix.float()
    count, half = len(matrix), len(matrix) // 2
    if count < 2 or not matrix.isfinite().all():
        raise ValueError(f"patterns must be two or more and finite, got {count} of shape {shape}")
    low, high = matrix.aminmax()
    for pair in (_INTERLEAVED, (np.s_[:half], np.s_[half:])):
        if count % 2 == 0 and (matrix[pair[0]] + matrix[pair[1]] == low + high).all():
            signed = matrix[pair[0]] - matrix[pair[1]]
            if (rows := identify_hadamard_rows(signed)) is not None:
                return _build_hadamard_pairs(shape, rows, pair, dark)
            if not (measures_mean := _measures_mean(signed)):
                signed = torch.cat([signed, 2 * matrix.mean(dim=0, keepdim=True)])
            subtract = _PairDifferences(pair[0], pair[1], None if measures_mean else dark or 0.0)
            return Camera(Matrix(signed, shape), count, subtract, f"{half} complementary pairs")

    is_unsigned = bool(low >= 0)
    if (rows := identify_hadamard_rows(2 * matrix - 1 if is_unsigned else matrix)) is not None:
        return hadamard_camera(shape, rows, "binary" if is_unsigned else "signed", dark=dark)
    if dark is not None and not is_unsigned:
        return Camera(Matrix(matrix, shape), count, _MeanReflection(dark, 1, 1, reflect=False))
    columns = reflect_mean(matrix.mT.double()) * (1 + is_unsigned)  # [N, m]
    mean, others = columns[:, 0], columns[:, 1:]
    weight = float(others.norm() / math.sqrt(count - 1) / mean.norm()) if is_unsigned else 1
    drops_mean = dark is None and _measures_mean(others.mT)
    mix = _MeanReflection(dark or 0.0, 1 + is_unsigned, None if drops_mean else weight)
    A = Matrix(scale_mean(columns, mix.mean_weight).mT.to(matrix.dtype).contiguous(), shape)
    return Camera(A, count, mix, _format_summary(f"from {low:g} to {high:g}", dark, mix))


def hadamard_camera(
    shape: Sequence[int],
    rows: int | npt.ArrayLike,
    kind: str = "signed",
    ordering: str = "natural",
    order: str = "C",
    dark: float | None = None,
) -> Camera:
    """Build a camera that displays rows of the Hadamard matrix, without forming that matrix.

    Args:
        shape: The image's `(H, W)`, each a power of two.
        rows: The indices of the rows from 0, in the order displayed, or a count of the first ones.
        kind: "signed" for +-1, "binary" for 0 and 1, or "pairs" if each binary pattern is followed
            by its complement.
        ordering: How rows are numbered: "natural" as in `scipy.linalg.hadamard(H * W)`, or
            "sequency" by the sign changes of the flat row. The others sort by a pattern's `i`
            vertical and `j` horizontal sign changes: "walsh-2d" by `i * W + j`, "zigzag" as JPEG
            does, and "cake-cutting" by `(i + 1) * (j + 1)` and then by `i`.
        order: "F" if rows are reshaped to images column by column, which transposes the patterns.
        dark: The detector's offset. None removes any offset.

    Returns:
        The camera.

    Raises:
        ValueError: If an option is unknown, or `rows` has a repeat or an index out of range.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")
    indices = resolve_hadamard_rows(shape := as_shape(shape), rows, ordering, order)
    if kind == "pairs":
        return _build_hadamard_pairs(shape, indices, _INTERLEAVED, dark)
    A = _build_hadamard_operator(shape, indices)
    count = len(indices)
    gain = math.prod(shape) ** -0.5
    is_unsigned, drops_mean = kind == "binary", dark is None and 0 in indices and count > 1
    if drops_mean or is_unsigned:
        weight = None if drops_mean else count**-0.5
        mix = _MeanReflection(dark or 0.0, gain * (1 + is_unsigned), weight)
        A = ReflectedPatterns(A, weight)
    else:
        mix = _MeanReflection(dark or 0.0, gain, 1, reflect=False)
    return Camera(A, count, mix, _format_summary(f"({kind} Hadamard)", dark, mix), gain)


@dataclasses.dataclass(frozen=True)
class _PairDifferences:
    """Subtracts complementary readings. With `dark`, it appends their mean sum less the offset."""

    positive: slice
    negative: slice
    dark: float | None
    gain: float = 1

    def __call__(self, y: Tensor) -> Tensor:
        parts = [y[..., self.positive] - y[..., self.negative]]
        if self.dark is not None:
            parts.append(2 * (y.mean(dim=-1, keepdim=True) - self.dark))
        return torch.cat(parts, dim=-1) * self.gain


@dataclasses.dataclass(frozen=True)
class _MeanReflection:
    """Subtracts `dark` from the readings, and scales or drops their mean."""

    dark: float
    gain: float
    mean_weight: float | None  # None drops the mean
    reflect: bool = True

    def __call__(self, y: Tensor) -> Tensor:
        # The mean can be thousands of times the rest, which single precision would round away.
        values = (to_double(y) - self.dark) * self.gain
        if self.reflect:
            values = scale_mean(reflect_mean(values), self.mean_weight)
        return values.to(y.dtype)


def _measures_mean(patterns: Tensor) -> bool:
    """Return whether `patterns` `[m, N]` respond to a constant scene."""
    return bool(patterns.sum(dim=1).square().sum() >= _MIN_MEAN_RESPONSE * patterns.square().sum())


def _build_hadamard_pairs(
    shape: tuple[int, ...], rows: Indices, pair: tuple[slice, slice], dark: float | None
) -> Camera:
    gain, measures_mean = math.prod(shape) ** -0.5, 0 in rows
    mix = _PairDifferences(*pair, None if measures_mean else dark or 0.0, gain)
    A = _build_hadamard_operator(shape, rows if measures_mean else np.append(rows, 0))
    return Camera(A, 2 * len(rows), mix, f"{len(rows)} complementary Hadamard pairs", gain)


def _build_hadamard_operator(shape: tuple[int, ...], rows: Indices) -> Operator:
    """Return these rows of the orthonormal Hadamard matrix, in this order."""
    mask = np.isin(np.arange(math.prod(shape)), rows).reshape(shape)
    return Permutation(rows.argsort().argsort()) @ Hadamard(mask)


def _format_summary(values: str, dark: float | None, mix: _MeanReflection) -> str:
    if mix.mean_weight is None:
        return f"patterns {values}, any dark offset removed"
    reason = " (these patterns cannot tell it from the scene's mean)" if dark is None else ""
    return f"patterns {values}, dark offset taken as {mix.dark:g}{reason}"
