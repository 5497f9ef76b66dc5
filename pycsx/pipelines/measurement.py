"""Measurement of a file of signals."""

import dataclasses
import math
from pathlib import Path

import numpy as np

import pycsx
from pycsx import io
from pycsx._core.arguments import Device, NumPyArray
from pycsx._core.noise import add_noise
from pycsx._core.warn import emit_warning
from pycsx.pipelines import operators
from pycsx.pipelines.arguments import (
    ProgressCallback,
    check_image_rows,
    ignore_progress,
    is_image_file,
    require_exactly_one,
    require_if_given,
)
from pycsx.pipelines.batches import BatchWriter, find_finite_rows, iter_batches
from pycsx.pipelines.operators import ArrayOperator, OperatorSpec, Shape

_MAX_SNR_DB = 1000


@dataclasses.dataclass
class MeasureResult:
    """What `measure_file` wrote.

    Attributes:
        shape: The shape of the output file's array.
        signals: The number of signals.
        measurements: The number of measurements per signal.
        length: The number of values per signal.
        nan: The number of signals with NaN or infinity, whose measurements are NaN.
    """

    shape: Shape
    signals: int
    measurements: int
    length: int
    nan: int


def measure_file(
    signals: Path,
    output: Path,
    operator: OperatorSpec,
    *,
    measurements: int | None = None,
    random: str | None = None,
    save: Path | None = None,
    snr_db: float | None = None,
    noise: float | None = None,
    seed: int = 0,
    columns: bool | None = None,
    device: Device = "cpu",
    on_progress: ProgressCallback = ignore_progress,
) -> MeasureResult:
    """Apply a stored or random operator to the signals in a file.

    Args:
        signals: A file of signals `[..., N]` or images `[..., H, W]`.
        output: The file for the measurements `[..., m]`, in a lossless format.
        operator: The operator. With `measurements`, only its `transform`, `shape` and `order`.
        measurements: Draw a random matrix, or a mask for `transform`, with this many rows.
        random: The distribution of that matrix: "gaussian" (the default) or "bernoulli".
        save: The file for the random matrix or mask.
        snr_db: Add Gaussian noise at this signal-to-noise ratio for each signal.
        noise: Add Gaussian noise with this standard deviation.
        seed: The seed of the operator and the noise.
        columns: Whether signals are the file's columns, if the shapes are ambiguous.
        device: The device to compute on.
        on_progress: Called with the fraction of the job that each batch completes.

    Returns:
        The output's shape and the signal counts.

    Raises:
        ValueError: If the arguments conflict, the shapes do not match, or an output is lossy.
    """
    matrix, transform, mask = operator.matrix, operator.transform, operator.mask
    model, shape, order = operator.model, operator.shape, operator.order
    require_exactly_one(matrix=matrix, mask=mask, model=model, measurements=measurements)
    require_if_given(transform, "`transform`", mask=mask)
    require_if_given(mask or measurements, "`mask` or `measurements`", transform=transform)
    require_if_given(measurements, "`measurements`", save=save)
    require_if_given(
        measurements and not transform, "`measurements` and no `transform`", random=random
    )
    require_if_given(save, "`save`, because recovery needs the operator", measurements=measurements)
    require_if_given(snr_db is None, "`snr_db` to be omitted", noise=noise)
    if not (abs(snr_db or 0) < _MAX_SNR_DB and math.isfinite(noise or 0)):
        raise ValueError(f"`snr_db` and `noise` must be finite, got {snr_db or noise}")
    io.check_output(output, signals, matrix, mask, model, exact=True)
    if save is not None:
        io.check_output(save, signals, output, exact=not transform)

    data, random_array = io.read(signals), None
    if matrix is not None:
        A = operators.make_array_operator(io.read(matrix), shape, order, device)
    elif model is not None:
        A = ArrayOperator(operators.load_recovery_model(model, shape, device).A, device)
    elif transform is not None and mask is not None:
        selected = operators.read_mask(mask, shape, order)
        A = ArrayOperator(operators.make_subsampled_operator(transform, selected, order), device)
    elif measurements is not None:
        if shape is None and is_image_file(signals):
            shape = data.shape[:2] if data.shape[2:] in ((3,), (4,)) else data.shape[-2:]
        shape = shape or data.signals(columns=columns).shape[-1:]
        _orient_signals(data, shape, columns, "`shape`")
        drawn, random_array = _draw_operator(operator, shape, measurements, random, seed)
        A = ArrayOperator(drawn.to(device), device)
    description = f"{matrix or mask or model} of shape {A.shape}"
    data, signal_axes = _orient_signals(data, shape or A.signal_shape, columns, description)
    if model is not None and signal_axes == 1:
        check_image_rows(signals, columns)

    generator = np.random.default_rng([seed, 1]) if noise or snr_db is not None else None
    nan_count = 0
    with BatchWriter(data, signal_axes) as writer:
        for x in iter_batches(data, signal_axes, A, on_progress):
            if len(A.signal_shape) > signal_axes:
                x = operators.unflatten_images(x, A.signal_shape, order)
            elif len(A.signal_shape) < signal_axes and order == "F":
                x = x.mT
            y = A.apply(x.reshape(len(x), -1))
            nan_count += int((~find_finite_rows(y)).sum())
            writer.append(output, _add_noise(y, snr_db, noise, generator) if generator else y)
        if save is not None and random_array is not None:
            io.write(save, random_array)
    signal_count = data.size // A.shape[1]
    if nan_count:
        message = f"of {signal_count} signals, {nan_count} had NaN or infinity and are NaN"
        emit_warning(UserWarning(message))
    return MeasureResult(writer.stored_shape, signal_count, *A.shape, nan_count)


