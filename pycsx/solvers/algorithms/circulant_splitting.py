"""Douglas-Rachford splitting for deconvolution."""

import torch
from torch import Tensor

from pycsx._core.linalg import align_batch, compute_inner_products
from pycsx.ops.image_filter import filter_on_grid
from pycsx.sensing.circulant import FourierGrid, crop_signals
from pycsx.solvers.algorithms.base import State
from pycsx.solvers.algorithms.proximal import _ProximalAlgorithm
from pycsx.solvers.problem import Batch, Problem

_RELAXATION = 1.8
# The weights change at these iterations only, which guarantees convergence.
_UPDATE_ITERATIONS = frozenset((0, *(first << power for first in (10, 30) for power in range(8))))
_RHO_FACTOR, _MU_FACTOR = 3, 0.1  # of the penalty's and the data term's splitting weights


class CirculantSplitting(_ProximalAlgorithm):
    """Over-relaxed Douglas-Rachford splitting (ADMM) for a convolution, in any basis.

    The unknowns are the padded signal `x` and its circular convolution `v`. One step applies the
    penalty to `x` and the measurements to the part of `v` that they cover. The other restores
    `v = H x` by FFT, so the iteration count barely depends on the conditioning of the kernel. An
    iteration has the four FFTs that one of FISTA has.

    It supports a `sensing.Convolution` that is too large for a dense matrix, and a penalty with a
    proximal operator.
    """

    trial_max_iter = 40  # the objective settles long before the gap does
    _retained_names = ("x", "dual", "padded_point", "fitted", "rho", "mu")

    def supports(self, problem: Problem) -> bool:
        if problem.channel_count != 1 or problem.system.prefers_dense():
            return False
        return problem.operator.get_circulant_form() is not None and super().supports(problem)

    def prepare(self) -> None:
        super().prepare()
        form, problem = self.problem.operator.get_circulant_form(), self.problem
        assert form is not None
        self._form = form
        self._grid = FourierGrid(tuple(form.kernel.shape), problem.signal_dtype.is_complex)
        response = self._grid.transform(form.kernel.detach().to(problem.template.device))
        self._responses = {dtype: response.to(dtype) for dtype in (torch.cfloat, torch.cdouble)}
        self._power = response.abs().square()
        self._mean_power = float(self._power.mean()) or 1.0

    def adapt_state(self, state: State, iteration: int) -> State:
        if iteration not in _UPDATE_ITERATIONS:
            return state
        x, rho, mu = state["x"], state["rho"], state["mu"]
        dual, residual = state["dual"] * rho, self._compute_residual(state)
        if iteration:
            # Both variables should have equal sizes, and move equally far.
            ratio = _divide_norms(dual - state["previous_dual"], x - state["previous_x"])
            rho = self._limit_rho(_RHO_FACTOR * (ratio * _divide_norms(dual, x)).sqrt(), rho)
            mu = self._select_mu(rho)
        fitted = state["fitted"]
        crop_signals(fitted, self._form.output_shape).addcmul_(
            residual, align_batch(1 / state["mu"] - 1 / mu, residual)
        )
        scaled_dual, ratio = dual / rho, align_batch(mu / rho, fitted)
        return state | {
            "dual": scaled_dual,
            "point": x - scaled_dual,
            "padded_point": state["padded_point"] * align_batch(state["rho"] / rho, fitted),
            "rho": rho,
            "mu": mu,
            "prox_step": state["lam"] / rho,
            "gains": (1 + ratio * self._power.to(ratio)).reciprocal(),
            "data_weight": ratio.flatten(),
            "previous_x": x.clone(),
            "previous_dual": dual,
        }

    def step(self, state: State) -> State:
        form, grid, point = self._form, self._grid, state["point"]
        padded, fitted = state["padded_point"], state["fitted"]
        signals = point if form.basis is None else form.basis.apply(point)
        crop_signals(padded, form.input_shape).copy_(signals.view(-1, *form.input_shape))
        measured = crop_signals(fitted, form.output_shape)
        correction = (state["y"].view(measured.shape) - measured).mul_(
            align_batch(1 / (1 + state["mu"]), measured)
        )
        measured.add_(correction, alpha=2)  # the reflection about the data term's proximal point

        projected, convolved = filter_on_grid(
            grid.shape,
            padded,
            fitted,
            response=self._responses[padded.dtype.to_complex()],
            gains=state["gains"],
            measurement_weights=state["data_weight"],
            filtered_shape=grid.shape,
            convolved_shape=grid.shape,
        )
        fitted.lerp_(convolved, _RELAXATION)
        measured.add_(correction, alpha=_RELAXATION - 2)
        padded.sub_(projected, alpha=_RELAXATION)  # only the padding is kept
        signals = crop_signals(projected, form.input_shape).flatten(1)
        direction = (signals if form.basis is None else form.basis.apply_adjoint(signals)) - point
        self._steps.step_douglas_rachford(
            state["x"], state["dual"], point, direction, state["prox_step"], _RELAXATION
        )
        return state

    def get_check_interval(self, iteration: int) -> int:
        return 10 if iteration < 60 else 20

    def compute_gap(self, state: State, tol: float) -> Tensor:
        if self._certificate is None:
            return super().compute_gap(state, tol)
        residual = state["y"] - self._operator.apply(state["x"])
        dual = self._compute_residual(state).flatten(1)
        return self._certificate.compute_gap(
            state["x"], residual, dual, state["lam"], tol, state.get("is_free")
        )

    def _start(self, batch: Batch, precision: torch.dtype, retained: State) -> State:
        state = super()._start(batch, precision, retained)
        if retained:
            return state
        form, grid, x = self._form, self._grid, state["x"]
        signals = x if form.basis is None else form.basis.apply(x)
        fitted = filter_on_grid(
            grid.shape,
            signals.view(-1, *form.input_shape),
            response=self._responses[x.dtype.to_complex()],
            convolved_shape=grid.shape,
        )[0].contiguous()
        measured = crop_signals(fitted, form.output_shape)
        residual = state["y"].view(measured.shape) - measured
        gradient = self._operator.apply_adjoint(residual.flatten(1))
        dual = gradient - self.problem.prox(gradient, state["lam"])
        # A steepest descent step gives the size of the solution.
        response = self._operator.apply(gradient)
        estimate = torch.addcmul(x, gradient, _divide_norms(gradient, response).square())
        rho = self._limit_rho(_RHO_FACTOR * _divide_norms(dual, estimate), self._mean_power)
        mu = self._select_mu(rho)
        return state | {
            "dual": dual / rho,
            "padded_point": torch.zeros_like(fitted),
            "fitted": fitted,
            "rho": rho,
            "mu": mu,
        }

    def _compute_residual(self, state: State) -> Tensor:
        """Return the data term's dual variable `[B, *output_shape]`."""
        measured, mu = crop_signals(state["fitted"], self._form.output_shape), state["mu"]
        return (state["y"].view(measured.shape) - measured) * align_batch(mu / (1 + mu), measured)

    def _limit_rho(self, rho: Tensor, default: Tensor | float) -> Tensor:
        rho = torch.where(rho.isfinite(), rho, default)
        return rho.clamp(1e-4 * self._mean_power, 300 * self._mean_power)

    def _select_mu(self, rho: Tensor) -> Tensor:
        return (_MU_FACTOR * (rho / self._mean_power).sqrt()).clamp_max(1)


def _divide_norms(a: Tensor, b: Tensor) -> Tensor:
    return (compute_inner_products(a, a) / compute_inner_products(b, b)).sqrt()[:, None]
