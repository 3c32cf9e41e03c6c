"""Uncertainty over seeds, and the intersections of two curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import Self

import numpy as np

from cilbench.records.schema import Replicate
from cilbench.reporting.summary import group_by

CONFIDENCE = 0.95
SPREAD_NAMES = {"std": "standard deviation", "ci": "95% confidence interval"}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The `mean` and sample standard deviation `std` of `count` values. One value has no `std`."""

    mean: float
    std: float | None
    count: int

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        """Return the estimate from independent `values`."""
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return cls(mean=fmean(values), std=std, count=len(values))

    @classmethod
    def from_replicates(cls, values: Mapping[Replicate, float]) -> Self:
        """Return the estimate from `values`, one for each run.

        The runs of one class order are not independent, so with several orders each order's mean is a value.
        """
        if len({replicate.order for replicate in values}) == 1:
            return cls.from_values(list(values.values()))
        by_order = group_by(values, lambda replicate: replicate.order)
        return cls.from_values([fmean([values[key] for key in keys]) for keys in by_order.values()])

    @property
    def margin(self) -> float | None:
        """Half the width of Student's t interval for the mean."""
        if self.std is None:
            return None
        return _get_t_quantile(self.count - 1) * self.std / math.sqrt(self.count)

    @property
    def excludes_zero(self) -> bool:
        """Whether the confidence interval lies on one side of zero."""
        return self.margin is not None and abs(self.mean) > self.margin + 1e-9

    def get_spread(self, spread: str) -> float | None:
        """Return `std` if `spread` is "std", or `margin` if it is "ci"."""
        return self.std if spread == "std" else self.margin


@dataclass(frozen=True, kw_only=True)
class Crossing:
    """The `budget` in bytes at which two curves change order.

    `below` and `above` are the measured budgets on either side, and `first_leads_above` says which curve is
    higher at `above`.
    """

    budget: float
    below: int
    above: int
    first_leads_above: bool


def find_crossings(first: Mapping[int, float], second: Mapping[int, float]) -> list[Crossing]:
    """Return where `first` and `second`, accuracies by ascending budget, cross in their common range."""
    low, high = max(min(first), min(second)), min(max(first), max(second))
    budgets = sorted(budget for budget in {*first, *second} if low <= budget <= high)
    first_values, second_values = (
        np.interp(budgets, list(curve), list(curve.values())) for curve in (first, second)
    )
    gaps = dict(zip(budgets, (first_values - second_values).round(9).tolist(), strict=True))
    crossings = []
    for below, above in pairwise(budget for budget in budgets if gaps[budget]):
        if gaps[below] * gaps[above] < 0:
            following = budgets[budgets.index(below) + 1]
            fraction = gaps[below] / (gaps[below] - gaps[following])
            budget = below + fraction * (following - below)
            crossings.append(
                Crossing(budget=budget, below=below, above=above, first_leads_above=gaps[above] > 0)
            )
    return crossings


@cache
def _get_t_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))
