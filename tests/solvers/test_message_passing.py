import numpy as np
import pytest
import torch

import pycsx
from pycsx import amp, sensing, vamp
from pycsx.solvers.algorithms.message_passing import compute_minimax_threshold
from tests.helpers import compute_error, compute_nmse_db, make_sparse_signals, measure_with_noise
from tests.solvers.certificate import compute_relative_gap, make_problem

IGNORE_NON_CONVERGENCE = pytest.mark.filterwarnings("ignore::pycsx.ConvergenceWarning")
SOLVERS = pytest.mark.parametrize("solve", [amp, vamp])


def compute_expected_error(denoise, variance, density=0.1):
    """The mean squared error of a scalar denoiser on Bernoulli-Gaussian signals, by quadrature."""
    grid = np.linspace(-6, 6, 1201)
    weights = np.exp(-(grid**2) / 2) / np.exp(-(grid**2) / 2).sum()
    noise = grid * variance**0.5
    active = weights @ (denoise(grid[:, None] + noise, variance) - grid[:, None]) ** 2 @ weights
    return density * active + (1 - density) * denoise(noise, variance) ** 2 @ weights


def compute_posterior_mean(r, variance):
    exponent = np.minimum(r**2 / 2 * (1 / variance - 1 / (1 + variance)), 50)
    odds = np.exp(exponent) * (variance / (1 + variance)) ** 0.5 / 9
    return odds / (1 + odds) * r / (1 + variance)


@IGNORE_NON_CONVERGENCE
def test_soft_amp_follows_state_evolution():
    noise, mse = 1e-3, 0.1
    A, x, y = (torch.tensor(a).float() for a in make_problem(1500, 3000, 300, 30, noise=noise**0.5))

    def soft_threshold(r, variance):
        return np.sign(r) * np.maximum(np.abs(r) - 1.2 * variance**0.5, 0)

    for iteration in range(1, 13):
        mse = compute_expected_error(soft_threshold, noise + 2 * mse)
        if iteration in (1, 2, 4, 8, 12):
            actual = compute_nmse_db(amp(A, y, "soft", 1e-9, iteration, threshold=1.2).x, x)
            assert actual == pytest.approx(10 * np.log10(mse / 0.1), abs=0.5)


@SOLVERS
@pytest.mark.parametrize("noise", [2e-3, 2e-5])
def test_self_tuning_reaches_state_evolutions_fixed_point(solve, noise):
    A, x, mse = sensing.Gaussian(400, 800), make_sparse_signals(60, 800), 0.1
    for _ in range(25):
        mse = compute_expected_error(compute_posterior_mean, noise + 2 * mse)
    result = solve(A, A(x) + noise**0.5 * torch.randn(60, 400))
    assert result.converged.all()
    assert compute_nmse_db(result.x, x) == pytest.approx(10 * np.log10(mse / 0.1), abs=0.6)


def test_minimax_threshold_is_on_the_donoho_tanner_curve():
    assert compute_minimax_threshold(0.5)[1] == pytest.approx(0.3857, abs=1e-4)


@pytest.mark.parametrize("is_complex", [False, True])
def test_soft_amp_ends_on_a_lasso_solution(is_complex):
    A, _, y = make_problem(150, 300, 12, 4, is_complex)
    result = amp(A, y, "soft", 1e-9, 2000)
    assert compute_relative_gap(A, y, result.x, result.lam[:, None]).max() < 1e-4


