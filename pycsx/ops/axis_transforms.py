"""The orthonormal Fourier and cosine transforms of flat signals `[B, N]` that have a given shape.

With increasing `indices` `[m]`, the coefficients are only those `[B, m]`, and the others are zero.
The native kernel transforms one line in each SIMD lane, on the CPU, if no derivative is needed.
Every other call uses `torch.fft`.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx.ops import backend
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch

_MAX_LENGTH = 8192  # longer lines leave the L2 cache
_MIN_LINE_COUNT = 4  # with fewer, most lanes are idle
_MAX_SINGLE_COSINE_LENGTH = 4096  # up to here, idle lanes cost less than torch's extra passes
_SMOOTH_MULTIPLE = 30**13  # every product of 2, 3 and 5 up to _MAX_LENGTH divides it
_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128


def transform_fourier(
    x: Tensor, shape: tuple[int, ...], inverse: bool, indices: Tensor | None = None
) -> Tensor:
    """Return `fftn` or `ifftn` of each signal, with `norm="ortho"`."""
    if _is_native(x, indices) and _supports_shape(x.shape[0], shape, False):
        x = x if x.is_complex() else x.to(x.dtype.to_complex())
        return _run_kernel(x, shape, inverse, indices)
    return _run_sampled(_compute_fourier, x, shape, inverse, indices)


def transform_cosine(
    x: Tensor, shape: tuple[int, ...], inverse: bool, indices: Tensor | None = None
) -> Tensor:
    """Return SciPy's `dctn` or `idctn` of each signal, with `norm="ortho"`."""
    if x.is_complex():
        parts = x.real, x.imag
        return torch.complex(*(transform_cosine(part, shape, inverse, indices) for part in parts))
    if _is_native(x, indices) and _supports_shape(x.shape[0], shape, True):
        return _run_kernel(x, shape, inverse, indices)
    return _run_sampled(_compute_cosine, x, shape, inverse, indices)


