import functools
import os
import time
import warnings

import celer
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import skglm
import sklearn.linear_model
from sklearn.feature_extraction.text import TfidfTransformer

import pycsx
from bench import problems
from bench.lasso_peers import (
    PEERS,
    TOLERANCES,
    make_fista_peer,
    solve_each_lam_with_spams,
    solve_with_spams,
)
from bench.problems import SEED

SAMPLE = 8


def configure_peers(problem, prepared):
    """Each peer with the least work that gets within 1e-4 of the optimum on a sample.

    A solver that takes over 5 times as long as SPAMS on that sample is dropped.
    """
    sample = problem._replace(y=problem.y[:SAMPLE])
    gram = problem.A.T @ problem.A

    def time_sample(peer, tol):
        start = time.perf_counter()
        return sample.compute_objectives(peer(sample, tol, gram)), time.perf_counter() - start

    optimum, spams_seconds = time_sample(solve_with_spams, None)
    target, peers = optimum * (1 + 1e-4), {}
    for name, peer in PEERS.items():
        peer(sample._replace(y=sample.y[:1]), 0.1, gram)  # triggers JIT compilation
        for tol in TOLERANCES:
            objectives, seconds = time_sample(peer, tol)
            if name != "spams" and seconds > 5 * max(spams_seconds, 0.01):
                break
            if (objectives <= target).all():
                peers[name] = functools.partial(peer, problem, tol, gram if prepared else None)
                break
    if fista := make_fista_peer(problem, sample, target, prepared):
        peers["fista"] = fista
    return peers


def compare_lasso(compare_with_peers, problem, prepared=False, dtype=np.float32, drawn=False):
    # Rounded first, so that every solver gets the same problem.
    A, y = problem.A.astype(dtype), problem.y.astype(dtype)
    problem = problem._replace(A=A.astype(np.float64), y=y.astype(np.float64))
    run_pycsx = functools.partial(pycsx.lasso, A, y, problem.lam, positive=problem.positive)
    if prepared:
        run_pycsx = functools.partial(pycsx.Lasso(A, positive=problem.positive), y, problem.lam)
    sample = problem._replace(y=problem.y[:128])
    optimum = sample.compute_objectives(solve_with_spams(sample))
    assert (sample.compute_objectives(run_pycsx().x[:128]) <= optimum * (1 + 1e-4)).all()
    compare_with_peers(
        run_pycsx,
        configure_peers(problem, prepared),
        len(y),
        drawn=drawn,
    )


@pytest.mark.parametrize("case", problems.STANDARD)
def test_batch_1024(compare_with_peers, case):
    compare_lasso(compare_with_peers, problems.STANDARD[case].make(1024))


@pytest.mark.parametrize("case", ["easy", "hard"])
def test_batch_1024_float64(compare_with_peers, case):
    compare_lasso(compare_with_peers, problems.STANDARD[case].make(1024), dtype=np.float64)


def make_single_problem(case):
    problem = problems.STANDARD[case].make(64)
    return problem._replace(y=problem.y[:1])


@pytest.mark.parametrize("case", problems.STANDARD)
def test_one_signal(compare_with_peers, case):
    compare_lasso(compare_with_peers, make_single_problem(case))


@pytest.mark.parametrize("case", problems.STANDARD)
def test_one_signal_prepared(compare_with_peers, case):
    compare_lasso(compare_with_peers, make_single_problem(case), prepared=True)


@pytest.mark.parametrize("batch", [1, 1024], ids="batch {}".format)
def test_positive(compare_with_peers, batch):
    A, y, lam, x, _ = problems.STANDARD["lista"].make(batch)
    compare_lasso(
        compare_with_peers, problems.Problem(A, y + (abs(x) - x) @ A.T, lam, abs(x), True)
    )


