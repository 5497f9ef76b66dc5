"""The primal-dual algorithm, for any sum of penalties."""

from collections.abc import Callable

import torch
from torch import Tensor

from pycsx._core.graphs import is_capturing_graph
from pycsx._core.linalg import align_batch
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.solvers.algorithms.base import Algorithm, IterationLoop, State
from pycsx.solvers.algorithms.data_terms import RELAXATION, make_data_term
from pycsx.solvers.certificate import DualEstimate, GapEvaluator, project_to_domain
from pycsx.solvers.linear import to_double
from pycsx.solvers.problem import Batch, Problem, Solution

_DATA_STEP_RATIO = 0.4  # the data term's dual step, over the largest dual step of a penalty
_WARM_START_STEP_RATIO = 30
_MAX_STALLED_SINGLE = 60  # iterations without a lower gap
_LAST_ADAPTIVE_ITERATION = 1000  # convergence is guaranteed once the step sizes are constant


class PrimalDual(Algorithm):
    """Over-relaxed Chambolle-Pock iteration, with one dual variable for each term.

    It supports any operator and any sum of penalties, for `lam > 0`. The primal step is
    preconditioned by a bound on the terms' normal operators that the FFT diagonalizes. A matrix
    with at most 4,096 rows or columns is first rotated to orthogonal rows. For a larger operator
    the bound is measured with random probes. A step updates the state's tensors in place.

    Attributes:
        data: The part of the iteration that involves the operator.
    """

    default_tol = 1e-3

    def supports(self, problem: Problem) -> bool:
        return True

    def prepare(self) -> None:
        problem, real = self.problem, self.problem.template.real
        self.data = data = make_data_term(problem)
        self._terms, self._shape = problem.penalty.get_terms(), problem.operator.signal_shape
        self._gap_evaluator = GapEvaluator(
            data.rows.operator, real, problem.signal_dtype.is_complex
        )
        # Without a matrix product to amortize, an iteration is fastest if it stays in the cache.
        self.cpu_chunk_values = 1 << (16 if data.rows.operator.get_matrix() is None else 19)
        shape = self._shape if data.grid is None else data.grid.shape
        spectra = [term.penalty.compute_normal_spectrum(shape).to(real) for term in self._terms]
        self._spectra = spectra if data.grid is None else list(map(data.grid.select_bins, spectra))

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        return self.run_loop(self.initialize_state(batch), batch.lam, loop)

    def run_loop(self, state: State, lam: Tensor, loop: IterationLoop) -> Solution:
        """Iterate from `state`, and continue in float64 where rounding errors stall the gap."""
        if state["lam"].dtype is torch.float64 or is_capturing_graph(lam):
            return loop.run(self, state, lam)
        final = {name: values.clone() for name, values in state.items()}
        single = loop._replace(max_stalled_iterations=_MAX_STALLED_SINGLE)
        first = single.run(self, state, lam, None, final)
        if not (is_stalled := (first.gap > loop.tol) & (first.iterations < loop.max_iter)).any():
            return first
        state = {name: to_double(values) for name, values in final.items()}
        # Rounding x to float32 can add its epsilon to the gap.
        epsilon = torch.finfo(torch.float32).eps
        double = loop._replace(tol=max(loop.tol - epsilon, epsilon))
        second = double.run(self, state | self.compute_step_sizes(state), lam, first.iterations)
        return Solution(
            second.x.where(is_stalled[:, None], first.x),
            (second.gap + epsilon).where(is_stalled, first.gap),
            second.iterations.where(is_stalled, first.iterations),
            lam,
        )

    def initialize_state(self, batch: Batch) -> State:
        if not (is_capturing_graph(batch.lam) or batch.lam.all()):
            raise ValueError("lam must be positive, got 0; for least squares use lasso with lam=0")
        y = self.data.rows.project(to_double(batch.y))
        offset = y.real.new_zeros(len(y), 1)
        if self.problem.penalty.ignores_offset:  # so a large offset need not cost precision
            offset, varying = self._gap_evaluator.fit_offset(y)
            resolution = max(torch.finfo(batch.y.dtype).eps, 1e-12) * y.norm(dim=1, keepdim=True)
            y = varying.masked_fill(varying.norm(dim=1, keepdim=True) <= resolution, 0)
        x0 = None if batch.x0 is None else batch.x0 - offset
        state = super().initialize_state(batch._replace(y=y, x0=x0))
        # The first gap is that of x0 or else of the offset alone, which is optimal for a large lam.
        x = state["x"].view(len(y), *self._shape)
        state |= self.data.encode_signals(x) | {"offset": offset, "lam": state["lam"][:, 0]}
        state["data_dual"] = (state["y"] - self.data.rows.operator.apply(x.flatten(1))).contiguous()
        for index, term in enumerate(self._terms):
            coefficients = term.penalty.analyze(x)
            state[f"dual_{index}"] = coefficients.new_zeros(coefficients.shape)
            state[f"step_{index}"] = torch.full_like(state["lam"], self.data.mean_power)
        return state

    def get_check_interval(self, iteration: int) -> int:
        # On a GPU, a gap takes as long as about ten fused steps.
        is_cpu = supports_cpu_kernels(self.problem.template)
        return max(20, iteration // 8) if is_cpu else max(50, iteration // 4)

    def adapt_state(self, state: State, iteration: int) -> State:
        if iteration >= _LAST_ADAPTIVE_ITERATION:
            return state
        if "preconditioner" in state:
            derived = {} if iteration else self.data.derive_entries(state)
            return state | derived | self.compute_step_sizes(state)
        x0 = self.data.decode_signals(state)
        is_warm = x0.flatten(1).ne(0).any(dim=1, keepdim=True)
        x = x0.where(align_batch(is_warm, x0), self.data.backproject(state["y"]))
        state = state | self.data.encode_signals(x) | {"data_dual": state["data_dual"] * is_warm}
        state |= self.data.derive_entries(state) | self.compute_step_sizes(state)
        for index, (weight, penalty) in enumerate(self._terms):
            if penalty.is_norm:  # a long dual step from 0 gives a subgradient, or 0 if x0 is 0
                step = _WARM_START_STEP_RATIO * state[f"step_{index}"]
                penalty.ascend_dual(state[f"dual_{index}"], x0, weight * state["lam"], step, 1.0)
        return state

    def compute_step_sizes(self, state: State) -> State:
        """Return the entries of the state that hold step sizes, chosen for its current signals."""
        x, data = self.data.decode_signals(state), self.data
        steps = torch.stack(
            [
                weight * state["lam"] * penalty.estimate_dual_step(penalty.analyze(x))
                for weight, penalty in self._terms
            ]
        )
        steps = (data.penalty_step_ratio * steps).clamp_max(100 * data.mean_power)
        largest = steps.amax(dim=0)
        data_step = _DATA_STEP_RATIO * largest.where(largest > 0, data.mean_power / 4)
        data_step = data_step.maximum(data.min_step_ratio * (largest * data.mean_power).sqrt())
        for index, (_, penalty) in enumerate(self._terms):
            fallback = data_step
            if not penalty.is_norm:  # a constraint's dual is not bounded, so its step follows it
                variation = (x.flatten(1) - x.flatten(1).mean(dim=1, keepdim=True)).norm(dim=1)
                ratio = state[f"dual_{index}"].flatten(1).norm(dim=1) / variation
                fallback = data_step.fmax(
                    (data.constraint_step_ratio * ratio).clamp_max(data.mean_power)
                )
            steps[index] = steps[index].where(steps[index] > 0, fallback)
        data_step = data_step.maximum(_DATA_STEP_RATIO * steps.amax(dim=0)).clamp_max(data.max_step)
        bound = align_batch(data_step, x) * (data.spectrum + data.padding_ratio)
        for step, spectrum in zip(steps, self._spectra, strict=True):
            bound = torch.addcmul(bound, align_batch(step, x), spectrum)
        row_steps = data_step[:, None] * data.row_weights
        return {f"step_{index}": step for index, step in enumerate(steps)} | {
            "preconditioner": bound.reciprocal(),
            "data_relaxation": RELAXATION * row_steps / (1 + row_steps),
            "padding_step": data.padding_ratio * data_step,
        }

    def scale_lam(self, state: State, factors: Tensor) -> State:
        """Return the state with lam and the dual variables multiplied by `factors` `[B]`."""
        names = [name for name in state if name == "lam" or "dual" in name]
        return state | {name: state[name] * align_batch(factors, state[name]) for name in names}

    def get_lam(self, state: State) -> Tensor:
        """Return the penalty weights `[B]` in the caller's units."""
        return (state["lam"] * state["scale"][:, 0]).to(state["lam"].dtype)

    def estimate_residual(self, state: State) -> Tensor:
        """Return the residual of the feasible signals, which the data term's dual approximates."""
        x = self.data.decode_signals(state)
        if (feasible := self.make_feasible(x)) is x:
            return state["data_dual"]
        return state["data_dual"] + self.data.rows.operator.apply((x - feasible).flatten(1))

    def step(self, state: State) -> State:
        def subtract_penalties(x: Tensor | None) -> Tensor:
            for index, (_, penalty) in enumerate(self._terms):
                x = penalty.subtract_adjoint(x, state[f"dual_{index}"])
            assert x is not None
            return x

        extrapolated = self.data.step(state, subtract_penalties)
        for index, (weight, penalty) in enumerate(self._terms):
            lam = state["lam"] if weight == 1 else weight * state["lam"]
            dual, step = state[f"dual_{index}"], state[f"step_{index}"]
            penalty.ascend_dual(dual, extrapolated, lam, step, RELAXATION)
        return state

    def compute_gap(self, state: State, tol: float) -> Tensor:
        x = self.make_feasible(self.data.decode_signals(state))
        # A GPU would wait for the test below.
        if not supports_cpu_kernels(x) or state["lam"].dtype is torch.float64:
            return self._compute_gap(x, state, to_double).to(state["lam"].dtype)
        gap = self._compute_gap(x, state, lambda tensor: tensor)
        if not (gap <= tol).any():
            return gap
        return self._compute_gap(x, state, to_double).to(gap.dtype).where(gap <= tol, gap)

    def get_signals(self, state: State) -> Tensor:
        x = self.make_feasible(self.data.decode_signals(state))
        return x.flatten(1) * state["scale"] + state["offset"]

    def _compute_gap(self, x: Tensor, state: State, convert: Callable[[Tensor], Tensor]) -> Tensor:
        lam, y, data_dual = (convert(state[name]) for name in ("lam", "y", "data_dual"))
        terms = [
            DualEstimate(
                penalty, weight * lam, convert(state[f"dual_{i}"]), convert(state[f"step_{i}"])
            )
            for i, (weight, penalty) in enumerate(self._terms)
        ]
        return self._gap_evaluator.compute_gap(convert(x), y, data_dual, terms)

    def make_feasible(self, x: Tensor) -> Tensor:
        """Project `x` onto the constraints, which the iterates satisfy only in the limit."""
        for term in self._terms:
            x = project_to_domain(term.penalty, x)
        return x
