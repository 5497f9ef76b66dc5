"""The CUDA kernels that run batches with one signal, or one segment of it, per lane."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pycsx.ops import backend, fused_stack
from pycsx.ops.fused_stack import Stack, fused_stack_reference, run_fused_stack
from tests import emulator
from tests.helpers import compute_row_errors, make_random_layers

H100 = {"multiprocessors": 132, "shared_limit": 227 << 10}


@pytest.fixture
def cuda_device(device, route):
    """A GPU, or the emulator with one multiprocessor, which small batches fill."""
    if backend.supports_cpu_kernels(torch.ones(1, device=device)):
        pytest.skip("a CUDA kernel")
    if device.type == "cuda":
        yield device
        return
    with emulator.use_emulator(**H100 | {"multiprocessors": 1}) as emulated:
        route(emulated)
        yield device


def make_stack(channels, taps, fold=1, unfold=1, biased=True):
    depth = len(channels) - 1
    slopes = tuple(itertools.islice(itertools.cycle((0.1, 0.0, 1.0)), depth))
    taps = (taps,) * depth if isinstance(taps, int) else tuple(taps)
    return Stack(tuple(channels), taps, (biased,) * depth, slopes, fold, unfold, "spectral")


def make_deepcodec_stack(ratio):
    return make_stack((ratio, 8, 4, 1, 4, 8, ratio), 49, ratio, ratio)


def make_parameters(stack):
    layers = zip(*make_random_layers(stack.channels, stack.taps, stack.biased[0]), strict=True)
    return [tensor for layer in layers for tensor in layer if tensor is not None]


def get_selected_kernel(x, parameters, stack, backward=False):
    shapes, _ = fused_stack.get_layout(x, [*parameters, None, None])
    cuda = backend.get_backend(x)
    plan = fused_stack._make_plan(
        cuda, cuda.get_launch_context(x), x.dtype, shapes, stack, backward
    )
    if plan.native.signals_per_tile == 1:
        return "tiles"
    return "lanes" if plan.native.transform_sizes[0] == 96 else "wide"


def run_lanes(x, parameters, units, stack, device, kernel):
    """Return the kernel's output and the float64 reference. A GPU gets copies of the batch."""
    inputs = x.repeat(1 if torch.device(device).type == "cpu" else 264, 1, 1).to(device)
    moved = [tensor.to(device) for tensor in parameters]
    rows = slice(None, None, 15 if kernel == "wide" else 1)  # the reference takes seconds on all
    assert get_selected_kernel(inputs, moved, stack) == kernel
    actual = run_fused_stack(
        inputs, moved, *(u if u is None else u.to(device) for u in units), stack
    )
    expected = fused_stack_reference(
        x[rows].double(),
        [tensor.double() for tensor in parameters],
        *(u if u is None else u.double() for u in units),
        stack,
    )
    return actual[-len(x) :][rows].cpu(), expected


def check_lanes(x, stack, device="cpu", kernel="lanes"):
    channel_counts = x.shape[1], stack.channels[-1] // stack.unfold
    units = [0.5 + torch.rand(count, 2) for count in channel_counts]
    actual, expected = run_lanes(x, make_parameters(stack), units, stack, device, kernel)
    assert compute_row_errors(actual, expected).max() < 2e-6


@pytest.mark.parametrize(
    ("ratio", "batch", "length"),
    [(8, 61, 64), (8, 32, 72), (8, 31, 73), (2, 14, 256), (16, 60, 32), (3, 5, 817), (1, 2, 2400)],
)
def test_deepcodec_matches_float64_torch(cuda_device, ratio, batch, length):
    check_lanes(torch.randn(batch, 1, ratio * length), make_deepcodec_stack(ratio), cuda_device)


def test_long_filters_on_short_signals(cuda_device):
    check_lanes(torch.randn(60, 4, 48), make_stack((4, 8, 4), (125, 70)), cuda_device)