@pytest.fixture
def library():
    if "PYCSX_DATA" not in os.environ:
        pytest.skip("PYCSX_DATA is not set")
    return scipy.io.loadmat(f"{os.environ['PYCSX_DATA']}/USGS_1995_Library.mat")["datalib"][:, 3:]


@pytest.mark.parametrize("lam", [1e-1, 1e-2, 1e-3])
def test_unmixing(compare_with_peers, library, lam):
    compare_lasso(compare_with_peers, problems.make_unmixing_problem(library, 1024, lam))


@pytest.mark.parametrize("batch", [16, 1024], ids="{} pixels".format)
def test_unmix(compare_with_peers, library, batch):
    """SPAMS follows the same steps: non-negative least squares, the noise level, the LASSO."""
    problem = problems.make_unmixing_problem(np.ascontiguousarray(library), batch, 0.0)
    A, y = problem[:2]

    def run_spams():
        gram = A.T @ A
        x = solve_with_spams(problem, gram=gram)
        noise = np.linalg.norm(y - x @ A.T, axis=1) / np.sqrt(len(A) - np.count_nonzero(x, axis=1))
        lam = 0.008 * noise * np.sqrt(gram.diagonal().mean())
        return solve_each_lam_with_spams(problem._replace(lam=lam), gram)

    result = pycsx.unmix(A, y)
    objectives = problem._replace(lam=result.lam).compute_objectives
    assert (objectives(result.x) <= objectives(run_spams()) * (1 + 1e-4)).all()
    compare_with_peers(lambda: pycsx.unmix(A, y), {"spams": run_spams}, batch)


@pytest.mark.parametrize("case", problems.draw(10, SEED), ids=str)
def test_other_problems(compare_with_peers, case):
    compare_lasso(compare_with_peers, case.make(256), drawn=True)


def make_text_matrix(kind, document_count=2000, word_count=50_000):
    """Word counts with Zipf's frequencies, or their TF-IDF weights with unit rows."""
    rng = np.random.default_rng(SEED)
    frequencies = 1 / np.arange(10, word_count + 10)
    words = rng.choice(word_count, 300 * document_count, p=frequencies / frequencies.sum())
    entries = np.ones(len(words)), (rng.integers(document_count, size=len(words)), words)
    counts = scipy.sparse.csc_matrix(entries, (document_count, word_count))
    if kind == "counts":
        return counts
    return TfidfTransformer().fit_transform(counts).tocsc()


@pytest.mark.parametrize("lam_ratio", [0.1, 0.01], ids="lam ratio {}".format)
@pytest.mark.parametrize("kind", ["tf-idf", "counts"])
def test_sparse_lasso(compare_with_peers, kind, lam_ratio):
    A, rng = make_text_matrix(kind), np.random.default_rng(SEED)
    x = np.zeros(A.shape[1])
    x[rng.choice(5000, 200, replace=False)] = rng.normal(size=200)
    y = A @ x + 0.3 * (A @ x).std() * rng.normal(size=A.shape[0])
    lam = lam_ratio * abs(A.T @ y).max()

    def compute_objective(x):
        return np.square(y - A @ x).sum() / 2 + lam * abs(x).sum()

    def fit(estimator, tol):
        with warnings.catch_warnings(action="ignore"):
            model = estimator(alpha=lam / len(y), tol=tol, fit_intercept=False, max_iter=10_000)
            return model.fit(A, y).coef_

    target, peers = compute_objective(fit(celer.Lasso, 1e-10)) * (1 + 1e-4), {}
    estimators = {"celer": celer.Lasso, "skglm": skglm.Lasso, "sklearn": sklearn.linear_model.Lasso}
    for name, estimator in estimators.items():
        tol = next(t for t in TOLERANCES if compute_objective(fit(estimator, t)) <= target)
        peers[name] = functools.partial(fit, estimator, tol)
    assert compute_objective(pycsx.lasso(A, y, lam).x) <= target
    compare_with_peers(lambda: pycsx.lasso(A, y, lam), peers)
