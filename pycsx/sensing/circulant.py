"""Operators that are a circular convolution between zero padding and cropping."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pycsx.ops.image_filter import filter_on_grid

if TYPE_CHECKING:
    from pycsx.sensing import operator

type Operator = operator.Operator  # lazy, because that module imports this one


class CirculantForm(NamedTuple):
    """`A x` as the first `output_shape` samples of a circular convolution of the padded `x`.

    Attributes:
        kernel: The impulse response on the padded grid, in double precision.
        input_shape: The shape of the samples that are padded with zeros at their end.
        output_shape: The shape of the samples that are measured.
        basis: A unitary operator that is applied to `x` first, or None.
    """

    kernel: Tensor
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    basis: Operator | None = None


class FourierGrid(NamedTuple):
    """Unnormalized FFTs over the last axes, which store half the bins of real signals."""

    shape: tuple[int, ...]
    is_complex: bool

    def transform(self, x: Tensor) -> Tensor:
        """Return the spectrum of `x`, padded with zeros to `shape`."""
        fft = torch.fft.fftn if self.is_complex else torch.fft.rfftn
        return fft(x, self.shape)  # type: ignore[no-any-return]

    def filter_signals(
        self, x: Tensor, gains: Tensor, shape: tuple[int, ...] | None = None
    ) -> Tensor:
        """Multiply the spectrum of `x` by real `gains`, and crop to `shape` or to that of `x`."""
        x = x.to(x.dtype.to_complex()) if self.is_complex else x
        return filter_on_grid(self.shape, x, gains=gains, filtered_shape=shape or x.shape[1:])[0]

    def select_bins(self, values: Tensor) -> Tensor:
        """Return those of `values`, a scalar or one for each bin, that `transform` stores."""
        if self.is_complex or not values.dim():
            return values
        return values[..., : self.shape[-1] // 2 + 1].contiguous()


def crop_signals(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a view of the first `shape` samples in the last axes of `x`."""
    return x[(slice(None),) * (x.dim() - len(shape)) + tuple(map(slice, shape))]
