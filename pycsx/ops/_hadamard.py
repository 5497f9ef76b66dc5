"""The orthonormal Walsh-Hadamard transform."""

from collections.abc import Callable

import torch
from torch import Tensor

from pycsx._core.arguments import ArrayT, as_tensor, match_array_type
from pycsx.ops._rearrange import rearrange, subpixel
from pycsx.ops.backend import get_backend, make_contiguous
from pycsx.ops.check import compare_with_reference, register_check
from pycsx.ops.library import can_skip_dispatch, define_op, restore_half, upcast_half
from pycsx.ops.real_transforms import allocate_transform


def hadamard(x: ArrayT) -> ArrayT:
    """Compute the orthonormal Walsh-Hadamard transform of the last axis, in natural order.

    The transform is its own inverse.

    Args:
        x: Real or complex signals of shape `[..., N]`, in any floating-point precision.

    Returns:
        The coefficients, with the shape and dtype of `x`.

    Raises:
        TypeError: If `x` has another dtype.
        ValueError: If N is not a power of two.

    Examples:
        >>> hadamard(torch.tensor([1.0, 1.0, 1.0, 1.0]))
        tensor([2., 0., 0., 0.])
    """
    values = as_tensor(x, "x")
    run = _run_kernel if can_skip_dispatch(values) else _hadamard_op
    return match_array_type(x, restore_half(run(upcast_half(values)), values))


def hadamard_reference(x: Tensor) -> Tensor:
    """Compute `hadamard` in plain torch."""
    shape, stride = x.shape, 1
    while stride < shape[-1]:
        a, b = x.reshape(*shape[:-1], shape[-1] // stride // 2, 2, stride).unbind(-2)
        x, stride = torch.stack([a + b, a - b], dim=-2) * 0.5**0.5, 2 * stride
    return x.reshape(shape)


def _allocate_output(x: Tensor) -> Tensor:
    out = allocate_transform(x, 1)
    if (length := int(x.shape[-1])).bit_count() != 1:
        raise ValueError(f"x must have a length that is a power of two, got {length}")
    return out


def _run_kernel(x: Tensor) -> Tensor:
    out, length = _allocate_output(x), x.shape[-1]
    if not out.numel():
        return out
    if x.is_complex():
        parts = rearrange(torch.view_as_real(make_contiguous(x)).view(-1, 2 * length), 2)
        return subpixel(_run_kernel(parts)).view(x.dtype).view(x.shape).detach()
    x, backend = make_contiguous(x), get_backend(x)
    backend.typed[x.dtype].hadamard(
        backend.get_launch_context(x),
        x=x.data_ptr(),
        out=out.data_ptr(),
        batch=x.numel() // length,
        length=length,
    )
    return out


_hadamard_op: Callable[[Tensor], Tensor] = define_op(
    "hadamard(Tensor x) -> Tensor",
    _run_kernel,
    _allocate_output,
    hadamard_reference,
    backward=lambda ctx, grad: _hadamard_op(grad),
)
register_check(
    "hadamard", lambda device: compare_with_reference(hadamard, hadamard_reference, device)
)
