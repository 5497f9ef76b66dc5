"""Duality gaps, which bound how far an objective is above its minimum."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.linalg import align_batch, compute_inner_products
from pycsx.ops.proximal import FusedProximalSteps
from pycsx.penalties import Penalty, SparsityNorm
from pycsx.sensing import Operator
from pycsx.solvers.linear import solve_least_squares


class LassoCertificate(NamedTuple):
    """Computes the LASSO's duality gap over its objective, for rows of `y` with norm 1 or 0."""

    operator: Operator
    norm: SparsityNorm
    steps: FusedProximalSteps
    epsilon: float  # the rounding error of the data; a smaller objective counts as this

    def compute_gap(
        self,
        x: Tensor,
        residual: Tensor,
        dual: Tensor,
        thresholds: Tensor,
        tol: float,
        is_free: Tensor | None,
        constant: Tensor | float = 0.0,
    ) -> Tensor:
        """Return the relative gaps `[B]` at `x` `[B, N]`, whose residual is `residual` `[B, m]`.

        Args:
            x: The unknowns.
            residual: Their residual.
            dual: An estimate of the optimal residual, which is scaled to be feasible.
            thresholds: `lam` times the weights, `[B, 1]` or `[B, N]`.
            tol: With `is_free`, a gap above this may be underestimated.
            is_free: Where `thresholds` is zero, or None if it is nowhere. Only a mask makes this
                method synchronize with the device.
            constant: A term `[B]` of the objective that does not depend on `x`.
        """
        data_term = compute_inner_products(residual, residual) / 2 + constant

        def compute_gap_at(dual: Tensor) -> tuple[Tensor, Tensor]:
            gradient = self.operator.apply_adjoint(dual).to(x.dtype)
            penalty, gradient_dot_x, ratio = self.steps.compute_gap_sums(x, gradient, thresholds)
            scale = ratio.clamp_min(1).reciprocal()
            difference = residual - scale[:, None] * dual
            gap = compute_inner_products(difference, difference) / 2 + penalty
            gap = gap - scale * gradient_dot_x
            return (gap / (data_term + penalty).clamp_min(self.epsilon)).clamp_min(0), gradient

        gap, gradient = compute_gap_at(dual)
        if is_free is None or not (gap <= tol).any():
            return gap
        # That gap is a lower bound: a dual point must be orthogonal to the unpenalized columns.
        if self.norm.positive:
            is_free = is_free & (self.norm.compute_group_norms(x + gradient.relu()) > 0)
        fitted = self.operator.apply(solve_least_squares(self.operator, dual, is_free))
        return compute_gap_at(dual - fitted)[0].where(gap <= tol, gap)


class DualEstimate(NamedTuple):
    """One term `lam * penalty(x)` of an objective, and an estimate of its dual variable."""

    penalty: Penalty
    lam: Tensor  # [B]
    dual: Tensor  # shaped like penalty.analyze(x)
    step: Tensor  # [B], a dual step size


class _DualPoint(NamedTuple):
    """A subgradient of a term at `primal`, and the term's conjugate there."""

    subgradient: Tensor
    primal: Tensor
    conjugate: Tensor | float


