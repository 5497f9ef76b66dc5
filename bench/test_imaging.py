"""CT, deconvolution, single-pixel and block imaging, against tuned loops in NumPy and SciPy.

A peer is given lam, its matrices, its best step sizes, and the iteration count that brings its
objective within `TOL` of the optimum, or to that of pycsx if that is higher. pycsx runs with its
defaults until it certifies its result. In the cases "lam selected" it also searches for lam.
"""

import functools

import numpy as np
import pytest
import pywt.data
import scipy.io
import scipy.linalg
import scipy.ndimage

import pycsx
from bench import imaging_peers
from bench.imaging_data import get_data_directory, load_diffusercam, load_tooth
from bench.imaging_peers import compute_variation, configure_peer
from bench.problems import SEED
from pycsx import imaging, sensing

TOL = 1e-3
LAM_MODES = pytest.mark.parametrize("mode", ["lam given", "lam selected"])


def make_tv_peer(A, y, result, iterate, parameters, positive=False):
    """`result` is that of pycsx, and `iterate` takes lam and one of `parameters`."""
    lam = np.float32(result.lam)

    def compute_objectives(x):
        x = x.clip(0) if positive else x
        residual = np.reshape(A(x), y.shape) - y
        energies = np.square(residual).reshape(*lam.shape, -1).sum(axis=-1, dtype=float)
        return energies / 2 + lam * compute_variation(x)

    optimum = compute_objectives(pycsx.tv(A, y, lam, 2 * TOL, positive=positive, x0=result.x).x)
    target = np.maximum(optimum * (1 + TOL), compute_objectives(result.x))
    assert np.all(result.converged) and (target < optimum * (1 + 3 * TOL)).all()
    return configure_peer(
        functools.partial(iterate, lam[..., None, None]),
        parameters,
        lambda x: (compute_objectives(x) <= target).all(),
    )


