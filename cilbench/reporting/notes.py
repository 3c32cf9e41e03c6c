"""The notes below a section's tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from cilbench.budgets.ledger import Category
from cilbench.records.schema import Record
from cilbench.records.versions import is_current
from cilbench.reporting import published
from cilbench.reporting.grouping import SeedGroup, has_current_recipe
from cilbench.reporting.section import Section
from cilbench.reporting.summary import format_outcome, format_settings, group_by

MAX_UNREPORTED_OVERLAP = 0.01  # Public data sets have a few duplicates.


def get_warnings(section: Section) -> list[str]:
    """Return the notes without which the numbers of `section` may mislead, the most important first."""
    groups = section.comparison.groups
    failures = [note for group in groups for note in _describe_unfinished(section, group, "failed")]
    unranked = [_describe_other_orders(section, group) for group in groups if group.has_other_orders]
    warnings = [describe_overlap(section), *failures, *unranked, *section.warnings, *_describe_code(section)]
    return list(filter(None, [*warnings, _describe_environments(section.comparison.records)]))


def get_notes(section: Section) -> list[str]:
    """Return the warnings of `section`, followed by its explanatory notes."""
    notes = [note for group in section.comparison.groups for note in _describe_group(section, group)]
    return list(dict.fromkeys([*get_warnings(section), *notes, *_describe_comparison(section)]))


def describe_overlap(section: Section) -> str:
    """Return a sentence on the test images of `section` that are also training images, or "" if few are."""
    overlap = max((record.test_overlap or 0 for record in section.comparison.records), default=0)
    if overlap <= MAX_UNREPORTED_OVERLAP:
        return ""
    return f"{overlap:.0%} of the test images are also training images, which inflates every score here."


def _describe_other_orders(section: Section, group: SeedGroup) -> str:
    peers = (peer for peer in section.comparison.groups if peer.budget == group.budget and peer.finished)
    usual = next(peer for peer in peers if not peer.has_other_orders)
    found, expected = (", ".join(sorted(owner.orders)) for owner in (group, usual))
    title = _format_group(section, group)
    return f"{title} is not ranked: it has the class orders {found}, and the others have {expected}."


def _describe_code(section: Section) -> Iterator[str]:
    groups = section.comparison.groups
    if outdated := dict.fromkeys(section.get_name(group.label) for group in groups if group.is_outdated):
        yield f"Later code of the same strategy has run since: {', '.join(outdated)}."
    if not has_current_recipe(section.comparison.protocol):
        yield "These runs used an earlier version of the recipe, so new runs get a separate table."
        return
    latest = {section.get_name(group.label): group.records[0] for group in groups if not group.is_outdated}
    if changed := [name for name, record in latest.items() if is_current(record) is False]:
        yield f"The code has changed since these ran: {', '.join(changed)}."


def _describe_environments(records: Sequence[Record]) -> str:
    def get_environment(record: Record) -> dict[str, Any]:
        return {
            "precision": record.protocol.precision,
            "device": record.environment.get("device_name"),
            "threads": record.environment.get("threads"),
            "torch": record.environment.get("versions", {}).get("torch"),
        }

    environments = [get_environment(record) for record in records if record.status == "done"]
    mixed = []
    for key in environments[0] if environments else ():
        if len(values := sorted({str(environment[key]) for environment in environments})) > 1:
            mixed.append(f"{key} ({', '.join(values)})")
    return f"The runs differ in {'; '.join(mixed)}." if mixed else ""


def _describe_unfinished(section: Section, group: SeedGroup, status: str) -> Iterator[str]:
    unfinished = (record for record in group.records if record.status == status)
    for outcome, records in group_by(unfinished, format_outcome).items():
        seeds_by_order = group_by(records, lambda record: record.replicate.order).values()
        replicates = "; ".join(
            ", ".join([str(first.replicate), *(str(record.seed) for record in others)])
            for first, *others in seeds_by_order
        )
        yield f"{_format_group(section, group)}, {replicates}: {outcome}"


def _describe_group(section: Section, group: SeedGroup) -> Iterator[str]:
    name, title, record = section.get_name(group.label), _format_group(section, group), group.records[0]
    yield from _describe_unfinished(section, group, "does-not-fit")
    definition = f"is {record.strategy} with {format_settings(record.options) or 'its defaults'}"
    if record.trials:
        yield f"{title} {definition}, chosen from {record.trials} validation runs."
    elif record.variant:
        yield f"{name} {definition}."
    if "optimizer" in record.own_components:
        yield f"{name} trains with its own optimizer, so the recipe's may not apply."
    if not group.finished:
        return
    if group.is_remote:
        yield f"{title} is not ranked: its remote zoo, and the weights that it fetches, are not billed."
    last_task = group.finished[0].tasks[-1]
    if group.budget is None:
        yield f"{name} has no budget: it is an upper bound, and is not ranked."
    elif last_task.holds_all_data:
        yield f"{title}: the replay buffer holds all the training data, so the budget does not bind."
    other_entries = [entry for entry in last_task.ledger if entry.kind == Category.OTHER]
    if other_entries:
        attributes = ", ".join(f"{entry.attribute} ({entry.bytes:,})" for entry in other_entries)
        yield f"{title}: the bytes of the category 'other' are in these attributes: {attributes}."


def _describe_comparison(section: Section) -> Iterator[str]:
    comparison = section.comparison
    seed_sets = [
        tuple(record.replicate for record in group.finished) for group in comparison.groups if group.finished
    ]
    if len(set(seed_sets)) > 1:
        yield "The rows do not all have the same seeds. Differences use the seeds that a pair has in common."
    if len(seed_sets) > 1 and any(len(seeds) == 1 for seeds in seed_sets):
        yield "Rows with one seed are not distinguishable from others; add seeds, as in --seed 0,1,2."
    if not comparison.auc and sum(len(groups) > 1 for groups in comparison.curves.values()) > 1:
        cause = "share no range of budgets" if comparison.has_equal_storage else "are not equal in storage"
        yield f"There is no area under the curve, since the strategies {cause}."
    for label, groups in comparison.curves.items():
        if len(groups) > 1 and any(map(_is_copy, (record for group in groups for record in group.finished))):
            yield f"{section.get_name(label)} is identical at several budgets, and was trained once for them."
    if section.published and not section.published_strategies:
        yield published.NOTE.format(section.published.title)


def _is_copy(record: Record) -> bool:
    """Return whether `record` repeats the run at another budget. Strategies may share a first task too."""
    return len(record.tasks) > 1 and record.tasks[-1].trained_by_another_run


def _format_group(section: Section, group: SeedGroup) -> str:
    return f"{section.get_name(group.label)}, {section.budget_labels[group.budget]}"
