"""The order of a comparison's configurations, and whether the first one's lead is distinguishable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from cilbench.budgets.forms import Budget
from cilbench.records.schema import Replicate
from cilbench.reporting.budget_labels import BudgetLabels
from cilbench.reporting.comparisons import compute_paired_difference
from cilbench.reporting.grouping import Comparison, SeedGroup, get_priority
from cilbench.reporting.summary import PRIMARY_METRICS, group_by


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The configurations of a comparison, in order.

    Attributes:
        budgets: The budgets over which average accuracy is averaged to rank them: those at which
            all configurations have finished, or else the comparison's main budget.
        ranked: The labels with results at all of `budgets`, the best first.
        groups: The groups of every label by budget: those of `ranked`, then those that cannot be ranked.
        budget_labels: The text for each budget.
    """

    budgets: list[Budget]
    ranked: list[str]
    groups: dict[str, dict[Budget | None, SeedGroup]]
    budget_labels: BudgetLabels

    def describe_budgets(self) -> str:
        """Return the phrase for `budgets`, such as "at 7.63 MiB"."""
        first, last = self.budget_labels[self.budgets[0]], self.budget_labels[self.budgets[-1]]
        return (
            f"at {first}"
            if len(self.budgets) == 1
            else f"over {len(self.budgets)} budgets, {first} to {last}"
        )

    def describe_leader(self, get_name: Callable[[str], str] = str) -> str:
        """Return a sentence on the leader's margin over the runner-up, or "" if there is no runner-up.

        `get_name` gives the text for a label.
        """
        if len(self.ranked) < 2:
            return ""
        first, second = self.ranked[:2]
        gap = compute_paired_difference(self._average_by_seed(first), self._average_by_seed(second))
        lead = f"{get_name(first)} leads {get_name(second)} in average accuracy {self.describe_budgets()}"
        if gap is None:
            return f"{lead}, which is not distinguishable, since they have no seed in common."
        if gap.mean == 0:
            return (
                f"{get_name(first)} and {get_name(second)} tie in average accuracy {self.describe_budgets()}."
            )
        if gap.mean < 0:
            return f"{lead}, which is not distinguishable, since it is behind on the seeds that both have."
        if gap.margin is None:
            advice = "run both with --seed 0,1,2" + (" at each budget" if len(self.budgets) > 1 else "")
            return f"{lead}: {gap.mean:+.2f} points, not distinguishable with one seed; {advice}."
        verdict = "distinguishable" if gap.excludes_zero else "not distinguishable"
        pairs = f"{gap.count} paired {self.groups[first][self.budgets[0]].sample_name}"
        return f"{lead}: {gap.mean:+.2f} ±{gap.margin:.2f} points (95%, {pairs}), {verdict}."

    def select_labels(self, labels: Sequence[str], count: int, *, prefer_curves: bool = False) -> list[str]:
        """Return `count` of `labels`, in the ranking's order.

        A user's own strategies and the best other one are selected first, then local runs before the
        leaderboard's, then, with `prefer_curves`, configurations with several budgets.
        """
        candidates = [label for label in self.groups if label in labels]
        priorities = {label: get_priority(list(groups.values())) for label, groups in self.groups.items()}
        best_baseline = next((label for label in self.ranked if not priorities[label][0]), None)

        def get_key(label: str) -> tuple[bool, ...]:
            is_own, is_local = priorities[label]
            is_curve = prefer_curves and len(self.groups[label]) > 1
            return label == best_baseline, is_own, is_local, is_curve

        selected = set(sorted(candidates, key=get_key, reverse=True)[:count])
        return [label for label in candidates if label in selected]

    def _average_by_seed(self, label: str) -> dict[Replicate, float]:
        scores = [self.groups[label][budget].scores[PRIMARY_METRICS[0]] for budget in self.budgets]
        seeds = [seed for seed in scores[0] if all(seed in values for values in scores)]
        return {seed: fmean(values[seed] for values in scores) for seed in seeds}


def rank_configurations(comparison: Comparison, budget_labels: BudgetLabels) -> Ranking:
    """Return the ranking of `comparison`, at equal budgets only. `budget_labels` names the budgets."""
    means = {
        label: {group.budget: group.get_mean() for group in groups}
        for label, groups in comparison.curves.items()
        if groups[0].budget
    }
    budgets = [budget for budget in comparison.ranked if all(budget in curve for curve in means.values())]
    if not budgets and comparison.main_budget:
        budgets = [comparison.main_budget]
    ranked = [label for label, curve in means.items() if curve.keys() >= set(budgets)]
    ranked.sort(key=lambda label: -fmean(means[label][budget] for budget in budgets))
    by_label = group_by(comparison.groups, lambda group: group.label)
    order = dict.fromkeys([*ranked, *means, *by_label])
    groups = {label: {group.budget: group for group in by_label[label]} for label in order}
    return Ranking(budgets=budgets, ranked=ranked, groups=groups, budget_labels=budget_labels)
