"""A whole `fit`, model files and ONNX export, against plain torch."""

import hashlib
import os

import onnxruntime
import pytest
import safetensors.torch
import torch

import pycsx
from bench import problems
from pycsx import models

pytestmark = pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")

BATCH_SIZE, CHECK_INTERVAL = 64, 25
MAX_ERROR_RATIO = 10**0.01  # 0.1 dB


def compute_error(network, x, y):
    return (network(y) - x).square().mean()


def compare_fits(compare_with_peers, run_fit, create_peer, x, y, max_steps):
    """The peer starts from the same weights, and is told the error at which to stop.

    `run_fit` returns the model and its history, and `create_peer` a network and its optimizer.
    """
    model, history = run_fit()
    held_out = history.validation_indices
    excluded = {*held_out, *history.calibration_indices}
    indices = torch.tensor([index for index in range(len(x)) if index not in excluded])
    with torch.no_grad():
        target = MAX_ERROR_RATIO * compute_error(model, x[held_out], y[held_out])

    def run_loop():
        network, optimizer = create_peer()
        rates = [group["lr"] for group in optimizer.param_groups]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, max_steps, pct_start=0.1)
        for step in range(max_steps):
            if step % CHECK_INTERVAL == 0:
                with torch.no_grad():
                    if compute_error(network, x[held_out], y[held_out]) <= target:
                        break
            batch = indices[torch.randint(len(indices), (BATCH_SIZE,))]
            optimizer.zero_grad()
            compute_error(network, x[batch], y[batch]).log().backward()
            optimizer.step()
            schedule.step()

    compare_with_peers(run_fit, {"torch": run_loop})


@pytest.mark.parametrize(
    "case", [problems.Case(32, 64, 8, 0), problems.Case(100, 200, 35, 0)], ids="{0.m}x{0.n}".format
)
def test_fit_lista(compare_with_peers, case):
    problem = case.make(3000)
    A, x, y = (torch.tensor(array).float() for array in (problem.A, problem.x, problem.y))

    def run_fit():
        return (model := models.LISTA(A)), pycsx.fit(model, x, y=y)

    def create_peer():
        (model := models.LISTA(A)).initialize(x, y)
        stock = model.to_torch()
        schedule, prior = stock.schedule, stock.prior
        deltas = torch.zeros_like(schedule).requires_grad_(), torch.zeros(2, 2, 1).requires_grad_()

        def recover(y):
            stock.schedule, stock.prior = schedule * deltas[0].exp(), prior * deltas[1].exp()
            return stock(y)

        return recover, torch.optim.Adam(deltas, model.default_learning_rate, fused=True)

    compare_fits(compare_with_peers, run_fit, create_peer, x, y, models.LISTA.default_steps)


def test_fit_deepcodec(compare_with_peers):
    """Its default of 10,000 steps takes minutes, so this has 150."""
    x = torch.randn(1100, 256).cumsum(dim=1).sin() + torch.randn(1100, 256).cumsum(dim=1) / 8

    def run_fit():
        return (model := models.DeepCodec()), pycsx.fit(model, x, epochs=10)

    def create_peer():
        (model := models.DeepCodec()).initialize(x, x)
        stock = model.to_torch()
        return stock, torch.optim.Adam(stock.parameters(), 3e-3, fused=True)

    compare_fits(compare_with_peers, run_fit, create_peer, x, x, 600)


STORED_MODELS = {
    "0.5 MB": lambda: models.LISTA(torch.randn(250, 500)),
    "25 MB": lambda: models.LISTA(torch.randn(250, 500), variant="original"),
}


def save_with_checksum(state, path):
    """What `pycsx.save` guarantees: a checksum, and an atomic, durable write."""
    hasher = hashlib.sha256()
    for name in sorted(state):
        hasher.update(state[name].numpy())
    temporary = path.with_suffix(".part")
    safetensors.torch.save_file(state, temporary, {"sha256": hasher.hexdigest()})
    with temporary.open("rb") as file:
        os.fsync(file.fileno())
    temporary.replace(path)


@pytest.mark.parametrize("size", STORED_MODELS)
def test_save(compare_with_peers, tmp_path, size):
    model = STORED_MODELS[size]()
    compare_with_peers(
        lambda: pycsx.save(model, tmp_path / "model"),
        {"safetensors": lambda: save_with_checksum(model.state_dict(), tmp_path / "peer")},
    )


@pytest.mark.parametrize("size", STORED_MODELS)
def test_load(compare_with_peers, tmp_path, size):
    """The peer verifies a checksum too, but fills a module that already exists."""
    model = STORED_MODELS[size]()
    pycsx.save(model, tmp_path / "model")
    save_with_checksum(model.state_dict(), tmp_path / "peer")

    def load_with_checksum():
        state, hasher = safetensors.torch.load_file(tmp_path / "peer"), hashlib.sha256()
        for name in sorted(state):
            hasher.update(state[name].numpy())
        model.load_state_dict(state)

    compare_with_peers(lambda: pycsx.load(tmp_path / "model"), {"safetensors": load_with_checksum})


@pytest.mark.parametrize("name", ["DeepCodec", "LISTA"])
@pytest.mark.filterwarnings("ignore")
def test_export_onnx(compare_with_peers, tmp_path, name):
    """The peer checks its graph too. The deprecated tracer would fix DeepCodec's batch size."""
    model = models.DeepCodec() if name == "DeepCodec" else models.LISTA(torch.randn(256, 512))
    example, path = torch.randn(5, 512 if name == "DeepCodec" else 256), tmp_path / "model.onnx"
    peer, options = (
        "TorchScript",
        {"dynamo": False, "opset_version": 18, "dynamic_axes": {"x": {0: "batch"}}},
    )
    if name == "DeepCodec":
        peer, options = "torch.export", {"dynamic_shapes": ({0: "batch"},), "verbose": False}

    def run_peer():
        torch.onnx.export(model.to_torch(), (example[:2],), path, input_names=["x"], **options)
        return onnxruntime.InferenceSession(path).run(None, {"x": example.numpy()}), model(example)

    pycsx.export_onnx(models.DeepCodec(), path)  # imports the exporter, which takes seconds
    compare_with_peers(lambda: pycsx.export_onnx(model, path), {peer: run_peer})
