"""Conversion and validation of `A`, `y` and `sigma` for all interval methods."""

import math
from typing import Any

import torch
from torch import Tensor

from pycsx._core.arguments import Array, as_floating, as_tensor, flatten_batch
from pycsx._core.linalg import as_real_tensor
from pycsx.sensing import Operator


def as_batch(y: object, A: Operator, name: str = "y") -> tuple[Tensor, tuple[int, ...]]:
    """Return `y` with one batch axis, as `[B, m]` or `[B, *output_shape]`, and its batch shape."""
    values = as_floating(as_tensor(y, name))
    if values.shape[1:] == A.output_shape:  # the usual case, which needs no reshape
        return values, (values.shape[0],)
    flat, batch_shape = flatten_batch(values, A.output_shape, name)
    return flat.view(len(flat), *values.shape[len(batch_shape) :]), batch_shape


def convert_pandas(value: Any) -> Any:
    """Return a DataFrame or Series as a NumPy array, and any other value unchanged."""
    # The product gives boolean and integer columns the dtype of the others.
    return (value * 1.0).to_numpy() if hasattr(value, "iloc") else value


def compute_column_power(A: Operator, device: torch.device) -> Tensor:
    """Return the squared norms `[N]` of the columns, in float64."""
    power = A.compute_column_norms(device).square()
    if not 0 < (mean := float(power.mean())) < math.inf:
        raise ValueError(f"A must be finite and not zero, got columns of squared norm {mean}")
    return power


def validate_sigma(sigma: float | Array, batch_shape: tuple[int, ...]) -> Tensor:
    """Return each signal's noise level `[B, 1]`, in float64."""
    values = as_real_tensor(sigma, "sigma").double()
    if values.shape not in ((), batch_shape) or not ((values >= 0) & values.isfinite()).all():
        raise ValueError(
            f"sigma must be finite and at least 0, as a number or of shape {batch_shape}, got "
            f"{sigma if values.dim() == 0 else f'shape {tuple(values.shape)}'}"
        )
    return values.expand(batch_shape).reshape(-1, 1)
