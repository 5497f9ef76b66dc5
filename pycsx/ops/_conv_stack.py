"""A sequence of convolutions and leaky ReLUs as one op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pycsx._core.arguments import Array, ArrayT, as_tensor, check_dtype_and_device, match_array_type
from pycsx.ops.check import compare_with_reference, register_check
from pycsx.ops.conv_chain import Slope, launch_chain
from pycsx.ops.conv_layers import Layer, make_stack, run_layers
from pycsx.ops.conv_selection import is_fused_fastest, is_wide_and_short, select_chain
from pycsx.ops.convolve import convolve_reference
from pycsx.ops.fused_stack import (
    ABSENT,
    MAX_LAYERS,
    Shapes,
    Stack,
    get_layout,
    launch_forward,
    validate_options,
)
from pycsx.ops.geometry import Geometry, Padding, Steps, expand_to_layers, make_geometry
from pycsx.ops.library import can_skip_dispatch, define_composite_op, restore_half, upcast_half


def conv_stack(
    x: ArrayT,
    weights: Sequence[Array],
    biases: Sequence[Array | None],
    slopes: Sequence[float | Literal["tanh"]],
    method: str = "auto",
    *,
    padding: Padding | list[Padding] = "same",
    stride: Steps | list[Steps] = 1,
    dilation: Steps | list[Steps] = 1,
) -> ArrayT:
    """For each layer in turn, apply a 1-D or 2-D convolution, its bias and a leaky ReLU.

    For `padding`, `stride` and `dilation`, a list has one entry per layer, and any other value
    applies to all layers. A tuple has one entry per spatial axis.

    Args:
        x: Signals of shape `[B, C, L]` or images of shape `[B, C, H, W]`, in a real floating-point
            dtype. Half precision is computed in float32.
        weights: For each layer, a filter of shape `[out_channels, in_channels, taps]` or
            `[out_channels, in_channels, height, width]`.
        biases: For each layer, a bias of shape `[out_channels]`, or None.
        slopes: For each layer, the negative slope: 0 is a ReLU and 1 is no activation. "tanh"
            selects a hyperbolic tangent instead.
        method: "direct", "spectral", or "auto" for the faster of the two in each layer.
        padding: The zeros around the input: "valid" (none), "same" (as in torch), "causal" (as
            many, all before the first sample), or for an axis a count or `(before, after)`.
            "same" and "causal" give `ceil(L / stride)` outputs.
        stride: The step between outputs.
        dilation: The step between taps.

    Returns:
        An array of shape `[B, out_channels, ...]` with the dtype of `x`, differentiable in `x`,
        `weights` and `biases`.

    Raises:
        TypeError: If `x` has another dtype, or a weight or bias does not have the dtype of `x`.
        ValueError: If the shapes, devices or list lengths do not match, a padded input is shorter
            than its filter, or an option is out of range.

    Examples:
        >>> difference = torch.tensor([[[-1.0, 1.0]]])
        >>> conv_stack(torch.tensor([[[1.0, 4.0, 2.0]]]), [difference], [None], [0.5])
        tensor([[[ 3., -1., -1.]]])
    """
    try:
        depth, counts = len(weights), (len(biases), len(slopes))
    except TypeError:
        type_names = ", ".join(type(values).__name__ for values in (weights, biases, slopes))
        raise TypeError(f"weights, biases and slopes must be lists, got {type_names}") from None
    if not depth or counts != (depth, depth):
        raise ValueError(
            "weights, biases and slopes must have an entry for each of one or more layers, got "
            f"{depth}, {counts[0]} and {counts[1]}"
        )
    tensors: list[Any] = [None] * (2 * depth + 2)  # weight, bias, ..., and no units
    tensors[:-2:2], tensors[1:-2:2] = weights, biases
    signals: Any = x
    if (
        depth <= MAX_LAYERS
        and (padding, stride, dilation) == ("same", 1, 1)
        and can_skip_dispatch(signals, *tensors)
        and signals.ndim == 3
        and "tanh" not in (slopes := tuple(slopes))
        and signals.dtype.itemsize > 2
        and (layout := get_layout(signals, tensors))
    ):
        shapes, addresses = layout
        stack, has_alternatives = _make_cached_stack(shapes, slopes, method)
        if has_alternatives:
            count, plan = select_chain(signals, shapes[1:-2:2])
            if count == depth:
                return launch_chain(plan, signals, addresses, stack.slopes, stack.channels[-1])  # type: ignore[return-value]
        if not has_alternatives or (not count and is_fused_fastest(signals, shapes[1:-2:2])):
            return launch_forward(signals, shapes, addresses, stack)  # type: ignore[return-value]

    signals = as_tensor(x, "x")
    out = upcast_half(signals)
    for index, tensor in enumerate(tensors[:-2]):
        if index % 2 == 0 or tensor is not None:
            name = f"{'biases' if index % 2 else 'weights'}[{index // 2}]"
            tensors[index] = _convert_parameter(tensor, name, out)
    _validate_shapes((out.shape, *[ABSENT if t is None else t.shape for t in tensors]), depth)
    activations = _convert_slopes(slopes)
    validate_options([slope for slope in activations if slope is not None], method)
    geometries = _make_geometries(tensors[:-2:2], padding, stride, dilation)
    fields = zip(tensors[:-2:2], tensors[1:-2:2], activations, geometries, strict=True)
    out = run_layers(out, [Layer(*layer) for layer in fields], method)
    return match_array_type(x, restore_half(out, signals))


def conv_stack_reference(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    slopes: Sequence[float | Literal["tanh"]],
    *,
    padding: Padding | list[Padding] = "same",
    stride: Steps | list[Steps] = 1,
    dilation: Steps | list[Steps] = 1,
) -> Tensor:
    """Compute `conv_stack` in plain torch."""
    geometries = _make_geometries(weights, padding, stride, dilation)
    for layer in zip(weights, biases, _convert_slopes(slopes), geometries, strict=True):
        x = convolve_reference(x, *layer)
    return x


def _convert_slopes(slopes: Sequence[float | str]) -> list[Slope]:
    if unknown := [slope for slope in slopes if isinstance(slope, str) and slope != "tanh"]:
        raise ValueError(f"each of slopes must be a number or 'tanh', got {unknown[0]!r}")
    return [None if isinstance(slope, str) else float(slope) for slope in slopes]


def _make_geometries(
    weights: Sequence[Tensor],
    padding: Padding | list[Padding],
    stride: Steps | list[Steps],
    dilation: Steps | list[Steps],
) -> list[Geometry]:
    depth = len(weights)
    paddings = expand_to_layers(padding, "padding", depth)
    strides = expand_to_layers(stride, "stride", depth)
    dilations = expand_to_layers(dilation, "dilation", depth)
    return [
        make_geometry(weights[index].shape[2:], paddings[index], strides[index], dilations[index])
        for index in range(depth)
    ]


def _validate_shapes(shapes: Shapes, depth: int) -> None:
    """Validate the shapes of x, weight, bias, weight, ..."""
    if len(shapes[0]) not in (3, 4):
        raise ValueError(
            "x must have shape (batch, channels, length) or (batch, channels, height, width), "
            f"got {tuple(shapes[0])}"
        )
    channels = shapes[0][1]
    for layer in range(depth):
        weight, bias = shapes[1 + 2 * layer], shapes[2 + 2 * layer]
        if len(weight) != len(shapes[0]) or weight[1] != channels or 0 in weight:
            source = f"weights[{layer - 1}]" if layer else "x"
            taps = "taps" if len(shapes[0]) == 3 else "height, width"
            raise ValueError(
                f"weights[{layer}] must have shape (out_channels, {channels}, {taps}) to match "
                f"the channels of {source}, with no size 0, got {tuple(weight)}"
            )
        if bias != ABSENT and bias != (weight[0],):
            raise ValueError(
                f"biases[{layer}] must have shape ({weight[0]},) to match weights[{layer}], "
                f"got {tuple(bias)}"
            )
        channels = weight[0]


@functools.lru_cache(maxsize=512)
def _make_cached_stack(shapes: Shapes, slopes: tuple[Any, ...], method: str) -> tuple[Stack, bool]:
    """Return the stack, and whether another kernel may be faster for one of its layers."""
    _validate_shapes(shapes, len(slopes))
    weight_shapes = shapes[1:-2:2]
    stack = make_stack(weight_shapes, [shape != ABSENT for shape in shapes[2:-2:2]], slopes, method)
    return stack, method == "auto" and any(map(is_wide_and_short, weight_shapes))


def _convert_parameter(value: object, name: str, x: Tensor) -> Tensor:
    tensor = upcast_half(as_tensor(value, name))
    check_dtype_and_device(tensor, name, x, "x")
    return tensor


define_composite_op(
    'conv_stack(Tensor x, Tensor[] weights, Tensor?[] biases, float[] slopes, str method="auto", *,'
    ' str padding="same", int stride=1, int dilation=1) -> Tensor',
    conv_stack,
)


def _check_kernel(method: str, device: str) -> float:
    def bind(function: Callable[..., Tensor]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        # Nearly linear, so that a sign changed by rounding has little effect on a gradient.
        return lambda x, weight, bias: function(x, [weight] * 2, [bias] * 2, [0.99, 1.0])

    native = bind(functools.partial(conv_stack, method=method))
    parameters = torch.randn(4, 4, 25) / 10, torch.randn(4)
    return compare_with_reference(native, bind(conv_stack_reference), device, *parameters)


register_check("conv_stack, direct", functools.partial(_check_kernel, "direct"))
register_check("conv_stack, spectral", functools.partial(_check_kernel, "spectral"))
