"""The LASSO as a scikit-learn estimator."""

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.validation import check_is_fitted, validate_data

from pycsx._core.arguments import NumPyArray, fill_masked
from pycsx.ops import backend
from pycsx.solvers._lasso import make_lasso_driver
from pycsx.solvers.algorithms import SparseDescent
from pycsx.solvers.array_lasso import ArrayLasso, ArraySolution, is_plain_matrix
from pycsx.solvers.driver import Settings

_DTYPES = [np.float64, np.float32]


class LassoRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Minimizes `|y - X w - b|^2 / (2 samples) + alpha * |w|_1`, as `sklearn.linear_model.Lasso`.

    All columns of `y` are solved as one batch, in float64 whatever the dtype of `X`.

    Args:
        alpha: The penalty weight, or None to select each target's from the data.
        fit_intercept: Whether to fit `b`.
        positive: Whether to constrain `w` to be non-negative.
        tol: The largest duality gap, as a fraction of the objective.
        max_iter: The iteration limit for each target. Default: that of `pycsx.lasso`.
        l1_ratio: Below 1, the penalty is that of `sklearn.linear_model.ElasticNet`.
        warm_start: Whether `fit` starts from the previous `coef_`.

    Attributes:
        coef_: `w`, `[features]` or `[targets, features]`.
        intercept_: `b`, a number or `[targets]`.
        alpha_: The penalty weight that was used, a number or `[targets]`.
        gap_: The duality gap divided by the objective, a number or `[targets]`.
        dual_gap_: The duality gap itself.
        n_iter_: The largest iteration count.

    >>> LassoRegressor(alpha=0.1).fit([[0.0], [1.0], [2.0]], [0.0, 1.0, 2.0]).coef_.round(2)
    array([0.85])
    """

    def __init__(
        self,
        alpha: float | None = 1.0,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float = 1e-4,
        max_iter: int | None = None,
        l1_ratio: float = 1.0,
        warm_start: bool = False,
    ) -> None:
        self.alpha, self.fit_intercept, self.positive = alpha, fit_intercept, positive
        self.tol, self.max_iter = tol, max_iter
        self.l1_ratio, self.warm_start = l1_ratio, warm_start

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(
        self, X: npt.ArrayLike, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> LassoRegressor:
        """Fit the coefficients and the intercept.

        Args:
            X: `[samples, features]`, dense or SciPy sparse.
            y: `[samples]` or `[samples, targets]`.
            sample_weight: Non-negative weights `[samples]`. Default: equal weights.

        Returns:
            This estimator.

        Raises:
            ValueError: If an array has the wrong shape, or a NaN, infinite or masked entry, or
                `alpha` or a weight is negative.
        """
        features, targets = self._validate_training_data(X, y)
        if self.alpha is not None and not 0 <= self.alpha < math.inf:
            raise ValueError(f"alpha must be finite and not negative, got {self.alpha}")
        if not 0 <= self.l1_ratio <= 1 or (self.alpha is None and self.l1_ratio != 1):
            raise ValueError(
                f"l1_ratio must be from 0 to 1, and 1 if alpha is None, got {self.l1_ratio}"
            )
        weights = None if sample_weight is None else _normalize_weights(sample_weight, len(targets))
        # The objective is multiplied by `scale`, so that equal weights leave X unchanged.
        scale = len(targets) if weights is None else float(weights.sum())
        lam = None if self.alpha is None else float(scale * self.alpha * self.l1_ratio)
        l2 = float(scale * (self.alpha or 0) * (1 - self.l1_ratio))
        targets = targets.astype(np.float64, copy=False)
        weighted_targets = targets.T if weights is None else targets.T * weights
        target_means = weighted_targets.sum(axis=-1) * (self.fit_intercept / scale)
        targets = np.ascontiguousarray((targets - target_means).T)
        x0 = getattr(self, "coef_", None) if self.warm_start else None
        if x0 is not None and np.shape(x0) != (*targets.shape[:-1], features.shape[1]):
            x0 = None

        fit, A = None, features.astype(np.float64, copy=False)
        if weights is x0 is self.max_iter is None:
            fit = self._solve_in_place(A, targets, lam, l2)
        solution, feature_means = fit or self._solve_with_driver(A, targets, weights, lam, l2, x0)
        self.coef_ = solution.x.astype(features.dtype, copy=False)
        offsets = (self.coef_ * feature_means).sum(axis=-1)
        self.intercept_ = (target_means - offsets).astype(features.dtype)
        self.gap_, self.dual_gap_ = solution.gap[()], solution.gap * solution.objective / scale
        alpha = solution.lam / scale if lam is None else np.full_like(solution.lam, self.alpha)
        self.alpha_, self.n_iter_ = alpha[()], max(1, int(solution.iterations.max()))
        return self

    def predict(self, X: npt.ArrayLike) -> NumPyArray:
        """Return the predictions `[samples]` or `[samples, targets]` for `X` `[samples, features]`.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `X` has the wrong shape, or a NaN, infinite or masked entry.
        """
        check_is_fitted(self)
        features = validate_data(self, _unmask(X), accept_sparse="csc", dtype=_DTYPES, reset=False)
        return np.asarray(features @ self.coef_.T + self.intercept_)

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Any, NumPyArray]:
        """Check everything but the finiteness of `X`, which would take a pass of its own."""
        is_plain = is_plain_matrix(X) and type(y) is np.ndarray and y.dtype in _DTYPES
        if is_plain and y.shape == X.shape[:1] and np.isfinite(y).all():
            # That is all that `validate_data` would do, in the time of several small fits.
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
            return X, y
        return validate_data(  # type: ignore[no-any-return]
            self,
            _unmask(X),
            _unmask(y),
            accept_sparse="csc",
            dtype=_DTYPES,
            ensure_all_finite=False,
            multi_output=True,
            y_numeric=True,
        )

    def _solve_in_place(
        self, A: Any, targets: NumPyArray, lam: float | None, l2: float
    ) -> tuple[ArraySolution, NumPyArray | float] | None:
        """Return the solution and the features' means, or None if the driver is needed."""
        if not (is_plain_matrix(A) and backend.cpu.has_cpu_kernels):
            return None
        solver = ArrayLasso(
            A, self.positive, l2=l2, is_centered=self.fit_intercept, kernels=backend.cpu.kernels
        )
        solution = solver(targets, lam, self.tol)
        return solution and (solution, 0.0 if solver.means is None else solver.means)

    def _solve_with_driver(
        self,
        A: Any,
        targets: NumPyArray,
        weights: NumPyArray | None,
        lam: float | None,
        l2: float,
        x0: NumPyArray | None,
    ) -> tuple[ArraySolution, NumPyArray | float]:
        """As `_solve_in_place`, on a weighted and centered copy of `A`."""
        assert_all_finite(A, input_name="X")
        weights = np.ones(A.shape[0]) if weights is None else weights
        roots, scale = np.sqrt(weights), weights.sum()
        means, targets = (weights * (self.fit_intercept / scale)) @ A, targets * roots
        algorithms = []
        if scipy.sparse.issparse(A):
            A = A.copy()
            A.data *= roots[A.indices]
            direction = roots / math.sqrt(scale) if self.fit_intercept else None
            algorithms.append(_make_sparse_algorithm(A, direction, l2))
            A = _subtract_outer_product(A, roots, means) if self.fit_intercept else A
        else:
            A = A - means
            A *= roots[:, None]
        driver = make_lasso_driver(A, None, None, self.positive, None, l2=l2)
        driver.algorithms = [*algorithms, *driver.algorithms]
        result = driver.solve(targets, lam, None, x0, Settings(self.tol, self.max_iter))
        x = result.x
        squares = np.square(targets - (A @ x.T).T).sum(-1) + l2 * np.square(x).sum(-1)
        objective = squares / 2 + result.lam * np.abs(x).sum(-1)
        return ArraySolution(x, result.gap, result.iterations, result.lam, objective), means


