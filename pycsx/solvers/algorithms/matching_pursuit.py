"""Orthogonal matching pursuit."""

import math

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_matrix, validate_integer
from pycsx.ops.gram import compute_gram
from pycsx.ops.matching_pursuit import omp_reference, solve_omp
from pycsx.solvers.algorithms.base import Algorithm, IterationLoop
from pycsx.solvers.array_lasso import MAX_GRAM_COLUMNS
from pycsx.solvers.linear import to_double
from pycsx.solvers.problem import Batch, Problem, Solution
from pycsx.solvers.system import copy_columns

_COLUMNS_PER_SIGNAL = 256  # the Gram matrix pays off with one signal per this many columns
_MAX_SELECTED_FRACTION = 0.75  # of the measurements; beyond it the score has too few to go on
_REFERENCE_CHUNK_VALUES = 1 << 16  # of y; the orthogonal basis takes that much again at each step


class MatchingPursuit(Algorithm):
    """Adds the column that correlates best with the residual, and refits, until a rule stops it.

    A real matrix runs in a native kernel; complex data and large operators run in torch. The
    arguments are those of `pycsx.omp`.
    """

    default_max_iter = 4096
    cpu_chunk_values = 1 << 20
    is_native = True
    advice = "use pycsx.lasso"

    def __init__(self, nonzero_count: int | None, sigma: float | None) -> None:
        if nonzero_count is not None:
            nonzero_count = validate_integer(nonzero_count, "nonzero_count")
        if sigma is not None and not 0 <= sigma < math.inf:
            raise ValueError(f"sigma must be finite and not negative, got {sigma}")
        self._nonzero_count, self._sigma = nonzero_count, sigma
        self._selects_count = nonzero_count is None and sigma is None

    def supports(self, problem: Problem) -> bool:
        return True

    def prepare(self) -> None:
        problem, system, template = self.problem, self.problem.system, self.problem.template
        m, n = system.operator.shape
        m *= 1 + system.operator.real_signals
        if (self._nonzero_count or 0) > min(m, n):
            raise ValueError(
                f"nonzero_count must be at most {min(m, n)} for A of shape "
                f"{system.operator.shape}, got {self._nonzero_count}"
            )
        row_limit = math.ceil(_MAX_SELECTED_FRACTION * m) if self._selects_count else m
        self._max_count = self._nonzero_count or min(row_limit, n)
        self._columns: Tensor | None = None
        self._gram: Tensor | None = None
        if system.prefers_dense():
            matrix = system.to_dense(template.dtype, template.device)
            columns = copy_columns(matrix).to(problem.signal_dtype)
            norms = torch.linalg.vector_norm(columns, dim=1)
            if not 1e-15 < float(norms.max()) < 1e15:  # the squares may be outside float32's range
                check_finite_matrix(matrix)
                norms = torch.linalg.vector_norm(to_double(columns), dim=1)
        else:
            norms = system.operator.compute_column_norms(template.device)
            check_finite_matrix(norms)
        inverse_norms = norms.reciprocal().nan_to_num_(posinf=0)
        self._inverse_norms: Tensor = inverse_norms.to(template.dtype.to_real())
        if system.prefers_dense():
            self._columns = columns.mul_(self._inverse_norms[:, None])
        self._has_kernel = self._columns is not None and not problem.signal_dtype.is_complex

    def reserve_signals(self, count: float) -> None:
        if self._columns is None or self._gram is not None or not self._has_kernel:
            return
        n = len(self._columns)
        if n <= MAX_GRAM_COLUMNS and (self._columns.is_cuda or n < count * _COLUMNS_PER_SIGNAL):
            self._gram = compute_gram(self._columns)

    def get_chunk_size(self) -> int:
        if self._has_kernel:
            return super().get_chunk_size()
        return max(1, _REFERENCE_CHUNK_VALUES // self.problem.operator.shape[0])

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        y = self.problem.system.interleave_measurements(batch.y)
        target = (self._sigma or 0) * batch.y.shape[1] ** 0.5
        limits = target, min(self._max_count, loop.max_iter), self._selects_count
        if self._has_kernel and (columns := self._columns) is not None:
            x, residual, counts = solve_omp(y, columns, self._gram, self._inverse_norms, *limits)
        else:
            x, residual, counts = omp_reference(y, self._get_columns, self._correlate, *limits)
            x *= self._inverse_norms
        gap = residual - residual  # NaN for a signal that is not finite
        if loop.max_iter < self._max_count:
            gap += (counts == loop.max_iter) & (residual > target)
        return Solution(x, gap, counts, batch.lam)

    def _get_columns(self, indices: Tensor) -> Tensor:
        if self._columns is not None:
            return self._columns[indices]
        x = torch.nn.functional.one_hot(indices, len(self._inverse_norms)) * self._inverse_norms
        measurements = self.problem.operator.apply(x.to(self.problem.signal_dtype))
        return self.problem.system.interleave_measurements(measurements)

    def _correlate(self, residual: Tensor) -> Tensor:
        if self._columns is not None:
            return residual @ self._columns.mH
        if self.problem.operator.real_signals:
            residual = torch.complex(residual[:, ::2], residual[:, 1::2])
        return self.problem.operator.apply_adjoint(residual) * self._inverse_norms
