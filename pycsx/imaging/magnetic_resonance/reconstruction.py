"""Images from undersampled k-space."""

import dataclasses
import math
from typing import Any, Generic, Literal, NamedTuple

import torch
from torch import Tensor

from pycsx._core.archive import compute_digest
from pycsx._core.arguments import Array, ArrayT, match_array_type, validate_integer
from pycsx._core.precision import use_full_precision
from pycsx._core.warn import emit_warning
from pycsx.imaging.magnetic_resonance import calibration, conventions, haar, non_cartesian
from pycsx.imaging.magnetic_resonance.coil_maps import compute_typical_gain
from pycsx.imaging.magnetic_resonance.conventions import StandardKSpace
from pycsx.imaging.magnetic_resonance.problem import (
    METHOD_NAMES,
    Method,
    SliceProblem,
    solve_slices,
)
from pycsx.models import Recovery
from pycsx.solvers import ConvergenceWarning

_NORM_EXPONENTS = {"backward": -0.5, "ortho": 0.0, "forward": 0.5}  # of the pixel count


@dataclasses.dataclass(slots=True)
class Scan(Generic[ArrayT]):
    """The result of `mri`.

    Attributes:
        image: The recovered slices `[..., H, W]`, or volumes `[..., D, H, W]`. With two map sets,
            it is the root sum of squares of their images, with the phase of the first.
        converged: Whether the solver converged, for each slice `[...]`.
        noise: The estimated noise level of each slice `[...]`, in the units of `image`.
        centred: Whether frequency zero was in the middle of k-space.
        centred_image: Whether k-space was the transform of `ifftshift(image)`.
        settings: The mask's digest and the arguments on which a calibration depends.
        map_count: The largest number of map sets in a slice; 0 without coil maps.
        slice_axis: For volumes, the axis of `image` along which the slices lie. In `converged` and
            `noise` it is the last axis.
        slices: The data, maps and solution of each Cartesian slice, in the order of `noise`.
    """

    image: ArrayT
    converged: ArrayT
    noise: ArrayT
    centred: bool
    centred_image: bool
    settings: dict[str, Any]
    map_count: int = 0
    slice_axis: int | None = None
    slices: list[SliceProblem] = dataclasses.field(default_factory=list, repr=False)


class _Frames(NamedTuple):
    """What the Cartesian and the non-Cartesian reconstruction both return."""

    components: Tensor  # [frames, sets, H, W]
    converged: Tensor
    noise: Tensor  # in the units of the images
    map_count: int
    slices: list[SliceProblem]


