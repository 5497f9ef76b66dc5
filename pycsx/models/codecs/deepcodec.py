"""DeepCodec (Mousavi, Dasarathy and Baraniuk, arXiv 1707.03386)."""

import functools
import itertools
import math
import types
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pycsx._core.arguments import ArrayT, as_tensor, match_array_type, validate_integer
from pycsx._core.dask_arrays import is_dask, map_chunks
from pycsx.models.codecs.base import CodecModel, cast_input
from pycsx.models.codecs.deepcodec_2d import DeepCodec2d
from pycsx.models.soap import Soap
from pycsx.ops import reference
from pycsx.ops.fused_stack import Stack, run_fused_stack

_NEGATIVE_SLOPE = 0.1
_MAX_JOINT_INPUTS = 400  # channels times taps that the optimizer decorrelates together


class DeepCodec(CodecModel):
    """A convolutional codec for signals of any length, with one measurement per `ratio` samples.

    A signal is rearranged into `ratio` channels and convolved down to one, the measurements. Three
    more convolutions and a sub-pixel shuffle recover it. It computes in the precision of its input.

    `fit` trains only as many taps as a training signal has measurements, and the others stay
    zero, so that a model trained on short frames is as accurate on long signals.

    With `ratio=(rows, columns)`, the call is short for `DeepCodec2d`, the class for images.

    Args:
        ratio: The number of samples per measurement.
        channels: With more than 1, signals are `[..., channels, N]` and every layer is that many
            times as wide. Otherwise they are `[..., N]`.
        taps: The length of each filter. Default: 49.
        all_relu: Whether every layer has a plain ReLU, as in the paper; the output then cannot go
            below the smallest training value. By default the hidden layers have leaky ReLUs, and
            the measurements and the output are linear.

    Raises:
        TypeError: If `ratio`, `channels` or `taps` is not an integer.
        ValueError: If one of them is under 1.

    Examples:
        >>> codec = DeepCodec(ratio=8)
        >>> y = codec.encode(torch.rand(5, 100))
        >>> y.shape, codec.decode(y, length=100).shape
        (torch.Size([5, 13]), torch.Size([5, 100]))
    """

    default_learning_rate = 1e-2
    default_steps = 10_000
    default_batch_size = 128
    accepts_any_length = accepts_any_precision = True
    stored_names = types.MappingProxyType({"normalization": "units"})

    normalization: Tensor  # [channels, 2]: offset and scale
    _training_length: int | None = None

    def __init__(
        self,
        ratio: int | Sequence[int] = 8,
        channels: int = 1,
        taps: int = 49,
        all_relu: bool = False,
    ) -> None:
        super().__init__()
        self.ratio = validate_integer(ratio, "ratio")
        self.channels = validate_integer(channels, "channels")
        self.taps = validate_integer(taps, "taps")
        self.all_relu = bool(all_relu)
        widths = tuple(width * self.channels for width in (self.ratio, 8, 4, 1, 4, 8, self.ratio))
        slopes = (0.0, 0.0, 0.0) if all_relu else (_NEGATIVE_SLOPE, _NEGATIVE_SLOPE, 1.0)
        lengths, biased = (self.taps,) * 3, (True,) * 3
        self._encoding = Stack(widths[:4], lengths, biased, slopes, self.ratio, 1)
        self._decoding = Stack(widths[3:], lengths, biased, slopes, 1, self.ratio)
        self._round_trip = Stack(
            widths, lengths * 2, biased * 2, slopes * 2, self.ratio, self.ratio
        )
        # Each half's weights and biases are packed in one tensor; `layers` unpacks them.
        self.encoder = nn.Parameter(torch.empty(sum(self._get_sizes(self._encoding))))
        self.decoder = nn.Parameter(torch.empty(sum(self._get_sizes(self._decoding))))
        self.register_buffer("normalization", torch.tensor([[0.0, 1.0]]).repeat(self.channels, 1))
        if not self.encoder.is_meta:
            self.reset_parameters()

    def __new__(cls, ratio: Any = 8, *args: Any, **kwargs: Any) -> Any:
        if cls is DeepCodec and isinstance(ratio, tuple | list):
            return DeepCodec2d(ratio, *args, **kwargs)
        return super().__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # `inspect.signature` follows this

    @classmethod
    def from_signal_shape(
        cls,
        signal_shape: tuple[int, ...],
        ratio: float,
        measurements: int | None = None,
        **options: Any,
    ) -> Self:
        if ratio % 1:
            raise ValueError(f"ratio must be a whole number for DeepCodec, got {ratio}")
        return cls(int(ratio), math.prod(signal_shape[:-1]), **options)

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ratio", "channels", "taps", "all_relu")}

    def forward(self, x: ArrayT) -> ArrayT:
        parameters = [self._get_tensor("encoder"), self._get_tensor("decoder")]
        return self._run_stack(x, "x", parameters, self._round_trip, None)

    def encode(self, x: ArrayT) -> ArrayT:
        """Measure signals.

        Args:
            x: Signals, `[..., N]` or `[..., channels, N]`.

        Returns:
            The `ceil(N / ratio)` measurements of each signal and channel.
        """
        return self._run_stack(x, "x", [self._get_tensor("encoder")], self._encoding, None)

    def decode(self, y: ArrayT, length: int | None = None) -> ArrayT:
        """Recover signals.

        Args:
            y: Measurements, `[..., m]` or `[..., channels, m]`.
            length: The number of samples that were encoded. Default: `m * ratio`.

        Returns:
            The signals, `[..., length]` or `[..., channels, length]`.

        Raises:
            ValueError: If signals of `length` samples do not give `m` measurements.
        """
        return self._run_stack(y, "y", [self._get_tensor("decoder")], self._decoding, length)

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return views of the six layers' weights `[outputs, inputs, taps]` and biases."""
        return self._unpack_layers(self.encoder, self.decoder)

    def to_torch(self) -> nn.Module:
        return _ReferenceDeepCodec(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize as a codec that averages each `ratio` samples and repeats the mean."""
        # Hidden channels come in pairs of opposite sign, whose difference passes linearly through
        # a ReLU, so the one-channel bottleneck never starts with a zero gradient.
        stack, identity = self._round_trip, torch.eye(self.channels)
        signs = torch.tensor([1.0, -1.0])
        for index, (weight, bias) in enumerate(self.layers()):
            inputs, outputs = (size // self.channels for size in stack.channels[index : index + 2])
            input_gains = torch.full((inputs,), 1 / inputs)
            if index % 3:
                input_gains *= signs.repeat(inputs // 2) * 2 / (1 + stack.slopes[index - 1])
            output_gains = torch.ones(outputs) if index % 3 == 2 else signs.repeat(outputs // 2)
            center_tap = torch.kron(identity, output_gains.outer(input_gains))
            weight.normal_(0, 0.1 / weight[0].numel() ** 0.5)
            weight[..., (self.taps - 1) // 2] += center_tap.to(weight)
            bias.zero_()

    def batch_signals(self, x: Tensor) -> Tensor:
        return self._flatten_batch(x, "x")

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        x = x.reshape(len(x), self.channels, -1)
        std, mean = torch.std_mean(x, dim=(0, 2), correction=0)
        offset = x.amin(dim=(0, 2)) if self.all_relu else mean
        self.normalization.copy_(torch.stack([offset, std.where(std > 0, 1)], dim=1))
        masks = self._create_tap_masks(x.shape[-1])
        for parameter, mask in zip((self.encoder, self.decoder), masks, strict=True):
            parameter.mul_(mask)

    def prepare_fit(self, x: Tensor) -> None:
        super().prepare_fit(x)
        self._training_length = x.shape[-1]

    def create_optimizer(self) -> torch.optim.Optimizer:
        max_inputs = _MAX_JOINT_INPUTS if self.channels == 1 else 0
        shapes = [
            (tensor.flatten(1) if 1 < tensor[0].numel() <= max_inputs else tensor).shape
            for layer in self.layers()
            for tensor in layer
        ]
        masks = self._create_tap_masks(self._training_length or self.taps * self.ratio)
        halves = zip((self.encoder, self.decoder), (shapes[:6], shapes[6:]), masks, strict=True)
        # A step moves a wider layer's output further.
        groups = [
            {"params": [half], "shapes": half_shapes, "mask": mask, "lr_scale": 1 / self.channels}
            for half, half_shapes, mask in halves
        ]
        return Soap(groups, warmup_steps=500)

    def _create_tap_masks(self, length: int) -> tuple[Tensor, Tensor]:
        """Mark the entries of `encoder` and `decoder` that signals of `length` samples can train.

        A wider filter always overlaps the zero padding, so training never tests all of its taps
        together, as the interior of a longer signal does.
        """
        radius = (math.ceil(length / self.ratio) - 1) // 2
        distances = (torch.arange(self.taps, device=self.device) - (self.taps - 1) // 2).abs()
        masks = torch.ones_like(self.encoder), torch.ones_like(self.decoder)
        for weight, _ in self._unpack_layers(*masks):
            weight.copy_(distances <= radius)
        return masks

    def _get_sizes(self, stack: Stack) -> list[int]:
        pairs = itertools.pairwise(stack.channels)
        return [
            size for inputs, outputs in pairs for size in (outputs * inputs * self.taps, outputs)
        ]

    def _unpack_layers(self, encoder: Tensor, decoder: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = (
            *encoder.split(self._get_sizes(self._encoding)),
            *decoder.split(self._get_sizes(self._decoding)),
        )
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [(weight.view(len(bias), -1, self.taps), bias) for weight, bias in pairs]

    def _flatten_batch(self, x: Tensor, name: str) -> Tensor:
        """Reshape `x` to `[B, N]` or `[B, channels, N]`."""
        shape, channels = x.shape, self.channels
        if channels == 1 and len(shape) == 2:
            return x
        if not shape or (channels > 1 and shape[-2:-1] != (channels,)):
            expected = "(..., N)" if channels == 1 else f"(..., {channels}, N)"
            raise ValueError(f"{name} must have shape {expected}, got {tuple(shape)}")
        axes = 1 + (channels > 1)
        return x.reshape(math.prod(shape[:-axes]), *shape[-axes:])

    def _run_stack(
        self, values: ArrayT, name: str, parameters: list[Tensor], stack: Stack, length: int | None
    ) -> ArrayT:
        if type(values) is not Tensor and is_dask(values):
            return map_chunks(  # type: ignore[no-any-return]
                lambda chunk: self._run_stack(chunk, name, parameters, stack, length),
                values,
                1 + (self.channels > 1),
            )
        if self.has_unused_autograd(values):
            with torch.no_grad():
                return self._run_stack(values, name, parameters, stack, length)
        x = as_tensor(values, name)
        encodes, decodes = stack is not self._decoding, stack is not self._encoding
        normalization, batch = self._get_tensor("normalization"), self._flatten_batch(x, name)
        if not (
            x.dtype is normalization.dtype is torch.float32 and x.is_cpu and normalization.is_cpu
        ):
            batch = cast_input(batch, name, normalization)
            parameters = [tensor.to(batch.dtype) for tensor in parameters]
            normalization = normalization.to(batch.dtype)
        if encodes and (padding := -batch.shape[-1] % self.ratio):
            # Zeros would put a step at the end of a signal that has an offset.
            length = batch.shape[-1] if decodes else None
            batch = torch.cat([batch, batch[..., -1:].expand(*batch.shape[:-1], padding)], dim=-1)
        output = run_fused_stack(
            batch,
            parameters,
            normalization if encodes else None,
            normalization if decodes else None,
            stack,
        )
        if length is not None:
            max_length = output.shape[-1]
            if not max_length - self.ratio < length <= max_length or length < 0:
                raise ValueError(
                    f"length must be from {max(0, max_length - self.ratio + 1)} to {max_length} "
                    f"for {batch.shape[-1]} measurements at ratio {self.ratio}, got {length}"
                )
            output = output[..., :length]
        if x.dim() != output.dim():
            output = output.view(*x.shape[:-1], output.shape[-1])
        return match_array_type(values, output)


class _ReferenceDeepCodec(nn.Module):
    """DeepCodec in standard torch ops."""

    normalization: Tensor

    def __init__(self, codec: DeepCodec) -> None:
        super().__init__()
        self.ratio, self.channels = codec.ratio, codec.channels
        self.slopes = codec._round_trip.slopes
        self.register_buffer("normalization", codec.normalization.clone())
        weights, biases = zip(*codec.layers(), strict=True)
        self.weights = nn.ParameterList(weight.detach().clone() for weight in weights)
        self.biases = nn.ParameterList(bias.detach().clone() for bias in biases)

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))[..., : x.shape[-1]]

    def encode(self, x: Tensor) -> Tensor:
        length, (offset, scale) = x.shape[-1], self.normalization.split(1, dim=1)
        hidden = (x.reshape(-1, self.channels, length) - offset) / scale
        if length % self.ratio:
            hidden = F.pad(hidden, (0, -length % self.ratio), mode="replicate")
        hidden = self._run_layers(reference.rearrange(hidden, self.ratio).flatten(1, 2), slice(3))
        return hidden.reshape(*x.shape[:-1], hidden.shape[-1])

    def decode(self, y: Tensor) -> Tensor:
        offset, scale = self.normalization.split(1, dim=1)
        hidden = self._run_layers(y.reshape(-1, self.channels, y.shape[-1]), slice(3, None))
        hidden = reference.subpixel(hidden.unflatten(1, (self.channels, self.ratio)))
        return torch.addcmul(offset, hidden, scale).reshape(*y.shape[:-1], hidden.shape[-1])

    def _run_layers(self, hidden: Tensor, layers: slice) -> Tensor:
        weights, biases = list(self.weights)[layers], list(self.biases)[layers]
        return reference.conv_stack(hidden, weights, biases, self.slopes[layers])
