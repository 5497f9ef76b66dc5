"""The prepared LASSO's product A'y, and its detection of a modified matrix."""

import numpy as np
import pytest
import torch

from pycsx.ops import backend
from pycsx.solvers.array_lasso import ArrayLasso


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (16, 64), (37, 75)])
def test_correlates_and_detects_each_edit(device, dtype, m, n):
    A = torch.randn(m, n, dtype=dtype, device=device)
    if not backend.supports_cpu_kernels(A):
        pytest.skip("a CPU kernel")
    gram, y = A.double().T @ A.double(), torch.randn(3, m, dtype=dtype).numpy()
    kernel = ArrayLasso(A.numpy().copy(), gram=gram.numpy(), kernels=backend.cpu.kernels)
    for signals in (y[:1], y):
        correlations = kernel.correlate_if_unchanged(A.data_ptr(), signals)
        np.testing.assert_allclose(correlations, signals @ A.double().numpy(), atol=1e-12)
    expected = kernel(y, 0.5, 1e-6)[0]
    np.testing.assert_allclose(
        kernel(y, 0.5, 1e-6, correlations=correlations)[0], expected, atol=1e-3
    )
    for row, column in ((0, 0), (m // 2, n // 2), (m - 1, n - 1)):
        for change in (1e-5, torch.nan):
            edited = A.clone()
            edited[row, column] += change
            assert kernel.correlate_if_unchanged(edited.data_ptr(), y) is None
    flipped = A.flip(0)
    assert (kernel.correlate_if_unchanged(flipped.data_ptr(), y) is None) == (m > 1)
