"""What every report shares: aligned tables, strict JSON, plot files and progress bars."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence

import rich.console
import rich.progress

from pycsx._core.figures import Axes, Figure, write_figure
from pycsx._core.files import PathLike
from pycsx._core.text import format_json


class Plottable(abc.ABC):
    """A result that has a plot."""

    def plot(self, path: PathLike | None = None) -> Figure:
        """Plot the result.

        Args:
            path: A .png, .svg or .pdf file to write, if any.

        Returns:
            The matplotlib figure.
        """
        figure = self._create_figure()
        if path is not None:
            write_figure(figure, path)
        return figure

    @abc.abstractmethod
    def _create_figure(self) -> Figure: ...


@dataclasses.dataclass(repr=False)
class Report(Plottable):
    """A result that prints as a table."""

    def to_json(self) -> str:
        """Return every field as JSON, with null for a number that is not finite."""
        return format_json(dataclasses.asdict(self), indent=1)


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Align `rows`: the first column to the left, and the others to the right."""
    cells = [list(map(str, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths, strict=True)]).rstrip()
        for row in cells
    )


def format_microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.1f}"


def escape_label(text: str) -> str:
    """Keep matplotlib from parsing a user's label as a formula."""
    return text.replace("$", r"\$")


def add_legend(axes: Axes, labels: Iterable[str]) -> None:
    """Label the lines of `axes`. Explicit handles keep labels that start with an underscore."""
    axes.figure.legend(axes.lines, list(map(escape_label, labels)), loc="outside right upper")


def track_progress[T](items: Sequence[T], label: str, is_enabled: bool) -> Iterable[T]:
    """Iterate with a progress bar. It has no refresh thread, which would disturb timings."""
    return rich.progress.track(
        items,
        label,
        auto_refresh=False,
        console=rich.console.Console(stderr=True),
        transient=True,
        disable=not is_enabled,
    )


def describe_error(error: Exception) -> str:
    """Return the first line of `error`, for the row of a method that raised it."""
    return f"{type(error).__name__}: {error}".splitlines()[0]
