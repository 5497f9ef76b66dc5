"""Regression intervals. `bench.intervals_real_data` compares their coverage with hidimstat's."""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

from bench import problems
from bench.intervals_real_data import draw_coefficients, load_riboflavin
from pycsx import uq


@pytest.mark.skipif("PYCSX_DATA" not in os.environ, reason="needs riboflavin.npz in PYCSX_DATA")
@pytest.mark.parametrize("column_count", [200, 600], ids="{} columns".format)
@pytest.mark.filterwarnings("ignore")
def test_riboflavin(compare_with_peers, column_count):
    hidimstat = pytest.importorskip("hidimstat")
    design = load_riboflavin(Path(os.environ["PYCSX_DATA"]))[:, :column_count].astype(float)
    y = draw_coefficients(design, 1, 5, 2, problems.SEED)[1][0]
    peer = hidimstat.DesparsifiedLasso(dof_ajdustement=True, random_state=0)
    compare_with_peers(
        lambda: uq.debiased_lasso(design, y, intercept=True).radius,
        {"hidimstat": lambda: peer.fit_importance(design, y)},
    )


def make_scaled_lasso_peer(A, y, solve_count):
    """Bellec and Zhang's intervals for independent normal entries, around the scaled LASSO."""
    spams = pytest.importorskip("spams")
    m, gram, quantile = len(A), np.asfortranarray(A.T @ A), scipy.stats.norm.ppf(0.975)
    options = {"Q": gram, "lambda1": 1.3, "numThreads": torch.get_num_threads()}

    def compute_intervals():
        correlations, residual = y @ A, y
        for _ in range(solve_count):
            sigma = np.linalg.norm(residual, axis=1, keepdims=True) / m**0.5
            x = (
                spams.lasso((y / sigma).T, q=(correlations / sigma).T, **options).T.toarray()
                * sigma
            )
            residual = y - x @ A.T
        gain = m / (m - np.count_nonzero(x, axis=1, keepdims=True))
        deviation = gain * np.linalg.norm(residual, axis=1, keepdims=True) / m**0.5
        return x + gain * (residual @ A), quantile * deviation

    return compute_intervals


@pytest.mark.parametrize("batch", [1, 1024], ids="batch {}".format)
@pytest.mark.parametrize("case", ["small", "lista"])
def test_gaussian_design(compare_with_peers, case, batch):
    """The peer keeps its Gram matrix. For one signal, pycsx keeps its precomputation too."""
    problem = problems.STANDARD.get(case, problems.Case(64, 128, 6, 0)).make(max(batch, 64))
    A, y = problem.A.astype(np.float32), problem.y.astype(np.float32)
    solver = uq.DebiasedLasso(A)
    intervals = solver(y[:64])
    assert intervals.coverage(problem.x[:64])[0] > 0.93
    for solve_count in range(1, 30):  # the fewest that give intervals as narrow
        center, radius = make_scaled_lasso_peer(A, y[:64], solve_count)()
        if np.median(radius) < 1.05 * np.median(intervals.radius):
            break
    assert (abs(center - problem.x[:64]) <= radius).mean() > 0.9
    compare_with_peers(
        lambda: (solver(y[:1]) if batch == 1 else uq.debiased_lasso(A, y)).radius,
        {"spams": make_scaled_lasso_peer(A, y[:batch], solve_count)},
        batch,
    )
