import pickle

import numpy as np
import pylops
import pytest
import scipy.optimize
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model

import pycsx
from pycsx import lasso, sensing
from tests.helpers import run_python
from tests.solvers.certificate import compute_objective, compute_relative_gap, make_problem

pytestmark = pytest.mark.filterwarnings("error")
ALGORITHMS = pytest.mark.parametrize("field", [float, complex], ids=["native", "proximal"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "lam"), [(1, 0.1), (1, 0.002), (13, 0.02)])
def test_kernel_is_certified(device, dtype, batch, lam):
    A, _, y = (torch.tensor(array).to(dtype) for array in make_problem(25, 70, 8, batch))
    for positive in (False, True):
        result = lasso(A.to(device), y.to(device), lam, positive=positive)
        assert result.converged.all() and result.x.dtype == dtype
        assert compute_relative_gap(A, y, result.x.cpu(), lam, positive).max() < 2e-4


@pytest.mark.parametrize("tol", [1e-4, 1e-10])
def test_kernel_with_a_support_of_many_vectors(device, tol):
    A, _, y = map(torch.tensor, make_problem(190, 300, 120, 1))
    result = pycsx.Lasso(A.to(device))(y.to(device), 0.03, tol)
    assert result.converged.all() and result.x.count_nonzero() > 128
    assert compute_relative_gap(A, y, result.x.cpu(), 0.03).max() < 2 * tol


def test_kernel_with_coherent_columns_weights_x0_and_nan(device):
    A, _, y = make_problem(20, 40, 4, 4)
    A, weights = np.abs(A) + 1, np.random.default_rng(0).uniform(0.5, 2, (4, 40))
    y[1, 3] = np.nan
    A_, y_, weights_ = (torch.tensor(array, device=device) for array in (A, y, weights))
    with pytest.warns(pycsx.ConvergenceWarning, match="1 of 4 signals.*1 had NaN"):
        result = lasso(A_, y_, 0.01, 1e-9, weights=weights_, x0=torch.randn(4, 40))
    assert result.converged.tolist() == [True, False, True, True] and result.x[1].isnan().all()
    assert np.nanmax(compute_relative_gap(A, y, result.x.cpu(), 0.01 * weights)) < 1e-8


