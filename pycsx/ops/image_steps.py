"""The steps of a `Program` for networks on images.

They write into vectors that the caller has allocated, so that layers can reuse memory.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pycsx.ops.program import VECTOR_PADDING, Program, Vector

# Evaluates a filter of three taps at the points of csrc/program/cpu_images.cpp.
_WINOGRAD_ROWS = (6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)
_WINOGRAD_DIVISOR = 24


class Image(NamedTuple):
    """An array `[height, width, pitch]` in the workspace, whose first `channels` are used."""

    vector: Vector
    channels: int
    height: int
    width: int
    pitch: int

    def get_offsets(self) -> Tensor:
        """Return the workspace offset of each value, `[channels, height, width]`."""
        offsets = self.vector.get_offsets().view(self.height, self.width, self.pitch)
        return offsets[..., : self.channels].permute(2, 0, 1)

    def arrange_offsets(self, offsets: Tensor, padding: int) -> Tensor:
        """Order `offsets` `[channels, height, width]` as this image's values, for a gather."""
        return F.pad(offsets.permute(1, 2, 0), (0, self.pitch - self.channels), value=padding)


def allocate_image(
    program: Program, channels: int, height: int, width: int, is_padded: bool = True
) -> Image:
    """Return a new image of zeros. A convolution can write only one that `is_padded`."""
    pitch = channels + is_padded * (-channels % VECTOR_PADDING)
    return Image(program.allocate(height * width * pitch), channels, height, width, pitch)


def add_gather(
    program: Program,
    target: Vector,
    offsets: Tensor,
    subtracted: Tensor | None = None,
    factor: float | None = None,
) -> int:
    """Set `target` to the values at the workspace `offsets`, less those at `subtracted`.

    With a `factor` and nothing subtracted, add that multiple of the values to `target` instead.

    Returns:
        The step's index, for `Program.repeat_step`.
    """
    addresses = []
    for indices in (offsets, subtracted):
        if indices is not None:
            indices = indices.int().flatten()
            if not 0 <= indices.min() <= indices.max() < program.workspace_size:
                raise IndexError(f"offsets must be in [0, {program.workspace_size}), got others")
        addresses.append(program.store(indices, "offsets", (target.size,)))
    return program.add_step(
        "gather",
        target=target.offset,
        size=target.size,
        indices=addresses[0],
        subtracted_indices=addresses[1],
        factor=factor or 0.0,
        accumulates=factor is not None,
    )


def add_image_convolution(
    program: Program,
    source: Image,
    weight: Tensor,
    target: Image,
    slope: float = 1.0,
    accumulates: bool = False,
) -> None:
    """Convolve the center of `source` into `target`, and apply a leaky ReLU or add to `target`.

    Args:
        program: The program to extend.
        source: The input. Only with 3 x 3 filters and a padded image may it lack the margin that
            the filter reads, which is then zero.
        weight: The filters, `[outputs, inputs, rows, columns]`.
        target: Another image, which is padded.
        slope: The slope for negative values.
        accumulates: Whether to add the convolution to `target`, with the same limits as `source`.
    """
    filter_rows, taps = weight.shape[2:]
    is_winograd = filter_rows == taps == 3 and source.pitch % VECTOR_PADDING == 0
    origin = (source.width - target.width - taps + 1) // 2
    if (
        weight.shape[:2] != (target.channels, source.channels)
        or source.height - target.height != 2 * origin + filter_rows - 1
        or target.pitch % VECTOR_PADDING
        or not (is_winograd or (origin >= 0 and not accumulates))
    ):
        raise ValueError(f"weight must map {source} to {target}, got shape {tuple(weight.shape)}")
    if is_winograd:
        rows = torch.tensor(_WINOGRAD_ROWS, dtype=torch.float64) / _WINOGRAD_DIVISOR
        matrices = torch.kron(rows, rows) @ weight.double().reshape(-1, 9).mT
    else:
        matrices = F.pad(weight.permute(2, 0, 3, 1), (0, source.pitch - source.channels))
    matrices = matrices.to(program.dtype).contiguous()
    program.add_step(
        "image_convolution",
        source=source.vector.offset,
        in_channels=source.channels,
        in_height=source.height,
        in_width=source.width,
        in_pitch=source.pitch,
        target=target.vector.offset,
        out_channels=target.channels,
        out_height=target.height,
        out_width=target.width,
        out_pitch=target.pitch,
        taps=taps,
        origin=origin,
        is_winograd=is_winograd,
        matrices=matrices.data_ptr(),
        slope=slope,
        accumulates=accumulates,
    )
