import json
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

import pycsx
from pycsx import io, telemetry
from pycsx.imaging.layouts import ORDERINGS
from pycsx.imaging.patterns import KINDS
from pycsx.ops import backend
from tests.helpers import make_smooth_signals, run_python
from tests.telemetry.samples import (
    compute_frame_errors,
    encode_to_bytes,
    make_recording,
    train_model,
)


def test_choices_of_recover_match_the_library(command):
    text = "".join(command("recover --help").split())
    for flag, choices in (("--ordering", ORDERINGS), ("--hadamard", KINDS)):
        assert re.search(rf"{flag}[<\[{{]([\w|-]+)", text)[1].split("|") == list(choices)


def test_help_does_not_import_torch():
    code = """
import sys
from pycsx.cli import app
for arguments in [[], *([name] for name in app.list_commands(None))]:
    app([*arguments, "--help"], standalone_mode=False)
print({"torch", "numpy"} & set(sys.modules))
"""
    assert run_python(code).endswith("set()")


def test_info(command):
    text = command("info")
    assert pycsx.__version__ in text
    assert re.search(rf"instruction set +{backend.cpu.name}.*\nthreads +\d+\nCUDA kernels", text)


def test_demo(command):
    text = command("demo --epochs 1")
    pixels = np.asarray(Image.open("pycsx-demo.png"), dtype=float)
    psnr = 10 * np.log10(255**2 / np.mean((pixels[:, :512] - pixels[:, 512:1024]) ** 2))
    assert psnr > 24
    assert f"PSNR {psnr:.1f} dB" in text


@pytest.mark.parametrize("name", ["train", "encode", "decode", "export"])
def test_help_has_an_example(command, name):
    assert re.search(rf"Examples?:\n +pycsx {name} ", command(f"{name} --help"))


@pytest.mark.parametrize(
    ("options", "shape", "measured"),
    [
        ("--ratio 4 --epochs 2", (101,), (25,)),
        ("--method pca --measurements 30", (2, 101), (30,)),
        ("--method deepcodec --ratio 4 --epochs 20", (2, 101), (2, 26)),
    ],
)
def test_train_encode_decode(command, options, shape, measured):
    np.save("x.npy", x := make_smooth_signals(300, 101, shape[:-1]).numpy() * 50 + 1000)
    np.save("patients.npy", np.repeat(["a", "b", "c", "d", "e"], 60))
    command(f"train x.npy -o m {options} --groups patients.npy --checkpoint run")
    report = json.loads(command("encode x.npy --model m -o y.npy --json"))
    command("decode y.npy --model m -o back.npy")
    assert np.load("y.npy").shape == (300, *measured)
    decoded = np.load("back.npy")
    assert np.std(decoded - x) < 0.1 * x.std()
    if len(shape) == 1:
        errors = 100 * np.sqrt(np.square(decoded - x).mean(axis=1)) / x.std(axis=1)
        assert report["mean_error"] == pytest.approx(errors.mean(), 0.02)

    np.save("plain.npy", np.asfortranarray(np.load("y.npy")).astype(">f4"))
    command(
        f"decode plain.npy --model m --length {101 if 'deep' in options else x[0].size} -o x2.npy"
    )
    np.testing.assert_allclose(np.load("x2.npy"), decoded, rtol=1e-6)


def test_column_layout_is_preserved(command):
    io.write("x.mat", x := make_smooth_signals(200, 64).numpy(), columns=True)
    command("train x.mat --columns --method pca --ratio 4 -o m")
    command("encode x.mat --model m -o y.csv")
    command("decode y.csv --model m -o back.mat")
    np.testing.assert_allclose(io.read("back.mat").values, x.T, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ("--basis dct --layers 4 --snr-db 40", "LISTA"),
        ("--method linear-mmse --measurements y.npy", "LinearMMSE"),
        ("--method deepinverse", "DeepInverse"),
        ("--method refiner", "Refiner"),
        ("--method sda --epochs 80", "SDA"),
        ("--method unrolled --shape 8x8", "Unrolled"),
    ],
)
@pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")
def test_train_with_a_matrix(command, options, kind):
    np.save("x.npy", x := make_smooth_signals(120, 64).numpy())
    np.save("A.npy", A := np.random.default_rng(0).normal(size=(40, 64)).astype("f4"))
    np.save("y.npy", x @ A.T)
    report = json.loads(command(f"train x.npy --matrix A.npy --epochs 1 {options} -o m --json"))
    model = pycsx.load("m")
    assert type(model).__name__ == report["model"] == kind
    bound = 0.95 if kind == "SDA" else 0.7  # the others start from a working estimate
    assert np.std(model(x @ A.T).reshape(x.shape) - x) < bound * x.std()


