import collections
import json
import re
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.io
import scipy.linalg
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pycsx
from pycsx import pipelines
from pycsx.cli import console
from pycsx.pipelines import batches
from tests.helpers import run_python

RNG = np.random.default_rng(0)
A = RNG.standard_normal((32, 64)) / 32**0.5
X = RNG.standard_normal((12, 64)) * (RNG.random((12, 64)) < 0.06)
Y = X @ A.T
SCENE = np.zeros((8, 16))
SCENE[:4, 4:8], SCENE[4:, 8:] = 0.4, 1


@pytest.fixture
def run(command):
    """Run a command and return its JSON report."""
    for name, array in {"A": A, "x": X, "y": Y}.items():
        np.save(name, array)
    return lambda line: json.loads(command(f"{line} --json"))


@pytest.mark.parametrize(
    ("flags", "solve"),
    [
        ("", lambda: pycsx.lasso(A, Y)),
        ("--lam 0.1 --refit --tol 1e-6", lambda: pycsx.lasso(A, Y, 0.1, 1e-6, refit=True)),
        ("--lam 0.1 --positive", lambda: pycsx.lasso(A, Y, 0.1, positive=True)),
        ("--lam 0.1 --basis DB2", lambda: pycsx.lasso(A, Y, 0.1, basis="db2")),
        ("--sigma 0.02", lambda: pycsx.lasso(A, Y, sigma=0.02)),
        ("--lam 0.1 --l2 0.5", lambda: pycsx.lasso(A, Y, 0.1, l2=0.5)),
        ("--method omp --nonzero-count 2", lambda: pycsx.omp(A, Y, 2)),
        ("--method omp --sigma 0.1", lambda: pycsx.omp(A, Y, sigma=0.1)),
        ("--method VAMP", lambda: pycsx.vamp(A, Y)),
        ("--method tv --lam 0.1 --shape 8x8", lambda: pycsx.tv(A, Y, 0.1, shape=(8, 8))),
    ],
)
def test_flags_mirror_python(run, monkeypatch, flags, solve):
    monkeypatch.setattr(batches, "_BATCH_VALUES", 5 * 64)
    assert run(f"recover y.npy --matrix A.npy -o out.npy {flags}")["signals"] == 12
    assert_allclose(np.load("out.npy"), solve().x, atol=5e-3)


def test_sigma_is_the_noise_of_each_camera_reading(run):
    patterns = scipy.linalg.hadamard(128)[:64]
    signed = patterns @ SCENE.ravel()
    np.save("y", np.stack([SCENE.sum() + signed, SCENE.sum() - signed], axis=1).ravel() / 2)
    run("recover y.npy --hadamard pairs --shape 8x16 --basis haar --sigma 0.1 -o out.npy")
    residual = signed - patterns @ np.load("out.npy").ravel()
    assert_allclose(np.sqrt(np.mean(residual**2)), 0.1 * 2**0.5, rtol=0.03)


@pytest.mark.parametrize("name", ["out.npy", "out.mat", "out.csv"])
def test_column_layout_is_preserved(run, name):
    scipy.io.savemat("d.mat", {"A": scipy.sparse.csc_matrix(A), "Y": Y.T})
    assert run(f"recover d.mat:Y --matrix d.mat:A -o {name}")["shape"] == [64, 12]
    assert_allclose(pycsx.io.read(name).values, X.T, atol=1e-4)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("transform", ["dct", "fourier", "hadamard"])
def test_masks(run, transform, order):
    image = RNG.standard_normal((8, 16)) * (RNG.random((8, 16)) < 0.05)
    np.save("image", image)
    spectrum = {
        "dct": scipy.fft.dctn(image, norm="ortho"),
        "fourier": np.fft.fft2(image, norm="ortho"),
        "hadamard": scipy.linalg.hadamard(8) @ image @ scipy.linalg.hadamard(16) / 128**0.5,
    }[transform]
    flags = f"--transform {transform} --order {order}"
    run(f"measure image.npy --shape 8x16 -m 64 --save mask.png {flags} -o y.npy")
    mask = np.array(Image.open("mask.png")) > 0
    assert_allclose(np.load("y.npy"), spectrum.ravel(order)[mask.ravel(order)], atol=1e-12)
    run(f"recover y.npy --mask mask.png {flags} --method lasso -o out.npy")
    assert_allclose(np.load("out.npy"), image, atol=1e-3)


