"""Runs the selected tables and figures, and writes their files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pycsx._core.arguments import Device
from pycsx._core.devices import validate_device
from pycsx._core.figures import create_figure, write_figure
from pycsx._core.files import PathLike, atomic_write
from pycsx._core.text import format_json
from pycsx.evaluation.paper import figures, tables
from pycsx.evaluation.paper.runs import METHODS, Runs

_PARTS: dict[str, Callable[[Runs], tables.PartResult]] = {
    "table1": tables.compute_errors,
    "table2": tables.count_weights,
    "table3": tables.time_recovery,
    "phase": figures.measure_phase_transitions,
    "curves": figures.plot_learning_curves,
    "success": figures.compute_success_rates,
    "example": figures.plot_example,
}
_PARTS_WITHOUT_DATA = ("table2", "table3", "phase")


def reproduce_paper(
    parts: Sequence[str] | None,
    data: PathLike | None,
    output_directory: PathLike,
    *,
    methods: Sequence[str] | None = None,
    quick: bool = False,
    device: Device = "cpu",
    progress: bool = False,
) -> Iterator[tuple[Path, str]]:
    """Write a JSON file and a plot for each part, and yield the JSON file's path and a table.

    `parts` defaults to all of them or, without `data`, to those that need none. `methods`
    restricts Table I.
    """
    parts = [part.lower() for part in parts or (_PARTS if data else _PARTS_WITHOUT_DATA)]
    if unknown := [part for part in parts if part not in _PARTS]:
        raise ValueError(f"parts must be some of {', '.join(_PARTS)}, got {unknown[0]!r}")
    names = {method.lower(): method for method in METHODS}
    if unknown := [method for method in methods or () if method.lower() not in names]:
        raise ValueError(f"`methods` must be some of {', '.join(METHODS)}, got {unknown[0]!r}")
    selected = tuple(names[method.lower()] for method in methods or METHODS)
    directory, source = Path(output_directory), None if data is None else Path(data)
    runs = Runs(source, directory, selected, quick, validate_device(device), progress)
    if needing_data := [part for part in parts if part not in _PARTS_WITHOUT_DATA]:
        if data is None:
            raise ValueError(f"{needing_data[0]} needs `data`, the directory of CIFAR-10")
        _ = runs.images  # fails before any part runs
    create_figure()  # likewise, if matplotlib is missing
    directory.mkdir(parents=True, exist_ok=True)
    for part in parts:
        result, path = _PARTS[part](runs), directory / f"{part}{'-quick' * quick}.json"
        with atomic_write(path) as file:
            file.write(format_json(result.metrics, indent=1).encode())
        write_figure(result.figure, path.with_suffix(".png"))
        yield path, result.text
