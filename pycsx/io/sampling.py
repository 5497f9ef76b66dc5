"""Parse time stamps, and place their samples on a uniform grid."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Sequence

import numpy as np

from pycsx.io.data import Data, Values
from pycsx.io.limits import FileError, exceeds_size_limit

_SECONDS_PER_DAY = 86400
_TIME_UNITS = {  # patterns, by their duration in seconds
    1e-9: "n(ano)?s(ec(ond)?s?)?",
    1e-6: "(u|\xb5|micro)s(ec(ond)?s?)?",
    1e-3: "m(illi)?s(ec(ond)?s?)?",
    1: "s(ec(ond)?s?)?|utc|.*:.*",
    60: "min(ute)?s?",
    3600: "h|hrs?|hours?",
    86400: "d|days?",
}
_CLOCK = re.compile(r"(?i)\b(\d+:\d\d(?::\d\d|(?=\.))(?:\.\d+)?|(?<=\d )\d+:\d\d)\s?([ap]m)?\W*$")
_GAP_COST = 0.1  # in sampling periods of fit error: a gap must explain more than rounding does
_MAX_GAP_FRACTION = 0.1  # of the intervals, for times with jitter or drift


def parse_clock(cell: str) -> float | None:
    """Return ISO 8601 time, a final `h:mm:ss` or `m:ss.f`, or a date's `h:mm`, in seconds."""
    with contextlib.suppress(ValueError):
        moment = datetime.datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    if not (match := _CLOCK.search(cell.replace(",", "."))):
        return None
    parts = (match[1] if "." in match[1] else f"{match[1]}:0").split(":")[:3]
    seconds = sum(float(part) * 60.0**power for power, part in enumerate(parts[::-1]))
    return seconds % 43200 + 43200 * (match[2].lower() == "pm") if match[2] else seconds


def parse_time_unit(unit: str | None, start: float) -> float | None:
    """Return the duration of `unit` in seconds, or None if it is unknown.

    Times without a unit are seconds, unless the first time, `start`, suggests another unit.
    """
    if not unit:
        # Spreadsheets count days since 1900, and Unix time is often in ms, us or ns.
        return None if 29_000 < start < 55_000 or start > 1e11 else 1
    matches = (key for key, pattern in _TIME_UNITS.items() if re.fullmatch(pattern, unit, re.I))
    return next(matches, None)


def insert_gaps(data: Data, clocks: Sequence[tuple[Values, float | None]], file_size: int) -> Data:
    """Derive the rate from time columns, and insert a row of NaN for each dropped sample.

    Args:
        data: Samples of shape `[rows, ...]`.
        clocks: Each time column, of shape `[rows]`, with its unit in seconds if that is known.
        file_size: Size of the source file in bytes, which limits the size of the gaps.

    Returns:
        The samples with `rate` or, if the times are irregular, unchanged with `mean_rate`.
    """
    (times, unit), *others = clocks
    if not all(np.array_equal(times, other, equal_nan=True) for other, _ in others):
        raise FileError("its time columns differ; select a column by adding :NAME to the file name")
    if not np.isfinite(times).all():
        raise FileError(f"data row {np.isfinite(times).argmin() + 1} has no time; fix or delete it")
    times, data = times * (unit or 1), dataclasses.replace(data, time_axis=0)
    if times.max() < _SECONDS_PER_DAY:  # a time of day restarts at midnight
        is_midnight = np.diff(times, prepend=times[0]) < -0.9 * _SECONDS_PER_DAY
        times = times + _SECONDS_PER_DAY * is_midnight.cumsum()
    if (grid := _fit_grid(times)) is None:
        intervals = np.diff(times)
        intervals = intervals[intervals >= 0]  # a clock can restart
        mean_rate = float(1 / intervals.mean()) if unit and intervals.any() else None
        return dataclasses.replace(data, mean_rate=mean_rate)
    indices, rate = grid
    if (length := indices[-1] + 1) > len(data):
        if exceeds_size_limit(file_size, length * data[:1].nbytes):
            raise FileError(
                f"its time column jumps after data row {np.diff(indices).argmax() + 1}, which "
                f"makes {length:,.0f} samples of {len(data):,} rows; split the file there"
            )
        values = np.full((int(length), *data.shape[1:]), np.nan, data.dtype)
        values[indices.astype(np.intp)] = data.values
        data = dataclasses.replace(data, shape=values.shape, fetch=lambda box: values[box])
    return dataclasses.replace(data, rate=rate if unit else None)


def _fit_grid(times: Values) -> tuple[Values, float] | None:
    """Assign each time to a sample of a uniform grid that may have dropouts.

    Args:
        times: Finite times of shape `[rows]`, possibly rounded or with jitter.

    Returns:
        The sample index of each row, as floats, and the rate in samples per time unit.
        None if the times decrease or fit no uniform grid.
    """
    intervals, elapsed = np.diff(times), times - times[0]
    if not intervals.any() or intervals.min() < 0:
        return None
    tick = np.quantile(intervals[intervals > 0], 0.5, method="lower")
    fits, gap_count = [], -1
    # Rounded times can have regular intervals of two ticks, so try several gap thresholds.
    for threshold in (np.inf, 2.5, 1.5):
        is_gap = intervals > threshold * tick
        if gap_count != (gap_count := int(np.count_nonzero(is_gap))):
            indices, period, error = _fit_period(elapsed, intervals, is_gap)
        is_rounded = error < (0.55 if intervals.all() else 1) * intervals[intervals > 0].min()
        is_drifting = threshold == 1.5 and intervals.min() > 0.5 * tick
        has_jitter = (error < 0.45 * period or is_drifting) and is_gap.mean() <= _MAX_GAP_FRACTION
        if is_rounded or has_jitter:
            fits.append((error / period + _GAP_COST * gap_count, error, period, indices))
    if not fits:
        return None
    _, error, period, indices = min(fits, key=lambda fit: fit[0])
    # Return the rate with the fewest digits that fits: 360, not 360.036.
    tolerance = 3 * error + 4 * np.spacing(np.abs(times).max())
    rates = [float(f"{1 / period:.{digits}g}") for digits in range(1, 18)]
    fitting = (rate for rate in rates if np.ptp(elapsed - indices / rate) <= tolerance)
    return indices, next(fitting, rates[-1])


def _fit_period(elapsed: Values, intervals: Values, is_gap: Values) -> tuple[Values, float, float]:
    """Return the sample indices, their least-squares period, and the largest error in time."""
    steps = np.where(is_gap, np.rint(intervals / intervals[~is_gap].mean()), 1)
    indices = np.cumulative_sum(steps, include_initial=True)
    centered = indices - indices.mean()
    period = (centered * elapsed).sum() / (centered * centered).sum()
    return indices, period, np.ptp(elapsed - indices * period) / 2
