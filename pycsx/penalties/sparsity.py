"""The l1 norm, the sum of group norms, and non-negativity."""

import copy
import functools
import math

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx import ops
from pycsx._core.arguments import flatten_batch
from pycsx._core.linalg import as_real_tensor, check_non_negative, multiply_real_parts
from pycsx.penalties.base import Penalty
from pycsx.sensing import Operator, as_basis

_ONE = torch.ones((), dtype=torch.int64, device="cpu")
_get_basis = functools.lru_cache(maxsize=8)(as_basis)


class SparsityNorm(Penalty):
    """The weighted sum of the Euclidean norms of groups of coefficients: the LASSO's penalty.

    `L1` and `GroupL2` are its two usual forms. The methods that are not part of `Penalty` take flat
    coefficients `[B, N]`, and ignore `basis` and `weights`: a LASSO solver composes the basis with
    `A`, and multiplies `lam` by the weights.

    Args:
        groups: A label for each coefficient, or None for one group per coefficient.
        basis: "dct", a wavelet name or an orthonormal operator. Default: the signal's samples.
        weights: A non-negative factor for each coefficient, equal within each group.
        positive: Whether negative coefficients have the value infinity.

    Raises:
        ValueError: If a weight is negative or not finite, or `positive` is combined with `basis`.
    """

    is_homogeneous = True

    def __init__(
        self,
        groups: npt.ArrayLike | None = None,
        basis: str | Operator | None = None,
        weights: npt.ArrayLike | None = None,
        positive: bool = False,
    ) -> None:
        if positive and basis is not None:
            raise ValueError("positive=True needs basis=None: it would constrain the coefficients")
        self.basis, self.requires_real = basis, bool(positive)
        self.weights = None if weights is None else as_real_tensor(weights, "weights")
        if self.weights is not None:
            check_non_negative(self.weights, "weights")
        self.is_norm = not positive and (self.weights is None or bool(self.weights.all()))
        self.prox_order = None if basis is not None else 1 if groups is None else 2
        self.groups: Tensor | None = None  # each coefficient's group, numbered from 0
        self.group_sizes = _ONE  # the size of each coefficient's group
        if groups is not None:
            if np.ma.is_masked(groups):
                raise ValueError("groups must have a label for each coefficient, got masked ones")
            labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
            _, indices, sizes = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
            self.groups = torch.from_numpy(indices).view(labels.shape)
            self.group_sizes = torch.from_numpy(sizes[indices])

    @property
    def positive(self) -> bool:
        """Whether the coefficients are constrained to be non-negative."""
        return self.requires_real

    def compute_value(self, z: Tensor) -> Tensor:
        coefficients, weights = self._to_coefficients(z)
        value = self.sum_groups_once(self.compute_group_norms(coefficients) * weights)
        return (
            value.masked_fill((coefficients < 0).any(dim=1), math.inf) if self.positive else value
        )

    def prox(self, z: Tensor, step: Tensor) -> Tensor:
        coefficients, weights = self._to_coefficients(z)
        shrunk = self.threshold_groups(coefficients, step.flatten(1) * weights)
        if self.basis is not None:
            shrunk = _get_basis(self.basis, tuple(z.shape[1:])).apply(shrunk)
        return shrunk.view(z.shape)

    def compute_dual_norm(self, p: Tensor) -> Tensor:
        coefficients, weights = self._to_coefficients(p)
        return (self.compute_group_norms(coefficients) / weights).amax(dim=1)

    def estimate_dual_step(self, z: Tensor) -> Tensor:
        coefficients, weights = self._to_coefficients(z)
        return weights.mean() / self.compute_group_norms(coefficients).mean(dim=1)

    def as_sparsity_norm(self) -> SparsityNorm:
        return self

    def scale_weights(self, factor: float) -> SparsityNorm:
        """Multiply the weights by a constant.

        Args:
            factor: A positive number.

        Returns:
            A copy. This penalty is unchanged.
        """
        scaled = copy.copy(self)
        if factor != 1:
            weights = torch.ones((), dtype=torch.float64) if self.weights is None else self.weights
            scaled.weights = weights * factor
        return scaled

    def merge_constraint(self, other: SparsityNorm) -> SparsityNorm | None:
        """Add two norms of which one only constrains the sign.

        Args:
            other: The other norm.

        Returns:
            Their sum, or None if neither is only a constraint.
        """
        for norm, constraint in ((self, other), (other, self)):
            is_zero = constraint.weights is not None and not constraint.weights.any()
            if constraint.positive and is_zero and norm.basis is None:
                return SparsityNorm(norm.groups, None, norm.weights, positive=True)
        return None

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Check the group labels against the signals.

        Args:
            shape: The shape of one signal.

        Raises:
            ValueError: If there is not one label for each coefficient.
        """
        if self.groups is not None and self.groups.shape not in (shape, (math.prod(shape),)):
            raise ValueError(
                f"groups must have a label for each coefficient, shape {shape}, got "
                f"{tuple(self.groups.shape)}"
            )

    def check_weights(self, weights: Tensor) -> None:
        """Check that weights are equal within each group.

        Args:
            weights: The weights `[B, N]`.

        Raises:
            ValueError: If they differ within a group.
        """
        if self.groups is not None:
            means = self.sum_by_group(weights) / self.group_sizes.to(weights)
            if not torch.allclose(means, weights, rtol=1e-4, atol=0):
                raise ValueError("weights must be equal within each group, got some that differ")

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Sum within each group.

        Args:
            values: A value `[B, N]` for each coefficient.

        Returns:
            For each coefficient, the sum over its group: `[B, N]`.
        """
        if self.groups is None:
            return values
        groups = self.groups.to(values.device).flatten().expand_as(values)
        return torch.zeros_like(values).scatter_add(1, groups, values).gather(1, groups)

    def sum_groups_once(self, values: Tensor) -> Tensor:
        """Sum over the groups.

        Args:
            values: For each coefficient, the value of its group: `[B, N]`.

        Returns:
            The sums `[B]`, which count each group once.
        """
        return (values if self.groups is None else values / self.group_sizes.to(values)).sum(dim=1)

    def compute_group_norms(self, x: Tensor) -> Tensor:
        """Compute the Euclidean norm of each group.

        Args:
            x: Coefficients `[B, N]`.

        Returns:
            For each coefficient, the norm of its group: `[B, N]`.
        """
        if self.groups is None and not x.is_complex():
            return x.abs()
        return self.sum_by_group(multiply_real_parts(x, x)).sqrt()

    def compute_group_dual_norms(self, gradient: Tensor) -> Tensor:
        """Compute the smallest threshold at which each group is zero at the optimum.

        Args:
            gradient: The correlations `[B, N]` of the columns with the residual.

        Returns:
            For each coefficient, the threshold of its group: `[B, N]`.
        """
        return self.compute_group_norms(gradient.relu() if self.positive else gradient)

    def threshold_groups(self, x: Tensor, thresholds: Tensor) -> Tensor:
        """Reduce each group's norm by its threshold, stopping at zero.

        Args:
            x: Coefficients `[B, N]`.
            thresholds: Non-negative values that broadcast with `x`, equal within each group.

        Returns:
            The thresholded coefficients `[B, N]`.
        """
        x = x.relu() if self.positive else x
        if self.groups is None:
            return ops.soft_threshold(x, thresholds)
        norms = self.compute_group_norms(x)
        return x * torch.where(norms <= thresholds, 0, 1 - thresholds / norms)

    def estimate_degrees_of_freedom(self, x: Tensor, thresholds: Tensor | float) -> Tensor:
        """Compute the divergence of `threshold_groups`.

        Args:
            x: Its output `[B, N]`.
            thresholds: The thresholds that gave `x`.

        Returns:
            The divergences `[B]`, in real dimensions.
        """
        if self.groups is None and not x.is_complex():
            return torch.count_nonzero(x, dim=1).to(x)
        norms = self.compute_group_norms(x)
        dimensions = self.group_sizes.to(norms) * (1 + x.is_complex())
        return self.sum_groups_once(
            torch.where(norms > 0, 1 + (dimensions - 1) * norms / (norms + thresholds), 0)
        )

    def _to_coefficients(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat coefficients of signals `x`, and weights that broadcast with them."""
        shape, flat = tuple(x.shape[1:]), x.flatten(1)
        self.check_shape(shape)
        weights = flat.real.new_ones(()) if self.weights is None else self.weights.to(flat.real)
        if weights.dim():
            weights, leading = flatten_batch(weights, shape, "weights")
            if leading:
                raise ValueError(f"weights must have shape {shape}, got {leading + shape}")
            self.check_weights(weights)
        if self.basis is not None:
            flat = _get_basis(self.basis, shape).apply_adjoint(flat)
        return flat, weights


class L1(SparsityNorm):
    """The sum of the magnitudes of a signal's coefficients, real or complex.

    Args:
        basis: "dct", a wavelet name or an orthonormal operator. Default: the signal's samples.
        weights: A non-negative factor for each coefficient, of the signal's shape or flat.

    Raises:
        ValueError: If a weight is negative or not finite.

    >>> L1(weights=[1.0, 2.0])(torch.tensor([[3.0, -1.0]]))
    tensor([5.])
    """

    def __init__(
        self, basis: str | Operator | None = None, weights: npt.ArrayLike | None = None
    ) -> None:
        super().__init__(None, basis, weights)


class GroupL2(SparsityNorm):
    """The sum of the Euclidean norms of groups of coefficients: the group LASSO's penalty.

    Args:
        groups: A label for each coefficient, of the signal's shape or flat.
        basis: "dct", a wavelet name or an orthonormal operator. Default: the signal's samples.
        weights: A non-negative factor for each coefficient, equal within each group.

    Raises:
        ValueError: If a weight is negative or not finite.

    >>> GroupL2([0, 0, 1])(torch.tensor([[3.0, 4.0, -1.0]]))
    tensor([6.])
    """

    def __init__(
        self,
        groups: npt.ArrayLike,
        basis: str | Operator | None = None,
        weights: npt.ArrayLike | None = None,
    ) -> None:
        super().__init__(groups, basis, weights)


class NonNegative(Penalty):
    """The constraint `x >= 0` on real signals: 0 where it holds, and infinity elsewhere."""

    is_homogeneous = True
    requires_real = True
    prox_order = 0

    def compute_value(self, z: Tensor) -> Tensor:
        return z.new_zeros(len(z)).masked_fill((z < 0).flatten(1).any(dim=1), math.inf)

    def prox(self, z: Tensor, step: Tensor) -> Tensor:
        return z.relu()

    def prox_conjugate(self, p: Tensor, lam: Tensor, step: Tensor) -> Tensor:
        return p.clamp_max(0)

    def as_sparsity_norm(self) -> SparsityNorm:
        return SparsityNorm(weights=0.0, positive=True)
