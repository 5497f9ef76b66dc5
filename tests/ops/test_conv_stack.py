import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pycsx import ops
from pycsx.ops import backend, fused_stack
from tests.helpers import compute_error, compute_row_errors, make_random_layers

METHODS = ("auto", "direct", "spectral")


def compute_outputs(function, x, weights, biases, slopes, grad, device, dtype, **options):
    """Return the output, the gradient of x, and the gradients of the parameters."""

    def make_leaf(tensor):
        return None if tensor is None else tensor.detach().to(device, dtype).requires_grad_()

    x, weights, biases = make_leaf(x), list(map(make_leaf, weights)), list(map(make_leaf, biases))
    out = function(x, weights, biases, slopes, **options)
    leaves = [x, *weights, *[bias for bias in biases if bias is not None]]
    grad_x, *grads = torch.autograd.grad(out, leaves, grad.to(out))
    return out, grad_x, torch.cat([part.flatten() for part in grads])[None]


def check(x, weights, biases, slopes, device, method):
    """Assert an error per signal of at most 1e-5, or 4 times that of float32 torch."""
    grad = torch.randn(len(x), len(weights[-1]), x.shape[-1])
    problem = x, weights, biases, slopes, grad
    actual = compute_outputs(ops.conv_stack, *problem, device, x.dtype, method=method)
    exact = compute_outputs(ops.reference.conv_stack, *problem, "cpu", torch.float64)
    same_precision = compute_outputs(ops.reference.conv_stack, *problem, "cpu", x.dtype)
    tolerance = 1e-5 if x.dtype == torch.float32 else 1e-12
    for name, native_value, expected, torch_value in zip(
        ("out", "x", "weights"), actual, exact, same_precision, strict=True
    ):
        assert native_value.shape == expected.shape
        errors = compute_row_errors(native_value, expected)
        assert (
            errors <= (4 * compute_row_errors(torch_value, expected)).clamp_min(tolerance)
        ).all(), (
            name,
            errors.max(),
        )


