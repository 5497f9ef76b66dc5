"""The LASSO's public interface."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx._core.arguments import Array, ArrayT, NumPyArray, validate_integer
from pycsx._core.linalg import check_non_negative
from pycsx._core.precision import use_full_precision
from pycsx.ops import backend
from pycsx.ops.library import can_skip_dispatch
from pycsx.penalties import SparsityNorm
from pycsx.sensing import Operator
from pycsx.solvers import derivatives
from pycsx.solvers.algorithms import (
    BlockDescent,
    CirculantSplitting,
    CoordinateDescent,
    DouglasRachford,
    Fista,
    MixedPrecision,
    SparseDescent,
)
from pycsx.solvers.array_lasso import (
    MIN_GEMM_BATCH_SIZE,
    ArrayLasso,
    ArraySolution,
    is_plain_matrix,
)
from pycsx.solvers.driver import Driver, Settings
from pycsx.solvers.driver_cache import DriverCache
from pycsx.solvers.lam_selection import compute_max_lam, compute_unpenalized_residual
from pycsx.solvers.result import Callback, Result, warn_not_converged
from pycsx.solvers.system import System

_ALGORITHMS = (
    SparseDescent,
    MixedPrecision,
    CoordinateDescent,
    BlockDescent,
    DouglasRachford,
    CirculantSplitting,
    Fista,
)
_MAX_ARRAY_SIGNALS = 64  # larger batches need the driver's chunks and progress bar


def make_lasso_driver(
    A: object,
    basis: str | Operator | None,
    shape: int | Sequence[int] | None,
    positive: bool,
    groups: npt.ArrayLike | None,
    joint: bool = False,
    l2: float = 0.0,
) -> Driver:
    """Return the driver of the LASSO with the structure that these arguments of `lasso` give."""
    if positive and basis is not None:
        raise ValueError("positive=True needs basis=None: it would constrain the coefficients")
    if not 0 <= l2 < math.inf:
        raise ValueError(f"l2 must be finite and not negative, got {l2}")
    system, norm = System(A, basis, shape), SparsityNorm(groups, positive=positive)
    norm.check_shape(system.sensing.signal_shape)
    return Driver("lasso", system, norm, _ALGORITHMS, norm, bool(joint), l2=float(l2))


def lasso(
    A: object,
    y: ArrayT,
    lam: float | Array | None = None,
    tol: float = 1e-4,
    max_iter: int | None = None,
    weights: npt.ArrayLike | None = None,
    positive: bool = False,
    x0: Array | None = None,
    *,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
    groups: npt.ArrayLike | None = None,
    joint: bool = False,
    refit: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
    sigma: float | None = None,
    l2: float = 0.0,
) -> Result[ArrayT]:
    """Minimize `0.5 * |y - A x|^2 + lam * sum(weights * |x|)` for each signal in `y`.

    `x` is differentiable in `y`, `A`, `lam` and `weights`, up to third order, in reverse and
    forward mode and under `torch.func`. A `lam` that the solver selects counts as a constant.

    Args:
        A: A matrix `[m, N]`, a `pycsx.sensing` operator, or a SciPy or PyLops operator.
        y: Measurements `[..., m]`, real or complex, as a tensor, a NumPy array or a Dask array.
        lam: A number, one for each signal, or None to select each signal's from its data.
        tol: A signal stops once its duality gap is at most `tol` times its objective.
        max_iter: The iteration limit for each signal. Default: the algorithm's.
        weights: `[*shape]` or `[..., *shape]`. A weight of 0 leaves a coefficient unpenalized.
        positive: Whether to constrain `x` to be non-negative.
        x0: A starting point, `[*shape]` or `[..., *shape]`. It has no effect if `lam` is None.
        basis: "dct", a wavelet name or an orthonormal operator. The penalty then applies to the
            coefficients of `x` in that basis.
        shape: The shape of a signal, if `A` is a matrix and signals have several axes.
        groups: A label for each coefficient. The penalty then sums the groups' Euclidean norms.
        joint: Whether `y` is `[..., channels, m]`, with each group spanning all channels.
        refit: Whether to finish with least squares on the support.
        callback: Called with an `Iterate` at each check of the gap; by the native kernel, after
            each chunk of signals.
        progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.
        sigma: The noise's standard deviation, in place of `lam`. Each signal gets the lam at which
            `|y - A x| = sigma * sqrt(m)`, and its gap also bounds that equation's relative error.
        l2: Adds `0.5 * l2 * |x|^2`, which gives the elastic net. With `lam=None`, lam is selected
            for `l2=0`.

    Returns:
        A `Result` with `x` `[..., *shape]`.

    Raises:
        TypeError: If an array is not numeric, or `positive` is set for complex signals.
        ValueError: If the shapes do not match, `A` is not finite, or an option is out of range.

    >>> lasso(torch.eye(2), torch.tensor([3.0, 0.5]), lam=1.0).x.round(decimals=3)
    tensor([2., 0.])
    """
    is_plain = max_iter is weights is x0 is basis is shape is groups is callback is None
    is_plain = is_plain and not (joint or refit) and 0 <= l2 < math.inf
    if is_plain and (result := _solve_arrays(A, y, lam, tol, positive, sigma, l2)):
        return result
    settings = Settings(tol, max_iter, refit, True, callback, progress, sigma)
    driver = make_lasso_driver(A, basis, shape, positive, groups, joint, l2)
    return driver.solve(y, lam, weights, x0, settings)


def _solve_arrays(
    A: Any,
    y: Any,
    lam: Any,
    tol: float,
    positive: bool,
    sigma: float | None = None,
    l2: float = 0.0,
    is_path: bool = False,
) -> Result[Any] | None:
    """Solve a small batch by `ArrayLasso`, or return None if the call needs the driver."""
    matrix = _as_plain_array(A) if backend.cpu.has_cpu_kernels else None
    if matrix is None or not is_plain_matrix(matrix) or (values := _as_plain_array(y)) is None:
        return None
    if values.size > _MAX_ARRAY_SIGNALS * len(matrix):
        return None
    if not (lam is None or isinstance(lam, int | float)):
        lam = _as_plain_array(lam)
        if lam is None or lam.ndim != values.ndim - 1 + is_path:
            return None
    solver = ArrayLasso(matrix, positive, l2=l2, kernels=backend.cpu.kernels)
    return _convert_solution(solver(values, lam, tol, sigma=sigma), values is not y)


def _as_plain_array(values: Any, sources: Sequence[Tensor] = ()) -> NumPyArray | None:
    """Return `values` as an array, if neither it nor the `sources` need a derivative."""
    if derivatives.is_transform_active():
        return None
    if type(values) is not Tensor:
        return values if type(values) is np.ndarray else None
    is_real = values.dtype in (torch.float32, torch.float64) and not values.is_neg()
    is_plain = is_real and values.is_cpu and values.layout is torch.strided
    if not (is_plain and can_skip_dispatch(values, *sources)):
        return None
    return (values.detach() if values.requires_grad else values).numpy()


def _convert_solution(solution: ArraySolution | None, returns_tensors: bool) -> Result[Any] | None:
    if solution is None:
        return None
    x, gap, iterations, lams, _ = solution
    converged = np.empty(gap.shape, bool)  # faster than np.ones or a comparison
    converged.fill(True)
    outputs: Any = x, converged, gap, iterations, lams
    if returns_tensors:
        outputs = tuple(map(torch.from_numpy, outputs))
    return Result(outputs[0], outputs[1], outputs[2], outputs[3], outputs[4], outputs[0])


def lasso_path(
    A: object,
    y: ArrayT,
    lams: npt.ArrayLike | None = None,
    count: int = 20,
    depth: float = 1e-3,
    *,
    tol: float = 1e-4,
    max_iter: int | None = None,
    weights: npt.ArrayLike | None = None,
    positive: bool = False,
    x0: Array | None = None,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
    groups: npt.ArrayLike | None = None,
    joint: bool = False,
    refit: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Solve the LASSO at a sequence of lams, starting each solve from the previous solution.

    Args:
        A: A matrix `[m, N]`, a `pycsx.sensing` operator, or a SciPy or PyLops operator.
        y: Measurements `[..., m]`, as a tensor or a NumPy array.
        lams: `[count]`, or `[count, ...]` with a value for each signal. Default: a geometric
            sequence that starts at the smallest lam for which a signal's solution is zero.
        count: The length of the default sequence.
        depth: The ratio of its last value to its first.
        tol: As for `lasso`.
        max_iter: As for `lasso`.
        weights: As for `lasso`.
        positive: As for `lasso`.
        x0: The starting point of the first solve.
        basis: As for `lasso`.
        shape: As for `lasso`.
        groups: As for `lasso`.
        joint: As for `lasso`.
        refit: As for `lasso`.
        callback: As for `lasso`.
        progress: As for `lasso`.

    Returns:
        A `Result` whose arrays have a first axis that indexes the lams.

    Raises:
        TypeError: As for `lasso`.
        ValueError: As for `lasso`, or if `lams` is empty or `depth` is not in (0, 1].
    """
    driver = make_lasso_driver(A, basis, shape, positive, groups, joint)
    if lams is None:
        if not 0 < depth <= 1:
            raise ValueError(f"depth must be above 0 and at most 1, got {depth}")
        max_lam = _compute_max_lam(driver, y, weights)
        ratios = np.geomspace(1, depth, validate_integer(count, "count"))
        lams = max_lam * torch.from_numpy(ratios).to(max_lam).view(-1, *[1] * max_lam.dim())
    array: Any = lams if isinstance(lams, Tensor) else np.asanyarray(lams)
    if not array.ndim or not len(array):
        raise ValueError(f"lams must have one or more values, got shape {tuple(array.shape)}")
    is_plain = max_iter is weights is x0 is basis is shape is groups is callback is None
    is_plain = is_plain and not (joint or refit)
    if is_plain and (path := _solve_arrays(A, y, array, tol, positive, is_path=True)):
        return path
    sequence = list(array)
    settings = Settings(tol, max_iter, refit, False, callback, progress)
    if (path := driver.solve_path(y, sequence, weights, x0, settings)) is None:
        results, driver.expected_signal_count = [], math.inf
        for lam in sequence:
            results.append(driver.solve(y, lam, weights, x0, settings))
            x0 = results[-1].x
        stack: Any = np.stack if isinstance(y, np.ndarray) else torch.stack
        path = Result(
            *(stack([getattr(each, name) for each in results]) for name in Result.__slots__)
        )
    if not path.converged.all():
        causes = {"stopped above tol, counting each lam": torch.tensor(True)}
        warn_not_converged("lasso_path", torch.as_tensor(path.gap).cpu(), tol, causes)
    return path


