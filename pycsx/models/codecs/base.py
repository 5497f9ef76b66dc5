"""The interface of a codec."""

import abc
import math
import types
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from pycsx._core.arguments import ArrayT, as_floating, as_shape, validate_integer
from pycsx.models.base import Model
from pycsx.models.registry import MethodKind


class InputLayout(NamedTuple):
    """How a codec takes signals of some shape. `CodecModel.get_input_layout` returns it.

    Attributes:
        shape: The shape of one signal, as `encode` takes it.
        length: The `length` argument with which `decode` returns that shape.
        channel_axis: The axis of the original batch that becomes axis 1.
    """

    shape: tuple[int, ...]
    length: int | tuple[int, int] | None = None
    channel_axis: int = 1

    def arrange_signals(self, x: Tensor) -> Tensor:
        """Convert signals for `encode`. `movedim(1, channel_axis)` restores their order.

        Args:
            x: A batch `[B, ...]` of the original shape.

        Returns:
            The signals, `[B, *shape]`.
        """
        return x.movedim(self.channel_axis, 1).reshape(len(x), *self.shape)


class CodecModel(Model):
    """A model that learns both how to measure signals and how to recover them.

    A subclass defines `encode` and `decode`. If its constructor takes arguments after `length` and
    `measurements`, it also extends `get_config`.

    Args:
        length: The number of samples of a signal, or the shape of a patch: `(rows, columns)` or,
            in color, `(channels, rows, columns)` or `(rows, columns, channels)`.
        measurements: The number of measurements of a signal.

    Raises:
        ValueError: If `length` has over three axes, or `measurements` exceeds the signal's size.
    """

    method_kind = MethodKind.CODEC
    export_parts = types.MappingProxyType(
        {
            "whole": ("forward", "x", "x_hat"),
            "encoder": ("encode", "x", "y"),
            "decoder": ("decode", "y", "x_hat"),
        }
    )
    # If true, the codec has a `ratio` in place of `length` and `measurements`.
    accepts_any_length: ClassVar = False

    def __init__(self, length: int | Sequence[int] = 512, measurements: int = 64) -> None:
        super().__init__()
        if self.accepts_any_length:
            return
        self.signal_shape = self.shape = as_shape(length)
        if len(self.shape) not in (1, 2, 3):
            raise ValueError(f"length must be a number or a shape of 2 or 3 axes, got {length}")
        self.length = math.prod(self.shape)
        self.measurements = validate_integer(measurements, "measurements")
        if self.measurements > self.length:
            raise ValueError(
                f"measurements must be at most the {self.length} values of a signal, "
                f"got {measurements}"
            )

    @classmethod
    def from_signal_shape(
        cls,
        signal_shape: tuple[int, ...],
        ratio: float,
        measurements: int | None = None,
        **options: Any,
    ) -> Self:
        """Create a codec for signals of a given shape, as `evaluate` and `pycsx train` do.

        Args:
            signal_shape: The shape of one signal.
            ratio: The number of samples per measurement.
            measurements: The number of measurements. Default: the signal's size over `ratio`.
            **options: Further arguments of the constructor.

        Returns:
            An untrained codec.
        """
        if measurements is None:
            measurements = max(1, round(math.prod(signal_shape) / ratio))
        return cls(signal_shape, measurements, **options)

    def get_input_layout(self, signal_shape: tuple[int, ...]) -> InputLayout:
        """Return how this codec takes signals that are stored with another shape.

        Args:
            signal_shape: The shape of one signal. An image codec also accepts `(H, W, channels)`,
                and makes a flat signal as close to a square as its size allows.

        Returns:
            The layout.
        """
        if self.signal_shape is not None:
            return InputLayout(self.signal_shape)
        length = math.prod(signal_shape) // self.channels
        return InputLayout((self.channels, length) if self.channels > 1 else (length,), length)

    def get_config(self) -> dict[str, Any]:
        length = self.length if len(self.shape) == 1 else list(self.shape)
        return {"length": length, "measurements": self.measurements}

    @abc.abstractmethod
    def encode(self, x: ArrayT) -> ArrayT:
        """Measure signals.

        Args:
            x: Signals, `[..., length]` or `[..., *patch_shape]`.

        Returns:
            Their measurements, `[..., measurements]`.
        """

    @abc.abstractmethod
    def decode(self, y: ArrayT, length: int | None = None) -> ArrayT:
        """Recover signals.

        Args:
            y: Measurements from `encode`.
            length: The number of samples to return. A codec of fixed size does not need it.

        Returns:
            The signals, `[..., length]` or `[..., *patch_shape]`.
        """

    def forward(self, x: ArrayT) -> ArrayT:
        """Encode and decode.

        Args:
            x: Signals, as for `encode`.

        Returns:
            Their reconstructions.
        """
        return self.decode(self.encode(x))


def cast_input(x: Tensor, name: str, weights: Tensor) -> Tensor:
    """Validate `x`. Integer samples take the precision of `weights`."""
    if x.device != weights.device:
        raise ValueError(f"{name} must be on the model's device ({weights.device}), got {x.device}")
    if x.is_complex():
        raise TypeError(f"{name} must be real, got {x.dtype}")
    return as_floating(x if x.is_floating_point() else x.to(weights.dtype))
