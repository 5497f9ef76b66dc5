import numpy as np
import pytest
import skimage.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import imaging

GENERATOR = np.random.default_rng(0)
PHI = GENERATOR.normal(size=(12, 24))


@given(st.integers(1, 20), st.integers(5, 20), st.sampled_from([(), (3,)]))
def test_measurements_match_numpy(height, width, channels):
    image = np.random.default_rng(height).random((height, width, *channels))
    y = imaging.measure_blocks(image, PHI, (4, 6))
    assert y.shape == (*channels, -(-height // 4), -(-width // 6), 12)
    for *channel, row, column in np.ndindex(y.shape[:-1]):
        part = image[(..., *channel)][4 * row : 4 * row + 4, 6 * column : 6 * column + 6]
        block = np.pad(part, [(0, 4 - part.shape[0]), (0, 6 - part.shape[1])])
        assert np.allclose(y[(*channel, row, column)], PHI @ block.ravel())


def test_the_operator_is_block_diagonal_with_a_true_adjoint():
    A = imaging.Blocks(PHI, (2, 3), (4, 6))
    x, y = GENERATOR.normal(size=(8, 18)), GENERATOR.normal(size=72)
    assert np.allclose(A(x), imaging.measure_blocks(x, PHI, (4, 6)).ravel())
    assert np.isclose(A(x) @ y, np.vdot(x, A.adjoint(y)))


def test_total_variation_recovers_piecewise_constant_images_of_any_size():
    image = np.zeros((21, 30, 3), np.uint8)
    image[5:16, 4:20], image[10:, 15:] = (200, 30, 90), (10, 250, 120)
    phi = GENERATOR.normal(size=(32, 64))
    actual = imaging.recover_blocks(imaging.measure_blocks(image, phi), phi, image.shape)
    assert imaging.psnr(actual, image) > 50


@pytest.mark.parametrize("blocks", [True, False])
def test_model_recovers_each_channel(blocks):
    phi = np.linalg.qr(GENERATOR.normal(size=(16, 16)))[0]
    model = pycsx.models.Unrolled(phi, (4, 4), blocks=blocks, stages=1, channels=4)
    pycsx.fit(model, torch.rand(8, 4, 4), epochs=1)
    images = GENERATOR.random((2, 9, 14, 3))
    actual = imaging.recover_blocks(imaging.measure_blocks(images, model), model, (9, 14, 3))
    assert np.allclose(actual, images, atol=1e-3)


def test_errors_name_both_shapes():
    with pytest.raises(ValueError, match=r"\(\.\.\., 3, 2, 12\) .* \(9, 9\).* got \(2, 2, 12\)"):
        imaging.recover_blocks(np.ones((2, 2, 12)), PHI, (9, 9), (4, 6))
    with pytest.raises(ValueError, match=r"block must be .* \(12, 24\)"):
        imaging.measure_blocks(np.ones((9, 9)), PHI)


@pytest.mark.parametrize("shape", [(20, 31), (20, 31, 3)])
def test_metrics_agree_with_scikit_image(shape):
    true = GENERATOR.integers(256, size=(2, *shape), dtype=np.uint8)
    images = (true + GENERATOR.normal(0, 30, true.shape)).clip(0, 255).astype(np.uint8)
    options = {"gaussian_weights": True, "use_sample_covariance": False}
    options["channel_axis"] = 2 if len(shape) == 3 else None
    pairs = list(zip(true, images, strict=True))
    psnr = [skimage.metrics.peak_signal_noise_ratio(*pair) for pair in pairs]
    ssim = [skimage.metrics.structural_similarity(*pair, **options) for pair in pairs]
    assert np.allclose(imaging.psnr(images, true), psnr)
    assert np.allclose(imaging.ssim(images / 255, true / 255), ssim)
    with pytest.raises(ValueError, match="peak must be given"):
        imaging.psnr(images, true.astype(float))
    with pytest.raises(ValueError, match="same scale"):
        imaging.psnr(images / 255, true)


def test_patches_are_parts_of_the_images_that_are_large_enough():
    image = np.arange(120).reshape(10, 12)
    for patch in imaging.patches([np.zeros((3, 30)), image], 4, count=20):
        top, left = divmod(patch[0, 0], 12)
        assert np.array_equal(patch, image[top : top + 4, left : left + 4])
    with pytest.raises(ValueError, match="at least 11 x 11"):
        imaging.patches([image], 11)