@given(
    m=st.integers(1, 60),
    n=st.integers(1, 90),
    batch=st.sampled_from([1, 2, 20]),
    fraction=st.sampled_from([1.5, 0.3, 0.02, 1e-3]),
    kind=st.sampled_from(["plain", "duplicates", "zeros", "coherent", "uneven", "binary"]),
    field=st.sampled_from(["real", "positive", "complex"]),
)
def test_random_problem_is_certified_independently_of_its_batch(m, n, batch, fraction, kind, field):
    A, _, y = make_problem(m, n, 5, batch, field == "complex", 0.1, seed=m * n)
    A = {
        "plain": A,
        "duplicates": A[:, np.arange(n) // 2],
        "zeros": A * (np.arange(n) % 3 < 2),
        "coherent": A.cumsum(axis=1) / 10 + 1,
        "uneven": A * np.logspace(-2, 2, n),
        "binary": (A.real > -0.1 / m**0.5) + 0 * A,
    }[kind]
    lam, positive = fraction * np.abs(y @ A.conj()).max() + 1e-9, field == "positive"
    result = lasso(A, y, lam, positive=positive)
    assert result.converged.all()
    gap = compute_relative_gap(A, y, result.x, lam, positive)
    if field == "complex" and (gap > result.gap + 1e-8).any():  # the splitting's dual is tighter
        precise = lasso(A, y, lam, 1e-7).x
        bound = compute_objective(A, y, precise, lam) * (
            1 - compute_relative_gap(A, y, precise, lam)
        )
        gap = 1 - bound / compute_objective(A, y, result.x, lam) - 1e-6
    assert (gap <= result.gap + 1e-8).all()
    single = lasso(A, y[0], lam, positive=positive).x
    assert compute_objective(A, y[0], single, lam) == pytest.approx(
        compute_objective(A, y, result.x, lam)[0], 2e-4
    )


def test_matches_scikit_learn():
    A, _, y = make_problem(60, 150, 12)
    peer = linear_model.Lasso(0.02 / 60, fit_intercept=False, tol=1e-13, max_iter=10**5)
    np.testing.assert_allclose(lasso(A, y, 0.02, 1e-12).x, peer.fit(A, y.T).coef_, atol=1e-7)


@ALGORITHMS
@pytest.mark.parametrize(
    ("A", "y", "lam", "weights", "expected"),
    [
        (np.eye(3), [0.5, 3, -0.5], 1, [0, 1, 1], [0.5, 2, 0]),
        (np.eye(3), [0.5, 3, -0.5], 1, [0, 0, 0], [0.5, 3, -0.5]),
        ([[2, 1], [1, 3]], [1, -2], 0, None, [1, -1]),
        (np.diag([10, 0.1]), [20, 1], 0.05, None, [1.9995, 5]),
        ([[1, 2, -4]], [8], 4, None, [0, 0, -1.75]),
        ([[1, 2], [3, 4]], [0, 0], 1, None, [0, 0]),
        ([[0, 0], [0, 0]], [1, 2], 1, None, [0, 0]),
    ],
)
def test_closed_forms(field, A, y, lam, weights, expected):
    result = lasso(np.array(A, field), np.array(y, field), lam, 1e-10, weights=weights)
    assert result.converged
    np.testing.assert_allclose(result.x, expected, atol=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_l2_matches_scikit_learn_elastic_net(convert):
    A, _, y = make_problem(30, 50, 8)
    peer = linear_model.ElasticNet(0.1 / 30, l1_ratio=0.2, fit_intercept=False, tol=1e-13)
    expected = peer.fit(A, y.T).coef_
    np.testing.assert_allclose(lasso(convert(A), y, 0.02, 1e-12, l2=0.08).x, expected, atol=1e-5)
    solver = pycsx.Lasso(convert(A), l2=0.08)
    np.testing.assert_allclose(solver(y[0], 0.02, 1e-12).x, expected[0], atol=1e-5)
    np.testing.assert_allclose(solver(y).lam, lasso(convert(A), y).lam, 1e-6)


@pytest.mark.parametrize(("n", "batch"), [(150, 1), (150, 6), (420, 12)], ids=str)
@pytest.mark.parametrize("lam", [0.02, 1e-4])
def test_l2_equals_explicit_ridge_rows(n, batch, lam):
    """The batch sizes select no factors, the Gram matrix and the norms. `lam=1e-4` fills x."""
    A, _, y = make_problem(12, n, 3, batch)
    result = lasso(A, y, lam, 1e-8, 5000, l2=0.1)
    stacked, padded = np.vstack([A, 0.1**0.5 * np.eye(n)]), np.pad(y, ((0, 0), (0, n)))
    assert result.converged.all()
    assert compute_relative_gap(stacked, padded, result.x, lam).max() < 1e-6


def test_continuation_ends_on_many_coherent_columns():
    A, _, y = make_problem(12, 420, 3, 1)
    A, y = np.vstack([A, 0.1**0.5 * np.eye(420)]), np.pad(y, ((0, 0), (0, 420)))
    assert compute_relative_gap(A, y, lasso(A, y, 1e-4, 1e-8, 5000).x, 1e-4).max() < 1e-6


@ALGORITHMS
def test_repeated_column(field):
    x = lasso(np.array([[1, 1, 0], [0, 0, 1]], field), np.array([3, 2], field), 1, 1e-10).x
    assert x.real.min() >= 0
    np.testing.assert_allclose([x[0] + x[1], x[2]], [2, 1], atol=1e-5)


def test_no_penalty_is_least_squares_or_nnls():
    A, _, y = make_problem(40, 15, 8, noise=0.3)
    np.testing.assert_allclose(lasso(A, y, 0, 1e-12).x, np.linalg.lstsq(A, y.T)[0].T, atol=1e-8)
    expected = [scipy.optimize.nnls(A, row)[0] for row in y]
    np.testing.assert_allclose(lasso(A, y, 0, 1e-12, positive=True).x, expected, atol=1e-8)


@ALGORITHMS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_solution_scales_with_A_and_y(field, dtype):
    A, _, y = make_problem(40, 100, 6, is_complex=field is complex)
    dtype = np.result_type(dtype, np.complex64) if field is complex else dtype
    for lam in (0.02, None):
        expected = lasso(A.astype(dtype), y.astype(dtype), lam).x
        for a, b in (1e6, 1e6), (1e-6, 1e6), (1, 1e21), (1, 1e-25):
            actual = lasso((a * A).astype(dtype), (b * y).astype(dtype), lam and a * b * lam).x
            np.testing.assert_allclose(actual * a / b, expected, atol=2e-3)


@ALGORITHMS
def test_warning_agrees_with_the_flags(field):
    A, _, y = make_problem(40, 100, 15, 4, field is complex)
    A, y[0], y[1, 0] = A + A[:, :1], 0, np.inf
    with pytest.warns(pycsx.ConvergenceWarning) as caught:
        result = lasso(A, y, 0.01, max_iter=2)
    (warning,) = caught
    assert result.converged.tolist() == [True, False, False, False]
    assert f"worst gap {np.nanmax(result.gap):.1e}, tol 1.0e-04" in str(warning.message)
    assert "1 had NaN or infinity in y; 2 reached max_iter=2" in str(warning.message)
    assert warning.filename == __file__


def test_float32_precision_limit_is_reported():
    rng = np.random.default_rng(0)
    A, y = rng.random((12, 6), np.float32), rng.random(12, np.float32)
    with pytest.warns(pycsx.ConvergenceWarning, match="limited by the precision"):
        x = lasso(A, y, 0.01, 1e-10).x
    np.testing.assert_allclose(x, lasso(A.astype(float), y, 0.01, 1e-10).x, atol=1e-5)

    A = rng.random((8000, 40), np.float32)
    A[5:, :2], A[:5, :2] = 0, 1
    y = rng.random((20, 8000), np.float32)
    assert compute_relative_gap(A, y, lasso(A, y, 2.0).x, 2.0).max() < 1e-2
    best = compute_objective(A, y, lasso(A.astype(float), y, 2.0, 1e-9).x, 2.0)
    assert (
        compute_objective(A.astype(float), y, lasso(A, y, 2.0).x, 2.0) < best * (1 + 1e-4)
    ).all()


@ALGORITHMS
def test_layouts_and_ownership(field, tmp_path):
    A, _, y = make_problem(8, 16, 2, 8, field is complex)
    expected, x0 = lasso(A, y, 0.05, 1e-10).x, np.ones((8, 16))
    np.save(tmp_path / "A", A), np.save(tmp_path / "y", y)
    mapped = [np.load(tmp_path / name, "r") for name in ("A.npy", "y.npy")]
    strided = np.asfortranarray(A), y[:, ::-1].repeat(2, axis=1)[:, ::-2]
    for layout_A, layout_y in (mapped, strided, (A, y)):
        np.testing.assert_allclose(
            lasso(layout_A, layout_y, 0.05, 1e-10, x0=x0).x, expected, atol=1e-5
        )
        assert (layout_A == mapped[0]).all() and (layout_y == mapped[1]).all() and (x0 == 1).all()
    result = pickle.loads(pickle.dumps(lasso(A, y.reshape(2, 4, 8), np.full((2, 4), 0.05), 1e-10)))
    np.testing.assert_allclose(result.x.reshape(8, 16), expected, atol=1e-5)
    assert result.gap.shape == result.lam.shape == result.iterations.shape == (2, 4)
    assert lasso(A, y[:0]).x.shape == lasso(A, y[:0], 1).x.shape == (0, 16)


@ALGORITHMS
def test_warm_start_prepared_solver_and_path(field):
    A, _, y = make_problem(40, 100, 6, is_complex=field is complex)
    solver, cold = pycsx.Lasso(A), lasso(A, y, 0.02, 1e-8)
    np.testing.assert_allclose(solver(y[0], 0.02, 1e-8).x, cold.x[0], atol=1e-4)
    assert not solver(y, 0.02, x0=cold.x).iterations.any()
    assert pickle.loads(pickle.dumps(solver))(y, 0.02).converged.all()
    path = pycsx.lasso_path(A, y, count=6, depth=0.01)
    assert path.x.shape == (6, 3, 100) and np.abs(path.x[0]).max() < 1e-9
    np.testing.assert_allclose(path.lam[0], np.abs(y @ A.conj()).max(axis=1))
    assert compute_relative_gap(A, y, path.x, path.lam[..., None]).max() < 1.01e-4


@pytest.mark.parametrize("basis", [None, "haar"])
@pytest.mark.parametrize("convert", [np.float32, np.float64, torch.tensor])
def test_prepared_solver_matches_lasso_on_small_batches(basis, convert):
    A, _, y = map(convert, make_problem(20, 32, 3))
    solver = pycsx.Lasso(A, basis)
    solver(y, 0.05)
    for signals in (y[0], y, y[:, None], y[::2], y[:0]):
        actual, expected = solver(signals, 0.05, 1e-6), lasso(A, signals, 0.05, 1e-6, basis=basis)
        for name in ("x", "coefficients", "converged", "gap", "lam"):
            assert type(getattr(actual, name)) is type(y)
            torch.testing.assert_close(
                getattr(actual, name), getattr(expected, name), atol=1e-4, rtol=0
            )
    with pytest.warns(pycsx.ConvergenceWarning, match="1 had NaN"):
        solver(y[0] * np.nan, 0.05)
    with pytest.raises(ValueError, match="lam must be finite"):
        solver(y, -1.0)


@pytest.mark.parametrize("convert", [np.float32, np.asfortranarray, torch.tensor])
@pytest.mark.parametrize("lam", [0.05, None])
def test_shortcut_for_one_signal_matches_the_driver(convert, lam):
    A, _, y = map(convert, make_problem(20, 80, 3, 1))
    for signal, positive in (y, False), (y[0], True):
        actual = lasso(A, signal, lam, positive=positive)
        expected = lasso(A, signal, lam, positive=positive, max_iter=100_000)
        for name in pycsx.solvers.Result.__slots__:
            assert type(getattr(actual, name)) is type(y)
            torch.testing.assert_close(getattr(actual, name), getattr(expected, name))
    with pytest.raises(ValueError, match="A must be finite"):
        lasso(A * np.nan, y, lam)


@ALGORITHMS
def test_refit_is_least_squares_on_the_support(field):
    A, _, y = make_problem(40, 100, 5, is_complex=field is complex)
    for row, x, plain in zip(y, lasso(A, y, 0.1, refit=True).x, lasso(A, y, 0.1).x, strict=True):
        assert not x[plain == 0].any()
        np.testing.assert_allclose(
            x[plain != 0], np.linalg.lstsq(A[:, plain != 0], row)[0], atol=1e-6
        )


def test_joint_sparsity_and_groups_match_scikit_learn():
    A, _, y = make_problem(30, 50, 3, 4)
    peer = linear_model.MultiTaskLasso(0.1 / 30, fit_intercept=False, tol=1e-12).fit(A, y.T).coef_
    joint = lasso(A, y, 0.1, 1e-10, joint=True)
    assert joint.gap.shape == ()
    np.testing.assert_allclose(joint.x, peer, atol=1e-5)
    grouped = lasso(np.kron(np.eye(4), A), y.ravel(), 0.1, 1e-10, groups=np.arange(200) % 50)
    np.testing.assert_allclose(grouped.x, peer.ravel(), atol=1e-5)


@pytest.mark.parametrize("large", [False, True], ids=["dense", "matrix-free"])
@pytest.mark.parametrize("kind", ["hadamard", "dct", "fourier", "real", "sparse", "pylops"])
def test_operators_with_a_basis(kind, large):
    shape, m = ((64, 64), 1500) if large else ((16, 16), 100)
    mask, n = sensing.random_mask(shape, m), np.prod(shape)
    sparse = scipy.sparse.random(m, n, 20 / m, "csr", random_state=0)
    sparse.data -= 0.5
    A = {
        "hadamard": lambda: sensing.Hadamard(mask),
        "dct": lambda: sensing.DCT(mask),
        "fourier": lambda: sensing.Fourier(mask),
        "real": lambda: sensing.Fourier(mask, real=True),
        "sparse": lambda: sparse,
        "pylops": lambda: pylops.MatrixMult(sparse),
    }[kind]()
    coefficients = torch.randn(2, *shape).double() * (torch.rand(2, *shape) < 0.02)
    coefficients[:, : shape[0] // 2, : shape[1] // 2] = 0  # a random mask misses coarse scales
    x = sensing.Wavelet(shape, "db4")(coefficients).numpy()
    solver = pycsx.Lasso(A, "db4", shape)
    result = solver(sensing.as_operator(A, shape)(x), 1e-3)
    pickle.dumps(solver)
    assert result.converged.all() and np.isrealobj(result.x) == (kind != "fourier")
    assert np.linalg.norm(result.x - x) < 0.02 * np.linalg.norm(x)
    assert np.abs(result.coefficients - coefficients.numpy()).max() < 0.05


def test_memory_is_bounded():
    growth = run_python("""
import resource, numpy as np, pycsx, pywt.data
from pycsx import sensing
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
f, image = np.fft.fftfreq(512), pywt.data.camera().astype(np.float32) / 255
density = 1 / (f[:, None]**2 + f**2 + 1e-3)
A = sensing.Fourier(sensing.random_mask((512, 512), 65536, density=density))
before = peak()
assert np.abs(pycsx.lasso(A, A(image), 0.01, 0.01, basis="db4").x - image).mean() < 0.03
A = sensing.Gaussian(100, 100_000).matrix
assert pycsx.lasso(A, A[:, :20].T, 0.1).converged.all()
print(peak() - before)
""")
    assert float(growth) < 250


def test_keyboard_interrupt_stops_the_native_kernel():
    stopped = run_python("""
import signal, pycsx, torch
A, y = torch.randn(2000, 9000), torch.randn(400, 2000)
pycsx.lasso(A[:5, :5], y[0, :5], 1)
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_VIRTUAL, 1)
try:
    pycsx.lasso(A, y, 1e-3)
except KeyboardInterrupt:
    print("stopped")
""")
    assert stopped == "stopped"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.ones(5)}, r"y must have shape \(\.\.\., 3\).*\(3, 5\), got \(5,\)"),
        ({"lam": -1}, "lam must be finite and not negative, got -1"),
        ({"lam": np.ones(3)}, r"lam must be a number or have shape \(2,\).*got \(3,\)"),
        ({"A": np.full((3, 5), np.nan)}, "A must be finite.*15 entries"),
        ({"A": np.full((3, 5), np.inf), "lam": None}, "A must be finite"),
        ({"A": np.full((3, 5), np.nan, complex)}, "A must be finite"),
        ({"y": np.ones(3, complex), "positive": True}, "positive=True needs real signals"),
        ({"weights": -np.ones(5)}, "weights must be finite and not negative"),
        ({"weights": np.arange(5), "groups": np.zeros(5)}, "equal within each group"),
        ({"x0": np.ones(3)}, r"x0 must have shape \(\.\.\., 5\)"),
        ({"tol": 0}, "tol must be between 0 and 1"),
        ({"basis": "fourier"}, "must be haar, dbN"),
        ({"shape": (2, 2)}, r"A of shape \(3, 5\), got \(2, 2\)"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lasso(**{"A": np.ones((3, 5)), "y": np.ones((2, 3)), "lam": 1} | options)
