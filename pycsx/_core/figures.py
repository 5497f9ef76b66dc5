"""Figures that need no display. matplotlib is optional, so it is imported on first use."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pycsx._core.files import PathLike, atomic_write, check_output

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# `inspect.signature` evaluates annotations, but not the value of a type alias.
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure

_FORMATS = ("png", "svg", "pdf")


def create_figure(columns: int = 1) -> tuple[Figure, Any]:
    """Return a new figure and its axes, which are an array if `columns` exceeds 1."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure((4.6 * columns + 1.8, 3.8), dpi=100, layout="constrained")
    return figure, figure.subplots(1, columns)


def get_plot_format(path: PathLike) -> str:
    """Return the format that `path` names. Raises if a figure cannot be written there."""
    check_output(path)
    if (suffix := Path(path).suffix[1:].lower()) not in _FORMATS:
        raise ValueError(f"a plot's name must end in .png, .svg or .pdf, got {path}")
    return suffix


def write_figure(figure: Figure, path: PathLike) -> None:
    suffix = get_plot_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=suffix)
