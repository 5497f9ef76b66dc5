"""Common code of the Hadamard and wavelet ops, which preserve the shape."""

import torch
from torch import Tensor


def allocate_transform(x: Tensor, axes: int) -> Tensor:
    """Validate `x` for a transform of its last `axes` axes, and allocate the output."""
    if x.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise TypeError(f"x must be float32, float64, complex64 or complex128, got {x.dtype}")
    if x.dim() < axes:
        raise ValueError(f"x must have at least {axes} axes, got shape {tuple(x.shape)}")
    return x.new_empty(x.shape)
