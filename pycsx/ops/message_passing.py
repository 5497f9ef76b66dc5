"""The iterations of AMP, VAMP and unrolled ISTA. csrc/message_passing describes them."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pycsx._core.graphs import is_capturing_graph
from pycsx.ops.backend import (
    get_address,
    get_addresses,
    get_backend,
    make_contiguous,
    supports_cpu_kernels,
    validate_kernel_input,
)
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import has_tangent, is_traced

_GAIN_CUTOFF, _MAX_DIVERGENCE = 0.03, 0.95
_GPU_CHECK_INTERVAL = 4


class Rule(enum.IntEnum):
    PLAIN, ONSAGER, VECTOR = range(3)


class Summary(NamedTuple):
    """Each signal's state at its last step, for y scaled to a mean square of 1."""

    variance: Tensor
    divergence: Tensor
    error: Tensor
    noise: Tensor
    odds: Tensor
    scale: Tensor
    change: Tensor
    out_of_range_energy: Tensor
    iterations: Tensor
    is_finished: Tensor


_SUMMARY_SIZE = len(Summary._fields)


class Scheme(NamedTuple):
    """The parameters of an iteration, other than its matrix."""

    rule: Rule
    n: int
    schedule: Tensor  # [iterations, 5]: the fields of IterationSettings
    prior: Tensor | None = None  # [components, 2, n]: odds and variances; None: soft threshold
    power: Tensor | None = None  # [m]
    out_of_range_dimensions: int = 0
    tol: float = 0.0


def as_real_matrix(matrix: Tensor) -> Tensor:
    """Return the real matrix that acts on interleaved rows, from the right, as `matrix` does."""
    upper = torch.view_as_real(make_contiguous(matrix))
    lower = torch.stack([-upper[..., 1], upper[..., 0]], dim=-1)
    return torch.stack([upper, lower], dim=-3).flatten(-2).flatten(-3, -2)


