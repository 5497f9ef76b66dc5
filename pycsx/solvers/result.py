"""What the solvers return, pass to callbacks, and warn with."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from pycsx._core.arguments import ArrayT
from pycsx._core.warn import CountedWarning, emit_warning


class ConvergenceWarning(CountedWarning):
    """Some signals did not reach the tolerance. `Result.converged` identifies them.

    Attributes:
        count: The number of signals that did not converge.
    """


@dataclasses.dataclass(slots=True)
class Result(Generic[ArrayT]):
    """The recovered signals and their convergence status, as arrays of the type of `y`.

    Attributes:
        x: The signals `[..., *signal_shape]`. NaN for a signal that has NaN in `y` or diverged.
        converged: Whether `gap` is at most `tol`, `[...]`.
        gap: The duality gap divided by the objective, `[...]`; for AMP and VAMP, the relative size
            of the last step.
        iterations: The iteration count, `[...]`.
        lam: The penalty weight that was used, `[...]`; NaN if the method has none.
        coefficients: The coefficients of `x` in the LASSO's basis; without a basis, `x` itself.
    """

    x: ArrayT
    converged: ArrayT
    gap: ArrayT
    iterations: ArrayT
    lam: ArrayT
    coefficients: ArrayT


@dataclasses.dataclass(slots=True)
class Iterate(Generic[ArrayT]):
    """The argument of a solver's `callback`: the `B` signals that are being iterated.

    Attributes:
        x: The current signals `[B, *signal_shape]`.
        gap: Their stopping measure `[B]`, as in `Result`.
        iterations: Their iteration counts `[B]`.
        indices: Their indices `[B]` in the flattened batch axes of `y`.
    """

    x: ArrayT
    gap: ArrayT
    iterations: ArrayT
    indices: ArrayT


type Callback = Callable[[Iterate[Any]], object]


def warn_not_converged(name: str, gap: Tensor, tol: float, causes: dict[str, Tensor]) -> None:
    """Emit one warning that counts each failed signal under the first of `causes` that applies."""
    failed = ~(gap <= tol)
    uncounted, parts = failed, []
    for cause, applies in causes.items():
        if count := int((uncounted & applies).sum()):
            parts.append(f"{count} {cause}")
        uncounted = uncounted & ~applies
    worst_gap = torch.where(gap > tol, gap, 0).max()
    reached = f" (worst gap {worst_gap:.1e}, tol {tol:.1e})" if worst_gap > tol else ""
    count = int(failed.sum())
    summary = f"{name}: {count} of {gap.numel()} signals did not converge{reached}"
    emit_warning(ConvergenceWarning(f"{summary}: {'; '.join(parts)}", count))
