"""Grouping records by protocol, configuration and budget. Only one configuration's seeds are averaged."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from cilbench.budgets.forms import Budget, ExemplarBudget, get_sort_key
from cilbench.budgets.ledger import BUFFER_CATEGORIES, Category
from cilbench.budgets.rules import RULES
from cilbench.records.schema import Protocol, Record, Replicate
from cilbench.records.versions import RECIPE_VERSIONS
from cilbench.reporting import metrics
from cilbench.reporting.code_versions import CodeVersions
from cilbench.reporting.labels import make_labels
from cilbench.reporting.protocols import make_table_protocol
from cilbench.reporting.statistics import Estimate
from cilbench.reporting.summary import (
    METRIC_TITLES,
    PRIMARY_METRICS,
    SCENARIO_METRICS,
    compute_metrics,
    format_strategy_name,
    group_by,
    is_remote,
    is_user_strategy,
)


@dataclass(frozen=True, kw_only=True, eq=False)
class SeedGroup:
    """The runs of one configuration at one budget.

    Attributes:
        label: Identifies the configuration within its comparison.
        display_label: The label in documents and figures.
        records: One for each class order and seed, in ascending order.
        reference_seeds: The replicates whose records are from the leaderboard.
        is_outdated: Whether later code of the strategy has run.
        has_other_orders: Whether its finished class orders differ from those of most groups at its budget.
    """

    label: str
    display_label: str
    records: list[Record]
    reference_seeds: frozenset[Replicate]
    is_outdated: bool
    has_other_orders: bool = False

    @property
    def budget(self) -> Budget | None:
        """The budget in bytes or in exemplars, or None for an unbudgeted strategy."""
        return self.records[0].budget

    @property
    def budget_bytes(self) -> int:
        """The budget in bytes, or 0 if bytes are not limited."""
        return self.records[0].budget_bytes or 0

    @cached_property
    def orders(self) -> frozenset[str]:
        """The names of the pooled class orders that have a finished run."""
        return frozenset(record.replicate.order for record in self.finished)

    @property
    def sample_name(self) -> str:
        """What the independent values of an estimate are, in the plural."""
        return "class orders" if len(self.orders) > 1 else "seeds"

    @property
    def is_comparable(self) -> bool:
        """Whether the result may be ranked and paired with the others at its budget."""
        return not (self.is_remote or self.has_other_orders)

    @cached_property
    def finished(self) -> list[Record]:
        """The records whose status is "done"."""
        return [record for record in self.records if record.status == "done"]

    @cached_property
    def is_remote(self) -> bool:
        """Whether a run keeps state outside its budget."""
        return any(map(is_remote, self.finished))

    @cached_property
    def run_metrics(self) -> list[dict[str, Any]]:
        """The `compute_metrics` of each record."""
        return list(map(compute_metrics, self.records))

    @cached_property
    def scores(self) -> dict[str, dict[Replicate, float]]:
        """Each metric's values by class order and seed."""
        runs = list(zip((record.replicate for record in self.records), self.run_metrics, strict=True))
        return {
            metric: {key: values[metric] for key, values in runs if values[metric] is not None}
            for metric in METRIC_TITLES
        }

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The estimate of each metric that has a value."""
        return {metric: Estimate.from_replicates(values) for metric, values in self.scores.items() if values}

    @cached_property
    def bytes_by_category(self) -> dict[Category, float]:
        """The strict ledger after the last task, averaged over seeds."""
        totals: Counter[Category] = Counter()
        for record in self.finished:
            for entry in record.tasks[-1].ledger:
                totals[entry.kind] += entry.bytes
        return {category: totals[category] / len(self.finished) for category in Category}

    @property
    def model_bytes(self) -> float:
        """The billed bytes after the last task, apart from the replay buffer, averaged over seeds."""
        excluded = BUFFER_CATEGORIES | RULES[self.records[0].protocol.accounting].free
        return sum(size for category, size in self.bytes_by_category.items() if category not in excluded)

    def estimate(self, get_value: Callable[[Record], float]) -> Estimate:
        """Return the estimate of the number that `get_value` reads from a finished record."""
        return Estimate.from_replicates({record.replicate: get_value(record) for record in self.finished})

    def get_mean(self, metric: str = PRIMARY_METRICS[0]) -> float:
        """Return the mean of `metric` over the finished seeds."""
        return self.estimates[metric].mean

    def average_last_task(self, field_name: str) -> float:
        """Return the last task's `field_name`, a field of `TaskRecord`, averaged over seeds."""
        return fmean([getattr(record.tasks[-1], field_name) for record in self.finished])

    def average_total(self, field_name: str) -> float:
        """Return the sum over tasks of `field_name`, a field of `TaskRecord`, averaged over seeds."""
        return fmean([sum(getattr(task, field_name) for task in record.tasks) for record in self.finished])


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The `groups` of one `protocol`, sorted by budget and label."""

    protocol: Protocol
    groups: list[SeedGroup] = field(default_factory=list)

    @cached_property
    def has_equal_storage(self) -> bool:
        """Whether the budgets are in bytes. Otherwise all are exemplar counts, which leave the model free."""
        return not any(isinstance(group.budget, ExemplarBudget) for group in self.groups)

    @cached_property
    def main_metrics(self) -> list[str]:
        """The metrics of the main table: the primary ones, then those of the scenario."""
        present = [name for name in SCENARIO_METRICS if any(name in group.estimates for group in self.groups)]
        return [*PRIMARY_METRICS, *present]

    @cached_property
    def records(self) -> list[Record]:
        """The records of all groups."""
        return [record for group in self.groups for record in group.records]

    @cached_property
    def curves(self) -> dict[str, list[SeedGroup]]:
        """The finished groups of each label, by ascending budget, except those that are not comparable."""
        return group_by(
            (group for group in self.groups if group.finished and group.is_comparable),
            lambda group: group.label,
        )

    @cached_property
    def ranked(self) -> dict[Budget, list[SeedGroup]]:
        """The groups of `curves` at each budget, by descending average accuracy."""
        groups = [group for curve in self.curves.values() for group in curve if group.budget]
        groups.sort(key=lambda group: (get_sort_key(group.budget), -group.get_mean()))
        return group_by(groups, lambda group: group.budget or 0)

    @cached_property
    def main_budget(self) -> Budget | None:
        """The budget to show where only one fits: that with the most users', local and then any results."""

        def count_results(budget: Budget) -> tuple:
            priorities = [get_priority([group]) for group in self.ranked[budget]]
            return *map(sum, zip(*priorities, strict=True)), len(priorities), get_sort_key(budget)

        return max(self.ranked, key=count_results, default=None)

    @cached_property
    def auc(self) -> list[dict[str, Any]]:
        """Each curve's areas over the range of budgets that all cover, since an area grows with its range."""
        curves = _keep_shared_budgets(
            {label: curve for label, curve in self.curves.items() if len(curve) > 1}
        )
        budgets = {label: [group.budget_bytes for group in groups] for label, groups in curves.items()}
        if not curves or not self.has_equal_storage:
            return []
        span = max(sizes[0] for sizes in budgets.values()), min(sizes[-1] for sizes in budgets.values())
        if span[0] >= span[1]:
            return []
        rows = []
        for label, groups in curves.items():
            row: dict[str, Any] = {"strategy": label}
            for name, metric in zip(("auc_a", "auc_l"), PRIMARY_METRICS, strict=True):
                row[name] = metrics.compute_auc(budgets[label], [g.get_mean(metric) for g in groups], span)
                row[f"{name}_normalised"] = metrics.normalize_auc(row[name], span)
            rows.append(row | {"from_bytes": span[0], "to_bytes": span[1], "budgets": budgets[label]})
        return rows