SHAPES = {
    "deepcodec": (19, 64, (8, 8, 4, 1, 4, 8, 8), 49),
    "deepinverse": (1, 200, (1, 32, 16, 1), 125),
    "one sample": (2, 1, (2, 3), 5),
    "filter longer than the signal": (17, 9, (1, 2, 1), 40),
    "even filters": (3, 15, (3, 5, 2), (4, 2)),
    "pointwise": (2, 33, (7, 13), 1),
    "long": (1, 9000, (2, 3, 1), (31, 8)),
    "deeper than one launch": (2, 20, (2,) * 19, 3),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_gradients_match_float64_torch(device, shape, dtype, method):
    batch, length, channels, taps = SHAPES[shape]
    weights, biases = make_random_layers(channels, taps, dtype=dtype)
    slopes = [(0.1, 0.0, 1.0)[layer % 3] for layer in range(len(weights))]
    check(
        torch.randn(batch, channels[0], length, dtype=dtype),
        weights,
        biases,
        slopes,
        device,
        method,
    )


@given(data=st.data())
def test_any_stack_matches_torch(device, data):
    depth = data.draw(st.integers(1, 3))

    def draw_list(strategy, count=depth):
        return data.draw(st.lists(strategy, min_size=count, max_size=count))

    channels, taps = draw_list(st.integers(1, 10), depth + 1), draw_list(st.integers(1, 70))
    length = data.draw(st.integers(1, 700))
    batch = data.draw(st.integers(1, max(2, min(35, 1000 // length))))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    weights, biases = make_random_layers(channels, taps, data.draw(st.booleans()), torch.float64)
    x = torch.randn(batch, channels[0], length, dtype=torch.float64)
    slopes = draw_list(st.sampled_from([0.0, 0.01, 1.0, 2.0]))
    check(x, weights, biases, slopes, device, data.draw(st.sampled_from(METHODS)))


@pytest.mark.parametrize("length", range(1023, 1028))
def test_lengths_around_a_power_of_two(device, length):
    check(torch.randn(2, 2, length), *make_random_layers((2, 3, 2), 4), [0.1, 1.0], device, "auto")


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "length"), [(1, 50), (3, 333), (9, 41)])
def test_few_signals_through_many_long_filters(monkeypatch, batch, length, dtype, thread_count):
    """These take the layout with one channel per lane."""
    plans, make_plan = [], fused_stack._make_plan
    monkeypatch.setattr(
        fused_stack, "_make_plan", lambda *a: plans.append(make_plan(*a)) or plans[-1]
    )
    monkeypatch.setattr(backend.cpu, "get_launch_context", lambda _: (thread_count, 0, 0))
    weights, biases = make_random_layers((43, 47, 45), (121, 40), dtype=dtype)
    x, layers = torch.randn(batch, 43, length, dtype=dtype), (weights, [None, biases[1]], [0.1, 1])
    x[1:2, 0, 0] = torch.nan
    x[2:3, :, 9:] = 0
    out, expected = ops.conv_stack(x, *layers), ops.reference.conv_stack(x, *layers)
    assert plans[-1].native.has_channel_lanes or backend.cpu.name != "avx2"
    tolerance = 2e-6 if dtype is torch.float32 else 1e-13
    is_finite = torch.arange(batch) != 1
    assert compute_row_errors(out, expected)[is_finite].max() < tolerance
    assert out[1:2, :, 0].isnan().all()
    assert not ops.conv_stack(x, weights[:1], [None], [0.1])[2:3, :, 70:].any()


def make_spikes(batch, length):
    return torch.randn(batch, 1, length) * (torch.rand(batch, 1, length) < 2 / length)


HARD_SIGNALS = {
    "spikes": make_spikes,
    "zero padding": lambda batch, n: F.pad(torch.randn(batch, 1, n // 4), (0, n - n // 4)),
    "large offset": lambda batch, n: 1000 + torch.randn(batch, 1, n),
    "zeros": lambda batch, n: torch.zeros(batch, 1, n),
}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(16, 256), (1, 3000)])
@pytest.mark.parametrize("kind", HARD_SIGNALS)
def test_spectral_rounding_does_not_flip_relus(device, kind, batch, length, biased):
    weights, biases = make_random_layers((1, 4, 3, 1), 25, biased)
    check(HARD_SIGNALS[kind](batch, length), weights, biases, [0.0, 0.0, 1.0], device, "spectral")


@pytest.mark.parametrize("method", METHODS)
def test_batch_elements_are_independent(device, method):
    weights, biases = make_random_layers((2, 4, 2), 21)
    x, grad = torch.randn(2, 18, 2, 60)
    x[1], x[3, 0, 7], x[4, 1, 0] = 1e6 * x[1], torch.nan, torch.inf
    problem = x, weights, biases, [0.1, 1.0], grad
    actual = compute_outputs(ops.conv_stack, *problem, device, torch.float32, method=method)
    expected = compute_outputs(ops.reference.conv_stack, *problem, "cpu", torch.float64)
    finite_rows = [row for row in range(len(x)) if row not in (3, 4)]
    assert compute_row_errors(actual[0], expected[0])[finite_rows].max() < 1e-5
    assert compute_row_errors(actual[1], expected[1])[finite_rows].max() < 1e-5
    assert actual[0][3].cpu()[expected[0][3].isnan()].isnan().all()


def test_nan_stays_near_its_index_in_a_long_signal(device):
    weights, biases = make_random_layers((1, 1), 31)
    x = torch.randn(1, 1, 20_000)
    x[0, 0, 10_000] = torch.nan
    layers = [weights[0].to(device)], [biases[0].to(device)], [1.0]
    nan_indices = {
        method: ops.conv_stack(x.to(device), *layers, method).isnan().nonzero()[:, 2]
        for method in ("direct", "spectral")
    }
    assert nan_indices["direct"].tolist() == list(range(10_000 - 15, 10_000 + 16))
    assert (nan_indices["spectral"] - 10_000).abs().max() < 20 * 31


@pytest.mark.parametrize("method", ["direct", "spectral"])
@pytest.mark.parametrize(("batch", "length"), [(40, 50), (2, 4000)])
def test_repeats_bit_for_bit(device, batch, length, method):
    x, grad = torch.randn(2, batch, 2, length)
    problem = x, *make_random_layers((2, 5, 2), 15), [0.0, 1.0], grad, device, torch.float32
    first = compute_outputs(ops.conv_stack, *problem, method=method)
    for _ in range(2):
        compute_outputs(
            ops.conv_stack, x * torch.nan, *problem[1:], method=method
        )  # NaN in the workspace
        assert all(
            map(
                torch.equal,
                first,
                compute_outputs(ops.conv_stack, *problem, method=method),
                strict=True,
            )
        )


@pytest.mark.parametrize("method", ["direct", "spectral"])
def test_gradcheck(device, method):
    weights, biases = make_random_layers((2, 2, 1), (4, 3), dtype=torch.float64)
    inputs = [torch.randn(1, 2, 7, dtype=torch.float64), *weights, *biases]
    assert torch.autograd.gradcheck(
        lambda x, *p: ops.conv_stack(x, p[:2], p[2:], [0.2, 1.0], method),
        [tensor.to(device).requires_grad_() for tensor in inputs],
        fast_mode=True,
    )


@pytest.mark.parametrize("index", [0, 1])
def test_gradient_of_one_input_only(device, index):
    weights, biases = make_random_layers((2, 3, 2), 9)
    inputs = [tensor.to(device) for tensor in (torch.randn(3, 2, 40), *weights, *biases)]
    leaf = inputs[index].requires_grad_()
    actual, expected = (
        torch.autograd.grad(function(inputs[0], inputs[1:3], inputs[3:], [0.1, 1.0]).sum(), leaf)[0]
        for function in (ops.conv_stack, ops.reference.conv_stack)
    )
    assert compute_error(actual, expected) < 1e-5


@pytest.mark.parametrize("shape", [(0, 2, 5), (3, 2, 0)])
def test_empty_input(device, shape):
    weight = torch.randn(4, 2, 3, device=device, requires_grad=True)
    out = ops.conv_stack(torch.empty(shape, device=device), [weight], [None], [0.0])
    out.sum().backward()
    assert out.shape == (shape[0], 4, shape[2])
    assert not weight.grad.any()


def test_strided_and_read_only_inputs():
    (weight,), (bias,) = make_random_layers((3, 2), 5)
    x = torch.randn(40, 3, 4).permute(2, 1, 0)[..., ::2]
    expected = ops.reference.conv_stack(x, [weight], [bias], [0.1])
    strided = weight.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    assert compute_error(ops.conv_stack(x, [strided], [bias], [0.1]), expected) < 1e-6
    read_only = x.numpy()[::-1].copy()[::-1]
    read_only.flags.writeable = False
    actual = ops.conv_stack(read_only, [weight.numpy()], [bias.numpy()], [0.1])
    assert isinstance(actual, np.ndarray)
    assert compute_error(torch.from_numpy(actual), expected) < 1e-6


def test_edits_through_data_take_effect():
    (weight,), _ = make_random_layers((1, 1), 49)
    x = torch.randn(32, 1, 64)
    before = ops.conv_stack(x, [weight], [None], [1.0], "spectral")
    weight.data *= 2
    assert torch.equal(ops.conv_stack(x, [weight], [None], [1.0], "spectral"), 2 * before)


def test_many_short_signals():
    check(torch.randn(70_000, 1, 8), *make_random_layers((1, 1), 3), [1.0], "cpu", "auto")


X, W, B = torch.zeros(2, 3, 10), torch.zeros(4, 3, 5), torch.zeros(4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (X[0], [W], [B], [0]),
            r"x must have shape \(batch, channels, length\) or .*, got \(3, 10\)",
        ),
        (
            (X, [W, W], [B, B], [0, 0]),
            r"weights\[1\] must have shape \(out_channels, 4, taps\).*\(4, 3, 5\)",
        ),
        ((X, [W[..., :0]], [B], [0]), r"no size 0, got \(4, 3, 0\)"),
        ((X, [W], [B[:3]], [0]), r"biases\[0\] must have shape \(4,\).*got \(3,\)"),
        ((X, [W], [B[:0]], [0]), r"biases\[0\] must have shape \(4,\).*got \(0,\)"),
        ((X, [None], [B], [0]), r"weights\[0\] must"),
        ((X, [W], [B], [0, 0]), "got 1, 1 and 2"),
        ((X, [], [], []), "one or more layers"),
        ((X, [W], None, [0]), "must be lists, got list, NoneType, list"),
        ((X, [W.double()], [B], [0]), r"weights\[0\] must have the dtype of x.*float64"),
        ((X.int(), [W.int()], [None], [0]), "x must be float32 or float64, got torch.int32"),
        (
            (X, [W.to("meta")], [B], [0]),
            r"weights\[0\] must be on the device of x \(cpu\), got meta",
        ),
        ((X, [W], [B], [-1]), "slopes must be finite and not negative"),
        ((X, [W], [B], [0], "fft"), "method must be one of auto, direct, spectral, got 'fft'"),
        (([1.0], [W], [B], [0]), "x must be a tensor or a NumPy array, got list"),
    ],
)
def test_error_names_the_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.conv_stack(*arguments)
