"""PNG and JPEG images."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from pycsx.io.data import Data, Values
from pycsx.io.formats import Target
from pycsx.io.limits import FileError, check_decoded_size

_PNG_BIT_DEPTH_OFFSET, _ORIENTATION_TAG = 24, 274


def read_array(path: Path, name: None) -> Data:
    """Read the pixels as `[height, width]` or `[height, width, channels]`, upright."""
    content = path.read_bytes()
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        bit_depth = content[_PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else 8
        bit_count = image.width * image.height * len(image.getbands()) * bit_depth
        check_decoded_size(len(content), bit_count // 8)
        if image.format == "PNG" and getattr(image, "is_animated", False):
            raise FileError("expected one image, got an animation; save it as a TIFF stack")
        image.verify()  # decoding alone skips PNG's checksums
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        if bit_depth == 16 and not image.mode.startswith("I"):  # Pillow would drop the low bytes
            import imagecodecs

            pixels = imagecodecs.png_decode(content)
        else:
            mode = {"P": "RGBA", "CMYK": "RGB"}.get(image.mode)
            pixels = np.array(image.convert(mode) if mode else image)
        is_gray_palette = image.mode == "P" and (pixels[..., :3] == pixels[..., :1]).all()
        pixels = apply_orientation(pixels, image.getexif().get(_ORIENTATION_TAG, 1))
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    if has_alpha and (pixels[..., -1] == np.iinfo(pixels.dtype).max).all():
        pixels = pixels[..., 0] if is_gray_palette or pixels.shape[2] == 2 else pixels[..., :3]
    return Data.of(pixels)


def apply_orientation(pixels: Values, orientation: int, row_axis: int = 0) -> Values:
    """Apply an EXIF or TIFF orientation, from 1 to 8, to `row_axis` and the axis after it."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(row_axis, row_axis + 1)
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, row_axis)
    return np.flip(pixels, row_axis + 1) if orientation in (2, 3, 6, 7) else pixels


def check_array(data: Data) -> None:
    """Require one gray or color image."""
    shape = _get_image_shape(data)
    if not (data.size and (len(shape) == 2 or shape[2:] in ((3,), (4,)))):
        raise FileError(
            f"expected one image, (height, width) or (height, width, 3), got shape {data.shape}; "
            "use .tif or .npy"
        )


def write_array(file: BinaryIO, target: Target, data: Data) -> str | None:
    """Write a PNG image, and return a note if the values were scaled to 8 bits."""
    pixels, note = data.values.reshape(_get_image_shape(data)), None
    if pixels.dtype != np.uint8 and not (pixels.dtype == np.uint16 and pixels.ndim == 2):
        pixels, note = _scale_to_uint8(pixels)
    Image.fromarray(pixels).save(file, "PNG")
    return note


def _get_image_shape(data: Data) -> tuple[int, ...]:
    shape = data.shape[1:] if data.ndim == 3 and len(data) == 1 else data.shape
    return shape[:2] if shape[2:] == (1,) else shape


def _scale_to_uint8(values: Values) -> tuple[Values, str]:
    """Scale to 0-255. The ranges 0-1 and 0-255 are recognized despite a small overshoot."""
    prefix = "magnitude " if values.dtype.kind == "c" else ""
    levels = np.abs(values) if prefix else values.astype(np.float64)
    finite = levels[np.isfinite(levels)] if np.isfinite(levels).any() else np.zeros(1)
    maximum = float(finite.max())
    black, white = min(0.0, float(finite.min())), max(maximum, 0.0)
    for full_scale in (1.0, 255.0):
        is_in_range = (finite >= -0.15 * full_scale) & (finite <= 1.15 * full_scale)
        if is_in_range.mean() >= 0.99 and 0.1 * full_scale < maximum < 2 * full_scale:
            black, white = 0.0, full_scale
            break
    scaled = np.nan_to_num((levels - black) * (255 / (white - black or 1)))
    suffix = "" if np.isfinite(levels).all() else ", NaN is black"
    note = f"{prefix}{black:.4g} is black, {white:.4g} is white{suffix}"
    return scaled.clip(0, 255).round().astype(np.uint8), note
