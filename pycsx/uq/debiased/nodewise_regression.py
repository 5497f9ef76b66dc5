"""Regresses each column of a matrix on the others, by forward selection."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from pycsx._core.linalg import multiply_real_parts
from pycsx.ops.matmul import matmul

_CHUNK_VALUES = 1 << 18
_MIN_RESIDUAL_ENERGY = 1e-8
_SQUARED_NORMAL_MEDIAN = {False: 0.6745**2, True: math.log(2)}  # by whether it is complex


def compute_nodewise_residuals(matrix: Tensor) -> Tensor:
    """Return `[N, m]`: each unit column less its regression on the columns it correlates with.

    Regressors are added one at a time while their correlation is significant. The residual is zero
    for a column that others explain completely, or that needs too many of them.
    """
    columns, conjugate = matrix.mT.contiguous(), matrix.conj().resolve_conj()
    chunks = torch.arange(len(columns), device=matrix.device).split(
        max(1, _CHUNK_VALUES // len(matrix))
    )
    return torch.cat([_regress_columns(indices, columns, conjugate) for indices in chunks])


def _regress_columns(indices: Tensor, columns: Tensor, conjugate: Tensor) -> Tensor:
    (n, m), residuals, is_complex = columns.shape, columns[indices], columns.is_complex()
    # By chance, about one column in ten has a squared correlation above this many variances.
    threshold = math.log(10 * n) if is_complex else NormalDist().inv_cdf(0.05 / n) ** 2
    output, active = torch.zeros_like(residuals), torch.arange(len(indices), device=indices.device)
    regressors = columns.new_empty(len(indices), 0, m)  # orthonormal
    for _ in range(max(2, min(m // 4, 64))):
        energy = multiply_real_parts(residuals, residuals).sum(dim=1)
        products = matmul(residuals, conjugate)
        squares = multiply_real_parts(products, products).div_(energy[:, None])
        squares.scatter_(1, indices[active, None], 0)
        # An ill-conditioned matrix raises all correlations equally. Its spectrum accounts for that.
        median = squares.median(dim=1).values
        null_variance = (median / _SQUARED_NORMAL_MEDIAN[is_complex]).clamp_min(1 / m)
        max_square, best_index = squares.max(dim=1)
        has_energy = energy > _MIN_RESIDUAL_ENERGY
        continues = has_energy & (max_square > (threshold * null_variance).clamp_max(0.8))
        output[active[has_energy & ~continues]] = residuals[has_energy & ~continues]
        if not continues.any():
            break
        active, residuals, regressors = (
            part[continues] for part in (active, residuals, regressors)
        )
        added = columns[best_index[continues], None]
        added = torch.nn.functional.normalize(added - (added @ regressors.mH) @ regressors, dim=2)
        residuals = residuals - ((residuals[:, None] @ added.mH) @ added)[:, 0]
        regressors = torch.cat([regressors, added], dim=1)
    return output
