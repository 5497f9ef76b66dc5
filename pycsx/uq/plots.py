"""Plots of intervals. They need matplotlib: `pip install "pycsx[plots]"`."""

from collections.abc import Sequence

import numpy as np
import scipy
import torch

from pycsx._core.arguments import Array, ArrayT, NumPyArray, as_floating, as_tensor
from pycsx._core.figures import Axes
from pycsx.uq.groups import Coverage, find_groups
from pycsx.uq.intervals import Intervals

_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.975, 0.99)
_MAX_POINTS = 1000


def plot_band(
    intervals: Intervals[ArrayT], x: Array | None = None, signal: int = 0, ax: Axes | None = None
) -> Axes:
    """Plot one signal with its confidence band.

    A complex signal is drawn in magnitude, and an image row by row. An infinite band is clipped.

    Args:
        intervals: The intervals of a batch.
        x: The true signals of the whole batch. Entries outside the band are marked.
        signal: The index of the signal in the flattened batch.
        ax: The matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        IndexError: If `signal` is out of range.
    """
    center, radius = (_flatten(intervals, part) for part in (intervals.center, intervals.radius))
    if not -len(center) <= signal < len(center):
        raise IndexError(f"signal must be below the batch size {len(center)}, got {signal}")
    is_complex, ax = np.iscomplexobj(center), _get_axes(ax)
    to_real = np.abs if is_complex else np.real
    center, radius = to_real(center[signal]), radius[signal]
    indices = np.arange(len(center))
    ax.plot(indices, center, linewidth=0.8, label="center")
    if x is not None:
        covered = _flatten(intervals, intervals.covers(x))[signal]
        truth = to_real(_flatten(intervals, x)[signal])
        ax.plot(indices[covered], truth[covered], "k.", markersize=3, label="truth")
        ax.plot(indices[~covered], truth[~covered], "x", color="C3", label="missed")
    finite = np.where(np.isfinite(radius), radius, 0)
    ax.update_datalim(np.c_[np.r_[indices, indices], np.r_[center - finite, center + finite]])
    ax.autoscale_view()
    bottom, top = ax.set_ylim(0 if is_complex else ax.get_ylim()[0], ax.get_ylim()[1])
    band = np.clip([center - radius, center + radius], bottom, top)
    label = f"{100 * intervals.level:g}% band"
    ax.fill_between(indices, band[0], band[1], color="C0", alpha=0.25, linewidth=0, label=label)
    return _add_labels(ax, "entry", "magnitude" if is_complex else "value")


def plot_coverage(
    intervals: Intervals[ArrayT],
    x: Array,
    levels: Array | Sequence[float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the covered fraction of the true signals against the nominal level.

    The curves are those of all entries, of the non-zero ones, and of the worst group at each level.

    Args:
        intervals: The intervals of a batch.
        x: The true signals.
        levels: The nominal levels. The default is 0.5 to 0.99, as far as a calibration supports.
        ax: The matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `x` has the wrong shape, or a level is not supported.
    """
    if levels is None:
        levels = [level for level in _LEVELS if intervals.supports(level)]
    nominal = [float(level) for level in levels]
    ax, covered = _get_axes(ax), np.empty((len(nominal), 3))
    for row, level in zip(covered, nominal, strict=True):
        coverage: Coverage = intervals.at(level).coverage(x)
        row[:] = *coverage, coverage.worst
    ax.plot(nominal, nominal, "k--", linewidth=0.8, label="nominal")
    ax.plot(nominal, covered[:, 0], "o-", markersize=4, label="all entries")
    ax.plot(nominal, covered[:, 1], "s-", markersize=4, label="non-zero entries")
    ax.plot(nominal, covered[:, 2], "v-", markersize=4, label="worst group")
    return _add_labels(ax, "level", "coverage")


def plot_qq(intervals: Intervals[ArrayT], x: Array, ax: Axes | None = None) -> Axes:
    """Plot the quantiles of the standardized errors against those of the normal distribution.

    The series are the zero entries, the non-zero ones, and the group with the lowest coverage.

    Args:
        intervals: The intervals of a batch. A complex error counts as its two parts.
        x: The true signals.
        ax: The matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `x` has the wrong shape.
    """
    errors, ax = _flatten(intervals, intervals.standardised_errors(x)), _get_axes(ax)
    signal_shape = intervals.center.shape[intervals.flagged.ndim :] or (1,)
    masks = find_groups(as_floating(torch.from_numpy(_flatten(intervals, x))), signal_shape)
    groups = {"zero entries": ~masks["non-zero"], "non-zero entries": masks["non-zero"]}
    if (worst := intervals.coverage(x).worst_group) not in ("all", "non-zero"):
        groups[f"worst group: {worst}"] = masks[worst]
    is_finite = np.isfinite(_flatten(intervals, intervals.radius)) & np.isfinite(errors)
    for label, group in groups.items():
        values = errors[group.numpy() & is_finite]
        if np.iscomplexobj(values):
            values = np.sqrt(2) * np.r_[values.real, values.imag]
        if count := min(len(values), _MAX_POINTS):
            probabilities = (np.arange(count) + 0.5) / count
            quantiles = np.quantile(values, probabilities, method="hazen")
            ax.plot(scipy.special.ndtri(probabilities), quantiles, ".", markersize=3, label=label)
    ax.axline((0, 0), slope=1, color="k", linestyle="--", linewidth=0.8, label="normal")
    return _add_labels(ax, "normal quantile", "standardized error")


def _flatten(intervals: Intervals[ArrayT], values: Array) -> NumPyArray:
    signal_count = as_tensor(intervals.flagged, "flagged").numel()
    return as_tensor(values, "x").numpy(force=True).reshape(signal_count, -1)


def _get_axes(ax: Axes | None) -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _add_labels(ax: Axes, x_label: str, y_label: str) -> Axes:
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.legend(fontsize="small")
    return ax
