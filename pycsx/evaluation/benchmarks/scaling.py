"""Time and peak memory against signal length, batch size or threads."""

import dataclasses
import itertools
import math
import numbers
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pycsx._core.arguments import Device, validate_integer
from pycsx._core.devices import validate_device
from pycsx._core.figures import Figure, create_figure
from pycsx._core.seeding import use_seed
from pycsx.evaluation import presentation, timing
from pycsx.evaluation.benchmarks import workloads
from pycsx.evaluation.methods import Methods, label_methods, record_warnings, validate_ratios
from pycsx.models import Method

DEFAULT_METHODS = ("deepcodec", "deepinverse", "lasso", "amp")
_DEFAULT_LENGTHS, _DEFAULT_LENGTH = (256, 512, 1024, 2048, 4096), 512
_SAMPLING_SECONDS = 0.2
_MIN_FITTED_POINTS = 3
_AXIS_LABELS = {"length": "N", "batch_size": "batch size", "threads": "threads"}


@dataclasses.dataclass
class ScalingPoint:
    """The cost of one call of one method.

    Attributes:
        method: The method's label.
        length: The signal length N.
        batch_size: The number of signals in the call.
        threads: The number of CPU threads.
        seconds: The median duration of the call, or NaN if it has an `error`.
        peak_bytes: The peak size of the arrays that the call allocates, or NaN.
        warnings: The messages of the warnings that the call gave.
        error: Why the point was not measured, or None.
    """

    method: str
    length: int
    batch_size: int
    threads: int
    seconds: float = math.nan
    peak_bytes: float = math.nan
    warnings: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None


@dataclasses.dataclass(repr=False)
class Scaling(presentation.Report):
    """The result of `benchmark_scaling`. It prints as tables, and plots on logarithmic axes.

    An exponent is the slope of a line through the logarithms of the upper half of a method's
    points, and at least three, because fixed overhead flattens the lower ones. It is NaN for
    fewer than two points.

    Attributes:
        variable: The field of the points that varies: "length", "batch_size" or "threads".
        points: A point for each method and value.
        time_exponents: For each method, `p` in `seconds ~ variable ** p`.
        memory_exponents: The same for `peak_bytes`.
        hardware: The processor or GPU.
    """

    variable: str
    points: list[ScalingPoint]
    time_exponents: dict[str, float]
    memory_exponents: dict[str, float]
    hardware: str

    def __repr__(self) -> str:
        label, first = _AXIS_LABELS[self.variable], self.points[0]
        fixed = [
            f"{text} {getattr(first, name)}"
            for name, text in _AXIS_LABELS.items()
            if name != self.variable
        ]
        notes: dict[tuple[str, str], list[str]] = {}
        for point in self.points:
            for text in filter(None, [point.error, *point.warnings]):
                notes.setdefault((point.method, text), []).append(f"{self._get_value(point):,}")
        return "\n".join(
            [
                self._format_table("us per call", "seconds", 1e6, self.time_exponents),
                "",
                self._format_table("peak kB", "peak_bytes", 1e-3, self.memory_exponents),
                "",
                f"{', '.join(fixed)}; {self.hardware}",
                *(f"{m} at {label} {'; '.join(at)}: {text}" for (m, text), at in notes.items()),
            ]
        )

    def _get_value(self, point: ScalingPoint) -> int:
        return int(getattr(point, self.variable))

    def _list_series(self, method: str, field: str) -> list[float]:
        return [getattr(point, field) for point in self.points if point.method == method]

    def _format_table(
        self, title: str, field: str, scale: float, exponents: dict[str, float]
    ) -> str:
        def format_cell(value: float, specification: str) -> str:
            return "-" if math.isnan(value) else format(value, specification)

        values = [f"{value:,}" for value in dict.fromkeys(map(self._get_value, self.points))]
        rows = [[title, f"{_AXIS_LABELS[self.variable]} = {values[0]}", *values[1:], "exponent"]]
        for method, exponent in exponents.items():
            cells = [format_cell(scale * v, ",.1f") for v in self._list_series(method, field)]
            rows.append([method, *cells, format_cell(exponent, ".2f")])
        return presentation.format_table(rows)

    def _create_figure(self) -> Figure:
        figure, panels = create_figure(columns=2)
        titles = {"seconds": "seconds per call", "peak_bytes": "peak bytes"}
        for axes, (field, title) in zip(panels, titles.items(), strict=True):
            for method in self.time_exponents:
                axes.plot(*(self._list_series(method, f) for f in (self.variable, field)), "o-")
            axes.set(xscale="log", yscale="log", xlabel=_AXIS_LABELS[self.variable], ylabel=title)
        labels = (f"{name}, time exponent {p:.2f}" for name, p in self.time_exponents.items())
        presentation.add_legend(panels[0], labels)
        return figure


