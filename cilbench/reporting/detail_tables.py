"""The tables behind the main one: all metrics, paired differences, bytes, areas, crossings and compute."""

from cilbench.budgets.forms import Budget
from cilbench.budgets.ledger import Category
from cilbench.budgets.rules import RULES
from cilbench.budgets.units import format_size
from cilbench.reporting.comparisons import NOT_DISTINGUISHABLE, compute_crossovers, compute_differences
from cilbench.reporting.grouping import SeedGroup
from cilbench.reporting.section import Section
from cilbench.reporting.summary import (
    METRIC_TITLES,
    PRIMARY_METRICS,
    SCENARIO_METRICS,
    format_encodings,
    format_schedule,
    get_component,
    has_shared_time,
)
from cilbench.reporting.tables import MISSING, Cell, Table, make_estimate_cell

CATEGORY_TITLES = {category: category.value for category in Category} | {
    Category.BATCH_NORM_STATS: "BatchNorm statistics"
}
SHARED_TIME_NOTE = "A shared time was measured while other runs used the same device."


def make_accuracy_table(section: Section) -> Table:
    """Return every metric of each configuration and budget of `section`, with what was trained."""
    is_open, published = section.comparison.protocol.is_open, section.published
    absent = set(SCENARIO_METRICS) - set(section.comparison.main_metrics)
    absent |= set() if section.comparison.has_equal_storage else {"accuracy_per_mib"}
    titles = {name: title for name, title in METRIC_TITLES.items() if name not in absent}

    def make_row(group: SeedGroup) -> list[str | Cell]:
        record = group.records[0]
        metric_cells = [make_estimate_cell(group.estimates.get(name), section.spread) for name in titles]
        if not group.finished:
            metric_cells[0] = Cell(text=record.status.replace("-", " "))
        published_values = (
            [published.get_value(record, name) for name in PRIMARY_METRICS] if published else []
        )
        return [
            *_make_leading_cells(section, group),
            get_component(record, "backbone"),
            *[format_encodings(record)] * is_open,
            get_component(record, "classifier"),
            format_schedule(record),
            # Extra phases count, so that one strategy's longer training is visible.
            f"{group.average_total('train_steps'):,.0f}" if group.finished else MISSING,
            str(len(group.finished)),
            *metric_cells,
            *(str(value or MISSING) for value in published_values),
        ]

    text_headers = ["budget", "strategy", "backbone", *["stored as"] * is_open, "classifier", "schedule"]
    published_headers = ["published average", "published last"] if published else []
    return Table(
        name="accuracy",
        title="Accuracy (%)",
        caption="Forgetting is an old task's best accuracy minus its last. Backward transfer is its last "
        f"minus its first. {section.describe_spread()}",
        headers=[
            *text_headers,
            "steps",
            "runs" if _is_pooled(section) else "seeds",
            *titles.values(),
            *published_headers,
        ],
        rows=list(map(make_row, section.comparison.groups)),
        text_columns=len(text_headers),
    )


def make_domain_table(section: Section) -> Table:
    """Return the last accuracy on each domain. It has no rows unless `section` is domain-incremental."""
    domains = section.comparison.protocol.domains

    def make_cell(group: SeedGroup, index: int) -> Cell:
        estimate = group.estimate(lambda record: record.tasks[-1].task_accuracies[index])
        return make_estimate_cell(estimate, section.spread)

    return Table(
        name="domains",
        title="Accuracy on each domain after the last task (%)",
        caption=f"The domains are in training order. {section.describe_spread()}",
        headers=["budget", "strategy", *domains],
        rows=[
            [
                *_make_leading_cells(section, group),
                *(make_cell(group, index) for index in range(len(domains))),
            ]
            for group in section.comparison.groups
            if domains and group.finished
        ],
        text_columns=2,
    )


def make_difference_table(section: Section) -> Table:
    """Return the paired differences of `section` that have more than one seed."""
    rows: list[list[str | Cell]] = []
    for budget, row in compute_differences(section.comparison, section.baseline):
        if row["seeds"] > 1:
            first, second = section.get_name(row["strategy"]), section.get_name(row["against"])
            leader = first if row["difference"] > 0 else second
            rows.append(
                [
                    _make_budget_cell(section, budget),
                    f"{first} minus {second}",
                    METRIC_TITLES[row["score"]],
                    NOT_DISTINGUISHABLE if row["verdict"] == NOT_DISTINGUISHABLE else f"{leader} is ahead",
                    str(row["seeds"]),
                    Cell(text=f"{row['difference']:.2f}", spread=f"{row['margin']:.2f}"),
                ]
            )
    return Table(
        name="differences",
        title=f"Differences, paired by {'class order and seed' if _is_pooled(section) else 'seed'}",
        caption="Mean ± 95% confidence interval, without a correction for multiple comparisons.",
        headers=[
            "budget",
            "pair",
            "metric",
            "verdict",
            "samples" if _is_pooled(section) else "seeds",
            "points",
        ],
        rows=rows,
        text_columns=4,
    )