@pytest.mark.parametrize("order", "CF")
def test_random_matrix_round_trips_a_color_image(run, order):
    image = (SCENE[..., None] * [255, 100, 50]).astype("u1")
    Image.fromarray(image).save("in.png")
    run(f"measure in.png -m 50 --save P.npy --order {order} -o y.npy")
    assert_allclose(
        np.load("y.npy"), np.load("P.npy") @ image.reshape(128, 3, order=order), atol=1e-3
    )
    run(f"recover y.npy --matrix P.npy --shape 8x16 --order {order} --basis haar -o out.png")
    assert_array_equal(Image.open("out.png"), image)


@pytest.mark.parametrize("matrix", [A, A + 1j * A[::-1]])
def test_noise(run, matrix):
    np.save("A", matrix)
    np.save("x", x := RNG.standard_normal((300, 64)))
    clean = x @ matrix.T
    for flag, size in (("--snr-db 20", 0.1 * clean.std()), ("--noise 0.5", 0.5)):
        run(f"measure x.npy --matrix A.npy {flag} -o y.npy")
        assert np.std(np.load("y.npy") - clean) == pytest.approx(size, rel=0.03)


def test_single_pixel_camera(run):
    stack = RNG.random((8, 16, 50)) < 0.5
    readings = np.einsum("hwm,hw->m", stack, SCENE) + 30
    scipy.io.savemat("d.mat", {"y": readings, "S": stack, "P": stack.reshape(128, 50, order="F").T})
    for flags in ("d.mat:S", "d.mat:P --order F", "d.mat:P --order F --dark 30"):
        run(f"recover d.mat:y --matrix {flags} --shape 8x16 --basis haar -o out.png")
        assert_array_equal(Image.open("out.png"), SCENE * 255)


def test_hadamard_indices_use_the_lam_of_the_equivalent_matrix(run):
    signs = scipy.linalg.hadamard(128)[rows := RNG.permutation(128)]
    np.savetxt("rows.csv", rows + 1, "%d")
    np.save("y", y := signs @ SCENE.ravel())
    run(
        "recover y.npy --hadamard signed --indices rows.csv --shape 8x16 --dark 0 --lam 9 "
        "-o out.npy"
    )
    assert_allclose(np.load("out.npy").ravel(), pycsx.lasso(signs, y, 9).x, atol=1e-4)


def test_unmixing_keeps_the_cube_and_its_gaps(run):
    np.save("A", library := 1 + 0.1 * A)
    cube = (abs(X) @ library.T).reshape(3, 4, 32)
    cube[1, 2, 5] = np.nan
    np.save("y", cube)
    assert run("recover y.npy --matrix A.npy --positive -o out.npy")["nan"] == 1
    expected = abs(X).reshape(3, 4, 64)
    expected[1, 2] = np.nan
    assert_allclose(np.load("out.npy"), expected, atol=1e-3)


def test_failures_are_counted_in_one_warning(command, monkeypatch, capsys):
    np.save("A", A + 1)
    np.save("y", np.r_[RNG.standard_normal((5, 32)), np.full((2, 32), np.nan)])
    monkeypatch.setattr(batches, "_BATCH_VALUES", 64)
    line = "pycsx recover y.npy --matrix A.npy --method tv --lam 0.01 --max-iter 1 -o x.npy"
    monkeypatch.setattr(sys, "argv", line.split())
    with pytest.raises(SystemExit, match="0"):
        pycsx.cli.main()
    line = r"pycsx: warning: of 7 signals, 2 had NaN.*; 5 did not converge.*\n"
    assert re.fullmatch(line, capsys.readouterr().err)


def test_intervals_without_a_model(run):
    np.save("y", y := Y + 0.01 * RNG.standard_normal(Y.shape))
    paths = run("recover y.npy --matrix A.npy --intervals 0.9 -o out.npy")["intervals"]
    expected = pycsx.uq.debiased_lasso(A, y, 0.9)
    assert_allclose(np.load(paths["lower"]), expected.lower, atol=1e-6)
    assert_allclose(np.load("out.upper.npy"), expected.upper, atol=1e-6)
    assert_allclose(np.load("out.npy"), expected.estimate, atol=1e-6)


