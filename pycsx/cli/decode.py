import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx._core.interrupts import defer_signals
from pycsx.cli import options
from pycsx.cli.console import escape_line, print_result, show_progress
from pycsx.cli.options import PIPE


@click.command("decode")
@click.argument(
    "encoded", type=options.PATH, help="From `pycsx encode`, a file of plain measurements, or -."
)
@options.MODEL_FILE
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    required=True,
    help="The file to write, or - for raw samples.",
)
@click.option(
    "--length",
    type=click.IntRange(min=1),
    help="The signal length, if plain measurements need one.",
)
@click.option(
    "--shape",
    callback=options.parse_shape,
    help="The images' HEIGHTxWIDTH, if plain measurements need it.",
)
@click.option(
    "--partial", is_flag=True, help="Accept a truncated or damaged input; lost blocks are NaN."
)
@options.COLUMNS
@options.JSON
@options.DEVICE
@options.THREADS
def run_decode(encoded: Path, output: Path, device: str, as_json: bool, **arguments: Any) -> None:
    """Decode a recording, images or signals from the output of `pycsx encode`.

    \b
    Examples:
      pycsx decode 100.csx --model ecg.safetensors -o 100.mat
      pycsx decode photo.csx --model images.safetensors -o photo.png
      pycsx decode y.npy --model codec.safetensors -o x.npy
      radio | pycsx decode - --model ecg.safetensors -o - | monitor
    """
    # Data already arrive while torch is imported, so a signal must not end the process then.
    with defer_signals() if encoded == PIPE else contextlib.nullcontext():
        from pycsx import pipelines

        with show_progress("Decoding") as on_progress:
            result = pipelines.decode_file(
                sys.stdin.buffer if encoded == PIPE else encoded,
                output=sys.stdout.buffer if output == PIPE else output,
                device=validate_device(device),
                on_progress=on_progress,
                **arguments,
            )
    fields: dict[str, object] = {"output": output, "shape": result.shape, "note": result.note}
    text = f"values of shape {result.shape}"
    if header := result.header:
        fields |= {name: getattr(header, name) for name in ("dtype", "rate", "units", "channels")}
        text = f"{header.dtype} samples of shape {result.shape}"
        text += f" at {header.rate:g} Hz" if header.rate else ""
        if header.units:
            text += escape_line(f", in {', '.join(dict.fromkeys(header.units))}")
    text = f"Sent {text}" if output == PIPE else f"Wrote {output}: {text}"
    text += f"\n{result.note}" if result.note else ""
    print_result(as_json, text, stderr=output == PIPE, **fields)
