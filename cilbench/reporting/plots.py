"""The figures of one section, sized and styled for a paper."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cilbench.budgets.forms import Budget
from cilbench.budgets.ledger import Category
from cilbench.budgets.units import UNITS
from cilbench.reporting import series
from cilbench.reporting.grouping import SeedGroup
from cilbench.reporting.labels import DISPLAY_NAMES
from cilbench.reporting.plot_elements import (
    add_legend,
    clip_to_percent,
    draw_band,
    select_unit,
    set_size_axis,
    wrap_label,
)
from cilbench.reporting.section import Section
from cilbench.reporting.series import AXIS_TITLES, CATEGORY_COLORS, Series
from cilbench.reporting.summary import PRIMARY_METRICS, has_shared_time
from cilbench.reporting.tables import sanitize_text

# Publishers refuse the Type 3 fonts that matplotlib embeds by default.
STYLE: Any = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "pdf.fonttype": 42}
PAPER_STYLE: Any = STYLE | {
    "font.family": "STIXGeneral",  # A Times that comes with matplotlib.
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 8,
    "figure.labelsize": 8,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.linewidth": 0.4,
    "hatch.linewidth": 0.4,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "savefig.dpi": 300,
}
MARKERS = "osD^vPX*<>hp"
LINE_STYLES: tuple[Any, ...] = ("-", "--", "-.", (0, (4, 1, 1, 1, 1, 1)), (0, (7, 2)))
HATCHES = ("", "////", "....", "xxxx", "", "\\\\\\\\", "||||", "----", "oo", "++")
PANEL_HEIGHT = 1.9
"""In inches."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A figure's `width` in inches, whether its panels are `side_by_side`, and its most curves."""

    width: float
    side_by_side: bool
    max_series: int


LAYOUTS = {
    "column": Layout(width=3.25, side_by_side=False, max_series=8),
    "page": Layout(width=6.75, side_by_side=True, max_series=12),
}


