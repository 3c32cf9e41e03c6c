"""The part of a report on one protocol."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cilbench.budgets.forms import Budget, get_sort_key
from cilbench.reporting.budget_labels import BudgetLabels, make_budget_labels
from cilbench.reporting.grouping import Comparison, SeedGroup
from cilbench.reporting.published import PublishedResults, find_published_results
from cilbench.reporting.ranking import Ranking, rank_configurations
from cilbench.reporting.statistics import SPREAD_NAMES
from cilbench.reporting.tables import REFERENCE_MARK


@dataclass(frozen=True, kw_only=True)
class Section:
    """A comparison, with the settings by which it is shown.

    Attributes:
        comparison: The runs.
        heading: The protocol, in words.
        slug: The suffix of the section's file names and LaTeX labels.
        spread: "std" or "ci".
        baseline: The label that every other one is paired with.
        typed_budgets: The text in which each budget was typed, where it is known.
        published_strategies: The strategies whose published results get rows and curves.
        published_budgets: The budgets, in bytes, at which they do.
        warnings: Notes on records that were omitted or not found.
        uses_display_names: Whether tables name configurations as papers do, or as commands do.
    """

    comparison: Comparison
    heading: str
    slug: str = ""
    spread: str = "std"
    baseline: str | None = None
    typed_budgets: BudgetLabels = field(default_factory=dict)
    published_strategies: list[str] = field(default_factory=list)
    published_budgets: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    uses_display_names: bool = False

    @cached_property
    def budgets(self) -> list[Budget]:
        """The budgets of the runs and of the published results that are shown, in ascending order."""
        budgets = {group.budget for group in self.comparison.groups if group.budget}
        return sorted(budgets.union(self.published_budgets), key=get_sort_key)

    @cached_property
    def budget_labels(self) -> BudgetLabels:
        """A distinct text for each of `budgets`, and for None. A document rounds a plain byte count."""
        typed = self.typed_budgets
        if self.uses_display_names:
            typed = {budget: text for budget, text in typed.items() if not text.isdigit()}
        return make_budget_labels([*self.budgets, None], typed)

    @cached_property
    def ranking(self) -> Ranking:
        """The order of the comparison's configurations."""
        return rank_configurations(self.comparison, self.budget_labels)

    @cached_property
    def published(self) -> PublishedResults | None:
        """The results that were published for the section's protocol, which are at equal bytes."""
        return find_published_results(self.comparison.protocol) if self.comparison.has_equal_storage else None

    def get_budget_key(self, budget: Budget | None) -> int | None:
        """Return the number by which the HTML report sorts and selects `budget`."""
        return budget if budget is None or isinstance(budget, int) else self.budgets.index(budget) + 1

    def get_name(self, label: str) -> str:
        """Return the text that tables show for `label`."""
        group = next(iter(self.ranking.groups[label].values()))
        return group.display_label if self.uses_display_names else label

    def format_row_label(self, *groups: SeedGroup) -> str:
        """Return the first cell of the row of `groups`, which have one label."""
        mark = REFERENCE_MARK if any(group.reference_seeds for group in groups) else ""
        is_unranked = not any(group.is_comparable for group in groups)
        return self.get_name(groups[0].label) + mark + ", not ranked" * is_unranked

    def describe_spread(self) -> str:
        """Return the sentence that names the number of seeds, and what follows "±"."""
        groups = [group for group in self.comparison.groups if group.finished]
        if any(len(group.orders) > 1 for group in groups):
            return self._describe_pooled_spread(groups)
        counts = sorted({len(group.finished) for group in groups})
        if counts in ([], [1]):
            return "One seed." if counts else ""
        single = "; a value without ± has one" if counts[0] == 1 else ""
        return f"Mean ± {SPREAD_NAMES[self.spread]} over {_format_range(counts)} seeds{single}."

    def _describe_pooled_spread(self, groups: Sequence[SeedGroup]) -> str:
        order_counts = [len(group.orders) for group in groups]
        seed_counts = [
            count for group in groups for count in Counter(r.replicate.order for r in group.finished).values()
        ]
        seeds = (
            "with one seed" if max(seed_counts) == 1 else f"averaged over {_format_range(seed_counts)} seeds"
        )
        single = "; with one order, ± is over seeds" if min(order_counts) == 1 < max(seed_counts) else ""
        spread = SPREAD_NAMES[self.spread]
        return f"Mean ± {spread} over {_format_range(order_counts)} class orders, each {seeds}{single}."


def _format_range(counts: Sequence[int]) -> str:
    return f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