@IGNORE_NON_CONVERGENCE
@SOLVERS
@pytest.mark.parametrize("denoiser", ["soft", "bernoulli-gaussian"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_backends_agree(device, route, solve, denoiser, is_complex):
    A, _, y = map(torch.tensor, make_problem(35, 50, 3, 13, is_complex))
    actual = solve(A.to(device), y.to(device), denoiser, 1e-2, 12)
    route(pycsx.ops.backend.load_cpu_backend("baseline"))
    expected = [solve(A, row, denoiser, 1e-2, 12) for row in y]
    assert compute_error(actual.x, torch.stack([single.x for single in expected])) < 1e-8
    assert actual.iterations.tolist() == [int(single.iterations) for single in expected]


@IGNORE_NON_CONVERGENCE
@pytest.mark.parametrize(("m", "n"), [(3, 5), (64, 128), (131, 201)])
def test_packed_products_match_those_of_one_signal(m, n):
    """A batch skips the zeros of x by masks, in blocks of 64 rows and panels of columns."""
    A, _, y = make_problem(m, n, 1 + m // 10, 53)
    expected = np.stack([amp(A, row, "soft", 1e-2, 6).x for row in y[::13]])
    np.testing.assert_allclose(amp(A, y, "soft", 1e-2, 6).x[::13], expected, atol=1e-9)


@IGNORE_NON_CONVERGENCE
@pytest.mark.parametrize("kind", ["ill-conditioned", "binary"])
def test_amp_reports_divergence_where_vamp_converges(kind):
    U, _, V = torch.linalg.svd(torch.randn(125, 250), full_matrices=False)
    A = (V > 0).float() if kind == "binary" else U * torch.logspace(0, -2, 125) @ V
    y = measure_with_noise(A, x := make_sparse_signals(20, 250, density=0.06), 50)
    with pytest.warns(pycsx.ConvergenceWarning, match="diverged: use pycsx.vamp"):
        result = amp(A, y)
    assert not result.converged.any() and result.x[result.gap.isnan()].isnan().all()
    assert compute_nmse_db(vamp(A, y).x, x) < -25


@IGNORE_NON_CONVERGENCE
@SOLVERS
@pytest.mark.parametrize(
    "A",
    [
        sensing.Hadamard(sensing.random_mask(4096, 2000)),
        sensing.Fourier(sensing.random_mask((64, 64), 2000)),
        sensing.Fourier(sensing.random_mask((64, 64), 1200), real=True),
        sensing.Gaussian(300, 200),
    ],
    ids=repr,
)
def test_operators(solve, A):
    x = make_sparse_signals(3, A.shape[1], density=0.05).view(3, *A.signal_shape)
    assert compute_nmse_db(solve(A, measure_with_noise(A, x, 40)).x, x) < -40


@SOLVERS
def test_scaling_nan_and_zero(solve):
    A, x, y = make_problem(100, 200, 8, 4)
    expected = solve(A, y)
    assert expected.converged.all() and np.abs(expected.x - x).max() < 0.06
    y[0, 0], y[1] = np.nan, 0
    with pytest.warns(pycsx.ConvergenceWarning, match="1 of 4 signals.*1 had NaN"):
        actual = solve(A * 1e6, y * 1e-6)
    assert np.isnan(actual.x[0]).all() and not actual.x[1].any()
    np.testing.assert_allclose(actual.x[2:] * 1e12, expected.x[2:], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"denoiser": "hard"}, "denoiser must be one of"),
        ({"threshold": 1}, "with denoiser='soft'"),
        ({"A": np.zeros((3, 5))}, "A must not be zero"),
        ({"A": np.full((3, 5), np.nan)}, "A must be finite"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        amp(**{"A": np.ones((3, 5)), "y": np.ones(3)} | options)


@IGNORE_NON_CONVERGENCE
@pytest.mark.parametrize("solve", [amp, vamp, pycsx.omp, pycsx.lasso])
@pytest.mark.parametrize("is_complex", [False, True])
def test_column_major_matrix_gives_the_same_result_and_is_not_modified(solve, is_complex):
    A, _, y = make_problem(35, 50, 3, 2, is_complex)
    A = 3 * A
    column_major = np.asfortranarray(A)
    np.testing.assert_allclose(solve(column_major, y).x, solve(A, y).x, atol=1e-9)
    np.testing.assert_array_equal(column_major, A)


@IGNORE_NON_CONVERGENCE
@pytest.mark.parametrize("batch", [1, 3, 14])
def test_blocked_products_match_the_plain_iteration(batch):
    """A spans several blocks of rows, and the largest batch packs it into panels."""
    A, _, y = make_problem(203, 701, 15, batch)
    scale, x, z, onsager = np.linalg.norm(A) / 701**0.5, np.zeros((batch, 701)), 0, 0
    for _ in range(5):
        z = y - x @ A.T / scale + onsager * z
        r, threshold = x + z @ A / scale, 1.5 * np.square(z).mean(axis=1, keepdims=True) ** 0.5
        x = r - r.clip(-threshold, threshold)
        onsager = np.count_nonzero(x, axis=1, keepdims=True) / 203
    np.testing.assert_allclose(amp(A, y, "soft", 1e-9, 5, threshold=1.5).x, x / scale, atol=1e-10)
