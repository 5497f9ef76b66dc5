"""Predicts each pixel's error from the image and its residual. Known slices fit the weights."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.arguments import ArrayT, as_floating, as_tensor, match_array_type
from pycsx.imaging.magnetic_resonance.coil_maps import compute_typical_gain
from pycsx.imaging.magnetic_resonance.problem import SliceProblem
from pycsx.imaging.magnetic_resonance.reconstruction import Scan
from pycsx.uq.conformal.scores import ScoreTable
from pycsx.uq.local_scale import fit_error_weights, sample_group_indices
from pycsx.uq.spatial_filters import apply_box_filter, compute_gradient_magnitude

THRESHOLDS = torch.logspace(-2, 3, 2000, dtype=torch.float64)  # fixed by the file format
IMAGE_FEATURE_COUNT, FEATURE_COUNT = 6, 8
_LESION_MISS_RATIO = 1.4  # of their miss rate to that of a region: 93% coverage at level 0.95
_MAX_CACHED_SLICES = 8  # a slice's features take eight times its memory
_OBJECT_THRESHOLD = 0.1  # relative to a slice's peak


class RecoveredSlice(NamedTuple):
    """An `image` `[H, W]`, its `noise` level, and the result of `backproject_residual` or None."""

    image: Tensor
    noise: Tensor
    residual: Tensor | None

    def compute_features(self) -> Tensor:
        """Return error predictors `[H, W, F]`. They scale with the image and ignore its phase."""
        image, noise = self.image, self.noise
        gradient, magnitude = compute_gradient_magnitude(image), image.abs()
        fine, medium, coarse = (apply_box_filter(gradient, width) for width in (3, 7, 21))
        detail = (magnitude - apply_box_filter(magnitude, 3)).abs()
        # The penalty's bias at an edge is bounded, so it grows more slowly than the gradient.
        roots = (noise.sqrt() * part.sqrt() for part in (fine, medium, detail))
        features = [noise.expand_as(magnitude), medium, coarse, *roots]
        if self.residual is not None:  # a detail that the penalty removed shows only here
            features += [self.residual, self.residual * (self.residual / noise).nan_to_num(0)]
        return torch.stack(features, dim=-1)


class KnownSlice(NamedTuple):
    """A recovered slice, its true image, and the masks of the regions that must reach the level."""

    recovered: RecoveredSlice
    truth: Tensor
    masks: dict[str, Tensor]


def regions(truth: ArrayT) -> dict[str, ArrayT]:
    """Return the regions in which `calibrate_mri` and `estimate_error_radius` reach their level.

    Args:
        truth: True images `[..., H, W]`. Pixels that are NaN or masked belong to no region.

    Returns:
        Boolean masks of that shape: "object" (above a tenth of the slice's peak), "edges" (the
        tenth of the object with the largest gradient), "peaks" (its brightest 3%) and
        "background".
    """
    images = as_floating(as_tensor(truth, "truth"))
    magnitude, gradient = images.abs(), compute_gradient_magnitude(images)
    threshold = _OBJECT_THRESHOLD * magnitude.nan_to_num(0).amax(dim=(-2, -1), keepdim=True)
    is_object = magnitude > threshold
    masks = {"background": magnitude <= threshold, "object": is_object}
    for name, values, quantile in (("edges", gradient, 0.9), ("peaks", magnitude, 0.97)):
        limit = values.where(is_object, torch.nan).flatten(-2).nanquantile(quantile, dim=-1)
        masks[name] = is_object & (values >= limit[..., None, None])
    return {name: match_array_type(truth, mask) for name, mask in masks.items()}


def get_recovered_slices(scan: Scan[ArrayT], has_residual: bool) -> list[RecoveredSlice]:
    """Return the slices of `scan`, in the order of `scan.slices`."""
    images = split_slices(as_tensor(scan.image, "scan.image"), scan)
    noise = as_tensor(scan.noise, "scan.noise").flatten()
    residuals: list[Tensor | None] = [None] * len(images)
    if has_residual:
        residuals = [
            backproject_residual(problem, problem.kspace[None], problem.components[None])[0]
            for problem in scan.slices
        ]
    return list(map(RecoveredSlice, images, noise, residuals, strict=True))


def split_slices(images: Tensor, scan: Scan[ArrayT]) -> Tensor:
    """Return `images`, which have the shape of `scan.image`, as `[slices, H, W]`."""
    images = images.movedim(scan.slice_axis, -3) if scan.slice_axis else images
    return images.reshape(-1, *images.shape[-2:])


def merge_slices(slices: Sequence[Tensor], scan: Scan[ArrayT]) -> ArrayT:
    """Invert `split_slices`, into the array type of `scan.image`."""
    images = torch.stack(list(slices)).view(*scan.noise.shape, *slices[0].shape)
    images = images.movedim(-3, scan.slice_axis) if scan.slice_axis else images
    return match_array_type(scan.image, images)


def combine_coils(problem: SliceProblem, kspace: Tensor) -> Tensor:
    """Return the images `[B, sets, H, W]` of zero-filled `kspace` `[B, coils, H, W]`."""
    images: Tensor = torch.fft.ifft2(kspace, norm="ortho")
    if (maps := problem.maps) is None:
        return images
    return (maps.conj() * images[:, None]).sum(dim=2) / compute_typical_gain(maps[None]) ** 2


def backproject_residual(problem: SliceProblem, kspace: Tensor, components: Tensor) -> Tensor:
    """Return the magnitudes `[B, H, W]` of the local means of the residual's image."""
    residual = (kspace - problem.simulate(components)).where(problem.mask, 0)
    images = combine_coils(problem, residual)
    return problem.combine(apply_box_filter(images.real if problem.real else images, 3)).abs()


