"""Training of unrolled AMP and VAMP: the kernels' steps, with a native backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pycsx._core.precision import use_full_precision
from pycsx.ops.backend import get_backend, make_contiguous
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.message_passing import Rule, Scheme, make_native_scheme, run_in_steps, run_in_torch


def run_with_gradients(
    scheme: Scheme,
    y: Tensor,
    out_of_range_energy: Tensor | None,
    iterations: int,
    forward: Callable[[Tensor], Tensor],
    backproject: Callable[[Tensor, Tensor, int], Tensor],
) -> tuple[Tensor, Tensor]:
    """Compute `run_in_torch`, natively if only the schedule and a prior need gradients.

    With a prior, `forward` and `backproject` must be constant, and adjoint to each other.
    """
    arguments, prior = (y, out_of_range_energy, iterations, forward, backproject), scheme.prior
    if (
        prior is None
        or not can_skip_dispatch(y, scheme.power)
        or scheme.rule is Rule.PLAIN
        or scheme.tol
        or len(prior) != 2
        or not len(y)
    ):
        return run_in_torch(scheme, *arguments)
    return _UnrolledSteps.apply(scheme.schedule, prior, scheme, arguments)  # type: ignore[no-any-return]


class _UnrolledSteps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: Tensor, prior: Tensor, scheme: Scheme, arguments: Any
    ) -> tuple[Tensor, Tensor]:
        y, energy, iterations, forward, backproject = arguments
        trace: list[tuple[Tensor, Tensor]] = []
        x, summaries = run_in_steps(scheme, y, energy, iterations, forward, backproject, trace)
        ctx.scheme, ctx.arguments = scheme, arguments
        ctx.save_for_backward(schedule, prior, *(tensor for step in trace for tensor in step))
        ctx.mark_non_differentiable(summaries)
        return x, summaries

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        schedule, prior, *trace = ctx.saved_tensors

        def run_reference(schedule: Tensor, prior: Tensor) -> Tensor:
            scheme = ctx.scheme._replace(schedule=schedule, prior=prior)
            return run_in_torch(scheme, *ctx.arguments)[0]

        if torch.is_grad_enabled() or not can_skip_dispatch(grad):  # a higher derivative, or vmap
            return *torch.func.vjp(run_reference, schedule, prior)[1](grad), None, None
        y, _, _, forward, backproject = ctx.arguments
        memories, products, batch = trace[::2], trace[1::2], len(y)
        native, _referenced = make_native_scheme(ctx.scheme, y)
        backend, adjoint = get_backend(y), torch.zeros_like(memories[0])
        schedule_grads = schedule.new_zeros(batch, *schedule.shape)
        log_prior_grads = prior.new_zeros(batch, *prior.shape)
        # The steps work on y divided by its root mean square.
        grad = grad * (y.abs().double().square().mean(dim=1, keepdim=True).sqrt().to(prior.dtype))
        for index in reversed(range(len(memories))):
            iteration, is_denoising = divmod(index, 2)
            grad = make_contiguous(grad)
            backend.typed[y.dtype].message_step_backward(
                backend.get_launch_context(y),
                scheme=native,
                is_denoising=bool(is_denoising),
                batch=batch,
                iteration=iteration,
                before=memories[max(index - 1, 0)].data_ptr(),  # the first step's is not used
                after=memories[index].data_ptr(),
                product=products[index].data_ptr(),
                adjoint=adjoint.data_ptr(),
                gradient=grad.data_ptr(),
                schedule_gradient=schedule_grads.data_ptr(),
                log_prior_gradient=log_prior_grads.data_ptr(),
            )
            if index:
                grad = forward(grad) if is_denoising else backproject(grad, grad, iteration)
        prior_grad = (log_prior_grads.sum(dim=0) / prior).where(prior > 0, 0)
        return schedule_grads.sum(dim=0), prior_grad, None, None
