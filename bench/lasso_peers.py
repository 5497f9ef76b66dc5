"""Other LASSO solvers, set up for a batch. Each maps a problem and a tolerance to solutions."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import celer
import numpy as np
import skglm
import spams
import torch
from sklearn.linear_model import _cd_fast
from threadpoolctl import ThreadpoolController

from bench import fista

TOLERANCES = np.logspace(-1, -10, 19)
THREADS = torch.get_num_threads()
_pools, _workers = ThreadpoolController(), ThreadPoolExecutor(THREADS)


def solve_with_spams(problem, tol=None, gram=None, **options):
    """LARS, which is exact. In float32 it gives wrong answers on hard problems."""
    A, y, lam, _, positive = problem
    options |= {"lambda1": lam, "pos": positive, "numThreads": min(len(y), THREADS)}
    if gram is None and len(y) == 1:
        x = spams.lasso(y.T, D=np.asfortranarray(A), **options)
    else:
        x = spams.lasso(y.T, Q=(A.T @ A if gram is None else gram).T, q=(y @ A).T, **options)
    torch.set_num_threads(THREADS)  # SPAMS sets the count for the whole process
    return x.toarray().T


def solve_each_lam_with_spams(problem, gram=None):
    """SPAMS takes one lam for a batch, so each signal is scaled to a lam of 1."""
    lam = problem.lam[:, None]
    return lam * solve_with_spams(problem._replace(y=problem.y / lam, lam=1.0), gram=gram)


def solve_with_sklearn(problem, tol, gram=None):
    """The compiled loops beneath `Lasso`, without its checks. They release the GIL."""
    A, y, lam, _, positive = problem
    x = np.zeros((len(y), A.shape[1]))
    options = 100_000, tol, np.random.RandomState(0), False, positive
    if gram is None and len(y) == 1:
        _cd_fast.enet_coordinate_descent(x[0], lam, 0, np.asfortranarray(A), y[0], *options)
        return x
    gram, correlations = A.T @ A if gram is None else gram, y @ A

    def solve(row):
        _cd_fast.enet_coordinate_descent_gram(
            x[row], lam, 0, gram, correlations[row], y[row], *options
        )

    map_signals(solve, len(y))
    return x


def map_signals(solve, count):
    """Calls `solve(row)` for each signal, on all threads."""
    if count == 1:
        return solve(0)
    with _pools.limit(limits=1):
        list(_workers.map(solve, range(count)))


def _make_serial_solver(estimator):
    def solve(problem, tol, gram=None):
        A, y, lam, _, positive = problem
        columns = np.asfortranarray(A)
        model = estimator(alpha=lam / len(A), tol=tol, fit_intercept=False, positive=positive)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return np.stack([model.fit(columns, row).coef_.copy() for row in y])

    return solve


def make_fista_peer(problem, sample, target, prepared):
    """FISTA with the fewest iterations that reach `target` on `sample`, or None if none do."""
    A, y, sample_y = (torch.from_numpy(array).float() for array in (problem.A, problem.y, sample.y))
    count = fista.count_iterations(
        A, sample_y, problem.lam, torch.from_numpy(target), problem.positive
    )
    known_step_size = fista.estimate_step_size(A) if prepared else None

    def solve():
        step_size = known_step_size or fista.estimate_step_size(A)
        return fista.run_fista(A, y, problem.lam, step_size, count, problem.positive)

    return None if count is None else solve


PEERS = {
    "spams": solve_with_spams,
    "sklearn": solve_with_sklearn,
    "celer": _make_serial_solver(celer.Lasso),
    "skglm": _make_serial_solver(skglm.Lasso),
}
