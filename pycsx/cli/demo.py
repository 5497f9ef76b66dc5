import sys
from pathlib import Path

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result


@click.command("demo")
@click.option(
    "--output", "-o", type=options.PATH, default="pycsx-demo.png", help="The file to write."
)
@click.option(
    "--epochs", type=click.IntRange(min=1), default=8, help="Passes over the photographs."
)
@options.DEVICE
@options.THREADS
@options.JSON
def run_demo(output: Path, epochs: int, device: str, as_json: bool) -> None:
    """Train on two photographs, then encode and decode a third.

    \b
    Example:
      pycsx demo -o before-and-after.png
    """
    from pycsx import pipelines

    device = validate_device(device)
    print("Training a DeepCodec on patches of two photographs", file=sys.stderr)
    result = pipelines.run_demo(output, epochs, device, progress=not as_json)
    text = (
        f"Unseen photograph: {result.pixels:,} pixels from {result.measurements:,} measurements\n"
        f"DeepCodec: NMSE {result.nmse:.4f}, PSNR {result.psnr:.1f} dB\n"
        f"Average pooling plus bicubic: PSNR {result.bicubic_psnr:.1f} dB\n"
        f"Wrote {output}: the original, DeepCodec and bicubic, from left to right"
    )
    print_result(as_json, text, output=output, **vars(result))