def benchmark_scaling(
    methods: Methods = DEFAULT_METHODS,
    lengths: int | Sequence[int] | None = None,
    ratio: float = 4,
    *,
    batch_sizes: int | Sequence[int] = 16,
    threads: int | Sequence[int] | None = None,
    operator: workloads.OperatorFamily = "gaussian",
    device: Device = "cpu",
    max_seconds: float = 10,
    seed: int = 0,
    progress: bool = False,
) -> Scaling:
    """Measure the time and peak memory of methods against one size, and fit their exponents.

    The signals are synthetic and sparse, solvers run with their default arguments, and networks
    run with their initial weights. Calls are timed after one warm-up call. A point at which a
    method raises has an `error`, and the others are still measured.

    Args:
        methods: One method, several, or a mapping from labels to methods. A method is a registered
            name, "all", or a `Model` class or instance; for a codec, the decoder is timed. Any
            other `nn.Module` gets signals `[B, N]`, or `[B, C, N]` or `[B, C, H, W]` if it starts
            with a convolution. A callable is `method(x)` on signals `[B, N]`, or `method(A, y)` on
            a matrix `[m, N]` and measurements `[B, m]`.
        lengths: The signal lengths N. Default: that of a model instance of fixed size; otherwise
            512 if another size varies, and 256 to 4,096 if none does.
        ratio: The number of samples per measurement.
        batch_sizes: The numbers of signals in a call.
        threads: The numbers of CPU threads. Default: torch's current number.
        operator: "gaussian", a dense matrix of up to 2^26 entries; a subsampled "dct", "fourier"
            or "hadamard" transform; or a function from `(m, N)` to an operator.
        device: The device to compute on.
        max_seconds: A method skips the sizes at which its setup and first call are projected to
            take longer than this.
        seed: Determines the operators, signals and weights.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The measurements and exponents.

    Raises:
        ValueError: If more than one of `lengths`, `batch_sizes` and `threads` has several values,
            an argument is out of range, or no point can be measured.

    Examples:
        >>> result = benchmark_scaling({"outer": lambda x: x.T @ x}, [512, 1024])
        >>> round(result.memory_exponents["outer"], 1)
        2.0
    """
    labeled = {
        label: workloads.resolve_timed_method(method)
        for label, method in label_methods(methods).items()
    }
    sizes = _validate_sizes(list(labeled.values()), lengths, batch_sizes, threads)
    variable = max(sizes, key=lambda name: len(sizes[name]))
    (ratio,) = validate_ratios(ratio, min(sizes["length"]), "ratio")
    device, seed = validate_device(device), validate_integer(seed, "seed", 0)
    if not (callable(operator) or operator in workloads.OPERATOR_FAMILIES):
        families = ", ".join(workloads.OPERATOR_FAMILIES)
        raise ValueError(f"operator must be one of {families}, or a function, got {operator!r}")
    if not max_seconds > 0:
        raise ValueError(f"max_seconds must be positive, got {max_seconds}")

    points = [ScalingPoint(*fields) for fields in itertools.product(labeled, *sizes.values())]
    first_calls: dict[str, list[tuple[int, float]]] = {label: [] for label in labeled}
    for point in presentation.track_progress(points, "Timing", progress):
        size, history = point.length * point.batch_size, first_calls[point.method]
        if variable != "threads" and _project_seconds(history, size) > max_seconds:
            point.error = f"skipped, since it would exceed `max_seconds={max_seconds:g}`"
            continue
        workload = workloads.Workload(point.length, point.batch_size, ratio, operator, device, seed)
        try:
            history.append((size, _measure_point(point, labeled[point.method], workload)))
        except Exception as error:
            point.error = presentation.describe_error(error)
    if all(point.error for point in points):
        raise ValueError(f"no point could be measured; {points[0].method}: {points[0].error}")

    def fit_exponents(field: str) -> dict[str, float]:
        return {
            label: fit_exponent(
                sizes[variable], [getattr(p, field) for p in points if p.method == label]
            )
            for label in labeled
        }

    hardware = workloads.describe_hardware(device)
    return Scaling(
        variable, points, fit_exponents("seconds"), fit_exponents("peak_bytes"), hardware
    )


