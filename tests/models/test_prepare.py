"""`prepare` on the CPU, against the same model in float64 or in plain torch."""

import concurrent.futures
import copy
import functools
import pickle
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import torch
import torch.nn.utils.prune
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import models, sensing
from pycsx.models.inference.program_cache import ProgramCache
from tests.helpers import compute_error, make_smooth_signals, make_sparse_signals
from tests.models.test_user_models import LearnedISTA, LinearCodec, MeanSignal

LENGTH = 60  # not a multiple of any vector width
OPERATORS = {
    "real": lambda: sensing.Gaussian(27, LENGTH),
    "complex": lambda: sensing.Gaussian(19, LENGTH, complex=True),
    "tall": lambda: sensing.Gaussian(70, LENGTH),
    "DCT": lambda: sensing.DCT(sensing.random_mask(LENGTH, 30)),
    "Fourier": lambda: sensing.Fourier(sensing.random_mask(LENGTH, 30), real=True),
}
CODECS = {
    "PCA": lambda: models.PCA(LENGTH, 9),
    "Codec": lambda: models.Codec(LENGTH, 9, width=20),
    "nonlinear Codec": lambda: models.Codec(LENGTH, 9, nonlinear_encoder=True, stages=1),
    "DeepCodec": lambda: models.DeepCodec(8),
}
RECOVERIES = {
    "LinearMMSE": models.LinearMMSE,
    "SDA": models.SDA,
    "Refiner": functools.partial(models.Refiner, stages=2),
    "DeepInverse": models.DeepInverse,
    "adjoint DeepInverse": functools.partial(models.DeepInverse, first_step="adjoint"),
    **{
        variant: functools.partial(models.LISTA, layers=4, variant=variant)
        for variant in ("lvamp", "lamp", "alista", "cp", "original")
    },
    "LISTA in a basis": functools.partial(models.LISTA, layers=4, basis="dct"),
}


@torch.no_grad()
def perturb_weights(model, scale=0.02):
    """Stands in for training, after which no layer is zero."""
    for parameter in model.parameters():
        parameter.add_(scale * torch.randn_like(parameter))
    return model.eval()


@functools.cache
def create_case(name, operator="real"):
    """A model that tests must not modify, and inputs like those that it was initialized on."""
    torch.manual_seed(0)
    x = make_smooth_signals(200, LENGTH) + 0.1 * torch.randn(200, LENGTH) + 2
    if name in CODECS:
        model, y = CODECS[name](), x
    else:
        model = RECOVERIES[name](OPERATORS[operator]())
        x = make_sparse_signals(200, LENGTH) if isinstance(model, models.LISTA) else x
        y = model.A(x)
        y = y + 0.01 * torch.randn_like(y)
    if name != "alista":  # whose search takes seconds
        model.initialize(x, y)
    perturb_weights(model).fit_residual_threshold(y)
    return model, y


def call_natively(prepared, method, values, *arguments):
    """Call twice, and require that the second call runs none of the model's code."""
    first = getattr(prepared, method)(values, *arguments)
    with mock.patch("pycsx.models.inference.prepared.get_function", side_effect=AssertionError):
        second = getattr(prepared, method)(values, *arguments)
    assert (first == second).all()
    return second


def call_without_program(function, *arguments):
    with mock.patch.multiple(ProgramCache, run=lambda *_: None, repeat_call=lambda *_: None):
        return function(*arguments)


def assert_matches(actual, expected, tolerance=2e-5):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert actual.shape == expected.shape
    assert compute_error(torch.as_tensor(actual), torch.as_tensor(expected)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CODECS)
def test_codec_gives_the_models_results(name, dtype):
    codec, x = create_case(name)
    prepared, x = pycsx.prepare(codec), x[:3].to(dtype)
    codec = copy.deepcopy(codec).train()  # in which it runs no program
    tolerance, y = 100 * torch.finfo(dtype).eps, codec.encode(x)
    assert_matches(call_natively(prepared, "encode", x), y, tolerance)
    y = y.detach()
    assert_matches(call_natively(prepared, "decode", y, LENGTH), codec.decode(y, LENGTH), tolerance)
    assert_matches(call_natively(prepared, "__call__", x), codec(x), tolerance)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("name", RECOVERIES)
def test_recovery_gives_the_models_results(name, operator):
    model, y = create_case(name, operator)
    model = copy.deepcopy(model).double()
    y = y[:3].to(torch.complex128 if y.is_complex() else torch.float64)
    expected = call_without_program(model, y)
    assert_matches(call_natively(pycsx.prepare(model), "__call__", y), expected, 1e-9)
    assert_matches(model(y), expected, 1e-9)


