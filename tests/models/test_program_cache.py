"""The native programs behind ordinary calls, against the same model without them."""

import copy
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.utils.prune
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from pycsx import models, sensing
from pycsx.models.inference.guarded import GuardedPrograms
from pycsx.ops.program import Program
from tests.models.test_prepare import (
    assert_matches,
    call_without_program,
    create_case,
    perturb_weights,
)

NAMES = ["Codec", "nonlinear Codec", "Refiner", "DeepInverse", "lvamp", "cp"]
pytestmark = pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")


def create_called_model(name):
    model, y = create_case(name)
    model = copy.deepcopy(model)
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        model(y[:2])
    assert run.call_count == 1
    return model, y[:2]


def assert_current(function, y):
    assert_matches(function(y), call_without_program(function, y), 1e-4)


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_edit_of_the_last_byte_of_any_tensor_is_detected(name):
    model, y = create_called_model(name)
    programs = GuardedPrograms(model)
    for tensor in (*model.parameters(), *model.buffers()):
        values = tensor.detach().view(-1).view(torch.uint8).numpy()
        values[-1] ^= 1
        assert programs.run("forward", y) is None
        values[-1] ^= 1
        assert programs.run("forward", y)[0].equal(model(y))


def replace_data(model):
    model.networks.middle.data = model.networks.middle.data * 2


def transpose_data(model):
    model.networks.middle.data = model.networks.middle.data.mT


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.networks.last.data.mul_(3),
        replace_data,
        transpose_data,
        lambda model: model.share_memory().mean.add_(1),
        lambda model: setattr(model, "mean", model.mean + 1),
        lambda model: setattr(model, "networks", type(model.networks)((60,), 3, 20)),
        lambda model: setattr(model, "recover", lambda y: y @ model.axes),
        lambda model: torch.nn.utils.prune.l1_unstructured(model, "decoder_deltas", 0.9),
        lambda model: parametrize.register_parametrization(model.networks, "last", torch.nn.ReLU()),
    ],
)
def test_changes_take_effect_in_the_next_call(change):
    model, x = create_called_model("Codec")
    before = model(x)
    change(model)
    assert_current(model, x)
    assert not model(x).allclose(before, atol=1e-3)


@pytest.mark.parametrize("name", ["Codec", "nonlinear Codec"])
def test_encoder_follows_each_parameter(name):
    for index in range(5):
        model, x = create_called_model(name)
        model.encode(x)
        list(model.parameters())[index].data.mul_(2)
        assert_current(model.encode, x)


def test_loop_that_changes_the_weights_rarely_rebuilds():
    model, x = create_called_model("Codec")
    with mock.patch.object(
        Program, "set_output", autospec=True, side_effect=Program.set_output
    ) as f:
        for _ in range(20):
            model.mean.add_(0.1)
            assert_current(model, x)
        assert f.call_count == 3
        model(x.repeat(128, 1))
        assert f.call_count == 4


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name):
    model, y = create_called_model(name)
    model, y = model.double(), y.double().requires_grad_()

    def compute_gradients(function):
        gradients = torch.autograd.grad(function(y).square().sum(), [y, *model.parameters()])
        return torch.cat([gradient.flatten() for gradient in gradients])

    assert_matches(compute_gradients(model), call_without_program(compute_gradients, model), 1e-9)


def test_backward_uses_the_values_of_the_forward_pass():
    model, x = create_called_model("Codec")
    with torch.inference_mode():
        overwritten = x.clone()
    weight, loss = model.networks.last, model(overwritten).sum()
    overwritten.numpy()[:] = 0
    expected = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), weight)[0]
    model.axes.mul_(2)
    model.train()
    assert_matches(torch.autograd.grad(loss, weight)[0], expected, 1e-4)


@pytest.mark.parametrize("name", ["Codec", "Refiner"])
def test_bits_do_not_depend_on_the_batch_or_the_threads(name, monkeypatch):
    model, y = create_case(name)
    expected = torch.stack([model(signal) for signal in y[:31]])
    for thread_count in (1, 3):
        monkeypatch.setattr("pycsx.ops.backend.get_thread_count", lambda n=thread_count: n)
        for count in (2, 5, 7, 8, 31):
            assert model(y[:count]).equal(expected[:count])
    assert model(y[:31].repeat(400, 1))[-31:].equal(expected)


