"""Chooses the kernel for a convolution: `fused_stack`, `conv_chain`, `convolve` or torch's."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pycsx.ops import backend
from pycsx.ops.backend import Backend
from pycsx.ops.conv_chain import can_chain, plan_chain
from pycsx.ops.convolve import make_plan
from pycsx.ops.fused_stack import estimate_layer_cycles
from pycsx.ops.geometry import Geometry, Padding, Steps, make_geometry
from pycsx.ops.long_filters import is_long_filter

type Shape = tuple[int, ...]

_MIN_WIDE_CHANNELS = 32  # in and out; with fewer, the fused stack is always the best choice
_MIN_LONG_TAPS = 32  # with as many, likewise
_MIN_SPEEDUP = 1.2  # covers the error of the estimates
_CALL_CYCLES = 150_000  # the Python time of one pass, beyond that of a torch layer
_TYPICAL_SIZE = 64  # replaces a size that is dynamic under `torch.compile`


def is_faster_than_torch(
    x: Tensor,
    weight_shape: Sequence[int],
    *,
    padding: Padding = "same",
    stride: Steps = 1,
    dilation: Steps = 1,
    backward: bool = False,
) -> bool:
    """Return whether a cost model expects `conv_stack` to run one layer faster than torch does.

    Args:
        x: The layer's input. Only its shape, dtype and device are read.
        weight_shape: The shape of the layer's filter.
        padding: As in `conv_stack`, for one layer.
        stride: As in `conv_stack`, for one layer.
        dilation: As in `conv_stack`, for one layer.
        backward: Whether to include the time of the backward pass.

    Returns:
        False if torch's own kernel should run the layer.
    """
    options = padding, stride, dilation
    return _run_comparison(_compare_with_torch, x, x.shape, tuple(weight_shape), options, backward)


def should_fuse(x: Tensor, weight_shape: Shape, geometry: Geometry, method: str) -> bool:
    """Return whether `fused_stack` should run a layer on the batch size and length of `x`."""
    if not _is_same_1d(weight_shape, geometry):
        return False
    if method != "auto" or not is_wide_and_short(weight_shape):
        return True
    shape = x.shape[0], weight_shape[1], x.shape[2]
    return _run_comparison(_compare_with_fused, x, shape, tuple(weight_shape))


def is_fused_fastest(x: Tensor, weight_shapes: tuple[Shape, ...]) -> bool:
    """Return whether `should_fuse` holds for all of these 1-D "same" layers."""
    return _run_comparison(_compare_stack, x, x.shape, weight_shapes)


def _compare_stack(
    is_cpu: bool, dtype: torch.dtype, shape: Shape, weight_shapes: tuple[Shape, ...]
) -> bool:
    return all(
        _compare_with_fused(is_cpu, dtype, (shape[0], weight_shape[1], shape[2]), weight_shape)
        for weight_shape in filter(is_wide_and_short, weight_shapes)
    )


def select_chain(
    x: Tensor, weight_shapes: tuple[Shape, ...], geometries: tuple[Geometry, ...] | None = None
) -> tuple[int, Any]:
    """Return how many layers `run_chain` should run first, and its plan.

    `geometries` defaults to "same" padding with no stride or dilation.
    """
    if x.dtype is not torch.float32 or not backend.supports_cpu_kernels(x):
        return 0, None
    thread_count = backend.get_thread_count()
    return _select_chain(backend.cpu, thread_count, x.shape, weight_shapes, geometries)


@functools.lru_cache(maxsize=512)
def _select_chain(
    cpu: Backend,
    thread_count: int,
    shape: Shape,
    weight_shapes: tuple[Shape, ...],
    geometries: tuple[Geometry, ...] | None,
) -> tuple[int, Any]:
    geometries = geometries or tuple([make_geometry(weight[2:]) for weight in weight_shapes])
    layers = list(zip(weight_shapes, geometries, strict=True))
    layers = list(itertools.takewhile(lambda layer: can_chain(*layer), layers))
    if len(shape) == 3 and not any(is_wide_and_short(weight_shape) for weight_shape, _ in layers):
        return 0, None
    selection, max_saving, separate_cycles = (0, None), 0.0, 0.0
    for count, (weight_shape, geometry) in enumerate(layers, 1):
        input_shape = shape[0], weight_shape[1], *shape[2:]
        single = make_plan(cpu, thread_count, input_shape, weight_shape, geometry, None)
        if single is None:
            break
        cycles = min(single.cycles, single.torch_cycles) + _CALL_CYCLES
        if _is_same_1d(weight_shape, geometry):
            cycles = min(cycles, estimate_layer_cycles(input_shape, weight_shape))
        separate_cycles += cycles
        plan = plan_chain(cpu, thread_count, shape, layers[:count])
        call_cycles = _CALL_CYCLES if count < len(weight_shapes) else 0
        if plan and (saving := separate_cycles - plan.cycles - call_cycles) > max_saving:
            selection, max_saving = (count, plan), saving
    return selection


def _is_same_1d(weight_shape: Shape, geometry: Geometry) -> bool:
    taps = int(weight_shape[-1])
    return geometry == (((taps - 1) // 2,), (taps // 2,), (1,), (1,))


def is_wide_and_short(weight_shape: Shape) -> bool:
    """Return whether another kernel can be faster than `fused_stack` for a 1-D "same" layer."""
    return min(weight_shape[:2]) >= _MIN_WIDE_CHANNELS and weight_shape[2] < _MIN_LONG_TAPS


def _run_comparison(compare: Callable[..., bool], x: Tensor, shape: Shape, *arguments: Any) -> bool:
    """Call `compare` through a cache, or once while compiling."""
    if not is_compiling():
        return _call_cached(
            compare, backend.cpu, backend.get_thread_count(), x.is_cpu, x.dtype, shape, *arguments
        )
    from torch.fx.experimental.symbolic_shapes import has_static_value  # imports sympy

    shape = tuple([size if has_static_value(size) else _TYPICAL_SIZE for size in shape])
    constants = _make_static((shape, *arguments))
    return _call_once(compare is _compare_with_torch, x.is_cpu, x.dtype, *constants)


def _make_static(value: Any) -> Any:
    """Replace the symbolic integers in nested tuples by their values."""
    if isinstance(value, tuple):
        return tuple([_make_static(item) for item in value])
    return value if isinstance(value, (str, bool)) else operator.index(value)


@functools.lru_cache(maxsize=4096)
def _call_cached(compare: Callable[..., bool], cpu: Backend, thread_count: int, *rest: Any) -> bool:
    return compare(*rest)


def _call_once(is_against_torch: bool, *arguments: Any) -> bool:
    return (_compare_with_torch if is_against_torch else _compare_with_fused)(*arguments)


# This is `torch.compiler.assume_constant_result`, which takes seconds to import the compiler.
_call_once._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _compare_with_fused(
    is_cpu: bool, dtype: torch.dtype, shape: Shape, weight_shape: Shape
) -> bool:
    """Return whether the fused stack is the faster choice for a wide layer with a short filter."""
    if not is_cpu:
        return False  # cuDNN is
    geometry = make_geometry(weight_shape[2:])
    plan = make_plan(backend.cpu, backend.get_thread_count(), shape, weight_shape, geometry, None)
    if plan is None or dtype is torch.float64:
        return True
    # Up to 64 channels, the tile kernel's estimate is too low for the copies of its tensors.
    penalty = 1 if plan.is_chain or weight_shape[0] * weight_shape[1] > 64 * 64 else 1.35
    return bool(estimate_layer_cycles(shape, weight_shape) < penalty * plan.cycles + _CALL_CYCLES)


def _compare_with_torch(
    is_cpu: bool,
    dtype: torch.dtype,
    shape: Shape,
    weight_shape: Shape,
    options: tuple[Padding, Steps, Steps],
    backward: bool,
) -> bool:
    geometry = make_geometry(weight_shape[2:], *options)
    is_same = _is_same_1d(weight_shape, geometry)
    if not dtype.is_floating_point or len(shape) != len(weight_shape):
        return False
    if is_same and not is_wide_and_short(weight_shape):
        return True
    if is_long_filter(is_cpu, dtype, weight_shape[2:], geometry):
        return True
    if not is_cpu or dtype is torch.float64:
        return is_cpu and is_same
    plans: list[Any] = [
        make_plan(backend.cpu, backend.get_thread_count(), shape, weight_shape, geometry, needs)
        for needs in [None, (True, True)][: 1 + backward]
    ]
    if None in plans:
        return False
    cycles = [min(plan.cycles, plan.torch_cycles) + _CALL_CYCLES for plan in plans]
    if is_same and not backward:
        cycles[0] = min(cycles[0], estimate_layer_cycles(shape, weight_shape))
    return bool(_MIN_SPEEDUP * sum(cycles) < sum(plan.torch_cycles for plan in plans))
