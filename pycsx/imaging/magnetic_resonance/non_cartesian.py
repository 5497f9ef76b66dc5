"""Reconstruction from samples along a trajectory, such as radial spokes or spirals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.arguments import Array, as_floating, as_shape, as_tensor
from pycsx.imaging.magnetic_resonance import espirit, haar
from pycsx.imaging.magnetic_resonance.coil_maps import (
    as_coil_maps,
    compute_typical_gain,
    orthonormalize_maps,
)
from pycsx.imaging.magnetic_resonance.kspace import (
    NOISE_MARGIN,
    compute_outer_power,
    compute_power,
    estimate_outer_level,
)
from pycsx.imaging.magnetic_resonance.problem import Method
from pycsx.ops.parallel_imaging import apply_coil_maps
from pycsx.sensing import NonUniformFourier

_MIN_EXTENT = 4  # cycles; trajectories in radians or in cycles per pixel stay below it
_CALIBRATION_SIZE, _CALIBRATION_GRID_SIZE, _CALIBRATION_ITERATION_COUNT = 20, 32, 20
_POWER_ITERATION_COUNT = 8
_STEP_PER_INVERSE_NORM = 1.1  # FISTA is stable up to 4/3, and the norm is estimated from below
_GRIDDING_ERROR = 1e-3
_PEAK_FRACTION, _MAX_PEAK_RADIUS = 0.005, 0.3  # of the samples; of the largest radius
_MIN_PEAK_POWER = 30  # times the median
_MAX_UNEXPLAINED_FRACTION = 0.25  # of the weighted energy; gradient delays can leave 10%
_MAX_DROPPED_ENERGY = 0.003  # by coil compression
_CPU_CHUNK_VALUES = 1 << 17  # coil images are convolved a few at a time, in the cache


class OffGridSamples(NamedTuple):
    """The validated arguments of `mri`."""

    data: Tensor  # [frames, coils, m]
    trajectories: Tensor  # [1 or frames, m, 2]
    maps: Tensor | None  # [1 or frames, sets, coils, H, W], if given
    batch_shape: tuple[int, ...]
    image_shape: tuple[int, ...]


class FrameSolution(NamedTuple):
    """The result for a batch of one frame."""

    components: Tensor  # [1, sets, H, W]
    converged: Tensor  # [1]
    noise: Tensor  # [1], in the units of the images


def standardize_samples(
    kspace: Array, trajectory: Array, coils: Array | str | None, shape: tuple[int, ...] | None
) -> OffGridSamples:
    """Validate the arguments of `mri` against each other."""
    data = as_floating(as_tensor(kspace, "kspace"))
    points = as_floating(as_tensor(trajectory, "trajectory"))
    if not data.is_complex():
        raise TypeError(f"kspace must be complex, got {data.dtype}")
    if points.dim() < 2 or points.shape[-1] not in (2, 3) or points.is_complex():
        raise ValueError(
            f"trajectory must be real with shape (..., 2) to match kspace of shape "
            f"{tuple(data.shape)}, got {points.dtype} of shape {tuple(points.shape)}"
        )
    sample_shape, trajectory_batch = points.shape[-3:-1], points.shape[:-3]
    axis_count = len(sample_shape) + (coils is not None)
    batch_shape = tuple(data.shape[:-axis_count])
    sizes = zip(reversed(trajectory_batch), reversed(batch_shape), strict=False)
    if (
        data.dim() < axis_count + len(trajectory_batch)
        or data.shape[-len(sample_shape) :] != sample_shape
        or any(size not in (1, full) for size, full in sizes)
        or not data.numel()
    ):
        expected = [*trajectory_batch, *["coils"] * (coils is not None), *sample_shape]
        raise ValueError(
            f"kspace must have shape (..., {', '.join(map(str, expected))}) to match trajectory of "
            f"shape {tuple(points.shape)}, got {tuple(data.shape)}"
        )
    if not points.isfinite().all() or points[..., 2:].any():
        raise ValueError("trajectory must be finite and lie in the plane of its first two axes")
    extents = points[..., :2].abs().flatten(0, -2).amax(dim=0).tolist()
    if min(extents) < _MIN_EXTENT:
        raise ValueError(
            f"trajectory must be in cycles per field of view, from -size / 2 to size / 2, got "
            f"magnitudes up to {extents}; scale it by the image's size"
        )
    points = points[..., :2].to(data.device)
    if math.prod(trajectory_batch) > 1:
        points = points.expand(*batch_shape, *sample_shape, 2)
    data = data.reshape(math.prod(batch_shape), -1, math.prod(sample_shape))
    given_maps = None if coils is None or isinstance(coils, str) else as_tensor(coils, "coils")
    if shape is not None:
        image_shape = as_shape(shape)
    elif given_maps is not None:
        image_shape = tuple(given_maps.shape[-2:])
    else:  # spokes at discrete angles miss an axis by a little
        extents = [max(extents)] * 2 if min(extents) > 0.9 * max(extents) else extents
        image_shape = tuple(2 * math.ceil(extent - 1e-3) for extent in extents)
    if len(image_shape) != 2:
        raise ValueError(f"shape must be (height, width), got {image_shape}")
    coil_shape = (*batch_shape, data.shape[1], *image_shape)
    maps = None if given_maps is None else as_coil_maps(given_maps, coil_shape, data)
    points = points.reshape(-1, data.shape[-1], 2)
    return OffGridSamples(data, points, maps, batch_shape, image_shape)


class GriddingSystem:
    """The density-compensated normal equations of one trajectory `[m, 2]`."""

    def __init__(self, trajectory: Tensor, shape: tuple[int, ...], template: Tensor) -> None:
        self.operator = NonUniformFourier(trajectory, shape, tol=_GRIDDING_ERROR)
        self.weights = self.operator.compute_density_weights().to(template.real)
        self._normal = self.operator.create_normal_operator(
            self.weights, dtype=template.dtype, device=template.device
        )

    def compute_gridded_images(self, samples: Tensor) -> Tensor:
        """Return the coil images `[coils, H, W]` of `samples` `[coils, m]`."""
        return self.operator.adjoint(samples * self.weights)

    def apply_normal(self, images: Tensor) -> Tensor:
        """Return `compute_gridded_images(operator(images))` for `images` `[..., H, W]`."""
        if not images.is_cpu:
            return self._normal(images)
        chunks = images.flatten(0, -3).split(max(1, _CPU_CHUNK_VALUES // self.operator.shape[1]))
        return torch.cat([self._normal(chunk) for chunk in chunks]).view(images.shape)

    def estimate_norm(self) -> float:
        """Return the largest eigenvalue of `apply_normal`."""
        generator, dtype = torch.Generator().manual_seed(0), self.weights.dtype.to_complex()
        x = torch.randn(self.operator.signal_shape, generator=generator, dtype=dtype, device="cpu")
        x = x.to(self.weights.device)
        for _ in range(_POWER_ITERATION_COUNT):
            x = self._normal(x / x.norm())
        return float(x.norm())


def solve_frames(samples: OffGridSamples, method: Method) -> list[FrameSolution]:
    """Reconstruct each frame. Without maps, those of several coils are estimated.

    Raises:
        ValueError: If the trajectory and the maps do not explain a frame.
    """
    solutions = []
    for index, y in enumerate(samples.data):
        if index < len(samples.trajectories):
            trajectory = samples.trajectories[index]
            system = GriddingSystem(trajectory, samples.image_shape, y)
            radii = trajectory.norm(dim=1)
            step_size = _STEP_PER_INVERSE_NORM / system.estimate_norm()
        _check_peak(y, radii, index)
        projection = _select_virtual_coils(y)
        y = projection @ y
        if samples.maps is not None:
            maps = torch.einsum(
                "vc,schw->svhw", projection, samples.maps[index % len(samples.maps)]
            )[None]
        elif len(y) > 1:
            maps = _estimate_maps(y, trajectory, samples.image_shape)[None]
        else:
            maps = y.new_ones(1, 1, 1, *samples.image_shape)
        factorized = orthonormalize_maps(maps)
        adjoint = apply_coil_maps(
            factorized.basis, system.compute_gridded_images(y)[None], adjoint=True
        )
        # A readout is oversampled, which averages the noise within a cell of the grid.
        noise = estimate_outer_level(y[None] * system.weights.sqrt(), radii)
        coverage = system.weights.sum() / math.prod(samples.image_shape)
        thresholds = method.strength * haar.compute_thresholds(noise, adjoint, coverage)
        images, converged = haar.solve_off_grid(
            adjoint, system.apply_normal, step_size, factorized.basis, thresholds, method.real
        )
        coil_images = apply_coil_maps(factorized.basis, images)
        fraction = _measure_unexplained_energy(system, y, radii, coil_images, images, adjoint)
        if fraction > _MAX_UNEXPLAINED_FRACTION:
            raise ValueError(
                f"trajectory and coils leave {fraction:.0%} of the energy in frame {index} of "
                f"kspace unexplained, expected at most {_MAX_UNEXPLAINED_FRACTION:.0%}; check the "
                "order and the scale of the trajectory's points, and that the maps are this scan's"
            )
        images = factorized.convert_images(images)
        solutions.append(
            FrameSolution(
                images.real if method.real else images,
                converged,
                noise / compute_typical_gain(maps),
            )
        )
    return solutions


def _check_peak(y: Tensor, radii: Tensor, index: int) -> None:
    """Refuse a trajectory that puts the strongest samples far from the center, unlike noise."""
    power = compute_power(y.to(torch.complex128)).sum(dim=0)
    peak = power.topk(math.ceil(_PEAK_FRACTION * len(power)))
    radius, limit = radii[peak.indices].median(), _MAX_PEAK_RADIUS * radii.max()
    if peak.values.mean() > _MIN_PEAK_POWER * power.median() and radius > limit:
        raise ValueError(
            f"trajectory puts the peak of frame {index} of kspace at {radius:.3g} cycles from the "
            f"center, expected at most {limit:.3g}; check the order of its points"
        )


def _select_virtual_coils(y: Tensor) -> Tensor:
    """Return the orthonormal combinations `[count, coils]` that hold nearly all energy of `y`."""
    values = y.nan_to_num(0, 0, 0).to(torch.complex128)
    energies, vectors = torch.linalg.eigh(values @ values.mH)
    is_dropped = energies.cumsum(0) < _MAX_DROPPED_ENERGY * energies.sum()
    return vectors[:, ~is_dropped].mH.to(y.dtype) if is_dropped.any() else torch.eye(len(y)).to(y)


def _estimate_maps(y: Tensor, trajectory: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Fit low-resolution coil images by conjugate gradients, and run ESPIRiT on their k-space."""
    grid_shape = tuple(min(size, _CALIBRATION_GRID_SIZE) for size in shape)
    is_central = (2 * trajectory.abs() <= trajectory.new_tensor(grid_shape) - 1).all(dim=1)
    if (count := int(is_central.sum())) < (minimum := espirit.MIN_CALIBRATION_SIZE**2):
        raise ValueError(
            f"trajectory must have {minimum} points in the central {grid_shape} frequencies to "
            f"estimate coil maps, got {count}; pass the maps as `coils`"
        )
    system = GriddingSystem(trajectory[is_central], grid_shape, y)
    residual = system.compute_gridded_images(y[:, is_central].nan_to_num(0, 0, 0))
    residual = (residual / residual.abs().max()).nan_to_num(0)
    images, direction, energy = torch.zeros_like(residual), residual, compute_power(residual).sum()
    for _ in range(_CALIBRATION_ITERATION_COUNT):
        change = system.apply_normal(direction)
        step = (energy / (direction.conj() * change).real.sum()).nan_to_num(0, 0, 0)
        images, residual = images + step * direction, residual - step * change
        previous, energy = energy, compute_power(residual).sum()
        direction = residual + (energy / previous).nan_to_num(0, 0) * direction
    calibration = espirit.crop_center(torch.fft.fft2(images), (_CALIBRATION_SIZE,) * 2)
    kernels = espirit.compute_patch_subspace(calibration).kernels
    return espirit.compute_coil_maps(kernels, espirit.compute_virtual_coil(calibration), shape, 1)


def _measure_unexplained_energy(
    system: GriddingSystem,
    y: Tensor,
    radii: Tensor,
    coil_images: Tensor,
    images: Tensor,
    adjoint: Tensor,
) -> float:
    """Return the weighted residual's energy beyond that of noise, as a fraction of that of `y`."""

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return torch.vdot(*(part.flatten().to(torch.complex128) for part in (a, b))).real

    total = multiply(y, y * system.weights)
    fit = 2 * multiply(images, adjoint) - multiply(coil_images, system.apply_normal(coil_images))
    noise = NOISE_MARGIN * compute_outer_power(y, radii) * system.weights.sum() * len(y)
    return float((total - fit - noise) / total)
