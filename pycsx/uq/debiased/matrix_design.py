"""Debiases the LASSO for a matrix with any spectrum, correlated columns or a non-zero mean.

Let M be the correction matrix and s the eigenvalues of A M. The c that solves
sum(c s / (1 + c s)) = df corresponds to VAMP's variance ratio. With a = df / N,

    center = x + g M (y - A x),   g = c (1 - a) / a,

and the variance is also VAMP's. For independent rows, g = m / (m - df) and the variance is
|M[j]|^2 |y - A x|^2 m / (m - df)^2, which is Bellec and Zhang's adjustment.
"""

import functools
from collections.abc import Callable, Sequence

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
from pycsx.uq.debiased.design import (
    DebiasedFit,
    LassoSolution,
    SparseDesign,
    compute_complex_df,
    compute_energy,
    select_lam_on_path,
)
from pycsx.uq.debiased.nodewise_regression import compute_nodewise_residuals
from pycsx.uq.debiased.simulated_inflation import Inflation, simulate_inflation
from pycsx.uq.debiased.spectral_trimming import find_attenuations

# Independent columns have a mean squared correlation of 1 / m, and one in ten has a regressor.
_MAX_CORRELATION_EXCESS, _MAX_REGRESSED_FRACTION = 1.25, 0.3


