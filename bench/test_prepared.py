"""One signal through `pycsx.prepare`. Like the engines, it takes and returns NumPy arrays."""

import pytest
import torch

import pycsx
from bench import peers, test_codec, test_deepinverse, test_lista
from bench.test_deepcodec import LENGTH, create_codec, verify_outputs

pytestmark = pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")


def compare_call(compare_with_peers, function, x, engines):
    array = x.numpy()
    with torch.inference_mode():
        expected = torch.from_numpy(function(array))
        compare_with_peers(lambda: function(array), verify_outputs(engines, expected))


@pytest.mark.parametrize("measurements", [64, 256], ids="{} measurements".format)
def test_codec_decoding(compare_with_peers, measurements):
    codec, graph = test_codec.create_codec(measurements)
    y = torch.randn(1, measurements)
    compare_call(
        compare_with_peers, pycsx.prepare(codec).decode, y, peers.make_graph_peers(graph, y)
    )


def test_codec_encoding(compare_with_peers):
    codec, x = test_codec.create_codec(64)[0], torch.randn(1, LENGTH)
    products = test_codec.make_affine_peers(x, codec.matrix().T)
    compare_call(compare_with_peers, pycsx.prepare(codec).encode, x, products)


def test_refiner(compare_with_peers):
    model, graph, y, _ = test_codec.train_refiner()
    compare_call(
        compare_with_peers, pycsx.prepare(model), y[:1], peers.make_graph_peers(graph, y[:1])
    )


@pytest.mark.parametrize("ratio", [8, 2], ids="ratio {}".format)
def test_deepcodec(compare_with_peers, ratio):
    (codec, stock, graph), x = create_codec(ratio), torch.randn(1, LENGTH)
    engines = peers.make_graph_peers(graph, x) | {"torch": lambda: stock(x)}
    compare_call(compare_with_peers, pycsx.prepare(codec), x, engines)


def test_deepinverse_network(compare_with_peers):
    model, y, _ = test_deepinverse.train_model()
    engines = test_deepinverse.make_inference_peers(model, y[:1])
    compare_call(compare_with_peers, pycsx.prepare(model), y[:1], engines)


@pytest.mark.parametrize("variant", ["lvamp", "cp"])
def test_lista_variant(compare_with_peers, variant):
    prepared, y = pycsx.prepare(test_lista.create_model(variant)), test_lista.sample(1)[2]
    with torch.inference_mode():
        compare_with_peers(lambda: prepared(y), test_lista.make_peers(variant, y, prepared(y)))
