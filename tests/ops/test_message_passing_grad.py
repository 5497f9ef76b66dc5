"""The native backward pass of unrolled AMP and VAMP, against autograd in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pycsx import models, sensing
from pycsx.ops.message_passing import Rule, Scheme, run_in_torch
from pycsx.ops.message_passing_grad import run_with_gradients
from tests.helpers import compute_error, make_sparse_signals

RULES = [Rule.VECTOR, Rule.ONSAGER]


def compute_gradients(run, rule, is_complex, shape, noise, seed, device="cpu", dtype=torch.float64):
    torch.manual_seed(seed)
    (m, n), signal_dtype = shape, torch.cdouble if is_complex else torch.double
    power = n / m * (0.5 + torch.rand(m, dtype=torch.float64))
    A = torch.linalg.qr(torch.randn(n, m, dtype=signal_dtype)).Q.mT * power.sqrt()[:, None]
    x = make_sparse_signals(4, n, is_complex).to(signal_dtype)
    y = x @ A.T + noise * torch.randn(4, m, dtype=signal_dtype)
    y[0] = 0
    schedule = torch.tensor([1, 0.9, 0, 0.5, 0.5]) * (0.2 * torch.randn(4, 5)).exp()
    prior = torch.tensor([[0.05, 2], [0.05, 8]])[..., None] * (0.2 * torch.randn(2, 2, n)).exp()
    energy = noise**2 * torch.arange(4.0)
    A, x, y = (t.to(device, dtype.to_complex() if is_complex else dtype) for t in (A, x, y))
    power, energy, *settings = (t.to(device, dtype) for t in (power, energy, schedule, prior))
    scheme = Scheme(rule, n, *(t.requires_grad_() for t in settings), power, 2)
    estimate, _ = run(scheme, y, energy, 5, lambda x: x @ A.T, lambda u, *_: u @ A.conj())
    return torch.autograd.grad((estimate - x).abs().square().sum(), settings)


@given(
    st.sampled_from(RULES),
    st.booleans(),
    st.sampled_from([(3, 5), (9, 40), (17, 33), (24, 24)]),
    st.sampled_from([0, 0.01, 1]),
    st.integers(0, 1000),
)
def test_gradients_match_autograd(rule, is_complex, shape, noise, seed):
    case = rule, is_complex, shape, noise, seed
    pairs = (compute_gradients(run, *case) for run in (run_with_gradients, run_in_torch))
    for actual, expected in zip(*pairs, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=1e-5, atol=1e-7 * expected.abs().max() + 1e-12
        )


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_float32_on_every_back_end(device, rule, is_complex):
    case = rule, is_complex, (35, 70), 0.05, 0
    actual = compute_gradients(run_with_gradients, *case, device, torch.float32)
    for pair in zip(actual, compute_gradients(run_in_torch, *case), strict=True):
        assert compute_error(*pair) < 1e-3


@pytest.mark.parametrize("variant", ["lvamp", "lamp"])
@pytest.mark.parametrize("real", [False, True])
def test_first_and_second_derivatives_of_a_model(variant, real):
    A = sensing.Fourier(sensing.random_mask(32, 12), real=real)
    model = models.LISTA(A, 3, variant).double().train()
    y = A(make_sparse_signals(3, 32).double())
    y += 0.1 * torch.randn_like(y)

    def recover(delta):
        return torch.func.functional_call(model, {"log_schedule_delta": delta}, y)

    delta = (0.1 * torch.randn(3, 5, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(recover, delta, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(recover, delta, fast_mode=True)
