"""A shift-invariant wavelet penalty."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import validate_integer
from pycsx.ops import get_lowpass_filter
from pycsx.penalties.analysis_norm import AnalysisNorm, merge_parts, split_parts


class UndecimatedWavelet(AnalysisNorm):
    """The sum of the magnitudes of the detail coefficients of a stationary wavelet transform.

    The transform is periodic, and normalized as `pywt.swtn(x, name, levels, norm=True)`. Signals
    are real or complex, of any size. Unlike `L1(basis=name)`, the penalty is shift-invariant, so
    it causes no block artifacts.

    Args:
        name: An orthogonal PyWavelets wavelet.
        levels: The number of scales.

    Raises:
        ValueError: If the wavelet is unknown or not orthogonal, or `levels` is less than 1.
    """

    def __init__(self, name: str = "haar", levels: int = 3) -> None:
        get_lowpass_filter(name)  # validates the name
        self.name, self.levels = name, validate_integer(levels, "levels")

    def analyze(self, x: Tensor) -> Tensor:
        shape, axes = tuple(x.shape[1:]), tuple(range(1 - x.dim(), 0))
        spectrum = torch.fft.rfftn(split_parts(x), dim=axes)[:, :, None]
        return torch.fft.irfftn(spectrum * self._get_filters(shape, spectrum), shape, axes)  # type: ignore[no-any-return]

    def analyze_adjoint(self, z: Tensor) -> Tensor:
        shape, axes = tuple(z.shape[3:]), tuple(range(3 - z.dim(), 0))
        spectrum = torch.fft.rfftn(z, dim=axes)
        total = (spectrum * self._get_filters(shape, spectrum).conj()).sum(dim=2)
        return merge_parts(torch.fft.irfftn(total, shape, axes))

    def compute_normal_spectrum(self, shape: tuple[int, ...]) -> Tensor:
        return _compute_filters(self.name, self.levels, shape)[1]

    def solve_adjoint(self, x: Tensor) -> Tensor:
        axes = tuple(range(1, x.dim()))
        power = self.compute_normal_spectrum(tuple(x.shape[1:])).to(x.real)
        inverse = torch.where(power > 1e-20, 1 / power, 0)
        solution = torch.fft.ifftn(torch.fft.fftn(x, dim=axes) * inverse, dim=axes)
        return self.analyze(solution if x.is_complex() else solution.real)

    def _get_filters(self, shape: tuple[int, ...], spectrum: Tensor) -> Tensor:
        filters = _compute_filters(self.name, self.levels, shape)[0]
        return filters[..., : spectrum.shape[-1]].to(spectrum)


@functools.lru_cache(maxsize=2)
def _compute_filters(name: str, levels: int, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the detail bands' frequency responses `[bands, *shape]` and their total power."""
    lowpass = np.array(get_lowpass_filter(name)) / math.sqrt(2)
    taps = lowpass, lowpass[::-1] * np.resize([-1, 1], len(lowpass))
    frequencies = np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij", sparse=True)
    approximation, details = np.ones(shape), []
    for level in range(levels):
        delays = [np.exp(-2j * np.pi * 2**level * frequency) for frequency in frequencies]
        pairs = [[np.polyval(row[::-1], delay) for row in taps] for delay in delays]
        bands = [approximation * math.prod(factors) for factors in itertools.product(*pairs)]
        approximation = bands[0]
        details += bands[1:]
    filters = torch.from_numpy(np.stack(details))
    return filters, filters.abs().square().sum(dim=0)
