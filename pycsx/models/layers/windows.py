"""Overlapping windows over a signal or a patch, as indices into its flat values."""

import torch
from torch import Tensor

WINDOW_SIZE = 32
_WIDTHS_AND_STRIDES = {1: [(32, 8)], 2: [(4, 2), (8, 4)]}  # for each axis of 1-D and 2-D signals
_MIN_IMAGE_SIZE = 8
_MAX_SAMPLED_SIGNALS = 2048


def create_window_indices(rows: int, columns: int) -> Tensor:
    """Return indices `[WINDOW_SIZE, windows]`. The signal is mirrored at its edges."""
    shape = (rows, columns) if min(rows, columns) > 1 else (rows * columns,)
    indices = torch.zeros(1, 1, dtype=torch.int64)
    for size, (width, stride) in zip(shape, _WIDTHS_AND_STRIDES[len(shape)], strict=True):
        offsets = torch.arange(width)[:, None] + torch.arange(0, size, stride)
        offsets = (offsets - (width - stride) // 2) % (2 * size)
        offsets = torch.minimum(offsets, 2 * size - 1 - offsets)
        indices = indices[:, None, :, None] * size + offsets[None, :, None, :]
        indices = indices.flatten(2).flatten(0, 1)
    return indices.contiguous()


def detect_row_length(x: Tensor) -> int:
    """Return the image width if the signals `x` `[B, N]` are flattened images, and otherwise N.

    In an image, values one row apart differ less than values three columns apart.
    """
    length, x = x.shape[1], x[:: 1 + len(x) // _MAX_SAMPLED_SIGNALS].double()
    widths = [n for n in range(_MIN_IMAGE_SIZE, length // _MIN_IMAGE_SIZE + 1) if length % n == 0]

    def compute_distance(lag: int) -> float:
        return float((x[:, lag:] - x[:, :-lag]).square().mean())

    best = min(widths, key=compute_distance, default=length)
    return best if widths and compute_distance(best) < 0.8 * compute_distance(3) else length
