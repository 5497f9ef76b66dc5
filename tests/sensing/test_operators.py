"""Properties that every operator has."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pycsx import sensing
from pycsx._core.linalg import compute_inner_products
from pycsx.sensing import serialization
from pycsx.sensing.operator import OPERATOR_CLASSES
from tests.helpers import compute_error
from tests.sensing.samples import OPAQUE, OPERATORS, ORTHOGONAL


@pytest.fixture(params=OPERATORS)
def A(request):
    return OPERATORS[request.param]


def sample_signals(A, is_complex=True):
    dtype = torch.complex128 if is_complex and not A.real_signals else torch.float64
    return torch.randn(3, A.shape[1], dtype=dtype)


def test_samples_include_every_public_class():
    exported = [getattr(sensing, name) for name in sensing.__all__]
    expected = {cls for cls in exported if cls in OPERATOR_CLASSES.values()}
    assert expected <= {cls for A in OPERATORS.values() for cls in type(A).__mro__}


@pytest.mark.parametrize("is_complex", [False, True])
def test_adjoint_normal_and_dense_form_agree(A, is_complex):
    x = sample_signals(A, is_complex)
    y = torch.randn_like(forward := A.apply(x))
    backward = A.apply_adjoint(y)
    assert_close(
        compute_inner_products(forward, y), compute_inner_products(x.to(backward.dtype), backward)
    )
    matrix = A.to_dense().to(torch.complex128)
    assert compute_error(forward, x.to(torch.complex128) @ matrix.T) < 1e-9
    assert_close(A.apply_normal(x), A.apply_adjoint(forward))
    assert_close(A.H.apply(y), backward)
    assert_close(A.H.H.apply(x), forward)
    assert_close((A.H @ A).apply(x), A.apply_adjoint(forward))


def test_shapes_and_dtypes_follow_the_input(A):
    x = sample_signals(A, is_complex=False)
    y = A(x.float().numpy().reshape(3, 1, *A.signal_shape))
    assert (y.shape, y.real.dtype) == ((3, 1, *A.output_shape), np.float32)
    assert np.iscomplexobj(y) == A.is_complex
    assert A.adjoint(y).shape == A.H(y).shape == (3, 1, *A.signal_shape)
    assert A.adjoint(A(x[:0])).shape == (0, *A.signal_shape)


def test_norms_match_the_dense_matrix(A):
    matrix = A.to_dense()
    assert_close(A.compute_column_norms(), torch.linalg.vector_norm(matrix, dim=0))
    if A.real_signals:
        matrix = torch.cat([matrix.real, matrix.imag])
    expected = float(torch.linalg.matrix_norm(matrix, 2)) ** 2
    assert expected * (1 - 1e-9) <= A.compute_squared_norm_bound() <= 4 * expected
    if (magnitude := A.get_entry_magnitude()) is not None:
        assert_close(A.to_dense().abs(), torch.full(A.shape, magnitude, dtype=torch.float64))


@pytest.mark.parametrize("is_adjoint", [False, True])
def test_forward_second_and_batched_derivatives(A, is_adjoint):
    x = sample_signals(A, is_complex=False)
    function, x = (A.apply_adjoint, A.apply(x)) if is_adjoint else (A.apply, x)
    tangent = torch.randn_like(x)
    assert torch.autograd.gradcheck(function, x.clone().requires_grad_(), fast_mode=True)
    assert_close(torch.func.jvp(function, (x,), (tangent,))[1], function(tangent))
    batched = torch.func.vmap(function, in_dims=1)(torch.stack([x, tangent], dim=1))
    assert_close(batched, torch.stack([function(x), function(tangent)]))

    # The gradient of a quadratic is linear, so it equals the product with the Hessian.
    gradient = torch.func.grad(lambda values: compute_inner_products(*[function(values)] * 2).sum())
    assert_close(torch.func.jvp(gradient, (x,), (tangent,))[1], gradient(tangent))
    assert_close(torch.func.vjp(gradient, x)[1](tangent)[0], gradient(tangent))


def test_results_do_not_depend_on_autocast(A):
    x = sample_signals(A, is_complex=False).float()
    expected = A.apply_normal(x), A.to_dense(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = A.apply_normal(x), A.to_dense(torch.float32)
    assert_close(actual, expected, rtol=0, atol=0)


class EmulatedTF32(TorchDispatchMode):
    """Truncates the float32 operands of matrix products to 10 bits while TF32 is allowed."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [
                (arg.view(torch.int32) & -(1 << 13)).view(torch.float32)
                if arg.dtype == torch.float32 and arg.layout == torch.strided
                else arg
                for arg in args
            ]
        return function(*args, **(kwargs or {}))


def test_results_do_not_depend_on_tf32(A):
    x = sample_signals(A, is_complex=False).float()
    expected, gram = A.apply_adjoint(A.apply(x)), x @ x.T
    torch.set_float32_matmul_precision("high")
    try:
        with EmulatedTF32():
            assert not torch.equal(x @ x.T, gram)
            actual = A.apply_adjoint(A.apply(x))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert compute_error(actual, expected) < 1e-6


def test_to_returns_an_equal_copy(A):
    x = sample_signals(A)
    moved = A.to("cpu", torch.float32)
    assert type(moved) is type(A) and moved is not A
    assert compute_error(moved.apply(x), A.apply(x)) < 1e-5
    assert all(map(torch.equal, A.to("cpu").get_tensors(), A.get_tensors(), strict=True))


@pytest.mark.parametrize("name", ORTHOGONAL)
def test_orthogonal_rows_pose_the_same_problem(name):
    A = ORTHOGONAL[name]
    rows = A.orthogonalize_rows()
    matrix = rows.operator.to_dense()
    assert_close((matrix @ matrix.mH).abs(), rows.power.diag())
    x = sample_signals(A)
    y = torch.randn_like(A.apply(x))
    actual = rows.operator.apply_adjoint(rows.project(y) - rows.operator.apply(x))
    assert compute_error(actual, A.apply_adjoint(y - A.apply(x))) < 1e-10


@pytest.mark.parametrize("name", OPERATORS)
def test_description_restores_the_operator(name):
    A, tensors = OPERATORS[name], []
    description = json.loads(json.dumps(serialization.serialize_operator(A, tensors)))
    restored = serialization.deserialize_operator(description, tensors)
    assert compute_error(restored.to_dense(), A.to_dense()) < 1e-12
    assert (restored.signal_shape, restored.real_signals) == (A.signal_shape, A.real_signals)
    assert (description[0] == "matrix") == (name in OPAQUE or A.get_matrix() is not None)
    assert_close(pickle.loads(pickle.dumps(restored)).to_dense(), restored.to_dense())
