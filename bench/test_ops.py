import functools

import numpy as np
import pytest
import pywt
import scipy.fft
import scipy.signal
import torch
import torch.nn.functional as F

from bench import roofline, stacks
from bench.problems import SEED
from bench.screening import select_fastest_peers
from pycsx import ops
from pycsx.evaluation.benchmarks.op_cases import OP_CASES, OpCase, OpSettings, make_stack_case
from pycsx.ops.matmul import run_matmul_kernel

DRAWN = stacks.draw(20, SEED)
DTYPES = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64], ids=["float32", "float64"]
)


def make_stack_peers(x, weights, biases, slopes):
    peers = make_stack_case(x, weights, biases, slopes).torch_forms
    peers["torch"] = peers.pop("conv1d")
    if len(weights) == 1 and weights[0].shape[:2] == (1, 1):
        values, taps, bias = x.numpy(), weights[0].flip(-1).numpy(), biases[0].numpy()

        def convolve_with_scipy():
            with scipy.fft.set_workers(torch.get_num_threads()):
                return scipy.signal.oaconvolve(values, taps, "same", axes=-1) + bias

        peers["oaconvolve"] = convolve_with_scipy
    return peers


def compare_stack(compare_with_peers, case, dtype, method="auto", **options):
    arguments = case.make_tensors(dtype)
    peers = select_fastest_peers(make_stack_peers(*arguments))
    actual = ops.conv_stack(*arguments, method)
    count = case.count_multiply_adds() if method == "direct" else case.count_min_multiply_adds()
    options["limit"] = roofline.time_arithmetic(count, dtype)
    for peer in peers.values():
        torch.testing.assert_close(actual, torch.as_tensor(peer()), atol=1e-4, rtol=1e-4)
    compare_with_peers(lambda: ops.conv_stack(*arguments, method), peers, case.batch, **options)


@pytest.mark.parametrize("case", stacks.CORNERS + DRAWN, ids=str)
@torch.inference_mode()
def test_conv_stack(compare_with_peers, case):
    compare_stack(compare_with_peers, case, torch.float32, drawn=case in DRAWN)


@pytest.mark.parametrize(
    "case", [case for case in DRAWN if case.count_multiply_adds() < 5e8][:6], ids=str
)
@torch.inference_mode()
def test_conv_stack_float64(compare_with_peers, case):
    compare_stack(compare_with_peers, case, torch.float64, drawn=True)


@DTYPES
@torch.inference_mode()
def test_direct_convolution(compare_with_peers, dtype):
    compare_stack(compare_with_peers, stacks.Case(64, 512, (32, 32, 32), 9), dtype, "direct")


@DTYPES
def test_matmul_kernel(compare_with_peers, dtype):
    """pycsx selects this kernel only with AVX-512, and torch's product otherwise."""
    left, right = torch.randn(1024, 256, dtype=dtype), torch.randn(256, 512, dtype=dtype)
    peers = {"torch": lambda: left @ right}
    compare_with_peers(
        lambda: run_matmul_kernel(left, right),
        peers,
        1024,
        roofline.time_arithmetic(1024 * 256 * 512, dtype),
    )


LAYERS = {  # the shapes of x and of the weight, and the geometry
    "16 taps, 128 channels": ((8, 128, 1024), (128, 128, 16), {}),
    "16 taps, stride 4": ((8, 128, 1024), (128, 128, 16), {"stride": 4, "padding": 6}),
    "11 taps, dilation 8": ((8, 64, 1024), (64, 64, 11), {"dilation": 8, "padding": "causal"}),
    "9 x 9, 16 to 8 channels": ((16, 16, 64, 64), (8, 16, 9, 9), {}),
    "3 x 3, 64 channels": ((4, 64, 64, 64), (64, 64, 3, 3), {}),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.inference_mode()
def test_one_layer(compare_with_peers, name):
    shape, weight_shape, options = LAYERS[name]
    x, weight = torch.randn(shape), torch.randn(weight_shape) / 50
    layer = [weight], [torch.randn(len(weight))], [0.0]
    peers = {"torch": functools.partial(ops.reference.conv_stack, x, *layer, **options)}
    if x.dim() == 4:
        x_last, weight_last = (t.to(memory_format=torch.channels_last) for t in (x, weight))
        peers["torch channels-last"] = functools.partial(
            ops.reference.conv_stack, x_last, [weight_last], *layer[1:]
        )
    run_pycsx = functools.partial(ops.conv_stack, x, *layer, **options)
    for peer in peers.values():
        torch.testing.assert_close(run_pycsx(), peer(), atol=1e-4, rtol=1e-4)
    count = stacks.count_min_multiply_adds(run_pycsx().numel(), weight_shape)
    compare_with_peers(run_pycsx, peers, len(x), roofline.time_arithmetic(count))


@pytest.mark.parametrize("batch", [1, 16], ids="batch {}".format)
@pytest.mark.parametrize("op", ["rearrange", "subpixel"])
@torch.inference_mode()
def test_images_of_256_by_256(compare_with_peers, op, batch):
    x = torch.randn(batch, 1, 256, 256)
    x, shuffle = (
        (x, F.pixel_unshuffle) if op == "rearrange" else (x.view(-1, 16, 64, 64), F.pixel_shuffle)
    )
    run_pycsx = functools.partial(getattr(ops, op), x, (4, 4))
    peers = {
        "torch": functools.partial(shuffle, x, 4),
        "torch/transpose": functools.partial(getattr(ops.reference, op), x, (4, 4)),
    }
    assert all(torch.equal(run_pycsx(), peer()) for peer in peers.values())
    compare_with_peers(run_pycsx, peers, batch, roofline.time_copy(x))


STREAMING = [name for name in OP_CASES if name != "conv_stack"]


def make_case(name, x):
    """The case of `pycsx bench ops`. The wavelet's expert peer is PyWavelets, and not torch."""
    call, forms = OP_CASES[name](x, OpSettings())
    if name != "wavelet":
        return OpCase(call, {f"torch/{form}": function for form, function in forms.items()})
    values = x.numpy()
    return OpCase(
        call, {"pywavelets": lambda: np.hstack(pywt.wavedec(values, "db4", "periodization", 5))}
    )


@pytest.mark.parametrize(
    ("batch", "dtype"),
    [(1, torch.float32), (4096, torch.float32), (4096, torch.float64), (40960, torch.float32)],
    ids=["batch 1", "batch 4096", "batch 4096, float64", "batch 40960"],
)
@pytest.mark.parametrize("op", STREAMING)
@torch.inference_mode()
def test_signals_of_512(compare_with_peers, op, batch, dtype):
    run_pycsx, peers = make_case(op, torch.randn(batch, 512, dtype=dtype))
    for peer in peers.values():
        torch.testing.assert_close(run_pycsx()[::16], torch.as_tensor(peer())[::16])
    # A copy of the largest batch would time page faults, which pycsx avoids with huge pages.
    limit = roofline.time_copy(run_pycsx()) if batch <= 4096 else None
    compare_with_peers(run_pycsx, peers, batch, limit)
