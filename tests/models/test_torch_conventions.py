"""What every model must do as a torch module."""

import copy
import functools

import dask.array as da
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import pycsx
from pycsx import models, sensing
from tests.helpers import compute_error, make_smooth_signals

pytestmark = pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")


def make_matrix(seed=0, complex=False):
    return sensing.Gaussian(8, (4, 4), seed, complex=complex)


def make_hadamard(seed=0):
    return sensing.Hadamard(sensing.random_mask((4, 4), 8, seed=seed))


RECOVERY_MODELS = {
    "lvamp": lambda A: models.LISTA(A, 2),
    "cp": lambda A: models.LISTA(A, 2, "cp", basis="dct"),
    "linear-mmse": models.LinearMMSE,
    "sda": models.SDA,
    "refiner": lambda A: models.Refiner(A, 1, 8),
    "deepinverse": models.DeepInverse,
    "unrolled": lambda A: models.Unrolled(A, stages=2, channels=4),
}
MODELS = {
    **{name: lambda make=make: make(make_matrix()) for name, make in RECOVERY_MODELS.items()},
    "lista-hadamard": lambda: models.LISTA(make_hadamard(), 2, "lamp"),
    "deepinverse-hadamard": lambda: models.DeepInverse(make_hadamard(), "adjoint"),
    "unrolled-blocks": lambda: models.Unrolled(
        make_matrix(), blocks=True, learn_matrix=True, stages=1, channels=4
    ),
    "pca": lambda: models.PCA((4, 4), 5),
    "codec": lambda: models.Codec(16, 5, nonlinear_encoder=True, stages=1, width=8),
    "deepcodec": lambda: models.DeepCodec(2, channels=2, taps=3),
}


def initialize_randomly(model):
    """Return `model` with weights that all affect its output, and a batch of 5 inputs."""
    x = make_smooth_signals(60, 16) + 0.3 * torch.randn(60, 16)
    x = model.batch_signals(x.view(60, *(model.signal_shape or (2, 8))))
    with torch.no_grad():
        y = model.create_input(x)
        y = y + 0.05 * torch.randn_like(y)
        model.initialize(x, y)
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    model.fit_residual_threshold(y)
    return model.eval(), y[:5].clone()


@functools.cache
def create_cached_case(name):
    torch.manual_seed(0)
    return initialize_randomly(MODELS[name]())


@pytest.fixture(params=MODELS)
def case(request):
    return copy.deepcopy(create_cached_case(request.param))


def differentiate_numerically(function, step=1e-7):
    return ((function(step) - function(-step)) / (2 * step)).detach()


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_derivatives_with_respect_to_the_input(case, training):
    model, y = case[0].double().train(training), case[1].double()
    direction = torch.randn_like(y)
    expected = differentiate_numerically(lambda t: model(y + t * direction))
    assert compute_error(torch.func.jvp(model, (y,), (direction,))[1], expected) < 1e-5
    with forward_ad.dual_level():
        output = model(forward_ad.make_dual(y, direction))
        assert compute_error(forward_ad.unpack_dual(output).tangent, expected) < 1e-5

    def compute_energy(values):
        return model(values).square().sum()

    def compute_gradient(values):
        return torch.autograd.grad(compute_energy(values), values, create_graph=True)[0]

    gradient = compute_gradient(y.requires_grad_())
    assert compute_error(torch.func.grad(compute_energy)(y), gradient) < 1e-8
    curvature = differentiate_numerically(lambda t: compute_gradient(y + t * direction))
    assert compute_error(torch.autograd.grad(gradient, y, direction)[0], curvature) < 1e-4


