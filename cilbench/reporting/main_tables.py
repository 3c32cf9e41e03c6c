"""The tables for a paper: methods by budgets, and each strategy's ablation."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from cilbench.budgets.forms import Budget, get_sort_key
from cilbench.budgets.units import format_size
from cilbench.records.schema import Record
from cilbench.reporting.grouping import SeedGroup
from cilbench.reporting.labels import DISPLAY_NAMES
from cilbench.reporting.published import NOTE as PUBLISHED_NOTE
from cilbench.reporting.section import Section
from cilbench.reporting.summary import (
    PRIMARY_METRICS,
    format_encodings,
    get_component,
    group_by,
)
from cilbench.reporting.tables import MISSING, REFERENCE_MARK, Cell, ColumnGroup, Table, make_estimate_cell

METRIC_HEADERS = {
    "average_accuracy": "Avg",
    "last_accuracy": "Last",
    "anytime_accuracy": "Anytime",
    "head_accuracy": "Head",
    "tail_accuracy": "Tail",
}
METRIC_DEFINITIONS = {
    "anytime_accuracy": "Anytime is the mean accuracy of all evaluations during the stream.",
    "tail_accuracy": "Head and Tail are the last accuracy on the third of the classes with the most and with "
    "the fewest training images.",
}
SIZE_HEADER = "Stored"
STATUS_TEXTS = {"does-not-fit": "no fit", "failed": "failed"}

Budgets = Sequence[Budget | None]


def get_budgets(section: Section) -> list[Budget | None]:
    """Return the budgets of the columns of `section`. It is [None] if no run has a budget."""
    return [*section.budgets] or [None]


def make_main_table(section: Section, budgets: Budgets | None = None) -> Table:
    """Return the ranked table of `section`: a row per configuration, and columns for `budgets` and the AUC.

    The default `budgets` are those of `get_budgets`.
    """
    budgets = budgets or get_budgets(section)
    areas = {area["strategy"]: area for area in section.comparison.auc}
    is_open = section.comparison.protocol.is_open
    text_headers = ["Method", *["Stored as"] * is_open]
    rows: list[list[Cell]] = []
    footer_rows: list[list[Cell]] = []
    for label, groups in section.ranking.groups.items():
        first = next(iter(groups.values()))
        name = section.format_row_label(*groups.values()) + (", unbudgeted" if first.budget is None else "")
        encodings = " / ".join(dict.fromkeys(format_encodings(g.records[0]) for g in groups.values()))
        row = [Cell(text=name, group=first), *[Cell(text=encodings)] * is_open]
        row += _make_metric_cells(section, groups, budgets)
        for key in ("auc_a_normalised", "auc_l_normalised") if areas else ():
            row.append(Cell(text=f"{areas[label][key]:.2f}" if label in areas else MISSING))
        is_ranked = first.budget and any(group.is_comparable for group in groups.values())
        (rows if is_ranked else footer_rows).append(row)
    column_groups = _make_budget_groups(section, budgets)
    headers = [*text_headers, *_get_metric_headers(section) * len(budgets)]
    if areas:
        column_groups.append(ColumnGroup(title="AUC", span=len(PRIMARY_METRICS)))
        headers += [METRIC_HEADERS[name] for name in PRIMARY_METRICS]
    return Table(
        name="main",
        title="Average incremental accuracy (Avg) and last accuracy (Last), in percent",
        caption=" ".join(filter(None, _describe_main_table(section))),
        headers=headers,
        column_groups=column_groups,
        rows=_mark_best(rows, text_columns=len(text_headers)),
        footer_rows=[*footer_rows, *_make_published_rows(section, budgets, len(headers))],
        text_columns=len(text_headers),
    )


def make_ablation_tables(section: Section) -> Iterator[Table]:
    """Yield a table for each strategy that ran with several settings, with a column for each that varies."""
    configurations = [
        groups for groups in section.ranking.groups.values() if not _get_first_record(groups).trials
    ]
    by_strategy = group_by(configurations, lambda groups: _get_first_record(groups).strategy)
    for strategy, curves in by_strategy.items():
        if len(curves) < 2 or not (columns := _make_setting_columns(curves)):
            continue
        if any(_get_first_record(groups).variant for groups in curves) or _has_equal_rows(columns):
            names = [section.format_row_label(*groups.values()) for groups in curves]
            columns = {"Variant": names} | columns
        elif any(group.is_outdated for groups in curves for group in groups.values()):
            columns["Code"] = [
                "outdated" if next(iter(groups.values())).is_outdated else "latest" for groups in curves
            ]
        budgets = sorted({budget for groups in curves for budget in groups}, key=get_sort_key)
        rows = [
            [
                *(Cell(text=texts[index]) for texts in columns.values()),
                *_make_metric_cells(section, groups, budgets),
            ]
            for index, groups in enumerate(curves)
        ]
        yield Table(
            name=f"ablation-{strategy}",
            title=f"Ablation of {_format_strategy(section, strategy)}",
            caption=section.describe_spread(),
            headers=[*columns, *_get_metric_headers(section) * len(budgets)],
            column_groups=_make_budget_groups(section, budgets),
            rows=_mark_best(rows, text_columns=len(columns)),
            text_columns=len(columns),
        )


def _describe_main_table(section: Section) -> Iterator[str]:
    comparison = section.comparison
    yield section.describe_spread()
    yield from (METRIC_DEFINITIONS.get(name, "") for name in comparison.main_metrics)
    if not comparison.has_equal_storage:
        yield f"The rows are not equal in storage: {SIZE_HEADER} is the size billed after the last task."
    if len(section.ranking.ranked) > 1 and len(comparison.ranked) > 1:
        yield f"Rows are sorted by Avg {section.ranking.describe_budgets()}."
    for area in comparison.auc[:1]:
        low, high = (section.budget_labels[area[end]] for end in ("from_bytes", "to_bytes"))
        yield f"AUC is the area under the curve from {low} to {high}, divided by that range."
    if any(len(area["budgets"]) < len(comparison.curves[area["strategy"]]) for area in comparison.auc):
        yield "It uses only the budgets that all curves have."
    if any(group.reference_seeds for group in comparison.groups):
        yield f"{REFERENCE_MARK} includes runs from the cilbench leaderboard."
    if section.published and section.published_strategies:
        yield PUBLISHED_NOTE.format(section.published.title)


def _make_metric_cells(
    section: Section, groups: dict[Budget | None, SeedGroup], budgets: Budgets
) -> list[Cell]:
    cells = []
    for budget in budgets:
        group = groups.get(budget) or groups.get(None)  # An unbudgeted result bounds every budget.
        for metric in section.comparison.main_metrics:
            if group and not group.finished:
                cells.append(Cell(text=STATUS_TEXTS[group.records[0].status], group=group))
            else:
                estimate = group.estimates.get(metric) if group else None
                cells.append(make_estimate_cell(estimate, section.spread, group))
        if not section.comparison.has_equal_storage:
            cells.append(_make_size_cell(group))
    return cells


def _make_size_cell(group: SeedGroup | None) -> Cell:
    if not group or not group.finished:
        return Cell(text=MISSING)
    size = round(group.average_last_task("bytes"))
    return Cell(text=format_size(size), group=group, budget=size)


def _mark_best(rows: list[list[Cell]], *, text_columns: int) -> list[list[Cell]]:
    """Set the `rank` of each numeric column's two highest values. Values that print the same tie."""
    for column in range(text_columns, len(rows[0]) if rows else 0):
        scored = [row for row in rows if _is_competing(row[column])]
        values = sorted((float(row[column].text) for row in scored), reverse=True)
        for row in scored if len(scored) > 1 else ():
            if (rank := values.index(float(row[column].text)) + 1) <= 2:
                row[column] = replace(row[column], rank=rank)
    return rows


