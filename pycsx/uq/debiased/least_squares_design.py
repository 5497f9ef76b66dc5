"""Ordinary least squares, for a matrix with more rows than columns. Its t intervals are exact."""

from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from pycsx.sensing import Matrix
from pycsx.solvers import Lasso
from pycsx.solvers.linear import to_double
from pycsx.solvers.system import System
from pycsx.uq.debiased.dense_system import (
    make_offset_basis,
    normalize_columns,
    propagate_unit_noise,
)
from pycsx.uq.debiased.design import DebiasedFit, Design, compute_energy, resolve_lasso, solve_lasso

_OFFSET_SIGNIFICANCE = 0.01  # of the F test that decides whether to fit an offset


class _Regression(NamedTuple):
    """Least squares on the columns of A and, optionally, those of an offset."""

    columns: Matrix
    inverse: Matrix
    residual_df: int
    is_identifiable: Tensor
    # For unit noise:
    variance: Tensor
    sample_variance: Tensor
    offset_variance: float

    def compute_residual_energy(self, y: Tensor) -> Tensor:
        return compute_energy(y - self.columns.apply(self.inverse.apply(y)))


class LeastSquaresDesign(Design):
    """`matrix` is `system.to_dense`, and `y` has its rows. The LASSO provides only the estimate."""

    is_variance_proportional_to_noise = True

    def __init__(self, system: System, matrix: Tensor, dtype: torch.dtype) -> None:
        self._basis = system.basis
        matrix, self._norms = normalize_columns(matrix, self._basis is not None)
        self._lasso = Lasso(Matrix(Matrix(matrix).to_dense(dtype, matrix.device)))
        self._offset_basis = make_offset_basis(matrix, system.operator.real_signals)
        self._plain = self._factorize(matrix)
        self._with_offset = self._factorize(torch.cat([matrix, self._offset_basis.mT], dim=1))
        self.is_identifiable = self._plain.is_identifiable

    def estimate_noise(self, y: Tensor, intercept: bool | None) -> Tensor:
        return self._select_model(to_double(y), intercept)[1]

    def debias(self, y: Tensor, intercept: bool | None, noise: Tensor | None) -> DebiasedFit:
        plain, full, n = self._plain, self._with_offset, len(self._norms)
        dtype, y = y.dtype, to_double(y)
        has_offset, estimated_noise, df = self._select_model(y, intercept)
        solution = full.inverse.apply(y).where(has_offset, 0)
        center = solution[:, :n].where(has_offset, plain.inverse.apply(y))
        y = (y - solution[:, n:] @ self._offset_basis.to(y)).to(dtype)
        rank = y.shape[1] - plain.residual_df
        estimate = resolve_lasso(self._lasso, y, rank, solve_lasso(self._lasso, y, rank)).x
        noise = estimated_noise if noise is None else noise
        return DebiasedFit(
            estimate / self._norms,
            center / self._norms,
            noise * full.variance.where(has_offset, plain.variance),
            noise * full.sample_variance.where(has_offset, plain.sample_variance),
            (df + 0 * estimated_noise).where(center.isfinite().all(dim=1, keepdim=True), torch.nan),
            (noise * full.offset_variance).clamp_min(1e-300).where(has_offset, 0),
            noise,
        )

    def _select_model(self, y: Tensor, intercept: bool | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return whether each signal gets an offset, its noise variance and its df: `[B, 1]`."""
        plain, full = self._plain, self._with_offset
        energy, full_energy = plain.compute_residual_energy(y), full.compute_residual_energy(y)
        has_offset = torch.full_like(energy, bool(intercept), dtype=torch.bool)
        offset_df, part_count = plain.residual_df - full.residual_df, 1 + y.is_complex()
        if intercept is None and offset_df and full.residual_df:
            critical_value = scipy.special.fdtri(
                part_count * offset_df, part_count * full.residual_df, 1 - _OFFSET_SIGNIFICANCE
            )
            threshold = critical_value * offset_df / full.residual_df * full_energy
            has_offset = energy - full_energy > threshold + 1e-24 * compute_energy(y)
        df = torch.where(has_offset, full.residual_df, plain.residual_df).double()
        return has_offset, full_energy.where(has_offset, energy) / df, df

    def _factorize(self, columns: Tensor) -> _Regression:
        inverse, n = torch.linalg.pinv(columns, rtol=1e-6), len(self._norms)
        resolution = (inverse * columns.mT).sum(dim=1).real
        is_identifiable = resolution > 1 - 1e-10
        estimator = inverse[:n] / self._norms[:, None]
        variances = propagate_unit_noise(estimator, is_identifiable[:n], self._basis)[:2]
        measurement_count = len(columns) // len(self._offset_basis)
        offset_variances = compute_energy(inverse[n:])[:, 0].where(is_identifiable[n:], torch.inf)
        return _Regression(
            Matrix(columns),
            Matrix(inverse),
            len(columns) - round(float(resolution.sum())),
            is_identifiable[:n],
            *variances,
            float(offset_variances.sum()) / measurement_count,
        )
