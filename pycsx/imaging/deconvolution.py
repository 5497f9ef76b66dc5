"""Deblurring and lensless imaging."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pycsx._core.arguments import Array, ArrayT, as_floating, as_shape, as_tensor, match_array_type
from pycsx._core.warn import emit_warning
from pycsx.sensing import Convolution
from pycsx.solvers import Result, lasso, tv

_METHODS = ("tv", "lasso")
_MIN_ENCLOSED_FRACTION = 0.999
_MIN_FLUX_FRACTION = 0.01  # of the capture's, below which a scene is empty


def deconvolve(
    capture: ArrayT,
    psf: Array,
    lam: float | Array | None = None,
    *,
    method: str = "tv",
    positive: bool = True,
    background: float = 0.0,
    shape: Sequence[int] | None = None,
    tol: float = 1e-2,
    max_iter: int | None = None,
) -> Result[ArrayT]:
    """Recover scenes from their convolution with a point spread function.

    The function is scaled to sum to 1, so a scene has the units of its capture. If it spreads over
    at most half the capture, it is a blur: light from beyond the border is estimated too, and
    cropped from the result. Otherwise it is a lensless camera's, and the scene is
    dark beyond `shape`.

    Args:
        capture: `[..., H, W]`, or with as many last axes as `psf` has.
        psf: The capture of a point at the center of the scene.
        lam: As for `pycsx.tv`. By default it is selected for each capture.
        method: "tv" for extended objects, or "lasso" for points.
        positive: Whether to constrain the scene to be non-negative.
        background: The sensor's black level, which is subtracted from `capture`. It is also
            subtracted from a `psf` of more than half that size, as a captured one is.
        shape: The shape of the scene, which is centered on the sensor. Default: the capture's.
        tol: As for `pycsx.tv`. A smaller gap than the default changes the image by about 0.1%.
        max_iter: As for `pycsx.tv`.

    Returns:
        A `Result` with `x` `[..., *shape]`.

    Raises:
        ValueError: If `method` is unknown, the shapes do not fit, or the sum of `psf` is not
            positive.
    """
    values, kernel = as_floating(as_tensor(capture, "capture")), as_floating(as_tensor(psf, "psf"))
    if method not in _METHODS:
        raise ValueError(f"`method` must be one of {', '.join(_METHODS)}, got {method!r}")
    if not math.isfinite(background):
        raise ValueError(f"`background` must be finite, got {background}")
    if not 1 <= kernel.dim() <= values.dim():
        raise ValueError(
            f"psf must have at most the axes of capture, of shape {tuple(values.shape)}, got shape "
            f"{tuple(kernel.shape)}"
        )
    sensor_shape = tuple(values.shape[-kernel.dim() :])
    is_small = all(2 * taps <= size for taps, size in zip(kernel.shape, sensor_shape, strict=True))
    kernel = kernel.double() - (0 if is_small else background)
    if not 0 < (total := float(kernel.sum())) < math.inf:
        raise ValueError(f"psf must have a positive and finite sum, got {total:g}")
    margins = [taps // 2 for taps in kernel.shape] if is_small else _measure_radii(kernel)
    if any(4 * margin > size for margin, size in zip(margins, sensor_shape, strict=True)):
        margins = [0] * kernel.dim()
    spans = [slice(margin, margin + n) for margin, n in zip(margins, sensor_shape, strict=True)]
    scene_shape = [span.start + span.stop for span in spans] if shape is None else as_shape(shape)
    A = Convolution((kernel / total).to(values.device), scene_shape, "full", sensor_shape)
    y = match_array_type(capture, values - background)
    solver = tv if method == "tv" else lasso
    result: Result[ArrayT] = solver(A, y, lam, tol, max_iter, positive=positive)
    if method == "lasso" and lam is None:
        _warn_if_empty(values - background, as_tensor(result.x, "x"), kernel.dim())
    batch_spans = [slice(None)] * (values.dim() - kernel.dim())
    x = result.x[tuple(batch_spans + spans)] if shape is None else result.x
    return dataclasses.replace(result, x=x, coefficients=x)


def _warn_if_empty(captures: Tensor, scenes: Tensor, axis_count: int) -> None:
    """No sparse scene predicts the capture of an extended one, so the selected lam removes all."""
    y, x = captures.real.flatten(-axis_count), scenes.real.flatten(-axis_count)
    is_bright = 2 * y.mean(dim=-1) > y.std(dim=-1, correction=0)  # noise alone is not
    if count := int((is_bright & (x.sum(dim=-1) < _MIN_FLUX_FRACTION * y.sum(dim=-1))).sum()):
        message = (
            f"method 'lasso' left {count} scenes nearly empty, although their captures are bright; "
            "use 'tv' for extended objects, or pass `background` or `lam`"
        )
        emit_warning(UserWarning(message))


def _measure_radii(kernel: Tensor) -> list[int]:
    """Return for each axis the distance from the center that holds nearly all of the kernel."""
    radii = []
    for axis, size in enumerate(kernel.shape):
        profile = kernel.abs().movedim(axis, 0).reshape(size, -1).sum(dim=1).cpu()
        distances, order = (torch.arange(size) - (size - 1) // 2).abs().sort()
        is_inside = profile[order].cumsum(0) < _MIN_ENCLOSED_FRACTION * profile.sum()
        radii.append(int(distances[is_inside.sum()]))
    return radii
