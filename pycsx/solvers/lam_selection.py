"""Selects each signal's lam from its measurements alone, by generalized cross-validation.

With `d` the number of measurements minus the degrees of freedom of the fit, `|y - A x| / d`
estimates the error in predicting a new measurement. lam decreases until that risk has passed its
minimum. The LASSO's degrees of freedom have a closed form; other penalties use Monte Carlo.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from pycsx._core.linalg import compute_inner_products, sample_rademacher
from pycsx.penalties import SparsityNorm
from pycsx.sensing import Operator
from pycsx.solvers.algorithms import Algorithm, IterationLoop, PrimalDual
from pycsx.solvers.linear import estimate_mean_column_power, solve_least_squares, to_double
from pycsx.solvers.problem import Batch, Solution
from pycsx.solvers.risk_search import search_lam

_FINE_LAM_DECAY, _COARSE_LAM_DECAY = 0.75, 0.4
_MAX_DF_FRACTION = 0.9  # of the measurements; above this, the risk estimate is mostly noise
_MIN_LAM_FRACTION = 1e-6  # of the mean correlation: exact recovery, to single precision
_NEGLIGIBLE_LAM_RATIO = 1000  # a lam within this factor of the smallest has a negligible bias
_MAX_BIAS_AMPLIFICATION = 30_000  # by ill-conditioned columns, over the bias for orthogonal ones
_MAX_SMALL_MEASUREMENTS = 256  # up to this count, every signal is tested for exact recovery
_MAX_FALSE_RECOVERY_PROBABILITY = 3e-3
_MAX_SECANT_STEPS = 50


def compute_max_lam(gradient: Tensor, norm: SparsityNorm, weights: Tensor | None) -> Tensor:
    """Return the smallest lam `[B]` that zeroes all penalized coefficients, given `A' residual`."""
    dual_norms = norm.compute_group_dual_norms(gradient)
    if weights is not None:
        dual_norms = torch.where(weights > 0, dual_norms / weights, 0)
    return dual_norms.amax(dim=1)


def compute_unpenalized_residual(operator: Operator, y: Tensor, weights: Tensor | None) -> Tensor:
    """Return what remains of `y` after fitting the coefficients of weight 0."""
    if weights is None:
        return y
    return y - operator.apply(solve_least_squares(operator, y, weights == 0))


def estimate_risk(residual_norm: Tensor, df: Tensor, measurement_count: int) -> Tensor:
    """Return the risk of fits with `df` degrees of freedom, plus its own standard deviation."""
    residual_df = (measurement_count - df).clamp_min(0.5)
    return residual_norm / residual_df * (1 + 2 / residual_df.sqrt())


def compute_max_risk_ratio(rank: int) -> float:
    """Return the rise over the minimum that ends a search. A small rank makes the risk noisy."""
    return max(1.3, 7 / math.sqrt(rank))


def select_lasso_lam(
    algorithm: Algorithm, norm: SparsityNorm, batch: Batch, report: Callable[..., None]
) -> Batch:
    """Return `batch` with the selected lam, and a low-accuracy solution at it as `x0`."""
    operator = algorithm.problem.operator
    # The search squares its values, which overflows in float32 unless they are normalized.
    scale = batch.y.abs().amax(dim=1, keepdim=True).nan_to_num(1, 1)
    scale = scale.where(scale > 0, 1)
    y = batch.y / scale
    gradient = operator.apply_adjoint(y)
    lam = compute_max_lam(gradient, norm, batch.weights)
    dual_norms = norm.compute_group_dual_norms(gradient)
    min_threshold = _MIN_LAM_FRACTION * dual_norms.mean(dim=1)
    min_lam = lam * min_threshold / dual_norms.amax(dim=1)
    total = y.shape[1] * (1 + y.is_complex())
    rank = algorithm.problem.count_independent_measurements()

    # The search updates lam and x0 of this batch in place.
    latest, best = torch.zeros_like(gradient), torch.zeros_like(gradient)
    trial = Batch(y, lam, batch.weights, latest)
    loop = IterationLoop(algorithm.trial_tol, algorithm.trial_max_iter, report)

    def solve_trial(active: Tensor, loop: IterationLoop) -> tuple[Batch, Tensor, Tensor]:
        selected = trial.select_signals(active)
        latest[active] = x = algorithm.solve(selected, loop).x.to(latest.dtype)
        report()
        return selected, x, torch.linalg.vector_norm(selected.y - operator.apply(x), dim=1)

    max_risk_ratio = compute_max_risk_ratio(rank)
    best_lam, min_risk, decay = lam.clone(), torch.full_like(lam, math.inf), torch.ones_like(lam)
    active, is_saturated = (lam > 0).nonzero()[:, 0], torch.zeros_like(lam, dtype=torch.bool)
    while len(active):
        lam[active] = (lam[active] * decay[active]).maximum(min_lam[active])
        selected, x, residual_norm = solve_trial(active, loop)
        df = _estimate_degrees_of_freedom(operator, norm, x, selected.compute_thresholds(), rank)
        risk, previous_risk = estimate_risk(residual_norm, df, total), min_risk[active]
        is_saturated[active] = saturated = (df > _MAX_DF_FRACTION * rank) & previous_risk.isfinite()
        # While the risk falls in proportion to lam, its minimum is far away.
        is_far = risk < previous_risk * decay[active] ** 0.85
        decay[active] = torch.where(is_far, _COARSE_LAM_DECAY, _FINE_LAM_DECAY).to(decay)
        improves = (risk < previous_risk) & ~saturated
        improved = active[improves]
        best_lam[improved], best[improved] = lam[improved], x[improves]
        min_risk[improved] = risk[improves]
        active = active[
            (risk < max_risk_ratio * min_risk[active]) & ~saturated & (lam > min_lam)[active]
        ]

    # The risk misses a noiseless signal whose path is saturated or, with few measurements, one for
    # which the estimate fluctuates. The basis pursuit solution at the end of the path reveals both.
    is_small = rank <= _MAX_SMALL_MEASUREMENTS
    if len(active := ((is_saturated | is_small) & (best_lam > min_lam)).nonzero()[:, 0]):
        lam[active] = min_lam[active]
        _, x, residual_norm = solve_trial(active, loop)
        power = estimate_mean_column_power(operator, y) or 1.0
        bias = min_threshold[active] / power
        support, remainder = _find_sparse_support(
            norm.compute_group_norms(x),
            (residual_norm / math.sqrt(power)).maximum(bias),
            _MAX_BIAS_AMPLIFICATION * bias,
            rank / (1 + x.is_complex()),
        )
        is_exact = support.any(dim=1)
        # Faint noise can explain a larger remainder, or a search that came this far by itself.
        is_uncertain = (best_lam < _NEGLIGIBLE_LAM_RATIO * min_lam)[active]
        is_uncertain = is_exact & (is_uncertain | (remainder > _NEGLIGIBLE_LAM_RATIO * bias))
        if is_uncertain.any():
            exact_y = to_double(y[active[is_uncertain]])
            fitted = operator.apply(solve_least_squares(operator, exact_y, support[is_uncertain]))
            error = (exact_y - fitted).norm(dim=1) / exact_y.norm(dim=1)
            is_exact[is_uncertain] = error < _MIN_LAM_FRACTION
        best_lam[active[is_exact]], best[active[is_exact]] = lam[active[is_exact]], x[is_exact]
    return batch._replace(lam=best_lam.nan_to_num(0, 0) * scale[:, 0], x0=best * scale)


def match_residual_norms(
    algorithm: Algorithm, norm: SparsityNorm, batch: Batch, targets: Tensor, loop: IterationLoop
) -> Solution:
    """Solve the LASSO at the lams for which `|y - A x|` equals `targets` `[B]`.

    The gap of the result also covers the relative error of that equation. On a fixed support the
    squared residual is linear in the square of lam, so the search is a secant method in those.
    """
    operator, y = algorithm.problem.operator, to_double(batch.y)
    residual = compute_unpenalized_residual(operator, y, batch.weights)
    gradient, y_norm = operator.apply_adjoint(residual), y.norm(dim=1)
    lam = compute_max_lam(gradient, norm, batch.weights).nan_to_num(0, 0)
    dual_norms = norm.compute_group_dual_norms(gradient)
    min_lam = (_MIN_LAM_FRACTION * lam * dual_norms.mean(dim=1) / dual_norms.amax(dim=1)).fmin(lam)
    targets = targets.double().fmin(previous_norm := residual.norm(dim=1))
    previous_lam, upper, lower = lam.clone(), lam.clone(), torch.zeros_like(lam)
    lam = (lam * (targets / previous_norm).nan_to_num(1).clamp_min(0.1)).maximum(min_lam)

    x = torch.zeros_like(gradient, dtype=algorithm.problem.signal_dtype)
    gap, iterations = torch.zeros_like(batch.lam), torch.zeros_like(batch.lam, dtype=torch.int64)
    solution, active = (
        Solution(x, gap, iterations, gap.clone()),
        torch.arange(len(y), device=y.device),
    )
    trial = batch._replace(lam=solution.lam, x0=x)
    # The residual of an approximate solution is less accurate than its objective.
    trial_loop = loop._replace(tol=max(loop.tol / 100, 10 * torch.finfo(batch.y.dtype).eps))
    for _ in range(_MAX_SECANT_STEPS):
        solution.lam[active] = lam.to(gap.dtype)
        step = algorithm.solve(trial.select_signals(active), trial_loop)
        x[active], target = step.x.to(x.dtype), targets[active]
        residual_norm = (y[active] - operator.apply(to_double(x[active]))).norm(dim=1)
        error = ((residual_norm - target).abs() - 1e-5 * y_norm[active]).clamp_min(0)
        error = (error / target.maximum(1e-3 * y_norm[active])).nan_to_num(0)
        gap[active] = step.gap.maximum(error).to(gap.dtype)
        iterations[active] += step.iterations

        is_above = residual_norm > target
        upper, lower = lam.where(is_above, upper), lower.where(is_above, lam)
        slope = (lam**2 - previous_lam**2) / (residual_norm**2 - previous_norm**2)
        secant = (lam**2 + slope * (target**2 - residual_norm**2)).sqrt()
        floor = lower.where(lower > 0, upper / 100)
        next_lam = secant.where((floor < secant) & (secant < upper), (floor * upper).sqrt())
        is_running = (error > loop.tol) & ~(is_above & (lam <= min_lam[active]))
        if not is_running.any():
            break
        active, lam, previous_lam, previous_norm, upper, lower = (
            values[is_running] for values in (active, next_lam, lam, residual_norm, upper, lower)
        )
        lam = lam.maximum(min_lam[active])
    return solution


def _find_sparse_support(
    magnitudes: Tensor, min_remainder: Tensor, max_remainder: Tensor, rank: float
) -> tuple[Tensor, Tensor]:
    """Find fewer than `rank` coefficients that are far larger than all the others.

    An interpolation of noise has `rank` non-zeros, whose density is flat near zero. The probability
    that its `d` smallest are below `ratio` times the next one is therefore `ratio ** d`. Without
    noise, all but the true coefficients vanish in proportion to lam.

    Args:
        magnitudes: `[B, N]`, of solutions at the smallest lam.
        min_remainder: `[B]`, below which a magnitude is not resolved.
        max_remainder: `[B]`, above which a magnitude does not count as vanishing.
        rank: The number of independent measurements, in coefficients.

    Returns:
        Their mask `[B, N]`, which is empty if there are none, and the largest other magnitude.
    """
    count = min(math.ceil(rank), magnitudes.shape[1] + 1)
    ordered = pad(magnitudes, (0, 1)).topk(count, dim=1).values
    remainder = ordered[:, 1:].maximum(min_remainder[:, None])
    ratio = remainder / ordered[:, :-1]
    probability = ratio ** (rank - torch.arange(1, count, device=ratio.device))
    is_gap = (remainder < max_remainder[:, None]) & (ratio < 0.05)
    is_gap &= probability < _MAX_FALSE_RECOVERY_PROBABILITY
    smallest = pad(ordered[:, :-1].where(is_gap, math.inf), (0, 1), value=math.inf)
    support = magnitudes >= smallest.amin(dim=1, keepdim=True)
    return support, magnitudes.masked_fill(support, 0).amax(dim=1).maximum(min_remainder)


def _estimate_degrees_of_freedom(
    operator: Operator, norm: SparsityNorm, x: Tensor, thresholds: Tensor, rank: int
) -> Tensor:
    """Return the degrees of freedom `[B]` of LASSO solutions.

    Shrinkage makes a group count for less than its dimension. The effective threshold depends on
    the column power that the other active columns leave, so on the result; bisection solves that.
    """
    upper = norm.estimate_degrees_of_freedom(x, 0.0)
    if not x.is_complex() and norm.groups is None:
        return upper
    signs = sample_rademacher(x.shape[1], x)[0] * (norm.compute_group_norms(x) > 0)
    responses = operator.apply(signs)
    power = compute_inner_products(responses, responses) / compute_inner_products(signs, signs)
    power, lower, upper = power.nan_to_num(1), torch.zeros_like(upper), upper.clamp_max(rank)
    for _ in range(12):
        middle = (lower + upper) / 2
        free_power = power * (1 - middle / rank)
        if operator.orthonormal_rows:
            free_power = free_power / (1 - power.clamp_max(1) * middle / rank)
        is_above = norm.estimate_degrees_of_freedom(x, thresholds / free_power[:, None]) > middle
        lower, upper = middle.where(is_above, lower), upper.where(is_above, middle)
    return upper


def solve_at_selected_lam(
    solver: Algorithm, batch: Batch, loop: IterationLoop, report: Callable[..., None]
) -> Solution:
    """Select lam for any penalty, and solve from the search's approximate solution."""
    if isinstance(solver, PrimalDual):  # it continues with the search's dual variables
        state = search_lam(solver, batch.y, report)
        return solver.run_loop(state, solver.get_lam(state), loop)
    algorithm = PrimalDual().bind_problem(solver.problem)
    state = search_lam(algorithm, batch.y, report)
    lam, x0 = algorithm.get_lam(state), algorithm.get_signals(state)
    return solver.solve(batch._replace(lam=lam, x0=x0), loop)
