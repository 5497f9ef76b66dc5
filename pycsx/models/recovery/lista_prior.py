"""Fits a spike and two Gaussians to each coefficient, by expectation maximization."""

import torch
from torch import Tensor

_MAX_VALUE_COUNT = 1 << 21
_SPIKE_VARIANCE = 1e-9  # relative to a mean square of about 1
_EM_ITERATIONS = 12
_PSEUDOCOUNT = 3.0  # the weight of the initial mixture, in signals

type _Mixture = tuple[Tensor, Tensor]  # probabilities and variances, each [components, N]


def fit_prior(coefficients: Tensor) -> tuple[Tensor, bool]:
    """Fit a prior to the rows of `coefficients` `[B, N]`.

    Returns:
        The odds and variance of each Gaussian, `[2, 2, N]`, and whether the columns differ. They
        do if separate fits to half of the rows beat a shared fit on the other half.
    """
    n, part_count = coefficients.shape[1], 1 + coefficients.is_complex()
    energy = coefficients[: max(16, _MAX_VALUE_COUNT // n)].abs().square().float()
    pooled = energy[: max(4, _MAX_VALUE_COUNT // n // 8)].reshape(-1, 1)
    shared = _fit_mixture(pooled, part_count, 2 * _EM_ITERATIONS)

    def compute_log_likelihood(mixture: _Mixture) -> float:
        log_joint = _compute_log_joint(energy[1::2], part_count, mixture)
        return float(log_joint.logsumexp(dim=0).double().sum())

    separate = _fit_mixture(energy[::2], part_count, _EM_ITERATIONS // 2)
    columns_differ = compute_log_likelihood(separate) > compute_log_likelihood(shared) + n
    probabilities, variances = (
        _fit_mixture(energy, part_count, _EM_ITERATIONS) if columns_differ else shared
    )
    prior = torch.stack([probabilities[1:] / probabilities[0], variances[1:]], dim=1)
    return prior.expand(2, 2, n), columns_differ


def _compute_log_joint(energy: Tensor, part_count: int, mixture: _Mixture) -> Tensor:
    """Return the log joint density of each component and value, `[components, B, N]`."""
    probabilities, variances = (table[:, None] for table in mixture)
    offset = probabilities.log() - part_count / 2 * variances.log()
    return torch.addcmul(offset, energy, -part_count / 2 / variances)


def _fit_mixture(energy: Tensor, part_count: int, iteration_count: int) -> _Mixture:
    is_nonzero = energy > _SPIKE_VARIANCE
    median = energy[is_nonzero].median().nan_to_num(1)
    mean = ((energy * is_nonzero).sum(dim=0) + median) / (is_nonzero.sum(dim=0) + 1)
    variances = initial = torch.stack([torch.full_like(mean, _SPIKE_VARIANCE), mean / 3, 3 * mean])
    density = (is_nonzero.sum() + 1) / (is_nonzero.numel() + 2)
    probabilities = torch.stack([1 - density, 0.75 * density, 0.25 * density])
    probabilities = probabilities[:, None].expand_as(initial)
    pseudocounts = _PSEUDOCOUNT * probabilities + 0.1
    for _ in range(iteration_count):
        log_joint = _compute_log_joint(energy, part_count, (probabilities, variances))
        # The floor keeps subnormal numbers, which are slow, out of the sums.
        posterior = (log_joint - log_joint.amax(dim=0)).clamp_min_(-30).exp_()
        posterior /= posterior.sum(dim=0)
        counts = posterior.sum(dim=1) + pseudocounts
        probabilities = counts / counts.sum(dim=0)
        variances = ((posterior * energy).sum(dim=1) + pseudocounts * initial) / counts
        variances[0] = _SPIKE_VARIANCE
    # The kernels need the widest component last.
    variances, order = variances.clamp_min(_SPIKE_VARIANCE).sort(dim=0, stable=True)
    return probabilities.gather(0, order), variances
