"""The short ranked summary at the end of `cilbench run`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len
from rich.text import Text

from cilbench.budgets.forms import Budget, get_sort_key
from cilbench.reporting import notes
from cilbench.reporting.grouping import get_priority
from cilbench.reporting.main_tables import get_budgets, make_main_table
from cilbench.reporting.section import Section
from cilbench.reporting.tables import REFERENCE_MARK, Cell, Table, as_cell, sanitize_text
from cilbench.reporting.terminal import BEST_MARK, render_table

MAX_LINES = 25
EXTRA_LINES_FOR_BOTH_UNITS = 15
"""For a protocol with one table at equal exemplar counts and one at equal bytes."""
MIN_ROWS = 3
"""Warnings give way before a table gets fewer rows than this."""
MAX_WARNINGS = 4
MAX_WARNING_LENGTH = 400


@dataclass(frozen=True, kw_only=True)
class _Limits:
    sections: int
    rows: int
    warnings: int


def render_run_summary(
    sections: Sequence[Section], closing_lines: Sequence[str], *, width: int, styled: bool = False
) -> str:
    """Return the ranked tables of `sections`, shortened to `MAX_LINES` lines on the screen.

    Args:
        sections: One for each protocol of the run.
        closing_lines: The paths that were written, and the next command.
        width: The terminal's width in characters, at which it wraps a line.
        styled: Whether to use ANSI styles.
    """
    summaries = [_SectionSummary(section, width) for section in sections]
    has_both_units = len({section.comparison.protocol.id for section in sections[:2]}) < len(sections[:2])
    max_lines = MAX_LINES + EXTRA_LINES_FOR_BOTH_UNITS * has_both_units
    for limits in _generate_limits(len(sections)):
        lines = [line for summary in summaries[: limits.sections] for line in summary.render(limits, styled)]
        if omitted_count := len(sections) - limits.sections:
            lines.append(f"{omitted_count} more protocol(s) are in the report.")
        lines += map(sanitize_text, closing_lines)
        if sum(math.ceil(Text.from_ansi(line).cell_len / width) or 1 for line in lines) <= max_lines:
            break
    return "\n".join(lines) + "\n"


def _generate_limits(section_count: int) -> Iterator[_Limits]:
    for sections in range(min(section_count, 2), 0, -1):
        for rows in range(MAX_LINES, MIN_ROWS - 1, -1):
            yield _Limits(sections=sections, rows=rows, warnings=MAX_WARNINGS)
        for warnings in range(MAX_WARNINGS - 1, 0, -1):
            yield _Limits(sections=sections, rows=MIN_ROWS, warnings=warnings)


class _SectionSummary:
    """The main table of `section`, with the columns that fit in `width` characters."""

    def __init__(self, section: Section, width: int) -> None:
        self.section = section
        self.warnings = notes.get_warnings(section)
        self.budgets = self._sort_budgets()
        self.has_spread = True
        while self._measure_width() > width and (self.has_spread or len(self.budgets) > 1):
            if self.has_spread:
                self.has_spread = False
            else:
                self.budgets.pop()
        self.table = self._make_table()

    def render(self, limits: _Limits, styled: bool) -> list[str]:
        """Return the section's lines within `limits`, with ANSI styles if `styled`."""
        ranking = self.section.ranking
        labels = ranking.select_labels(list(ranking.groups), limits.rows)
        rows = [row for row in self.table.rows if _get_label(row) in labels]
        # Published rows have no label, and get the lines that the runs leave.
        footer_rows = [row for row in self.table.footer_rows if _get_label(row) in ("", *labels)]
        table = replace(self.table, rows=rows, footer_rows=footer_rows[: limits.rows - len(rows)])
        warnings = [
            warning if len(warning) <= MAX_WARNING_LENGTH else f"{warning[:MAX_WARNING_LENGTH]}..."
            for warning in self.warnings[: limits.warnings]
        ]
        omitted_counts = {
            "row(s)": _count_rows(self.table) - _count_rows(table),
            "budget(s)": len(get_budgets(self.section)) - len(self.budgets),
            "warning(s)": len(self.warnings) - len(warnings),
        }
        omitted = ", ".join(f"{count} more {what}" for what, count in omitted_counts.items() if count)
        legend = [
            f"Accuracy in %; {BEST_MARK} best" if table.has_ranks else "Accuracy in %",
            f"{REFERENCE_MARK} leaderboard"
            if any(g.reference_seeds for g in self.section.comparison.groups)
            else "",
            "± standard deviation" if any(as_cell(c).spread for row in table.rows for c in row) else "",
            f"the report has {omitted}" if omitted else "",
        ]
        closing = ["; ".join(filter(None, legend)) + ".", ranking.describe_leader(), *warnings]
        return [
            sanitize_text(self.section.heading),
            *render_table(table, styled=styled),
            *map(sanitize_text, filter(None, closing)),
            "",
        ]

    def _sort_budgets(self) -> list[Budget | None]:
        """Return the budgets, those to omit first at the end: the leaderboard's, then the smallest."""
        comparison = self.section.comparison
        local_budgets = {group.budget for group in comparison.groups if any(get_priority([group]))}
        return sorted(
            get_budgets(self.section),
            key=lambda budget: (
                budget == comparison.main_budget,
                budget in local_budgets,
                get_sort_key(budget),
            ),
            reverse=True,
        )

    def _make_table(self) -> Table:
        table = make_main_table(self.section, sorted(self.budgets, key=get_sort_key))
        positions = {label: str(index) for index, label in enumerate(self.section.ranking.ranked, 1)}

        def convert_row(row: Sequence[str | Cell]) -> list[Cell]:
            cells = [as_cell(cell) if self.has_spread else replace(as_cell(cell), spread="") for cell in row]
            group = cells[0].group
            return [Cell(text=positions.get(group.label, "") if group else "", group=group), *cells]

        return replace(
            table,
            headers=["#", *table.headers],
            rows=list(map(convert_row, table.rows)),
            footer_rows=list(map(convert_row, table.footer_rows)),
            text_columns=table.text_columns + 1,
        )

    def _measure_width(self) -> int:
        table = self._make_table()
        return max(map(cell_len, render_table(replace(table, rows=table.rows[:MAX_LINES]))))


def _get_label(row: Sequence[str | Cell]) -> str:
    group = as_cell(row[0]).group
    return group.label if group else ""


def _count_rows(table: Table) -> int:
    return len(table.rows) + len(table.footer_rows)