def run_fused(
    scheme: Scheme,
    y: Tensor,
    out_of_range_energy: Tensor | None,
    iterations: int,
    columns: Tensor,
    backprojections: Tensor | None = None,
    couplings: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return x and the summaries `[B, fields]` from one kernel call.

    The matrices are real. `backprojections` defaults to the transpose of `columns`.
    """
    batch, parts = y.shape[0], 1 + y.is_complex()
    m, n = y.shape[1] * parts, scheme.n * parts
    is_per_iteration = backprojections is not None and backprojections.dim() == 3
    native, _referenced = make_native_scheme(scheme, y)
    real = y.dtype.to_real(), y.device
    backprojections_shape = (iterations, m, n) if is_per_iteration else (m, n)
    inputs = {
        "columns": validate_kernel_input(columns, "columns", (n, m), *real),
        "backprojections": validate_kernel_input(
            backprojections, "backprojections", backprojections_shape, *real
        ),
        "couplings": validate_kernel_input(couplings, "couplings", (iterations, n, n), *real),
        "y": make_contiguous(y),
        "out_of_range_energy": validate_kernel_input(
            out_of_range_energy, "out_of_range_energy", (batch,), *real
        ),
    }
    _reject_tangents(*inputs.values())
    x, summaries = y.new_empty(batch, scheme.n), columns.new_empty(batch, _SUMMARY_SIZE)
    if batch:
        backend = get_backend(y)
        backend.typed[y.dtype].message_passing(
            backend.get_launch_context(y),
            **get_addresses(inputs),
            scheme=native,
            batch=batch,
            has_per_iteration_backprojections=is_per_iteration,
            max_iter=iterations,
            x=x.data_ptr(),
            summaries=summaries.data_ptr(),
        )
    return x, summaries


def run_in_steps(
    scheme: Scheme,
    y: Tensor,
    out_of_range_energy: Tensor | None,
    iterations: int,
    forward: Callable[[Tensor], Tensor],
    backproject: Callable[[Tensor, Tensor, int], Tensor],
    trace: list[tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Tensor]:
    """Run as `run_fused`, but apply A by `forward(x)` and `backproject(u, x, iteration)`.

    `trace` receives the memory and the product after each step, for the backward pass.
    """
    (batch, m), n, parts = y.shape, scheme.n, 1 + y.is_complex()
    native, _referenced = make_native_scheme(scheme, y)
    double = torch.promote_types(y.dtype, torch.float64)
    norms = torch.linalg.vector_norm(y, dim=1, keepdim=True, dtype=double)
    rms = (norms / m**0.5).to(y.real.dtype)
    inverse = torch.where(rms > 0, 1 / rms, 0)
    sizes = [_SUMMARY_SIZE, m * parts, 2 * m * parts, n * parts, n * parts + n]
    memory = rms.new_zeros(batch, sum(sizes))
    summaries, scaled, _, estimate, _ = memory.split(sizes, dim=1)
    scaled.copy_(make_contiguous(y * inverse).view(rms.dtype))
    summary = Summary(*summaries.unbind(1))
    if out_of_range_energy is not None:
        summary.out_of_range_energy.copy_(out_of_range_energy * inverse[:, 0] ** 2)

    backend = get_backend(y)

    def run_step(is_denoising: bool, iteration: int, product: Tensor) -> Tensor:
        _reject_tangents(product)
        product = make_contiguous(product)
        shape = batch, (n if is_denoising else m) * parts
        validate_kernel_input(
            product.view(rms.dtype), "product", shape, y.dtype.to_real(), y.device
        )
        backend.typed[y.dtype].message_step(
            backend.get_launch_context(y),
            scheme=native,
            is_denoising=is_denoising,
            batch=batch,
            iteration=iteration,
            memory=memory.data_ptr(),
            product=product.data_ptr(),
        )
        if trace is not None:
            trace.append((memory.clone(), product))
        return product

    x = y.new_zeros(batch, n)
    # Finished signals no longer change, and reading their flags synchronizes a GPU.
    can_stop = scheme.tol and not is_capturing_graph(y)
    check_interval = 1 if supports_cpu_kernels(y) else _GPU_CHECK_INTERVAL
    for iteration in range(iterations if batch else 0):
        run_step(True, iteration, backproject(run_step(False, iteration, forward(x)), x, iteration))
        x = estimate.clone(memory_format=torch.contiguous_format).view(y.dtype)
        if can_stop and (iteration + 1) % check_interval == 0 and summary.is_finished.all():
            break
    return x * rms, summaries.clone()


def make_native_scheme(scheme: Scheme, y: Tensor) -> tuple[Any, object]:
    """Return the native parameters, and the tensors that they point into."""
    m = y.shape[1]
    component_count = 0 if scheme.prior is None else scheme.prior.shape[0]
    schedule_length = scheme.schedule.shape[0]
    if max(m, scheme.n) > 2**27:
        raise ValueError(f"A must have at most 2^27 rows and columns, got {(m, scheme.n)}")
    if component_count > 2:
        raise ValueError(f"scheme.prior must have at most 2 components, got {component_count}")
    if not schedule_length:
        raise ValueError("scheme.schedule must have at least 1 row, got 0")
    if scheme.rule is Rule.VECTOR and scheme.power is None:
        raise ValueError("scheme.power must be a tensor for Rule.VECTOR, got None")
    _reject_tangents(y, scheme)
    real = y.dtype.to_real(), y.device
    referenced = power, prior, schedule = (
        validate_kernel_input(scheme.power, "power", (m,), *real),
        validate_kernel_input(scheme.prior, "prior", (component_count, 2, scheme.n), *real),
        validate_kernel_input(scheme.schedule, "schedule", (schedule_length, 5), *real),
    )
    backend = get_backend(y)
    native = backend.typed[y.dtype].make_message_scheme(
        backend.get_launch_context(y),
        rule=scheme.rule,
        is_complex=y.is_complex(),
        m=m,
        n=scheme.n,
        out_of_range_dimensions=scheme.out_of_range_dimensions,
        row_energies=get_address(power),
        component_count=component_count,
        prior=get_address(prior),
        schedule=get_address(schedule),
        schedule_length=schedule_length,
        tol=scheme.tol,
    )
    return native, referenced


def _reject_tangents(*arguments: object) -> None:
    if has_tangent(*arguments):
        raise RuntimeError("the message-passing kernels have no derivative; call run_in_torch")


@dataclasses.dataclass
class _State:
    divergence: Tensor
    odds: Tensor
    scale: Tensor
    error: Tensor
    noise: Tensor


def run_in_torch(
    scheme: Scheme,
    y: Tensor,
    out_of_range_energy: Tensor | None,
    iterations: int,
    forward: Callable[[Tensor], Tensor],
    backproject: Callable[[Tensor, Tensor, int], Tensor],
) -> tuple[Tensor, Tensor]:
    """Compute `run_in_steps` in plain torch, for training and export.

    Every signal runs all the iterations. Returns x and the final variances, of shape `[B, 1]`.
    """
    m, n, min_variance = y.shape[1], scheme.n, torch.finfo(y.dtype).eps ** 2
    peak = y.detach().abs().amax(dim=1, keepdim=True)
    peak = peak.where(peak > 0, 1)
    rms = _average_rows(_compute_energy(y / peak)).clamp_min(min_variance).sqrt() * peak
    y, one = y / rms, torch.ones_like(rms)
    out_of_range = (
        0 * one if out_of_range_energy is None else out_of_range_energy[:, None] / rms / rms
    )
    state = _State(0 * one, one, one, m / n * one, 0.1 * one)
    z = z_remainder = torch.zeros_like(y)
    x = base = y.new_zeros(y.shape[0], n)
    damping = variance = one
    rows = [scheme.schedule[min(k, len(scheme.schedule) - 1)] for k in range(iterations + 1)]
    for k, (threshold_factor, step, support_size, odds_rate, scale_rate) in enumerate(rows[:-1]):
        residual = y - forward(x) if k else y
        if (power := scheme.power) is not None and scheme.rule is Rule.VECTOR:
            extrinsic = residual - state.divergence * z_remainder
            z = damping / (1 - state.divergence) * extrinsic + (1 - damping) * z
            dimensions = scheme.out_of_range_dimensions
            _update_variances(_compute_energy(z), power, out_of_range, dimensions, state)
            ridge = state.noise / state.error
            weight = 1 / (power + ridge)
            weighted_sum = _sum_rows(power * weight)
            variance = state.error * (n - m + ridge * _sum_rows(weight)) / weighted_sum
            u = weight * (n / weighted_sum) * z
            z_remainder, r = z - power * u, base + backproject(u, x, k)
        else:
            has_onsager_term = scheme.rule is Rule.ONSAGER
            z = residual + state.divergence * (n / m) * z if has_onsager_term else residual
            variance, r = _average_rows(_compute_energy(z)), x + backproject(step * z, x, k)
        variance, parts = variance.clamp_min(min_variance), 1 + y.is_complex()
        if scheme.prior is None:
            gain = _compute_soft_gains(
                _compute_energy(r), parts, threshold_factor * variance.sqrt(), support_size, state
            )
            error = state.divergence
        else:
            rates = odds_rate, scale_rate
            gain, error = _compute_mixture_gains(
                _compute_energy(r), parts, variance * threshold_factor, scheme.prior, rates, state
            )
        x = gain * r
        if scheme.rule is Rule.VECTOR:
            state.divergence = state.divergence.clamp_max(_MAX_DIVERGENCE)
            fraction = error.clamp(min_variance, _MAX_DIVERGENCE)
            damping = torch.minimum(rows[k + 1][1], 1.5 * (1 - state.divergence))
            extrinsic = x - state.divergence * r
            base = damping / (1 - state.divergence) * extrinsic + (1 - damping) * base
            deviation = damping * (variance * fraction / (1 - fraction)).sqrt()
            deviation = deviation + (1 - damping) * state.error.sqrt()
            state.error = deviation.square().clamp_min(min_variance)
    return x * rms, variance


def _compute_energy(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square() if values.is_complex() else values.square()


def _sum_rows(values: Tensor) -> Tensor:
    return values.sum(dim=1, keepdim=True)


def _average_rows(values: Tensor) -> Tensor:
    return values.mean(dim=1, keepdim=True)


def _update_variances(
    energy: Tensor, power: Tensor, out_of_range: Tensor, rows: int, state: _State
) -> None:
    prior_error = state.error
    prior_weight = 0.05 * len(power)
    min_variance = torch.finfo(energy.dtype).eps ** 2
    for _ in range(2):
        total = state.error + state.noise
        error, noise = state.error / total, state.noise / total
        weight = 1 / (power * error + noise)
        weighted_energy = energy / total * weight * weight
        weighted_sum = (
            _sum_rows(power * weighted_energy) * error * state.error + prior_weight * prior_error
        )
        total_weight = _sum_rows(power * weight) * error + prior_weight
        state.error = (weighted_sum / total_weight).clamp_min(min_variance)
        noise_energy = _sum_rows(weighted_energy) * noise * state.noise + out_of_range
        state.noise = noise_energy / (_sum_rows(weight) * noise + rows)
        state.noise = state.noise.maximum(1e-3 * state.error).clamp_min(min_variance)


def _compute_soft_gains(
    energy: Tensor, parts: int, threshold: Tensor, support_size: Tensor, state: _State
) -> Tensor:
    magnitude = energy.clamp_min(torch.finfo(energy.dtype).tiny ** 0.5).sqrt()
    shrinkage = threshold / magnitude
    if is_traced() or support_size >= 1:
        ranked = energy.detach().sort(dim=1, descending=True).values
        rank = support_size.detach().long().clamp_max(energy.shape[1] - 1)
        shrinkage = torch.where(energy > ranked.index_select(1, rank[None]), 0, shrinkage)
    state.divergence = _average_rows(
        torch.where(magnitude <= threshold, 0, 1 - shrinkage * (parts - 1) / 2)
    )
    return torch.where(magnitude <= threshold, 0, 1 - shrinkage)


def _compute_mixture_gains(
    energy: Tensor,
    parts: int,
    noise: Tensor,
    prior: Tensor,
    rates: tuple[Tensor, Tensor],
    state: _State,
) -> tuple[Tensor, Tensor]:
    n, q = energy.shape[1], energy / noise
    odds, variances = prior[:, :, None].unbind(1)  # each [components, 1, n]
    shrinkage = noise / (noise + state.scale * variances)

    def compute_decay(fraction: Tensor) -> Tensor:
        exponent = parts / 2 * q * (fraction - shrinkage[-1])
        return torch.exp(-exponent.clamp(-60, 60)) * (exponent < 60)

    weight = state.odds * odds * (shrinkage.sqrt() if parts == 1 else shrinkage)
    weight = torch.cat([weight[:-1] * compute_decay(shrinkage[:-1]), weight[-1:]])
    spike = compute_decay(torch.ones_like(noise))
    total = weight.sum(dim=0)
    first = weight * shrinkage
    inverse = 1 / (total + spike)
    mean = (first.sum(dim=0) + spike) * inverse
    variance_term = (q * (((first * shrinkage).sum(dim=0) + spike) * inverse - mean * mean)).abs()
    mean_gain = 1 - mean
    state.divergence = _average_rows(
        torch.where(mean_gain <= _GAIN_CUTOFF, 0, mean_gain - _GAIN_CUTOFF + variance_term)
    ) / (1 - _GAIN_CUTOFF)

    def compute_odds(count: Tensor) -> Tensor:
        return (count + 0.5) / (n - count + 0.5)

    active = _sum_rows(total * inverse)
    active_energy = _sum_rows((first * (q * (1 - shrinkage) + 1)).sum(dim=0) * inverse)
    prior_odds = state.odds * odds.sum(dim=0)
    ratio = compute_odds(active) / compute_odds(_sum_rows(prior_odds / (1 + prior_odds)))
    state.odds = (state.odds * ratio ** rates[0]).clamp_min(1e-6)
    state.scale = state.scale * ((active_energy + 0.5) / (active + 0.5)) ** rates[1]
    gain = (mean_gain - _GAIN_CUTOFF).relu() / (1 - _GAIN_CUTOFF)
    return gain, _average_rows(mean_gain + variance_term)


def _check_kernel(device: str) -> float:
    def make_scheme(A: Tensor) -> Scheme:
        prior = A.new_tensor([0.1, 5]).view(1, 2, 1).repeat(1, 1, A.shape[1])
        return Scheme(Rule.ONSAGER, A.shape[1], A.new_tensor([[1, 1, 0, 1, 1]]), prior)

    def run(function: Callable[..., tuple[Tensor, Tensor]], A: Tensor, y: Tensor) -> Tensor:
        return function(make_scheme(A), y, None, 4, lambda x: x @ A.T, lambda u, *_: u @ A)[0]

    A = torch.randn(40, 80) / 40**0.5
    y = (torch.randn(20, 80) * (torch.rand(20, 80) < 0.1)) @ A.T + 0.01 * torch.randn(20, 40)
    expected, A, y = run(run_in_torch, A.double(), y.double()), A.to(device), y.to(device)
    if supports_cpu_kernels(y):
        return compute_error(run_fused(make_scheme(A), y, None, 4, A.T)[0], expected)
    return compute_error(run(run_in_steps, A, y), expected)


register_check("message passing", _check_kernel)
