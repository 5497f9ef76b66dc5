"""LinearMMSE, and the models that build on it."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import pycsx
from pycsx import models, sensing
from tests.helpers import compute_error, make_smooth_signals

MODEL_CLASSES = [models.LinearMMSE, models.SDA, models.DeepInverse, models.Refiner]


def make_step_signals(count, length=48):
    return (torch.randn(count, length) * (torch.rand(count, length) < 0.06)).cumsum(dim=1) + 1


def make_randomized_model():
    """A DeepInverse in which every weight and statistic matters."""
    model = models.DeepInverse(sensing.Gaussian(12, 48))
    model.initialize(x := make_step_signals(100), model.A(x))
    with torch.no_grad():
        for tensor in (model.scales, model.shifts, *model.running_statistics):
            tensor.uniform_(0.5, 1.5)
        model.filters.normal_(0, 0.03)
    return model.double(), model.A(x[:6]).double()


def make_paper_network(model):
    """Build the same network from torch.nn modules."""
    layers, first = [], 0
    rows = iter(model.filters.detach().split([32, 512, 512, 512, 16]))
    for ins, outs in [(1, 32), (32, 16), (16, 32), (32, 16), (16, 1)]:
        layers.append(conv := nn.Conv1d(ins, outs, 125, padding="same", bias=outs == 1).double())
        conv.weight.data = next(rows).view(outs, ins, 125).clone()
        if outs > 1:
            layers += [norm := nn.BatchNorm1d(outs).double(), nn.LeakyReLU(0.01)]
            tensors = model.scales, model.shifts, *model.running_statistics
            for name, tensor in zip(
                ("weight", "bias", "running_mean", "running_var"), tensors, strict=True
            ):
                getattr(norm, name).data = tensor[first : first + outs].detach().clone()
            first += outs
    conv.bias.data = model.shifts[-1:].detach().clone()
    return nn.Sequential(*layers).train(model.training)


def test_linear_mmse_is_the_least_squares_regression():
    A, x = sensing.Gaussian(12, 48), make_step_signals(200).double().numpy()
    y = A(x) + 0.1 * np.random.default_rng(0).standard_normal((200, 12))
    pycsx.fit(model := models.LinearMMSE(A).double(), x, y=y, validation=0, calibration=0)
    np.testing.assert_allclose(model(y), LinearRegression().fit(y, x).predict(y), atol=1e-8)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("first_step", ["mmse", "adjoint"])
def test_deepinverse_is_the_papers_network(first_step, training):
    model, y = make_randomized_model()
    model.train(training).first_step = first_step
    network, reference, A = make_paper_network(model), model.to_torch(), model.A.to_dense()
    start = (y - model.mean_y) @ model.gain + model.mean if first_step == "mmse" else y @ A
    (offset, scale), (out_offset, out_scale) = model.normalization
    expected = network(((start - offset) / scale)[:, None])[:, 0] * out_scale + out_offset
    expected = start + expected - expected @ A.T @ model.gain if first_step == "mmse" else expected
    actual = model(y)
    assert compute_error(actual, expected) < 1e-10
    assert compute_error(reference(y), expected) < 1e-10
    assert compute_error(model.running_statistics[1, :32], network[1].running_var) < 1e-10
    (actual.square().sum() + expected.square().sum()).backward()
    grads = [layer.weight.grad.view(-1, 125) for layer in network[::3]]
    assert compute_error(model.filters.grad, torch.cat(grads)) < 1e-8
    assert compute_error(model.scales.grad[:32], network[1].weight.grad) < 1e-8
    assert model.filters.numel() == 198_000


def test_deepinverse_on_each_backend(device):
    model, y = make_randomized_model()
    expected = model.eval().to_torch()(y[:2])
    with torch.no_grad():
        assert compute_error(model.float().to(device)(y[:2].float().to(device)), expected) < 1e-4


@torch.no_grad()
def test_folded_filters_follow_edits_through_data():
    model, y = make_randomized_model()
    before = model.eval()(y)
    model.running_statistics.data[1] *= 4
    model.filters.data[:32] *= -1
    assert compute_error(model(y), model.to_torch()(y)) < 1e-10 < compute_error(model(y), before)


@pytest.mark.parametrize(("model_class", "epochs"), [(models.DeepInverse, 2), (models.Refiner, 2)])
def test_starts_as_linear_mmse_and_trains_to_a_lower_error(model_class, epochs):
    A, x, new = sensing.Gaussian(20, 48), make_step_signals(3500), make_step_signals(200)
    start = pycsx.fit(linear := models.LinearMMSE(A), x).validation_loss[0]
    history = pycsx.fit(model := model_class(A), x, epochs=epochs)
    assert history.validation_loss[0] == pytest.approx(start, rel=1e-3)
    assert compute_error(model(A(new)), new) ** 2 < 0.85 * compute_error(linear(A(new)), new) ** 2


def test_sda_learns():
    history = pycsx.fit(
        models.SDA(sensing.Gaussian(20, 48)), 1e3 * make_step_signals(600), epochs=60
    )
    assert history.validation_loss[0] > 0.8 > 0.35 > history.validation_loss[-1]


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_a_loaded_model_warns_of_the_wrong_matrix(model_class, tmp_path):
    A, x = sensing.Gaussian(24, 48), make_smooth_signals(650, 48) + 0.05 * torch.randn(650, 48)
    pycsx.fit(model := model_class(A), x[50:], epochs=1, validation=0.6)
    pycsx.save(model, tmp_path / "model")
    loaded, y = pycsx.load(tmp_path / "model"), A(x[:50])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(loaded(y), model(y))
        loaded(100 * y)
    with pytest.warns(models.UnexplainedWarning, match="(4[5-9]|50) of 50 signals"):
        loaded(sensing.Gaussian(24, 48, seed=1)(x[:50]))


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_complex_measurements_of_real_patches(model_class):
    A = sensing.Fourier(sensing.random_mask((4, 6), 10))
    x = (torch.randn(150, 3) @ torch.randn(3, 24)).view(-1, 4, 6)
    pycsx.fit(model := model_class(A), x, epochs=1)
    assert (actual := model(A(x))).shape == x.shape
    assert model_class is models.SDA or compute_error(actual, x) < 1e-3


def test_bad_input():
    A = sensing.Gaussian(12, 48)
    with pytest.raises(ValueError, match="at least 24 training signals"):
        pycsx.fit(models.LinearMMSE(A), make_step_signals(20))
    with pytest.raises(TypeError, match="x must be real"):
        pycsx.fit(models.Refiner(A), make_step_signals(100) * 1j)
    with pytest.raises(ValueError, match="first_step must be"):
        models.DeepInverse(A, "pinv")
    with pytest.raises(ValueError, match=r"at most 2\^28"):
        models.DeepInverse(sensing.DCT(sensing.random_mask(1 << 16, 1 << 14)))
