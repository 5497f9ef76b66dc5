from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result, show_progress


@click.command("deconvolve")
@click.argument("capture", type=options.PATH, help="A gray or color image, or a stack of frames.")
@click.option(
    "--psf",
    type=options.PATH,
    required=True,
    help="The point spread function: the image of a point.",
)
@options.OUTPUT
@click.option("--background", type=float, default=0.0, help="The sensor's black level.")
@click.option(
    "--shape",
    callback=options.parse_shape,
    help="The scene's shape, as in 600x800; by default the capture's.",
)
@click.option(
    "--method",
    type=options.create_choice("tv", "lasso"),
    default="tv",
    help="tv for extended objects, lasso for points.",
)
@click.option("--lam", type=float, help="The penalty weight; by default chosen for each image.")
@click.option("--positive/--signed", default=True, help="Whether negative values are excluded.")
@click.option("--tol", type=float, default=0.01, help="The relative gap at which to stop.")
@options.MAX_ITER
@options.DEVICE
@options.THREADS
@options.JSON
def run_deconvolve(output: Path, method: str, device: str, as_json: bool, **arguments: Any) -> None:
    """Deblur an image, or recover the scene from a lensless camera's capture.

    \b
    Examples:
      pycsx deconvolve blurred.png --psf kernel.npy -o sharp.png
      pycsx deconvolve d.npz:capture --psf d.npz:psf --background 34 -o scene.png
    """
    from pycsx import pipelines

    with show_progress("Deconvolving") as on_progress:
        result = pipelines.deconvolve_file(
            output=output,
            method=method,
            device=validate_device(device),
            on_progress=on_progress,
            **arguments,
        )
    text = f"Wrote {output}: shape {result.shape}, by {method}"
    text += f", lam {result.lam[0]:.3g}" if len(result.lam) == 1 else ""
    text = "\n  ".join([text, *result.notes])
    print_result(as_json, text, output=output, method=method, **vars(result))
