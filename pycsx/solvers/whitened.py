"""`A` and `y`, normalized as the message-passing kernels need them."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_matrix
from pycsx._core.linalg import as_real_parts, compute_inner_products
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.matmul import matmul
from pycsx.ops.message_passing import Scheme, as_real_matrix, run_fused, run_in_steps
from pycsx.ops.message_passing_grad import run_with_gradients
from pycsx.sensing import Matrix, OrthogonalRows
from pycsx.sensing.matrices import factorize_rows
from pycsx.solvers.linear import estimate_mean_column_power
from pycsx.solvers.system import System, copy_columns

_MAX_FACTORIZED_ENTRIES = 1 << 25  # of an operator that is made dense to orthogonalize its rows
_MAX_DIRECT_CONDITION = 1000  # of A A', up to which float32 gives rows that are orthogonal enough


class Whitened:
    """An equivalent system, `gain * operator(x * scales) = project(y)`, with normalized columns.

    Args:
        system: The original system.
        template: A tensor with the dtype and device of `y`.
        orthogonal: Whether the rows must be orthogonal.
        dense: Whether `operator` must be a matrix.

    Attributes:
        operator: With `gain`, its columns have a mean squared norm of 1.
        gain: A factor of `operator`.
        scales: The factor of `x`, a number or `[N]`.
        power: The squared norms of the rows if they are orthogonal, else None.
        backprojection: The matrix `[m, N]` applied to residuals, or None for the conjugate of A.
    """

    def __init__(
        self, system: System, template: Tensor, orthogonal: bool, dense: bool = False
    ) -> None:
        self.system, self.operator, self.gain = system, system.operator, 1.0
        self._device = template.device
        self.scales: float | Tensor = 1.0
        self.power: Tensor | None = None
        self.backprojection: Tensor | None = None
        self._project: Callable[[Tensor], Tensor] = system.interleave_measurements
        rows = system.operator.orthogonalize_rows()
        dense = dense or system.matrix is not None
        if dense or (rows is None and (orthogonal or system.prefers_dense())):
            self._normalize_matrix(template, orthogonal)
            return
        if rows is not None:
            self.operator, self._project = rows.operator, rows.project
        elif system.operator.real_signals:
            raise ValueError("A must be complex-linear or real, got a real-linear operator")
        if not 0 < (power := estimate_mean_column_power(system.operator, template)) < math.inf:
            raise ValueError(f"A must be finite and not zero, got columns of squared norm {power}")
        self.scales, self.gain = power**0.5, power**-0.5
        self.power = None if rows is None else (rows.power / power).to(template.real)

    def _normalize_matrix(self, template: Tensor, orthogonal: bool) -> None:
        if self.system.matrix is None and math.prod(self.operator.shape) > _MAX_FACTORIZED_ENTRIES:
            raise ValueError(
                f"A must have orthogonal rows or at most 2^25 entries, got an operator of shape "
                f"{self.operator.shape}; use pycsx.lasso"
            )
        matrix = self.system.to_dense(template.dtype, template.device)
        columns = copy_columns(matrix)  # the only copy, in the layout that the kernel reads
        column_power = torch.linalg.vector_norm(as_real_parts(columns), dim=1).square()
        std, mean = map(float, torch.std_mean(column_power.double(), correction=0))
        if not 0 < mean < math.inf:
            check_finite_matrix(matrix)
            raise ValueError(f"A must not be zero or overflow, got columns of squared norm {mean}")
        # Norms that vary no more than those of a Gaussian matrix share one scale.
        is_uniform = std < 3 * mean * (2 / len(matrix)) ** 0.5
        self.scales = mean**0.5 if is_uniform else column_power.where(column_power > 0, mean).sqrt()
        matrix = columns.T.div_(self.scales)
        if orthogonal:
            rows = _factorize_rows(matrix)
            matrix = rows.operator.to_dense(template.dtype, template.device)
            self.power = rows.power.to(template.real)
            self._project = lambda y: rows.project(self.system.interleave_measurements(y))
        self.operator = Matrix(matrix.to(self.system.get_signal_dtype(template)))

    def project(self, y: Tensor) -> tuple[Tensor, Tensor | None, int]:
        """Return the new `y`, and the energy and dimension of its part outside the range of A."""
        projected = self._project(y)
        part_count = 1 + projected.is_complex()
        removed_count = y.shape[1] * (1 + y.is_complex()) // part_count - projected.shape[1]
        if removed_count <= 0:
            return projected, None, 0
        total = compute_inner_products(y, y)
        outside = total - compute_inner_products(projected, projected)
        return projected, outside.maximum(total * torch.finfo(total.dtype).eps), removed_count

    def run(
        self,
        scheme: Scheme,
        y: Tensor,
        iterations: int,
        native: bool = True,
        backprojections: Tensor | None = None,
        couplings: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run message passing on `y` `[B, m]`.

        Args:
            scheme: The update rule, denoiser and schedule.
            y: The original measurements.
            iterations: The iteration limit.
            native: Whether to use the inference kernels, and not the differentiable path.
            backprojections: `[iterations, m, N]`, which replace `backprojection`.
            couplings: `[iterations, N, N]`; their product with `x` is added to the noisy estimate.

        Returns:
            `x` `[B, N]` in the original units, and the `Summary` fields `[B, fields]`.
        """
        y, energy, removed_count = self.project(y)
        scheme = scheme._replace(power=self.power, out_of_range_dimensions=removed_count)
        if native and self.operator.get_matrix() is not None and supports_cpu_kernels(y):
            columns, back = self._real_matrices
            back = back if backprojections is None else _to_real(backprojections, y)
            couplings = None if couplings is None else _to_real(couplings, y)
            x, summaries = run_fused(scheme, y, energy, iterations, columns, back, couplings)
            return x.div_(self.scales), summaries

        def apply_gain(values: Tensor) -> Tensor:
            return values if self.gain == 1 else values * self.gain

        def apply_forward(x: Tensor) -> Tensor:
            return apply_gain(self.operator.apply(x))

        def backproject(residual: Tensor, x: Tensor, iteration: int) -> Tensor:
            matrix = self.backprojection if backprojections is None else backprojections[iteration]
            if matrix is None:
                return self.operator.apply_adjoint(apply_gain(residual))
            product = residual @ matrix.to(residual.dtype)
            if couplings is None:
                return product
            return torch.addmm(product, x, couplings[iteration].to(residual.dtype))

        run = run_in_steps if native else run_with_gradients
        x, summaries = run(scheme, y, energy, iterations, apply_forward, backproject)
        return x / self.scales, summaries

    def decorrelate(self, ridge: float) -> None:
        """Set `backprojection` to `W = (A A' + ridge)^-1 A`, with `W'A` scaled to a unit diagonal.

        For `ridge=0` this is ALISTA's matrix, which minimizes coherence but amplifies noise.
        """
        if (matrix := self.operator.get_matrix()) is None:
            return
        left, values, right = self._svd
        back = ((left * (values / (values**2 + ridge + 1e-10 * values[0] ** 2))) @ right).conj()
        diagonal = (back * matrix).sum(dim=0).real
        self.backprojection = (back / diagonal.where(diagonal > 1e-12, 1)).to(matrix.dtype)
        vars(self).pop("_real_matrices", None)

    @functools.cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        return torch.linalg.svd(self.operator.to_dense(device=self._device), full_matrices=False)  # type: ignore[no-any-return]

    @functools.cached_property
    def _real_matrices(self) -> tuple[Tensor, Tensor | None]:
        matrix, back = self.operator.get_matrix(), self.backprojection
        assert matrix is not None
        columns = matrix.T if matrix.T.is_contiguous() else copy_columns(matrix)
        return _to_real(columns, matrix), None if back is None else _to_real(back, matrix)


def _factorize_rows(matrix: Tensor) -> OrthogonalRows:
    """Return orthogonal rows. Those of a wide matrix have a rotation in its own precision."""
    if len(matrix) > matrix.shape[1]:
        return factorize_rows(matrix)
    power, vectors = torch.linalg.eigh(matmul(matrix, matrix.mH))
    if matrix.dtype.to_real() is torch.float64 or power[-1] < _MAX_DIRECT_CONDITION * power[0]:
        rows = matmul(matrix.mT, vectors.conj()).mT  # in the layout that the kernel reads
        power = torch.linalg.vector_norm(rows, dim=1).square()
        return OrthogonalRows(Matrix(rows), power, Matrix(vectors).apply_adjoint)
    precise = factorize_rows(matrix)
    rotation = precise.project(torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device))
    return precise._replace(project=Matrix(rotation.conj().resolve_conj()).apply_adjoint)


def _to_real(matrix: Tensor, template: Tensor) -> Tensor:
    if template.is_complex():
        return as_real_matrix(matrix.to(template.dtype))
    return matrix.contiguous()
