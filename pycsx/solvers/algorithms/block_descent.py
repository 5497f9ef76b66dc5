"""The native LASSO kernel for complex data, groups and channels."""

import functools

from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.group_lasso import GroupLassoKernel
from pycsx.solvers.algorithms.base import Algorithm, IterationLoop
from pycsx.solvers.algorithms.proximal import DouglasRachford, Fista
from pycsx.solvers.problem import Batch, Problem, Solution

_MAX_GRAM_VALUES = 1 << 26  # 512 MB
_COLUMNS_PER_SIGNAL = 32  # the Gram matrix pays off with one signal per this many columns
_MIN_SPLIT_VECTORS = 12  # fewer do not fill the rows of a matrix product


class BlockDescent(Algorithm):
    """Block coordinate descent on a working set, in one native call on the CPU.

    It supports the LASSO with complex data, groups or channels, for a matrix or an operator of at
    most 2^21 entries (2^18 if complex). The signals on which descent stalls continue with
    `DouglasRachford`, or with `Fista` if the matrix is too large to factorize.
    """

    trial_max_iter = 1500
    cpu_chunk_values = 1 << 20
    accepts_lasso_form = is_native = True

    def supports(self, problem: Problem) -> bool:
        is_dense_lasso = problem.lasso_norm is not None and problem.system.prefers_dense()
        return is_dense_lasso and supports_cpu_kernels(problem.template)

    def prepare(self) -> None:
        problem, norm = self.problem, self.problem.lasso_norm
        assert norm is not None
        matrix = problem.system.to_dense(problem.template.dtype.to_real(), problem.template.device)
        groups = None if norm.groups is None else norm.groups.flatten()[: matrix.shape[1]]
        self._kernel = GroupLassoKernel(matrix, groups, norm.positive)

    def reserve_signals(self, count: float) -> None:
        operator = self.problem.system.operator
        column_count = operator.shape[1]
        fits = column_count**2 * (1 + operator.is_complex) <= _MAX_GRAM_VALUES
        if fits and column_count <= (count - 1) * self.problem.channel_count * _COLUMNS_PER_SIGNAL:
            self._kernel.compute_gram()
        if count * self.problem.channel_count >= max(_MIN_SPLIT_VECTORS, operator.shape[0] / 16):
            self._kernel.enable_splitting()

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        system, channels = self.problem.system, (self.problem.channel_count, -1)
        x, gap, iterations = self._kernel.solve(
            system.interleave_measurements(batch.y.unflatten(1, channels)),
            batch.lam,
            None if batch.weights is None else batch.weights[..., : system.operator.shape[1]],
            None if batch.x0 is None else batch.x0.unflatten(1, channels),
            loop.tol,
            loop.max_iter,
        )
        x = x.flatten(1)
        if len(stalled := ((gap > loop.tol) & (iterations < loop.max_iter)).nonzero()[:, 0]):
            report = loop.report
            loop = loop._replace(report=lambda active, *status: report(stalled[active], *status))
            remaining = batch._replace(x0=x).select_signals(stalled)
            solution = self._fallback.solve(remaining, loop, iterations[stalled])
            x[stalled], gap[stalled] = solution.x.to(x.dtype), solution.gap.to(gap.dtype)
            iterations[stalled] = solution.iterations
        return Solution(x, gap, iterations, batch.lam)

    @functools.cached_property
    def _fallback(self) -> DouglasRachford | Fista:
        algorithm = DouglasRachford() if DouglasRachford().supports(self.problem) else Fista()
        return algorithm.bind_problem(self.problem)
