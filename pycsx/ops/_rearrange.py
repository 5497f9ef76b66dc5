"""The rearranging layer and its inverse, the sub-pixel shuffle."""

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pycsx._core.arguments import ArrayT, as_tensor, match_array_type, validate_integer
from pycsx.ops import backend
from pycsx.ops.backend import get_backend, make_contiguous
from pycsx.ops.check import compare_with_reference, register_check
from pycsx.ops.library import Context, can_skip_dispatch, define_op


def rearrange(x: ArrayT, r: int | tuple[int, int]) -> ArrayT:
    """Deinterleave each signal into `r` channels: `out[..., c, i] = x[..., i * r + c]`.

    With a pair `(rh, rw)`, deinterleave both axes of each image, as `F.pixel_unshuffle` does.

    Args:
        x: Signals of shape `[..., N]`, or with a pair, images of shape `[..., C, H, W]`. Any dtype.
        r: The number of channels, a divisor of N, or a pair of divisors of H and W.

    Returns:
        An array of shape `[..., r, N / r]` or `[..., C * rh * rw, H / rh, W / rw]`.

    Raises:
        TypeError: If `x` is not an array or `r` is not an integer or a pair of integers.
        ValueError: If `r` is less than 1 or does not divide its axis.

    Examples:
        >>> import torch
        >>> rearrange(torch.arange(6), 2)
        tensor([[0, 2, 4],
                [1, 3, 5]])
    """
    if not is_dynamo_compiling() and (out := backend.cpu.try_rearrange(x, r)) is not None:
        return out  # type: ignore[no-any-return]
    signals = as_tensor(x, "x")
    if isinstance(r, (tuple, list)):
        return match_array_type(x, _move_pixels(signals, r, False))
    run = _run_rearrange if can_skip_dispatch(signals) else _rearrange_op
    return match_array_type(x, run(signals, r if type(r) is int else validate_integer(r, "r")))


def subpixel(h: ArrayT, r: tuple[int, int] | None = None) -> ArrayT:
    """Interleave channels into one signal or image. This is the inverse of `rearrange`.

    Args:
        h: Channels of shape `[..., r, M]`, or with a pair, `[..., C * rh * rw, H, W]`. Any dtype.
        r: None for signals, or the pair `(rh, rw)` for images, as in `F.pixel_shuffle`.

    Returns:
        Signals of shape `[..., r * M]`, or images of shape `[..., C, H * rh, W * rw]`.

    Raises:
        TypeError: If `h` is not an array, or `r` is not None or a pair of integers.
        ValueError: If `h` has too few axes, no channel, or channels that `rh * rw` does not divide.
    """
    if not is_dynamo_compiling() and (out := backend.cpu.try_subpixel(h, r)) is not None:
        return out  # type: ignore[no-any-return]
    channels = as_tensor(h, "h")
    if r is not None:
        return match_array_type(h, _move_pixels(channels, r, True))
    run = _run_subpixel if can_skip_dispatch(channels) else _subpixel_op
    return match_array_type(h, run(channels))


