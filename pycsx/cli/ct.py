from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result, show_progress


@click.command("ct")
@click.argument(
    "projections",
    type=options.PATH,
    help="A Data Exchange HDF5 file, or an array (angles, detector) or (angles, slices, detector).",
)
@options.OUTPUT
@click.option(
    "--angles", type=options.PATH, help="A file of angles; by default the scan's, or 0 to 180."
)
@click.option(
    "--flat", type=options.PATH, help="Frames without the object, if the array holds counts."
)
@click.option("--dark", type=options.PATH, help="Frames without the beam.")
@click.option("--center", type=float, help="The rotation axis's column; by default estimated.")
@click.option(
    "--slice", "slice_index", type=click.IntRange(min=0), help="Only this slice, counted from 0."
)
@click.option(
    "--view-step", type=click.IntRange(min=1), default=1, help="Use every view at this step."
)
@click.option(
    "--binning", type=click.IntRange(min=1), default=1, help="Average this many detector pixels."
)
@click.option(
    "--method",
    type=options.create_choice("tv", "fbp"),
    default="tv",
    help="Total variation, or filtered backprojection.",
)
@click.option("--lam", type=float, help="The penalty weight; by default chosen for each slice.")
@options.POSITIVE
@options.TOL
@options.MAX_ITER
@options.DEVICE
@options.THREADS
@options.JSON
def run_ct(output: Path, method: str, device: str, as_json: bool, **arguments: Any) -> None:
    """Reconstruct slices from a parallel-beam CT scan with few views.

    \b
    Examples:
      pycsx ct scan.h5 --slice 0 --view-step 6 -o slice.png
      pycsx ct sinogram.npy --angles angles.csv --center 127.5 -o slice.tif
    """
    from pycsx import pipelines

    with show_progress("Reconstructing") as on_progress:
        result = pipelines.reconstruct_ct_file(
            output=output,
            method=method,
            device=validate_device(device),
            on_progress=on_progress,
            **arguments,
        )
    text = f"Wrote {output}: shape {result.shape}, by {method} from {result.views} views"
    text += f", rotation axis at {result.center:.1f}"
    text += f", lam {result.lam[0]:.3g}" if len(result.lam) == 1 else ""
    text = "\n  ".join([text, *result.notes])
    print_result(as_json, text, output=output, method=method, **vars(result))
