"""Attenuates the few directions of the measurements that dominate a matrix, such as its mean.

Debiasing assumes that the estimate's error is not aligned with any singular vector. A non-zero
mean breaks that: the shrinkage of a non-negative signal lies along the largest one. Multiplying A
and y by a matrix that attenuates those directions leaves x unchanged, and only reduces the noise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx.uq.debiased.dense_system import normalize_columns
from pycsx.uq.debiased.design import compute_energy, project

_MAX_ROUNDS = 6  # normalizing the columns again can expose another direction
_MAX_DIRECTIONS = 8  # per round
_MIN_ROWS_PER_DIRECTION = 10
_TRIMMED_POWER = 0.1  # relative to the mean of the other directions


class Attenuation(NamedTuple):
    """Multiplies the components along the orthonormal rows `directions` by `gain`."""

    directions: Tensor
    gain: float

    def apply(self, y: Tensor) -> Tensor:
        return y - (1 - self.gain) * project(y, self.directions)


def find_attenuations(matrix: Tensor, offset_basis: Tensor) -> list[Attenuation]:
    """Return what to apply, in order, to `y` and to the unit columns of `matrix`."""
    (m, n), attenuations = matrix.shape, []
    for _ in range(_MAX_ROUNDS if m >= _MIN_ROWS_PER_DIRECTION else 0):
        # The power of one direction has mean N / m and relative deviation sqrt(2 / N) by chance.
        directions, max_power = offset_basis, max(2, n / m * (1 + 5 * math.sqrt(2 / n)))
        if _compute_power(matrix, directions) <= len(directions) * max_power:
            directions = _find_spectral_outliers(matrix)
        if not len(directions):
            break
        power, count = _compute_power(matrix, directions), len(directions)
        other_power = float(compute_energy(matrix.mT - project(matrix.mT, directions)).sum())
        gain = math.sqrt(_TRIMMED_POWER * other_power / (m - count) * count / power)
        if not 1e-9 < gain < 1:  # A has no other directions
            break
        attenuations.append(Attenuation(directions, gain))
        matrix = normalize_columns(attenuations[-1].apply(matrix.mT).mT, has_basis=False)[0]
    return attenuations


def _compute_power(matrix: Tensor, directions: Tensor) -> float:
    return float(compute_energy(project(matrix.mT, directions)).sum())


def _find_spectral_outliers(matrix: Tensor) -> Tensor:
    """Return the left singular vectors above the first gap that chance does not explain."""
    gram, m = matrix @ matrix.mH, len(matrix)
    max_count = min(_MAX_DIRECTIONS, m // _MIN_ROWS_PER_DIRECTION)
    eigenvalues = torch.linalg.eigvalsh(gram).flip(0)[: max_count + 1]
    # The largest eigenvalues of a random matrix are about m^(-2/3) apart.
    gaps = (eigenvalues[:-1] > (1 + 5 * m ** (-2 / 3)) * eigenvalues[1:]).nonzero()
    if not len(gaps):
        return matrix.mT[:0]
    vectors: Tensor = torch.linalg.eigh(gram).eigenvectors
    return vectors[:, -1 - int(gaps[0]) :].mT
