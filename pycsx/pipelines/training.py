"""Training of a model on files of signals, recordings or images."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pycsx import io, sensing
from pycsx._core.arguments import Device, NumPyArray
from pycsx._core.files import check_output
from pycsx._core.interrupts import defer_signals
from pycsx.io.reading import list_input_files
from pycsx.models import DeepCodec2d, Method, MethodKind, Model, get_method, list_methods
from pycsx.pipelines.arguments import (
    check_image_rows,
    is_image_file,
    prefix_errors_with_path,
    require_if_given,
    select_given,
)
from pycsx.pipelines.images import sample_patches
from pycsx.pipelines.operators import OperatorSpec, make_matrix_operator
from pycsx.serialization import save
from pycsx.telemetry.recordings import move_time_last
from pycsx.telemetry.training import (
    DEFAULT_FRAME_LENGTH,
    DEFAULT_RATIO,
    TrainingFrames,
    extract_frames,
)
from pycsx.training import History, TrainingInterrupted, fit

_TRAINABLE_KINDS = MethodKind.RECOVERY, MethodKind.CODEC
_DEFAULT_IMAGE_RATIO = 4, 4
_MAX_SIGNAL_LENGTH = 8192  # longer rows are recordings, unless the model accepts that length

type Ratio = float | tuple[int, int]


@dataclasses.dataclass
class TrainResult:
    """What `train_from_files` wrote.

    Attributes:
        model: The saved model.
        history: The losses up to the last complete epoch; None if an interruption lost them.
        shape: The shape of the training signals.
        signal_number: The termination signal that interrupted training, or None.
    """

    model: Model
    history: History | None
    shape: tuple[int, ...]
    signal_number: int | None


def train_from_files(
    signals: Sequence[Path],
    output: Path,
    operator: OperatorSpec | None = None,
    *,
    method: str | None = None,
    model_options: Mapping[str, object] | None = None,
    ratio: Ratio | None = None,
    measurements: int | Path | None = None,
    snr_db: float | None = None,
    frame: int | None = None,
    rate: float | None = None,
    units: str | None = None,
    epochs: int | None = None,
    validation: float = 0.1,
    groups: Path | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
    columns: bool | None = None,
    device: Device = "cpu",
    progress: bool = False,
) -> TrainResult:
    """Train a model and save it. A termination signal stops training and saves the best weights.

    Args:
        signals: One file of signals `[count, N]` or patches `[count, ...]`, or files of recordings
            or of images.
        output: The model file to write.
        operator: The `matrix` of a recovery model, and the signals' `shape` and `order`.
        method: The name of a registered model. Default: "codec"; "deepcodec" for images, and
            "lista" with a matrix.
        model_options: Keyword arguments of the model. Values of None or False are omitted.
        ratio: The number of samples per measurement of a codec. Default: 8. A pair, by default
            `(4, 4)` for image files, says that the files hold images.
        measurements: The number of measurements of a codec or, with a matrix, a file with the
            measurements of the signals.
        snr_db: With a matrix, the signal-to-noise ratio of simulated measurements.
        frame: The length of the frames that recordings are split into. Default: 512.
        rate: The sampling rate in Hz, if the files do not store it.
        units: The units, if the files do not store them.
        epochs: The number of passes over the signals, as for `fit`.
        validation: The fraction of the signals held out for model selection.
        groups: A file with a label for each signal or recording, as for `fit`.
        seed: The seed of the initial weights, the split and the batches.
        checkpoint: The checkpoint file, as for `fit`.
        columns: Whether signals are the file's columns, if the shapes are ambiguous.
        device: The device to train on.
        progress: Whether to show a progress bar.

    Returns:
        The model and its training history.

    Raises:
        ValueError: If the arguments conflict, or the signals do not suit the model.
    """
    operator = operator or OperatorSpec()
    matrix, shape, order = operator.matrix, operator.shape, operator.order
    is_image_job = isinstance(ratio, tuple) or (
        all(map(is_image_file, signals)) and columns is None and not (matrix or measurements)
    )
    default_method = "lista" if matrix else "deepcodec" if is_image_job else "codec"
    entry = get_method(method or default_method, *_TRAINABLE_KINDS)
    is_image_job &= entry.name == "deepcodec"
    if isinstance(ratio, tuple) and not is_image_job:
        raise ValueError("a `ratio` of rows and columns needs `method=deepcodec`")
    options = select_given(model_options or {})
    _check_arguments(entry, options, matrix, snr_db, ratio, measurements)
    y_file = measurements if isinstance(measurements, Path) else None
    check_output(output, *list_input_files(*signals, matrix, y_file, groups), checkpoint)

    files, A = [] if is_image_job else [io.read(spec) for spec in signals], None
    if matrix is not None:
        matrix_data = io.read(matrix)
        if order == "F" and shape is None and files[0].ndim == 3 and matrix_data.ndim == 2:
            shape = files[0].signals(columns=columns or False).shape[1:]
        A = make_matrix_operator(matrix_data, shape, order, "cpu")
        shape = A.signal_shape
    length = math.prod(shape) if shape else None
    labels = None if groups is None else io.read(groups, labels=True).values.squeeze()
    metadata: dict[str, Any] = {"units": units} if units else {}
    for spec, data in zip(signals, files, strict=False):
        if data.ndim == 2 or data.shape[-1:] <= (4,) or len(files) > 1:  # not a stack of patches
            check_image_rows(spec, columns)
    if is_image_job:
        require_if_given(
            False, "signals, not images", frame=frame, rate=rate, groups=groups, shape=shape
        )
        x = sample_patches(signals, _create_image_codec((), ratio, options).crop_size, seed)
    elif frame or rate or len(files) > 1 or _is_recording_file(files[0], length, entry):
        require_if_given(
            False, "signals, not recordings", measurements=y_file, shape=operator.shape
        )
        x, labels, metadata = _read_frames(files, frame or length, rate, units, labels, columns)
    else:
        data = files[0].signals(length, columns) if files[0].ndim == 2 or columns else files[0]
        x = data.values
        if shape and x.shape[1:] == (length,):
            x = x.reshape(len(x), *shape, order="F" if order == "F" else "C")
        is_square = x.ndim == 3 and x.shape[1] == x.shape[2] and columns is None
        if entry.name == "deepcodec" and (is_square or x.ndim == 4 or len(shape or ()) == 2):
            is_image_job = True
            x = np.moveaxis(x, 3, 1) if x.ndim == 4 and x.shape[3] < x.shape[1] else x
    y = io.read(y_file).signals(A.shape[0], columns).values if y_file and A is not None else None

    with (
        prefix_errors_with_path(signals[0] if len(signals) == 1 else f"{signals[0]} and others"),
        defer_signals() as deferred,
    ):
        if x.ndim not in (2, 3) and (x.ndim != 4 or A is not None):
            raise ValueError(
                "expected shape (signals, N), (signals, rows, N) or, for a codec, color patches, "
                f"got {x.shape}"
            )
        deferred.interrupts = True
        torch.manual_seed(seed)
        if is_image_job:
            model: Model = _create_image_codec(x.shape[1:], ratio, options).to(device)
        else:
            model = _create_model(entry, A, x.shape[1:], ratio, measurements, options).to(device)
        model.metadata |= metadata
        history: History | None
        try:
            history = fit(
                model,
                x,
                y=y,
                snr_db=snr_db,
                epochs=epochs,
                validation=validation,
                groups=labels,
                seed=seed,
                checkpoint=checkpoint,
                progress=progress,
            )
            deferred.interrupts = False
        except BaseException as error:  # after SIGHUP, the progress bar can raise any I/O error
            if not (model.fitted and (deferred.number or isinstance(error, KeyboardInterrupt))):
                raise
            history = error.history if isinstance(error, TrainingInterrupted) else None
        save(model, output)
        deferred.is_handled = True
    return TrainResult(model, history, x.shape, deferred.number)


def _check_arguments(
    entry: Method,
    options: Mapping[str, object],
    matrix: Path | None,
    snr_db: float | None,
    ratio: Ratio | None,
    measurements: int | Path | None,
) -> None:
    for name in options:
        if not entry.accepts_option(name):
            methods = [m for m in list_methods(*_TRAINABLE_KINDS) if m.accepts_option(name)]
            requirement = " or ".join(f"`method={item.name}`" for item in methods)
            raise ValueError(f"`{name}` needs {requirement or 'another `method`'}")
    is_recovery = entry.kind is MethodKind.RECOVERY
    require_if_given(is_recovery, "a `method` that does not learn how to measure", matrix=matrix)
    require_if_given(matrix, "a `matrix`", snr_db=snr_db, **{f"method={entry.name}": is_recovery})
    require_if_given(not matrix, "a codec: a matrix has its own", ratio=ratio)
    require_if_given(measurements is None, "`measurements` to be omitted", ratio=ratio)
    if measurements is not None and isinstance(measurements, Path) != is_recovery:
        expected = "a file with a `matrix`" if is_recovery else "a number for a codec"
        raise ValueError(f"`measurements` must be {expected}, got {measurements}")
    if measurements is not None and _accepts_any_length(entry):
        raise ValueError(f"{entry.name} takes a `ratio`, not `measurements`")


def _accepts_any_length(entry: Method) -> bool:
    return getattr(entry.resolve(), "accepts_any_length", False)


def _is_recording_file(data: io.Data, length: int | None, entry: Method) -> bool:
    if data.rate or data.ndim == 1 or (data.ndim == 2 and 1 in data.shape):
        return True
    accepts_length = length in data.shape or _accepts_any_length(entry)
    is_long = data.ndim == 2 and data.shape[1] > _MAX_SIGNAL_LENGTH
    return is_long and not accepts_length and not data.either_way


def _read_frames(
    files: Sequence[io.Data],
    frame: int | None,
    rate: float | None,
    units: str | None,
    labels: NumPyArray | None,
    columns: bool | None,
) -> TrainingFrames:
    """A single file without a rate, units or lead names holds one recording in each row."""
    recordings = [move_time_last(data, columns) for data in files]
    frame = frame or min(DEFAULT_FRAME_LENGTH, max(data.shape[-1] for data in recordings))
    is_plain = len(files) == 1 and not (files[0].rate or files[0].channels or files[0].units)
    if is_plain:
        recordings[0].with_rate(rate)  # raises if the file has a time column that contradicts it
    return extract_frames(
        recordings[0].values if is_plain else recordings, frame, rate, units, labels
    )


def _create_image_codec(
    patch_shape: tuple[int, ...], ratio: Ratio | None, options: Mapping[str, Any]
) -> DeepCodec2d:
    require_if_given(False, "signals, not images", all_relu=options.get("all_relu"))
    ratio = ratio or _DEFAULT_IMAGE_RATIO
    if isinstance(ratio, tuple):
        return DeepCodec2d(ratio, math.prod(patch_shape[:-2]), **options)
    return DeepCodec2d.from_signal_shape(patch_shape, ratio, **options)


def _create_model(
    entry: Method,
    A: sensing.Operator | None,
    signal_shape: tuple[int, ...],
    ratio: Ratio | None,
    measurements: int | Path | None,
    options: Mapping[str, object],
) -> Model:
    model_class: Any = entry.resolve()
    if A is None:
        model = model_class.from_signal_shape(
            signal_shape, ratio or DEFAULT_RATIO, measurements, **options
        )
    else:
        is_flat = len(A.signal_shape) == 1 and math.prod(signal_shape) == A.shape[1]
        model = model_class(sensing.as_operator(A, signal_shape if is_flat else None), **options)
    return cast("Model", model)
