import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from pycsx import ops

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


@given(
    shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=19),
    dtype=st.sampled_from(DTYPES),
)
def test_values_and_gradients_match_torch(device, shapes, dtype):
    x = torch.randn(shapes.input_shapes[0], dtype=dtype, device=device, requires_grad=True)
    t = torch.rand(shapes.input_shapes[1], dtype=dtype.to_real(), device=device, requires_grad=True)
    actual, expected = ops.soft_threshold(x, t), ops.reference.soft_threshold(x, t)
    torch.testing.assert_close(actual, expected)
    assert torch.equal(ops.soft_threshold(x.detach(), t.detach()), actual)  # the eager binding
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (x, t), grad),
        torch.autograd.grad(expected, (x, t), grad),
        atol=1e-4,
        rtol=1e-5,
    )


@pytest.mark.parametrize("shape", [(), (301, 1), (307,), (301, 307)])
def test_threaded_sizes(device, shape):
    x, t = torch.randn(301, 307, device=device), torch.rand(shape, device=device)
    torch.testing.assert_close(ops.soft_threshold(x, t), ops.reference.soft_threshold(x, t))


@pytest.mark.parametrize("t_shape", [(3, 1, 1), (4, 1), (3, 4, 1), (3, 1, 5), (4, 5), (2, 1, 1, 1)])
def test_thresholds_along_any_axes(t_shape):
    x, t = torch.randn(3, 4, 5), torch.randn(t_shape)
    torch.testing.assert_close(ops.soft_threshold(x, t), ops.reference.soft_threshold(x, t))


def test_views_are_read_by_their_values():
    z = torch.randn(6, 8, dtype=torch.complex64)
    views = z.conj(), z.T, z[2:], z[:, ::2], z[:1].expand(3, 8), z[0, :1].conj().imag, z[0, 0]
    for x in views:
        expected = ops.reference.soft_threshold(x, 0.5)
        torch.testing.assert_close(ops.soft_threshold(x, 0.5), expected)


def test_infinities(device):
    x = torch.tensor([torch.inf, -torch.inf, 1], device=device)
    assert ops.soft_threshold(x, 2.0).tolist() == [torch.inf, -torch.inf, 0]
    assert ops.soft_threshold(x, torch.inf).tolist() == [0, 0, 0]


def test_agrees_with_pywavelets():
    x = np.random.default_rng(0).normal(size=(50, 2)) @ [1, 1j]
    np.testing.assert_allclose(ops.soft_threshold(x, 0.7), pywt.threshold(x, 0.7), atol=1e-15)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_stays_nan_and_zero_stays_zero(device, dtype):
    out = ops.soft_threshold(torch.tensor([torch.nan, 2], dtype=dtype, device=device), 1)
    assert out[0].isnan()
    assert out[1] == 1
    x = torch.tensor([4, 0, -3], dtype=dtype, device=device)
    assert torch.equal(ops.soft_threshold(x, 0), x)


def test_complex_extremes(device):
    x = torch.tensor([0, 1e-30, 1e-40j, 3e30 + 4e30j], device=device, requires_grad=True)
    out = ops.soft_threshold(x, 0.1)
    out.real.sum().backward()
    assert out[3] == x[3]
    assert x.grad.tolist() == [0, 0, 0, pytest.approx(1)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradcheck(device, dtype):
    x = torch.randn(3, 4, dtype=dtype, device=device, requires_grad=True)
    t = torch.rand(3, 1, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(ops.soft_threshold, (x, t), fast_mode=True)


@pytest.mark.parametrize(
    ("x", "t", "message"),
    [
        (torch.zeros(3), -1, "t must be zero or positive, got -1"),
        (torch.zeros(3), float("nan"), "t must be zero or positive, got nan"),
        (torch.zeros(3), torch.zeros(2), r"broadcast with x of shape \(3,\), got \(2,\)"),
        (torch.zeros(3), torch.zeros(3) * 1j, "t must be torch.float32 to match x"),
        (torch.zeros(3).long(), 1, "x must be float32, .* got torch.int64"),
        (torch.zeros(3), "1", "t must be a tensor or a NumPy array, got str"),
    ],
)
def test_error_names_the_argument(x, t, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.soft_threshold(x, t)
