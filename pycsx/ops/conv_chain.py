"""Consecutive layers with short filters as one CPU kernel, in float32."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pycsx.ops import backend
from pycsx.ops.backend import Backend, get_address, make_contiguous
from pycsx.ops.geometry import Geometry

type Slope = float | None  # that of a leaky ReLU, or None for a hyperbolic tangent
type Needs = tuple[bool, bool] | None  # the gradients of x and of the parameters; None is forward


def can_chain(weight_shape: Sequence[int], geometry: Geometry) -> bool:
    """Return whether a layer has adjacent taps and keeps the input's size."""
    return all(
        before + after == taps - 1 and stride == dilation == 1
        for taps, before, after, stride, dilation in zip(weight_shape[2:], *geometry, strict=True)
    )


def plan_chain(
    cpu: Backend,
    thread_count: int,
    shape: Sequence[int],
    layers: Sequence[tuple[Sequence[int], Geometry]],
    needs: Needs = None,
) -> Any:
    """Plan `layers`, each a weight shape and a geometry, for a non-empty input of this shape.

    A backward pass has one layer. The result is None if the kernel does not support the pass.
    """
    descriptions = []
    for (out_channels, in_channels, *taps), geometry in layers:
        rows = (taps[0], geometry.before[0]) if len(taps) == 2 else (1, 0)
        descriptions.append((in_channels, out_channels, *rows, taps[-1], geometry.before[-1]))
    plan = cpu.kernels.plan_conv_chain(
        (thread_count, 0, 0),
        batch=shape[0],
        height=math.prod(shape[2:-1]),
        width=shape[-1],
        layers=descriptions,
        backward=needs is not None,
        needs_grad_x=needs is not None and needs[0],
        needs_grad_parameters=needs is not None and needs[1],
    )
    return plan if math.isfinite(plan.cycles) else None


def run_chain(
    plan: Any, x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]], slopes: Sequence[Slope]
) -> Tensor:
    """Run a forward plan on float32 CPU tensors of the shapes that it was made for."""
    parameters = [None if t is None else make_contiguous(t) for layer in layers for t in layer]
    addresses, channel_count = list(map(get_address, parameters)), len(layers[-1][0])
    return launch_chain(plan, make_contiguous(x), addresses, slopes, channel_count)


def launch_chain(
    plan: Any, x: Tensor, addresses: list[int], slopes: Sequence[Slope], channel_count: int
) -> Tensor:
    """Run a forward plan on a contiguous `x` and the addresses of weight, bias, weight, ..."""
    batch, _, *size = x.shape
    out = x.new_empty(batch, channel_count, *size)
    backend.cpu.kernels.conv_chain(
        (1, 0, 0),  # the plan holds the thread count
        plan=plan,
        source=x.data_ptr(),
        parameters=addresses,
        slopes=slopes,
        target=out.data_ptr(),
        x=0,
        out=0,
        grad_weight=0,
        grad_bias=0,
    )
    return out
