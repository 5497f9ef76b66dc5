"""The fused stages of Codec's and Refiner's decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pycsx._core.precision import use_full_precision
from pycsx.ops import backend
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.window_network import add_window_detail_in_torch


def refine_estimate(
    coarse: Tensor,
    detail: Tensor,
    windows: Tensor,
    layers: Sequence[Tensor],
    matrix: Tensor,
    backprojections: Tensor,
    inverse: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Run the decoder's stages: by the kernels, or by the reference if a derivative is needed.

    Args:
        coarse: The linear estimate `[N, B]`, float32 or float64.
        detail: The initial correction `[N, B]`.
        windows: Indices below N, `[window_length, window_count]`. An index out of range raises
            `IndexError` on the CPU, and gives NaN on a GPU, where a check would synchronize.
        layers: The MLP's three weights `[stages, outputs, inputs]`. They may hold more stages than
            `backprojections`.
        matrix: The measurement matrix `[m, N]`.
        backprojections: One matrix per stage, `[stages, N, m]`.
        inverse: The result of `invert_windows`, which a GPU otherwise computes in each call.

    Returns:
        `coarse` plus the final `detail`.
    """
    if not can_skip_dispatch(coarse, detail, matrix, backprojections, *layers):
        return refine_reference(coarse, detail, windows, layers, matrix, backprojections).to(
            coarse.dtype
        )
    (n, batch), (window, count), (stages, _, m) = coarse.shape, windows.shape, backprojections.shape
    stored_stages, width, _ = layers[0].shape
    stored_stages, dtype, device = max(stored_stages, stages), coarse.dtype, coarse.device
    first, middle, last = layers
    inputs = {
        field: backend.validate_kernel_input(array, field, shape, array_dtype, device)
        for field, array, shape, array_dtype in (
            ("coarse", coarse, (n, batch), dtype),
            ("detail", detail, (n, batch), dtype),
            ("window_indices", windows, (window, count), torch.int64),
            ("first_weights", first, (stored_stages, width, window), dtype),
            ("middle_weights", middle, (stored_stages, width, width), dtype),
            ("last_weights", last, (stored_stages, window, width), dtype),
            ("matrix", matrix, (m, n), dtype),
            ("backprojections", backprojections, (stages, n, m), dtype),
        )
    }
    if not backend.supports_cpu_kernels(coarse):
        inverse = inverse or invert_windows(windows, n)
        return _run_cuda_stages(coarse, detail, windows, layers, matrix, backprojections, inverse)
    out = coarse.new_empty(n, batch)
    backend.cpu.typed[dtype].refine(
        backend.cpu.get_launch_context(coarse),
        **backend.get_addresses(inputs),
        out=out.data_ptr(),
        batch=batch,
        n=n,
        m=m,
        window_length=window,
        window_count=count,
        hidden_width=width,
        stage_count=stages,
    )
    return out


def invert_windows(windows: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return the positions in `windows` sorted by their index, and where each index's begin."""
    indices, sources = windows.reshape(-1).sort(stable=True)
    return sources, torch.searchsorted(indices, torch.arange(n + 1, device=indices.device))


@use_full_precision
def _run_cuda_stages(
    coarse: Tensor,
    detail: Tensor,
    windows: Tensor,
    layers: Sequence[Tensor],
    matrix: Tensor,
    backprojections: Tensor,
    inverse: tuple[Tensor, Tensor],
) -> Tensor:
    """Alternate the fused MLP with cuBLAS products, without a host synchronization."""
    coarse, detail, windows, *layers = map(
        backend.make_contiguous, (coarse, detail, windows, *layers)
    )
    (n, batch), (window_length, window_count) = coarse.shape, windows.shape
    cuda = backend.get_backend(coarse)
    sources, source_offsets = inverse
    workspace = coarse.new_empty(window_length, window_count, batch)
    for stage, backprojection in enumerate(backprojections.unbind()):
        first, middle, last = (layer[stage] for layer in layers)
        out = torch.empty_like(coarse)
        if 0 in (*workspace.shape, n, len(middle)) or not cuda.typed[coarse.dtype].refine_stage(
            cuda.get_launch_context(coarse),
            coarse=coarse.data_ptr(),
            detail=detail.data_ptr(),
            window_indices=windows.data_ptr(),
            sources=sources.data_ptr(),
            source_offsets=source_offsets.data_ptr(),
            first_weights=first.data_ptr(),
            middle_weights=middle.data_ptr(),
            last_weights=last.data_ptr(),
            workspace=workspace.data_ptr(),
            out=out.data_ptr(),
            batch=batch,
            n=n,
            window_length=window_length,
            window_count=window_count,
            hidden_width=len(middle),
        ):
            out = add_window_detail_in_torch(
                coarse + detail, detail, windows, (first, middle, last)
            )
        detail = out.addmm_(backprojection, matrix @ out, alpha=-1)
    return coarse + detail


def refine_reference(
    coarse: Tensor,
    detail: Tensor,
    windows: Tensor,
    layers: Sequence[Tensor],
    matrix: Tensor,
    backprojections: Tensor,
) -> Tensor:
    """Compute `refine_estimate` in plain torch, in float64."""
    coarse, detail, matrix, backprojections, *layers = (
        tensor.double() for tensor in (coarse, detail, matrix, backprojections, *layers)
    )
    return refine_in_torch(coarse, detail, windows, layers, matrix, backprojections)


def refine_in_torch(
    coarse: Tensor,
    detail: Tensor,
    windows: Tensor,
    layers: Sequence[Tensor],
    matrix: Tensor,
    backprojections: Tensor,
) -> Tensor:
    """Compute `refine_estimate` in differentiable ops, in the precision of the inputs."""
    for stage, backprojection in enumerate(backprojections):
        weights = [layer[stage] for layer in layers]
        detail = add_window_detail_in_torch(coarse + detail, detail, windows, weights)
        detail = detail - backprojection @ (matrix @ detail)
    return coarse + detail


def _check_kernel(device: str) -> float:
    coarse, detail = torch.randn(2, 80, 70).to(device)
    layers = (torch.randn(3, 1, 8, 8) / 3).to(device).unbind()
    windows, matrix = torch.randint(80, (8, 20)).to(device), torch.randn(40, 80).to(device) / 6
    arguments = coarse, detail, windows, layers, matrix, matrix.T[None]
    return compute_error(refine_estimate(*arguments), refine_reference(*arguments).cpu())


register_check("decoder stages", _check_kernel)
