import itertools
import math
import subprocess
import sys
from pathlib import Path

import torch

import pycsx

ROOT = Path(__file__).resolve().parent.parent


def compute_row_errors(actual, expected):
    """Each signal's relative error."""
    actual, expected = (
        actual.detach().cpu().to(torch.promote_types(actual.dtype, expected.dtype)).flatten(1),
        expected.detach().cpu().flatten(1),
    )
    return (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-300)


def compute_error(actual, expected):
    return (
        compute_row_errors(actual[None], expected[None]).item()
        if expected.dim()
        else compute_error(actual[None], expected[None])
    )


def make_random_layers(channels, taps, biased=True, dtype=torch.float32):
    """Weights and biases that preserve a signal's variance."""
    pairs = list(itertools.pairwise(channels))
    taps = [taps] * len(pairs) if isinstance(taps, int) else taps
    weights = [
        torch.randn(outs, ins, k, dtype=dtype) * (2 / (ins * k)) ** 0.5
        for (ins, outs), k in zip(pairs, taps, strict=True)
    ]
    return weights, [0.1 * torch.randn(outs, dtype=dtype) if biased else None for _, outs in pairs]


def run_python(code, **options):
    """Run `code` in a new interpreter, and return its standard output."""
    process = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=ROOT,
        **options,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def make_smooth_signals(count, length=64, channels=()):
    """Sums of a few slow sinusoids."""
    phases = torch.linspace(0, 1, length) * torch.rand(count, *channels, 3, 1) * 20
    return (torch.sin(phases + 7 * torch.rand(count, *channels, 3, 1))).sum(dim=-2)


def make_sparse_signals(count, length, complex_=False, density=0.1):
    values = torch.randn(count, length, dtype=torch.complex64 if complex_ else torch.float32)
    return values * (torch.rand(count, length) < density)


def measure_with_noise(A, x, snr_db):
    y = pycsx.sensing.as_operator(A)(x)
    return y + torch.randn_like(y) * y.abs().square().mean().sqrt() * 10 ** (-snr_db / 20)


def compute_nmse_db(actual, expected):
    """The NMSE over a whole batch."""
    return 20 * math.log10(compute_error(actual, expected))
