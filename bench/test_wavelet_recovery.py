"""A photograph from a quarter of its Fourier coefficients, sparse in db4.

A uniform mask needs 30 times the iterations of a variable-density one, so its image is smaller.
"""

import functools

import numpy as np
import pylops
import pytest
import pywt
import pywt.data
import scipy.fft
import sigpy
import torch

import pycsx
from pycsx import sensing

LAM = 0.01
CASES = {"variable": ("variable", 512), "uniform, 128 x 128": ("uniform", 128)}


class NumPyOperator:
    """The same operator for both peers, on their usual PyWavelets and on threaded SciPy FFTs."""

    def __init__(self, mask):
        self.indices, self.workers = np.flatnonzero(mask), torch.get_num_threads()
        self.shape = mask.shape
        self.slices = self.transform(np.zeros(self.shape))[1]

    def transform(self, image):
        return pywt.coeffs_to_array(pywt.wavedec2(image, "db4", "periodization"))

    def forward(self, x):
        bands = pywt.array_to_coeffs(x.reshape(self.shape), self.slices, "wavedec2")
        image = pywt.waverec2(bands, "db4", "periodization")
        return scipy.fft.fft2(image, norm="ortho", workers=self.workers).ravel()[self.indices]

    def adjoint(self, y):
        spectrum = np.zeros(self.shape, y.dtype)
        spectrum.ravel()[self.indices] = y
        image = scipy.fft.ifft2(spectrum, norm="ortho", workers=self.workers)
        return self.transform(image)[0].ravel()


def solve_with_pylops(A, y, iterations):
    operator = pylops.FunctionOperator(
        A.forward, A.adjoint, len(y), np.prod(A.shape), dtype=y.dtype
    )
    fista = pylops.optimization.sparsity.fista
    return fista(operator, y, A.adjoint(y), niter=iterations, eps=2 * LAM, alpha=1, tol=0)[0]


def solve_with_sigpy(A, y, iterations, callback=None):
    x = A.adjoint(y)
    method = sigpy.alg.GradientMethod(
        lambda x: A.adjoint(A.forward(x) - y),
        x,
        1,
        sigpy.prox.L1Reg(x.shape, LAM),
        True,
        iterations,
    )
    while not method.done():
        method.update()
        if callback:
            callback(x)
    return x


class ReachedError(Exception):
    pass


@functools.cache
def configure_solvers(density, size):
    """pycsx as a function of `tol`, then the `tol` and the peers that reach the same objective."""
    f = np.fft.fftfreq(size)
    probabilities = 1 / (f[:, None] ** 2 + f**2 + 1e-3) if density == "variable" else None
    mask = sensing.random_mask((size, size), size**2 // 4, density=probabilities).numpy()
    A = NumPyOperator(mask)
    image = pywt.data.camera().reshape(size, 512 // size, size, -1).mean(axis=(1, 3)) / 255
    y = np.fft.fft2(image, norm="ortho")[mask]
    y = (y + 0.007 * np.random.default_rng(0).normal(size=(len(y), 2)) @ [1, 1j]).astype(
        np.complex64
    )

    def run_pycsx(tol):
        return pycsx.lasso(sensing.Fourier(mask), y, LAM, tol, basis="db4").coefficients

    def compute_objective(x):
        x = x.astype(np.complex128)
        return np.linalg.norm(y - A.forward(x)) ** 2 / 2 + LAM * np.abs(x).sum()

    target = compute_objective(run_pycsx(1e-4)) * (1 + 1e-4)
    tol = next(
        t for t in (0.03, 0.01, 3e-3, 1e-3, 1e-4) if compute_objective(run_pycsx(t)) <= target
    )
    # Both peers run the same FISTA, so one search serves them.
    iteration_count = 0

    def count_iteration(x):
        nonlocal iteration_count
        iteration_count += 1
        if compute_objective(x) <= target:
            raise ReachedError

    with pytest.raises(ReachedError):
        solve_with_sigpy(A, y, 5000, count_iteration)
    solvers = {"pylops": solve_with_pylops, "sigpy": solve_with_sigpy}
    peers = {name: functools.partial(run, A, y, iteration_count) for name, run in solvers.items()}
    return run_pycsx, tol, peers


@pytest.mark.parametrize("certified", [False, True], ids=["same objective", "default tol"])
@pytest.mark.parametrize("case", CASES)
def test_wavelet_recovery(compare_with_peers, case, certified):
    run_pycsx, tol, peers = configure_solvers(*CASES[case])
    compare_with_peers(functools.partial(run_pycsx, 1e-4 if certified else tol), peers)