class MatrixDesign(SparseDesign):
    """`matrix` is `system.to_dense`, and `y` has its rows. Both are trimmed and then normalized."""

    def __init__(self, system: System, matrix: Tensor, dtype: torch.dtype) -> None:
        super().__init__(system, dtype, matrix.device)
        self._matrix = matrix
        offset_basis = make_offset_basis(matrix, system.operator.real_signals)
        matrix, norms = normalize_columns(matrix, system.basis is not None)
        self._attenuations = find_attenuations(matrix, offset_basis)
        matrix, trimmed_norms = normalize_columns(self._trim(matrix.mT).mT, has_basis=False)
        self._norms, self._column_count = norms * trimmed_norms, int(matrix.any(dim=0).sum())
        self.offset_basis = torch.linalg.qr(self._trim(offset_basis).mT).Q.mT
        identity = torch.eye(len(matrix), dtype=torch.float64, device=matrix.device)
        self.row_count = float(compute_energy(self._trim(identity)).sum())
        self.operator = Matrix(matrix.contiguous())
        self.lasso = Lasso(Matrix(self.operator.to_dense(dtype, matrix.device)))

        residuals = compute_nodewise_residuals(matrix)
        energy = compute_energy(residuals)
        regressed_count = int(((energy < 1 - 1e-6) & (energy > 0)).sum())
        count, gram_energy = self._column_count, float(compute_energy(matrix @ matrix.mH).sum())
        self._is_correlated = (
            regressed_count > _MAX_REGRESSED_FRACTION * count
            or (gram_energy - count) * len(matrix) > _MAX_CORRELATION_EXCESS * count**2
        )
        correction = torch.where(energy > 0, residuals.conj() / energy, matrix.mH)
        product = matrix @ correction
        self._correction, self.is_identifiable = Matrix(correction), energy[:, 0] > 0
        self._spectrum = torch.linalg.eigvalsh((product + product.mH) / 2).clamp_min(0)
        self.rank = min(int((self._spectrum > 1e-10).sum()), round(self.row_count))
        self.orthogonality = min(1, self._column_count / float(self._spectrum.square().sum()))
        self._variance, self._sample_variance, self._unobserved_variance = propagate_unit_noise(
            correction / self._norms[:, None], self.is_identifiable, system.basis
        )

    def estimate_noise(self, y: Tensor, intercept: bool | None) -> Tensor:
        return super().estimate_noise(self._trim(y), intercept)

    def debias(self, y: Tensor, intercept: bool | None, noise: Tensor | None) -> DebiasedFit:
        fit = super().debias(self._trim(y), intercept, noise)
        return fit if self._inflation is None else self._inflation.apply(fit)

    def compute_null_ratio(self, df: Tensor) -> Tensor | float:
        if (inflation := self._inflation) is None:
            return 1.0
        return inflation.null_factor / inflation.interpolate_factors(df)

    def compute_residual_df(self, solution: LassoSolution) -> Tensor:
        return self.row_count - self._solve_adjustment(solution)[0]

    def debias_solution(
        self, y: Tensor, solution: LassoSolution, noise: Tensor, is_noise_known: bool
    ) -> DebiasedFit:
        x, residual = solution.x, y - self.operator.apply(solution.x)
        df, gain, ratio = self._solve_adjustment(solution)
        residual_df, energy = self.row_count - df, compute_energy(residual)
        damping = 1 / (1 + ratio * self._spectrum)
        transfer = self._spectrum * damping
        # The residual's energy beyond that of the noise comes from the estimate's own error.
        excess = (energy - noise * residual_df) / (transfer * damping).sum(1, True)
        excess = excess if is_noise_known else excess.clamp_min(0)
        aliasing = self._column_count * compute_energy(transfer) / transfer.sum(1, True) ** 2 - 1
        variance = gain * noise + aliasing.clamp_min(0) * excess
        # A noise estimate that is too low by chance must not narrow the intervals.
        variance = variance.maximum(gain * energy / residual_df)
        # In the null space of A, a sample is as uncertain as the estimate.
        unobserved = (ratio * noise + excess.clamp_min(0)) * self._unobserved_variance
        return DebiasedFit(
            x / self._norms,
            (x + gain * self._correction.apply(residual)) / self._norms,
            variance * self._variance,
            variance * self._sample_variance + unobserved,
            residual_df / 2,  # because the LASSO's df is as noisy as its residual
            torch.zeros_like(noise),
            noise,
        )

    @functools.cached_property
    def _inflation(self) -> Inflation | None:
        def debias(y: Tensor, noise_std: Tensor) -> DebiasedFit:
            dtype = self.dtype.to_complex() if y.is_complex() else self.dtype.to_real()
            y, matrix = self._trim(y).to(dtype), self.operator.to_dense(dtype, y.device)
            selected = select_lam_on_path(matrix, y, self.rank, noise_std)
            return self.debias_selected(y, selected, torch.zeros_like(noise_std, dtype=torch.bool))

        if not self._is_correlated:
            return None
        return simulate_inflation(self._matrix, self._norms, debias)

    def _trim(self, y: Tensor) -> Tensor:
        dtype = y.dtype
        for attenuation in self._attenuations:
            y = attenuation.apply(to_double(y))
        return y.to(dtype.to_complex() if y.is_complex() else dtype)

    def _solve_adjustment(self, solution: LassoSolution) -> Sequence[Tensor]:
        """Return df, g and c, each `[B, 1]`. For complex signals, df depends on g."""
        x, lam = solution
        if not x.is_complex():
            counts = x.count_nonzero(dim=1).clamp_max_(len(self._spectrum))
            return self._adjustment_table[:, counts].unbind()
        magnitudes = x.abs()
        return self._bisect_adjustment(
            len(x), lambda gain: compute_complex_df(magnitudes, gain * lam).sum(dim=1, keepdim=True)
        )

    @functools.cached_property
    def _adjustment_table(self) -> Tensor:
        """The adjustments `[3, rows + 1, 1]` of real signals, by their number of non-zeros."""
        counts = torch.arange(len(self._spectrum) + 1, device=self._spectrum.device)[:, None]
        return torch.stack(self._bisect_adjustment(len(counts), lambda _: counts))

    def _bisect_adjustment(
        self, count: int, compute_target_df: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Find the c in `exp([-25, 25])` at which df equals its target, a function of g."""
        log_ratio, inverse_spectrum = self._spectrum.new_zeros(count, 1), 1 / self._spectrum
        for step in range(1, 21):
            ratio = log_ratio.exp()
            total = (inverse_spectrum + ratio).reciprocal_().sum(dim=1, keepdim=True)
            df = ratio * total
            gain = (self._column_count - df).clamp_min(1) / total
            log_ratio += torch.where(df < compute_target_df(gain), 25 / 2**step, -25 / 2**step)
        return df, gain, ratio
