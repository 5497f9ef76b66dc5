"""The CPU kernel of calibrated intervals, and `prepare`, against the formulas in torch."""

import copy
import dataclasses
import functools
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import models, sensing, uq
from pycsx.uq.conformal.interval_model import ScaleWeights
from pycsx.uq.local_scale import TERM_COUNT, LocalScale
from tests.helpers import compute_error, make_smooth_signals, make_sparse_signals
from tests.models.test_prepare import perturb_weights

pytestmark = pytest.mark.filterwarnings("ignore::pycsx.uq.IntervalWarning")

MASK = sensing.random_mask(60, 30)
CASES = {
    "LISTA": lambda: models.LISTA(sensing.Gaussian(27, 60), 4),
    "basis": lambda: models.LISTA(sensing.DCT(MASK), 4, basis="dct"),
    "complex": lambda: models.LISTA(sensing.Fourier(MASK), 4),
    "complex A": lambda: models.Refiner(sensing.Gaussian(13, 60, complex=True), 1),
    "Refiner": lambda: models.Refiner(sensing.Gaussian(27, 60), 1),
}


@functools.cache
def create_case(name):
    """A calibrated float64 model that tests must not modify, and measurements."""
    torch.manual_seed(0)
    model = CASES[name]().double()
    x = make_smooth_signals(150, 60).double()
    if name in ("LISTA", "complex"):
        x = make_sparse_signals(150, 60, name == "complex") * x.new_ones(1)
    y = model.A(x)
    y += 0.01 * torch.randn_like(y)
    model.initialize(x, y)
    model.calibration = uq.calibrate(perturb_weights(model), model.A, x, y)
    y[1] = torch.randn_like(y[1]) * 1e3
    y[2] = 0
    return model, y


def compute_in_torch(calibration, y, level=None):
    with (
        mock.patch("pycsx.uq.conformal.calibration.supports_cpu_kernels", return_value=False),
        mock.patch.object(uq.Calibration, "_run_program", return_value=None),
    ):
        return calibration(y, level)