def test_recordings_round_trip_with_metadata(command):
    metadata = {"rate": 360, "units": ["mV", "mV"], "channels": ["MLII", "V5"]}
    for seed in range(3):
        io.write(f"{seed}.h5", make_recording(3000, (2,), seed), **metadata)
    x = 1e3 * make_recording(1001, (2,), seed=9)
    x[1, 300:520] = np.nan
    io.write("new.h5", x, **metadata | {"units": ["uV", "uV"]})
    command("train 0.h5 1.h5 2.h5 --frame 128 --method pca -o m")
    text = command("encode new.h5 --model m --max-error 6 -o new.csx")
    assert "at 360 Hz, in uV" in command("decode new.csx --model m -o back.h5")
    decoded = io.read("back.h5").recording()
    assert (decoded.shape, decoded.rate, decoded.units, decoded.channels) == (
        (2, 1001),
        360,
        ("uV", "uV"),
        ("MLII", "V5"),
    )
    np.testing.assert_array_equal(np.isnan(decoded.values), np.isnan(x))
    errors = compute_frame_errors(x, decoded.values, 50 * pycsx.load("m").metadata["spread"])
    assert errors.max() <= 6
    assert f"mean {errors.mean():.2f}%, worst {errors.max():.2f}%" in text
    command("decode new.csx --model m -o back.csv")
    np.testing.assert_allclose(io.read("back.csv").recording().values, decoded.values)


