"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of a weight's gradients."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pycsx.ops.matmul import matmul

_MEAN_DECAY, _POWER_DECAY, _COVARIANCE_DECAY = 0.95, 0.99, 0.98
# Adam's bound on mean / sqrt(power). Only a change of basis can exceed it.
_MAX_UPDATE = 1.7
_REFRESH_INTERVAL = 40
_EXACT_BASIS_STEPS = 8  # the basis comes from `eigh` until then, and from a power iteration after


class Soap(torch.optim.Optimizer):
    """An optimizer for small layers on strongly correlated inputs, where Adam is slow.

    One-dimensional weights get AdamW.

    Args:
        groups: Parameter groups. "shapes" lists the weights packed in each parameter; by default a
            parameter is one weight. Entries where the flat tensor "mask" is 0 are not updated.
        warmup_steps: The learning rate is reduced for this many steps, so that a rate that suits
            a long run does not make a short one diverge.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], warmup_steps: int = 1) -> None:
        defaults = {"lr": 1e-3, "weight_decay": 0.0, "shapes": None, "mask": 1}
        super().__init__(groups, defaults | {"warmup_steps": warmup_steps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad.reshape(-1) * group["mask"], group)

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        shapes = group["shapes"] or [parameter.shape]
        sizes, state = [math.prod(shape) for shape in shapes], self.state[parameter]
        if not state:
            state.update(_create_state(gradient, shapes))
        step = int(state["step"].add_(1))
        mean, power = state["mean"], state["power"]  # both in the eigenbasis
        parts = zip(shapes, *(t.split(sizes) for t in (gradient, mean, power)), strict=True)
        rotated, all_bases, is_early = [], [], step <= _EXACT_BASIS_STEPS
        for index, (shape, part, part_mean, part_power) in enumerate(parts):
            names = [f"{index}.{axis}" for axis in range(len(shape)) if len(shape) > 1]
            covariances = [state[f"moments.{name}"] for name in names]
            all_bases.append(bases := [state[f"axes.{name}"] for name in names])
            if is_early or step % 2 == 0:
                _update_covariances(covariances, part.view(shape))
            if bases and (step in (1, 2, 4, _EXACT_BASIS_STEPS) or step % _REFRESH_INTERVAL == 0):
                _update_bases(bases, covariances, part_mean, part_power.view(shape), is_early)
            rotated.append(_rotate(part, bases))
        gradient = torch.cat(rotated)
        mean.lerp_(gradient, 1 - _MEAN_DECAY)
        power.mul_(_POWER_DECAY).addcmul_(gradient, gradient, value=1 - _POWER_DECAY)
        ratios = (mean / power.sqrt().add_(1e-12)).clamp_(-_MAX_UPDATE, _MAX_UPDATE)
        pairs = zip(ratios.split(sizes), all_bases, strict=True)
        update = torch.cat([_rotate(part, [basis.mT for basis in bases]) for part, bases in pairs])
        rate = group["lr"] * (1 - _POWER_DECAY**step) ** 0.5 / (1 - _MEAN_DECAY**step)
        rate *= min(1, step / group["warmup_steps"]) ** 0.5
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(update.mul_(group["mask"]).view_as(parameter), alpha=rate)


def _create_state(gradient: Tensor, shapes: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """Checkpoints store these keys, and need a flat mapping of tensors."""
    state = {name: torch.zeros_like(gradient) for name in ("mean", "power")}
    state["step"] = torch.tensor(0)
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape if len(shape) > 1 else ()):
            state[f"moments.{index}.{axis}"] = gradient.new_zeros(size, size)
            state[f"axes.{index}.{axis}"] = torch.eye(size).to(gradient)
    return state


def _rotate(values: Tensor, bases: list[Tensor]) -> Tensor:
    """Multiply each axis of flat `values` by its basis. Each product moves that axis to the end."""
    for basis in bases:
        values = matmul(values.view(len(basis), -1).mT, basis)
    return values.view(-1)


def _update_covariances(covariances: list[Tensor], gradient: Tensor) -> None:
    for axis, covariance in enumerate(covariances):
        rows = gradient.transpose(0, axis).reshape(len(covariance), -1)
        covariance.lerp_(matmul(rows, rows.mT), 1 - _COVARIANCE_DECAY)


def _update_bases(
    bases: list[Tensor], covariances: list[Tensor], mean: Tensor, power: Tensor, is_exact: bool
) -> None:
    """Recompute the eigenbases, and express Adam's state in the new ones."""
    unrotated_mean = _rotate(mean, [basis.mT for basis in bases])
    for axis, (basis, covariance) in enumerate(zip(bases, covariances, strict=True)):
        scaled = (covariance / (covariance.trace() + 1e-30)).nan_to_num_(0)
        scaled.diagonal().add_(1e-9)
        if is_exact:
            basis.copy_(torch.linalg.eigh(scaled.double()).eigenvectors.flip(1))
        else:
            product = matmul(scaled, basis)
            order = (product * basis).sum(dim=0).argsort(descending=True)
            power.copy_(power.index_select(axis, order))
            basis.copy_(torch.linalg.qr(product[:, order]).Q)
    mean.copy_(_rotate(unrotated_mean, bases))