class GapEvaluator:
    """Computes the duality gap of `0.5 * |y - A x|^2` plus any sum of penalties.

    A dual point needs `A' r = sum(K' p)`, which iterates satisfy only in the limit. The mismatch is
    added to the dual variable of a norm, after which the point is scaled to be feasible, or to that
    of a strongly convex term. Both give a true bound. If there is no such term, the bound assumes
    that the distance from `x` to a minimizer is at most `max(|x|, |y|^2 / |A' y|)`.
    """

    def __init__(self, operator: Operator, template: Tensor, is_complex: bool) -> None:
        self._operator, self._is_complex = operator, is_complex
        self._epsilon, self._device = torch.finfo(template.dtype).eps, template.device

    def fit_offset(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the constant signal `[B, 1]` that fits `y` best, and its residual."""
        response, inverse_energy = self._offset_response
        offset = (y * response.to(y.dtype).conj()).sum(dim=1, keepdim=True) * inverse_energy
        offset = offset if self._is_complex else offset.real
        return offset, y - offset * response.to(y.dtype)

    def compute_gap(
        self, x: Tensor, y: Tensor, data_dual: Tensor, terms: Sequence[DualEstimate]
    ) -> Tensor:
        """Return the gap over the objective at signals `x` `[B, *signal_shape]`.

        `data_dual` `[B, m]` estimates the optimal residual.
        """
        residual = y - self._operator.apply(x.flatten(1))
        objective = compute_inner_products(residual, residual) / 2
        points, subgradient = [], torch.zeros_like(x)
        for term in terms:
            coefficients = term.penalty.analyze(x)
            objective = objective + term.lam * term.penalty.compute_value(coefficients)
            points.append(_find_dual_point(term, coefficients))
            subgradient += term.penalty.analyze_adjoint(points[-1].subgradient)
        conjugate = sum(point.conjugate for point in points)

        def compute_mismatch(dual: Tensor) -> Tensor:
            return self._operator.apply_adjoint(dual).view(x.shape) - subgradient

        def bound_objective(dual: Tensor, cost: Tensor | float, max_scale: Tensor) -> Tensor:
            slope = compute_inner_products(dual, y) - conjugate - cost
            energy = compute_inner_products(dual, dual)
            scale = (slope / energy).nan_to_num(0).clamp_min(0).fmin(max_scale)
            return scale * (slope - scale * energy / 2)

        bounds, one = [], torch.ones_like(objective)
        for term, point in zip(terms, points, strict=True):
            if term.penalty.is_norm:
                dual, cost = data_dual, torch.zeros_like(objective)
                if term.penalty.ignores_offset:  # its K' p has zero mean, so the mismatch must too
                    response, inverse_energy = self._offset_response
                    total = subgradient.flatten(1).sum(dim=1, keepdim=True)
                    dual = self.fit_offset(dual)[1] + total * inverse_energy * response.to(dual)
                    if not inverse_energy:
                        mean = (-total / x[0].numel()).expand_as(x.flatten(1))
                        cost = self._bound_mismatch_cost(mean, x.flatten(1), y)
                absorbed = point.subgradient + term.penalty.solve_adjoint(compute_mismatch(dual))
                max_scale = term.lam / term.penalty.compute_dual_norm(absorbed)
                bounds.append(
                    bound_objective(dual, cost, max_scale.fmin(one) if terms[1:] else max_scale)
                )
            elif term.penalty.strong_convexity and term.lam.all():
                mismatch, modulus = compute_mismatch(data_dual), term.penalty.strong_convexity
                target = point.primal + mismatch / align_batch(2 * modulus * term.lam, x)
                bounds.append(
                    bound_objective(data_dual, compute_inner_products(mismatch, target), one)
                )
        if not bounds:
            cost = self._bound_mismatch_cost(compute_mismatch(data_dual), x, y)
            bounds.append(bound_objective(data_dual, cost, one))

        # An objective below the rounding error of the data counts as that error.
        floor = self._epsilon * compute_inner_products(y, y)
        gap = (1 - functools.reduce(torch.fmax, bounds) / objective).clamp_min(0)
        return (gap * (objective / floor).clamp_max(1)).masked_fill(objective == 0, 0)

    def _bound_mismatch_cost(self, mismatch: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Bound the inner product of `mismatch` and a minimizer."""
        correlation = torch.linalg.vector_norm(self._operator.apply_adjoint(y), dim=1)
        radius: Tensor = (compute_inner_products(y, y) / correlation).nan_to_num(0, 0)
        radius = radius.maximum(compute_inner_products(x, x).sqrt())
        size = compute_inner_products(mismatch, mismatch).sqrt()
        return compute_inner_products(mismatch, x) + size * radius

    @functools.cached_property
    def _offset_response(self) -> tuple[Tensor, float]:
        """The measurements of a constant 1, and their inverse energy (0 if they are negligible)."""
        size = self._operator.shape[1]
        probes = torch.ones(2, size, dtype=torch.float64, device=self._device)
        probes[1, 0], probes[1, size // 2 :: 3] = -1, -1
        responses = self._operator.apply(probes)
        energy, reference = compute_inner_products(responses, responses).tolist()
        return responses[:1], 1 / energy if 1e-10 * reference < energy < math.inf else 0.0


def _find_dual_point(term: DualEstimate, coefficients: Tensor) -> _DualPoint:
    lam, step = align_batch(term.lam, coefficients), align_batch(term.step, coefficients)
    if term.penalty.is_norm:  # the conjugate of a norm is 0 on its domain
        return _DualPoint(term.penalty.prox_conjugate(term.dual, lam, step), coefficients, 0.0)
    shifted = coefficients + term.dual / step
    primal = term.penalty.prox(shifted, lam / step)
    subgradient = step * (shifted - primal)
    # The output of a prox is feasible, so an infinite value is a rounding error.
    value = term.lam * term.penalty.compute_value(primal).nan_to_num(math.nan, 0)
    return _DualPoint(subgradient, primal, compute_inner_products(subgradient, primal) - value)


def project_to_domain(penalty: Penalty, x: Tensor) -> Tensor:
    """Return the signals nearest to `x` `[B, *signal_shape]` at which `penalty` is finite."""
    if penalty.is_norm or not penalty.has_signal_prox():
        return x
    # A step of exactly 0 gives 0 / 0 in many formulas.
    return penalty.prox(x, align_batch(x.real.new_full((len(x),), 1e-30), x))
