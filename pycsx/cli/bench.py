"""`pycsx bench` and its subcommands."""

import functools
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pycsx._core.devices import validate_device
from pycsx.cli import options
from pycsx.cli.console import print_result, register_flags

_METHODS = click.option(
    "--methods",
    help=f"Comma-separated: {options.format_method_names()}, all, a model file, or "
    "MODULE:NAME for a Python object.",
)
_RATIO = click.option("--ratio", type=float, default=4, help="Samples per measurement.")
_add_seconds_option = functools.partial(
    click.option,
    "--seconds",
    type=click.FloatRange(min=0),
    help="How long to time each side of a row.",
)


@click.group("bench")
@click.pass_context
def run_bench(context: click.Context) -> None:
    """Time pycsx on this machine, or reproduce the DeepCodec paper."""
    register_flags(context)


@run_bench.command("scaling")
@_METHODS
@click.option("--lengths", help="Signal lengths, comma-separated; 256 to 4096 by default.")
@click.option("--batch-sizes", default="16", help="Signals per call, comma-separated.")
@click.option("--threads", help="CPU threads, comma-separated; by default one per core.")
@_RATIO
@click.option(
    "--operator",
    type=options.create_choice("gaussian", "dct", "fourier", "hadamard"),
    default="gaussian",
    help="A dense matrix or a subsampled transform.",
)
@click.option(
    "--max-seconds",
    type=float,
    default=10,
    help="Skip the sizes at which a call would take longer.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="Seeds the problems and the weights."
)
@options.REPORT_FILE
@options.PLOT_FILE
@options.DEVICE
@options.JSON
def run_scaling(
    lengths: str | None, batch_sizes: str, threads: str | None, **arguments: Any
) -> None:
    """Time and memory against length, batch size or threads.

    \b
    Examples:
      pycsx bench scaling --methods lasso,deepcodec --plot scaling.png
      pycsx bench scaling --methods codec.safetensors --batch-sizes 1,16,256,4096
    """
    sizes: dict[str, Any] = {
        "lengths": _parse_integers(lengths, "--lengths"),
        "batch_sizes": _parse_integers(batch_sizes, "--batch-sizes"),
        "threads": _parse_integers(threads, "--threads"),
    }
    from pycsx.evaluation import benchmark_scaling

    _run_benchmark(benchmark_scaling, **arguments | sizes)


@run_bench.command("ops")
@click.option(
    "--ops", "names", help="Comma-separated, such as conv_stack,hadamard; all by default."
)
@click.option(
    "--shapes", default="1x512,1024x512", help="BATCHxLENGTH of the input, comma-separated."
)
@click.option(
    "--channels", default="1,8,8,1", help="For conv_stack: the input's channels, then each layer's."
)
@click.option(
    "--taps", type=click.IntRange(min=1), default=49, help="For conv_stack: the filter length."
)
@click.option("--ratio", type=click.IntRange(min=1), default=8, help="For rearrange and subpixel.")
@click.option("--dtype", type=options.create_choice("float32", "float64"), default="float32")
@_add_seconds_option(default=0.4)
@options.REPORT_FILE
@options.PLOT_FILE
@options.DEVICE
@options.THREADS
@options.JSON
def run_ops(names: str | None, shapes: str, channels: str, dtype: str, **arguments: Any) -> None:
    """Time the ops beside torch, on your shapes.

    \b
    Example:
      pycsx bench ops --ops conv_stack --shapes 32x4096 --channels 4,16,4 --taps 31
    """
    if not re.fullmatch(r"\d+x\d+(,\d+x\d+)*", compact := shapes.lower().replace(" ", "")):
        raise ValueError(f"--shapes must be as in 1x512,1024x512, got {shapes!r}")
    import torch

    from pycsx.evaluation import benchmark_ops

    _run_benchmark(
        benchmark_ops,
        names=options.split_list(names),
        shapes=[tuple(map(int, shape.split("x"))) for shape in compact.split(",")],
        channels=_parse_integers(channels, "--channels"),
        dtype=getattr(torch, dtype),
        **arguments,
    )


@run_bench.command("latency")
@_METHODS
@click.option("--length", type=click.IntRange(min=2), default=512, help="The frame length.")
@_RATIO
@_add_seconds_option(default=1.0)
@options.REPORT_FILE
@options.PLOT_FILE
@options.DEVICE
@options.THREADS
@options.JSON
def run_latency(**arguments: Any) -> None:
    """Median and 99th-percentile time per frame, beside torch.

    \b
    Example:
      pycsx bench latency --methods codec.safetensors,lasso --threads 1
    """
    from pycsx.evaluation import benchmark_latency

    _run_benchmark(benchmark_latency, **arguments)


@run_bench.command("paper")
@click.argument(
    "parts",
    nargs=-1,
    help="Some of table1, table2, table3, phase, curves, success and example. By default all "
    "or, without --data, table2, table3 and phase.",
)
@click.option("--data", type=options.PATH, help="The directory of CIFAR-10's binary version.")
@click.option(
    "--output",
    "-o",
    "output_directory",
    type=options.PATH,
    default="pycsx-paper",
    help="The directory for the JSON files and plots.",
)
@click.option("--methods", help="The rows of table1, comma-separated, such as PCA,Codec.")
@click.option("--quick", is_flag=True, help="Use a small sample, as a trial.")
@options.DEVICE
@options.THREADS
def run_paper(
    parts: tuple[str, ...],
    data: Path | None,
    output_directory: Path,
    methods: str | None,
    quick: bool,
    device: str,
) -> None:
    """Reproduce the DeepCodec paper. Finished runs are reused.

    \b
    Example:
      pycsx bench paper table1 curves --data cifar-10-batches-bin
    """
    from pycsx.evaluation.paper.reproduction import reproduce_paper

    for path, table in reproduce_paper(
        list(parts) or None,
        data,
        output_directory,
        methods=options.split_list(methods),
        quick=quick,
        device=validate_device(device),
        progress=sys.stderr.isatty(),
    ):
        print_result(False, f"{table}\nWrote {path} and {path.with_suffix('.png').name}\n")


def _run_benchmark(
    benchmark: Callable[..., Any],
    output: Path | None,
    plot: Path | None,
    device: str,
    as_json: bool,
    methods: str | None = None,
    **arguments: object,
) -> None:
    from pycsx.pipelines.evaluation import check_report_paths, list_model_files, write_report

    names = options.split_list(methods) or []
    check_report_paths(output, plot, list_model_files(names))
    if names:
        arguments["methods"] = {name: _load_method(name) for name in names}
    report = benchmark(**arguments, device=validate_device(device), progress=sys.stderr.isatty())
    write_report(report, output, plot)
    print_result(False, report.to_json() if as_json else str(report))


def _load_method(name: str) -> object:
    """Return the model in a file, the object at MODULE:NAME, or else the name itself."""
    from pycsx.pipelines.evaluation import load_method

    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        return load_method(name)
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--methods names {name}, which cannot be imported: {error}") from None


def _parse_integers(text: str | None, flag: str) -> list[int] | None:
    items = options.split_list(text)
    if items is not None and not all(item.isdecimal() for item in items):
        raise ValueError(f"{flag} must be integers, as in 1,16,256, got {text!r}")
    return None if items is None else list(map(int, items))
