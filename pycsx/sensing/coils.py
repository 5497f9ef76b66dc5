"""The operator of parallel MRI (SENSE)."""

from typing import Any

import torch
from torch import Tensor

from pycsx._core.arguments import Array, Device, as_floating, as_tensor
from pycsx.sensing.operator import Operator
from pycsx.sensing.subsampled import Fourier


class Coils(Operator):
    """Measures `Fourier(mask)(sensitivities[c] * x)` for each coil `c`, concatenated.

    Args:
        mask: An array of 0 and 1 with the shape of an image, with frequency zero at index 0.
        sensitivities: The coil maps `[coils, *mask.shape]`.
        real: Whether images are real.

    Raises:
        ValueError: If `sensitivities` does not fit `mask`.
    """

    is_complex = True

    def __init__(self, mask: Array, sensitivities: Array, real: bool = False) -> None:
        self.fourier = Fourier(mask)
        self.sensitivities = as_floating(as_tensor(sensitivities, "sensitivities"))
        if self.sensitivities.shape[1:] != self.fourier.signal_shape or not len(sensitivities):
            raise ValueError(
                f"sensitivities must have shape (coils, *{self.fourier.signal_shape}) to match "
                f"mask, got {tuple(sensitivities.shape)}"
            )
        super().__init__(len(sensitivities) * self.fourier.shape[0], self.fourier.signal_shape)
        self.real_signals = bool(real)

    def apply(self, x: Tensor) -> Tensor:
        images = x[:, None] * self._get_maps(x)
        return self.fourier.apply(images.flatten(0, 1)).view(len(x), self.shape[0])

    def apply_adjoint(self, y: Tensor) -> Tensor:
        # conj(S) ifft(y) = conj(S fft(conj(y))), which avoids a conjugated copy of the maps.
        spectra = self.fourier.zero_fill(y.conj().reshape(-1, self.fourier.shape[0]))
        maps = self._get_maps(y)
        x = (self.fourier.transform(spectra).view(len(y), *maps.shape) * maps).sum(dim=1)
        return x.real.contiguous() if self.real_signals else x.conj().resolve_conj()

    def get_config(self) -> dict[str, Any]:
        mask = self.fourier.mask
        return {"mask": mask, "sensitivities": self.sensitivities, "real": self.real_signals}

    def compute_squared_norm_bound(
        self, dtype: torch.dtype = torch.float64, device: Device = "cpu"
    ) -> float:
        return float(self.sensitivities.detach().abs().square().sum(dim=0).max())

    def compute_column_norms(self, device: Device = "cpu") -> Tensor:
        power = self.sensitivities.detach().abs().double().square().sum(dim=0).flatten()
        return (power * (self.fourier.shape[0] / self.shape[1])).sqrt().to(device)

    def _get_maps(self, template: Tensor) -> Tensor:
        return self.sensitivities.flatten(1).to(template.device, template.dtype.to_complex())
