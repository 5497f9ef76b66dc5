"""First-order algorithms for a penalty that has a proximal operator."""

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_matrix
from pycsx._core.graphs import is_capturing_graph
from pycsx._core.linalg import as_real_parts, compute_inner_products
from pycsx.ops.proximal import FusedProximalSteps, ProximalSteps
from pycsx.sensing import Matrix, Operator
from pycsx.sensing.matrices import factorize_rows
from pycsx.solvers.algorithms.base import MAX_FACTORIZED_SIZE, Algorithm, IterationLoop, State
from pycsx.solvers.certificate import LassoCertificate
from pycsx.solvers.linear import to_double
from pycsx.solvers.problem import (
    Batch,
    Problem,
    Solution,
    compute_lipschitz_bound,
    repeat_operator,
    repeat_rows,
)

_MAX_STALLED_SINGLE, _MAX_STALLED_DOUBLE = 100, 2000  # iterations without a lower gap
_RELAXATION = 1.8
# Times rho: the weight of the residual in the dual point. It is needed where a row's power is near
# zero, and is small because the residual has the larger rounding error.
_RESIDUAL_WEIGHT = 1 / 16
# rho changes at these iterations only. Convergence is guaranteed because they are finitely many.
_RHO_UPDATE_ITERATIONS = frozenset(first << power for first in (10, 30) for power in range(8))
_LAST_EARLY_ITERATION = 20


