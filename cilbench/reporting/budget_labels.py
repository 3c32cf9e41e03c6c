"""The text for each budget of a table: as it was typed, and different for different budgets."""

from collections import Counter
from collections.abc import Iterable, Mapping

from cilbench.budgets.forms import Budget
from cilbench.records.schema import Record
from cilbench.reporting.code_versions import get_start_timestamp
from cilbench.reporting.summary import format_budget

type BudgetLabels = dict[Budget | None, str]


def find_typed_labels(*record_sets: Iterable[Record]) -> BudgetLabels:
    """Return the text in which each budget was last typed. The first of `record_sets` takes precedence."""
    return {
        record.budget: record.budget_label
        for records in reversed(record_sets)
        for record in sorted((record for record in records if record.budget_label), key=get_start_timestamp)
        if record.budget
    }


def make_budget_labels(budgets: Iterable[Budget | None], typed: Mapping[Budget | None, str]) -> BudgetLabels:
    """Return a distinct label for each of `budgets`.

    It is the budget's text in `typed`, or else its rounded size. Equal labels get their exact bytes.
    """
    labels = {budget: format_budget(budget, typed.get(budget, "")) for budget in budgets}
    counts = Counter(labels.values())

    def add_exact_size(budget: Budget | None) -> str:
        return f"{typed[budget]} ({budget:,} B)" if typed.get(budget) else f"{budget:,} B"

    return {
        budget: add_exact_size(budget) if counts[label] > 1 and isinstance(budget, int) else label
        for budget, label in labels.items()
    }
