"""The groups of a true signal's entries, each of which must reach the level of the intervals."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pycsx.uq.spatial_filters import compute_gradient_magnitude, find_spatial_axes

_ZERO_TOLERANCE = 1e-6  # relative to a signal's peak; it absorbs rounding in a change of basis
_AMPLITUDE_FRACTIONS = {"large": 0.15, "peaks": 0.03, "extremes": 0.01}
_EDGE_FRACTION = 0.1


class Coverage(tuple[float, float]):
    """The covered fraction of all entries and that of the non-zero ones, as a pair.

    Args:
        groups: The covered fraction of each group, with the keys "all" and "non-zero".

    Attributes:
        groups: The covered fraction of each group of the true signals; NaN for an empty group.
        worst_group: The name of the group with the lowest coverage.
        worst: The coverage of that group.
    """

    groups: dict[str, float]
    worst_group: str
    worst: float

    def __new__(cls, groups: dict[str, float]) -> Self:
        coverage = super().__new__(cls, (groups["all"], groups["non-zero"]))
        measured = [name for name, value in groups.items() if not math.isnan(value)]
        coverage.worst_group = min(measured, key=groups.__getitem__, default="all")
        coverage.groups, coverage.worst = groups, groups[coverage.worst_group]
        return coverage

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, float]]]:
        return type(self), (self.groups,)

    def __repr__(self) -> str:
        worst = f"worst={self.worst:.3f} in {self.worst_group!r}"
        return f"Coverage(all={self[0]:.3f}, non-zero={self[1]:.3f}, {worst})"


def find_groups(x: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
    """Return a mask `[B, N]` for each group of the signals `x` `[B, N]`. NaN is in no group.

    Amplitude is the distance from the signal's median. "small" is its lower half, and "large",
    "peaks" and "extremes" its top 15%, 3% and 1%. "edges" are the 10% of largest gradient.
    """
    is_known = ~x.isnan()
    counts = is_known.sum(dim=1, keepdim=True)
    median = _compute_median(sort_values(x.real), counts)
    if x.is_complex():
        median = torch.complex(median, _compute_median(sort_values(x.imag), counts))
    amplitude = (x - median).abs()
    ascending = sort_values(amplitude)
    tolerance = _ZERO_TOLERANCE * x.abs().nan_to_num(0).amax(dim=1, keepdim=True)
    groups = {
        "all": is_known,
        "non-zero": find_nonzero_entries(x),
        "small": amplitude <= _compute_median(ascending, counts).maximum(tolerance),
    }
    for name, fraction in _AMPLITUDE_FRACTIONS.items():
        groups[name] = _select_largest(amplitude, ascending, counts, fraction, tolerance)
    if axes := find_spatial_axes(shape):
        gradient = compute_gradient_magnitude(x.reshape(len(x), *shape), axes).flatten(1)
        ascending, counts = sort_values(gradient), (~gradient.isnan()).sum(dim=1, keepdim=True)
        groups["edges"] = _select_largest(gradient, ascending, counts, _EDGE_FRACTION, tolerance)
    return groups


def find_nonzero_entries(x: Tensor) -> Tensor:
    """Return a mask of the entries of `x` `[B, N]` that exceed 1e-6 of their signal's peak."""
    magnitudes = x.abs().nan_to_num(0)
    return magnitudes > _ZERO_TOLERANCE * magnitudes.amax(dim=1, keepdim=True)


def sort_values(values: Tensor) -> Tensor:
    """Sort the last axis, with NaN last. NumPy's SIMD sort is 15 times as fast as torch's."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy(force=True)))
    return values.sort().values


def _compute_median(ascending: Tensor, counts: Tensor) -> Tensor:
    """Return the lower median `[B, 1]` of the first `counts` values of each row."""
    return ascending.gather(1, (counts - 1).clamp_min(0) // 2)


def _select_largest(
    values: Tensor, ascending: Tensor, counts: Tensor, fraction: float, tolerance: Tensor
) -> Tensor:
    """Select `fraction` of each row's known values, with ties, but none up to `tolerance`."""
    indices = counts - (fraction * counts.double()).ceil().long()
    return (values >= ascending.gather(1, indices)) & (values > tolerance)