def fit_error_predictor(
    slices: Sequence[KnownSlice], confidence: float | None
) -> tuple[Tensor, ScoreTable]:
    """Return the weights of the features, and the worst miss rate by multiple of their sum.

    `confidence` is that of `ScoreTable.fit`.
    """
    errors = torch.stack([(s.recovered.image - s.truth).abs() / s.recovered.noise for s in slices])
    errors, shape = errors.flatten(1).double().cpu(), slices[0].truth.shape
    empty = torch.zeros(shape, dtype=torch.bool)
    masks = {
        name: torch.stack([known.masks.get(name, empty).cpu() for known in slices]).flatten(1)
        for name in dict.fromkeys(name for known in slices for name in known.masks)
    }

    @functools.lru_cache(maxsize=_MAX_CACHED_SLICES)
    def compute_features(index: int) -> Tensor:
        recovered = slices[index].recovered
        return (recovered.compute_features() / recovered.noise).flatten(0, 1).double().cpu()

    samples = sample_group_indices(masks.values()).flatten().sort().values
    indices, pixels = samples // shape.numel(), samples % shape.numel()
    features = [compute_features(index)[pixels[indices == index]] for index in range(len(slices))]
    weights = fit_error_weights(torch.cat(features), errors[indices, pixels])
    scores = errors / torch.stack([compute_features(i) @ weights for i in range(len(slices))])
    # The margin of `confidence` is for variation between scans, which simulated lesions lack.
    lesions = [masks.pop("lesions")] if "lesions" in masks else []
    miss_rates = ScoreTable.fit(scores, masks.values(), THRESHOLDS, confidence).miss_rates
    lesion_miss_rates = ScoreTable.fit(scores, lesions, THRESHOLDS).miss_rates / _LESION_MISS_RATIO
    return weights, ScoreTable(THRESHOLDS, miss_rates.maximum(lesion_miss_rates))


def predict_radius(recovered: RecoveredSlice, weights: Tensor) -> Tensor:
    """Return the weighted sum `[H, W]` of the features. It is infinite where that is NaN."""
    radius = recovered.compute_features() @ weights.to(recovered.noise)
    return radius.nan_to_num(torch.inf, torch.inf)