def load_photograph(size):
    image = pywt.data.camera().reshape(size, 512 // size, size, -1).mean(axis=(1, 3))
    return (image / 255).astype(np.float32)


def add_noise(values, level):
    return values + level * np.random.default_rng(SEED).standard_normal(values.shape, np.float32)


@functools.cache
def make_ct_case(size):
    sinogram, angles = (each[::6] for each in load_tooth(get_data_directory(), 592 // size))
    center = (size - 1) / 2
    A, result = (
        sensing.Radon((size, size), angles, center=center),
        imaging.ct(sinogram, angles, center),
    )
    matrix = imaging_peers.build_projection_matrix(size, angles, center)
    assert np.allclose(matrix @ result.x.ravel(), A(result.x).ravel(), atol=1e-4)
    iterate = functools.partial(
        imaging_peers.iterate_tomography, matrix, matrix.T.tocsr(), sinogram.ravel()
    )
    peer = make_tv_peer(A, sinogram, result, iterate, [(9, 90), (20, 300)])
    return (sinogram, angles, center), matrix, float(result.lam), {"SciPy primal-dual": peer}


@LAM_MODES
@pytest.mark.parametrize("size", [148, 296], ids="{0} x {0}, 31 views".format)
def test_sparse_view_ct(compare_with_peers, size, mode):
    scan, _, lam, peers = make_ct_case(size)
    compare_with_peers(lambda: imaging.ct(*scan, lam if mode == "lam given" else None), peers)


@LAM_MODES
def test_ct_with_a_sparse_matrix(compare_with_peers, mode):
    """`tv` at the tolerance of `imaging.ct`."""
    (sinogram, *_), matrix, lam, peers = make_ct_case(148)
    lam = lam if mode == "lam given" else None
    compare_with_peers(
        lambda: pycsx.tv(matrix, sinogram.ravel(), lam, 1e-2, shape=(148, 148)), peers
    )


# The binning of the lensless capture, and the peer's best step sizes.
DECONVOLUTIONS = {
    "blur, 128 x 128": (None, (0.03, 0.0115, 0.005)),
    "lensless, 75 x 100": (4, (0.09, 1e-3, 1.2e-3)),
    "lensless, 300 x 400": (1, (0.5, 1.3e-3, 5e-4)),
}


@functools.cache
def make_deconvolution_case(name):
    binning, steps = DECONVOLUTIONS[name]
    if binning:
        psf, y = load_diffusercam(get_data_directory(), binning)
        shape = y.shape
    else:
        taps = np.exp(-(np.arange(-6, 7, dtype=np.float32) ** 2) / 8)
        psf, shape = np.outer(taps, taps) / taps.sum() ** 2, (140, 140)
        y = add_noise(scipy.ndimage.convolve(load_photograph(256), psf)[64:192, 64:192], 0.01)
    result = imaging.deconvolve(y, psf, shape=shape)
    iterate = functools.partial(imaging_peers.iterate_deconvolution, psf, y, shape)
    A = sensing.Convolution(psf, shape, "full", y.shape)
    peer = make_tv_peer(A, y, result, iterate, [steps], positive=True)
    return y, psf, float(result.lam), {"SciPy ADMM": peer}


@LAM_MODES
@pytest.mark.parametrize("name", DECONVOLUTIONS)
def test_deconvolve(compare_with_peers, name, mode):
    y, psf, lam, peers = make_deconvolution_case(name)
    lam = lam if mode == "lam given" else None
    compare_with_peers(lambda: imaging.deconvolve(y, psf, lam), peers)


@pytest.mark.parametrize("ratio", [1e-2, 1e-4], ids="lam {:g} of its maximum".format)
@pytest.mark.parametrize("binning", [4, 1], ids=["75 x 100", "300 x 400"])
def test_lensless_lasso(compare_with_peers, binning, ratio):
    """FISTA stops after 1,000 steps even if its objective is still too high."""
    psf, y = load_diffusercam(get_data_directory(), binning)
    A = sensing.Convolution(psf, y.shape)
    lam = ratio * float(A.adjoint(y).max())

    def compute_objective(x):
        return np.square(A(x) - y).sum(dtype=float) / 2 + lam * x.sum(dtype=float)

    run_pycsx = functools.partial(imaging.deconvolve, y, psf, lam, method="lasso")
    result = run_pycsx()
    assert result.converged
    target = compute_objective(result.x) * (1 + TOL)
    iterate = functools.partial(imaging_peers.iterate_fista, psf, y)
    peer = configure_peer(iterate, [lam], lambda x: compute_objective(x) <= target, 1000, 10)
    compare_with_peers(run_pycsx, {"SciPy FISTA": peer})


def make_orthonormal_peer(A, y, result, apply, apply_adjoint, peer_y):
    """The best step is near the mean size of a difference, over lam."""
    scale = float(np.mean(compute_variation(result.x) / result.lam)) / A.shape[1]
    iterate = functools.partial(
        imaging_peers.iterate_orthonormal_rows, apply, apply_adjoint, peer_y
    )
    steps = [scale * factor for factor in (0.1, 0.2, 0.05)]
    return {"NumPy primal-dual": make_tv_peer(A, y, result, iterate, steps)}


@functools.cache
def make_single_pixel_case(size):
    """The peer applies the Hadamard transform as two matrix products."""
    count = size**2 // 4
    if size == 32:
        readings = np.load(get_data_directory() / "imaging/onepix.npz")["readings"].T
        camera = imaging.hadamard_camera((size, size), count, "pairs", "walsh-2d")
        y = camera.prepare(readings[:, : 2 * count])
    else:
        camera = imaging.hadamard_camera((size, size), count, "signed", "cake-cutting", dark=0)
        y = add_noise(camera.A(load_photograph(size)), 0.01)
    matrix = scipy.linalg.hadamard(size).astype(np.float32) / np.float32(size**0.5)
    ones = np.ones(count, np.float32)
    mask = (matrix @ camera.A.adjoint(ones) @ matrix).round()

    def apply(x):
        return matrix @ x @ matrix * mask

    result, spectra = pycsx.tv(camera.A, y), apply(camera.A.adjoint(y))
    peers = make_orthonormal_peer(
        camera.A, y, result, apply, lambda y: matrix @ y @ matrix, spectra
    )
    return camera.A, y, result.lam, peers


@LAM_MODES
@pytest.mark.parametrize("size", [32, 256], ids=["8 bands of 32 x 32", "256 x 256"])
def test_single_pixel(compare_with_peers, size, mode):
    A, y, lam, peers = make_single_pixel_case(size)
    compare_with_peers(lambda: pycsx.tv(A, y, lam if mode == "lam given" else None), peers)


@pytest.mark.parametrize("size", [64, 256], ids="{0} x {0}, lam selected".format)
def test_block_imaging(compare_with_peers, size):
    """ISTA-Net's matrix at 25%, whose rows are orthonormal."""
    phi = scipy.io.loadmat(get_data_directory() / "phi_0_25_1089.mat")["phi"].astype(np.float32)
    y = imaging.measure_blocks(load_photograph(size), phi)
    count = len(y)
    A, flat = sensing.Blocks(phi, (count, count)), y.ravel()

    def apply(x):
        return x.reshape(count, 33, count, 33).swapaxes(1, 2).reshape(count**2, -1) @ phi.T

    def apply_adjoint(y):
        return (y @ phi).reshape(count, count, 33, 33).swapaxes(1, 2).reshape(A.signal_shape)

    result = pycsx.tv(A, flat, tol=1e-2)
    peers = make_orthonormal_peer(A, flat, result, apply, apply_adjoint, y.reshape(count**2, -1))
    compare_with_peers(lambda: imaging.recover_blocks(y, phi, (size, size)), peers)
