"""Single-pixel cameras, built from files."""

import math
from typing import Any

import torch

from pycsx import imaging, io
from pycsx._core.arguments import NumPyArray
from pycsx._core.linalg import sample_rademacher
from pycsx.pipelines.arguments import prefix_errors_with_path
from pycsx.pipelines.operators import CameraSpec, Shape
from pycsx.sensing import Operator

_NOISE_PROBE_COUNT = 32
_MIN_READING_COUNT = 16


def detect_camera(A: Operator, is_stack: bool, dark: float | None) -> imaging.Camera | None:
    """Return a camera if the rows of `A` are patterns: a stack, or images of 0/1 or of +-1."""
    if (matrix := A.get_matrix()) is None or A.is_complex or len(matrix) < 2:
        return None
    if dark is None and not is_stack:
        low, high = matrix.aminmax()
        if len(A.signal_shape) != 2 or low == high or low not in (0, -high):
            return None
        if not ((matrix == low) | (matrix == high)).all():
            return None
    return imaging.single_pixel(matrix, A.signal_shape, dark=dark)


def scale_arguments(camera: imaging.Camera, arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert a solver's arguments from the units of the readings to those of `camera.A`."""
    scaled = {name: arguments[name] * camera.gain**2 for name in arguments.keys() & {"lam", "l2"}}
    if "sigma" in arguments:
        scaled["sigma"] = arguments["sigma"] * _estimate_noise_gain(camera)
    return arguments | scaled


def _estimate_noise_gain(camera: imaging.Camera) -> float:
    """Return the RMS of `camera.prepare`'s response to white noise of unit variance."""
    template = torch.empty(0, dtype=torch.float64)
    noise = sample_rademacher(camera.readings, template, _NOISE_PROBE_COUNT)
    response = camera.prepare(noise) - camera.prepare(0 * noise[0])  # cancels the dark offset
    return float(response.square().mean().sqrt())


def detect_reading_columns(spec: CameraSpec, shape: Shape, readings: io.Data) -> bool | None:
    """Return True if only the columns of a table can be one image's readings, else None.

    That is so if a column has a reading for every pattern, or a row has too few for any image.
    """
    if readings.ndim != 2:
        return None
    row_count, column_count = readings.shape
    full_count = math.prod(shape) * (2 if spec.hadamard == "pairs" else 1)
    is_complete = column_count != row_count == full_count
    return is_complete or column_count < _MIN_READING_COUNT <= row_count <= full_count or None


def make_hadamard_camera(
    spec: CameraSpec, shape: Shape, order: str, readings: io.Data, columns: bool | None
) -> imaging.Camera:
    rows: int | NumPyArray
    if spec.indices is None:
        reading_count = math.prod(readings.signals(columns=columns).shape[-1:])
        rows = reading_count // (2 if spec.hadamard == "pairs" else 1)
    else:
        indices = io.read(spec.indices).values.ravel().astype(float)
        if spec.first_index is None and 0 not in indices and math.prod(shape) not in indices:
            raise ValueError(
                f"{spec.indices}: its indices could count from 0 or from 1; pass `first_index`"
            )
        rows = indices - (int(0 not in indices) if spec.first_index is None else spec.first_index)
    with prefix_errors_with_path(spec.indices or readings.source):
        return imaging.hadamard_camera(
            shape, rows, str(spec.hadamard), spec.ordering or "natural", order, spec.dark
        )
