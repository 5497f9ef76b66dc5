"""Calibrated intervals, against a model in another engine plus the same formulas in NumPy."""

import functools

import numpy as np
import pytest
import scipy.ndimage
import torch

import pycsx
from bench import lasso_peers, peers, problems, test_lista
from pycsx import models, sensing, uq
from pycsx.uq.groups import find_groups

pytestmark = pytest.mark.filterwarnings("ignore::pycsx.uq.IntervalWarning")

KNOWN_COUNT, LEVEL, CHUNK_SIZE = 500, 0.95, 256


@functools.cache
def create_case(name):
    """Return a calibrated model, signals and their measurements."""
    if name == "LISTA":
        model, (_, x, y) = test_lista.create_model("lvamp"), test_lista.sample(4096)
    else:
        A, x = sensing.Gaussian(154, 512), torch.randn(4096, 512).cumsum(dim=1)
        model, y = models.Refiner(A), A(x) + 0.1 * torch.randn(4096, 154)
        pycsx.fit(model, x[:1500], y=y[:1500], epochs=1, calibration=0)
    model.calibration = uq.calibrate(model, model.A, x[-KNOWN_COUNT:], y[-KNOWN_COUNT:])
    return model, x, y


@functools.cache
def create_engines(name, batch):
    """Return functions from NumPy measurements to the model's signals."""
    model, _, y = create_case(name)
    if name == "LISTA":  # the fastest peer of test_lista
        compiled = torch.compile(model.to_torch(), dynamic=False)
        return {"torch.compile": lambda y: compiled(torch.from_numpy(y)).numpy()}
    buffer = y[:batch].clone()

    def run(engine, y):
        buffer.numpy()[:] = y
        return engine()

    engines = peers.make_engine_peers(model.to_torch(), buffer)
    return {name: functools.partial(run, engine) for name, engine in engines.items()}


def make_numpy_intervals(model):
    """Return a function of `y` and `x` that gives the centers, radii and flags of `model`."""
    A, law = model.A.matrix.numpy(), model.calibration.state()
    law = {name.removeprefix("samples."): tensor for name, tensor in law.items()}
    profile = (law["profile"] * uq.ErrorLaw.from_state(law).quantile(LEVEL)).float().numpy()
    step, activity, bounds, shift = (
        law[name].float().numpy() for name in ("step", "activity", "fences", "caution")
    )
    df_weight, *weights = law["settings"].tolist()
    local_weights = law["local_weights"].tolist() if "local_weights" in law else None

    def compute_norms(rows):
        return np.sqrt(np.vecdot(rows, rows))[:, None]

    def compute_intervals(y, x):
        residual = y - x @ A.T
        residual_norm, y_norm = compute_norms(residual), compute_norms(y)
        df = np.minimum(abs(x) * activity / residual_norm, 1).sum(axis=1, keepdims=True) / len(A)
        factor = 1 / np.maximum(1 - df_weight * df, 0.05)
        scale = np.hypot(weights[0] * factor * residual_norm, weights[1] * y_norm)
        if weights[2]:
            scale = np.hypot(scale, weights[2] * compute_norms(np.diff(x)))
        features = np.hstack([residual_norm / y_norm, df, y_norm])
        inflation = (features.clip(shift[0], shift[1]) / shift[0]) ** shift[2]
        scale *= np.minimum(inflation.prod(axis=1, keepdims=True), 1.25)
        if local_weights:
            gradient, root = abs(np.gradient(x, axis=1)), np.sqrt(scale)
            terms = [abs(x - x.mean(axis=1, keepdims=True))]
            terms += [scipy.ndimage.uniform_filter1d(gradient, w, mode="nearest") for w in (3, 11)]
            scale = local_weights[0] * scale
            for term, a, b in zip(terms, local_weights[1::2], local_weights[2::2], strict=True):
                scale = scale + a * term + b * root * np.sqrt(term)
        flagged = ((features < bounds[0]) | (features > bounds[1])).any(axis=1)
        return x + (residual @ A) * factor * step, scale * profile, flagged

    return compute_intervals


@pytest.mark.parametrize("case", ["batch 1", "batch 1 prepared", "batch 4096"])
@pytest.mark.parametrize("name", ["LISTA", "Refiner"])
def test_model(compare_with_peers, name, case):
    model, _, y = create_case(name)
    y, formulas = y[: int(case.split()[1])].numpy(), make_numpy_intervals(model)
    subject = pycsx.prepare(model) if "prepared" in case else model

    def run_pycsx():
        intervals = subject.intervals(y)
        return intervals.center, intervals.radius

    def run_peer(engine):
        if len(y) == 1:
            return formulas(y, engine(y))
        parts = [formulas(part, engine(part)) for part in np.split(y, len(y) // CHUNK_SIZE)]
        return tuple(map(np.concat, zip(*parts, strict=True)))

    with torch.inference_mode():
        engines = create_engines(name, min(len(y), CHUNK_SIZE))
        runs = {name: functools.partial(run_peer, engine) for name, engine in engines.items()}
        for run in runs.values():
            for actual, expected in zip(run(), run_pycsx(), strict=False):
                assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)
        compare_with_peers(run_pycsx, runs, len(y))


def calibrate_in_numpy(A, x, y, estimate):
    """Split conformal prediction around the debiased estimate. Returns the scores' quantile.

    Unlike `uq.calibrate`, it fits no parameter and does not test the method under more noise.
    """
    residual, factor = y - estimate @ A.T, 1 / (1 - (estimate != 0).sum(1, keepdims=True) / len(A))
    scores = abs(estimate + factor * (residual @ A) - x)
    scores /= factor * np.linalg.norm(residual, axis=1, keepdims=True)
    groups = find_groups(torch.from_numpy(x), x.shape[1:]).values()
    return max(np.quantile(scores[group.numpy()], LEVEL * (1 + 1 / len(x))) for group in groups)


@pytest.mark.parametrize("method", ["LISTA", "lasso"])
def test_calibration(compare_with_peers, method):
    """It runs once, so compiling the peer's model would take a hundred times as long."""
    problem = problems.STANDARD["lista"].make(KNOWN_COUNT)
    A, x, y = (array.astype(np.float32) for array in (problem.A, problem.x, problem.y))
    if method == "LISTA":
        recover = test_lista.create_model("lvamp")
        operator, stock = recover.A, recover.to_torch()
        peer = "torch", lambda: peers.apply_in_chunks(stock, torch.from_numpy(y), 64).numpy()
    else:
        operator, recover = A, lambda y: pycsx.lasso(A, y, problem.lam)
        peer = "spams", lambda: lasso_peers.solve_with_spams(problem).astype(np.float32)
    compare_with_peers(
        lambda: uq.calibrate(recover, operator, x, y),
        {peer[0]: lambda: calibrate_in_numpy(A, x, y, peer[1]())},
    )
