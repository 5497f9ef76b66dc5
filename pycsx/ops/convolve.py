"""One 1-D or 2-D convolution of any geometry, with its bias and activation."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pycsx._core.arguments import check_dtype_and_device
from pycsx._core.precision import use_full_conv_precision, use_full_precision
from pycsx.ops import backend
from pycsx.ops.backend import Backend, get_address, make_contiguous, validate_kernel_input
from pycsx.ops.conv_chain import Needs, Slope, can_chain, plan_chain
from pycsx.ops.geometry import Geometry
from pycsx.ops.library import Context, can_skip_dispatch, compute_vjp, define_op

_MIN_SPEEDUP = 1.1  # covers the error of the estimates
_CHAIN_PREFERENCE = 1.4  # for short filters, the tile kernel's estimate is too low by this factor
_TANH_CYCLES = 6  # per element, in torch
_MAX_TILE_SIZE, _MAX_AXIS_SIZE = 256, 2**30  # the kernel's coordinates are 32-bit integers


class Plan(NamedTuple):
    """The fastest native kernel for one pass of a layer."""

    native: Any
    is_chain: bool  # else the tile kernel
    cycles: float
    torch_cycles: float


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Slope, method: str, geometry: Geometry
) -> Tensor:
    """Compute one layer of `conv_stack` on x `[B, C, L]` or `[B, C, H, W]`."""
    run = _run_forward if can_skip_dispatch(x, weight, bias) else _forward_op
    return run(x, weight, bias, slope, method, *geometry)


def convolve_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Slope, geometry: Geometry
) -> Tensor:
    """Compute `convolve` in plain torch."""
    x, padding = _pad_asymmetrically(x, geometry)
    run = F.conv1d if x.dim() == 3 else F.conv2d
    out = run(x, weight, bias, geometry.stride, padding, geometry.dilation)
    if slope is None:
        return torch.tanh(out)
    return out if slope == 1 else F.leaky_relu(out, slope)


def get_reference_dtype(x: Tensor) -> torch.dtype:
    """Return float64 if autocast or TF32 would reduce the precision of torch's convolution of x.

    Neither setting applies to float64, in the forward pass or in any derivative.
    """
    precision = torch._C._get_fp32_precision_getter("cuda" if x.is_cuda else "mkldnn", "conv")
    is_reduced = torch._C._is_any_autocast_enabled() or precision not in ("none", "ieee")
    return torch.float64 if is_reduced else x.dtype


def _get_plan(
    x: Tensor,
    weight_shape: Sequence[int],
    geometry: Geometry,
    method: str,
    slope: Slope,
    needs: Needs = None,
) -> Plan | None:
    """Return the native plan for a pass, or None if torch's kernel should run it."""
    if method == "direct" or x.dtype is not torch.float32 or not x.is_cpu:
        return None
    plan = make_plan(
        backend.cpu, backend.get_thread_count(), x.shape, weight_shape, geometry, needs
    )
    if plan is None or method == "spectral":
        return plan
    torch_cycles = plan.torch_cycles
    if slope is None and needs is None:
        output_count = x.numel() // x.shape[1] * weight_shape[0] / math.prod(geometry.stride)
        torch_cycles += _TANH_CYCLES * output_count / backend.get_thread_count()
    return plan if _MIN_SPEEDUP * plan.cycles < torch_cycles else None


@functools.lru_cache(maxsize=1024)
def make_plan(
    cpu: Backend,
    thread_count: int,
    shape: Sequence[int],
    weight_shape: Sequence[int],
    geometry: Geometry,
    needs: Needs,
) -> Plan | None:
    """Return the fastest native plan, or None if no kernel supports the layer."""
    if "convolve" not in cpu.kernels.KERNEL_NAMES or 0 in (*shape, *weight_shape):
        return None
    size, taps = shape[2:], weight_shape[2:]
    axes: list[tuple[int, ...]] = [(1, 1, 1, 0, 1, 1)] * (2 - len(size))
    output_size = geometry.compute_output_size(size, taps)
    for *sizes, count, before, after, stride, dilation in zip(
        size, output_size, taps, *geometry, strict=True
    ):
        dilation = dilation if count > 1 else 1
        if (
            min(stride, dilation) > 1
            or max(before, after) > (count - 1) * dilation
            or max(*sizes, _MAX_TILE_SIZE * max(stride, dilation)) > _MAX_AXIS_SIZE
        ):
            return None
        axes.append((*sizes, count, before, stride, dilation))
    tiles = cpu.kernels.plan_convolve(
        (thread_count, 0, 0),
        batch=shape[0],
        in_channels=shape[1],
        out_channels=weight_shape[0],
        rows=axes[0],
        columns=axes[1],
        backward=needs is not None,
        needs_grad_x=needs is not None and needs[0],
        needs_grad_parameters=needs is not None and needs[1],
    )
    if can_chain(weight_shape, geometry):
        chain = plan_chain(cpu, thread_count, shape, [(weight_shape, geometry)], needs)
        if chain is not None and chain.cycles < _CHAIN_PREFERENCE * tiles.cycles:
            return Plan(chain, True, chain.cycles, tiles.direct_cycles)
    is_supported = math.isfinite(tiles.cycles)
    return Plan(tiles, False, tiles.cycles, tiles.direct_cycles) if is_supported else None