@use_full_precision
@torch.no_grad()
def mri(
    kspace: ArrayT,
    mask: Array | None = None,
    *,
    coils: Array | Literal["auto"] | None = None,
    trajectory: Array | None = None,
    shape: tuple[int, ...] | None = None,
    volume: bool = False,
    method: str | Recovery | None = None,
    strength: float = 1.0,
    real: bool = False,
    magnitude: bool = False,
    centred: bool | None = None,
    centred_image: bool | None = None,
    norm: str = "backward",
) -> Scan[ArrayT]:
    """Recover slices or volumes from undersampled k-space.

    Args:
        kspace: Complex samples `[..., H, W]`, or `[..., coils, H, W]` with `coils`. Values outside
            `mask` are not used. With `trajectory`, its sample axes replace `H, W`.
        mask: 0 and 1, laid out as `kspace`: `[H, W]`, or `[H, 1]` or `[1, W]` for lines. Leading
            axes give each frame its own mask. None selects the non-zero points.
        coils: The sensitivities `[coils, H, W]`, two sets `[2, coils, H, W]`, or either for each
            slice. "auto" estimates them, with a second set where the object overlaps itself.
        trajectory: For samples off the grid, their frequencies `[m, 2]` or `[spokes, m, 2]`, in
            cycles per field of view. Leading axes give each frame its own trajectory.
        shape: The image's shape, with `trajectory`. Default: that of `coils`, or twice the
            largest frequency.
        volume: Whether `kspace` is a 3-D transform, with `D, H, W` for `H, W` in it and in `mask`
            and `coils`. One of the three axes must be fully sampled.
        method: "haar", "tv", "wavelet", or a model trained on `Fourier(mask)`. Default: "tv" for
            one Cartesian coil, else "haar".
        strength: Multiplies the penalty, which follows each slice's noise level.
        real: Whether the images have no phase. It needs one coil, or given maps.
        magnitude: Whether to return the magnitudes of the images.
        centred: Whether frequency zero is in the middle. None decides from the peak of `kspace`.
        centred_image: Whether `kspace` is the transform of `ifftshift(image)`. None decides from
            the residual under `coils`, or from the image's border.
        norm: The scaling of the transform, as in `numpy.fft.fft2`.

    Returns:
        The images and how they were made, in the array type of `kspace`.

    Raises:
        TypeError: If `kspace` is not complex.
        ValueError: If an argument contradicts `kspace`, if the coil maps do not explain it, or if
            `centred` or `centred_image` is None and the data do not decide it.

    >>> x = torch.zeros(32, 32)
    >>> x[8:24, 10:20] = 1
    >>> mask = torch.rand(32, 32) < 0.4
    >>> mask[0, 0] = True
    >>> bool((mri(mask * torch.fft.fft2(x), mask, strength=0.01).image - x).abs().max() < 0.05)
    True
    """
    if method is None:
        method = "tv" if coils is None and trajectory is None else "haar"
    options = Method(method, strength, real)
    settings = _describe_method(options, coils)
    if norm not in _NORM_EXPONENTS:
        raise ValueError(f"norm must be one of {', '.join(_NORM_EXPONENTS)}, got {norm!r}")
    slice_axis = None
    if trajectory is not None:
        if mask is not None or volume or method != "haar" or False in (centred, centred_image):
            raise ValueError(
                "`trajectory` needs method 'haar' and a centered image, and takes no `mask` or "
                "`volume`"
            )
        samples = non_cartesian.standardize_samples(kspace, trajectory, coils, shape)
        scale = math.prod(samples.image_shape) ** _NORM_EXPONENTS[norm]
        frames = _reconstruct_off_grid(samples._replace(data=samples.data * scale), options)
        batch_shape, centred, centred_image = samples.batch_shape, True, True
        coil_count, pattern = samples.data.shape[1], samples.trajectories.float()
    elif shape is not None:
        raise ValueError(f"`shape` needs `trajectory`, got {shape} for Cartesian kspace")
    else:
        arguments = kspace, mask, coils, centred, centred_image
        if volume:
            standard, slice_axis = conventions.standardize_volumes(*arguments, norm)
        else:
            standard = conventions.standardize_slices(*arguments)
        scale = math.prod(standard.data.shape[-2:]) ** _NORM_EXPONENTS[norm]
        standard = standard._replace(data=standard.data * scale)
        frames = _reconstruct_cartesian(standard, options, isinstance(coils, str), volume)
        *_, batch_shape, centred, centred_image = standard
        coil_count, pattern = standard.data.shape[1], standard.masks.squeeze(0)

    if method == "haar" and (count := int((~frames.converged).sum())):
        message = (
            f"{count} of {len(frames.converged)} slices have NaN or infinity in kspace, or did not "
            f"converge in {haar.MAX_ITERATIONS} iterations; raise `strength`"
        )
        emit_warning(ConvergenceWarning(message, count))
    image = SliceProblem.combine(frames.components)
    image = (image.abs() if magnitude else image).reshape(*batch_shape, *image.shape[-2:])
    digest = compute_digest({}, {"mask": pattern})
    return Scan(
        image=match_array_type(kspace, image.movedim(-3, slice_axis) if slice_axis else image),
        converged=match_array_type(kspace, frames.converged.view(batch_shape)),
        noise=match_array_type(kspace, frames.noise.view(batch_shape)),
        centred=centred,
        centred_image=centred_image,
        settings={"mask": digest, "coils": coil_count, "magnitude": bool(magnitude), **settings},
        map_count=frames.map_count,
        slice_axis=slice_axis,
        slices=frames.slices,
    )


