import numpy as np
import pytest
import scipy.fft
import torch

from pycsx.ops.axis_transforms import transform_cosine, transform_fourier
from tests.helpers import compute_error

SHAPES = [(2,), (1,), (14,), (15,), (90,), (512,), (6, 20), (48, 2), (5, 27), (9, 1), (4, 6, 10)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("inverse", [False, True])
def test_transforms_match_scipy(device, dtype, inverse):
    references = {
        transform_fourier: scipy.fft.ifftn if inverse else scipy.fft.fftn,
        transform_cosine: scipy.fft.idctn if inverse else scipy.fft.dctn,
    }
    for shape in SHAPES:
        for batch in (1, 19):
            x = torch.randn(batch, *shape, dtype=dtype)
            for transform, reference in references.items():
                expected = reference(x.numpy(), axes=range(1, x.dim()), norm="ortho")
                actual = transform(x.flatten(1).to(device), shape, inverse).cpu()
                error = compute_error(actual, torch.from_numpy(expected).flatten(1))
                assert error < 20 * torch.finfo(dtype).eps, (transform, shape)


@pytest.mark.parametrize("transform", [transform_fourier, transform_cosine])
def test_indices_select_coefficients(device, transform):
    for shape in SHAPES:
        x = torch.randn(5, np.prod(shape), dtype=torch.float64).to(device)
        mask = (torch.rand(x.shape[1]) < 0.3).index_fill(0, torch.tensor(-1), True).to(device)
        coefficients, indices = transform(x, shape, False), mask.nonzero()[:, 0]
        assert torch.equal(transform(x, shape, False, indices), coefficients[:, mask])
        expected = transform(coefficients * mask, shape, True)
        assert torch.allclose(transform(coefficients[:, mask], shape, True, indices), expected)


@pytest.mark.parametrize("indices", [[3, 1], [-1, 2], [0, 8]])
def test_kernel_rejects_bad_indices(indices):
    with pytest.raises(ValueError, match="indices must increase and be within the signal"):
        transform_cosine(torch.ones(4, 8), (8,), False, torch.tensor(indices))


@pytest.mark.parametrize("transform", [transform_fourier, transform_cosine])
def test_a_signal_that_is_not_finite_affects_no_other(transform):
    x = torch.randn(20, 24)
    expected = transform(x, (24,), False)
    x[3] = np.inf
    assert torch.equal(transform(x, (24,), False)[4:], expected[4:])
