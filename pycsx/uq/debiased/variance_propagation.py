"""Products with the squared magnitudes of an operator's entries, which propagate variances."""

import math

import torch
from torch import Tensor

from pycsx._core.linalg import multiply_real_parts, sample_rademacher
from pycsx.ops.matmul import matmul
from pycsx.sensing import Operator

_MAX_DENSE_ENTRIES = 1 << 22
_MAX_PROBE_VALUES = 1 << 20  # per batch of probes


class SquaredOperator:
    """Exact for a matrix or a small operator. A large one is estimated from random signs.

    `row_power` holds the squared norms of the rows, if each row's entries have equal magnitude.
    """

    def __init__(
        self,
        operator: Operator,
        device: torch.device,
        probe_count: int,
        row_power: Tensor | None = None,
    ) -> None:
        self._operator, self._probe_count, self._squares = operator, probe_count, None
        if row_power is not None:
            self._squares = row_power[:, None] / operator.shape[1]
        elif operator.get_matrix() is not None or math.prod(operator.shape) <= _MAX_DENSE_ENTRIES:
            matrix = operator.to_dense(torch.float64, device).detach()
            self._squares = multiply_real_parts(matrix, matrix)
        self.is_exact, self.is_uniform = self._squares is not None, row_power is not None

    def apply(self, variances: Tensor, probe_count: int | None = None) -> Tensor:
        """Map `[B, N]` to `[B, m]`, in float64."""
        if self._squares is None:
            return self._estimate(variances, probe_count or self._probe_count, adjoint=False)
        return matmul(variances.sum(1, True) if self.is_uniform else variances, self._squares.mT)

    def apply_adjoint(self, variances: Tensor, probe_count: int | None = None) -> Tensor:
        """Map `[B, m]` to `[B, N]`, in float64."""
        if self._squares is None:
            return self._estimate(variances, probe_count or self._probe_count, adjoint=True)
        return matmul(variances, self._squares).expand(-1, self._operator.shape[1])

    def _estimate(self, variances: Tensor, probe_count: int, adjoint: bool) -> Tensor:
        apply = self._operator.apply_adjoint if adjoint else self._operator.apply
        total = variances.new_zeros(len(variances), self._operator.shape[adjoint])
        deviations = variances.sqrt()
        signs = sample_rademacher(variances.shape[1], variances, probe_count)
        for probes in signs.split(max(1, _MAX_PROBE_VALUES // max(1, total.numel()))):
            responses = apply((probes * deviations).flatten(0, 1))
            responses = responses.unflatten(0, (len(probes), len(variances)))
            total += multiply_real_parts(responses, responses).sum(dim=0)
        return total / probe_count