@use_full_precision
@torch.no_grad()
def estimate_coil_maps(
    kspace: ArrayT,
    map_count: int = 1,
    *,
    centred: bool | None = None,
    centred_image: bool | None = None,
) -> ArrayT:
    """Estimate coil sensitivities by ESPIRiT, from up to 24 x 24 central samples.

    Args:
        kspace: Complex samples `[..., coils, H, W]`, zero where not sampled. At least the central
            10 x 10 must be sampled.
        map_count: The number of map sets. A second set describes the parts of an object that wrap
            around a small field of view.
        centred: As in `mri`.
        centred_image: As in `mri`.

    Returns:
        Maps `[..., coils, H, W]`, or `[..., map_count, coils, H, W]` for several sets. Over the
        coils they have norm 1 where there is signal, and are zero elsewhere.

    Raises:
        ValueError: If the center is not sampled, `map_count` exceeds the number of coils, or the
            data do not decide `centred` or `centred_image`.
    """
    standard = conventions.standardize_slices(kspace, None, "auto", centred, centred_image)
    if validate_integer(map_count, "map_count") > (coil_count := standard.data.shape[1]):
        raise ValueError(f"map_count must be at most the {coil_count} coils, got {map_count}")
    maps = calibration.estimate_frame_maps(standard, map_count)[0].squeeze(1)
    return match_array_type(kspace, maps.reshape(*standard.batch_shape, *maps.shape[1:]))


def _describe_method(options: Method, coils: Array | str | None) -> dict[str, Any]:
    """Validate the method's arguments, and return their entries of `Scan.settings`."""
    method, strength, real = options
    if not 0 < strength < math.inf:
        raise ValueError(f"strength must be positive and finite, got {strength}")
    if isinstance(coils, str) and coils != "auto":
        raise ValueError(f"coils must be an array, 'auto' or None, got {coils!r}")
    if isinstance(coils, str) and real:
        raise ValueError("`real` needs given `coils`: estimated maps leave a phase in the image")
    if isinstance(method, Recovery):
        if coils is not None or real or strength != 1:
            raise ValueError(
                f"coils, real and strength need a method in {METHOD_NAMES}, got a model"
            )
        from pycsx.serialization import compute_fingerprint  # slow to import

        return {"method": compute_fingerprint(method)}
    if method not in METHOD_NAMES:
        raise ValueError(f"method must be in {METHOD_NAMES} or a trained model, got {method!r}")
    return {"method": method, "strength": float(strength), "real": bool(real)}


def _reconstruct_cartesian(
    kspace: StandardKSpace, options: Method, estimates_maps: bool, is_volume: bool
) -> _Frames:
    maps, noise = kspace.maps, calibration.estimate_outer_levels(kspace)
    is_haar = options.method == "haar"
    has_coils = kspace.data.shape[1] > 1
    if estimates_maps and has_coils:
        maps, levels = calibration.estimate_frame_maps(kspace, None, shares_phase=is_volume)
        noise = noise.fmin(levels) if is_haar else noise
    elif maps is not None and has_coils and is_haar:
        noise = noise.fmin(calibration.estimate_noise_levels(kspace, maps))
    if maps is not None and maps.shape[1] > 1 and not is_haar:
        raise ValueError(f"two map sets need method 'haar', got {options.method!r}")
    if maps is not None and (misfit := calibration.find_unexplained_frame(kspace, maps)):
        advice = (
            "is the axis before the image's the coil axis, and is the mask this scan's?"
            if estimates_maps
            else "are they this scan's, in its coil order and orientation? Try `coils='auto'`"
        )
        raise ValueError(
            f"the coil maps leave {misfit[1]:.0%} of the energy in frame {misfit[0]} of kspace "
            f"unexplained, expected at most {calibration.MAX_UNEXPLAINED_FRACTION:.0%}; {advice}"
        )
    if kspace.maps is not None and calibration.needs_second_set(kspace, kspace.maps, noise):
        raise ValueError(
            "coils must have two sets of maps, since the object in kspace overlaps itself, got "
            "one; pass `coils='auto'`"
        )
    components, converged, penalties = solve_slices(kspace.data, kspace.masks, maps, noise, options)
    slices = [
        SliceProblem(
            frame,
            kspace.masks[index % len(kspace.masks)],
            None if maps is None else maps[index % len(maps)],
            noise[index],
            components[index],
            penalties[index],
            *options,
        )
        for index, frame in enumerate(kspace.data)
    ]
    if maps is None:
        return _Frames(components, converged, noise, 0, slices)
    return _Frames(components, converged, noise / compute_typical_gain(maps), maps.shape[1], slices)


def _reconstruct_off_grid(samples: non_cartesian.OffGridSamples, options: Method) -> _Frames:
    solutions = non_cartesian.solve_frames(samples, options)
    components, converged, noise = map(torch.cat, zip(*solutions, strict=True))
    has_maps = samples.maps is not None or samples.data.shape[1] > 1
    return _Frames(components, converged, noise, components.shape[1] * has_maps, [])
