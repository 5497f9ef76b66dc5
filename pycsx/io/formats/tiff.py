"""TIFF images and stacks."""

import logging
import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import PHOTOMETRIC

from pycsx.io.data import Data, Values
from pycsx.io.formats import Target, variables
from pycsx.io.formats.png_jpeg import apply_orientation
from pycsx.io.limits import FileError, check_decoded_size, check_memory

_DATA_LOSS_WORDS = ("missing", "invalid", "failed", "corrupt", "expected")
_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr"}
_LAB_SPACES = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)


def read_array(path: Path, name: str | None) -> Data:
    """Read the image or stack as `[..., height, width]`, with any color axis last."""
    # tifffile logs most errors and continues, with zeros or fewer pages.
    errors: list[str] = []

    def record_error(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if record.levelno >= logging.ERROR or any(word in message for word in _DATA_LOSS_WORDS):
            errors.append(message)
        return False

    tifffile.logger().addFilter(record_error)
    try:
        # OME, NDTiff and Micro-Manager metadata can name other files, which must not be opened.
        with tifffile.TiffFile(path, _multifile=False, is_mmstack=False, is_ndtiff=False) as file:
            images = [_read_series(file, series) for series in _select_series(file, name)]
    finally:
        tifffile.logger().removeFilter(record_error)
    if errors:
        raise ValueError(errors[0])
    return Data.of(images[0] if len(images) == 1 else np.stack(images))


def check_array(data: Data) -> None:
    """Require an image or a stack."""
    if data.ndim < 2 or not data.size:
        raise FileError(f"expected an image or a stack of images, got shape {data.shape}")


def write_array(file: BinaryIO, target: Target, data: Data) -> None:
    """Write `[height, width, 3]` as a color image, and any other shape as gray pages."""
    is_color = data.ndim == 3 and data.shape[2] == 3
    pages = (page for block in data.blocks() for page in block.reshape(-1, *data.shape[-2:]))
    tifffile.imwrite(
        file,
        data.values if is_color or data.ndim == 2 else pages,
        shape=data.shape,
        dtype=data.dtype,
        photometric="rgb" if is_color else "minisblack",
        bigtiff=data.size * data.dtype.itemsize > 1 << 31,
    )


def _select_series(file: tifffile.TiffFile, name: str | None) -> list[tifffile.TiffPageSeries]:
    """Return the series to stack, without previews, after checking their sizes."""
    file_size = file.filehandle.size
    # tifffile allocates a list entry for each plane that OME metadata declares.
    for element in re.findall(r"<(?:\w+:)?(?:Pixels|TiffData)\b[^<>]*", file.ome_metadata or ""):
        sizes = re.findall(r"""(?:Size[CTZ]|PlaneCount|NumPlanes)\s*=\s*["'](\d+)""", element)
        if (plane_count := math.prod(map(int, sizes))) > max(file_size, 1 << 20):
            raise FileError(f"its header declares {plane_count:,} planes in {file_size:,} bytes")
    series = list(file.series)
    series = [
        part for part in series if not (part.keyframe.is_reduced or part.keyframe.is_mask)
    ] or series
    if name is not None or len({(part.shape, part.dtype) for part in series}) > 1:
        shapes = {str(number): part.shape for number, part in enumerate(series, 1)}
        series = [series[int(variables.select_variable(name, shapes)) - 1]]
    pages = (page for part in series for page in part if page)
    if any(max(page.databytecounts, default=0) > file_size for page in pages):
        raise FileError("it is truncated: shorter than its header declares")
    first = series[0]
    tile_bytes = math.prod(first.keyframe.chunks) * first.dtype.itemsize
    check_decoded_size(file_size, max(len(series) * first.nbytes, tile_bytes))
    check_memory("the image", (len(series), *first.shape), first.dtype)
    return series


def _read_series(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> Values:
    page, pixels = series.keyframe, series.asarray()
    has_sample_axis = page.samplesperpixel > 1
    if has_sample_axis and page.axes.startswith("S"):  # one plane per color
        sample_axis = series.axes.find("S") if "S" in series.axes else -len(page.axes)
        # tifffile saves any stack of 3 or 4 arrays as planar RGB, and records the stack's shape.
        is_stack = page.photometric == PHOTOMETRIC.RGB and series.kind == "shaped"
        has_sample_axis = not is_stack and page.photometric != PHOTOMETRIC.MINISBLACK
        pixels = np.moveaxis(pixels, sample_axis, -1) if has_sample_axis else pixels
    orientation = page.tags.valueof("Orientation", 1)
    pixels = apply_orientation(pixels, orientation, pixels.ndim - 2 - has_sample_axis)
    return _convert_colors(file, page, pixels)


def _convert_colors(file: tifffile.TiffFile, page: Any, pixels: Values) -> Values:
    """Convert `pixels` from the photometric interpretation of `page` to intensity or RGB."""
    # The JPEG decoder has already converted YCbCr to RGB.
    photometric, is_jpeg = page.photometric, page.compression in (6, 7, 33007, 34892)
    if photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        if pixels.dtype == bool and (file.is_shaped or file.is_ome):
            return pixels  # tifffile labels a boolean array WhiteIsZero without inverting it
        if pixels.dtype == bool and page.software.startswith("tifffile"):
            raise FileError(
                "its 1 bits could be True, as tifffile stores a mask, or black, as its "
                "WhiteIsZero tag declares; save it with photometric='minisblack'"
            )
        if pixels.dtype.kind in "bu" and page.samplesperpixel == 1:
            return ~pixels if pixels.dtype == bool else (1 << page.bitspersample) - 1 - pixels
    elif photometric == PHOTOMETRIC.PALETTE and not file.is_imagej:  # ImageJ's is for display only
        # The palette has 16 bits per entry, but some programs store 8-bit values in it.
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        colors: Values = np.take(palette, pixels, axis=0)
        return colors[..., 0] if (colors == colors[..., :1]).all() else colors
    elif photometric in _PILLOW_MODES and not (photometric == PHOTOMETRIC.YCBCR and is_jpeg):
        mode = _PILLOW_MODES[photometric]
        if pixels.dtype == np.uint8 and pixels.shape[-1] == Image.getmodebands(mode):
            size = pixels.shape[-2], math.prod(pixels.shape[:-2])
            image = Image.frombytes(mode, size, pixels.tobytes()).convert("RGB")
            return np.array(image).reshape(*pixels.shape[:-1], 3)
    elif photometric not in _LAB_SPACES:
        return pixels
    raise FileError(
        f"expected gray or RGB pixels, got {photometric.name} with dtype {pixels.dtype}; convert it"
    )
