"""Fits an `IntervalModel` to known signals."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pycsx._core.linalg import multiply_real_parts
from pycsx.sensing import Operator
from pycsx.uq.conformal.interval_model import (
    IntervalModel,
    ScaleWeights,
    compute_inflation,
    compute_residual_df_fraction,
)
from pycsx.uq.conformal.residual_statistics import (
    SCALE_FEATURE,
    ResidualStatistics,
    compute_inlier_bounds,
    find_outliers,
)
from pycsx.uq.conformal.scores import ErrorLaw
from pycsx.uq.groups import find_groups, find_nonzero_entries
from pycsx.uq.local_scale import LocalScale, sample_group_indices

# The search grids.
_GAINS = torch.cat([torch.zeros(1), 2 ** torch.linspace(-5, 6, 89)]).double()
_DF_WEIGHTS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5)
_MIXTURES = [(1.0, 0.0, 0.0)] + [
    mixture
    for weight in (0.1, 0.3, 0.6, 0.9, 1.0)
    for mixture in ((1 - weight, weight, 0.0), (1 - weight, 0.0, weight))
]
_EXPONENTS = torch.linspace(0, 0.6, 13, dtype=torch.float64)

# Penalties on the logarithm of the width.
_MIXTURE_PENALTY = 0.05  # of the three terms, only the residual follows a change in the noise
_DF_WEIGHT_PENALTY = 0.005  # signals of equal sparsity do not determine it; the theory gives 1
_EXPONENT_PENALTY = 0.05
_UNDERCOVERAGE_WEIGHT = 4
_MAX_LOCAL_WIDTH_RATIO, _COMPARED_LEVEL = 0.9, 0.95  # a local scale costs time on every call
_MIN_LOCAL_NONZERO_FRACTION = 0.3
_PSEUDOCOUNT = 5  # added to the number of unflagged signals, so that outliers cannot dominate


class CalibrationBatch(NamedTuple):
    """Recovered signals and their true values.

    Attributes:
        statistics: The recovered batch.
        x: The true signals `[B, N]`.
        df_candidates: Candidates `[B, C]` for `statistics.df_fraction`.
    """

    statistics: ResidualStatistics
    x: Tensor
    df_candidates: Tensor

    def select_df(self, index: int) -> CalibrationBatch:
        selected = self.df_candidates[:, index, None]
        return CalibrationBatch(self.statistics._replace(df_fraction=selected), self.x, selected)

    def to_basis(self, basis: Operator) -> CalibrationBatch:
        statistics = self.statistics.to_basis(basis)
        return CalibrationBatch(statistics, basis.apply_adjoint(self.x), self.df_candidates)


def fit_interval_model(
    known: CalibrationBatch,
    shifted: list[CalibrationBatch],
    column_power: Tensor,
    signal_shape: tuple[int, ...],
) -> tuple[IntervalModel, int]:
    """Return the narrowest model for the known signals, and the index of its df candidate.

    `column_power` holds the squared norms of the columns. The `shifted` batches determine only the
    inflation. The gradients of all batches are overwritten.
    """
    is_observed = column_power > 1e-10 * column_power.mean()
    inverse_power = column_power.reciprocal().where(is_observed, 0)
    column_norms = column_power.where(is_observed, column_power.mean()).sqrt()
    statistics, nonzero = known.statistics, find_nonzero_entries(known.x)
    normalization = column_norms.to(statistics.measurement_norm) / statistics.measurement_norm
    error = (statistics.estimate - known.x) * normalization
    step = statistics.gradient * inverse_power.to(normalization) * normalization
    df_index, gain, weights = _search_weights(known, _compute_moments(error, step, nonzero))
    del error, step

    batches = [batch.select_df(df_index) for batch in (known, *shifted)]
    placeholders = torch.zeros(3, 3), ErrorLaw.fit(torch.ones(1, 1))
    base = IntervalModel(gain * inverse_power.cpu(), 1 / column_norms.cpu(), weights, *placeholders)
    scores, scale = _compute_scores(base, batches[0])
    profile, scores = _fit_profile(scores)
    shifted_scores = [_compute_scores(base, batch)[0] / profile.to(scores) for batch in batches[1:]]
    inflation = _fit_inflation(batches, [scores, *shifted_scores])
    factor = compute_inflation(batches[0].statistics.compute_features(), *inflation.to(scores))
    groups = find_groups(known.x, signal_shape)
    local_scale, scores = _fit_local_scale(
        statistics.estimate, scale * factor, scores / factor, groups, signal_shape
    )
    score_rms = float(scores.double().square().mean().sqrt()) or 1.0
    others = (mask for name, mask in groups.items() if name not in ("all", "non-zero"))
    distribution = ErrorLaw.fit(scores.div_(score_rms), nonzero, others)
    profile = base.profile * profile.cpu() * score_rms
    model = IntervalModel(base.step, profile, weights, inflation, distribution, local_scale)
    return model, df_index


def _compute_scores(model: IntervalModel, batch: CalibrationBatch) -> tuple[Tensor, Tensor]:
    """Return the scores `[B, N]` and each signal's scale `[B, 1]`."""
    errors = model.predict_errors(batch.statistics)
    return (errors.center - batch.x).abs().div_(errors.scale).div_(errors.profile), errors.scale


