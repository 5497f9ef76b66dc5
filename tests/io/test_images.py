from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from pycsx import io
from tests.io.samples import assert_rejected

RGB16 = np.random.default_rng(0).integers(0, 65536, (16, 24, 3), np.uint16)
RGB = RGB16.astype(np.uint8)
GRAY, MASK = RGB[..., 0], RGB[..., 0] > 200


def test_16_bit_color_png():
    opaque = np.full((16, 24, 1), 65535, np.uint16)
    for stored, expected in [
        (RGB16, RGB16),
        (np.dstack([RGB16, opaque]), RGB16),
        (np.dstack([RGB16[..., 0], opaque]), RGB16[..., 0]),
    ]:
        Path("a.png").write_bytes(imagecodecs.png_encode(stored))
        assert_array_equal(io.read("a.png").values, expected, strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize("pixels", [RGB, GRAY])
def test_orientation_agrees_with_pillow(orientation, name, pixels):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(name, exif=exif)
    Image.fromarray(pixels).save("lossless.png", exif=exif)
    with Image.open(name if name == "a.jpg" else "lossless.png") as image:
        assert_array_equal(io.read(name).values, ImageOps.exif_transpose(image))


def test_damaged_and_oversized_jpeg():
    Image.fromarray(RGB).save("a.jpg")
    content = Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(content[:-100])
    assert_rejected("a.jpg", "truncated")
    size_offset = content.index(b"\xff\xc0") + 5
    Path("a.jpg").write_bytes(content[:size_offset] + b"\x20\0" * 2 + content[size_offset + 4 :])
    assert_rejected("a.jpg", "header declares")


def test_white_is_zero():
    for pixels in (GRAY, RGB16[..., 0]):
        tifffile.imwrite("a.tif", ~pixels, photometric="miniswhite")
        assert_array_equal(io.read("a.tif").values, pixels, strict=True)
    tifffile.imwrite("scan.tif", ~MASK, photometric="miniswhite", metadata=None, software="scanner")
    tifffile.imwrite("mask.tif", MASK)
    io.write("own.tif", MASK)
    for name in ("scan.tif", "mask.tif", "own.tif"):
        assert_array_equal(io.read(name).values, MASK, strict=True)
    tifffile.imwrite("a.tif", MASK, metadata=None)
    assert_rejected("a.tif", "WhiteIsZero")


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr"])
def test_tiff_color_spaces_become_rgb(mode):
    (image := Image.fromarray(RGB).convert(mode)).save("a.tif")
    assert_array_equal(io.read("a.tif").values, image.convert("RGB"))


def test_palette_and_jpeg_tiffs():
    colormap = np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))
    tifffile.imwrite("a.tif", GRAY, colormap=colormap)
    assert_array_equal(io.read("a.tif").values, 255 - GRAY)
    tifffile.imwrite("a.tif", GRAY, colormap=colormap, imagej=True)
    assert_array_equal(io.read("a.tif").values, GRAY)
    tifffile.imwrite("a.tif", RGB, compression="jpeg")
    assert_array_equal(io.read("a.tif").values, tifffile.imread("a.tif"))


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
def test_planar_color_is_last_but_a_saved_stack_keeps_its_shape():
    planes = np.moveaxis(RGB, -1, 0)
    tifffile.imwrite("a.tif", planes, photometric="rgb", planarconfig="separate", metadata=None)
    assert_array_equal(io.read("a.tif").values, RGB)
    tifffile.imwrite("a.tif", planes)
    assert_array_equal(io.read("a.tif").values, planes)


def test_ome_axes():
    stack = np.random.default_rng(0).integers(0, 999, (5, 2, 16, 16), np.uint16)
    tifffile.imwrite("a.ome.tif", stack, metadata={"axes": "TCYX"})
    assert_array_equal(io.read("a.ome.tif").values, stack)
    description = tifffile.tiffcomment("a.ome.tif").replace('SizeT="5"', 'SizeT="2000000000"')
    tifffile.tiffcomment("a.ome.tif", description)
    assert_rejected("a.ome.tif", "header declares")


@pytest.mark.parametrize("order", [1, -1])
def test_previews_are_skipped(order):
    for name, preview_type in (("marked.tif", 1), ("unmarked.tif", 0)):
        for pixels, subfile_type in [(GRAY[::5, ::5], preview_type), (GRAY, 0)][::order]:
            tifffile.imwrite(name, pixels, subfiletype=subfile_type, metadata=None, append=True)
    assert_array_equal(io.read("marked.tif").values, GRAY)
    assert_rejected("unmarked.tif", r"\(16, 24\).*adding :NAME")
    assert_array_equal(io.read(f"unmarked.tif:{2 if order == 1 else 1}").values, GRAY)
