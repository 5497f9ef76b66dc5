"""The interface of an algorithm, and the one loop that iterates all of them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import NumPyArray
from pycsx._core.graphs import is_capturing_graph
from pycsx.solvers.certificate import DualEstimate, GapEvaluator, project_to_domain
from pycsx.solvers.linear import to_double
from pycsx.solvers.problem import Batch, Problem, Solution

type State = dict[str, Tensor]

MAX_FACTORIZED_SIZE = 4096  # the smaller dimension of a matrix whose rows are orthogonalized
_GPU_CHUNK_VALUES = 1 << 24


class Algorithm:
    """An iteration that minimizes `0.5 * |y - A x|^2 + lam * penalty(x)` for a batch of signals.

    A subclass defines `step`. Every other member has a default, which suits an iteration that uses
    `problem.prox`. The driver copies the instance, sets `problem` and calls `prepare`, once for
    each dtype and device.

    The state is a dict of tensors whose first axis is the batch, so that the driver can drop the
    signals that have converged. It starts with "x" `[B, N]`, "y" `[B, m]` and "lam" `[B, 1]`, all
    divided by "scale" `[B, 1]`.

    Attributes:
        problem: The operator and the penalty.
        default_tol: The tolerance if the caller gives none.
        default_max_iter: The iteration limit if the caller gives none.
        trial_tol: The tolerance of the trial solves that select the LASSO's `lam`.
        trial_max_iter: Their iteration limit.
        solves_per_search: The cost of selecting `lam`, in solves.
        cpu_chunk_values: The number of unknowns in one chunk of a batch, on a CPU.
        accepts_lasso_form: Whether the algorithm handles `Problem.lasso_norm` and `Batch.weights`.
        is_native: Whether `solve` is one kernel call, without intermediate iterates.
        solves_paths: Whether `solve` accepts a `Batch.lam` of shape `[B, L]`. The fields of its
            `Solution` then have a second axis of length `L`.
        advice: What the warning recommends if a signal does not converge.
    """

    problem: Problem
    default_tol = 1e-4
    default_max_iter = 10_000
    trial_tol = 1e-2
    trial_max_iter = 500
    solves_per_search = 20
    cpu_chunk_values = 1 << 19
    accepts_lasso_form = False
    is_native = False
    solves_paths = False
    advice = "raise `tol`"

    def supports(self, problem: Problem) -> bool:
        """Return whether the algorithm can solve `problem`. By default it needs `problem.prox`."""
        return problem.penalty.has_signal_prox()

    def prepare(self) -> None:
        """Do the work that depends only on `self.problem`."""

    def bind_problem(self, problem: Problem) -> Self:
        """Set `self.problem` to `problem`, call `prepare`, and return this instance."""
        self.problem = problem
        self.prepare()
        return self

    def reserve_signals(self, count: float) -> None:
        """Do any further work on `self.problem` that pays off over `count` solves."""

    def check_operator(self) -> None:
        """Raise an error if `A` is why a signal failed. For checks too slow for `prepare`."""

    def solves_least_squares(self) -> bool:
        """Return whether `solve` fits unpenalized coefficients to more than its tolerance."""
        return self.is_native

    def get_chunk_size(self) -> int:
        """Return the largest number of signals to solve at once."""
        values = self.cpu_chunk_values if self.problem.template.is_cpu else _GPU_CHUNK_VALUES
        return max(
            1, values // (max(self.problem.system.operator.shape) * self.problem.channel_count)
        )

    def solve(self, batch: Batch, loop: IterationLoop) -> Solution:
        """Solve one chunk. Override this to replace the whole loop, as a native kernel does."""
        return loop.run(self, self.initialize_state(batch), batch.lam)

    def search_lam(
        self, batch: Batch, loop: IterationLoop, residual_norms: Tensor | None
    ) -> Solution | None:
        """Select lam and solve in one pass, or return None to use the driver's search.

        Args:
            batch: A chunk whose `lam` is not set.
            loop: The tolerance and the iteration limit.
            residual_norms: The required `|y - A x|` `[B]`, or None to minimize the estimated risk.
        """
        return None

    def initialize_state(self, batch: Batch) -> State:
        """Return the state before the first step. An override can add entries to the default."""
        return self.normalize_batch(batch, self.problem.template.dtype.to_real())

    def normalize_batch(self, batch: Batch, precision: torch.dtype) -> State:
        """Return the default state, in the real dtype `precision`.

        If the penalty is homogeneous, "scale" is the norm of `y`, which prevents overflow. For a
        signal with NaN or infinity in `y`, "scale" is NaN and "y" is zero.
        """
        problem, y = self.problem, to_double(batch.y)
        norm = torch.linalg.vector_norm(y, dim=1, keepdim=True)
        is_finite, is_scaled = norm.isfinite(), (norm > 0) & problem.penalty.is_homogeneous
        scale = norm.where(is_scaled & is_finite, 1)
        dtype = precision.to_complex() if problem.signal_dtype.is_complex else precision
        x = y.new_zeros(len(y), problem.operator.shape[1], dtype=dtype)
        if batch.x0 is not None:
            x0 = batch.x0.nan_to_num(0, 0, 0) / scale
            x = x0.to(dtype).where(is_finite & (norm > 0), x)
        if batch.x0 is not None or not problem.penalty.is_homogeneous:
            signals = x.view(len(x), *problem.operator.signal_shape)
            x = project_to_domain(problem.penalty, signals).reshape(x.shape)
        y = (y / scale).where(is_finite, 0)
        return {
            "x": x,
            "y": y.to(precision.to_complex() if y.is_complex() else precision),
            "lam": (batch.compute_thresholds() / scale).to(precision),
            "scale": scale.where(is_finite, math.nan),
        }

    def get_check_interval(self, iteration: int) -> int:
        """Return the number of steps from `iteration` to the next call of `compute_gap`."""
        return 10

    def adapt_state(self, state: State, iteration: int) -> State:
        """Return the state with updated step sizes. This precedes each run of steps."""
        return state

    def step(self, state: State) -> State:
        """Return the state after one iteration."""
        raise NotImplementedError(f"{type(self).__name__} must define step or solve")

    def compute_gap(self, state: State, tol: float) -> Tensor:
        """Return the stopping measure `[B]`. A signal stops once that is at most `tol`, or NaN.

        The default is the duality gap divided by the objective, in float64.
        """
        problem, y, lam = self.problem, to_double(state["y"]), state["lam"][:, 0].double()
        penalty = problem.penalty
        if len(terms := penalty.get_terms()) == 1:
            lam, penalty = lam * terms[0].weight, terms[0].penalty
        x = to_double(state["x"]).reshape(len(y), *problem.operator.signal_shape)
        x = project_to_domain(penalty, x)
        residual = y - problem.operator.apply(x.flatten(1))
        dual = problem.operator.apply_adjoint(residual).view(x.shape)
        term = DualEstimate(penalty, lam, dual, torch.full_like(lam, problem.squared_norm_bound))
        return self._gap_evaluator.compute_gap(x, y, residual, [term])

    def get_signals(self, state: State) -> Tensor:
        """Return the unknowns `[B, N]` in the caller's units, as a new tensor."""
        return state["x"] * state["scale"]

    @functools.cached_property
    def _gap_evaluator(self) -> GapEvaluator:
        problem = self.problem
        return GapEvaluator(problem.operator, problem.template, problem.signal_dtype.is_complex)


