from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result, replace_argument_names, show_progress
from pycsx.models import MethodKind

_METHOD_HELP = (
    f"The solver: {options.format_method_names(MethodKind.SOLVER)}. By default tv for an image "
    "without --lam or a LASSO option, and otherwise lasso."
)


@click.command("recover")
@click.argument(
    "measurements",
    type=options.PATH,
    help="A file of shape (..., m), or FILE:NAME for one variable.",
)
@options.OUTPUT
@options.MATRIX_FILE
@options.TRANSFORM
@options.MASK_FILE
@click.option("--real", is_flag=True, help="Fourier data of real signals.")
@options.RECOVERY_FILE
@options.SHAPE
@options.ORDER
@click.option("--method", help=_METHOD_HELP)
@click.option("--lam", type=float, help="The penalty weight; by default chosen for each signal.")
@click.option("--sigma", type=float, help="The noise's standard deviation, in place of --lam.")
@click.option("--l2", type=float, help="The elastic net's ridge weight.")
@click.option(
    "--nonzero-count", type=click.IntRange(min=1), help="For omp: the largest number of non-zeros."
)
@click.option("--basis", help="The sparsifying basis: dct, or a wavelet such as db4.")
@options.POSITIVE
@click.option("--refit", is_flag=True, help="Finish with least squares on the support.")
@click.option("--weights", type=options.PATH, help="A file with each coefficient's penalty weight.")
@click.option("--groups", type=options.PATH, help="A file with each coefficient's group label.")
@click.option("--denoiser", help="For amp and vamp: bernoulli-gaussian or soft.")
@options.TOL
@options.MAX_ITER
@click.option(
    "--intervals",
    type=float,
    help="A level, such as 0.95: also write OUTPUT.lower and OUTPUT.upper.",
)
@click.option(
    "--hadamard",
    type=options.create_choice("signed", "binary", "pairs"),
    help="Hadamard patterns were shown as +-1, as 0/1, or each followed by its complement.",
)
@click.option(
    "--ordering",
    type=options.create_choice("natural", "sequency", "walsh-2d", "zigzag", "cake-cutting"),
    help="Of the Hadamard rows; natural by default.",
)
@click.option(
    "--indices", type=options.PATH, help="The Hadamard rows shown; by default the first ones."
)
@click.option(
    "--first-index",
    type=click.IntRange(min=0, max=1),
    help="Whether --indices count from 0 or from 1.",
)
@click.option("--dark", type=float, help="The detector's offset; by default it is projected out.")
@click.option("--rate", type=float, help="The output's sampling rate, in Hz.")
@options.COLUMNS
@options.DEVICE
@options.THREADS
@options.JSON
def run_recover(
    method: str | None, intervals: float | None, device: str, as_json: bool, **arguments: Any
) -> None:
    """Recover signals from their measurements, with a solver or a trained model.

    \b
    Examples:
      pycsx recover y.npy --matrix A.npy -o x.npy
      pycsx recover y.npy --model lista.pycsx --intervals 0.95 -o x.npy
      pycsx recover d.mat:y --matrix d.mat:P --shape 64x64 -o image.png
    """
    method = options.parse_method(method, MethodKind.SOLVER)
    from pycsx import pipelines

    specs: dict[str, Any] = {
        "operator": options.pop_fields(pipelines.OperatorSpec, arguments),
        "camera": options.pop_fields(pipelines.CameraSpec, arguments),
        "options": options.pop_fields(pipelines.SolverOptions, arguments),
    }
    with show_progress("Recovering") as on_progress:
        result = pipelines.recover_file(
            method=method,
            intervals=intervals,
            device=validate_device(device),
            on_progress=on_progress,
            **specs,
            **arguments,
        )
    paths, notes = result.paths, list(map(replace_argument_names, result.notes))
    text = f"Wrote {', '.join(map(str, paths.values()))}: shape {result.shape}, by {result.method}"
    fields: dict[str, object] = {"output": paths.pop("x"), "shape": result.shape}
    fields |= {"method": result.method, "signals": result.signals, **result.failure_counts}
    fields |= {"intervals": intervals and {"level": intervals, **paths}, "notes": notes}
    print_result(as_json, "\n  ".join([text, *notes]), stderr=False, **fields)
