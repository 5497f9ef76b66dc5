from pathlib import Path

import click

from pycsx.cli import options
from pycsx.cli.console import print_result


@click.command("export")
@click.argument("model", type=options.PATH, help="A model from `pycsx train`.")
@options.OUTPUT
@click.option(
    "--part",
    type=options.create_choice("whole", "encoder", "decoder"),
    default="whole",
    help="The part of a codec to export.",
)
@click.option(
    "--shape",
    callback=options.parse_shape,
    help="The shape of one signal, if the model accepts any length.",
)
@options.JSON
@options.THREADS
def run_export(
    model: Path, output: Path, part: str, shape: tuple[int, ...] | None, as_json: bool
) -> None:
    """Write a model as ONNX, and verify it with ONNX Runtime.

    \b
    Example:
      pycsx export codec.safetensors --part encoder -o encoder.onnx
    """
    from pycsx import pipelines

    difference = pipelines.export_file(model, output, part, shape)
    text = f"Wrote {output}: ONNX Runtime agrees with the model to {difference:.1e}"
    print_result(as_json, text, output=output, part=part, difference=difference)
