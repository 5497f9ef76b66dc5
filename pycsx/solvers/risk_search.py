"""Selects each signal's lam for any penalty, by Monte Carlo generalized cross-validation.

lam is halved between short runs of the primal-dual iteration. A copy of each signal with perturbed
measurements is iterated too, and the difference between the two residuals estimates the residual
degrees of freedom `d`. The risk `|y - A x| / d` then estimates the error in a new measurement.

That assumes that all measurements are alike. In a scan, those that see the object have more noise
and more influence on the fit than those that miss it, and the pooled risk selects too small a lam.
So the risk is computed separately for groups of measurements of similar magnitude.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx._core.linalg import compute_inner_products, multiply_real_parts, sample_rademacher
from pycsx.solvers.algorithms import PrimalDual
from pycsx.solvers.algorithms.base import State, select_signals
from pycsx.solvers.linear import estimate_mean_column_power
from pycsx.solvers.problem import Batch

_MAX_HALVINGS, _STEPS_PER_LAM = 17, 20
_FIRST_STEP_COUNTS = 6, 6, 10  # the first solutions are nearly constant, and converge quickly
# lam is halved twice while the risk falls this fast and the fit has few degrees of freedom.
_FAST_RISK_RATIO, _MAX_FAST_DF_FRACTION = 0.8, 0.1
_FINAL_RISK_RATIO = 1.05  # a risk this far above its minimum does not fall again
# The risk gives little weight to what an ill-conditioned A barely measures, where a small lam
# amplifies noise and model errors. So lam is raised until the risk is this much above its minimum,
# or less for a fit with few degrees of freedom.
_MAX_RISK_MARGIN, _FULL_MARGIN_DF_FRACTION = 0.025, 0.2
_MAX_GROUP_COUNT, _MIN_GROUP_SIZE = 8, 250
_MIN_GROUP_DF_RATIO = 0.25  # to the mean of all groups; a smaller estimate is mostly noise


def search_lam(algorithm: PrimalDual, y: Tensor, report: Callable[..., None]) -> State:
    """Return a state with each signal's selected lam, and a low-accuracy solution near it."""
    state = _start_path(algorithm, y)
    group_count = min(_MAX_GROUP_COUNT, max(1, y.shape[1] // _MIN_GROUP_SIZE))
    order = y.abs().argsort(dim=1) if algorithm.data.has_original_rows else None
    perturbed, best = ({name: value.clone() for name, value in state.items()} for _ in range(2))
    m, y_norm = state["y"].shape[1], torch.linalg.vector_norm(state["y"], dim=1)
    signs = sample_rademacher(m, y_norm, 2)[:, 0]
    noise = torch.complex(*signs) / 2**0.5 if state["y"].is_complex() else signs[0]

    active = torch.arange(len(y), device=y.device)
    risks = y_norm.new_full((len(y), _MAX_HALVINGS + 1), math.inf)
    halvings = torch.zeros_like(risks)  # of lam, before each risk
    best_index, best_df = torch.zeros_like(active), torch.zeros_like(y_norm)
    risk, min_risk = y_norm / m**0.5, torch.full_like(y_norm, math.inf)
    stalled = torch.zeros_like(active)
    for index in range(_MAX_HALVINGS + 1):
        noise_level, step_sizes = 0.3 * risk.fmin(min_risk), algorithm.compute_step_sizes(state)
        state = state | step_sizes
        perturbed = perturbed | step_sizes | {"y": state["y"] + noise_level[:, None] * noise}
        step_count = next(iter(_FIRST_STEP_COUNTS[index:]), _STEPS_PER_LAM)
        state, perturbed = _iterate_together(algorithm, state, perturbed, step_count)
        report()
        residual = algorithm.estimate_residual(state)
        response = multiply_real_parts(algorithm.estimate_residual(perturbed) - residual, noise)
        terms = torch.stack([residual.abs().square(), response / noise_level[:, None]])
        if order is None:
            groups = [terms]
        else:
            groups = [*terms.take_along_dim(order[None, active], 2).tensor_split(group_count, 2)]
        power, df_fractions = torch.stack([group.mean(dim=2) for group in groups], dim=2)
        df_fraction = df_fractions.mean(dim=1).clamp(1e-9 / m, 1)
        df_fractions = df_fractions.clamp_max(1).maximum(_MIN_GROUP_DF_RATIO * df_fraction[:, None])
        risk = (power / df_fractions.square()).mean(dim=1).sqrt()
        risks[active, index] = risk
        rows = (improves := risk < 0.99 * min_risk).nonzero()[:, 0]
        for name, values in best.items():
            values[active[rows]] = state[name][rows]
        best_index[active[rows]], best_df[active[rows]] = index, 1 - df_fraction[rows]
        is_far = (risk < _FAST_RISK_RATIO * min_risk) & (df_fraction > 1 - _MAX_FAST_DF_FRACTION)
        counts = 1 + (is_far & (index > 0)).to(risk)
        min_risk, total = risk.where(improves, min_risk), halvings[active, index]
        stalled += 1 + (risk > _FINAL_RISK_RATIO * min_risk)
        stalled = stalled.masked_fill(improves | (total < 4), 0)
        if not len(rows := ((stalled < 2) & (total < _MAX_HALVINGS)).nonzero()[:, 0]):
            break
        halvings[active, index + 1] = total + counts
        active, stalled, risk, min_risk = (t[rows] for t in (active, stalled, risk, min_risk))
        state, perturbed = (
            algorithm.scale_lam(select_signals(each, rows), 0.5 ** counts[rows])
            for each in (state, perturbed)
        )
    margin = (best_df / _FULL_MARGIN_DF_FRACTION).clamp_max(1).square()
    margin *= _MAX_RISK_MARGIN * algorithm.data.dispersion
    return algorithm.scale_lam(best, 2 ** _count_doublings(risks, halvings, best_index, margin))


def _iterate_together(
    algorithm: PrimalDual, first: State, second: State, step_count: int
) -> list[State]:
    """Step both states as one batch, which halves the overhead of the calls."""
    both = {name: torch.cat([first[name], second[name]]) for name in first}
    both |= algorithm.data.derive_entries(both)
    for _ in range(step_count):
        algorithm.step(both)
    return [{name: values.chunk(2)[half] for name, values in both.items()} for half in (0, 1)]


def _start_path(algorithm: PrimalDual, y: Tensor) -> State:
    """Return the state at a lam for which the penalty outweighs the data term."""
    state = algorithm.initialize_state(Batch(y, y.real.new_ones(len(y))))
    y, penalty = state["y"], algorithm.problem.penalty
    if penalty.is_homogeneous:
        power = estimate_mean_column_power(algorithm.data.rows.operator, y) or 1.0
        weights = [weight for weight, term in penalty.get_terms() if term.prox_order != 0]
        state["lam"].fill_(4 * math.sqrt(power / y.shape[1]) / sum(weights or [1]))
    else:
        backprojection = algorithm.make_feasible(algorithm.data.backproject(y))
        lam = 4 * compute_inner_products(y, y) / penalty(backprojection)
        state["lam"] = lam.where(lam.isfinite() & (lam > 0), 1)
    return algorithm.adapt_state(state, 0)


def _count_doublings(risks: Tensor, halvings: Tensor, best_index: Tensor, margin: Tensor) -> Tensor:
    """Return how often `[B]` to double lam for the risks `[B, L]` to rise by `margin`."""
    indices, best_index = torch.arange(risks.shape[1], device=risks.device), best_index[:, None]
    limit = risks.nan_to_num(math.inf).amin(dim=1, keepdim=True) * (1 + margin[:, None])
    is_above = (risks > limit) & (indices < best_index)
    last_above = (indices * is_above).amax(dim=1, keepdim=True)
    above, below = risks.gather(1, last_above), risks.gather(1, last_above + 1)
    fraction = ((above - limit) / (above - below)).nan_to_num(1).clamp(0, 1)
    crossing = halvings.gather(1, last_above).lerp(halvings.gather(1, last_above + 1), fraction)
    return (halvings.gather(1, best_index) - crossing)[:, 0] * is_above.any(dim=1)
