"""The base classes of the designs that debias the LASSO."""

import abc
import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.linalg import multiply_real_parts
from pycsx.sensing import Operator
from pycsx.solvers import ConvergenceWarning, Lasso, lasso_path
from pycsx.solvers.lam_selection import compute_max_risk_ratio, estimate_risk
from pycsx.solvers.linear import to_double
from pycsx.solvers.system import System

# The selected lam minimizes a noisy risk estimate, so intervals at that lam are too narrow.
_LAM_FACTOR = 1.4
_MAX_NONZEROS_PER_ROW = {False: 0.9, True: 1.3}  # by whether the signals are complex
_PATH_LENGTH, _PATH_TOL, _MIN_PATH_LAM = 14, 5e-3, 0.1  # the lam is relative to the noise
_MAX_GAP = 1e-2  # above this relative duality gap, the solver has failed
# An offset is fitted if it correlates with the residual more than any column by this factor,
_MIN_OFFSET_CORRELATION_RATIO = 1.1
# and if its estimate then exceeds this many standard errors.
_MIN_OFFSET_Z_SCORE = 3.0


class LassoSolution(NamedTuple):
    """Coefficients `[B, N]` and their `lam` `[B, 1]`, in float64. `lam` is NaN after a failure."""

    x: Tensor
    lam: Tensor


class DebiasedFit(NamedTuple):
    """The result for a batch, in float64. A variance is infinite where A supports no interval.

    Attributes:
        estimate: The LASSO's coefficients `[B, N]`.
        center: The debiased coefficients `[B, N]`.
        variance: The variance `[B, N]` of `center`.
        sample_variance: The variance `[B, N]` of `center` mapped through the basis.
        df: The degrees of freedom `[B, 1]` of the variances; NaN after a failure.
        offset_variance: The variance `[B, 1]` of the offset; 0 where none was fitted.
        noise: The variance `[B, 1]` of the noise in one row.
    """

    estimate: Tensor
    center: Tensor
    variance: Tensor
    sample_variance: Tensor
    df: Tensor
    offset_variance: Tensor
    noise: Tensor


class Design(abc.ABC):
    """The precomputation for one A and basis, which serves all signals.

    In each method, `y` is a batch `[B, rows]`, and `intercept` says whether to fit a constant
    offset in `y`: always, never, or (None) where it is detected.
    """

    is_identifiable: Tensor  # [N]: whether A supports an interval for each coefficient
    is_variance_proportional_to_noise = False

    @abc.abstractmethod
    def estimate_noise(self, y: Tensor, intercept: bool | None) -> Tensor:
        """Return the noise variance `[B, 1]` of one row."""

    @abc.abstractmethod
    def debias(self, y: Tensor, intercept: bool | None, noise: Tensor | None) -> DebiasedFit:
        """Fit a batch. `noise` is the variance `[B, 1]` of one row, or None to estimate it."""

    def compute_null_ratio(self, df: Tensor) -> Tensor | float:
        """Return a zero coefficient's standard deviation, relative to that of its `DebiasedFit`."""
        return 1.0


