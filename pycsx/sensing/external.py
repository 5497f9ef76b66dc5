"""Operators that code outside pycsx computes: SciPy, PyLops, and pairs of functions."""

import abc
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import Device, NumPyArray, as_shape, as_tensor
from pycsx._core.precision import use_full_precision
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.sparse_product import can_multiply_sparse, multiply_sparse
from pycsx.sensing.dot_test import RELATIVE_TOLERANCE, sample_normal, verify_adjoint
from pycsx.sensing.operator import Operator

type BatchFunction = Callable[[Tensor], Tensor]


class ExternalOperator(Operator):
    """An operator that autograd cannot trace. Its derivatives follow from its linearity."""

    @abc.abstractmethod
    def multiply(self, values: Tensor, adjoint: bool) -> Tensor:
        """Apply the operator or its adjoint to a non-empty batch, real for a real operator."""

    def apply(self, x: Tensor) -> Tensor:
        return self._map_values(x, False)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return self._map_values(y, True)

    def get_tensors(self) -> list[Tensor]:
        return [self.compute_probe_response()]

    def evaluate(self, values: Tensor, adjoint: bool) -> Tensor:
        """Call `multiply`, and return the result in the precision and on the device of `values`."""
        if values.is_complex() and not self.is_complex:  # real code may drop an imaginary part
            parts = self.evaluate(torch.cat([values.real, values.imag]), adjoint)
            return torch.complex(*parts.tensor_split(2))
        is_real = not self.is_complex or (adjoint and self.real_signals)
        dtype = values.dtype.to_real() if is_real else values.dtype.to_complex()
        if not len(values):
            return values.new_zeros(0, self.shape[adjoint], dtype=dtype)
        result = self.multiply(values, adjoint)
        return (result.real if is_real else result).to(values.device, dtype).contiguous()

    def _map_values(self, values: Tensor, adjoint: bool) -> Tensor:
        """Bypass autograd, which costs as much as a small product, unless it tracks `values`."""
        apply = _LinearMap.forward if can_skip_dispatch(values) else _LinearMap.apply
        return apply(values, self, adjoint)


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, operator: ExternalOperator, adjoint: bool) -> Tensor:
        result = operator.evaluate(values, adjoint)
        # An output that aliases the input, as the identity's does, would need an aliasing tangent.
        is_alias = result.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
        return result.clone() if is_alias else result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ExternalOperator, bool], output: Any) -> None:
        values, ctx.operator, ctx.adjoint = inputs
        ctx.is_real = not values.is_complex()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = _LinearMap.apply(grad, ctx.operator, not ctx.adjoint)
        return grad.real if ctx.is_real else grad, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _LinearMap.apply(tangent, ctx.operator, ctx.adjoint)  # type: ignore[no-any-return]

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[int, ...],
        values: Tensor,
        operator: ExternalOperator,
        adjoint: bool,
    ) -> tuple[Tensor, int]:
        values = values.movedim(in_dims[0], 0)
        result = _LinearMap.apply(values.flatten(0, 1), operator, adjoint)
        return result.unflatten(0, values.shape[:2]), 0


