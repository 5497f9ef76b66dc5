import torch

from pycsx.models.soap import Soap
from tests.helpers import compute_error


def minimize(make_optimizer, loss, shape, steps):
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    optimizer = make_optimizer([{"params": [weight], "lr": 0.03, "weight_decay": 0.01}])
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weight).backward()
        optimizer.step()
    return weight.detach()


def make_adam(groups):
    return torch.optim.AdamW(groups, betas=(0.95, 0.99), eps=1e-12)


def test_equals_adamw_on_a_vector():
    target = torch.randn(20).double()
    actual, expected = (
        minimize(model_class, lambda w: (w - target).pow(4).sum(), 20, 50)
        for model_class in (Soap, make_adam)
    )
    assert compute_error(actual, expected) < 1e-6


def test_converges_faster_than_adam_on_correlated_inputs():
    x = torch.randn(500, 24).cumsum(dim=1).cumsum(dim=1).double()
    target = torch.randn(24, 24).double() / 5
    errors = [
        compute_error(
            minimize(model_class, lambda w: (x @ (w - target)).square().mean(), (24, 24), 200),
            target,
        )
        for model_class in (Soap, make_adam)
    ]
    assert errors[0] < 0.3 * errors[1]


def test_steps_stay_bounded_when_the_basis_changes():
    weight = torch.zeros(4, 60, requires_grad=True)
    optimizer = Soap([{"params": [weight], "lr": 1.0}])
    for step in range(45):
        before = weight.detach().clone()
        weight.grad = torch.randn(4, 1) * torch.randn(60) * 1e3 ** -(step % 3)
        optimizer.step()
        assert (weight - before).square().mean().sqrt() < 2
