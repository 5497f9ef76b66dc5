"""Models and solvers that are defined outside the package."""

import dask.array as da
import numpy as np
import pytest
import torch
from torch import nn

import pycsx
from pycsx import models, sensing, uq
from tests.helpers import compute_error, make_smooth_signals, make_sparse_signals, run_python


class LearnedISTA(models.Recovery):
    default_learning_rate = 0.05

    def __init__(self, A, layers=8):
        super().__init__(A)
        self.step = 1 / self.A.compute_squared_norm_bound()
        self.log_thresholds = nn.Parameter(torch.full((layers,), -5.0))

    def get_config(self):
        return {"layers": len(self.log_thresholds)}

    def recover(self, y):
        A, x = self.A, y.new_zeros(y.shape[0], self.A.shape[1])
        for threshold in self.log_thresholds.exp():
            x = x + self.step * A.apply_adjoint(y - A.apply(x))
            x = x.sign() * (x.abs() - threshold).relu()
        return x


class LinearCodec(models.CodecModel):
    default_learning_rate = 0.02

    def __init__(self, length, measurements):
        super().__init__(length, measurements)
        self.encoder = nn.Linear(self.length, measurements, bias=False)
        self.decoder = nn.Linear(measurements, self.length)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, y, length=None):
        return self.decoder(y)


class MeanSignal(models.Model):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("mean", torch.zeros(length))

    def get_config(self):
        return {"length": len(self.mean)}

    def initialize_from_data(self, x, y):
        self.mean.copy_(x.mean(dim=0))

    def forward(self, x):
        return (x + self.mean) / 2


def check_file_and_dask_round_trip(model, inputs, path):
    pycsx.save(model, path)
    loaded, inputs = pycsx.load(path), inputs.double().numpy()
    assert type(loaded) is type(model)
    np.testing.assert_array_equal(loaded(inputs), model(inputs))
    lazy = loaded(da.from_array(inputs, chunks=7))
    np.testing.assert_allclose(lazy.compute(), model(inputs), atol=1e-5)
    return loaded


@pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")
@pytest.mark.parametrize(
    "A", [sensing.Gaussian(20, 32), sensing.Hadamard(sensing.random_mask(32, 20))], ids=repr
)
def test_a_recovery_model_trains_saves_and_calibrates(A, tmp_path):
    x, model = make_sparse_signals(500, 32), LearnedISTA(A, layers=6)
    losses = pycsx.fit(model, x, snr_db=40, epochs=12).validation_loss
    assert losses[-1] < 0.95 * losses[0]
    y = A(x) + 0.003 * torch.randn(500, 20)
    loaded = check_file_and_dask_round_trip(model, y[:20], tmp_path / "model")
    assert torch.equal(loaded.intervals(y[:20]).radius, model.intervals(y[:20]).radius)
    intervals = uq.calibrate(loaded, A, x[:300], y[:300])(y[300:], level=0.9)
    assert ((intervals.center - x[300:]).abs() <= intervals.radius).float().mean() > 0.85


def test_a_codec_trains_saves_calibrates_and_exports(tmp_path):
    x, codec = torch.randn(400, 3) @ torch.randn(3, 16), LinearCodec(16, 4)
    pycsx.fit(codec, x, epochs=40)
    assert compute_error(codec(x), x) < 0.1
    loaded = check_file_and_dask_round_trip(codec, x[:20], tmp_path / "codec")
    matrix = loaded.encoder.weight.detach()
    y = x @ matrix.T + 0.01 * torch.randn(400, 4)
    intervals = uq.calibrate(loaded.decode, matrix, x[:300], y[:300])(y[300:], level=0.9)
    assert ((intervals.center - x[300:]).abs() <= intervals.radius).float().mean() > 0.8
    with torch.autocast("cpu", torch.bfloat16):
        assert codec.encode(x).dtype is torch.float32
    assert pycsx.export_onnx(codec, tmp_path / "encoder.onnx", "encoder") < 1e-5


def test_a_plain_model_without_parameters_is_refitted(tmp_path):
    model, x = MeanSignal(8), torch.randn(50, 8)
    for offset in (1, -5):
        pycsx.fit(model, x + offset, validation=0)
        torch.testing.assert_close(model.mean, x.mean(dim=0) + offset)
    check_file_and_dask_round_trip(model, x, tmp_path / "model")


def test_evaluate_and_phase_transition_accept_registered_methods():
    @models.register_method
    def pseudoinverse(A, y):
        return y @ torch.linalg.pinv(A.to_dense(y.dtype)).T

    methods = ["LearnedISTA", "linearcodec", LinearCodec, "pseudoinverse"]
    result = pycsx.evaluate(make_smooth_signals(200, 16), 1, methods, epochs=15)
    errors = {score.method: score.nmse for score in result.scores}
    assert errors["linearcodec"] == errors["LinearCodec"] < 0.2
    assert errors["pseudoinverse"] < 1e-4 < errors["LearnedISTA"] < 1
    for name in ("pseudoinverse", "linear-mmse"):
        diagram = pycsx.phase_transition(name, 20, [0.5, 1], [0.3], trials=4)
        assert diagram.success.tolist() == [[0], [1]]


def test_a_built_in_name_is_not_replaced(tmp_path):
    class Codec(LinearCodec):
        pass

    assert models.get_method("codec").resolve() is models.Codec
    with pytest.raises(TypeError, match="registered class, got Codec"):
        pycsx.save(Codec(8, 2), tmp_path / "model")
    with pytest.raises(ValueError, match="must differ from those of the built-in"):
        models.register_method(Codec)
    models.register_method(Codec, "renamed")
    pycsx.save(Codec(8, 2), tmp_path / "model")
    assert type(pycsx.load(tmp_path / "model")) is Codec


def test_the_registry_is_listed_without_torch():
    code = "import sys, pycsx.models as m; print(m.list_methods()[0].name, 'torch' in sys.modules)"
    assert run_python(code) == "lasso False"
