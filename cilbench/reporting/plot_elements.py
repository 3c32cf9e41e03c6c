"""The bands, axes and legends that the figures share."""

import math
from collections.abc import Mapping
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from cilbench.budgets.units import UNITS
from cilbench.reporting.series import Series
from cilbench.reporting.tables import sanitize_text

MAX_SIZE_TICKS = 6
LINE_HEIGHT = 0.15
CHARACTER_WIDTH = 0.052
"""These two sizes are in inches."""


def draw_band(axes: Axes, curve: Series, style: dict[str, Any]) -> Line2D:
    """Draw `curve` with a band over its seeds. A point whose neighbors have no band gets an error bar."""
    x, y, spread = np.array(curve.x), np.array(curve.y), np.array(curve.spread)
    has_spread = spread > 0
    padded = np.pad(has_spread, 1)
    is_isolated = has_spread & ~padded[:-2] & ~padded[2:]
    axes.fill_between(
        x, y - spread, y + spread, where=has_spread, color=style["color"], alpha=0.18, linewidth=0
    )
    if is_isolated.any():
        axes.errorbar(
            x[is_isolated], y[is_isolated], spread[is_isolated], fmt="none", color=style["color"], capsize=2
        )
    [line] = axes.plot(x, y, **style)
    if len(x) == 1:
        line.set_linestyle("")
    return line


def set_size_axis(axes: Axes) -> None:
    """Make the x axis, in bytes, logarithmic, with up to `MAX_SIZE_TICKS` ticks such as "512 KiB"."""
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    if high / low < 4:
        factor = UNITS[select_unit(high)]
        locator = MaxNLocator(MAX_SIZE_TICKS - 2, steps=[1, 2, 4, 5, 10])
        ticks = [factor * tick for tick in locator.tick_values(low / factor, high / factor)]
    else:
        exponents = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
        ticks = [2**exponent for exponent in exponents[:: math.ceil(len(exponents) / MAX_SIZE_TICKS)]]
    units = {tick: select_unit(high if high / low < 4 else tick) for tick in ticks if low <= tick <= high}
    axes.set_xticks(list(units), [f"{tick / UNITS[unit]:g} {unit}" for tick, unit in units.items()])
    axes.xaxis.set_minor_locator(NullLocator())


def select_unit(size: float) -> str:
    """Return the binary unit for an axis that reaches `size` bytes."""
    return next((unit for unit in ("GiB", "MiB") if size >= UNITS[unit]), "KiB")


def clip_to_percent(axes: Axes) -> None:
    """Keep the y axis of `axes` between 0 and 100."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, 0), min(high, 101))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def wrap_label(label: str, width: float) -> str:
    """Return `label` in lines of about `width` inches."""
    return fill(sanitize_text(label), max(int(width / CHARACTER_WIDTH), 8), break_on_hyphens=False)


def add_legend(figure: Figure, artists: Mapping[str, Artist]) -> None:
    """Add a legend of `artists` by label below the panels, and make `figure` taller by its height."""
    handle_width, width = 0.45, figure.get_figwidth()
    texts = [wrap_label(label, 3.1 - handle_width) for label in artists]
    entry_width = handle_width + CHARACTER_WIDTH * max(
        len(line) for text in texts for line in text.split("\n")
    )
    row_count = math.ceil(len(texts) / max(int(width / entry_width), 1))
    column_count = math.ceil(len(texts) / row_count)
    extra_lines = sum(text.count("\n") for text in texts) / column_count
    figure.legend(
        artists.values(),
        texts,
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
        handlelength=2.4,
        handletextpad=0.5,
        columnspacing=1,
        labelspacing=0.3,
    )
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (row_count + extra_lines) + 0.1)
