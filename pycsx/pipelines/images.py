"""Image files to and from the measurements of an image codec, and patches to train one on."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pycsx import imaging, io
from pycsx._core.arguments import NumPyArray, as_tensor
from pycsx.io.encoded import read_encoded, write_encoded
from pycsx.io.encoded_images import read_encoded_images, round_planes, write_encoded_images
from pycsx.io.limits import wrap_file_errors
from pycsx.io.reading import get_format_title
from pycsx.models import DeepCodec2d
from pycsx.pipelines.arguments import ProgressCallback, count_non_finite, prefix_errors_with_path
from pycsx.serialization import compute_fingerprint
from pycsx.telemetry import Report

_BATCH_VALUES = 1 << 21
_PATCH_COUNT, _MIN_PATCH_COUNT, _MAX_PATCH_PIXELS = 12_000, 500, 1 << 24
_MAX_CHANNELS = 4  # a last axis up to this size holds the channels of a pixel


def sample_patches(specs: Sequence[Path], size: int, seed: int) -> NumPyArray:
    """Return patches `[count, size, size]` or, if any has color, `[count, 3, size, size]`.

    Each file gives the same number, and only one file is in memory at a time. If all images are
    smaller than `size`, so are the patches.
    """
    sources, groups = [source for spec in specs for source in _list_arrays(spec)], []
    total = max(_MIN_PATCH_COUNT, min(_PATCH_COUNT, _MAX_PATCH_PIXELS // size**2))
    for index, source in enumerate(sources):
        data = io.read(source)
        with prefix_errors_with_path(source):
            layout = _Layout(data.shape, 1)
            is_color = layout.is_interleaved or (data.ndim > 3 and data.shape[-3] == 3)
            pixels = _check_pixels(data.values)
            pixels = (
                pixels if layout.is_interleaved or not is_color else np.moveaxis(pixels, -3, -1)
            )
            images = pixels.reshape(-1, *pixels.shape[-2 - is_color :])
            count = max(math.ceil(total / len(sources)), len(images))
            side = min(size, *layout.size)
            groups.append(imaging.patches(images, side, count, seed + index, color=True))
    side = max(group.shape[-1] for group in groups)
    patches = np.concatenate([group for group in groups if group.shape[-1] == side])
    return patches[:, 0] if (patches == patches[:, :1]).all() else patches


@torch.inference_mode()
def encode_images(
    images: Path, codec: DeepCodec2d, output: Path, on_progress: ProgressCallback
) -> tuple[tuple[int, ...], tuple[int, ...], Report, float]:
    """Return the shapes of the images and the measurements, a report and the PSNR in dB."""
    data, report, is_compressed = io.read(images), Report(), not get_format_title(output)
    batches, squared_error, extremes = [], 0.0, []
    with prefix_errors_with_path(images):
        layout = _Layout(data.shape, codec.channels)
        for x in data.batches(layout.batch_size, len(layout.image_shape)):
            planes = as_tensor(layout.to_planes(_check_pixels(x)), "images").to(codec.device)
            batches.append(y := codec.encode(planes).numpy(force=True))
            decoded = _decode_batch(codec, round_planes(y) if is_compressed else y, layout, x.dtype)
            report.add_signals(x.reshape(len(x), -1), decoded.reshape(len(x), -1), 0)
            squared_error += float(np.square(decoded.astype(np.float64) - x).sum())
            extremes += [float(x.min()), float(x.max())]
            on_progress(x.size / data.size)
    y = np.concatenate(batches).reshape(*layout.batch_shape, *batches[0].shape[1:])
    image, model = {"shape": data.shape, "dtype": data.dtype.name}, compute_fingerprint(codec)
    if is_compressed:
        write_encoded_images(output, y, image, model)
    elif output.suffix.lower() == ".npy":
        write_encoded(output, [y], y.shape, y.dtype, math.prod(layout.image_shape), model, image)
    else:
        io.write(output, y)
    report.bytes = sum(file.stat().st_size for file in io.files(output))
    peak = 255 if data.dtype == np.uint8 else max(extremes) - min(extremes) or 1
    psnr = 10 * math.log10(peak**2 * data.size / squared_error) if squared_error else math.inf
    return data.shape, y.shape, report, psnr


@torch.inference_mode()
def decode_images(
    path: Path,
    codec: DeepCodec2d,
    output: Path,
    size: tuple[int, ...] | None,
    on_progress: ProgressCallback,
) -> tuple[tuple[int, ...], str | None]:
    """Return the shape of the images, and the writer's note if it changed their values."""
    encoded = read_encoded(path) if get_format_title(path) else read_encoded_images(path)
    y = encoded.measurements
    with prefix_errors_with_path(path):
        if encoded.model not in (None, compute_fingerprint(codec)):
            raise ValueError("it was encoded with another model")
        shape, dtype = _parse_description(encoded.image or _describe_images(y, codec, size))
        layout = _Layout(shape, codec.channels)
        if size not in (None, layout.size):
            raise ValueError(f"`shape` must be the file's own, {layout.size}, got {size}")
        if y.shape[:-2] != (leading := layout.batch_shape + layout.plane_shape):
            raise ValueError(
                f"expected measurements of shape {(*leading, 'h', 'w')}, got {y.shape}"
            )
        with io.writing(output, shape, dtype) as append:
            for batch in y.batches(layout.batch_size, 2 + len(layout.plane_shape)):
                append(_decode_batch(codec, batch, layout, dtype))
                on_progress(batch.size / y.size)
    return shape, append.note


