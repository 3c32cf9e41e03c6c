"""The metrics and description of a single run."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from cilbench.budgets.forms import Budget, ExemplarBudget
from cilbench.budgets.ledger import REMOTE_CATEGORIES
from cilbench.budgets.units import format_size
from cilbench.records.schema import Record
from cilbench.records.versions import STRATEGY_VERSIONS, has_local_code
from cilbench.reporting import metrics

PRIMARY_METRICS = ("average_accuracy", "last_accuracy")
METRIC_TITLES = {
    "average_accuracy": "average",
    "last_accuracy": "last",
    "last_top5_accuracy": "top-5",
    "forgetting": "forgetting",
    "backward_transfer": "backward transfer",
    "accuracy_per_mib": "per MiB",
    "anytime_accuracy": "anytime",
    "head_accuracy": "head",
    "tail_accuracy": "tail",
}
SCENARIO_METRICS = ("anytime_accuracy", "head_accuracy", "tail_accuracy")
"""The metrics that only an online or long-tailed stream has."""


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the `items` with each value of `key`, in their original order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def compute_metrics(record: Record) -> dict[str, Any]:
    """Return the metrics of `METRIC_TITLES` for `record`. All are None if the run did not finish."""
    if record.status != "done":
        return dict.fromkeys(METRIC_TITLES)
    average = _compute_average_accuracy(record)
    matrix = [task.task_accuracies for task in record.tasks]
    budget = record.budget_bytes
    anytime_accuracies = [accuracy for task in record.tasks for _, accuracy in task.anytime_accuracies]
    return {
        "average_accuracy": average,
        "last_accuracy": record.tasks[-1].accuracy,
        "last_top5_accuracy": record.tasks[-1].top5_accuracy,
        "forgetting": metrics.compute_forgetting(matrix),
        "backward_transfer": metrics.compute_backward_transfer(matrix),
        "accuracy_per_mib": metrics.compute_accuracy_per_mib(average, budget) if budget else None,
        "anytime_accuracy": fmean(anytime_accuracies) if anytime_accuracies else None,
        "head_accuracy": record.tasks[-1].head_accuracy,
        "tail_accuracy": record.tasks[-1].tail_accuracy,
    }


def _compute_average_accuracy(record: Record) -> float:
    return fmean([task.accuracy for task in record.tasks])


def is_remote(record: Record) -> bool:
    """Return whether the run of `record` keeps state outside its budget, which excludes it from rankings."""
    return not REMOTE_CATEGORIES.isdisjoint([entry.kind for task in record.tasks for entry in task.ledger])


def is_user_strategy(record: Record) -> bool:
    """Return whether the strategy of `record` is not built in."""
    return has_local_code(record) and record.strategy not in STRATEGY_VERSIONS


def has_shared_time(record: Record) -> bool:
    """Return whether the run of `record` shared its device with other runs, which inflates its times."""
    return record.environment.get("concurrent_runs", 1) > 1


def get_component(record: Record, name: str) -> str:
    """Return the "backbone" or "classifier" of `record` by `name`, or "own" if the strategy replaced it."""
    return "own" if name in record.own_components else getattr(record, name)


def make_run_row(
    record: Record,
    content: Mapping[str, Any],
    run_metrics: Mapping[str, Any],
    *,
    protocol_id: str,
    is_outdated: bool,
    is_reference: bool,
) -> dict[str, Any]:
    """Return the row of `record` in data frames and JSON: its metrics and flags, then its fields.

    Args:
        record: The run.
        content: Its fields by name, in the form that the row needs.
        run_metrics: Its `compute_metrics`.
        protocol_id: Identifies its table.
        is_outdated: Whether later code of its strategy has run.
        is_reference: Whether it is from the leaderboard.
    """
    leading = {name: content[name] for name in ("strategy", "budget_bytes", "seed", "status")}
    flags = {
        "protocol_id": protocol_id,
        "budget": record.budget_label or str(record.budget or "unbudgeted"),
        "ranked": bool(record.budget) and not is_remote(record),
        "outdated": is_outdated,
        "reference": is_reference,
    }
    components = {name: get_component(record, name) for name in ("backbone", "classifier")}
    return {**leading, **run_metrics, **flags, **content, **components}


def format_strategy_name(record: Record) -> str:
    """Return the name that selects the run of `record`: its variant's label, or else its strategy."""
    return record.variant or record.strategy


def format_budget(budget: Budget | None, label: str = "") -> str:
    """Return `label`, the text in which `budget` was typed, or else a text such as "7.63 MiB".

    A label without a unit, such as "match:der" or "7998016", is followed by its size.
    """
    if budget is None:
        return "unbudgeted"
    if isinstance(budget, ExemplarBudget):
        return label or str(budget)
    if is_match_label(label) or label.isdigit():
        return f"{label} ({format_size(budget)})"
    return label or format_size(budget)


def format_record_budget(record: Record) -> str:
    """Return the budget of `record` as `format_budget` does."""
    return format_budget(record.budget, record.budget_label)


def is_match_label(label: str) -> bool:
    """Return whether `label`, a budget as it was typed, names a strategy's size."""
    return label.lower().startswith("match")


def format_outcome(record: Record) -> str:
    """Return the accuracies of `record`, or the reason why its run did not finish."""
    if record.status != "done":
        return f"{record.status.replace('-', ' ')}; {record.message}"
    return f"average {_compute_average_accuracy(record):.2f}, last {record.tasks[-1].accuracy:.2f}"


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return `settings` as `key=value` pairs, sorted by key."""
    return ", ".join(f"{key}={json.dumps(value, default=str)}" for key, value in sorted(settings.items()))


def format_encodings(record: Record) -> str:
    """Return the exemplar codec and the weight type of `record`, such as "avif-70, int8"."""
    return f"{record.protocol.exemplars}, {record.protocol.weights}"


def format_schedule(record: Record) -> str:
    """Return the training length of the first and later tasks of `record`, such as "200/70 epochs"."""
    lengths = dict.fromkeys(str(record.recipe[phase]["length"]) for phase in ("first", "later"))
    return f"{'/'.join(lengths)} {record.recipe['later']['unit']}"