@pytest.mark.parametrize("name", ["Codec", "DeepInverse", "lvamp"])
def test_every_back_end(device, name):
    model, y = create_case(name)
    prepared = pycsx.prepare(copy.deepcopy(model).to(device))
    assert compute_error(prepared(y[:1].to(device)), model(y[:1])) < 1e-4


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 50), st.integers(1, 300), st.booleans())
def test_deepcodec_of_any_size(ratio, channels, taps, length, all_relu):
    codec = perturb_weights(models.DeepCodec(ratio, channels, taps, all_relu))
    codec.normalization.uniform_(1, 2)
    x = 3 + torch.randn(2, channels, length)
    prepared, reference = pycsx.prepare(codec), codec.to_torch().double()
    assert compute_error(call_natively(prepared, "__call__", x), reference(x.double())) < 1e-5
    y = codec.encode(x).detach()
    assert compute_error(prepared.decode(y), reference.decode(y.double())) < 1e-5


@pytest.mark.parametrize("name", ["Codec", "DeepCodec", "Refiner", "lvamp"])
def test_array_types_shapes_and_layouts(name):
    model, y = create_case(name)
    prepared, array = pycsx.prepare(model), y.numpy()
    unaligned = np.frombuffer(b"0" + array[0].tobytes(), np.float32, offset=1)
    inputs = [
        y[0],
        y[:4].view(2, 2, -1),
        y[:40],
        y[:2].T.contiguous().T,
        y[0].double(),
        y[0].half(),
    ]
    inputs += [array[0], array[3:0:-1], array[0].astype(">f8"), unaligned, np.ma.array(array[0])]
    for values in inputs:
        assert_matches(prepared(values), model(values), 1e-4)
    assert prepared(y[:0]).shape == (0, LENGTH)
    assert_matches(prepared(da.from_array(array[:4], (2, -1))).compute(), model(array[:4]), 1e-4)


def test_integer_samples_and_patches():
    codec = perturb_weights(models.Codec((6, 10), 9))
    prepared, x = pycsx.prepare(codec), np.arange(120, dtype=np.int16)
    for values in (x.reshape(2, 6, 10), x.reshape(2, 60), x[:60].reshape(6, 10)):
        assert_matches(call_natively(prepared, "__call__", values), codec(values))


def test_real_operator_with_complex_measurements():
    model, y = create_case("lvamp")
    y = torch.complex(y[0], y[0])
    assert_matches(
        call_natively(pycsx.prepare(model), "__call__", y), model.recover(y[None])[0], 1e-3
    )


@pytest.mark.parametrize("name", ["Codec", "DeepCodec", "DeepInverse"])
def test_small_batches_do_not_change_a_signals_bits(name, monkeypatch):
    model, y = create_case(name)
    prepared = pycsx.prepare(model)
    expected = torch.stack([prepared(signal) for signal in y[:16]])
    monkeypatch.setattr(pycsx.ops.backend, "get_thread_count", lambda: 3)
    assert prepared(y[:16]).equal(expected)
    assert prepared(y[0]).equal(expected[0])


def test_threads_share_one_large_signal_without_changing_its_bits(monkeypatch):
    prepared, x = pycsx.prepare(perturb_weights(models.Codec(1030, 520))), torch.randn(1030)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(pycsx.ops.backend, "get_thread_count", lambda n=thread_count: n)
        results.append(prepared(x))
    assert results[0].equal(results[1])
    assert_matches(results[0], call_without_program(prepared.copy_model(), x))


@pytest.mark.parametrize("name", ["DeepCodec", "Refiner", "lvamp"])
def test_non_finite_and_zero_signals(name):
    model, y = create_case(name)
    prepared, y = pycsx.prepare(model), y[:3].clone()
    y[1] = 0
    torch.testing.assert_close(prepared(y), model(y), atol=1e-4, rtol=1e-4)
    y[2, 5] = torch.nan
    torch.testing.assert_close(prepared(y), model(y), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["Refiner", "adjoint DeepInverse", "lvamp"])
def test_residual_check(name):
    model, y = create_case(name)
    model, y = copy.deepcopy(model), y[:3].clone()
    y[:2] = torch.randn(2, y.shape[1])
    residuals = model.recover_with_residual(y)[1].detach().sort().values
    for count in (1, 2):
        model.residual_threshold.fill_(residuals[-count] / 3.01)
        with pytest.warns(models.UnexplainedWarning, match=f"{count} of 3 signals") as caught:
            call_natively(pycsx.prepare(model), "__call__", y)
        assert (caught[0].filename, caught[0].message.count) == (__file__, count)