def _keep_shared_budgets(curves: dict[str, list[SeedGroup]]) -> dict[str, list[SeedGroup]]:
    """Return `curves` at the budgets that all of them have, or unchanged if there are fewer than two.

    Accuracy is concave in the budget, so a curve with more points would get a larger area for that alone.
    """
    counts = Counter(group.budget for curve in curves.values() for group in curve)
    shared = {budget for budget, count in counts.items() if count == len(curves)}
    if len(shared) < 2:
        return curves
    return {label: [group for group in curve if group.budget in shared] for label, curve in curves.items()}


def get_priority(groups: Sequence[SeedGroup]) -> tuple[bool, bool]:
    """Return a sort key for the configuration of `groups`, by which the lowest are omitted first.

    A user's strategies and variants are highest, and runs from the leaderboard lowest.
    """
    record = groups[0].records[0]
    is_local = any(len(group.reference_seeds) < len(group.records) for group in groups)
    return is_local and (is_user_strategy(record) or bool(record.variant and not record.trials)), is_local


def group_by_protocol(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Return the `records` of each `TableProtocol`, by its id."""
    # An id is slow to compute, and many records have the very same protocol.
    keys = [
        repr((vars(record.protocol), record.pretrained_digest, record.input_size, record.preprocessing))
        for record in records
    ]
    ids = {
        key: make_table_protocol(record).id for key, record in dict(zip(keys, records, strict=True)).items()
    }
    tracks: dict[str, list[Record]] = {}
    for key, record in zip(keys, records, strict=True):
        tracks.setdefault(ids[key], []).append(record)
    return tracks


def compare(
    records: Sequence[Record], *, versions: CodeVersions | None = None, reference: Collection[Record] = ()
) -> list[Comparison]:
    """Return the comparisons of each protocol, those of the current recipe first.

    A protocol has one for its budgets in exemplars, then one for those in bytes. Unbudgeted runs are in both.

    Args:
        records: The runs, without duplicates.
        versions: Identifies outdated code. By default it is determined from `records`.
        reference: Those of `records` that are from the leaderboard.
    """
    versions = versions or CodeVersions(records)
    reference_identities = set(map(id, reference))
    comparisons = []
    for protocol_records in group_by_protocol(records).values():
        protocol = make_table_protocol(protocol_records[0])
        for table_records in _split_by_budget_unit(protocol_records):
            groups = [
                group
                for strategy_records in group_by(table_records, format_strategy_name).values()
                for group in _group_seeds(strategy_records, versions, lambda r: id(r) in reference_identities)
            ]
            groups.sort(key=lambda group: (get_sort_key(group.budget), group.label))
            comparisons.append(Comparison(protocol=protocol, groups=_mark_other_orders(groups)))
    return sorted(comparisons, key=lambda comparison: _get_protocol_order(comparison.protocol))


def has_current_recipe(protocol: Protocol) -> bool:
    """Return whether `protocol` has this release's version of its recipe."""
    return protocol.trainer_version == RECIPE_VERSIONS.get(protocol.recipe)


def _split_by_budget_unit(records: list[Record]) -> list[list[Record]]:
    in_exemplars = [record for record in records if record.exemplar_budget]
    in_bytes = [record for record in records if record.budget_bytes]
    unbudgeted = [record for record in records if record.budget is None]
    return [budgeted + unbudgeted for budgeted in (in_exemplars, in_bytes) if budgeted] or [unbudgeted]


def _mark_other_orders(groups: list[SeedGroup]) -> list[SeedGroup]:
    """Set `has_other_orders`. A class order moves accuracy as much as a method does, so it must be shared."""
    marked = []
    for peers in group_by(groups, lambda group: group.budget).values():
        counts = Counter(group.orders for group in peers if group.finished)
        usual = max(counts, key=lambda orders: (counts[orders], len(orders)), default=None)
        marked += [
            replace(group, has_other_orders=True) if group.finished and group.orders != usual else group
            for group in peers
        ]
    return marked


def _get_protocol_order(protocol: Protocol) -> tuple:
    is_old = not has_current_recipe(protocol)
    return is_old, protocol.recipe, protocol.validation, len(protocol.overrides), protocol.is_open


def _group_seeds(
    records: list[Record], versions: CodeVersions, is_reference: Callable[[Record], bool]
) -> list[SeedGroup]:
    records = sorted(records, key=lambda record: record.replicate)
    labeled = zip(make_labels(records, versions), records, strict=True)
    groups = []
    for (label, _), pairs in group_by(labeled, lambda pair: (pair[0], pair[1].budget)).items():
        seed_records = [record for _, record in pairs]
        groups.append(
            SeedGroup(
                label=label.text,
                display_label=label.display_text,
                records=seed_records,
                reference_seeds=frozenset(record.replicate for record in filter(is_reference, seed_records)),
                is_outdated=versions.is_outdated(seed_records[0]),
            )
        )
    return groups
