"""Two algorithms for total variation of real signals with one axis, on the CPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.fused_lasso import apply_variation_prox
from pycsx.penalties import L1, TotalVariation
from pycsx.solvers.algorithms.base import Algorithm, IterationLoop, State
from pycsx.solvers.algorithms.coordinate_descent import CoordinateDescent
from pycsx.solvers.algorithms.proximal import DouglasRachford
from pycsx.solvers.problem import Batch, Problem, Solution
from pycsx.solvers.system import System

_MAX_LASSO_ROWS = 512  # bounds the number of jumps, in which the LASSO's cost is cubic
_MIN_OFFSET_ENERGY = 1e-6  # of a constant's measurements, over those of another signal


class _Weights(NamedTuple):
    """The penalty `variation * TV(x) + l1 * |x|_1`, with the constraint `x >= 0` if `positive`."""

    variation: float = 0.0
    l1: float = 0.0
    positive: bool = False


class DifferenceLasso(Algorithm):
    """Solves for the signal's differences, which makes total variation a LASSO.

    It supports `TotalVariation` alone, for real signals with one axis, on the CPU. `A` must have at
    most 512 rows, and be a matrix or an operator of at most 2^21 entries.
    """

    default_tol = 1e-3
    default_max_iter = CoordinateDescent.default_max_iter
    is_native = True

    def supports(self, problem: Problem) -> bool:
        if problem.operator.shape[0] > _MAX_LASSO_ROWS or not problem.system.prefers_dense():
            return False
        weights = _find_weights(problem)
        return weights is not None and not (weights.l1 or weights.positive)

    def prepare(self) -> None:
        problem = self.problem
        self._weight = sum(term.weight for term in problem.penalty.get_terms())
        matrix = problem.system.to_dense(torch.float64, problem.template.device)
        responses = matrix.flip(1).cumsum(1).flip(1)  # to a step at each sample
        # The first sample is not penalized, so its response is projected out.
        self._offset_response = response = responses[:, 0].clone()
        self._offset_fit = response / (response @ response)
        self._step_offsets = self._offset_fit @ responses[:, 1:]
        system = System(
            torch.addr(responses[:, 1:], response, self._step_offsets, alpha=-1), None, None
        )
        self._lasso = CoordinateDescent().bind_problem(Problem(system, L1(), response[:0], L1()))

    def reserve_signals(self, count: float) -> None:
        self._lasso.reserve_signals(count)

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        _check_lam(batch.lam)
        y = self.problem.system.interleave_measurements(batch.y).double()
        offset = y @ self._offset_fit
        varying = torch.addr(y, offset, self._offset_response, alpha=-1)
        # Rounding x to the precision of y can add its epsilon to the gap.
        epsilon = torch.finfo(batch.y.dtype).eps
        x0 = None if batch.x0 is None else batch.x0.double().diff()
        jumps, gap, iterations, _ = self._lasso.solve(
            Batch(varying, self._weight * batch.lam.double(), None, x0),
            loop._replace(tol=max(loop.tol - epsilon, epsilon)),
        )
        x = torch.cat([(offset - jumps @ self._step_offsets)[:, None], jumps], dim=1).cumsum_(1)
        dtype = self.problem.signal_dtype
        return Solution(x.to(dtype), (gap + epsilon).to(dtype), iterations, batch.lam)


class FusedLassoSplitting(DouglasRachford):
    """Douglas-Rachford splitting with the exact proximal operator of total variation.

    It supports `TotalVariation`, plus an unweighted `L1` and `NonNegative`, for real signals with
    one axis, on the CPU. The operator must be one that `DouglasRachford` supports.
    """

    default_tol = 1e-3
    accepts_lasso_form = False

    def supports(self, problem: Problem) -> bool:
        return _find_weights(problem) is not None and self._supports_operator(problem)

    def prepare(self) -> None:
        super().prepare()
        self._weights = _find_weights(self.problem) or _Weights()
        ones = self._power.new_ones(1, self.problem.operator.shape[1])
        response = self._rows.operator.apply(ones)[0]
        self._offset_response, self._offset_fit = response, response / (response @ response)

    def solve(
        self, batch: Batch, loop: IterationLoop, iterations: Tensor | None = None
    ) -> Solution:
        _check_lam(batch.lam)
        if self._weights.positive and batch.x0 is not None:
            batch = batch._replace(x0=batch.x0.relu())
        return super().solve(batch, loop, iterations)

    def compute_gap(self, state: State, tol: float) -> Tensor:
        x, lam, rho, weights = state["x"], state["lam"], state["rho"], self._weights
        residual, dual = self._estimate_residuals(state)
        # The dual variable of the elementwise terms. That of the differences is a running sum of
        # the remainder, which must therefore sum to zero.
        smooth = apply_variation_prox(x + state["dual"], weights.variation * lam / rho)
        elementwise = self._clip_dual(smooth.sub_(x).mul_(rho), lam)
        excess = dual @ self._offset_response.to(x) - elementwise.sum(dim=1)
        dual = torch.addr(dual, excess, self._offset_fit.to(x), alpha=-1)
        sums = (self._rows.operator.apply_adjoint(dual) - elementwise).cumsum_(1)
        dual *= (weights.variation * lam / sums.abs_().amax(dim=1, keepdim=True)).clamp_max_(1)
        penalty = weights.variation * x.diff().abs_().sum(dim=1) + weights.l1 * x.abs().sum(dim=1)
        value = torch.linalg.vecdot(residual, residual) / 2 + lam[:, 0] * penalty
        gap: Tensor = value - torch.linalg.vecdot(dual, state["projected_y"].sub(dual, alpha=0.5))
        epsilon = torch.finfo(self.problem.template.dtype).eps
        return gap.relu_().div_((value + state["constant"]).clamp_min_(epsilon))

    def _apply_prox(self, x: Tensor, step: Tensor) -> Tensor:
        weights = self._weights
        x = apply_variation_prox(x, weights.variation * step)
        return x.sub_(self._clip_dual(x, step)) if weights.l1 or weights.positive else x

    def _clip_dual(self, values: Tensor, lam: Tensor) -> Tensor:
        """Project `values` onto the subdifferential at 0 of `lam` times the elementwise terms."""
        limit = self._weights.l1 * lam
        return values.clamp(None if self._weights.positive else -limit, limit)


def _check_lam(lam: Tensor) -> None:
    if not lam.all():
        raise ValueError("lam must be positive, got 0; for least squares use lasso with lam=0")


def _find_weights(problem: Problem) -> _Weights | None:
    """Return the penalty's weights, or None if this module's algorithms cannot solve `problem`."""
    operator, template = problem.operator, problem.template
    if operator.signal_shape[1:] or operator.shape[1] < 2 or problem.signal_dtype.is_complex:
        return None
    variation, l1, positive = _Weights()
    for weight, penalty in problem.penalty.get_terms():
        if type(penalty) is TotalVariation:
            variation += weight
            continue
        norm = penalty.as_sparsity_norm()
        if norm is None or norm.basis is not None or norm.groups is not None:
            return None
        if norm.weights is not None and norm.weights.dim():
            return None
        l1 += weight * (1 if norm.weights is None else float(norm.weights))
        positive |= norm.positive
    if not (variation and supports_cpu_kernels(template)):
        return None
    # Both algorithms divide by the energy of a constant's measurements.
    probes = template.real.new_ones(2, operator.shape[1])
    probes[1, 0], probes[1, operator.shape[1] // 2 :: 3] = -2, -1
    size, reference = torch.linalg.vector_norm(operator.apply(probes), dim=1).tolist()
    is_measured = _MIN_OFFSET_ENERGY * reference**2 < size**2 < math.inf
    return _Weights(variation, l1, positive) if is_measured else None
