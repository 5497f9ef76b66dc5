"""Small networks that add detail to an estimate, one window at a time.

Signals are columns here, so that gathering windows copies whole rows of memory.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pycsx.models.layers.folding import fold_once
from pycsx.models.layers.mixed_precision import multiply_exactly
from pycsx.models.layers.recomputation import RecomputedBackward
from pycsx.models.layers.statistics import compute_covariance
from pycsx.models.layers.windows import WINDOW_SIZE, create_window_indices, detect_row_length
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.matmul import matmul
from pycsx.ops.refine import invert_windows, refine_estimate, refine_in_torch
from pycsx.ops.window_network import add_network_outputs, add_window_detail

MATRIX_LR_SCALE = 0.15  # for the corrections to the linear maps around the networks
_CHUNK_WINDOW_COUNT = 1 << 13  # per thread, so that the activations stay in cache
_WHITENING_WINDOW_COUNT = 1 << 16


class WindowMLPs(nn.Module):
    """Three-layer perceptrons. They have no biases, so they are equivariant to scaling.

    Args:
        shape: The shape of one signal.
        count: The number of networks.
        width: The number of hidden units in each layer.
    """

    whitening: Tensor
    columns: Tensor
    windows: Tensor

    def __init__(self, shape: tuple[int, ...], count: int, width: int) -> None:
        super().__init__()
        self.is_flat, self.length = len(shape) == 1, math.prod(shape)
        self.register_buffer("whitening", torch.zeros(WINDOW_SIZE, WINDOW_SIZE))
        # A color patch is one image: of stacked planes, or of rows with interleaved channels.
        is_interleaved = len(shape) == 3 and shape[2] < shape[0]
        self.register_buffer("columns", torch.tensor(math.prod(shape[-1 - is_interleaved :])))
        self.register_buffer("windows", None, persistent=False)
        self.first = nn.Parameter(torch.empty(count, width, WINDOW_SIZE))
        self.middle = nn.Parameter(torch.empty(count, width, width))
        self.last = nn.Parameter(torch.zeros(count, WINDOW_SIZE, width))
        if not self.first.is_meta:
            for weight in (self.first, self.middle):
                nn.init.normal_(weight, std=(2 / weight.shape[-1]) ** 0.5)
            self.whitening.fill_diagonal_(1)
            self._update_windows()

    def initialize_from_data(self, x: Tensor, estimate: Callable[[slice], Tensor]) -> None:
        """Fit the whitening. `estimate(rows)` is the linear estimate of `x[rows]`, normalized."""
        if self.is_flat:
            self.columns.fill_(detect_row_length(x))
            self._update_windows()
        stride = 1 + len(x) * self.windows.shape[1] // _WHITENING_WINDOW_COUNT
        windows = estimate(slice(None, None, stride)).double()[:, self.windows.mT].flatten(0, 1)
        centering = torch.eye(WINDOW_SIZE).to(windows) - 1 / WINDOW_SIZE
        variances, axes = torch.linalg.eigh(compute_covariance(windows @ centering)[1])
        self.whitening.copy_(axes / (variances.clamp_min(0) + 1).sqrt() @ axes.mT @ centering)

    def add_detail(self, index: int, x: Tensor, detail: Tensor) -> Tensor:
        """Add the output of network `index` on `x` `[N, B]` to `detail`, in `detail.dtype`."""
        windows, dtype, whitening = self.windows, detail.dtype, self.whitening.to(x.dtype)
        first, middle, last = (w[index].to(dtype) for w in (self.first, self.middle, self.last))
        if dtype is x.dtype:
            return add_window_detail(x, detail, windows, (first @ whitening, middle, last))
        hidden = x.index_select(0, windows.view(-1)).view(WINDOW_SIZE, -1)
        hidden = multiply_exactly(whitening, hidden, dtype).to(dtype)
        return add_network_outputs(hidden, detail, windows, (first, middle, last))

    def refine(
        self, coarse: Tensor, detail: Tensor, matrix: Tensor, backprojections: Tensor
    ) -> Tensor:
        """In each stage, add detail and subtract the backprojection of `matrix @ detail`."""
        weights = self.first, self.middle, self.last
        inputs = coarse, detail, matrix, backprojections
        is_direct = can_skip_dispatch(*inputs, *weights)
        if (
            (is_direct or (not self.training and can_skip_dispatch(coarse.detach())))
            and detail.dtype is coarse.dtype
            and coarse.dtype in (torch.float32, torch.float64)
        ):
            (layers, inverse), windows = self._fold_layers(coarse.dtype), self.windows
            if is_direct:
                return refine_estimate(
                    coarse, detail, windows, layers, matrix, backprojections, inverse
                )
            return RecomputedBackward.apply(  # type: ignore[no-any-return]
                lambda *x: (refine_estimate(x[0], x[1], windows, x[4:], x[2], x[3], inverse),),
                lambda *x: refine_in_torch(x[0], x[1], windows, x[4:], x[2], x[3]),
                *inputs,
                *layers,
            )[0]
        for stage, backprojection in enumerate(backprojections.unbind()):
            detail = self.add_detail(stage, coarse + detail, detail)
            detail = detail - matmul(backprojection, matmul(matrix, detail))
        return coarse + detail

    def apply_in_chunks(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function` to chunks of the rows of `x`, or to all if the call is recorded."""
        if x.is_cpu and can_skip_dispatch(x, self.last):
            size = _CHUNK_WINDOW_COUNT * torch.get_num_threads() // self.windows.shape[1]
            if len(x) > size:
                return torch.cat([function(chunk) for chunk in x.split(max(size, 1))]).contiguous()
        return function(x).contiguous()

    @fold_once
    def _fold_layers(self, dtype: torch.dtype) -> tuple[list[Tensor], tuple[Tensor, Tensor] | None]:
        """Return the weights, with the whitening folded in, and a GPU's inverse of `windows`."""
        first, middle, last = (weight.to(dtype) for weight in (self.first, self.middle, self.last))
        inverse = None if first.is_cpu else invert_windows(self.windows, self.length)
        return [first @ self.whitening.to(dtype), middle, last], inverse

    @torch.inference_mode(False)  # the indices are saved for backward in later training
    def _update_windows(self) -> None:
        columns = int(self.columns)
        if columns < 1 or self.length % columns:
            raise ValueError(f"columns must divide the length {self.length}, got {columns}")
        indices = create_window_indices(self.length // columns, columns)
        self.windows = indices.to(self.columns.device)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._update_windows()
