import sys

import click

import pycsx
from pycsx.cli import options
from pycsx.cli.console import print_result


@click.command("info")
@click.option(
    "--check", is_flag=True, help="Run every kernel against its reference, on each device."
)
@options.THREADS
@options.JSON
def run_info(check: bool, as_json: bool) -> None:
    """Show the version, instruction set, threads and CUDA build.

    \b
    Example:
      pycsx info --check
    """
    import torch

    from pycsx.ops import backend

    targets = (
        list(backend.load_cuda_backend().kernels.list_targets()) if backend.is_cuda_built() else []
    )
    cuda = "not built (nvcc was missing or failed, or PYCSX_CUDA was 0)"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "pycsx": pycsx.__version__,
        "torch": torch.__version__,
        "instruction set": f"{backend.cpu.name} (of {', '.join(backend.list_instruction_sets())})",
        "threads": backend.get_thread_count(),
        "CUDA kernels": f"built for {', '.join(targets)}" if targets else cuda,
        "GPUs": ", ".join(gpus) or "none that torch can use",
    }
    lines, checks = [f"{name:17}{value}" for name, value in rows.items()], []
    if check:
        from pycsx.ops.check import check_kernels

        checks = check_kernels()
        lines += [
            f"{device!s:17}{kernel:32} error {error:.1e}  {'ok' if passed else 'FAILED'}"
            for device, kernel, error, passed in checks
        ]
    print_result(
        as_json,
        "\n".join(lines),
        pycsx=pycsx.__version__,
        torch=torch.__version__,
        instruction_set=backend.cpu.name,
        instruction_sets=backend.list_instruction_sets(),
        threads=backend.get_thread_count(),
        cuda_kernels=targets,
        gpus=gpus,
        checks=[row._asdict() for row in checks],
    )
    if failure_count := sum(not row.passed for row in checks):
        sys.exit(f"pycsx: {failure_count} of {len(checks)} kernels differ from their references")
