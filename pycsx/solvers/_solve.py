"""Recovery with any penalty, and with total variation."""

import copy
import functools
from collections.abc import Sequence

from pycsx._core.arguments import Array, ArrayT
from pycsx.penalties import NonNegative, Penalty, TotalVariation
from pycsx.solvers._lasso import make_lasso_driver
from pycsx.solvers.algorithms import (
    Algorithm,
    CirculantSplitting,
    DifferenceLasso,
    DouglasRachford,
    Fista,
    FusedLassoSplitting,
    PrimalDual,
)
from pycsx.solvers.driver import Driver, Settings
from pycsx.solvers.driver_cache import DriverCache
from pycsx.solvers.result import Callback, Result
from pycsx.solvers.system import System

_VARIATION_ALGORITHMS = DifferenceLasso, FusedLassoSplitting, PrimalDual


def solve(
    A: object,
    y: ArrayT,
    penalty: Penalty,
    lam: float | Array | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    x0: Array | None = None,
    callback: Callback | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    algorithm: Algorithm | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Minimize `0.5 * |y - A x|^2 + lam * penalty(x)` for each signal in `y`.

    A signal stops once its duality gap is at most `tol` times its objective. The gap bounds the
    objective's distance from its minimum if a term of the penalty is a norm or strongly convex.
    Otherwise the bound assumes that a minimizer is no farther from `x` than `x` is from zero.

    A penalty that is one `L1` or `GroupL2`, with or without `NonNegative`, is solved as `lasso`
    solves it, and is differentiable. With other penalties `x` has no gradient.

    Args:
        A: A matrix `[m, N]`, a `pycsx.sensing` operator, or a SciPy or PyLops operator.
        y: Measurements `[..., m]`, as a tensor, a NumPy array or a Dask array.
        penalty: A `pycsx.penalties.Penalty`, or a weighted sum of them.
        lam: A number, one for each signal, or None to select each signal's from its data.
        tol: Default: 1e-3 for the last three algorithms listed below, and 1e-4 for the others.
        max_iter: The iteration limit for each signal. Default: the algorithm's.
        x0: A starting point, `[*shape]` or `[..., *shape]`. It has no effect if `lam` is None.
        callback: Called with an `Iterate` at each check of the gap; by `CoordinateDescent` and
            `DifferenceLasso`, after each chunk of signals.
        shape: The shape of a signal, if `A` is a matrix and signals have several axes.
        algorithm: An `Algorithm` instance. Default: the first of `CoordinateDescent`,
            `DouglasRachford`, `CirculantSplitting`, `Fista`, `DifferenceLasso`,
            `FusedLassoSplitting` and `PrimalDual` that supports the problem.
        progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.

    Returns:
        A `Result` with `x` `[..., *shape]`.

    Raises:
        TypeError: If an argument has the wrong type, or a constraint gets complex signals.
        ValueError: If the shapes do not match, `A` is not finite, an option is out of range, or
            `algorithm` does not support the problem.

    >>> from pycsx.penalties import L1, SquaredL2
    >>> import torch
    >>> solve(torch.eye(2), torch.tensor([5.0, 0.5]), L1() + SquaredL2(), lam=1.0).x.round()
    tensor([2., 0.])
    """
    if not isinstance(penalty, Penalty):
        raise TypeError(f"penalty must be a Penalty instance such as L1(), got {penalty!r}")
    if not (algorithm is None or isinstance(algorithm, Algorithm)):
        raise TypeError(f"algorithm must be an Algorithm instance or None, got {algorithm!r}")
    settings = Settings(tol, max_iter, callback=callback, progress=progress)
    chosen = None if algorithm is None else [functools.partial(copy.copy, algorithm)]
    norm = penalty.as_sparsity_norm()
    if norm is not None and (algorithm is None or algorithm.accepts_lasso_form):
        driver = make_lasso_driver(A, norm.basis, shape, norm.positive, norm.groups)
        driver.name, driver.algorithms, weights = "solve", chosen or driver.algorithms, norm.weights
        if weights is not None and not weights.dim():
            weights = weights.expand(driver.system.sensing.signal_shape)
        return driver.solve(y, lam, weights, x0, settings)
    algorithms = chosen or (DouglasRachford, CirculantSplitting, Fista, *_VARIATION_ALGORITHMS)
    driver = Driver("solve", System(A, None, shape), penalty, algorithms)
    return driver.solve(y, lam, None, x0, settings)


def tv(
    A: object,
    y: ArrayT,
    lam: float | Array | None = None,
    tol: float = 1e-3,
    max_iter: int | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    positive: bool = False,
    x0: Array | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Minimize `0.5 * |y - A x|^2 + lam * TV(x)` for each signal in `y`.

    `TV(x)` sums, over the samples, the Euclidean norm of the forward differences along all axes.
    `x` has no gradient.

    Args:
        A: A matrix `[m, N]`, a `pycsx.sensing` operator, or a SciPy or PyLops operator.
        y: Measurements `[..., m]`, as a tensor, a NumPy array or a Dask array.
        lam: A positive number, one for each signal, or None to select each signal's by generalized
            cross-validation.
        tol: A signal stops once its duality gap is at most `tol` times its objective.
        max_iter: The iteration limit for each signal. Default: the algorithm's.
        shape: The shape of a signal, in one to four axes, if `A` is a matrix.
        positive: Whether to constrain `x` to be non-negative.
        x0: A starting point, `[*shape]` or `[..., *shape]`. It has no effect if `lam` is None.
        callback: Called with an `Iterate` at each check of the gap; by `DifferenceLasso`, after
            each chunk of signals.
        progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.

    Returns:
        A `Result` with `x` `[..., *shape]`.

    Raises:
        TypeError: If `A` or `y` is not numeric, or `positive` is set for complex signals.
        ValueError: If the shapes do not match, `A` is not finite, or an option is out of range.

    >>> import torch
    >>> tv(torch.eye(4), torch.tensor([1.0, 1.0, 5.0, 5.0]), lam=2.0, tol=1e-5).x.round()
    tensor([2., 2., 4., 4.])
    """
    settings = Settings(tol, max_iter, callback=callback, progress=progress)
    return _make_tv_driver(A, shape, positive).solve(y, lam, None, x0, settings)


class Tv:
    """`tv` for a stream of batches: it keeps the work that depends only on `A`.

    As `Lasso` does, it checks `A` on each call, and repeats that work after an edit.

    Args:
        A: As for `tv`.
        shape: As for `tv`.
        positive: As for `tv`.

    Raises:
        TypeError: If `A` is not a matrix or an operator.
        ValueError: If `shape` does not fit `A`.
    """

    def __init__(
        self, A: object, *, shape: int | Sequence[int] | None = None, positive: bool = False
    ) -> None:
        self._cache = DriverCache(_make_tv_driver(A, shape, positive), A, None, shape)

    def __call__(
        self,
        y: ArrayT,
        lam: float | Array | None = None,
        tol: float = 1e-3,
        max_iter: int | None = None,
        *,
        x0: Array | None = None,
        callback: Callback | None = None,
        progress: bool = True,
    ) -> Result[ArrayT]:
        """Recover signals, as `tv` does.

        Args:
            y: Measurements `[..., m]`.
            lam: As for `tv`.
            tol: As for `tv`.
            max_iter: As for `tv`.
            x0: As for `tv`.
            callback: As for `tv`.
            progress: As for `tv`.

        Returns:
            A `Result` with `x` `[..., *shape]`.

        Raises:
            TypeError: As for `tv`.
            ValueError: As for `tv`.
        """
        settings = Settings(tol, max_iter, callback=callback, progress=progress)
        return self._cache.get_driver(y).solve(y, lam, None, x0, settings)


def _make_tv_driver(A: object, shape: int | Sequence[int] | None, positive: bool) -> Driver:
    penalty = TotalVariation() + NonNegative() if positive else TotalVariation()
    return Driver("tv", System(A, None, shape), penalty, _VARIATION_ALGORITHMS)
