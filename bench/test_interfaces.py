"""The LASSO's options and interfaces: tensors, gradients, scikit-learn and Dask."""

import dask.array
import numpy as np
import pytest
import skglm
import spams
import torch
from celer import ElasticNet as CelerElasticNet
from scipy.linalg.lapack import dposv
from sklearn.linear_model import ElasticNet

import pycsx
from bench import problems
from bench.lasso_peers import TOLERANCES, solve_with_spams
from bench.test_lasso import configure_peers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
BATCHES = pytest.mark.parametrize("batch", [1, 1024], ids="batch {}".format)
SIZES = {"small": problems.Case(60, 120, 6, 0.05), "large": problems.Case(1000, 4000, 60, 0.02)}


@BATCHES
def test_tensors(compare_with_peers, batch):
    problem = problems.STANDARD["easy"].make(batch)
    A, y = (torch.from_numpy(array).float() for array in problem[:2])
    compare_with_peers(
        lambda: pycsx.lasso(A, y, problem.lam), configure_peers(problem, False), batch
    )


@BATCHES
def test_sigma(compare_with_peers, batch):
    """SPAMS stops its exact path at the squared residual norm."""
    problem, sigma = problems.STANDARD["easy"].make(batch), 0.01
    A, y = problem[:2]

    def run_spams():
        return solve_with_spams(problem._replace(lam=len(A) * sigma**2), mode=spams.L2ERROR)

    np.testing.assert_allclose(pycsx.lasso(A, y, sigma=sigma).x, run_spams(), atol=5e-3)
    compare_with_peers(lambda: pycsx.lasso(A, y, sigma=sigma), {"spams": run_spams}, batch)


@BATCHES
def test_elastic_net(compare_with_peers, batch):
    problem, l2 = problems.STANDARD["easy"].make(batch), 0.05
    A, y, lam = problem[:3]

    def run_spams():  # it ignores `lambda2` if it is given a Gram matrix
        gram = None if batch == 1 else A.T @ A + l2 * np.eye(A.shape[1])
        return solve_with_spams(problem, gram=gram, lambda2=l2 if batch == 1 else 0.0)

    peers = {"spams": run_spams}
    np.testing.assert_allclose(pycsx.lasso(A, y, lam, l2=l2).x, peers["spams"](), atol=5e-3)
    compare_with_peers(lambda: pycsx.lasso(A, y, lam, l2=l2), peers, batch)


@BATCHES
def test_weights(compare_with_peers, batch):
    """SPAMS solves the unweighted problem of the scaled columns."""
    problem = problems.STANDARD["easy"].make(batch)
    A, y, lam = problem[:3]
    weights = np.random.default_rng(problems.SEED).uniform(0.5, 2, A.shape[1])
    peers = {"spams": lambda: solve_with_spams(problem._replace(A=A / weights)) / weights}
    np.testing.assert_allclose(
        pycsx.lasso(A, y, lam, weights=weights).x, peers["spams"](), atol=5e-3
    )
    compare_with_peers(lambda: pycsx.lasso(A, y, lam, weights=weights), peers, batch)


@BATCHES
def test_gradient(compare_with_peers, batch):
    """Of a loss, in A and y. The peer solves with SPAMS, then the KKT system on each support."""
    problem = problems.STANDARD["easy"].make(batch)
    A, y, target = (torch.from_numpy(array) for array in (problem.A, problem.y, problem.x))

    def run_pycsx():
        inputs = A.detach().requires_grad_(), y.detach().requires_grad_()
        loss = (pycsx.lasso(*inputs, problem.lam).x - target).square().sum() / 2
        return torch.autograd.grad(loss, inputs)

    def run_spams():
        gram = problem.A.T @ problem.A if batch > 1 else None
        x = solve_with_spams(problem, gram=gram)
        v = np.zeros_like(x)
        for row, support in enumerate(map(np.flatnonzero, x)):
            columns = problem.A[:, support] if gram is None else None
            hessian = columns.T @ columns if gram is None else gram[support[:, None], support]
            v[row, support] = dposv(hessian, (x[row] - problem.x[row])[support])[1]
        response = v @ problem.A.T
        return (problem.y - x @ problem.A.T).T @ v - response.T @ x, response

    for actual, expected in zip(run_pycsx(), run_spams(), strict=True):
        # Within the tolerance, a support can differ by a tiny coefficient.
        assert np.linalg.norm(actual.numpy() - expected) < (
            0.3 if batch == 1 else 0.02
        ) * np.linalg.norm(expected)
    compare_with_peers(run_pycsx, {"spams": run_spams}, batch)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5], ids=["lasso", "elastic net"])
@pytest.mark.parametrize("size", SIZES)
def test_regressor(compare_with_peers, size, l1_ratio):
    X, (y,), lam, _, _ = SIZES[size].make(1)
    settings = {"alpha": lam / len(X), "l1_ratio": l1_ratio}

    def compute_objective(model):
        w = model.coef_
        penalty = l1_ratio * np.abs(w).sum() + (1 - l1_ratio) * (w @ w) / 2
        return np.square(y - X @ w - model.intercept_).sum() / 2 + lam * penalty

    target = (1 + 1e-4) * compute_objective(ElasticNet(tol=1e-10, **settings).fit(X, y))
    ours, peers = pycsx.LassoRegressor(**settings), {}
    assert compute_objective(ours.fit(X, y)) <= target
    for name, estimator in (
        ("sklearn", ElasticNet),
        ("celer", CelerElasticNet),
        ("skglm", skglm.ElasticNet),
    ):
        models = (estimator(tol=tol, **settings).fit(X, y) for tol in TOLERANCES)
        if model := next((m for m in models if compute_objective(m) <= target), None):
            peers[name] = lambda model=model: model.fit(X, y)
    compare_with_peers(lambda: ours.fit(X, y), peers)


def test_dask(compare_with_peers):
    problem = problems.STANDARD["easy"].make(4096)
    y, gram = dask.array.from_array(problem.y, (1024, -1)), problem.A.T @ problem.A
    peer = y.map_blocks(
        lambda chunk: solve_with_spams(problem._replace(y=chunk), gram=gram),
        chunks=(1024, 512),
        meta=problem.x[:0],
    )

    def run_pycsx():
        return pycsx.lasso(problem.A, y, problem.lam).x.compute()

    peers = {"spams": lambda: peer.compute(scheduler="synchronous")}  # SPAMS has its own threads
    optimum = problem.compute_objectives(peers["spams"]())
    assert (problem.compute_objectives(run_pycsx()) <= optimum * (1 + 1e-4)).all()
    compare_with_peers(run_pycsx, peers, len(y))
