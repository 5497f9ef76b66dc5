"""Registers native kernels as `torch.ops.pycsx.*`, with all their derivatives.

A native kernel computes values and first-order gradients. For anything else (forward mode, a
`torch.func` transform, batched gradients, the derivative of a backward kernel) the dispatcher runs
the op's torch reference in its place, which torch can differentiate and batch to any order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import arg_tree_leaves

type Context = Any  # an autograd context, to which each op adds its own attributes

_LIBRARY = torch.library.Library("pycsx", "DEF")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The dispatch keys of `torch.func`, and of `torch.autograd.grad(is_grads_batched=True)`.
_TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched")


def define_op[**P, R](
    schema: str,
    kernel: Callable[P, R],
    fake: Callable[..., R],
    reference: Callable[..., R] | None = None,
    backward: Callable[..., object] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Callable[P, R]:
    """Define an op for the CPU and CUDA.

    Args:
        schema: The op's name and signature, as for `torch.library.define`.
        kernel: Validates the arguments and calls the native kernel.
        fake: Validates the arguments and allocates the outputs, without reading any value.
        reference: The op in plain torch. If None, every derivative raises a RuntimeError.
        backward: The first-order gradient, as for `torch.library.register_autograd`. It must call
            only differentiable ops. If None, gradients come from `reference`.
        setup_context: Saves what `backward` needs.

    Returns:
        The op's default overload.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: Any = getattr(torch.ops.pycsx, name).default

    def raise_no_derivative(*_: object) -> NoReturn:
        raise RuntimeError(f"pycsx::{name} has no derivative")

    def run_reference(*arguments: object) -> R:
        fake(*arguments)  # invalid arguments raise the same errors as in the kernel
        return (reference or raise_no_derivative)(*arguments)

    # This is what `torch.library.register_autograd` registers. It drops forward-mode tangents.
    run_kernel = make_autograd_impl(op, Info(backward or raise_no_derivative, setup_context))
    uses_reference_gradient = reference is not None and backward is None

    def dispatch_autograd(keyset: torch.DispatchKeySet, *arguments: object) -> object:
        if has_tangent(*arguments) or (
            uses_reference_gradient
            and is_grad_enabled()
            and torch._C._any_requires_grad(*arguments)
        ):
            return run_reference(*arguments)
        return run_kernel(keyset, *arguments)

    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    _LIBRARY.impl(name, dispatch_autograd, "Autograd", with_keyset=True)
    for key in _TRANSFORM_KEYS if reference else ():
        _LIBRARY.impl(name, run_reference, key)
    return op  # type: ignore[no-any-return]


def define_composite_op(schema: str, function: Callable[..., object]) -> None:
    """Define an op in terms of others, from which it inherits derivatives and fake kernels."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", *_TRANSFORM_KEYS):
        _LIBRARY.impl(name, function, key)


def compute_vjp(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """Return the differentiable gradient of each input of `function`, given the output's `grad`."""
    return list(torch.func.vjp(function, *inputs)[1](grad))


def is_traced() -> bool:
    """Return whether the call is compiled or transformed, so that it cannot read tensor values."""
    return torch.compiler.is_compiling() or _are_functorch_transforms_active()


def has_tangent(*arguments: object) -> bool:
    """Return whether an argument, or an item of a list argument, has a forward-mode tangent."""
    # A compiled graph enters its dual level without updating `_current_level`.
    return (forward_ad._current_level >= 0 or torch.compiler.is_compiling()) and any(
        isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf, level=0).tangent is not None
        for leaf in arg_tree_leaves(*arguments)
    )


def upcast_half(tensor: Tensor) -> Tensor:
    """Convert a float16 or bfloat16 tensor to float32."""
    return tensor.float() if tensor.dtype in _HALF_DTYPES else tensor


def restore_half(out: Tensor, x: Tensor) -> Tensor:
    """Convert `out` to the dtype of a half-precision `x`. Under autocast it stays float32."""
    if x.dtype in _HALF_DTYPES and not (
        (x.is_cpu or x.is_cuda) and is_autocast_enabled(x.device.type)
    ):
        return out.to(x.dtype)
    return out


def can_skip_dispatch(x: Tensor, *others: Tensor | None) -> bool:
    """Return whether a kernel may be called directly on these tensors.

    That is so unless autograd (in either mode), a transform or a tracer has to see the call.
    The round trip through torch's dispatcher takes as long as a small kernel does.
    """
    if is_dynamo_compiling() or type(x) not in _PLAIN_TYPES:
        return False
    is_recording = is_grad_enabled()
    if is_recording and x.requires_grad:
        return False
    for tensor in others:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or (is_recording and tensor.requires_grad)
        ):
            return False
    return (
        (x.is_cpu or x.is_cuda)
        and forward_ad._current_level < 0
        and _has_storage(x)  # a batched gradient has none
        and not x._is_zerotensor()  # the gradient of `sgn`, for one, has no data
        and not _len_torch_dispatch_stack()
        and not _are_functorch_transforms_active()
        and not _is_tracing()
    )
