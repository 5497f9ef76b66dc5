import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.linear_model import orthogonal_mp

import pycsx
from pycsx import sensing
from tests.helpers import compute_error, compute_nmse_db, make_sparse_signals


def test_columns_of_any_norm_match_scikit_learn(device):
    rng = np.random.default_rng(0)
    A, y = rng.normal(size=(20, 50)) * np.geomspace(1e-3, 1e3, 50), rng.normal(size=(4, 20))
    norms = np.linalg.norm(A, axis=0)
    expected = orthogonal_mp(A / norms, y.T, n_nonzero_coefs=6).T / norms
    result = pycsx.omp(torch.tensor(A, device=device), torch.tensor(y, device=device), 6)
    np.testing.assert_allclose(result.x.cpu(), expected, rtol=1e-9)
    assert result.iterations.tolist() == [6] * 4 and result.converged.all()


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("sigma", [None, 0.01])
def test_stopping_rules_come_close_to_least_squares_on_the_true_support(is_complex, sigma):
    A, x = (
        sensing.Gaussian(100, 200, complex=is_complex),
        make_sparse_signals(60, 200, is_complex, 0.05),
    )
    y = A(x) + 0.01 * torch.randn(60, 100, dtype=x.dtype)
    oracle = torch.stack(
        [(A.matrix * (row != 0)).pinverse(1e-4) @ b for row, b in zip(x, y, strict=True)]
    )
    assert compute_nmse_db(pycsx.omp(A, y, sigma=sigma).x, x) < compute_nmse_db(oracle, x) + 3


@pytest.mark.parametrize(
    "make_operator",
    [
        lambda: sensing.Hadamard(sensing.random_mask(4096, 600)),
        lambda: sensing.Fourier(sensing.random_mask(4096, 600), real=True),
        lambda: sensing.Fourier(sensing.random_mask(64, 30), real=True),
        lambda: scipy.sparse.random_array((600, 4096), density=0.05, rng=0),
    ],
)
def test_operators_recover_noiseless_signals(make_operator):
    A = sensing.as_operator(make_operator())
    x = make_sparse_signals(2, A.shape[1], density=4 / A.shape[1]).double()
    assert compute_error(pycsx.omp(A, A(x)).x, x) < 1e-9


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_bad_signals_do_not_affect_the_others(scale):
    A, x = torch.randn(30, 60), make_sparse_signals(4, 60, density=0.05) * scale
    x[2] = 0
    y = x @ A.T
    y[1, 0] = torch.inf
    with pytest.warns(pycsx.ConvergenceWarning, match="1 had NaN or infinity"):
        result = pycsx.omp(A, y)
    assert result.x[1].isnan().all() and result.converged.tolist() == [True, False, True, True]
    assert compute_error(result.x[[0, 2, 3]].double(), x[[0, 2, 3]].double()) < 1e-5


def test_max_iter_is_reported():
    with pytest.warns(pycsx.ConvergenceWarning, match="max_iter=2"):
        assert not pycsx.omp(torch.eye(4), torch.ones(4), sigma=0, max_iter=2).converged


@pytest.mark.parametrize(
    ("A", "options", "message"),
    [
        (torch.eye(3), {"nonzero_count": 4}, r"at most 3 for A of shape \(3, 3\), got 4"),
        (torch.eye(3), {"sigma": -1}, "sigma must be finite and not negative, got -1"),
        (torch.eye(3) / 0, {}, "A must be finite"),
        (torch.eye(4), {}, r"y must have shape \(..., 4\)"),
    ],
)
def test_bad_arguments_are_named(A, options, message):
    with pytest.raises(ValueError, match=message):
        pycsx.omp(A, torch.ones(3), **options)