def test_copies_are_independent_and_the_model_is_released():
    model, x = create_called_model("Codec")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.mean.add_(1)
        assert_current(other, x)
    reference = weakref.ref(model._program_cache)
    del model
    assert reference() is None


def test_untrained_model_raises():
    model = models.DeepInverse(torch.randn(4, 8), first_step="adjoint").eval()
    with pytest.raises(ValueError, match="not trained"):
        model(torch.zeros(4))
    model = models.Unrolled(sensing.Gaussian(4, (4, 4)), blocks=True).eval()
    with pytest.raises(ValueError, match="not trained"):
        model(torch.zeros(1, 1, 4))


@pytest.mark.parametrize("name", ["Codec", "Refiner"])
def test_repeated_calls_on_each_kind_of_array(name):
    model, y = create_called_model(name)
    array = y.numpy()
    unaligned = np.frombuffer(b"0" + array[0].tobytes(), np.float32, offset=1)
    inputs = [y[0], y[None], y.T.contiguous().T, y.double(), y.half(), array, array[::-1]]
    inputs += [array[0], unaligned, array.astype(">f4"), array.astype(int), np.ma.array(array)]
    for values in inputs * 2:
        assert_matches(model(values), call_without_program(model, values), 2e-3)
    before = model(array)
    model.mean.numpy()[0] += 10
    assert not np.allclose(model(array), before)
    assert_current(model, array)


def test_nan_and_empty_input_to_an_image_model():
    codec, x = perturb_weights(models.DeepCodec((2, 2))), torch.randn(2, 5, 6)
    expected = codec.encode(x)
    x[1, 0, 0] = torch.nan
    assert_matches(codec.encode(x)[0], expected[0])
    assert codec.encode(x)[1, 0, 0].isnan()
    assert codec.encode(x[:0]).shape == (0, 3, 3)


def test_repeated_call_warns():
    model, y = create_called_model("Refiner")
    model.residual_threshold.fill_(1e-9)
    for _ in range(2):
        with pytest.warns(models.UnexplainedWarning, match="2 of 2 signals") as caught:
            model(y.numpy())
        assert caught[0].filename == __file__


def assert_program_matches(function, values):
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        results = function(values), function(values)
    assert run.call_count == 2
    assert results[0].equal(results[1])
    assert_matches(results[0], call_without_program(function, values), 1e-10)


SIZES = st.tuples(st.integers(1, 30), st.integers(1, 30))


@given(st.sampled_from([(1, 2), (4, 4), (3, 2)]), st.integers(1, 3), st.sampled_from([3, 5]), SIZES)
def test_image_codec_of_any_size(ratio, channels, taps, size):
    codec = perturb_weights(models.DeepCodec(ratio, channels, taps))
    x = torch.randn(2, channels, *size, dtype=torch.float64)
    assert_program_matches(codec.encode, x)
    assert_program_matches(lambda y: codec.decode(y, size), codec.encode(x))


@pytest.mark.parametrize(
    ("block", "size", "options"),
    [
        ((5, 3), (5, 3), {}),
        ((4, 5), (40, 45), {"blocks": True}),
        ((4, 4), (8, 4), {"blocks": True, "learn_matrix": True}),
    ],
)
def test_unrolled(block, size, options):
    model = models.Unrolled(sensing.Gaussian(7, block), stages=3, channels=9, **options).double()
    x = torch.randn(2, *size, dtype=torch.float64)
    model.initialize(x, y := model.measure(x).detach())
    assert_program_matches(perturb_weights(model), y)
    weight = model.denoisers[0].mix.weight
    actual, expected = (
        torch.autograd.grad(output.square().sum(), weight)[0]
        for output in (model(y), call_without_program(model, y))
    )
    assert_matches(actual, expected, 1e-9)
    model.residual_threshold.fill_(model.recover_with_residual(y)[1].mean().item() / 3)
    with pytest.warns(models.UnexplainedWarning, match="1 of 2 signals"):
        model(y)


def test_threads_share_a_large_image_without_changing_its_bits(monkeypatch):
    codec, x = perturb_weights(models.DeepCodec((2, 2))), torch.randn(190, 200)
    expected = codec(x)
    monkeypatch.setattr("pycsx.ops.backend.get_thread_count", lambda: 3)
    assert codec(x).equal(expected)
    assert_matches(expected, codec.to_torch()(x))
