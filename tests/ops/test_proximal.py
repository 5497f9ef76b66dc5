import functools

import pytest
import torch

from pycsx.ops.proximal import FusedProximalSteps, ProximalSteps

FORMS = [
    pytest.param(dtype, has_groups, positive, id=f"{dtype}-{has_groups=}-{positive=}")
    for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    for has_groups in (False, True)
    for positive in ((False,) if dtype.is_complex else (False, True))
]
SIZES = [(1, False), (37, True), (1100, False), (1100, True)]  # with thresholds for each entry


def compute_norms(x, labels, positive=False):
    energy = (x.relu() if positive else x).abs().square()
    return torch.zeros_like(energy).index_add(1, labels, energy)[:, labels].sqrt()


def shrink_groups(x, thresholds, labels, positive):
    factor = (1 - thresholds / compute_norms(x, labels, positive)).nan_to_num(0, 0, 0).relu()
    return (x.relu() if positive else x) * factor


def make_inputs(size, has_entry_thresholds, dtype, has_groups):
    torch.manual_seed(size)
    labels = torch.randint(size // 3 + 1, (size,)) if has_groups else torch.arange(size)
    thresholds = 2 * torch.rand(3, size, dtype=dtype.to_real())[:, labels]
    thresholds = thresholds if has_entry_thresholds else thresholds[:, :1]
    thresholds[0] = 0
    return torch.randn(4, 3, size, dtype=dtype), thresholds, labels


@pytest.mark.parametrize(("dtype", "has_groups", "positive"), FORMS)
def test_steps_match_torch(device, dtype, has_groups, positive):
    def run_steps(steps, values, thresholds):
        x, dual, point, direction = values.clone()
        steps.step_douglas_rachford(x, dual, point, direction, thresholds, 1.8)
        outputs, momentum = [x.clone(), dual, point.clone()], steps.create_momentum(x)
        for sign in (1, 1, -1, 1, 1):  # the reversal restarts the momentum
            momentum = steps.step_fista(x, point, sign * direction, thresholds, 0.7, momentum)
        return torch.stack([*outputs, x, point]).cpu()

    for size, has_entry_thresholds in SIZES:
        values, thresholds, labels = make_inputs(size, has_entry_thresholds, dtype, has_groups)
        fused = FusedProximalSteps(size, labels.to(device) if has_groups else None, positive)
        prox = functools.partial(shrink_groups, labels=labels, positive=positive)
        tolerance = 200 * torch.finfo(dtype).eps
        torch.testing.assert_close(
            run_steps(fused, values.to(device), thresholds.to(device)),
            run_steps(ProximalSteps(prox), values, thresholds),
            rtol=tolerance,
            atol=tolerance,
        )


@pytest.mark.parametrize(("dtype", "has_groups", "positive"), FORMS)
def test_gap_sums_match_their_definition(device, dtype, has_groups, positive):
    for size, has_entry_thresholds in SIZES:
        values, thresholds, labels = make_inputs(size, has_entry_thresholds, dtype, has_groups)
        x, gradient = values[0].relu() if positive else values[0], values[1]
        fused = FusedProximalSteps(size, labels.to(device) if has_groups else None, positive)
        actual = fused.compute_gap_sums(x.to(device), gradient.to(device), thresholds.to(device))
        ratios = compute_norms(gradient, labels, positive) / thresholds
        expected = (
            (thresholds * compute_norms(x, labels) / labels.bincount()[labels]).sum(dim=1),
            (gradient.conj() * x).real.sum(dim=1),
            ratios.where(thresholds > 0, 0).amax(dim=1),
        )
        tolerance = 500 * torch.finfo(dtype).eps
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, check_device=False
        )


def test_dual_keeps_its_precision_beside_a_large_coefficient(device):
    x, dual, point = torch.tensor([1e4, 1e-3, 0], device=device).view(3, 1, 1)
    steps = FusedProximalSteps(1, None, False)
    steps.step_douglas_rachford(x, dual, point, dual.clone(), dual.clone(), 1.8)
    assert dual.item() == pytest.approx(1e-3, rel=1e-6)


def test_invalid_tensors_are_rejected():
    steps, (x, dual, point) = FusedProximalSteps(4, None, False), torch.zeros(3, 2, 4)
    with pytest.raises(ValueError, match=r"direction must be torch\.float32 of shape"):
        steps.step_douglas_rachford(x, dual, point, torch.zeros(2, 3), torch.ones(2, 1), 1.0)
    with pytest.raises(ValueError, match="thresholds must be"):
        steps.step_douglas_rachford(x, dual, point, torch.zeros(2, 4), torch.ones(1, 1), 1.0)
    with pytest.raises(ValueError, match="point must be contiguous"):
        steps.step_douglas_rachford(x, dual, torch.zeros(4, 2).T, x.clone(), torch.ones(2, 1), 1.0)
