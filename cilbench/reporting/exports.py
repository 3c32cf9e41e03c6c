"""Reports for programs and spreadsheets: JSON and CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from cilbench.reporting.comparisons import compute_crossovers, compute_differences
from cilbench.reporting.grouping import SeedGroup
from cilbench.reporting.section import Section
from cilbench.reporting.summary import (
    METRIC_TITLES,
    PRIMARY_METRICS,
    format_schedule,
    get_component,
    has_shared_time,
    make_run_row,
)
from cilbench.reporting.tables import sanitize_text


def generate_json(sections: Sequence[Section]) -> Iterator[str]:
    """Yield the runs and the derived rows of `sections` as one JSON object, a run at a time."""
    selected = list(_select_groups(sections))
    yield '{"runs":['
    run_rows = (row for section, groups in selected for row in _make_run_rows(section, groups))
    for index, row in enumerate(run_rows):
        yield "," * bool(index) + _format_json(row)
    yield "]"
    row_makers: dict[str, Callable[[Section, list[SeedGroup]], Iterable[dict[str, Any]]]] = {
        "auc": lambda section, _: section.comparison.auc,
        "summary": lambda section, groups: (make_summary_row(section, group) for group in groups),
        "differences": lambda section, _: _make_difference_rows(section),
        "crossovers": lambda section, _: compute_crossovers(section.comparison, section.baseline),
        "published": lambda section, _: _make_published_rows(section),
    }
    for name, make_rows in row_makers.items():
        rows = []
        for section, groups in selected:
            protocol_id = section.comparison.protocol.id
            rows += [row | {"protocol_id": protocol_id} for row in make_rows(section, groups)]
        yield f',"{name}":{_format_json(rows)}'
    yield "}\n"


def render_csv(sections: Sequence[Section]) -> str:
    """Return a CSV row for each configuration and budget of `sections`, and for each published one."""
    rows = []
    for section, groups in _select_groups(sections):
        protocol = {"protocol_id": section.comparison.protocol.id, "protocol": section.heading}
        areas = {area["strategy"]: area for area in section.comparison.auc}
        for group in groups:
            area = areas.get(group.label, {})
            area_columns = {name: area.get(name) for name in ("auc_a", "auc_l")}
            area_columns |= {f"auc_{end}": area.get(end) for end in ("from_bytes", "to_bytes")}
            rows.append(make_summary_row(section, group) | area_columns | protocol)
        rows += [
            row | {"strategy": f"{row['strategy']}, published"} | protocol
            for row in _make_published_rows(section)
        ]
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _escape_csv_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def make_summary_row(section: Section, group: SeedGroup) -> dict[str, Any]:
    """Return the means, spreads and flags of `group`, which is in `section`."""
    record, statuses = group.records[0], [record.status for record in group.records]
    row: dict[str, Any] = {
        "strategy": group.label,
        "budget_bytes": record.budget_bytes,
        "backbone": get_component(record, "backbone"),
        "classifier": get_component(record, "classifier"),
        "schedule": format_schedule(record),
        "seeds": len(group.finished),
        "failed": statuses.count("failed"),
        "does_not_fit": statuses.count("does-not-fit"),
    }
    for metric in METRIC_TITLES:
        estimate = group.estimates.get(metric)
        row[metric] = estimate and estimate.mean
        row[f"{metric}_margin"] = estimate and estimate.margin
        row[f"{metric}_std"] = estimate and estimate.std
    for name in ("bytes", "exemplars"):
        row[name] = group.average_last_task(name) if group.finished else None
    for metric in PRIMARY_METRICS:
        row[f"published_{metric}"] = section.published and section.published.get_value(record, metric)
    return row | {
        "ranked": _is_ranked(group),
        "codec": record.protocol.exemplars,
        "weights": record.protocol.weights,
        "display_name": group.display_label,
        "own_optimizer": "optimizer" in record.own_components,
        "outdated": group.is_outdated,
        "reference": bool(group.reference_seeds),
        "train_seconds": group.average_total("train_seconds") if group.finished else None,
        "shared_time": any(map(has_shared_time, group.finished)),
        "budget": section.budget_labels[group.budget],
        "equal_storage": section.comparison.has_equal_storage,
        "class_orders": len(group.orders),
        "model_bytes": group.model_bytes if group.finished else None,
        "inference_macs": group.average_last_task("inference_macs") if group.finished else None,
    }


def _format_json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


def _make_run_rows(section: Section, groups: Sequence[SeedGroup]) -> Iterator[dict[str, Any]]:
    protocol_id = section.comparison.protocol.id
    for group in groups:
        table_columns = {"budget": section.budget_labels[group.budget], "ranked": _is_ranked(group)}
        for record, run_metrics in zip(group.records, group.run_metrics, strict=True):
            is_reference = record.replicate in group.reference_seeds
            row = make_run_row(
                record,
                vars(record),
                run_metrics,
                protocol_id=protocol_id,
                is_outdated=group.is_outdated,
                is_reference=is_reference,
            )
            yield row | table_columns


def _make_difference_rows(section: Section) -> Iterator[dict[str, Any]]:
    for budget, row in compute_differences(section.comparison, section.baseline):
        yield row | {"budget": section.budget_labels[budget]}


def _select_groups(sections: Sequence[Section]) -> Iterator[tuple[Section, list[SeedGroup]]]:
    """Yield each section with its groups. An unbudgeted one that two sections show is in the first only."""
    seen: set[int] = set()
    for section in sections:
        groups = [group for group in section.comparison.groups if id(group.records[0]) not in seen]
        seen.update(id(group.records[0]) for group in groups)
        yield section, groups


def _is_ranked(group: SeedGroup) -> bool:
    return bool(group.budget) and group.is_comparable


def _make_published_rows(section: Section) -> Iterator[dict[str, Any]]:
    if published := section.published:
        for strategy in section.published_strategies:
            for budget in section.published_budgets:
                values = {f"published_{m}": published.get_curve(strategy, m)[budget] for m in PRIMARY_METRICS}
                yield {"strategy": strategy, "budget_bytes": budget} | values


def _escape_csv_formula(cell: Any) -> Any:
    """A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    cell = sanitize_text(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
