"""The native LASSO for complex data, groups and channels, on the CPU.

`pycsx.lasso` is its public interface.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_matrix
from pycsx._core.linalg import as_real_parts
from pycsx.ops._rearrange import rearrange
from pycsx.ops.backend import get_addresses, get_backend, validate_kernel_input
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.gram import compute_gram
from pycsx.ops.matmul import matmul
from pycsx.ops.proximal import sort_groups

_MAX_SIZE = 2**30
_MIN_SPLITTING_TOL = 1e-5  # it runs in float32
_MIN_GEMM_ROWS = 12  # below this, a matrix product is slower than the kernel's own products


class _OrthogonalForm(NamedTuple):
    """`rotation` times the matrix, whose rows are orthogonal once its groups are normalized."""

    rotation: Tensor  # [parts * m, parts * m], applied to planes from the right
    columns: Tensor
    row_powers: Tensor


class GroupLassoKernel:
    """Block coordinate descent for one CPU matrix `[m, n]`, of which it keeps a float64 copy.

    In a large enough batch, signals with a dense support continue with Douglas-Rachford steps,
    whose products they share.

    Args:
        matrix: The real or complex matrix.
        groups: The group `[n]` of each column, numbered from 0, or None for one group per column.
        positive: Whether the unknowns are constrained to be non-negative.

    Raises:
        ValueError: If `matrix` is not finite or not on the CPU, or `groups` does not fit it.
    """

    def __init__(self, matrix: Tensor, groups: Tensor | None, positive: bool) -> None:
        self._m, self._n = matrix.shape
        if not (matrix.is_cpu and min(matrix.shape) > 0):
            raise ValueError(f"matrix must be non-empty and on the CPU, got {matrix.shape}")
        self._is_complex, self._positive = matrix.is_complex(), positive
        values = as_real_parts(matrix)
        columns = rearrange(values.flatten(), values.shape[1]).view(self._n, -1, self._m)
        if groups is None:
            order, offsets = torch.arange(self._n), torch.arange(self._n + 1)
        else:
            validate_kernel_input(groups, "groups", (self._n,), torch.int64, matrix.device)
            order, offsets = sort_groups(groups)
            columns = columns.index_select(0, order)
        self._order, self._offsets = order.int(), offsets.int()
        self._columns = columns.double()
        self._norms = torch.linalg.vector_norm(self._columns.flatten(1), dim=1)
        if not self._norms.isfinite().all():
            check_finite_matrix(matrix)
        self._gram: Tensor | None = None
        self._max_support_size = self._n

    def compute_gram(self) -> None:
        """Store the Gram matrix, which makes each later solve faster."""
        if self._gram is not None:
            return
        gram = compute_gram(self._columns.flatten(1))
        if self._is_complex:
            real, imaginary = self._columns.unbind(1)
            products = matmul(imaginary, real.mT)
            real_part, gram = gram, gram.new_empty(self._n, 2, self._n)
            gram[:, 0] = real_part
            torch.sub(products, rearrange(products.flatten(), self._n), out=gram[:, 1])
        self._gram = gram

    def enable_splitting(self) -> None:
        """Let dense signals switch to the splitting, which needs an eigendecomposition `[m, m]`."""
        if self._m <= self._n:
            # Beyond this size, descent needs many sweeps that each cost as much as a product.
            self._max_support_size = int(max(16, self._m / 2, 0.3 * (self._m * self._n) ** 0.5))

    def solve(
        self,
        y: Tensor,
        lam: Tensor,
        weights: Tensor | None,
        x0: Tensor | None,
        tol: float,
        max_iter: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the solutions `[B, channels, n]`, relative gaps and iteration counts.

        A gap above `tol` after fewer than `max_iter` iterations means that the signal has stalled.

        Args:
            y: The measurements `[B, channels, m]`, complex if the matrix is.
            lam: `[B]`, in the precision of `y`.
            weights: `[n]`, `[B, n]` or None; equal within each group.
            x0: The starting points `[B, channels, n]`, or None.
            tol: A signal stops once its duality gap is at most `tol` times its objective.
            max_iter: The limit on the sweeps over each signal's working set.
        """
        (batch, channel_count), m, n = y.shape[:2], self._m, self._n
        dtype, device = y.dtype.to_real(), self._columns.device
        y_dtype = y.dtype.to_complex() if self._is_complex else y.dtype
        validate_kernel_input(y, "y", (batch, channel_count, m), y_dtype, device)
        if not 0 < channel_count * max(m, n) < _MAX_SIZE:
            raise ValueError(f"y must have 1 to 2^30 values for each signal, got {y.shape}")
        weights_shape = (batch, n) if weights is not None and weights.dim() == 2 else (n,)
        parts = as_real_parts(y.flatten(0, 1)).unflatten(1, (m, 1 + y.is_complex())).mT
        planes = parts.new_empty(parts.shape, dtype=torch.float64).copy_(parts)
        x, gap = y.new_empty(batch, channel_count, n), y.new_empty(batch, dtype=dtype)
        iterations = y.new_empty(batch, dtype=torch.int64)
        tensors = {
            "columns": self._columns,
            "row_powers": None,
            "gram": self._gram,
            "y": planes,
            "correlations": self._correlate_columns(planes)
            if len(planes) >= _MIN_GEMM_ROWS
            else None,
            "lam": validate_kernel_input(lam, "lam", (batch,), dtype, device),
            "weights": validate_kernel_input(weights, "weights", weights_shape, dtype, device),
            "x0": validate_kernel_input(x0, "x0", tuple(x.shape), y.dtype, device),
        }
        if not batch:
            return x, gap, iterations
        max_support_size = self._max_support_size if tol >= _MIN_SPLITTING_TOL else n
        self._launch(tensors, x, gap, iterations, tol, max_iter, max_support_size)
        if max_support_size >= n:
            return x, gap, iterations
        if len(rows := ((gap > tol) & (iterations < max_iter)).nonzero()[:, 0]):
            form = self._orthogonal_form
            measurements = planes.view(batch, -1)[rows].view(-1, len(form.rotation))
            tensors = {
                "columns": form.columns,
                "row_powers": form.row_powers,
                "gram": None,
                "y": matmul(measurements, form.rotation),
                "correlations": None,
                "lam": lam[rows],
                "weights": weights[rows]
                if weights is not None and weights.dim() == 2
                else tensors["weights"],
                "x0": x[rows],
            }
            outputs = x[rows], gap[rows], iterations[rows]
            self._launch(tensors, *outputs, tol, max_iter, n)
            x[rows], gap[rows], iterations[rows] = outputs
        return x, gap, iterations

    def _launch(
        self,
        inputs: dict[str, Tensor | None],
        x: Tensor,
        gap: Tensor,
        iterations: Tensor,
        tol: float,
        max_iter: int,
        max_support_size: int,
    ) -> None:
        backend, weights = get_backend(x), inputs["weights"]
        backend.typed[gap.dtype].group_lasso(
            backend.get_launch_context(x),
            **get_addresses(inputs | {"x": x, "gap": gap, "iterations": iterations}),
            group_offsets=self._offsets.data_ptr(),
            column_order=self._order.data_ptr(),
            norms=self._norms.data_ptr(),
            batch=len(x),
            m=self._m,
            n=self._n,
            group_count=len(self._offsets) - 1,
            channel_count=x.shape[1],
            is_complex=x.is_complex(),
            is_matrix_complex=self._is_complex,
            positive=self._positive,
            has_batched_weights=weights is not None and weights.dim() == 2,
            max_support_size=max_support_size,
            tol=tol,
            max_iter=max_iter,
        )

    @functools.cached_property
    def _orthogonal_form(self) -> _OrthogonalForm:
        sizes = self._offsets.diff()
        scales = torch.segment_reduce(self._norms, "max", lengths=sizes).repeat_interleave(sizes)
        unit_columns = self._columns.flatten(1) / scales.where(scales > 0, 1)[:, None]
        products, m = compute_gram(unit_columns.mT), self._m
        if self._is_complex:
            real, imaginary = (
                products[:m, :m] + products[m:, m:],
                products[m:, :m] - products[:m, m:],
            )
            products = torch.complex(real, imaginary)
        row_powers, rotation = torch.linalg.eigh(products)
        if self._is_complex:
            real, imaginary = rotation.real, rotation.imag
            rotation = torch.cat(
                [torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)]
            )
        columns = matmul(self._columns.flatten(1), rotation).contiguous()
        return _OrthogonalForm(rotation, columns, row_powers.clamp_min(0))

    def _correlate_columns(self, planes: Tensor) -> Tensor:
        """Return A' times each vector of `planes` `[count, parts, m]`, as `[count * parts, n]`."""
        if self._is_complex:  # the imaginary part of a' v is the real part of a' (-i v)
            real, imaginary = planes.unbind(1)
            planes = torch.cat([real, imaginary, imaginary, -real], dim=1)
        columns = self._columns.flatten(1)
        return matmul(planes.view(-1, columns.shape[1]), columns.mT)


def _check_kernel(device: str) -> float | None:
    """Return the error in the fixed-point condition that characterizes the minimizer."""
    A, y = torch.randn(40, 80, dtype=torch.cfloat) / 40**0.5, torch.randn(4, 40, dtype=torch.cfloat)
    if "group_lasso" not in get_backend(y.to(device)).kernels.KERNEL_NAMES:
        return None
    kernel = GroupLassoKernel(A, None, False)
    x = kernel.solve(y[:, None], torch.ones(4), None, None, 1e-9, 1000)[0][:, 0]
    moved = x + (y - x @ A.T) @ A.conj()
    return compute_error(moved.sgn() * (moved.abs() - 1).relu(), x)


register_check("group_lasso", _check_kernel)
