import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pycsx.models import DeepCodec
from tests.helpers import compute_error, compute_row_errors


def make_randomized_codec(*args, **options):
    """A codec with random weights, biases and normalization."""
    codec = DeepCodec(*args, **options)
    with torch.no_grad():
        for parameter in codec.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        x = 3 * torch.randn(9, codec.channels, 512) + torch.arange(codec.channels)[:, None]
    codec.initialize(x, x)
    return codec


@pytest.mark.parametrize(("ratio", "weights"), [(8, 9800), (4, 6664), (2, 5096)])
def test_has_the_papers_weights(ratio, weights):
    assert sum(weight.numel() for weight, _ in DeepCodec(ratio).layers()) == weights


def test_all_relu_is_the_papers_network():
    codec, x = DeepCodec(4, all_relu=True), torch.rand(3, 64)
    h = x.view(3, 16, 4).mT
    for index, (weight, bias) in enumerate(codec.layers()):
        h = F.conv1d(h, weight, bias, padding=24).relu()
        if index == 2:
            torch.testing.assert_close(codec.encode(x), h[:, 0])
    torch.testing.assert_close(codec(x), h.mT.flatten(1))


@pytest.mark.parametrize(
    ("ratio", "channels", "shape"), [(8, 1, (17, 128)), (3, 2, (2, 2, 100)), (2, 1, (1, 5001))]
)
def test_values_and_gradients_match_reference_torch(device, ratio, channels, shape):
    codec = make_randomized_codec(ratio, channels, taps=15)
    reference = codec.to_torch().double()
    x, grad = torch.randn(2, *shape)
    actual_input, expected_input = (
        x.to(device).requires_grad_(),
        x.detach().double().requires_grad_(),
    )
    actual, expected = codec.to(device)(actual_input), reference(expected_input)
    actual.backward(grad.to(device))
    expected.backward(grad.double())
    assert compute_row_errors(actual, expected).max() < 1e-5
    assert compute_row_errors(actual_input.grad, expected_input.grad).max() < 1e-5
    grads = [
        p.grad.flatten()
        for pair in zip(reference.weights, reference.biases, strict=True)
        for p in pair
    ]
    assert (
        compute_error(torch.cat([codec.encoder.grad, codec.decoder.grad]), torch.cat(grads)) < 1e-5
    )


@pytest.mark.parametrize("length", [0, 1, 127, 128, 129, 1001])
@pytest.mark.parametrize("ratio", [1, 5, 8])
def test_round_trip_keeps_any_length(ratio, length):
    codec, x = make_randomized_codec(ratio), torch.randn(2, 3, length)
    y = codec.encode(x)
    assert y.shape == (2, 3, -(-length // ratio))
    torch.testing.assert_close(codec.decode(y, length), codec(x))
    assert codec(x).shape == x.shape


def test_starts_as_a_working_codec_without_a_shift():
    x = torch.sin(torch.arange(1001) / 20)
    assert compute_error(DeepCodec(4)(x), x) < 0.25


def test_dtype_follows_the_input():
    codec, x = make_randomized_codec(4), np.arange(32)
    assert codec(x).dtype == np.float32
    assert copy.deepcopy(codec).half()(x.astype(np.float16)).dtype == np.float32
    assert codec(x / 1).dtype == np.float64
    np.testing.assert_allclose(codec(x), codec(x / 1), rtol=1e-4)


def test_compiles_to_one_graph_with_inductor():
    codec = make_randomized_codec(4)
    compiled = torch.compile(codec, fullgraph=True)
    for batch in (5, 9):
        x = torch.randn(batch, 50)
        actual, expected = compiled(x), codec(x)
        torch.testing.assert_close(actual, expected)
        grads = (torch.autograd.grad(out.sum(), codec.encoder) for out in (actual, expected))
        torch.testing.assert_close(*grads)


def test_copies_and_pickles():
    codec, x = make_randomized_codec(4), torch.randn(2, 32)
    expected, file = codec(x), io.BytesIO()
    torch.save(codec, file)
    file.seek(0)
    for clone in (
        copy.deepcopy(codec),
        pickle.loads(pickle.dumps(codec)),
        torch.load(file, weights_only=False),
    ):
        assert torch.equal(clone(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DeepCodec(0), "ratio must be at least 1, got 0"),
        (lambda: DeepCodec(2.5), "ratio must be an integer, got 2.5"),
        (
            lambda: DeepCodec(2, 3)(torch.zeros(4, 8)),
            r"x must have shape \(..., 3, N\), got \(4, 8\)",
        ),
        (
            lambda: DeepCodec()(torch.zeros(8) * 1j),
            "x must be real, got torch.complex64",
        ),
        (lambda: DeepCodec()(torch.zeros(8, device="meta")), r"model's device \(cpu\), got meta"),
        (lambda: DeepCodec().decode(torch.zeros(2), 8), "length must be from 9 to 16.*got 8"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
