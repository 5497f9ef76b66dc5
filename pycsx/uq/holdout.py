"""Intervals around any solver's result, from measurements that are held out of further solves.

Two quantities estimate the total squared error: the error in predicting the held-out measurements,
and the jackknife variance of the solutions. The smaller is used, because each has a way to
overestimate: noise inflates the first, and a fold with too few measurements the second. The total
is distributed over the entries by the local jackknife variance and the local gradient. The
jackknife misses a penalty's bias, which a solve of the estimate's noiseless measurements adds.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pycsx._core.arguments import ArrayT, as_tensor, match_array_type, validate_probability
from pycsx._core.precision import use_full_precision
from pycsx._core.warn import emit_warning
from pycsx.sensing import Matrix, Operator
from pycsx.solvers import ConvergenceWarning, Result
from pycsx.solvers.system import System
from pycsx.uq.debiased.density import compute_sample_weights
from pycsx.uq.debiased.gaussian_scores import GaussianScores
from pycsx.uq.intervals import ErrorModel, Intervals, IntervalWarning
from pycsx.uq.measurements import as_batch, compute_column_power
from pycsx.uq.spatial_filters import apply_box_filter, compute_gradient_magnitude, find_spatial_axes

_HELD_OUT_FRACTION = 0.08
_MIN_FOLDS, _MAX_FOLDS, _TARGET_HELD_OUT_COUNT = 4, 12, 100
_MIN_MEASUREMENTS = 16
_MAX_MEAN_RESPONSE_RATIO = 20  # a row that measures the signal's mean this strongly is always kept
# Fitted to total variation on images and steps, so that edges and peaks reach the level.
_JACKKNIFE_WEIGHT, _GRADIENT_WEIGHT, _UNIFORM_WEIGHT = 0.4, 0.55, 0.05
_DEVIATION_FACTOR = 1.35


@use_full_precision
@torch.no_grad()
def estimate_intervals(
    solver: Callable[..., object],
    A: object,
    y: ArrayT,
    level: float = 0.95,
    *,
    shape: int | Sequence[int] | None = None,
    result: Result[ArrayT] | ArrayT | None = None,
    **options: Any,
) -> Intervals[ArrayT]:
    """Return approximate intervals around `solver(A, y)`, with no known signals.

    The solver runs 4 to 12 more times, each without 8% of the measurements, and once on simulated
    ones. The intervals suit images and other signals whose error is largest at edges. For a sparse
    signal's non-zero entries, use `debiased_lasso`.

    Args:
        solver: A function of an `Operator` and measurements that returns signals or a `Result`,
            such as `pycsx.tv`. If it has the parameters `lam` and `x0`, the further solves get the
            first `Result`'s values.
        A: The measurement operator `(m, N)`, with at least 16 rows.
        y: Measurements `[..., m]` or `[..., *A.output_shape]`.
        level: The coverage probability.
        shape: The shape of one signal, if it differs from that of `A`.
        result: The value of `solver(A, y, **options)`, if it is already computed.
        **options: Keyword arguments of `solver`.

    Returns:
        Intervals whose `center` is the solver's result. They are infinite, with an
        `IntervalWarning`, for a signal whose `y` or solution is not finite.

    Raises:
        ValueError: If `A` has too few rows, `level` is out of range, or a shape does not match.

    >>> from pycsx import tv
    >>> _ = torch.manual_seed(0)
    >>> A, x = torch.randn(60, 100), (torch.arange(100) // 25 % 2).float()
    >>> estimate_intervals(tv, A, A @ x + 0.3 * torch.randn(60)).coverage(x).worst > 0.9
    True
    """
    level, system = validate_probability(level), System(A, None, shape)
    A, (batch, batch_shape) = system.sensing, as_batch(y, system.sensing)
    if A.shape[0] < _MIN_MEASUREMENTS:
        raise ValueError(f"A must have at least {_MIN_MEASUREMENTS} rows, got {A.shape[0]}")
    values = system.convert_measurements(batch.flatten(1))
    first = solver(A, y, **options) if result is None else result
    estimate = _get_signals(first, A, batch_shape).to(values.device)
    options = options | _get_warm_start(solver, first, options)

    def solve_again(operator: Operator, measurements: Tensor) -> Tensor:
        array = match_array_type(y, measurements.reshape(*batch_shape, operator.shape[0]))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return _get_signals(solver(operator, array, **options), A, batch_shape).to(estimate)

    squared_changes = torch.zeros_like(estimate.real, dtype=torch.float64)
    residual_energy, held_out_count, fold_count = squared_changes.new_zeros(len(values), 1), 0, 0
    for is_held_out in _iter_folds(A, values.device):
        kept = (~is_held_out).nonzero()[:, 0]
        x = solve_again(_select_rows(A, kept), values[:, kept])
        squared_changes += _square_magnitudes(x - estimate) * (len(kept) / (A.shape[0] - len(kept)))
        residual = (values - A.apply(x))[:, is_held_out]
        residual_energy += _square_magnitudes(residual).sum(dim=1, keepdim=True)
        held_out_count, fold_count = held_out_count + residual.shape[1], fold_count + 1

    jackknife = squared_changes / fold_count
    profile = _compute_variance_profile(estimate, jackknife, A.signal_shape)
    row_gain = (profile * _compute_centered_power(A, values.device)).sum(1, True) / A.shape[0]
    variance = (residual_energy / (held_out_count * row_gain)).minimum(jackknife.mean(1, True))
    rounding_error = torch.finfo(estimate.dtype).eps * estimate.abs().amax(dim=1, keepdim=True)
    squared_bias = _square_magnitudes(solve_again(A, A.apply(estimate)) - estimate)
    variances = _DEVIATION_FACTOR**2 * variance * profile + squared_bias
    deviation = variances.sqrt().hypot(rounding_error)
    flagged = ~deviation.isfinite().all(dim=1)
    if count := int(flagged.sum()):
        message = (
            f"{count} of {len(flagged)} signals have infinite intervals, because their y or a "
            "solution is not finite; `flagged` identifies them"
        )
        emit_warning(IntervalWarning(message, count))
    deviation = deviation.to(rounding_error)
    df = torch.full_like(rounding_error, min(held_out_count, A.shape[0]))
    scores = GaussianScores(A.shape[1], estimate.is_complex(), df)
    errors = ErrorModel(estimate, estimate, deviation, deviation.new_ones(()), scores)
    return Intervals(errors, level, flagged, batch_shape, A.signal_shape, not isinstance(y, Tensor))


class _RowSelection(Operator):
    """Keeps the entries `indices` of a vector of length `size`."""

    orthonormal_rows = True

    def __init__(self, indices: Tensor, size: int) -> None:
        super().__init__(len(indices), size)
        self.indices = indices

    def apply(self, x: Tensor) -> Tensor:
        return x[:, self.indices.to(x.device)]

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return y.new_zeros(len(y), self.shape[1]).index_copy(1, self.indices.to(y.device), y)


def _select_rows(A: Operator, indices: Tensor) -> Operator:
    if (matrix := A.get_matrix()) is not None:
        return Matrix(matrix[indices], A.signal_shape)
    factor, unscaled = A.split_scale()
    if unscaled.is_builtin and (transform := unscaled.get_sampled_transform()) is unscaled:
        # A smaller mask keeps the solvers' fast paths for the transform.
        mask = torch.zeros(A.shape[1], dtype=torch.bool, device=transform.indices.device)
        mask[transform.indices[indices.to(mask.device)]] = True
        config = (transform.get_config() or {}) | {"mask": mask.view(A.signal_shape)}
        subset = transform.from_config(config)
        return subset if factor == 1 else factor * subset
    return _RowSelection(indices, A.shape[0]) @ A


def _iter_folds(A: Operator, device: torch.device) -> Iterator[Tensor]:
    """Yield masks `[m]` of the rows to hold out. They depend on `A` alone.

    A row's random key is a function of its response to a random signal. Rows that are equal up to
    sign or conjugation, such as opposite frequencies, thus have one key and are held out together.
    """
    (m, n), generator = A.shape, torch.Generator().manual_seed(0)
    size = math.ceil(_HELD_OUT_FRACTION * m)
    fold_count = min(max(math.ceil(_TARGET_HELD_OUT_COUNT / size), _MIN_FOLDS), _MAX_FOLDS)
    probes = torch.randn(fold_count + 1, n, generator=generator, dtype=torch.float64)
    probes[0] = 1
    magnitudes = A.apply(probes.to(device)).abs()
    mean_response, responses = magnitudes[0], magnitudes[1:]
    is_kept = mean_response > _MAX_MEAN_RESPONSE_RATIO * mean_response.mean()
    weights = _compute_holdout_weights(A).to(device).masked_fill(is_kept, 0)
    uniform = (responses * (100 / responses.mean(dim=1, keepdim=True))).frac()
    # The smallest exponential keys are a weighted sample. A zero row has no information.
    for keys in (-uniform.log() / weights).nan_to_num(torch.inf, torch.inf):
        limit = keys.kthvalue(size).values.clamp_max(torch.finfo(keys.dtype).max / 2)
        yield keys <= limit * (1 + 1e-6)


def _compute_holdout_weights(A: Operator) -> Tensor:
    """Return how many unmeasured rows each row `[m]` stands for, up to a common factor."""
    if (transform := A.split_scale()[1].get_sampled_transform()) is None:
        return torch.ones(A.shape[0], dtype=torch.float64)
    return (compute_sample_weights(transform)[0] - 1).nan_to_num(0).clamp_min(1e-3)


def _compute_centered_power(A: Operator, device: torch.device) -> Tensor:
    """Return the columns' squared norms `[N]`, less that of their mean, as in a 0/1 matrix.

    The mean column measures the signal's mean, whose error is negligible.
    """
    power = compute_column_power(A, device)
    mean_column = A.apply(torch.full_like(power, 1 / len(power))[None])
    return (power - _square_magnitudes(mean_column).sum()).clamp_min(0)


def _get_warm_start(
    solver: Callable[..., object], first: object, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the `lam` and `x0` that spare the further solves their search for lam."""
    if not isinstance(first, Result) or options.get("sigma") is not None:
        return {}
    parameters, lam = inspect.signature(solver).parameters, as_tensor(first.lam, "lam")
    if "lam" not in parameters or not (lam > 0).any():
        return {}
    # A signal that is zero or NaN has no lam, and any value gives it the same solution.
    start = {"lam": lam.where(lam > 0, 1), "x0": as_tensor(first.x, "x").nan_to_num(0, 0, 0)}
    return {name: match_array_type(first.x, start[name]) for name in start if name in parameters}


def _get_signals(result: object, A: Operator, batch_shape: tuple[int, ...]) -> Tensor:
    x = as_tensor(result.x if isinstance(result, Result) else result, "the result of solver")
    if x.shape not in ((*batch_shape, *A.signal_shape), (*batch_shape, A.shape[1])):
        raise ValueError(
            f"solver must return signals of shape {(*batch_shape, *A.signal_shape)}, "
            f"got {tuple(x.shape)}"
        )
    return x.reshape(-1, A.shape[1])


def _square_magnitudes(values: Tensor) -> Tensor:
    """In float64, because the square of 1e-21 underflows."""
    return values.abs().double().square()


def _compute_variance_profile(estimate: Tensor, jackknife: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the relative variance `[B, N]` of each entry. Its mean is 1."""
    if not (axes := find_spatial_axes(shape)):
        return torch.ones_like(jackknife)
    width, batch_shape = 5 if len(axes) == 1 else 3, (len(estimate), *shape)
    gradient = compute_gradient_magnitude(estimate.reshape(batch_shape), axes).double()
    profile = torch.full_like(jackknife, _UNIFORM_WEIGHT)
    for weight, feature in ((_JACKKNIFE_WEIGHT, jackknife), (_GRADIENT_WEIGHT, gradient)):
        means = apply_box_filter(feature.reshape(batch_shape), width, axes).flatten(1)
        profile += weight * (means / means.mean(dim=1, keepdim=True)).nan_to_num(1)
    return profile
