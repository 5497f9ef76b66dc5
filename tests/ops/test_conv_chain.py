"""The chain kernel by itself, also on layers for which `conv_stack` would select another."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pycsx.ops import backend, convolve
from pycsx.ops.conv_chain import plan_chain, run_chain
from pycsx.ops.convolve import convolve_reference
from pycsx.ops.geometry import make_geometry
from tests.helpers import compute_error

WINOGRAD_TAPS = [(3, 3), (1, 2), (1, 3), (1, 4), (1, 5)]
CHANNELS = st.sampled_from([1, 5, 8, 17, 32, 41])
SHAPES = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 7, 23]), st.integers(1, 120))


@pytest.fixture(autouse=True)
def _require_cpu_kernels(device):
    if device.type != "cpu" or not backend.cpu.has_cpu_kernels:
        pytest.skip("the chain is a CPU kernel")


def draw_layer(data, in_channels, out_channels, tap_choices):
    taps = data.draw(st.sampled_from(tap_choices))
    before = [data.draw(st.integers(0, count - 1)) for count in taps]
    padding = tuple((side, count - 1 - side) for side, count in zip(before, taps, strict=True))
    weight = torch.randn(out_channels, in_channels, *taps)
    return weight / weight[0].numel() ** 0.5, make_geometry(taps, padding)


@given(data=st.data(), shape=SHAPES, channels=st.lists(CHANNELS, min_size=2, max_size=4))
def test_forward_matches_float64_torch(data, shape, channels):
    x = torch.randn(shape[0], channels[0], *shape[1:])
    expected, layers, parameters, slopes = x.double(), [], [], []
    for pair in itertools.pairwise(channels):
        weight, geometry = draw_layer(data, *pair, [*WINOGRAD_TAPS, (1, 1), (5, 2), (7, 7)])
        bias = torch.randn(pair[1]) if data.draw(st.booleans()) else None
        slopes.append(data.draw(st.sampled_from([0.0, 0.1, 1.0, 2.0, None])))
        layers.append((weight.shape, geometry))
        parameters.append((weight, bias))
        bias = None if bias is None else bias.double()
        expected = convolve_reference(expected, weight.double(), bias, slopes[-1], geometry)
    plan = plan_chain(backend.cpu, data.draw(st.sampled_from([1, 3])), x.shape, layers)
    error = (run_chain(plan, x, parameters, slopes) - expected).norm()
    assert error <= 5e-6 * max(expected.norm(), 1)


@given(data=st.data(), shape=SHAPES, channels=st.tuples(CHANNELS, CHANNELS))
def test_backward_matches_float64_torch(data, shape, channels):
    weight, geometry = draw_layer(data, *channels, WINOGRAD_TAPS)
    x, bias = torch.randn(shape[0], channels[0], *shape[1:]), torch.randn(channels[1])
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    out = convolve_reference(*leaves, 0.1, geometry)
    grad = torch.randn(out.shape)
    needs = data.draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    thread_count = data.draw(st.sampled_from([1, 3]))
    plan = plan_chain(backend.cpu, thread_count, x.shape, [(weight.shape, geometry)], needs)
    grads = [
        torch.empty_like(tensor) if is_needed else None
        for tensor, is_needed in zip((x, weight, bias), (*needs, needs[1]), strict=True)
    ]
    inputs = grad, weight, None, x, out.detach().float()
    convolve._launch_kernel(convolve.Plan(plan, True, 0, 0), 0.1, inputs, grads)
    for actual, expected in zip(grads, torch.autograd.grad(out, leaves, grad), strict=True):
        assert actual is None or (actual - expected).norm() <= 1e-5 * max(expected.norm(), 1)


@pytest.mark.parametrize(("size", "taps"), [((1, 9000), (1, 3)), ((70, 400), (3, 3))])
def test_regions_keep_zeros_exact_and_nan_in_its_image(size, taps):
    x = torch.randn(3, 32, *size) * (torch.rand(3, 1, *size) < 0.02)
    weight, geometry = torch.randn(32, 32, *taps) / 10, make_geometry(taps)
    plan = plan_chain(backend.cpu, 2, x.shape, [(weight.shape, geometry)] * 2)
    assert plan.region_size[1] < size[1] or plan.region_size[0] < size[0]
    arguments = [(weight, None)] * 2, [0.5, None]
    out, expected = run_chain(plan, x, *arguments), x
    for slope in arguments[1]:
        expected = convolve_reference(expected, weight, None, slope, geometry)
    assert compute_error(out, expected) < 3e-6
    assert torch.equal((out == 0).all(1), (expected == 0).all(1))
    x[1, 0, -1, -1] = x[1, 0, 0, 0] = torch.nan
    polluted = run_chain(plan, x, *arguments)
    assert polluted[1, :, 0, 0].isnan().all()
    assert torch.equal(polluted[::2], out[::2])
