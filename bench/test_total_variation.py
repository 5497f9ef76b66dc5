"""`tv`, and `solve` with a sum of penalties, against ADMM and primal-dual loops in plain torch.

A peer is given the best of several step sizes, and the iteration count that brings every objective
within `TOL` of the optimum. pycsx runs until its duality gap certifies the same.
"""

import functools
import itertools

import numpy as np
import pytest
import pywt.data
import torch

import pycsx
from bench.problems import SEED
from pycsx import penalties, sensing

TOL, RELAXATION, CHECK_INTERVAL = 1e-3, 1.8, 5


def configure_peer(iterate, parameters, compute_objectives, optimum):
    """Return the fastest call of the generator `iterate(parameter)` that reaches the optimum."""
    max_count, best = 3000, None
    for parameter in parameters:
        iterates = itertools.islice(iterate(parameter), 0, max_count, CHECK_INTERVAL)
        for index, x in enumerate(iterates):
            if (compute_objectives(x) <= optimum * (1 + TOL)).all():
                max_count, best = index * CHECK_INTERVAL, parameter
                break
    assert best is not None
    return lambda: next(itertools.islice(iterate(best), max_count, None))


def iterate_admm(A, y, analysis, thresholds, rho):
    """Minimize `0.5 |y - A x|^2 + sum(thresholds * |analysis x|)`, with a precomputed inverse."""
    gram = (A.T @ A + rho * analysis.T @ analysis).double()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).float()
    offset, gain, limits = y @ A @ inverse, rho * analysis @ inverse, thresholds / rho
    z = dual = y.new_zeros(len(y), len(analysis))
    while True:
        x = torch.addmm(offset, z - dual, gain)
        differences = x.diff()
        coefficients = differences if len(analysis) < A.shape[1] else torch.cat([differences, x], 1)
        total = torch.lerp(z, coefficients, RELAXATION).add_(dual)
        dual = total.clamp(-limits, limits)
        z = total - dual
        yield x


@pytest.mark.parametrize("batch", [1, 256], ids="batch {}".format)
@pytest.mark.parametrize("job", ["tv", "fused lasso"])
def test_signals(compare_with_peers, job, batch):
    """Piecewise constant signals of 512 samples, from 128 Gaussian measurements."""
    rng, (m, n), lam = np.random.default_rng(SEED), (128, 512), 0.02
    levels = rng.normal(size=(batch, n)) * (rng.random((batch, n)) < 0.5)
    x = np.take_along_axis(levels, (rng.random((batch, n)) < 0.02).cumsum(axis=1), 1)
    A = torch.tensor(rng.normal(size=(m, n)) / m**0.5).float()
    y = torch.tensor(x).float() @ A.T + 0.01 * torch.randn(batch, m)
    analysis, thresholds = torch.eye(n).diff(dim=0), torch.full((n - 1,), lam)
    run_pycsx = functools.partial(pycsx.tv, A, y, lam)
    if job == "fused lasso":
        analysis = torch.cat([analysis, torch.eye(n)])
        thresholds = torch.cat([thresholds, torch.full((n,), 0.1 * lam)])
        penalty = penalties.TotalVariation() + 0.1 * penalties.L1()
        run_pycsx = functools.partial(pycsx.solve, A, y, penalty, lam)

    def compute_objectives(x):
        return (y - x @ A.T).square().sum(dim=1) / 2 + (x @ analysis.T).abs() @ thresholds

    optimum = compute_objectives(run_pycsx(tol=TOL / 10).x)
    assert (compute_objectives(run_pycsx().x) <= optimum * (1 + TOL)).all()
    iterate = functools.partial(iterate_admm, A, y, analysis, thresholds)
    peer = configure_peer(iterate, (1, 0.3, 3), compute_objectives, optimum)
    compare_with_peers(run_pycsx, {"torch ADMM": peer}, batch)


def compute_differences(x):
    differences = x.new_zeros(2, *x.shape)
    torch.sub(x[1:], x[:-1], out=differences[0, :-1])
    torch.sub(x[:, 1:], x[:, :-1], out=differences[1, :, :-1])
    return differences


def iterate_primal_dual(mask, spectrum, lam, step):
    """Over-relaxed Chambolle-Pock, with the exact proximal operator of the data term."""
    gain = (1 / (1 + step * mask)).to(spectrum.dtype)
    offset, x = step * spectrum * gain, torch.fft.ifft2(spectrum, norm="ortho")
    dual = x.new_zeros(2, *x.shape)
    while True:
        point = torch.add(x, dual[0], alpha=step).add_(dual[1], alpha=step)
        point[1:].sub_(dual[0, :-1], alpha=step)
        point[:, 1:].sub_(dual[1, :, :-1], alpha=step)
        transformed = torch.addcmul(offset, torch.fft.fft2(point, norm="ortho"), gain)
        yield (output := torch.fft.ifft2(transformed, norm="ortho"))
        ascended = torch.add(dual, compute_differences(x.lerp(output, 2)), alpha=1 / (8 * step))
        squares = torch.view_as_real(ascended).square().sum(dim=0)
        factors = lam / (squares[..., 0] + squares[..., 1]).sqrt_().clamp_min_(lam)
        x.lerp_(output, RELAXATION), dual.lerp_(ascended.mul_(factors), RELAXATION)


@pytest.mark.parametrize("size", [64, 256], ids="{0} x {0}".format)
def test_image(compare_with_peers, size):
    """A photograph from a quarter of its Fourier coefficients, drawn with a variable density."""
    f, lam = np.fft.fftfreq(size), 0.005
    mask = sensing.random_mask(
        (size, size), size**2 // 4, SEED, 1 / (f[:, None] ** 2 + f**2 + 1e-3)
    )
    image = pywt.data.camera().reshape(size, 512 // size, size, -1).mean(axis=(1, 3)) / 255
    spectrum = torch.fft.fft2(torch.tensor(image).float(), norm="ortho")
    spectrum = (spectrum + 0.01 * torch.randn_like(spectrum)) * mask
    y = spectrum[mask]

    def run_pycsx(**options):
        return pycsx.tv(sensing.Fourier(mask), y, lam, **options).x

    def compute_objective(x):
        residual = torch.fft.fft2(x, norm="ortho")[mask] - y
        variation = compute_differences(x).abs().square().sum(dim=0).sqrt().sum()
        return residual.norm() ** 2 / 2 + lam * variation

    optimum = compute_objective(run_pycsx(tol=TOL / 10))
    assert compute_objective(run_pycsx()) <= optimum * (1 + TOL)
    iterate = functools.partial(iterate_primal_dual, mask.float(), spectrum, lam)
    peer = configure_peer(iterate, (1, 3, 0.3), compute_objective, optimum)
    compare_with_peers(run_pycsx, {"torch primal-dual": peer})
