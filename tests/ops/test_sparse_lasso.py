import numpy as np
import pytest
import scipy.sparse
import torch

import pycsx
from pycsx.ops.sparse_lasso import SparseLassoKernel, has_sparse_lasso

RNG = np.random.default_rng(0)
A = scipy.sparse.random_array((60, 400), density=0.05, format="csc", rng=RNG)
Y = RNG.normal(size=(3, 60))


@pytest.fixture
def solve(device):
    if not has_sparse_lasso(torch.empty(0, device=device)):
        pytest.skip("a CPU kernel")

    def run(matrix, y, lam, weights=None, x0=None, positive=False, direction=None, max_iter=10**5):
        y, weights, x0, direction = (
            None if array is None else torch.tensor(array) for array in (y, weights, x0, direction)
        )
        lams = y.new_full((len(y),), lam)
        outputs = SparseLassoKernel(matrix, direction)(
            y, lams, weights, x0, positive, 1e-12, max_iter
        )
        return [tensor.numpy() for tensor in outputs]

    return run


def assert_optimal(dense, y, x, thresholds, positive=False):
    z = x + (y - x @ dense.T) @ dense
    expected = z - np.clip(z, -np.inf if positive else -thresholds, thresholds)
    np.testing.assert_allclose(x, expected, atol=1e-6)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("lam", [1.0, 0.01])
def test_solution_meets_the_optimality_condition(solve, lam, positive):
    weights = RNG.random((3, 400)) * (np.arange(400) > 3)
    x, gap, _ = solve(A, Y, lam, weights, RNG.normal(size=(3, 400)), positive)
    assert_optimal(A.toarray(), Y, x, lam * weights, positive)
    assert (gap < 1e-9).all()


def test_intercept_direction_centers_the_columns(solve):
    matrix = scipy.sparse.hstack([A, np.ones((60, 1))])
    x = solve(matrix, Y + 100, 0.1, direction=np.full(60, 60**-0.5))[0]
    dense = matrix.toarray()
    assert_optimal(dense - dense.mean(axis=0), Y - Y.mean(axis=1, keepdims=True), x, 0.1)
    assert not x[:, -1].any()


def test_duplicate_unsorted_and_64_bit_indices_give_the_dense_answer(solve):
    indices, starts = np.array([2, 0, 2, 1], np.int64), np.array([0, 3, 3, 4], np.int64)
    matrix = scipy.sparse.csc_array(([1.0, 2, 3, 4], indices, starts), shape=(3, 3))
    y = np.array([[1.0, 2, 3]])
    assert_optimal(matrix.toarray(), y, solve(matrix, y, 0.1)[0], 0.1)
    assert matrix.indices.tolist() == [2, 0, 2, 1]


def test_gap_bounds_the_suboptimality_of_an_early_stop(solve):
    def compute_objectives(x):
        return np.square(Y - x @ A.T).sum(axis=1) / 2 + 0.01 * abs(x).sum(axis=1)

    x, gap, iterations = solve(A, Y, 0.01, max_iter=20)
    excess = 1 - compute_objectives(solve(A, Y, 0.01)[0]) / compute_objectives(x)
    assert (iterations == 20).all() and (excess > 0).all() and (excess <= gap).all()


def test_nan_stays_in_its_signal(solve):
    y = Y.copy()
    y[1, 5] = np.nan
    x, gap, _ = solve(A, y, 0.1)
    assert np.isnan(x[1]).all() and np.isnan(gap[1])
    np.testing.assert_array_equal(x[::2], solve(A, Y[::2], 0.1)[0])


def test_out_of_range_index_is_refused():
    matrix = A.copy()
    matrix.indices[0] = 60
    with pytest.raises(ValueError, match="indices must be < 60"):
        SparseLassoKernel(matrix)


@pytest.mark.parametrize("options", [{"lam": 0.1, "refit": True}, {"lam": 0.0}, {"sigma": 0.9}, {}])
@pytest.mark.parametrize("layout", ["csr", "coo", "lil"])
def test_lasso_gives_the_dense_matrix_answer(layout, options):
    matrix = A[:, :40]
    actual, expected = (
        pycsx.lasso(each, Y, tol=1e-10, **options)
        for each in (matrix.asformat(layout), matrix.toarray())
    )
    assert actual.converged.all()
    np.testing.assert_allclose(actual.x @ matrix.T, expected.x @ matrix.T, atol=1e-3)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_automatic_lam_on_a_large_matrix_is_as_accurate_as_on_the_dense_one(noise):
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array(
        (600, 4000), density=0.05, rng=rng, data_sampler=rng.standard_normal
    )
    x = rng.normal(size=(4, 4000)) * (rng.random((4, 4000)) < 0.015)
    y = x @ matrix.T + noise * rng.normal(size=(4, 600))
    actual, expected = (
        np.linalg.norm(pycsx.lasso(each, y).x - x) / np.linalg.norm(x)
        for each in (matrix, matrix.toarray())
    )
    assert actual < 1.12 * expected + 1e-4  # within 1 dB
