import functools

import pytest
import torch

from bench import fft_peers, peers
from pycsx import models, ops
from pycsx.evaluation.benchmarks import fft_convolution
from pycsx.serialization import convert_to_onnx

LENGTH = 512
CHUNKS = (64, 256, 4096)


def verify_outputs(functions, expected):
    for name, function in functions.items():
        assert (torch.as_tensor(function()) - expected).norm() < 1e-5 * expected.norm(), name
    return functions


def make_chunked_peers(name, function, x, sizes=CHUNKS):
    return {
        f"{name}/{size}": functools.partial(peers.apply_in_chunks, function, x, size)
        for size in sorted({min(size, len(x)) for size in sizes})
    }


@functools.cache
def create_codec(ratio):
    """A codec, its copy in plain torch, and the ONNX graph of that."""
    stock = (codec := models.DeepCodec(ratio).eval()).to_torch().eval()
    return codec, stock, convert_to_onnx(stock, torch.randn(2, LENGTH))


@pytest.mark.parametrize(
    ("ratio", "batch"),
    [(8, 4096), (8, 256), (8, 16), (8, 1), (2, 4096), (2, 1)],
    ids=lambda value: f"ratio {value}" if value in (2, 8) else f"batch {value}",
)
def test_inference(compare_with_peers, ratio, batch):
    (codec, stock, graph), x = create_codec(ratio), torch.randn(batch, LENGTH)
    engines = peers.make_graph_peers(graph, x)
    with torch.inference_mode():
        weights, biases = zip(*codec.layers(), strict=True)
        stack = fft_convolution.make_conv_stack(weights, biases, stock.slopes, LENGTH // ratio + 32)

        def run_with_fft(x):
            return ops.reference.subpixel(stack(ops.reference.rearrange(x, ratio)))

        engines |= make_chunked_peers("torch", stock, x)
        engines |= make_chunked_peers("torch.fft", run_with_fft, x)
        compare_with_peers(lambda: codec(x), verify_outputs(engines, codec(x)), batch)


def make_training_step(model, inputs, targets):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def run_step():
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step


def compare_training(compare_with_peers, model, inputs, targets, fft_size):
    steps = {
        name: make_training_step(model.to_torch(), inputs, targets)
        for name in ("torch", "torch.fft")
    }
    steps["torch.fft"] = fft_peers.replace_conv1d(fft_size)(steps["torch.fft"])
    run_pycsx = make_training_step(model, inputs, targets)
    compare_with_peers(run_pycsx, verify_outputs(steps, run_pycsx()), len(inputs))


@pytest.mark.parametrize("ratio", [8, 2], ids="ratio {}".format)
def test_training_step(compare_with_peers, ratio):
    x = torch.randn(256, LENGTH)
    compare_training(compare_with_peers, models.DeepCodec(ratio), x, x, LENGTH // ratio + 32)