class SparseMatrix(ExternalOperator):
    """A SciPy sparse matrix or array in any format. It is applied on the CPU."""

    def __init__(self, matrix: Any) -> None:
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise ValueError(f"A must have shape (m, N) with no size 0, got {matrix.shape}")
        # The other formats would be converted in every product.
        self.matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()
        if not np.isfinite(self.matrix.data).all():
            raise ValueError("A must be finite, got NaN or infinity")
        super().__init__(int(matrix.shape[0]), int(matrix.shape[1]))
        self.is_complex = matrix.dtype.kind == "c"

    def multiply(self, values: Tensor, adjoint: bool) -> Tensor:
        if can_multiply_sparse(self.matrix, values):
            return multiply_sparse(self.matrix, values, adjoint)
        columns = values.numpy(force=True).T
        result = (self.matrix.T @ columns.conj()).conj() if adjoint else self.matrix @ columns
        return _from_numpy(result.reshape(-1, len(values)).T)

    def get_sparse_matrix(self) -> Any:
        return self.matrix

    def compute_column_norms(self, device: Device = "cpu") -> Tensor:
        import scipy.sparse.linalg

        matrix = self.matrix.astype(complex if self.is_complex else float)
        return _from_numpy(scipy.sparse.linalg.norm(matrix, axis=0)).to(device)

    def get_config(self) -> dict[str, Any]:
        matrix = self.matrix.tocsr()
        return {
            "values": _from_numpy(matrix.data),
            "column_indices": torch.from_numpy(matrix.indices).long(),
            "row_offsets": torch.from_numpy(matrix.indptr).long(),
            "shape": self.shape,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        import scipy.sparse

        arrays = (
            _from_tensor(config["values"]),
            config["column_indices"].long().numpy(force=True),
            config["row_offsets"].long().numpy(force=True),
        )
        matrix = scipy.sparse.csr_array(arrays, shape=as_shape(config["shape"]))
        matrix.check_format(full_check=True)  # SciPy's products do not check indices
        return cls(matrix)


class SciPyOperator(ExternalOperator):
    """A SciPy or PyLops linear operator. It is applied on the CPU, one signal at a time."""

    def __init__(self, operator: Any) -> None:
        import scipy.sparse.linalg

        self.operator = scipy.sparse.linalg.aslinearoperator(operator)
        super().__init__(int(operator.shape[0]), getattr(operator, "dims", operator.shape[1]))
        is_declared_complex = self.operator.dtype.kind == "c"
        template = self.get_probe_template()
        forward = self.multiply(sample_normal(self.shape[1], template, False), False)
        self.is_complex = is_declared_complex or _has_imaginary_part(forward)
        if self.is_complex:
            backward = self.multiply(sample_normal(self.shape[0], template, True), True)
            is_complex_linear = getattr(operator, "clinear", True)  # an attribute of PyLops
            self.real_signals = not (is_complex_linear and _has_imaginary_part(backward))
            if not (is_declared_complex or self.real_signals):
                raise ValueError(
                    f"A returns complex values, so its dtype must be complex, got {operator.dtype}"
                )
        verify_adjoint(self)

    def multiply(self, values: Tensor, adjoint: bool) -> Tensor:
        function = self.operator.rmatvec if adjoint else self.operator.matvec
        if self.operator.dtype.kind == "c" and (adjoint or not self.real_signals):
            values = values.to(values.dtype.to_complex())
        # Copied on both sides: a function may overwrite its input, or reuse its output buffer.
        rows = [np.array(function(row.copy())) for row in values.numpy(force=True)]
        return _from_numpy(np.stack(rows))

    def get_config(self) -> None:
        return None


class FunctionOperator(ExternalOperator):
    """The operator that `from_functions` returns."""

    def __init__(
        self,
        forward: BatchFunction,
        adjoint: BatchFunction,
        signal_shape: int | Sequence[int],
        device: Device,
    ) -> None:
        self._forward, self._adjoint, self._device = forward, adjoint, torch.device(device)
        self.signal_shape = as_shape(signal_shape)
        responses = self._probe_dtypes()
        dtype, response = next(iter(responses.items()))
        super().__init__(response.shape[1:] or 1, signal_shape)
        self.is_complex = response.is_complex()
        self._dtypes = {key: value.dtype for key, value in responses.items()}
        # A function that multiplies by a float32 tensor, for example, accepts no other dtype.
        self._fallback_dtype = dtype
        self.real_signals = self.is_complex and not self.multiply(response, True).is_complex()
        self._is_traceable = _is_traceable(lambda x: self.multiply(x, False), self._sample(dtype))
        self._is_traceable &= _is_traceable(lambda y: self.multiply(y, True), response)
        verify_adjoint(self)

    def apply(self, x: Tensor) -> Tensor:
        return self.evaluate(x, False) if self._is_traceable else super().apply(x)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return self.evaluate(y, True) if self._is_traceable else super().apply_adjoint(y)

    @use_full_precision
    def multiply(self, values: Tensor, adjoint: bool) -> Tensor:
        dtype = values.dtype.to_real() if adjoint else values.dtype
        if dtype not in self._dtypes:
            dtype = self._fallback_dtype
            if values.is_complex() and not adjoint:
                dtype = dtype.to_complex()
        if adjoint:
            result = self._adjoint(values.reshape(-1, *self.output_shape).to(self._dtypes[dtype]))
        else:
            result = self._forward(values.reshape(-1, *self.signal_shape).to(dtype))
        return as_tensor(result, "the function's result").reshape(len(values), -1)

    def get_probe_template(self) -> Tensor:
        return torch.empty(0, dtype=torch.float64, device=self._device)

    def get_config(self) -> None:
        return None

    def _sample(self, dtype: torch.dtype) -> Tensor:
        x = sample_normal(math.prod(self.signal_shape), self.get_probe_template(), False)
        return x.reshape(-1, *self.signal_shape).to(dtype)

    @use_full_precision
    @torch.no_grad()
    def _probe_dtypes(self) -> dict[torch.dtype, Tensor]:
        """Return the forward function's response for each dtype that it accepts."""
        responses: dict[torch.dtype, Tensor] = {}
        errors = []
        for dtype in (torch.float64, torch.float32, torch.complex128, torch.complex64):
            x = self._sample(dtype)
            if dtype.is_complex and responses and not next(iter(responses.values())).is_complex():
                break  # a real operator never receives complex values
            try:
                response = self._forward(x)
            except (RuntimeError, TypeError) as error:
                errors.append(error)
                continue
            responses[dtype] = as_tensor(response, "the result of forward")
            if response.shape[:1] != x.shape[:1]:
                raise ValueError(
                    f"forward must keep the batch axis of its input of shape {tuple(x.shape)}, "
                    f"got shape {tuple(response.shape)}"
                )
        if not responses:
            raise errors[0]
        return responses


def from_functions(
    forward: BatchFunction,
    adjoint: BatchFunction,
    signal_shape: int | Sequence[int],
    device: Device = "cpu",
) -> Operator:
    """Build an operator from two functions on batches of tensors.

    The functions are called on random signals to find the shape of the measurements, the dtypes
    that they accept, and whether the operator is complex. It is restricted to real signals if
    `forward` returns complex values and `adjoint` real ones. Functions that autograd cannot trace
    are differentiated through each other.

    Args:
        forward: A linear map from `[B, *signal_shape]` to `[B, *output_shape]`.
        adjoint: Its conjugate transpose.
        signal_shape: The shape of one signal.
        device: The device of the tensors that the functions use, if they use any.

    Returns:
        The operator. A model stores it as a dense matrix, because a file cannot hold code.

    Raises:
        ValueError: If `adjoint` fails the dot test, or a result has the wrong shape.

    >>> A = from_functions(lambda x: x.cumsum(1), lambda y: y.flip(1).cumsum(1).flip(1), 3)
    >>> A(torch.ones(3))
    tensor([1., 2., 3.])
    """
    return FunctionOperator(forward, adjoint, signal_shape, device)


def _is_traceable(function: BatchFunction, values: Tensor) -> bool:
    """Return whether autograd records `function`. It raises on NumPy code, or records nothing."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.suppress(RuntimeError):
        values = values.clone().requires_grad_()
        return torch.autograd.grad(function(values).real.sum(), values)[0] is not None
    return False


def _has_imaginary_part(values: Tensor) -> bool:
    return values.is_complex() and bool(values.imag.norm() > RELATIVE_TOLERANCE * values.norm())


def _from_numpy(array: NumPyArray) -> Tensor:
    """Convert an array of any numeric dtype, long double included, to a floating-point tensor."""
    if array.dtype.char not in "fdFD":
        array = array.astype(complex if array.dtype.kind == "c" else float)
    return as_tensor(array, "A")


def _from_tensor(values: Tensor) -> NumPyArray:
    return values.to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True)
