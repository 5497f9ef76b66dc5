"""Files of equal-length signals to and from a codec's unquantized measurements."""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pycsx import io
from pycsx._core.arguments import NumPyArray, as_tensor
from pycsx.io.encoded import read_encoded, write_encoded
from pycsx.models import CodecModel, Model
from pycsx.pipelines.arguments import ProgressCallback, count_non_finite, prefix_errors_with_path
from pycsx.serialization import compute_fingerprint
from pycsx.telemetry import Report
from pycsx.telemetry.units import FLOOR_RATIO, compute_conversion_factor, validate_rate


def encode_signals(
    signals: Path, model: Model, output: Path, columns: bool | None, on_progress: ProgressCallback
) -> tuple[tuple[int, ...], tuple[int, ...], Report]:
    """Return the shapes of the signals and measurements, and a report with a lead per signal."""
    codec = _as_codec(model, "measure")
    data, report = io.read(signals).signals(codec.metadata.get("frame"), columns), Report()
    floor = FLOOR_RATIO * codec.metadata.get("spread", 0)
    signal_axes = len(codec.signal_shape or [None])
    length = math.prod(data.shape[-signal_axes:])

    def encode_batch(x: NumPyArray) -> NumPyArray:
        if invalid_count := count_non_finite(x):
            raise ValueError(
                f"expected finite values, got {invalid_count} that are NaN or infinite; a .csx "
                "output keeps gaps"
            )
        y = codec.encode(as_tensor(x, "signals").to(codec.device))
        decoded = codec.decode(y, length).numpy(force=True)
        report.add_signals(x.reshape(-1, length), decoded.reshape(-1, length), floor)
        return np.asarray(y.cpu())

    with prefix_errors_with_path(signals):
        _check_signals(data, codec)
        item_axes = 2 if codec.channels > 1 else signal_axes
        shape, dtype, batches = _map_batches(encode_batch, data, item_axes, on_progress)
        if output.suffix.lower() == ".npy":
            write_encoded(output, batches, shape, dtype, length, compute_fingerprint(codec))
        else:
            _write_batches(output, batches, shape, dtype, data.transposed)
    report.bytes = sum(file.stat().st_size for file in io.files(output))
    return data.shape, shape, report


def decode_signals(
    measurements: Path,
    model: Model,
    output: Path,
    length: int | None,
    columns: bool | None,
    on_progress: ProgressCallback,
) -> tuple[tuple[int, ...], str | None]:
    """Return the shape of the signals, and the writer's note if it changed their values."""
    codec, encoded = _as_codec(model, "recover"), read_encoded(measurements)

    def decode_batch(y: NumPyArray) -> NumPyArray:
        tensor = as_tensor(y, "measurements").to(codec.device)
        return np.asarray(codec.decode(tensor, length or encoded.length).cpu())

    with prefix_errors_with_path(measurements):
        if encoded.model not in (None, compute_fingerprint(codec)):
            raise ValueError("it was encoded with another model")
        if length is not None and encoded.length not in (None, length):
            raise ValueError(f"`length` must be the file's own, {encoded.length}, got {length}")
        data = encoded.measurements
        if encoded.model is None:
            data = data.signals(None if codec.accepts_any_length else codec.measurements, columns)
        item_axes = 2 if codec.channels > 1 else 1
        shape, dtype, batches = _map_batches(decode_batch, data, item_axes, on_progress)
        return shape, _write_batches(output, batches, shape, dtype, data.transposed)


def _as_codec(model: Model, alternative: str) -> CodecModel:
    if not isinstance(model, CodecModel):
        raise ValueError(
            f"`model` must be a codec, got a {type(model).__name__}; use {alternative}"
        )
    return model


def _check_signals(data: io.Data, codec: CodecModel) -> None:
    if data.rate:
        validate_rate(codec.metadata.get("rate"), data.rate)
    for units in data.units or ():
        model_units = codec.metadata.get("units", units)
        if not np.isclose(compute_conversion_factor(units, model_units), 1):
            raise ValueError(f"units must be the model's, {model_units!r}, got {units!r}")
    if codec.signal_shape and data.shape[-1:] != codec.signal_shape[-1:]:
        raise ValueError(
            f"signals must have the model's shape, {codec.signal_shape}, got {data.shape}; "
            "a .csx output takes a recording of any length"
        )


def _map_batches(
    function: Callable[[NumPyArray], NumPyArray],
    data: io.Data,
    item_axes: int,
    on_progress: ProgressCallback,
) -> tuple[tuple[int, ...], np.dtype[Any], Iterator[NumPyArray]]:
    """Return the shape and dtype of the complete result, and its batches, computed lazily."""
    if not data.size:
        raise ValueError(f"expected at least one signal, got shape {data.shape}")
    is_batch = data.ndim > item_axes

    @torch.inference_mode()
    def process_batch(batch: NumPyArray) -> NumPyArray:
        on_progress(batch.size / data.size)
        return function(batch)

    results = map(process_batch, data.blocks() if is_batch else [data.values])
    first = next(results)
    shape = (len(data), *first.shape[1:]) if is_batch else first.shape
    return shape, first.dtype, itertools.chain([first], results)


def _write_batches(
    path: Path,
    batches: Iterator[NumPyArray],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    columns: bool,
) -> str | None:
    with io.writing(path, shape, dtype, columns=columns) as append:
        for batch in batches:
            append(batch)
    return append.note
