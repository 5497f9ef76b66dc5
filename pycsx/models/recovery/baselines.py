"""Simple recovery models, for comparison."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pycsx.models.layers.statistics import compute_rms
from pycsx.models.recovery.lmmse_base import LmmseRecovery


class LinearMMSE(LmmseRecovery):
    """The affine map from measurements to real signals with the least mean squared error.

    Every `fit` replaces the map. Before the first, it is the least-squares solution.

    Args:
        A: The measurement operator, real or complex, of at most 2^28 entries.
        shape: The shape of one signal. Default: that of `A`.

    Raises:
        ValueError: If `A` is too large or not finite.

    Examples:
        >>> import pycsx
        >>> A, x = torch.randn(3, 40), torch.randn(200, 3) @ torch.randn(3, 40)
        >>> model = LinearMMSE(A)
        >>> _ = pycsx.fit(model, x)
        >>> torch.allclose(model(x @ A.T), x, atol=1e-2)
        True
    """

    def recover(self, y: Tensor) -> Tensor:
        return self.linear_estimate(y)


class SDA(LmmseRecovery):
    """The stacked denoising autoencoder of Mousavi, Patel and Baraniuk (arXiv 1508.04065).

    Three dense layers map m measurements to N, m and N values. The first two have sigmoids. The
    last is linear, so that signals may have any range, and all are trained together. Calling the
    model before it is trained raises `ValueError`.

    Args:
        A: The measurement operator, real or complex, of at most 2^28 entries.
        shape: The shape of one signal. Default: that of `A`.

    Raises:
        ValueError: If `A` is too large or not finite.
    """

    default_learning_rate = 3e-3
    default_steps = 4000
    default_batch_size = 128
    stored_names = dict(LmmseRecovery.stored_names) | {"scales": "spreads"}

    scales: Tensor  # the standard deviations of the measurements and of the signals

    def __init__(self, A: object, shape: int | Sequence[int] | None = None) -> None:
        super().__init__(A, shape)
        m, n = self.gain.shape
        self.register_buffer("scales", torch.ones(2))
        self.layers = nn.Sequential(
            nn.Linear(m, n), nn.Sigmoid(), nn.Linear(n, m), nn.Sigmoid(), nn.Linear(m, n)
        )

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        super().initialize_from_data(x, y)
        self.scales[0] = compute_rms(self._as_real(y) - self.mean_y)
        self.scales[1] = compute_rms(x.flatten(1) - self.mean)

    def recover(self, y: Tensor) -> Tensor:
        self._check_fitted()
        output = self.layers((self._as_real(y) - self.mean_y) / self.scales[0])
        return torch.addcmul(self.mean, output, self.scales[1])
