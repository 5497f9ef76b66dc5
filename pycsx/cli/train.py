import contextlib
import math
import re
import sys
from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result
from pycsx.models import MethodKind

_KINDS = MethodKind.CODEC, MethodKind.RECOVERY
_METHOD_HELP = (
    f"{options.format_method_names(*_KINDS)}. By default codec; deepcodec for image files, and "
    "lista with --matrix."
)
_MODEL_OPTIONS = "basis layers variant nonlinear_encoder all_relu blocks learn_matrix"


@click.command("train")
@click.argument(
    "signals",
    type=options.PATH,
    nargs=-1,
    required=True,
    help="A file of signals, or one or more recordings or images.",
)
@options.OUTPUT
@click.option("--method", help=_METHOD_HELP)
@click.option(
    "--ratio", help="Samples per measurement: 8 by default. For images, ROWSxCOLUMNS: 4x4."
)
@click.option(
    "--measurements", help="Their number for a codec or, with --matrix, a file that holds them."
)
@options.MATRIX_FILE
@click.option("--snr-db", type=float, help="The signal-to-noise ratio to train for, with --matrix.")
@options.SHAPE
@options.ORDER
@click.option(
    "--frame",
    type=click.IntRange(min=1),
    help="Split recordings into frames of this length; 512 by default.",
)
@options.RATE
@options.UNITS
@click.option("--basis", help="lista: dct or a wavelet, such as db4.")
@click.option("--layers", type=click.IntRange(min=1), help="lista: the number of layers.")
@click.option("--variant", help="lista: the variant's name.")
@click.option("--nonlinear-encoder", is_flag=True, help="codec: a network, not a matrix.")
@click.option("--all-relu", is_flag=True, help="deepcodec: the paper's exact network.")
@click.option("--blocks", is_flag=True, help="unrolled: the matrix measures blocks of an image.")
@click.option("--learn-matrix", is_flag=True, help="unrolled: train the matrix too.")
@options.EPOCHS
@click.option("--validation", type=float, default=0.1, help="The fraction of signals held out.")
@click.option(
    "--groups",
    type=options.PATH,
    help="A file with a label, such as a patient, for each signal or recording.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="Seeds the weights, split and batches."
)
@click.option(
    "--checkpoint",
    type=options.PATH,
    help="The file for the training state; the same command resumes from it.",
)
@options.COLUMNS
@options.JSON
@options.DEVICE
@options.THREADS
def run_train(
    output: Path,
    method: str | None,
    ratio: str | None,
    measurements: str | None,
    device: str,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train a codec, or a model that recovers signals from a matrix's measurements.

    Ctrl-C stops the training and saves the best model so far.

    \b
    Examples:
      pycsx train x.npy --ratio 8 -o codec.safetensors
      pycsx train photos/*.png -o images.safetensors
      pycsx train mitdb/1*.hea -o ecg.safetensors
      pycsx train x.npy --matrix A.npy --basis db4 --snr-db 40 -o lista.safetensors
    """
    method = options.parse_method(method, *_KINDS)
    parsed_ratio = _parse_ratio(ratio)
    from pycsx import pipelines

    operator = options.pop_fields(pipelines.OperatorSpec, arguments)
    model_options = {name: arguments.pop(name) for name in _MODEL_OPTIONS.split()}
    count_or_file: int | Path | None = None
    if measurements is not None:
        is_count = measurements.isdecimal() and not operator.matrix
        count_or_file = int(measurements) if is_count else Path(measurements)
    result = pipelines.train_from_files(
        output=output,
        operator=operator,
        method=method,
        model_options=model_options,
        ratio=parsed_ratio,
        measurements=count_or_file,
        device=validate_device(device),
        progress=True,
        **arguments,
    )
    name, history = type(result.model).__name__, result.history
    loss = history and history.validation_loss[history.best_epoch]
    text = f"Wrote {output}: a {name} from {result.shape[0]:,} signals of shape {result.shape[1:]}"
    text += f"; validation loss {loss:.4g}, from epoch {history.best_epoch}" if history else ""
    text += "\nTraining was interrupted; this is the best model so far" * bool(result.signal_number)
    print_result(
        as_json,
        text,
        output=output,
        model=name,
        signals=result.shape[0],
        metadata=result.model.metadata,
        best_epoch=history and history.best_epoch,
        validation_loss=loss,
        interrupted=bool(result.signal_number),
    )
    if result.signal_number:
        sys.exit(128 + result.signal_number)


def _parse_ratio(text: str | None) -> float | tuple[int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([1-9]\d{0,2})[x,]([1-9]\d{0,2})", text.lower()):
        return int(match[1]), int(match[2])
    with contextlib.suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    message = f"expected a number of at least 1 or ROWSxCOLUMNS, such as 4x4, got {text!r}"
    raise click.BadParameter(message, param_hint="--ratio")
