"""Operators that are stored as dense matrices."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import (
    Array,
    Device,
    as_floating,
    as_shape,
    as_tensor,
    check_device,
    validate_integer,
)
from pycsx._core.precision import use_full_precision
from pycsx.ops.matmul import matmul
from pycsx.sensing.operator import Operator, OrthogonalRows


class Matrix(Operator):
    """A dense matrix. It shares memory with its argument where torch can.

    Args:
        matrix: A real or complex array `[m, N]`.
        shape: The shape of one signal, which is flattened row by row. The default is `(N,)`.

    Raises:
        ValueError: If `matrix` is empty or has not two axes, or `shape` has not `N` entries.
    """

    def __init__(self, matrix: Array, shape: int | Sequence[int] | None = None) -> None:
        self.matrix = as_floating(as_tensor(matrix, "A"))
        if self.matrix.dim() != 2 or 0 in self.matrix.shape:
            raise ValueError(f"A must have shape (m, N) with no size 0, got {tuple(matrix.shape)}")
        super().__init__(self.matrix.shape[0], self.matrix.shape[1] if shape is None else shape)
        if self.shape != self.matrix.shape:
            raise ValueError(f"shape must fit A of shape {tuple(matrix.shape)}, got {shape}")
        self.is_complex = self.matrix.is_complex()

    @property
    def device(self) -> torch.device:
        """The device of the matrix, on which its inputs must be."""
        return self.matrix.device

    def apply(self, x: Tensor) -> Tensor:
        return _multiply_rows(x, self.matrix.mT, "x")

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return _multiply_rows(y, self.matrix.conj(), "y")

    def get_matrix(self) -> Tensor:
        return self.matrix

    def get_tensors(self) -> list[Tensor]:
        return [self.matrix]

    def to_dense(self, dtype: torch.dtype = torch.float64, device: Device = "cpu") -> Tensor:
        return self.matrix.to(device, dtype.to_complex() if self.is_complex else dtype.to_real())


class Gaussian(Matrix):
    """A matrix of independent normal entries with variance `1 / m`, in single precision.

    Args:
        m: The number of measurements.
        shape: The shape of one signal.
        seed: The seed of NumPy's random generator.
        complex: Whether the entries are complex.
    """

    def __init__(
        self, m: int, shape: int | Sequence[int], seed: int = 0, complex: bool = False
    ) -> None:
        size = validate_integer(m, "m"), math.prod(as_shape(shape)), 1 + complex
        values = np.random.default_rng(seed).standard_normal(size, np.float32)
        values = values / (m * size[2]) ** 0.5
        super().__init__((values.view(np.complex64) if complex else values)[..., 0], shape)


class Bernoulli(Matrix):
    """A matrix of independent entries `+-1 / sqrt(m)`, in single precision.

    Args:
        m: The number of measurements.
        shape: The shape of one signal.
        seed: The seed of NumPy's random generator.
    """

    def __init__(self, m: int, shape: int | Sequence[int], seed: int = 0) -> None:
        size = validate_integer(m, "m"), math.prod(as_shape(shape))
        values = np.array([-1, 1], np.float32) / m**0.5
        super().__init__(np.random.default_rng(seed).choice(values, size), shape)


@use_full_precision
def factorize_rows(matrix: Tensor) -> OrthogonalRows:
    """Return the form of `matrix` with at most N orthogonal rows, by one eigendecomposition."""
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float64))
    basis = None
    if matrix.shape[0] > matrix.shape[1]:
        basis, matrix = torch.linalg.qr(matrix)
    _, vectors = torch.linalg.eigh(matrix @ matrix.mH)
    matrix, basis = vectors.mH @ matrix, vectors if basis is None else basis @ vectors
    power = torch.linalg.vector_norm(matrix, dim=1).square()
    return OrthogonalRows(Matrix(matrix), power, Matrix(basis).apply_adjoint)


def _multiply_rows(rows: Tensor, matrix: Tensor, name: str) -> Tensor:
    check_device(rows, name, matrix, "A")
    if matrix.is_complex():
        return matmul(rows.to(rows.dtype.to_complex()), matrix.to(rows.dtype.to_complex()))
    if rows.is_complex():
        parts = torch.cat([rows.real, rows.imag])
        return torch.complex(*matmul(parts, matrix.to(parts.dtype)).tensor_split(2))
    return matmul(rows, matrix.to(rows.dtype))
