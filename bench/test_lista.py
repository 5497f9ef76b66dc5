import functools

import pytest
import torch

from bench import problems, roofline
from bench.test_deepcodec import make_chunked_peers
from pycsx import models


@functools.cache
def create_model(variant):
    A, x, y = sample(2000)
    model = models.LISTA(A, variant=variant)
    model.initialize(x, y)
    model.fit_residual_threshold(y)
    return model.eval()


def sample(batch):
    problem = problems.STANDARD["lista"].make(batch)
    return [torch.tensor(array).float() for array in (problem.A, problem.x, problem.y)]


def run_cp_layer(x, y, columns, backprojection, threshold_factor, step):
    residual = y - x @ columns
    threshold = threshold_factor * residual.square().mean(dim=1, keepdim=True).sqrt()
    noisy = x + (step * residual) @ backprojection
    return noisy - noisy.clamp(-threshold, threshold)


@functools.cache
@torch.inference_mode(False)
def create_torch_variants(variant):
    """Eager and compiled torch. "cp" repeats one simple layer, which compiles much sooner."""
    stock = create_model(variant).to_torch()
    if variant != "cp":
        return {"torch": stock, "torch.compile": torch.compile(stock)}
    layers = list(zip(stock.backprojections, *stock.schedule.T[:2], strict=True))

    def run_layers(run_layer, y):
        x = y.new_zeros(len(y), stock.n)
        for layer in layers:
            x = run_layer(x, y, stock.columns, *layer)
        return x * stock.synthesis

    return {
        "torch": functools.partial(run_layers, run_cp_layer),
        "torch.compile": functools.partial(run_layers, torch.compile(run_cp_layer)),
    }


def make_peers(variant, y, expected):
    """torch.compile specializes on one signal, and shares a graph among the larger batches."""
    peers, variants = {}, create_torch_variants(variant)
    for name, function in variants.items():

        def run_chunk(chunk, function=function):
            if len(chunk) > 1:
                torch._dynamo.maybe_mark_dynamic(chunk, 0)
            return function(chunk)

        peers |= make_chunked_peers(name, run_chunk if len(y) > 1 else function, y, [64, 256])
    for name, peer in peers.items():
        # A signal near a threshold can amplify rounding errors.
        errors = (peer() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 1e-3, name
    return peers


@pytest.mark.parametrize("batch", [4096, 256, 16, 1], ids="batch {}".format)
@pytest.mark.parametrize("variant", ["lvamp", "cp"])
def test_inference(compare_with_peers, variant, batch):
    model, y = create_model(variant), sample(batch)[2]
    with torch.inference_mode():
        limit = roofline.time_arithmetic(batch * 250 * (16 * 500 + 250 * (variant == "lvamp")))
        compare_with_peers(lambda: model(y), make_peers(variant, y, model(y)), batch, limit)
