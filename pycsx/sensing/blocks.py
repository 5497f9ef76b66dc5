"""Images as grids of blocks, each measured by the same operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pycsx._core.arguments import Device, as_shape, check_finite_matrix
from pycsx.sensing.conversion import as_operator
from pycsx.sensing.matrices import factorize_rows
from pycsx.sensing.operator import Operator, OrthogonalRows


class Blocks(Operator):
    """Applies `A` to each block of an image, and concatenates the measurements row by row.

    Args:
        A: The operator of one block: anything that `as_operator` accepts, or a recovery model.
        grid: The number of blocks, `(rows, columns)`.
        block: The `(height, width)` of a block. The default is the signal shape of `A`, or a
            square if that is flat.

    Raises:
        ValueError: If `grid` has not two sizes, or `block` does not fit `A`.
    """

    def __init__(self, A: object, grid: Sequence[int], block: Sequence[int] | None = None) -> None:
        self.inner, self.grid = as_block_operator(A, block), as_shape(grid)
        if len(self.grid) != 2:
            raise ValueError(f"grid must be (rows, columns), got {grid}")
        (rows, columns), (height, width) = self.grid, self.inner.signal_shape
        super().__init__(rows * columns * self.inner.shape[0], (rows * height, columns * width))
        self.is_complex, self.real_signals = self.inner.is_complex, self.inner.real_signals

    def apply(self, x: Tensor) -> Tensor:
        blocks = split_blocks(x.unflatten(1, self.signal_shape), self.inner.signal_shape)
        return self.inner.apply(blocks.flatten(0, 2)).reshape(len(x), self.shape[0])

    def apply_adjoint(self, y: Tensor) -> Tensor:
        blocks = self.inner.apply_adjoint(y.reshape(-1, self.inner.shape[0]))
        blocks = blocks.unflatten(0, (len(y), *self.grid))
        return join_blocks(blocks, self.inner.signal_shape).flatten(1)

    def get_config(self) -> dict[str, Any]:
        return {"A": self.inner, "grid": self.grid}

    def orthogonalize_rows(self) -> OrthogonalRows | None:
        if (matrix := self.inner.get_matrix()) is not None:
            check_finite_matrix(matrix)
        rows = self.inner.orthogonalize_rows() if matrix is None else factorize_rows(matrix)
        if rows is None:
            return None
        operator, m = Blocks(rows.operator, self.grid, self.inner.signal_shape), self.inner.shape[0]
        return OrthogonalRows(
            operator,
            rows.power.repeat(math.prod(self.grid)),
            lambda y: rows.project(y.reshape(-1, m)).reshape(len(y), operator.shape[0]),
        )

    def compute_squared_norm_bound(
        self, dtype: torch.dtype = torch.float64, device: Device = "cpu"
    ) -> float:
        return self.inner.compute_squared_norm_bound(dtype, device)

    def compute_column_norms(self, device: Device = "cpu") -> Tensor:
        norms = self.inner.compute_column_norms(device).view(self.inner.signal_shape)
        return norms.repeat(self.grid).flatten()


def as_block_operator(A: object, block: Sequence[int] | None) -> Operator:
    """Return the operator of one block, with a signal shape of two axes. See `Blocks`."""
    operator = as_operator(A.A if isinstance(A, nn.Module) else A)
    if block is None and len(operator.signal_shape) == 2:
        return operator
    shape = (math.isqrt(operator.shape[1]),) * 2 if block is None else as_shape(block)
    if len(shape) != 2 or math.prod(shape) != operator.shape[1]:
        raise ValueError(
            f"block must be the (height, width) that A of shape {operator.shape} measures, "
            f"got {block}"
        )
    matrix = operator.get_matrix()
    return as_operator(operator if matrix is None else matrix, shape)


def split_blocks(x: Tensor, block: Sequence[int]) -> Tensor:
    """Reshape `[..., rows * height, columns * width]` to `[..., rows, columns, height * width]`."""
    blocks: Tensor = x.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
    return blocks.transpose(-3, -2).flatten(-2)


def join_blocks(blocks: Tensor, block: Sequence[int]) -> Tensor:
    """Invert `split_blocks`."""
    return torch.unflatten(blocks, -1, tuple(block)).transpose(-3, -2).flatten(-2).flatten(-3, -2)
