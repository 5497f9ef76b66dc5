"""A model, prepared to measure and recover the frames of recordings."""

import copy
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pycsx._core.arguments import NumPyArray, validate_integer
from pycsx.models import Model, Prepared, Recovery, prepare
from pycsx.serialization import compute_fingerprint

_MIN_FRAME_LENGTH, _MAX_FRAME_LENGTH = 16, 8192
_FLOAT32_TOLERANCE = 4e-5  # bounds float32 rounding of a decoded sample, in standard deviations
_MAX_TOLERANCE_RATIO = 0.02  # the fraction of `max_error` that float32 rounding may take
# A prepared codec's results do not depend on the batch, bit for bit, up to this batch size.
_MAX_REPRODUCIBLE_BATCH = 16
_IMPULSES_PER_CALL, _MAX_ROTATION_SIZE = 256, 512
_MIN_LOWPASS_COSINE = 0.7


class NumPyModel:
    """A prepared copy of a model in one precision, called on NumPy batches of that precision.

    Attributes:
        tolerance: A bound on its rounding error, relative to a frame's standard deviation.
    """

    def __init__(self, model: Model, precision: torch.dtype, tolerance: float = 0.0) -> None:
        clone = copy.deepcopy(model).to(precision)
        self.dtype, self.tolerance = np.dtype(f"f{precision.itemsize}"), tolerance
        self._device = model.device
        if isinstance(clone, Recovery):
            clone.residual_threshold.fill_(math.inf)  # the report has the errors: do not warn
        prepared = prepare(clone)
        methods: Any
        if isinstance(clone, Recovery):
            methods = prepared.measure, prepared
        else:
            methods = prepared.encode, prepared.decode
        # A user's codec may accept only tensors.
        if self._device.type != "cpu" or isinstance(clone, Recovery) or not _is_built_in(clone):
            methods = (functools.partial(self._call_on_device, method) for method in methods)
        self._measure, self._recover = methods

    def measure(self, frames: NumPyArray) -> NumPyArray:
        return np.ascontiguousarray(self._measure(frames))

    def recover(self, y: NumPyArray) -> NumPyArray:
        return np.ascontiguousarray(self._recover(y))

    def call_reproducibly(
        self, method: Callable[[NumPyArray], NumPyArray], values: NumPyArray
    ) -> NumPyArray:
        """Call `measure` or `recover` so that the batch does not affect how a row is quantized."""
        size = _MAX_REPRODUCIBLE_BATCH
        if len(values) <= size or self.dtype == np.float64:
            return method(values)
        return np.concatenate([method(values[i : i + size]) for i in range(0, len(values), size)])

    def _call_on_device(self, method: Callable[[Any], Any], values: NumPyArray) -> NumPyArray:
        output = method(torch.from_numpy(values).to(self._device))
        return np.asarray(output.numpy(force=True)).reshape(len(values), -1)


