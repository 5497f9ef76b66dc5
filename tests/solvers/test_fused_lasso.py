import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import sensing, solvers
from pycsx.ops.fused_lasso import apply_variation_prox
from pycsx.penalties import L1, NonNegative, TotalVariation

N = 64
SIGNAL = np.repeat([0.0, 2, -1, 0, 1, 1, 3, 0], 8)
OPERATORS = {
    "gaussian": sensing.Gaussian(24, N),
    "tall": sensing.Gaussian(90, N),
    "hadamard": sensing.Hadamard(sensing.random_mask(N, 30)),
    "real fourier": sensing.Fourier(sensing.random_mask(N, 20), real=True),
}
CASES = {
    "differences": (solvers.DifferenceLasso(), 2 * TotalVariation()),
    "splitting": (solvers.FusedLassoSplitting(), TotalVariation()),
    "l1": (solvers.FusedLassoSplitting(), 2 * TotalVariation() + 0.5 * L1()),
    "positive": (solvers.FusedLassoSplitting(), TotalVariation() + 0.2 * L1() + NonNegative()),
}


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=40), st.sampled_from([0, 0.3, 2, 9, 1e18]))
def test_prox_meets_the_optimality_conditions(values, weight):
    x = torch.tensor([values], dtype=torch.float64)
    output = apply_variation_prox(x, x.new_full((1, 1), weight))[0]
    dual, jumps = (output - x[0]).cumsum(0), output.diff()
    assert dual[-1].abs() < 1e-9 and dual.abs().max() < weight + 1e-9
    assert torch.allclose(dual[:-1][jumps.abs() > 1e-9], weight * jumps[jumps.abs() > 1e-9].sign())


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("case", CASES)
def test_gap_bounds_the_distance_to_the_primal_dual_optimum(case, name):
    A, (algorithm, penalty) = OPERATORS[name], CASES[case]
    y = A(SIGNAL) + 0.05 * np.random.default_rng(0).normal(size=A.shape[0])

    def compute_objective(x):
        return np.linalg.norm(y - A(x)) ** 2 / 2 + 0.1 * penalty(x[None])[0]

    reference = pycsx.solve(A, y, penalty, 0.1, 3e-4, algorithm=solvers.PrimalDual())
    for tol in (0.1, 1e-4):
        result = pycsx.solve(A, y, penalty, 0.1, tol, x0=-SIGNAL, algorithm=algorithm)
        excess = 1 - compute_objective(reference.x) / compute_objective(result.x)
        assert result.converged and -3e-4 < excess <= result.gap + 1e-9


@pytest.mark.parametrize("positive", [False, True])
def test_extreme_float32_signals_are_independent(positive):
    A = OPERATORS["gaussian"]
    x = torch.tensor(np.stack([SIGNAL + 1, SIGNAL + 1000, 0 * SIGNAL, 0 * SIGNAL + 2, SIGNAL]))
    y = A(x.float())
    y[4, 0] = torch.nan
    with pytest.warns(pycsx.ConvergenceWarning, match="1 of 5 .* 1 had NaN"):
        result = pycsx.tv(A, y, 1e-3, positive=positive)
    assert result.x.dtype is torch.float32 and result.x[4].isnan().all()
    assert (result.x - x)[:4].abs().max() < 0.05


def test_lam_of_zero_is_rejected():
    for positive in (False, True):
        with pytest.raises(ValueError, match="lam must be positive, got 0"):
            pycsx.tv(np.eye(4), np.ones(4), 0.0, positive=positive)


@pytest.mark.parametrize("positive", [False, True])
def test_selected_lam_recovers_signals_and_constants(positive):
    A, x = OPERATORS["tall"], np.stack([SIGNAL + 1, 0 * SIGNAL + 2, 0 * SIGNAL])
    y = A(x)
    y[0] += 0.01 * np.random.default_rng(0).normal(size=len(y[0]))
    result = pycsx.tv(A, y, positive=positive)
    assert result.converged.all() and np.abs(result.x - x).max() < 0.05
    assert pycsx.tv(A, y[:0], 0.1, positive=positive).x.shape == (0, N)


@pytest.mark.parametrize("positive", [False, True])
def test_rows_of_zero_mean_are_solved_by_the_general_algorithm(positive):
    A = np.diff(np.eye(N), axis=0)
    result = pycsx.tv(A, A @ SIGNAL, 0.01, positive=positive)
    assert result.converged and np.abs(A @ (result.x - SIGNAL)).max() < 0.05