class Plots:
    """The figures of `section`. A configuration keeps its color, marker and line style in all of them.

    Args:
        section: It must have a finished run.
        width: A key of `LAYOUTS`.
        budget: The budget of the figures that show only one. The default is the main budget.
    """

    def __init__(self, section: Section, *, width: str, budget: Budget | None = None) -> None:
        self.section, self.layout = section, LAYOUTS[width]
        self.budget = budget or section.comparison.main_budget
        curves = section.comparison.curves
        own_count = sum(series.is_own(section, label) for label in curves)
        count = max(self.layout.max_series, own_count + self.layout.max_series // 2)
        labels = section.ranking.select_labels(list(curves), count, prefer_curves=True)
        self.curves = {label: curves[label] for label in labels}
        self.omitted_labels = [label for label in curves if label not in labels]
        self.groups = [group for label in labels for group in curves[label] if group.budget == self.budget]
        self._style_indices = series.assign_style_indices(section, labels)
        self._title = sanitize_text(replace(section, uses_display_names=True).budget_labels[self.budget])
        self._drawers: dict[str, Callable[[Figure], None]] = {
            "accuracy-vs-bytes": self._draw_accuracy_vs_bytes
        }
        if self.groups:
            self._drawers |= {
                "accuracy-by-task": self._draw_accuracy_by_task,
                "accuracy-matrix": self._draw_accuracy_matrices,
                "bytes": self._draw_bytes,
                "compute": self._draw_compute,
                "accuracy-vs-inference-cost": self._draw_accuracy_vs_inference_cost,
            }
        if any("anytime_accuracy" in group.estimates for group in self.groups):
            self._drawers["anytime-accuracy"] = self._draw_anytime_accuracy

    @property
    def names(self) -> list[str]:
        """The names of the figures."""
        return list(self._drawers)

    @property
    def main_name(self) -> str:
        """The name of the most informative figure, which depends on whether there are several budgets."""
        if len(self.section.comparison.ranked) > 1 or not self.section.comparison.has_equal_storage:
            return "accuracy-vs-bytes"
        return "anytime-accuracy" if "anytime-accuracy" in self._drawers else "accuracy-by-task"

    @rc_context(PAPER_STYLE)
    def make_figure(self, name: str) -> Figure:
        """Return the figure called `name`."""
        figure = Figure(figsize=(self.layout.width, PANEL_HEIGHT), layout="constrained")
        self._drawers[name](figure)
        return figure

    @rc_context(PAPER_STYLE)
    def render(self, name: str, image_format: str, *, metadata: Mapping[str, str] | None = None) -> bytes:
        """Return the figure `name` as a file with `metadata`, in `image_format`: png, pdf or svg."""
        content = io.BytesIO()
        self.make_figure(name).savefig(content, format=image_format, metadata=metadata)
        return content.getvalue()

    def _get_style(self, label: str) -> dict[str, Any]:
        index, is_own = self._style_indices[label], series.is_own(self.section, label)
        return {
            "color": series.get_color(index),
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
        } | ({"linewidth": 1.5, "markersize": 4.5, "zorder": 3} if is_own else {})

    def _add_panels(self, figure: Figure, count: int, **sharing: bool) -> Any:
        if self.layout.side_by_side:
            figure.set_figheight(1.2 * PANEL_HEIGHT)
            return figure.subplots(1, count, squeeze=False, sharey=sharing.get("y", False))[0]
        figure.set_figheight(PANEL_HEIGHT * (1 + 0.75 * (count - 1)))
        return figure.subplots(count, 1, squeeze=False, sharex=sharing.get("x", False))[:, 0]

    def _draw_accuracy_vs_bytes(self, figure: Figure) -> None:
        legend: dict[str, Artist] = {}
        for axes, metric in zip(self._add_panels(figure, 2, x=True), PRIMARY_METRICS, strict=True):
            for label, groups in self.curves.items():
                style, name = self._get_style(label), groups[0].display_label
                if groups[0].budget is None:
                    style["marker"] = ""
                    legend[f"{name} (unbudgeted)"] = axes.axhline(groups[0].get_mean(metric), **style)
                else:
                    curve = series.make_budget_series(groups, metric, self.section.spread)
                    legend[name] = draw_band(axes, curve, style)
            legend |= self._draw_published(axes, metric)
            set_size_axis(axes)
            clip_to_percent(axes)
            axes.set(xlabel=series.get_size_axis_title(self.section), ylabel=AXIS_TITLES[metric])
            if not self.layout.side_by_side:
                axes.label_outer()
        add_legend(figure, legend)

    def _draw_published(self, axes: Axes, metric: str) -> dict[str, Artist]:
        """Draw the published curves of the strategies that ran, or else of the best published one."""
        published, strategies = self.section.published, self.section.published_strategies
        if not published or not strategies:
            return {}
        labels = {groups[0].records[0].strategy: label for label, groups in self.curves.items()}
        best = max(strategies, key=lambda strategy: sum(published.average_accuracy[strategy]))
        legend: dict[str, Artist] = {}
        for strategy in [strategy for strategy in strategies if strategy in labels] or [best]:
            style = (
                self._get_style(labels[strategy]) if strategy in labels else {"color": "0.4", "marker": "x"}
            )
            curve, budgets = published.get_curve(strategy, metric), self.section.published_budgets
            [legend[f"{DISPLAY_NAMES[strategy]}, published"]] = axes.plot(
                budgets,
                [curve[budget] for budget in budgets],
                **style | {"linestyle": ":", "fillstyle": "none"},
            )
        return legend

    def _draw_accuracy_by_task(self, figure: Figure) -> None:
        self._draw_progress(figure, series.make_task_series, series.get_task_axis_title(self.section))

    def _draw_anytime_accuracy(self, figure: Figure) -> None:
        self._draw_progress(figure, series.make_anytime_series, "Training images seen")

    def _draw_progress(
        self, figure: Figure, make_series: Callable[[SeedGroup, str], Series], x_title: str
    ) -> None:
        [axes], legend = self._add_panels(figure, 1), {}
        for group in self.groups:
            curve = make_series(group, self.section.spread)
            style = self._get_style(group.label) | {"markevery": len(curve.x) // 20 + 1}
            legend[group.display_label] = draw_band(axes, curve, style)
        axes.set(xlabel=x_title, ylabel="Accuracy (%)", title=self._title)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        clip_to_percent(axes)
        add_legend(figure, legend)

    def _draw_accuracy_matrices(self, figure: Figure) -> None:
        column_count = min(len(self.groups), 6 if self.layout.side_by_side else 3)
        row_count = math.ceil(len(self.groups) / column_count)
        panel_width = min((self.layout.width - 0.8) / column_count, PANEL_HEIGHT)
        figure.set_figheight(0.5 + row_count * (panel_width + 0.3))
        panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(self.groups))]
        for axes, group in zip(panels, self.groups, strict=True):
            matrix = series.compute_accuracy_matrix(group)
            extent = (0.5, len(matrix) + 0.5, len(matrix) + 0.5, 0.5)
            image = axes.imshow(matrix, vmin=0, vmax=100, extent=extent, interpolation="none")
            axes.set_title(wrap_label(group.display_label, panel_width))
            axes.locator_params(integer=True, nbins=4)
            axes.grid(False)
        figure.colorbar(image, ax=panels, label="Accuracy (%)", shrink=0.8, aspect=15 * row_count)
        figure.supxlabel(f"Scored task ({self._title})")
        figure.supylabel("After task")

    def _draw_bytes(self, figure: Figure) -> None:
        axes, legend = figure.subplots(), {}
        categories = series.get_plotted_categories(self.section)
        left = np.zeros(len(self.groups))
        largest = max(sum(group.bytes_by_category[c] for c in categories) for group in self.groups)
        unit = select_unit(largest)
        for category, title in categories.items():
            sizes = np.array([group.bytes_by_category[category] for group in self.groups]) / UNITS[unit]
            if sizes.any():
                index = list(Category).index(category)
                color = CATEGORY_COLORS[category]
                bars = axes.barh(
                    range(len(sizes)), sizes, left=left, color=color, hatch=HATCHES[index % len(HATCHES)]
                )
                legend[title] = bars[0]
                left = left + sizes
        figure.set_figheight(0.6 + self._label_bars(axes, [group.display_label for group in self.groups]))
        axes.set(xlabel=f"Memory after the last task ({unit})", title=self._title)
        add_legend(figure, legend)

    def _draw_compute(self, figure: Figure) -> None:
        is_shared = [any(map(has_shared_time, group.finished)) for group in self.groups]
        costs: dict[str, Callable[[SeedGroup], float]] = {
            "Training\n(GMACs)": lambda group: group.average_total("train_macs") / 1e9,
            "Inference\n(MMACs)": lambda group: group.average_last_task("inference_macs") / 1e6,
            "Training\ntime (s)": lambda group: group.average_total("train_seconds"),
        }
        colors = [self._get_style(group.label)["color"] for group in self.groups]
        panels = figure.subplots(1, len(costs), sharey=True)
        for axes, (title, get_cost) in zip(panels, costs.items(), strict=True):
            bars = axes.barh(range(len(colors)), list(map(get_cost, self.groups)), color=colors)
            axes.locator_params(axis="x", nbins=4 if self.layout.side_by_side else 2)
            axes.set_xlabel(title.replace("\n", " ") if self.layout.side_by_side else title)
            axes.grid(False, axis="y")
        panels[-1].bar_label(bars, ["shared" * flag for flag in is_shared], padding=2, fontsize=6)
        figure.set_figheight(
            0.95 + self._label_bars(panels[0], [group.display_label for group in self.groups])
        )
        figure.suptitle(self._title)

    def _draw_accuracy_vs_inference_cost(self, figure: Figure) -> None:
        panels, legend = self._add_panels(figure, 2, y=True), {}
        for group in self.groups:
            curve, style = series.make_operating_curve(group), self._get_style(group.label)
            accuracy, order = np.array(curve.accuracy), np.argsort(curve.macs)
            for axes, cost in zip(
                panels, (np.divide(curve.macs, 1e6), np.array(curve.latency_ms)), strict=True
            ):
                axes.plot(cost[order], accuracy[order], fillstyle="none", **style)
                [legend[group.display_label]] = axes.plot(cost[0], accuracy[0], **style)
        is_shared = any(has_shared_time(record) for group in self.groups for record in group.finished)
        panels[0].set(xlabel="MMACs per image", ylabel=AXIS_TITLES["last_accuracy"])
        panels[1].set(xlabel=f"Latency at batch size 1 (ms{', shared device' * is_shared})")
        if not self.layout.side_by_side:
            panels[1].set(ylabel=AXIS_TITLES["last_accuracy"])
        figure.suptitle(self._title)
        add_legend(figure, legend)

    def _label_bars(self, axes: Axes, labels: Sequence[str]) -> float:
        """Name the horizontal bars of `axes` with `labels`, and return their height in inches."""
        texts = [wrap_label(label, 0.35 * self.layout.width) for label in labels]
        axes.set_yticks(range(len(texts)), texts)
        axes.set_ylim(len(texts) - 0.5, -0.5)
        axes.grid(False, axis="y")
        return len(texts) * (0.06 + 0.12 * max(text.count("\n") + 1 for text in texts))