@dataclasses.dataclass
class _Layout:
    """How the axes of an array of images map to those of a codec with `channels` channels.

    A gray codec takes each channel as an image, and a color codec repeats a gray image.
    """

    shape: tuple[int, ...]
    channels: int

    def __post_init__(self) -> None:
        shape, channels = self.shape, self.channels
        if len(shape) < 2 or 0 in shape:
            raise ValueError(f"expected one or more images, got shape {shape}")
        self.is_interleaved = len(shape) > 2 and shape[-1] <= _MAX_CHANNELS
        has_planes = channels > 1 and shape[-3:-2] == (channels,) and not self.is_interleaved
        self.is_repeated = channels > 1 and not (self.is_interleaved or has_planes)
        axis_count = 3 if self.is_interleaved or has_planes else 2
        self.batch_shape, self.image_shape = shape[:-axis_count], shape[-axis_count:]
        self.size = shape[-3:-1] if self.is_interleaved else shape[-2:]
        self.plane_shape = (channels,) if channels > 1 else shape[-1:] * self.is_interleaved
        self.batch_size = max(1, _BATCH_VALUES // math.prod(self.image_shape))

    def to_planes(self, x: NumPyArray) -> NumPyArray:
        if self.is_interleaved and self.channels > 1 and x.shape[-1] not in (1, self.channels):
            raise ValueError(
                f"expected gray images or the model's {self.channels} channels, got {x.shape[-1]}; "
                "remove any transparency, or use a model that was trained on gray images"
            )
        planes = (
            np.moveaxis(x, -1, -3) if self.is_interleaved else x[:, None] if self.is_repeated else x
        )
        return np.broadcast_to(planes, (len(x), *self.plane_shape, *self.size)).copy()

    def from_planes(self, planes: NumPyArray) -> NumPyArray:
        if self.is_repeated or self.shape[-1:] * self.is_interleaved == (1,):
            return np.asarray(planes.mean(axis=1)).reshape(len(planes), *self.image_shape)
        return np.moveaxis(planes, -3, -1) if self.is_interleaved else planes


def _decode_batch(
    codec: DeepCodec2d, y: NumPyArray, layout: _Layout, dtype: np.dtype[Any]
) -> NumPyArray:
    planes = codec.decode(as_tensor(y, "measurements").to(codec.device), layout.size)
    x = layout.from_planes(planes.numpy(force=True))
    if dtype.kind in "iu":
        x = np.rint(x, dtype=np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x > 0.5 if dtype.kind == "b" else x.astype(dtype)


def _describe_images(
    y: io.Data, codec: DeepCodec2d, size: tuple[int, ...] | None
) -> dict[str, Any]:
    """Describe the images of measurements that have no trailer. Channels go last, as in files."""
    axis_count = 2 + (codec.channels > 1)
    if y.ndim < axis_count or (size and len(size) != 2):
        raise ValueError(
            f"expected measurements with {axis_count} axes per image and a `shape` of 2, got "
            f"shapes {y.shape} and {size}"
        )
    size = size or (y.shape[-2] * codec.ratio[0], y.shape[-1] * codec.ratio[1])
    shape = (*y.shape[:-axis_count], *size, *y.shape[-axis_count:-2])
    return {"shape": shape, "dtype": np.result_type(y.dtype, np.float32).name}


def _parse_description(image: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    match image:
        case {"shape": [*shape], "dtype": str(name)} if all(
            type(n) is int and n > 0 for n in shape
        ):
            if (dtype := np.dtype(name)).kind in "biuf":
                return tuple(shape), dtype
    raise ValueError(f"expected the shape and the real dtype of images, got {image!r:.200}")


def _check_pixels(x: NumPyArray) -> NumPyArray:
    if x.dtype.kind == "c":
        raise ValueError(f"expected real pixels, got {x.dtype}")
    if invalid_count := count_non_finite(x):
        raise ValueError(f"expected finite pixels, got {invalid_count} that are NaN or infinite")
    return x


def _list_arrays(spec: Path) -> Iterator[Path]:
    """Yield `spec` or, for a whole .npz file, each of its arrays: their sizes may differ."""
    if spec.suffix.lower() != ".npz" or not spec.is_file():
        yield spec
        return
    with wrap_file_errors(str(spec), ".npz"), np.load(spec) as arrays:
        names = arrays.files
    yield from (Path(f"{spec}:{name}") for name in names)
