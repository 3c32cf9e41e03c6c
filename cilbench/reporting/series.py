"""The data of the figures, and each configuration's style, shared by the static and interactive ones."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from statistics import fmean

import numpy as np

from cilbench.budgets.forms import ExemplarBudget
from cilbench.budgets.ledger import Category
from cilbench.budgets.rules import RULES
from cilbench.records.schema import Record
from cilbench.reporting.detail_tables import CATEGORY_TITLES
from cilbench.reporting.grouping import SeedGroup, get_priority
from cilbench.reporting.section import Section
from cilbench.reporting.statistics import Estimate

AXIS_TITLES = {"average_accuracy": "Average accuracy (%)", "last_accuracy": "Last accuracy (%)"}
COLORS = ("#D55E00", "#0072B2", "#009E73", "#000000", "#E69F00", "#CC79A7", "#56B4E9", "#777777")
"""The color-blind-safe palette of Okabe and Ito, with gray in place of its yellow, which fades on white."""
CATEGORY_COLORS = dict(
    zip(Category, cycle(("#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#777777")))
)


@dataclass(frozen=True, kw_only=True)
class Series:
    """A curve: the means `y` over seeds at `x`, and the half-width `spread` of their band, 0 for one seed."""

    x: list[float]
    y: list[float]
    spread: list[float]


@dataclass(frozen=True, kw_only=True)
class OperatingCurve:
    """The last `accuracy`, `macs` per image and `latency_ms` by operating point, the scored one first."""

    accuracy: list[float]
    macs: list[float]
    latency_ms: list[float]


def get_plotted_categories(section: Section) -> dict[Category, str]:
    """Return the title of each category that the bars of `section` show, the billed ones first.

    A checkpoint that is not billed is left out, since it would dwarf the rest of each bar.
    """
    free_categories = RULES[section.comparison.protocol.accounting].free
    return {
        category: CATEGORY_TITLES[category] + " (not billed)" * (category in free_categories)
        for category in sorted(Category, key=lambda category: category in free_categories)
        if category not in free_categories & {Category.PRETRAINED}
    }


def is_own(section: Section, label: str) -> bool:
    """Return whether `label` in `section` is a user's strategy or variant."""
    return get_priority(list(section.ranking.groups[label].values()))[0]


def assign_style_indices(section: Section, labels: Sequence[str]) -> dict[str, int]:
    """Return the index of the color and marker of each of `labels`. A user's own get the first ones."""
    ordered = sorted(labels, key=lambda label: (not is_own(section, label), label))
    return {label: index for index, label in enumerate(ordered)}


def get_color(style_index: int) -> str:
    """Return the color at `style_index`. The palette repeats, except for its first color."""
    return COLORS[1 + (style_index - 1) % (len(COLORS) - 1) if style_index else 0]


def make_budget_series(groups: Sequence[SeedGroup], metric: str, spread: str) -> Series:
    """Return `metric` against bytes for `groups`, one curve. `spread` is "std" or "ci".

    The bytes are the budget, or under an exemplar budget those that were billed after the last task.
    """
    sizes = [
        group.average_last_task("bytes") if isinstance(group.budget, ExemplarBudget) else group.budget_bytes
        for group in groups
    ]
    return _make_series(sizes, [group.estimates[metric] for group in groups], spread)


def get_size_axis_title(section: Section) -> str:
    """Return the title of the x values of `make_budget_series` in `section`."""
    return "Memory budget" if section.comparison.has_equal_storage else "Memory stored (not equal)"


def get_task_axis_title(section: Section) -> str:
    """Return the title of the x values of `make_task_series` in `section`."""
    return "Number of domains" if section.comparison.protocol.domains else "Number of classes"


def make_task_series(group: SeedGroup, spread: str) -> Series:
    """Return the accuracy of `group` against the classes or domains seen. `spread` is "std" or "ci"."""
    protocol = group.records[0].protocol
    counts = list(accumulate([1] * len(protocol.tasks) if protocol.domains else protocol.tasks))
    return _average_curves(
        group, lambda record: zip(counts, [t.accuracy for t in record.tasks], strict=True), spread
    )


def make_anytime_series(group: SeedGroup, spread: str) -> Series:
    """Return the accuracy of `group` against the training images seen. `spread` is "std" or "ci"."""
    return _average_curves(
        group, lambda record: (point for task in record.tasks for point in task.anytime_accuracies), spread
    )


def compute_accuracy_matrix(group: SeedGroup) -> np.ndarray:
    """Return the mean accuracies of `group`, of shape (after task, scored task), NaN for unseen tasks."""
    task_count = len(group.finished[0].tasks)
    matrix = np.full((task_count, task_count), np.nan)
    orders = [record.replicate.order for record in group.finished]
    run_counts = Counter(orders)
    weights = [1 / run_counts[order] for order in orders]
    for index in range(task_count):
        rows = [record.tasks[index].task_accuracies for record in group.finished]
        matrix[index, : index + 1] = np.average(rows, axis=0, weights=weights)
    return matrix


def make_operating_curve(group: SeedGroup) -> OperatingCurve:
    """Return the operating points of `group`, averaged over seeds. An unmeasured latency is NaN."""
    by_seed = []
    for record in group.finished:
        last_task = record.tasks[-1]
        points = [
            (point.accuracy, point.macs, (point.latency_seconds or np.nan) * 1e3)
            for point in last_task.operating_points
        ]
        by_seed.append(points or [(last_task.accuracy, last_task.inference_macs, np.nan)])
    values = np.ma.masked_invalid(list(zip(*by_seed, strict=False)))  # (point, seed, quantity)
    accuracy, macs, latency_ms = values.mean(axis=1).filled(np.nan).T.tolist()
    return OperatingCurve(accuracy=accuracy, macs=macs, latency_ms=latency_ms)


def _average_curves(
    group: SeedGroup, get_points: Callable[[Record], Iterable[tuple[int, float]]], spread: str
) -> Series:
    """Return the mean of the (x, y) points that `get_points` reads from each finished record of `group`.

    Points are matched by index, since the class order can move an online evaluation by part of a batch.
    """
    replicates = [record.replicate for record in group.finished]
    x_means, estimates = [], []
    for points in zip(*map(get_points, group.finished), strict=False):
        x_values, y_values = zip(*points, strict=True)
        x_means.append(fmean(x_values))
        estimates.append(Estimate.from_replicates(dict(zip(replicates, y_values, strict=True))))
    return _make_series(x_means, estimates, spread)


def _make_series(x: Sequence[float], estimates: Sequence[Estimate], spread: str) -> Series:
    return Series(
        x=list(x),
        y=[estimate.mean for estimate in estimates],
        spread=[estimate.get_spread(spread) or 0 for estimate in estimates],
    )
