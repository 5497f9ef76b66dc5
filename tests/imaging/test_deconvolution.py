import dask.array
import numpy as np
import pytest
import scipy.signal
import torch

import pycsx
from pycsx import imaging, sensing
from pycsx.solvers.algorithms import PrimalDual

SCENE = np.kron(np.random.default_rng(0).random((6, 7)), np.ones((8, 8))).astype(np.float32)
KERNEL = np.eye(5, 4, dtype=np.float32) + np.eye(5, 4, -1, dtype=np.float32)


def blur_scene(scene=SCENE):
    """A photograph, whose border has light from outside the frame."""
    return scipy.signal.convolve(scene, KERNEL / KERNEL.sum(), "same")[4:-4, 4:-4]


@pytest.mark.parametrize("psf", [KERNEL, np.pad(KERNEL, [(15, 15), (20, 20)])], ids=np.shape)
def test_deblurring_has_no_border_artifacts(psf):
    noise = 0.003 * np.random.default_rng(1).normal(size=(40, 48)).astype(np.float32)
    result = imaging.deconvolve(blur_scene() + noise, 7 * psf, 3e-4, tol=0.01)
    assert result.converged and imaging.psnr(result.x, SCENE[4:-4, 4:-4], 1) > 40


def test_lensless_capture_with_a_background():
    psf, scene = 50 * (torch.rand(40, 40) < 0.05).float(), torch.zeros(50, 60)
    scene[20, 31], scene[12, 40] = 3, 5
    capture = scipy.signal.convolve(scene, psf / psf.sum(), "same")[5:-5, 10:-10] + 34
    options = {"method": "lasso", "background": 34, "shape": (50, 60)}
    assert (
        abs(imaging.deconvolve(capture, psf + 34, 1e-4, **options).x - scene.numpy()).max() < 0.05
    )


@pytest.mark.parametrize("mode", ["same", "full", "valid"])
def test_crop_is_the_center_of_the_output(mode):
    expected = scipy.signal.convolve(SCENE, KERNEL, mode)
    row, column = (np.array(expected.shape) - (7, 10)) // 2
    actual = sensing.Convolution(KERNEL, SCENE.shape, mode, (7, 10))(SCENE)
    assert np.allclose(actual, expected[row : row + 7, column : column + 10], atol=1e-5)
    with pytest.raises(ValueError, match=r"shape \(\d+, \d+\), got \(70, 10\)"):
        sensing.Convolution(KERNEL, SCENE.shape, mode, (70, 10))


@pytest.mark.parametrize(
    "A",
    [
        sensing.Convolution(KERNEL, (48, 48), crop=(40, 44)),
        sensing.Radon((48, 48), range(0, 180, 9)),
    ],
    ids=repr,
)
def test_operators_work_with_dask_and_unrolled(A):
    images = np.stack([SCENE[:, :48], SCENE[:, 8:]])
    y, penalty = A(images), pycsx.penalties.TotalVariation()
    lazy = pycsx.solve(A, dask.array.from_array(y, (1, -1, -1)), penalty, 0.1, 0.3).x
    assert np.allclose(lazy.compute()[1], pycsx.solve(A, y[1], penalty, 0.1, 0.3).x, atol=1e-4)
    model = pycsx.models.Unrolled(A, stages=2, channels=4)
    pycsx.fit(model, np.tile(images, (4, 1, 1)), epochs=1, progress=False)
    with torch.no_grad():
        assert np.linalg.norm(A(model(y)) - y) < 0.3 * np.linalg.norm(y)


def test_command_deblurs_each_color(command):
    channels = [SCENE, 1 - SCENE, SCENE / 2]
    np.save("capture.npy", np.dstack([blur_scene(channel) for channel in channels]))
    np.save("psf.npy", KERNEL)
    assert "shape (40, 48, 3), by tv" in command(
        "deconvolve capture.npy --psf psf.npy --lam 1e-3 --tol 0.05 -o x.npy"
    )
    assert abs(np.load("x.npy") - np.dstack(channels)[4:-4, 4:-4]).mean() < 0.005
    message = command("deconvolve psf.npy --psf capture.npy -o x.npy", fails=True)
    assert "(5, 4) and (40, 48, 3)" in message
    np.save("psf.npy", 0 * KERNEL)
    assert "positive and finite sum" in command(
        "deconvolve capture.npy --psf psf.npy -o x.npy", fails=True
    )


def test_a_lensless_camera_is_certified_in_single_precision(monkeypatch):
    """The dynamic range of this point spread function is above 1,000."""
    random, scene = np.random.default_rng(0), np.zeros((80, 80), np.float32)
    scene[20:50, 25:60], scene[40:65, 15:35] = 1, 0.5
    psf = (random.random(scene.shape) < 0.3).astype(np.float32)
    capture = pycsx.sensing.Convolution(psf / psf.sum(), scene.shape)(scene)
    capture += 1e-4 * random.standard_normal(scene.shape, np.float32)
    dtypes, step = set(), PrimalDual.step
    monkeypatch.setattr(
        PrimalDual, "step", lambda self, state: dtypes.add(state["x"].dtype) or step(self, state)
    )
    result = imaging.deconvolve(capture, psf, 2e-6)
    assert result.converged and dtypes == {torch.float32}
    assert imaging.psnr(result.x, scene) > 35


def test_lasso_warns_if_it_removes_an_extended_scene():
    taps = np.exp(-(np.arange(-6, 7) ** 2) / 8)
    capture = 1 + 0.01 * np.random.default_rng(0).standard_normal((80, 80))
    with pytest.warns(UserWarning, match="left 1 scenes nearly empty"):
        imaging.deconvolve(capture, np.outer(taps, taps), method="lasso")
