"""Comparison of methods on a file of signals."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pycsx import io
from pycsx._core.arguments import Device
from pycsx._core.figures import create_figure, get_plot_format
from pycsx._core.files import atomic_write, check_output
from pycsx.evaluation import Evaluation, evaluate
from pycsx.evaluation.methods import MethodLike
from pycsx.evaluation.presentation import Report
from pycsx.io.reading import list_input_files
from pycsx.pipelines import operators
from pycsx.pipelines.arguments import is_image_file, prefix_errors_with_path
from pycsx.serialization import load


def evaluate_file(
    signals: Path,
    ratios: Sequence[float] | None = None,
    methods: Sequence[str] | None = None,
    *,
    matrix: Path | None = None,
    transform: str | None = None,
    mask: Path | None = None,
    snr_db: float | None = None,
    output: Path | None = None,
    plot: Path | None = None,
    frame: int | None = None,
    shape: tuple[int, ...] | None = None,
    order: str = "C",
    groups: Path | None = None,
    basis: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    columns: bool | None = None,
    device: Device = "cpu",
    progress: bool = False,
) -> Evaluation:
    """Run `pycsx.evaluate` on the signals in a file.

    Args:
        signals: A file of signals `[count, N]` or patches `[count, H, W]`, or a recording.
        ratios: The numbers of samples per measurement, as for `evaluate`.
        methods: Names of registered methods, as for `evaluate`, or paths of model files.
        matrix: A file with the shared `[m, N]` matrix. Default: Gaussian matrices.
        transform: "dct", "fourier" or "hadamard", to measure with that transform instead.
        mask: A file with 0 or 1 for each coefficient of `transform`.
        snr_db: The signal-to-noise ratio of the measurements, as for `evaluate`.
        output: The JSON file for the scores.
        plot: The image file for a plot of error against time.
        frame: Split a recording into signals of this length.
        shape: The shape of one signal, if the file holds flat patches.
        order: Whether those are flattened by rows ("C") or by columns ("F").
        groups: A file with a label for each signal or, with `frame`, each lead.
        basis: The solvers' basis, as for `evaluate`.
        epochs: The number of training epochs, as for `evaluate`.
        seed: The seed of the split, the matrices and the training.
        columns: Whether signals are the file's columns, if the shapes are ambiguous.
        device: The device to compute on.
        progress: Whether to show a progress bar.

    Returns:
        The scores.

    Raises:
        ValueError: If the signals do not have `shape`, or `evaluate` refuses them.
    """
    if (transform is None) != (mask is None) or (matrix and mask):
        raise ValueError("give either `matrix`, or `transform` with `mask`, or none of them")
    if columns is None and is_image_file(signals):
        raise ValueError(
            f"{signals}: expected signals or patches, got one image; save patches of several "
            "images, as from `imaging.patches`, or pass `columns=False` if each row is a signal"
        )
    inputs = list_input_files(signals, groups, matrix, mask)
    check_report_paths(output, plot, [*inputs, *list_model_files(methods)])
    loaded = {name: load_method(name) for name in methods} if methods else None
    data, length = io.read(signals), math.prod(shape) if shape else None
    labels = None if groups is None else io.read(groups, labels=True).values.ravel()
    with prefix_errors_with_path(signals):
        if frame:
            values = np.atleast_2d(data.recording(columns).values)
            frame_count = values.shape[-1] // frame
            values = values[..., : frame_count * frame].reshape(-1, frame)
            labels = None if labels is None else labels.repeat(frame_count)
        else:
            values = data.signals(length if data.ndim == 2 else None, columns).values
        x = torch.tensor(values, device=device)
        if shape and x.shape[1:] != shape:
            if x.shape[1:].numel() != length:
                raise ValueError(f"signals must have `shape` {shape}, got {values.shape[1:]}")
            x = operators.unflatten_images(x.flatten(1), shape, order).contiguous()
    A, signal_shape = None, tuple(x.shape[1:])
    if matrix:
        A = operators.make_matrix_operator(io.read(matrix), signal_shape, order, device)
    elif mask:
        selected = operators.read_mask(mask, signal_shape, order)
        A = operators.make_subsampled_operator(str(transform), selected, order, real=True)
    with prefix_errors_with_path(signals):
        result = evaluate(
            x,
            ratios,
            loaded,
            A=A,
            snr_db=snr_db,
            groups=labels,
            basis=basis,
            epochs=epochs,
            seed=seed,
            progress=progress,
        )
    write_report(result, output, plot)
    return result


def list_model_files(methods: Sequence[str] | None) -> list[Path]:
    """Return the entries of `methods` that are paths: those with a suffix or a directory."""
    return [path for name in methods or () if (path := Path(name)).suffix or path.name != name]


def load_method(name: str) -> MethodLike:
    """Return the model in the file `name`, or `name` itself if it is not a path."""
    return load(name) if list_model_files([name]) else name


def check_report_paths(output: Path | None, plot: Path | None, inputs: Sequence[Path]) -> None:
    """Raise before a long job if its report could not be written."""
    if output:
        check_output(output, *inputs, plot)
    if plot:
        check_output(plot, *inputs)
        get_plot_format(plot)
        create_figure()  # fails if matplotlib is missing


def write_report(report: Report, output: Path | None, plot: Path | None) -> None:
    if output:
        with atomic_write(output) as file:
            file.write(report.to_json().encode())
    if plot:
        report.plot(plot)
