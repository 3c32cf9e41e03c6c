"""Assembling the sections of a report from records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cilbench.budgets.forms import Budget
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.records.schema import Record
from cilbench.reporting import leaderboard, selection
from cilbench.reporting.budget_labels import find_typed_labels
from cilbench.reporting.code_versions import CodeVersions
from cilbench.reporting.grouping import Comparison, compare, group_by_protocol
from cilbench.reporting.protocols import format_protocol, make_slugs, make_table_protocol
from cilbench.reporting.published import PublishedResults, find_published_results
from cilbench.reporting.section import Section
from cilbench.reporting.statistics import SPREAD_NAMES


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """What a report shows. `cilbench.report` describes each field."""

    strategies: Sequence[str] = ()
    budgets: Sequence[int | str] = ()
    baseline: str | None = None
    spread: str = "std"
    reference: bool = False
    all_versions: bool = False

    def __post_init__(self) -> None:
        if self.spread not in SPREAD_NAMES:
            raise make_unknown_name_error("spread", self.spread, SPREAD_NAMES)


def make_sections(
    records: Sequence[Record],
    options: ReportOptions,
    *,
    current_records: Sequence[Record] = (),
    published: Sequence[PublishedResults] = (),
) -> list[Section]:
    """Return one section for each protocol, or two if it has budgets both in exemplars and in bytes.

    Args:
        records: The runs, without duplicates.
        options: What to show.
        current_records: Those of `records` that a command has just run. If there are any, their code counts
            as the latest, and only their protocols are shown.
        published: Published results to show, even if no record has their protocol.
    """
    tracks = group_by_protocol(records)
    protocols = {protocol_id: make_table_protocol(track[0]) for protocol_id, track in tracks.items()}
    found_published = list(filter(None, map(find_published_results, protocols.values())))
    published_only = [results.protocol for results in published if results not in found_published]
    slugs = make_slugs(protocols | {protocol.id: protocol for protocol in published_only})
    if current_records:
        tracks = {protocol_id: tracks[protocol_id] for protocol_id in group_by_protocol(current_records)}

    reference, warnings = _add_reference(tracks) if options.reference else ([], {})
    shown_published = [*published, *(found_published if options.reference else ())]
    budgets = _resolve_filters([*records, *reference], shown_published, options)
    versions = CodeVersions([*records, *reference], current_records)
    selected = []
    for protocol_id, track in tracks.items():
        kept = selection.filter_records(track, strategies=options.strategies, budgets=budgets)
        if not options.all_versions:
            kept, notes = selection.drop_superseded(kept, versions)
            warnings.setdefault(protocol_id, []).extend(notes)
        selected += kept

    sections = []
    comparisons = compare(selected, versions=versions, reference=reference)
    reference_identities = set(map(id, reference))
    for comparison in comparisons + [Comparison(protocol=protocol) for protocol in published_only]:
        local_records = [record for record in comparison.records if id(record) not in reference_identities]
        heading, slug = (
            format_protocol(comparison.protocol, comparison.records),
            slugs[comparison.protocol.id],
        )
        section = Section(
            comparison=comparison,
            heading=heading + _describe_storage(comparison, comparisons),
            slug=slug if comparison.has_equal_storage else f"{slug}-exemplars",
            typed_budgets=find_typed_labels(current_records, local_records, comparison.records),
            spread=options.spread,
            baseline=options.baseline,
            warnings=warnings.get(comparison.protocol.id, []),
        )
        if section.published and section.published in shown_published:
            strategies = list(section.published.average_accuracy)
            section = replace(
                section,
                published_strategies=[
                    name for name in strategies if name in (options.strategies or strategies)
                ],
                published_budgets=[
                    size for size in section.published.budgets if not budgets or size in budgets
                ],
            )
        if comparison.groups or (section.published_strategies and section.published_budgets):
            sections.append(section)
    _check_sections(sections, options)
    return _disambiguate_headings(sections)


def _describe_storage(comparison: Comparison, comparisons: Sequence[Comparison]) -> str:
    """Return the end of the heading of `comparison`. Equal bytes go without saying, except beside counts."""
    if not comparison.has_equal_storage:
        return ", equal exemplar counts (not equal in storage)"
    has_counts = any(
        other.protocol == comparison.protocol and not other.has_equal_storage for other in comparisons
    )
    return ", equal bytes" if has_counts else ""


def _add_reference(tracks: dict[str, list[Record]]) -> tuple[list[Record], dict[str, list[str]]]:
    """Append the matching leaderboard runs to `tracks`. Return them, and each track's mismatch warning."""
    candidates, reference, warnings = leaderboard.read_leaderboard(), [], {}
    for protocol_id, track in tracks.items():
        warnings[protocol_id] = list(leaderboard.describe_mismatches(candidates, track).values())
        matching = leaderboard.select_matching_records(candidates, track)
        track += matching
        reference += matching
    return reference, warnings


def _resolve_filters(
    records: Sequence[Record], published: Sequence[PublishedResults], options: ReportOptions
) -> set[Budget]:
    """Check the strategies of `options`, and return its budgets."""
    names = {name for record in records for name in (record.strategy, record.variant) if name}
    names.update(name for results in published for name in results.average_accuracy)
    selection.check_strategy_names(options.strategies, names)
    published_budgets = [budget for results in published for budget in results.budgets]
    return selection.resolve_budgets(options.budgets, records, published_budgets)


def _check_sections(sections: Sequence[Section], options: ReportOptions) -> None:
    if not sections:
        strategies, budgets = ", ".join(options.strategies), ", ".join(map(str, options.budgets))
        raise InputError(f"no run has both strategy ({strategies or 'any'}) and budget ({budgets or 'any'})")
    labels = dict.fromkeys(
        label
        for section in sections
        for label, groups in section.comparison.curves.items()
        if groups[0].budget
    )
    if options.baseline and options.baseline not in labels:
        raise make_unknown_name_error("baseline", options.baseline, labels)


def _disambiguate_headings(sections: list[Section]) -> list[Section]:
    """Add the protocol's id where two read the same, as for different data under one name."""
    counts = Counter(section.heading for section in sections)
    return [
        replace(section, heading=f"{section.heading} (protocol {section.comparison.protocol.id})")
        if counts[section.heading] > 1
        else section
        for section in sections
    ]
