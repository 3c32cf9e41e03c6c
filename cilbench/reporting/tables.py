"""The tables of a report, independent of the output format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from cilbench.reporting.grouping import SeedGroup
from cilbench.reporting.statistics import Estimate

MISSING = "-"
REFERENCE_MARK = "†"


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A table cell with more than text.

    Attributes:
        text: A label or a number.
        spread: The number after "±", if any.
        rank: 1 for the best value of its column, 2 for the second best, and otherwise 0.
        group: The runs behind the cell, which the HTML report opens on a click.
        budget: The number by which the HTML report sorts and filters a cell that names a size or a budget.
    """

    text: str
    spread: str = ""
    rank: int = 0
    group: SeedGroup | None = None
    budget: int | None = None

    @property
    def has_one_integer_digit(self) -> bool:
        """Whether the cell is a result below 10, which needs padding to line up with the others."""
        return self.group is not None and re.fullmatch(r"\d\.\d\d", self.text) is not None

    def __str__(self) -> str:
        return f"{self.text} ±{self.spread}" if self.spread else self.text


@dataclass(frozen=True, kw_only=True)
class ColumnGroup:
    """A `title` above `span` adjacent columns."""

    title: str
    span: int


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table of text.

    Attributes:
        title: What the table shows.
        headers: One for each column.
        rows: The cells of each row.
        text_columns: The number of leading columns that hold text. The others hold numbers.
        name: Identifies the table within its section, in a LaTeX label.
        caption: Sentences that explain the numbers.
        column_groups: Headers above the numeric columns, which together span them all.
        footer_rows: Rows below a rule, which are not ranked.
    """

    title: str = ""
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    text_columns: int
    name: str = ""
    caption: str = ""
    column_groups: Sequence[ColumnGroup] = ()
    footer_rows: Sequence[Sequence[str | Cell]] = ()

    @property
    def group_starts(self) -> list[int]:
        """The index of the first column of each of `column_groups`."""
        return list(accumulate((group.span for group in self.column_groups), initial=self.text_columns))[:-1]

    @property
    def column_group_by_index(self) -> list[str]:
        """The group of each column, or "" for a column in none."""
        groups = [group.title for group in self.column_groups for _ in range(group.span)]
        return [""] * (len(self.headers) - len(groups)) + groups

    @property
    def has_ranks(self) -> bool:
        """Whether a cell is marked as the best."""
        return any(as_cell(cell).rank for row in self.rows for cell in row)


def as_cell(cell: str | Cell) -> Cell:
    """Return `cell` as a `Cell`."""
    return Cell(text=cell) if isinstance(cell, str) else cell


def make_estimate_cell(estimate: Estimate | None, spread: str, group: SeedGroup | None = None) -> Cell:
    """Return the cell of `estimate` with its `spread`, "std" or "ci". It links to `group`."""
    if estimate is None:
        return Cell(text=MISSING, group=group)
    width = estimate.get_spread(spread)
    return Cell(text=f"{estimate.mean:.2f}", spread="" if width is None else f"{width:.2f}", group=group)


def sanitize_text(text: str) -> str:
    """Return `text` with spaces for the control characters that could end a cell or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
