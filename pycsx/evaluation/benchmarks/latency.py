"""The time to process one frame, in pycsx and in torch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pycsx._core.arguments import Device, validate_integer
from pycsx._core.devices import validate_device
from pycsx._core.seeding import use_seed
from pycsx.evaluation import presentation
from pycsx.evaluation.benchmarks import workloads
from pycsx.evaluation.benchmarks.comparisons import (
    Comparison,
    Comparisons,
    compare_calls,
    validate_seconds,
)
from pycsx.evaluation.methods import Methods, label_methods, record_warnings, validate_ratios
from pycsx.evaluation.timing import Call
from pycsx.models import CodecModel, Method, MethodKind, Model, prepare

DEFAULT_METHODS = ("deepcodec", "codec", "refiner", "deepinverse", "lista", "lasso")
_FRAME_COUNT = 32  # a solver's time depends on the frame

type _Job = tuple[str, Call, dict[str, Call]]


def benchmark_latency(
    methods: Methods = DEFAULT_METHODS,
    length: int = 512,
    ratio: float = 4,
    *,
    device: Device = "cpu",
    seconds: float = 1.0,
    progress: bool = False,
) -> Comparisons:
    """Measure the median and the 99th percentile of the time for one frame.

    A model runs through `prepare`, beside its `to_torch()` in eager mode; a codec has a row for
    each direction. A solver runs with its default arguments, and has no torch form.

    Args:
        methods: One method, several, or a mapping from labels to methods: registered names, "all",
            or `Model` classes or instances. A class runs with its initial weights.
        length: The frame length. A model instance of fixed size uses its own.
        ratio: The number of samples per measurement, except for instances.
        device: The device to compute on.
        seconds: How long to time each side of a comparison.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A comparison for each job. That of a method that raises has an `error`.

    Raises:
        ValueError: If a method is unknown, or an argument is out of range.
    """
    resolved = {
        label: workloads.resolve_timed_method(method)
        for label, method in label_methods(methods).items()
    }
    for label, method in resolved.items():
        if not isinstance(method, Method | Model):
            raise ValueError(f"`methods` must be registered methods or models, got {label!r}")
    (ratio,) = validate_ratios(ratio, validate_integer(length, "length"), "ratio")
    device, seconds, rows = validate_device(device), validate_seconds(seconds), []
    for label, method in presentation.track_progress(list(resolved.items()), "Timing", progress):
        frame_length = workloads.get_fixed_length(method) or length
        workload = workloads.Workload(frame_length, _FRAME_COUNT, ratio, "gaussian", device, 0)
        name = label if frame_length == length else f"{label} (length {frame_length})"
        try:
            with torch.no_grad(), use_seed(0), record_warnings():
                for suffix, call, forms in _create_jobs(method, workload):
                    rows.append(compare_calls(name + suffix, call, forms, seconds, device))
        except Exception as error:
            rows.append(Comparison(name, error=presentation.describe_error(error)))
    settings = f"one frame of length {length}, ratio {ratio:g}, threads {torch.get_num_threads()}"
    return Comparisons(rows, f"{settings}; {workloads.describe_hardware(device)}")


def _create_jobs(method: Any, workload: workloads.Workload) -> Iterator[_Job]:
    if isinstance(method, Method) and method.kind is MethodKind.SOLVER:
        A, solve = workload.create_operator(), method.resolve()
        y = A(workload.create_signals(workload.length))
        yield "", _cycle_frames(lambda frame: solve(A, frame), y), {}
        return
    model = workloads.create_model(method, workload)
    x = workload.create_model_signals(model)
    prepared: Any = prepare(model)
    reference: Any = model.to_torch()
    if isinstance(model, CodecModel):
        parts = [
            (", encode", prepared.encode, reference.encode, x),
            (", decode", prepared.decode, reference.decode, model.encode(x)),
        ]
    else:
        parts = [("", prepared, reference, model.create_input(x))]
    for suffix, function, torch_function, inputs in parts:
        forms = {"eager": _cycle_frames(torch_function, inputs)}
        yield suffix, _cycle_frames(function, inputs), forms


def _cycle_frames(function: Callable[[Tensor], object], frames: Tensor) -> Call:
    iterator = itertools.cycle([frame.clone() for frame in frames.split(1)])
    return lambda: function(next(iterator))
