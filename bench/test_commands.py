"""Whole commands against short scripts, each from process start to the output file."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import pycsx
from bench import ecg_data, ecg_peers, imaging_peers, mri_scans, problems
from bench.imaging_data import get_data_directory, load_diffusercam
from pycsx import io, models, sensing, telemetry

EASY = problems.STANDARD["easy"]
SIZES = pytest.mark.parametrize("count", [16, 50_000], ids="{} signals".format)

MEASURE_WITH_NUMPY = """
np.save("peer.npy", np.load("x.npy") @ np.load("A.npy").T)
"""
RECOVER_WITH_SPAMS = """
import spams
A, y = np.load("A.npy").astype(float), np.load("y.npy").astype(float)
x = spams.lasso(y.T, Q=(A.T @ A).T, q=(y @ A).T, lambda1=LAM, mode=MODE, numThreads=THREADS)
np.save("peer.npy", x.toarray().T.astype(np.float32))
"""
RUN_WITH_ONNXRUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = THREADS
def run(path, values):
    session = onnxruntime.InferenceSession(path, options)
    name, chunks = session.get_inputs()[0].name, np.split(values, range(256, len(values), 256))
    return np.concatenate([session.run(None, {name: chunk})[0] for chunk in chunks])
values = np.load(INPUT)
np.save("peer.npy", result := run(GRAPH, values))
if DECODER:  # encode reports the error of the decoded signals
    errors = np.sqrt(np.square(run(DECODER, result) - values).mean(axis=1)) / values.std(axis=1)
    print(errors.mean(), errors.max())
"""
CODE_WITH_DEFLATE = """
from pathlib import Path
from bench.ecg_peers import CODERS
(encode, decode), path = CODERS[NAME], Path(NAME)
if JOB == "encode":
    path.write_bytes(encode(np.load("x.npy"), 5))
else:
    np.save("peer.npy", decode(path.read_bytes()))
"""
TRAIN_WITH_TORCH = """
import copy, itertools, torch
x, layers = torch.from_numpy(np.load("x.npy")), []
x = ((x - x.mean()) / x.std()).unflatten(1, (-1, 8)).mT.contiguous()
for index, widths in enumerate(itertools.pairwise([8, 8, 4, 1, 4, 8, 8])):
    layers.append(torch.nn.Conv1d(*widths, 49, padding=24))
    if index % 3 < 2:
        layers.append(torch.nn.LeakyReLU(0.1))
model, (held_out, training) = torch.nn.Sequential(*layers), x.tensor_split([len(x) // 10])
optimizer, results = torch.optim.Adam(model.parameters(), 2e-3, fused=True), []
for _ in range(EPOCHS):
    for batch in training[torch.randperm(len(training))].split(128):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    with torch.no_grad():
        loss = float(torch.nn.functional.mse_loss(model(held_out), held_out))
    results.append((loss, copy.deepcopy(model.state_dict())))
torch.save(min(results, key=lambda result: result[0]), "peer.pt")
"""
BACKPROJECT_WITH_SKIMAGE = """
from skimage.transform import iradon
sinogram = np.load("sinogram.npy")
np.save("peer.npy", iradon(sinogram.T, np.load("angles.npy"), sinogram.shape[1]))
"""
RECONSTRUCT_WITH_SCIPY = """
from bench.imaging_peers import build_projection_matrix, iterate_tomography, take_step
sinogram = np.load("sinogram.npy")
A = build_projection_matrix(sinogram.shape[1], np.load("angles.npy"), CENTER)
iterates = iterate_tomography(A, A.T.tocsr(), sinogram.ravel(), LAM, STEPS)
np.save("peer.npy", take_step(iterates, COUNT))
"""
DECONVOLVE_WITH_SCIPY = """
import scipy.fft
from bench.imaging_peers import iterate_deconvolution, take_step
psf, y = np.load("psf.npy"), np.load("y.npy")
with scipy.fft.set_workers(THREADS):
    x = take_step(iterate_deconvolution(psf, y, y.shape, LAM, STEPS), COUNT)
np.save("peer.npy", x.clip(0))
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Child processes get torch's thread count, and cache bytecode as an installed package has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def run_python(*arguments):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def bind_command(line, output="ours.npy"):
    return functools.partial(run_python, "-m", "pycsx", *line.split(), "-o", output)


def bind_script(script, **constants):
    constants["THREADS"] = torch.get_num_threads()
    assignments = "".join(f"{name} = {value!r}\n" for name, value in constants.items())
    return functools.partial(run_python, "-c", f"import numpy as np\n{assignments}{script}")


def compute_error(path, expected):
    return np.linalg.norm(np.load(path) - expected) / np.linalg.norm(expected)


def assert_same_outputs(tolerance):
    assert compute_error("ours.npy", np.load("peer.npy")) < tolerance


@pytest.fixture
def problem(count):
    result = EASY.make(count)
    for name in ("A", "x", "y"):
        np.save(f"{name}.npy", getattr(result, name).astype(np.float32))
    return result


@SIZES
def test_measure(compare_with_peers, problem, count):
    peers = {"numpy": bind_script(MEASURE_WITH_NUMPY)}
    compare_with_peers(bind_command("measure x.npy --matrix A.npy"), peers, count)
    assert_same_outputs(1e-5)


@SIZES
def test_recover(compare_with_peers, problem, count):
    peers = {"spams": bind_script(RECOVER_WITH_SPAMS, LAM=problem.lam, MODE=2)}
    command = bind_command(f"recover y.npy --matrix A.npy --lam {problem.lam}")
    compare_with_peers(command, peers, count)
    assert_same_outputs(1e-2)


@pytest.mark.parametrize("count", [16, 5000], ids="{} signals".format)
def test_recover_without_lam(compare_with_peers, problem, count):
    """SPAMS is given the energy of the noise, which it leaves in the residual."""
    peers = {"spams": bind_script(RECOVER_WITH_SPAMS, LAM=EASY.m * 0.01**2, MODE=1)}
    compare_with_peers(bind_command("recover y.npy --matrix A.npy"), peers, count)
    assert compute_error("ours.npy", problem.x) < 1.1 * compute_error("peer.npy", problem.x)


@pytest.fixture(scope="module")
def lista_directory(tmp_path_factory):
    directory, sample = tmp_path_factory.mktemp("lista"), EASY.make(500)
    model = models.LISTA(sample.A.astype(np.float32))
    pycsx.fit(model, sample.x.astype(np.float32), snr_db=30, epochs=1, calibration=0)
    pycsx.save(model, directory / "model.safetensors")
    pycsx.export_onnx(model, directory / "model.onnx")
    return directory


@SIZES
@pytest.mark.filterwarnings("ignore")
def test_recover_with_model(compare_with_peers, problem, lista_directory, count):
    shutil.copytree(lista_directory, ".", dirs_exist_ok=True)
    script = bind_script(RUN_WITH_ONNXRUNTIME, INPUT="y.npy", GRAPH="model.onnx", DECODER=None)
    command = bind_command("recover y.npy --model model.safetensors")
    compare_with_peers(command, {"onnxruntime": script}, count)
    assert_same_outputs(1e-3)


def make_smooth_signals(count, length=512):
    steps = np.random.default_rng(problems.SEED).standard_normal((count, length), np.float32)
    return steps.cumsum(axis=1) / np.float32(length**0.5)


@pytest.fixture(scope="module")
def codec_directory(tmp_path_factory):
    """One epoch is enough, since the time does not depend on the weights."""
    directory, model = tmp_path_factory.mktemp("codec"), models.Codec(512, 64)
    pycsx.fit(model, make_smooth_signals(600), epochs=1)
    pycsx.save(model, directory / "model.safetensors")
    for part in ("encoder", "decoder"):
        pycsx.export_onnx(model, directory / f"{part}.onnx", part)
    return directory


@SIZES
@pytest.mark.filterwarnings("ignore")
def test_encode(compare_with_peers, codec_directory, count):
    shutil.copytree(codec_directory, ".", dirs_exist_ok=True)
    np.save("x.npy", make_smooth_signals(count))
    files = {"INPUT": "x.npy", "GRAPH": "encoder.onnx", "DECODER": "decoder.onnx"}
    peers = {"onnxruntime": bind_script(RUN_WITH_ONNXRUNTIME, **files)}
    compare_with_peers(bind_command("encode x.npy --model model.safetensors"), peers, count)
    assert_same_outputs(1e-4)


@SIZES
@pytest.mark.filterwarnings("ignore")
def test_decode(compare_with_peers, codec_directory, count):
    shutil.copytree(codec_directory, ".", dirs_exist_ok=True)
    np.save("y.npy", pycsx.load("model.safetensors").encode(make_smooth_signals(count)))
    script = bind_script(RUN_WITH_ONNXRUNTIME, INPUT="y.npy", GRAPH="decoder.onnx", DECODER=None)
    command = bind_command("decode y.npy --model model.safetensors")
    compare_with_peers(command, {"onnxruntime": script}, count)
    assert_same_outputs(1e-4)


@functools.cache
def train_ecg_codec():
    training, _, test = ecg_data.load_records(get_data_directory() / "mitbih.npz")
    return telemetry.train(training[:, :8000], epochs=1, **ecg_data.METADATA), test


@pytest.mark.parametrize("frame_count", [42, 20_250], ids=["a minute", "8 hours"])
@pytest.mark.parametrize("job", ["encode", "decode"])
def test_recording(compare_with_peers, job, frame_count):
    """Every frame is within 5% PRD. The peers have no model, and write larger files."""
    model, test = train_ecg_codec()
    pycsx.save(model, "model.safetensors")
    np.save("x.npy", x := np.resize(ecg_data.split_frames(test), frame_count * ecg_data.FRAME))
    if job == "encode":
        line, output = "encode x.npy --rate 360 --units mV --max-error 5", "x.csx"
    else:
        line, output = "decode x.csx", "ours.npy"
        telemetry.encode(x, model, "x.csx", max_error=5, **ecg_data.METADATA)
        for name, (encode, _) in ecg_peers.CODERS.items():
            Path(name).write_bytes(encode(x, 5))
    peers = {name: bind_script(CODE_WITH_DEFLATE, NAME=name, JOB=job) for name in ecg_peers.CODERS}
    compare_with_peers(bind_command(f"{line} --model model.safetensors", output), peers)
    decoded = np.load(output) if job == "decode" else telemetry.decode(output, model).values
    assert np.linalg.norm(decoded - x) < 0.06 * np.linalg.norm(x - x.mean())


@pytest.mark.parametrize("count", [500, 10_000], ids="{} signals, 5 epochs".format)
def test_train(compare_with_peers, count):
    """The script trains the same network for as many steps, and ends with a higher loss."""
    np.save("x.npy", x := make_smooth_signals(count))
    command = bind_command("train x.npy --method deepcodec --epochs 5", "model.safetensors")
    compare_with_peers(command, {"torch": bind_script(TRAIN_WITH_TORCH, EPOCHS=5)}, count)
    loss = np.square(pycsx.load("model.safetensors")(x) - x).mean() / x.var()
    assert loss < torch.load("peer.pt")[0]


@pytest.mark.skipif(not shutil.which("bart"), reason="needs the program bart")
@pytest.mark.parametrize("count", [1, 8], ids="{} slices".format)
def test_mri(compare_with_peers, count):
    """BART estimates the coil maps of one slice at a time."""
    bart, slice_axis = mri_scans.Bart(Path.cwd()), 13
    directory = get_data_directory() / "imaging"
    full, reference, _ = mri_scans.load_cartesian_scan(directory, "full", bart)
    bart.write_kspace(full * mri_scans.make_mask("Poisson disc", reference.shape, bart))
    bart.run(f"repmat {slice_axis} {count} kspace scan")

    def run_bart():
        for index in range(count):
            bart.run(f"slice {slice_axis} {index} scan kspace")
            bart.run("ecalib -m1 kspace maps")
            bart.run(f"pics -S -l1 -r0.005 kspace maps image{index}")
        bart.run(f"join {slice_axis} {' '.join(f'image{index}' for index in range(count))} peer")

    compare_with_peers(bind_command("mri scan.cfl", "ours.cfl"), {"BART": run_bart}, count)
    ours, peer = (
        bart.read(name).reshape(*reference.shape, -1)[..., 0] for name in ("ours", "peer")
    )
    assert mri_scans.compute_psnr(ours, reference) >= mri_scans.compute_psnr(peer, reference)


def write_tooth_sinogram(binning, view_step):
    """The rotation axis is at detector pixel `size // 2`, where scikit-image expects it."""
    with h5py.File(get_data_directory() / "imaging/tooth.h5") as file:
        frames = [file["exchange"][name][:, 0] for name in ("data", "data_white", "data_dark")]
        angles = file["exchange/theta"][::view_step]
    rows = pycsx.imaging.compute_attenuation(*frames)[::view_step, :592]
    sinogram = rows.reshape(len(angles), -1, binning).mean(axis=2, dtype=np.float32)
    np.save("sinogram.npy", sinogram)
    np.save("angles.npy", angles)
    return sinogram, angles


def test_ct_backprojection(compare_with_peers):
    sinogram, _ = write_tooth_sinogram(1, 1)
    line = f"ct sinogram.npy --angles angles.npy --method fbp --center {sinogram.shape[1] // 2}"
    compare_with_peers(bind_command(line), {"scikit-image": bind_script(BACKPROJECT_WITH_SKIMAGE)})
    assert_same_outputs(0.15)  # the interpolation of the noise differs


def count_peer_steps(iterates, A, y, lam, max_count=600):
    """Return the steps to the objective of ours.npy or, in the peer's favor, `max_count`."""

    def compute_objective(x):
        return np.square(A(x) - y).sum(dtype=float) / 2 + lam * imaging_peers.compute_variation(x)

    target = compute_objective(np.load("ours.npy")) * (1 + 1e-3)
    candidates = zip(range(0, max_count, 10), itertools.islice(iterates, 0, None, 10), strict=False)
    return next((count for count, x in candidates if compute_objective(x) <= target), max_count)