@settings(max_examples=10)
@given(data=st.data())
def test_any_narrow_stack_matches_float64_torch(cuda_device, data):
    taps = data.draw(st.lists(st.integers(1, 49), min_size=2, max_size=3))
    channels = [data.draw(st.integers(3, 11)) for _ in range(len(taps) + 1)]
    fold, unfold = (data.draw(st.sampled_from([1, channels[index]])) for index in (0, -1))
    length = data.draw(st.integers(40, 200))
    x = torch.randn(3000 // length, channels[0] // fold, length * fold)
    check_lanes(x, make_stack(channels, taps, fold, unfold), cuda_device)


@pytest.mark.parametrize(
    ("channels", "taps", "fold", "length", "batch"),
    [
        ((3, 33, 18), (251, 250), 3, 220, 61),
        *(((1, 32, 16, 1), 125, 1, length, 32) for length in (320, 410, 512, 700)),
    ],
)
def test_wide_stacks_match_float64_torch(cuda_device, channels, taps, fold, length, batch):
    x = torch.randn(batch, channels[0] // fold, length * fold)
    check_lanes(x, make_stack(channels, taps, fold, fold), cuda_device, "wide")


@pytest.mark.parametrize(
    ("kernel", "batch", "length"),
    [("lanes", 60, 64), ("lanes", 12, 230), ("lanes", 2, 1500), ("wide", 64, 250)],
)
def test_exact_zeros_and_independent_signals(cuda_device, kernel, batch, length):
    sizes = ((2, 4, 3), (21, 4)) if kernel == "lanes" else ((2, 30, 16), (32, 45))
    stack = make_stack(*sizes, biased=False)._replace(slopes=(0.1, 1.0))
    x = torch.randn(batch, 2, length) * (torch.rand(batch, 2, length) < 0.01)
    x[0] = torch.nan
    actual, expected = run_lanes(
        x, make_parameters(stack), [None, None], stack, cuda_device, kernel
    )
    assert actual[0].isnan().all()
    assert torch.equal(actual[1:] == 0, expected[1:] == 0)
    torch.testing.assert_close(actual[1:], expected[1:].float(), atol=1e-6, rtol=0)


def check_lane_gradients(x, stack, device="cpu", needs_x=True, needs_parameters=True):
    """Compare each gradient with float64 torch. A GPU gets copies of the batch."""
    copy_count = 1 if torch.device(device).type == "cpu" else 264
    parameters = make_parameters(stack)
    units = [
        torch.tensor([[0.0, 0.7]] * count)
        for count in (x.shape[1], stack.channels[-1] // stack.unfold)
    ]
    grad = torch.randn_like(fused_stack_reference(x, parameters, *units, stack))

    def compute_gradients(function, device, dtype, copy_count):
        inputs = x.repeat(copy_count, 1, 1).to(device, dtype).requires_grad_(needs_x)
        moved = [
            tensor.to(device, dtype, copy=True).requires_grad_(needs_parameters)
            for tensor in parameters
        ]
        if function is run_fused_stack:
            assert get_selected_kernel(inputs, moved, stack, backward=True) == "lanes"
        out = function(inputs, moved, *(unit.to(inputs) for unit in units), stack)
        out.backward(grad.repeat(copy_count, 1, 1).to(out))
        results = [inputs.grad[-len(x) :]] if needs_x else []
        return results + [tensor.grad[None] / copy_count for tensor in moved if needs_parameters]

    actual = compute_gradients(run_fused_stack, device, torch.float32, copy_count)
    expected = compute_gradients(fused_stack_reference, "cpu", torch.float64, 1)
    for value, exact in zip(actual, expected, strict=True):
        assert compute_row_errors(value, exact).max() < 1e-5


@pytest.mark.parametrize(
    ("stack", "batch", "length"),
    [
        (make_deepcodec_stack(8), 94, 512),
        (make_deepcodec_stack(2), 9, 510),
        (make_deepcodec_stack(5), 60, 350),
        (make_stack((3, 6, 2), (125, 8), biased=False), 60, 40),
    ],
)
def test_gradients_match_float64_torch(cuda_device, stack, batch, length):
    x = torch.randn(batch, stack.channels[0] // stack.fold, length)
    check_lane_gradients(x, stack, cuda_device)


@pytest.mark.parametrize("needs_x", [False, True])
def test_gradient_of_x_or_parameters_only(cuda_device, needs_x):
    check_lane_gradients(
        torch.randn(32, 3, 96), make_stack((3, 4, 2), 49), cuda_device, needs_x, not needs_x
    )


@pytest.mark.parametrize(("batch", "length"), [(32, 64), (16, 190)])
def test_rounding_does_not_flip_relus_in_the_tails_of_a_pulse(cuda_device, batch, length):
    times = torch.arange(length) - length * torch.rand(batch, 1, 1)
    x = torch.randn(batch, 2, 1) * torch.exp(-times.abs()) * (times.abs() < 50)
    check_lane_gradients(x, make_stack((2, 4, 3), 15, biased=False), cuda_device)


DEEPINVERSE = make_stack((1, 32, 16, 32, 16, 1), 125)


@pytest.mark.parametrize(
    ("stack", "batch", "expected"),
    [
        (make_deepcodec_stack(8), 1, "tiles"),
        *((make_deepcodec_stack(ratio), 4096, "lanes") for ratio in (2, 8, 16)),
        (DEEPINVERSE, 4096, "wide"),
    ],
)
def test_planner_on_an_h100(route, stack, batch, expected):
    stack = stack._replace(method="auto")
    with emulator.use_emulator(**H100) as emulated:
        route(emulated)
        assert (
            get_selected_kernel(torch.empty(batch, 512), make_parameters(stack), stack) == expected
        )
