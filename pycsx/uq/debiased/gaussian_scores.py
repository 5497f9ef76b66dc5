"""The distribution of standardized normal errors."""

import dataclasses
import math
from statistics import NormalDist

import scipy
import torch
from torch import Tensor

from pycsx._core.arguments import validate_probability


@dataclasses.dataclass(frozen=True)
class GaussianScores:
    """The magnitude of a real or circular normal error, divided by its standard deviation.

    Attributes:
        entry_count: The number of entries in a signal.
        is_complex: Whether the errors are circular complex.
        df: The degrees of freedom `[B, 1]` of the estimated variance, or None if it is known.
        null_ratio: The standard deviation of the scores of zero entries, as a number or `[B, 1]`.
    """

    entry_count: int
    is_complex: bool
    df: Tensor | None
    null_ratio: Tensor | float = 1.0

    def quantile(self, level: float, simultaneous: bool = False) -> float | Tensor:
        # Sidak's correction holds for normal errors with any correlation.
        test_count = self.entry_count if simultaneous else 1
        alpha = -math.expm1(math.log(validate_probability(level)) / test_count)
        if (df := self.df) is None:
            if self.is_complex:
                return math.sqrt(-math.log(alpha))
            return -NormalDist().inv_cdf(alpha / 2)
        if self.is_complex:
            return (df * torch.expm1(-math.log(alpha) / df)).sqrt()
        return df.new_tensor(-scipy.special.stdtrit(df.double().numpy(force=True), alpha / 2))

    def p_values(self, scores: Tensor) -> Tensor:
        scores = scores / self.null_ratio
        if self.df is None:
            return (-scores.square()).exp() if self.is_complex else (scores / math.sqrt(2)).erfc()
        df = self.df.nan_to_num(1)
        if self.is_complex:
            return torch.exp(-df * torch.log1p(scores.square() / df))
        tail = scipy.special.stdtr(df.numpy(force=True), -scores.numpy(force=True))
        return scores.new_tensor(2 * tail)

    def supports(self, level: float) -> bool:
        return True
