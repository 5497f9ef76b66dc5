"""`torch.ops.pycsx.*` computes every valid call, and raises on every invalid one.

`make sanitize` shows that none of these calls touches memory outside its tensors.
"""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pycsx.ops import reference
from pycsx.ops.library import upcast_half

MORE_EXAMPLES = settings(max_examples=4 * settings().max_examples)
ARGUMENT_ERRORS = (ValueError, TypeError)
FLOATS = [torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*FLOATS * 3, *COMPLEX, torch.half, torch.int16, torch.bool]
SIZES = st.sampled_from([0, 1, 2, 3, 4, 8, 15, 16, 17, 64, 67])


def draw_rare_event(draw):
    return draw(st.integers(0, 19)) == 19


def draw_tensor(draw, device, shape, dtype):
    """Draw a tensor in any memory layout and, rarely, with another shape or dtype."""
    if draw_rare_event(draw):
        shape = draw(st.lists(SIZES, max_size=3))
    dtype = draw(st.sampled_from(DTYPES)) if draw_rare_event(draw) else dtype
    layout = draw(st.sampled_from(["plain", "offset", "strided", "reversed", "expanded"]))

    def make_values(*sizes):
        source = torch.complex64 if dtype.is_complex else torch.float32
        return (2 * torch.randn(sizes, dtype=source)).to(device, dtype)

    return {
        "plain": lambda: make_values(*shape),
        "offset": lambda: make_values(torch.Size(shape).numel() + 1)[1:].view(shape),
        "strided": lambda: make_values(*shape, 2)[..., 1].conj(),
        "reversed": lambda: make_values(*shape[::-1]).permute(tuple(range(len(shape)))[::-1]),
        "expanded": lambda: make_values().expand(shape),
    }[layout]()


