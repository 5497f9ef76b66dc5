import sys
from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result


@click.command("evaluate")
@options.SIGNALS
@click.option("--ratios", help="Samples per measurement, comma-separated; 4,8 by default.")
@click.option(
    "--methods", help=f"Comma-separated: {options.format_method_names()}, all, or a model file."
)
@options.MATRIX_FILE
@options.TRANSFORM
@options.MASK_FILE
@click.option("--snr-db", type=float, help="Add Gaussian noise at this signal-to-noise ratio.")
@options.REPORT_FILE
@options.PLOT_FILE
@click.option(
    "--frame", type=click.IntRange(min=2), help="Split a recording into signals of this length."
)
@options.SHAPE
@options.ORDER
@click.option(
    "--groups", type=options.PATH, help="A file with a label, such as a patient, for each signal."
)
@click.option("--basis", help="For the solvers: identity, dct or a wavelet; by default the best.")
@options.EPOCHS
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="Seeds the split, matrices and training."
)
@options.COLUMNS
@options.DEVICE
@options.THREADS
@options.JSON
def run_evaluate(
    signals: Path,
    ratios: str | None,
    methods: str | None,
    device: str,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Compare methods on your signals: train each, and score it on held-out signals.

    \b
    Example:
      pycsx evaluate signals.npy --ratios 4,8 -o scores.json --plot scores.png
    """
    try:
        ratio_values = None if ratios is None else [float(ratio) for ratio in ratios.split(",")]
    except ValueError:
        raise ValueError(f"--ratios must be numbers such as 4,8, got {ratios!r}") from None
    from pycsx import pipelines

    result = pipelines.evaluate_file(
        signals,
        ratio_values,
        options.split_list(methods),
        device=validate_device(device),
        progress=sys.stderr.isatty(),
        **arguments,
    )
    print_result(False, result.to_json() if as_json else str(result))
