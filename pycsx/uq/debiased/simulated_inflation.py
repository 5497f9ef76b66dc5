"""Widens the debiased LASSO's intervals on a design for which a simulation shows that they miss.

The theory assumes that the nodewise regressions recover the columns' precision matrix. With few
rows and strong correlations they do not, and the error at a non-zero coefficient exceeds its
standard deviation by a factor that grows with the LASSO's degrees of freedom. Planted signals
measure that factor.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pycsx._core.noise import add_noise
from pycsx.uq.debiased.design import DebiasedFit, compute_energy
from pycsx.uq.debiased.gaussian_scores import GaussianScores
from pycsx.uq.intervals import select_discoveries

_LEVEL = 0.95
_MAX_NONZEROS_PER_ROW = 1 / 6
_MIN_SNR_DB, _MAX_SNR_DB = -3, 33
_PLANTED_COUNT, _MIN_SIGNALS, _MAX_SIGNALS = 1500, 48, 240
_BIN_COUNT, _DENSE_FRACTION = 3, 0.7
_FACTOR_GRID = [1.05**power for power in range(23)]
_MAX_DISCOVERY_RATIO = 4  # over the planted coefficients; further discoveries are not counted
_SIGNIFICANCE_Z_SCORE = 2.0  # of the excess miss rate that warrants a correction
_MARGIN_Z_SCORE = 1.0  # of the miss rates and the false discovery rate


class Inflation(NamedTuple):
    """Factors on the standard deviation.

    Attributes:
        df: Ascending values of `DebiasedFit.df`.
        factors: The factor at each of them that covers the non-zero coefficients.
        null_factor: The smaller factor for tests of zero, which controls the false discovery rate.
    """

    df: list[float]
    factors: list[float]
    null_factor: float

    def interpolate_factors(self, df: Tensor) -> Tensor:
        return df.new_tensor(np.interp(df.numpy(force=True), self.df, self.factors)).nan_to_num(1)

    def apply(self, fit: DebiasedFit) -> DebiasedFit:
        squares = self.interpolate_factors(fit.df).square()
        return fit._replace(
            variance=fit.variance * squares,
            sample_variance=fit.sample_variance * squares,
            offset_variance=fit.offset_variance * squares,
        )


def simulate_inflation(
    matrix: Tensor, norms: Tensor, debias: Callable[[Tensor, Tensor], DebiasedFit]
) -> Inflation | None:
    """Return the correction of `debias` for a design, or None if it reaches its level without one.

    Args:
        matrix: The design `[m, N]`.
        norms: The norms `[N]` of its columns, without the directions that `debias` attenuates.
        debias: Fits measurements `[B, m]`, given the standard deviation `[B, 1]` of their noise.
    """
    x, y, noise_std = _draw_signals(matrix, norms)
    fit = debias(y, noise_std)
    is_usable = fit.df[:, 0] >= 1
    x, fit = x[is_usable], DebiasedFit(*(part[is_usable] for part in fit))
    distribution = GaussianScores(x.shape[1], x.is_complex(), fit.df)
    deviation = fit.variance.sqrt()
    is_planted = (x != 0) & fit.variance.isfinite()
    if is_planted.sum() < _BIN_COUNT / (1 - _LEVEL):
        return None
    ratios = (fit.center - x).abs() / (deviation * distribution.quantile(_LEVEL))
    bins = fit.df[:, 0].argsort().tensor_split(_BIN_COUNT)
    samples = [ratios[rows][is_planted[rows]] for rows in bins]
    scores = fit.center.abs() / deviation
    compute_proportions = _prepare_false_discovery_proportions(scores, x == 0, distribution)
    # Proportions lie in [0, 1], so the binomial bounds their variance.
    max_rate = 1 - _LEVEL + _SIGNIFICANCE_Z_SCORE * _compute_standard_error(len(x))
    if compute_proportions(1).mean() <= max_rate and all(
        _compute_bound(sample, -_SIGNIFICANCE_Z_SCORE) <= 1 for sample in samples
    ):
        return None
    max_rate = 1 - _LEVEL - _MARGIN_Z_SCORE * _compute_standard_error(len(x))
    # Signals are in the order of their SNR, on which the rate depends.
    for floor in _FACTOR_GRID:
        if all(part.mean() <= max_rate for part in compute_proportions(floor).chunk(_BIN_COUNT)):
            break
    factors = [max(floor, _compute_bound(sample, _MARGIN_Z_SCORE)) for sample in samples]
    # Their degrees of freedom do not fully identify the densest signals, which miss the most.
    counts = is_planted.sum(dim=1, keepdim=True)
    is_dense = is_planted & (counts > _DENSE_FRACTION * counts.max())
    dense_ratios = ratios[bins[0]][is_dense[bins[0]]]
    factors[0] = max(factors[0], _compute_bound(dense_ratios, _MARGIN_Z_SCORE))
    factors = np.maximum.accumulate(factors[::-1])[::-1].tolist()
    return Inflation([float(fit.df[rows].median()) for rows in bins], factors, floor)


def _prepare_false_discovery_proportions(
    scores: Tensor, is_null: Tensor, distribution: GaussianScores
) -> Callable[[float], Tensor]:
    """Return a function from a factor to each signal's proportion `[B]` in `Intervals.support`.

    `scores` are the magnitudes of the centers, divided by their standard deviations.
    """
    test_count, max_nonzeros = scores.shape[1], int((~is_null).sum(dim=1).max())
    scores, indices = scores.topk(min(test_count, _MAX_DISCOVERY_RATIO * max_nonzeros))
    is_null = is_null.gather(1, indices)

    @functools.cache
    def compute_proportions(factor: float) -> Tensor:
        p_values = distribution.p_values(scores / factor)
        selected = select_discoveries(p_values, 1 - _LEVEL, test_count)
        return (selected & is_null).sum(dim=1) / selected.sum(dim=1).clamp_min(1)

    return compute_proportions


def _compute_standard_error(count: int) -> float:
    return math.sqrt(_LEVEL * (1 - _LEVEL) / count)


def _compute_bound(ratios: Tensor, z_score: float) -> float:
    """Return the `_LEVEL` quantile of `ratios`, moved by `z_score` binomial standard errors."""
    if not ratios.numel():
        return 0.0
    probability = _LEVEL + z_score * _compute_standard_error(ratios.numel())
    return float(ratios.quantile(min(max(probability, 0), 1)))


def _draw_signals(matrix: Tensor, norms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return seeded signals of varied sparsity, their measurements, and their noise levels."""
    (m, n), generator = matrix.shape, torch.Generator().manual_seed(0)
    max_nonzeros = min(n, max(1, round(_MAX_NONZEROS_PER_ROW * m)))
    count = min(max(2 * _PLANTED_COUNT // max_nonzeros, _MIN_SIGNALS), _MAX_SIGNALS)
    nonzero_counts = torch.randint(1, max_nonzeros + 1, (count, 1), generator=generator)
    support = torch.rand(count, n, generator=generator).argsort(dim=1) < nonzero_counts
    # Equal magnitudes are the hardest case for the LASSO.
    signs = torch.randn(count, n, generator=generator, dtype=matrix.dtype).sgn()
    x = (signs * support).to(matrix.device)
    snr_db = torch.linspace(_MIN_SNR_DB, _MAX_SNR_DB, count).to(norms)[:, None]
    rms, x = (compute_energy(x) / m).sqrt(), x / norms
    noise = add_noise(x.new_zeros(count, m), snr_db, generator, rms)
    return x, x @ matrix.mT + noise, (compute_energy(noise) / m).sqrt()
