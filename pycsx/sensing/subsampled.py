"""Operators that select coefficients of a fast orthonormal transform."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pycsx import ops
from pycsx._core.arguments import Array, Device, as_shape, as_tensor, validate_integer
from pycsx.ops.axis_transforms import (
    gather_columns,
    scatter_columns,
    transform_cosine,
    transform_fourier,
)
from pycsx.sensing.bases import MAX_AXIS_COUNT
from pycsx.sensing.operator import Operator, OrthogonalRows


def random_mask(
    shape: int | Sequence[int], m: int, seed: int = 0, density: Array | None = None
) -> Tensor:
    """Draw a mask without replacement. It includes the first coefficient, which holds the mean.

    Args:
        shape: The shape of the mask.
        m: The number of coefficients to select.
        seed: The seed of NumPy's random generator.
        density: The relative probability of each coefficient, of shape `shape`.

    Returns:
        A boolean tensor of shape `shape`.

    Raises:
        ValueError: If `m` exceeds the size, or `density` has the wrong shape or a negative value.
    """
    shape = as_shape(shape)
    if validate_integer(m, "m") > math.prod(shape):
        raise ValueError(f"m must be at most {math.prod(shape)} for shape {shape}, got {m}")
    keys = torch.from_numpy(np.random.default_rng(seed).exponential(size=shape))
    if density is not None:
        weights = as_tensor(density, "density").cpu()
        if weights.shape != shape or not (weights >= 0).all():
            raise ValueError(
                f"density must have shape {shape} and no negative or NaN values, got shape "
                f"{tuple(density.shape)}"
            )
        keys /= weights
    keys.view(-1)[0] = -1
    mask = torch.zeros(shape, dtype=torch.bool)
    mask.view(-1)[keys.view(-1).argsort()[:m]] = True
    return mask


def as_mask(mask: Array) -> Tensor:
    """Return a boolean copy of an array that holds only 0 and 1."""
    values = as_tensor(mask, "mask")
    selected = values != 0
    if (selected & (values != 1)).any():
        raise ValueError("mask must hold only 0 and 1, got other values")
    return selected


class Subsampled(Operator):
    """Measures `transform(x)[mask]`, and keeps its own copy of the mask."""

    orthonormal_rows = True

    def __init__(self, mask: Array) -> None:
        self.mask = as_mask(mask)
        if not (1 <= self.mask.dim() <= MAX_AXIS_COUNT and self.mask.any()):
            raise ValueError(
                f"mask must have 1 to {MAX_AXIS_COUNT} axes and select something, got shape "
                f"{tuple(mask.shape)} with {int(self.mask.sum())} selected"
            )
        self.indices = self.mask.flatten().nonzero()[:, 0]
        super().__init__(len(self.indices), tuple(self.mask.shape))

    @abc.abstractmethod
    def transform(self, x: Tensor) -> Tensor:
        """Return all coefficients `[B, N]` of flat signals `[B, N]`."""

    @abc.abstractmethod
    def inverse_transform(self, coefficients: Tensor) -> Tensor:
        """Invert `transform`."""

    def select(self, coefficients: Tensor) -> Tensor:
        """Return the measured entries `[B, m]` of `coefficients` `[B, N]`."""
        return gather_columns(coefficients, self.indices)

    def zero_fill(self, y: Tensor) -> Tensor:
        """Return coefficients `[B, N]` that equal `y` where measured and are zero elsewhere."""
        return scatter_columns(y, self.indices, self.shape[1])

    def apply(self, x: Tensor) -> Tensor:
        return self.select(self.transform(x))

    def apply_adjoint(self, y: Tensor) -> Tensor:
        x = self.inverse_transform(self.zero_fill(y))
        return x.real.contiguous() if self.real_signals else x

    def get_sampled_transform(self) -> Subsampled:
        return self

    def get_tensors(self) -> list[Tensor]:
        return [self.indices] if self.is_builtin else super().get_tensors()


class Hadamard(Subsampled):
    """Measures rows of `scipy.linalg.hadamard(N) / sqrt(N)`, the transform along every axis.

    Args:
        mask: An array of 0 and 1 with the shape of a signal: one to four axes, each a power of two.

    Raises:
        ValueError: If `mask` has another shape or other values, or selects nothing.
    """

    def __init__(self, mask: Array) -> None:
        super().__init__(mask)
        if self.shape[1].bit_count() != 1:
            raise ValueError(
                f"mask must have sizes that are powers of two, got {self.signal_shape}"
            )

    def transform(self, x: Tensor) -> Tensor:
        return ops.hadamard(x)

    def inverse_transform(self, coefficients: Tensor) -> Tensor:
        return ops.hadamard(coefficients)

    def get_entry_magnitude(self) -> float:
        return 1 / math.sqrt(self.shape[1])


class DCT(Subsampled):
    """Measures `scipy.fft.dctn(x, norm="ortho")[mask]`.

    Args:
        mask: An array of 0 and 1 with the shape of a signal, in one to four axes.

    Raises:
        ValueError: If `mask` has more axes or other values, or selects nothing.
    """

    def transform(self, x: Tensor) -> Tensor:
        return transform_cosine(x, self.signal_shape, inverse=False)

    def inverse_transform(self, coefficients: Tensor) -> Tensor:
        return transform_cosine(coefficients, self.signal_shape, inverse=True)

    def apply(self, x: Tensor) -> Tensor:
        return transform_cosine(x, self.signal_shape, False, self.indices)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return transform_cosine(y, self.signal_shape, True, self.indices)


class Fourier(Subsampled):
    """Measures `numpy.fft.fftn(x, norm="ortho")[mask]`, with frequency zero at index 0.

    Args:
        mask: An array of 0 and 1 with the shape of a signal, in one to four axes.
        real: Whether signals are real, which halves the number of unknowns.

    Raises:
        ValueError: If `mask` has more axes or other values, or selects nothing.
    """

    is_complex = True

    def __init__(self, mask: Array, real: bool = False) -> None:
        super().__init__(mask)
        self.real_signals, self.orthonormal_rows = bool(real), not real

    def transform(self, x: Tensor) -> Tensor:
        return transform_fourier(x, self.signal_shape, inverse=False)

    def inverse_transform(self, coefficients: Tensor) -> Tensor:
        return transform_fourier(coefficients, self.signal_shape, inverse=True)

    def apply(self, x: Tensor) -> Tensor:
        return transform_fourier(x, self.signal_shape, False, self.indices)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        x = transform_fourier(y, self.signal_shape, True, self.indices)
        return x.real.contiguous() if self.real_signals else x

    def get_fourier_mask(self) -> Tensor:
        return self.mask

    def get_entry_magnitude(self) -> float:
        return 1 / math.sqrt(self.shape[1])

    def get_config(self) -> dict[str, Any]:
        return {"mask": self.mask, "real": self.real_signals}

    def orthogonalize_rows(self) -> OrthogonalRows | None:
        if not self.real_signals:
            return super().orthogonalize_rows()
        operator = _HalfSpectrum(self)
        return OrthogonalRows(operator, operator.power, operator.project)

    def compute_squared_norm_bound(
        self, dtype: torch.dtype = torch.float64, device: Device = "cpu"
    ) -> float:
        return 1.0


class _HalfSpectrum(Operator):
    """The real and imaginary parts of the measured half spectrum of a real signal.

    Opposite frequencies are complex conjugates, so a measured pair becomes one row of twice the
    squared norm.
    """

    def __init__(self, fourier: Fourier) -> None:
        shape = fourier.signal_shape
        self.half_shape = (*shape[:-1], shape[-1] // 2 + 1)
        self.axes = tuple(range(1, len(shape) + 1))
        flat_indices = fourier.indices.cpu().numpy()
        frequency = np.array(np.unravel_index(flat_indices, shape))
        opposite = -frequency % np.array(shape)[:, None]
        is_conjugated = np.where(
            opposite[-1] == frequency[-1],
            np.ravel_multi_index(tuple(opposite), shape) < flat_indices,
            opposite[-1] < frequency[-1],
        )
        canonical = tuple(np.where(is_conjugated, opposite, frequency))
        unique = np.unique_all(np.ravel_multi_index(canonical, self.half_shape))
        self.indices = torch.from_numpy(unique.values)
        self.row_indices = torch.from_numpy(unique.inverse_indices)
        self.is_conjugated = torch.from_numpy(is_conjugated)
        is_real = torch.from_numpy((opposite == frequency).all(axis=0)[unique.indices])
        is_interior = torch.from_numpy((opposite[-1] != frequency[-1])[unique.indices])
        self.gain = torch.from_numpy(unique.counts).double().sqrt()
        # The inverse real FFT adds the conjugate of every interior frequency.
        self.adjoint_gain = self.gain / (1 + is_interior)
        part_weights = torch.stack([1 + is_real, ~is_real], dim=1)
        self.power = (part_weights * self.gain[:, None] ** 2 / 2).flatten()
        super().__init__(len(self.power), shape)

    def apply(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), *self.signal_shape)
        spectrum = torch.fft.rfftn(x, dim=self.axes, norm="ortho").flatten(1)
        selected = gather_columns(spectrum, self.indices)
        return torch.view_as_real(selected * self.gain.to(x)).flatten(1)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        selected = torch.complex(y[:, ::2], y[:, 1::2]) * self.adjoint_gain.to(y)
        spectrum = scatter_columns(selected, self.indices, math.prod(self.half_shape))
        spectrum = spectrum.view(len(y), *self.half_shape)
        if len(self.axes) > 1:
            spectrum = torch.fft.ifftn(spectrum, dim=self.axes[:-1], norm="ortho")
        return torch.flatten(torch.fft.irfft(spectrum, self.signal_shape[-1], norm="ortho"), 1)

    def project(self, y: Tensor) -> Tensor:
        y = torch.where(self.is_conjugated.to(y.device), y.conj(), y).to(y.dtype.to_complex())
        sums = y.new_zeros(len(y), len(self.indices)).index_add(1, self.row_indices.to(y.device), y)
        return torch.view_as_real(sums / self.gain.to(y.real)).flatten(1)
