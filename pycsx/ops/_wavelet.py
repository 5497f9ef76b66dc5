"""The orthogonal wavelet transform."""

import functools

import torch
from torch import Tensor

from pycsx._core.arguments import ArrayT, as_tensor, match_array_type, validate_integer
from pycsx.ops._rearrange import subpixel_reference
from pycsx.ops.backend import get_backend
from pycsx.ops.check import compare_with_reference, register_check
from pycsx.ops.library import Context, can_skip_dispatch, define_op, restore_half, upcast_half
from pycsx.ops.real_transforms import allocate_transform

_MAX_LEVELS = 29


def wavelet(x: ArrayT, name: str, levels: int, axes: int = 1, inverse: bool = False) -> ArrayT:
    """Compute an orthogonal PyWavelets transform in periodization mode.

    At a level whose input has an odd length, the last sample is left unchanged.

    Args:
        x: Real or complex signals of shape `[..., N]` or `[..., H, W]`, in any floating-point
            precision.
        name: The wavelet: "haar", "dbN", "symN" or "coifN".
        levels: The number of decomposition levels.
        axes: The number of trailing axes to transform, 1 or 2.
        inverse: Whether to compute signals from coefficients.

    Returns:
        An array with the shape and dtype of `x`. Coefficients are laid out as by
        `pywt.coeffs_to_array`.

    Raises:
        TypeError: If `x` has another dtype.
        ValueError: If `name` is unknown, or a transformed axis is shorter than `2**levels`.

    Examples:
        >>> wavelet(torch.tensor([3.0, 3.0, 3.0, 3.0]), "haar", levels=2).round()
        tensor([6., 0., 0., 0.])
    """
    values = as_tensor(x, "x")
    run = _run_kernel if can_skip_dispatch(values) else _wavelet_op
    out = run(upcast_half(values), name, validate_integer(levels, "levels", 0), axes, inverse)
    return match_array_type(x, restore_half(out, values))


def wavelet_reference(
    x: Tensor, name: str, levels: int, axes: int = 1, inverse: bool = False
) -> Tensor:
    """Compute `wavelet` in plain torch."""
    lowpass, x = get_lowpass_filter(name), x.clone()
    for level in reversed(range(levels)) if inverse else range(levels):
        corner = x
        for axis in range(-axes, 0):
            corner = corner.narrow(axis, 0, x.shape[axis] // 2 ** (level + 1) * 2)
        for axis in range(-axes, 0):
            lines = _transform_one_level(corner.transpose(axis, -1), lowpass, inverse)
            corner.copy_(lines.transpose(axis, -1))
    return x


@functools.cache
def get_lowpass_filter(name: str) -> list[float]:
    """Return the decomposition low-pass filter of an orthogonal wavelet."""
    import pywt  # slow to import

    # The discrete Meyer filter is only approximately orthogonal.
    is_known = name in pywt.wavelist(kind="discrete") and name != "dmey"
    if not is_known or not pywt.Wavelet(name).orthogonal:
        raise ValueError(f"the wavelet must be haar, dbN, symN or coifN, got {name!r}")
    return list(pywt.Wavelet(name).dec_lo)


def _transform_one_level(x: Tensor, lowpass: list[float], inverse: bool) -> Tensor:
    """Transform the last axis, of even length, by circular convolution."""
    half = x.shape[-1] // 2
    # The even and odd samples, or the approximation and detail coefficients.
    inputs = (x[..., :half], x[..., half:]) if inverse else (x[..., ::2], x[..., 1::2])
    outputs = [torch.zeros_like(inputs[0])] * 2
    for tap, low in enumerate(lowpass):
        shift, phase = divmod(len(lowpass) // 2 - tap, 2)
        high = (-1) ** (tap + 1) * lowpass[-1 - tap]
        if inverse:
            outputs[phase] = outputs[phase] + (low * inputs[0] + high * inputs[1]).roll(shift, -1)
        else:
            samples = inputs[phase].roll(-shift, -1)
            outputs = [outputs[0] + low * samples, outputs[1] + high * samples]
    return subpixel_reference(torch.stack(outputs, -2)) if inverse else torch.cat(outputs, -1)


def _allocate_output(x: Tensor, name: str, levels: int, axes: int, inverse: bool) -> Tensor:
    if axes not in (1, 2):
        raise ValueError(f"axes must be 1 or 2, got {axes}")
    out, shape = allocate_transform(x, axes), tuple(x.shape[-axes:])
    if not 0 <= levels <= _MAX_LEVELS:
        raise ValueError(f"levels must be from 0 to {_MAX_LEVELS}, got {levels}")
    if not all(2**levels <= length <= 2**_MAX_LEVELS for length in shape):
        raise ValueError(
            f"each transformed axis of x must have a length from 2^{levels} to 2^{_MAX_LEVELS} "
            f"for levels={levels}, got {shape}"
        )
    return out


def _run_kernel(x: Tensor, name: str, levels: int, axes: int, inverse: bool) -> Tensor:
    out, taps = _allocate_output(x, name, levels, axes, inverse), get_lowpass_filter(name)
    if not out.numel():
        return out
    x, scratch, backend = out.copy_(x), torch.empty_like(out), get_backend(x)
    rows, columns = x.shape[-2] if axes == 2 else 1, x.shape[-1]
    backend.typed[x.dtype].wavelet(
        backend.get_launch_context(x),
        x=x.data_ptr(),
        scratch=scratch.data_ptr(),
        batch=x.numel() // (rows * columns),
        rows=rows,
        columns=columns,
        part_count=1 + x.is_complex(),
        is_2d=axes == 2,
        levels=levels,
        inverse=inverse,
        filters=taps,
    )
    return x


def _save_options(ctx: Context, inputs: tuple[Tensor, str, int, int, bool], output: Tensor) -> None:
    _, ctx.wavelet, ctx.levels, ctx.axes, ctx.inverse = inputs


def _compute_gradients(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = _wavelet_op(grad, ctx.wavelet, ctx.levels, ctx.axes, not ctx.inverse)
    return grad_x, None, None, None, None


_wavelet_op = define_op(
    "wavelet(Tensor x, str name, int levels, int axes, bool inverse) -> Tensor",
    _run_kernel,
    _allocate_output,
    wavelet_reference,
    backward=_compute_gradients,
    setup_context=_save_options,
)
register_check(
    "wavelet",
    lambda device: compare_with_reference(wavelet, wavelet_reference, device, "db4", 2, 2),
)