class _ProximalAlgorithm(Algorithm):
    """Iterates in the precision of `y`, then verifies the gap, or continues, in float64."""

    accepts_lasso_form = True
    _retained_names: tuple[str, ...] = ("x",)  # the state that the float64 run starts from

    def prepare(self) -> None:
        problem, system = self.problem, self.problem.system
        self._column_scales: Tensor | float = 1.0
        self._channel_operator = system.operator
        if _needs_matrix(problem):
            check_finite_matrix(matrix := system.to_dense(torch.float64, problem.template.device))
            if (norm := problem.lasso_norm) is not None:
                # Equal column norms speed up both iterations, and only change the weights.
                power = matrix.abs().square().sum(dim=0).repeat(1, problem.channel_count)
                scales = (norm.sum_by_group(power) / norm.group_sizes.to(power)).sqrt()
                self._column_scales = scales = scales.where(scales > 0, 1)
                matrix = matrix / scales[:, : matrix.shape[1]]
            self._channel_operator = Matrix(matrix)
        self._operator = repeat_operator(self._channel_operator, problem.channel_count)
        self._steps, self._certificate = ProximalSteps(self._apply_prox), None
        if (norm := problem.lasso_norm) is not None:
            template, size = problem.template, self._operator.shape[1]
            groups = None if norm.groups is None else norm.groups.flatten().to(template.device)
            steps = FusedProximalSteps(size, groups, norm.positive)
            epsilon = torch.finfo(template.dtype).eps
            self._steps, self._certificate = (
                steps,
                LassoCertificate(self._operator, norm, steps, epsilon),
            )

    def solve(
        self, batch: Batch, loop: IterationLoop, iterations: Tensor | None = None
    ) -> Solution:
        """Solve one chunk, continuing from the counts `iterations` `[B]` if they are given."""
        if isinstance(scales := self._column_scales, Tensor):
            batch = batch._replace(
                weights=((1 if batch.weights is None else batch.weights) / scales),
                x0=None if batch.x0 is None else batch.x0 * scales,
            )
        epsilon, retained = torch.finfo(batch.y.dtype).eps, {}
        if batch.y.dtype.to_real() is torch.float32:
            single = loop._replace(tol=0.85 * loop.tol, max_stalled_iterations=_MAX_STALLED_SINGLE)
            state = self._start(batch, torch.float32, {})
            retained = {name: state[name].clone() for name in self._retained_names}
            iterations = single.run(self, state, batch.lam, iterations, retained).iterations
        double = loop._replace(
            tol=max(0.9 * loop.tol, epsilon), max_stalled_iterations=_MAX_STALLED_DOUBLE
        )
        state = self._start(batch, torch.float64, retained)
        if retained and iterations is not None:
            state["earlier_iterations"] = iterations[:, None]
        solution = double.run(self, state, batch.lam, iterations)
        # Rounding x to the precision of y can add this much.
        gap = solution.gap + epsilon * solution.x.any(dim=1)
        if self._certificate is not None and is_capturing_graph(gap):
            # The bound for an unpenalized column needs a least-squares solve, which synchronizes.
            gap = gap.where(state["lam"].all(dim=1), gap + 1)
        return solution._replace(gap=gap)

    def get_check_interval(self, iteration: int) -> int:
        # A check costs about three steps. These intervals stop at each iteration that updates rho.
        return 10 << min(3, (iteration // 160).bit_length())

    def get_signals(self, state: State) -> Tensor:
        return state["x"] * (state["scale"] / self._column_scales)

    def _convert_matrices(self, operator: Operator) -> dict[torch.dtype, Operator]:
        """Return `operator` for each precision, so that no step converts a float64 matrix."""
        is_single = self.problem.template.dtype.to_real() is torch.float32
        single = (
            operator.to(torch.float32) if is_single and _needs_matrix(self.problem) else operator
        )
        return {torch.float32: single, torch.float64: operator}

    def _apply_prox(self, x: Tensor, step: Tensor) -> Tensor:
        return self.problem.prox(x, step)

    def _start(self, batch: Batch, precision: torch.dtype, retained: State) -> State:
        """Return the initial state, with the entries `retained` from a float32 run."""
        state = self.normalize_batch(batch._replace(x0=None) if retained else batch, precision)
        state |= {name: to_double(values) for name, values in retained.items()}
        state["x"], state["lam"] = state["x"].contiguous(), state["lam"].contiguous()
        can_read = self._certificate is not None and not is_capturing_graph(state["x"])
        if can_read and (is_free := state["lam"] == 0).any():
            state["is_free"] = is_free
        return state


class DouglasRachford(_ProximalAlgorithm):
    """Over-relaxed Douglas-Rachford splitting (ADMM), with an adaptive penalty parameter `rho`.

    It supports a penalty with a proximal operator, and an operator whose rows are orthogonal or can
    be orthogonalized: a matrix with at most 4,096 rows or columns. The data step is then exact.
    """

    _retained_names = ("x", "dual", "rho")

    def supports(self, problem: Problem) -> bool:
        return self._supports_operator(problem) and super().supports(problem)

    def prepare(self) -> None:
        super().prepare()
        operator, device = self._channel_operator, self.problem.template.device
        rows = operator.orthogonalize_rows() or factorize_rows(operator.to_dense(device=device))
        self._rows = rows = repeat_rows(rows, self.problem.channel_count)
        self._mean_power = float(rows.power.mean()) or 1.0
        power = rows.power[:1] if (rows.power == rows.power[0]).all() else rows.power
        self._power = power.to(device)
        self._step_operators = self._convert_matrices(rows.operator)
        if self._certificate is not None:
            self._certificate = self._certificate._replace(operator=rows.operator)

    def adapt_state(self, state: State, iteration: int) -> State:
        if iteration and iteration not in _RHO_UPDATE_ITERATIONS:
            return state
        x, rho = state["x"], state["rho"]
        dual = _scale_rows(state["dual"], rho)
        if iteration:
            # If the dual has stopped moving, rho would get so small that x loses its precision.
            min_rho = self._limit_rho(_compute_norm_ratio(dual, x) / 100, rho / 100)
            changes = dual - state["previous_dual"], x - state["previous_x"]
            # Both variables should move equally far. At first a few large coefficients dominate
            # the Euclidean distances, although they are not the slowest to converge.
            if iteration <= _LAST_EARLY_ITERATION:
                ratio = 1.5 * _compute_norm_ratio(*changes, order=1)
            else:
                ratio = _compute_norm_ratio(*changes)
            rho = self._limit_rho(ratio, rho).maximum(min_rho)
            if "earlier_iterations" in state:  # the float32 run measured over longer intervals
                rho = rho.where(state["earlier_iterations"] <= 2 * iteration, state["rho"])
        scaled_dual = _scale_rows(dual, rho.reciprocal())
        row_weights = (self._power.to(rho) + rho).reciprocal().to(state["projected_y"].dtype)
        return state | {
            "dual": scaled_dual,
            "point": x - scaled_dual,
            "rho": rho,
            "row_weights": row_weights,
            "prox_step": state["lam"] / rho,
            "previous_x": x.clone(),
            "previous_dual": dual,
        }

    def step(self, state: State) -> State:
        operator, point = self._step_operators[state["lam"].dtype], state["point"]
        residual = (state["projected_y"] - operator.apply(point)).mul_(state["row_weights"])
        direction = operator.apply_adjoint(residual).to(point.dtype)
        self._steps.step_douglas_rachford(
            state["x"], state["dual"], point, direction, state["prox_step"], _RELAXATION
        )
        return state

    def compute_gap(self, state: State, tol: float) -> Tensor:
        if self._certificate is None:
            return super().compute_gap(state, tol)
        residual, dual = self._estimate_residuals(state)
        return self._certificate.compute_gap(
            state["x"], residual, dual, state["lam"], tol, state.get("is_free"), state["constant"]
        )

    def _supports_operator(self, problem: Problem) -> bool:
        operator = problem.system.operator
        can_factorize = _needs_matrix(problem) and min(operator.shape) <= MAX_FACTORIZED_SIZE
        return can_factorize or operator.orthogonalize_rows() is not None

    def _estimate_residuals(self, state: State) -> tuple[Tensor, Tensor]:
        """Return the residual of "x", and an estimate of the residual at the optimum."""
        operator, x, rho = self._rows.operator, state["x"], state["rho"]
        residual = state["projected_y"] - operator.apply(x)
        # The splitting's dual variable is feasible, and equals A' residual at the optimum. The
        # regularized solution of that equation is a better dual point than the residual.
        dual = operator.apply(state["dual"]).add(residual, alpha=_RESIDUAL_WEIGHT)
        return residual, dual * (rho / (self._power.to(rho) + _RESIDUAL_WEIGHT * rho))

    def _start(self, batch: Batch, precision: torch.dtype, retained: State) -> State:
        state = super()._start(batch, precision, retained)
        operator, x, y = self._rows.operator, state["x"], state["y"]
        state["projected_y"] = projected = self._rows.project(y)
        # The data term that the projection removes, less its rounding error.
        lost_energy = compute_inner_products(y, y) - compute_inner_products(projected, projected)
        state["constant"] = (lost_energy / 2 - 16 * torch.finfo(precision).eps).relu()
        if not retained:
            gradient = operator.apply_adjoint(projected - operator.apply(x)).contiguous()
            dual = gradient - self._apply_prox(gradient, state["lam"])
            ratio = _compute_norm_ratio(dual, x.add(gradient, alpha=1 / self._mean_power))
            rho = self._limit_rho(ratio, self._mean_power)
            state |= {"dual": _scale_rows(dual, 1 / rho), "rho": rho}  # in the units of x
        return state

    def _limit_rho(self, rho: Tensor, default: Tensor | float) -> Tensor:
        """Return `rho`, or `default` where it is not finite, clamped to a stable range."""
        rho = torch.where(rho.isfinite(), rho, default)
        return rho.clamp(1e-7 * self._mean_power, 3 * self._mean_power)


class Fista(_ProximalAlgorithm):
    """Accelerated proximal gradient descent with adaptive restarts.

    It supports any operator, and a penalty with a proximal operator.
    """

    def prepare(self) -> None:
        super().prepare()
        problem = self.problem
        self._step_operators = self._convert_matrices(self._operator)
        self._step_size = 1 / (
            problem.squared_norm_bound
            if problem.lasso_norm is None
            else compute_lipschitz_bound(self._channel_operator, problem.template)
        )

    def adapt_state(self, state: State, iteration: int) -> State:
        if iteration:
            return state
        return state | {
            "point": state["x"].clone(),
            "prox_step": state["lam"] * self._step_size,
            "momentum": self._steps.create_momentum(state["x"]),
        }

    def step(self, state: State) -> State:
        x, point, operator = state["x"], state["point"], self._step_operators[state["lam"].dtype]
        direction = operator.apply_adjoint(state["y"] - operator.apply(point))
        momentum = self._steps.step_fista(
            x, point, direction.to(x.dtype), state["prox_step"], self._step_size, state["momentum"]
        )
        return state | {"momentum": momentum}

    def compute_gap(self, state: State, tol: float) -> Tensor:
        if self._certificate is None:
            return super().compute_gap(state, tol)
        residual = state["y"] - self._operator.apply(state["x"])
        return self._certificate.compute_gap(
            state["x"], residual, residual, state["lam"], tol, state.get("is_free")
        )


def _compute_norm_ratio(a: Tensor, b: Tensor, order: int = 2) -> Tensor:
    """Return the norms of the rows of `a` over those of `b`, as `[B, 1]`, on their real values."""
    numerator, denominator = (
        (part.abs() if order == 1 else part * part).sum(dim=1, keepdim=True)
        for part in (as_real_parts(a), as_real_parts(b))
    )
    return (numerator / denominator) ** (1 / order)


def _scale_rows(values: Tensor, factors: Tensor) -> Tensor:
    """Multiply by real `factors` `[B, 1]`, several times faster than by complex ones."""
    return (as_real_parts(values.contiguous()) * factors).view(values.dtype)


def _needs_matrix(problem: Problem) -> bool:
    """Return whether to iterate on a dense matrix in place of the caller's operator."""
    operator = problem.system.operator
    is_linear = not operator.real_signals
    return is_linear and problem.system.prefers_dense() and operator.orthogonalize_rows() is None