def assert_intervals_match(actual, expected, tolerance=1e-8):
    for pair in ((actual, expected), (actual.coefficients, expected.coefficients)):
        for name in ("estimate", "center", "radius", "flagged"):
            values = [getattr(intervals, name) for intervals in pair]
            torch.testing.assert_close(*values, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_torch(name, count):
    model, y = create_case(name)
    y = y[:count].clone()
    y[3:4, 0] = torch.nan
    actual = model.intervals(y)
    assert actual.flagged[2]
    assert_intervals_match(actual, compute_in_torch(model.calibration, y))


@given(
    st.sampled_from([(60,), (6, 10), (3, 20), (5, 2, 6), (3, 4, 5)]),
    st.sampled_from(["LISTA", "complex"]),
    st.lists(st.floats(0.01, 2), min_size=4 + TERM_COUNT, max_size=4 + TERM_COUNT),
)
def test_kernel_with_every_term(shape, name, weights):
    model, y = create_case(name)
    calibration = copy.copy(model.calibration)
    terms = dataclasses.replace(
        calibration._models["samples"],
        weights=ScaleWeights(*weights[:4]),
        shift_inflation=torch.tensor([[1e-3, 0.1, 1], [1, 1, 2], [0.02, 0.03, 0.1]]).double(),
        local_scale=LocalScale(tuple(weights[4:]), shape),
    )
    calibration._models = {"samples": terms}
    assert_intervals_match(calibration(y[3:6]), compute_in_torch(calibration, y[3:6]))


def test_every_back_end(device):
    model, y = create_case("Refiner")
    moved = copy.deepcopy(model).to(device)
    expected = compute_in_torch(model.calibration, y[:1]).upper
    for recover in (moved, pycsx.prepare(moved)):
        assert compute_error(recover.intervals(y[:1].to(device)).upper, expected) < 1e-8


@pytest.mark.parametrize("name", CASES)
def test_prepared_intervals(name):
    model, y = create_case(name)
    prepared = pickle.loads(pickle.dumps(pycsx.prepare(model)))
    with mock.patch("pycsx.models.inference.prepared.get_function", side_effect=AssertionError):
        for values in (y[0], y[:4].view(2, 2, -1), y[:1].numpy()):
            assert_intervals_match(prepared.intervals(values, 0.9), model.intervals(values, 0.9))
        with pytest.warns(uq.IntervalWarning, match="of 3 signals differ") as caught:
            flagged = prepared.intervals(y[:3]).flagged
    single, expected = prepared.intervals(y[0]), model.intervals(y[0])
    assert_intervals_match(single.at(0.5).simultaneous(), expected.at(0.5).simultaneous())
    assert_intervals_match(pickle.loads(pickle.dumps(single)), expected)
    assert repr(single) == repr(expected)
    assert caught[0].message.count == flagged.sum() >= 1
    assert_intervals_match(prepared.intervals(y[:20]), model.intervals(y[:20]))


@pytest.mark.parametrize("name", CASES)
def test_small_batches_run_as_one_program_until_the_model_changes(name):
    model, y = create_case(name)
    model = copy.deepcopy(model).eval()
    cases = (y[0], 0.9), (y[:3], 0.9), (y[3:5].numpy(), 0.8), (y[0], 0.5)
    expected = [compute_in_torch(model.calibration, *case) for case in cases]
    model.intervals(y[0])
    with mock.patch.object(uq.Calibration, "predict", side_effect=AssertionError):
        for case, reference in zip(cases, expected, strict=True):
            assert_intervals_match(model.intervals(*case), reference)
    with pytest.raises(ValueError, match=r"level 0\.999 needs at least 999"):
        model.intervals(y[0], 0.999)
    for tensor in (next(model.parameters()), *model.get_fixed_tensors().values()):
        saved = tensor.detach().clone()
        tensor.data.copy_(saved + 1 if saved.dtype != torch.bool else ~saved)
        for _ in range(2):
            with pytest.raises(ValueError, match="out of date"):
                model.intervals(y[0])
        tensor.data.copy_(saved)
        assert_intervals_match(model.intervals(y[0], 0.9), expected[0])


@pytest.mark.parametrize("name", ["LISTA", "Refiner"])
def test_the_program_of_a_float32_model_on_unusual_input(name):
    model, y = create_case(name)
    model = copy.deepcopy(model).float().eval()
    model.calibration = uq.calibrate(model, model.A, model(y[3:]).detach() + 0.1, y[3:])
    with_nan = y[3:5].clone().index_fill_(0, torch.tensor(1), torch.nan)
    strided, integers = y.float().T.contiguous().T[3:9:2], y[3].round().long()
    for values in (y[3].numpy(), y[:0], with_nan, strided, integers, y[2], y[None, 3:5].half()):
        expected = compute_in_torch(model.calibration, values)
        assert_intervals_match(model.intervals(values), expected, 1e-2)
    with pytest.raises(TypeError, match="must"):
        model.intervals(y[0] * 1j)


def test_prepared_intervals_in_float32():
    model, y = create_case("LISTA")
    model, x = copy.deepcopy(model).float(), model(y[3:]).detach().float()
    model.calibration = uq.calibrate(model, model.A, x, y[3:].float())
    for values in (y[0].float(), y[0].numpy()):
        assert_intervals_match(
            pycsx.prepare(model).intervals(values), model.intervals(values), 1e-3
        )


def test_prepared_intervals_raise_the_models_errors():
    model, y = create_case("LISTA")
    with pytest.raises(ValueError, match=r"level 0\.999 needs at least 999"):
        pycsx.prepare(model).intervals(y[0], 0.999)
    with pytest.raises(TypeError, match="y must give real signals"):
        pycsx.prepare(model).intervals(y[0] * 1j)
    with pytest.raises(ValueError, match="out of date"):
        pycsx.prepare(perturb_weights(copy.deepcopy(model))).intervals(y[0])
    with pytest.raises(ValueError, match="no calibration"):
        pycsx.prepare(CASES["LISTA"]()).intervals(y[0])


def test_calibrate_takes_a_prepared_models_basis():
    model, y = create_case("basis")
    x, y = model(y[3:]).detach(), y[3:]
    actual, expected = (uq.calibrate(f, model.A, x + 0.1, y) for f in (pycsx.prepare(model), model))
    assert_intervals_match(actual(y[:8]), expected(y[:8]))
