from unittest import mock

import numpy as np
import pytest
import pywt
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from pycsx import ops
from pycsx.ops import backend
from pycsx.ops.matmul import matmul, run_matmul_kernel
from tests.helpers import compute_error

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def is_close(actual, expected):
    return compute_error(actual, torch.as_tensor(expected)) < 30 * torch.finfo(actual.dtype).eps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hadamard_matches_scipy(device, dtype):
    for length in (1, 2, 4, 8, 16, 32, 64, 128, 512):
        x = torch.randn(3, length, dtype=dtype)
        expected = x.numpy() @ scipy.linalg.hadamard(length, dtype=float) / length**0.5
        assert is_close(ops.hadamard(x.to(device)), expected)


@pytest.mark.parametrize("shape", [(1, 1 << 16), (3, 1 << 13), (700, 16), (0, 8)], ids=str)
def test_long_and_many_hadamards(device, shape):
    x = torch.randn(*shape)
    assert is_close(ops.hadamard(x.to(device)), ops.reference.hadamard(x.double()))


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("name", ["haar", "db4", "sym5", "coif3"])
def test_wavelet_matches_pywavelets(device, name):
    for shape, levels in ((96,), 5), ((8,), 3), ((24, 40), 3):
        x, axes = torch.randn(2, *shape, dtype=torch.float64), tuple(range(1, len(shape) + 1))
        bands = pywt.wavedecn(x.numpy(), name, "periodization", levels, axes)
        expected = pywt.coeffs_to_array(bands, axes=axes)[0]
        reference = ops.reference.wavelet(x, name, levels, len(shape))
        np.testing.assert_allclose(reference, expected, atol=1e-12)
        actual = ops.wavelet(x.to(device), name, levels, len(shape))
        np.testing.assert_allclose(actual.cpu(), expected, atol=1e-12)
        assert compute_error(ops.wavelet(actual, name, levels, len(shape), inverse=True), x) < 1e-10


@given(
    st.lists(st.integers(4, 70), min_size=1, max_size=2),
    st.integers(0, 2),
    st.sampled_from(["haar", "db2", "db9"]),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_wavelet_of_any_shape(device, shape, levels, name, dtype, inverse):
    x = torch.randn(*shape, 2, dtype=dtype).movedim(-1, 0)
    options = name, levels, len(shape), inverse
    expected = ops.reference.wavelet(x.to(torch.complex128), *options)
    assert is_close(ops.wavelet(x.to(device), *options), expected)


@given(st.integers(1, 300), st.integers(1, 600), st.integers(1, 300), st.booleans(), st.booleans())
def test_matmul_kernel(device, rows, inner, columns, transposed, double):
    if not backend.supports_cpu_kernels(torch.ones(1, device=device)):
        pytest.skip("a CPU kernel")
    left = torch.randn(rows, inner, dtype=DTYPES[double])
    right = torch.randn(columns, inner).T if transposed else torch.randn(inner, columns)
    assert is_close(run_matmul_kernel(left, right.to(left)), left.double() @ right.double())


@pytest.mark.parametrize(("name", "kernel_calls"), [("avx2", 0), ("avx512", 1)])
def test_matmul_selects_the_kernel_on_avx512_only(monkeypatch, name, kernel_calls):
    left, right = torch.randn(12, 50), torch.randn(50, 8)
    monkeypatch.setattr(backend.cpu, "name", name)
    with mock.patch("pycsx.ops.matmul.run_matmul_kernel", wraps=run_matmul_kernel) as kernel:
        with torch.autocast("cpu"):
            actual = matmul(left, right)
        assert kernel.call_count == kernel_calls
    assert actual.dtype == torch.float32
    assert is_close(actual, left.double() @ right.double())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.hadamard(torch.ones(12)), "power of two, got 12"),
        (lambda: ops.hadamard(torch.ones(4, dtype=torch.int32)), "x must be float32.*int32"),
        (lambda: ops.wavelet(torch.ones(8), "bior2.2", 1), "haar, dbN, symN or coifN"),
        (lambda: ops.wavelet(torch.ones(8), "haar", 4), r"from 2\^4 .* levels=4, got \(8,\)"),
        (lambda: ops.wavelet(torch.ones(8), "haar", 1, 2), "at least 2 axes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("name", ["haar", "db2", "db3", "coif5"])
@pytest.mark.parametrize("inverse", [False, True])
def test_complex_wavelet_transforms_both_parts(device, name, inverse):
    x = torch.randn(2, 13, 76, dtype=torch.complex128)[..., ::2]
    for axes in (1, 2):
        actual = ops.wavelet(x.conj().to(device), name, 3, axes, inverse).cpu()
        expected = ops.reference.wavelet(x.conj().resolve_conj(), name, 3, axes, inverse)
        assert torch.allclose(actual, expected, atol=1e-12)
