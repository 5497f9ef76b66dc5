import numpy as np
import pytest
import scipy.sparse
import torch

from pycsx import sensing


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_both_products_match_the_dense_matrix(device, layout, dtype):
    for shape, density, batch in (((1, 1), 1, 1), ((9, 40), 0.05, 2), ((400, 300), 0.6, 7)):
        matrix = scipy.sparse.random_array(shape, density=density, format=layout, rng=0)
        A, dense = sensing.as_operator(matrix.astype(dtype)), torch.tensor(matrix.toarray())
        for precision in (torch.float32, torch.float64):
            for multiply, factor in ((A.apply, dense.mT), (A.apply_adjoint, dense)):
                x = torch.randn(batch, len(factor), dtype=precision)
                actual = multiply(x.to(device)).cpu()
                is_double = dtype is np.float64 and precision is torch.float64
                assert actual.dtype is precision
                assert (actual - x.double() @ factor).abs().max() < (1e-12 if is_double else 1e-4)
