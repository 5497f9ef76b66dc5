"""The operators of single-pixel cameras that display Hadamard patterns."""

import math

import torch
from torch import Tensor

from pycsx._core.arguments import Array, as_tensor
from pycsx.sensing.operator import Operator


class Permutation(Operator):
    """Measures `x[order]`."""

    orthonormal_rows = True

    def __init__(self, order: Array) -> None:
        self.order = as_tensor(order, "order").long().clone()
        indices, self._inverse = self.order.sort()
        if not torch.equal(indices, torch.arange(len(order), device=indices.device)):
            raise ValueError(f"order must be a permutation of 0 to {len(order) - 1}")
        super().__init__(len(order), len(order))

    def apply(self, x: Tensor) -> Tensor:
        return x.gather(1, self.order.to(x.device).expand(len(x), -1))

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return y.gather(1, self._inverse.to(y.device).expand(len(y), -1))


class ReflectedPatterns(Operator):
    """Orthonormal patterns, with the mean of their measurements isolated by `reflect_mean`.

    Args:
        patterns: The operator of the patterns as `+-1 / sqrt(N)`.
        mean_weight: None drops the mean. A number scales it, and means that the patterns are
            displayed as 0 and 1, so that each measurement includes the sum of the scene.
    """

    def __init__(self, patterns: Operator, mean_weight: float | None) -> None:
        super().__init__(patterns.shape[0] - (mean_weight is None), patterns.signal_shape)
        self.patterns, self.mean_weight = patterns, mean_weight
        self.orthonormal_rows = mean_weight is None

    def apply(self, x: Tensor) -> Tensor:
        y = self.patterns.apply(x)
        if self.mean_weight is not None:
            y = y + self._sum_scaled(x)
        return scale_mean(reflect_mean(y), self.mean_weight)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        if self.mean_weight is None:
            return self.patterns.apply_adjoint(reflect_mean(torch.nn.functional.pad(y, (1, 0))))
        y = reflect_mean(scale_mean(y, self.mean_weight))
        return self.patterns.apply_adjoint(y) + self._sum_scaled(y)

    def _sum_scaled(self, values: Tensor) -> Tensor:
        return values.sum(dim=1, keepdim=True) / math.sqrt(self.shape[1])


def reflect_mean(y: Tensor) -> Tensor:
    """Apply the Householder reflection that maps a constant vector to the first entry."""
    root = math.sqrt(y.shape[-1])
    first = y.sum(dim=-1, keepdim=True) / root
    return torch.cat([-first, y[..., 1:] - (first + y[..., :1]) / (root + 1)], dim=-1)


def scale_mean(y: Tensor, weight: float | None) -> Tensor:
    """Multiply the first entry of the last axis by `weight`, or drop it if that is None."""
    return y[..., 1:] if weight is None else torch.cat([y[..., :1] * weight, y[..., 1:]], dim=-1)