def to_double(value):
    if isinstance(value, list):
        return [to_double(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu().to(torch.promote_types(value.dtype, torch.float64))


def assert_correct_or_rejected(is_valid, name, *arguments, **options):
    op = getattr(torch.ops.pycsx, name)
    if not is_valid:
        with pytest.raises(ARGUMENT_ERRORS):
            op(*arguments, **options)
    elif (actual := op(*arguments, **options)).numel():
        expected = getattr(reference, name)(*map(to_double, arguments))
        tolerance = max(1e-4, torch.finfo(actual.dtype).eps) if actual.is_floating_point() else 1e-4
        torch.testing.assert_close(
            to_double(actual), expected, rtol=0, atol=tolerance * (1 + expected.abs().max())
        )


def matches_shapes(dtype, *pairs):
    """Return whether each (tensor or None, shape) pair has this dtype and that shape."""
    return all(
        tensor is None or (tensor.dtype, tensor.shape) == (dtype, tuple(shape))
        for tensor, shape in pairs
    )


def is_valid_stack(x, weights, biases):
    if x.dim() != 3 or x.dtype not in FLOATS:
        return False
    channel_count = x.shape[1]
    for weight, bias in zip(weights, biases, strict=True):
        if weight.dim() != 3 or not weight.numel():
            return False
        shape = len(weight), channel_count, weight.shape[2]
        if not matches_shapes(x.dtype, (weight, shape), (bias, shape[:1])):
            return False
        channel_count = len(weight)
    return True


@MORE_EXAMPLES
@given(st.data(), st.lists(SIZES, max_size=3), st.sampled_from(DTYPES), st.integers(-1, 4))
def test_ops_on_one_tensor(device, data, shape, dtype, number):
    x = draw_tensor(data.draw, device, shape, dtype)
    length, is_float = x.shape[-1] if x.dim() else -1, x.dtype in FLOATS + COMPLEX
    is_valid = length >= 0 and number > 0 and length % number == 0
    assert_correct_or_rejected(is_valid, "rearrange", x, number)
    assert_correct_or_rejected(x.dim() > 1 and x.shape[-2] > 0, "subpixel", x)
    assert_correct_or_rejected(is_float and length > 0 and length.bit_count() == 1, "hadamard", x)

    axes = data.draw(st.integers(0, 3))
    is_valid = is_float and 0 < axes <= min(2, x.dim()) and 1 <= 2**number <= min(x.shape[-axes:])
    assert_correct_or_rejected(is_valid, "wavelet", x, "db3", number, axes, number % 2 == 0)

    t_shape = [data.draw(st.sampled_from([1, size])) for size in shape[max(number, 0) :]]
    t = draw_tensor(data.draw, device, t_shape, dtype.to_real())
    t = t if t.dtype is torch.bool else t.abs()
    sizes = zip(x.shape[::-1], t.shape[::-1], strict=False)
    broadcasts = all(1 in pair or pair[0] == pair[1] for pair in sizes)
    is_valid = is_float and t.dtype == x.dtype.to_real() and broadcasts
    assert_correct_or_rejected(is_valid, "soft_threshold", x, t)


@MORE_EXAMPLES
@given(
    st.data(), st.lists(st.integers(0, 5), min_size=2, max_size=3), SIZES, st.sampled_from(FLOATS)
)
def test_stacks(device, data, channels, length, dtype):
    draw, depth = data.draw, len(channels) - 1
    taps = [draw(st.sampled_from([1, 2, 5, 40])) for _ in range(depth)]
    x = draw_tensor(draw, device, [draw(st.integers(0, 3)), channels[0], length], dtype)
    weights = [
        draw_tensor(draw, device, [*channels[k : k + 2][::-1], taps[k]], dtype)
        for k in range(depth)
    ]
    biases = [draw_tensor(draw, device, [outs], dtype) for outs in channels[1:]]
    method = draw(st.sampled_from(["auto", "direct", "spectral"]))
    # `conv_stack` converts each half-precision tensor to float32.
    is_valid = is_valid_stack(upcast_half(x), map(upcast_half, weights), map(upcast_half, biases))
    assert_correct_or_rejected(
        is_valid, "conv_stack", x, weights, biases, [0.5] * depth, method=method
    )

    # The fused op also accepts packed parameters, so `is_valid` is only a sufficient condition.
    folds = [draw(st.integers(-1, 3)) if draw_rare_event(draw) else 1 for _ in range(2)]
    units = [draw_tensor(draw, device, [count, 2], dtype) for count in (channels[0], channels[-1])]
    arguments = x, weights, *units, channels, taps, [False] * depth, [0.5] * depth, *folds, method
    shapes = zip(channels[1:], channels, taps, strict=False)
    is_valid = is_valid_stack(x, weights, biases) and folds == [1, 1] and x.shape[1] == channels[0]
    is_valid = is_valid and matches_shapes(
        x.dtype,
        *zip(weights, shapes, strict=True),
        (units[0], [channels[0], 2]),
        (units[1], [channels[-1], 2]),
    )
    with contextlib.suppress(*() if is_valid else ARGUMENT_ERRORS):
        out = torch.ops.pycsx.fused_stack(*arguments)
        grad = draw_tensor(draw, device, list(out.shape), dtype)
        if not matches_shapes(out.dtype, (grad, out.shape)):
            with pytest.raises(ARGUMENT_ERRORS, match="grad must have"):
                torch.ops.pycsx.fused_stack_backward(grad, True, True, *arguments)
            return
        grads = torch.ops.pycsx.fused_stack_backward(grad, True, True, *arguments)
        assert [part.shape for part in grads] == [part.shape for part in (x, *weights)]


@MORE_EXAMPLES
@given(st.data(), st.integers(0, 2), SIZES, SIZES, st.sampled_from(FLOATS), st.booleans())
def test_lasso_on_arguments_that_contradict_each_other(device, data, batch, m, n, dtype, positive):
    def draw_argument(shape, dtype, optional=True):
        if optional and data.draw(st.booleans()):
            return None
        values = draw_tensor(data.draw, device, shape, dtype)
        if draw_rare_event(data.draw) and values.is_floating_point():
            values = values.where(values < 1, data.draw(st.sampled_from([torch.nan, torch.inf, 0])))
        return values

    y, lam, columns = (
        draw_argument(shape, dtype, False) for shape in ([batch, m], [batch], [n, m])
    )
    norms, gram, correlations = (
        draw_argument(shape, torch.float64) for shape in ([n], [n, n], [batch, n])
    )
    weights, start = draw_argument([n], dtype), draw_argument([batch, n], dtype)
    arguments = y, lam, columns, norms, gram, correlations, weights, start, positive, 1e-4, 20
    is_valid = y.dim() == columns.dim() == 2 and y.dtype in FLOATS and columns.numel() > 0
    if is_valid:
        batch, (n, m) = len(y), columns.shape
        is_valid = (
            matches_shapes(y.dtype, (y, [batch, m]), (columns, [n, m]), (start, [batch, n]))
            and any(
                matches_shapes(y.dtype, (lam, shape))
                for shape in ([batch], [*lam.shape[:1], batch])
            )
            and matches_shapes(
                torch.float64, (norms, [n]), (gram, [n, n]), (correlations, [batch, n])
            )
            and any(matches_shapes(y.dtype, (weights, shape)) for shape in ([n], [batch, n]))
        )
    if is_valid:
        x, gap, iterations = torch.ops.pycsx.dense_lasso(*arguments)
        assert (x.shape, gap.shape) == ((*lam.shape, n), lam.shape)
        assert (iterations <= 20).all()
    else:
        with pytest.raises(ARGUMENT_ERRORS):
            torch.ops.pycsx.dense_lasso(*arguments)
