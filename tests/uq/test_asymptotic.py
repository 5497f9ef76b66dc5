import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import sensing, uq
from tests.uq.problems import OPERATORS, draw_signals, measure_coverage


@given(
    st.integers(2, 30), st.integers(2, 40), st.booleans(), st.floats(-6, 6), st.floats(0.5, 0.999)
)
def test_matches_the_papers_formulas_in_any_scaling(m, n, is_complex, exponent, level):
    rng, scale, sigma = np.random.default_rng(m * n), 10**exponent, 0.3

    def sample_normal(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)

    A, x, x_hat, noise = (
        sample_normal(m, n),
        sample_normal(3, n),
        sample_normal(3, n),
        sample_normal(3, m),
    )
    A /= np.sqrt(np.mean(abs(A) ** 2))
    y, S = x @ A.T + noise, A.conj().T @ A / m
    z = np.sqrt(-np.log(1 - level)) if is_complex else scipy.stats.norm.ppf((1 + level) / 2)

    scaled = scale * A, scale * y, x_hat
    intervals = uq.asymptotic(*scaled, scale * sigma, level)
    np.testing.assert_allclose(intervals.center, x_hat + (y - x_hat @ A.T) @ A.conj() / m)
    np.testing.assert_allclose(intervals.radius, [sigma * np.sqrt(S.diagonal().real / m) * z] * 3)
    np.testing.assert_array_equal(uq.debias(*scaled), intervals.center)
    excludes_zero = abs(intervals.center) > intervals.radius
    np.testing.assert_array_equal(intervals.p_values() < 1 - level, excludes_zero)

    split = uq.split_error(*scaled, x)
    np.testing.assert_allclose(split.gaussian, noise @ A.conj() / m, atol=1e-9)
    np.testing.assert_allclose(split.remainder, (x - x_hat) @ (S - np.eye(n)).T, atol=1e-9)
    bound = 4 * abs(A).max() * np.sqrt(np.log(n) / m) * np.linalg.norm(x - x_hat, axis=1)
    np.testing.assert_allclose(split.bound, bound)


@pytest.mark.parametrize("name", OPERATORS)
def test_is_exact_when_there_is_no_remainder(name):
    A, is_complex = OPERATORS[name]
    operator, basis = sensing.as_operator(A), sensing.Wavelet(128, "haar", 2)
    x = draw_signals(A, 300, is_complex)[0]
    y = operator(x)
    sigma = 0.1 * float(y.std())
    intervals = uq.asymptotic(A, y + sigma * torch.randn_like(y), x, sigma, basis=basis)
    assert measure_coverage(intervals, x)[0] == pytest.approx(0.95, abs=0.01)
    assert intervals.coefficients.coverage(basis.adjoint(x))[0] == pytest.approx(0.95, abs=0.015)


def test_the_noise_estimate_is_independent_of_the_solvers_tolerance():
    A = torch.randn(100, 200, dtype=torch.float64)
    y = A[:, :5].sum(dim=1) + 0.5 * torch.randn(100)
    loose, tight = (uq.asymptotic(A, y, pycsx.lasso(A, y, 10.0, tol).x) for tol in (1e-2, 1e-8))
    assert torch.equal(loose.radius, tight.radius)
    assert loose.radius.mean() == pytest.approx(1.96 * 0.5 / 10, rel=0.2)


def test_the_bound_of_a_large_operator_needs_no_dense_matrix(monkeypatch):
    monkeypatch.delattr(sensing.Operator, "to_dense")
    A, x = sensing.DCT(sensing.random_mask(4096, 1100)), torch.eye(4096)[0]
    split = uq.split_error(A, A(x), 0 * x, x)
    assert split.bound == pytest.approx(4 * np.sqrt(2 * np.log(4096) / 1100), rel=0.01)
    assert split.remainder.abs().max() < split.bound


def test_errors_name_the_invalid_argument():
    A, y, x = torch.randn(4, 6), torch.randn(3, 4), torch.randn(3, 6)
    with pytest.raises(ValueError, match=r"x_hat must have shape \(3, 6\)"):
        uq.asymptotic(A, y, x[:2], 1.0)
    for sigma in (-1.0, float("nan"), torch.ones(4)):
        with pytest.raises(ValueError, match="sigma must be finite"):
            uq.asymptotic(A, y, x, sigma)
    with pytest.raises(ValueError, match=r"x must have shape \(3, 6\)"):
        uq.asymptotic(A, y, x, torch.ones(3)).covers(x[0])