def make_bytes_table(section: Section) -> Table:
    """Return the ledger of each configuration and budget of `section` by category, averaged over seeds."""
    groups = [group for group in section.comparison.groups if group.finished]
    categories = [category for category in Category if any(g.bytes_by_category[category] for g in groups)]
    is_online = section.comparison.protocol.scenario == "online"
    free_categories = RULES[section.comparison.protocol.accounting].free

    def make_row(group: SeedGroup) -> list[str | Cell]:
        sizes = [group.bytes_by_category[category] for category in categories]
        sizes += [group.average_last_task("bytes"), group.average_last_task("exemplars")]
        return [*_make_leading_cells(section, group), *(f"{size:,.0f}" for size in sizes)]

    titles = [CATEGORY_TITLES[category] + "*" * (category in free_categories) for category in categories]
    return Table(
        name="bytes",
        title="Bytes at the last task's peak" if is_online else "Bytes after the last task",
        caption="* is not billed under this accounting rule." if free_categories & set(categories) else "",
        headers=["budget", "strategy", *titles, "billed", "buffer size"],
        rows=list(map(make_row, groups)),
        text_columns=2,
    )


def make_auc_table(section: Section) -> Table:
    """Return the areas under the accuracy curves of `section`."""
    areas = section.comparison.auc
    span = " to ".join(
        section.budget_labels[area[end]] for area in areas[:1] for end in ("from_bytes", "to_bytes")
    )
    templates = "{auc_a:.4f}", "{auc_l:.4f}", "{auc_a_normalised:.2f}", "{auc_l_normalised:.2f}"
    return Table(
        name="auc",
        title=f"Area under the curve, {span}",
        headers=["strategy", "AUC-A", "AUC-L", "normalized A", "normalized L"],
        rows=[
            [section.get_name(area["strategy"]), *(template.format(**area) for template in templates)]
            for area in areas
        ],
        text_columns=1,
    )


def make_crossover_table(section: Section) -> Table:
    """Return the budgets at which two mean curves of `section` change order."""
    return Table(
        name="crossovers",
        title="Where the mean curves cross",
        headers=["metric", "ahead below", "ahead above", "verdict", "at"],
        rows=[
            [
                METRIC_TITLES[row["score"]],
                section.get_name(row["ahead_below"]),
                section.get_name(row["ahead_above"]),
                "both leads are distinguishable" if row["distinguishable"] else NOT_DISTINGUISHABLE,
                Cell(text=format_size(row["budget_bytes"]), budget=row["budget_bytes"]),
            ]
            for row in compute_crossovers(section.comparison, section.baseline)
        ],
        text_columns=4,
    )


def make_compute_table(section: Section) -> Table:
    """Return the training and inference cost of each configuration and budget of `section`."""

    def make_row(group: SeedGroup) -> list[str | Cell]:
        devices = dict.fromkeys(record.environment.get("device_name", MISSING) for record in group.finished)
        is_shared = any(map(has_shared_time, group.finished))
        return [
            *_make_leading_cells(section, group),
            ", ".join(devices),
            f"{group.average_total('train_macs') / 1e9:,.2f}",
            f"{group.average_last_task('inference_macs') / 1e6:,.3f}",
            f"{group.average_total('train_seconds'):,.1f}" + " (shared)" * is_shared,
        ]

    return Table(
        name="compute",
        title="Compute",
        caption=SHARED_TIME_NOTE if any(map(has_shared_time, section.comparison.records)) else "",
        headers=["budget", "strategy", "device", "training GMACs", "MMACs per image", "training seconds"],
        rows=[make_row(group) for group in section.comparison.groups if group.finished],
        text_columns=3,
    )


def _is_pooled(section: Section) -> bool:
    return section.comparison.protocol.class_order == "pooled"


def _make_budget_cell(section: Section, budget: Budget | None) -> Cell:
    return Cell(text=section.budget_labels[budget], budget=section.get_budget_key(budget))


def _make_leading_cells(section: Section, group: SeedGroup) -> list[Cell]:
    return [_make_budget_cell(section, group.budget), Cell(text=section.format_row_label(group), group=group)]
