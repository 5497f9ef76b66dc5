"""Gradients and local means of signals with any number of axes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_CHANNEL_COUNT = 4


def find_spatial_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the negative indices of a signal's axes that are too long to hold channels."""
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] > _MAX_CHANNEL_COUNT)


def compute_gradient_magnitude(x: Tensor, axes: Sequence[int] = (-2, -1)) -> Tensor:
    """Return the Euclidean norm of the central differences along `axes`."""
    parts = (x.real, x.imag) if x.is_complex() else (x,)  # a complex `abs` is not vectorized
    first, *others = (slope for part in parts for slope in torch.gradient(part, dim=tuple(axes)))
    return functools.reduce(torch.hypot, others, first.abs_())


def apply_box_filter(x: Tensor, width: int, axes: Sequence[int] = (-2, -1)) -> Tensor:
    """Return the local means of `x` over an odd `width`, with the border replicated."""
    for axis in axes:
        size, margin = x.shape[axis], width // 2
        sums = torch.cat(
            [x.narrow(axis, 0, 1)] * margin + [x] + [x.narrow(axis, -1, 1)] * margin, axis
        )
        # `sums` covers 2, 4, 8, ... samples in turn, and `x` adds one for each bit of `width`.
        x, start = sums.narrow(axis, 0, size), 1
        for span in (1 << bit for bit in range(1, width.bit_length())):
            length = sums.shape[axis] - span // 2
            sums = sums.narrow(axis, 0, length) + sums.narrow(axis, span // 2, length)
            if width & span:
                x, start = x + sums.narrow(axis, start, size), start + span
    return x.div(width ** len(axes))
