import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx._core.interrupts import defer_signals
from pycsx.cli import options
from pycsx.cli.console import print_result, show_progress
from pycsx.cli.options import PIPE


@click.command("encode")
@click.argument(
    "signals",
    type=options.PATH,
    help="A recording, an image, a file of signals, or - for raw samples.",
)
@options.MODEL_FILE
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    required=True,
    help="A .csx file or -, for a compressed recording or image; an array file, such as .npy, "
    "for plain measurements.",
)
@click.option("--max-error", type=float, help="The upper bound on each frame's PRD, in percent.")
@click.option(
    "--floor",
    type=float,
    help="A flatter frame's error is relative to this, in the recording's units.",
)
@click.option(
    "--noise",
    type=float,
    help="The PRD that quantization adds: 3.5, or half of --max-error if less.",
)
@options.RATE
@options.UNITS
@click.option(
    "--dtype",
    type=options.create_choice("int16", "uint16", "int32", "float32", "float64"),
    help="The type of raw samples, little-endian.",
)
@click.option(
    "--leads", type=click.IntRange(min=1), help="The number of interleaved leads in raw samples."
)
@options.COLUMNS
@options.JSON
@options.DEVICE
@options.THREADS
def run_encode(signals: Path, output: Path, device: str, as_json: bool, **arguments: Any) -> None:
    """Compress a recording or an image, or measure signals, with a trained codec.

    \b
    Examples:
      pycsx encode 100.hea --model ecg.safetensors --max-error 5 -o 100.csx
      pycsx encode photo.png --model images.safetensors -o photo.csx
      pycsx encode x.npy --model codec.safetensors -o y.npy
      sensor | pycsx encode - --dtype int16 --rate 360 --units 5uV --model ecg.safetensors -o -
    """
    # Samples already arrive while torch is imported, so a signal must not end the process then.
    with defer_signals() if signals == PIPE else contextlib.nullcontext():
        from pycsx import pipelines

        with show_progress("Encoding") as on_progress:
            result = pipelines.encode_file(
                sys.stdin.buffer if signals == PIPE else signals,
                output=sys.stdout.buffer if output == PIPE else output,
                device=validate_device(device),
                on_progress=on_progress,
                **arguments,
            )
    report, shape = result.report, result.measurement_shape
    if shape is None:
        text = f"Sent {report}" if output == PIPE else f"Wrote {output}: {report}"
        print_result(as_json, text, stderr=output == PIPE, output=output, **vars(report))
        return
    if result.psnr is not None:
        text = (
            f"Wrote {output}: measurements of shape {shape} for pixels of shape "
            f"{result.signal_shape}, in {report.bytes:,} bytes\nPSNR: {result.psnr:.2f} dB"
        )
        print_result(as_json, text, output=output, shape=shape, psnr=result.psnr, **vars(report))
        return
    text = (
        f"Wrote {output}: measurements of shape {shape} for signals of shape "
        f"{result.signal_shape}\nError (PRD): mean {report.mean_error:.2f}%, "
        f"worst {report.worst_error:.2f}% (signal {report.worst_lead})"
    )
    print_result(as_json, text, output=output, shape=shape, **vars(report))
