"""Operators defined outside pycsx: the dot test, change detection and storage."""

import numpy as np
import pylops
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator

import pycsx
from pycsx import sensing
from pycsx.sensing import random_mask
from pycsx.sensing.serialization import deserialize_operator, serialize_operator
from tests.sensing.samples import GENERATOR, OPERATORS, WeightedDifference, sample_complex

REAL, COMPLEX = GENERATOR.normal(size=(28, 64)), sample_complex(28, 64)


@pytest.mark.parametrize(
    ("matrix", "adjoint", "dtype", "message"),
    [
        (REAL, 1.01 * REAL.T, float, "dot test"),
        (REAL * 1e-20, REAL.T * 2e-20, float, "dot test"),
        (REAL, np.where(np.arange(64)[:, None] == 0, 0, REAL.T), float, "dot test"),
        (COMPLEX, COMPLEX.T, complex, "dot test"),
        (COMPLEX, COMPLEX.conj().T, float, "dtype must be complex, got float64"),
        (REAL * np.nan, REAL.T, float, "must be finite"),
    ],
)
def test_wrong_scipy_operator_is_refused(matrix, adjoint, dtype, message):
    A = LinearOperator(matrix.shape, matrix.dot, adjoint.dot, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        pycsx.lasso(A, np.ones(28), 0.1)


def test_dot_test_accepts_single_precision():
    def accumulate(x):
        return x.astype("f4").cumsum()

    A = LinearOperator((10**5,) * 2, accumulate, lambda y: accumulate(y[::-1])[::-1], dtype="f4")
    assert sensing.as_operator(A)(np.ones(10**5))[-1] == 10**5


@pytest.mark.parametrize(
    "A",
    [
        LinearOperator((28, 64), COMPLEX.dot, lambda y: (y @ COMPLEX.conj()).real, dtype=complex),
        LinearOperator((28, 64), COMPLEX.dot, lambda y: (y @ COMPLEX.conj()).real, dtype=float),
        pylops.signalprocessing.FFT(64, real=True),
        sensing.from_functions(
            lambda x: torch.fft.fft(x, norm="ortho")[:, :20],
            lambda y: torch.fft.ifft(y, 64, norm="ortho").real,
            64,
        ),
    ],
)
def test_real_linear_operator_recovers_a_real_signal(A):
    x = np.zeros(64)
    x[[3, 20, 41]] = 1, -2, 1.5
    operator = sensing.as_operator(A)
    assert operator.real_signals
    assert_allclose(pycsx.lasso(A, operator(x), 1e-4).x, x, atol=0.01)


def test_scipy_operator_may_overwrite_its_input_and_reuse_its_output():
    output = np.empty(3)

    def double(x):
        x *= 2
        output[:] = x
        return output

    x = np.arange(6.0).reshape(2, 3)
    actual = sensing.as_operator(LinearOperator((3, 3), double, double, dtype=float))(x)
    assert_allclose((actual / 2, x), [np.arange(6).reshape(2, 3)] * 2)


@pytest.mark.parametrize("sparse_format", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, np.longdouble, np.complex64])
@pytest.mark.parametrize("suffix", ["array", "matrix"])
def test_every_sparse_format(sparse_format, dtype, suffix):
    dense = np.array([[1, 0, 100], [0, 0, 100]]).astype(dtype)
    A = sensing.as_operator(getattr(scipy.sparse, f"{sparse_format}_{suffix}")(dense))
    expected, tensors = dense.astype(complex), []
    assert_allclose(A(np.arange(3.0)), expected @ np.arange(3))
    assert_allclose(A.to_dense(), expected)
    assert_allclose(A.compute_column_norms(), np.linalg.norm(expected, axis=0))
    assert_allclose(sensing.as_operator(A, (1, 3)).get_sparse_matrix().toarray(), dense)
    restored = deserialize_operator(serialize_operator(A, tensors), tensors)
    assert_allclose(restored.to_dense(), expected)


