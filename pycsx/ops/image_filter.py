"""Circular filters on a periodic grid, by FFT. Real images on the CPU have a fused kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from pycsx._core.linalg import align_batch
from pycsx.ops import backend
from pycsx.ops.backend import get_address, validate_kernel_input
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch

type Shape = tuple[int, ...]

_MIN_KERNEL_SIZE = 8  # of each axis; shorter ones leave most lanes empty


def filter_on_grid(
    grid_shape: Shape,
    signal: Tensor | None,
    measurement: Tensor | None = None,
    *,
    response: Tensor | None = None,
    gains: Tensor | None = None,
    measurement_weights: Tensor | None = None,
    filtered_shape: Shape | None = None,
    convolved_shape: Shape | None = None,
) -> list[Tensor]:
    """Compute `S = gains * (F signal + measurement_weights * conj(response) * F measurement)`.

    `F` is the FFT after zero padding to `grid_shape`: `rfftn` for real inputs, else `fftn`.

    Args:
        grid_shape: The shape of the periodic grid.
        signal: Values `[B, ...]` that fit in the grid, or None for zeros.
        measurement: Likewise. One of the two must be given.
        response: A complex spectrum `[*bins]`, for `measurement` and `convolved_shape`.
        gains: Real factors `[*bins]` or `[B, *bins]`, equal at opposite frequencies. Default: 1.
        measurement_weights: Real factors `[B]`. Default: 1.
        filtered_shape: The shape to crop the inverse transform of `S` to, or None to omit it.
        convolved_shape: The same for the inverse transform of `response * S`.

    Returns:
        The requested results `[B, ...]`, in that order.
    """
    x = measurement if signal is None else signal
    assert x is not None
    if response is None and (measurement is not None or convolved_shape is not None):
        raise ValueError("measurement and convolved_shape need a response, got None")
    is_fused = (
        _has_kernel_sizes(grid_shape)
        and not x.is_complex()
        and backend.supports_cpu_kernels(x)
        and can_skip_dispatch(x, measurement, response, gains, measurement_weights)
    )
    return (_run_kernel if is_fused else _filter_with_torch)(
        grid_shape,
        (signal, measurement),
        response,
        gains,
        measurement_weights,
        (filtered_shape, convolved_shape),
    )


def _filter_with_torch(
    grid_shape: Shape,
    inputs: tuple[Tensor | None, Tensor | None],
    response: Tensor | None,
    gains: Tensor | None,
    weights: Tensor | None,
    output_shapes: tuple[Shape | None, Shape | None],
) -> list[Tensor]:
    is_complex = any(x is not None and x.is_complex() for x in inputs)
    fft, inverse_fft = (
        (torch.fft.fftn, torch.fft.ifftn) if is_complex else (torch.fft.rfftn, torch.fft.irfftn)
    )
    signal, measurement = inputs
    spectrum: Any = None if signal is None else fft(signal, grid_shape)
    if measurement is not None and response is not None:
        if weights is not None:
            measurement = measurement * align_batch(weights, measurement)
        term, conjugate = fft(measurement, grid_shape), response.conj()
        spectrum = term * conjugate if signal is None else torch.addcmul(spectrum, term, conjugate)
    spectrum = spectrum if gains is None else spectrum * gains
    return [
        inverse_fft(spectrum if factor is None else spectrum * factor, grid_shape)[
            :, *map(slice, shape)
        ]
        for shape, factor in zip(output_shapes, (None, response), strict=True)
        if shape is not None
    ]


@functools.lru_cache(maxsize=64)
def find_fast_size(min_size: int) -> int:
    """Return the next product of 2, 3 and 5. Importing SciPy's would take longer than a solve."""
    exponents = range(min_size.bit_length() + 1)
    factors: list[int] = [3**a * 5**b for a in exponents for b in exponents]
    return min(factor << ((min_size - 1) // factor).bit_length() for factor in factors)


@functools.lru_cache(maxsize=64)
def _has_kernel_sizes(grid_shape: Shape) -> bool:
    return len(grid_shape) == 2 and all(
        _MIN_KERNEL_SIZE <= size == find_fast_size(size) for size in grid_shape
    )


def _run_kernel(
    grid_shape: Shape,
    inputs: tuple[Tensor | None, Tensor | None],
    response: Tensor | None,
    gains: Tensor | None,
    weights: Tensor | None,
    output_shapes: tuple[Shape | None, Shape | None],
) -> list[Tensor]:
    x = inputs[1] if inputs[0] is None else inputs[0]
    assert x is not None
    (rows, columns), batch, dtype, device = grid_shape, x.shape[0], x.dtype, x.device
    bins, has_batch_gains = (rows, columns // 2 + 1), gains is not None and gains.dim() == 3
    response = validate_kernel_input(response, "response", bins, dtype.to_complex(), device)
    gains = validate_kernel_input(gains, "gains", (batch,) * has_batch_gains + bins, dtype, device)
    weights = validate_kernel_input(weights, "measurement_weights", (batch,), dtype, device)
    images = [
        *(
            None
            if each is None
            else validate_kernel_input(each, "input", (batch, *each.shape[-2:]), dtype, device)
            for each in inputs
        ),
        *(None if shape is None else x.new_empty((batch, *shape)) for shape in output_shapes),
    ]
    fields = [(0, 0, 0) if each is None else (each.data_ptr(), *each.shape[1:]) for each in images]
    for _, height, width in fields:
        if height > rows or width > columns:
            raise ValueError(f"images must fit in the grid {grid_shape}, got {(height, width)}")
    backend.cpu.typed[dtype].image_filter(
        backend.cpu.get_launch_context(x),
        batch=batch,
        rows=rows,
        columns=columns,
        signal=fields[0],
        measurement=fields[1],
        filtered=fields[2],
        convolved=fields[3],
        response=get_address(response),
        gains=get_address(gains),
        measurement_weights=get_address(weights),
        has_batch_gains=has_batch_gains,
    )
    return [each for each in images[2:] if each is not None]


def _check_kernel(device: str) -> float:
    x, response = torch.randn(2, 21, 30), torch.fft.rfft2(torch.randn(24, 45))
    (actual,) = filter_on_grid(
        (24, 45), x.to(device), response=response.to(device), convolved_shape=(24, 45)
    )
    return compute_error(
        actual, torch.fft.irfft2(torch.fft.rfft2(x, (24, 45)) * response, (24, 45))
    )


register_check("image_filter", _check_kernel)
