"""Images of any size, measured block by block with one operator."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from pycsx._core.arguments import ArrayT, as_floating, as_shape, as_tensor, match_array_type
from pycsx._core.precision import use_full_precision
from pycsx.imaging.metrics import has_channels
from pycsx.models import Unrolled
from pycsx.sensing.blocks import Blocks as Blocks
from pycsx.sensing.blocks import as_block_operator, join_blocks, split_blocks
from pycsx.solvers import tv


@use_full_precision
@torch.no_grad()
def measure_blocks(image: ArrayT, A: object, block: Sequence[int] | None = None) -> ArrayT:
    """Measure each block of an image, which is padded with zeros below and to the right.

    Args:
        image: Images `[..., H, W]`, or `[..., H, W, channels]` with at most four channels.
        A: A matrix, an operator or an `Unrolled` model for one block, flattened row by row.
        block: The `(height, width)` of a block, if it is not square and `A` does not give it.

    Returns:
        Measurements `[..., rows, columns, m]`, or `[..., channels, rows, columns, m]`.

    Raises:
        ValueError: If `image` is empty or has fewer than two axes, or `block` does not fit `A`.
    """
    x, operator = as_floating(as_tensor(image, "image")), as_block_operator(A, block)
    if x.dim() < 2 or 0 in x.shape:
        raise ValueError(f"image must have shape (..., height, width), got {tuple(x.shape)}")
    x, (height, width) = x.movedim(-1, -3) if has_channels(x.shape) else x, operator.signal_shape
    padded = F.pad(x, (0, -x.shape[-1] % width, 0, -x.shape[-2] % height))
    blocks = split_blocks(padded, (height, width))
    y = operator.apply(blocks.flatten(0, -2)).unflatten(0, blocks.shape[:-1])
    return match_array_type(image, y)


@torch.no_grad()
def recover_blocks(
    y: ArrayT, A: object, shape: Sequence[int], block: Sequence[int] | None = None
) -> ArrayT:
    """Recover the images that `measure_blocks` measured.

    Args:
        y: Measurements `[..., rows, columns, m]`, or `[..., channels, rows, columns, m]`.
        A: An `Unrolled` model, or a matrix or operator for recovery by total variation.
        shape: The `(H, W)` or `(H, W, channels)` of an image.
        block: The `(height, width)` of a block, if it is not square and `A` does not give it.

    Returns:
        Images `[..., *shape]`, in the units that were measured and not clipped.

    Raises:
        ValueError: If `y` does not fit `shape` and `A`.

    >>> A, image = torch.randn(32, 64), torch.ones(20, 30, 3)
    >>> recover_blocks(measure_blocks(image, A), A, image.shape).shape
    torch.Size([20, 30, 3])
    """
    shape, values, operator = as_shape(shape), as_tensor(y, "y"), as_block_operator(A, block)
    if len(shape) != 2 + has_channels(shape):
        raise ValueError(f"shape must be (height, width) or (height, width, channels), got {shape}")
    grid: list[int] = [math.ceil(shape[axis] / operator.signal_shape[axis]) for axis in (0, 1)]
    expected = (*shape[2:], *grid, operator.shape[0])
    if values.shape[-len(expected) :] != expected:
        raise ValueError(
            f"y must have shape (..., {', '.join(map(str, expected))}) for an image of shape "
            f"{shape} and A of shape {operator.shape}, got {tuple(values.shape)}"
        )
    if isinstance(A, Unrolled):
        x = A(values) if A.blocks else join_blocks(A(values).flatten(-2), operator.signal_shape)
    else:
        x = tv(Blocks(operator, grid), values.flatten(-3), tol=1e-2).x
    x = x[..., : shape[0], : shape[1]]
    return match_array_type(y, (x.movedim(-3, -1) if has_channels(shape) else x).contiguous())
