"""Parallel-beam computed tomography, from a detector's counts to slices."""

import math

import torch
from torch import Tensor

from pycsx._core.arguments import Array, ArrayT, as_floating, as_tensor, match_array_type
from pycsx._core.linalg import as_real_tensor
from pycsx._core.warn import emit_warning
from pycsx.sensing import Radon
from pycsx.solvers import Result, tv

_EDGE_FRACTION = 0.02  # of the detector, at each end
_MAX_EDGE_LEVEL = 0.05  # of the sinogram's maximum
_MIN_TRANSMISSION = 1e-6
_MAX_RADIAN_SPAN = 2 * math.pi + 1e-3


def compute_attenuation(projections: ArrayT, flat: Array, dark: Array | float = 0.0) -> ArrayT:
    """Convert a detector's counts to line integrals, `-log((projections - dark) / (flat - dark))`.

    A pixel whose `flat` does not exceed `dark` is dead, and is interpolated along the last axis.
    Transmissions are clipped to at least 1e-6.

    Args:
        projections: Counts `[angles, ..., detector]`.
        flat: Counts without the object, `[..., detector]`, or several frames of them to average.
        dark: Counts without the beam, likewise, or a number.

    Returns:
        An array with the shape and array type of `projections`.

    Raises:
        ValueError: If `flat` or `dark` does not fit `projections`, or a whole row is dead.

    >>> compute_attenuation(torch.tensor([[6.0, 3.0]]), torch.tensor([10.0, 10.0]), 2.0).exp()
    tensor([[2., 8.]])
    """
    counts = as_floating(as_tensor(projections, "projections"))

    def average_frames(value: Array | float, name: str) -> Tensor:
        frames = as_real_tensor(value, name).to(counts)
        if frames.dim() and frames.shape[1:] == counts.shape[1:]:
            return frames.mean(dim=0)
        if frames.shape not in ((), counts.shape[1:]):
            raise ValueError(
                f"{name} must have shape {tuple(counts.shape[1:])}, with an optional axis of "
                f"frames first, to match projections of shape {tuple(counts.shape)}, got "
                f"{tuple(frames.shape)}"
            )
        return frames.expand(counts.shape[1:])

    offset = average_frames(dark, "dark")
    beam = average_frames(flat, "flat") - offset
    attenuation = -((counts - offset) / beam).clamp_min(_MIN_TRANSMISSION).log()
    if not (is_live := beam > 0).any(dim=-1).all():
        raise ValueError("flat must exceed dark, got a detector row in which it does so nowhere")
    return match_array_type(projections, _interpolate_dead_pixels(attenuation, is_live))


def estimate_rotation_center(sinogram: Array, angles: Array | None = None) -> float:
    """Find the detector position of the rotation axis, about which the center of mass oscillates.

    Args:
        sinogram: Line integrals `[..., angles, detector]` of an object that every view contains.
            Slices share one axis.
        angles: In degrees. Default: equally spaced from 0 to below 180.

    Returns:
        The position in pixels, where the first pixel's center is 0.

    Raises:
        ValueError: If the shapes do not match, or the object exceeds the detector, or the views
            are too few to determine the axis.
    """
    values, degrees = _validate_scan(sinogram, angles)
    views = values.reshape(-1, *values.shape[-2:]).double().nanmean(dim=0).cpu()
    edge_size = math.ceil(_EDGE_FRACTION * views.shape[1])
    edges = torch.stack([views[:, :edge_size].mean(dim=1), views[:, -edge_size:].mean(dim=1)])
    views = views - (background := edges.median())
    if not (level := float((edges - background).abs().max() / views.max())) < _MAX_EDGE_LEVEL:
        raise ValueError(
            "the rotation axis can be estimated only for an object inside the detector's field, "
            f"got {level:.0%} of the sinogram's maximum at an edge; pass `center`"
        )
    radians = degrees.deg2rad()
    design = torch.stack([torch.ones_like(radians), radians.cos(), radians.sin()], dim=1)
    if torch.linalg.matrix_rank(design, rtol=0.01) < 3:
        raise ValueError(
            f"the rotation axis cannot be estimated from {len(degrees)} angles from "
            f"{degrees.min():g} to {degrees.max():g} degrees; pass `center`"
        )
    positions, size = torch.arange(views.shape[1]), views.shape[1]
    center, solver = (size - 1) / 2, torch.linalg.pinv(design)[0]
    for _ in range(3):  # in a window centered on the axis, a remaining background causes no bias
        is_inside = (positions - center).abs() < min(center, size - 1 - center) + 1
        masses = views * (is_inside | (views.amax(dim=0) > _MAX_EDGE_LEVEL * views.max()))
        center = float(solver @ ((masses * positions).sum(dim=1) / masses.sum(dim=1)))
    return center


