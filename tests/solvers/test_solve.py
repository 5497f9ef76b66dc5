import io
import pickle

import dask.array as da
import numpy as np
import pytest
import torch

import pycsx
from pycsx import sensing, solve, solvers
from pycsx.penalties import (
    L1,
    GroupL2,
    NonNegative,
    Penalty,
    SquaredL2,
    TotalVariation,
    UndecimatedWavelet,
)
from pycsx.solvers import monitor
from tests.solvers import reference
from tests.solvers.certificate import make_problem

pytestmark = pytest.mark.filterwarnings("error")


class Box(Penalty):
    """The constraint 0 <= x <= upper."""

    def __init__(self, upper):
        self.upper = upper

    def compute_value(self, z):
        is_outside = ((z < 0) | (z > self.upper)).flatten(1).any(dim=1)
        return torch.where(is_outside, torch.inf, 0.0).to(z)

    def prox(self, z, step):
        return z.clamp(0, self.upper)


class Huber(Penalty):
    def compute_value(self, z):
        return torch.where(z.abs() < 1, z**2 / 2, z.abs() - 0.5).flatten(1).sum(dim=1)

    def prox(self, z, step):
        return z - step * z / torch.maximum(z.abs(), 1 + step)


class ProximalGradient(solvers.Algorithm):
    def prepare(self):
        self.step_size = 1 / self.problem.squared_norm_bound

    def step(self, state):
        x = state["x"] - self.step_size * self.problem.compute_gradient(state["x"], state["y"])
        return state | {"x": self.problem.prox(x, self.step_size * state["lam"])}


def make_terms(shape):
    """Return each penalty together with its independent description."""
    size, groups = int(np.prod(shape)), np.arange(np.prod(shape)) // 4
    identity = np.eye(size)
    return {
        "tv": (TotalVariation(), reference.make_norm(reference.make_differences(shape))),
        "l1": (L1(), reference.make_norm(identity[None])),
        "haar": (
            0.5 * L1(basis="haar"),
            reference.make_norm(0.5 * sensing.Wavelet(shape, "haar").to_dense().numpy().T[None]),
        ),
        "groups": (
            GroupL2(groups),
            reference.make_norm(identity.reshape(-1, 4, size).swapaxes(0, 1)),
        ),
        "ridge": (2 * SquaredL2(), reference.make_ridge(2, size)),
        "positive": (NonNegative(), reference.make_box(np.inf, size)),
        "box": (Box(0.75), reference.make_box(0.75, size)),
        "huber": (Huber(), reference.make_huber(size)),
    }


@pytest.mark.parametrize(
    ("names", "shape", "kind"),
    [
        ("tv haar", (4, 8), "real"),
        ("tv haar", (4, 8), "complex"),
        ("tv positive", (32,), "real"),
        ("tv positive", (4, 8), "zero mean"),
        ("tv positive haar", (4, 8), "fourier"),
        ("tv l1", (2, 4, 4), "real"),
        ("tv positive", (2, 2, 2, 4), "real"),
        ("tv ridge", (4, 8), "complex"),
        ("tv box", (4, 8), "real"),
        ("haar positive", (32,), "real"),
        ("l1 positive", (32,), "real"),
        ("l1 groups ridge positive", (32,), "real"),
        ("l1 groups", (32,), "complex"),
        ("huber", (4, 8), "real"),
        ("huber positive", (32,), "fourier"),
        ("box", (32,), "real"),
    ],
)
def test_sum_reaches_an_independent_optimum_and_its_gap_is_a_bound(names, shape, kind):
    matrix = make_problem(20, 32, 1, is_complex=kind == "complex")[0]
    A = sensing.Matrix(matrix - matrix.mean(axis=1, keepdims=True) * (kind == "zero mean"), shape)
    if kind == "fourier":
        A = sensing.Fourier(sensing.random_mask(shape, 14), real=True)
    dense = A.to_dense().numpy()
    y = dense @ np.repeat([0, 1, -0.3, 0.5], 8) + 0.1 * np.random.default_rng(1).normal(
        size=len(dense)
    )
    penalties, terms = zip(*(make_terms(shape)[name] for name in names.split()), strict=True)
    optimum = reference.compute_minimum(dense, y, 0.05, terms, is_real=kind != "complex")
    for tol in (1e-1, 1e-4):
        result = solve(A, y, sum(penalties[1:], penalties[0]), 0.05, tol)
        actual = reference.compute_objective(dense, y, 0.05, terms, result.x.ravel())
        assert result.converged and result.x.shape == shape
        assert -2e-5 < 1 - optimum / actual <= result.gap + 1e-9