class FrameModel:
    """A model, and the calibration that gives its measurements a common scale.

    Attributes:
        origin: The measurements `[m]` of a constant frame at the training mean.
        gains: The norm of each measurement's impulse response, `[m]`.
        is_rotated: Whether the measurements span mostly the lowest frequencies. They are then
            rotated to resemble the downsampled frame, whose wavelet coefficients are sparse.
        calibration: The kernels' argument of that name.
    """

    def __init__(self, model: Model, fingerprint: str) -> None:
        if not {"frame", "level", "spread"} <= model.metadata.keys():
            raise ValueError("model must have been trained on real signals of one channel")
        if isinstance(model, Recovery) and model.A.is_complex:
            raise TypeError("model must have real measurements, got a complex A")
        self.metadata, self.fingerprint = dict(model.metadata), fingerprint
        self.frame_length = validate_frame_length(self.metadata["frame"])
        self.level, self.spread = float(self.metadata["level"]), float(self.metadata["spread"])
        self.float64_model = self.fast_model = NumPyModel(model, torch.float64)
        # A recovery model may apply a threshold, which amplifies rounding errors.
        is_cpu_codec = model.device.type == "cpu" and not isinstance(model, Recovery)
        if is_cpu_codec and model.precision is torch.float32:
            tolerance = _FLOAT32_TOLERANCE * (1 + abs(self.level) / self.spread)
            self.fast_model = NumPyModel(model, torch.float32, tolerance)
        self.origin = self.float64_model.measure(np.full((1, self.frame_length), self.level))[0]
        self.measurement_count = len(self.origin)
        self.gains, rotation = self._calibrate()
        self.is_rotated = rotation is not None
        matrices = () if rotation is None else (rotation,)
        values = np.ascontiguousarray(np.vstack([self.origin, self.gains, *matrices]))
        self.calibration = self.level, self.spread, values

    def select_model(self, max_error: float | None) -> NumPyModel:
        """Return the fastest copy whose rounding errors are small against `max_error`."""
        is_accurate = self.fast_model.tolerance <= _MAX_TOLERANCE_RATIO * (max_error or 1e9) / 100
        return self.fast_model if is_accurate else self.float64_model

    def compute_step(self, noise: float) -> float:
        """Return the step at which quantizing the measurements adds a PRD of `noise` percent."""
        return noise / 100 * math.sqrt(12 * self.frame_length / self.measurement_count)

    def _calibrate(self) -> tuple[NumPyArray, NumPyArray | None]:
        """Return the gains, and the rotation `[m, m]` if it applies."""
        n, m = self.frame_length, self.measurement_count
        can_rotate = m <= min(n, _MAX_ROTATION_SIZE)
        squares, spectra = np.zeros(m), np.zeros((m * can_rotate, m))
        for start in range(0, n, _IMPULSES_PER_CALL):
            impulses = np.eye(min(_IMPULSES_PER_CALL, n - start), n, start)
            responses = self.float64_model.measure(self.level + self.spread * impulses)
            responses = responses - self.origin
            squares += np.square(responses).sum(axis=0)
            if can_rotate:
                spectra += _compute_dct_rows(m, n, start + np.arange(len(impulses))) @ responses
        if not np.isfinite(squares).all():
            raise ValueError("model must return finite measurements, got NaN or infinity")
        gains = np.sqrt(np.where(squares > 0, squares, 1))
        if not can_rotate:
            return gains, None
        # The orthogonal Procrustes problem. The identity makes its solution unique.
        overlap = _compute_dct_rows(m, m, np.arange(m)).T @ spectra / gains + 1e-3 * np.eye(m)
        left, cosines, right = np.linalg.svd(overlap)
        return gains, left @ right if cosines[3 * m // 4] > _MIN_LOWPASS_COSINE else None


_frame_models = weakref.WeakKeyDictionary[Model | Prepared, tuple[object, FrameModel]]()


def get_frame_model(model: Model | Prepared) -> FrameModel:
    """Return the `FrameModel` of the model's current values.

    Building one takes as long as encoding minutes of signal, so it is kept for as long as a
    built-in model lives and has the same fingerprint. A user's model may have other state.
    """
    if not isinstance(model, Model | Prepared):
        raise TypeError(f"model must be one of pycsx.models, got {type(model).__name__}")
    cached = _frame_models.get(model)
    if cached and isinstance(model, Prepared):
        return cached[1]
    source = model.copy_model() if isinstance(model, Prepared) else model
    fingerprint = compute_fingerprint(source)
    key = fingerprint, source.device, source.precision
    if not cached or cached[0] != key:
        cached = key, FrameModel(source, fingerprint)
        if _is_built_in(source):
            _frame_models[model] = cached
    return cached[1]


def _is_built_in(model: Model) -> bool:
    return type(model).__module__.startswith("pycsx.")


def validate_frame_length(length: int) -> int:
    if not _MIN_FRAME_LENGTH <= validate_integer(length, "frame") <= _MAX_FRAME_LENGTH:
        raise ValueError(
            f"`frame` must be from {_MIN_FRAME_LENGTH} to {_MAX_FRAME_LENGTH} samples, got {length}"
        )
    return length


def _compute_dct_rows(row_count: int, length: int, columns: NumPyArray) -> NumPyArray:
    """Return `columns` of the first rows of the orthonormal DCT-II matrix of size `length`."""
    rows = np.arange(row_count)[:, None]
    matrix: NumPyArray = np.cos(np.pi / length * rows * (columns + 0.5))
    return matrix * np.sqrt(np.where(rows, 2, 1) / length)
