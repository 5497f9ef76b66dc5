"""The rounds of the GPU's dense LASSO, which csrc/mixed_lasso describes.

`pycsx.solvers.MixedPrecision` is its public interface.
"""

import enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pycsx._core.arguments import NumPyArray
from pycsx._core.graphs import is_capturing_graph
from pycsx.ops._soft_threshold import soft_threshold_reference
from pycsx.ops.backend import get_address, get_backend, validate_kernel_input
from pycsx.ops.check import compute_error, register_check

MAX_DESCENT_COLUMNS = 8192  # 512 threads of 16 coordinates
_SIGNAL_SIZE = 16  # kMixedSignalSize
_GROUP_ALIGNMENT, _PLANE_ALIGNMENT = 4, 8
_MAX_DENSE_PROJECTION_SIZE = 4096
_MIN_SINGLE_TOL = 2e-5  # below this, the splitting keeps its state in float64


class Stage(enum.IntEnum):
    """The method that works on a signal."""

    NEW, DESCENT, SPLITTING, STALLED, FINISHED = range(5)


def has_mixed_lasso(x: Tensor) -> bool:
    """Return whether the native module for `x` has these kernels."""
    return "certify_lasso" in get_backend(x).kernels.KERNEL_NAMES


class GroupLayout:
    """The order of the coefficients in a plane: jagged diagonals, padded with zero columns.

    Args:
        size: The number of coefficients `N`.
        groups: Each coefficient's group `[N]` on the CPU, numbered from 0, or None.
        device: The device of the signals.
    """

    def __init__(self, size: int, groups: Tensor | None, device: torch.device) -> None:
        self._size, self.diagonal_count = size, 1
        self.plane_size = self.group_count = size + -size % _PLANE_ALIGNMENT
        self.diagonal_offsets = self._positions = self._leaders = None
        if groups is None or len(sizes := np.bincount(labels := groups.numpy())) == size:
            return
        order, starts = np.argsort(labels, stable=True), sizes.cumsum() - sizes
        by_size = np.argsort(-sizes, stable=True)
        lengths = np.bincount(sizes)[:0:-1].cumsum()[::-1]  # the groups with a member k
        lengths = lengths + -lengths % _GROUP_ALIGNMENT
        if remainder := lengths.sum() % _PLANE_ALIGNMENT:
            lengths = np.r_[lengths, _PLANE_ALIGNMENT - remainder]
        offsets = np.r_[0, lengths.cumsum()]
        positions = np.empty(size, np.int64)
        positions[order] = offsets[np.arange(size) - starts.repeat(sizes)]
        positions += np.argsort(by_size)[labels]
        self.group_count, self.diagonal_count = int(offsets[1]), len(lengths)
        self.plane_size = int(offsets[-1])
        self.diagonal_offsets = torch.from_numpy(offsets).to(device, torch.int32)
        self._positions = torch.from_numpy(positions).to(device)
        self._leaders = torch.from_numpy(order[starts[by_size]]).to(device)

    def pack_coefficients(self, values: Tensor) -> Tensor:
        """Return `values` `[..., N]` as planes `[..., plane_size]`."""
        if self._positions is None:
            return _pad_columns(values, self.plane_size, 0)
        planes = values.new_zeros(*values.shape[:-1], self.plane_size)
        return planes.index_copy_(-1, self._positions, values)

    def unpack_coefficients(self, planes: Tensor) -> Tensor:
        """Invert `pack_coefficients`."""
        if self._positions is None:
            return planes[..., : self._size]
        return planes.index_select(-1, self._positions)

    def pack_weights(self, weights: Tensor) -> Tensor:
        """Return `weights` `[..., N]`, which are equal within groups, as `[..., group_count]`."""
        leaders = weights if self._leaders is None else weights.index_select(-1, self._leaders)
        return _pad_columns(leaders, self.group_count, torch.inf)


def _pad_columns(values: Tensor, count: int, value: float) -> Tensor:
    missing = count - values.shape[-1]
    return pad(values, (0, missing), value=value) if missing else values


