"""MRI from raw samples, its coil maps and its error radii, against BART, SigPy and a NumPy loop.

The scans are in $PYCSX_DATA/imaging. BART's times include its start and its files, about 10 ms.
SigPy takes at least twice as long as BART, so it runs in one case of each kind.
"""

import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import sigpy.mri
import torch

from bench import imaging_peers, mri_scans
from bench.imaging_data import get_data_directory
from bench.imaging_peers import configure_peer
from bench.mri_scans import compute_psnr
from bench.problems import SEED
from pycsx import imaging
from pycsx.imaging.magnetic_resonance import haar

DIRECTORY = Path(os.environ.get("PYCSX_DATA", ""), "imaging")


@pytest.fixture
def bart(tmp_path):
    if not (DIRECTORY.is_dir() and shutil.which("bart")):
        pytest.skip("needs PYCSX_DATA and the program bart")
    return mri_scans.Bart(tmp_path)


@pytest.mark.parametrize(
    ("scan_name", "mask_name"),
    [*(("full", name) for name in mri_scans.MASK_NAMES), ("smallfov", "lines")],
)
def test_cartesian(compare_with_peers, bart, scan_name, mask_name):
    full, reference, map_count = mri_scans.load_cartesian_scan(DIRECTORY, scan_name, bart)
    kspace = full * mri_scans.make_mask(mask_name, reference.shape, bart)
    bart.write_kspace(kspace)

    def run_pycsx():
        return imaging.mri(kspace, coils="auto", norm="ortho").image

    def run_bart():
        bart.run(f"ecalib -m{map_count} kspace maps")
        return bart.run_pics("-l1 -r0.005")

    def run_sigpy():
        maps = sigpy.mri.app.EspiritCalib(kspace, 20, max_iter=30, show_pbar=False).run()
        lam = 0.005 * reference.max() / 2
        options = {"max_iter": 30, "alpha": 1, "show_pbar": False}
        return sigpy.mri.app.L1WaveletRecon(kspace, maps, lam, **options).run()

    assert compute_psnr(run_pycsx(), reference) >= compute_psnr(run_bart(), reference)
    peers = {"BART": run_bart} | ({"SigPy": run_sigpy} if mask_name == "Poisson disc" else {})
    compare_with_peers(run_pycsx, peers)


@pytest.mark.parametrize(("spoke_count", "iteration_count"), [(32, 10), (24, 5)])
def test_radial(compare_with_peers, bart, spoke_count, iteration_count):
    """The peers stop before they reach pycsx's PSNR, and get their step sizes for free."""
    reference = mri_scans.compute_radial_reference(DIRECTORY, bart)
    samples, trajectory = scan = mri_scans.load_radial_scan(DIRECTORY, spoke_count)
    bart.write_radial_scan(scan)
    bart.estimate_radial_maps()
    step = bart.find_radial_step()
    points, weights = trajectory[..., :2], abs(bart.read("weights")[0].T) ** 2

    def run_pycsx():
        return imaging.mri(samples, trajectory=trajectory, coils="auto").image

    def run_bart():
        bart.estimate_radial_maps()
        return bart.run_radial_pics(f"-l1 -r0.002 -s{step} -i{iteration_count}")

    def run_sigpy():
        images = sigpy.nufft_adjoint(samples * weights, points, (len(samples), 300, 300))
        kspace = sigpy.fft(images, axes=(-2, -1))
        maps = sigpy.mri.app.EspiritCalib(kspace, 20, max_iter=5, show_pbar=False).run()
        lam = 0.002 * np.abs(images).max()
        options = {"weights": weights, "coord": points, "alpha": step, "show_pbar": False}
        return sigpy.mri.app.L1WaveletRecon(
            samples, maps, lam, max_iter=iteration_count, **options
        ).run()

    assert compute_psnr(run_pycsx(), reference, True) >= compute_psnr(run_bart(), reference, True)
    peers = {"BART": run_bart} | ({"SigPy": run_sigpy} if spoke_count == 24 else {})
    compare_with_peers(run_pycsx, peers)