def test_each_row_of_a_plain_array_is_a_recording(command):
    np.save("x.npy", make_recording(9000, (5,)))
    report = json.loads(command("train x.npy --method pca --rate 360 --units mV -o m --json"))
    assert report["signals"] == 5 * (1 + (9000 - 512) // 64)
    assert report["metadata"].items() >= {"frame": 512, "rate": 360, "units": "mV"}.items()
    model = telemetry.train(np.load("x.npy"), pycsx.models.PCA(512, 64), rate=360, units="mV")
    np.testing.assert_array_equal(model.matrix(), pycsx.load("m").matrix())


def test_table_of_frames_with_a_rate_is_not_transposed(command):
    np.save("x.npy", make_recording(64, (600,)))
    report = json.loads(command("train x.npy --method pca --rate 360 -o m --json"))
    assert (report["signals"], report["metadata"]["frame"]) == (600, 64)
    np.save("short.npy", make_recording(20, (400,)))
    for name, flag, shape in (("x", "", (600, 64)), ("short", "--rows", (400, 20))):
        command(f"encode {name}.npy --model m --rate 360 -o encoded {flag}")
        assert telemetry.decode("encoded", pycsx.load("m")).shape == shape


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encode x.npy --model m -o x.npy", "output x.npy is also an input"),
        ("encode x.npy --model m -o m", "output m is also an input"),
        ("decode y.npy --model m -o y.npy", "output y.npy is also an input"),
        ("export m -o m", "output m is also an input"),
        ("train x.npy -o run --checkpoint run", "output run is also an input"),
        ("train x.npy --method deepcodec -o new --checkpoint x.npy", "expected a pycsx checkpoint"),
        ("train x.npy -o nowhere/m", "there is no directory nowhere"),
        ("train x.npy --method lista -o m", "--method lista needs a --matrix"),
        ("train x.npy --basis db4 -o m", "--basis needs --method lista"),
        ("train x.npy --snr-db 20 -o m", "--snr-db needs a --matrix"),
        ("train nan.npy --frame 16 -o m", "a frame of 16 samples without gaps"),
        ("encode x.npy --model x.npy -o y.npy", "x.npy: expected a pycsx model file"),
        ("encode absent.npy --model m -o y.npy", "absent.npy: .*no such file"),
        ("encode cut.npy --model m -o y.npy", "cut.npy: "),
        ("encode nan.npy --model m -o y.npy", "nan.npy: expected finite values, got 1"),
        ("encode x.npy --model m -o y.npy --max-error 5", "--max-error needs a .csx output"),
        ("encode x.npy --model ecg -o r.csx", "x.npy: the model is for 360 Hz.*--rate"),
        ("encode x.npy --model ecg -o r.csx --rate 500", "x.npy: rate must be the model's"),
        ("encode x.npy --model ecg -o y.npy", "x.npy: .*a .csx output takes a recording"),
        ("encode absent.npy --model absent -o y.png", "cannot write y.png"),
        ("encode absent.npy --model absent -o y.hea", "cannot write y.hea"),
        ("encode - --model ecg -o r.csx", "standard input: .*--dtype"),
        ("decode y.npy --model ecg -o x.npy", "y.npy: it was encoded with another model"),
        ("decode damaged.npy --model m -o x.npy", "damaged.npy: .*damaged or truncated"),
        ("decode r.csx --model other -o x.npy", "r.csx: it was encoded with another model"),
        ("decode cut.csx --model ecg -o x.npy", "cut.csx: .*truncated"),
        ("decode absent.csx --model ecg -o x.npy", "absent.csx: No such file"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(command, line, message):
    np.save("x.npy", np.ones((4, 16)))
    np.save("nan.npy", [np.nan])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    for name, model in {
        "m": pycsx.models.DeepCodec(),
        "ecg": train_model(),
        "other": train_model("DeepCodec"),
    }.items():
        pycsx.save(model, name)
    command("encode x.npy --model m -o y.npy")
    damaged = bytearray(Path("y.npy").read_bytes())
    damaged[130] ^= 1
    Path("damaged.npy").write_bytes(damaged)
    Path("r.csx").write_bytes(data := encode_to_bytes(make_recording(300))[0])
    Path("cut.csx").write_bytes(data[:-20])

    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.fullmatch(f"pycsx: .*{message}.*", command(line, fails=True))
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_decode_writes_wfdb(command):
    wfdb = pytest.importorskip("wfdb")
    pycsx.save(train_model(), "m")
    x = make_recording(1000, (2,))
    Path("r.csx").write_bytes(encode_to_bytes(x, max_error=1, channels=["MLII", "V5"])[0])
    command("decode r.csx --model m -o decoded.hea")
    record = wfdb.read_record("decoded", layout="uniform")
    np.testing.assert_allclose(record.signals.values.T, x, atol=0.02)
    data = io.read("decoded.hea")
    assert (data.rate, data.units, data.channels) == (360, ("mV", "mV"), ("MLII", "V5"))


def test_named_output_keeps_the_other_variables(command):
    pycsx.save(train_model(), "m")
    np.save("x.npy", x := make_recording(128, (5,)))
    scipy.io.savemat("rec.mat", {"gain": 200})
    command("encode x.npy --model m -o rec.mat:y")
    command("encode x.npy --model m -o y.npy")
    command("decode y.npy --model m -o rec.mat:x")
    variables = scipy.io.loadmat("rec.mat")
    assert variables["gain"] == 200
    np.testing.assert_allclose(variables["y"], train_model().encode(x), atol=1e-5)
    np.testing.assert_allclose(variables["x"], train_model()(x), atol=1e-5)


def test_control_characters_do_not_reach_the_terminal(command):
    model = pycsx.models.PCA(128, 16)
    telemetry.train(make_recording(3000), model, units="m\x1b]0;title\x07\x9b\nV")
    pycsx.save(model, "m")
    data = encode_to_bytes(make_recording(300), model, units=model.metadata["units"])[0]
    Path("r.csx").write_bytes(data)
    np.save("x.npy", make_recording(300))
    for text in (
        command("decode r.csx --model m -o decoded.npy"),
        command("decode r.csx --model m -o decoded.npy --json"),
        command("encode x.npy --model m -o other.csx", fails=True),
    ):
        assert "title" in text
        assert text.removesuffix("\n").isprintable()


@pytest.mark.parametrize("jitter", [0, 0.4])
@pytest.mark.parametrize("line", ["encode x.csv --model m --units mV", "train x.csv --method pca"])
def test_time_column_that_contradicts_rate_is_an_error(command, line, jitter):
    pycsx.save(train_model(), "m")
    times = np.cumsum(1 + jitter * np.random.default_rng(0).uniform(-1, 1, 2000)) / 250
    np.savetxt(
        "x.csv", np.c_[times, make_recording(2000)], "%.6f", ",", header="time,ecg", comments=""
    )
    assert "rate" in command(f"{line} --rate 360 -o output", fails=True)
    assert not Path("output").exists()


def test_error_of_signals_in_other_units_is_not_hidden_by_the_floor(command):
    pycsx.save(train_model(), "m")
    np.save("x.npy", x := 1e-3 * make_recording(128, (20,)))
    report = json.loads(command("encode x.npy --model m -o y.npy --json"))
    errors = 100 * np.sqrt(np.square(train_model()(x) - x).mean(axis=1)) / x.std(axis=1)
    assert report["mean_error"] == pytest.approx(errors.mean(), 0.05)


def test_images_follow_column_major_order_in_training(command):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 4, 6)).astype("f4")
    np.save("x.npy", x)
    np.save("A.npy", A := random.normal(size=(24, 24)).astype("f4"))
    command("train x.npy --matrix A.npy --order F --method linear-mmse -o m")
    expected = x.reshape(200, 24, order="F") @ A.T
    np.testing.assert_allclose(pycsx.load("m").A(x), expected, atol=1e-4)