def _launch_kernel(
    plan: Plan, slope: Slope, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]
) -> None:
    source, weight, bias, x, out = [
        None if tensor is None else make_contiguous(tensor) for tensor in inputs
    ]
    target, grad_weight, grad_bias = map(get_address, outputs)
    kernels = backend.cpu.kernels
    (kernels.conv_chain if plan.is_chain else kernels.convolve)(
        (1, 0, 0),  # the plan holds the thread count
        plan=plan.native,
        source=get_address(source),
        parameters=(get_address(weight), get_address(bias)),
        slopes=(slope,),
        target=target,
        x=get_address(x),
        out=get_address(out),
        grad_weight=grad_weight,
        grad_bias=grad_bias,
    )


def _pad_asymmetrically(x: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[int, ...]]:
    """Return `x` and the symmetric padding that is left for torch's convolution to apply."""
    if geometry.before == geometry.after:
        return x, geometry.before
    pairs = list(zip(geometry.before, geometry.after, strict=True))
    excess = [side - min(pair) for pair in pairs[::-1] for side in pair]
    return F.pad(x, excess), tuple([min(pair) for pair in pairs])


def _make_geometry(fields: Sequence[Sequence[int]]) -> Geometry:
    """Convert the dispatcher's lists to tuples, so that the geometry is hashable."""
    geometry = Geometry._make(map(tuple, fields))
    if min(geometry.before + geometry.after) < 0 or min(geometry.stride + geometry.dilation) < 1:
        raise ValueError(
            f"padding must be at least 0, stride and dilation at least 1, got {geometry}"
        )
    return geometry


def _get_output_shape(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> tuple[int, ...]:
    """Validate the tensors, and return the shape of the output."""
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"x must be float32 or float64, got {x.dtype}")
    check_dtype_and_device(weight, "weight", x, "x")
    if x.dim() not in (3, 4) or weight.dim() != x.dim() or weight.shape[1] != x.shape[1]:
        raise ValueError(
            "x and weight must both have 3 or 4 axes, and equal sizes along axis 1, got shapes "
            f"{tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None:
        check_dtype_and_device(bias, "bias", x, "x")
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape ({len(weight)},), got {tuple(bias.shape)}")
    return x.shape[0], weight.shape[0], *geometry.compute_output_size(x.shape[2:], weight.shape[2:])


def _allocate_output(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Slope, method: str, *fields: Any
) -> Tensor:
    return x.new_empty(_get_output_shape(x, weight, bias, _make_geometry(fields)))


@use_full_precision
@use_full_conv_precision
def _run_torch_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Slope, geometry: Geometry
) -> Tensor:
    out = convolve_reference(x, weight, bias, 1, geometry).contiguous()
    if slope is None:
        return out.tanh_()
    return out if slope == 1 else F.leaky_relu_(out, slope)


def _run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Slope, method: str, *fields: Any
) -> Tensor:
    geometry = _make_geometry(fields)
    shape = _get_output_shape(x, weight, bias, geometry)
    if (plan := _get_plan(x, weight.shape, geometry, method, slope)) is None:
        return _run_torch_forward(x, weight, bias, slope, geometry)
    out = x.new_empty(shape)
    _launch_kernel(plan, slope, (x, weight, bias, None, None), (out, None, None))
    return out


def _run_forward_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Slope, method: str, *fields: Any
) -> Tensor:
    dtype = get_reference_dtype(x)
    bias = None if bias is None else bias.to(dtype)
    out = convolve_reference(x.to(dtype), weight.to(dtype), bias, slope, _make_geometry(fields))
    return out.to(x.dtype)


