"""Detects edits of an operator or a basis after state was derived from them."""

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import as_tensor
from pycsx._core.snapshot import Snapshot
from pycsx.sensing import as_operator
from pycsx.solvers.system import System

_ROUNDING_ULPS = 100


class SystemSnapshot:
    """A copy of the tensors that define the operator and the basis of a `System`.

    Stored tensors are compared exactly. A tensor that `get_tensors` computes, such as a probe
    response, may differ by rounding between calls, devices and thread counts.

    Args:
        A: The user's argument. An array is read directly, because `system` may hold a copy of it.
        system: The system that was built from `A`.
        skip_matrix: Whether to leave out a dense matrix, because the caller already compares it.
    """

    def __init__(self, A: object, system: System, skip_matrix: bool = False) -> None:
        self.array = A if isinstance(A, Tensor | np.ndarray) or hasattr(A, "tocsr") else None
        self._skips_operator = skip_matrix and system.sensing.get_matrix() is not None
        first, second = self._get_tensors(system), self._get_tensors(system)
        self._computed = {
            index: tensor.detach().clone()
            for index, tensor in enumerate(first)
            if tensor.data_ptr() != second[index].data_ptr()
            and (tensor.is_floating_point() or tensor.is_complex())
        }
        self._stored, self._tensor_count = Snapshot(self._select_stored(first)), len(first)

    def matches(self, system: System) -> bool:
        tensors = self._get_tensors(system)
        return (
            len(tensors) == self._tensor_count
            and self._stored.matches(self._select_stored(tensors))
            and all(is_close(tensors[index], copy) for index, copy in self._computed.items())
        )

    def _get_tensors(self, system: System) -> list[Tensor]:
        tensors = [] if system.basis is None else system.basis.get_tensors()
        if self.array is None:
            return tensors if self._skips_operator else tensors + system.sensing.get_tensors()
        if isinstance(self.array, Tensor | np.ndarray):
            return [*tensors, as_tensor(self.array, "A")]
        return tensors + as_operator(self.array).get_tensors()

    def _select_stored(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor for index, tensor in enumerate(tensors) if index not in self._computed]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors differ only by rounding in the lower of their precisions."""
    if actual.shape != expected.shape:
        return False
    epsilon = max(torch.finfo(actual.dtype).eps, torch.finfo(expected.dtype).eps)
    error = (actual.detach().to(expected.device) - expected).abs()
    return not error.numel() or bool(error.max() <= _ROUNDING_ULPS * epsilon * expected.abs().max())
