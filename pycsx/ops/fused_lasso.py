"""The proximal operator of total variation in one axis, for the CPU. It is not differentiable."""

import torch
from torch import Tensor

from pycsx.ops.backend import (
    get_addresses,
    get_backend,
    supports_cpu_kernels,
    validate_kernel_input,
)
from pycsx.ops.check import compute_error, register_check


def apply_variation_prox(x: Tensor, weights: Tensor) -> Tensor:
    """Minimize `0.5 * |u - x|^2 + weights * sum(|u.diff()|)` for real `x` `[B, N]`.

    `weights` are `[B, 1]` and not negative.
    """
    (batch, n), backend = x.shape, get_backend(x)
    inputs = {
        "x": validate_kernel_input(x, "x", (batch, n), x.dtype.to_real(), x.device),
        "weights": validate_kernel_input(weights, "weights", (batch, 1), x.dtype, x.device),
    }
    out = x.new_empty(batch, n)
    if batch and n:
        backend.typed[x.dtype].variation_prox(
            backend.get_launch_context(x),
            **get_addresses(inputs),
            out=out.data_ptr(),
            batch=batch,
            n=n,
        )
    return out


def _check_kernel(device: str) -> float | None:
    x = torch.tensor([[1.0, 2, 5, 4]], device=device)
    if not supports_cpu_kernels(x):
        return None
    return compute_error(
        apply_variation_prox(x, x.new_full((1, 1), 2)), torch.tensor([[2.5, 2.5, 3.5, 3.5]])
    )


register_check("fused lasso", _check_kernel)
