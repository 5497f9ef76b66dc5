"""The ops beside torch, on the user's shapes."""

import itertools
import math
from collections.abc import Sequence

import torch

from pycsx._core.arguments import Device, as_shape, validate_integer
from pycsx._core.devices import validate_device
from pycsx._core.precision import use_full_precision
from pycsx._core.seeding import use_seed
from pycsx.evaluation import presentation
from pycsx.evaluation.benchmarks import workloads
from pycsx.evaluation.benchmarks.comparisons import (
    Comparison,
    Comparisons,
    compare_calls,
    validate_seconds,
)
from pycsx.evaluation.benchmarks.op_cases import OP_CASES, OpCase, OpSettings
from pycsx.ops.check import compute_error

_MAX_VALUES = 1 << 28  # of any input, filter or intermediate result
_TOLERANCE = 1e-3


@use_full_precision
@torch.inference_mode()
def benchmark_ops(
    names: str | Sequence[str] | None = None,
    shapes: Sequence[Sequence[int]] = ((1, 512), (1024, 512)),
    *,
    channels: Sequence[int] = OpSettings.channels,
    taps: int = OpSettings.taps,
    ratio: int = OpSettings.ratio,
    dtype: torch.dtype = torch.float32,
    device: Device = "cpu",
    seconds: float = 0.4,
    progress: bool = False,
) -> Comparisons:
    """Time ops beside the fastest way to compute each in eager torch, without TF32.

    An op that does not take a shape, or whose result differs from torch's, has an `error`.

    Args:
        names: The ops: "conv_stack", "rearrange", "subpixel", "soft_threshold",
            "soft_threshold_by_signal", "complex_soft_threshold", "hadamard" or "wavelet".
            Default: all.
        shapes: The shapes `(batch_size, length)` of the input.
        channels: For `conv_stack`, the channel count of the input and of each layer's output.
        taps: For `conv_stack`, the filter length.
        ratio: For `rearrange` and `subpixel`, the number of channels.
        dtype: `torch.float32` or `torch.float64`.
        device: The device to compute on.
        seconds: How long to time each side of a comparison.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A comparison for each op and shape.

    Raises:
        ValueError: If a name is unknown, a size is invalid, or a tensor would exceed 2^28 values.
    """
    names = [names] if isinstance(names, str) else list(OP_CASES if names is None else names)
    if not names or not OP_CASES.keys() >= set(names):
        raise ValueError(f"`names` must be some of {', '.join(OP_CASES)}, got {names}")
    sizes = [as_shape(shape) for shape in shapes]
    if not sizes or any(len(shape) != 2 for shape in sizes):
        raise ValueError(f"`shapes` must be pairs of batch size and length, got {shapes}")
    settings = OpSettings(
        [validate_integer(count, "each of `channels`") for count in channels],
        validate_integer(taps, "`taps`"),
        validate_integer(ratio, "`ratio`"),
    )
    if len(channels) < 2:
        raise ValueError(f"`channels` must have an input and an output count, got {channels}")
    width = max(channels) if "conv_stack" in names else 1
    if (value_count := width * max(width * taps, *map(math.prod, sizes))) > _MAX_VALUES:
        raise ValueError(f"a tensor may have {_MAX_VALUES:,} values, got {value_count:,}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"`dtype` must be float32 or float64, got {dtype}")
    device, seconds, rows = validate_device(device), validate_seconds(seconds), []
    jobs = list(itertools.product(names, sizes))
    for name, shape in presentation.track_progress(jobs, "Timing", progress):
        label = f"{name}, {shape[0]} x {shape[1]}"
        try:
            with use_seed(0):
                case = OP_CASES[name](torch.randn(shape, dtype=dtype).to(device), settings)
            _check_results(case)
            rows.append(compare_calls(label, case.call, case.torch_forms, seconds, device))
        except ValueError as error:
            rows.append(Comparison(label, error=presentation.describe_error(error)))
    description = f"{str(dtype).removeprefix('torch.')}, threads {torch.get_num_threads()}"
    if "conv_stack" in names:
        description += f", conv_stack with channels {settings.channels} and {taps} taps"
    return Comparisons(rows, f"{description}; {workloads.describe_hardware(device)}")


def _check_results(case: OpCase) -> None:
    actual = case.call()
    for name, form in case.torch_forms.items():
        expected = form().cpu()
        if not torch.equal(actual.cpu(), expected) and not (
            (error := compute_error(actual, expected)) <= _TOLERANCE
        ):
            raise ValueError(f"the result must match {name} to {_TOLERANCE}, got {error:.2g}")
