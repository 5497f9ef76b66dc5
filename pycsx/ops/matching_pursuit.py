"""Orthogonal matching pursuit for a matrix with unit columns. `pycsx.omp` is its interface."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx.ops.backend import get_address, get_addresses, get_backend, validate_kernel_input
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch, define_op
from pycsx.ops.matmul import matmul

_MAX_SIZE = 2**30
_MAX_UNEXPLAINED_ENERGY = 0.05  # as in csrc/omp/pursuit.h


def solve_omp(
    y: Tensor,
    columns: Tensor,
    gram: Tensor | None,
    column_scales: Tensor,
    target_residual: float,
    max_nonzero_count: int,
    selects_count: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return x `[B, N]`, the residual norms and the non-zero counts, for real `y` `[B, m]`.

    Each row of `columns` = A' has norm 1 or 0, and `gram` is A'A or None. x is multiplied by
    `column_scales` `[N]`. csrc/omp/params.h gives the stopping rules.
    """
    run = _run_kernel if can_skip_dispatch(y, columns) else _solve_op
    return run(y, columns, gram, column_scales, target_residual, max_nonzero_count, selects_count)


def omp_reference(
    y: Tensor,
    get_columns: Callable[[Tensor], Tensor],
    correlate: Callable[[Tensor], Tensor],
    target_residual: float,
    max_nonzero_count: int,
    selects_count: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `solve_omp` without scales by Gram-Schmidt, for real or complex `y` and any operator.

    `get_columns` maps indices `[B]` to columns of A `[B, m]`, and `correlate` applies A'.
    """
    (batch, m), n = y.shape, correlate(y[:1]).shape[1]
    eps, parts = torch.finfo(y.dtype).eps, 1 + y.is_complex()
    norms = torch.linalg.vector_norm(y, dim=1, dtype=torch.promote_types(y.dtype, torch.float64))
    norms = (norms := norms.to(y.real)).where(norms.isfinite(), math.nan)
    y = (y / norms[:, None]).where(norms[:, None] > 0, 0)
    residual, energy, target_energy = y, _compute_energy(y), (target_residual / norms) ** 2
    basis, triangle = y.new_zeros(batch, 0, m), y.new_zeros(batch, 0, 0)
    support = torch.zeros(batch, 0, dtype=torch.int64, device=y.device)
    count = support.new_zeros(batch)
    score, best_score, best_energy = torch.zeros_like(energy), torch.zeros_like(energy), energy
    is_active, step_cost = energy > target_energy, 2 * math.log(n + 1)
    for step in range(1, max_nonzero_count + 1):
        if not is_active.any():
            break
        peak, index = correlate(residual).abs().max(dim=1)
        vector, overlaps = get_columns(index)[..., None], y.new_zeros(batch, step - 1, 1)
        for _ in range(2):  # one pass loses orthogonality
            overlap = basis.conj() @ vector
            vector, overlaps = vector - basis.mT @ overlap, overlaps + overlap
        pivot = _compute_energy(vector[..., 0])
        is_active = is_active & (peak > 8 * eps) & (pivot > 100 * eps)
        pivot = pivot.where(is_active, 1).sqrt()[:, None, None]
        vector = vector * (is_active[:, None, None] / pivot)
        basis = torch.cat([basis, vector.mT], dim=1)
        support = torch.cat([support, index[:, None]], dim=1)
        triangle = torch.nn.functional.pad(triangle, (0, 0, 0, 1))
        triangle = torch.cat([triangle, torch.cat([overlaps, pivot], dim=1)], dim=2)
        residual = residual - (vector @ (vector.mH @ residual[..., None]))[..., 0]
        previous_energy, energy = energy, _compute_energy(residual)
        # A complex coefficient has two degrees of freedom, so its statistic is twice as large.
        statistic = parts * (m - step) * (previous_energy / energy).log().nan_to_num(0)
        score = score + statistic - step_cost - 2.5 * (parts - 1)
        is_best = is_active & (score > best_score) if selects_count else is_active
        count, best_score = count.where(~is_best, step), score.where(is_best, best_score)
        best_energy = energy.where(is_best, best_energy)
        is_active = is_active & (energy > target_energy)
        if selects_count:
            is_unexplained = best_energy >= _MAX_UNEXPLAINED_ENERGY
            is_active &= (score >= best_score - step_cost) | is_unexplained
    is_kept = torch.arange(support.shape[1], device=y.device) < count[:, None]
    coordinates = (basis.conj() @ y[..., None]) * is_kept[..., None]
    values = torch.linalg.solve_triangular(triangle, coordinates, upper=True)[..., 0]
    x = y.new_zeros(batch, n).scatter_add_(1, support, values)
    return x * norms[:, None], best_energy.sqrt() * norms, count


def _compute_energy(rows: Tensor) -> Tensor:
    return rows.abs().square().sum(dim=1)


def _allocate_outputs(y: Tensor, columns: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    batch = y.shape[0]
    counts = y.new_empty(batch, dtype=torch.int64)
    return y.new_empty(batch, columns.shape[0]), y.new_empty(batch), counts


def _run_kernel(
    y: Tensor,
    columns: Tensor,
    gram: Tensor | None,
    column_scales: Tensor,
    target_residual: float,
    max_nonzero_count: int,
    selects_count: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, device = y.dtype, y.device
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"y must be float32 or float64, got {dtype}")
    if y.dim() != 2 or columns.dim() != 2:
        raise ValueError(f"y and columns must be matrices, got {y.shape} and {columns.shape}")
    batch, (n, m) = y.shape[0], columns.shape
    if not (0 < m < _MAX_SIZE and 0 < n < _MAX_SIZE):
        raise ValueError(f"columns must have 1 to 2^30 rows and columns, got {columns.shape}")
    if not 0 <= max_nonzero_count <= min(m, n):
        raise ValueError(f"max_nonzero_count must be 0 to {min(m, n)}, got {max_nonzero_count}")
    arguments = {
        "y": (y, (batch, m)),
        "columns": (columns, (n, m)),
        "gram": (gram, (n, n)),
        "column_scales": (column_scales, (n,)),
    }
    inputs = {
        name: validate_kernel_input(tensor, name, shape, dtype, device)
        for name, (tensor, shape) in arguments.items()
    }
    results = x, residual_norm, nonzero_count = _allocate_outputs(y, columns)
    if batch:
        backend, correlations = get_backend(y), matmul(y, columns.mT, prefers_kernel=True)
        context = backend.get_launch_context(y)
        sizes = {"batch": batch, "m": m, "n": n, "max_nonzero_count": max_nonzero_count}
        size = backend.kernels.get_omp_workspace_size(context, **sizes)
        workspace = y.new_empty(size, dtype=torch.float64) if size else None
        backend.typed[dtype].omp(
            context,
            **get_addresses(inputs),
            **sizes,
            correlations=correlations.data_ptr(),
            target_residual=target_residual,
            selects_count=selects_count,
            x=x.data_ptr(),
            residual_norm=residual_norm.data_ptr(),
            nonzero_count=nonzero_count.data_ptr(),
            workspace=get_address(workspace),
        )
    return results


_solve_op = define_op(
    "omp(Tensor y, Tensor columns, Tensor? gram, Tensor column_scales, float target_residual, "
    "int max_nonzero_count, bool selects_count) -> (Tensor, Tensor, Tensor)",
    _run_kernel,
    _allocate_outputs,
)


def _check_kernel(device: str) -> float:
    columns = torch.nn.functional.normalize(torch.randn(80, 40))
    x = torch.eye(80)[:20] + torch.eye(80)[20:40] / 2
    y, columns = (x @ columns).to(device), columns.to(device)
    actual = solve_omp(y, columns, columns @ columns.T, y.new_ones(80), 0.0, 10, True)[0]
    return compute_error(actual, x)


register_check("omp", _check_kernel)
