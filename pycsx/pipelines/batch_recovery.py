"""Recovery of signals batch by batch, with a count of each kind of failure."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pycsx
from pycsx import io
from pycsx._core.arguments import NumPyArray, as_tensor
from pycsx.models import Method
from pycsx.pipelines.arguments import select_given
from pycsx.pipelines.batches import find_finite_rows
from pycsx.pipelines.operators import ArrayOperator, unflatten_images
from pycsx.solvers.array_lasso import ArrayLasso, is_plain_matrix

type _Results = dict[str, NumPyArray]
_MAX_RELATIVE_RESIDUAL = 0.7  # above this, half the energy of the measurements is unexplained
_FAILURE_MESSAGES = {
    "nan": "had NaN or infinity and are NaN",
    "diverged": "diverged and are NaN (try `method=vamp` or `method=lasso`)",
    "not_converged": "did not converge (raise `max_iter` or `tol`)",
    "unexplained": "are poorly explained (check the matrix or model, the basis and the order)",
    "flagged": "have intervals that may not cover, or are infinite",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """Keyword arguments of a solver. Those left at their default are not passed.

    Attributes:
        lam: The penalty weight.
        sigma: The standard deviation of the noise in each value of the file.
        l2: The elastic net's ridge weight.
        nonzero_count: The largest number of non-zero coefficients, for OMP.
        basis: The name of a sparsifying basis.
        positive: Whether to constrain the signals to be non-negative.
        refit: Whether to finish with least squares on the support.
        weights: A file with each coefficient's penalty weight.
        groups: A file with each coefficient's group label.
        denoiser: The denoiser of AMP or VAMP.
        tol: The stopping tolerance.
        max_iter: The maximum number of iterations.
    """

    lam: float | None = None
    sigma: float | None = None
    l2: float | None = None
    nonzero_count: int | None = None
    basis: str | None = None
    positive: bool = False
    refit: bool = False
    weights: Path | None = None
    groups: Path | None = None
    denoiser: str | None = None
    tol: float | None = None
    max_iter: int | None = None

    def read_arguments(self, signal_shape: tuple[int, ...], order: str) -> dict[str, Any]:
        """Convert the options to a solver's keyword arguments.

        Args:
            signal_shape: The shape of one signal.
            order: "C" or "F", the order in which a flat array lists the pixels.

        Returns:
            The options that are set, with arrays instead of the files of `weights` and `groups`.
        """
        arguments = select_given(vars(self))
        for name in arguments.keys() & {"weights", "groups"}:
            values = io.read(arguments[name], labels=name == "groups").values.squeeze()
            is_flat = values.shape[-1:] == (math.prod(signal_shape),)
            if order == "F" and is_flat and values.shape[-2:] != signal_shape:
                values = unflatten_images(values, signal_shape, order).copy()
            arguments[name] = values
        return arguments


class BatchRecovery:
    """Maps measurements `[B, m]` to a dict of the signals "x" and, with a `level`, their bounds."""

    def __init__(
        self,
        method: Method | pycsx.models.Recovery,
        A: ArrayOperator,
        arguments: dict[str, Any],
        level: float | None,
        has_many_batches: bool,
    ) -> None:
        self.signal_count, self.failure_counts = 0, dict.fromkeys(_FAILURE_MESSAGES, 0)
        self._method, self._A, self._arguments = method, A, arguments
        self._level, self._has_many_batches = level, has_many_batches
        self._array_lasso: ArrayLasso | None = None
        is_lasso = isinstance(method, Method) and method.name == "lasso" and level is None
        # Without `lam`, `positive` may select `unmix`.
        is_plain = arguments.keys() <= {"lam", "sigma", "tol"} or (
            "lam" in arguments and arguments.keys() <= {"lam", "tol", "positive"}
        )
        self._needs_torch = not (is_lasso and is_plain and is_plain_matrix(A.matrix))

    def __call__(self, y: NumPyArray) -> _Results:
        self.signal_count += len(y)
        if (is_finite := find_finite_rows(y)).all():
            return self._recover_finite(y)
        self.failure_counts["nan"] += int((~is_finite).sum())
        results = self._recover_finite(y[is_finite])
        for name, values in results.items():
            results[name] = np.full((len(y), *values.shape[1:]), np.nan, values.dtype)
            results[name][is_finite] = values
        return results

    def format_failures(self) -> str | None:
        counts = self.failure_counts
        parts = [f"{count} {_FAILURE_MESSAGES[name]}" for name, count in counts.items() if count]
        return f"of {self.signal_count} signals, {'; '.join(parts)}" if parts else None

    def _recover_finite(self, y: NumPyArray) -> _Results:
        results, converged = self._recover_with_numpy(y) or self._recover_with_torch(y)
        # Each of these options can ask for a large residual.
        if self._arguments.keys().isdisjoint({"lam", "sigma", "l2", "nonzero_count"}):
            self._count_unexplained(y[converged], results["x"][converged])
        return results

    def _recover_with_numpy(self, y: NumPyArray) -> tuple[_Results, NumPyArray] | None:
        """Try `pycsx.lasso`'s path for plain arrays. After a failure, all batches use torch."""
        if self._needs_torch or self._A.matrix is None or not is_plain_matrix(y):
            return None
        options: dict[str, Any] = {"lam": None} | self._arguments
        positive = bool(options.pop("positive", False))
        if self._array_lasso is None:
            self._array_lasso = ArrayLasso(self._A.matrix.astype(y.dtype, copy=False), positive)
        solution = self._array_lasso(np.ascontiguousarray(y), **options)
        if solution is None:
            self._needs_torch, self._array_lasso = True, None
            return None
        return {"x": solution.x}, np.ones(len(y), bool)

    def _recover_with_torch(self, y: NumPyArray) -> tuple[_Results, NumPyArray]:
        tensors, converged = self._tensor_recovery(as_tensor(y, "y").to(self._A.device))
        results = {name: values.numpy(force=True) for name, values in tensors.items()}
        return results, np.zeros(len(y), bool) if converged is None else converged.numpy(force=True)

    @functools.cached_property
    def _tensor_recovery(self) -> Callable[..., Any]:
        from pycsx.pipelines.tensor_recovery import TensorRecovery

        settings = self._arguments, self._level, self._has_many_batches, self.failure_counts
        return TensorRecovery(self._method, self._A.operator, *settings)

    @np.errstate(all="ignore")
    def _count_unexplained(self, y: NumPyArray, x: NumPyArray) -> None:
        if len(y):
            residual = y - self._A.apply(x.reshape(len(x), -1))
            limits = _MAX_RELATIVE_RESIDUAL * np.linalg.norm(y, axis=1)
            is_unexplained = np.linalg.norm(residual, axis=1) > limits
            self.failure_counts["unexplained"] += int(is_unexplained.sum())
