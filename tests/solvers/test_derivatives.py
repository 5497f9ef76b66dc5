import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import pycsx
from pycsx import lasso, penalties, sensing
from tests.solvers.certificate import make_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def make_inputs(is_complex=False):
    A, _, y = map(torch.tensor, make_problem(6, 8, 2, 2, is_complex))
    return A, y, torch.tensor(0.1, dtype=torch.float64)


def solve_lasso(A, y, lam):
    return lasso(A, y, lam, 1e-13).x


def make_closed_form(*inputs):
    """Return the real LASSO solution, as a torch expression that holds while no sign changes."""
    signs = solve_lasso(*inputs).sign()

    def solve(A, y, lam):
        active = A * signs.abs()[:, None]
        gram = active.mT @ active + torch.diag_embed(1 - signs.abs())
        return (torch.linalg.inv(gram) @ (y @ A * signs.abs() - lam * signs)[..., None])[..., 0]

    return solve


def sum_cubes(function):
    return lambda *inputs: function(*inputs).pow(3).sum()


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda f: func.grad(sum_cubes(f), ALL),
    "jvp": lambda f: lambda *inputs: func.jvp(f, inputs, tuple(map(torch.cos, inputs))),
    "jacrev": lambda f: func.jacrev(f, ALL),
    "jacfwd": lambda f: func.jacfwd(f, ALL),
    "hessian": lambda f: func.hessian(sum_cubes(f), ALL),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f, 0), 0),
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(sum_cubes(f), 0), 0),
    "autograd hessian": lambda f: (
        lambda *inputs: torch.autograd.functional.hessian(
            lambda scale: sum_cubes(f)(inputs[0] * scale, *inputs[1:]), torch.ones(8).double()
        )
    ),
    "third order": lambda f: (
        lambda A, *rest: func.grad(func.grad(func.grad(lambda t: f(A + t * A.cos(), *rest).sum())))(
            torch.zeros(()).double()
        )
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_the_closed_form(name):
    inputs, transform = make_inputs(), TRANSFORMS[name]
    expected = transform(make_closed_form(*inputs))(*inputs)
    torch.testing.assert_close(transform(solve_lasso)(*inputs), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("is_complex", "options"),
    [
        (False, {}),
        (False, {"positive": True}),
        (False, {"refit": True}),
        (False, {"l2": 0.3, "basis": "dct"}),
        (False, {"basis": "haar"}),
        (False, {"joint": True}),
        (False, {"groups": np.arange(8) // 2}),
        (True, {}),
    ],
    ids=str,
)
def test_derivatives_match_finite_differences(is_complex, options):
    inputs = [tensor.requires_grad_() for tensor in make_inputs(is_complex)]

    def solve(*inputs):
        return lasso(*inputs, 1e-13, **options).x

    tolerances = {"eps": 1e-4, "atol": 1e-4, "fast_mode": True}
    assert torch.autograd.gradcheck(solve, inputs, check_forward_ad=True, **tolerances)
    assert torch.autograd.gradgradcheck(
        solve, inputs, check_undefined_grad=False, **tolerances | {"atol": 1e-3}
    )


@pytest.mark.parametrize("in_dims", [(None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_vmap_matches_a_loop(in_dims):
    inputs = make_inputs()
    other = [t if axis is None else 1.1 * t for t, axis in zip(inputs, in_dims, strict=True)]
    stacked = [
        first if axis is None else torch.stack([first, second])
        for first, second, axis in zip(inputs, other, in_dims, strict=True)
    ]
    for function in (solve_lasso, func.grad(sum_cubes(solve_lasso))):
        expected = torch.stack([function(*inputs), function(*other)])
        torch.testing.assert_close(torch.vmap(function, in_dims)(*stacked), expected)


def test_gradients_reach_weights_and_the_tensors_inside_operators():
    A, y, lam = make_inputs()
    weights, basis = torch.linspace(0.5, 2, 8).double(), sensing.DCTBasis(8)

    def solve_composed(A, weights):
        return pycsx.Lasso(2 * sensing.Matrix(A) @ basis)(y, lam, 1e-13, weights=weights).x

    def solve_dense(A, weights):
        return lasso(2 * A @ basis.to_dense() / weights, y, lam, 1e-13).x / weights

    expected = func.grad(sum_cubes(solve_dense), (0, 1))(A, weights)
    torch.testing.assert_close(func.grad(sum_cubes(solve_composed), (0, 1))(A, weights), expected)

    A.requires_grad_()
    closure = sensing.from_functions(lambda x: x @ A.T.to(x), lambda r: r @ A.to(r), 8)
    actual, expected = (torch.autograd.grad(solve_lasso(B, y, lam).sum(), A) for B in (closure, A))
    torch.testing.assert_close(actual, expected)


def test_signal_with_nan_does_not_affect_the_gradient():
    A, y, lam = make_inputs()
    y[1, 0] = torch.nan
    with pytest.warns(pycsx.ConvergenceWarning):
        actual = func.grad(lambda A: solve_lasso(A, y, lam).nansum())(A)
    torch.testing.assert_close(actual, func.grad(lambda A: solve_lasso(A, y[:1], lam).sum())(A))


def test_prepared_solver_gives_tangents_for_one_signal():
    A, y, lam = make_inputs()
    solver, tangent = pycsx.Lasso(A), y.cos()
    solver(y, 0.1)
    expected = func.jvp(
        lambda y: make_closed_form(A, make_inputs()[1], lam)(A, y, lam), (y,), (tangent,)
    )
    with forward_ad.dual_level():
        x = solver(forward_ad.make_dual(y, tangent), 0.1, 1e-13).x
        torch.testing.assert_close(tuple(forward_ad.unpack_dual(x)), expected)


@pytest.mark.filterwarnings("ignore::pycsx.ConvergenceWarning")
@pytest.mark.parametrize(
    "solve",
    [
        pycsx.amp,
        pycsx.vamp,
        lambda A, y: pycsx.tv(A, y, 0.1),
        lambda A, y: pycsx.solve(A, y, penalties.SquaredL2(), 0.1),
    ],
)
def test_other_solvers_raise_for_derivatives_and_support_vmap(solve):
    A, _, y = map(torch.tensor, make_problem(48, 64, 3, 2))
    message = "not differentiable"
    with pytest.raises(NotImplementedError, match=message):
        func.jvp(lambda y: solve(A, y).x, (y,), (y,))
    with pytest.raises(NotImplementedError, match=message):
        func.grad(lambda A: solve(A, y).x.sum())(A)
    with pytest.raises(NotImplementedError, match=message), forward_ad.dual_level():
        solve(A, forward_ad.make_dual(y, y))
    torch.testing.assert_close(torch.vmap(lambda y: solve(A, y).x)(y), solve(A, y).x)
    assert not solve(A, y.requires_grad_()).x.requires_grad


@pytest.mark.parametrize("case", ["one signal", "batch", "equal columns", "zero solution"])
def test_factorized_gradient_equals_that_of_the_newton_steps(case):
    A, _, y = make_problem(20, 45, 4, 1 if case == "one signal" else 9)
    if case == "equal columns":
        A[:, 1::2] = A[:, :-1:2]
    lam = np.full(len(y), 100 if case == "zero solution" else 0.05, float)
    inputs = [torch.tensor(array, requires_grad=True) for array in (A, y, lam)]
    loss = (pycsx.lasso(*inputs).x @ inputs[0].T).sin().sum()
    inputs = inputs[case == "equal columns" :]  # those have no derivative in A
    expected = torch.autograd.grad(loss, inputs, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)
