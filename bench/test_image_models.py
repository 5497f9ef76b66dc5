"""DeepCodec for images and Unrolled, against their ONNX graphs."""

import functools

import pytest
import torch

from bench import peers
from bench.test_deepcodec import verify_outputs
from pycsx import models, sensing
from pycsx.serialization import convert_to_onnx

SHAPES = pytest.mark.parametrize(
    "shape",
    [(1, 32, 32), (1, 256, 256), (8, 256, 256)],
    ids=lambda shape: "{} of {} x {}".format(*shape),
)


@torch.no_grad()
def perturb_weights(model):
    """Stands in for training, after which no layer is zero."""
    for parameter in model.parameters():
        parameter.add_(0.01 * torch.randn_like(parameter))
    return model.eval()


@functools.cache
def create_codec(method):
    stock = (codec := perturb_weights(models.DeepCodec((4, 4)))).to_torch()
    stock.forward = getattr(stock, method)
    return codec, convert_to_onnx(stock, torch.randn(2, 16, 24), dynamic_size=True)


@functools.cache
def create_unrolled(size):
    model, x = (
        models.Unrolled(sensing.Gaussian(256, (32, 32)), blocks=True),
        create_images(8, 64, 64),
    )
    model.initialize(x, model.measure(x))
    perturb_weights(model).residual_threshold.fill_(1e30)
    return model, convert_to_onnx(model.to_torch(), model.measure(create_images(2, size, size)))


def create_images(*shape):
    return torch.randn(shape).cumsum(dim=1).cumsum(dim=2)


def compare_with_engines(compare_with_peers, function, x, graph):
    array, engines = x.numpy(), peers.make_graph_peers(graph, x, chunk_size=1)
    verify_outputs(engines, torch.from_numpy(function(array)))
    compare_with_peers(lambda: function(array), engines, len(x))


@SHAPES
@pytest.mark.parametrize("method", ["encode", "decode"])
def test_deepcodec(compare_with_peers, method, shape):
    (codec, graph), x = create_codec(method), create_images(*shape)
    x = x if method == "encode" else codec.encode(x).detach()
    compare_with_engines(compare_with_peers, getattr(codec, method), x, graph)


@SHAPES
def test_unrolled(compare_with_peers, shape):
    model, graph = create_unrolled(shape[1])
    compare_with_engines(compare_with_peers, model, model.measure(create_images(*shape)), graph)
