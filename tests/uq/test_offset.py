"""`debiased_lasso` for matrices with a non-zero mean, for an offset in y, and as a regression."""

import numpy as np
import pandas
import pytest
import scipy.stats
import sklearn.datasets
import torch

from pycsx import sensing, uq
from tests.uq.problems import MASK, OPERATORS, N, measure_coverage

GENERATOR = torch.Generator().manual_seed(0)
NORMAL = torch.randn(72, N, generator=GENERATOR)
BINARY = (torch.rand(72, N, generator=GENERATOR) < 0.5).float()
MATRICES = {
    "binary": BINARY,
    "small mean": NORMAL + 0.15,
    "large mean": NORMAL + 100,
    "column means": NORMAL + torch.linspace(-5, 5, N),
    "row means": NORMAL + torch.linspace(-3, 3, 72)[:, None],
    "block means": NORMAL + 3 * torch.block_diag(*[torch.ones(18, 32)] * 4),
    "constant column": torch.cat([torch.ones(72, 1), BINARY[:, 1:]], dim=1),
    "complex": torch.complex(BINARY, NORMAL + 1),
}


def draw_nonnegative(A, count=200, sigma=0.03, basis=None):
    A = sensing.as_operator(A)
    x = torch.randn(count, N).abs() * (torch.rand(count, N) < 0.08)
    y = A(x if basis is None else sensing.as_basis(basis, N)(x))
    return x, y + sigma * torch.randn_like(y)


def fit_least_squares(A, y):
    solution, (energy,), *_ = np.linalg.lstsq(A, y)
    df = A.shape[0] - A.shape[1]
    return solution, np.sqrt(energy / df * np.diag(np.linalg.inv(A.T @ A))), scipy.stats.t(df)


@pytest.mark.parametrize("name", MATRICES)
def test_covers_nonnegative_signals_with_a_nonzero_mean(name):
    x, y = draw_nonnegative(MATRICES[name], 40 if name == "complex" else 200)
    overall, nonzero, width = measure_coverage(uq.debiased_lasso(MATRICES[name], y), x)
    assert min(overall, nonzero) > 0.93 and width < 1.3


@pytest.mark.parametrize(
    ("A", "basis", "offset"),
    [
        (NORMAL, None, 0.1),
        (NORMAL, None, 1000.0),
        (BINARY, None, -20.0),
        (BINARY, "db4", 5.0),
        (-3 * sensing.DCT(MASK), None, 5.0),
        (sensing.Hadamard(MASK), "db4", 5.0),
        (OPERATORS["fourier-real"][0], "db4", 2 + 3j),
    ],
)
def test_an_offset_is_detected_and_fitted(A, basis, offset):
    x, y = draw_nonnegative(A, basis=basis)
    solver = uq.DebiasedLasso(A, basis=basis)
    expected, actual = solver(y), solver(y + offset)
    assert min(actual.coefficients.coverage(x)) > 0.93
    assert actual.radius.median() < 1.1 * expected.radius.median()
    assert actual.intercept.coverage(torch.full((len(y),), offset))[0] > 0.85
    assert (expected.intercept.radius > 0).float().mean() < 0.1
    noise = solver.noise_level(y[:50]).mean().item()
    assert solver.noise_level(y[:50] + offset).mean() == pytest.approx(noise, rel=0.1)


@pytest.mark.parametrize("A", [NORMAL, torch.randn(200, N, generator=GENERATOR)])
def test_each_signal_has_its_own_offset(A):
    y = draw_nonnegative(A, 3)[1].double() + torch.tensor([[0], [7], [-300]])
    intervals = uq.debiased_lasso(A, y)
    assert intervals.intercept.center.tolist() == pytest.approx([0, 7, -300], abs=0.05)
    for index, signal in enumerate(y):
        single = uq.debiased_lasso(A, signal)
        torch.testing.assert_close(single.radius, intervals.radius[index], rtol=0.02, atol=0)


@pytest.mark.parametrize(("name", "offset"), [("hadamard", 5), ("fourier-real", 2 + 3j)])
def test_an_offset_that_equals_a_column_affects_only_that_entry(name, offset):
    A = OPERATORS[name][0].split_scale()[1]
    x, y = draw_nonnegative(A)
    intervals = uq.debiased_lasso(A, y + offset)
    assert intervals.radius.isfinite().all() and intervals.covers(x)[:, 1:].float().mean() > 0.93
    intervals = uq.debiased_lasso(A, y + offset, intercept=True)
    assert intervals.radius[:, 0].isinf().all() and intervals.radius[:, 1:].isfinite().all()
    assert min(intervals.coverage(x)) > 0.93


@pytest.mark.parametrize("intercept", [None, True, False])
def test_the_diabetes_data_agree_with_least_squares(intercept):
    A, y = sklearn.datasets.load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    columns = A if intercept is False else pandas.concat([y.rename("intercept") * 0 + 1, A], axis=1)
    solution, deviation, student = fit_least_squares(columns.to_numpy(), y.to_numpy())
    radius, p_values = student.ppf(0.975) * deviation, 2 * student.sf(abs(solution) / deviation)
    intervals = uq.debiased_lasso(A, y, intercept=intercept)
    np.testing.assert_allclose(intervals.radius, radius[-10:], rtol=1e-8)
    rows = [line.split() for line in intervals.summary().splitlines()[1:]]
    assert [row[0] for row in rows] == list(columns)
    expected = np.c_[solution, deviation, p_values, solution - radius, solution + radius]
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), expected, rtol=1e-4)


def test_a_known_sigma_gives_normal_intervals():
    rng = np.random.default_rng(0)
    A, y, sigma = rng.normal(size=(30, 4)), rng.normal(size=(2, 30)), np.array([1.0, 3.0])
    deviation = sigma[:, None] * np.sqrt(np.diag(np.linalg.inv(A.T @ A)))
    intervals = uq.debiased_lasso(A, y, sigma=sigma, intercept=False)
    np.testing.assert_allclose(intervals.radius, scipy.stats.norm.ppf(0.975) * deviation)


@pytest.mark.parametrize("A", [NORMAL, 4 * OPERATORS["fourier-real"][0], torch.eye(N)])
def test_a_known_sigma_covers_sparse_signals(A):
    x, y = draw_nonnegative(A)
    overall, nonzero, width = measure_coverage(uq.debiased_lasso(A, y, sigma=0.03), x)
    assert min(overall, nonzero) > 0.93 and width < 1.3


def test_errors_name_the_invalid_argument():
    A = pandas.DataFrame({"a\x1b[2J": [1.0, 2, 3, 5], "b": [True, False, False, True]})
    y = pandas.Series([1.0, 2, 3, 4])
    assert "\x1b" not in uq.debiased_lasso(A, y).summary()
    for call, error_type, message in [
        (lambda: uq.debiased_lasso(A, y[::-1]), ValueError, "y must have the same index"),
        (lambda: uq.debiased_lasso(A, y.to_frame()), TypeError, "got a DataFrame"),
        (lambda: uq.debiased_lasso(A, y, intercept="auto"), TypeError, "intercept must be"),
        (lambda: uq.debiased_lasso(A, y, sigma=-1), ValueError, "sigma must be finite"),
        (lambda: uq.debiased_lasso(A, y).summary(1), IndexError, "signal must be below"),
    ]:
        with pytest.raises(error_type, match=message):
            call()
