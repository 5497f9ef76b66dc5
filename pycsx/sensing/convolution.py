"""Convolution with a fixed kernel, by FFT."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import Array, Device, as_floating, as_shape, as_tensor
from pycsx.ops.image_filter import filter_on_grid, find_fast_size
from pycsx.sensing.circulant import CirculantForm, FourierGrid
from pycsx.sensing.operator import Operator

_MODES = ("same", "full", "valid", "circular")


class Convolution(Operator):
    """Measures `scipy.signal.convolve(x, kernel, mode)`: a blur, or a lensless camera.

    The operator keeps its own copy of a kernel that does not require gradients.

    Args:
        kernel: A real or complex array with as many axes as a signal.
        shape: The shape of one signal.
        mode: "same", "full" or "valid" as in SciPy, with zeros outside the signal. "circular" is
            "same" with the signal repeated periodically.
        crop: The shape of the central part of that output to measure: a sensor that is smaller than
            the scene. Default: all of it.

    Raises:
        ValueError: If `mode` is unknown, `kernel` is not finite or does not fit `shape`, or `crop`
            does not fit the output.

    >>> Convolution(torch.tensor([1.0, 2.0]), 3, "full")(torch.ones(3)).round()
    tensor([1., 3., 3., 2.])
    """

    def __init__(
        self,
        kernel: Array,
        shape: int | Sequence[int],
        mode: str = "same",
        crop: int | Sequence[int] | None = None,
    ) -> None:
        values, shape = as_floating(as_tensor(kernel, "kernel")), as_shape(shape)
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
        if values.dim() != len(shape) or not values.numel() or not values.isfinite().all():
            raise ValueError(
                f"kernel must be finite and not empty, with one axis for each of shape {shape}, "
                f"got shape {tuple(values.shape)}"
            )
        kernel_shape = tuple(values.shape)
        if mode in ("valid", "circular") and np.greater(kernel_shape, shape).any():
            raise ValueError(
                f"kernel must fit in shape {shape} for mode {mode!r}, got {kernel_shape}"
            )
        full_sizes = np.add(shape, kernel_shape) - 1
        sizes = {"full": full_sizes, "valid": 2 * np.array(shape) - full_sizes}.get(mode, shape)
        output_shape = mode_shape = tuple(map(int, sizes))
        self.crop = None if crop is None else (output_shape := as_shape(crop))
        if len(output_shape) != len(shape) or np.greater(output_shape, mode_shape).any():
            raise ValueError(f"crop must fit in the output of shape {mode_shape}, got {self.crop}")
        offsets = (full_sizes - mode_shape) // 2 + np.subtract(mode_shape, output_shape) // 2
        # The cropped samples may wrap around onto each other, so the FFT can be shorter.
        min_sizes = np.max([full_sizes - offsets, kernel_shape, shape], axis=0).tolist()
        fft_shape = shape if mode == "circular" else [find_fast_size(n) for n in min_sizes]
        super().__init__(output_shape, shape)
        self.mode, self.is_complex = mode, values.is_complex()
        self._offsets, self._grid = offsets.tolist(), FourierGrid(tuple(fft_shape), self.is_complex)
        self._kernel = values if values.requires_grad else values.clone()
        self._spectrum = None if values.requires_grad else self._compute_spectrum()

    def apply(self, x: Tensor) -> Tensor:
        return self._filter(x, adjoint=False)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return self._filter(y, adjoint=True)

    def get_tensors(self) -> list[Tensor]:
        return [self._kernel]

    def get_config(self) -> dict[str, Any]:
        shapes = {"shape": self.signal_shape, "crop": self.crop}
        return {"kernel": self._kernel, "mode": self.mode, **shapes}

    def compute_squared_norm_bound(
        self, dtype: torch.dtype = torch.float64, device: Device = "cpu"
    ) -> float:
        return float(self._compute_spectrum().detach().abs().max()) ** 2

    def get_circulant_form(self) -> CirculantForm:
        kernel = self._kernel.to(torch.promote_types(self._kernel.dtype, torch.float64))
        padded = kernel.new_zeros(self._grid.shape)
        padded[tuple(map(slice, kernel.shape))] = kernel
        shifted = padded.roll([-offset for offset in self._offsets], list(range(kernel.dim())))
        return CirculantForm(shifted, self.signal_shape, self.output_shape)

    def _compute_spectrum(self) -> Tensor:
        return self._grid.transform(self.get_circulant_form().kernel)

    def _filter(self, values: Tensor, adjoint: bool) -> Tensor:
        if not len(values):  # torch.fft refuses an empty batch
            dtype = values.dtype.to_complex() if self.is_complex else values.dtype
            return values.new_zeros(0, self.shape[adjoint], dtype=dtype)
        if values.is_complex() and not self.is_complex:
            parts = self._filter(torch.cat([values.real, values.imag]), adjoint)
            return torch.complex(*parts.tensor_split(2))
        response = self._compute_spectrum() if self._spectrum is None else self._spectrum
        response = response.to(values.device, values.dtype.to_complex())
        values, grid = values.to(response.dtype) if self.is_complex else values, self._grid.shape
        if adjoint:
            y = values.reshape(-1, *self.output_shape)
            results = filter_on_grid(
                grid, None, y, response=response, filtered_shape=self.signal_shape
            )
        else:
            x = values.reshape(-1, *self.signal_shape)
            results = filter_on_grid(grid, x, response=response, convolved_shape=self.output_shape)
        return results[0].flatten(1).contiguous()
