"""Second-order statistics of training data, in float64."""

import torch
from torch import Tensor

from pycsx.ops.matmul import matmul

_CHUNK_ROW_COUNT = 4096


def compute_covariance(*blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and covariance of the rows of `torch.cat(blocks, dim=1)`."""
    chunks = list(zip(*(block.split(_CHUNK_ROW_COUNT) for block in blocks), strict=True))
    row_count = len(blocks[0])
    sums = torch.stack([torch.cat(chunk, dim=1).double().sum(dim=0) for chunk in chunks])
    mean = sums.sum(dim=0) / row_count
    scatter = mean.new_zeros(len(mean), len(mean))
    for chunk in chunks:
        centered = torch.cat(chunk, dim=1) - mean
        scatter += matmul(centered.mT, centered)
    return mean, scatter / row_count


def compute_rms(x: Tensor) -> Tensor:
    """Return the root mean square of `x` for use as a divisor: 1 if `x` is all zero."""
    rms = torch.linalg.vector_norm(x, dtype=torch.float64) / x.numel() ** 0.5
    return rms.where(rms > 0, 1)  # type: ignore[no-any-return]
