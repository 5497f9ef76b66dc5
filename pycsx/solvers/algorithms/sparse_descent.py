"""The native LASSO kernel for SciPy sparse matrices."""

import functools
import math
from typing import Any

from torch import Tensor

from pycsx.ops.sparse_lasso import SparseLassoKernel, has_sparse_lasso
from pycsx.solvers.algorithms.base import Algorithm, IterationLoop
from pycsx.solvers.algorithms.coordinate_descent import CoordinateDescent
from pycsx.solvers.problem import Batch, Problem, Solution

_MAX_DENSITY = 0.1  # above this, a small matrix is solved faster as a dense one


class SparseDescent(Algorithm):
    """Coordinate descent on a working set of sparse columns, in one native call on the CPU.

    It supports the real LASSO without groups or a basis. It forms a dense matrix only to select
    lam for a matrix of at most 2^21 entries, so that the choice does not depend on the storage.

    Args:
        matrix: A SciPy sparse matrix. Default: that of the problem's operator.
        intercept_direction: A float64 unit vector `[m]`, if the problem's operator is `matrix`
            followed by the projection that removes this direction.
    """

    default_max_iter = 100_000
    trial_max_iter = 2000  # the search's basis pursuit trial does not converge for a noisy signal
    trial_tol = 1e-4
    cpu_chunk_values = 1 << 22
    accepts_lasso_form = is_native = True

    def __init__(self, matrix: Any = None, intercept_direction: Tensor | None = None) -> None:
        self._matrix, self._intercept_direction = matrix, intercept_direction

    def supports(self, problem: Problem) -> bool:
        matrix, norm = self._get_matrix(problem), problem.lasso_norm
        if matrix is None or norm is None or norm.groups is not None:
            return False
        is_sparse = self._matrix is not None or matrix.nnz <= _MAX_DENSITY * math.prod(matrix.shape)
        is_real = not problem.template.is_complex()
        prefers_sparse = is_sparse or not problem.system.prefers_dense()
        return prefers_sparse and is_real and has_sparse_lasso(problem.template)

    def prepare(self) -> None:
        self._kernel = SparseLassoKernel(self._get_matrix(self.problem), self._intercept_direction)

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        positive = self.problem.penalty.requires_real
        x, gap, iterations = self._kernel(
            batch.y, batch.lam, batch.weights, batch.x0, positive, loop.tol, loop.max_iter
        )
        return Solution(x, gap, iterations, batch.lam)

    def search_lam(
        self, batch: Batch, loop: IterationLoop, residual_norms: Tensor | None
    ) -> Solution | None:
        is_small = self._matrix is None and self.problem.system.prefers_dense()
        if residual_norms is not None or not is_small:
            return None
        self._dense_descent.reserve_signals(len(batch.y) * CoordinateDescent.solves_per_search)
        return self._dense_descent.search_lam(batch, loop, None)

    @functools.cached_property
    def _dense_descent(self) -> CoordinateDescent:
        return CoordinateDescent().bind_problem(self.problem)

    def _get_matrix(self, problem: Problem) -> Any:
        return problem.operator.get_sparse_matrix() if self._matrix is None else self._matrix