def test_batched_derivatives(case):
    model, y = case[0].double(), case[1].double()[:1]
    jacobian = torch.autograd.functional.jacobian(model, y)
    assert compute_error(torch.func.jacrev(model)(y), jacobian) < 1e-8
    hessian = torch.func.hessian(lambda values: model(values).square().sum())(y)
    expected = torch.autograd.functional.hessian(lambda values: model(values).square().sum(), y)
    assert compute_error(hessian, expected) < 1e-8
    for training in (False, True):
        batches = torch.stack([case[1], 2 * case[1].flip(0)]).double()
        expected = torch.stack([model.train(training)(batch) for batch in batches])
        assert compute_error(torch.vmap(model)(batches), expected) < 1e-8


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_derivatives_with_respect_to_the_parameters(case, training):
    model, y = case[0].double().train(training), case[1].double()
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    direction = {name: torch.randn_like(tensor) for name, tensor in parameters.items()}

    def compute_energy(values, step=0.0):
        shifted = {name: tensor + step * direction[name] for name, tensor in values.items()}
        return torch.func.functional_call(model, (shifted, buffers), (y,)).square().sum()

    expected = differentiate_numerically(lambda t: compute_energy(parameters, t), 1e-8)
    gradients = torch.func.grad(compute_energy)(parameters) if parameters else {}
    actual = sum((gradients[name] * direction[name]).sum().item() for name in gradients)
    assert actual == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)


def test_results_do_not_depend_on_autocast_or_reduced_precision(case):
    model, y = case
    for training in (False, True):
        expected = model.train(training)(y)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(model(y), expected)
        with torch.backends.flags(fp32_precision="bf16"):
            assert torch.equal(model(y), expected)
        assert compute_error(expected, copy.deepcopy(model).double()(y.double())) < 1e-4


def test_exports_with_a_dynamic_batch_size(case):
    model, y = case
    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(model, (y[:3].clone(),), dynamic_shapes=shapes).module()
    assert compute_error(exported(y), model(y)) < 1e-4


def test_accepts_dask_and_masked_arrays(case):
    model, y = case[0], case[1].numpy()
    expected, actual = model(y), model(da.from_array(y, chunks=2))
    assert isinstance(actual, da.Array)
    np.testing.assert_allclose(actual.compute(), expected, atol=1e-4)
    masked = np.ma.masked_array(y.copy())
    masked[(1,) + (0,) * (y.ndim - 1)] = np.ma.masked
    actual = model(masked)
    assert np.isnan(actual[1]).any()
    np.testing.assert_allclose(actual[2:], expected[2:], atol=1e-4)


@pytest.mark.parametrize("name", ["pca", "codec", "deepcodec"])
def test_both_halves_of_a_codec_accept_dask_arrays(name):
    codec, x = create_cached_case(name)
    x = x.view(5, *(codec.signal_shape or (2, 8))).numpy()
    actual = codec.decode(codec.encode(da.from_array(x, chunks=2)).rechunk(1))
    np.testing.assert_allclose(actual.compute(), codec(x), atol=1e-4)


@pytest.mark.parametrize("name", RECOVERY_MODELS)
def test_conversions_keep_a_complex_matrix(name):
    model, y = initialize_randomly(RECOVERY_MODELS[name](make_matrix(complex=True)))
    expected, matrix = model(y), model.A.matrix.clone()
    conversions = [
        (lambda: model.to("cpu", torch.float32), torch.complex64),
        (model.double, torch.complex128),
        (model.half, torch.complex64),
        (lambda: model.to(torch.float64), torch.complex128),
        (model.float, torch.complex64),
        (lambda: model.to(torch.bfloat16), torch.complex64),
    ]
    for convert, dtype in conversions:
        assert convert().A.matrix.dtype is dtype
        assert compute_error(model.A.matrix, matrix) == 0
        assert compute_error(model(y), expected) < 1e-3


def edit_through_data(model, state):
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data.copy_(state[name])


def edit_through_numpy(model, state):
    for name, tensor in model.state_dict().items():
        tensor.numpy()[...] = state[name].numpy()


def replace_data(model, state):
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = state[name].clone()


def assign_state(model, state):
    model.load_state_dict(copy.deepcopy(state), assign=True)


