"""The dense matrix of a system, with columns of unit norm."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pycsx._core.arguments import check_finite_matrix
from pycsx.sensing import Operator
from pycsx.uq.debiased.variance_propagation import SquaredOperator

_BASIS_PROBE_COUNT = 256


def find_nonzero_columns(matrix: Tensor, has_basis: bool) -> Tensor:
    """A change of basis turns a zero column into rounding errors, which count as zero."""
    norms: Tensor = vector_norm(matrix, dim=0)
    return norms > (1e-6 * norms.max() if has_basis else 0)


def normalize_columns(matrix: Tensor, has_basis: bool) -> tuple[Tensor, Tensor]:
    """Return `matrix` with unit columns, and the norms `[N]`, which are 1 for zero columns."""
    check_finite_matrix(matrix)
    norms = vector_norm(matrix, dim=0)
    if not norms.max() > 0:
        raise ValueError("A must not be zero, got a matrix of zeros")
    is_nonzero = find_nonzero_columns(matrix, has_basis)
    norms = norms.where(is_nonzero, 1)
    return matrix / norms * is_nonzero, norms


def make_offset_basis(matrix: Tensor, real_signals: bool) -> Tensor:
    """Return orthonormal rows that span the constant offsets in the rows of `System.to_dense`."""
    part_count = 1 + real_signals  # real and imaginary parts alternate
    measurement_count = len(matrix) // part_count
    identity = torch.eye(part_count, dtype=torch.float64, device=matrix.device)
    return identity.repeat(1, measurement_count) / math.sqrt(measurement_count)


def propagate_unit_noise(
    estimator: Tensor, is_identifiable: Tensor, basis: Operator | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the variances `[N]` that `estimator` `[N, m]` makes of white noise of variance 1.

    They are those of the coefficients, those of the samples, and what the samples would have in
    addition if the coefficients were independent.
    """
    variance = vector_norm(estimator, dim=1).square()
    if basis is None:
        variance = variance.where(is_identifiable, torch.inf)
        return variance, variance, torch.zeros_like(variance)
    sample_variance = vector_norm(basis.apply(estimator.mT.contiguous()), dim=0).square()
    squared_basis = SquaredOperator(basis, estimator.device, _BASIS_PROBE_COUNT)
    independent, affected = squared_basis.apply(
        torch.stack([variance, (~is_identifiable).double()])
    )
    return (
        variance.where(is_identifiable, torch.inf),
        sample_variance.where(affected < 1e-20, torch.inf),
        (independent - sample_variance).clamp_min(0),
    )
