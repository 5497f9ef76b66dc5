"""The fast operators: a product and its adjoint, as an iteration needs them."""

import functools

import numpy as np
import pytest
import pywt
import scipy.fft
import scipy.linalg
import torch

from bench.problems import SEED
from pycsx import sensing

CASES = {"64 x 64": (1, (64, 64)), "512 x 512": (1, (512, 512)), "1024 signals": (1024, (512,))}


def multiply_hadamard(x):
    """The transform as two dense factors, which is faster in torch than its butterflies."""
    row_count = 1 << (x.shape[1].bit_length() - 1) // 2
    left, right = map(get_hadamard_matrix, (row_count, x.shape[1] // row_count))
    return (left @ (x.view(len(x), row_count, -1) @ right)).flatten(1)


@functools.cache
def get_hadamard_matrix(size):
    return torch.tensor(scipy.linalg.hadamard(size) / size**0.5).float()


def make_sampling_peers(name, mask, x):
    indices, axes = mask.flatten().nonzero()[:, 0].expand(len(x), -1), tuple(range(1, x.dim()))
    options = {"axes": axes, "norm": "ortho", "workers": torch.get_num_threads()}

    def wrap_scipy(function):
        return lambda values: torch.from_numpy(function(values.numpy(), **options))

    def wrap_torch(function):
        return functools.partial(function, dim=axes, norm="ortho")

    def run_peer(transform, invert):
        y = transform(x).flatten(1).gather(1, indices)
        return invert(y.new_zeros(len(x), mask.numel()).scatter_(1, indices, y).view(x.shape))

    pairs = {
        "Fourier": {
            "scipy": map(wrap_scipy, (scipy.fft.fftn, scipy.fft.ifftn)),
            "torch.fft": map(wrap_torch, (torch.fft.fftn, torch.fft.ifftn)),
        },
        "DCT": {"scipy": map(wrap_scipy, (scipy.fft.dctn, scipy.fft.idctn))},
        "Hadamard": {"torch": [lambda x: multiply_hadamard(x.flatten(1)).view(x.shape)] * 2},
    }
    return {peer: functools.partial(run_peer, *pair) for peer, pair in pairs[name].items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["Fourier", "DCT", "Hadamard"])
def test_sampled_transform(compare_with_peers, name, case):
    batch, shape = CASES[case]
    mask = sensing.random_mask(shape, np.prod(shape) // 4, SEED)
    x = torch.randn(batch, *shape, dtype=torch.complex64 if name == "Fourier" else torch.float32)
    A, peers = getattr(sensing, name)(mask), make_sampling_peers(name, mask, x)
    for peer in peers.values():
        assert torch.allclose(peer(), A.adjoint(A(x)), atol=1e-4)
    compare_with_peers(lambda: A.adjoint(A(x)), peers, batch)


@pytest.mark.parametrize("case", CASES)
def test_wavelet_basis(compare_with_peers, case):
    batch, shape = CASES[case]
    x, basis = torch.randn(batch, *shape).numpy(), sensing.Wavelet(shape, "db4")
    options = {"wavelet": "db4", "mode": "periodization", "axes": tuple(range(1, x.ndim))}
    coefficients, _ = pywt.coeffs_to_array(pywt.wavedecn(x, **options), axes=options["axes"])
    assert np.allclose(basis.adjoint(x), coefficients, atol=1e-4)
    peers = {"pywavelets": lambda: pywt.waverecn(pywt.wavedecn(x, **options), **options)}
    compare_with_peers(lambda: basis(basis.adjoint(x)), peers, batch)