def fit_exponent(sizes: Sequence[int], costs: Sequence[float]) -> float:
    """Fit `cost ~ size ** p` to the upper half of the positive `costs`. `sizes` must increase."""
    pairs = [(size, cost) for size, cost in zip(sizes, costs, strict=True) if cost > 0]
    pairs = pairs[-max(_MIN_FITTED_POINTS, math.ceil(len(pairs) / 2)) :]
    if len(pairs) < 2:
        return math.nan
    return statistics.linear_regression(*np.log(pairs).T.tolist()).slope


def _validate_sizes(
    methods: Sequence[object],
    lengths: int | Sequence[int] | None,
    batch_sizes: int | Sequence[int],
    threads: int | Sequence[int] | None,
) -> dict[str, list[int]]:
    """Return the sorted values of each size, in the order of the fields of `ScalingPoint`."""

    def sort_values(values: Any, name: str) -> list[int]:
        values = [values] if isinstance(values, numbers.Number | str) else list(values)
        if not values:
            raise ValueError(f"{name} must have at least one value, got none")
        return sorted({validate_integer(value, f"each of {name}") for value in values})

    others = {
        "batch_size": sort_values(batch_sizes, "batch_sizes"),
        "threads": sort_values(torch.get_num_threads() if threads is None else threads, "threads"),
    }
    if lengths is None:
        is_swept = any(len(values) > 1 for values in others.values())
        lengths = next(filter(None, map(workloads.get_fixed_length, methods)), None) or (
            _DEFAULT_LENGTH if is_swept else _DEFAULT_LENGTHS
        )
    sizes = {"length": sort_values(lengths, "lengths"), **others}
    if sum(len(values) > 1 for values in sizes.values()) > 1:
        raise ValueError(
            f"only one of `lengths`, `batch_sizes` and `threads` may have several values, got "
            f"{', '.join(map(str, sizes.values()))}"
        )
    return sizes


def _project_seconds(history: Sequence[tuple[int, float]], size: int) -> float:
    """Extrapolate from the last two (size, seconds) pairs, at least linearly."""
    if len(history) < 2:  # a single time may be all imports and initialization
        return 0.0
    exponent = max(1.0, fit_exponent(*zip(*history[-2:], strict=True)))
    last_size, last_seconds = history[-1]
    return float(last_seconds * (size / last_size) ** min(exponent, 3.0))


def _measure_point(
    point: ScalingPoint, method: Method | Callable[..., Any], workload: workloads.Workload
) -> float:
    """Fill in `point`, and return the seconds that the setup and the first call took."""
    # A user's function may solve by gradient descent.
    needs_gradients = not isinstance(method, Method | torch.nn.Module)
    with (
        timing.use_threads(point.threads),
        torch.set_grad_enabled(needs_gradients),
        use_seed(workload.seed),
        record_warnings() as messages,
    ):
        start = time.perf_counter()
        call = workloads.create_call(method, workload)
        timing.sample_durations(call, 0, workload.device)
        first_seconds = time.perf_counter() - start
        durations = timing.sample_durations(call, _SAMPLING_SECONDS, workload.device)
        point.peak_bytes = timing.measure_peak_bytes(call, workload.device)
    point.seconds, point.warnings = statistics.median(durations), messages
    return first_seconds