def _normalize_weights(sample_weight: npt.ArrayLike, count: int) -> NumPyArray:
    """Return the weights divided by the largest."""
    weights = np.asarray(_unmask(sample_weight), np.float64)
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), got {weights.shape}")
    if not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
        raise ValueError(
            "sample_weight must be finite, not negative and not all zero, got values from "
            f"{weights.min()} to {weights.max()}"
        )
    return weights / weights.max()


def _unmask(values: npt.ArrayLike) -> npt.ArrayLike:
    """scikit-learn's validation drops a mask, but rejects NaN."""
    return fill_masked(values) if isinstance(values, np.ma.MaskedArray) else values


def _make_sparse_algorithm(
    matrix: scipy.sparse.sparray, direction: NumPyArray | None, l2: float
) -> functools.partial[SparseDescent]:
    """The kernel centers the columns itself, and needs the rows that the driver adds for `l2`."""
    if l2:
        ridge_rows = l2**0.5 * scipy.sparse.eye_array(matrix.shape[1])
        matrix = scipy.sparse.vstack([matrix, ridge_rows], format="csc")
    if direction is None:
        return functools.partial(SparseDescent, matrix)
    padded = np.pad(direction, (0, matrix.shape[0] - len(direction)))
    return functools.partial(SparseDescent, matrix, torch.from_numpy(padded))


def _subtract_outer_product(
    matrix: scipy.sparse.sparray, column: NumPyArray, row: NumPyArray
) -> LinearOperator:
    """Center a sparse matrix without making it dense."""
    return aslinearoperator(matrix) - aslinearoperator(column[:, None]) @ aslinearoperator(
        row[None]
    )
