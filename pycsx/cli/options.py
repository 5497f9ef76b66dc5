"""Options that several commands share, and their parsers."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import click

from pycsx._core import native
from pycsx.models import MethodKind, get_method, list_methods

PIPE = Path("-")
PATH = click.Path(path_type=Path)


def create_choice(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def pop_fields[T](spec_class: type[T], arguments: dict[str, Any]) -> T:
    """Build the dataclass `spec_class` from the `arguments` of its fields, and remove those."""
    names = [field.name for field in dataclasses.fields(spec_class)]  # type: ignore[arg-type]
    return spec_class(**{name: arguments.pop(name) for name in names if name in arguments})


def format_method_names(*kinds: MethodKind) -> str:
    return ", ".join(method.name for method in list_methods(*kinds))


def split_list(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",")]


def parse_method(name: str | None, *kinds: MethodKind) -> str | None:
    try:
        return name and get_method(name, *kinds).name
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--method") from None


def parse_shape(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)?", compact := text.lower().replace(" ", "")):
        raise ValueError(f"--shape must be a length or HEIGHTxWIDTH, such as 64x64, got {text!r}")
    return tuple(map(int, re.split("[x,]", compact)))


def _set_thread_count(_: click.Context, __: click.Parameter, count: int | None) -> None:
    if count is not None:
        native.set_thread_count(count)


OUTPUT = click.option("--output", "-o", type=PATH, required=True, help="The file to write.")
REPORT_FILE = click.option("--output", "-o", type=PATH, help="The JSON file for the results.")
PLOT_FILE = click.option("--plot", type=PATH, help="The .png, .svg or .pdf file for a plot.")
MODEL_FILE = click.option("--model", type=PATH, required=True, help="A model from `pycsx train`.")
SIGNALS = click.argument(
    "signals", type=PATH, help="A file of signals, or FILE:NAME for one variable."
)
JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
DEVICE = click.option(
    "--device", default="cpu", help="The device to compute on: cpu, cuda or cuda:N."
)
THREADS = click.option(
    "--threads",
    type=click.IntRange(min=1, max=1024),
    callback=_set_thread_count,
    expose_value=False,
    help="CPU threads; by default one per core.",
)
COLUMNS = click.option(
    "--columns/--rows",
    default=None,
    help="Whether each signal is a column or a row of the file, if the shapes are ambiguous.",
)
EPOCHS = click.option(
    "--epochs",
    type=click.IntRange(min=1),
    help="Passes over the signals; each model has a default.",
)
RATE = click.option(
    "--rate", type=float, help="The sampling rate in Hz, if the file does not store it."
)
UNITS = click.option(
    "--units", help="Such as mV, or 5uV for ADC counts, if the file does not store them."
)
MATRIX_FILE = click.option(
    "--matrix", type=PATH, help="A dense or sparse (m, N) matrix, or a stack of patterns."
)
MASK_FILE = click.option(
    "--mask", type=PATH, help="0 or 1 for each coefficient of --transform, frequency 0 first."
)
TRANSFORM = click.option(
    "--transform",
    type=create_choice("hadamard", "dct", "fourier"),
    help="An orthonormal transform.",
)
RECOVERY_FILE = click.option(
    "--model", type=PATH, help="A model that holds its matrix, such as LISTA."
)
SHAPE = click.option(
    "--shape", callback=parse_shape, help="The signals are images of this shape, as in 64x64."
)
ORDER = click.option(
    "--order",
    type=create_choice("C", "F"),
    default="C",
    help="Images are flattened by rows (C) or, as in MATLAB, columns (F).",
)
POSITIVE = click.option("--positive", is_flag=True, help="No negative values.")
TOL = click.option("--tol", type=float, help="The relative gap at which to stop.")
MAX_ITER = click.option("--max-iter", type=click.IntRange(min=1), help="The iteration limit.")
