"""Callbacks and the progress bar."""

import math
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pycsx.solvers.problem import Solution

if TYPE_CHECKING:
    from rich.progress import Progress

_PROGRESS_DELAY_SECONDS = 2.0


class Monitor:
    """Reports on one call of a solver.

    The bar appears after `_PROGRESS_DELAY_SECONDS`, if stderr is a terminal.

    Attributes:
        chunk: The indices of the signals that are being solved.
    """

    def __init__(
        self,
        name: str,
        signal_count: int,
        tol: float,
        callback: Callable[[Tensor, Tensor, Tensor, Tensor], object] | None,
        progress: bool,
    ) -> None:
        self.chunk = range(0)
        self._name, self._signal_count, self._tol = name, signal_count, tol
        self._callback = callback
        self._show_time = time.monotonic() + (_PROGRESS_DELAY_SECONDS if progress else math.inf)
        self._bar: Progress | None = None

    def report_iterates(
        self, active: Tensor, gap: Tensor, iterations: Tensor, get_signals: Callable[[], Tensor]
    ) -> None:
        """Pass the `active` signals of the chunk to the callback, and update the bar."""
        if self._callback is not None:
            self._callback(get_signals(), gap, iterations, active + self.chunk.start)
        if time.monotonic() > self._show_time:
            # The gap falls roughly geometrically, so its logarithm measures a signal's progress.
            fractions = torch.nan_to_num(gap.log() / math.log(self._tol), 1).clamp(0, 1)
            self._update_bar(self.chunk.stop - float((1 - fractions).sum()))

    def report_solution(self, solution: Solution) -> None:
        """Report a whole chunk that a native kernel has solved."""
        if self._callback is not None or time.monotonic() > self._show_time:
            indices = torch.arange(len(self.chunk), device=solution.x.device)
            self.report_iterates(indices, solution.gap, solution.iterations, solution.x.clone)

    def report_trial(self, *_: object) -> None:
        """Show the bar if it is due, during work that does not advance it."""
        if time.monotonic() > self._show_time:
            self._update_bar(self.chunk.start)

    def close(self) -> None:
        """Remove the bar."""
        if self._bar is not None:
            self._bar.stop()

    def _update_bar(self, completed: float) -> None:
        if self._bar is None:
            from rich import console, progress  # slow to import, and rarely needed

            terminal = console.Console(file=sys.stderr)
            is_main = threading.current_thread() is threading.main_thread()  # not a Dask worker
            if not (terminal.is_terminal and is_main):
                self._show_time = math.inf
                return
            columns = (*progress.Progress.get_default_columns(), progress.TimeElapsedColumn())
            self._bar = progress.Progress(
                *columns, console=terminal, transient=True, redirect_stdout=False
            )
            self._task = self._bar.add_task(self._name, total=self._signal_count)
            self._bar.start()
        self._bar.update(self._task, completed=completed)
