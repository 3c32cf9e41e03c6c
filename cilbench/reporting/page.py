"""The report as one interactive HTML file that needs no network."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import accumulate
from typing import Any

from jinja2 import Environment
from plotly.offline import get_plotlyjs
from pydantic_core import to_json

from cilbench.budgets.rules import RULES
from cilbench.records.schema import Record
from cilbench.reporting import series
from cilbench.reporting.contents import Contents
from cilbench.reporting.detail_tables import CATEGORY_TITLES
from cilbench.reporting.documents import get_caption
from cilbench.reporting.grouping import SeedGroup
from cilbench.reporting.labels import DISPLAY_NAMES
from cilbench.reporting.section import Section
from cilbench.reporting.summary import PRIMARY_METRICS, format_outcome
from cilbench.reporting.tables import as_cell

MAX_VISIBLE_CURVES = 12
"""The others start hidden, and a click in the legend shows them."""


def render_html(sections: Sequence[Contents]) -> str:
    """Return the page for `sections`. Its tables can be read without JavaScript."""
    resources = files("cilbench.reporting")
    scripts = [get_plotlyjs(), resources.joinpath("page.js").read_text(encoding="utf-8")]
    data = to_json([_make_section_data(contents.section) for contents in sections], inf_nan_mode="null")
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(resources.joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        sections=sections,
        group_indices={
            group: index
            for contents in sections
            for index, group in enumerate(contents.section.comparison.groups)
        },
        # JSON has "<" only inside strings, where the escape keeps users' text from ending the element.
        data=data.decode().replace("<", "\\u003c"),
        scripts=scripts,
        script_hashes=[b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        map_cells=lambda row: list(map(as_cell, row)),
        get_caption=get_caption,
    )


def _make_section_data(section: Section) -> dict[str, Any]:
    comparison = section.comparison
    visible_labels = section.ranking.select_labels(
        list(comparison.curves), MAX_VISIBLE_CURVES, prefer_curves=True
    )
    hidden_labels = [label for label in comparison.curves if label not in visible_labels]
    style_indices = series.assign_style_indices(section, visible_labels)
    style_indices |= {label: len(visible_labels) + index for index, label in enumerate(hidden_labels)}
    group_indices = {group: index for index, group in enumerate(comparison.groups)}
    free_categories = RULES[comparison.protocol.accounting].free
    curves = [
        {
            "name": groups[0].display_label,
            "style": style_indices[label],
            "color": series.get_color(style_indices[label]),
            "visible": label in visible_labels or series.is_own(section, label),
            "groups": [group_indices[group] for group in groups],
            "metrics": {
                metric: asdict(series.make_budget_series(groups, metric, section.spread))
                for metric in PRIMARY_METRICS
            },
        }
        for label in section.ranking.groups
        if (groups := comparison.curves.get(label))
    ]
    return {
        "categoryColors": {category.value: color for category, color in series.CATEGORY_COLORS.items()},
        "axisTitles": series.AXIS_TITLES,
        "sizeAxisTitle": series.get_size_axis_title(section),
        "taskAxisTitle": series.get_task_axis_title(section),
        "hasEqualStorage": comparison.has_equal_storage,
        "mainBudget": section.get_budget_key(comparison.main_budget),
        "categories": {
            category.value: title + " (not billed)" * (category in free_categories)
            for category, title in CATEGORY_TITLES.items()
        },
        "plottedCategories": list(series.get_plotted_categories(section)),
        "curves": curves,
        "published": _make_published_data(section),
        "groups": [_make_group_data(section, group) for group in comparison.groups],
    }


def _make_published_data(section: Section) -> list[dict[str, Any]]:
    published, budgets = section.published, section.published_budgets
    return [
        {"name": f"{DISPLAY_NAMES[strategy]}, published", "budgets": budgets}
        | {
            metric: [published.get_curve(strategy, metric)[budget] for budget in budgets]
            for metric in PRIMARY_METRICS
        }
        for strategy in section.published_strategies
        if published
    ]


def _make_group_data(section: Section, group: SeedGroup) -> dict[str, Any]:
    data = {
        "name": group.display_label,
        "budget": section.get_budget_key(group.budget),
        "budgetText": section.budget_labels[group.budget],
        "runs": list(map(_make_run_data, group.records)),
    }
    if not group.finished:
        return data
    return data | {
        "byTask": asdict(series.make_task_series(group, section.spread)),
        "anytime": asdict(series.make_anytime_series(group, section.spread)),
        "matrix": series.compute_accuracy_matrix(group).round(2).tolist(),
        "bytes": {category.value: size for category, size in group.bytes_by_category.items()},
        "operatingPoints": asdict(series.make_operating_curve(group)),
        "logs": _concatenate_logs(group.finished[0]),
    }


def _make_run_data(record: Record) -> dict[str, Any]:
    ledger = record.tasks[-1].ledger if record.tasks else []
    return {
        "id": record.id,
        "seed": str(record.replicate) if record.pooled_order is not None else record.seed,
        "outcome": format_outcome(record),
        "taskCount": len(record.tasks),
        "ledger": [(entry.attribute, entry.kind.value, entry.bytes) for entry in ledger],
    }


def _concatenate_logs(record: Record) -> dict[str, dict[str, list[float | None]]]:
    """Return each logged curve of `record` over all tasks, with a gap between two tasks."""
    curves: dict[str, dict[str, list[float | None]]] = {}
    offsets = accumulate((task.train_steps for task in record.tasks), initial=0)
    for task, offset in zip(record.tasks, offsets, strict=False):
        for name, points in task.logs.items():
            curve = curves.setdefault(name, {"x": [], "y": []})
            curve["x"] += [*(offset + step for step, _ in points), None]
            curve["y"] += [*(value for _, value in points), None]
    return curves
