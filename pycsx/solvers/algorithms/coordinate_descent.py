"""The native LASSO kernel, for real matrices that fit in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_matrix
from pycsx.ops.dense_lasso import search_dense_lasso, solve_dense_lasso
from pycsx.ops.gram import compute_gram
from pycsx.ops.matmul import matmul
from pycsx.solvers.algorithms.base import Algorithm, IterationLoop
from pycsx.solvers.array_lasso import (
    DEFAULT_MAX_ITER,
    MAX_GRAM_COLUMNS,
    MIN_GEMM_BATCH_SIZE,
    SOLVES_PER_SEARCH,
    benefits_from_gram,
)
from pycsx.solvers.problem import Batch, Problem, Solution
from pycsx.solvers.system import copy_columns


class Factors(NamedTuple):
    """Optional float64 data derived from A. One tuple, so that threads see a consistent set."""

    columns: Tensor | None = None
    norms: Tensor | None = None
    gram: Tensor | None = None


class CoordinateDescent(Algorithm):
    """Coordinate descent on a working set, then Newton steps on the support, in one native call.

    It supports the real LASSO without groups, for a matrix or an operator of at most 2^21 entries.
    """

    default_max_iter = DEFAULT_MAX_ITER
    solves_per_search = SOLVES_PER_SEARCH
    cpu_chunk_values = 1 << 22
    accepts_lasso_form = is_native = solves_paths = True

    def supports(self, problem: Problem) -> bool:
        is_l1 = problem.lasso_norm is not None and problem.lasso_norm.groups is None
        return is_l1 and not problem.signal_dtype.is_complex and problem.system.prefers_dense()

    def prepare(self) -> None:
        template = self.problem.template
        system, self._l2 = self.problem.system.split_ridge_rows()  # the kernel needs no such rows
        self.columns = copy_columns(system.to_dense(template.dtype, template.device))
        self.factors = Factors()

    def reserve_signals(self, count: float) -> None:
        column_count = self.columns.shape[0]
        # On a GPU all threads share the Gram product, whereas one warp solves each signal.
        pays_off = self.columns.is_cuda or benefits_from_gram(column_count, count)
        if self.factors.gram is None and column_count <= MAX_GRAM_COLUMNS and pays_off:
            columns = self.columns.double()
            gram = compute_gram(columns)
            self.factors = Factors(columns, gram.diagonal().add_(self._l2).sqrt(), gram)
        elif self.factors.norms is None and count >= MIN_GEMM_BATCH_SIZE:
            chunks = self.columns.split(self.get_chunk_size())
            norms = [torch.linalg.vector_norm(chunk.double(), dim=1) for chunk in chunks]
            self.factors = Factors(norms=torch.cat(norms).square_().add_(self._l2).sqrt_())

    def check_operator(self) -> None:
        check_finite_matrix(self.columns)  # the kernel reports a non-finite A as a NaN gap

    def get_chunk_size(self) -> int:
        return max(64, super().get_chunk_size())

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        y, factors, correlations = self._correlate_measurements(batch)
        is_path = batch.lam.dim() == 2
        x, gap, iterations = solve_dense_lasso(
            y,
            batch.lam.T if is_path else batch.lam,
            self.columns,
            factors.norms,
            factors.gram,
            correlations,
            batch.weights,
            batch.x0,
            self.problem.penalty.requires_real,
            loop.tol,
            loop.max_iter,
            self._l2,
        )
        if is_path:
            x, gap, iterations = x.transpose(0, 1), gap.T, iterations.T
        return Solution(x, gap, iterations, batch.lam)

    def search_lam(
        self, batch: Batch, loop: IterationLoop, residual_norms: Tensor | None
    ) -> Solution:
        y, factors, correlations = self._correlate_measurements(batch)
        return Solution(
            *search_dense_lasso(
                y,
                residual_norms,
                self.columns,
                factors.norms,
                factors.gram,
                correlations,
                batch.weights,
                self.problem.count_independent_measurements(),
                self.problem.penalty.requires_real,
                loop.tol,
                loop.max_iter,
            )
        )

    def _correlate_measurements(self, batch: Batch) -> tuple[Tensor, Factors, Tensor | None]:
        """Return the kernel's `y`, the factors, and A'y if a matrix product computes it faster."""
        y, factors = self.problem.system.interleave_measurements(batch.y), self.factors
        if self._l2:
            y = y[:, : self.columns.shape[1]]  # the measurements of the ridge rows are 0
        if factors.columns is not None and (y.shape[0] >= MIN_GEMM_BATCH_SIZE or y.is_cuda):
            return y, factors, matmul(y.double(), factors.columns.mT)
        return y, factors, None
