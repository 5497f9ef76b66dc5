"""Training, validation and calibration splits."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx import uq
from pycsx._core.arguments import NumPyArray, validate_integer


class Split(NamedTuple):
    """Indices of the signals in each part."""

    training: Tensor
    validation: Tensor
    calibration: Tensor


def split_holdout(
    count: int, fraction: float, groups: npt.ArrayLike | None, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the indices kept, and about `fraction` of `count` held out. No group is in both."""
    labels = as_group_labels(count, groups)
    _, group_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if fraction == 0:
        return torch.arange(count), torch.arange(0)
    if len(sizes) < 2:
        items = "signals in x" if groups is None else "different groups"
        raise ValueError(f"validation needs at least 2 {items}, got {len(sizes)}; or set it to 0")
    # Oversized groups go last, so that one very large group stays in the training set.
    order = np.random.default_rng(seed).permutation(len(sizes))
    is_oversized = sizes[order] > max(float(sizes.min()), 2 * fraction * count)
    order = order[np.argsort(is_oversized, kind="stable")]
    group_count = 1 + np.abs(sizes[order].cumsum()[:-1] - fraction * count).argmin()
    is_held_out = np.isin(group_indices, order[:group_count])
    kept, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    return torch.from_numpy(kept), torch.from_numpy(held_out)


def split_dataset(
    count: int, validation: float, calibration: int | None, groups: npt.ArrayLike | None, seed: int
) -> Split:
    """Split `count` signals as `fit` describes.

    The calibration set does not depend on `seed`, so a second fit to the same data excludes it too.
    """
    labels = as_group_labels(count, groups)
    if calibration is None:
        calibration = min(500, max(100, count // 10), count // 4)
        if calibration < uq.signals_needed(0.95) or len(np.unique(labels)) < 3:
            calibration = 0
    elif validate_integer(calibration, "calibration", 0) >= count:
        raise ValueError(f"calibration must be under the {count} signals of x, got {calibration}")
    remaining, calibration_indices = split_holdout(count, calibration / count, groups, 0)
    kept, held_out = split_holdout(
        len(remaining), validation, None if groups is None else labels[remaining.numpy()], seed
    )
    return Split(remaining[kept], remaining[held_out], calibration_indices)


def as_group_labels(count: int, groups: npt.ArrayLike | None) -> NumPyArray:
    """Validate `groups`. Without it, each of the `count` signals is a group."""
    if groups is None:
        return np.arange(count)
    if np.ma.is_masked(groups):
        raise ValueError(f"groups must have no masked labels, got {np.ma.count_masked(groups)}")
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (count,):
        raise ValueError(
            f"groups must have shape ({count},), one label per signal, got {labels.shape}"
        )
    return labels
