"""Bounds on the kernel launches and host synchronizations of a call, counted under the emulator.

The profiler records torch's operators without changing which code path runs. Each operator that
computes something counts as one launch, and each read of a tensor's values as one synchronization.
The solvers select their code path by the native module, so under the emulator they take the GPU's.
"""

import contextlib
import functools
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import pycsx
from pycsx import models, ops, penalties, sensing, solvers
from pycsx._core import graphs
from pycsx.imaging.magnetic_resonance.haar import CoilSplitting
from tests import emulator
from tests.helpers import compute_error, make_sparse_signals
from tests.ops.samples import SAMPLES

SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "equal", "nonzero", "_linalg_check_errors"}
SYNCHRONIZING_METHODS = ("tolist", "numpy", "cpu")  # the profiler does not record these
# These allocate or make a view, unless they call another operator.
METADATA_OPERATORS = {
    *("empty", "empty_strided", "resize_", "as_strided", "as_strided_", "view", "_unsafe_view"),
    *("alias", "detach", "detach_", "lift_fresh", "to", "resolve_conj", "resolve_neg", "flatten"),
    *("result_type", "view_as_real", "view_as_complex", "real", "_reshape_alias", "_conj", "conj"),
}


class Counts(NamedTuple):
    launches: float
    synchronizations: float

    def assert_at_most(self, launches, synchronizations):
        assert self.launches <= launches, self
        assert self.synchronizations <= synchronizations, self


def get_name(event):
    return event.name.removeprefix("aten::")


def count_launches(event):
    if not event.name.startswith("aten::"):
        return sum(map(count_launches, event.cpu_children))
    if get_name(event) in SYNCHRONIZING_OPERATORS | METADATA_OPERATORS or is_view(event):
        return min(1, sum(map(count_launches, event.cpu_children)))
    return 1


def is_view(event):
    """Return whether the operator may return an alias of its input, or only allocates."""
    operator = getattr(torch.ops.aten, get_name(event))
    overloads = (getattr(operator, name) for name in operator.overloads())
    return "empty" in event.name or any(overload.is_view for overload in overloads)


@contextlib.contextmanager
def record_calls(owner, name):
    spy = mock.Mock(side_effect=getattr(owner, name))
    with mock.patch.object(owner, name, lambda *args, **kwargs: spy(*args, **kwargs)):
        yield spy


@contextlib.contextmanager
def simulate_graph_capture():
    """Make pycsx act as during a capture, which also forbids copies from the host."""
    original = graphs.is_capturing_graph
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("pycsx.") and vars(module).get("is_capturing_graph") is original:
                stack.enter_context(mock.patch.object(module, "is_capturing_graph", lambda _: True))
        for name in ("from_numpy", "tensor"):
            stack.enter_context(mock.patch.object(torch, name, side_effect=AssertionError(name)))
        yield


@pytest.fixture
def count_call(route):
    def count(function):
        function()  # fills the caches
        emulator.get_settings().launch_count = 0
        with contextlib.ExitStack() as stack:
            methods = [
                stack.enter_context(record_calls(torch.Tensor, name))
                for name in SYNCHRONIZING_METHODS
            ]
            profile = stack.enter_context(torch.autograd.profiler.profile())
            function()
        events = profile.function_events
        launches = sum(count_launches(event) for event in events if event.cpu_parent is None)
        reads = sum(get_name(event) in SYNCHRONIZING_OPERATORS for event in events)
        reads += sum(method.call_count for method in methods)
        return Counts(emulator.get_settings().launch_count + launches, reads)

    with emulator.use_emulator() as emulated, torch.no_grad():
        route(emulated)
        yield count


def test_counts_of_a_known_call(count_call):
    x = torch.randn(4, 8)
    assert count_call(lambda: ops.hadamard(x.T.T.exp()[1:]).tolist()) == Counts(2, 1)
    assert count_call(lambda: float(x.T.reshape(-1).sum())).synchronizations == 1
    assert count_call(lambda: x[x > 0].numpy()).synchronizations == 2


@pytest.mark.parametrize("name", SAMPLES)
def test_ops(count_call, name):
    arguments = SAMPLES[name]()
    launches = 5 if name == "wavelet" else 1
    count_call(lambda: getattr(ops, name)(*arguments)).assert_at_most(launches, 0)