def _draw_operator(
    spec: OperatorSpec, shape: Shape, measurements: int, random: str | None, seed: int
) -> tuple[pycsx.sensing.Operator, NumPyArray]:
    """Return a random operator, and the mask or matrix that describes it in `spec.order`."""
    if measurements > math.prod(shape):
        raise ValueError(f"`measurements` must be at most {math.prod(shape)}, got {measurements}")
    sensing = pycsx.sensing
    if spec.transform is not None:
        mask = sensing.random_mask(shape, measurements, seed).numpy()
        return operators.make_subsampled_operator(spec.transform, mask, spec.order), mask
    if random not in (None, "gaussian", "bernoulli"):
        raise ValueError(f"`random` must be gaussian or bernoulli, got {random!r}")
    distribution = sensing.Bernoulli if random == "bernoulli" else sensing.Gaussian
    matrix = distribution(measurements, shape, seed).matrix
    stored = matrix.unflatten(1, shape).mT if spec.order == "F" and len(shape) == 2 else matrix
    return sensing.Matrix(matrix, shape), stored.flatten(1).numpy()


@np.errstate(all="ignore")
def _add_noise(
    y: NumPyArray, snr_db: float | None, noise: float | None, generator: np.random.Generator
) -> NumPyArray:
    rms = noise or np.sqrt(np.square(abs(y), dtype=float).mean(axis=1, keepdims=True))
    return np.asarray(add_noise(y, snr_db or 0, generator, rms))


def _orient_signals(
    data: io.Data, shape: Shape, columns: bool | None, operator_description: str
) -> tuple[io.Data, int]:
    """Return `data` with each signal in its last axes, and the number of those axes."""
    size = math.prod(shape)
    if len(shape) == 1 and size not in data.shape[:1] + data.shape[-1:]:
        shape = next((s for s in (data.shape[-2:], data.shape[:2]) if math.prod(s) == size), shape)
    if len(shape) == 2:
        if data.shape[-2:] == shape and not (columns and data.ndim == 3):
            return data, 2
        if data.ndim == 3 and data.shape[:2] == shape:
            return dataclasses.replace(data.moved(-1, 0), transposed=True), 2
    if (oriented := data.signals(size, columns)).shape[-1:] != (size,):
        raise ValueError(
            f"{data.source}: its shape {data.shape} does not fit {operator_description}, "
            f"which takes signals of shape {shape}"
        )
    return oriented, 1
