"""Conversion of users' arguments to operators, and stacking."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import as_shape
from pycsx.sensing.dot_test import verify_adjoint
from pycsx.sensing.external import SciPyOperator, SparseMatrix
from pycsx.sensing.matrices import Matrix
from pycsx.sensing.operator import Operator, Reshape, merge_shapes


def as_operator(A: object, shape: int | Sequence[int] | None = None) -> Operator:
    """Convert any supported description of a linear map to an operator.

    An operator defined outside pycsx must pass a dot test. For a subclass of `Operator` the test
    runs once per instance.

    Args:
        A: An array `[m, N]`, a SciPy sparse matrix, a SciPy or PyLops operator, or an `Operator`.
        shape: The shape of one signal, if it differs from that of `A`.

    Returns:
        The operator, which is `A` itself if nothing has to change.

    Raises:
        TypeError: If `A` is none of these.
        ValueError: If `shape` does not fit, or the adjoint or declared dtype of `A` is wrong.
    """
    if isinstance(A, Tensor | np.ndarray):
        return Matrix(A, shape)
    if isinstance(A, Operator):
        operator = A
    elif hasattr(A, "tocsr"):
        operator = SparseMatrix(A)
    elif hasattr(A, "rmatvec"):
        operator = SciPyOperator(A)
    else:
        raise TypeError(
            f"A must be an array, a sparse matrix or a linear operator, got {type(A).__name__}"
        )
    if not operator.is_adjoint_verified:
        verify_adjoint(operator)
    if shape is None or as_shape(shape) == operator.signal_shape:
        return operator
    return operator @ Reshape(shape)


def stack(operators: Sequence[object]) -> Operator:
    """Combine operators that measure the same signal, as `numpy.vstack` does matrices.

    Args:
        operators: One or more values that `as_operator` accepts, with the same signal shape.

    Returns:
        An operator that concatenates their flat measurements. It takes only real signals if any
        of them does.

    Raises:
        ValueError: If `operators` is empty, or their signal shapes differ.

    >>> stack([torch.eye(2), torch.ones(1, 2)])(torch.tensor([1.0, 2.0]))
    tensor([1., 2., 3.])
    """
    return Stack([as_operator(operator) for operator in operators])


class Stack(Operator):
    """The operator that `stack` returns."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        if not operators:
            raise ValueError("operators must hold at least one operator, got none")
        self.operators = list(operators)
        self._row_counts = [operator.shape[0] for operator in operators]
        shape = merge_shapes([operator.signal_shape for operator in operators], "signal_shape")
        super().__init__(sum(self._row_counts), shape)
        self.is_complex = any(operator.is_complex for operator in operators)
        self.real_signals = any(operator.real_signals for operator in operators)

    def apply(self, x: Tensor) -> Tensor:
        return torch.cat([operator.apply(x) for operator in self.operators], dim=1)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        pairs = zip(self.operators, torch.split(y, self._row_counts, dim=1), strict=True)
        first, *others = (operator.apply_adjoint(part.contiguous()) for operator, part in pairs)
        x = sum(others, first)
        return x.real.contiguous() if self.real_signals else x
