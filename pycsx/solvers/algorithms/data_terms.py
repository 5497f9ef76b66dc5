"""The half of a primal-dual iteration that involves the operator, in one form for each kind.

The primal step is preconditioned by a bound on the normal operators of all terms, which the FFT
diagonalizes. The tighter the data term's part of that bound, the fewer iterations are needed.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_matrix
from pycsx._core.linalg import align_batch, compute_inner_products, sample_rademacher
from pycsx.ops.image_filter import filter_on_grid, find_fast_size
from pycsx.ops.total_variation import step_fourier
from pycsx.sensing import Matrix, OrthogonalRows
from pycsx.sensing.circulant import CirculantForm, FourierGrid, crop_signals
from pycsx.sensing.matrices import factorize_rows
from pycsx.solvers.algorithms.base import MAX_FACTORIZED_SIZE, State
from pycsx.solvers.linear import estimate_largest_eigenvalue
from pycsx.solvers.problem import Problem

type SubtractPenalties = Callable[[Tensor | None], Tensor]  # x -> x - sum(K' dual)

RELAXATION = 1.8
# Rows that are not orthogonal take the dual steps of rows whose power is this multiple of the mean
# of the spectrum that bounds A'A.
_CIRCULANT_POWER_RATIO, _PROBED_POWER_RATIO = 2.7, 0.55
_MIN_LENSLESS_DYNAMIC_RANGE = 1000  # a blur's is about the number of pixels that it covers
_MIN_AVERAGE_RATIO = 0.5  # of a kernel's sum to that of its magnitudes, if it computes local means
_MIN_RELATIVE_WEIGHT = 1e-4  # a sample that is measured more weakly starts at the mean
_PROBE_COUNT = 8
_MIN_FLOOR_RATIO = 3  # over the mean eigenvalue; the floor covers what is not shift-invariant
_MAX_BOUND_FACTOR = 6  # a larger factor on the estimated spectrum calls for a higher floor


class DataTerm:
    """The data term of orthogonal rows, or of rows with one bound on their power.

    Attributes:
        rows: The operator that the iteration uses, and the powers that scale its dual steps.
        grid: The FFT of the preconditioner, or None if that is a scalar.
        spectrum: A bound on `A' A`, with each row divided by its norm: a scalar or a value per bin.
        padding_ratio: The dual step that holds padding at zero, over the data term's.
        dispersion: How unequal the eigenvalues of `A' A` are, from 0 to 1.
        max_step: The limit of the dual step.
        min_step_ratio: The least dual step, over the geometric mean of the penalties' step and
            `mean_power`. It speeds up the smallest eigenvalues of `A' A` when lam is small.
        penalty_step_ratio: A factor on the penalties' dual steps.
        constraint_step_ratio: A constraint's dual step, over `|dual| / |x - mean(x)|`.
        has_original_rows: Whether `rows` are the caller's, and not orthogonal.
    """

    padding_ratio, min_step_ratio, max_step, has_original_rows = 0.0, 0.0, math.inf, False
    penalty_step_ratio, constraint_step_ratio = 1.0, 15.0

    def __init__(self, problem: Problem, rows: OrthogonalRows, grid: FourierGrid | None) -> None:
        real, self._shape = problem.template.real, problem.operator.signal_shape
        self.rows, self.grid, self.spectrum = rows, grid, real.new_ones(())
        self.mean_power = float(rows.power.mean()) or 1.0
        self.dispersion = _compute_dispersion(rows.power)
        power = rows.power[:1] if (rows.power == rows.power[0]).all() else rows.power
        self.row_weights = (1 / power.clamp_min(1e-12 * self.mean_power)).to(real)

    def encode_signals(self, x: Tensor) -> State:
        """Return the entries of the state that represent the signals `x` `[B, *signal_shape]`."""
        return {"x": x}

    def decode_signals(self, state: State) -> Tensor:
        """Invert `encode_signals`. The result may be a view, which the next step changes."""
        return state["x"]

    def derive_entries(self, state: State) -> State:
        """Return the entries that follow from the signals and "y", which `step` keeps current."""
        return {}

    def backproject(self, y: Tensor) -> Tensor:
        """Return a linear estimate of the signals."""
        return self._apply_adjoint(y * self.row_weights)

    def step(self, state: State, subtract_penalties: SubtractPenalties) -> Tensor:
        """Update the signals and "data_dual" in place, and return the extrapolated signals."""
        x, preconditioner = state["x"], state["preconditioner"]
        change = subtract_penalties(self._apply_adjoint(state["data_dual"]))
        if self.grid is None:
            change = change * preconditioner
        else:
            change = self.grid.filter_signals(change, preconditioner)
        extrapolated = x.add(change, alpha=2)
        x.add_(change, alpha=RELAXATION)
        residual = state["y"] - self.rows.operator.apply(extrapolated.flatten(1))
        _ascend_data_dual(state, residual)
        return extrapolated

    def _apply_adjoint(self, y: Tensor) -> Tensor:
        return self.rows.operator.apply_adjoint(y).reshape(len(y), *self._shape)


class _FourierData(DataTerm):
    """A subsampled FFT. The state holds the spectrum of x, so a step needs one pair of FFTs.

    Stored MRI calibrations depend on the iterates: an exact data step converges in fewer
    iterations, but changes their radii by 3%.
    """

    def __init__(self, problem: Problem, rows: OrthogonalRows, mask: Tensor) -> None:
        super().__init__(problem, rows, FourierGrid(tuple(mask.shape), True))
        self._axes = list(range(-mask.dim(), 0))
        self.spectrum = mask.to(self.spectrum, copy=True)  # unmeasured bins take larger steps
        self.spectrum[(0,) * mask.dim()] = 1
        is_measured = mask.flatten().to(problem.template.device)
        self._positions = is_measured.cumsum(0) * is_measured - 1
        self._bins = is_measured.nonzero()[:, 0]

    def encode_signals(self, x: Tensor) -> State:
        return {"x": torch.fft.fftn(x, dim=self._axes, norm="forward").contiguous()}

    def decode_signals(self, state: State) -> Tensor:
        return self._invert(state["x"])

    def step(self, state: State, subtract_penalties: SubtractPenalties) -> Tensor:
        spectrum = torch.fft.fftn(subtract_penalties(None), dim=self._axes).contiguous()
        step_fourier(
            spectrum,
            state["x"],
            state["data_dual"],
            state["y"],
            self._positions,
            self._bins,
            state["preconditioner"],
            state["data_relaxation"],
            RELAXATION,
        )
        return self._invert(spectrum)

    def _invert(self, spectrum: Tensor) -> Tensor:
        return torch.fft.ifftn(spectrum, dim=self._axes, norm="forward")  # type: ignore[no-any-return]


class _FilteredData(DataTerm):
    """Any operator, given the power of `A' A` in each bin and a bound on it, both in float64."""

    grid: FourierGrid
    penalty_step_ratio, constraint_step_ratio, has_original_rows = 0.4, 5.0, True
    min_step_ratio, _power_ratio = 0.2, _PROBED_POWER_RATIO

    def __init__(self, problem: Problem, grid: FourierGrid, power: Tensor, bound: Tensor) -> None:
        row_power = self._power_ratio * float(bound.mean()) or 1.0
        super().__init__(problem, _assume_row_power(problem, row_power), grid)
        self.spectrum = (bound / row_power).to(self.spectrum)
        self.dispersion, self.max_step = _compute_dispersion(power), row_power / 2

    def backproject(self, y: Tensor) -> Tensor:
        x = self.grid.filter_signals(self._apply_adjoint(y), 1 / (1 + self.spectrum))
        fitted = self.rows.operator.apply(x.flatten(1))
        gain = compute_inner_products(fitted, y) / compute_inner_products(fitted, fitted)
        return x * align_batch(gain.nan_to_num(0, 0, 0), x)


class _CirculantData(_FilteredData):
    """A convolution. The signals extend to its padded grid, where its spectrum is exact.

    "misfit" is `y - H x`, updated by increments. Computed anew in each step, it would have rounding
    errors in proportion to `y`, which stall the float32 gap of a lensless camera.
    """

    _power_ratio = _CIRCULANT_POWER_RATIO

    def __init__(self, problem: Problem, form: CirculantForm) -> None:
        grid = FourierGrid(tuple(form.kernel.shape), problem.signal_dtype.is_complex)
        response = grid.transform(form.kernel.detach().to(problem.template.device))
        power = response.abs().square()
        super().__init__(problem, grid, power, power)
        self._responses = {dtype: response.to(dtype) for dtype in (torch.cfloat, torch.cdouble)}
        self._output_shape = form.output_shape
        if power.max() / power.mean() > _MIN_LENSLESS_DYNAMIC_RANGE:
            self.penalty_step_ratio = 0.15
        self.padding_ratio = 1.25 + 12 * (1 - math.prod(self._shape) / form.kernel.numel())
        is_average = not grid.is_complex and bool(
            form.kernel.sum() > _MIN_AVERAGE_RATIO * form.kernel.abs().sum()
        )
        self._has_dim_margin = is_average and problem.operator.shape[0] < math.prod(self._shape)

    def backproject(self, y: Tensor) -> Tensor:
        if not self._has_dim_margin:
            return super().backproject(y)
        # A filter leaves the barely measured margin dark, and the penalty is slow to fill it.
        operator = self.rows.operator
        ones = operator.apply(y.new_ones(1, operator.shape[1]))
        weights, mean = self._apply_adjoint(ones).relu(), y.sum(dim=1) / ones.sum()
        floor = _MIN_RELATIVE_WEIGHT * weights.mean()
        x = (self._apply_adjoint(y) + floor * align_batch(mean, weights)) / (weights + floor)
        x = x.nan_to_num(0, 0, 0)
        return x + super().backproject(y - operator.apply(x.flatten(1)))

    def encode_signals(self, x: Tensor) -> State:
        padded = x.new_zeros(len(x), *self.grid.shape)
        crop_signals(padded, self._shape).copy_(x)
        return {"x": padded, "padding_dual": torch.zeros_like(padded)}

    def decode_signals(self, state: State) -> Tensor:
        return crop_signals(state["x"], self._shape).contiguous()

    def derive_entries(self, state: State) -> State:
        x = state["x"]
        response = self._responses[x.dtype.to_complex()]
        (fitted,) = filter_on_grid(
            self.grid.shape, x, response=response, convolved_shape=self._output_shape
        )
        return {"misfit": state["y"] - fitted.flatten(1)}

    def step(self, state: State, subtract_penalties: SubtractPenalties) -> Tensor:
        x, mismatch, misfit = state["x"], state["padding_dual"], state["misfit"]
        crop_signals(mismatch, self._shape).copy_(subtract_penalties(None))
        change, fitted_change = filter_on_grid(
            self.grid.shape,
            mismatch,
            state["data_dual"].view(-1, *self._output_shape),
            response=self._responses[x.dtype.to_complex()],
            gains=state["preconditioner"],
            filtered_shape=self.grid.shape,
            convolved_shape=self._output_shape,
        )
        x.add_(change, alpha=RELAXATION)
        extrapolated = torch.add(x, change, alpha=2 - RELAXATION, out=change)
        mismatch.addcmul_(extrapolated, align_batch(state["padding_step"], x), value=-RELAXATION)
        fitted_change = fitted_change.flatten(1)
        misfit.sub_(fitted_change, alpha=RELAXATION)
        _ascend_data_dual(state, misfit.sub(fitted_change, alpha=2 - RELAXATION))
        return crop_signals(extrapolated, self._shape).contiguous()


def make_data_term(problem: Problem) -> DataTerm:
    """Return the fastest form of the data term that suits the operator and the penalty."""
    shape, rows = problem.operator.signal_shape, _orthogonalize_rows(problem)
    penalties = [term.penalty for term in problem.penalty.get_terms()]
    filters = [penalty for penalty in penalties if penalty.compute_normal_spectrum(shape).dim()]
    if not filters:
        rows = rows or _assume_row_power(problem, problem.squared_norm_bound)
        return DataTerm(problem, rows, None)
    if allows_padding := all(penalty.allows_padding for penalty in filters):
        shape = tuple(map(find_fast_size, shape))
    grid = FourierGrid(shape, problem.signal_dtype.is_complex)
    if rows is not None:
        mask = rows.operator.get_fourier_mask()
        if mask is not None and grid.is_complex:
            return _FourierData(problem, rows, mask)
        return DataTerm(problem, rows, grid)
    form = problem.operator.get_circulant_form()
    if form is not None and form.basis is None and allows_padding:
        return _CirculantData(problem, form)
    return _FilteredData(problem, grid, *_bound_normal_spectrum(problem, grid))


def _ascend_data_dual(state: State, residual: Tensor) -> None:
    """Move "data_dual" toward `residual`, which is overwritten."""
    data_dual = state["data_dual"]
    data_dual.addcmul_(residual.sub_(data_dual), state["data_relaxation"])


def _compute_dispersion(eigenvalues: Tensor) -> float:
    relative = eigenvalues / eigenvalues.mean()
    return float((1 - 1 / relative.square().mean()).nan_to_num(0))


def _assume_row_power(problem: Problem, power: float) -> OrthogonalRows:
    powers = torch.full(problem.operator.shape[:1], power, dtype=torch.float64)
    return OrthogonalRows(problem.operator, powers, lambda y: y)


def _orthogonalize_rows(problem: Problem) -> OrthogonalRows | None:
    """Return orthogonal rows if they are affordable."""
    system, operator, template = problem.system, problem.operator, problem.template
    if (rows := operator.orthogonalize_rows()) is not None:
        return (
            rows
            if rows.operator is operator
            else rows._replace(operator=rows.operator.to(template.dtype))
        )
    if not (system.prefers_dense() and min(operator.shape) <= MAX_FACTORIZED_SIZE):
        return None
    check_finite_matrix(matrix := system.to_dense(torch.float64, template.device))
    factors = factorize_rows(matrix)
    return OrthogonalRows(
        Matrix(factors.operator.to_dense(template.dtype, template.device)),
        factors.power,
        lambda y: factors.project(system.interleave_measurements(y)),
    )


@torch.no_grad()
def _bound_normal_spectrum(problem: Problem, grid: FourierGrid) -> tuple[Tensor, Tensor]:
    """Return the power of `A' A` in each bin, and a filter that bounds `A' A`.

    The power spectrum of backprojected white noise is the diagonal of `A' A` in the Fourier basis.
    The Lanczos iteration then finds the factor that makes it a bound.
    """
    operator, template = problem.operator, problem.template
    (m, size), shape = operator.shape, operator.signal_shape
    power = template.real.new_zeros(grid.shape, dtype=torch.float64)
    for signs in sample_rademacher(m, template.real, 2 * _PROBE_COUNT).unflatten(0, (-1, 2)):
        noise = torch.complex(*signs) if template.is_complex() else signs[0]
        response = operator.apply_adjoint(noise).view(shape)
        power += torch.fft.fftn(response, grid.shape).abs().double().square()
    power /= _PROBE_COUNT * size * (1 + (template.is_complex() and grid.is_complex))
    if not math.isfinite(mean_power := float(power.mean())):
        raise ValueError("A must be finite, but its output has NaN or infinity")
    smoothed = power
    for axis in range(power.dim()):
        smoothed = (smoothed + smoothed.roll(1, axis) + smoothed.roll(-1, axis)) / 3
    envelope = grid.select_bins(power.maximum(smoothed))
    start = sample_rademacher(math.prod(grid.shape), template.real).view(1, *grid.shape)

    def compute_factor(spectrum: Tensor) -> float:
        gains = spectrum.rsqrt().to(start)

        def multiply(padded: Tensor) -> Tensor:
            x = grid.filter_signals(padded, gains, shape)
            product = operator.apply_normal(x.flatten(1)).view(x.shape)
            return grid.filter_signals(product, gains, grid.shape)

        return estimate_largest_eigenvalue(multiply, start.to(problem.signal_dtype))

    floor = _MIN_FLOOR_RATIO * mean_power or 1.0
    if (factor := compute_factor(envelope + floor)) > _MAX_BOUND_FACTOR:
        floor *= factor
        factor = compute_factor(envelope + floor)
    return power, (factor or 1.0) * (envelope + floor)
