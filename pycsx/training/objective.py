"""The training signals, and the loss on them."""

import math

import torch
from torch import Tensor

from pycsx._core.arguments import check_finite_signals
from pycsx._core.linalg import as_real_parts
from pycsx._core.noise import add_noise, compute_rms
from pycsx.models import Model
from pycsx.training.distributed import ProcessGroup

_CHUNK_VALUE_COUNT = 1 << 20


class Dataset:
    """Signals and the model's input for them: the signals, a given `y`, or simulated ones."""

    def __init__(self, model: Model, x: Tensor, y: Tensor | None, snr_db: float | None) -> None:
        x = model.batch_signals(x.detach())
        if x.numel() == 0:
            raise ValueError(f"x must hold at least one signal, got shape {tuple(x.shape)}")
        check_finite_signals(x, "x")
        self.model, self.x, self.y = model, model.cast_training_signals(x), y
        self.chunk_size = max(1, _CHUNK_VALUE_COUNT // x[0].numel())
        if snr_db is not None and (y is not None or not snr_db > -math.inf):
            raise ValueError(f"snr_db must be a number, and given without y, got {snr_db}")
        if y is not None or snr_db is not None:
            self.y = model.validate_training_measurements(y)
        if self.y is not None:
            if len(self.y) != len(x):
                raise ValueError(f"y must have {len(x)} signals, as x has, got {len(self.y)}")
            check_finite_signals(self.y, "y")
        # One noise level for all signals, as a sensor has.
        self.snr_db, self.input_rms = snr_db, None if snr_db is None else self._compute_input_rms()

    def sample(self, indices: Tensor, seed: int, augment: bool = False) -> tuple[Tensor, Tensor]:
        """Return the signals at `indices`, and the model's input for them."""
        x, generator = self.x[indices].to(self.model.device), torch.Generator().manual_seed(seed)
        if self.y is not None:
            return x, self.y[indices]
        if augment:
            x = self.model.augment(x, generator)
        return x, add_noise(self.model.create_input(x), self.snr_db, generator, self.input_rms)

    @torch.no_grad()
    def _compute_input_rms(self) -> float:
        chunks = self.x.split(self.chunk_size)
        inputs = (self.model.create_input(chunk.to(self.model.device)) for chunk in chunks)
        return math.sqrt(sum(len(y) * compute_rms(y) ** 2 for y in inputs) / len(self.x))


class Objective:
    """Each signal's squared error over its energy, scaled so that predicting the mean scores 1."""

    def __init__(self, dataset: Dataset, training_indices: Tensor, group: ProcessGroup) -> None:
        self.dataset, self.model, self.group = dataset, dataset.model, group
        x, device = dataset.x, self.model.device
        # Each channel has equal weight whatever its units, and no square can overflow.
        axes = (0, *range(2, x.dim())) if self.model.channels > 1 else tuple(range(x.dim()))
        std, mean = torch.std_mean(x[training_indices], dim=axes, correction=0, keepdim=True)
        self.scale, mean = std.where(std > 0, 1).to(device), mean.to(device)
        chunks = [chunk.to(device) for chunk in x.split(dataset.chunk_size)]
        energy = torch.cat([self._compute_energy(chunk) for chunk in chunks])
        baseline = torch.cat([self._compute_energy(chunk - mean) for chunk in chunks])
        floor = self.model.energy_floor * (float(energy[training_indices].mean()) or 1.0)
        weights = 1 / (1 + energy / floor)
        self.weights = weights / (float((weights * baseline)[training_indices].mean()) or 1.0)

    def compute_training_loss(self, indices: Tensor, seed: int) -> Tensor:
        """Return the differentiable loss on an augmented batch."""
        return self.model.compute_loss(self._compute_errors(indices, seed, augment=True))

    @torch.no_grad()
    def compute_validation_loss(self, indices: Tensor) -> float:
        """Return the mean error in evaluation mode, with the same noise on every call."""
        self.model.eval()
        chunks = enumerate(indices.split(self.dataset.chunk_size))
        errors = [self._compute_errors(chunk, seed, augment=False) for seed, chunk in chunks]
        return float(torch.cat(errors).mean())

    def _compute_errors(self, indices: Tensor, seed: int, augment: bool) -> Tensor:
        x, y = self.dataset.sample(indices, seed, augment)
        weights = self.weights[indices]

        def compute_shard(shard: slice) -> Tensor:
            estimate = self.model(y[shard])
            if estimate.shape != x[shard].shape:
                raise ValueError(
                    f"the model must return signals of shape {tuple(x[shard].shape)}, "
                    f"got {tuple(estimate.shape)}"
                )
            return self._compute_energy(estimate - x[shard]) * weights[shard]

        return self.group.map_shards(compute_shard, weights)

    def _compute_energy(self, x: Tensor) -> Tensor:
        return as_real_parts(x / self.scale).flatten(1).square().sum(dim=1)
