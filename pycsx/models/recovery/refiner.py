"""The decoder of `Codec`, for a given operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pycsx._core.arguments import validate_integer
from pycsx.models.layers.folding import fold_once
from pycsx.models.layers.mixed_precision import select_compute_dtype
from pycsx.models.layers.statistics import compute_rms
from pycsx.models.layers.window_mlp import MATRIX_LR_SCALE, WindowMLPs
from pycsx.models.recovery.lmmse_base import LmmseRecovery


class Refiner(LmmseRecovery):
    """The linear MMSE estimate, refined in stages by small networks as in `Codec`.

    It suits real signals whose neighboring values are correlated, sparse or not. Before it is
    trained, it returns the least-squares solution.

    Args:
        A: The measurement operator, real or complex, of at most 2^28 entries.
        stages: The number of refinement stages.
        width: The number of hidden units in each layer of a network.
        shape: The shape of one signal. Default: that of `A`.

    Raises:
        ValueError: If `A` is too large or not finite, or `stages` or `width` is under 1.

    Examples:
        >>> Refiner(torch.randn(20, 64))(torch.randn(5, 20)).shape
        torch.Size([5, 64])
    """

    default_learning_rate = 3e-3
    default_steps = 2500
    max_program_batch, max_guarded_bytes = math.inf, 1 << 26
    stored_names = dict(LmmseRecovery.stored_names) | {
        "error_scale": "unit",
        "row_basis": "rows",
        "backprojection": "back",
        "backprojection_deltas": "lifts",
    }

    error_scale: Tensor  # the RMS error of the linear estimate
    row_basis: Tensor  # an orthonormal basis of the row space of A
    backprojection: Tensor  # `gain`, for measurements in that basis

    def __init__(
        self, A: object, stages: int = 6, width: int = 64, shape: int | Sequence[int] | None = None
    ) -> None:
        super().__init__(A, shape)
        self.stages = validate_integer(stages, "stages")
        self.width = validate_integer(width, "width")
        m, n = min(self.gain.shape), len(self.mean)
        self.register_buffer("error_scale", torch.tensor(1.0))
        self.register_buffer("row_basis", torch.zeros(m, n))
        self.register_buffer("backprojection", torch.zeros(n, m))
        self.backprojection_deltas = nn.Parameter(torch.zeros(self.stages, n, m))
        self.networks = WindowMLPs(self.signal_shape, self.stages, self.width)

    def get_config(self) -> dict[str, Any]:
        return {"stages": self.stages, "width": self.width}

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        super().initialize_from_data(x, y)
        x, estimate = x.flatten(1), self.linear_estimate(y)
        self.error_scale.copy_(compute_rms(x - estimate))
        transposed = self.compute_real_matrix().mT
        basis, singular_values, _ = torch.linalg.svd(transposed, full_matrices=False)
        row_basis = basis.mT * (singular_values > 1e-6 * singular_values[0])[:, None]
        self.row_basis.copy_(row_basis)
        self.backprojection.copy_((row_basis @ transposed @ self.gain.double()).mT)
        self.networks.initialize_from_data(
            x, lambda rows: (estimate[rows] - self.mean) / self.error_scale
        )

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.networks.parameters())},
            {"params": [self.backprojection_deltas], "lr_scale": MATRIX_LR_SCALE},
        ]

    def recover(self, y: Tensor) -> Tensor:
        dtype = select_compute_dtype(self, self.mean)
        row_basis, backprojections = self._fold_matrices(dtype)

        def recover_chunk(chunk: Tensor) -> Tensor:
            coarse = (self.linear_estimate(chunk) - self.mean).mT.contiguous() / self.error_scale
            detail = torch.zeros_like(coarse, dtype=dtype)
            refined = self.networks.refine(coarse, detail, row_basis, backprojections)
            return torch.addcmul(self.mean, refined.mT, self.error_scale)

        return self.networks.apply_in_chunks(recover_chunk, y)

    @fold_once
    def _fold_matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        backprojections = self.backprojection + self.backprojection_deltas
        return self.row_basis.to(dtype), backprojections.to(dtype)
