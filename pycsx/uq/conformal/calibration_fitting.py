"""Calibrates intervals for any recovery method, on signals whose true values are known."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pycsx._core.arguments import (
    Array,
    as_floating,
    as_tensor,
    check_finite_signals,
    flatten_batch,
    validate_probability,
)
from pycsx._core.precision import use_full_precision
from pycsx.sensing import Operator
from pycsx.uq.conformal.calibration import Calibration
from pycsx.uq.conformal.interval_fitting import CalibrationBatch, fit_interval_model
from pycsx.uq.conformal.recovery_method import (
    RELATIVE_ROUNDING_ERROR,
    RecoverFunction,
    RecoveryMethod,
)
from pycsx.uq.conformal.residual_statistics import (
    SCALE_FEATURE,
    ResidualStatistics,
    compute_inlier_bounds,
    compute_norms,
    estimate_df_fraction,
    expand_to_real_parts,
)
from pycsx.uq.conformal.scores import check_signal_count
from pycsx.uq.measurements import as_batch, compute_column_power

# Candidates for the multiple of the residual's RMS from which a coefficient counts as one df.
_ACTIVITY_THRESHOLDS = (0.01, 0.3, 1.0, 3.0)
_MAX_SHIFTED_SIGNALS = 256  # that are also recovered with more noise, and added in pairs


@use_full_precision
@torch.no_grad()
def calibrate(
    recover: RecoverFunction,
    A: object,
    x_known: Array,
    y_known: Array,
    level: float = 0.95,
    *,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
) -> Calibration:
    """Calibrate intervals for `recover` on known signals that it was not trained on.

    On new signals from the same distribution, the intervals cover on average a fraction `level` of
    each group of the true entries: all, the non-zero ones, four ranges of amplitude, and edges.

    Args:
        recover: A model, or any function from a batch of measurements to signals or a `Result`.
            It receives the array type of `y_known`, with one batch axis.
        A: The measurement operator `(m, N)`: anything that `sensing.as_operator` accepts.
        x_known: True signals `[..., *signal_shape]`, at least `signals_needed(level)` of them.
        y_known: Their measurements `[..., m]` or `[..., *A.output_shape]`, noise included.
        level: The default coverage probability of the result.
        basis: An orthonormal basis, by name or as an operator, whose coefficients also get
            intervals. The default is the model's basis, if it has one.
        shape: The shape of one signal, if it differs from that of `A`.

    Returns:
        A `Calibration`. Call it with new measurements.

    Raises:
        ValueError: If the known signals are too few, not finite or of the wrong shape, or if
            `recover` returns the wrong shape.
        TypeError: If `recover` is not callable, or returns real signals for complex `x_known`.

    >>> from pycsx import vamp
    >>> _ = torch.manual_seed(0)
    >>> A, x = torch.randn(60, 100), torch.randn(200, 100) * (torch.rand(200, 100) < 0.1)
    >>> y = x @ A.T + 0.1 * torch.randn(200, 60)
    >>> calibration = calibrate(lambda y: vamp(A, y, tol=0.01), A, x[:100], y[:100])
    >>> calibration(y[100:]).coverage(x[100:]).worst > 0.93
    True
    """
    method, level = RecoveryMethod(recover, A, basis, shape), validate_probability(level)
    method.takes_numpy = isinstance(y_known, np.ndarray) and not isinstance(recover, nn.Module)
    system = method.system
    x, y = _validate_known_signals(system.sensing, x_known, y_known)
    check_signal_count(len(x), level)
    power = compute_column_power(system.operator, y.device)
    known = _recover_known(method, x, y, power)
    check_signal_count(len(known.x), level, "known signals with a finite recovery and y not 0")

    x, y = x[:_MAX_SHIFTED_SIGNALS], y[:_MAX_SHIFTED_SIGNALS]
    with warnings.catch_warnings(action="ignore"):  # they would concern synthetic signals
        noise = y - system.sensing.apply(x).reshape(y.shape)
        shifted = [
            _recover_known(method, x, y + (math.sqrt(10) - 1) * noise.to(y.dtype), power),
            _recover_known(method, x + x.roll(1, 0), y + y.roll(1, 0), power),
        ]
        is_equivariant = _is_scale_equivariant(method, x[:8], y[:8])

    models, signal_shape = {}, system.sensing.signal_shape
    if system.basis is None:
        models["samples"], df_index = fit_interval_model(known, shifted, power, signal_shape)
    else:
        first, *others = (batch.to_basis(system.basis) for batch in (known, *shifted))
        models["coefficients"], df_index = fit_interval_model(first, others, power, signal_shape)
        first, *others = (batch.select_df(df_index) for batch in (known, *shifted))
        sample_power = compute_column_power(system.sensing, y.device)
        models["samples"], _ = fit_interval_model(first, others, sample_power, signal_shape)
    models["samples"].distribution.quantile(level)  # raises if too many signals are all zero
    bounds = compute_inlier_bounds(known.select_df(df_index).statistics.compute_features())
    if is_equivariant:
        bounds[:, SCALE_FEATURE] = torch.tensor([0, math.inf])
    row_count = method.count_real_rows(known.x.is_complex())
    activity_scale = _compute_activity_scales(power, row_count)[df_index]
    return Calibration(method, A, level, known.x.is_complex(), activity_scale.cpu(), bounds, models)


def _validate_known_signals(A: Operator, x_known: Array, y_known: Array) -> tuple[Tensor, Tensor]:
    y = as_batch(y_known, A, "y_known")[0]
    x = as_floating(as_tensor(x_known, "x_known")).to(y.device)
    x = flatten_batch(x, A.signal_shape, "x_known")[0]
    if len(x) != len(y):
        raise ValueError(f"x_known must have {len(y)} signals, as y_known has, got {len(x)}")
    check_finite_signals(x, "x_known")
    check_finite_signals(y, "y_known")
    return x, y


def _recover_known(method: RecoveryMethod, x: Tensor, y: Tensor, power: Tensor) -> CalibrationBatch:
    """Drops the signals with `y = 0` or a non-finite recovery, which are always flagged."""
    statistics = method.compute_statistics(*method.recover_batch(y))
    if x.is_complex() and not statistics.estimate.is_complex():
        raise TypeError(f"x_known must be real, as the recovered signals are, got {x.dtype}")
    is_usable = (statistics.residual_norm / statistics.measurement_norm).isfinite()[:, 0]
    if not is_usable.all():
        x, statistics = x[is_usable], ResidualStatistics(*(part[is_usable] for part in statistics))
    x, coefficients = x.to(statistics.estimate.dtype), method.to_coefficients(statistics.estimate)
    row_count, residual_norm = method.count_real_rows(x.is_complex()), statistics.residual_norm
    df_candidates = [
        estimate_df_fraction(coefficients, expand_to_real_parts(scale, x), residual_norm, row_count)
        for scale in _compute_activity_scales(power, row_count)
    ]
    return CalibrationBatch(statistics, x, torch.cat(df_candidates, dim=1))


def _compute_activity_scales(column_power: Tensor, real_row_count: int) -> list[Tensor]:
    return [(column_power * real_row_count).sqrt() / value for value in _ACTIVITY_THRESHOLDS]


def _is_scale_equivariant(method: RecoveryMethod, x: Tensor, y: Tensor) -> bool:
    """Return whether scaling `y` only scales the result, so that scale need not be flagged."""
    estimate = method.recover_batch(y)[1]
    rescaled = (method.recover_batch(y * scale)[1] / scale for scale in (2**-10, 2**10))
    rounding_error = RELATIVE_ROUNDING_ERROR * compute_norms(x).sum()
    tolerance = 0.05 * compute_norms(estimate - x).sum() + rounding_error
    return all(compute_norms(other - estimate).sum() <= tolerance for other in rescaled)
