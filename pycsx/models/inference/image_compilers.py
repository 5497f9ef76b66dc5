"""Translates the image models into native programs, for one image size each.

Padding, rearranging and finite differences run on tensors of workspace offsets here, and become
gathers in the program.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pycsx.models.codecs.deepcodec_2d import NEGATIVE_SLOPE, DeepCodec2d
from pycsx.models.recovery.base import WARNING_FACTOR
from pycsx.models.recovery.unrolled import Unrolled
from pycsx.ops import reference
from pycsx.ops.image_steps import Image, add_gather, add_image_convolution, allocate_image
from pycsx.ops.program import VECTOR_PADDING, Program, ProgramSizeError, Vector
from pycsx.sensing.blocks import join_blocks, split_blocks

_MAX_PIXELS = 1 << 19  # a program keeps all the activations of an image


def add_image_codec(
    program: Program, model: DeepCodec2d, method: str, shape: tuple[int, ...]
) -> Vector:
    """Append "encode" or "decode" for an input `[channels, height, width]`."""
    encodes, radius = method == "encode", model.taps // 2
    _check_pixel_count(math.prod(shape) * (1 if encodes else math.prod(model.ratio)))
    half = model.encoder if encodes else model.decoder
    offsets = program.input.get_offsets().view(1, *shape).double()  # F.pad needs floats
    offsets = (model.split_cells if encodes else model.pad_measurements)(offsets)[0]
    channels, height, width = offsets.shape
    size = height - 2 * radius, width - 2 * radius
    zero = program.allocate(1).offset
    padded = allocate_image(program, channels, height, width, is_padded=encodes)
    add_gather(program, padded.vector, padded.arrange_offsets(offsets, zero))
    linear, weights = half.fold_weights(torch.float64)
    output = allocate_image(program, len(linear), *size)
    if not encodes:
        add_image_convolution(program, padded, linear, output)
    source, buffers = padded, [allocate_image(program, len(w), *size) for w in weights[:-1][:2]]
    for index, weight in enumerate(weights[:-1]):
        add_image_convolution(program, source, weight, buffers[index % 2], NEGATIVE_SLOPE)
        source = buffers[index % 2]
    add_image_convolution(program, source, weights[-1], output, accumulates=True)
    offsets = output.get_offsets()
    offsets = offsets if encodes else reference.subpixel(offsets[None], model.ratio)
    add_gather(program, result := program.allocate(offsets.numel()), offsets)
    if encodes:
        # So few outputs would leave most SIMD lanes empty, so each row of a filter becomes one.
        sums = allocate_image(program, len(linear) * model.taps, height, size[1])
        add_image_convolution(program, padded, linear.movedim(2, 0).flatten(0, 1)[:, :, None], sums)
        for row, offsets in enumerate(sums.get_offsets().split(len(linear))):
            add_gather(program, result, offsets[:, row : row + size[0]], factor=1.0)
    return result


def add_unrolled(program: Program, model: Unrolled, shape: tuple[int, ...]) -> Vector:
    """Append a model with a real matrix, for an input `[m]` or `[rows, columns, m]`."""
    block_shape, grid = model.signal_shape, shape[:-1] or (1, 1)
    (m, n), block_count = model.operator_shape, math.prod(grid)
    _check_pixel_count(block_count * n)
    zero = program.allocate(1).offset
    matrix, gain = model.compute_matrices()

    def allocate_blocks(size: int) -> tuple[Vector, Tensor]:
        """Return a padded row for each block, and the offsets `[*grid, size]` of its values."""
        vector = program.allocate(block_count * (size + -size % VECTOR_PADDING))
        return vector, vector.get_offsets().view(*grid, -1)[..., :size]

    def pad_rows(offsets: Tensor) -> Tensor:
        return F.pad(offsets, (0, -offsets.shape[-1] % VECTOR_PADDING), value=zero)

    (x, x_offsets), (correction, correction_offsets) = allocate_blocks(n), allocate_blocks(n)
    (measured, measured_offsets), (residual, _) = allocate_blocks(m), allocate_blocks(m)
    pixels, y_offsets = join_blocks(x_offsets, block_shape), program.input.get_offsets()
    y_offsets = pad_rows(y_offsets.view(*grid, m))
    add_gather(program, residual, y_offsets)
    program.add_row_products(gain.mT, residual, x)

    # The denoiser's inputs are `plus - minus`: the image's gradients and the last correction.
    (height, width), zeros = pixels.shape, torch.full_like(pixels, zero)
    below, right = (
        torch.cat([pixels[1:], pixels[-1:]]),
        torch.cat([pixels[:, 1:], pixels[:, -1:]], 1),
    )
    plus = torch.stack([below, right, join_blocks(correction_offsets, block_shape)])
    minus = torch.stack([pixels, pixels, zeros])
    size = (height + 1) // 2, (width + 1) // 2
    inputs, features, hidden, detail = (
        allocate_image(program, channels, *size) for channels in (12, model.width, model.width, 4)
    )
    detail_offsets = reference.subpixel(detail.get_offsets()[None], (2, 2))[0, 0, :height, :width]
    detail_offsets = pad_rows(split_blocks(detail_offsets, block_shape))

    # Later stages repeat the steps that have no weights of their own.
    indices: dict[str, int] = {}

    def add_shared_step(name: str, add_step: Callable[[], int]) -> None:
        if name in indices:
            program.repeat_step(indices[name])
        else:
            indices[name] = add_step()

    denoisers: list[Any] = list(model.denoisers)
    for denoiser, step in zip(denoisers, model.steps.tolist(), strict=True):
        add_shared_step("inputs", lambda: _add_cell_gather(program, inputs, plus, minus, zero))
        add_image_convolution(program, inputs, denoiser.read.weight, features, accumulates=True)
        add_image_convolution(program, features, denoiser.mix.weight, hidden, slope=0.0)
        add_image_convolution(program, hidden, denoiser.merge.weight, features, accumulates=True)
        add_image_convolution(program, features, denoiser.write.weight, detail)
        add_shared_step("detail", lambda: add_gather(program, x, detail_offsets, factor=0.25))
        add_shared_step("measure", lambda: program.add_row_products(matrix, x, measured))
        add_shared_step(
            "residual", lambda: add_gather(program, residual, y_offsets, pad_rows(measured_offsets))
        )
        add_shared_step("gain", lambda: program.add_row_products(gain.mT, residual, correction))
        add_gather(program, x, correction.get_offsets(), factor=step)
    add_gather(program, result := program.allocate(pixels.numel()), pixels)
    if (threshold := float(model.residual_threshold)) < math.inf:
        add_gather(program, gradients := program.allocate(2 * result.size), plus[:2], minus[:2])
        score = program.add_norm_ratio(gradients, result, is_l1=True)
        program.set_score_limit(score, WARNING_FACTOR * threshold)
    return result


def _add_cell_gather(program: Program, cells: Image, plus: Tensor, minus: Tensor, zero: int) -> int:
    """Gather the differences of planes `[3, H, W]` into cells of 2 x 2 pixels."""
    padding = 0, plus.shape[2] % 2, 0, plus.shape[1] % 2
    plus, minus = (
        cells.arrange_offsets(
            reference.rearrange(F.pad(t, padding, value=zero)[None], (2, 2))[0], zero
        )
        for t in (plus, minus)
    )
    return add_gather(program, cells.vector, plus, minus)


def _check_pixel_count(count: int) -> None:
    if count > _MAX_PIXELS:
        raise ProgramSizeError(f"an image may have 2^19 values, got {count}")