def test_measure_and_recover_with_a_model(run):
    x = torch.randn(4000, 64) * (torch.rand(4000, 64) < 0.06)
    pycsx.fit(model := pycsx.models.LISTA(A, layers=6), x, snr_db=40, epochs=1)
    pycsx.save(model, "m")
    run("measure x.npy --model m -o y.npy")
    assert_allclose(np.load("y.npy"), Y, atol=1e-5)
    run("recover y.npy --model m --intervals 0.9 -o out.npy")
    assert_allclose(np.load("out.npy"), pycsx.load("m")(Y), atol=1e-4)
    assert_allclose(np.load("out.lower.npy"), pycsx.load("m").intervals(Y, 0.9).lower, atol=1e-4)
    model.residual_threshold.fill_(1e-12)
    pycsx.save(model, "m")
    np.save("y", RNG.standard_normal((5, 32)))
    assert run("recover y.npy --model m -o out.npy")["unexplained"] == 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recover x.npy --matrix A.npy", r"x.npy: .*\(12, 64\).*A.npy.*\(32, 64\).*transposed"),
        ("measure y.npy --matrix A.npy", r"y.npy: .*\(12, 32\).*A.npy of shape \(32, 64\)"),
        ("recover y.npy --matrix A.npy --shape 9x9", r"A.npy: .*\(32, 64\).*\(9, 9\)"),
        ("recover y.npy --transform dct --mask A.npy", "A.npy: expected a mask of 0 and 1"),
        ("recover y.npy --transform dct --mask A.npy --shape 8x8", r"\(32, 64\).*\(8, 8\)"),
        ("recover square.csv --matrix A.npy", "square.csv: .*--columns or --rows"),
        ("recover nan.npy --matrix A.npy", "nan.npy: nothing was recovered"),
        ("recover y.npy --matrix nan.npy", "nan.npy: expected a finite matrix"),
        ("recover y.npy", "give one of --matrix"),
        ("recover y.npy --matrix A.npy --method amp --lam 1", "amp does not take --lam"),
        ("recover y.npy --matrix A.npy --method tv --sigma 1", "tv does not take --sigma"),
        ("recover y.npy --matrix A.npy --method omp --l2 1", "omp does not take --l2"),
        ("recover y.npy --matrix A.npy --nonzero-count 3", "lasso does not take --nonzero-count"),
        ("recover y.npy --matrix A.npy --lam -1", "lam must be finite and not negative"),
        ("recover y.npy --matrix A.npy --device cuda:99", "cuda:99 is not available"),
        ("recover y.npy --matrix A.npy --intervals 95", "between 0 and 1"),
        ("recover y.npy --model codec", "codec: expected a model with a matrix"),
        ("recover y.npy --model codec --lam 0", "--lam needs a solver"),
        ("recover out.lower.npy --matrix A.npy --intervals 0.9", "also an input"),
        ("measure x.npy -m 8 --save A.png", "cannot write A.png"),
        ("measure x.npy -m 8", "needs --save"),
        ("measure x.npy -m 8 --save out.npy", "also an input"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(run, command, line, message):
    np.savetxt("square.csv", A[:, :32])
    np.save("nan", Y * np.nan)
    pycsx.save(pycsx.models.DeepCodec(), "codec")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.fullmatch(f"pycsx: .*{message}.*", command(f"{line} -o out.npy", fails=True))
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_failed_check_fails_the_command(run, command, monkeypatch):
    row = collections.namedtuple("Row", "device kernel error passed")
    rows = [row("cpu", "hadamard", 1e-7, True)]
    monkeypatch.setitem(
        sys.modules, "pycsx.ops.check", types.SimpleNamespace(check_kernels=lambda: rows)
    )
    assert run("info --check")["checks"] == [rows[0]._asdict()]
    rows.append(row("cpu", "lasso", 0.5, False))
    assert "1 of 2 kernels differ" in command("info --check", fails=True)


@pytest.mark.parametrize("option", ["weights", "groups"])
@pytest.mark.parametrize("is_flat", [True, False])
def test_per_pixel_options_follow_column_major_order(run, option, is_flat):
    random = np.random.default_rng(1)
    values = random.integers(1, 6, (4, 16))
    np.save("values", values.ravel("F") if is_flat else values)
    flags = f"--shape 4x16 --order f --lam 0.05 --tol 1e-9 --{option} values.npy"
    run(f"recover y.npy --matrix A.npy {flags} -o out.npy")
    expected = pycsx.lasso(A, Y, 0.05, 1e-9, **{option: values.ravel("F")}).x
    assert_allclose(np.load("out.npy").reshape(12, 64, order="F"), expected, atol=1e-3)


def test_registered_solver_reaches_recover(run, isolated_registry):
    pycsx.models.register_method(lambda A, y: A.apply_adjoint(y), "backprojection")
    report = run("recover y.npy --matrix A.npy --shape 8x8 --method backprojection -o out.npy")
    assert report["method"] == "backprojection"
    assert_allclose(np.load("out.npy"), (Y @ A).reshape(12, 8, 8), atol=1e-12)


def test_errors_name_arguments_in_python_and_flags_in_the_command(run, command):
    operator = pipelines.OperatorSpec(matrix=Path("A.npy"))
    camera = pipelines.CameraSpec(first_index=1)
    with pytest.raises(ValueError, match=r"^`first_index` needs `indices`$"):
        pipelines.recover_file(Path("y.npy"), Path("out.npy"), operator, camera=camera)
    message = command("recover y.npy --matrix A.npy --first-index 1 -o out.npy", fails=True)
    assert message == "pycsx: --first-index needs --indices"
    text = "`columns=False`, `columns=True`, `method='tv'`, `other`"
    assert console.replace_argument_names(text) == "--rows, --columns, --method tv, `other`"


@pytest.mark.parametrize("output", ["y.png", "y.PNG", "y.hea"])
def test_measure_rejects_a_lossy_output_before_reading(command, output):
    message = command(f"measure absent.npy --matrix absent.npy -o {output}", fails=True)
    assert message.startswith(f"pycsx: cannot write {output}")


def test_dense_matrix_commands_do_not_import_torch(run):
    code = f"""
import atexit, os, sys
os.chdir({str(Path.cwd())!r})
from pycsx.__main__ import main
from pycsx.cli import app
app("measure x.npy --matrix A.npy --snr-db 40 -o y.csv".split(), standalone_mode=False)
sys.argv[1:] = "recover y.csv --matrix A.npy --threads 2 -o out.npy".split()
atexit.register(print, "the interpreter was torn down")
try:
    main()
finally:
    print("torch" in sys.modules)
"""
    assert run_python(code).endswith("shape (12, 64), by lasso\nFalse")
    assert_allclose(np.load("out.npy"), pycsx.lasso(A, pycsx.io.read("y.csv").values).x, atol=1e-9)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i2", "?", "c8"])
@pytest.mark.parametrize("matrix", [A, A.astype("f4"), A > 0, A * 1j], ids=lambda A: A.dtype.name)
def test_measure_with_numpy_matches_the_operator(run, matrix, dtype):
    np.save("A", matrix)
    np.save("x", x := (10 * X).astype(dtype))
    run("measure x.npy --matrix A.npy -o y.npy")
    expected = pycsx.sensing.Matrix(matrix)(x)
    assert_allclose(np.load("y.npy"), expected, atol=1e-5, strict=True)


def test_batches_after_a_failure_of_the_numpy_path_use_the_driver(run, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_VALUES", 5 * 64)
    np.save("y", y := np.r_[np.zeros((5, 32)), Y].astype("f4"))
    report = run("recover y.npy --matrix A.npy --lam 0.1 --tol 1e-30 -o out.npy")
    assert 0 < report["not_converged"] <= 12
    assert_allclose(np.load("out.npy"), pycsx.lasso(A, y, 0.1, 1e-6).x, atol=1e-4)


def test_ctrl_c_exits_with_130_and_writes_nothing(run, command, monkeypatch):
    monkeypatch.setattr(
        batches.BatchWriter, "append", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    assert command("measure x.npy --matrix A.npy -o out.npy", fails=True) == 130
    assert not Path("out.npy").exists()
