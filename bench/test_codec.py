"""Codec, PCA and Refiner. Like the engines, an ordinary call takes and returns NumPy arrays."""

import copy
import functools
from unittest import mock

import pytest
import torch

import pycsx
from bench import peers, roofline
from bench.test_deepcodec import LENGTH, make_training_step, verify_outputs
from pycsx import models, sensing
from pycsx.ops.window_network import add_window_detail_in_torch
from pycsx.serialization import convert_to_onnx

CHUNK_SIZE = 16  # the engines are fastest when the networks' activations stay in cache
pytestmark = pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")


@functools.cache
def create_codec(measurements):
    """A codec without zero layers, and the ONNX graph of its decoder."""
    codec = models.Codec(LENGTH, measurements).eval()
    torch.nn.init.normal_(codec.networks.last, std=0.01)
    stock = codec.to_torch()
    stock.forward = stock.recover
    return codec, convert_to_onnx(stock, torch.randn(2, measurements))


@functools.cache
def train_refiner():
    A, x = sensing.Gaussian(154, LENGTH), torch.randn(1024, LENGTH).cumsum(dim=1)
    pycsx.fit(model := models.Refiner(A), x, epochs=1, calibration=0)
    return model, convert_to_onnx(model.to_torch(), A(x[:2])), A(x), x


def count_network_products(model):
    """The multiply-adds of the window networks on one signal."""
    networks = model.networks
    return networks.windows.shape[1] * sum(weight.numel() for weight in networks.parameters())


def make_affine_peers(x, matrix, offset=None):
    array, weights = x.numpy(), (matrix := matrix.contiguous()).numpy()
    if offset is None:
        return {"torch": lambda: x @ matrix, "numpy": lambda: array @ weights}
    bias = offset.numpy()
    return {
        "torch": lambda: torch.addmm(offset, x, matrix),
        "numpy": lambda: array @ weights + bias,
    }


def compare_arrays(compare_with_peers, function, x, functions, product_count):
    array, limit = x.numpy(), roofline.time_arithmetic(len(x) * product_count)
    verify_outputs(functions, torch.from_numpy(function(array)))
    compare_with_peers(lambda: function(array), functions, len(x), limit)


@pytest.mark.parametrize("batch", [4096, 256, 16, 1], ids="batch {}".format)
@pytest.mark.parametrize("measurements", [64, 256], ids="{} measurements".format)
def test_decoding(compare_with_peers, measurements, batch):
    (codec, graph), y = create_codec(measurements), torch.randn(batch, measurements)
    engines = peers.make_graph_peers(graph, y, CHUNK_SIZE)
    product_count = count_network_products(codec) + 8 * measurements * LENGTH
    compare_arrays(compare_with_peers, codec.decode, y, engines, product_count)


def test_decoding_one_tensor_with_autograd(compare_with_peers):
    (codec, graph), y = create_codec(64), torch.randn(1, 64)
    engines = verify_outputs(peers.make_graph_peers(graph, y), codec.decode(y).detach())
    compare_with_peers(lambda: codec.decode(y), engines)


@pytest.mark.parametrize("batch", [4096, 1], ids="batch {}".format)
def test_encoding(compare_with_peers, batch):
    codec, x = create_codec(64)[0], torch.randn(batch, LENGTH)
    products = make_affine_peers(x, codec.matrix().T)
    compare_arrays(compare_with_peers, codec.encode, x, products, 64 * LENGTH)


@pytest.mark.parametrize("batch", [4096, 1], ids="batch {}".format)
def test_pca_decoding(compare_with_peers, batch):
    codec, x = models.PCA(LENGTH, 64), torch.randn(4096, LENGTH).cumsum(dim=1)
    pycsx.fit(codec, x)
    y, axes = codec.encode(x[:batch]), codec.matrix()
    products = make_affine_peers(y, axes, codec.mean - codec.mean @ axes.T @ axes)
    compare_arrays(compare_with_peers, codec.decode, y, products, 64 * LENGTH)


@pytest.mark.parametrize("batch", [1024, 16, 1], ids="batch {}".format)
def test_refiner_inference(compare_with_peers, batch):
    model, graph, y, _ = train_refiner()
    engines = peers.make_graph_peers(graph, y[:batch], CHUNK_SIZE)
    product_count = count_network_products(model) + 13 * model.gain.numel()
    compare_arrays(compare_with_peers, model, y[:batch], engines, product_count)


@pytest.mark.parametrize("name", ["Codec", "Refiner"])
def test_training_step(compare_with_peers, name):
    model, _, y, x = train_refiner()
    x, y = x[:64], y[:64]
    if name == "Codec":
        model, y = create_codec(64)[0], x
    ours, eager, compiled = (copy.deepcopy(model).train() for _ in range(3))
    in_torch = mock.patch(
        "pycsx.models.layers.window_mlp.add_window_detail", add_window_detail_in_torch
    )
    steps = {
        "torch": in_torch(make_training_step(eager, y, x)),
        "torch.compile": make_training_step(torch.compile(compiled), y, x),
    }
    run_pycsx = make_training_step(ours, y, x)
    loss = run_pycsx()
    for label, step in steps.items():
        assert abs(step() - loss) < 1e-3 * loss + 1e-6, label
    limit = roofline.time_arithmetic(3 * len(x) * count_network_products(model))
    compare_with_peers(run_pycsx, steps, len(x), limit)
