import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

from pycsx._core.linalg import align_batch, compute_inner_products
from pycsx.penalties import L1, GroupL2, NonNegative, SquaredL2, TotalVariation, UndecimatedWavelet
from tests.solvers.reference import make_differences

GROUPS, WEIGHTS = np.arange(16) // 2, np.repeat(np.linspace(0.5, 2, 8), 2)
SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)


def test_values_match_their_definitions():
    x = np.random.default_rng(0).normal(size=(1, 8, 8))
    coefficients = pywt.coeffs_to_array(pywt.wavedec2(x[0], "haar", "periodization"))[0]
    details = pywt.swtn(x[0], "db2", 2, norm=True, trim_approx=True)[1:]
    variation = np.linalg.norm(make_differences((8, 8)) @ x.ravel(), axis=0).sum()
    for penalty, expected in (
        (L1("haar"), np.abs(coefficients).sum()),
        (GroupL2(np.arange(64) // 8), np.linalg.norm(x[0], axis=1).sum()),
        (UndecimatedWavelet("db2", 2), sum(abs(b).sum() for d in details for b in d.values())),
        (np.float64(2) * (TotalVariation() + SquaredL2()), 2 * variation + np.sum(x**2)),
        (NonNegative(), np.inf),
        (0 * NonNegative(), 0),
    ):
        assert penalty(x) == pytest.approx([expected])


@pytest.mark.parametrize(
    "penalty",
    [
        L1("dct", WEIGHTS),
        GroupL2(GROUPS, weights=WEIGHTS),
        SquaredL2(),
        NonNegative(),
        SquaredL2() + 0.5 * GroupL2(GROUPS) + NonNegative() + L1(weights=WEIGHTS),
        TotalVariation(),
    ],
    ids=str,
)
def test_prox_satisfies_the_subgradient_inequality(penalty):
    v = penalty.analyze(torch.randn(1, 4, 4).double())
    u = penalty.prox(v, align_batch(torch.tensor([0.3], dtype=torch.float64), v))
    scales = align_batch(torch.logspace(-4, 0, 500).double(), v)
    others = u + scales * torch.randn(500, *v.shape[1:]) * (torch.rand(500, *v.shape[1:]) < 0.15)
    bound = 0.3 * penalty.compute_value(u) + compute_inner_products(v - u, others - u)
    assert (0.3 * penalty.compute_value(others) >= bound - 1e-12).all()


@pytest.mark.parametrize("penalty", [TotalVariation(), UndecimatedWavelet("db2", 2)], ids=str)
@given(shape=SHAPES, dtype=st.sampled_from([torch.float64, torch.complex128]))
def test_analysis_operator_has_its_adjoint_inverse_and_spectrum(penalty, shape, dtype):
    x = torch.randn(2, *shape, dtype=dtype)
    z = penalty.analyze(x)
    p = torch.randn_like(z)
    torch.testing.assert_close(
        compute_inner_products(z, p), compute_inner_products(x, penalty.analyze_adjoint(p))
    )
    centered = x - align_batch(x.flatten(1).mean(dim=1), x)
    torch.testing.assert_close(penalty.analyze_adjoint(penalty.solve_adjoint(x)), centered)
    power = torch.fft.fftn(x, dim=tuple(range(1, x.dim())), norm="ortho").abs().square()
    bound = (power * penalty.compute_normal_spectrum(shape)).flatten(1).sum(dim=1)
    assert (compute_inner_products(z, z) <= bound + 1e-9).all()


@pytest.mark.parametrize(
    ("make_penalty", "message"),
    [
        (lambda: -1 * L1(), "at least 0, got -1"),
        (lambda: L1(weights=[1, np.nan]), "weights must be finite and not negative, got nan"),
        (lambda: L1(weights=np.ma.masked_equal([1, 2], 2)), "weights must be finite"),
        (lambda: UndecimatedWavelet("bior2.2"), "haar, dbN, symN or coifN, got 'bior2.2'"),
    ],
)
def test_bad_input(make_penalty, message):
    with pytest.raises(ValueError, match=message):
        make_penalty()
