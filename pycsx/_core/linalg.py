"""Real inner products and probe vectors for batches of real or complex signals."""

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import as_tensor


def multiply_real_parts(a: Tensor, b: Tensor) -> Tensor:
    """Return the real part of `conj(a) * b`, elementwise."""
    return torch.addcmul(a.real * b.real, a.imag, b.imag) if a.is_complex() else a * b


def compute_inner_products(a: Tensor, b: Tensor) -> Tensor:
    """Return the real inner product `[B]` of each pair of signals `[B, ...]`."""
    if a.is_complex():
        a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
    return (a * b).flatten(1).sum(dim=1)


def as_real_parts(batch: Tensor) -> Tensor:
    """Return a real view of `batch` `[B, N]` that interleaves any real and imaginary parts."""
    return torch.view_as_real(batch.resolve_conj()).flatten(1) if batch.is_complex() else batch


def sample_rademacher(size: int, template: Tensor, count: int = 1) -> Tensor:
    """Return reproducible random signs `[count, 1, size]`, with `template`'s dtype and device."""
    signs = torch.randint(2, (count, 1, size), generator=torch.Generator().manual_seed(0))
    return (2 * signs - 1).to(template)


def align_batch(values: Tensor, batch: Tensor) -> Tensor:
    """Return `values` `[B]` or `[B, 1]` as a view `[B, 1, ...]` that broadcasts with `batch`."""
    return values.view(len(values), *[1] * (batch.dim() - 1))


def as_real_tensor(value: object, name: str) -> Tensor:
    """Return a number, sequence or array as a tensor. Masked entries become NaN.

    Raises:
        TypeError: If `value` does not hold real numbers.
    """
    tensor = as_tensor(value if isinstance(value, Tensor) else np.asanyarray(value), name)
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got {tensor.dtype}")
    return tensor


def check_non_negative(values: Tensor, name: str) -> None:
    """Raise a ValueError if `values` has an entry that is negative or not finite."""
    if (invalid := ~(values.isfinite() & (values >= 0))).any():
        raise ValueError(f"{name} must be finite and not negative, got {values[invalid][0].item()}")
