"""The empirical distribution of nonconformity scores, `|error| / predicted error`."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Self

import scipy
import torch
from torch import Tensor

from pycsx._core.arguments import validate_probability
from pycsx.uq.groups import sort_values

# The quantiles that become thresholds. They are densest in the upper tail.
_THRESHOLD_QUANTILES = torch.linspace(-7, 14, 768, dtype=torch.float64).sigmoid()
_MAX_SORTED_SCORES = 1 << 20


def signals_needed(level: float) -> int:
    """Return the minimum number of known signals. Five times as many give tight intervals.

    Args:
        level: The coverage probability.

    Returns:
        The smallest `n` with `1 / (n + 1) <= 1 - level`, and at least 2.

    Raises:
        ValueError: If `level` is not between 0 and 1.

    >>> signals_needed(0.95), signals_needed(0.99)
    (19, 99)
    """
    return max(2, math.ceil(1 / (1 - validate_probability(level)) * (1 - 1e-9)) - 1)


def check_signal_count(count: int, level: float, description: str = "known signals") -> None:
    if count < (min_count := signals_needed(level)):
        raise ValueError(f"level {level} needs at least {min_count} {description}, got {count}")


@dataclasses.dataclass(frozen=True)
class ScoreTable:
    """The fraction of entries that each threshold leaves uncovered, in the worst of some groups.

    Attributes:
        thresholds: Scores `[T]`, in ascending order.
        miss_rates: The fraction `[T]` of scores above each threshold. It never increases.
    """

    thresholds: Tensor
    miss_rates: Tensor

    def __post_init__(self) -> None:
        if not (
            _is_ascending(self.thresholds)
            and self.miss_rates.shape == self.thresholds.shape
            and _is_ascending(self.miss_rates.flip(0))
        ):
            raise ValueError("expected ascending thresholds and descending miss rates, got others")

    @classmethod
    def fit(
        cls,
        scores: Tensor,
        groups: Iterable[Tensor],
        thresholds: Tensor,
        confidence: float | None = None,
    ) -> Self:
        """Tabulate scores. A group's miss rate is the larger of its pooled and per-signal means.

        Args:
            scores: The scores `[B, N]` of known signals.
            groups: Boolean masks `[B, N]` of the entries that must each reach a level.
            thresholds: Scores `[T]`, in ascending order.
            confidence: If given, each miss rate is an upper bound at this confidence, from
                Student's t over the signals. Groups that occur in one signal are then ignored.
        """
        bins, bin_count = torch.bucketize(scores, thresholds, out_int32=True), len(thresholds) + 1
        miss_rates = torch.zeros_like(thresholds, dtype=torch.float64)
        pseudocount = int(confidence is not None)  # so that the bound is never 0
        for group in groups:
            sizes = group.count_nonzero(dim=1)
            if (count := int(sizes.count_nonzero())) <= pseudocount:
                continue
            members, weights = bins[group], (1 / sizes.double()).repeat_interleave(sizes)
            misses = _sum_tails(members.bincount(minlength=bin_count).double())
            pooled = (misses + pseudocount) / (len(members) + pseudocount)
            group_rates = (_sum_tails(members.bincount(weights, bin_count)) / count).maximum(pooled)
            if confidence is not None:
                rows = weights.new_zeros(len(bins), bin_count)
                rows = rows.scatter_add_(1, bins.long(), group.double())[sizes > 0]
                deviations = _sum_tails(rows / sizes[sizes > 0, None]).std(dim=0)
                factor = scipy.special.stdtrit(count - 1, confidence) / math.sqrt(count)
                group_rates += factor * deviations
            miss_rates = miss_rates.maximum(group_rates)
        return cls(thresholds.double(), miss_rates.flip(0).cummax(0).values.flip(0))

    def find_threshold(self, coverage: float) -> float:
        """Return the first threshold that reaches `coverage`. Raises ValueError if none does."""
        thresholds, coverages = self._columns
        if coverage > coverages[-1]:
            raise ValueError(
                f"level must be at most {coverages[-1]:.6g} for this calibration, got {coverage}; "
                "calibrate with more known signals"
            )
        return thresholds[bisect.bisect_left(coverages, coverage)]

    @functools.cached_property
    def _columns(self) -> tuple[list[float], list[float]]:
        """Lists, because a search in a tensor costs several microseconds."""
        return self.thresholds.tolist(), (1 - self.miss_rates).tolist()


@dataclasses.dataclass(frozen=True)
class ErrorLaw:
    """The distribution of the scores of known signals, from which every level can be read.

    Attributes:
        table: The miss rates of the worst group.
        null_tail: The fraction `[T]` of zero entries whose score reaches each threshold.
        max_scores: The largest score of each signal, in ascending order.
        nonzero_signal_count: The number of signals that have a non-zero entry.
    """

    table: ScoreTable
    null_tail: Tensor
    max_scores: Tensor
    nonzero_signal_count: int

    def __post_init__(self) -> None:
        if not (
            self.null_tail.shape == self.table.thresholds.shape
            and _is_ascending(self.null_tail.flip(0))
            and _is_ascending(self.max_scores)
            and self.table.miss_rates[-1] == 0
            and 0 <= self.nonzero_signal_count <= len(self.max_scores)
        ):
            raise ValueError("expected a sorted table of scores, got a malformed one")

    @classmethod
    def fit(
        cls, scores: Tensor, nonzero: Tensor | None = None, groups: Iterable[Tensor] = ()
    ) -> Self:
        """Tabulate the scores of known signals.

        Args:
            scores: Non-negative scores `[B, N]`.
            nonzero: A boolean mask `[B, N]` of the non-zero entries. The default is all entries.
            groups: Masks `[B, N]` of further entries that must each reach a level.

        Raises:
            ValueError: If a score is negative or not finite.
        """
        scores = scores.detach().cpu()
        all_entries = torch.ones_like(scores, dtype=torch.bool)
        nonzero = all_entries if nonzero is None else nonzero.cpu()
        max_scores, sample = scores.amax(dim=1).sort().values, scores.flatten()
        if len(sample) > _MAX_SORTED_SCORES:
            generator = torch.Generator()  # its default seed is fixed
            sample = sample[torch.randint(len(sample), (_MAX_SORTED_SCORES,), generator=generator)]
        quantiles = sort_values(sample)[(_THRESHOLD_QUANTILES * len(sample)).long()]
        thresholds = torch.cat([quantiles, max_scores[-1:]]).unique()
        masks = [all_entries, nonzero, *(group.cpu() for group in groups)]
        table = ScoreTable.fit(scores, masks, thresholds)

        has_zeros = (~nonzero).any(dim=1).double().mean() > 0.5
        null_scores = sort_values(scores[~nonzero] if has_zeros else scores.flatten())
        below = torch.searchsorted(null_scores, thresholds[:-1], right=True)
        counts = len(null_scores) - torch.nn.functional.pad(below, (1, 0))
        null_tail = (counts.double() + 1) / (len(null_scores) + 1)
        return cls(table, null_tail, max_scores.double(), int(nonzero.any(dim=1).sum()))

    def quantile(self, level: float, simultaneous: bool = False) -> float:
        """Return the score that a new signal's entries stay within.

        This is conformal risk control: it counts the new signal as if all its entries were missed.

        Args:
            level: The expected fraction of entries that is covered.
            simultaneous: If true, `level` is the probability that all entries are covered.

        Raises:
            ValueError: If there were fewer than `signals_needed(level)` signals.
        """
        count, level = self.max_scores.shape[0], validate_probability(level)
        check_signal_count(count, level)
        if simultaneous:
            return float(self.max_scores[min(count, math.ceil((count + 1) * level - 1e-9)) - 1])
        count = self.nonzero_signal_count
        check_signal_count(count, level, "known signals that are not all zero")
        return self.table.find_threshold(min(1, level * (1 + 1 / count)))

    def p_values(self, scores: Tensor) -> Tensor:
        """Compare scores with those of the known zero entries.

        Args:
            scores: Scores of any shape.

        Returns:
            The fraction of known zero entries that reach each score; 1 for NaN.
        """
        thresholds = self.table.thresholds.to(scores)
        indices = torch.bucketize(scores, thresholds).clamp_max(len(thresholds) - 1)
        return self.null_tail.to(scores)[indices].where(~scores.isnan(), 1)

    def supports(self, level: float) -> bool:
        """Check a level against the number of known signals.

        Args:
            level: A probability between 0 and 1.

        Returns:
            Whether there were enough of them.
        """
        return self.nonzero_signal_count >= signals_needed(level)

    def state(self) -> dict[str, Tensor]:
        """Return the tensors under the keys that files use."""
        return {
            "cuts": self.table.thresholds,
            "missed": self.table.miss_rates,
            "missed_zeros": self.null_tail,
            "largest": self.max_scores,
            "signals": torch.tensor(self.nonzero_signal_count),
        }

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        """Rebuild a distribution.

        Args:
            state: The result of `state`.

        Returns:
            The distribution.

        Raises:
            KeyError: If `state` lacks a tensor.
            ValueError: If a tensor is malformed.
        """
        table = ScoreTable(state["cuts"], state["missed"])
        return cls(table, state["missed_zeros"], state["largest"], int(state["signals"]))


def _sum_tails(histograms: Tensor) -> Tensor:
    """Turn counts `[..., T + 1]` between thresholds into the counts `[..., T]` above each."""
    return histograms[..., 1:].flip(-1).cumsum(dim=-1).flip(-1)


def _is_ascending(values: Tensor) -> bool:
    """Return whether `values` is a non-empty, sorted vector of finite, non-negative numbers."""
    if values.dim() != 1 or not len(values):
        return False
    return bool(values.isfinite().all() and values[0] >= 0 and (values.diff() >= 0).all())
