"""The elementwise part of a Douglas-Rachford or FISTA iteration, and the sums of the LASSO's gap.

The steps update contiguous tensors `[B, N]` in place, and are not differentiable.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx._core.linalg import compute_inner_products
from pycsx.ops._soft_threshold import soft_threshold_reference
from pycsx.ops.backend import get_addresses, get_backend, validate_kernel_input
from pycsx.ops.check import compute_error, register_check

_DOUGLAS_RACHFORD, _FISTA, _GAP_SUMS = range(3)
_SUM_COUNT = 3
_TILE_SIZE, _MAX_TILE_COUNT = 512, 1024


def sort_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices `[N]` ordered by their label in `groups`, and each group's offset in them.

    The offsets end with `N`.
    """
    labels, members = groups.sort(stable=True)
    sizes = labels.unique_consecutive(return_counts=True)[1]
    return members, torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


class ProximalSteps:
    """The steps in torch, for any proximal operator `prox(x, thresholds)`."""

    def __init__(self, prox: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._prox = prox

    def step_douglas_rachford(
        self,
        x: Tensor,
        dual: Tensor,
        point: Tensor,
        direction: Tensor,
        thresholds: Tensor,
        relaxation: float,
    ) -> None:
        """Move `dual` toward `direction`, and split `x + dual` again by the proximal operator.

        `point` becomes the reflection `x - dual`.
        """
        total = torch.lerp(dual, direction, relaxation).add_(x)
        x.copy_(self._prox(total, thresholds))
        torch.sub(total, x, out=dual)
        torch.sub(x, dual, out=point)

    def create_momentum(self, x: Tensor) -> Tensor:
        """Return the `momentum` argument of the first FISTA step."""
        return x.real.new_zeros(len(x), 1, _SUM_COUNT)

    def step_fista(
        self,
        x: Tensor,
        point: Tensor,
        direction: Tensor,
        thresholds: Tensor,
        step_size: float,
        momentum: Tensor,
    ) -> Tensor:
        """Set `x` to the proximal gradient step from `point`, and `point` to its extrapolation.

        The momentum restarts one step after it has opposed the descent direction.

        Returns:
            The `momentum` argument of the next step.
        """
        step_count = torch.where(momentum[:, :, 0] > 0, 0, momentum[:, :, 2] + 1)
        output = self._prox(point.add(direction, alpha=step_size), thresholds)
        change = output - x
        criterion = compute_inner_products(point - output, change)[:, None]
        torch.addcmul(x.copy_(output), change, step_count / (step_count + 3), out=point)
        return torch.stack([criterion, torch.zeros_like(criterion), step_count], dim=2)


class FusedProximalSteps(ProximalSteps):
    """The same steps as one native kernel each, for the weighted sum of the norms of groups.

    `thresholds` are `[B, 1]`, or `[B, N]` and equal within each group.

    Args:
        size: The number of unknowns `N`.
        groups: An int64 label `[N]` for each unknown, on the signals' device, or None.
        positive: Whether the unknowns are constrained to be non-negative.
    """

    def __init__(self, size: int, groups: Tensor | None, positive: bool) -> None:
        self._size, self._group_count, self._positive = size, size, positive
        self._members = self._offsets = None
        if groups is not None:
            validate_kernel_input(groups, "groups", (size,), torch.int64, groups.device)
            self._members, self._offsets = sort_groups(groups)
            self._group_count = len(self._offsets) - 1
        self._tile_count = min(math.ceil(size / _TILE_SIZE), _MAX_TILE_COUNT)

    def step_douglas_rachford(
        self,
        x: Tensor,
        dual: Tensor,
        point: Tensor,
        direction: Tensor,
        thresholds: Tensor,
        relaxation: float,
    ) -> None:
        self._run_kernel(_DOUGLAS_RACHFORD, x, direction, thresholds, relaxation, point, dual)

    def create_momentum(self, x: Tensor) -> Tensor:
        return x.real.new_zeros(len(x), self._tile_count, _SUM_COUNT)

    def step_fista(
        self,
        x: Tensor,
        point: Tensor,
        direction: Tensor,
        thresholds: Tensor,
        step_size: float,
        momentum: Tensor,
    ) -> Tensor:
        return self._run_kernel(_FISTA, x, direction, thresholds, step_size, point, None, momentum)

    def compute_gap_sums(
        self, x: Tensor, gradient: Tensor, thresholds: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the penalty, `<gradient, x>` and the largest dual norm over threshold, each `[B]`.

        The last one omits the groups whose threshold is zero.
        """
        sums = self._run_kernel(_GAP_SUMS, x, gradient, thresholds)
        totals = sums.sum(dim=1)
        return totals[:, 0], totals[:, 1], sums[:, :, 2].amax(dim=1)

    def _run_kernel(
        self,
        mode: int,
        x: Tensor,
        direction: Tensor,
        thresholds: Tensor,
        step_size: float = 0.0,
        point: Tensor | None = None,
        dual: Tensor | None = None,
        momentum: Tensor | None = None,
    ) -> Tensor:
        batch, size, dtype, device = x.shape[0], self._size, x.dtype.to_real(), x.device
        tensors = {"x": x, "point": point, "dual": dual}
        for name, tensor in tensors.items():
            if validate_kernel_input(tensor, name, (batch, size), x.dtype, device) is not tensor:
                raise ValueError(f"{name} must be contiguous, to be updated in place")
        has_entry_thresholds = thresholds.shape[-1] != 1
        thresholds_shape = (batch, size if has_entry_thresholds else 1)
        sums = x.new_empty(batch, self._tile_count, _SUM_COUNT, dtype=dtype)
        for name, tensor, shape, expected_dtype in (
            ("direction", direction, (batch, size), x.dtype),
            ("thresholds", thresholds, thresholds_shape, dtype),
            ("previous_sums", momentum, sums.shape, dtype),
            ("group_members", self._members, (size,), torch.int64),
        ):
            tensors[name] = validate_kernel_input(tensor, name, shape, expected_dtype, device)
        if batch:
            backend = get_backend(x)
            backend.typed[dtype].proximal(
                backend.get_launch_context(x),
                **get_addresses(tensors | {"group_offsets": self._offsets, "sums": sums}),
                mode=mode,
                batch=batch,
                n=size,
                group_count=self._group_count,
                tile_count=self._tile_count,
                is_complex=x.is_complex(),
                positive=self._positive,
                has_entry_thresholds=has_entry_thresholds,
                step_size=step_size,
            )
        return sums


def _check_kernel(device: str) -> float:
    inputs, thresholds, points = torch.randn(3, 4, 700), torch.rand(4, 1), []
    for steps in (FusedProximalSteps(700, None, False), ProximalSteps(soft_threshold_reference)):
        x, point, direction = inputs.to(device, copy=True)
        steps.step_fista(x, point, direction, thresholds.to(device), 0.5, steps.create_momentum(x))
        points.append(point.cpu())
    return compute_error(*points)


register_check("proximal", _check_kernel)
