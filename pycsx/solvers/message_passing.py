"""The public functions of approximate message passing."""

import functools
from collections.abc import Sequence

from pycsx._core.arguments import ArrayT
from pycsx.ops.message_passing import Rule
from pycsx.penalties import Sum
from pycsx.sensing import Operator
from pycsx.solvers.algorithms import MessagePassing
from pycsx.solvers.driver import Driver, Settings
from pycsx.solvers.driver_cache import DriverCache
from pycsx.solvers.result import Callback, Result
from pycsx.solvers.system import System

_NO_PENALTY = Sum([])


def amp(
    A: object,
    y: ArrayT,
    denoiser: str = "bernoulli-gaussian",
    tol: float = 1e-4,
    max_iter: int = 500,
    *,
    threshold: float | None = None,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Recover sparse signals by approximate message passing. The result is not differentiable.

    Args:
        A: A matrix or operator `[m, N]` that behaves as one with independent, zero-mean entries.
        y: Measurements `[..., m]`, as a tensor, a NumPy array or a Dask array.
        denoiser: "bernoulli-gaussian" learns each signal's sparsity and variance. "soft" applies a
            soft threshold, and converges to the LASSO solution at `Result.lam`.
        tol: A signal stops once a step changes it by less than this fraction of its norm.
        max_iter: The iteration limit for each signal.
        threshold: For "soft", the threshold divided by the standard deviation of the effective
            noise. Default: the minimax value.
        basis: "dct", a wavelet name or an orthonormal operator in which the signals are sparse.
        shape: The shape of a signal, if `A` is a matrix and signals have several axes.
        callback: Called with an `Iterate` after each chunk of signals.
        progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.

    Returns:
        A `Result` with `x` `[..., *shape]`. A signal that diverged is NaN.

    Raises:
        TypeError: If `A` or `y` is not numeric.
        ValueError: If the shapes do not match, `A` is zero or not finite, or an option is invalid.
    """
    driver = _make_driver(Rule.ONSAGER, System(A, basis, shape), denoiser, threshold)
    settings = Settings(tol, max_iter, callback=callback, progress=progress)
    return driver.solve(y, None, None, None, settings)


def vamp(
    A: object,
    y: ArrayT,
    denoiser: str = "bernoulli-gaussian",
    tol: float = 1e-4,
    max_iter: int = 500,
    *,
    threshold: float | None = None,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Recover sparse signals by vector AMP, which also handles ill-conditioned matrices.

    It costs one factorization of `A` more than `amp`. The result is not differentiable.

    Args:
        A: A matrix `[m, N]`, or an operator with orthogonal rows or at most 2^25 entries.
        y: Measurements `[..., m]`, as a tensor, a NumPy array or a Dask array.
        denoiser: "bernoulli-gaussian" or "soft", as for `amp`.
        tol: A signal stops once a step changes it by less than this fraction of its norm.
        max_iter: The iteration limit for each signal.
        threshold: For "soft", the threshold divided by the standard deviation of the effective
            noise. Default: the minimax value.
        basis: "dct", a wavelet name or an orthonormal operator in which the signals are sparse.
        shape: The shape of a signal, if `A` is a matrix and signals have several axes.
        callback: Called with an `Iterate` after each chunk of signals.
        progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.

    Returns:
        A `Result` with `x` `[..., *shape]`. A signal that diverged is NaN.

    Raises:
        TypeError: If `A` or `y` is not numeric.
        ValueError: If the shapes do not match, `A` is zero, not finite or too large, or an option
            is invalid.
    """
    driver = _make_driver(Rule.VECTOR, System(A, basis, shape), denoiser, threshold)
    settings = Settings(tol, max_iter, callback=callback, progress=progress)
    return driver.solve(y, None, None, None, settings)


class Amp:
    """`amp` for a stream of small batches: it keeps the work that depends only on `A`.

    As `Lasso` does, it checks `A` on each call, and repeats that work after an edit.

    Args:
        A: As for `amp`.
        denoiser: As for `amp`.
        threshold: As for `amp`.
        basis: As for `amp`.
        shape: As for `amp`.

    Raises:
        TypeError: If `A` is not a matrix or an operator.
        ValueError: If `basis` or `shape` does not fit `A`.
    """

    _rule = Rule.ONSAGER

    def __init__(
        self,
        A: object,
        denoiser: str = "bernoulli-gaussian",
        *,
        threshold: float | None = None,
        basis: str | Operator | None = None,
        shape: int | Sequence[int] | None = None,
    ) -> None:
        driver = _make_driver(self._rule, System(A, basis, shape), denoiser, threshold)
        self._cache = DriverCache(driver, A, basis, shape)

    def __call__(
        self,
        y: ArrayT,
        tol: float = 1e-4,
        max_iter: int = 500,
        *,
        callback: Callback | None = None,
        progress: bool = True,
    ) -> Result[ArrayT]:
        """Recover signals, as `amp` does.

        Args:
            y: Measurements `[..., m]`.
            tol: A signal stops once the relative size of its step is at most this.
            max_iter: The iteration limit for each signal.
            callback: Called with an `Iterate`, as in `amp`.
            progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.

        Returns:
            A `Result` with `x` `[..., *shape]`.

        Raises:
            TypeError: If `y` is not numeric.
            ValueError: If `y` does not match `A`, or an option is out of range.
        """
        settings = Settings(tol, max_iter, callback=callback, progress=progress)
        return self._cache.get_driver(y).solve(y, None, None, None, settings)


class Vamp(Amp):
    """`vamp` for a stream of small batches, which factorizes `A` once. It is used as `Amp` is."""

    _rule = Rule.VECTOR


def _make_driver(rule: Rule, system: System, denoiser: str, threshold: float | None) -> Driver:
    algorithm = functools.partial(MessagePassing, rule, denoiser, threshold)
    name = "amp" if rule is Rule.ONSAGER else "vamp"
    return Driver(name, system, _NO_PENALTY, [algorithm], has_lam=False)
