from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result, show_progress


@click.command("measure")
@options.SIGNALS
@options.OUTPUT
@options.MATRIX_FILE
@options.TRANSFORM
@options.MASK_FILE
@options.RECOVERY_FILE
@click.option(
    "--measurements", "-m", type=click.IntRange(min=1), help="Draw a matrix or mask for this many."
)
@click.option(
    "--random",
    type=options.create_choice("gaussian", "bernoulli"),
    help="The matrix's distribution; gaussian by default.",
)
@click.option("--save", type=options.PATH, help="The file for the drawn matrix or mask.")
@options.SHAPE
@options.ORDER
@click.option("--snr-db", type=float, help="Add Gaussian noise at this signal-to-noise ratio.")
@click.option(
    "--noise", type=click.FloatRange(min=0), help="Add Gaussian noise of this standard deviation."
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="Seeds the matrix or mask and the noise."
)
@options.COLUMNS
@options.DEVICE
@options.THREADS
@options.JSON
def run_measure(
    output: Path, save: Path | None, device: str, as_json: bool, **arguments: Any
) -> None:
    """Measure signals with a matrix or a subsampled transform, given or drawn at random.

    \b
    Examples:
      pycsx measure x.npy --matrix A.npy --snr-db 30 -o y.npy
      pycsx measure x.npy -m 128 --save A.npy -o y.npy
      pycsx measure photo.png --transform dct -m 4000 --save mask.npy -o y.npy
    """
    from pycsx import pipelines

    operator = options.pop_fields(pipelines.OperatorSpec, arguments)
    with show_progress("Measuring") as on_progress:
        result = pipelines.measure_file(
            output=output,
            operator=operator,
            save=save,
            device=validate_device(device),
            on_progress=on_progress,
            **arguments,
        )
    text = f"Wrote {output}: shape {result.shape}, "
    text += f"{result.measurements} measurements of {result.length} values"
    text += f"\nWrote {save}: the {'mask' if operator.transform else 'matrix'}" if save else ""
    print_result(as_json, text, output=output, **vars(result), saved=save)