class SparseDesign(Design):
    """A design with too few rows for least squares, whose intervals rely on sparsity."""

    operator: Operator
    lasso: Lasso
    offset_basis: Tensor  # orthonormal rows that span the constant offsets
    row_count: float  # the noise's degrees of freedom, real or complex
    rank: int
    orthogonality: float  # 1 for orthonormal columns, and m / N for orthonormal rows

    def __init__(self, system: System, dtype: torch.dtype, device: torch.device) -> None:
        A, self.dtype = system.operator, dtype
        weights = torch.full((1, A.shape[0]), 1 / A.shape[0], dtype=torch.float64, device=device)
        means = A.apply_adjoint(torch.cat([weights, 1j * weights]) if A.real_signals else weights)
        self._squared_column_means = multiply_real_parts(means, means).sum(dim=0)
        self._offset_noise_gain = len(means) / A.shape[0]

    @abc.abstractmethod
    def compute_residual_df(self, solution: LassoSolution) -> Tensor:
        """Return the degrees of freedom `[B, 1]` that are left to the residual."""

    @abc.abstractmethod
    def debias_solution(
        self, y: Tensor, solution: LassoSolution, noise: Tensor, is_noise_known: bool
    ) -> DebiasedFit:
        """Debias `solution` for a `y` without offset."""

    def estimate_noise(self, y: Tensor, intercept: bool | None) -> Tensor:
        return self._estimate_noise(*self._remove_offset(y, intercept))

    def debias(self, y: Tensor, intercept: bool | None, noise: Tensor | None) -> DebiasedFit:
        return self.debias_selected(*self._remove_offset(y, intercept), intercept, noise)

    def debias_selected(
        self,
        y: Tensor,
        selected: LassoSolution,
        has_offset: Tensor,
        intercept: bool | None = False,
        noise: Tensor | None = None,
    ) -> DebiasedFit:
        """Finish `debias` for `y` less its offset, and its solution at the selected lam."""
        solution = resolve_lasso(self.lasso, y, self.rank, selected)
        is_noise_known = noise is not None
        noise = self._estimate_noise(y, selected, has_offset) if noise is None else noise
        fit = self.debias_solution(y, solution, noise, is_noise_known)
        offset_variance = fit.offset_variance
        if has_offset.any():
            # The offset takes one df, and removes part of each column from the residual.
            fractions = self._fraction_orthogonal_to_offset
            fractions = fractions if intercept else fractions.where(fractions > 0, 1)
            step = (fit.center - fit.estimate) / fractions.where(fractions > 0, 1)
            variance = fit.variance * (1 + 1 / (2 * fit.df)) / fractions
            variance = variance.nan_to_num(torch.inf, torch.inf)
            # The offset's estimate is mean(y - A center).
            terms = (variance * self._squared_column_means).nan_to_num(0, torch.inf)
            total = noise * self._offset_noise_gain + terms.sum(dim=1, keepdim=True)
            offset_variance = total.clamp_min(1e-300).where(has_offset, 0)
            fit = fit._replace(
                center=(fit.estimate + step).where(has_offset, fit.center),
                variance=variance.where(has_offset, fit.variance),
            )
        return fit._replace(df=fit.df + 0 * solution.lam, offset_variance=offset_variance)

    def _estimate_noise(self, y: Tensor, solution: LassoSolution, has_offset: Tensor) -> Tensor:
        """The closer to orthogonal the columns are, the more noise the LASSO absorbs. The last
        factor corrects that. Its exponent is fitted to simulations, and is usually near 0."""
        energy = compute_energy(y - self.operator.apply(solution.x))
        df = self.compute_residual_df(solution)
        df = (df - 1).maximum(df / 2).where(has_offset, df)
        return energy / df * (self.row_count / df) ** (0.6 * self.orthogonality**4)

    def _remove_offset(
        self, y: Tensor, intercept: bool | None
    ) -> tuple[Tensor, LassoSolution, Tensor]:
        """Return `y` less its offset, the LASSO of that, and whether `[B, 1]` one was fitted."""
        if y.shape[1] <= len(self.offset_basis):  # no row would remain; the result is flagged
            intercept = False
        has_offset = torch.full((len(y), 1), bool(intercept), device=y.device)
        if intercept:
            return *self._fit_offset(y), has_offset
        solution = solve_lasso(self.lasso, y, self.rank)
        if intercept is False or not len(indices := self._find_offset_candidates(y, solution)):
            return y, solution, has_offset
        centered, refit = self._fit_offset(y[indices])
        offset = project(y[indices] - self.operator.apply(refit.x), self.offset_basis)
        # What a constant column can explain is left to its coefficient.
        is_constant = self._fraction_orthogonal_to_offset == 0
        coefficients = self.operator.apply_adjoint(offset) / self._column_power
        coefficients = (coefficients / is_constant.sum()).where(is_constant, 0)
        explained = self.operator.apply(coefficients)
        offset, centered = offset - explained, (centered + explained).to(y.dtype)
        refit = refit._replace(x=refit.x + coefficients)
        residual_energy = compute_energy(centered - self.operator.apply(refit.x))
        variance = residual_energy * self.row_count / self.compute_residual_df(refit).square()
        is_significant = (compute_energy(offset) > _MIN_OFFSET_Z_SCORE**2 * variance)[:, 0]
        indices, y = indices[is_significant], y.clone()
        y[indices], has_offset[indices] = centered[is_significant], True
        solution.x[indices], solution.lam[indices] = (part[is_significant] for part in refit)
        return y, solution, has_offset

    def _find_offset_candidates(self, y: Tensor, solution: LassoSolution) -> Tensor:
        """Return the indices of the signals whose LASSO would select a constant column.

        If A has such a column, none would: the offset is then part of that coefficient.
        """
        residual = y - self.operator.apply(solution.x)
        correlation = compute_energy(project(residual, self.offset_basis)).sqrt()
        max_correlation = self.operator.apply_adjoint(residual).abs().amax(dim=1, keepdim=True)
        threshold = _MIN_OFFSET_CORRELATION_RATIO * max_correlation / self._column_rms
        return (correlation > threshold)[:, 0].nonzero()[:, 0]

    def _fit_offset(self, y: Tensor) -> tuple[Tensor, LassoSolution]:
        """Solve the LASSO with an offset that is not penalized. Return `y` less that offset."""
        precise = to_double(y)
        centered, rank = self._centering.apply(precise), self.rank - len(self.offset_basis)
        solution = solve_lasso(self._centered_lasso, centered.to(y.dtype), rank)
        signal_mean = project(self.operator.apply(solution.x), self.offset_basis)
        return (self._centering.apply_adjoint(centered) + signal_mean).to(y.dtype), solution

    @functools.cached_property
    def _centering(self) -> Operator:
        return _OrthogonalComplement(self.offset_basis)

    @functools.cached_property
    def _centered_lasso(self) -> Lasso:
        centered = self._centering @ self.operator
        if (matrix := self.operator.get_matrix()) is None:
            return Lasso(centered)
        return Lasso(centered.to_dense(self.dtype, matrix.device))

    @functools.cached_property
    def _column_power(self) -> Tensor:
        return self.operator.compute_column_norms(self.offset_basis.device).square()

    @functools.cached_property
    def _column_rms(self) -> float:
        return float(self._column_power[self._column_power > 0].mean().sqrt())

    @functools.cached_property
    def _fraction_orthogonal_to_offset(self) -> Tensor:
        """Of each column's energy. It is 0 for a constant column."""
        overlaps = self.operator.apply_adjoint(self.offset_basis)
        fractions = 1 - multiply_real_parts(overlaps, overlaps).sum(dim=0) / self._column_power
        return fractions.nan_to_num(1, 1, 1).masked_fill(fractions.abs() < 1e-6, 0).clamp_min(0)