class IterationLoop(NamedTuple):
    """Steps an algorithm until each signal meets its own stopping criterion.

    Attributes:
        tol: A signal stops once its stopping measure is at most this.
        max_iter: The iteration limit for each signal.
        report: Called after each run of steps with the indices, gaps and iteration counts of the
            active signals, and a function that returns those signals.
        max_stalled_iterations: A signal also stops after this many steps without a lower measure,
            if those are also half of all its steps.
    """

    tol: float
    max_iter: int
    report: Callable[[Tensor, Tensor, Tensor, Callable[[], Tensor]], None]
    max_stalled_iterations: float = math.inf

    def run(
        self,
        algorithm: Algorithm,
        state: State,
        lam: Tensor,
        iterations: Tensor | None = None,
        final_state: State | None = None,
    ) -> Solution:
        """Iterate from `state`, dropping the signals that have stopped.

        The loop synchronizes with the device once for each check, to copy the stopping measures.
        While a CUDA graph is being captured it does not: all signals take `max_iter` steps.

        Args:
            algorithm: A prepared algorithm.
            state: The initial state of `B` signals.
            lam: The value `[B]` for `Solution.lam`.
            iterations: The iteration counts `[B]` of an earlier run that this one continues.
            final_state: Copies of entries of `state`, which receive each signal's last values.
        """
        if is_capturing_graph(lam):
            step_count = self.max_iter if iterations is None else 0
            state = _run_fixed_steps(algorithm, state, step_count)
            for name, values in (final_state or {}).items():
                values.copy_(state[name])
            iterations = torch.full_like(lam, self.max_iter, dtype=torch.int64)
            x = algorithm.get_signals(state)
            return _make_solution(x, algorithm.compute_gap(state, self.tol), iterations, lam)

        # The bookkeeping is on the host, where NumPy is also faster than torch.
        x, gap = (
            algorithm.get_signals(state),
            algorithm.compute_gap(state, self.tol).numpy(force=True),
        )

        def send(array: NumPyArray) -> Tensor:
            return torch.from_numpy(array).to(x.device, non_blocking=True)

        active, stalled = np.arange(len(x)), np.zeros(len(x), np.int64)
        counts: NumPyArray = stalled + (0 if iterations is None else iterations.numpy(force=True))
        gaps, min_gap, iteration = gap.copy(), gap, 0
        while True:
            is_running = (gap > self.tol) & (counts[active] < self.max_iter)
            is_running &= stalled < max(self.max_stalled_iterations, iteration // 2)
            if not is_running.all():
                if iteration:
                    rows, indices = send(np.flatnonzero(~is_running)), send(active[~is_running])
                    x[indices] = algorithm.get_signals(state)[rows]
                    for name, values in (final_state or {}).items():
                        values[indices] = state[name][rows]
                active, min_gap, stalled = (t[is_running] for t in (active, min_gap, stalled))
                if len(active):
                    state = select_signals(state, send(np.flatnonzero(is_running)))
            if not len(active):
                return _make_solution(x, send(gaps), send(counts), lam)
            remaining = self.max_iter - int(counts[active].max())
            step_count = min(algorithm.get_check_interval(iteration), remaining)
            state = _run_steps(algorithm, state, iteration, step_count)
            iteration += step_count
            counts[active] += step_count
            device_gap = algorithm.compute_gap(state, self.tol)
            gaps[active] = gap = device_gap.numpy(force=True).astype(gaps.dtype)
            stalled = np.where(gap < min_gap, 0, stalled + step_count)
            min_gap = np.fmin(min_gap, gap)
            get_iterates = functools.partial(_get_iterates, algorithm, state)
            self.report(send(active.copy()), device_gap, send(counts[active]), get_iterates)


def _run_steps(algorithm: Algorithm, state: State, iteration: int, step_count: int) -> State:
    state = algorithm.adapt_state(state, iteration)
    for _ in range(step_count):
        state = algorithm.step(state)
    return state


def _run_fixed_steps(algorithm: Algorithm, state: State, total_count: int) -> State:
    iteration = 0
    while iteration < total_count:
        step_count = min(algorithm.get_check_interval(iteration), total_count - iteration)
        state = _run_steps(algorithm, state, iteration, step_count)
        iteration += step_count
    return state


def _make_solution(x: Tensor, gap: Tensor, iterations: Tensor, lam: Tensor) -> Solution:
    return Solution(x, gap.where(x.sum(dim=1).isfinite(), math.nan), iterations, lam)


def _get_iterates(algorithm: Algorithm, state: State) -> Tensor:
    return algorithm.get_signals(state).to(algorithm.problem.signal_dtype)


def select_signals(state: State, rows: Tensor) -> State:
    """Return a copy of the state of the signals at `rows`, a mask or indices."""
    return {name: values[rows] for name, values in state.items()}