def _fit_local_scale(
    estimate: Tensor,
    scale: Tensor,
    scores: Tensor,
    groups: dict[str, Tensor],
    shape: tuple[int, ...],
) -> tuple[LocalScale | None, Tensor]:
    """Return a local scale if it narrows the intervals that cover every group, and its scores.

    Sparse signals get none: a scale that grows with the estimate weakens their tests of zero.
    """
    if groups["non-zero"].double().mean() < _MIN_LOCAL_NONZERO_FRACTION:
        return None, scores
    local_scale = LocalScale.fit(estimate, scale, scores * scale, groups.values(), shape)
    factors = local_scale.apply(estimate, scale) / scale
    local_scores, samples = scores / factors, sample_group_indices(groups.values())
    plain, local = (
        float(values.flatten()[samples].quantile(_COMPARED_LEVEL, dim=1).max())
        for values in (scores, local_scores)
    )
    if local * float(factors.log().mean().exp()) < _MAX_LOCAL_WIDTH_RATIO * plain:
        return local_scale, local_scores
    return None, scores


def _fit_inflation(batches: list[CalibrationBatch], scores: list[Tensor]) -> Tensor:
    """Return the smallest inflation at which unflagged shifted signals score as the known ones."""
    features = [batch.statistics.compute_features().double().cpu() for batch in batches]
    lower, upper = compute_inlier_bounds(features[0])
    start = features[0].median(dim=0).values.clamp_min(1e-6)
    lower[SCALE_FEATURE], upper[SCALE_FEATURE], start[SCALE_FEATURE] = 0, torch.inf, 1
    end = upper.nan_to_num(1, 1).maximum(start)
    grid = torch.cartesian_prod(_EXPONENTS, _EXPONENTS, _EXPONENTS[:1])[:, None]
    factors = [compute_inflation(values, start, end, grid) for values in features]
    mean_squares = [
        _compute_group_means(values.double().square(), find_nonzero_entries(batch.x)).cpu()
        / factor.square()
        for batch, values, factor in zip(batches, scores, factors, strict=True)
    ]
    baseline = mean_squares[0].mean(dim=1).amax(dim=1)
    log_widths = factors[0].log().mean(dim=(1, 2)) + baseline.log() / 2
    for values, mean_square in zip(features[1:], mean_squares[1:], strict=True):
        unflagged = mean_square[:, ~find_outliers(values, lower, upper)]
        excess = (unflagged / baseline[:, None, None] - 1).sum(dim=1).amax(dim=1)
        excess = excess.clamp_min(0) / (unflagged.shape[1] + _PSEUDOCOUNT)
        log_widths += _UNDERCOVERAGE_WEIGHT * excess.log1p() / 2
    best = (log_widths.nan_to_num(0, 0, 0) + _EXPONENT_PENALTY * grid.sum(dim=(1, 2))).argmin()
    return torch.stack([start, end, grid[best, 0]])