class _OrthogonalComplement(Operator):
    """Coordinates in the complement of the rows of `basis`, by Householder reflections.

    Unlike a projection it has orthonormal rows, so a fast transform keeps its fast solver.
    """

    orthonormal_rows = True

    def __init__(self, basis: Tensor) -> None:
        self.rank, size = basis.shape
        super().__init__(size - self.rank, size)
        self.reflectors, self.scales = torch.geqrf(basis.mT)
        self.is_complex = basis.is_complex()

    def apply(self, x: Tensor) -> Tensor:
        return self._reflect(x, transpose=True)[:, self.rank :].contiguous()

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return self._reflect(torch.nn.functional.pad(y, (self.rank, 0)), transpose=False)

    def _reflect(self, rows: Tensor, transpose: bool) -> Tensor:
        rows = rows.to(rows.dtype.to_complex()) if self.is_complex else rows
        reflectors, scales = self.reflectors.to(rows), self.scales.to(rows)
        return torch.ormqr(reflectors, scales, rows.mT, transpose=transpose).mT.contiguous()


def project(y: Tensor, basis: Tensor) -> Tensor:
    """Project each row of `y` onto the orthonormal rows of `basis`, in the precision of `y`."""
    dtype = y.dtype.to_complex() if basis.is_complex() else y.dtype
    basis = basis.to(y.device, dtype)
    return y.to(dtype) @ basis.mH @ basis