@use_full_precision
@torch.no_grad()
def _compute_max_lam(driver: Driver, y: object, weights: object) -> Tensor:
    """Return, for each signal, the smallest lam at which all penalized coefficients are zero."""
    batch, layout = driver.make_batch(y, None, weights, None)
    problem = driver.make_problem(batch.y, layout.channel_count)
    assert problem.lasso_norm is not None
    if batch.weights is not None:
        check_non_negative(batch.weights, "weights")
    residual = compute_unpenalized_residual(problem.operator, batch.y, batch.weights)
    max_lam = compute_max_lam(
        problem.operator.apply_adjoint(residual), problem.lasso_norm, batch.weights
    )
    return max_lam.detach().nan_to_num(0, 0).view(layout.batch_shape)


class Lasso:
    """A LASSO solver that keeps the work that depends only on `A`, for a stream of small batches.

    Each call solves for the current `A`. It compares `A` and `basis` with a copy, and repeats the
    preparation if they have changed in any way, so `A` can be a parameter that is being trained.

    Args:
        A: A matrix `[m, N]`, a `pycsx.sensing` operator, or a SciPy or PyLops operator.
        basis: As for `lasso`.
        shape: As for `lasso`.
        positive: As for `lasso`.
        groups: As for `lasso`.
        joint: As for `lasso`.
        l2: As for `lasso`.

    Raises:
        TypeError: If `A` is not a matrix or an operator.
        ValueError: If `basis`, `shape` or `groups` does not fit `A`.

    >>> solver = Lasso(torch.eye(2))
    >>> solver(torch.tensor([3.0, 0.5]), lam=1.0).x.round(decimals=3)
    tensor([2., 0.])
    """

    def __init__(
        self,
        A: object,
        basis: str | Operator | None = None,
        shape: int | Sequence[int] | None = None,
        positive: bool = False,
        groups: npt.ArrayLike | None = None,
        joint: bool = False,
        *,
        l2: float = 0.0,
    ) -> None:
        driver = make_lasso_driver(A, basis, shape, positive, groups, joint, l2)
        self._cache = DriverCache(driver, A, basis, shape)
        self._max_small_batch_values = MIN_GEMM_BATCH_SIZE * driver.system.operator.shape[0]

    def solve(
        self,
        y: ArrayT,
        lam: float | Array | None = None,
        tol: float = 1e-4,
        max_iter: int | None = None,
        weights: npt.ArrayLike | None = None,
        x0: Array | None = None,
        refit: bool = False,
        warn: bool = True,
        *,
        callback: Callback | None = None,
        progress: bool = True,
        sigma: float | None = None,
    ) -> Result[ArrayT]:
        """Solve for each signal in `y`. Calling the solver does the same.

        Args:
            y: Measurements `[..., m]`, as a tensor, a NumPy array or a Dask array.
            lam: As for `lasso`.
            tol: As for `lasso`.
            max_iter: As for `lasso`.
            weights: As for `lasso`.
            x0: As for `lasso`.
            refit: As for `lasso`.
            warn: Whether to emit a `ConvergenceWarning` if a signal does not converge.
            callback: As for `lasso`.
            progress: As for `lasso`.
            sigma: As for `lasso`.

        Returns:
            A `Result` with `x` `[..., *shape]`.

        Raises:
            TypeError: As for `lasso`.
            ValueError: As for `lasso`.
        """
        is_plain = max_iter is weights is x0 is callback is None and not refit
        if is_plain and (result := self._solve_small_batch(y, lam, tol, sigma)):
            return result
        settings = Settings(tol, max_iter, refit, warn, callback, progress, sigma)
        return self._cache.get_driver(y).solve(y, lam, weights, x0, settings)

    __call__ = solve

    def _solve_small_batch(
        self, y: Any, lam: Any, tol: float, sigma: float | None
    ) -> Result[Any] | None:
        """Pass a few CPU signals to the driver's kernel as NumPy arrays, or return None."""
        sources = self._cache.get_source_tensors() if type(y) is Tensor else ()
        values = _as_plain_array(y, sources)
        if values is None or values.size >= self._max_small_batch_values:
            return None
        if not (lam is None or isinstance(lam, int | float)):
            return None
        kernel, correlations = self._get_current_kernel(values)
        if kernel is None:
            return None
        solution = kernel(values, lam, tol, sigma=sigma, correlations=correlations)
        result = _convert_solution(solution, values is not y)
        if result and (basis := self._cache.driver.system.basis) is not None:
            result.x = basis(result.coefficients)
        return result

    def _get_current_kernel(self, y: NumPyArray) -> tuple[ArrayLasso | None, NumPyArray | None]:
        """Return the kernel for the current A if it takes `y`, and A'y if that is at hand."""
        kernels = self._cache.kernels
        # Computing A'y reads all of A anyway, so a checksum in that pass replaces the comparison.
        if (kernel := kernels.get(y.dtype)) and kernel.accepts_measurements(y):
            address = self._cache.get_matrix_address(y.dtype)
            if address and (correlations := kernel.correlate_if_unchanged(address, y)) is not None:
                return kernel, correlations
        self._cache.get_driver(y)
        if y.dtype not in kernels:
            kernels[y.dtype] = self._prepare_kernel(y.dtype)
        kernel = kernels[y.dtype]
        return kernel if kernel and kernel.accepts_measurements(y) else None, None

    @use_full_precision
    @torch.no_grad()
    def _prepare_kernel(self, dtype: np.dtype[Any]) -> ArrayLasso | None:
        driver, system = self._cache.driver, self._cache.driver.system
        is_flat = not (driver.joint or driver.l2) and len(system.sensing.signal_shape) == 1
        is_flat &= len(system.sensing.output_shape) == 1
        is_real = dtype in (np.float32, np.float64) and not system.operator.is_complex
        if not (is_flat and is_real and all(t.is_cpu for t in system.get_tensors())):
            return None
        y = system.convert_measurements(np.empty((0, system.operator.shape[0]), dtype))
        algorithm = driver.get_algorithm(y)
        if not (isinstance(algorithm, CoordinateDescent) and backend.supports_cpu_kernels(y)):
            return None
        algorithm.reserve_signals(math.inf)
        if (gram := algorithm.factors.gram) is None:
            return None
        matrix, positive = algorithm.columns.numpy().T, driver.penalty.requires_real
        return ArrayLasso(matrix, positive, gram=gram.numpy(), kernels=backend.cpu.kernels)