@pytest.mark.parametrize("size", [148, 296], ids="{0} x {0}, 31 views".format)
def test_ct(compare_with_peers, size):
    """pycsx finds the rotation axis and lam. The script is given them, and its step count."""
    sinogram, angles = write_tooth_sinogram(592 // size, 6)
    command = bind_command("ct sinogram.npy --angles angles.npy --json")
    report, steps = json.loads(command()), (9, 90)
    center, (lam,) = report["center"], report["lam"]
    matrix = imaging_peers.build_projection_matrix(size, angles, center)
    iterates = imaging_peers.iterate_tomography(matrix, matrix.T, sinogram.ravel(), lam, steps)
    count = count_peer_steps(iterates, lambda x: matrix @ x.ravel(), sinogram.ravel(), lam)
    script = bind_script(RECONSTRUCT_WITH_SCIPY, CENTER=center, LAM=lam, STEPS=steps, COUNT=count)
    compare_with_peers(command, {"SciPy primal-dual": script})
    assert_same_outputs(0.1)


@pytest.mark.parametrize(
    ("binning", "steps"),
    [(4, (0.09, 1e-3, 1.2e-3)), (1, (0.5, 1.3e-3, 5e-4))],
    ids=["75 x 100", "300 x 400"],
)
def test_deconvolve(compare_with_peers, binning, steps):
    """pycsx selects lam. The script is given it, its best step sizes and its step count."""
    psf, y = load_diffusercam(get_data_directory(), binning)
    io.write("psf.npy", psf)
    io.write("y.npy", y)
    command = bind_command("deconvolve y.npy --psf psf.npy --json")
    (lam,) = json.loads(command())["lam"]
    iterates = (x.clip(0) for x in imaging_peers.iterate_deconvolution(psf, y, y.shape, lam, steps))
    count = count_peer_steps(iterates, sensing.Convolution(psf, y.shape), y, lam)
    script = bind_script(DECONVOLVE_WITH_SCIPY, LAM=lam, STEPS=steps, COUNT=count)
    compare_with_peers(command, {"SciPy ADMM": script})
    assert_same_outputs(0.1)
