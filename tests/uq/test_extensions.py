"""Intervals with users' own classes, after edits of an operator, and under torch's global modes."""

import numpy as np
import pytest
import scipy.sparse
import torch

import pycsx
from pycsx import models, sensing, uq
from tests.uq.problems import OPERATORS, N, draw_signals, measure_coverage

pytestmark = pytest.mark.filterwarnings("ignore::pycsx.uq.IntervalWarning")
GAUSSIAN = OPERATORS["gaussian"][0]


class GainAndMatrix(sensing.Operator):
    def __init__(self, matrix, gain=1.0):
        super().__init__(*matrix.shape)
        self.matrix, self.gain = matrix, gain

    def apply(self, x):
        return self.gain * x @ self.matrix.to(x).T

    def apply_adjoint(self, y):
        return self.gain * y @ self.matrix.to(y)


class Roll(sensing.Operator):
    orthonormal_rows = True

    def __init__(self, size):
        super().__init__(size, size)
        self._shift = 1

    def apply(self, x):
        return x.roll(self._shift, 1)

    def apply_adjoint(self, y):
        return y.roll(-self._shift, 1)


class Backprojection(models.Recovery):
    def __init__(self, A):
        super().__init__(A)
        self.step = torch.nn.Parameter(torch.tensor(0.5))

    def get_config(self):
        return {}

    def recover(self, y):
        return self.step * self.A.apply_adjoint(y)


def calibrate_adjoint(A, **options):
    operator = sensing.as_operator(A)
    return uq.calibrate(operator.adjoint, A, *draw_signals(operator, 30, fraction=0.5), **options)


def check_detects(edit, A, basis=None):
    calibration = calibrate_adjoint(A, basis=basis)
    state = calibration.state()
    assert uq.Calibration.restore(torch.clone, A, state, basis).is_current()
    edit()
    assert not calibration.is_current()
    with pytest.raises(ValueError, match="another A"):
        uq.Calibration.restore(torch.clone, A, state, basis)


