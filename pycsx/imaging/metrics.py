"""Image quality metrics."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pycsx._core.arguments import Array, ArrayT, as_tensor, check_device, match_array_type

_WINDOW_SIZE, _WINDOW_SIGMA = 11, 1.5
_MAX_CHANNEL_COUNT = 4


def psnr(image: ArrayT, reference: Array, peak: float | None = None) -> ArrayT:
    """Compute the peak signal-to-noise ratio.

    Args:
        image: Images `[..., H, W]`, or `[..., H, W, channels]` with at most four channels.
        reference: The true images, of the same shape.
        peak: The largest possible value. The default is 255 for a uint8 reference, and 1 for one
            whose magnitudes are at most 1.

    Returns:
        The ratio `[...]` of each image in dB, in float64.

    Raises:
        ValueError: If the shapes or the scales differ, or `peak` is needed or not positive.

    >>> round(float(psnr(torch.full((8, 8), 0.1), torch.zeros(8, 8))), 3)
    20.0
    """
    actual, expected = _normalize_images(image, reference, peak)
    squared_error = (actual - expected).abs().square().mean(dim=(-3, -2, -1))
    return match_array_type(image, -10 * squared_error.log10())


def ssim(image: ArrayT, reference: Array, peak: float | None = None) -> ArrayT:
    """Compute the structural similarity of Wang et al. (2004), in an 11 x 11 Gaussian window.

    Args:
        image: Images `[..., H, W]`, or `[..., H, W, channels]` with at most four channels, which
            are averaged. Complex images are compared by magnitude.
        reference: The true images, of the same shape.
        peak: The largest possible value, as in `psnr`.

    Returns:
        The similarity `[...]` of each image, in float64.

    Raises:
        ValueError: As in `psnr`, or if an image is smaller than the window.
    """
    images = _normalize_images(image, reference, peak)
    actual, expected = (values.abs() if values.is_complex() else values for values in images)
    if min(actual.shape[-2:]) < _WINDOW_SIZE:
        raise ValueError(
            f"image must be at least {_WINDOW_SIZE} x {_WINDOW_SIZE}, got {tuple(image.shape)}"
        )
    moments = torch.stack([actual, expected, actual**2 + expected**2, actual * expected])
    offsets = torch.arange(_WINDOW_SIZE).to(actual) - _WINDOW_SIZE // 2
    taps = F.softmax(-offsets.square() / (2 * _WINDOW_SIGMA**2), dim=0)
    for axis in (-1, -2):
        moments = moments.unfold(axis, _WINDOW_SIZE, 1) @ taps
    mean, expected_mean, squares, product = moments
    mean_product, mean_squares = mean * expected_mean, mean.square() + expected_mean.square()
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
    return match_array_type(image, (luminance * structure).mean(dim=(-3, -2, -1)))


def has_channels(shape: tuple[int, ...]) -> bool:
    """Return whether the last axis holds color channels, being too short for an image's width."""
    return len(shape) >= 3 and shape[-1] <= _MAX_CHANNEL_COUNT


def _normalize_images(image: Array, reference: Array, peak: float | None) -> list[Tensor]:
    """Return both as `[..., channels, H, W]` in double precision, divided by the peak."""
    actual, expected = as_tensor(image, "image"), as_tensor(reference, "reference")
    check_device(expected, "reference", actual, "image")
    if actual.shape != expected.shape or actual.dim() < 2:
        raise ValueError(
            "image and reference must have one shape (..., height, width), got "
            f"{tuple(actual.shape)} and {tuple(expected.shape)}"
        )
    if peak is None and expected.dtype is torch.uint8:
        if actual.is_floating_point() and 0 < actual.max() <= 2 and expected.max() > 16:
            raise ValueError("image must be on the same scale as a uint8 reference, got 0 to 1")
        peak = 255
    pair = [t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (actual, expected)]
    if peak is None and (magnitudes := pair[1].abs()).gt(1.001).any():
        raise ValueError(f"peak must be given for a reference that reaches {magnitudes.max():.4g}")
    if not 0 < (peak := 1 if peak is None else peak) < torch.inf:
        raise ValueError(f"peak must be positive and finite, got {peak}")
    return [(t.movedim(-1, -3) if has_channels(t.shape) else t.unsqueeze(-3)) / peak for t in pair]