@pytest.mark.parametrize(
    ("name", "values", "error", "message"),
    [
        ("Refiner", torch.zeros(28), ValueError, r"y must have shape \(..., 27\)"),
        ("Refiner", torch.zeros(27, 1), ValueError, r"y must have shape \(..., 27\)"),
        ("Refiner", torch.zeros(27, dtype=torch.complex64), TypeError, "y must be real"),
        ("Codec", np.zeros((2, 30)), ValueError, r"x must have shape \(..., 60\)"),
        ("Codec", np.full(60, "a"), TypeError, "x must hold numbers"),
        ("Codec", [0.0] * 60, TypeError, "x must be a tensor or a NumPy array"),
        ("DeepCodec", torch.zeros(()), ValueError, "x must have shape"),
    ],
)
def test_invalid_input_gets_the_models_error(name, values, error, message):
    with pytest.raises(error, match=message):
        pycsx.prepare(create_case(name)[0])(values)


def test_invalid_models():
    with pytest.raises(TypeError, match=r"model must be a pycsx\.models\.Model, got Linear"):
        pycsx.prepare(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="not trained"):
        pycsx.prepare(models.SDA(torch.randn(4, 8)))(torch.zeros(4))


def test_nothing_can_change_a_prepared_model():
    model, y = create_case("Refiner")
    model = copy.deepcopy(model).train()
    prepared, expected = pycsx.prepare(model), model(y[:20]).detach()
    assert pycsx.prepare(prepared) is prepared
    assert model.training
    for tensor in (model.gain, prepared.gain, prepared.networks.last, prepared.copy_model().mean):
        tensor.data.zero_()
    with pytest.raises(AttributeError, match="immutable"):
        prepared.stages = 1
    with pytest.raises(AttributeError, match="no method 'double'"):
        prepared.double()
    assert_matches(prepared(y[:20]), expected)
    first = prepared(y[0])
    prepared(y[1])
    assert_matches(first, expected[0])
    edited = prepared.copy_model()  # must not reuse the weights that `prepared` has folded
    edited.backprojection_deltas.data.add_(0.1)
    assert compute_error(edited(y[:20]), expected) > 1e-3
    assert prepared.get_config() == model.get_config()
    assert pickle.loads(pickle.dumps(prepared))(y[0]).equal(first)


def test_concurrent_calls_with_more_shapes_than_the_cache_holds():
    codec = create_case("DeepCodec")[0]
    prepared, signals = pycsx.prepare(codec), [torch.randn(n) for n in range(1, 81)] * 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for signal, result in zip(signals, pool.map(prepared, signals), strict=True):
            assert_matches(result, codec(signal), 1e-4)


def test_global_modes_do_not_change_results():
    codec, x = create_case("Codec")
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        prepared = pycsx.prepare(codec)
        result = prepared(x[0])
    assert_matches(result, codec(x[0]))
    x = x[0].clone().requires_grad_()
    actual, expected = (torch.autograd.grad(f(x).square().sum(), x)[0] for f in (prepared, codec))
    assert_matches(actual, expected)


def test_long_signals_run_the_models_kernels():
    codec, x = create_case("DeepCodec")[0], torch.randn(40_000)
    assert pycsx.prepare(codec)(x).equal(codec(x))
    model, y = models.LISTA(sensing.Hadamard(sensing.random_mask(2048, 512)), 2).eval(), x[:512]
    assert pycsx.prepare(model)(y).equal(model(y))


def test_overrides_hooks_and_pruning_are_kept():
    class HalvedPCA(models.PCA):
        def recover(self, y):
            return super().recover(y) / 2

    x = torch.randn(LENGTH)
    hooked, patched = models.PCA(LENGTH, 9), models.PCA(LENGTH, 9)
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    patched.forward = torch.neg
    pruned = torch.nn.utils.prune.l1_unstructured(models.DeepCodec(4), "decoder", 0.5)
    for model in (HalvedPCA(LENGTH, 9), hooked, patched, pruned):
        assert_matches(pycsx.prepare(model)(x), model(x))


def test_models_without_a_program():
    A, x = sensing.Gaussian(16, (8, 8)), torch.randn(20, 8, 8)
    unrolled = models.Unrolled(A, stages=1, channels=4)
    unrolled.initialize(x, A(x))
    cases = [(unrolled.eval(), A(x[0])), (LearnedISTA(A), A(x[0])), (MeanSignal(8), x[0])]
    for model, values in cases:
        assert_matches(pycsx.prepare(model)(values.numpy()), model(values.numpy()))
    codec, y = models.DeepCodec((2, 2)).eval(), torch.randn(4, 4)
    assert_matches(pycsx.prepare(codec).decode(y, [7, 8]), codec.decode(y, [7, 8]))
    codec = LinearCodec(8, 3)
    prepared = pycsx.prepare(codec)
    assert_matches(prepared.decode(prepared.encode(x[0])), codec(x[0]))
    assert not prepared(x[0]).requires_grad
