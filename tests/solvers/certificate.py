"""A check of a LASSO solution that shares no code with the solvers."""

import numpy as np


def make_problem(m, n, nonzero_count, batch=3, is_complex=False, noise=0.01, seed=0):
    rng = np.random.default_rng(seed)

    def sample_normal(*shape):
        return (
            rng.normal(size=(*shape, 2)) @ [1, 1j] / 2**0.5
            if is_complex
            else rng.normal(size=shape)
        )

    A, x = sample_normal(m, n) / m**0.5, sample_normal(batch, n)
    x *= rng.random((batch, n)).argsort(axis=1) < nonzero_count
    return A, x, x @ A.T + noise * sample_normal(batch, m)


def compute_objective(A, y, x, lam):
    return np.linalg.norm(y - x @ A.T, axis=-1) ** 2 / 2 + (lam * np.abs(x)).sum(axis=-1)


def compute_relative_gap(A, y, x, lam, positive=False):
    """The textbook duality gap over the objective, in float64. `lam` must be positive."""
    A, y, x = (np.asarray(v).astype(np.result_type(np.asarray(v), float)) for v in (A, y, x))
    residual = y - x @ A.T
    gradient = residual @ A.conj()
    dual = (
        residual
        / np.maximum(1, ((gradient if positive else np.abs(gradient)) / lam).max(-1))[..., None]
    )
    bound = (np.linalg.norm(y, axis=-1) ** 2 - np.linalg.norm(y - dual, axis=-1) ** 2) / 2
    return 1 - bound / compute_objective(A, y, x, lam)
