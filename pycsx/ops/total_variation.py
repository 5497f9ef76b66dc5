"""The passes over the image in a primal-dual iteration for total variation.

`K` takes forward differences along one to four axes. A dual variable is a real tensor
`[B, axes * parts, *shape]`, with two parts for complex signals, and is zero at the last index of
the axis that it belongs to. Nothing here is differentiable.
"""

import math

import torch
from torch import Tensor

from pycsx.ops.backend import (
    get_address,
    get_addresses,
    get_backend,
    make_contiguous,
    validate_kernel_input,
)
from pycsx.ops.check import compute_error, register_check

_ASCEND_DUAL, _SUBTRACT_ADJOINT = range(2)


def ascend_dual(dual: Tensor, x: Tensor, lam: Tensor, step: Tensor, relaxation: float) -> None:
    """Move `dual` in place toward the projection of `dual + step * K x` onto norms up to `lam`.

    `x` is `[B, *shape]`, and `lam` and `step` are `[B]`.
    """
    _check_contiguous(dual=dual)
    _run_kernel(_ASCEND_DUAL, x, dual, None, lam, step, relaxation)


def subtract_adjoint(minuend: Tensor | None, dual: Tensor) -> Tensor:
    """Return `minuend - K' dual` `[B, *shape]`, where a `minuend` of None is zero."""
    batch, component_count, *shape = dual.shape
    dtype = dual.dtype.to_complex() if component_count > len(shape) else dual.dtype
    x = dual.new_empty((batch, *shape), dtype=dtype)
    _run_kernel(_SUBTRACT_ADJOINT, x, dual, minuend, None, None, 0.0)
    return x


def step_fourier(
    spectrum: Tensor,
    x: Tensor,
    data_dual: Tensor,
    y: Tensor,
    positions: Tensor,
    bins: Tensor,
    preconditioner: Tensor,
    data_relaxation: Tensor,
    relaxation: float,
) -> None:
    """Update the first three arguments in place, as `FourierStepParams` describes.

    `bins` must be the ascending indices of the measured bins, and `positions` their inverse.
    """
    _check_contiguous(spectrum=spectrum, x=x, data_dual=data_dual)
    (batch, *shape), real = x.shape, x.dtype.to_real()
    size, dtype = math.prod(shape), real.to_complex()
    tensors = {
        name: validate_kernel_input(tensor, name, expected_shape, expected_dtype, x.device)
        for name, tensor, expected_shape, expected_dtype in (
            ("spectrum", spectrum, x.shape, dtype),
            ("x", x, x.shape, dtype),
            ("data_dual", data_dual, (batch, y.shape[1]), dtype),
            ("y", y, (batch, y.shape[1]), dtype),
            ("positions", positions, (size,), torch.int64),
            ("preconditioner", preconditioner, x.shape, real),
            ("data_relaxation", data_relaxation, (batch, 1), real),
            ("bins", bins, (y.shape[1],), torch.int64),
        )
    }
    if x.numel():
        backend = get_backend(x)
        backend.typed[real].fourier_step(
            backend.get_launch_context(x),
            **get_addresses(tensors),
            batch=batch,
            size=size,
            measurement_count=y.shape[1],
            relaxation=relaxation,
            root_size=math.sqrt(size),
            inverse_size=1 / size,
        )


def _check_contiguous(**outputs: Tensor) -> None:
    for name, tensor in outputs.items():
        if make_contiguous(tensor) is not tensor:
            raise ValueError(f"{name} must be contiguous, to be updated in place")


def _run_kernel(
    mode: int,
    x: Tensor,
    dual: Tensor,
    minuend: Tensor | None,
    lam: Tensor | None,
    step: Tensor | None,
    relaxation: float,
) -> None:
    signal_shape, dtype, device = x.shape, x.dtype, x.device
    (batch, *shape), real = signal_shape, dtype.to_real()
    dual_shape = (batch, len(shape) * (1 + dtype.is_complex), *shape)
    tensors = (
        make_contiguous(x),
        validate_kernel_input(minuend, "minuend", signal_shape, dtype, device),
        validate_kernel_input(dual, "dual", dual_shape, real, device),
        validate_kernel_input(lam, "lam", (batch,), real, device),
        validate_kernel_input(step, "step", (batch,), real, device),
    )
    if batch and (size := math.prod(shape)):
        backend, addresses = get_backend(x), list(map(get_address, tensors))
        backend.typed[real].total_variation(
            backend.get_launch_context(x),
            x=addresses[0],
            minuend=addresses[1],
            dual=addresses[2],
            lam=addresses[3],
            step=addresses[4],
            mode=mode,
            batch=batch,
            size=size,
            shape=shape,
            is_complex=dtype.is_complex,
            relaxation=relaxation,
        )


def _check_kernel(device: str) -> float:
    x = torch.randn(2, 700)
    dual, one = torch.zeros(2, 1, 700, device=device), torch.ones(2, device=device)
    ascend_dual(dual, x.to(device), one, one, 1.0)
    zero = torch.zeros(2, 1)
    expected = x.diff().clamp(-1, 1).diff(prepend=zero, append=zero)
    return compute_error(subtract_adjoint(None, dual), expected)


register_check("total_variation", _check_kernel)
