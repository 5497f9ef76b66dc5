"""Forward-mode, second and batched derivatives of every op, against finite differences."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

from pycsx import ops
from pycsx.ops.fused_stack import Stack, run_fused_stack
from pycsx.ops.matmul import matmul
from pycsx.ops.message_passing import Rule, Scheme, run_fused
from pycsx.ops.refine import refine_estimate
from tests.ops.samples import SAMPLES
from tests.ops.test_refine import make_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

STACK = Stack((4, 3, 6), (3, 2), (True, False), (0.1, 1.0), fold=2, unfold=3)


def make_fused_stack_arguments():
    units = 0.5 + torch.rand(2, 2, 2)
    return torch.randn(2, 2, 8), [torch.randn(39), torch.randn(6, 3, 2)], *units


CASES = {
    **{name: (getattr(ops, name), make) for name, make in SAMPLES.items()},
    **{f"op {name}": (getattr(torch.ops.pycsx, name), make) for name, make in SAMPLES.items()},
    "complex soft_threshold": (
        ops.soft_threshold,
        lambda: (torch.randn(3, 4, dtype=torch.complex64), torch.rand(3, 1)),
    ),
    "complex hadamard": (ops.hadamard, lambda: (torch.randn(2, 4, dtype=torch.complex64),)),
    "inverse 2-D wavelet": (ops.wavelet, lambda: (torch.randn(2, 5, 6), "db2", 2, 2, True)),
    "fused_stack": (functools.partial(run_fused_stack, stack=STACK), make_fused_stack_arguments),
    "matmul": (matmul, lambda: (torch.randn(12, 3), torch.randn(3, 8))),
    "refine": (refine_estimate, make_problem),
}


def make_case(name, double=True):
    """Return the op as a function of its floating-point tensors, and values for them."""
    op, make_arguments = CASES[name]
    leaves, structure = tree_flatten(make_arguments())
    indices = [
        index
        for index, leaf in enumerate(leaves)
        if torch.is_tensor(leaf) and leaf.dtype != torch.int64
    ]

    def call(*tensors):
        replacements = dict(zip(indices, tensors, strict=True))
        values = [replacements.get(index, leaf) for index, leaf in enumerate(leaves)]
        return op(*tree_unflatten(values, structure))

    dtype = torch.float64 if double else torch.float32
    return call, tuple(leaves[i].to(torch.promote_types(leaves[i].dtype, dtype)) for i in indices)


def differentiate_numerically(function, inputs, tangents, step=1e-6):
    def evaluate(sign):
        return function(*(x + sign * step * v for x, v in zip(inputs, tangents, strict=True)))

    return (evaluate(1) - evaluate(-1)) / (2 * step)


@pytest.mark.parametrize("name", CASES)
def test_gradcheck_in_every_mode(name):
    function, inputs = make_case(name)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("name", CASES)
def test_func_transforms_match_the_native_kernels(name):
    function, inputs = make_case(name)
    tangents = tuple(map(torch.randn_like, inputs))
    expected = function(*inputs), differentiate_numerically(function, inputs, tangents)
    torch.testing.assert_close(func.jvp(function, inputs, tangents), expected, atol=1e-6, rtol=1e-6)

    for index, tensor in enumerate(inputs):  # batch each argument in turn, along its last axis

        def call(value, index=index):
            return function(*inputs[:index], value, *inputs[index + 1 :])

        actual = func.vmap(call, in_dims=-1)(torch.stack([tensor, 2 * tensor], dim=-1))
        torch.testing.assert_close(actual, torch.stack([call(tensor), call(2 * tensor)]))

    def compute_loss(*tensors):
        return function(*tensors).abs().pow(3).sum()

    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    actual = func.grad(compute_loss, tuple(range(len(inputs))))(*inputs)
    torch.testing.assert_close(actual, torch.autograd.grad(compute_loss(*leaves), leaves))


@pytest.mark.parametrize("name", CASES)
def test_every_nesting_gives_the_second_derivative(name):
    function, inputs = make_case(name)
    tangents = tuple(map(torch.randn_like, inputs))

    def compute_loss(step):
        out = function(*(x + step * v for x, v in zip(inputs, tangents, strict=True)))
        return (out * out.conj()).real.sum()

    def compute_slope(step):
        return torch.autograd.functional.jacobian(compute_loss, step)

    zero = torch.zeros((), dtype=torch.float64)
    expected = differentiate_numerically(compute_slope, [zero], [1])
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            torch.testing.assert_close(
                outer(inner(compute_loss))(zero), expected, atol=0, rtol=1e-6
            )
    actual = torch.autograd.functional.hessian(compute_loss, zero, vectorize=True)
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_do_not_depend_on_autocast(name):
    function, inputs = make_case(name, double=False)
    tangents = tuple(map(torch.randn_like, inputs))
    expected = func.jvp(function, inputs, tangents)
    with torch.autocast("cpu"):
        torch.testing.assert_close(
            func.jvp(function, inputs, tangents), expected, atol=1e-4, rtol=1e-5
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_soft_threshold_has_a_finite_hessian_at_zero(dtype):
    def compute_loss(x):
        return (ops.soft_threshold(x.to(dtype), 0.5) + 1).abs().square().sum()

    x = torch.tensor([0.0, 2.0], dtype=torch.float64)
    expected = torch.diag(x.new_tensor([0, 2]))
    torch.testing.assert_close(func.hessian(compute_loss)(x), expected)
    torch.testing.assert_close(torch.autograd.functional.hessian(compute_loss, x), expected)


def compute_tangent(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


@pytest.mark.parametrize("namespace", [ops, torch.ops.pycsx], ids=["wrapper", "op"])
@pytest.mark.parametrize(
    "differentiate",
    [
        compute_tangent,
        lambda function, x, tangent: func.jvp(function, (x,), (tangent,))[1],
        lambda function, x, tangent: func.vmap(function)(tangent),
    ],
    ids=["forward_ad", "jvp", "vmap"],
)
def test_transforms_compile(namespace, differentiate):
    x, tangent = torch.randn(3, 8), torch.randn(3, 8)
    compiled = torch.compile(
        lambda: differentiate(lambda x: namespace.hadamard(x), x, tangent),
        fullgraph=True,
        backend="aot_eager",
    )
    torch.testing.assert_close(compiled(), ops.hadamard(tangent))


def test_kernels_without_a_derivative_raise():
    A, y = torch.randn(8, 4), torch.randn(2, 4)

    def solve(y):
        return torch.ops.pycsx.dense_lasso(y, torch.ones(2), A, *[None] * 5, False, 1e-4, 9)[0]

    def iterate(y):
        return run_fused(Scheme(Rule.PLAIN, 8, torch.ones(1, 5)), y, None, 2, A, A.T)[0]

    for call in (
        lambda: compute_tangent(solve, y, y),
        lambda: func.jvp(solve, (y,), (y,)),
        lambda: solve(y.clone().requires_grad_()).sum().backward(),
        lambda: compute_tangent(iterate, y, y),
    ):
        with pytest.raises(RuntimeError, match="no derivative"):
            call()
