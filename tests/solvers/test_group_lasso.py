"""The LASSO with complex data, groups and channels, and the proximal algorithms' certificate."""

import collections
import os
import signal
import threading

import numpy as np
import pytest
import pywt.data
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pycsx
from pycsx import penalties, sensing, solvers
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.group_lasso import GroupLassoKernel


def sample_normal(rng, shape, is_complex):
    return rng.normal(size=(*shape, 2)) @ [1, 1j] if is_complex else rng.normal(size=shape)


def make_problem(rng, m, n, batch, channel_count, is_matrix_complex, is_complex):
    A = sample_normal(rng, (m, n), is_matrix_complex) / m**0.5
    x = sample_normal(rng, (batch, channel_count, n), is_complex) * (
        rng.random((batch, 1, n)) < 0.1
    )
    return A, x @ A.T + 0.05 * sample_normal(rng, (batch, channel_count, m), is_complex)


def compute_bounds(A, y, x, thresholds, labels, positive=False):
    """The objective and the textbook dual bound, in float64, for `y` `[B, channels, m]`."""
    A, y, x = (np.asarray(v).astype(np.result_type(np.asarray(v), float)) for v in (A, y, x))
    membership = labels[:, None] == np.unique(labels)
    thresholds = np.broadcast_to(thresholds, x[:, 0].shape)[:, membership.argmax(axis=0)]

    def compute_norms(values):
        return np.sqrt((np.abs(values) ** 2).sum(axis=1) @ membership)

    def compute_energy(values):
        return (np.abs(values) ** 2).sum(axis=(1, 2)) / 2

    residual = y - x @ A.T
    gradient = residual @ A.conj()
    ratio = (compute_norms(gradient.clip(0) if positive else gradient) / thresholds).max(axis=1)
    dual = residual / np.maximum(ratio, 1)[:, None, None]
    objective = compute_energy(residual) + (thresholds * compute_norms(x)).sum(axis=1)
    return objective, compute_energy(y) - compute_energy(y - dual)


@pytest.fixture
def cpu_device(device):
    if not supports_cpu_kernels(torch.empty(0, device=device)):
        pytest.skip("the kernel is CPU-only")


