"""PCA, refined by small networks on overlapping windows."""

import math
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pycsx._core.arguments import validate_integer
from pycsx.models.codecs.pca import PCA
from pycsx.models.layers.folding import fold_once
from pycsx.models.layers.mixed_precision import multiply_exactly, select_compute_dtype
from pycsx.models.layers.window_mlp import MATRIX_LR_SCALE, WindowMLPs
from pycsx.ops.matmul import matmul


class Codec(PCA):
    """A learned measurement matrix with a nonlinear decoder. The most accurate codec.

    It starts as PCA. Each stage of the decoder adds the detail that a small network predicts in
    every window of the estimate, and then restores consistency with the measurements.

    Args:
        length: The number of samples of a signal, or the shape of a gray or color patch.
        measurements: The number of measurements of a signal.
        nonlinear_encoder: Whether a network also precedes the matrix. `matrix()` then raises.
        stages: The number of decoder stages.
        width: The number of hidden units in each layer of a network.

    Raises:
        ValueError: If a size is under 1, or `measurements` exceeds the signal's size.

    Examples:
        >>> codec = Codec(length=(16, 16), measurements=40)
        >>> y = codec.encode(torch.rand(5, 16, 16))
        >>> y.shape, codec.decode(y).shape, codec.matrix().shape
        (torch.Size([5, 40]), torch.Size([5, 16, 16]), torch.Size([40, 256]))
    """

    default_learning_rate = 5e-3
    default_steps = 4000
    max_program_batch, max_guarded_bytes = math.inf, 1 << 26
    stored_names = types.MappingProxyType(
        {
            "error_scale": "unit",
            "measurement_scales": "spreads",
            "encoder_delta": "tilt",
            "decoder_deltas": "lifts",
        }
    )

    error_scale: Tensor  # the RMS error of PCA
    measurement_scales: Tensor  # each measurement's standard deviation, over `error_scale`

    def __init__(
        self,
        length: int | Sequence[int] = 512,
        measurements: int = 64,
        nonlinear_encoder: bool = False,
        stages: int = 3,
        width: int = 48,
    ) -> None:
        super().__init__(length, measurements)
        self.nonlinear_encoder = bool(nonlinear_encoder)
        self.stages = validate_integer(stages, "stages")
        self.width = validate_integer(width, "width")
        m, n = self.measurements, self.length
        self.register_buffer("error_scale", torch.tensor(1.0))
        self.register_buffer("measurement_scales", torch.ones(m, 1))
        # The matrices are learned as differences from those of PCA.
        self.encoder_delta = nn.Parameter(torch.zeros(m, n))
        self.decoder_deltas = nn.Parameter(torch.zeros(self.stages + 1, n, m))
        self.networks = WindowMLPs(self.shape, self.stages + self.nonlinear_encoder, self.width)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "nonlinear_encoder": self.nonlinear_encoder,
            "stages": self.stages,
            "width": self.width,
        }

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        variances = self._fit_axes(x)
        m, axes = self.measurements, self.axes.double()
        error_energy = variances[m:].sum() + 1e-10 * variances.sum()
        scale = (error_energy / self.length).sqrt().where(error_energy > 0, 1)
        self.error_scale.copy_(scale)
        self.measurement_scales.copy_((variances[:m, None].sqrt() / scale).clamp_min(1))
        self.networks.initialize_from_data(
            x, lambda rows: (x[rows].double() - self.mean) @ axes.mT @ axes / scale
        )

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.networks.parameters())},
            {"params": [self.encoder_delta, self.decoder_deltas], "lr_scale": MATRIX_LR_SCALE},
        ]

    def matrix(self) -> Tensor:
        """Return the `[measurements, length]` matrix for which `encode(x) = x @ matrix().T`.

        Raises:
            ValueError: If the codec has `nonlinear_encoder=True`.
        """
        if self.nonlinear_encoder:
            raise ValueError("the encoder has no matrix; train with nonlinear_encoder=False")
        axes, delta = self.axes.double(), self.encoder_delta.detach().double()
        return (axes + delta - delta @ axes.mT @ axes).to(self.axes)

    def measure(self, x: Tensor) -> Tensor:
        mean, scale, offset = self._fold_centering(x.dtype)
        compute_dtype = select_compute_dtype(self, x)

        def measure_chunk(chunk: Tensor) -> Tensor:
            centered = (chunk.mT - mean).contiguous() / scale
            if self.nonlinear_encoder:
                zeros = torch.zeros_like(centered, dtype=compute_dtype)
                centered = centered + self.networks.add_detail(-1, centered, zeros)
            return torch.addcmul(offset, self._project(centered, compute_dtype), scale).mT

        return self.networks.apply_in_chunks(measure_chunk, x)

    def recover(self, y: Tensor) -> Tensor:
        mean, scale, offset = self._fold_centering(y.dtype)
        compute_dtype = select_compute_dtype(self, y)
        synthesis, matrix, first_delta, backprojections = self._fold_decoder(y.dtype, compute_dtype)

        def recover_chunk(chunk: Tensor) -> Tensor:
            centered = (chunk.mT - offset).contiguous() / scale
            coarse = multiply_exactly(synthesis, centered, compute_dtype)
            detail = matmul(first_delta, (centered / self.measurement_scales).to(compute_dtype))
            refined = self.networks.refine(coarse, detail, matrix, backprojections)
            return torch.addcmul(mean, refined, scale).mT

        return self.networks.apply_in_chunks(recover_chunk, y)

    @fold_once
    def _fold_centering(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean as a column, the error's scale, and the mean's measurements."""
        mean = self.mean.to(dtype)[:, None]
        return mean, self.error_scale.to(dtype), self._project(mean, dtype)

    @fold_once
    def _fold_decoder(self, dtype: torch.dtype, compute_dtype: torch.dtype) -> tuple[Tensor, ...]:
        synthesis = self.axes.to(dtype).mT.contiguous()
        matrix = (self.axes + self.encoder_delta).to(compute_dtype)
        backprojections = (synthesis + self.decoder_deltas[1:]).to(compute_dtype)
        return synthesis, matrix, self.decoder_deltas[0].to(compute_dtype), backprojections

    def _project(self, columns: Tensor, compute_dtype: torch.dtype) -> Tensor:
        """Apply `encoder_delta` to the PCA residual only, where the signal's energy is small."""
        axes = self.axes.to(columns.dtype)
        scores = multiply_exactly(axes, columns, compute_dtype)
        residual = columns - multiply_exactly(axes.mT, scores, compute_dtype)
        return scores + matmul(self.encoder_delta.to(compute_dtype), residual.to(compute_dtype))
