"""AMP and VAMP, against the same iterations in plain torch."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch

import pycsx
from bench import problems, roofline
from pycsx.solvers.algorithms.message_passing import compute_minimax_threshold


def run_torch_amp(A, y, iterations):
    """Soft-threshold AMP, as `pycsx.amp` runs it."""
    m, n = A.shape
    width = compute_minimax_threshold(m / n)[0]
    scale = A.norm() / n**0.5
    A, x, z, memory = A / scale, y.new_zeros(len(y), n), torch.zeros_like(y), 0
    for _ in range(iterations):
        z = torch.addmm(y + memory * z, x, A.T, alpha=-1)
        r, t = torch.addmm(x, z, A), z.norm(dim=1, keepdim=True) * (width / m**0.5)
        x = r - r.clamp(-t, t)
        memory = x.sign().abs_().sum(dim=1, keepdim=True) / m
    return x / scale


@pytest.mark.filterwarnings("ignore::pycsx.ConvergenceWarning")
@pytest.mark.parametrize("batch", [1024, 1], ids="batch {}".format)
@pytest.mark.parametrize("case", ["lista", "big"])
def test_20_iterations(compare_with_peers, case, batch):
    A, y = (torch.tensor(array).float() for array in problems.STANDARD[case].make(batch)[:2])
    run_pycsx, stock = lambda: pycsx.amp(A, y, "soft", 1e-30, 20).x, lambda: run_torch_amp(A, y, 20)
    assert (run_pycsx() - stock()).norm() < 0.02 * stock().norm()
    # Each iteration needs the dense product with A' and, after the first, x's non-zeros times A.
    densities = [
        (pycsx.amp(A, y[:4], "soft", 1e-30, k).x != 0).float().mean() for k in range(1, 20)
    ]
    limit = roofline.time_arithmetic(batch * A.numel() * (20 + float(sum(densities))))
    compare_with_peers(run_pycsx, {"torch": stock}, batch, limit if batch > 1 else None)


def denoise_bernoulli_gaussian(r, variance, density):
    """Return the posterior mean for non-zeros of variance 1, and its mean derivative."""
    gain, squares = 1 / (1 + variance), r * r
    offset = math.log(density / (1 - density)) + torch.log(variance * gain) / 2
    probability = torch.addcmul(offset, squares, gain / (2 * variance)).sigmoid_()
    slope = squares.mul_(gain / variance).mul_(1 - probability).add_(1).mul_(probability)
    return probability.mul_(r).mul_(gain), slope.mean(dim=1, keepdim=True) * gain


def iterate_amp(A, y, density):
    (m, n), z = A.shape, y
    x = y.new_zeros(len(y), n)
    while True:
        variance = z.square().mean(dim=1, keepdim=True)
        x, divergence = denoise_bernoulli_gaussian(torch.addmm(x, z, A), variance, density)
        yield x
        z = torch.addmm(torch.addcmul(y, z, divergence, value=n / m), x, A.T, alpha=-1)


def iterate_vamp(A, y, density, noise_variance=1e-4):
    power, vectors = torch.linalg.eigh(A @ A.T)
    A, y, n = vectors.T @ A, y @ vectors, A.shape[1]
    base = y.new_zeros(len(y), n)
    while True:
        z = torch.addmm(y, base, A.T, alpha=-1)
        energy = z.square().sum(dim=1, keepdim=True) - len(A) * noise_variance
        error = energy.clamp_min(noise_variance) / power.sum()
        weights = 1 / (power + noise_variance / error)
        scale = n / (weights @ power)[:, None]
        r = torch.addmm(base, z.mul_(weights).mul_(scale), A)
        x, divergence = denoise_bernoulli_gaussian(r, error * (scale - 1), density)
        yield x
        base = torch.addcmul(x, divergence, r, value=-1).div_(1 - divergence)


@pytest.mark.filterwarnings("ignore::pycsx.ConvergenceWarning")
@pytest.mark.parametrize(("case", "batch"), [("lista", 1), ("lista", 1024), ("big", 64)])
@pytest.mark.parametrize("name", ["amp", "vamp"])
def test_default_arguments(compare_with_peers, name, case, batch):
    """The peer is given the prior, the noise, and the iteration count that reaches our error."""
    case = problems.STANDARD[case]
    problem = case.make(batch)
    A, y, x = (torch.tensor(array).float() for array in (problem.A, problem.y, problem.x))
    run_pycsx = functools.partial(getattr(pycsx, name), A, y)
    iterate = {"amp": iterate_amp, "vamp": iterate_vamp}[name]
    iterate = functools.partial(iterate, A, y, case.nonzeros / case.n)

    def compute_error(estimate):
        return float((estimate - x).norm(dim=1).nan_to_num(math.inf).quantile(0.9))

    errors = np.array([compute_error(each) for each in itertools.islice(iterate(), 30)])
    error = compute_error(run_pycsx().x)
    assert error < 1.5 * np.nanmin(errors)
    count = int((errors <= 1.05 * max(error, np.nanmin(errors))).argmax())
    peers = {"torch": lambda: next(itertools.islice(iterate(), count, None))}
    compare_with_peers(run_pycsx, peers, batch)
