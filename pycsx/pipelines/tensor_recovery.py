"""Recovery of one batch by a solver or a model that computes with torch."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pycsx import uq
from pycsx._core.arguments import as_tensor
from pycsx._core.warn import emit_warning
from pycsx.models import Method, Recovery, UnexplainedWarning, prepare
from pycsx.sensing import Operator
from pycsx.solvers import ConvergenceWarning, Lasso, Result, unmix
from pycsx.solvers.unmixing import is_spectral_library

type _Solver = Callable[[Tensor], Result[Tensor] | Tensor]
_LASSO_CONSTRUCTOR_OPTIONS = ("basis", "positive", "groups", "l2")


class TensorRecovery:
    """Recovers finite measurements `[B, m]`, and adds its failures to `failure_counts`."""

    def __init__(
        self,
        method: Method | Recovery,
        A: Operator,
        arguments: dict[str, Any],
        level: float | None,
        has_many_batches: bool,
        failure_counts: dict[str, int],
    ) -> None:
        self._A, self._level, self.failure_counts = A, level, failure_counts
        self._solver: _Solver | None = None
        self._compute_intervals: Callable[[Tensor, float], uq.Intervals[Tensor]] | None = None
        self._estimate_intervals: Callable[..., uq.Intervals[Tensor]] | None = None
        if isinstance(method, Recovery):
            model = prepare(method)
            self._solver = model if level is None else None
            self._compute_intervals = model.intervals
            return
        self._solver = _bind_solver(method, A, arguments, has_many_batches)
        if level is None:
            return
        if method.accepts_option("basis"):  # it assumes sparsity, as the debiased LASSO does
            with contextlib.suppress(ValueError):  # A is too large for that
                self._compute_intervals = uq.DebiasedLasso(A, basis=arguments.get("basis"))
        if self._compute_intervals is None:
            quiet: dict[str, Any] = {"progress": False} if method.accepts_option("progress") else {}
            self._estimate_intervals = functools.partial(
                uq.estimate_intervals, method.resolve(), A, level=level, **arguments | quiet
            )
        elif method.name == "lasso" and arguments.keys() <= {"basis"}:
            self._solver = None  # the intervals include that solution

    @torch.no_grad()
    def __call__(self, y: Tensor) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the signals "x" with any bounds, and which converged if a solver says so."""
        results, intervals, converged = {}, None, None
        with warnings.catch_warnings(record=True, action="always") as caught:
            if self._level is not None and self._compute_intervals is not None:
                intervals = self._compute_intervals(y, self._level)
                results["x"] = intervals.estimate
            if self._solver is not None:
                result = self._solver(y)
                if self._estimate_intervals is not None:
                    intervals = self._estimate_intervals(y, result=result)
                if isinstance(result, Result):
                    self._count_failures(result)
                    converged, result = result.converged, result.x
                x = as_tensor(result, "the solver's result")
                results["x"] = x.reshape(len(y), *self._A.signal_shape)
        if intervals is not None:
            if intervals.center.is_complex():
                results |= {"center": intervals.center, "radius": intervals.radius}
            else:
                results |= {"lower": intervals.lower, "upper": intervals.upper}
            self.failure_counts["flagged"] += int(intervals.flagged.sum())
        for warning in (record.message for record in caught):
            if isinstance(warning, UnexplainedWarning):
                self.failure_counts["unexplained"] += warning.count
            elif not isinstance(warning, str | ConvergenceWarning | uq.IntervalWarning):
                emit_warning(warning)
        return results, converged

    def _count_failures(self, result: Result[Tensor]) -> None:
        has_diverged = result.gap.isnan()
        self.failure_counts["diverged"] += int(has_diverged.sum())
        self.failure_counts["not_converged"] += int((~result.converged & ~has_diverged).sum())


def _bind_solver(
    method: Method, A: Operator, arguments: dict[str, Any], has_many_batches: bool
) -> _Solver:
    if unknown := [f"`{name}`" for name in arguments if not method.accepts_option(name)]:
        raise ValueError(f"`method={method.name}` does not take {', '.join(unknown)}")
    if has_many_batches and method.accepts_option("progress"):
        arguments = arguments | {"progress": False}  # the caller reports progress by batch
    if method.name == "lasso":
        structure = {k: v for k, v in arguments.items() if k in _LASSO_CONSTRUCTOR_OPTIONS}
        per_call = {k: v for k, v in arguments.items() if k not in structure}
        selects_lam = per_call.keys().isdisjoint({"lam", "sigma"})
        if structure.keys() == {"positive"} and selects_lam and is_spectral_library(A):
            return functools.partial(unmix, A, **per_call)
        if has_many_batches:
            return functools.partial(Lasso(A, **structure), **per_call)
    return functools.partial(method.resolve(), A, **arguments)
