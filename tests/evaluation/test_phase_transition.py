import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm

import pycsx


@pytest.mark.parametrize("method", ["lasso", "amp"])
def test_the_boundary_lies_on_the_donoho_tanner_curve(method, tmp_path):
    a = np.array([1.2, 0.8])
    deltas = 2 * norm.pdf(a) / (a + 2 * (norm.pdf(a) - a * norm.cdf(-a)))
    rhos = 1 - a * norm.cdf(-a) / norm.pdf(a)
    result = pycsx.phase_transition(method, 160, deltas, np.linspace(0.1, 0.7, 7), trials=8)
    np.testing.assert_allclose(result.donoho_tanner, rhos, atol=1e-4)
    np.testing.assert_allclose(result.boundary, rhos, atol=0.07)
    result.plot(tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").format == "PNG"


def test_a_callable_gets_the_same_problems_on_any_grid():
    batches = []

    def least_squares(A, y):
        batches.append(y.copy())
        return np.linalg.lstsq(A, y.T)[0].T

    result = pycsx.phase_transition(least_squares, 20, [0.5, 1], [0.2, 0.5], trials=3)
    assert result.success.tolist() == [[0, 0], [1, 1]]
    pycsx.phase_transition(least_squares, 20, [1], [0.5], trials=3)
    np.testing.assert_allclose(batches[2], batches[1][3:])


@pytest.mark.parametrize("deltas", [[], [0, 0.5], [0.5, 0.2], [1.5], [np.nan]])
def test_bad_grids(deltas):
    with pytest.raises(ValueError, match="deltas must be increasing"):
        pycsx.phase_transition(deltas=deltas)
