from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result


@click.command("mri")
@click.argument(
    "kspace",
    type=options.PATH,
    help="A BART, fastMRI or ISMRMRD file, or an array (..., height, width).",
)
@options.OUTPUT
@click.option(
    "--mask",
    type=options.PATH,
    help="The 0/1 mask of sampled points or lines; by default the non-zero ones.",
)
@click.option(
    "--coils",
    type=options.PATH,
    help="Sensitivities (coils, height, width), or auto to estimate them.",
)
@click.option(
    "--trajectory",
    type=options.PATH,
    help="The frequencies of radial or spiral samples, in cycles per field of view.",
)
@click.option(
    "--shape", callback=options.parse_shape, help="With a trajectory, the image's size, as 300x300."
)
@click.option("--volume", is_flag=True, help="The array is 3-D k-space.")
@click.option(
    "--truth", type=options.PATH, help="The true images. The output is then a calibration."
)
@click.option(
    "--calibration", type=options.PATH, help="A file made with --truth. Adds the map OUTPUT.radius."
)
@click.option(
    "--level",
    type=float,
    help="The fraction of pixels that OUTPUT.radius covers; 0.95 with --calibration.",
)
@click.option(
    "--method",
    type=options.create_choice("haar", "tv", "wavelet"),
    help="The penalty; by default haar, or tv for one coil.",
)
@click.option(
    "--model", type=options.PATH, help="A network trained on this mask, instead of --method."
)
@click.option("--strength", type=float, help="Multiplies the automatic penalty; 1 by default.")
@click.option("--real", is_flag=True, help="The images have no phase.")
@click.option("--magnitude", is_flag=True, help="Drop the result's phase, as a PNG always does.")
@click.option(
    "--centred/--corner", default=None, help="The position of frequency zero; by default detected."
)
@click.option(
    "--centred-image/--corner-image",
    default=None,
    help="Whether the image was shifted before its transform; by default detected.",
)
@click.option(
    "--norm",
    type=options.create_choice("backward", "ortho", "forward"),
    help="The FFT's scaling, as NumPy names it; for arrays, backward.",
)
@options.DEVICE
@options.THREADS
@options.JSON
def run_mri(
    output: Path,
    coils: Path | None,
    truth: Path | None,
    device: str,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Recover MRI slices or volumes from undersampled k-space, with error bars.

    \b
    Examples:
      pycsx mri kspace.cfl -o image.png
      pycsx mri k.npy --coils auto -o image.npy
      pycsx mri samples.cfl --trajectory spokes.cfl -o image.cfl
      pycsx mri known_k.npy --mask mask.npy --truth known.npy -o bars.pycsx
      pycsx mri k.npy --mask mask.npy --calibration bars.pycsx -o image.npy
    """
    from pycsx import pipelines

    result = pipelines.reconstruct_mri_file(
        output=output,
        coils="auto" if coils == Path("auto") else coils,
        truth=truth,
        device=validate_device(device),
        **arguments,
    )
    scan = result.scan
    count, (height, width) = scan.image.shape[:-2].numel(), scan.image.shape[-2:]
    layout = "centered k-space" if scan.centred else "k-space with frequency zero in the corner"
    maps = f", with {scan.map_count} set{'s' * (scan.map_count > 1)} of coil maps"
    text = (
        f"{'Calibrated on' if truth else 'Recovered'} {count} slice{'s' * (count != 1)} of "
        f"{height} x {width} from {layout}{' of a centered image' * scan.centred_image}"
        f"{maps if scan.map_count else ''}; wrote {output}."
    )
    text += f" {result.note}" if result.note else ""
    text += f" The {result.level:.4g} radii are in {result.radius}." if result.radius else ""
    print_result(
        as_json,
        text,
        output=output,
        radius=result.radius,
        level=result.level,
        slices=count,
        shape=[height, width],
        converged=scan.converged.sum(),
        centred=scan.centred,
        centred_image=scan.centred_image,
        map_count=scan.map_count,
        noise=scan.noise.flatten(),
    )
