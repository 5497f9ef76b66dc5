"""DeepCodec for images."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pycsx import ops
from pycsx._core.arguments import (
    ArrayT,
    as_tensor,
    factor_near_square,
    match_array_type,
    validate_integer,
)
from pycsx._core.dask_arrays import is_dask, map_chunks
from pycsx.models.codecs.base import CodecModel, InputLayout, cast_input
from pycsx.models.layers.filter_bank import FilterBank, fit_filter_banks
from pycsx.models.soap import Soap

NEGATIVE_SLOPE = 0.1
_DECODER_DEPTH = 5  # hidden layers; at equal cost, depth gains more than width
_LINEAR_LR_SCALE = 0.3
_MAX_JOINT_INPUTS = 450  # channels times taps that the optimizer decorrelates together
_CROP_CELL_COUNT = 8  # measurements along each side of a training crop
_EXAMPLE_CELL_COUNTS = 12, 16


class DeepCodec2d(CodecModel):
    """The codec for gray or color images of any size that `DeepCodec(ratio=(4, 4))` creates.

    An image is rearranged into cells of `ratio` pixels, and each cell gives one measurement per
    channel. The encoder and the decoder each add a small convolutional network to a linear filter
    bank, which `fit` first solves for by least squares.

    Scaling an image or adding a constant to it does the same to the measurements and the result, so
    a trained model works in any units. It computes in the precision of its input.

    Args:
        ratio: The rows and columns of pixels per measurement.
        channels: With more than 1, images are `[..., channels, H, W]`, and otherwise `[..., H, W]`.
        taps: The size of the linear filters in cells, an odd number of at least 3.

    Raises:
        TypeError: If `channels`, `taps` or an entry of `ratio` is not an integer.
        ValueError: If one of them is out of range, or `ratio` is not a pair.

    Examples:
        >>> codec = DeepCodec2d(ratio=(4, 4), channels=3)
        >>> y = codec.encode(torch.rand(3, 30, 41))
        >>> y.shape, codec.decode(y, length=(30, 41)).shape
        (torch.Size([3, 8, 11]), torch.Size([3, 30, 41]))
    """

    default_learning_rate = 1e-2
    default_steps = 4000
    default_batch_size = 32
    energy_floor = math.inf
    accepts_any_length = accepts_any_precision = requires_images = True
    max_program_batch = math.inf
    stored_class_name = "DeepCodec"  # whose constructor selects this class from the ratio

    def __init__(self, ratio: Sequence[int] = (4, 4), channels: int = 1, taps: int = 5) -> None:
        super().__init__()
        if len(ratio) != 2:
            raise ValueError(f"ratio must be an integer or (rows, columns), got {ratio}")
        self.ratio = validate_integer(ratio[0], "ratio"), validate_integer(ratio[1], "ratio")
        self.channels = channels = validate_integer(channels, "channels")
        self.taps = validate_integer(taps, "taps", 3)
        if self.taps % 2 == 0:
            raise ValueError(f"taps must be odd for images, got {taps}")
        cell_size, width = channels * math.prod(self.ratio), 16 + 8 * channels
        self.encoder = CodecHalf((cell_size, width - 8, channels), channels, self.taps)
        self.decoder = CodecHalf(
            (channels, *[width] * _DECODER_DEPTH, cell_size), channels, self.taps
        )

    @classmethod
    def from_signal_shape(
        cls,
        signal_shape: tuple[int, ...],
        ratio: float,
        measurements: int | None = None,
        **options: Any,
    ) -> Self:
        if ratio % 1 or not ratio >= 1:
            raise ValueError(f"ratio must be a whole number for DeepCodec, got {ratio}")
        channels = signal_shape[2:] if _has_channels_last(signal_shape) else signal_shape[:-2]
        return cls(factor_near_square(int(ratio)), math.prod(channels), **options)

    def get_input_layout(self, signal_shape: tuple[int, ...]) -> InputLayout:
        channels = self.channels
        is_interleaved = signal_shape[2:] == (channels,) and signal_shape[0] != channels
        size: Any = signal_shape[:2] if is_interleaved else signal_shape[-2:]
        if len(size) == 1:
            size = factor_near_square(size[0] // channels)
        shape = (channels, *size) if channels > 1 else size
        return InputLayout(shape, size, 3 if is_interleaved else 1)

    @property
    def crop_size(self) -> int:
        """The side of the smallest square patches that training uses fully."""
        return _CROP_CELL_COUNT * max(self.ratio)

    def get_config(self) -> dict[str, Any]:
        return {"ratio": list(self.ratio), "channels": self.channels, "taps": self.taps}

    def forward(self, x: ArrayT) -> ArrayT:
        return self._map_images("forward", x, "x")

    def encode(self, x: ArrayT) -> ArrayT:
        """Measure images.

        Args:
            x: Images, `[..., H, W]` or `[..., channels, H, W]`.

        Returns:
            The `ceil(H / ratio[0])` by `ceil(W / ratio[1])` measurements of each image and channel.
        """
        return self._map_images("encode", x, "x")

    def decode(self, y: ArrayT, length: int | Sequence[int] | None = None) -> ArrayT:
        """Recover images.

        Args:
            y: Measurements, `[..., h, w]` or `[..., channels, h, w]`.
            length: The size `(H, W)` that was encoded. Default: `(h * ratio[0], w * ratio[1])`.

        Returns:
            The images, `[..., H, W]` or `[..., channels, H, W]`.

        Raises:
            ValueError: If images of size `length` do not give `h` by `w` measurements.
        """
        if length is None:
            return self._map_images("decode", y, "y")
        if not isinstance(length, Sequence) or len(length) != 2:
            raise ValueError(f"length must be (height, width) for an image codec, got {length}")
        size = validate_integer(length[0], "length"), validate_integer(length[1], "length")
        return self._map_images("decode", y, "y", size)

    def to_torch(self) -> nn.Module:
        model = copy.deepcopy(self).eval()
        model.encoder.uses_reference = model.decoder.uses_reference = True
        return model

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        banks = self.encoder.bank, self.decoder.bank
        fit_filter_banks(*banks, self._flatten_batch(x, "x"), self.split_cells)

    def augment(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Flip a batch at random, and crop it, so that a step takes as long on large images."""
        for axis, step in zip((-2, -1), self.ratio, strict=True):
            size = min(x.shape[axis], _CROP_CELL_COUNT * step)
            draw = int(torch.randint(2 * (x.shape[axis] - size + 1), (), generator=generator))
            x = x.narrow(axis, draw // 2, size)
            x = x.flip(axis) if draw % 2 else x
        return x

    def compute_loss(self, errors: Tensor) -> Tensor:
        """Return the mean RMS error, which tracks mean PSNR better than the squared error does."""
        return (errors + 1e-12).sqrt().mean()

    def create_optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {
                "params": [weight],
                "shapes": [weight.flatten(1 + (weight[0].numel() > _MAX_JOINT_INPUTS)).shape],
                "lr_scale": _LINEAR_LR_SCALE if weight is half.bank.delta else 1,
            }
            for half in (self.encoder, self.decoder)
            for weight in half.parameters()
        ]
        return Soap(groups, warmup_steps=100)

    def batch_signals(self, x: Tensor) -> Tensor:
        batch = self._flatten_batch(x, "x")
        return batch if self.channels > 1 else batch[:, 0]

    def create_example_signals(self, count: int, shape: tuple[int, ...] | None) -> Tensor:
        shape = shape or tuple(map(math.prod, zip(_EXAMPLE_CELL_COUNTS, self.ratio, strict=True)))
        if len(shape) < 2:
            raise ValueError(f"shape must be (height, width) for an image codec, got {shape}")
        generator = torch.Generator().manual_seed(0)
        steps = torch.randn(count, self.channels, *shape[-2:], generator=generator)
        return self.batch_signals(steps.cumsum(dim=-1).cumsum(dim=-2))

    def split_cells(self, x: Tensor) -> Tensor:
        # Rearranges images [B, C, H, W] into whole cells, plus the border that a filter reads.
        (rows, columns), radius = self.ratio, self.taps // 2
        bottom, right = (
            (rows - 1 - (x.shape[2] - 1) % rows),
            (columns - 1 - (x.shape[3] - 1) % columns),
        )
        amounts = radius * columns, radius * columns + right, radius * rows, radius * rows + bottom
        rearrange = ops.reference.rearrange if self.encoder.uses_reference else ops.rearrange
        return rearrange(F.pad(x, amounts, "replicate"), self.ratio)

    def pad_measurements(self, y: Tensor) -> Tensor:
        return F.pad(y, [self.taps // 2] * 4, "replicate")

    def run_method(self, method: str, batch: Tensor) -> Tensor:
        # Runs "encode" or "decode" on a batch [B, channels, H, W], without validation or a program.
        if method == "encode":
            return self.encoder.run(self.split_cells(batch))
        subpixel = ops.reference.subpixel if self.decoder.uses_reference else ops.subpixel
        return subpixel(self.decoder.run(self.pad_measurements(batch)), self.ratio)

    def _run_batch(self, method: str, batch: Tensor) -> Tensor:
        if (result := self._program_cache.run(self, method, batch)) is None:
            return self.run_method(method, batch)
        (height, width), (rows, columns) = batch.shape[2:], self.ratio
        size = (
            self._count_cells((height, width))
            if method == "encode"
            else (height * rows, width * columns)
        )
        return result[0].view(*batch.shape[:2], *size)

    def _count_cells(self, size: Sequence[int]) -> tuple[int, ...]:
        return tuple(-(-entry // step) for entry, step in zip(size, self.ratio, strict=True))

    def _flatten_batch(self, x: Tensor, name: str) -> Tensor:
        """Reshape `x` to `[B, channels, H, W]`."""
        shape, channels = x.shape, self.channels
        if len(shape) < 2 or 0 in shape[-2:] or (channels > 1 and shape[-3:-2] != (channels,)):
            expected = "(..., H, W)" if channels == 1 else f"(..., {channels}, H, W)"
            is_interleaved = len(shape) > 2 and shape[-1] == channels > 1
            remedy = f"; use moveaxis({name}, -1, -3)" * is_interleaved
            raise ValueError(
                f"{name} must have shape {expected} with H and W of at least 1, "
                f"got {tuple(shape)}{remedy}"
            )
        return x.reshape(-1, channels, *shape[-2:])

    def _map_images(
        self, method: str, values: ArrayT, name: str, size: tuple[int, int] | None = None
    ) -> ArrayT:
        """Validate `values` and run `method`. Decoded images are cropped to `size`."""
        if (result := self._program_cache.repeat_call(self, (method, size), values)) is not None:
            return result  # type: ignore[no-any-return]
        if type(values) is not Tensor and is_dask(values):
            return map_chunks(  # type: ignore[no-any-return]
                lambda chunk: self._map_images(method, chunk, name, size),
                values,
                2 + (self.channels > 1),
            )
        if self.has_unused_autograd(values):
            with torch.no_grad():
                return self._map_images(method, values, name, size)
        x = cast_input(as_tensor(values, name), name, self.encoder.bank.delta)
        result = batch = self._flatten_batch(x, name)
        if size is not None and self._count_cells(size) != batch.shape[2:]:
            raise ValueError(
                f"length must be a size that gives the {tuple(batch.shape[2:])} measurements of y "
                f"at ratio {self.ratio}, got {size}, which gives {self._count_cells(size)}"
            )
        if method != "decode":
            result = self._run_batch("encode", result)
        if method != "encode":
            result = self._run_batch("decode", result)
            if crop := batch.shape[2:] if method == "forward" else size:
                result = result.narrow(2, 0, crop[0]).narrow(3, 0, crop[1])
        result = result.reshape(*x.shape[:-2], *result.shape[2:])
        self._program_cache.record_call((method, size), values, batch, result)
        return match_array_type(values, result)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] < shape[0]


class CodecHalf(nn.Module):
    """The encoder or the decoder: a filter bank, plus 3 x 3 convolutions with leaky ReLUs.

    The convolutions have no biases and the first one ignores constants, so that the network is
    equivariant to the scale and the offset of an image.
    """

    uses_reference = False

    def __init__(self, widths: Sequence[int], channels: int, taps: int) -> None:
        super().__init__()
        self.bank = FilterBank(widths[0], widths[-1], channels, taps)
        self.weights = nn.ParameterList(
            torch.zeros(outputs, inputs, 3, 3) for inputs, outputs in itertools.pairwise(widths)
        )
        if not self.bank.delta.is_meta:
            for weight in list(self.weights)[:-1]:  # the last layer starts at zero
                nn.init.kaiming_normal_(weight)

    def fold_weights(self, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Return the filter bank's weight, and those of the convolutions."""
        first, *others = (weight.to(dtype) for weight in self.weights)
        return self.bank.compute_weight(dtype), [self.bank.remove_constant_response(first), *others]

    def run(self, padded: Tensor) -> Tensor:
        """Map `[B, inputs, h + taps - 1, w + taps - 1]` to `[B, outputs, h, w]`."""
        conv_stack: Any = ops.reference.conv_stack if self.uses_reference else ops.conv_stack
        linear, weights = self.fold_weights(padded.dtype)
        detail: Tensor = conv_stack(
            F.pad(padded, [1 - self.bank.taps // 2] * 4),
            weights,
            [None] * len(weights),
            [NEGATIVE_SLOPE] * (len(weights) - 1) + [1.0],
            padding=["valid"] + ["same"] * (len(weights) - 1),
        )
        return detail.add(conv_stack(padded, [linear], [None], [1.0], padding="valid"))
