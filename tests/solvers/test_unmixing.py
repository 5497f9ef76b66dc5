import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from pycsx import ConvergenceWarning, lasso, unmix

RNG = np.random.default_rng(0)
LIBRARY = 1 + 0.02 * RNG.standard_normal((80, 120)).cumsum(axis=0)
ABUNDANCES = np.zeros((40, 120))
np.put_along_axis(ABUNDANCES, RNG.integers(120, size=(40, 3)), RNG.dirichlet([1] * 3, 40), axis=1)
SPECTRA = ABUNDANCES @ LIBRARY.T + 0.01 * RNG.standard_normal((40, 80))


def test_exact_without_noise_and_more_accurate_than_nnls_with_noise():
    assert_allclose(unmix(LIBRARY, ABUNDANCES @ LIBRARY.T).x, ABUNDANCES, atol=1e-6)
    nnls = np.array([scipy.optimize.nnls(LIBRARY, y)[0] for y in SPECTRA])
    assert np.linalg.norm(unmix(LIBRARY, SPECTRA).x - ABUNDANCES) < np.linalg.norm(
        nnls - ABUNDANCES
    )


def test_result_is_independent_of_scale_and_other_pixels():
    cube = SPECTRA.reshape(5, 8, 80) * 1e4
    cube[0, 0, 3] = np.nan
    with pytest.warns(ConvergenceWarning, match="1 of 40"):
        x = unmix(LIBRARY * 100, cube).x
    assert np.isnan(x[0, 0]).all()
    assert_allclose(x[2, 1] / 100, unmix(LIBRARY, SPECTRA[17]).x, atol=1e-6)


def test_with_few_bands_lam_is_selected_as_by_lasso():
    A, y = LIBRARY[::16], SPECTRA[:, ::16]
    same = np.isclose(unmix(A, y).lam, lasso(A, y, positive=True).lam, rtol=1e-3, atol=0)
    assert same.mean() > 0.9
