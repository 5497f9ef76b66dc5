"""`phase_transition` against the same grid of problems solved by SPAMS."""

import functools

import numpy as np
import pytest

import pycsx
from bench import lasso_peers, problems

GRIDS = {
    "5 x 5 points": {"deltas": np.linspace(0.1, 0.9, 5), "rhos": np.linspace(0.1, 0.9, 5)},
    "default grid": {},
}


def solve_with_spams(A, y):
    """SPAMS takes one lam for a batch, so each signal is scaled to a lam of 1."""
    lam = 1e-4 * np.abs(y @ A).max(axis=1, keepdims=True)
    return lam * lasso_peers.solve_with_spams(problems.Problem(A, y / lam, 1.0, None))


@pytest.mark.parametrize("grid", GRIDS)
def test_phase_transition(compare_with_peers, grid):
    run_pycsx = functools.partial(pycsx.phase_transition, seed=problems.SEED, **GRIDS[grid])
    run_spams = functools.partial(run_pycsx, solve_with_spams)
    np.testing.assert_allclose(run_pycsx().boundary, run_spams().boundary, atol=0.02)
    compare_with_peers(run_pycsx, {"spams": run_spams})