@pytest.mark.parametrize("seed", range(12))
def test_kernel_reaches_and_reports_the_gap(cpu_device, seed):
    rng = np.random.default_rng(seed)
    is_matrix_complex, is_complex, positive = seed % 4 == 0, seed % 4 < 2, seed % 4 == 3
    m, n, channel_count = rng.integers(20, 60), rng.integers(1, 90), [1, 1, 3][seed % 3]
    A, y = make_problem(
        rng, m, n, rng.choice([1, 13]), channel_count, is_matrix_complex, is_complex
    )
    A *= rng.uniform(0.5, 2, n) * (rng.random(n) < 0.95)
    labels = rng.integers(n // 3 + 1, size=n) if seed % 3 else np.arange(n)
    weights = rng.uniform(0.5, 2, (len(y), n))[:, labels]
    lam = rng.uniform(0.1, 0.5, len(y))
    groups = torch.from_numpy(labels) if seed % 3 else None
    kernel = GroupLassoKernel(torch.from_numpy(A), groups, positive)
    start = torch.from_numpy(sample_normal(rng, (len(y), channel_count, n), is_complex))
    for has_gram in (False, True):
        if has_gram:
            kernel.compute_gram()
        for tol, x0 in ((1e-3, None), (1e-10, None), (1e-6, start)):
            x, gap, _ = kernel.solve(*map(torch.from_numpy, (y, lam, weights)), x0, tol, 10_000)
            objective, bound = compute_bounds(A, y, x, lam[:, None] * weights, labels, positive)
            assert (gap <= tol).all()
            np.testing.assert_allclose(gap, 1 - bound / objective, atol=1e-11)
            assert not positive or (x >= 0).all()


@pytest.mark.parametrize("seed", range(8))
def test_splitting_gap_bounds_the_suboptimality(cpu_device, seed):
    rng = np.random.default_rng(seed)
    is_matrix_complex, is_complex, positive = seed % 4 == 0, seed % 4 < 2, seed % 4 == 3
    m, n, channel_count = rng.integers(12, 30), rng.integers(50, 80), [1, 1, 2][seed % 3]
    A, y = make_problem(rng, m, n, 30, channel_count, is_matrix_complex, is_complex)
    A *= rng.uniform(0.5, 2, n) * (rng.random(n) < 0.95)
    y[1], y[2] = np.nan, 0
    labels = rng.integers(n // 2, size=n) if seed % 3 else np.arange(n)
    weights, lam = rng.uniform(0.5, 2, (len(y), n))[:, labels], rng.uniform(0.02, 0.05, len(y))
    groups = torch.from_numpy(labels) if seed % 3 else None
    kernel = GroupLassoKernel(torch.from_numpy(A), groups, positive)
    inputs = *map(torch.from_numpy, (y, lam, weights)), None

    def compute_finite_bounds(x):
        return compute_bounds(A, y[3:], x[3:], lam[3:, None] * weights[3:], labels, positive)

    descent_x = kernel.solve(*inputs, 1e-4, 10_000)[0]
    optimum = compute_finite_bounds(kernel.solve(*inputs, 1e-10, 10_000)[0])[0]
    kernel.enable_splitting()
    for max_iter in (25, 10_000):
        x, gap, iterations = kernel.solve(*inputs, 1e-4, max_iter)
        assert (1 - optimum / compute_finite_bounds(x)[0] <= gap[3:].numpy() + 1e-12).all()
        assert iterations.max() <= max_iter and x[1].isnan().all() and not x[2].any()
    assert (gap <= 1e-4).sum() >= 27 and not torch.equal(x[3:], descent_x[3:])
    assert not positive or (x[3:] >= 0).all()
    last = (values if values is None else values[-1:] for values in inputs)
    torch.testing.assert_close(kernel.solve(*last, 1e-4, 10_000)[0], x[-1:], rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["complex", "groups", "joint"])
def test_single_precision_solution_is_certified(kind):
    rng, is_complex = np.random.default_rng(0), kind == "complex"
    A, y = make_problem(rng, 40, 100, 20, 3 if kind == "joint" else 1, is_complex, is_complex)
    A, y = (v.astype(np.complex64 if is_complex else np.float32) for v in (A, y))
    labels = np.arange(100) % (25 if kind == "groups" else 100)
    options = {"groups": labels if kind == "groups" else None, "joint": True}
    result = pycsx.lasso(A, y, 0.2, **options)
    objective = compute_bounds(A, y, result.x, 0.2, labels)[0]
    precise = pycsx.lasso(A.astype(np.result_type(A, float)), y, 0.2, 1e-10, **options)
    bound = compute_bounds(A, y, precise.x, 0.2, labels)[1]
    assert result.x.dtype == y.dtype
    assert (1 - bound / objective <= result.gap).all() and result.converged.all()
    assert (pycsx.lasso(A, y, 0.2, 1e-3, x0=result.x, **options).iterations == 0).all()


def test_non_finite_and_zero_signals_do_not_affect_the_others():
    A, y = make_problem(np.random.default_rng(0), 20, 50, 4, 1, True, True)
    y = y[:, 0]
    expected = pycsx.lasso(A, y[3], 0.1).x
    y[0, 3], y[1, 0], y[2] = np.nan, np.inf, 0
    with pytest.warns(solvers.ConvergenceWarning, match="NaN or infinity in y"):
        result = pycsx.lasso(A, y, 0.1)
    assert result.converged.tolist() == [False, False, True, True]
    assert np.isnan(result.x[:2]).all()
    assert not result.x[2].any()
    np.testing.assert_allclose(result.x[3], expected, atol=1e-6)


def test_unpenalized_groups_get_the_least_squares_fit():
    A, y = make_problem(np.random.default_rng(0), 30, 60, 13, 1, True, True)
    result = pycsx.lasso(A, y[:, 0], 100.0, weights=np.arange(60) >= 6, groups=np.arange(60) // 3)
    np.testing.assert_allclose(
        result.x[:, :6], np.linalg.lstsq(A[:, :6], y[:, 0].T)[0].T, atol=1e-8
    )
    assert not result.x[:, 6:].any()


def test_stalled_signals_continue_with_douglas_rachford():
    rng, labels, reported = np.random.default_rng(0), np.arange(120) // 2, set()
    A = rng.normal(size=(60, 120)) * np.geomspace(1, 1e-3, 60)[:, None]
    y, lam = rng.normal(size=(3, 1, 60)), np.array([10, 1e-3, 10])
    kernel = GroupLassoKernel(torch.from_numpy(A), torch.from_numpy(labels), False)
    _, gap, sweeps = kernel.solve(torch.tensor(y), torch.tensor(lam), None, None, 1e-6, 10_000)
    assert (gap > 1e-6).tolist() == [False, True, False]

    def record_indices(iterate):
        reported.add(tuple(iterate.indices.tolist()))

    result = pycsx.lasso(A, y[:, 0], lam, 1e-6, groups=labels, callback=record_indices)
    precise = pycsx.lasso(A, y[:, 0], lam, 1e-12, groups=labels)
    objective = compute_bounds(A, y, result.x[:, None], lam[:, None], labels)[0]
    bound = compute_bounds(A, y, precise.x[:, None], lam[:, None], labels)[1]
    assert (1 - bound / objective <= 1e-5).all()
    assert result.converged.all()
    assert result.iterations[1] > sweeps[1]
    assert reported == {(1,), (0, 1, 2)}


def test_support_larger_than_the_working_set_is_solved():
    rng, labels = np.random.default_rng(0), np.arange(2400) // 1200
    A, y = make_problem(rng, 8, 2400, 2, 1, False, False)
    precise = pycsx.solve(A, y, penalties.GroupL2(labels), 1.0, 1e-9, algorithm=solvers.Fista())
    objective = compute_bounds(A, y, pycsx.lasso(A, y, 1.0, 1e-6, groups=labels).x, 1, labels)[0]
    assert (1 - compute_bounds(A, y, precise.x, 1, labels)[1] / objective <= 1e-6).all()


def test_kernel_stops_on_keyboard_interrupt():
    A, y = make_problem(np.random.default_rng(0), 100, 400, 1, 1, True, True)
    kernel = GroupLassoKernel(torch.from_numpy(A), None, False)
    y, lam = torch.from_numpy(y).expand(2000, -1, -1), torch.full((2000,), 1e-6).double()
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        kernel.solve(y, lam, None, None, 1e-12, 10_000)
    timer.join()


@pytest.mark.parametrize("algorithm", [solvers.DouglasRachford(), solvers.Fista()], ids=type)
@pytest.mark.parametrize("m", [20, 70])
def test_proximal_gap_bounds_the_suboptimality(algorithm, m):
    rng, labels = np.random.default_rng(m), np.arange(40) % 15
    A, y = make_problem(rng, m, 40, 4, 1, True, True)
    optimum, bound = compute_bounds(
        A, y, pycsx.lasso(A, y, 0.1, 1e-12, groups=labels).x, 0.1, labels
    )
    np.testing.assert_allclose(bound, optimum, rtol=1e-10)
    for dtype, tol in ((np.complex64, 1e-1), (np.complex64, 1e-4), (np.complex128, 1e-8)):
        penalty = penalties.GroupL2(labels)
        result = pycsx.solve(
            A.astype(dtype), y.astype(dtype), penalty, 0.1, tol, algorithm=algorithm
        )
        objective = compute_bounds(A, y, result.x, 0.1, labels)[0]
        assert (1 - bound / objective <= result.gap[:, 0] + 1e-12).all()
        assert (result.gap <= tol).all()


def test_wavelet_lasso_is_certified_in_single_precision_iterations():
    frequencies = np.fft.fftfreq(64)
    density = 1 / (frequencies[:, None] ** 2 + frequencies**2 + 1e-3)
    A = sensing.Fourier(sensing.random_mask((64, 64), 1024, density=density))
    y, basis = A(pywt.data.camera()[::8, ::8] / 255), sensing.as_basis("db4", (64, 64))
    result = pycsx.lasso(A, y.astype(np.complex64), 0.01, basis=basis)
    assert result.iterations <= 100

    def compute_objective(x):
        residual = y - A(basis(x.astype(complex)))
        return np.linalg.norm(residual) ** 2 / 2 + 0.01 * np.abs(x).sum(dtype=float), residual

    _, dual = compute_objective(pycsx.lasso(A, y, 0.01, 1e-10, basis=basis).coefficients)
    dual *= min(1, 0.01 / np.abs(basis.adjoint(A.adjoint(dual))).max())
    bound = np.vdot(dual, y).real - np.linalg.norm(dual) ** 2 / 2
    assert 1 - bound / compute_objective(result.coefficients)[0] <= result.gap <= 1e-4


@pytest.mark.filterwarnings("ignore::pycsx.solvers.ConvergenceWarning")
@pytest.mark.parametrize("algorithm", [solvers.DouglasRachford(), solvers.Fista()], ids=type)
def test_iteration_is_two_products_and_elementwise_residual(algorithm):
    A, y = map(torch.from_numpy, make_problem(np.random.default_rng(0), 20, 60, 2, 1, False, False))
    counts = collections.Counter()

    class OperationCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view:
                counts[function.overloadpacket.__name__] += sign
            return function(*args, **kwargs or {})

    for sign, max_iter in ((1, 9), (-1, 8)):  # noqa: B007 (OperationCounter reads sign)
        with OperationCounter():
            pycsx.solve(A, y, penalties.L1(), 0.01, max_iter=max_iter, algorithm=algorithm)
    assert counts.pop("mm") == 2
    assert set(+counts) <= {"sub", "mul_", "new_empty"}
