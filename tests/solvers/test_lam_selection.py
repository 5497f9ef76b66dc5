import numpy as np
import pytest
import pywt.data
import scipy.optimize
import torch

import pycsx
from pycsx import sensing
from tests.helpers import compute_row_errors, make_sparse_signals, measure_with_noise
from tests.solvers.certificate import compute_relative_gap, make_problem


def compute_loss_db(A, x, snr_db, **options):
    """Return the mean excess error of lam=None over each signal's best lam."""
    y = measure_with_noise(A, x, snr_db)
    selected = pycsx.lasso(A, y, tol=1e-2, **options)
    lams = selected.lam * torch.logspace(1, -1, 11)[:, None]
    path = pycsx.lasso_path(A, y, lams, tol=1e-2, **options)
    best = torch.stack([compute_row_errors(step, x) for step in path.x]).amin(dim=0)
    return 20 * (compute_row_errors(selected.x, x) / best).log10().mean()


@pytest.mark.parametrize("snr_db", [10, 40])
@pytest.mark.parametrize("kind", ["gaussian", "binary", "complex"])
def test_within_a_decibel_on_sparse_signals(kind, snr_db):
    A = sensing.Gaussian(128, 256, complex=kind == "complex").matrix
    A = (A > 0).float() if kind == "binary" else A
    assert compute_loss_db(A, make_sparse_signals(30, 256, kind == "complex", 0.06), snr_db) < 1


@pytest.mark.parametrize("snr_db", [15, 40])
def test_within_a_decibel_on_photographs_with_a_variable_density_mask(snr_db):
    photos = np.stack([pywt.data.camera(), pywt.data.ascent(), pywt.data.aero()])
    x = torch.tensor(photos).float().view(3, 64, 8, 64, 8).mean(dim=(2, 4))
    f = np.fft.fftfreq(64)
    mask = sensing.random_mask((64, 64), 1400, density=1 / (f[:, None] ** 2 + f**2 + 1e-3))
    assert compute_loss_db(sensing.Fourier(mask), x, snr_db, basis="db2") < 1


@pytest.mark.parametrize(("nonzero_count", "min_rate", "max_rate"), [(62, 0.95, 1), (92, 0, 0.05)])
def test_noiseless_recovery_follows_donoho_tanner(nonzero_count, min_rate, max_rate):
    """With half as many measurements as unknowns, the curve lies at 0.3857 m = 77 non-zeros."""
    A, x, y = make_problem(200, 400, nonzero_count, 20, noise=0)
    errors = np.linalg.norm(pycsx.lasso(A, y).x - x, axis=1) / np.linalg.norm(x, axis=1)
    assert min_rate <= np.mean(errors < 1e-4) <= max_rate


def test_exact_fit_of_a_tall_matrix():
    A = np.random.default_rng(0).normal(size=(30, 5))
    np.testing.assert_allclose(pycsx.lasso(A, 2 * A[:, 0]).x, [2, 0, 0, 0, 0], atol=1e-5)


def test_low_noise_is_not_classified_as_noiseless():
    A = (torch.rand(250, 500) < 0.5).float()
    result = pycsx.lasso(A, measure_with_noise(A, make_sparse_signals(60, 500, density=0.06), 40))
    assert result.x.count_nonzero(dim=1).max() < 0.9 * 250


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("m", "n", "nonzero_count"),
    [(4, 8, 1), (8, 32, 2), (10, 10, 8), (12, 8, 8), (16, 64, 3), (32, 64, 11)],
)
def test_noiseless_recovery_matches_basis_pursuit_at_small_sizes(m, n, nonzero_count, dtype):
    A, x, _ = make_problem(m, n, nonzero_count, 30, noise=0)
    x += 0.1 * np.sign(x)
    y = x @ A.T
    programs = [scipy.optimize.linprog(np.ones(2 * n), A_eq=np.hstack([A, -A]), b_eq=b) for b in y]
    is_solvable = np.abs([lp.x[:n] - lp.x[n:] for lp in programs] - x).max(axis=1) < 1e-6
    errors = np.abs(pycsx.lasso(A.astype(dtype), y.astype(dtype)).x - x).max(axis=1)
    assert is_solvable.sum() > 10 and errors[is_solvable].max() < 1e-2


def test_noise_at_80_db_is_not_classified_as_noiseless():
    A = sensing.Gaussian(64, 128).matrix
    assert compute_loss_db(A, make_sparse_signals(40, 128, density=0.06), 80) < 1.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("sigma", [0.003, 0.1])
def test_sigma_gives_the_lasso_solution_with_that_residual(sigma, dtype):
    A, _, y = make_problem(30, 60, 5, 4, dtype is np.complex64, noise=sigma)
    A, y, weights = A.astype(dtype), y.astype(dtype), np.linspace(1, 2, 60)
    result = pycsx.lasso(A, y, sigma=sigma, weights=weights)
    assert result.converged.all()
    np.testing.assert_allclose(np.linalg.norm(y - result.x @ A.T, axis=1), sigma * 30**0.5, 2e-3)
    assert compute_relative_gap(A, y, result.x, result.lam[:, None] * weights).max() < 1e-3


def test_sigma_at_its_limits():
    A, x, y = make_problem(30, 60, 3, noise=0)
    y[1], y[2, 0] = 0, np.nan
    with pytest.warns(pycsx.ConvergenceWarning, match="1 of 3 .* 1 had NaN"):
        result = pycsx.Lasso(A)(y, sigma=0)
    assert np.abs(result.x[0] - x[0]).max() < 1e-4 and not result.x[1].any()
    assert np.abs(pycsx.lasso(A, y[0], sigma=10).x).max() < 1e-12
    with pytest.warns(pycsx.ConvergenceWarning, match="cannot be fitted to `sigma`"):
        pycsx.lasso(A[:, :2], y[0], sigma=1e-3)
    with pytest.raises(ValueError, match=r"needs lam=None.*got lam=0\.1"):
        pycsx.lasso(A, y, 0.1, sigma=0.1)
