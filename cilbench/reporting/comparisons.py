"""One configuration against another: paired differences, and the budgets at which their order changes."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from cilbench.budgets.forms import Budget
from cilbench.records.schema import Replicate
from cilbench.reporting.grouping import Comparison
from cilbench.reporting.statistics import Estimate, find_crossings
from cilbench.reporting.summary import PRIMARY_METRICS

MAX_LABELS_FOR_ALL_PAIRS = 6
NOT_DISTINGUISHABLE = "not distinguishable"


def compute_paired_difference(
    first: Mapping[Replicate, float], second: Mapping[Replicate, float]
) -> Estimate | None:
    """Return `first` minus `second`, scores by class order and seed, over those that both have, if any."""
    gaps = {replicate: value - second[replicate] for replicate, value in first.items() if replicate in second}
    return Estimate.from_replicates(gaps) if gaps else None


def compute_differences(
    comparison: Comparison, baseline: str | None = None
) -> list[tuple[Budget, dict[str, Any]]]:
    """Return the budget and the row of each budget, pair and main metric of `comparison`.

    With `baseline`, a label, every other configuration is paired with that one.
    """
    rows = []
    for budget, groups in comparison.ranked.items():
        scores = {group.label: group.scores for group in groups}
        for first, second in _select_pairs(list(scores), baseline):
            for metric in comparison.main_metrics:
                if gap := compute_paired_difference(scores[first][metric], scores[second][metric]):
                    leader = first if gap.mean > 0 else second
                    row = {
                        "budget_bytes": budget if isinstance(budget, int) else None,
                        "strategy": first,
                        "against": second,
                        "score": metric,
                        "difference": gap.mean,
                        "margin": gap.margin,
                        "seeds": gap.count,
                        "verdict": f"{leader} is ahead" if gap.excludes_zero else NOT_DISTINGUISHABLE,
                    }
                    rows.append((budget, row))
    return rows


def compute_crossovers(comparison: Comparison, baseline: str | None = None) -> list[dict[str, Any]]:
    """Return a row for each crossing of two mean curves, paired as in `compute_differences`."""
    curves = {
        label: {group.budget_bytes: group for group in groups}
        for label, groups in comparison.curves.items()
        if len(groups) > 1 and comparison.has_equal_storage
    }
    ranking = sorted(curves, key=lambda label: -fmean(group.get_mean() for group in curves[label].values()))
    rows = []
    for labels in _select_pairs(ranking, baseline):
        first, second = (curves[label] for label in labels)
        for metric in PRIMARY_METRICS:
            first_means, second_means = (
                {budget: group.get_mean(metric) for budget, group in curve.items()}
                for curve in (first, second)
            )
            for crossing in find_crossings(first_means, second_means):
                gaps = [
                    compute_paired_difference(first[budget].scores[metric], second[budget].scores[metric])
                    for budget in (crossing.below, crossing.above)
                    if budget in first and budget in second
                ]
                rows.append(
                    {
                        "score": metric,
                        "budget_bytes": round(crossing.budget),
                        "ahead_below": labels[crossing.first_leads_above],
                        "ahead_above": labels[not crossing.first_leads_above],
                        "distinguishable": sum(bool(gap and gap.excludes_zero) for gap in gaps) == 2,
                    }
                )
    return rows


def _select_pairs(ranking: Sequence[str], baseline: str | None) -> list[tuple[str, str]]:
    if baseline:
        return [(label, baseline) for label in ranking if label != baseline and baseline in ranking]
    if len(ranking) <= MAX_LABELS_FOR_ALL_PAIRS:
        return list(combinations(ranking, 2))
    return [(ranking[0], label) for label in ranking[1:]]
