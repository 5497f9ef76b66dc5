"""The common part of total variation and the undecimated wavelet penalty."""

import torch
from torch import Tensor

from pycsx.penalties.base import Penalty


class AnalysisNorm(Penalty):
    """The sum of the Euclidean norms along axis 1 of real coefficients `[B, components, ...]`.

    The analysis operator stores a complex coefficient as two components, and maps constants to 0.
    """

    is_homogeneous = is_norm = ignores_offset = True

    def compute_value(self, z: Tensor) -> Tensor:
        return _compute_norms(z).flatten(1).sum(dim=1)

    def prox(self, z: Tensor, step: Tensor) -> Tensor:
        norms = _compute_norms(z)
        return z * torch.where(norms <= step, 0, 1 - step / norms)

    def prox_conjugate(self, p: Tensor, lam: Tensor, step: Tensor) -> Tensor:
        return p * (lam / _compute_norms(p).clamp_min_(lam))

    def compute_dual_norm(self, p: Tensor) -> Tensor:
        return _compute_norms(p).flatten(1).amax(dim=1)

    def estimate_dual_step(self, z: Tensor) -> Tensor:
        return 1 / _compute_norms(z).flatten(1).mean(dim=1)


def split_parts(x: Tensor) -> Tensor:
    """Return `x` `[B, ...]` as a real tensor `[B, parts, ...]`, with two parts if it is complex."""
    return torch.stack([x.real, x.imag], dim=1) if x.is_complex() else x[:, None]


def merge_parts(parts: Tensor) -> Tensor:
    """Invert `split_parts`."""
    return torch.complex(parts[:, 0], parts[:, 1]) if parts.shape[1] == 2 else parts[:, 0]


def _compute_norms(z: Tensor) -> Tensor:
    """`vector_norm` is several times slower than this loop over a short, strided axis."""
    first, *others = z.unbind(1)
    total = first * first
    for component in others:
        total.addcmul_(component, component)
    return total.sqrt()[:, None]