def rearrange_reference(x: Tensor, r: int | tuple[int, int]) -> Tensor:
    """Compute `rearrange` in plain torch."""
    if isinstance(r, (tuple, list)):
        *batch_shape, channels, height, width = x.shape
        size = height // r[0], width // r[1]
        x = x.reshape(*batch_shape, channels, size[0], r[0], size[1], r[1])
        return x.movedim((-3, -1), (-4, -3)).reshape(*batch_shape, channels * r[0] * r[1], *size)
    return x.reshape(*x.shape[:-1], x.shape[-1] // r, r).transpose(-1, -2).contiguous()


def subpixel_reference(h: Tensor, r: tuple[int, int] | None = None) -> Tensor:
    """Compute `subpixel` in plain torch."""
    if r is not None:
        *batch_shape, channels, height, width = h.shape
        shape = *batch_shape, channels // (r[0] * r[1])
        h = h.reshape(*shape, *r, height, width).movedim((-4, -3), (-3, -1))
        return h.reshape(*shape, height * r[0], width * r[1])
    return h.transpose(-1, -2).reshape(*h.shape[:-2], h.shape[-2] * h.shape[-1])


def _move_pixels(x: Tensor, r: object, is_inverse: bool) -> Tensor:
    """Compute `rearrange`, or `subpixel` if `is_inverse`, on images."""
    if not isinstance(r, (tuple, list)) or len(r) != 2:
        raise TypeError(f"r must be a pair of integers for images, got {r!r}")
    run = _run_images if can_skip_dispatch(x) else _images_op
    return run(x, validate_integer(r[0], "r[0]"), validate_integer(r[1], "r[1]"), is_inverse)


def _allocate_images(x: Tensor, row_factor: int, column_factor: int, is_inverse: bool) -> Tensor:
    r, count, shape = (row_factor, column_factor), row_factor * column_factor, tuple(x.shape)
    if min(r) < 1:
        raise ValueError(f"r must be at least 1, got {r}")
    if is_inverse:
        if x.dim() < 3 or shape[-3] % count:
            raise ValueError(
                f"h must have shape (..., C, H, W) with C a multiple of {count} for r={r}, "
                f"got {shape}"
            )
        return x.new_empty(*shape[:-3], shape[-3] // count, shape[-2] * r[0], shape[-1] * r[1])
    if x.dim() < 3 or shape[-2] % r[0] or shape[-1] % r[1]:
        raise ValueError(
            f"x must have shape (..., C, H, W) with H and W multiples of r={r}, got {shape}"
        )
    return x.new_empty(*shape[:-3], shape[-3] * count, shape[-2] // r[0], shape[-1] // r[1])


def _run_images_reference(
    x: Tensor, row_factor: int, column_factor: int, is_inverse: bool
) -> Tensor:
    r = row_factor, column_factor
    return subpixel_reference(x, r) if is_inverse else rearrange_reference(x, r)


def _run_images(x: Tensor, row_factor: int, column_factor: int, is_inverse: bool) -> Tensor:
    out = _allocate_images(x, row_factor, column_factor, is_inverse)
    if not out.numel():
        return out
    x = make_contiguous(x)
    images, channels = (out, x) if is_inverse else (x, out)
    height, width = channels.shape[-2:]
    if not backend.supports_cpu_kernels(x):  # torch's strided copy is one kernel launch
        images = images.view(-1, height, row_factor, width, column_factor).permute(0, 2, 4, 1, 3)
        channels = channels.view(images.shape)
        (images if is_inverse else channels).copy_(channels if is_inverse else images)
        return out
    backend.cpu.kernels.rearrange_images(
        backend.cpu.get_launch_context(x),
        images=images.data_ptr(),
        channels=channels.data_ptr(),
        batch=images.shape[:-2].numel(),
        height=height,
        width=width,
        row_factor=row_factor,
        column_factor=column_factor,
        element_bytes=x.element_size(),
        is_inverse=is_inverse,
    )
    return out


def _allocate_rearrange(x: Tensor, r: int) -> Tensor:
    if r < 1:
        raise ValueError(f"r must be at least 1, got {r}")
    if x.dim() < 1 or x.shape[-1] % r:
        raise ValueError(
            f"x must have shape (..., N) with N a multiple of r={r}, got {tuple(x.shape)}"
        )
    *batch_shape, length = x.shape
    return x.new_empty(*batch_shape, r, length // r)


def _allocate_subpixel(h: Tensor) -> Tensor:
    if h.dim() < 2 or h.shape[-2] < 1:
        raise ValueError(f"h must have shape (..., r, M) with r at least 1, got {tuple(h.shape)}")
    *batch_shape, r, length = h.shape
    return h.new_empty(*batch_shape, r * length)


def _launch_transpose(x: Tensor, out: Tensor, rows: int, columns: int) -> Tensor:
    if count := out.numel():
        x, native = make_contiguous(x), get_backend(x)
        native.kernels.rearrange(
            native.get_launch_context(x),
            x=x.data_ptr(),
            out=out.data_ptr(),
            batch=count // (rows * columns),
            rows=rows,
            columns=columns,
            element_bytes=x.element_size(),
        )
    return out


def _run_rearrange(x: Tensor, r: int) -> Tensor:
    return _launch_transpose(x, _allocate_rearrange(x, r), x.shape[-1] // r, r)


def _run_subpixel(h: Tensor) -> Tensor:
    return _launch_transpose(h, _allocate_subpixel(h), h.shape[-2], h.shape[-1])


def _save_channel_count(ctx: Context, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.r = inputs[0].shape[-2]


def _save_factors(ctx: Context, inputs: tuple[Tensor, int, int, bool], output: Tensor) -> None:
    ctx.inverse_options = inputs[1], inputs[2], not inputs[3]


_rearrange_op = define_op(
    "rearrange(Tensor x, SymInt r) -> Tensor",
    _run_rearrange,
    _allocate_rearrange,
    rearrange_reference,
    backward=lambda ctx, grad: (_subpixel_op(grad), None),
)
_subpixel_op: Callable[[Tensor], Tensor] = define_op(
    "subpixel(Tensor h) -> Tensor",
    _run_subpixel,
    _allocate_subpixel,
    subpixel_reference,
    backward=lambda ctx, grad: _rearrange_op(grad, ctx.r),
    setup_context=_save_channel_count,
)
_images_op: Callable[[Tensor, int, int, bool], Tensor] = define_op(
    "rearrange_images(Tensor x, int row_factor, int column_factor, bool is_inverse) -> Tensor",
    _run_images,
    _allocate_images,
    _run_images_reference,
    backward=lambda ctx, grad: (_images_op(grad, *ctx.inverse_options), None, None, None),
    setup_context=_save_factors,
)
register_check(
    "rearrange", lambda device: compare_with_reference(rearrange, rearrange_reference, device, 8)
)
register_check(
    "subpixel", lambda device: compare_with_reference(subpixel, subpixel_reference, device)
)
