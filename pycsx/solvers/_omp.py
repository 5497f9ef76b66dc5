"""The public interface of orthogonal matching pursuit."""

import functools
from collections.abc import Sequence

from pycsx._core.arguments import ArrayT
from pycsx.penalties import L1
from pycsx.sensing import Operator
from pycsx.solvers.algorithms.matching_pursuit import MatchingPursuit
from pycsx.solvers.driver import Driver, Settings
from pycsx.solvers.result import Callback, Result
from pycsx.solvers.system import System


def omp(
    A: object,
    y: ArrayT,
    nonzero_count: int | None = None,
    sigma: float | None = None,
    max_iter: int | None = None,
    *,
    basis: str | Operator | None = None,
    shape: int | Sequence[int] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Recover very sparse signals by orthogonal matching pursuit.

    Each step adds the column of `A` with the largest correlation with the residual, relative to its
    norm, and refits all selected coefficients by least squares. A signal stops at `nonzero_count`
    or `sigma`, whichever comes first. With neither, it keeps the steps that reduce the residual
    more than the best of N columns would on noise. The result is not differentiable.

    Args:
        A: A matrix `[m, N]`, a `pycsx.sensing` operator, or a SciPy or PyLops operator.
        y: Measurements `[..., m]`, real or complex, as a tensor, a NumPy array or a Dask array.
        nonzero_count: The largest number of non-zero coefficients.
        sigma: The noise's standard deviation. A signal stops once `|y - A x| <= sigma * sqrt(m)`.
        max_iter: The limit on the steps, which bounds time and memory. Default: 4,096.
        basis: "dct", a wavelet name or an orthonormal operator in which the signals are sparse.
        shape: The shape of a signal, if `A` is a matrix and signals have several axes.
        callback: Called with an `Iterate` after each chunk of signals.
        progress: Whether a solve of more than 2 seconds shows a progress bar on a terminal.

    Returns:
        A `Result` with `x` `[..., *shape]`. `iterations` counts the non-zeros, `lam` is NaN, and
        `gap` is 0, or 1 for a signal that `max_iter` stopped.

    Raises:
        TypeError: If `A` or `y` is not numeric, or `nonzero_count` is not an integer.
        ValueError: If the shapes do not match, `A` is not finite, or an option is out of range.

    >>> import torch
    >>> omp(torch.eye(3), torch.tensor([3.0, 0.5, -2.0]), nonzero_count=2).x.round()
    tensor([ 3.,  0., -2.])
    """
    algorithm = functools.partial(MatchingPursuit, nonzero_count, sigma)
    driver = Driver("omp", System(A, basis, shape), L1(), [algorithm], has_lam=False)
    settings = Settings(None, max_iter, callback=callback, progress=progress)
    return driver.solve(y, None, None, None, settings)
