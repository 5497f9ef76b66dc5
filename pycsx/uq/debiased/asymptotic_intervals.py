"""The intervals of Hoppe et al., "Uncertainty quantification for learned ISTA" (arXiv 2309.07982).

The paper's A has entries of unit variance. For any other scaling, the mean squared norm of a column
replaces its m.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from pycsx._core.arguments import (
    Array,
    ArrayT,
    as_floating,
    as_tensor,
    flatten_batch,
    match_array_type,
    validate_probability,
)
from pycsx._core.precision import use_full_precision
from pycsx.sensing import Operator
from pycsx.solvers.system import System
from pycsx.uq.debiased.gaussian_scores import GaussianScores
from pycsx.uq.debiased.lasso import noise_level
from pycsx.uq.intervals import ErrorModel, Intervals
from pycsx.uq.measurements import as_batch, compute_column_power, validate_sigma

_CHUNK_VALUES = 1 << 20


@dataclasses.dataclass(frozen=True)
class ErrorSplit(Generic[ArrayT]):
    """`debias(...) - x = gaussian + remainder`: the paper's W and R, divided by `sqrt(m)`.

    Attributes:
        gaussian: The error `[..., *signal_shape]` from the noise, which `asymptotic` accounts for.
        remainder: The error of the same shape from that of `x_hat`, which it ignores.
        bound: The paper's bound `[...]` on the largest magnitude in each signal's `remainder`.
    """

    gaussian: ArrayT
    remainder: ArrayT
    bound: ArrayT


@use_full_precision
def debias(
    A: object, y: ArrayT, x_hat: Array, *, shape: int | Sequence[int] | None = None
) -> ArrayT:
    """Return the debiased estimate `x_hat + A'(y - A x_hat) / m`.

    Args:
        A: The measurement operator `(m, N)`: anything that `sensing.as_operator` accepts.
        y: Measurements `[..., m]` or `[..., *A.output_shape]`.
        x_hat: Any method's estimate `[..., *signal_shape]`.
        shape: The shape of one signal, if it differs from that of `A`.

    Returns:
        Signals `[..., *signal_shape]`, of the array type of `y`.

    Raises:
        ValueError: If the shapes do not match, or `A` is zero or not finite.
        TypeError: If `x_hat` is complex for a real problem.
    """
    problem = _Problem(System(A, None, shape), y, x_hat)
    return match_array_type(y, problem.unflatten(problem.center))


@use_full_precision
def asymptotic(
    A: object,
    y: ArrayT,
    x_hat: Array,
    sigma: float | Array | None = None,
    level: float = 0.95,
    *,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
) -> Intervals[ArrayT]:
    """Return the paper's intervals around `debias(A, y, x_hat)`. They account only for the noise.

    At typical sizes they cover far less than `level`; prefer `calibrate` or `debiased_lasso`.

    Args:
        A: The measurement operator `(m, N)`: anything that `sensing.as_operator` accepts.
        y: Measurements `[..., m]` or `[..., *A.output_shape]`.
        x_hat: Any method's estimate `[..., *signal_shape]`.
        sigma: The noise's root mean square in one measurement, as a number or of shape `[...]`.
            The default is `noise_level(A, y)`.
        level: The nominal coverage probability.
        basis: An orthonormal basis whose coefficients also get intervals.
        shape: The shape of one signal, if it differs from that of `A`.

    Returns:
        The intervals, of shape `[..., *signal_shape]`.

    Raises:
        ValueError: As `debias` does, or if `sigma` or `level` is out of range.

    >>> asymptotic(torch.eye(2), torch.ones(2), torch.zeros(2), sigma=0.5).radius
    tensor([0.9800, 0.9800])
    """
    level, system = validate_probability(level), System(A, basis, shape)
    problem = _Problem(system, y, x_hat)
    center, mean_power = problem.center, problem.mean_power
    if sigma is None:
        scale = as_tensor(noise_level(A, y, basis=basis, shape=shape), "sigma").reshape(-1, 1)
    else:
        scale = validate_sigma(sigma, problem.batch_shape)
    scale = scale.to(center.real)
    if problem.y.is_complex() and not center.is_complex():  # half the noise is imaginary
        scale = scale / math.sqrt(2)
    profile = (problem.column_power.sqrt() / mean_power).to(scale)
    scores = GaussianScores(center.shape[1], center.is_complex(), None)
    errors = ErrorModel(problem.x_hat, center, scale, profile, scores)
    in_basis = None if basis is None else functools.partial(_to_basis, system, errors, mean_power)
    flagged = ~(center.isfinite().all(dim=1) & scale.isfinite()[:, 0])
    signal_shape, is_numpy = system.sensing.signal_shape, isinstance(y, np.ndarray)
    return Intervals(errors, level, flagged, problem.batch_shape, signal_shape, is_numpy, in_basis)


@use_full_precision
def split_error(
    A: object, y: ArrayT, x_hat: Array, x: Array, *, shape: int | Sequence[int] | None = None
) -> ErrorSplit[ArrayT]:
    """Split the error of `debias(A, y, x_hat)` into its two parts.

    The bound is `4 K sqrt(log(N) / m) |x_hat - x|`, where K is the largest magnitude in `A` after
    scaling its entries to unit variance. It holds with a probability of about `1 - 2 / N`.

    Args:
        A: The measurement operator `(m, N)`: anything that `sensing.as_operator` accepts.
        y: Measurements `[..., m]` or `[..., *A.output_shape]`.
        x_hat: Any method's estimate `[..., *signal_shape]`.
        x: The true signals, of the same shape.
        shape: The shape of one signal, if it differs from that of `A`.

    Returns:
        The two parts and the bound, of the array type of `y`.

    Raises:
        ValueError: As `debias` does.
    """
    problem = _Problem(System(A, None, shape), y, x_hat)
    truth = problem.flatten(x, "x")
    gaussian = problem.compute_step(truth)
    max_entry = _compute_max_entry(problem.operator, truth.dtype.to_real(), truth.device)
    factor = 4 * max_entry * math.sqrt(math.log(truth.shape[1]) / problem.mean_power)
    bound = factor * vector_norm(problem.x_hat - truth, dim=1)
    return ErrorSplit(
        match_array_type(y, problem.unflatten(gaussian)),
        match_array_type(y, problem.unflatten(problem.center - truth - gaussian)),
        match_array_type(y, bound.view(problem.batch_shape)),
    )


class _Problem:
    """The validated arguments, as flat batches."""

    def __init__(self, system: System, y: Array, x_hat: Array) -> None:
        self.operator = system.sensing
        batch, self.batch_shape = as_batch(y, self.operator)
        self.y = system.convert_measurements(batch.flatten(1))
        self.dtype = system.get_signal_dtype(self.y)
        self.x_hat = self.flatten(x_hat, "x_hat")
        self.column_power = compute_column_power(self.operator, self.y.device)
        self.mean_power = float(self.column_power.mean())
        self.center = self.x_hat + self.compute_step(self.x_hat)

    def compute_step(self, x: Tensor) -> Tensor:
        return self.operator.apply_adjoint(self.y - self.operator.apply(x)) / self.mean_power

    def flatten(self, signals: Array, name: str) -> Tensor:
        shape = self.operator.signal_shape
        x, batch_shape = flatten_batch(as_floating(as_tensor(signals, name)), shape, name)
        if batch_shape != self.batch_shape:
            raise ValueError(
                f"{name} must have shape {(*self.batch_shape, *shape)}, a signal for each in y, "
                f"got {tuple(signals.shape)}"
            )
        if x.is_complex() and not self.dtype.is_complex:
            raise TypeError(f"{name} must be real for this A and y, got {x.dtype}")
        return x.to(self.y.device, self.dtype)

    def unflatten(self, x: Tensor) -> Tensor:
        return x.reshape(*self.batch_shape, *self.operator.signal_shape)


def _compute_max_entry(operator: Operator, dtype: torch.dtype, device: torch.device) -> float:
    """Return the largest magnitude in the matrix, which is formed a chunk of rows at a time."""
    if (magnitude := operator.get_entry_magnitude()) is not None:
        return magnitude
    (m, n), magnitude = operator.shape, 0.0
    for indices in torch.arange(m, device=device).split(max(1, _CHUNK_VALUES // max(m, n))):
        selectors = torch.nn.functional.one_hot(indices, m).to(dtype)
        rows = operator.apply_adjoint(selectors).abs()
        if operator.real_signals:  # the adjoint returns only the real part
            rows = rows.hypot(operator.apply_adjoint(1j * selectors))
        magnitude = max(magnitude, float(rows.max()))
    return magnitude


def _to_basis(system: System, errors: ErrorModel, mean_power: float) -> ErrorModel:
    assert system.basis is not None
    estimate, center = map(system.basis.apply_adjoint, (errors.estimate, errors.center))
    profile = compute_column_power(system.operator, center.device).sqrt() / mean_power
    return errors._replace(estimate=estimate, center=center, profile=profile.to(errors.scale))