EDITS = [edit_through_data, edit_through_numpy, replace_data, assign_state]


@pytest.mark.parametrize("make_operator", [make_matrix, make_hadamard])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["lvamp", "cp", "deepinverse", "unrolled"])
def test_follows_every_edit_of_its_operator(name, compiled, make_operator):
    sources = [initialize_randomly(RECOVERY_MODELS[name](make_operator(s))) for s in (0, 1)]
    model, y = copy.deepcopy(sources[0])
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    with torch.no_grad():
        run(y)
        for index, edit in enumerate([*EDITS, torch.nn.Module.load_state_dict], 1):
            source = sources[index % 2][0]
            edit(model, source.state_dict())
            assert compute_error(run(y), source(y)) < 1e-4, edit.__name__


def test_lista_follows_a_reload_and_a_new_ridge_in_inference_mode():
    source, y = models.LISTA(make_matrix(1), 3, "alista").eval(), torch.randn(4, 8)
    with torch.inference_mode():
        model = models.LISTA(make_matrix(0), 3, "alista").eval()
        model(y)
        model.load_state_dict(source.state_dict())
        assert compute_error(before := model(y), source(y)) < 1e-5
        model.ridge.fill_(1)
        assert compute_error(model(y), before) > 1e-2
        assert torch.equal(model(y), copy.deepcopy(model)(y))


def test_forward_mode_inside_a_compiled_function():
    model, y = create_cached_case("lvamp")

    def compute_tangent(values):
        return torch.func.jvp(model, (values,), (values.flip(0),))[1]

    actual = torch.compile(compute_tangent, backend="aot_eager")(y)
    assert compute_error(actual, compute_tangent(y)) < 1e-4


@pytest.mark.parametrize("variant", ["lvamp", "cp"])
def test_an_ensemble_runs_under_vmap(variant):
    ensemble = [initialize_randomly(models.LISTA(make_matrix(), 2, variant))[0] for _ in range(2)]
    y, state = torch.randn(3, 8), torch.func.stack_module_state(ensemble)
    run = torch.vmap(lambda tensors: torch.func.functional_call(ensemble[0], tensors, (y,)))
    assert compute_error(run(state), torch.stack([model(y) for model in ensemble])) < 1e-4
    state[1]["sensing_0"][1] *= 2
    with pytest.raises(ValueError, match="same A"):
        run(state)


def test_lista_refuses_a_derivative_with_respect_to_its_matrix():
    model, y = models.LISTA(make_matrix(), 2), torch.randn(3, 8)

    def run(matrix):
        return torch.func.functional_call(model, {"sensing_0": matrix}, (y,)).sum()

    for transform in (torch.func.grad, torch.func.jacfwd):
        with pytest.raises(ValueError, match="no derivative with respect to"):
            transform(run)(model.sensing_0)


@pytest.mark.parametrize("model_class", [models.LinearMMSE, models.Refiner, models.DeepInverse])
@pytest.mark.parametrize("m", [6, 20])
def test_an_untrained_model_returns_the_least_squares_solution(model_class, m):
    A, y = torch.randn(m, 12), torch.randn(4, m)
    expected = y.double() @ torch.linalg.pinv(A.double()).T
    for training in (True, False):
        assert compute_error(model_class(A).train(training)(y), expected) < 1e-4


@pytest.mark.parametrize("name", ["sda", "deepinverse-hadamard", "unrolled"])
def test_an_untrained_model_without_an_estimate_raises(name):
    with pytest.raises(ValueError, match="not trained"):
        MODELS[name]()(torch.ones(2, 8))


def test_fit_does_not_depend_on_autocast():
    x = make_smooth_signals(60, 16)
    expected, actual = models.LinearMMSE(make_matrix()), models.LinearMMSE(make_matrix())
    pycsx.fit(expected, x)
    with torch.autocast("cpu", torch.bfloat16):
        pycsx.fit(actual, x)
    assert torch.equal(actual.gain, expected.gain)
