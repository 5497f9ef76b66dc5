"""The dense kernel's sequences of lams: paths, and the searches for `lam=None` and `sigma`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx.ops.dense_lasso import search_dense_lasso, solve_dense_lasso
from pycsx.solvers import CoordinateDescent
from tests.solvers.certificate import compute_relative_gap, make_problem

pytestmark = pytest.mark.filterwarnings("error")

MATRICES = {
    "plain": lambda A: A,
    "duplicates": lambda A: A[:, np.arange(A.shape[1]) // 2],
    "zeros": lambda A: A * (np.arange(A.shape[1]) % 3 < 2),
    "coherent": lambda A: A.cumsum(axis=1) / 10 + 1,
    "uneven": lambda A: A * np.logspace(-2, 2, A.shape[1]),
    "heavy-tailed": lambda A: A**5 * len(A) ** 2,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_path_and_searches_are_certified(device, dtype):
    A, x, y = (torch.tensor(array).to(dtype) for array in make_problem(20, 40, 3, 2, noise=0.02))
    y[1] = A @ x[1]
    path = pycsx.lasso_path(A.to(device), y.to(device), count=4, depth=0.01)
    by_risk = pycsx.lasso(A.to(device), y.to(device))
    by_residual = pycsx.lasso(A.to(device), y.to(device), sigma=0.02)
    for result in (path, by_residual):
        assert (
            compute_relative_gap(A, y, result.x.cpu(), result.lam.cpu().numpy()[..., None]).max()
            < 1e-3
        )
    assert compute_relative_gap(A, y[0], by_risk.x[0].cpu(), by_risk.lam[0].item()) < 1e-3
    assert (by_risk.x[1].cpu() - x[1]).abs().max() < 1e-4
    np.testing.assert_allclose((y - by_residual.x.cpu() @ A.T).norm(dim=1), 0.02 * 20**0.5, 2e-4)


@given(
    m=st.integers(32, 70),
    n=st.integers(141, 400),
    kind=st.sampled_from(sorted(MATRICES)),
    positive=st.booleans(),
    is_sorted=st.booleans(),
)
def test_screened_path_is_certified_on_all_columns(m, n, kind, positive, is_sorted):
    """Without a Gram matrix, the kernel screens the columns of a wide matrix."""
    A, _, y = make_problem(m, n, 8, 2, noise=0.1, seed=m * n)
    A, rng = MATRICES[kind](A), np.random.default_rng(n)
    weights, ratios = rng.uniform(0.5, 2, (2, n)), np.geomspace(1, 1e-3, 25)
    lams = np.abs(y @ A).max(axis=1) * (ratios if is_sorted else rng.permutation(ratios))[:, None]
    y_, lams_, columns, weights_ = map(torch.tensor, (y, lams, A.T, weights))
    x, gap, _ = solve_dense_lasso(
        y_, lams_, columns, None, None, None, weights_, None, positive, 1e-6, 100_000
    )
    assert gap.max() <= 1e-6 and (x.min() >= 0 or not positive)
    assert compute_relative_gap(A, y, x, lams[..., None] * weights, positive).max() < 1.1e-6


@given(
    m=st.integers(2, 70),
    n=st.integers(1, 200),
    kind=st.sampled_from(sorted(MATRICES)),
    fraction=st.sampled_from([0.02, 0.3, 0.99]),
)
def test_residual_search_reaches_any_feasible_norm(m, n, kind, fraction):
    A, _, y = make_problem(m, n, 5, 3, noise=0.1, seed=m * n)
    A = MATRICES[kind](A)
    minimum = np.linalg.norm(y - y @ np.linalg.pinv(A).T @ A.T, axis=1)
    targets = minimum + fraction * (np.linalg.norm(y, axis=1) - minimum)
    inputs = map(torch.tensor, (y, targets, A.T))
    x, gap, _, lam = search_dense_lasso(*inputs, None, None, None, None, m, False, 1e-6, 100_000)
    assert gap.max() <= 1e-6
    np.testing.assert_allclose(np.linalg.norm(y - x.numpy() @ A.T, axis=1), targets, 1e-6)
    assert compute_relative_gap(A, y, x, lam.numpy()[:, None]).max() < 1e-5


def test_path_equals_separate_solves_through_zero_and_across_chunks(monkeypatch):
    monkeypatch.setattr(CoordinateDescent, "get_chunk_size", lambda self: 4)
    A, _, y = make_problem(30, 12, 4, 6, noise=0.3)
    A, y, lams = A.cumsum(axis=1) + 3, y.reshape(2, 3, 30), [0.3, 0.01, 0.0, 0.05, 5.0]
    path = pycsx.lasso_path(A, y, lams, tol=1e-12)
    assert path.x.flags.c_contiguous and path.lam[:, 1, 2].tolist() == lams
    np.testing.assert_allclose(path.x, [pycsx.lasso(A, y, lam, 1e-12).x for lam in lams], atol=1e-6)


def test_nan_and_zero_signals_do_not_affect_the_others():
    A, _, y = make_problem(40, 200, 4, 3)
    y[0, 0], y[1] = np.nan, 0
    for solve in (
        lambda y: pycsx.lasso(A, y),
        lambda y: pycsx.lasso(A, y, sigma=0.01),
        lambda y: pycsx.lasso_path(A, y, [0.1, 0.05, 0.01]),
    ):
        with pytest.warns(pycsx.ConvergenceWarning):
            x = solve(y).x
        assert np.isnan(x[..., 0, :]).all() and not x[..., 1, :].any()
        np.testing.assert_allclose(x[..., 2, :], solve(y[2]).x, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_prepared_search_is_scale_invariant(scale):
    A, _, y = (array.astype(np.float32) for array in make_problem(64, 128, 6, 1))
    expected, result = pycsx.lasso(A, y[0]), pycsx.Lasso(A)(y[0] * np.float32(scale))
    assert result.lam / scale == pytest.approx(expected.lam, 1e-3)
    np.testing.assert_allclose(result.x / scale, expected.x, atol=1e-4)


def test_search_starts_from_the_fit_of_the_unpenalized_columns():
    A, x, y = make_problem(64, 200, 5, 4)
    weights = np.arange(200) > 0
    result = pycsx.lasso(A, y + 1e4 * A[:, 0], weights=weights * 1.0)
    assert np.abs(result.x - x)[:, weights].max() < 0.1


def test_search_passes_the_initial_plateau_of_equal_amplitudes():
    """The risk of such a signal barely falls until most of its support is found."""
    A, x, _ = make_problem(128, 256, 42, 20)
    x = np.sign(x)
    y = x @ A.T
    is_solvable = np.abs(pycsx.lasso(A, y, 1e-7).x - x).max(axis=1) < 1e-3
    assert is_solvable.sum() > 15 and np.abs(pycsx.lasso(A, y).x - x)[is_solvable].max() < 1e-3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ratio", [0.99, 0.997, 0.9999, 1.001, 3])
def test_sigma_near_the_norm_of_y(ratio, dtype):
    """The gap of x = 0 is then below `tol` for a range of lams."""
    A, _, y = make_problem(32, 64, 2, 40)
    A, y = A.astype(dtype), (y / np.linalg.norm(y, axis=1, keepdims=True)).astype(dtype)
    x = pycsx.lasso(A, y, sigma=ratio / 32**0.5).x
    np.testing.assert_allclose(np.linalg.norm(y - x @ A.T, axis=1), min(ratio, 1), 1e-4)
