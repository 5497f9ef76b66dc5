"""The proximal operator of the l1 norm."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pycsx._core.arguments import (
    Array,
    ArrayT,
    as_tensor,
    check_device,
    check_dtype_and_device,
    match_array_type,
)
from pycsx.ops import backend
from pycsx.ops.backend import get_address, get_backend, make_contiguous
from pycsx.ops.check import compare_with_reference, register_check
from pycsx.ops.library import (
    Context,
    can_skip_dispatch,
    compute_vjp,
    define_op,
    restore_half,
    upcast_half,
)

_REAL_DTYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


def soft_threshold(x: ArrayT, t: float | Array) -> ArrayT:
    """Reduce each magnitude by `t`, stopping at zero: `sgn(x) * max(|x| - t, 0)`.

    Args:
        x: Real or complex values, in any floating-point precision. NaN stays NaN.
        t: A non-negative number, or a real array that broadcasts with `x`. An array may have
            negative entries, as a learned threshold can: they follow the same formula.

    Returns:
        An array with the broadcast shape and the dtype of `x`, differentiable in `x` and `t`.

    Raises:
        TypeError: If `x` has another dtype, or `t` is complex.
        ValueError: If `t` is a negative number, does not broadcast, or is on another device.

    Examples:
        >>> soft_threshold(torch.tensor([3.0, -0.5, -2.0]), 1.0)
        tensor([ 2.,  0., -1.])
    """
    if not is_dynamo_compiling() and (out := backend.cpu.try_soft_threshold(x, t)) is not None:
        return out  # type: ignore[no-any-return]
    original = as_tensor(x, "x")
    values = upcast_half(original)
    dtype = _get_real_dtype(values)
    if isinstance(t, (int, float, np.integer, np.floating)):
        if not t >= 0:
            raise ValueError(f"t must be zero or positive, got {t}")
        threshold = torch.scalar_tensor(t, dtype=dtype, device=values.device)
    else:
        threshold = as_tensor(t, "t")
        if threshold.dtype != dtype and not threshold.is_complex():
            threshold = threshold.to(dtype)
    run = _run_forward if can_skip_dispatch(values, threshold) else _forward_op
    return match_array_type(x, restore_half(run(values, threshold), original))


def soft_threshold_reference(x: Tensor, t: float | Tensor) -> Tensor:
    """Compute `soft_threshold` in plain torch."""
    return torch.sgn(x) * F.relu(x.abs() - t)


def _run_forward_reference(x: Tensor, t: Tensor) -> Tensor:
    """Mask the entries that become zero, since higher derivatives of `sgn` are NaN at 0."""
    is_zero = x.abs() <= t.clamp_min(0)
    return soft_threshold_reference(torch.where(is_zero, 1, x), t).masked_fill(is_zero, 0)


def _run_backward_reference(
    grad: Tensor, x: Tensor, t: Tensor, need_t: bool
) -> tuple[Tensor, Tensor]:
    inputs = x.expand(grad.shape), t.expand(grad.shape)
    grad_x, grad_t = compute_vjp(_run_forward_reference, inputs, grad)
    return grad_x, grad_t if need_t else t.new_empty(0)


def _get_real_dtype(x: Tensor) -> torch.dtype:
    if x.dtype not in _REAL_DTYPES:
        raise TypeError(f"x must be float32, float64, complex64 or complex128, got {x.dtype}")
    return _REAL_DTYPES[x.dtype]


def _allocate_output(x: Tensor, t: Tensor) -> Tensor:
    if t.dtype != _get_real_dtype(x):
        raise TypeError(f"t must be {_get_real_dtype(x)} to match x ({x.dtype}), got {t.dtype}")
    check_device(t, "t", x, "x")
    if t.dim() == 0:
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    sizes = list(zip(x.shape[::-1], t.shape[::-1], strict=False))
    if any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise ValueError(f"t must broadcast with x of shape {tuple(x.shape)}, got {tuple(t.shape)}")
    extra_axes = max(x.shape, t.shape, key=len)[: abs(x.dim() - t.dim())]
    return x.new_empty((*extra_axes, *(b if a == 1 else a for a, b in sizes[::-1])))


def _allocate_gradients(grad: Tensor, x: Tensor, t: Tensor, need_t: bool) -> tuple[Tensor, Tensor]:
    grad_x = _allocate_output(x, t)
    check_dtype_and_device(grad, "grad", x, "x")
    if grad.shape != grad_x.shape:
        raise ValueError(f"grad must have shape {tuple(grad_x.shape)}, got {tuple(grad.shape)}")
    return grad_x, t.new_empty(grad_x.shape if need_t else 0)


def _get_expanded_shape(
    threshold_shape: torch.Size, shape: torch.Size
) -> tuple[tuple[int, ...], int]:
    """Return the shape that fills the gaps between varying axes, and the repeat count."""
    varying = [axis for axis in range(-len(threshold_shape), 0) if threshold_shape[axis] != 1]
    if not varying:
        return threshold_shape, shape.numel()
    first, end = len(shape) + varying[0], len(shape) + varying[-1] + 1
    return (1,) * first + shape[first:end] + (1,) * (len(shape) - end), math.prod(shape[end:])


def _launch_kernel(
    x: Tensor, t: Tensor, grad: Tensor | None, out: Tensor, grad_t: Tensor | None
) -> None:
    if count := out.numel():
        shape, repeat = _get_expanded_shape(t.shape, out.shape)
        t = t if t.numel() == math.prod(shape) else t.expand(shape)
        x, t = make_contiguous(x if x.numel() == count else x.expand(out.shape)), make_contiguous(t)
        native = get_backend(x)
        native.typed[x.dtype].soft_threshold(
            native.get_launch_context(x),
            x=x.data_ptr(),
            threshold=t.data_ptr(),
            grad=get_address(grad),
            out=out.data_ptr(),
            grad_threshold=get_address(grad_t),
            count=count,
            threshold_count=t.numel(),
            repeat=repeat,
            is_complex=x.is_complex(),
        )


def _run_forward(x: Tensor, t: Tensor) -> Tensor:
    out = _allocate_output(x, t)
    _launch_kernel(x, t, None, out, None)
    return out


def _run_backward(grad: Tensor, x: Tensor, t: Tensor, need_t: bool) -> tuple[Tensor, Tensor]:
    grad_x, grad_t = _allocate_gradients(grad, x, t, need_t)
    _launch_kernel(x, t, make_contiguous(grad), grad_x, grad_t if need_t else None)
    return grad_x, grad_t


def _compute_gradients(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, t = ctx.saved_tensors
    need_t = ctx.needs_input_grad[1]
    run = _run_backward if can_skip_dispatch(grad, x, t) else _backward_op
    grad_x, grad_t = run(grad, x, t, need_t)
    return grad_x.sum_to_size(x.shape), grad_t.sum_to_size(t.shape) if need_t else None


_backward_op = define_op(
    "soft_threshold_backward(Tensor grad, Tensor x, Tensor t, bool need_t) -> (Tensor, Tensor)",
    _run_backward,
    _allocate_gradients,
    _run_backward_reference,
)
_forward_op = define_op(
    "soft_threshold(Tensor x, Tensor t) -> Tensor",
    _run_forward,
    _allocate_output,
    _run_forward_reference,
    backward=_compute_gradients,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
register_check(
    "soft_threshold",
    lambda device: compare_with_reference(soft_threshold, soft_threshold_reference, device, 0.5),
)
