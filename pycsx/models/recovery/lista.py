"""Unrolled solvers with learned steps: LISTA (Gregor and LeCun) and its descendants."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pycsx._core.arguments import NumPyArray, validate_integer
from pycsx._core.precision import use_full_precision
from pycsx.models.layers.folding import fold_once
from pycsx.models.layers.recomputation import RecomputedBackward
from pycsx.models.recovery.base import MAX_DENSE_ENTRIES, Recovery
from pycsx.models.recovery.derived_state import CachedFunction
from pycsx.models.recovery.lista_prior import fit_prior
from pycsx.models.recovery.lista_reference import ReferenceLISTA
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.message_passing import Rule, Scheme
from pycsx.sensing import Operator, as_basis, serialization
from pycsx.solvers.algorithms.message_passing import (
    compute_default_prior,
    compute_minimax_threshold,
)
from pycsx.solvers.system import System
from pycsx.solvers.whitened import Whitened

_MAX_LAYERS = 1000
_SEARCH_VALUE_COUNT, _SEARCH_TRIAL_COUNT, _KNOT_COUNT = 1 << 17, 400, 4


class _Variant(NamedTuple):
    rule: Rule
    selects_support: bool = False
    matrix_names: tuple[str, ...] = ()  # learned in each layer


VARIANTS = {
    "lvamp": _Variant(Rule.VECTOR),
    "lamp": _Variant(Rule.ONSAGER),
    "alista": _Variant(Rule.PLAIN, True),
    "cpss": _Variant(Rule.PLAIN, True, ("backprojections",)),
    "cp": _Variant(Rule.PLAIN, False, ("backprojections",)),
    "original": _Variant(Rule.PLAIN, False, ("backprojections", "couplings")),
}


class LISTA(Recovery):
    """A fixed number of solver steps, with learned settings, for sparse signals.

    Every variant estimates the noise from each signal's residual, so scaling `y` scales the result.
    The untrained model is a working solver.

    Args:
        A: The measurement operator, real or complex.
        layers: The number of steps, at most 1000.
        variant: "lvamp" and "lamp" have an Onsager term, and shrink by the posterior mean under a
            learned prior. The others threshold: "original" learns two matrices per layer, "cp" one,
            "cpss" also exempts the largest entries from the threshold, and "alista" does so with
            one matrix computed from `A`.
        basis: The basis in which signals are sparse: "dct", a wavelet's name, a `Wavelet` or a
            `DCTBasis`. Default: the identity.
        shape: The shape of one signal. Default: that of `A`.

    Raises:
        TypeError: If `basis` is another kind of operator.
        ValueError: If `variant` is unknown, `layers` is out of range, `A` is zero or not finite, or
            the learned matrices would have over 2^28 entries.

    Examples:
        >>> A = torch.randn(20, 30)
        >>> LISTA(A, layers=8)(torch.randn(5, 20)).shape
        torch.Size([5, 30])
    """

    default_learning_rate = 0.03
    default_steps = 300
    max_program_batch = 4
    stored_names = dict(Recovery.stored_names) | {
        "log_schedule_delta": "tuning",
        "prior_detail_weight": "varied",
        "backprojections": "backs",
    }

    schedule: Tensor
    prior: Tensor
    prior_detail_weight: Tensor  # 1 if each coefficient has its own prior, otherwise 0
    ridge: Tensor

    def __init__(
        self,
        A: object,
        layers: int = 16,
        variant: str = "lvamp",
        basis: str | Operator | list[Any] | None = None,
        shape: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(A, shape)
        if variant not in VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, got {variant!r}")
        if validate_integer(layers, "layers") > _MAX_LAYERS:
            raise ValueError(f"layers must be at most {_MAX_LAYERS}, got {layers}")
        self.layers, self.variant, self._variant = int(layers), variant, VARIANTS[variant]
        self.basis = None if basis is None else _as_storable_basis(basis, self.signal_shape)
        self._solver = _Solver(json.dumps(self.describe()))
        self._has_prior = self._variant.rule is not Rule.PLAIN
        self._is_complex = self.has_complex_operator and not self.has_real_signals
        m, n = self.operator_shape
        # Each setting is a buffer times the exponential of a parameter.
        self.register_buffer("schedule", torch.empty(layers, 5))
        self.log_schedule_delta = nn.Parameter(torch.zeros(layers, 5))
        if self._has_prior:
            self.register_buffer("prior", torch.empty(2, 2, n))
            self.register_buffer("prior_detail_weight", torch.zeros(()))
            self.prior_shift = nn.Parameter(torch.zeros(2, 2, 1))
            self.prior_detail = nn.Parameter(torch.zeros(2, 2, n))
        else:
            self.register_buffer("ridge", torch.zeros(()))
        row_counts = m * (1 + self.has_real_signals), n
        for name, row_count in zip(self._variant.matrix_names, row_counts, strict=False):
            if layers * row_count * n > MAX_DENSE_ENTRIES:
                raise ValueError(
                    f"variant {variant!r} learns matrices, which may hold 2^28 entries, got "
                    f"{layers} of shape {(row_count, n)}; use 'lvamp' or 'alista'"
                )
            matrices = torch.zeros(layers, row_count, n * (1 + self._is_complex))
            self.register_parameter(name, nn.Parameter(matrices))
            self.default_steps = 800
        if not self.schedule.is_meta:
            self._initialize_solver()

    def get_config(self) -> dict[str, Any]:
        basis = None if self.basis is None else serialization.serialize_operator(self.basis, [])
        return {"layers": self.layers, "variant": self.variant, "basis": basis}

    def recover(self, y: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return self.recover_with_residual(y)[0]
        dtype = y.real.dtype if self.has_real_signals else y.dtype
        template = y.new_empty(y.shape[0], self.operator_shape[1], dtype=dtype)
        inputs = [y, *self._compute_settings()]
        return self._solver.call_in_graph("recover", self._get_sources(), inputs, template)

    def recover_with_residual(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the signals, and the noise level in the last layer relative to that of `y`."""
        whitened, inputs = self._get_whitened(y.dtype), (y, *self._compute_settings())
        if can_skip_dispatch(*inputs):
            return self._solver.run(whitened, inputs, native=True)
        # The fused kernels suit only reverse mode, in which the gradient may never be requested.
        if self.training or not can_skip_dispatch(y.detach()):
            return self._solver.run(whitened, inputs, native=False)
        return RecomputedBackward.apply(  # type: ignore[no-any-return]
            lambda *values: self._solver.run(whitened, values, native=True),
            lambda *values: self._solver.run(whitened, values, native=False)[0],
            *inputs,
        )

    @torch.no_grad()
    @use_full_precision
    def to_torch(self) -> nn.Module:
        """Return an independent copy in standard torch ops and dense matrices.

        Raises:
            TypeError: If `A` is complex.
        """
        if self.has_complex_operator:
            raise TypeError(f"the model's A must be real for a copy in plain torch, got {self.A}")
        whitened, scheme, matrices = self.get_iteration(self.precision)
        return ReferenceLISTA(whitened, scheme, *matrices).eval()

    def get_iteration(self, dtype: torch.dtype) -> tuple[Whitened, Scheme, Sequence[Tensor]]:
        # The normalized system, the settings and the learned matrices, for `y` of `dtype`.
        whitened = self._get_whitened(dtype)
        return whitened, *self._solver.create_scheme(whitened, self._compute_settings())

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        whitened, signals = self._get_whitened(y.dtype), x.flatten(1)
        rms = whitened.project(y)[0].abs().double().square().mean(dim=1, keepdim=True).sqrt()
        coefficients = signals if self.basis is None else self.basis.apply_adjoint(signals)
        coefficients = (coefficients * whitened.scales / rms)[rms[:, 0] > 0]
        if not len(coefficients):
            raise ValueError("x must have a signal with nonzero measurements, got none")
        if self._has_prior:
            prior, columns_differ = fit_prior(coefficients)
            self.prior.copy_(prior)
            self.prior_detail_weight.fill_(columns_differ)
        elif self._variant.selects_support:
            magnitudes = coefficients.abs()
            is_nonzero = magnitudes > 1e-3 * magnitudes.amax(dim=1, keepdim=True)
            self._set_support_sizes(float(is_nonzero.sum(dim=1).double().mean()))
            count = max(8, _SEARCH_VALUE_COUNT // coefficients.shape[1])
            self._search_schedule(signals[:count], y[:count])

    def compute_loss(self, errors: Tensor) -> Tensor:
        """Return the logarithm of the mean error."""
        return (errors.mean() + 1e-12).log()

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        # Most of a matrix's gradient is noise, so its learning rate is far lower.
        scale = 0.03 / self.operator_shape[1] ** 0.5
        scales = {"prior_detail": 0.5, "backprojections": scale, "couplings": scale / 4}
        if self._variant.selects_support:
            scales["log_schedule_delta"] = 0.05
        parameters = self.named_parameters()
        return [{"params": [p], "lr_scale": scales.get(name, 1)} for name, p in parameters]

    def _get_sources(self) -> list[Tensor]:
        """Return the tensors of `A` and the ridge, if any. The last one tells the device."""
        sources = self._get_operator_tensors()
        if self._has_prior:
            return sources or [self._get_tensor("fitted")]
        return [*sources, self._get_tensor("ridge")]

    def _get_whitened(self, dtype: torch.dtype) -> Whitened:
        return self._solver.get_state(self._get_sources(), dtype)

    @fold_once
    def _compute_settings(self) -> list[Tensor]:
        """Return the schedule, followed by the prior or by the learned matrices."""
        get = self._get_tensor
        schedule = get("schedule") * get("log_schedule_delta").exp()
        if self._has_prior:
            shift = torch.addcmul(
                get("prior_shift"), get("prior_detail_weight"), get("prior_detail")
            )
            return [schedule, get("prior") * shift.exp()]
        matrices = [get(name) for name in self._variant.matrix_names]
        if self._is_complex:
            matrices = [torch.view_as_complex(matrix.unflatten(2, (-1, 2))) for matrix in matrices]
        return [schedule, *matrices]

    @torch.no_grad()
    @use_full_precision
    def _initialize_solver(self) -> None:
        """Choose settings that work without training."""
        self.to(self._get_sources()[0].device)
        dtype = self.precision.to_complex() if self.has_complex_operator else self.precision
        whitened = self._get_whitened(dtype)
        m, n = whitened.operator.shape
        if self._has_prior:
            step = 0.9 if self._variant.rule is Rule.VECTOR else 1
            self.schedule.copy_(torch.tensor([1, step, 0, 0.5, 0.5]))
            odds, variance = compute_default_prior(m, n, self._is_complex)
            slabs = torch.tensor([[odds / 2, variance / 2], [odds / 2, variance * 1.5]])
            self.prior.copy_(slabs[..., None])
            return
        threshold, sparsity = compute_minimax_threshold(m / n, self._is_complex)
        self.schedule.copy_(torch.tensor([math.sqrt(2) * threshold, 1, 0, 0, 0]))
        if self._variant.selects_support:
            self._set_support_sizes(sparsity * m / 2)
        self._reset_backprojections(whitened)

    def _set_support_sizes(self, nonzero_count: float) -> None:
        """Ramp the number of unthresholded entries up over two thirds of the layers."""
        ramp = (1.5 * torch.arange(1, self.layers + 1) / self.layers).clamp_max(1)
        final_size = min(1.3 * nonzero_count, 0.5 * min(self.operator_shape))
        self.schedule[:, 2] = (ramp * final_size).floor() + 0.5

    def _search_schedule(self, x: Tensor, y: Tensor) -> None:
        """Fit the ridge and a piecewise linear schedule by Nelder-Mead.

        Support selection is discontinuous, so gradients cannot find them.
        """
        import scipy.optimize

        initial, size = self.schedule[:, :3].clone(), 3 * _KNOT_COUNT + 1
        whitened = self._get_whitened(y.dtype)
        self._solver.clear()  # the trials modify `whitened`

        def compute_error(point: NumPyArray) -> float:
            knots = initial.new_tensor(point[1:]).view(1, 3, _KNOT_COUNT)
            lines = nn.functional.interpolate(knots, self.layers, mode="linear", align_corners=True)
            self.schedule[:, :3] = initial * lines[0].T.exp()
            self.ridge.fill_(0.3 * math.exp(2 * point[0]))
            whitened.decorrelate(float(self.ridge))
            self._reset_backprojections(whitened)
            estimate, _ = self._solver.run(whitened, (y, *self._compute_settings()), native=True)
            return float((estimate - x).norm().log().nan_to_num(100))

        simplex = 0.3 * np.eye(size + 1, size, -1)
        options = {"initial_simplex": simplex, "maxfev": _SEARCH_TRIAL_COUNT, "adaptive": True}
        result = scipy.optimize.minimize(
            compute_error, simplex[0], method="Nelder-Mead", options=options
        )
        compute_error(result.x)

    def _reset_backprojections(self, whitened: Whitened) -> None:
        if self._variant.matrix_names and (matrix := whitened.backprojection) is not None:
            parts = torch.view_as_real(matrix).flatten(1) if self._is_complex else matrix.real
            self._get_tensor("backprojections").copy_(parts)


class _Solver(CachedFunction[Whitened]):
    """LISTA as a function of `y` and the settings. `config` is the model's description."""

    def __init__(self, config: str) -> None:
        super().__init__(config)
        self.description = json.loads(config)
        self.variant = VARIANTS[self.description["variant"]]

    def build_state(self, sources: list[Tensor], dtype: torch.dtype | None) -> Whitened:
        A = serialization.deserialize_operator(self.description["A"], sources)
        basis = self.description["basis"] and serialization.deserialize_operator(
            self.description["basis"], []
        )
        whitened = Whitened(
            System(A, basis, None),
            torch.empty(0, dtype=dtype, device=sources[-1].device),
            orthogonal=self.variant.rule is Rule.VECTOR,
            dense=bool(self.variant.matrix_names),
        )
        if self.variant.rule is Rule.PLAIN:
            whitened.decorrelate(float(sources[-1]))
        return whitened

    def evaluate(
        self, method: str, sources: list[Tensor], inputs: Sequence[Tensor], differentiable: bool
    ) -> Tensor:
        return self.run(self.get_state(sources, inputs[0].dtype), inputs, not differentiable)[0]

    def create_scheme(
        self, whitened: Whitened, settings: Sequence[Tensor]
    ) -> tuple[Scheme, Sequence[Tensor]]:
        rule, n = self.variant.rule, whitened.operator.shape[1]
        if rule is Rule.PLAIN:
            return Scheme(rule, n, settings[0]), settings[1:]
        return Scheme(rule, n, settings[0], settings[1]), ()

    def run(
        self, whitened: Whitened, inputs: Sequence[Tensor], native: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the signals and residuals, from the fused kernels or from differentiable ops."""
        scheme, matrices = self.create_scheme(whitened, inputs[1:])
        layers, basis = self.description["layers"], whitened.system.basis
        x, summaries = whitened.run(scheme, inputs[0], layers, native, *matrices)
        return x if basis is None else basis.apply(x), summaries.select(1, 0).sqrt()


def _as_storable_basis(basis: str | Operator | list[Any], shape: tuple[int, ...]) -> Operator:
    """A list is the description of a basis in a model file."""
    if isinstance(basis, list):
        basis = serialization.deserialize_operator(basis, [])
    operator, tensors = as_basis(basis, shape), list[Tensor]()
    serialization.serialize_operator(operator, tensors)
    if tensors:
        raise TypeError(f"basis must be a name, a Wavelet or a DCTBasis, got {operator}")
    return operator
