"""Scores of recovered signals."""

from collections.abc import Callable

import torch
from torch import Tensor

from pycsx.models import CodecModel

BITS = 12
SUCCESS_NMSE = 0.01


def compute_nmse(estimate: Tensor, x: Tensor) -> Tensor:
    """Return `|estimate - x|^2 / |x|^2` for each signal, in float64. NaN scores infinity.

    `x` is real, so the imaginary part of an estimate from a complex operator is dropped.
    """
    x = x.flatten(1).double()
    errors = (estimate.real.flatten(1) - x).square().sum(dim=1) / x.square().sum(dim=1)
    return errors.nan_to_num(torch.inf, torch.inf)


def make_quantizing_encoder(
    codec: CodecModel, training_signals: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return `codec.encode` followed by a 12-bit quantizer for each measurement.

    A quantizer spans twice the range that the training signals need, and clips beyond that.
    """
    with torch.no_grad():
        low, high = codec.encode(training_signals).aminmax(dim=0)
    center, half_range = (low + high) / 2, 2 ** (BITS - 1)
    step = ((high - low) / half_range).clamp_min(torch.finfo(low.dtype).tiny)
    return lambda x: (
        ((codec.encode(x) - center) / step).round().clamp(-half_range, half_range - 1) * step
        + center
    )


def compute_metrics(estimate: Tensor, x: Tensor) -> dict[str, float]:
    """Return the mean NMSE, the success rate, and the PSNR and PRD of the pooled error."""
    errors, x = compute_nmse(estimate, x), x.flatten(1).double()
    error = (errors * x.square().mean(dim=1)).mean()
    return {
        "nmse": errors.mean().item(),
        "psnr": 10 * ((x.max() - x.min()).square() / error).log10().item(),
        "prd": 100 * (error / x.var(dim=1, correction=0).mean()).sqrt().item(),
        "success": (errors <= SUCCESS_NMSE).double().mean().item(),
    }
