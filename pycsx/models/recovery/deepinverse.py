"""DeepInverse (Mousavi and Baraniuk), as the DeepCodec paper, arXiv 1707.03386, describes it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pycsx.models.layers.folding import fold_once
from pycsx.models.layers.statistics import compute_rms
from pycsx.models.recovery.lmmse_base import LmmseRecovery
from pycsx.models.soap import Soap
from pycsx.ops import reference
from pycsx.ops.fused_stack import Stack, run_fused_stack

_WIDTHS, _TAPS, _NEGATIVE_SLOPE, _EPSILON = (1, 32, 16, 32, 16, 1), 125, 0.01, 1e-5
_WEIGHT_SHAPES = [(outputs, inputs, _TAPS) for inputs, outputs in itertools.pairwise(_WIDTHS)]
_FILTER_COUNTS = [outputs * inputs for outputs, inputs, _ in _WEIGHT_SHAPES]
_HIDDEN_WIDTHS = list(_WIDTHS[1:-1])
SLOPES = (_NEGATIVE_SLOPE,) * 4 + (1.0,)
_NETWORK = Stack(_WIDTHS, (_TAPS,) * 5, (True,) * 5, SLOPES)
_LAYERS = [Stack(pair, (_TAPS,), (False,), (1.0,)) for pair in itertools.pairwise(_WIDTHS)]
_MAX_NORMALIZATION_SIGNALS = 4096


class DeepInverse(LmmseRecovery):
    """A linear first step, then five convolutions of 125 taps with batch norm and leaky ReLUs.

    Unlike in the paper, the biases are per channel and the last layer is linear.

    Args:
        A: The measurement operator, real or complex, of at most 2^28 entries.
        first_step: With "mmse", the network corrects the linear MMSE estimate in the null space of
            `A`, and the untrained model returns the least-squares solution. With "adjoint", it maps
            `A'y` to the signal as in the paper, and calling the untrained model raises.
        shape: The shape of one signal. Default: that of `A`.

    Raises:
        ValueError: If `A` is too large or not finite, or `first_step` is unknown.

    Examples:
        >>> DeepInverse(torch.randn(20, 64))(torch.randn(5, 20)).shape
        torch.Size([5, 64])
    """

    default_learning_rate = 2e-3
    default_steps = 2500
    default_batch_size = 32
    max_program_batch, max_guarded_bytes = 16, 1 << 23
    stored_names = dict(LmmseRecovery.stored_names) | {
        "running_statistics": "running",
        "normalization": "units",
    }

    running_statistics: Tensor  # the batch norms' means and variances
    normalization: Tensor  # the offset and scale of the network's input and of its output
    row_channels: Tensor  # the output channel of each row of `filters`

    def __init__(
        self, A: object, first_step: str = "mmse", shape: int | Sequence[int] | None = None
    ) -> None:
        super().__init__(A, shape)
        if first_step not in ("mmse", "adjoint"):
            raise ValueError(f"first_step must be 'mmse' or 'adjoint', got {first_step!r}")
        self.first_step = first_step
        # Packed tensors make folding the batch norm cheap enough to do on every call.
        hidden_count = sum(_HIDDEN_WIDTHS)
        self.filters = nn.Parameter(torch.zeros(sum(_FILTER_COUNTS), _TAPS))
        self.scales = nn.Parameter(torch.ones(hidden_count))
        self.shifts = nn.Parameter(torch.zeros(hidden_count + 1))
        statistics = torch.tensor([[0.0], [1.0]]).repeat(1, hidden_count)
        self.register_buffer("running_statistics", statistics)
        self.register_buffer("normalization", torch.tensor([[0.0, 1.0], [0.0, 1.0]]))
        fan_ins = [inputs for outputs, inputs, _ in _WEIGHT_SHAPES for _ in range(outputs)]
        channels = [channel for channel, fan_in in enumerate(fan_ins) for _ in range(fan_in)]
        self.register_buffer("row_channels", torch.tensor(channels))
        if not self.filters.is_meta:
            # The central taps start larger, because a sample's neighbors predict it best.
            center = slice(_TAPS // 2 - 1, _TAPS // 2 + 2)
            for weight in _unpack_weights(self.filters.data)[:-1]:
                weight.normal_(0, 0.1 / weight[0].numel() ** 0.5)
                weight[..., center].normal_(0, 0.3 / weight.shape[1] ** 0.5)

    def get_config(self) -> dict[str, Any]:
        return {"first_step": self.first_step}

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        super().initialize_from_data(x, y)
        stride = 1 + len(x) // _MAX_NORMALIZATION_SIGNALS
        x, estimate = x[::stride].flatten(1), self.start(y[::stride])
        target = x - estimate if self.first_step == "mmse" else x
        for row, values in zip(self.normalization, (estimate, target), strict=True):
            row[0] = values.mean()
            row[1] = compute_rms(values - row[0])
        if self.first_step == "mmse":
            self.normalization[1, 0] = 0

    def create_optimizer(self) -> torch.optim.Optimizer:
        filters = {"params": [self.filters], "shapes": _WEIGHT_SHAPES}
        return Soap([filters, {"params": [self.scales, self.shifts]}])

    def start(self, y: Tensor) -> Tensor:
        """Apply the linear first step.

        Args:
            y: Measurements `[B, m]`.

        Returns:
            The estimates `[B, N]`.
        """
        if self.first_step == "mmse":
            return self.linear_estimate(y)
        return self.A.apply_adjoint(y).real

    def recover(self, y: Tensor) -> Tensor:
        estimate = self.start(y)
        output = self._run_training(estimate) if self.training else self._run_folded(estimate)
        if self.first_step == "mmse":
            return estimate + self.project_to_null_space(output)
        self._check_fitted()
        return output

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return the five weights `[outputs, inputs, taps]` and biases, with batch norm folded."""
        filters, biases = self._fold_batch_norm()
        return list(zip(_unpack_weights(filters), biases.split(_WIDTHS[1:]), strict=True))

    def to_torch(self) -> nn.Module:
        """Return an independent copy in standard torch ops, in the same mode as this model."""
        copy = super().to_torch()
        copy.__class__ = _ReferenceDeepInverse
        return copy.train(self.training)

    @fold_once
    def _fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._get_tensor("running_statistics")
        scales = self._get_tensor("scales") * (variance + _EPSILON).rsqrt()
        biases = self._get_tensor("shifts") - F.pad(scales * mean, (0, 1))
        scales = F.pad(scales, (0, 1), value=1.0).index_select(0, self._get_tensor("row_channels"))
        return self._get_tensor("filters") * scales[:, None], biases

    def _run_folded(self, x: Tensor) -> Tensor:
        filters, biases = self._fold_batch_norm()
        weights = filters.split_with_sizes(_FILTER_COUNTS)
        pairs = zip(weights, biases.split_with_sizes(_WIDTHS[1:]), strict=True)
        parameters = [tensor for pair in pairs for tensor in pair]
        input_row, output_row = self._get_tensor("normalization").split_with_sizes((1, 1))
        return run_fused_stack(x, parameters, input_row, output_row, _NETWORK)

    def _run_training(self, x: Tensor) -> Tensor:
        """Run layer by layer, because batch norm needs sums over the whole batch."""
        (input_offset, input_scale), (output_offset, output_scale) = self.normalization
        hidden = ((x - input_offset) / input_scale)[:, None]
        weights = _unpack_weights(self.filters)
        scales, shifts = self.scales.split(_HIDDEN_WIDTHS), self.shifts.split(_WIDTHS[1:])
        # The transforms of torch.func forbid updating the running statistics.
        is_tracked = not torch._C._are_functorch_transforms_active()
        blocks = self.running_statistics.split(_HIDDEN_WIDTHS, dim=1)
        statistics = [row.clone() if is_tracked else None for block in blocks for row in block]
        for layer, scale in enumerate(scales):
            mean, variance = statistics[2 * layer : 2 * layer + 2]
            hidden = self._convolve(hidden, weights[layer], layer)
            hidden = F.batch_norm(hidden, mean, variance, scale, shifts[layer], True, eps=_EPSILON)
            hidden = F.leaky_relu_(hidden, _NEGATIVE_SLOPE)
        if is_tracked:
            rows: list[Any] = [*statistics[::2], *statistics[1::2]]
            self.running_statistics.copy_(torch.cat(rows).view(2, -1))
        hidden = self._convolve(hidden, weights[-1], -1)[:, 0] + shifts[-1]
        return torch.addcmul(output_offset, hidden, output_scale)

    def _convolve(self, hidden: Tensor, weight: Tensor, layer: int) -> Tensor:
        return run_fused_stack(hidden, [weight], None, None, _LAYERS[layer])


def _unpack_weights(filters: Tensor) -> list[Tensor]:
    pairs = zip(filters.split(_FILTER_COUNTS), _WEIGHT_SHAPES, strict=True)
    return [rows.view(shape) for rows, shape in pairs]


class _ReferenceDeepInverse(DeepInverse):
    def _run_folded(self, x: Tensor) -> Tensor:
        (input_offset, input_scale), (output_offset, output_scale) = self.normalization
        weights, biases = zip(*self.layers(), strict=True)
        hidden = ((x - input_offset) / input_scale)[:, None]
        hidden = reference.conv_stack(hidden, weights, biases, SLOPES)
        return torch.addcmul(output_offset, hidden[:, 0], output_scale)

    def _convolve(self, hidden: Tensor, weight: Tensor, layer: int) -> Tensor:
        return F.conv1d(hidden, weight, padding=_TAPS // 2)