def ct(
    sinogram: ArrayT,
    angles: Array | None = None,
    center: float | None = None,
    lam: float | Array | None = None,
    *,
    positive: bool = False,
    tol: float = 1e-2,
    max_iter: int | None = None,
) -> Result[ArrayT]:
    """Reconstruct slices from few views, by `pycsx.tv` with a `sensing.Radon`.

    Args:
        sinogram: Line integrals `[..., angles, detector]`.
        angles: In degrees. Default: equally spaced from 0 to below 180.
        center: The detector position of the rotation axis. Default: `estimate_rotation_center`.
        lam: As for `pycsx.tv`. By default it is selected for each slice.
        positive: Whether to constrain the attenuation to be non-negative.
        tol: As for `pycsx.tv`. A smaller gap than the default changes the image by about 0.1%.
        max_iter: As for `pycsx.tv`.

    Returns:
        A `Result` whose `x` `[..., detector, detector]` is the attenuation per pixel, with the
        rotation axis at index `detector // 2`.

    Raises:
        ValueError: If the shapes do not match, or `center` is needed or out of range.
    """
    return tv(
        _make_projector(sinogram, angles, center), sinogram, lam, tol, max_iter, positive=positive
    )


def backproject_filtered(
    sinogram: ArrayT, angles: Array | None = None, center: float | None = None
) -> ArrayT:
    """Reconstruct slices by filtered backprojection, which needs many equally spaced views.

    Args:
        sinogram: Line integrals `[..., angles, detector]`.
        angles: As for `ct`.
        center: As for `ct`.

    Returns:
        Slices as those of `ct`, with zeros outside the circle that all views cover.

    Raises:
        ValueError: As for `ct`.
    """
    A = _make_projector(sinogram, angles, center)
    values = as_floating(as_tensor(sinogram, "sinogram"))
    view_count, size = A.output_shape
    # Sampling the ramp's impulse response, not its spectrum, keeps the mean of the slice unbiased.
    distances = torch.fft.fftfreq(2 * size, 1 / (2 * size), dtype=torch.float64).round()
    taps = torch.where(distances % 2 == 1, -1 / (math.pi * distances) ** 2, (distances == 0) / 4)
    ramp = torch.fft.rfft(taps).real.to(values) * (math.pi / view_count)
    filtered = torch.fft.irfft(torch.fft.rfft(values, 2 * size) * ramp)[..., :size]
    # The projector's adjoint gives the pixels of an oblique view unequal total weights.
    slices = A.adjoint(filtered) * (view_count / A.adjoint(values.new_ones(A.output_shape)))
    offsets = (torch.arange(size, device=values.device) - size // 2).square()
    is_covered = offsets[:, None] + offsets <= min(A.center, size - 1 - A.center) ** 2
    return match_array_type(sinogram, slices.where(is_covered, 0))


def _make_projector(sinogram: Array, angles: Array | None, center: float | None) -> Radon:
    values, degrees = _validate_scan(sinogram, angles)
    if len(degrees) > 2 and (span := float(degrees.max() - degrees.min())) <= _MAX_RADIAN_SPAN:
        emit_warning(UserWarning(f"angles span only {span:.3g} degrees; are they in radians?"))
    if center is None:
        center = estimate_rotation_center(values, degrees)
    return Radon(values.shape[-1:] * 2, degrees, center=center)


def _validate_scan(sinogram: Array, angles: Array | None) -> tuple[Tensor, Tensor]:
    """Return the sinogram, and the angles in float64 on the CPU."""
    values = as_floating(as_tensor(sinogram, "sinogram"))
    if values.dim() < 2 or not values.numel() or values.is_complex():
        raise ValueError(
            "sinogram must be real with shape (..., angles, detector), got "
            f"{values.dtype} of shape {tuple(values.shape)}"
        )
    view_count = values.shape[-2]
    if angles is None:
        return values, torch.arange(view_count, dtype=torch.float64) * (180 / view_count)
    degrees = as_real_tensor(angles, "angles").to("cpu", torch.float64)
    if degrees.shape != (view_count,) or not degrees.isfinite().all():
        hint = "; is the sinogram transposed?" if degrees.shape == values.shape[-1:] else ""
        raise ValueError(
            f"angles must be finite with shape ({view_count},) to match a sinogram of shape "
            f"{tuple(values.shape)}, got {tuple(degrees.shape)}{hint}"
        )
    return values, degrees


def _interpolate_dead_pixels(values: Tensor, is_live: Tensor) -> Tensor:
    """Replace the values where `is_live` is False by the mean of the nearest live neighbors."""
    if is_live.all():
        return values
    size = is_live.shape[-1]
    indices = torch.arange(size, device=is_live.device).expand_as(is_live)
    left = indices.where(is_live, -1).cummax(dim=-1).values
    right = indices.where(is_live, size).flip(-1).cummin(dim=-1).values.flip(-1)
    left, right = left.where(left >= 0, right), right.where(right < size, left)
    return (values.take_along_dim(left[None], -1) + values.take_along_dim(right[None], -1)) / 2
