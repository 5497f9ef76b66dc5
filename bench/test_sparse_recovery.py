"""OMP."""

import numpy as np
import pytest
import spams
import torch

import pycsx
from bench import problems
from bench.problems import SEED

DRAWN = problems.draw(4, SEED)


@pytest.mark.parametrize("case", [*problems.STANDARD, *DRAWN], ids=str)
def test_omp(compare_with_peers, case):
    """Both sides get the number of non-zeros, and unit columns, which SPAMS requires."""
    is_drawn, thread_count = case in DRAWN, torch.get_num_threads()
    case = problems.STANDARD.get(case, case)
    problem = case.make(256 if case.n > 1000 else 1024)
    A = np.asfortranarray(problem.A / np.linalg.norm(problem.A, axis=0), np.float32)
    y = problem.y.astype(np.float32)

    def run_spams():  # without `eps`, SPAMS returns zeros
        return spams.omp(y.T, A, L=case.nonzeros, eps=0.0, numThreads=thread_count).toarray().T

    def run_pycsx():
        return pycsx.omp(A, y, case.nonzeros).x

    # SPAMS selects by the decrease of the residual, so a few signals get another support.
    residuals = [np.median(np.linalg.norm(y - f() @ A.T, axis=1)) for f in (run_pycsx, run_spams)]
    assert max(residuals) < 1.25 * min(residuals)
    compare_with_peers(run_pycsx, {"spams": run_spams}, len(y), drawn=is_drawn)


@pytest.mark.parametrize(("case", "batch"), [("easy", 1), ("easy", 1024), ("big", 256)])
def test_default_omp(compare_with_peers, case, batch):
    """pycsx decides when to stop, and SPAMS is given the energy of the noise."""
    problem = problems.STANDARD[case].make(batch)
    norms = np.linalg.norm(problem.A, axis=0)
    A, y = np.asfortranarray(problem.A / norms, np.float32), problem.y.astype(np.float32)
    options = {"L": len(A) // 4, "eps": 1e-4 * len(A), "numThreads": torch.get_num_threads()}

    def run_spams():
        return spams.omp(y.T, A, **options).toarray().T

    def run_pycsx():
        return pycsx.omp(A, y).x

    errors = [np.linalg.norm(run() / norms - problem.x) for run in (run_pycsx, run_spams)]
    assert errors[0] < (1.25 if batch > 1 else 3) * errors[1]
    compare_with_peers(run_pycsx, {"spams": run_spams}, batch)
