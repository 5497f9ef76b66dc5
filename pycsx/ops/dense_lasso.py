"""The native LASSO on a real, dense matrix. `pycsx.lasso` is its public interface."""

import math

import torch
from torch import Tensor

from pycsx._core import native
from pycsx.ops._soft_threshold import soft_threshold_reference
from pycsx.ops.backend import (
    get_address,
    get_addresses,
    get_backend,
    validate_kernel_input,
)
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch, define_op

_MAX_SIZE = 2**30


def solve_dense_lasso(
    y: Tensor,
    lam: Tensor,
    columns: Tensor,
    norms: Tensor | None,
    gram: Tensor | None,
    correlations: Tensor | None,
    weights: Tensor | None,
    start: Tensor | None,
    positive: bool,
    tol: float,
    max_iter: int,
    l2: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the solutions, relative gaps and iteration counts for `y` `[B, m]` and `columns` = A'.

    The columns' `norms`, their `gram` matrix and the `correlations` A'y are optional, in float64.
    `lam` is `[B]`, or `[L, B]` for a path, whose results then have a first axis of length `L`.
    `l2` adds `0.5 * l2 * |x|^2`; the squared `norms` and the diagonal of `gram` must include it.
    """
    run = _run_solve if can_skip_dispatch(y, lam, columns, weights, start) else _solve_op
    return run(
        y, lam, columns, norms, gram, correlations, weights, start, positive, tol, max_iter, l2
    )


def search_dense_lasso(
    y: Tensor,
    residual_norms: Tensor | None,
    columns: Tensor,
    norms: Tensor | None,
    gram: Tensor | None,
    correlations: Tensor | None,
    weights: Tensor | None,
    rank: int,
    positive: bool,
    tol: float,
    max_iter: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Select each signal's lam. Return the results of `solve_dense_lasso`, and the lams.

    The lam is the one at which `|y - A x|` equals `residual_norms` `[B]`; the gap then covers the
    relative error of that equation too. If that is None, it minimizes the cross-validation risk for
    `rank` independent measurements.
    """
    run = _run_search if can_skip_dispatch(y, residual_norms, columns, weights) else _search_op
    return run(
        y,
        residual_norms,
        columns,
        norms,
        gram,
        correlations,
        weights,
        rank,
        positive,
        tol,
        max_iter,
    )


def solve_on_supports(matrix: Tensor, gram: Tensor | None, x: Tensor, b: Tensor) -> Tensor | None:
    """Solve `A'A v = b` on the support of each row of `x` `[B, n]`, on the CPU in float64.

    `gram` is optional. Returns None if one of the systems is nearly singular.
    """
    (m, n), backend, out = matrix.shape, get_backend(x), x.new_empty(x.shape)
    shapes = {"matrix": (m, n), "gram": (n, n), "x": (len(x), n), "b": (len(x), n)}
    inputs = {
        name: validate_kernel_input(tensor, name, shape, torch.float64, x.device)
        for (name, shape), tensor in zip(shapes.items(), (matrix, gram, x, b), strict=True)
    }
    is_regular = backend.kernels.solve_on_supports(
        backend.get_launch_context(x),
        **get_addresses(inputs | {"out": out}),
        batch=len(x),
        m=m,
        n=n,
    )
    return out if is_regular else None


def _allocate_outputs(
    y: Tensor, lam: Tensor, columns: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    shape = lam.shape
    return (
        y.new_empty(*shape, columns.shape[0]),
        y.new_empty(shape),
        y.new_empty(shape, dtype=torch.int64),
    )


def _allocate_search_outputs(
    y: Tensor, residual_norms: Tensor | None, columns: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lam = y.new_empty(y.shape[0])
    return *_allocate_outputs(y, lam, columns), lam


def _run_search(
    y: Tensor,
    residual_norms: Tensor | None,
    columns: Tensor,
    norms: Tensor | None,
    gram: Tensor | None,
    correlations: Tensor | None,
    weights: Tensor | None,
    rank: int,
    positive: bool,
    tol: float,
    max_iter: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lam = y.new_empty(y.shape[:1])
    inputs = y, lam, columns, norms, gram, correlations, weights, None
    lam_rule = native.LAM_MINIMUM_RISK if residual_norms is None else native.LAM_RESIDUAL_NORM
    return *_run_solve(*inputs, positive, tol, max_iter, 0.0, lam_rule, residual_norms, rank), lam


def _run_solve(
    y: Tensor,
    lam: Tensor,
    columns: Tensor,
    norms: Tensor | None,
    gram: Tensor | None,
    correlations: Tensor | None,
    weights: Tensor | None,
    start: Tensor | None,
    positive: bool,
    tol: float,
    max_iter: int,
    l2: float = 0.0,
    lam_rule: int = native.LAM_GIVEN,
    residual_norms: Tensor | None = None,
    rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, device = y.dtype, y.device
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"y must be float32 or float64, got {dtype}")
    if y.dim() != 2 or columns.dim() != 2:
        raise ValueError(f"y and columns must be matrices, got {y.shape} and {columns.shape}")
    batch, (n, m) = y.shape[0], columns.shape
    if not (0 < m < _MAX_SIZE and 0 < n < _MAX_SIZE):
        raise ValueError(f"columns must have 1 to 2^30 rows and columns, got {columns.shape}")
    if not 0 <= l2 < math.inf:
        raise ValueError(f"l2 must be finite and not negative, got {l2}")
    has_batched_weights = weights is not None and weights.dim() == 2
    weights_shape = (batch, n) if has_batched_weights else (n,)
    lam_shape = (lam.shape[0], batch) if lam.dim() == 2 else (batch,)
    inputs = {
        "columns": validate_kernel_input(columns, "columns", (n, m), dtype, device),
        "norms": validate_kernel_input(norms, "norms", (n,), torch.float64, device),
        "gram": validate_kernel_input(gram, "gram", (n, n), torch.float64, device),
        "correlations": validate_kernel_input(
            correlations, "correlations", (batch, n), torch.float64, device
        ),
        "y": validate_kernel_input(y, "y", (batch, m), dtype, device),
        "lam": validate_kernel_input(lam, "lam", lam_shape, dtype, device),
        "residual_norms": validate_kernel_input(
            residual_norms, "residual_norms", (batch,), dtype, device
        ),
        "weights": validate_kernel_input(weights, "weights", weights_shape, dtype, device),
        "x0": validate_kernel_input(start, "start", (batch, n), dtype, device),
    }
    results = x, gap, iterations = _allocate_outputs(y, lam, columns)
    if solve_count := lam.numel():
        backend = get_backend(y)
        context = backend.get_launch_context(y)
        row_count = m + n if l2 else m
        size = backend.kernels.get_lasso_workspace_size(context, batch=batch, m=row_count, n=n)
        workspace = y.new_empty(size, dtype=torch.float64) if size else None
        backend.typed[dtype].lasso(
            context,
            **get_addresses(inputs),
            batch=batch,
            m=m,
            n=n,
            lam_rule=lam_rule,
            path_length=solve_count // batch,
            rank=rank,
            has_batched_weights=has_batched_weights,
            positive=positive,
            tol=tol,
            max_iter=max_iter,
            x=x.data_ptr(),
            gap=gap.data_ptr(),
            iterations=iterations.data_ptr(),
            workspace=get_address(workspace),
            l2=l2,
            is_row_major=False,
            means=0,
            objective=0,
        )
    return results


_solve_op = define_op(
    "dense_lasso(Tensor y, Tensor lam, Tensor columns, Tensor? norms, Tensor? gram, "
    "Tensor? correlations, Tensor? weights, Tensor? start, bool positive, float tol, int max_iter,"
    " float l2=0.0) -> (Tensor, Tensor, Tensor)",
    _run_solve,
    _allocate_outputs,
)
_search_op = define_op(
    "dense_lasso_search(Tensor y, Tensor? residual_norms, Tensor columns, Tensor? norms, "
    "Tensor? gram, Tensor? correlations, Tensor? weights, int rank, bool positive, float tol, "
    "int max_iter) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_search,
    _allocate_search_outputs,
)


def _check_kernel(device: str) -> float:
    """Return the error in the fixed-point condition that characterizes the minimizer."""
    A, y, lam = torch.randn(40, 80) / 40**0.5, torch.randn(20, 40), 0.5
    problem = y.to(device), torch.full((20,), lam, device=device), A.T.to(device)
    x = solve_dense_lasso(*problem, None, None, None, None, None, False, 1e-9, 10_000)[0]
    x = x.cpu().double()
    return compute_error(soft_threshold_reference(x + (y - x @ A.double().T) @ A.double(), lam), x)


register_check("lasso", _check_kernel)
