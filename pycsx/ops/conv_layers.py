"""Divides the validated layers of `conv_stack` among the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pycsx.ops.conv_chain import Slope, run_chain
from pycsx.ops.conv_selection import select_chain, should_fuse
from pycsx.ops.convolve import convolve
from pycsx.ops.fused_stack import MAX_LAYERS, Stack, run_fused_stack
from pycsx.ops.geometry import Geometry
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.long_filters import convolve_long_filter, is_long_filter

_MAX_HIDDEN_BYTES = 5 << 20  # a layer's input and output then stay in the L3 cache


class Layer(NamedTuple):
    """One convolution and its activation."""

    weight: Tensor
    bias: Tensor | None
    slope: Slope
    geometry: Geometry


def run_layers(x: Tensor, layers: list[Layer], method: str) -> Tensor:
    """Apply `layers` in order to a float32 or float64 `x`."""
    is_cpu_inference = (
        method == "auto"
        and can_skip_dispatch(x, *[tensor for layer in layers for tensor in layer[:2]])
        and x.is_cpu
        and x.dtype is torch.float32
    )
    if (
        is_cpu_inference
        and x.dim() == 4
        and _select_chain(x, layers)[0] < len(layers)
        and (size := _select_chunk_size(x, layers)) < len(x)
    ):
        return torch.cat([run_layers(chunk, layers, method) for chunk in x.split(size)])
    while layers:
        x, count = _run_first_layers(x, layers, method, is_cpu_inference)
        layers = layers[count:]
    return x


def make_stack(
    weight_shapes: Sequence[Sequence[int]],
    biased: Sequence[bool],
    slopes: Sequence[Any],
    method: str,
) -> Stack:
    """Describe 1-D "same" layers for `fused_stack`."""
    return Stack(
        channels=(int(weight_shapes[0][1]), *[int(shape[0]) for shape in weight_shapes]),
        taps=tuple([int(shape[2]) for shape in weight_shapes]),
        biased=tuple(biased),
        slopes=tuple([float(slope) for slope in slopes]),
        method=method,
    )


def _select_chain(x: Tensor, layers: list[Layer]) -> tuple[int, Any]:
    layers = layers[:MAX_LAYERS]
    shapes = tuple([layer.weight.shape for layer in layers])
    return select_chain(x, shapes, tuple([layer.geometry for layer in layers]))


def _select_chunk_size(x: Tensor, layers: list[Layer]) -> int:
    """Return how many images should pass through all layers together."""
    size, counts = tuple(x.shape[2:]), []
    for layer in layers:
        size = layer.geometry.compute_output_size(size, layer.weight.shape[2:])
        counts.append(len(layer.weight) * math.prod(size))
    hidden_count = max(counts[:-1], default=1)
    chunk_size = max(1, _MAX_HIDDEN_BYTES // (x.itemsize * hidden_count))
    # Each chunk transforms the filters again, and its output is copied.
    overhead = 16 * max(layer.weight.numel() for layer in layers) + 2 * counts[-1] * chunk_size
    return chunk_size if overhead < hidden_count * chunk_size else len(x)


def _run_first_layers(
    x: Tensor, layers: list[Layer], method: str, may_chain: bool
) -> tuple[Tensor, int]:
    """Run as many layers as one kernel takes. Return their output and their number."""
    count, plan = _select_chain(x, layers) if may_chain else (0, None)
    if count:
        slopes = [layer.slope for layer in layers[:count]]
        return run_chain(plan, x, [layer[:2] for layer in layers[:count]], slopes), count

    for weight, _, slope, geometry in layers[:MAX_LAYERS]:
        if slope is None or not should_fuse(x, weight.shape, geometry, method):
            break
        count += 1
    if count:
        weights, biases, fused_slopes, _ = zip(*layers[:count], strict=True)
        biased = [bias is not None for bias in biases]
        stack = make_stack([weight.shape for weight in weights], biased, fused_slopes, method)
        parameters = [
            t for layer in layers[:count] for t in (layer.weight, layer.bias) if t is not None
        ]
        return run_fused_stack(x, parameters, None, None, stack), count

    weight, bias, slope, geometry = layers[0]
    if method == "direct" or not is_long_filter(x.is_cpu, x.dtype, weight.shape[2:], geometry):
        return convolve(x, weight, bias, slope, method, geometry), 1
    out = convolve_long_filter(x, weight, bias, 1.0 if slope is None else slope, method, geometry)
    return out.tanh() if slope is None else out, 1
