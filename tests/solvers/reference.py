"""Textbook ADMM on dense matrices, which shares no code with the solvers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Term(NamedTuple):
    """`value(matrices @ x)`, for `matrices` `[components, rows, N]`."""

    matrices: np.ndarray
    value: Callable
    prox: Callable


def make_differences(shape):
    """Return the forward differences `[axes, N, N]`."""
    images = np.eye(np.prod(shape)).reshape(*shape, -1)
    parts = [np.diff(images, axis=a, append=images.take([-1], a)) for a in range(len(shape))]
    return np.stack(parts).reshape(len(shape), len(images.T), -1)


def make_norm(matrices):
    return Term(
        matrices,
        lambda z: np.linalg.norm(z, axis=0).sum(),
        lambda z, step: z * (1 - step / np.maximum(np.linalg.norm(z, axis=0), step)),
    )


def make_ridge(weight, size):
    return Term(
        np.eye(size)[None],
        lambda z: weight * np.linalg.norm(z) ** 2 / 2,
        lambda z, step: z / (1 + weight * step),
    )


def make_box(upper, size):
    return Term(
        np.eye(size)[None],
        lambda z: 0 if z.min() > -1e-7 and z.max() < upper + 1e-7 else np.inf,
        lambda z, step: z.clip(0, upper),
    )


def make_huber(size):
    return Term(
        np.eye(size)[None],
        lambda z: np.where(abs(z) < 1, z**2 / 2, abs(z) - 0.5).sum(),
        lambda z, step: np.where(abs(z) < 1 + step, z / (1 + step), z - step * np.sign(z)),
    )


def compute_objective(A, y, lam, terms, x):
    penalty = sum(term.value(term.matrices @ x) for term in terms)
    return np.linalg.norm(y - A @ x) ** 2 / 2 + lam * penalty


def compute_minimum(A, y, lam, terms, is_real):
    """Return the objective after 1,500 iterations."""
    gram, correlation, rho = A.conj().T @ A, A.conj().T @ y, 5 * lam
    gram, correlation = (gram.real, correlation.real) if is_real else (gram, correlation)
    stacked = np.concatenate([term.matrices.reshape(-1, len(gram)) for term in terms])
    offsets = np.cumsum([term.matrices[..., 0].size for term in terms])[:-1]
    inverse = np.linalg.pinv(gram + rho * stacked.T @ stacked)
    z = u = np.zeros(len(stacked))
    for _ in range(1500):
        x = inverse @ (correlation + rho * stacked.T @ (z - u))
        v = stacked @ x + u
        parts = zip(terms, np.split(v, offsets), strict=True)
        z = np.concatenate(
            [t.prox(part.reshape(len(t.matrices), -1), lam / rho).ravel() for t, part in parts]
        )
        u = v - z
    return compute_objective(A, y, lam, terms, x)
