"""Simulated measurement noise. It imports no torch, so that NumPy-only callers start quickly."""

import math
from typing import Any

import numpy as np


def add_noise(y: Any, snr_db: Any, generator: Any, rms: Any = None) -> Any:
    """Return `y` plus white Gaussian noise, which is circular if `y` is complex.

    Args:
        y: A tensor on any device, or a NumPy array.
        snr_db: The ratio in dB of `rms` to the noise's root mean square, or None for no noise.
        generator: A CPU `torch.Generator` for a tensor, and a NumPy `Generator` for an array.
        rms: The reference level. Like `snr_db`, it is a number or broadcasts with `y`. The default
            is the root mean square of all of `y`.
    """
    if snr_db is None:
        return y
    if isinstance(y, np.ndarray):
        is_complex = y.dtype.kind == "c"
        parts = generator.standard_normal((*y.shape, 1 + is_complex))
        noise = (parts.view(complex) / 2**0.5 if is_complex else parts)[..., 0].astype(y.dtype)
    else:
        noise = y.new_empty(y.shape, device="cpu").normal_(generator=generator).to(y.device)
    noise *= (compute_rms(y) if rms is None else rms) * 10 ** (-snr_db / 20)
    return y + noise


def compute_rms(y: Any) -> float:
    """Return the root mean square of `y`, in float64 because the square of 1e-21 underflows."""
    magnitudes = abs(y).astype(float) if isinstance(y, np.ndarray) else y.detach().abs().double()
    return math.sqrt((magnitudes * magnitudes).mean())
