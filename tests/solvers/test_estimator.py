import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import ElasticNet, Lasso
from sklearn.utils.estimator_checks import parametrize_with_checks

from pycsx import LassoRegressor
from tests.solvers.certificate import make_problem


@parametrize_with_checks([LassoRegressor(tol=1e-6)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("positive", [False, True])
def test_same_fit_as_scikit_learn(positive):
    X, _, y = make_problem(50, 30, 4)
    X, y, weights = X + 1, y.T + 5, np.linspace(0, 2, 50)
    actual, expected = (
        kind(0.002, positive=positive, tol=1e-12).fit(X, y, sample_weight=weights)
        for kind in (LassoRegressor, Lasso)
    )
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-8)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-8)


def test_selects_alpha():
    X, x, y = make_problem(80, 120, 4)
    model = LassoRegressor(None).fit(X, y.T)
    assert model.alpha_.shape == (3,) and np.abs(model.coef_ - x).max() < 0.1
    expected = Lasso(model.alpha_[0], tol=1e-10, max_iter=100_000).fit(X, y[0])
    np.testing.assert_allclose(model.coef_[0], expected.coef_, atol=2e-3)


def test_intercept_is_accurate_for_many_float32_rows():
    X = np.random.default_rng(0).integers(1000, 10_000, (1_500_000, 2))
    model = LassoRegressor(1e-3).fit(X.astype(np.float32), X @ [2, -1] + 5)
    assert model.intercept_ == pytest.approx(5, abs=1e-3) and model.coef_.dtype == np.float32


@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
def test_masked_entry_is_rejected_as_nan(name):
    arguments = {"X": np.eye(3), "y": np.arange(3.0), "sample_weight": np.arange(1.0, 4)}
    arguments[name] = np.ma.masked_equal(arguments[name], 1)
    with pytest.raises(ValueError, match=r"NaN|nan"):
        LassoRegressor().fit(**arguments)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_l1_ratio_warm_start_and_dual_gap(convert):
    X, _, y = make_problem(50, 30, 4)
    X, y = X * (X > 0.05), y.T + 5
    expected = ElasticNet(0.002, l1_ratio=0.3, tol=1e-13).fit(X, y)
    actual = LassoRegressor(0.002, tol=1e-12, l1_ratio=0.3, warm_start=True).fit(convert(X), y)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(actual.predict(convert(X)), expected.predict(X), atol=1e-5)
    assert actual.dual_gap_.shape == (3,) and actual.dual_gap_.max() < 1e-12
    assert actual.n_iter_ > 1 and actual.fit(convert(X), y).n_iter_ == 1


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_one_target_is_fitted_in_place(order, fit_intercept):
    X, _, y = make_problem(41, 67, 4, 1)
    X, y = np.array(X + 1e6 * fit_intercept, order=order), y[0] + fit_intercept
    X[:, 5] = X[0, 5]
    settings = {"alpha": 0.002, "l1_ratio": 0.7, "fit_intercept": fit_intercept}
    expected = ElasticNet(tol=1e-13, max_iter=10**5, **settings).fit(X, y)
    actual = LassoRegressor(tol=1e-12, **settings).fit(X, y)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-6)
