"""Selecting the records of a report: by strategy, by budget and by version of the code."""

from collections.abc import Collection, Iterable, Sequence

from cilbench.budgets.forms import Budget, MatchedBudget, get_sort_key, parse_budgets
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.records.schema import Record
from cilbench.reporting.budget_labels import find_typed_labels, make_budget_labels
from cilbench.reporting.code_versions import CodeVersions
from cilbench.reporting.summary import format_settings, format_strategy_name, group_by, is_match_label

BUDGET_TOLERANCE = 0.01
"""Tables and papers round budgets, so a size selects the recorded budget within this fraction of it."""


def resolve_budgets(
    texts: Iterable[int | str], records: Sequence[Record], published: Iterable[int] = ()
) -> set[Budget]:
    """Return the budgets of `records` and of the `published` results that `texts` name, in any accepted form.

    A ladder or a range must name at least one.
    """
    if not (texts := list(texts)):
        return set()
    known = {record.budget for record in records if record.budget}.union(published)
    typed = {(record.budget_label, record.budget_bytes) for record in records if record.budget_bytes}
    matches = [(_parse_text(label), size) for label, size in typed if is_match_label(label)]
    selected: set[Budget] = set()
    for text in texts:
        requested = _parse_text(text)
        found = known.intersection(requested) | {size for match, size in matches if match == requested}
        if not (found := found or _find_rounded(requested, known)):
            labels = make_budget_labels(sorted(known, key=get_sort_key), find_typed_labels(records))
            expected = ", ".join(map(format_exact_budget, labels, labels.values()))
            raise InputError(f"budget is {text}; expected a recorded one: {expected or 'none'}")
        selected |= found
    return selected


def format_exact_budget(budget: Budget | None, label: str) -> str:
    """Return `budget` as `--budget` takes it, followed by its `label` if that differs."""
    return label if str(budget) in (label, label.partition(" (")[0]) else f"{budget} ({label})"


def _parse_text(text: int | str) -> list[Budget | MatchedBudget]:
    try:
        return list(parse_budgets([text]))
    except ValueError as error:
        raise InputError(f"budget: {error}") from error


def _find_rounded(requested: Sequence[Budget | MatchedBudget], known: Collection[Budget]) -> set[Budget]:
    """Return the one of `known` that `requested`, a single size, is a rounding of, or else nothing."""
    size, *others = requested
    if others or not isinstance(size, int):
        return set()
    sizes = [budget for budget in known if isinstance(budget, int)]
    near: set[Budget] = {budget for budget in sizes if abs(budget - size) <= BUDGET_TOLERANCE * budget}
    return near if len(near) == 1 else set()


def check_strategy_names(names: Iterable[str], known_names: Collection[str]) -> None:
    """Raise `InputError` unless all `names` are among `known_names`."""
    for name in names:
        if name not in known_names:
            raise make_unknown_name_error("strategy", name, sorted(known_names))


def filter_records(
    records: Iterable[Record], *, strategies: Collection[str], budgets: Collection[Budget]
) -> list[Record]:
    """Return the `records` of `strategies`, which may name variants, at `budgets` or unbudgeted.

    An empty collection selects everything.
    """
    return [
        record
        for record in records
        if (not strategies or record.strategy in strategies or record.variant in strategies)
        and (not budgets or record.budget is None or record.budget in budgets)
    ]


def drop_superseded(records: Sequence[Record], versions: CodeVersions) -> tuple[list[Record], list[str]]:
    """Remove the outdated `records`, of one protocol, whose configuration has run with later code.

    Returns:
        The other records, and a note on each strategy that lost some.
    """
    outdated = list(filter(versions.is_outdated, records))
    if not outdated:
        return list(records), []
    latest = set(map(_get_configuration, (record for record in records if not versions.is_outdated(record))))
    superseded = [record for record in outdated if _get_configuration(record) in latest]
    notes = []
    for name, dropped in group_by(superseded, format_strategy_name).items():
        version_count = len({record.strategy_version for record in dropped})
        notes.append(
            f"{name} also has {len(dropped)} run(s) of {version_count} older version(s) of its code; "
            "`report --all-versions` shows them."
        )
    identities = set(map(id, superseded))
    return [record for record in records if id(record) not in identities], notes


def _get_configuration(record: Record) -> tuple[str, ...]:
    options = "" if record.trials else format_settings(record.options)
    return record.strategy, record.variant, options, record.protocol.exemplars, record.protocol.weights