@pytest.mark.parametrize("name", ["full, 96 x 96", "full"], ids=["96 x 96", "230 x 180"])
def test_coil_maps(compare_with_peers, bart, name):
    full, reference, _ = mri_scans.load_cartesian_scan(DIRECTORY, name, bart)
    kspace = full * mri_scans.make_mask("lines", reference.shape, bart)
    bart.write_kspace(kspace)
    bart.run("ecalib -m1 kspace maps")
    expected = np.moveaxis(bart.read("maps").squeeze(), -1, 0)
    cosines = abs((imaging.estimate_coil_maps(kspace) * expected.conj()).sum(axis=0))
    assert cosines[reference > 0.1 * reference.max()].mean() > 0.99
    peers = {"BART": lambda: bart.run("ecalib -m1 kspace maps")}
    compare_with_peers(lambda: imaging.estimate_coil_maps(kspace), peers)


@functools.cache
def make_single_coil_case(size):
    """A brain from 30% of its samples. The loop gets lam, and stops 0.05 dB below pycsx's PSNR."""
    data, stride = np.load(get_data_directory() / "brain_mri.npz"), 256 // size
    image, mask = data["images"][SEED % 40].astype(np.float32), data["mask_30"] != 0
    image = image.reshape(size, -1, size, stride).mean(axis=(1, 3)) / image.max()
    mask = (mask if mask[0, 0] else np.fft.ifftshift(mask))[::stride, ::stride]
    noise = 0.01 * np.random.default_rng(SEED).standard_normal((size, 2 * size), np.float32)
    kspace = (scipy.fft.fft2(image, norm="ortho") + noise.view(np.complex64)) * mask
    scan = imaging.mri(kspace, norm="ortho")
    lam, target = float(scan.slices[0].penalty), compute_psnr(scan.image, image) - 0.05
    iterate = functools.partial(
        imaging_peers.iterate_orthonormal_rows,
        lambda x: scipy.fft.fft2(x, norm="ortho") * mask,
        lambda y: scipy.fft.ifft2(y, norm="ortho"),
        kspace,
        lam,
    )
    loop = configure_peer(iterate, (1, 3, 0.3), lambda x: compute_psnr(x, image) >= target, 200)
    return kspace, scan, loop


@pytest.mark.parametrize("size", [64, 256], ids="{0} x {0}".format)
def test_single_coil(compare_with_peers, size):
    """BART's `pics` takes ten times as long as the loop to reach that PSNR."""
    kspace, _, loop = make_single_coil_case(size)
    compare_with_peers(lambda: imaging.mri(kspace, norm="ortho"), {"SciPy primal-dual": loop})


@pytest.mark.parametrize("size", [64, 256], ids="{0} x {0}".format)
def test_single_coil_error_radius(compare_with_peers, size):
    """The peer runs only the reconstructions of a bootstrap with as many replicates."""
    _, scan, loop = make_single_coil_case(size)
    peers = {"SciPy primal-dual": lambda: [loop() for _ in range(8 if size == 64 else 3)]}
    compare_with_peers(lambda: imaging.estimate_error_radius(scan), peers)


def test_multi_coil_error_radius(compare_with_peers, bart):
    """As for one coil, with three replicates."""
    full, reference, _ = mri_scans.load_cartesian_scan(DIRECTORY, "full", bart)
    kspace = full * mri_scans.make_mask("lines", reference.shape, bart)
    bart.write_kspace(kspace)
    bart.run("ecalib -m1 kspace maps")
    scan = imaging.mri(kspace, coils="auto")
    peers = {"BART": lambda: [bart.run_pics("-l1 -r0.005") for _ in range(3)]}
    compare_with_peers(lambda: imaging.estimate_error_radius(scan), peers)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("coil_count", [1, 8])
def test_gpu_iteration_of_64_slices(compare_with_peers, coil_count):
    """The peer runs only the FFTs, so the ratio should be at least 0.4."""
    y = torch.randn(64, coil_count, 256, 256, dtype=torch.complex64, device="cuda")
    algorithm = haar.CoilSplitting(real=False, axes=(-2, -1), size=256**2)
    state = {"x": y[:, :1], "y": y, "z": y.clone(), "weights": torch.rand_like(y[:, 0].real)}
    state = algorithm.adapt_state(state | ({"maps": y[:, None] / 8} if coil_count > 1 else {}), 1)

    def repeat(function):
        return lambda: ([function() is None for _ in range(20)], torch.cuda.synchronize())

    peers = {"FFTs": repeat(lambda: torch.fft.ifft2(torch.fft.fft2(y), norm="forward"))}
    compare_with_peers(repeat(lambda: algorithm.step(state)), peers, 20, scored=False)