def test_registered_model_reaches_train(command, isolated_registry):
    class TinyPCA(pycsx.models.PCA):
        pass

    np.save("x.npy", make_smooth_signals(100, 32).numpy())
    command("train x.npy --method tinypca --measurements 5 -o m")
    assert type(model := pycsx.load("m")) is TinyPCA
    assert model.measurements == 5
    assert command("train x.npy --method unknown -o m", fails=True) == 2


@pytest.mark.parametrize("mask_option", ["--mask d.mat:lines", "--mask d.mat:frames", ""])
def test_mri_keeps_the_slices_in_the_last_axis(command, mask_option):
    u, v = np.mgrid[-1:1:32j, -1:1:32j]
    x = np.stack([(u**2 + v**2 < 0.5) * (1.0 + index) for index in range(3)], axis=-1)
    lines = np.random.default_rng(0).random((32, 1)) < 0.6
    lines[:5] = lines[-4:] = True
    frames = np.broadcast_to(1.0 * lines[..., None], x.shape)
    kspace = np.fft.fft2(x, axes=(0, 1)) * frames
    scipy.io.savemat("d.mat", {"k": kspace, "lines": 1.0 * lines, "frames": frames})
    command(f"mri d.mat:k {mask_option} -o x.npy")
    assert np.linalg.norm(np.load("x.npy") - x) < 0.1 * np.linalg.norm(x)


def test_evaluate_accepts_tv_and_column_major_patches(command):
    x = np.random.default_rng(0).normal(size=(60, 1, 1)) * (np.arange(8) < 3) * np.ones((4, 1))
    np.save("images.npy", x)
    np.save("flat.npy", x.reshape(60, 32, order="F"))
    flags = "--methods tv --ratios 2 --json"
    expected = json.loads(command(f"evaluate images.npy {flags}"))["scores"]
    actual = json.loads(command(f"evaluate flat.npy --shape 4x8 --order F {flags}"))["scores"]
    assert [score["method"] for score in actual] == ["tv"]
    assert actual[0]["nmse"] == pytest.approx(expected[0]["nmse"])
