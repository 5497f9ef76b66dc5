"""Predicts each entry's error from the estimate around it.

With the signal's scale `s` and each feature `f` of the estimate, the prediction is a weighted sum
of `s`, `f` and `sqrt(s f)`. The roots describe errors that grow more slowly than the feature, such
as the bias of a penalty at an edge.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import scipy
import torch
from torch import Tensor

from pycsx.uq.spatial_filters import apply_box_filter, compute_gradient_magnitude, find_spatial_axes

TERM_COUNT = 7
GRADIENT_WIDTHS = (3, 11)
_SAMPLES_PER_GROUP = 3000
_REWEIGHTING_STEPS = 6


@dataclasses.dataclass(frozen=True)
class LocalScale:
    """The fitted prediction.

    Attributes:
        weights: The non-negative weight of each term. The first, that of `s`, is positive.
        shape: The shape of one signal.
    """

    weights: tuple[float, ...]
    shape: tuple[int, ...]

    @classmethod
    def fit(
        cls,
        estimate: Tensor,
        scale: Tensor,
        errors: Tensor,
        groups: Iterable[Tensor],
        shape: tuple[int, ...],
    ) -> LocalScale:
        """Fit to the absolute `errors` `[B, N]`, with equal weight on each mask of `groups`."""
        indices, scale = sample_group_indices(groups).flatten(), scale.expand_as(errors)
        terms = [term.flatten()[indices] for term in _iter_terms(estimate, scale, shape)]
        features, errors = torch.stack(terms, dim=1).double(), errors.flatten()[indices].double()
        weights = fit_error_weights(features / features[:, :1], errors / features[:, 0])
        return cls(tuple(weights.tolist()), shape)

    def apply(self, estimate: Tensor, scale: Tensor) -> Tensor:
        """Return the scale `[B, N]` of each entry of `estimate`, given `scale` `[B, 1]`."""
        total = scale.new_zeros(estimate.shape)
        for weight, term in zip(
            self.weights, _iter_terms(estimate, scale, self.shape), strict=True
        ):
            total.add_(term, alpha=weight)
        return total


def sample_group_indices(groups: Iterable[Tensor]) -> Tensor:
    """Return flat indices `[G, S]`: `S` seeded draws from each mask that is not empty."""
    generator, samples = torch.Generator().manual_seed(0), []
    for group in groups:
        if len(indices := group.flatten().nonzero()[:, 0]):
            draws = torch.randint(len(indices), (_SAMPLES_PER_GROUP,), generator=generator)
            samples.append(indices[draws.to(indices.device)])
    return torch.stack(samples)


def fit_error_weights(features: Tensor, errors: Tensor) -> Tensor:
    """Return non-negative weights of `features` `[S, F]`, whose first column is constant 1.

    They minimize the relative error in predicting `errors` `[S]`, by reweighted least squares.
    """
    features, errors = features.cpu(), errors.cpu()
    predicted = torch.ones_like(errors)
    for _ in range(_REWEIGHTING_STEPS):
        matrix, target = features / predicted[:, None], errors / predicted
        weights = torch.from_numpy(scipy.optimize.nnls(matrix.numpy(), target.numpy())[0])
        weights[0].clamp_min_(0.1 * float(errors.mean()) or 1e-6)  # flat regions have errors too
        predicted = features @ weights
    return weights


def _iter_terms(estimate: Tensor, scale: Tensor, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Yield `s`, then the amplitude and each local mean of the gradient, each with its root."""
    signals, axes = estimate.reshape(len(estimate), *shape), find_spatial_axes(shape)
    amplitude = (estimate - estimate.mean(dim=1, keepdim=True)).abs()
    gradient = compute_gradient_magnitude(signals, axes) if axes else torch.zeros_like(amplitude)
    means = (apply_box_filter(gradient, width, axes).flatten(1) for width in GRADIENT_WIDTHS)
    yield scale
    root = scale.sqrt()
    for feature in (amplitude, *means):
        yield feature
        yield feature.sqrt() * root