class MixedMatrix:
    """A real matrix with normalized columns, and its 16-bit derived matrices.

    Args:
        matrix: In float64. Its columns are one plane of `layout`, or two for a complex matrix.
        layout: The order of the columns.
        plane_count: The number of planes in a signal.

    Attributes:
        gram: The float16 Gram matrix if greedy descent applies, else None.
    """

    def __init__(self, matrix: Tensor, layout: GroupLayout, plane_count: int) -> None:
        self.matrix, self.layout, self.plane_count = matrix, layout, plane_count
        self.gram = None
        if plane_count == layout.diagonal_count == 1 and layout.plane_size <= MAX_DESCENT_COLUMNS:
            rounded = matrix.half()
            self.gram = rounded.mT @ rounded
        self._projections: dict[float, list[Tensor]] = {}

    def get_projection(self, rho: float) -> list[Tensor]:
        """Return one or two bfloat16 factors of `A' (A A' + rho)^-1 A`."""
        if rho in self._projections:
            return self._projections[rho]
        matrix, (m, n) = self.matrix, self.matrix.shape
        gram = matrix @ matrix.mT if m <= n else matrix.mT @ matrix
        gram.diagonal().add_(rho)
        lower = torch.linalg.cholesky_ex(gram).L  # `cholesky` would synchronize
        if m > n:
            identity = torch.eye(n, dtype=matrix.dtype, device=matrix.device)
            inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
            factors = [torch.addmm(identity, inverse.mT, inverse, alpha=-rho).bfloat16()]
        else:
            root = torch.linalg.solve_triangular(lower, matrix, upper=False)
            if n < 4 * m and n <= _MAX_DENSE_PROJECTION_SIZE:
                factors = [(root.mT @ root).bfloat16()]
            else:
                root = pad(root.bfloat16(), (0, 0, 0, -m % _PLANE_ALIGNMENT))
                factors = [root.mT, root]
        if not is_capturing_graph(matrix):  # the values exist only after a replay
            self._projections[rho] = factors
        return factors


class Limits(NamedTuple):
    """When the signals of a `MixedSolve` stop. The names are those of `MixedLassoParams`."""

    tol: float
    max_iter: int
    is_single: bool
    has_fallback: bool
    rank: int = 0