def compute_energy(batch: Tensor) -> Tensor:
    """Return each row's squared norm, of shape `[B, 1]`."""
    return multiply_real_parts(batch, batch).sum(dim=1, keepdim=True)


def compute_complex_df(magnitudes: Tensor, thresholds: Tensor) -> Tensor:
    """Return each complex coefficient's df, which is below 1 as shrinkage also damps its phase."""
    return torch.where(magnitudes > 0, 1 - thresholds / (2 * (magnitudes + thresholds)), 0)


def select_lam_on_path(A: Tensor, y: Tensor, rank: int, noise_std: Tensor) -> LassoSolution:
    """Select lam by the solver's criterion, for a matrix of unit columns and `y` with known noise.

    The solver's own search must also rule out that `y` is noiseless. For few rows, that takes five
    times as long as the path.
    """
    max_lam = (y @ A.conj()).abs().amax(dim=1)
    ratios = (_MIN_PATH_LAM * noise_std[:, 0] / max_lam).to(max_lam)
    lams = max_lam * ratios ** torch.linspace(0, 1, _PATH_LENGTH).to(ratios)[:, None]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        x = lasso_path(A, y, lams, tol=_PATH_TOL, progress=False).x
    df = (x != 0).sum(dim=2)
    if x.is_complex():
        df = compute_complex_df(x.abs(), lams[..., None]).sum(dim=2)
    risks = estimate_risk((y - x @ A.mT).norm(dim=2), df, len(A))
    # Like the solver, ignore the lams after the risk has risen or the support has become dense.
    has_risen = risks > compute_max_risk_ratio(rank) * risks.cummin(dim=0).values
    is_past_minimum = (has_risen | (df > _MAX_NONZEROS_PER_ROW[False] * rank)).cumsum(dim=0) > 0
    best = risks.masked_fill(is_past_minimum, torch.inf).argmin(dim=0)
    signals = torch.arange(len(y), device=y.device)
    return LassoSolution(to_double(x[best, signals]), lams[best, signals, None].double())


def resolve_lasso(lasso: Lasso, y: Tensor, rank: int, selected: LassoSolution) -> LassoSolution:
    """Solve again at the lam for intervals, starting from the solution at the selected lam."""
    return solve_lasso(lasso, y, rank, LassoSolution(selected.x, selected.lam * _LAM_FACTOR))


def solve_lasso(
    lasso: Lasso, y: Tensor, rank: int, start: LassoSolution | None = None
) -> LassoSolution:
    """Solve at `start.lam`, or select lam. It is doubled until the residual keeps some df."""
    scale = y.abs().amax(dim=1, keepdim=True).double()
    scale = scale.where((scale > 0) & scale.isfinite(), 1)
    y = (y / scale).to(y.dtype)
    if start is None:
        result = lasso.solve(y, warn=False)
    else:
        x0, lam = (start.x / scale).nan_to_num(0, 0, 0), (start.lam / scale).nan_to_num(0, 0)
        result = lasso.solve(y, lam[:, 0], x0=x0, warn=False)
    x, lam, gap = result.x.flatten(1), result.lam.clone(), result.gap
    max_count = max(1, _MAX_NONZEROS_PER_ROW[x.is_complex()] * rank)
    while (is_dense := (x.count_nonzero(dim=1) > max_count) & (lam > 0) & gap.isfinite()).any():
        lam[is_dense] *= 2
        result = lasso.solve(y[is_dense], lam[is_dense], x0=x[is_dense], warn=False)
        x[is_dense], gap[is_dense] = result.x.flatten(1), result.gap
    return LassoSolution(x * scale, lam.where(gap < _MAX_GAP, torch.nan)[:, None] * scale)
