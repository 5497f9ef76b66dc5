"""The center and the scale of calibrated intervals. With `r = y - A estimate`,

    center = estimate + gain * A' r / (|column|^2 * d),   d = 1 - df_weight * df / m
    scale  = profile * inflation * |(w1 |r| / d, w2 |y|, w3 * roughness of the estimate)|

For the LASSO, `gain = df_weight = w1 = 1` and `w2 = w3 = 0` give the degrees-of-freedom adjustment.
The other terms serve methods whose residual does not predict their error. The inflation applies to
signals that are noisier or denser than the median known signal. Where the error depends on the
signal's amplitude or edges, a `LocalScale` then turns each signal's scale into one for each entry.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pycsx._core.linalg import as_real_parts
from pycsx.uq.conformal.residual_statistics import ResidualStatistics, expand_to_real_parts
from pycsx.uq.conformal.scores import ErrorLaw
from pycsx.uq.intervals import ErrorModel
from pycsx.uq.local_scale import TERM_COUNT, LocalScale

MIN_RESIDUAL_DF_FRACTION = 0.05
MAX_INFLATION = 1.25


class ScaleWeights(NamedTuple):
    """`df_weight`, `w1`, `w2` and `w3` of the module's formula."""

    df: float
    residual: float
    measurement: float
    roughness: float


@dataclasses.dataclass
class IntervalModel:
    """The fitted intervals of a signal's samples, or of its coefficients.

    Attributes:
        step: The gain over each column's squared norm, of shape `[N]`.
        profile: The relative scale `[N]` of each entry's error.
        weights: The weights of the scale's terms.
        shift_inflation: The arguments `[3, 3]` of `compute_inflation`, a row each.
        distribution: The scores of the known signals.
        local_scale: None if the errors do not depend on the estimate, as for sparse signals.
    """

    step: Tensor
    profile: Tensor
    weights: ScaleWeights
    shift_inflation: Tensor
    distribution: ErrorLaw
    local_scale: LocalScale | None = None

    def __post_init__(self) -> None:
        self._has_inflation = bool(self.shift_inflation[2].any())
        self._cast_tensors: dict[tuple[torch.dtype, torch.device], tuple[Tensor, ...]] = {}

    def predict_errors(self, statistics: ResidualStatistics) -> ErrorModel:
        """Return the batch's error model. `statistics.gradient` is overwritten with the center."""
        x, residual_norm, weights = statistics.estimate, statistics.residual_norm, self.weights
        step, profile, lower, upper, exponents = self._get_cast_tensors(x)
        residual_df = compute_residual_df_fraction(statistics.df_fraction, weights.df)
        center = as_real_parts(statistics.gradient).div_(residual_df)
        torch.addcmul(as_real_parts(x), center, step, out=center)
        scale = residual_norm / residual_df
        if weights.residual != 1:
            measurement_term = statistics.measurement_norm * weights.measurement
            scale = torch.hypot(scale * weights.residual, measurement_term)
        if weights.roughness:
            scale = torch.hypot(scale, statistics.compute_roughness() * weights.roughness)
        if self._has_inflation:
            scale *= compute_inflation(statistics.compute_features(), lower, upper, exponents)
        if self.local_scale is not None:
            scale = self.local_scale.apply(x, scale)
        return ErrorModel(x, statistics.gradient, scale, profile, self.distribution)

    def get_profile(self, x: Tensor) -> Tensor:
        """Return `profile` in the precision and on the device of the signals `x`."""
        return self._get_cast_tensors(x)[1]

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors under the keys that files use."""
        state = self.distribution.state() | {
            "step": self.step,
            "profile": self.profile,
            "settings": torch.tensor(self.weights, dtype=torch.float64),
            "caution": self.shift_inflation,
        }
        if self.local_scale is not None:
            state["local_weights"] = torch.tensor(self.local_scale.weights, dtype=torch.float64)
        return state

    @classmethod
    def from_state(cls, state: dict[str, Tensor], signal_shape: tuple[int, ...]) -> Self:
        """Invert `get_state`. Raises KeyError or ValueError if `state` is malformed."""
        size = (math.prod(signal_shape),)
        shapes = {"step": size, "profile": size, "settings": (4,), "caution": (3, 3)}
        if has_local_scale := "local_weights" in state:
            shapes["local_weights"] = (TERM_COUNT,)
        for name, shape in shapes.items():
            tensor = state[name]
            is_valid = tensor.shape == shape and tensor.is_floating_point()
            if not (is_valid and tensor.isfinite().all() and tensor.min() >= 0):
                raise ValueError(f"{name} must be finite, non-negative and of shape {shape}")
        weights, distribution = state["settings"].tolist(), ErrorLaw.from_state(state)
        step, profile = state["step"], state["profile"]
        model = cls(step, profile, ScaleWeights(*weights), state["caution"], distribution)
        if has_local_scale:
            model.local_scale = LocalScale(tuple(state["local_weights"].tolist()), signal_shape)
        return model

    def _get_cast_tensors(self, x: Tensor) -> tuple[Tensor, ...]:
        if (key := (x.dtype, x.device)) not in self._cast_tensors:
            tensors = self.profile.to(x.real), *self.shift_inflation.to(x.real)
            self._cast_tensors[key] = expand_to_real_parts(self.step, x), *tensors
        return self._cast_tensors[key]


def compute_residual_df_fraction(df_fraction: Tensor, df_weight: float) -> Tensor:
    return torch.rsub(df_fraction, 1, alpha=df_weight).clamp_min_(MIN_RESIDUAL_DF_FRACTION)


def compute_inflation(features: Tensor, lower: Tensor, upper: Tensor, exponents: Tensor) -> Tensor:
    """Return a factor that grows as a power of each feature, between `lower` and `upper`."""
    logs = features.clamp(lower, upper).div_(lower).log_() * exponents
    logs.masked_fill_(exponents == 0, 0)  # a NaN feature counts only if it is used
    return logs.sum(dim=-1, keepdim=True).exp_().clamp_max_(MAX_INFLATION)