class MixedSolve:
    """The state of a batch of signals, in float64. Only `read_stages` synchronizes.

    Args:
        matrix: The normalized matrix.
        y: The measurements `[B, planes * m]`, with norms of 1 or 0.
        weights: `[group_count]` or `[B, group_count]`.
        x0: The starting points `[B, planes * plane_size]`, which are overwritten, or None.
        positive: Whether the coefficients are constrained to be non-negative.
        limits: The stopping criteria.

    Attributes:
        x: The coefficients `[B, planes * plane_size]`.
        stages: Each signal's `Stage` `[B]`.
        iterations: `[B]`.
        gap: `[B]`.
        lam: `[B]`. The caller sets it before `start`, unless `limits.rank` selects it.
    """

    def __init__(
        self,
        matrix: MixedMatrix,
        y: Tensor,
        weights: Tensor,
        x0: Tensor | None,
        positive: bool,
        limits: Limits,
    ) -> None:
        layout, batch, real = matrix.layout, len(y), (torch.float64, y.device)
        size, (m, n) = matrix.plane_count * layout.plane_size, matrix.matrix.shape
        weights_shape = (batch, layout.group_count)[-weights.dim() :]
        self._y: Any = validate_kernel_input(y, "y", (batch, size // n * m), *real)
        self._weights = validate_kernel_input(weights, "weights", weights_shape, *real)
        x0 = validate_kernel_input(x0, "x0", (batch, size), *real)
        self.x, self._is_cold = y.new_zeros(batch, size) if x0 is None else x0, x0 is None
        signals = y.new_zeros(batch, _SIGNAL_SIZE)
        self.stages, self.iterations, self.gap, self.lam = signals[:, :4].unbind(1)
        is_single = limits.is_single and limits.tol >= _MIN_SINGLE_TOL
        self._state_dtype = torch.float32 if is_single else torch.float64
        self._matrix, self._backend = matrix, get_backend(y)
        self._kernels = self._backend.typed[self._state_dtype]
        self._context = self._backend.get_launch_context(y)
        self._state: Tensor | None = None
        self._row_signals: Tensor | None = None
        self._fields: dict[str, Any] = {
            "plane_count": matrix.plane_count,
            "plane_size": layout.plane_size,
            "group_count": layout.group_count,
            "diagonal_count": layout.diagonal_count,
            "diagonal_offsets": get_address(layout.diagonal_offsets),
            "residual_size": y.shape[1],
            "positive": positive,
            "signals": signals.data_ptr(),
            "x": self.x.data_ptr(),
            "weights": get_address(self._weights),
            "has_batched_weights": weights.dim() == 2,
            "row_count": batch,
            "gram": get_address(matrix.gram),
            **limits._asdict(),
            **dict.fromkeys(("state", "row_signals", "correction", "increment"), 0),
            **dict.fromkeys(("residual", "gradient", "rho", "step_count"), 0),
        }

    def start(self) -> None:
        """Compute the gap at the starting points, and select each signal's first stage."""
        self._compute_gap(self._y if self._is_cold else None)

    def run_descent_round(self) -> None:
        """Run greedy coordinate descent on the signals in `Stage.DESCENT`."""
        self._kernels.run_greedy_descent(self._context, **self._fields, step=0)
        self._compute_gap()

    def run_splitting_round(self, rho: float, step_count: int) -> None:
        """Run Douglas-Rachford steps on all running signals. No descent round may follow."""
        fields, x = self._fields, self.x
        if self._state is None:
            self._state = torch.empty_like(x, dtype=self._state_dtype)
        *first_factors, last_factor = self._matrix.get_projection(rho)
        buffers = x.new_empty(2, fields["row_count"], x.shape[1], dtype=torch.bfloat16)
        correction, increment = buffers.view(2, -1, last_factor.shape[1]).unbind()
        fields |= {
            "state": self._state.data_ptr(),
            "correction": correction.data_ptr(),
            "increment": increment.data_ptr(),
            "rho": rho,
            "step_count": step_count,
        }
        run_step = self._kernels.step_lasso_splitting
        run_step(self._context, **fields, step=0)
        for step in range(1, step_count + 1):
            product = increment @ first_factors[0] if first_factors else increment
            correction.addmm_(product, last_factor, alpha=-1)
            run_step(self._context, **fields, step=step)
        self._compute_gap()

    def read_stages(self) -> NumPyArray:
        """Return each signal's `Stage`, and drop those that have stopped from later products."""
        stages = self.stages.numpy(force=True).astype(np.int8)
        running = np.flatnonzero(stages <= Stage.SPLITTING)
        if 0 < len(running) < self._fields["row_count"]:
            self._row_signals = torch.from_numpy(running).to(self.x.device, non_blocking=True)
            self._fields |= {"row_count": len(running), "row_signals": self._row_signals.data_ptr()}
        return stages

    def _compute_gap(self, residual: Tensor | None = None) -> None:
        matrix, (m, n) = self._matrix.matrix, self._matrix.matrix.shape
        if residual is None:
            x, y = self.x, self._y
            if (indices := self._row_signals) is not None:
                x, y = x.index_select(0, indices), y.index_select(0, indices)
            residual = torch.addmm(y.view(-1, m), x.view(-1, n), matrix.mT, alpha=-1)
        self._gradient = residual.view(-1, m) @ matrix  # the next round reads it
        self._fields |= {"residual": residual.data_ptr(), "gradient": self._gradient.data_ptr()}
        self._kernels.certify_lasso(self._context, **self._fields, step=0)


def _check_kernel(device: str) -> float | None:
    """Return the error in the fixed-point condition, after each method on its own."""
    A = torch.nn.functional.normalize(torch.randn(40, 80, dtype=torch.float64), dim=0)
    y, lam, errors = torch.nn.functional.normalize(torch.randn(4, 40).double()), 0.1, []
    if not has_mixed_lasso(A.to(device)):
        return None
    matrix = MixedMatrix(A.to(device), GroupLayout(80, None, torch.device(device)), 1)
    for uses_descent in (True, False):
        inputs = y.to(device), torch.ones(80, dtype=torch.float64, device=device)
        solve = MixedSolve(matrix, *inputs, None, False, Limits(1e-5, 1000, False, False))
        solve.lam.fill_(lam)
        solve.start()
        for _ in range(20):
            solve.run_descent_round() if uses_descent else solve.run_splitting_round(0.5, 20)
        x = solve.x.cpu()
        errors.append(compute_error(soft_threshold_reference(x + (y - x @ A.T) @ A, lam), x))
    return float(np.max(errors))


register_check("mixed-precision lasso", _check_kernel)
