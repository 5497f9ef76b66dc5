import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pycsx
from pycsx import models, sensing
from tests.helpers import make_smooth_signals

CODECS = {
    "two channels": lambda: models.DeepCodec(4, channels=2, taps=9),
    "PCA": lambda: models.PCA(64, 12),
    "patches": lambda: models.Codec((2, 64), 12, nonlinear_encoder=True, stages=1),
}
RECOVERIES = {
    "LISTA": lambda A: models.LISTA(A, layers=1, basis="db2"),
    "LISTA-CP": lambda A: models.LISTA(A, layers=1, variant="cp"),
    "DeepInverse": models.DeepInverse,
    "LinearMMSE": models.LinearMMSE,
    "Refiner": lambda A: models.Refiner(A, stages=1),
    "Unrolled": lambda A: models.Unrolled(A, (8, 8), stages=1, channels=4),
    "SDA": models.SDA,
}


def run_onnx(path, values):
    session = onnxruntime.InferenceSession(str(path))
    return session.run(None, {session.get_inputs()[0].name: values})[0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", CODECS)
def test_exports_a_codec(tmp_path, name):
    model = CODECS[name]()
    x = 20 * make_smooth_signals(100, 64, (2,) if name in ("two channels", "patches") else ()) + 100
    pycsx.fit(model, x, epochs=2)
    parts = ("whole", "encoder", "decoder") if name == "PCA" else ("encoder", "decoder")
    for part in parts:
        assert pycsx.export_onnx(model, tmp_path / part, part, x.shape[1:]) < 1e-4
    for batch in (x[:1].numpy(), torch.cat([x] * 5).numpy()):
        if "whole" in parts:
            assert_close(run_onnx(tmp_path / "whole", batch), model(batch))
        assert_close(y := run_onnx(tmp_path / "encoder", batch), model.encode(batch))
        assert_close(run_onnx(tmp_path / "decoder", y), model(batch))


@pytest.mark.parametrize("name", RECOVERIES)
@pytest.mark.filterwarnings("ignore:the trained model does worse")
def test_exports_a_recovery_model(tmp_path, name):
    A, x = torch.randn(32, 64), make_smooth_signals(100)
    model = RECOVERIES[name](A)
    pycsx.fit(model, x.view(-1, *model.A.signal_shape), epochs=1, snr_db=30)
    pycsx.export_onnx(model, tmp_path / "m")
    for y in ((x[:1] @ A.T).numpy(), (torch.cat([x] * 3) @ A.T).numpy()):
        assert_close(run_onnx(tmp_path / "m", y), model(y))


def test_the_command_keeps_the_metadata_and_logs_nothing(command, caplog, monkeypatch):
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    model = models.DeepCodec()
    model.metadata["units"] = "mV"
    pycsx.save(model, "m")
    assert (
        json.loads(command("export m --part encoder --shape 1001 -o e --json"))["difference"] < 1e-4
    )
    assert run_onnx("e", np.ones((3, 1001), "f4")).shape == (3, 126)
    assert json.loads(onnx.load("e").metadata_props[0].value)["units"] == "mV"
    assert "torchvision" not in caplog.text and "Skipping" not in caplog.text


def test_nothing_is_written_for_what_cannot_be_exported(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="must have a real A"):
        pycsx.export_onnx(models.LISTA(sensing.Fourier(torch.arange(16) < 8)), tmp_path / "m")
    with pytest.raises(ValueError, match="part must be whole for a LISTA"):
        pycsx.export_onnx(models.LISTA(torch.randn(8, 16)), tmp_path / "m", "encoder")
    other = models.DeepCodec(4).to_torch()
    monkeypatch.setattr(models.DeepCodec, "to_torch", lambda self: other)
    with pytest.raises(ValueError, match="ONNX Runtime must agree"):
        pycsx.export_onnx(models.DeepCodec(), tmp_path / "m")
    assert not list(tmp_path.iterdir())
