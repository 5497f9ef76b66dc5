"""Training in bfloat16 for models that learn small corrections to an exact linear map."""

from typing import Any

import torch
from torch import Tensor

from pycsx.models.base import Model
from pycsx.ops.matmul import matmul

_HAS_BFLOAT16 = (
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
)


def select_compute_dtype(model: Model, x: Tensor) -> torch.dtype:
    """Return bfloat16 in the steps of `fit` on a CPU that supports it, and otherwise `x.dtype`.

    Outside `fit`, values and derivatives are exact in training mode too.
    """
    is_training_step = model.is_fitting and model.training and torch.is_grad_enabled()
    if is_training_step and x.dtype is torch.float32 and x.is_cpu and _HAS_BFLOAT16:
        return torch.bfloat16
    return x.dtype


def multiply_exactly(constant: Tensor, x: Tensor, gradient_dtype: torch.dtype) -> Tensor:
    """Return `constant @ x` in full precision, with a gradient computed in `gradient_dtype`."""
    if gradient_dtype is x.dtype:
        return matmul(constant, x)
    return _LowPrecisionGradient.apply(constant, x, gradient_dtype)  # type: ignore[no-any-return]


class _LowPrecisionGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constant: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.constant, ctx.dtype = constant, dtype
        return matmul(constant, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.constant.mT.to(ctx.dtype) @ grad.to(ctx.dtype), None
