"""Padding, stride, dilation and two axes in `conv_stack`, and half precision in all ops."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pycsx import ops
from pycsx.ops import backend, conv_layers, convolve
from pycsx.ops.conv_selection import select_chain
from pycsx.ops.geometry import make_geometry
from tests.helpers import compute_error, make_random_layers
from tests.ops.samples import SAMPLES


def run_torch_layer(x, weight, bias, slope, padding, stride, dilation):
    x = F.pad(x, [side for pair in padding[::-1] for side in pair])
    out = (F.conv1d if x.dim() == 3 else F.conv2d)(x, weight, bias, stride, 0, dilation)
    return out.tanh() if slope == "tanh" else F.leaky_relu(out, slope)


def compute_outputs(function, tensors, device, dtype):
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in tensors]
    out = function(*leaves)
    # This gradient is zero at the kink, so a sign changed by rounding has no effect.
    return out, *torch.autograd.grad(out, leaves, out.detach())


def check_layer(device, shape, weight_shape, slope, method="spectral", **options):
    weight = torch.randn(weight_shape)
    tensors = torch.randn(shape), weight / weight[0].numel() ** 0.5, torch.rand(len(weight)) + 0.1
    actual = compute_outputs(
        lambda x, w, b: ops.conv_stack(x, [w], [b], [slope], method, **options),
        tensors,
        device,
        torch.float32,
    )
    expected = compute_outputs(
        lambda *layer: run_torch_layer(*layer, slope, **options), tensors, "cpu", torch.float64
    )
    for value, exact in zip(actual, expected, strict=True):
        assert value.shape == exact.shape
        assert (value.cpu() - exact).norm() <= 5e-6 * max(exact.norm(), 1)


@st.composite
def draw_axis(draw, max_taps, max_extra_length):
    taps = draw(st.sampled_from([3, 2, 1]) | st.integers(1, max_taps))
    stride, dilation = draw(
        st.sampled_from([(1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (1, 3), (1, 4), (1, 8), (2, 2)])
    )
    extent = (taps - 1) * dilation
    padding = tuple(draw(st.integers(0, extent)) for _ in range(2))
    length = max(1, extent + 1 - sum(padding)) + draw(st.integers(0, max_extra_length))
    return length, taps, padding, stride, dilation


@pytest.mark.parametrize("axis_count", [1, 2])
@given(
    data=st.data(),
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 19), st.integers(1, 19)),
    slope=st.sampled_from([0.0, 0.1, 1.0, "tanh"]),
)
def test_any_geometry_matches_float64_torch(device, axis_count, data, sizes, slope):
    axis = draw_axis(16, 200) if axis_count == 1 else draw_axis(7, 25)
    size, taps, padding, stride, dilation = zip(
        *(data.draw(axis) for _ in range(axis_count)), strict=True
    )
    batch, in_channels, out_channels = sizes
    shapes = (batch, in_channels, *size), (out_channels, in_channels, *taps)
    check_layer(device, *shapes, slope, padding=padding, stride=stride, dilation=dilation)


# The shapes of x and of the weight, the stride, and the expected kernel.
LAYERS = {
    "chain": ((3, 33, 21, 30), (34, 33, 3, 3), 1, "chain"),
    "Winograd 2-D": ((4, 17, 44, 60), (34, 17, 5, 5), 2, "Winograd"),
    "Winograd, strided": ((6, 40, 400), (70, 40, 16), 4, "Winograd"),
    "FFT 2-D": ((9, 6, 40, 33), (5, 6, 9, 9), 1, "FFT"),
    "FFT, one tile per image": ((40, 3, 16, 16), (4, 3, 9, 9), 1, "FFT"),
    "FFT, wide": ((8, 150, 90), (130, 150, 16), 1, "FFT"),
}


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_each_transform_and_thread_count(monkeypatch, name, thread_count):
    shape, weight_shape, stride, expected_kernel = LAYERS[name]
    monkeypatch.setattr(backend, "get_thread_count", lambda: thread_count)
    padding = ((weight_shape[-1] // 2,) * 2,) * (len(shape) - 2)
    geometry = make_geometry(weight_shape[2:], padding, stride)
    plan = convolve.make_plan(backend.cpu, thread_count, shape, weight_shape, geometry, None)
    kernel = "chain" if plan.is_chain else "FFT" if plan.native.is_fft else "Winograd"
    assert kernel == expected_kernel or backend.cpu.name != "avx2"  # it depends on the lanes
    check_layer("cpu", shape, weight_shape, 0.1, padding=padding, stride=stride, dilation=1)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (3, 1), (1, 3), (2, 3)])
def test_long_filters(device, stride, dilation):
    options = {"padding": ((170 * dilation, 5),), "stride": stride, "dilation": dilation}
    check_layer(device, (2, 2, 101), (3, 2, 170), 0.1, "auto", **options)


@pytest.mark.parametrize("padding", ["same", "causal"])
@pytest.mark.parametrize("taps", [(3, 3, 3, 3), (2, 4, 3, 5)])
def test_chain_matches_float64_torch(device, taps, padding):
    if device.type != "cpu" or not backend.cpu.has_cpu_kernels:
        pytest.skip("the chain is a CPU kernel")
    weights, biases = make_random_layers((3, 50, 47, 41, 5), taps)
    biases, slopes = [None, None, *biases[2:]], [0.0, 0.1, 0.0, 1.0]
    x = torch.randn(7, 3, 1001)
    x[:, :, 300:340] = 0
    out = ops.conv_stack(x, weights, biases, slopes, padding=padding)
    assert select_chain(x, tuple(weight.shape for weight in weights))[0] > 1
    doubles = [[t if t is None else t.double() for t in group] for group in (weights, biases)]
    assert (
        compute_error(out, ops.reference.conv_stack(x.double(), *doubles, slopes, padding=padding))
        < 2e-6
    )
    assert not ops.conv_stack(x, weights, [None] * 4, slopes, padding=padding)[..., 312:328].any()


def test_batch_is_split_when_hidden_layers_are_large(monkeypatch):
    monkeypatch.setattr(conv_layers, "select_chain", lambda *_: (0, None))
    monkeypatch.setattr(conv_layers, "_MAX_HIDDEN_BYTES", 2 * 4 * 16 * 30 * 30)
    sizes, run = [], conv_layers.convolve
    monkeypatch.setattr(conv_layers, "convolve", lambda x, *a: sizes.append(len(x)) or run(x, *a))
    x, weights = torch.randn(5, 1, 30, 30), [torch.randn(16, 1, 3, 3), torch.randn(1, 16, 3, 3)]
    layers = weights, [None] * 2, [0.0, 1.0]
    assert compute_error(ops.conv_stack(x, *layers), ops.reference.conv_stack(x, *layers)) < 2e-6
    assert sizes == [2, 2, 2, 2, 1, 1]


def test_padding_beyond_the_filter():
    options = {"padding": ((5, 0), (1, 9)), "stride": 1, "dilation": 1}
    check_layer("cpu", (2, 2, 6, 7), (3, 2, 3, 3), 0.0, **options)


def test_named_padding_and_options_per_layer():
    x, weights = torch.randn(2, 2, 50), [torch.randn(2, 2, taps) / 3 for taps in (4, 5, 3, 4, 3)]
    options = {
        "padding": ["same", "same", "causal", "valid", (2, 0)],
        "stride": [1, 2, 1, 3, 1],
        "dilation": [1, 1, 4, 1, 1],
    }
    expected = x
    for weight, pair, *steps in zip(
        weights,
        [(1, 2), (2, 2), (8, 0), (0, 0), (2, 0)],
        options["stride"],
        options["dilation"],
        strict=True,
    ):
        expected = run_torch_layer(expected, weight, None, 0.1, (pair,), *steps)
    for function in (ops.conv_stack, ops.reference.conv_stack):
        assert (
            compute_error(function(x, weights, [None] * 5, [0.1] * 5, **options), expected) < 1e-6
        )


@pytest.mark.parametrize("taps", [(3, 3), (7, 5)])
def test_zeros_stay_exact_and_nan_stays_in_its_image(device, taps):
    x = torch.randn(5, 3, 30, 30, device=device) * (torch.rand(5, 1, 30, 30, device=device) < 0.01)
    layer = [torch.randn(4, 3, *taps, device=device)], [None], [0.5]
    out = ops.conv_stack(x, *layer, "spectral")
    if not x.is_cuda:  # cuDNN chooses its own algorithm
        assert torch.equal(out == 0, ops.reference.conv_stack(x, *layer) == 0)
    x[2, :, ::29, ::29] = torch.nan
    polluted = ops.conv_stack(x, *layer, "spectral")
    assert polluted[2, :, 0, 0].isnan().all()
    assert torch.equal(polluted[[0, 1, 3, 4]], out[[0, 1, 3, 4]])


@pytest.mark.parametrize("index", range(3), ids=["x", "weight", "bias"])
def test_one_gradient_alone(index):
    tensors = [torch.randn(3, 2, 20, 20), torch.randn(4, 2, 5, 5), torch.randn(4)]
    x, weight, bias = tensors
    tensors[index].requires_grad_()
    actual = ops.conv_stack(x, [weight], [bias], [1.0], "spectral").add_(1).square().sum()
    expected = F.conv2d(x, weight, bias, padding=2).add(1).square().sum()
    grads = [torch.autograd.grad(loss, tensors[index])[0] for loss in (actual, expected)]
    assert compute_error(*grads) < 1e-5


@pytest.mark.parametrize("slope", [0.1, "tanh"])
def test_all_derivatives(slope):
    shapes = (2, 2, 5, 6), (3, 2, 2, 3), (3,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def run(x, weight, bias):
        return ops.conv_stack(x, [weight], [bias], [slope], padding="causal", stride=(1, 2))

    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(run, tensors, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(run, tensors, **options)


def test_compiles_without_graph_breaks():
    x, weight = torch.randn(4, 8, 16, 16, requires_grad=True), torch.randn(32, 32, 3, 3)

    def run(x):
        h = ops.rearrange(x, (2, 2))
        assert isinstance(ops.is_faster_than_torch(h, weight.shape), bool)
        return ops.conv_stack(h, [weight], [None], [0.0], "spectral", padding="valid")

    results = [
        function(x) for function in (run, torch.compile(run, fullgraph=True, backend="aot_eager"))
    ]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in results))


def test_empty_batch():
    out = ops.conv_stack(torch.zeros(0, 2, 9, 9), [torch.ones(3, 2, 3, 3)], [None], [0], stride=2)
    assert out.shape == (0, 3, 5, 5)


def test_cost_model_keeps_torch_for_pointwise_and_tiny_layers():
    x = torch.empty(16, 64, 64, 64)
    assert ops.is_faster_than_torch(x, (64, 64, 5, 5), backward=True)
    assert not ops.is_faster_than_torch(x, (64, 64, 1, 1))
    assert not ops.is_faster_than_torch(x[:1, :, :2, :2], (64, 64, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SAMPLES)
def test_half_precision_is_computed_in_float32(name, dtype):
    def convert(value, *dtypes):
        if isinstance(value, list | tuple):
            return [convert(item, *dtypes) for item in value]
        for target in dtypes * torch.is_tensor(value):
            value = value.to(target)
        return value

    arguments, function = SAMPLES[name](), getattr(ops, name)
    out = function(*convert(arguments, dtype))
    assert out.dtype == dtype
    assert torch.equal(out, function(*convert(arguments, dtype, torch.float32)).to(dtype))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "padding must be 'same', 'valid', 'causal'.*got 'full'"),
        ({"padding": -1}, "padding must be at least 0, got -1"),
        ({"padding": ((1, 2, 3), 1)}, r"padding must be an integer or \(before, after\)"),
        ({"stride": 0}, "stride must be at least 1, got 0"),
        ({"dilation": 1.5}, "dilation must be an integer, got 1.5"),
        ({"stride": [1, 2]}, "a list for stride must have one entry for each of the 1 layers"),
        ({"stride": (1, 2, 3)}, "a tuple for stride must have one entry for each of the 2 spatial"),
        ({"padding": "valid", "dilation": 4}, r"at least 9 samples.*got size \(8, 8\)"),
        ({"slopes": ["gelu"]}, "each of slopes must be a number or 'tanh', got 'gelu'"),
        ({"weights": [torch.ones(1, 1, 3)]}, r"\(out_channels, 1, height, width\)"),
    ],
)
def test_error_names_the_argument(options, message):
    layer = {"weights": [torch.ones(1, 1, 3, 3)], "biases": [None], "slopes": [0]}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.conv_stack(torch.ones(1, 1, 8, 8), **layer | options)
