"""Orthonormal bases. A basis maps coefficients to a signal, and its adjoint does the reverse."""

import abc
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pycsx import ops
from pycsx._core.arguments import as_shape, validate_integer
from pycsx.ops import get_lowpass_filter
from pycsx.ops.axis_transforms import transform_cosine
from pycsx.sensing.conversion import as_operator
from pycsx.sensing.operator import Operator

MAX_AXIS_COUNT = 4


class Basis(Operator):
    """An orthonormal transform whose coefficients have the shape of the signal."""

    orthonormal_rows = True

    def __init__(self, shape: int | Sequence[int]) -> None:
        if not 1 <= len(shape := as_shape(shape)) <= MAX_AXIS_COUNT:
            raise ValueError(f"shape must have 1 to {MAX_AXIS_COUNT} axes, got {shape}")
        super().__init__(math.prod(shape), shape)
        self.output_shape = shape

    def apply(self, x: Tensor) -> Tensor:
        return self._transform(x, inverse=True)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return self._transform(y, inverse=False)

    def get_tensors(self) -> list[Tensor]:
        return [] if self.is_builtin else super().get_tensors()

    @abc.abstractmethod
    def _transform(self, x: Tensor, inverse: bool) -> Tensor:
        """Map flat signals `[B, N]` to coefficients, or back if `inverse`."""


class Wavelet(Basis):
    """An orthogonal wavelet basis, equal to PyWavelets' in periodization mode.

    The coefficients are laid out as by `pywt.coeffs_to_array`.

    Args:
        shape: The shape of one signal, with one to four axes.
        name: "haar", "dbN", "symN" or "coifN".
        levels: The number of levels. The default is PyWavelets' maximum, and at least 1.

    Raises:
        ValueError: If `name` is unknown, or `2 ** levels` exceeds the shortest axis.
    """

    def __init__(
        self, shape: int | Sequence[int], name: str = "db4", levels: int | None = None
    ) -> None:
        super().__init__(shape)
        min_length, tap_count = min(self.signal_shape), len(get_lowpass_filter(name))
        if levels is None:
            levels = max((min_length // (tap_count - 1)).bit_length() - 1, int(min_length > 1))
        self.name, self.levels = name, validate_integer(levels, "levels", 0)
        if min_length >> self.levels == 0:
            raise ValueError(
                f"levels must be under {min_length.bit_length()} for shape {shape}, got {levels}"
            )

    def get_tensors(self) -> list[Tensor]:
        settings = np.array([self.levels, *get_lowpass_filter(self.name)])
        return [torch.from_numpy(settings), *super().get_tensors()]

    def _transform(self, x: Tensor, inverse: bool) -> Tensor:
        x = x.reshape(x.shape[0], *self.signal_shape)
        if x.dim() <= 3:
            return ops.wavelet(x, self.name, self.levels, x.dim() - 1, inverse).flatten(1)
        # The kernel takes at most two axes, so each level is applied one axis at a time.
        x = x.clone()
        for level in sorted(range(self.levels), reverse=inverse):
            corner = (slice(None), *(slice(length >> level) for length in self.signal_shape))
            approximation = x[corner]
            for _ in self.signal_shape:
                approximation = ops.wavelet(approximation, self.name, 1, 1, inverse).movedim(-1, 1)
            x[corner] = approximation
        return x.flatten(1)


class DCTBasis(Basis):
    """The cosine basis. Its adjoint is `scipy.fft.dctn(x, norm="ortho")`.

    Args:
        shape: The shape of one signal, with one to four axes.
    """

    def _transform(self, x: Tensor, inverse: bool) -> Tensor:
        return transform_cosine(x, self.signal_shape, inverse)


def as_basis(basis: str | Operator, shape: int | Sequence[int]) -> Operator:
    """Convert the `basis` argument of a solver or model to an operator.

    Args:
        basis: "dct", the name of a wavelet, or a square operator with orthonormal rows.
        shape: The shape of one signal.

    Returns:
        The operator from coefficients to signals.

    Raises:
        ValueError: If `basis` is none of these, or does not fit `shape`.
    """
    if isinstance(basis, str):
        return DCTBasis(shape) if basis.lower() == "dct" else Wavelet(shape, basis.lower())
    size = math.prod(as_shape(shape))
    if not (isinstance(basis, Operator) and basis.orthonormal_rows and basis.shape == (size, size)):
        raise ValueError(
            f"basis must be a name or an orthonormal operator of shape {(size, size)}, got "
            f"{basis if isinstance(basis, Operator) else type(basis).__name__}; "
            "for a dictionary D, pass A @ D"
        )
    return as_operator(basis)
