"""The selection of lam, and paths."""

import functools
import random
import shutil
import subprocess
import warnings

import celer
import numpy as np
import pytest
from sklearn import linear_model

import pycsx
from bench import selection_peers
from bench.problems import SEED, STANDARD, Case

LAM_COUNT = 100

# Each line of stdin is a threshold and a file for the path, or "-". The reply ends a timed call.
GLMNET_SERVER = """
suppressMessages(library(glmnet))
arguments <- commandArgs(TRUE); sizes <- as.integer(arguments[2:4]); m <- sizes[1]
data <- file(arguments[1], "rb")
A <- matrix(readBin(data, "double", m * sizes[2]), m)
y <- readBin(data, "double", m); lams <- readBin(data, "double", sizes[3])
requests <- file("stdin", "r")
while (length(line <- readLines(requests, 1))) {
  words <- strsplit(line, "\t")[[1]]
  fit <- glmnet(A, y, lambda = lams / m, standardize = FALSE, intercept = FALSE,
                control = list(thresh = as.numeric(words[1])))
  if (words[2] != "-") writeBin(as.vector(as.matrix(fit$beta)), words[2])
  cat("done\n"); flush(stdout())
}
"""


def draw_cases(*cases):
    """Each case with its three sizes multiplied by one factor within 15% of 1."""
    rng = random.Random(SEED)
    factors = [rng.uniform(0.85, 1.15) for _ in cases]
    return [
        Case(*(round(size * factor) for size in case[:3]), case.lam_ratio)
        for case, factor in zip(cases, factors, strict=True)
    ]


SEARCH_CASES = draw_cases(Case(256, 512, 34, 1), Case(250, 500, 50, 1), Case(64, 128, 6, 1))
# Here lam_ratio is the depth of the path.
PATH_CASES = draw_cases(Case(500, 20_000, 50, 1e-2), Case(5000, 1000, 100, 1e-3))


@pytest.mark.parametrize("case", SEARCH_CASES, ids=str)
def test_automatic_lam_against_one_solve(compare_with_peers, case):
    A, y, _, x, _ = case.make(256, SEED)
    result = pycsx.lasso(A, y)
    path = pycsx.lasso_path(A, y, result.lam * np.geomspace(5, 0.3, 17)[:, None], tol=1e-2)
    loss = np.linalg.norm(result.x - x, axis=1) / np.linalg.norm(path.x - x, axis=2).min(axis=0)
    assert result.converged.all() and 20 * np.log10(loss).mean() < 1
    peers = {"pycsx at that lam": lambda: pycsx.lasso(A, y, result.lam)}
    compare_with_peers(lambda: pycsx.lasso(A, y), peers, len(y), scored=False)


@pytest.mark.parametrize(
    ("case", "batch"),
    [("small", 1), ("small", 256), ("easy", 1), ("lista", 256), ("big", 4)],
    ids=str,
)
def test_default_lasso(compare_with_peers, case, batch):
    """A peer counts if its recovery error is at most 1 dB above pycsx's."""
    A, y, _, x, _ = STANDARD.get(case, Case(64, 128, 6, 1)).make(batch)
    error = np.square(pycsx.lasso(A, y).x - x).sum()
    peers, errors = {}, []
    for name, settings in selection_peers.list_peers(A, y).items():
        for peer in settings:
            errors.append(np.square(peer() - x).sum())
            if errors[-1] < 10**0.1 * error:
                break
        if errors[-1] < 10**0.1 * error or name == "sklearn/GCV":
            peers[name] = peer
    assert batch == 1 or error < 10**0.2 * min(errors)  # one signal's error fluctuates
    compare_with_peers(lambda: pycsx.lasso(A, y), peers, batch)


@pytest.fixture
def start_glmnet(tmp_path):
    """Starts R with a problem in memory, and returns a function that computes its path."""
    processes = []

    def start(A, y, lams):
        data, script, output = (tmp_path / name for name in ("problem", "server.R", "path"))
        np.concatenate([A.T.ravel(), y, lams]).tofile(data)
        script.write_text(GLMNET_SERVER)
        command = ["Rscript", script, data, *map(str, (*A.shape, len(lams)))]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        processes.append(process)

        def solve(tol, is_timed=False):
            print(tol, "-" if is_timed else output, sep="\t", file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"
            return None if is_timed else np.fromfile(output).reshape(len(lams), -1)

        return solve

    yield start
    for process in processes:
        process.communicate(timeout=60)


def solve_python_path(function, A, y, lams, tol, is_timed=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(A, y, alphas=lams / len(A), tol=tol)[1].T


@pytest.mark.parametrize("case", PATH_CASES, ids=str)
def test_path(compare_with_peers, start_glmnet, case):
    problem = case.make(1, SEED)
    A, y = problem.A, problem.y[0]
    y = y + np.random.default_rng(SEED).normal(size=case.m) * y.std() / 3
    lams = np.abs(y @ A).max() * np.geomspace(1, case.lam_ratio, LAM_COUNT)

    def compute_objectives(x):
        return 0.5 * np.square(y - x @ A.T).sum(axis=1) + lams * np.abs(x).sum(axis=1)

    path = pycsx.lasso_path(A, y, lams)
    assert path.converged.all()
    target = compute_objectives(path.x) * (1 + 1e-4)
    # On the other shape, each of these takes several times as long.
    name, function = (
        ("celer", functools.partial(celer.celer_path, pb="lasso"))
        if case.n > case.m
        else ("sklearn", linear_model.lasso_path)
    )
    solvers = {
        name: (functools.partial(solve_python_path, function, np.asfortranarray(A), y, lams), 1e-2)
    }
    if shutil.which("Rscript"):
        solvers["glmnet"] = start_glmnet(A, y, lams), 1e-5
    peers = {}
    for name, (solve, loosest_tol) in solvers.items():
        tolerances = loosest_tol * 0.1 ** np.arange(6)
        tol = next(tol for tol in tolerances if (compute_objectives(solve(tol)) <= target).all())
        peers[name] = functools.partial(solve, tol, is_timed=True)
    compare_with_peers(lambda: pycsx.lasso_path(A, y, lams), peers, drawn=True)
