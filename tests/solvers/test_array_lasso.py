"""The torch-free LASSO solver, which reads A in place."""

import numpy as np
import pytest
import torch

import pycsx
from pycsx.evaluation.timing import use_threads
from pycsx.ops import backend
from pycsx.solvers.array_lasso import ArrayLasso
from tests.solvers.certificate import compute_objective, compute_relative_gap, make_problem


@pytest.fixture
def kernels(device):
    if not backend.supports_cpu_kernels(torch.empty(0, device=device)):
        pytest.skip("the solver is CPU-only")
    return backend.cpu.kernels


@pytest.mark.parametrize("order", ["C", "F", "strided"])
@pytest.mark.parametrize("seed", range(8))
def test_any_layout_and_batch_reaches_the_reported_gap(kernels, order, seed):
    rng = np.random.default_rng(seed)
    (m, n), batch = rng.integers(2, 70, 2), [1, 1, 2, 13][seed % 4]
    is_centered, positive, l2 = seed % 2 == 1, seed % 3 == 0, 0.3 * (seed % 5 == 1)
    A, _, y = make_problem(m, n, min(m, n) // 4 + 1, batch, seed=seed)
    A, y = (array.astype("f" if seed in (2, 4) else "d") for array in (A + 5 * is_centered, y))
    stored = A.repeat(2, axis=1)[:, ::2] if order == "strided" else np.array(A, order=order)
    solver = ArrayLasso(stored, positive, l2=l2, is_centered=is_centered, kernels=kernels)
    means = A.mean(axis=0) * is_centered
    matrix, padded = np.r_[A - means, l2**0.5 * np.eye(n)], np.pad(y, ((0, 0), (0, n)))
    for _ in range(4):  # later calls copy A, or form its Gram matrix
        solution = solver(y, 0.05)
        assert (compute_relative_gap(matrix, padded, solution.x, 0.05, positive) <= 1e-4).all()
        objective = compute_objective(matrix, padded, solution.x, 0.05)
        np.testing.assert_allclose(solution.objective, objective, rtol=1e-5)
        assert not is_centered or np.allclose(solver.means, means)
    np.testing.assert_array_equal(stored, A)


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_support_is_refined_and_does_not_depend_on_threads(order):
    A, _, y = make_problem(1001, 1051, 250, 1, noise=1e-3)
    solutions = []
    for thread_count in (1, 3):
        with use_threads(thread_count):
            solutions.append(ArrayLasso(np.array(A, order=order))(y, 0.003))
    assert 1e-12 < compute_relative_gap(A, y, solutions[0].x, 0.003) <= 1e-4  # no Newton step
    np.testing.assert_array_equal(solutions[0].x, solutions[1].x)


def test_returns_none_for_what_the_driver_must_report():
    A, _, y = make_problem(10, 20, 2)
    solver = ArrayLasso(A)
    for measurements in (y[:0], y[:, 1:], y.astype("f"), y[::2], y * np.nan, y[0] * np.inf):
        assert solver(measurements, 0.1) is None
    for lam in (-1.0, np.nan, np.inf, "0.1", np.ones(2), -np.ones(3)):
        assert solver(y, lam) is None
    assert solver(y, 0.1, tol=0) is solver(y, 0.1, sigma=1) is solver(y, None, sigma=-1) is None
    A[3, 4] = np.inf
    assert ArrayLasso(A)(y[0], 0.1) is ArrayLasso(A, is_centered=True)(y, 0.1) is None
    with pytest.raises(ValueError, match=r"got int64 of shape \(2, 2\)"):
        ArrayLasso(np.ones((2, 2), np.int64))


@pytest.mark.parametrize("options", [{}, {"sigma": 0.01}, {"lam": np.array([0.1, 0.2, 0.3])}])
def test_same_result_as_the_driver(options):
    A, _, y = make_problem(30, 60, 3)
    actual, expected = (pycsx.lasso(A, y, max_iter=limit, **options) for limit in (None, 10**5))
    for name in ("x", "lam", "converged"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6)
