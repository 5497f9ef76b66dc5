import os
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx._core import archive
from pycsx.models import DeepCodec
from pycsx.serialization import compute_fingerprint
from tests.helpers import ROOT, make_smooth_signals


@pytest.fixture
def path(tmp_path):
    pycsx.save(DeepCodec(2, taps=3), path := tmp_path / "model.safetensors")
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_round_trip(path, dtype):
    codec, x = DeepCodec(3, 2, 7, all_relu=True).to(dtype), make_smooth_signals(20, 30, (2,)) + 5
    pycsx.fit(codec, x, epochs=1)
    pycsx.save(codec, path)
    assert set(safetensors.torch.load_file(path)) == {"fitted", "encoder", "decoder", "units"}
    loaded = pycsx.load(path)
    path.write_bytes(b"")
    assert loaded.get_config() == codec.get_config()
    assert loaded.encoder.dtype == dtype
    assert loaded.encoder.requires_grad
    assert torch.equal(loaded(x), codec(x))


def test_a_complex_model_in_float64_round_trips(path):
    model = pycsx.models.LISTA(pycsx.sensing.Gaussian(10, 20, complex=True), 2).double().eval()
    pycsx.save(model, path)
    y = torch.randn(3, 10, dtype=torch.complex128)
    assert torch.equal(pycsx.load(path)(y), model(y))


def test_the_safetensors_library_reads_every_dtype_and_layout(path):
    values = 100 * torch.rand(5, 3)
    tensors = {str(dtype): values.to(dtype).T for dtype in archive._DTYPE_CODES}
    tensors |= {"empty": values[:0], "scalar": values[1, 1], "é": values[:1, 1], "same": values}
    tensors["conjugate"] = (values * 1j).conj()
    archive.write_archive(path, "test", 1, {}, tensors)
    for loaded in (safetensors.torch.load_file(path), archive.read_archive(path, "test", 1)[1]):
        torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    with pytest.raises(TypeError, match="tensor a must have a dtype of safetensors"):
        archive.write_archive(path, "test", 1, {}, {"a": torch.ones(4).view(torch.complex32)})


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_truncated_or_corrupted_files_are_rejected(path, position, flip):
    data = bytearray(path.read_bytes())
    at = int(position * len(data))
    data[at:] = bytes([data[at] ^ flip]) + data[at + 1 :] if flip else b""
    (broken := path.with_name("broken")).write_bytes(data)
    with pytest.raises(ValueError, match="broken: expected a pycsx model file"):
        pycsx.load(broken)


def rewrite_header(path, version=1, model_class="model", **changes):
    header, tensors = archive.read_archive(path, "model", 1)
    kept = {key: header[key] for key in ("model", "config", "metadata")}
    archive.write_archive(path, model_class, version, kept | changes, tensors)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(print)), "truncated or foreign"),
        (lambda path: torch.save({}, path), "truncated or foreign"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "without a valid"),
        (lambda path: rewrite_header(path, version=99), "got 99; upgrade pycsx"),
        (
            lambda path: rewrite_header(path, model_class="checkpoint"),
            "got a pycsx checkpoint file",
        ),
        (lambda path: rewrite_header(path, model="eval"), "must be one of .*deepcodec.*got 'eval'"),
        (
            lambda path: rewrite_header(path, config={"ratio": 10**12}),
            "expected a DeepCodec with tensors",
        ),
        (lambda path: path.unlink(), "no such file"),
    ],
)
def test_errors_name_the_invalid_file(path, corrupt, message):
    corrupt(path)
    with pytest.raises((ValueError, FileNotFoundError), match=f"model.safetensors: .*{message}"):
        pycsx.load(path)


def test_failed_save_leaves_the_old_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"cannot write .*model\.safetensors: No space left"):
        pycsx.save(DeepCodec(8), path)
    with pytest.raises(TypeError, match=r"model must be a pycsx.models.Model, got Linear"):
        pycsx.save(torch.nn.Linear(1, 1), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_save_keeps_links_and_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    pycsx.save(DeepCodec(5), link)
    assert (link.is_symlink(), pycsx.load(path).ratio, path.stat().st_mode & 0o777) == (
        True,
        5,
        0o600,
    )


@pytest.mark.parametrize("name", ["codec-patches", "refiner", "lista-cpss", "deepinverse", "sda"])
def test_load_state_dict_accepts_the_tensors_of_a_file(name):
    path = ROOT / "tests" / "fixtures" / "version1" / f"{name}.safetensors"
    model, expected = pycsx.load(path), compute_fingerprint(pycsx.load(path))
    for parameter in model.parameters():
        parameter.data.zero_()
    tensors = safetensors.torch.load_file(path)
    state = {f"0.{key}": t for key, t in tensors.items() if not key.startswith("calibration.")}
    torch.nn.Sequential(model).load_state_dict(state)
    assert compute_fingerprint(model) == expected
