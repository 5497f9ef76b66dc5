"""The statistics of a recovered batch that need no true signals."""

from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.linalg import as_real_parts
from pycsx.sensing import Operator

SCALE_FEATURE = 2  # the index of |y| among the features


class ResidualStatistics(NamedTuple):
    """A recovered batch and its residual `r = y - A estimate`.

    Attributes:
        estimate: The recovered signals `[B, N]`.
        gradient: `A' r`, of shape `[B, N]` and contiguous.
        residual_norm: `|r|`, of shape `[B, 1]`, and at least the rounding error of `y`.
        measurement_norm: `|y|`, of shape `[B, 1]`.
        df_fraction: The estimate's degrees of freedom per measurement, of shape `[B, 1]`.
    """

    estimate: Tensor
    gradient: Tensor
    residual_norm: Tensor
    measurement_norm: Tensor
    df_fraction: Tensor

    def compute_features(self) -> Tensor:
        """Return features `[B, 3]` that measure each signal's noise, sparsity and scale."""
        relative_residual = self.residual_norm / self.measurement_norm
        return torch.cat([relative_residual, self.df_fraction, self.measurement_norm], dim=1)

    def to_basis(self, basis: Operator) -> ResidualStatistics:
        estimate, gradient = map(basis.apply_adjoint, (self.estimate, self.gradient))
        return self._replace(estimate=estimate, gradient=gradient.clone())

    def compute_roughness(self) -> Tensor:
        return compute_norms(self.estimate.diff(dim=1))


def estimate_df_fraction(
    coefficients: Tensor, activity_scale: Tensor, residual_norm: Tensor, real_row_count: int
) -> Tensor:
    """Each real part counts `min(1, |part| * activity_scale / residual_norm)` toward df."""
    parts = as_real_parts(coefficients).abs().mul_(activity_scale).clamp_max_(residual_norm)
    return parts.sum(dim=1, keepdim=True).div_(residual_norm * real_row_count).nan_to_num_(0)


def compute_inlier_bounds(features: Tensor) -> Tensor:
    """Return the features' range `[2, 3]`, widened to 3.4 standard deviations of their logs."""
    logs = features.double().cpu().clamp_min(1e-300).log()
    minimum, lower, upper, maximum = logs.quantile(logs.new_tensor([0, 0.25, 0.75, 1]), dim=0)
    margin = 2 * (upper - lower)
    bounds = [minimum.minimum(lower - margin) - 0.02, maximum.maximum(upper + margin) + 0.02]
    log_bounds = torch.stack(bounds)
    return log_bounds.exp().where(log_bounds > -600, 0)


def find_outliers(features: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Return whether each signal has a feature that is out of bounds or NaN."""
    return features.clamp(lower, upper).ne(features).any(dim=1)


def expand_to_real_parts(values: Tensor, batch: Tensor) -> Tensor:
    """Lay out one value per entry so that it multiplies `as_real_parts(batch)`."""
    return values.to(batch.real).repeat_interleave(1 + batch.is_complex())


def compute_norms(batch: Tensor) -> Tensor:
    """Return norms `[B, 1]`. The sum is in float64, because the square of 1e-21 underflows."""
    values = as_real_parts(batch)
    norms: Tensor = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=torch.float64)
    return norms.to(values.dtype)