NESTINGS = {
    "alone": lambda A: A,
    "blocks": lambda A: sensing.Blocks(A, (2, 1)),
    "product": lambda A: -2 * sensing.Blocks(A, (2, 1)) @ sensing.DCTBasis((8, 4)),
    "stack": lambda A: sensing.stack([torch.eye(16), (A.H.H + torch.ones(8, 16))]),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("edit", ["data", "numpy", "attribute", "scalar"])
def test_detects_an_edit_of_a_nested_operator(nesting, edit):
    A = GainAndMatrix(torch.randn(8, 16))
    edits = {
        "data": lambda: A.matrix.data[0].mul_(2),
        "numpy": lambda: A.matrix.numpy().put(3, 5),
        "attribute": lambda: setattr(A, "matrix", A.matrix.flip(0)),
        "scalar": lambda: setattr(A, "gain", 1.01),
    }
    check_detects(edits[edit], NESTINGS[nesting](A))


def test_detects_an_edit_of_a_block_matrix():
    matrix = torch.randn(8, 16)
    check_detects(lambda: matrix.mul_(5), sensing.Blocks(matrix, (2, 2)))


def test_detects_an_edit_of_the_basis():
    roll, wavelet = Roll(N), sensing.Wavelet(N, "haar", 2)
    check_detects(lambda: setattr(roll, "_shift", 2), GAUSSIAN, roll)
    check_detects(lambda: setattr(wavelet, "levels", 3), GAUSSIAN, wavelet)


@pytest.mark.parametrize("convert", [np.array, lambda a: 1.0 * a[::-1], scipy.sparse.lil_array])
def test_detects_an_edit_of_an_array_that_is_converted(convert):
    A = convert(np.random.default_rng(0).integers(1, 9, (8, 16)))
    check_detects(lambda: A.__setitem__((2, 3), 0), A)


def test_rounding_differences_do_not_count_as_an_edit():
    A = GainAndMatrix(torch.randn(8, 16))
    calibration = calibrate_adjoint(A)
    A.gain = 1 + 3e-7
    assert calibration.is_current()


@pytest.mark.parametrize("shape", [(20, 40), (40, 10)])
def test_debiased_lasso_follows_an_edit_of_its_matrix(shape):
    A, y = torch.randn(shape), torch.randn(shape[0])
    solver = uq.DebiasedLasso(A)
    before = solver(y).radius
    A.numpy()[:] *= 4
    torch.testing.assert_close(solver(y).radius, before / 4)


def test_calibrates_a_custom_model_operator_and_solver():
    A = GainAndMatrix(GAUSSIAN.matrix.clone(), 2.0)
    model, (x, y) = Backprojection(A), draw_signals(A, 500)

    def solve(y):
        return pycsx.solve(A, y, pycsx.penalties.L1(), lam=0.2)

    for recover, operator in ((solve, A), (model, model.A)):
        calibration = uq.calibrate(recover, operator, x[:200], y[:200])
        assert min(measure_coverage(calibration(y[200:]), x[200:])[:2]) > 0.93
    model.A.gain = 3.0
    assert not calibration.is_current()


def test_measurements_can_have_several_axes():
    x, y = draw_signals(GAUSSIAN, 40)
    A = sensing.from_functions(
        lambda x: GAUSSIAN(x).view(-1, 8, 9), lambda y: GAUSSIAN.adjoint(y.flatten(1)), N
    )
    grids = y.view(2, 20, 8, 9)

    def recover(y):
        assert y.shape[1:] == (8, 9)
        return A.adjoint(y)

    actual = uq.calibrate(recover, A, x, grids)(grids)
    expected = uq.calibrate(GAUSSIAN.adjoint, GAUSSIAN, x, y)(y)
    torch.testing.assert_close(actual.radius, expected.radius.view(2, 20, N))
    assert uq.debiased_lasso(A, grids[0, :2]).radius.shape == (2, N)
    assert uq.debias(A, grids, x.view(2, 20, N)).shape == (2, 20, N)


def test_results_do_not_depend_on_autocast_or_matmul_precision():
    A = GainAndMatrix(GAUSSIAN.matrix)
    x, y = draw_signals(A, 30)

    def compute_results():
        calibrated = uq.calibrate(lambda y: y @ A.matrix, A, x, y, basis="dct")(y).coefficients
        debiased, asymptotic = uq.debiased_lasso(A, y[:3] + 1), uq.asymptotic(A, y[:3], x[:3])
        results = [(part.center, part.radius) for part in (calibrated, debiased, asymptotic)]
        return results, uq.debias(A, y, x), uq.split_error(A, y, 0 * x, x).remainder

    expected = compute_results()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            actual = compute_results()
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_masked_entries_count_as_nan():
    x, y = (part.numpy() for part in draw_signals(GAUSSIAN, 30))
    masked_x, masked_y = np.ma.array(x), np.ma.array(y[:3])
    masked_x[:, 64:], masked_y[1, 5] = np.ma.masked, np.ma.masked
    calibration = uq.calibrate(GAUSSIAN.adjoint, GAUSSIAN, x, y)
    for intervals in (calibration(masked_y), uq.debiased_lasso(GAUSSIAN, masked_y)):
        assert intervals.flagged[1] and np.isinf(intervals.radius[1]).all()
    intervals = calibration(y)
    assert intervals.coverage(masked_x)[0] == pytest.approx(intervals.covers(x)[:, :64].mean())
    with pytest.raises(ValueError, match="x_known must be finite"):
        uq.calibrate(GAUSSIAN.adjoint, GAUSSIAN, masked_x, y)
    with pytest.raises(ValueError, match="sigma must be finite"):
        uq.asymptotic(GAUSSIAN, y[:2], x[:2], np.ma.array([1.0, 1.0], mask=[0, 1]))