@pytest.mark.parametrize(
    "algorithm",
    [
        ProximalGradient(),
        solvers.CoordinateDescent(),
        solvers.DouglasRachford(),
        solvers.Fista(),
        solvers.PrimalDual(),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_every_algorithm_solves_the_weighted_lasso(algorithm):
    A, _, y = make_problem(24, 32, 3)
    weights, y[1], y[2, 0] = np.linspace(1, 2, 32), 0, np.nan
    with pytest.warns(pycsx.ConvergenceWarning, match="1 had NaN") as caught:
        result = solve(A, y, 2 * L1("haar", weights), 0.02, 1e-7, algorithm=algorithm)
    expected = pycsx.lasso(A, y[:2], 0.04, 1e-10, weights=weights, basis="haar")
    np.testing.assert_allclose(result.x[:2], expected.x, atol=1e-3)
    assert caught[0].message.count == 1 and np.isnan(result.x[2]).all()


def test_ridge_has_its_closed_form_and_the_elastic_net_has_exact_zeros():
    A, _, y = make_problem(24, 32, 3)
    expected = np.linalg.solve(A.T @ A + 0.3 * np.eye(32), A.T @ y.T).T
    np.testing.assert_allclose(solve(A, y, SquaredL2(), 0.3, 1e-12).x, expected, atol=1e-5)
    assert (solve(A, y, L1() + SquaredL2(), 0.1).x == 0).mean() > 0.5


@pytest.mark.parametrize(
    "penalty",
    [TotalVariation() + NonNegative(), UndecimatedWavelet(), SquaredL2(), Huber()],
    ids=str,
)
def test_selected_lam_is_near_the_best(penalty):
    A, x = sensing.Gaussian(96, 64), np.repeat([0, 1, 0, 0.5], 16)
    y = A(x) + 0.2 * np.random.default_rng(0).normal(size=96)
    grid = solve(A, np.tile(y, (9, 1)), penalty, np.geomspace(0.01, 3, 9), 1e-2).x
    best = np.linalg.norm(grid - x, axis=1).min()
    assert np.linalg.norm(solve(A, y, penalty).x - x) < 1.4 * best


def test_user_classes_work_with_dask_and_chunks():
    A, _, y = make_problem(24, 16, 3, 6)
    algorithm, lam = pickle.loads(pickle.dumps(ProximalGradient())), np.linspace(0.1, 1, 6)
    expected = solve(A, y, Huber(), lam, algorithm=algorithm).x
    algorithm.cpu_chunk_values = 48
    lazy = solve(A, da.from_array(y, (3, 24)), Huber(), lam, algorithm=algorithm)
    np.testing.assert_allclose(lazy.x.compute(), expected, atol=1e-10)


SOLVERS = {
    # With default arguments, a few signals are one kernel call: no bar.
    "lasso": lambda A, y, **options: pycsx.lasso(A, y, 0.01, max_iter=1000, **options),
    "groups": lambda A, y, **options: pycsx.lasso(A, y, 0.01, groups=np.arange(64) // 2, **options),
    "basis": lambda A, y, **options: pycsx.Lasso(A, "haar")(y, max_iter=1000, **options),
    "tv": lambda A, y, **options: pycsx.tv(A, y, 0.01, **options),
    "amp": pycsx.amp,
    "vamp": pycsx.vamp,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_callback_ends_with_the_result_and_the_bar_appears_on_a_terminal(name, monkeypatch):
    A, _, y = make_problem(48, 64, 3)
    monkeypatch.setattr(monitor, "_PROGRESS_DELAY_SECONDS", -1)
    monkeypatch.setattr("sys.stderr", stderr := io.StringIO())
    latest = {}

    def record(iterate):
        latest.update(zip(iterate.indices.tolist(), iterate.x, strict=True))

    result = SOLVERS[name](A, y, callback=record)
    np.testing.assert_allclose([latest[index] for index in range(3)], result.x, atol=1e-12)
    assert not stderr.getvalue()
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    SOLVERS[name](A, y, progress=False)
    assert not stderr.getvalue()
    SOLVERS[name](A, y)
    assert "100%" in stderr.getvalue()


def test_keyboard_interrupt_stops_the_solve_and_restores_the_cursor(monkeypatch):
    A, _, y = make_problem(48, 64, 3)
    monkeypatch.setattr(monitor, "_PROGRESS_DELAY_SECONDS", -1)
    monkeypatch.setattr("sys.stderr", stderr := io.StringIO())
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")

    def interrupt(iterate):
        if iterate.iterations[0] > 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pycsx.tv(A, y, 0.01, shape=(8, 8), callback=interrupt)
    assert stderr.getvalue().rindex("\x1b[?25h") > stderr.getvalue().rindex("\x1b[?25l")


@pytest.mark.parametrize("name", SOLVERS)
def test_result_does_not_depend_on_autocast_or_reduced_precision(name):
    A, _, y = (torch.tensor(array).float() for array in make_problem(48, 64, 3))
    expected, precisions = SOLVERS[name](A, y).x, set()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            actual = SOLVERS[name](
                A, y, callback=lambda _: precisions.add(torch.get_float32_matmul_precision())
            ).x
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(actual, expected) and precisions == {"highest"}


@pytest.mark.parametrize("name", SOLVERS)
def test_masked_measurement_counts_as_nan(name):
    A, _, y = make_problem(48, 64, 3)
    y[1, 5] = -9999
    with pytest.warns(pycsx.ConvergenceWarning, match="1 had NaN"):
        result = SOLVERS[name](A, np.ma.masked_equal(y, -9999))
    assert result.converged.tolist() == [True, False, True] and np.isnan(result.x[1]).all()


def test_measurements_can_have_the_output_shape_of_the_operator():
    A = sensing.from_functions(lambda x: 2 * x, lambda y: 2 * y, (4, 6))
    y = np.random.default_rng(0).normal(size=(3, 4, 6))
    expected = np.sign(y) * np.maximum(np.abs(y) / 2 - 0.25, 0)
    for measurements in (y, y.reshape(3, 24), da.from_array(y, 2)):
        np.testing.assert_allclose(solve(A, measurements, L1(), 1.0).x, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": "tv"}, "penalty must be a Penalty instance.*got 'tv'"),
        ({"algorithm": solvers.Fista}, "algorithm must be an Algorithm instance"),
        ({"algorithm": solvers.Fista()}, r"must support .*TotalVariation\(\).*got Fista"),
        ({"penalty": TotalVariation() + NonNegative(), "y": np.ones(3) * 1j}, "needs real signals"),
        ({"penalty": TotalVariation() + L1(weights=[1, 2])}, r"weights must have shape \(..., 4\)"),
        ({"penalty": TotalVariation() + GroupL2([0, 1])}, "groups must have a label for each"),
        ({"lam": np.ma.masked_all(())}, "lam must be finite and not negative, got nan"),
        ({"x0": np.ones(3)}, r"x0 must have shape \(..., 4\)"),
    ],
)
def test_bad_input(options, message):
    defaults = {"A": np.eye(3, 4), "y": np.arange(3.0), "penalty": TotalVariation(), "lam": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        solve(**defaults | options)