def test_sparse_adjoint_follows_an_edit():
    matrix = scipy.sparse.csr_array(np.diag([1j, 2]))
    A = sensing.as_operator(matrix)
    A.adjoint(np.ones(2))
    matrix.data *= 3
    assert_allclose(A.adjoint(np.ones(2)), [-3j, 6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_functions_of_one_dtype_accept_every_input(dtype):
    matrix = torch.randn(5, 12, dtype=dtype)
    A = sensing.from_functions(
        lambda x: x.flatten(1) @ matrix.T, lambda y: y @ matrix.conj(), (3, 4)
    )
    for x in (sample_complex(2, 3, 4), GENERATOR.normal(size=(2, 3, 4)).astype("f4")):
        assert_allclose(A(x), x.reshape(2, 12) @ matrix.numpy().T, atol=1e-4)
        assert_allclose(A.adjoint(A(x)).reshape(2, 12), A(x) @ matrix.numpy().conj(), atol=1e-4)


def test_functions_pass_gradients_to_their_parameters():
    gain = torch.tensor(2.0, requires_grad=True)
    A = sensing.from_functions(lambda x: gain * x, lambda y: gain * y, 3)
    assert torch.autograd.grad(A(torch.ones(3)).sum(), gain)[0] == 3


def test_wrong_functions_are_refused():
    with pytest.raises(ValueError, match="dot test"):
        sensing.from_functions(torch.fft.fft, torch.fft.ifft, 8)
    with pytest.raises(ValueError, match=r"shape \(2, 8\) for a batch of 2, got \(2, 4\)"):
        sensing.from_functions(lambda x: x[:, :4], lambda y: y, 8)
    with pytest.raises(ValueError, match="batch axis"):
        sensing.from_functions(lambda x: x.flatten(), lambda y: y, 8)


class Multiplier(sensing.Operator):
    def __init__(self, gain, adjoint_gain):
        super().__init__(4, 4)
        self._gains, self._call_count = (gain, adjoint_gain), 0

    def apply(self, x):
        return x * self._gains[0]

    def apply_adjoint(self, y):
        self._call_count += 1
        return y * self._gains[1]


def test_subclass_is_tested_once_and_inside_compositions():
    A = Multiplier(2, 2)
    assert sensing.as_operator(A) is sensing.as_operator(A) is A
    assert A._call_count == 1
    for convert in (sensing.as_operator, lambda A: 2 * A, lambda A: A @ np.eye(4), lambda A: A.H):
        with pytest.raises(ValueError, match="dot test"):
            convert(Multiplier(2, 3))
    with pytest.raises(ValueError, match="is_complex=False"):
        sensing.as_operator(Multiplier(1j, -1j))


def test_tensors_change_with_any_state():
    weights, matrix, hidden = np.ones(4), np.ones((2, 4)), Multiplier(2, 2)
    subclass = WeightedDifference(torch.from_numpy(weights))
    for A, edit in [
        (subclass, lambda: weights.fill(2)),
        (subclass, lambda: setattr(subclass, "gain", 3)),
        (hidden, lambda: setattr(hidden, "_gains", (3, 3))),
        (sensing.Blocks(matrix, (2, 2)), lambda: matrix.fill(2)),
        (sensing.stack([matrix, np.eye(4)]).H, lambda: matrix.fill(3)),
        (sensing.Coils(np.ones(4), matrix), lambda: matrix.fill(4)),
        (LinearOperator((2, 4), matrix.dot, matrix.T.dot), lambda: matrix[0, :1].fill(5)),
    ]:
        operator = sensing.as_operator(A)
        before = [tensor.clone() for tensor in operator.get_tensors()]
        edit()
        assert not all(map(torch.equal, operator.get_tensors(), before, strict=True))


def test_positional_descriptions_are_stable():
    A = 2 * sensing.Fourier(random_mask(8, 3), True) @ sensing.Wavelet(8, "haar") @ np.eye(8)
    inner = ["product", ["scaled", 2.0, ["fourier", 0, True]], ["wavelet", [8], "haar", 3]]
    assert serialize_operator(A, []) == ["product", inner, ["matrix", 1, [8]]]


def test_subclass_that_its_config_does_not_rebuild_is_stored_dense():
    class Doubling(WeightedDifference):
        def __init__(self, weights):
            super().__init__(2 * weights)

    for A in (Multiplier(2, 2), Doubling(torch.ones(4))):
        tensors = []
        assert serialize_operator(A, tensors) == ["matrix", 0, [4]]
        assert_allclose(tensors[0], A.to_dense())
    with pytest.raises(ValueError, match=r"2\^26 entries.*Doubling"):
        serialize_operator(Doubling(torch.ones(10**4)), [])


def test_invalid_descriptions_are_refused():
    with pytest.raises(ValueError, match=r"'package\.Missing' is not defined"):
        deserialize_operator(["operator", "package.Missing", {}], [])
    with pytest.raises(ValueError, match=r"config of pycsx\.Sum"):
        deserialize_operator(["operator", "pycsx.Sum", {"left": 1, "right": 2}], [])
    tensors = []
    description = serialize_operator(OPERATORS["sparse"], tensors)
    with pytest.raises(ValueError, match="indices must be <"):
        deserialize_operator(description, [tensors[0], tensors[1] + 100, tensors[2]])


@pytest.mark.parametrize("name", ["camera", "blocks", "coils", "convolution", "stack", "radon"])
@pytest.mark.filterwarnings("ignore:the trained model")
def test_model_file_keeps_the_operator_class(name, tmp_path):
    A = OPERATORS[name]
    A = A @ sensing.as_operator(WeightedDifference(torch.ones(A.shape[1])), A.signal_shape)
    model = pycsx.models.Unrolled(A, stages=1, channels=4)
    x = torch.rand(8, *A.signal_shape)
    pycsx.fit(model, x, epochs=1)
    pycsx.save(model, tmp_path / "model.safetensors")
    loaded, y = pycsx.load(tmp_path / "model.safetensors"), A(x).flatten(1)
    assert type(loaded.A.outer) is type(OPERATORS[name])
    torch.testing.assert_close(loaded.A(x).flatten(1), y)
    torch.testing.assert_close(loaded(y), model(y))
