"""Derivatives of LASSO solutions, and solvers under torch's function transforms."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pycsx._core.linalg import multiply_real_parts
from pycsx._core.precision import use_full_precision
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.dense_lasso import solve_on_supports
from pycsx.ops.gram import compute_gram
from pycsx.ops.library import can_skip_dispatch, has_tangent
from pycsx.penalties import SparsityNorm
from pycsx.solvers.array_lasso import MAX_GRAM_COLUMNS, benefits_from_gram
from pycsx.solvers.linear import solve_conjugate_gradients, to_double
from pycsx.solvers.problem import Problem, repeat_operator
from pycsx.solvers.system import System

_MAX_DERIVATIVE_ORDER = 3

is_transform_active = torch._C._are_functorch_transforms_active


def is_transformed(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether a `torch.func` transform is active, or a tensor has a forward-mode tangent."""
    return is_transform_active() or has_tangent(*tensors)


def requires_grad(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether autograd records operations on any of `tensors`."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@dataclasses.dataclass
class _Call:
    """A function of a system and per-signal tensors that function transforms cannot trace."""

    function: Callable[..., tuple[Tensor, ...]]
    system: System
    system_tensors: list[Tensor]  # as the transforms have wrapped them

    def run(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """`tensors` are the unwrapped `system_tensors`, followed by the per-signal arguments."""
        system, count = self.system, len(self.system_tensors)
        if any(map(torch._C._functorch.is_functorch_wrapped_tensor, self.system_tensors)):
            system = system.replace_tensors(tensors[:count])
        return self.function(system, *tensors[count:])


def call_untransformed(
    function: Callable[..., tuple[Tensor, ...]],
    system: System,
    arguments: Sequence[Tensor | None],
    detach: bool,
) -> tuple[Tensor, ...]:
    """Call `function(system, *arguments)` on plain tensors, whatever transforms are active.

    Args:
        function: Maps tensors `[B, ...]` to tensors `[B, ...]`, each row independently.
        system: An operator whose tensors the transforms may have wrapped.
        arguments: Tensors `[B, ...]`, or None.
        detach: Whether to treat the outputs as constants. Otherwise a derivative raises an error.
    """
    call = _Call(function, system, system.get_stored_tensors())
    tensors = [*call.system_tensors, *arguments]
    if detach:
        tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
    return _Untransformed.apply(call, *tensors)  # type: ignore[no-any-return]


class _Untransformed(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        return call.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            "this solver is not differentiable; detach its inputs, or use the LASSO"
        )

    jvp = backward

    @classmethod
    def vmap(
        cls, info: Any, in_dims: tuple[int | None, ...], call: _Call, *tensors: Tensor | None
    ) -> tuple[tuple[Tensor, ...], int]:
        size, count = info.batch_size, len(call.system_tensors)
        stacked = [
            tensor
            if tensor is None
            else tensor.expand(size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, in_dims[1:], strict=True)
        ]
        if any(axis is not None for axis in in_dims[1 : count + 1]):  # each index has its own A
            results = [
                cls.apply(call, *(None if tensor is None else tensor[index] for tensor in stacked))
                for index in range(size)
            ]
            return tuple(map(torch.stack, zip(*results, strict=True))), 0
        merged = (None if tensor is None else tensor.flatten(0, 1) for tensor in stacked[count:])
        outputs = cls.apply(call, *tensors[:count], *merged)
        return tuple(output.unflatten(0, (size, -1)) for output in outputs), 0


@dataclasses.dataclass
class _HessianCall(_Call):
    """`needs_higher_order` is shared by the Newton steps of one solution."""

    needs_higher_order: list[bool]
    is_last_step: bool


class _HessianSolve(_Untransformed):
    """Applies a constant, symmetric inverse Hessian to the last argument."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.call, *constants, _ = inputs
        ctx.save_for_backward(*constants)
        ctx.save_for_forward(*constants)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, constants = ctx.call, ctx.saved_tensors
        call.needs_higher_order[0] |= torch.is_grad_enabled()
        result = None  # the earlier steps contribute nothing to a first derivative
        if call.is_last_step or call.needs_higher_order[0]:
            (result,) = _HessianSolve.apply(
                dataclasses.replace(call, is_last_step=True), *constants, grads[0]
            )
        return *[None] * (1 + len(constants)), result

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        # torch disables forward mode in here, which would drop the tangents of an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            return _HessianSolve.apply(ctx.call, *ctx.saved_tensors, tangents[-1])  # type: ignore[no-any-return]


def attach_derivatives(problem: Problem, x: Tensor, y: Tensor, thresholds: Tensor) -> Tensor:
    """Return LASSO solutions `x` `[B, N]` as a function of `y`, `thresholds` and the operator."""
    system, norm = problem.system, problem.lasso_norm
    assert norm is not None
    is_real_l1 = norm.groups is None and not y.is_complex()
    matrix = system.matrix if system.basis is None and is_real_l1 else None
    if matrix is None or not supports_cpu_kernels(y) or is_transformed([matrix, y, thresholds]):
        return _attach_newton_steps(problem, x, y, thresholds)
    return _MatrixSolution.apply(problem, x, y, thresholds, matrix)  # type: ignore[no-any-return]


class _MatrixSolution(torch.autograd.Function):
    """The solution for a real CPU matrix, whose first derivative needs one small factorization."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, x: Tensor, *inputs: Tensor) -> Tensor:
        ctx.problem = problem
        ctx.save_for_backward(x, *inputs)
        return x.clone()

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *inputs = ctx.saved_tensors
        is_needed = ctx.needs_input_grad[2:]
        is_first_order = not torch.is_grad_enabled() and can_skip_dispatch(grad)
        is_plain = is_first_order and torch._C._has_storage(grad)  # a batch of gradients has none
        if is_plain and (first_grads := _differentiate_once(x, grad, is_needed, *inputs)):
            return None, None, *first_grads
        with torch.enable_grad():
            # Views separate the partial derivatives of inputs that depend on each other.
            y, thresholds, matrix = inputs = [tensor.view_as(tensor) for tensor in inputs]
            problem = dataclasses.replace(ctx.problem, system=System(matrix, None, None))
            tracked = _attach_newton_steps(problem, x, y, thresholds)
        needed = list(itertools.compress(inputs, is_needed))
        grads = iter(
            torch.autograd.grad(tracked, needed, grad, create_graph=torch.is_grad_enabled())
        )
        return None, None, *(next(grads) if each else None for each in is_needed)


def _differentiate_once(
    x: Tensor, grad: Tensor, is_needed: Sequence[bool], y: Tensor, thresholds: Tensor, A: Tensor
) -> list[Tensor | None]:
    """Return the gradients of `y`, `thresholds` and `A`, or [] if a support is nearly singular."""
    if not math.isfinite(x.sum()):
        is_finite = x.isfinite().all(dim=1, keepdim=True)
        x, y = x.where(is_finite, 0), y.where(is_finite, 0)  # a failed signal gets no gradient
    x, A, column_count = x.double(), A.double(), A.shape[1]
    has_gram = column_count <= MAX_GRAM_COLUMNS and benefits_from_gram(column_count, len(x) / 2)
    v = solve_on_supports(A, compute_gram(A.T) if has_gram else None, x, grad.double())
    if v is None:
        return []
    response = v @ A.T
    grads = [response if is_needed[0] else None, None, None]
    if is_needed[1]:
        grads[1] = (v * x.sign()).sum_to_size(thresholds.shape).neg_()
    if is_needed[2]:
        residual = torch.addmm(y.double(), x, A.T, alpha=-1)
        grads[2] = (residual.T @ v).addmm_(response.T, x, alpha=-1)
    return grads


def _attach_newton_steps(problem: Problem, x: Tensor, y: Tensor, thresholds: Tensor) -> Tensor:
    """As `attach_derivatives`, for any problem and order of derivative.

    On its support, `x` is a root of the KKT residual. Newton steps from `x` with a constant Hessian
    leave its value unchanged, and each makes one more order of its derivatives exact.
    """
    system, operator, channel_count = problem.system, problem.operator, problem.channel_count
    norm = problem.lasso_norm
    assert norm is not None

    @use_full_precision
    def solve_hessian(system: System, x: Tensor, thresholds: Tensor, b: Tensor) -> tuple[Tensor]:
        operator = repeat_operator(system.operator, channel_count)
        support, inverse_norms = _find_support(norm, x)
        direction, curvature = x * inverse_norms, thresholds * inverse_norms

        def multiply(v: Tensor) -> Tensor:
            tangential = v - direction * norm.sum_by_group(multiply_real_parts(direction, v))
            return (operator.apply_normal(v) + curvature * tangential) * support

        return (solve_conjugate_gradients(multiply, b.where(support, 0)),)

    # A failed signal gets no gradient, so it cannot put NaN into those that the batch shares.
    is_finite = x.isfinite().all(dim=1, keepdim=True)
    solution, y = to_double(x).where(is_finite, 0), to_double(y).where(is_finite, 0)
    system_tensors = system.get_stored_tensors()
    constants = [tensor.detach() for tensor in (*system_tensors, solution, thresholds)]
    needs_higher_order = [is_transformed([*system.get_tensors(), y, thresholds])]
    change = torch.zeros_like(solution)
    for order in range(1, _MAX_DERIVATIVE_ORDER + 1):
        point = solution + change
        kkt_residual = operator.apply_adjoint(y - operator.apply(point))
        kkt_residual = kkt_residual - thresholds * point * _find_support(norm, point)[1]
        is_last_step = order == _MAX_DERIVATIVE_ORDER
        call = _HessianCall(solve_hessian, system, system_tensors, needs_higher_order, is_last_step)
        change = (
            change + _HessianSolve.apply(call, *constants, kkt_residual - kkt_residual.detach())[0]
        )
    return x + change.to(x.dtype)


def _find_support(norm: SparsityNorm, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mask of the free coefficients, and the inverse norms of their groups."""
    energy = norm.sum_by_group(multiply_real_parts(x, x))
    support = x != 0 if norm.positive else energy > 0
    return support, energy.where(support, 1).rsqrt() * support