# Each model's constructor and its maximum counts. A recovery model reads all its checks at once.
MODELS = {
    "DeepCodec": (lambda A: models.DeepCodec(8), 3, 0),
    "Codec": (lambda A: models.Codec(64, 8), 50, 0),
    "PCA": (lambda A: models.PCA(64, 8), 6, 0),
    "DeepInverse": (models.DeepInverse, 22, 1),
    "Refiner": (models.Refiner, 42, 1),
    "LinearMMSE": (models.LinearMMSE, 5, 1),
    "LISTA": (lambda A: models.LISTA(A, 4), 46, 1),
    "ALISTA": (lambda A: models.LISTA(A, 4, "alista"), 45, 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(count_call, name):
    create_model, *limits = MODELS[name]
    A, x = sensing.Gaussian(32, 64), make_sparse_signals(1, 64)
    model = create_model(A).eval()
    inputs = A(x) if isinstance(model, models.Recovery) else x
    count_call(lambda: model(inputs)).assert_at_most(*limits)


def solve_with(algorithm, A, y, **options):
    return pycsx.solve(A, y, penalties.L1(), 1e-2, algorithm=algorithm, **options)


# Each solver, its maximum launches per iteration, and its iterations per convergence check.
SOLVERS = {
    "amp": (pycsx.amp, 12, 4),
    "vamp": (pycsx.vamp, 12, 4),
    "tv": (functools.partial(pycsx.tv, lam=1e-2), 20, 50),
    "DouglasRachford": (functools.partial(solve_with, solvers.DouglasRachford()), 20, 10),
    "Fista": (functools.partial(solve_with, solvers.Fista()), 20, 10),
}


@pytest.mark.filterwarnings("ignore::pycsx.ConvergenceWarning")
@pytest.mark.parametrize("name", SOLVERS)
def test_solver_iterations(count_call, name):
    solve, max_launches, interval = SOLVERS[name]
    A, y = sensing.Hadamard(sensing.random_mask((64,), 32)), torch.randn(1, 32)
    short, long = (
        count_call(functools.partial(solve, A, y, tol=1e-30, max_iter=count))
        for count in (interval, 2 * interval)
    )
    assert long.launches > short.launches
    per_iteration = Counts(*((a - b) / interval for a, b in zip(long, short, strict=True)))
    per_iteration.assert_at_most(max_launches, 1 / interval)


@pytest.mark.parametrize(
    ("is_complex", "lam", "limits"),
    [(False, 0.1, (36, 2)), (False, None, (90, 8)), (True, 0.1, (160, 5))],
    ids=["descent", "search", "splitting"],
)
def test_dense_lasso(count_call, is_complex, lam, limits):
    A = sensing.Gaussian(96, 128, complex=is_complex)
    y = A(make_sparse_signals(2, 128, is_complex, density=0.05)) + 0.01 * torch.randn(2, 96)
    count_call(lambda: pycsx.lasso(A, y, lam)).assert_at_most(*limits)


def prepare_lasso(A, **options):
    return functools.partial(pycsx.Lasso(A, **options), lam=torch.full((2,), 0.05))


# Each returns a solver for the matrix A. Only a plain dense `lasso` needs no prepared solver.
CAPTURED_SOLVERS = {
    "lasso": lambda A: functools.partial(pycsx.lasso, A, lam=0.05, weights=torch.rand(64) + 0.5),
    "groups": lambda A: prepare_lasso(A, groups=torch.arange(64) // 2),
    "operator": lambda A: prepare_lasso(A),
    "Tv": lambda A: functools.partial(pycsx.Tv(A), lam=0.05, tol=0.01),
    "Amp": solvers.Amp,
    "Vamp": solvers.Vamp,
}


@pytest.mark.parametrize("name", CAPTURED_SOLVERS)
def test_captured_solver_never_synchronizes(count_call, monkeypatch, name):
    A = sensing.Gaussian(40, 64)
    if name == "operator":
        monkeypatch.setattr("pycsx.solvers.system._MAX_DENSE_ENTRIES", 0)
        A = sensing.Hadamard(sensing.random_mask((64,), 40))
    y = A(make_sparse_signals(2, 64)) + 0.01 * torch.randn(2, 40)
    solve, results = functools.partial(CAPTURED_SOLVERS[name](A), y), []
    expected = solve()
    with simulate_graph_capture():
        assert count_call(lambda: results.append(solve(max_iter=100))).synchronizations == 0
    assert results[-1].converged.all() and compute_error(results[-1].x, expected.x) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_iter": None}, "max_iter must be an integer"),
        ({"lam": None}, "lam must be a number or a tensor"),
        ({"callback": print}, "callback must be None"),
        ({"refit": True}, "refit must be False"),
    ],
)
def test_capture_rejects_options_that_need_the_host(options, message):
    A = sensing.Matrix(torch.eye(2))  # a plain CPU matrix would bypass the driver
    with simulate_graph_capture(), pytest.raises(ValueError, match=f"{message} while a CUDA graph"):
        pycsx.lasso(A, torch.ones(3, 2), **{"lam": 1.0, "max_iter": 5} | options)


def test_mri_iteration_has_four_kernels_besides_its_ffts(count_call):
    y = torch.randn(2, 3, 8, 8, dtype=torch.complex64)
    state = {"x": y[:, :1], "y": y, "z": y.clone(), "maps": y[:, None]}
    algorithm = CoilSplitting(real=False, axes=(-2, -1), size=64)
    state = algorithm.adapt_state(state | {"weights": torch.ones(2, 8, 8)}, 1)
    count_call(lambda: algorithm.step(state)).assert_at_most(6, 0)