def gather_columns(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[:, indices]`, several times faster."""
    return values.gather(1, indices.to(values.device).expand(values.shape[0], -1))


def scatter_columns(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return zeros `[B, size]` with `values` in the columns `indices`."""
    zeros = values.new_zeros(values.shape[0], size)
    # The in-place form saves a copy, but has no batching rule under vmap.
    scatter = zeros.scatter_ if can_skip_dispatch(values) else zeros.scatter
    return scatter(1, indices.to(values.device).expand(values.shape), values)


def _run_sampled(
    transform: Callable[[Tensor, tuple[int, ...], bool], Tensor],
    x: Tensor,
    shape: tuple[int, ...],
    inverse: bool,
    indices: Tensor | None,
) -> Tensor:
    if indices is None:
        return transform(x, shape, inverse)
    if inverse:
        return transform(scatter_columns(x, indices, math.prod(shape)), shape, inverse)
    return gather_columns(transform(x, shape, inverse), indices)


def _compute_fourier(x: Tensor, shape: tuple[int, ...], inverse: bool) -> Tensor:
    if not x.numel():  # torch.fft refuses an empty batch
        return x.to(x.dtype.to_complex())
    fft, axes = torch.fft.ifftn if inverse else torch.fft.fftn, tuple(range(-len(shape), 0))
    return torch.flatten(fft(x.reshape(-1, *shape), dim=axes, norm="ortho"), 1)


def _compute_cosine(x: Tensor, shape: tuple[int, ...], inverse: bool) -> Tensor:
    # A cached tensor must not enter a trace, autograd or a CUDA graph.
    get_tables = _get_cached_tables if _is_native(x, None) else _compute_tables
    x = x.reshape(x.shape[0], *shape)
    for size in reversed(shape) if x.numel() else ():
        x = _transform_last_axis(x, *get_tables(size, x.dtype, x.device), inverse).movedim(-1, 1)
    return x.flatten(1)


def _is_native(x: Tensor, indices: Tensor | None) -> bool:
    if not (indices is None or (indices.is_cpu and indices.dtype is torch.int64)):
        return False
    return can_skip_dispatch(x, indices) and backend.supports_cpu_kernels(x) and x.dtype in _DTYPES


@functools.lru_cache(maxsize=64)
def _supports_shape(batch: int, shape: tuple[int, ...], is_cosine: bool) -> bool:
    if not batch or any(
        n > _MAX_LENGTH or _SMOOTH_MULTIPLE % n or (is_cosine and n % 2) for n in shape
    ):
        return False
    size = batch * math.prod(shape)
    return size >= _MIN_LINE_COUNT * max(shape) or (is_cosine and size <= _MAX_SINGLE_COSINE_LENGTH)


def _run_kernel(x: Tensor, shape: tuple[int, ...], inverse: bool, indices: Tensor | None) -> Tensor:
    """Compute the Fourier transform of complex signals, or the cosine transform of real ones."""
    batch, size = x.shape[0], math.prod(shape)
    sample_count = size if indices is None else indices.numel()
    if x.shape != (expected := (batch, sample_count if inverse else size)) or not sample_count:
        raise ValueError(f"x must have shape {expected}, with no size 0, got {tuple(x.shape)}")
    x, indices = backend.make_contiguous(x), None if indices is None else indices.contiguous()
    kernel, context = backend.cpu.typed[x.dtype].axis_transform, backend.cpu.get_launch_context(x)
    out, is_cosine, last_axis = x.new_empty(batch, size), not x.is_complex(), len(shape) - 1
    for axis in reversed(range(len(shape))) if inverse else range(len(shape)):
        is_sampled = indices is not None and axis == last_axis
        if is_sampled and not inverse:
            out = x.new_empty(batch, sample_count)
        kernel(
            context,
            x=x.data_ptr(),
            out=out.data_ptr(),
            outer=batch * math.prod(shape[:axis]),
            length=shape[axis],
            inner=math.prod(shape[axis + 1 :]),
            is_cosine=is_cosine,
            inverse=inverse,
            indices=backend.get_address(indices if is_sampled else None),
            sample_count=sample_count,
            signal_rows=size // shape[-1],
        )
        x = out
    return out


def _compute_tables(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the cosine transform's twiddle factors, and the even indices then the odd reversed."""
    angles = torch.arange(size // 2 + 1, dtype=dtype, device=device) * (-math.pi / (2 * size))
    twiddles = torch.polar(torch.where(angles == 0, 1.0, torch.full_like(angles, 2).sqrt()), angles)
    indices = torch.arange(size, device=device)
    return twiddles, torch.cat([indices[::2], indices[1::2].flip(0)])


_get_cached_tables = functools.lru_cache(maxsize=4)(_compute_tables)


def _transform_last_axis(x: Tensor, twiddles: Tensor, order: Tensor, inverse: bool) -> Tensor:
    """Compute the cosine transform by one real FFT of the samples in `order`."""
    size = x.shape[-1]
    half, order = size // 2 + 1, order.expand(x.shape)
    if not inverse:
        spectrum = torch.fft.rfft(x.gather(-1, order), norm="ortho") * twiddles
        return torch.cat([spectrum.real, -spectrum.imag[..., 1 : size - half + 1].flip(-1)], dim=-1)
    mirrored = torch.nn.functional.pad(x[..., size - half + 1 :].flip(-1), (1, 0))
    spectrum = torch.complex(x[..., :half], -mirrored) * twiddles.reciprocal()
    samples = torch.fft.irfft(spectrum, size, norm="ortho")
    return torch.scatter(samples, -1, order, samples)


def _check_kernel(device: str) -> float | None:
    x = torch.randn(3, 20, 24, dtype=torch.complex64).to(device)
    if not backend.supports_cpu_kernels(x):
        return None
    expected = torch.fft.fft2(x, norm="ortho").flatten(1)
    return compute_error(transform_fourier(x.flatten(1), (20, 24), False), expected)


register_check("axis transform", _check_kernel)