def _allocate_gradients(
    grad: Tensor, need_x: bool, need_parameters: bool, x: Tensor, weight: Tensor, *_: Any
) -> list[Tensor]:
    shapes = [x.shape] * need_x + [weight.shape, weight.shape[:1]] * need_parameters
    return [x.new_empty(shape) for shape in shapes]


@use_full_precision
@use_full_conv_precision
def _run_torch_backward(
    grad: Tensor, need_x: bool, need_parameters: bool, x: Tensor, weight: Tensor, geometry: Geometry
) -> list[Tensor]:
    padded, padding = _pad_asymmetrically(x, geometry)
    grad_x, *grad_parameters = torch.ops.aten.convolution_backward(
        *(grad, padded, weight, [len(weight)], geometry.stride, padding, geometry.dilation),
        *(False, [0] * len(padding), 1, [need_x, need_parameters, need_parameters]),
    )
    for axis in range(len(padding) * need_x):
        grad_x = grad_x.narrow(2 + axis, geometry.before[axis] - padding[axis], x.shape[2 + axis])
    return [tensor.contiguous() for tensor in [grad_x] * need_x + grad_parameters * need_parameters]


def _backpropagate_activation(grad: Tensor, out: Tensor | None, slope: Slope) -> Tensor:
    if out is None:
        return grad
    if slope is None:
        return torch.ops.aten.tanh_backward(grad, out)  # type: ignore[no-any-return]
    return torch.ops.aten.leaky_relu_backward(grad, out.detach(), slope, False)  # type: ignore[no-any-return]


def _run_backward(
    grad: Tensor,
    need_x: bool,
    need_parameters: bool,
    x: Tensor,
    weight: Tensor,
    out: Tensor | None,
    slope: Slope,
    method: str,
    *fields: Any,
) -> list[Tensor]:
    geometry = _make_geometry(fields)
    shape = _get_output_shape(x, weight, None, geometry)
    validate_kernel_input(grad := make_contiguous(grad), "grad", shape, x.dtype, x.device)
    out = validate_kernel_input(out, "out", shape, x.dtype, x.device)
    plan = _get_plan(x, weight.shape, geometry, method, slope, (need_x, need_parameters))
    if plan is None or slope is None:
        grad, out, slope = _backpropagate_activation(grad, out, slope), None, 1.0
    if plan is None:
        return _run_torch_backward(grad, need_x, need_parameters, x, weight, geometry)
    grads = _allocate_gradients(grad, need_x, need_parameters, x, weight)
    outputs = [grads[0] if need_x else None, *(grads[need_x:] or (None, None))]
    _launch_kernel(plan, slope, (grad, weight, None, x, out), outputs)
    return grads


def _run_backward_reference(
    grad: Tensor,
    need_x: bool,
    need_parameters: bool,
    x: Tensor,
    weight: Tensor,
    out: Tensor | None,
    slope: Slope,
    *rest: Any,
) -> list[Tensor]:
    grad_x, *grad_parameters = compute_vjp(
        lambda *inputs: _run_forward_reference(*inputs, 1.0, *rest),
        [x, weight, weight.new_zeros(weight.shape[0])],
        _backpropagate_activation(grad, out, slope),
    )
    return [grad_x] * need_x + grad_parameters * need_parameters


def _save_inputs(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.options = inputs
    # Without an activation the output is not needed, so the caller may modify it in place.
    ctx.save_for_backward(x, weight, None if ctx.options[0] == 1 else output)


def _compute_gradients(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    need_x, need_weight, need_bias = ctx.needs_input_grad[:3]
    tensors = ctx.saved_tensors
    run = _run_backward if can_skip_dispatch(grad, *tensors) else _backward_op
    grads = run(grad, need_x, need_weight or need_bias, *tensors, *ctx.options)
    return (
        grads[0] if need_x else None,
        grads[-2] if need_weight else None,
        grads[-1] if need_bias else None,
        *[None] * len(ctx.options),
    )


_OPTIONS = "float? slope, str method, int[] before, int[] after, int[] stride, int[] dilation"
_backward_op = define_op(
    "convolve_backward(Tensor grad, bool need_x, bool need_parameters, Tensor x, Tensor weight, "
    f"Tensor? out, {_OPTIONS}) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
    _run_backward_reference,
)
_forward_op = define_op(
    f"convolve(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor",
    _run_forward,
    _allocate_output,
    _run_forward_reference,
    backward=_compute_gradients,
    setup_context=_save_inputs,
)