def _is_competing(cell: Cell) -> bool:
    return cell.text[0].isdigit() and not cell.budget and (not cell.group or cell.group.is_comparable)


def _make_published_rows(section: Section, budgets: Budgets, column_count: int) -> Iterator[list[str]]:
    if not section.published:
        return
    for strategy in section.published_strategies:
        curves = [section.published.get_curve(strategy, metric) for metric in PRIMARY_METRICS]
        row = [f"{_format_strategy(section, strategy)}, published"]
        row += [str(curve.get(cast(int, budget), MISSING)) for budget in budgets for curve in curves]
        yield row + [MISSING] * (column_count - len(row))


def _format_strategy(section: Section, strategy: str) -> str:
    if not section.uses_display_names:
        return strategy
    records = (record for record in section.comparison.records if not record.variant)
    custom_names = (record.display_name for record in records if record.strategy == strategy)
    return next(filter(None, custom_names), DISPLAY_NAMES.get(strategy, strategy))


def _get_metric_headers(section: Section) -> list[str]:
    """Return the headers of the columns of one budget."""
    comparison = section.comparison
    return [METRIC_HEADERS[name] for name in comparison.main_metrics] + [SIZE_HEADER] * (
        not comparison.has_equal_storage
    )


def _make_budget_groups(section: Section, budgets: Budgets) -> list[ColumnGroup]:
    span = len(_get_metric_headers(section))
    return [ColumnGroup(title=section.budget_labels[budget], span=span) for budget in budgets]


def _get_first_record(groups: dict[Budget | None, SeedGroup]) -> Record:
    return next(iter(groups.values())).records[0]


def _make_setting_columns(curves: Sequence[dict[Budget | None, SeedGroup]]) -> dict[str, list[str]]:
    """Return each configuration's value of every setting that differs between two of them at one budget."""
    records = [[group.records[0] for group in groups.values()] for groups in curves]
    all_records = [record for curve in records for record in curve]
    # A record lists the options that differ from the default, so a listed boolean implies the default.
    defaults = {
        name: not value if isinstance(value, bool) else "default"
        for record in all_records
        for name, value in record.options.items()
    }

    def get_settings(record: Record) -> dict[str, Any]:
        known_defaults = {name: record.option_defaults.get(name, value) for name, value in defaults.items()}
        storage = {"exemplars": record.protocol.exemplars, "weights": record.protocol.weights}
        return known_defaults | {"backbone": get_component(record, "backbone")} | storage | record.options

    by_budget = group_by(all_records, lambda record: record.budget).values()
    return {
        name: [
            "/".join(dict.fromkeys(_format_value(get_settings(record)[name]) for record in curve))
            for curve in records
        ]
        for name in get_settings(all_records[0])
        if any(
            len({_format_value(get_settings(record)[name]) for record in peers}) > 1 for peers in by_budget
        )
    }


def _has_equal_rows(columns: dict[str, list[str]]) -> bool:
    rows = list(zip(*columns.values(), strict=True))
    return len(set(rows)) < len(rows)


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else json.dumps(value, default=str)
