"""One network of Codec's and Refiner's decoder, with a native gradient, for training on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pycsx._core.precision import use_full_precision
from pycsx.ops import backend
from pycsx.ops.library import can_skip_dispatch, compute_vjp
from pycsx.ops.matmul import matmul

_TILE_SIGNALS: int = backend.cpu.kernels.GRADIENT_TILE_SIGNALS


def add_window_detail(
    x: Tensor, detail: Tensor, windows: Tensor, weights: Sequence[Tensor]
) -> Tensor:
    """Apply a three-layer MLP to each window of `x`, and add half its outputs to `detail`.

    Args:
        x: The estimate `[N, B]`.
        detail: The correction so far, `[N, B]`.
        windows: Indices below N, `[window_length, window_count]`.
        weights: The three weights `[outputs, inputs]`.

    Returns:
        The new detail. All derivatives exist, and the first in reverse mode is native on the CPU.
    """
    tensors = x, detail, *weights
    if backend.supports_cpu_kernels(x) and x.dtype in (torch.float32, torch.float64):
        with torch.no_grad():
            is_plain = can_skip_dispatch(*tensors)
        if is_plain:
            return _WindowNetwork.apply(windows, *tensors)  # type: ignore[no-any-return]
    return add_window_detail_in_torch(x, detail, windows, weights)


def add_window_detail_in_torch(
    x: Tensor, detail: Tensor, windows: Tensor, weights: Sequence[Tensor]
) -> Tensor:
    """Compute `add_window_detail` in standard torch ops."""
    hidden = x.index_select(0, windows.flatten()).view(len(windows), windows.shape[1] * x.shape[1])
    return add_network_outputs(hidden, detail, windows, weights)


def add_network_outputs(
    hidden: Tensor, detail: Tensor, windows: Tensor, weights: Sequence[Tensor]
) -> Tensor:
    """Finish `add_window_detail_in_torch` on gathered windows `[window_length, count * B]`."""
    first, middle, last = weights
    updates = matmul(last / 2, matmul(middle, matmul(first, hidden).relu_()).relu_())
    return detail.index_add(0, windows.flatten(), updates.view(windows.numel(), detail.shape[1]))


class _WindowNetwork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, windows: Tensor, x: Tensor, detail: Tensor, *weights: Tensor) -> Tensor:
        pitch = max(weights[0].shape)
        activations = x.new_empty(x.shape[1], 2, windows.shape[1], pitch + -pitch % 16)
        ctx.save_for_backward(windows, x, activations, *weights)
        return _run_kernel("window_network", windows, x, detail, weights, activations, None)

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        windows, x, activations, *weights = ctx.saved_tensors
        if not can_skip_dispatch(grad, x, *weights):
            x_grad, *weight_grads = compute_vjp(
                lambda x, *weights: add_window_detail_in_torch(x, x * 0, windows, weights),
                [x, *weights],
                grad,
            )
            return None, x_grad, grad, *weight_grads
        row_counts = [len(weight) for weight in weights]
        sums = x.new_empty(-(-x.shape[1] // _TILE_SIGNALS), sum(row_counts), activations.shape[3])
        x_grad = _run_kernel(
            "window_network_backward", windows, x, grad, weights, activations, sums
        )
        pairs = zip(sums.sum(dim=0).split(row_counts), weights, strict=True)
        return None, x_grad, grad, *(rows[:, : weight.shape[1]] for rows, weight in pairs)


def _run_kernel(
    name: str,
    windows: Tensor,
    x: Tensor,
    detail: Tensor,
    weights: Sequence[Tensor],
    activations: Tensor,
    weight_grads: Tensor | None,
) -> Tensor:
    (n, batch), (length, count), width = x.shape, windows.shape, len(weights[0])
    inputs = {
        field: backend.validate_kernel_input(tensor, field, shape, dtype, x.device)
        for field, tensor, shape, dtype in (
            ("x", x, (n, batch), x.dtype),
            ("detail", detail, (n, batch), x.dtype),
            ("window_indices", windows, (length, count), torch.int64),
            ("first_weights", weights[0], (width, length), x.dtype),
            ("middle_weights", weights[1], (width, width), x.dtype),
            ("last_weights", weights[2], (length, width), x.dtype),
        )
    }
    out, activations = x.new_empty(n, batch), activations.contiguous()
    getattr(backend.cpu.typed[x.dtype], name)(
        backend.cpu.get_launch_context(x),
        **backend.get_addresses(inputs),
        activations=activations.data_ptr(),
        weight_grads=backend.get_address(weight_grads),
        out=out.data_ptr(),
        batch=batch,
        n=n,
        window_length=length,
        window_count=count,
        hidden_width=width,
    )
    return out