def _compute_group_means(values: Tensor, nonzero: Tensor) -> Tensor:
    """Return each signal's means `[B, 2]` over all entries and over the non-zero ones."""
    nonzero_means = (values * nonzero).sum(dim=1) / nonzero.sum(dim=1).clamp_min(1)
    return torch.stack([values.mean(dim=1), nonzero_means], dim=1)


def _compute_moments(error: Tensor, step: Tensor, nonzero: Tensor) -> Tensor:
    """Return the coefficients `[3, B, 2]` of the mean squared error as a polynomial in the gain."""
    pairs = (error, error), (error, step), (step, step)
    means = [_compute_group_means(multiply_real_parts(*pair), nonzero) for pair in pairs]
    return torch.stack(means).double().cpu()


def _search_weights(batch: CalibrationBatch, moments: Tensor) -> tuple[int, float, ScaleWeights]:
    """Return the df index, gain and weights of the least geometric mean width for normal errors."""
    statistics, df_candidates = batch.statistics, batch.df_candidates.double().cpu()
    residual, roughness = (
        (norm.double() / statistics.measurement_norm).cpu()
        for norm in (statistics.residual_norm, statistics.compute_roughness())
    )
    mixtures, df_weights = (residual.new_tensor(values) for values in (_MIXTURES, _DF_WEIGHTS))
    # The axes are the df candidate c, the df weight w, the signal s, the mixture m and the gain g.
    fractions = [compute_residual_df_fraction(df_candidates.mT, weight) for weight in _DF_WEIGHTS]
    factors = 1 / torch.stack(fractions, dim=1)[..., None]
    terms = torch.broadcast_tensors(residual * factors, torch.ones_like(roughness), roughness)
    squares = torch.cat(terms, dim=-1).square()
    squared_weights = (mixtures / squares.median(dim=2, keepdim=True).values).nan_to_num(0, 0)
    squared_weights[:, :, 0, 0] = 1
    variances = squared_weights @ squares.mT
    adjusted = torch.cat([factors**power * moments[power] for power in range(3)], dim=-1)
    polynomials = (variances.reciprocal() @ adjusted).unflatten(-1, (3, 2)).mT
    errors = (polynomials @ torch.stack([_GAINS**0, 2 * _GAINS, _GAINS**2])).amax(dim=-2)
    log_widths = (errors.clamp_min(1e-300).log() + variances.log().mean(dim=-1, keepdim=True)) / 2
    log_widths[:, :, 1:] += _MIXTURE_PENALTY
    log_widths += _DF_WEIGHT_PENALTY * (df_weights - 1).abs()[:, None, None]
    best = np.unravel_index(int(log_widths.nan_to_num(torch.inf).argmin()), log_widths.shape)
    df_index, weight_index, mixture_index, gain_index = map(int, best)
    weights = squared_weights[df_index, weight_index, mixture_index].sqrt().tolist()
    return df_index, float(_GAINS[gain_index]), ScaleWeights(_DF_WEIGHTS[weight_index], *weights)


def _fit_profile(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each entry's root mean square score `[N]`, and the scores divided by it.

    The profile is shrunk toward a constant according to its sampling variance. Each score is
    divided by a leave-one-out profile, so that known signals score no better than new ones.
    """
    count, scale = len(scores), float(scores.amax()) or 1.0
    squares = (scores / scale).double().square_()
    means = squares.mean(dim=0)
    floor = 1e-8 * float(means.mean()) or 1e-30
    sampling_variance = (squares.var(dim=0) / (means + floor).square()).mean() / count
    total_variance = (means + floor).log().var(correction=0)
    exponent = float((1 - sampling_variance / total_variance).nan_to_num(0).clamp(0, 1)) / 2
    leave_one_out = squares.neg_().add_(means * count).clamp_min_(0).div_(count - 1).add_(floor)
    return (means + floor) ** exponent, scores / leave_one_out.pow_(exponent).to(scores)
