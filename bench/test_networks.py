"""Published networks after `pycsx.accelerate`. PYCSX_BENCH_COMPILE=0 omits torch.compile."""

import copy
import functools
import os

import pytest
import torch

import pycsx
from bench import peers, roofline
from bench.network_peers import copy_network, make_channels_last_network, make_fft_network
from bench.networks import NETWORKS, OTHER_NETWORKS
from bench.screening import select_fastest_peers
from bench.stacks import count_min_multiply_adds
from bench.test_deepcodec import make_chunked_peers, make_training_step, verify_outputs

USES_COMPILER = os.environ.get("PYCSX_BENCH_COMPILE") != "0"


def make_torch_variants(network, settings):
    variants = {
        "torch": copy_network(network),
        "torch channels-last": make_channels_last_network(network),
    }
    if settings.fft_size:
        variants[f"torch.fft/{settings.fft_size}"] = make_fft_network(network, settings.fft_size)
    if USES_COMPILER and settings.compiles:
        torch.compiler.reset()
        # Freezing folds batch norm and packs the weights; it applies to inference only.
        options = {"freezing": not network.training}
        variants["torch.compile"] = torch.compile(copy_network(network), options=options)
    return variants


def run_one_signal(network, x):
    """Return the output for x[:1], and `count_min_multiply_adds` of its convolutions."""
    network, counts = copy.deepcopy(network).eval(), []

    def record_count(conv, _, out):
        counts.append(count_min_multiply_adds(out.numel(), conv.weight.shape))

    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d):
            layer.register_forward_hook(record_count)
    with torch.no_grad():
        return network(x[:1]), counts


@pytest.mark.parametrize("name", NETWORKS)
def test_inference(compare_with_peers, name):
    settings = NETWORKS[name]
    network, x = settings.create().eval(), torch.randn(settings.input_shape)
    run_pycsx = functools.partial(pycsx.accelerate(copy.deepcopy(network)), x)
    functions = peers.make_engine_peers(copy_network(network), x)
    limit = roofline.time_arithmetic(len(x) * sum(run_one_signal(network, x)[1]))
    with torch.no_grad():
        for label, variant in make_torch_variants(network, settings).items():
            if label == "torch.compile":
                variant(x)
            sizes = [len(x)] if label == "torch.compile" else [len(x) // 4, len(x)]
            functions |= make_chunked_peers(label, variant, x, sizes)
        functions = verify_outputs(select_fastest_peers(functions), run_pycsx())
        compare_with_peers(run_pycsx, functions, len(x), limit)


@pytest.mark.parametrize("name", NETWORKS)
def test_training_step(compare_with_peers, name):
    settings = NETWORKS[name]
    network, x = settings.create(), torch.randn(settings.input_shape)
    out, counts = run_one_signal(network, x)
    targets = torch.randn(len(x), *out.shape[1:])
    # Each layer has three passes, but the first needs no gradient of its input.
    limit = roofline.time_arithmetic(len(x) * (3 * sum(counts) - counts[0]))
    variants = make_torch_variants(network, settings)
    steps = {label: make_training_step(variant, x, targets) for label, variant in variants.items()}
    if "torch.compile" in steps:
        steps["torch.compile"]()
    run_pycsx = make_training_step(pycsx.accelerate(network), x, targets)
    compare_with_peers(run_pycsx, select_fastest_peers(steps), len(x), limit)


@pytest.mark.filterwarnings("ignore:pycsx.accelerate left layers")
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training step"])
@pytest.mark.parametrize("name", OTHER_NETWORKS)
def test_against_unaccelerated(compare_with_peers, name, training):
    """The target is only to be no slower, so these rows are printed and not scored."""
    create, shape, *_ = OTHER_NETWORKS[name]
    network, x = create().train(training), torch.randn(shape)
    targets = torch.randn_like(network(x))
    run_pycsx, run_torch = (
        make_training_step(variant, x, targets) if training else functools.partial(variant, x)
        for variant in (pycsx.accelerate(copy.deepcopy(network)), network)
    )
    with torch.set_grad_enabled(training):
        compare_with_peers(run_pycsx, {"torch": run_torch}, len(x), scored=False)
