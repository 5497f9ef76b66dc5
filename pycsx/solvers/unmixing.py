"""Spectral unmixing: the non-negative LASSO on a library of nearly parallel spectra."""

import math

import numpy.typing as npt
import torch

from pycsx._core.arguments import Array, ArrayT, as_floating, as_tensor
from pycsx.sensing import Operator, as_operator
from pycsx.solvers._lasso import make_lasso_driver
from pycsx.solvers.driver import Settings
from pycsx.solvers.result import Callback, Result

# lam divided by the noise level and a spectrum's norm. It is a compromise over mixtures of 2 to 8
# spectra from USGS libraries of 12 to 498, at 20 to 50 dB: the best value grows with the noise.
_LAM_FACTOR = 0.008
_MIN_MEAN_COSINE = 0.9  # between a library's spectra and their mean; random 0/1 columns have 0.71


def unmix(
    library: object,
    y: ArrayT,
    *,
    tol: float = 1e-4,
    max_iter: int | None = None,
    weights: npt.ArrayLike | None = None,
    x0: Array | None = None,
    refit: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result[ArrayT]:
    """Estimate the non-negative abundances of a library's spectra in each pixel.

    This is `lasso(library, y, positive=True)` with a faster selection of each pixel's lam, from
    the residual of non-negative least squares.

    Args:
        library: The spectra `[bands, materials]`.
        y: The pixels `[..., bands]`, as a tensor or a NumPy array.
        tol: As for `lasso`.
        max_iter: As for `lasso`.
        weights: As for `lasso`.
        x0: As for `lasso`. Default: the non-negative least-squares solution.
        refit: As for `lasso`.
        callback: As for `lasso`.
        progress: As for `lasso`.

    Returns:
        A `Result` with the abundances `x` `[..., materials]`.

    Raises:
        TypeError: If `library` is not a real, dense matrix.
        ValueError: As for `lasso`.
    """
    A, spectra = as_operator(library), as_floating(as_tensor(y, "y")).detach()
    if (matrix := A.get_matrix()) is None:
        raise TypeError(f"library must be an array, got {type(library).__name__}")
    driver = make_lasso_driver(A, None, None, positive=True, groups=None)
    driver.expected_signal_count = math.inf
    (band_count, material_count), trial = A.shape, Settings(warn=False, progress=progress)
    with torch.no_grad():
        x = driver.solve(spectra, 0.0, None, None, trial).x
        residual_df = band_count - x.count_nonzero(dim=-1)
        noise = torch.linalg.vector_norm(spectra - A(x), dim=-1) / residual_df.clamp_min(1).sqrt()
        rms_norm = torch.linalg.vector_norm(matrix, dtype=torch.float64) / material_count**0.5
        lam = (_LAM_FACTOR * noise * rms_norm.to(noise)).nan_to_num(0, 0).detach()
        # With few bands the fit absorbs the noise too, and only the whole path separates them.
        if (is_saturated := (2 * residual_df < band_count) & noise.isfinite()).any():
            lam[is_saturated] = driver.solve(spectra[is_saturated], None, None, None, trial).lam
    settings = Settings(tol, max_iter, refit, callback=callback, progress=progress)
    return driver.solve(y, lam, weights, x.nan_to_num(0) if x0 is None else x0, settings)


def is_spectral_library(A: Operator) -> bool:
    """Return whether `A` is a real matrix whose columns are nearly parallel, as spectra are."""
    if (matrix := A.get_matrix()) is None or A.is_complex:
        return False
    return bool(torch.nn.functional.normalize(matrix, dim=0).mean(dim=1).norm() > _MIN_MEAN_COSINE)
