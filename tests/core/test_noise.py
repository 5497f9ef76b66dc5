import numpy as np
import pytest
import torch

from pycsx._core.noise import add_noise


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("is_numpy", [False, True])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_noise_has_the_given_snr(dtype, is_numpy, scale):
    y = scale * torch.randn(100, 200, dtype=dtype, generator=torch.Generator().manual_seed(0))
    y, generator = (y.numpy(), np.random.default_rng(1)) if is_numpy else (y, torch.Generator())
    noisy = add_noise(y, 20, generator)
    assert noisy.dtype == y.dtype
    assert np.asarray((noisy - y) / scale).std() == pytest.approx(0.1, rel=0.03)
    assert add_noise(y, None, generator) is y


def test_each_signal_can_have_its_own_level():
    rms, snr_db = torch.tensor([[1.0], [30.0]]), torch.tensor([[0.0], [20.0]])
    noise = add_noise(torch.zeros(2, 10_000), snr_db, torch.Generator(), rms)
    torch.testing.assert_close(noise.std(dim=1), torch.tensor([1.0, 3.0]), rtol=0.03, atol=0)
