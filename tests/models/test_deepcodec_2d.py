import dask.array
import numpy as np
import onnxruntime
import pytest
import pywt.data
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import imaging, models
from pycsx.models.codecs import deepcodec_2d

SIZES = st.tuples(st.integers(1, 14), st.integers(1, 14))


def make_random_codec(ratio, channels):
    codec = models.DeepCodec(ratio=ratio, channels=channels).double()
    for parameter in codec.parameters():
        parameter.data += torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    return codec


def test_untrained_codec_pools_and_repeats():
    codec, x = models.DeepCodec(ratio=(2, 3), channels=3), torch.randn(2, 3, 8, 9)
    assert type(codec) is models.DeepCodec2d
    pooled = F.avg_pool2d(x, (2, 3))
    torch.testing.assert_close(codec.encode(x), pooled)
    torch.testing.assert_close(codec(x), F.interpolate(pooled, (8, 9)))


@given(SIZES, st.tuples(st.integers(1, 4), st.integers(1, 4)), st.sampled_from([1, 3]))
def test_any_size_scale_and_offset(size, ratio, channels):
    codec = make_random_codec(ratio, channels)
    x = torch.randn(2, 1, channels, *size, dtype=torch.float64)
    y, decoded = codec.encode(x), codec(x)
    assert y.shape == (2, 1, channels, -(-size[0] // ratio[0]), -(-size[1] // ratio[1]))
    torch.testing.assert_close(codec.decode(y, length=size), decoded)
    torch.testing.assert_close(codec.to_torch()(x), decoded)
    torch.testing.assert_close(codec(x[1, 0]), decoded[1, 0])
    torch.testing.assert_close(codec(255 * x + 1000), 255 * decoded + 1000)


def test_numpy_integer_dask_and_empty_input():
    codec, x = make_random_codec((2, 2), 1).float(), pywt.data.camera()[:12, :9].reshape(2, 6, 9)
    expected = codec(torch.tensor(x).float()).detach().numpy()
    np.testing.assert_allclose(codec(x), expected, rtol=1e-5, strict=True)
    np.testing.assert_allclose(codec(dask.array.from_array(x, (1, 6, 9))), expected, atol=1e-2)
    assert codec.encode(torch.zeros(0, 6, 9)).shape == (0, 3, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda codec: codec(torch.zeros(8, 8, 3)), r"\(\.\.\., 3, H, W\).*use moveaxis"),
        (lambda codec: codec(torch.zeros(3, 0, 8)), "H and W of at least 1"),
        (lambda codec: codec.decode(torch.zeros(3, 2, 2), (9, 8)), r"which gives \(3, 2\)"),
        (lambda codec: codec.decode(torch.zeros(3, 2, 2), 64), r"must be \(height, width\)"),
        (lambda _: models.DeepCodec((2, 2, 2)), r"ratio must be an integer or \(rows"),
        (lambda _: models.DeepCodec((2, 2), taps=4), "taps must be odd"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(models.DeepCodec((4, 4), 3))


def test_initialization_beats_bicubic_and_training_improves_on_it():
    codec, x = models.DeepCodec((4, 4)), imaging.patches([pywt.data.ascent()], 40, 200)
    history = pycsx.fit(codec, x, epochs=3)
    assert history.validation_loss[-1] < history.validation_loss[0]
    image = torch.tensor(pywt.data.camera()[None, None, 100:300, 100:300]).float()
    bicubic = F.interpolate(F.avg_pool2d(image, 4), scale_factor=4, mode="bicubic")
    assert F.mse_loss(codec(image), image) < F.mse_loss(bicubic, image)


def test_initialization_beats_bicubic_on_patches_smaller_than_its_filters():
    codec, x = models.DeepCodec((2, 2), 3), torch.randn(250, 3, 8, 6).cumsum(2).cumsum(3)
    codec.initialize(x, x)
    bicubic = F.interpolate(F.avg_pool2d(x, 2), scale_factor=2, mode="bicubic")
    assert F.mse_loss(codec(x), x) < F.mse_loss(bicubic, x)


def test_constant_images_can_be_fitted():
    codec, x = models.DeepCodec((2, 2), 3), torch.full((4, 3, 5, 5), 7.0)
    pycsx.fit(codec, x, epochs=1)
    torch.testing.assert_close(codec(x), x)


def test_saved_and_exported_codec_takes_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(deepcodec_2d, "_DECODER_DEPTH", 1)  # each layer is slow to export
    codec, x = make_random_codec((2, 3), 3).float(), torch.randn(1, 3, 21, 10)
    pycsx.save(codec, tmp_path / "model")
    assert torch.equal(pycsx.load(tmp_path / "model")(x), codec.eval()(x))
    pycsx.export_onnx(codec, tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(actual), codec(x), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8, 3)])
def test_patch_codecs_take_color(shape):
    gray = torch.tensor(imaging.patches([pywt.data.ascent()], 8, 300)).float()
    x = torch.stack([gray, gray / 2, 255 - gray], dim=1 + shape.index(3))
    pca, codec = models.PCA(shape, 12), models.Codec(shape, 12)
    for model in (pca, codec):
        pycsx.fit(model, x, epochs=8)
    assert codec.decode(codec.encode(x)).shape == x.shape
    torch.testing.assert_close(codec.encode(x.flatten(1)), codec.encode(x))
    assert F.mse_loss(codec(x), x) < F.mse_loss(pca(x), x)
