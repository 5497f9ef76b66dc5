"""Coil maps `[frames, sets, coils, H, W]`: their validation, and how well they explain k-space.

K-space is `[frames, coils, H, W]`, masked, with frequency zero in the corner.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.arguments import Array, as_tensor
from pycsx.imaging.magnetic_resonance.espirit import crop_center
from pycsx.imaging.magnetic_resonance.kspace import compute_power
from pycsx.ops.parallel_imaging import apply_coil_maps

_LOW_RESOLUTION = (32, 32)
_ITERATION_COUNT = 15
_MIN_RELATIVE_GAIN = 1e-3  # below this, the image fades out instead of amplifying noise


class OrthonormalMaps(NamedTuple):
    """The QR factorization of the maps at each pixel."""

    basis: Tensor  # [frames, sets, coils, H, W]; each set has norm 1 or 0
    factors: dict[tuple[int, int], Tensor]  # the upper triangle, each entry [frames, H, W]

    def convert_images(self, images: Tensor) -> Tensor:
        """Return the images `[B, sets, H, W]` under the maps, from those under `basis`."""
        components = dict(enumerate(images.unbind(1)))
        floor = _MIN_RELATIVE_GAIN * self.factors[0, 0].amax(dim=(1, 2), keepdim=True)
        for row in reversed(range(len(components))):
            for column in range(row + 1, len(components)):
                components[row] = components[row] - self.factors[row, column] * components[column]
            norm = self.factors[row, row]
            gain = (norm / floor).clamp_max(1) / norm.maximum(floor)
            components[row] = components[row] * gain.nan_to_num(0, 0)
        return torch.stack(list(components.values()), dim=1)


def orthonormalize_maps(maps: Tensor) -> OrthonormalMaps:
    """Run Gram-Schmidt over the sets."""
    vectors: list[Tensor] = []
    factors = {}
    for column, vector in enumerate(maps.unbind(1)):
        for row, previous in enumerate(vectors):
            factors[row, column] = torch.linalg.vecdot(previous, vector, dim=1)
            vector = vector - previous * factors[row, column][:, None]
        norm = compute_power(vector).sum(dim=1).sqrt()
        is_independent = norm > (_MIN_RELATIVE_GAIN * factors[0, 0] if column else 0)
        factors[column, column] = norm.where(is_independent, 0)
        vectors.append(vector * norm.reciprocal().where(is_independent, 0)[:, None])
    return OrthonormalMaps(torch.stack(vectors, dim=1), factors)


def compute_typical_gain(maps: Tensor) -> Tensor:
    """Return the norm `[frames]` of the first set, averaged over the pixels that it sees."""
    power = compute_power(maps[:, 0]).sum(dim=1).flatten(1)
    weights = power / power.sum(dim=1, keepdim=True)
    return (weights * power).sum(dim=1).sqrt().nan_to_num(1)


def as_coil_maps(coils: Array, shape: tuple[int, ...], template: Tensor) -> Tensor:
    """Return `coils` as `[1 or frames, sets, coils, H, W]`, for coil images of `shape`."""
    maps, shape = as_tensor(coils, "coils").to(template), tuple(shape)
    given_shape = tuple(maps.shape)
    if given_shape in (shape, shape[-3:]):
        maps = maps.unsqueeze(-4)
    elif maps.dim() > 3 and maps.shape[-3:] == shape[-3:] and maps.shape[-4] <= min(2, shape[-3]):
        batch_shape = maps.shape[:-4]
        sizes = zip(batch_shape, shape[:-3], strict=False)
        if len(batch_shape) == len(shape) - 3 and all(a in (1, b) for a, b in sizes):
            maps = maps.expand(*shape[:-3], -1, -1, -1, -1)
    if (
        maps.dim() < 4
        or (*maps.shape[:-4], *maps.shape[-3:]) not in (shape, shape[-3:])
        or (not 1 <= maps.shape[-4] <= min(2, shape[-3]))
    ):
        raise ValueError(
            f"coils must have shape {shape[-3:]} or {(2, *shape[-3:])} for two sets, or those of "
            f"each slice, to match coil images of shape {shape}, got {given_shape}"
        )
    maps = maps.reshape(-1, *maps.shape[-4:])
    if not (torch.view_as_real(maps.resolve_conj()).isfinite().all() and maps.any()):
        raise ValueError("coils must be finite and not all zero")
    return maps if maps[:, -1].any() else maps[:, :1]


def reduce_resolution(kspace: Tensor, masks: Tensor, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same problem on the central frequencies, which hold most of the energy."""
    kspace, masks = (
        torch.fft.ifftshift(crop_center(values, _LOW_RESOLUTION), dim=(-2, -1))
        for values in (kspace, masks)
    )
    rows, columns = (
        (torch.arange(size, device=maps.device) * full + size // 2) // size
        for size, full in zip(kspace.shape[-2:], maps.shape[-2:], strict=True)
    )
    return kspace, masks, maps[..., rows[:, None], columns]


def compute_residual_fractions(kspace: Tensor, masks: Tensor, maps: Tensor) -> Tensor:
    """Return the fraction `[frames]` of each frame's energy that least squares leaves, by CGLS."""

    def sum_squares(values: Tensor) -> Tensor:
        return compute_power(values).sum(dim=(1, 2, 3), keepdim=True)

    basis = orthonormalize_maps(maps).basis.expand(len(kspace), -1, -1, -1, -1).contiguous()
    residual = kspace / kspace.abs().amax(dim=(1, 2, 3), keepdim=True)
    total, weights = sum_squares(residual), masks[:, None].to(kspace)
    direction, previous = torch.zeros_like(basis[:, :, 0]), torch.ones_like(total)
    for _ in range(_ITERATION_COUNT):
        gradient = apply_coil_maps(basis, torch.fft.ifft2(residual, norm="ortho"), adjoint=True)
        energy = sum_squares(gradient)
        direction, previous = gradient + (energy / previous).nan_to_num(0, 0) * direction, energy
        change = torch.fft.fft2(apply_coil_maps(basis, direction), norm="ortho").mul_(weights)
        overlap = torch.linalg.vecdot(change.flatten(1), residual.flatten(1)).real.view_as(total)
        residual = residual - (overlap / sum_squares(change)).nan_to_num(0, 0, 0) * change
    return (sum_squares(residual) / total).flatten()


def measure_unexplained_energy(
    kspace: Tensor, mask: Tensor, maps: Tensor, noise_power: Tensor, limit: float
) -> float:
    """Return the fraction of one frame's energy that is neither noise nor explained by `maps`.

    The arguments have one frame. A fraction up to `limit` is measured at a low resolution.
    """
    for values, masks, frame_maps in (reduce_resolution(kspace, mask, maps), (kspace, mask, maps)):
        energy = compute_power(values.to(torch.complex128)).sum()
        noise_fraction = noise_power * masks.sum() * values.shape[1] / energy
        fraction = float(compute_residual_fractions(values, masks, frame_maps) - noise_fraction)
        if not fraction > limit:
            break
    return fraction
