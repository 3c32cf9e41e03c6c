"""Tables in a terminal, drawn by Rich."""

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from cilbench.budgets.encodings import DEFAULT_ENCODINGS
from cilbench.budgets.units import format_size
from cilbench.reporting.contents import Contents
from cilbench.reporting.summary import format_settings
from cilbench.reporting.tables import MISSING, Cell, Table, as_cell, sanitize_text

BEST_MARK = "*"
UNLIMITED_WIDTH = 100_000
"""Fitting a table to a narrow terminal would cut digits off, so lines are as long as they need to be."""


def render_table(table: Table, *, styled: bool = False) -> list[str]:
    """Return the lines of `table`, without its title and caption, with ANSI styles if `styled`."""
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    is_grouped = bool(table.column_groups)
    for index, (group, header) in enumerate(zip(table.column_group_by_index, table.headers, strict=True)):
        lines = [group if index in table.group_starts else "", header] if is_grouped else [header]
        # Means line up on the left whether or not a spread or a mark follows them.
        is_left_aligned = index < table.text_columns or is_grouped
        grid.add_column(
            Text("\n".join(map(sanitize_text, lines))), justify="left" if is_left_aligned else "right"
        )
    for row in table.rows:
        grid.add_row(*map(_render_cell, row))
    for row in table.footer_rows:
        grid.add_row(*map(_render_cell, row), style="dim")
    console = Console(width=UNLIMITED_WIDTH, force_terminal=styled, force_jupyter=False)
    with console.capture() as capture:
        console.print(grid)
    return [line.rstrip() for line in capture.get().splitlines()]


def get_terminal_caption(table: Table) -> str:
    """Return the caption of `table`, with the meaning of `BEST_MARK` if the table has it."""
    return f"{f'{BEST_MARK} is the best.' if table.has_ranks else ''} {table.caption}".strip()


def format_table(table: Table, *, styled: bool = False) -> str:
    """Return `table` with its title and caption, with ANSI styles if `styled`."""
    title, caption = sanitize_text(table.title), sanitize_text(get_terminal_caption(table))
    return "\n".join(filter(None, [title, *render_table(table, styled=styled), caption])) + "\n"


def render_terminal(sections: Iterable[Contents], *, styled: bool = False) -> str:
    """Return the contents of `sections` for a terminal, with ANSI styles if `styled`."""
    blocks = []
    for contents in sections:
        blocks.append(sanitize_text(contents.section.heading) + "\n")
        blocks += [format_table(table, styled=styled) for table in contents.tables]
        notes = filter(None, [contents.section.ranking.describe_leader(), *contents.notes])
        blocks.append("".join(f"{sanitize_text(note)}\n" for note in notes))
    return "\n".join(filter(None, blocks))


def supports_styles() -> bool:
    """Return whether stdout is a terminal that shows ANSI styles."""
    return Console().color_system is not None


def print_table(table: Table) -> None:
    """Print `table` on stdout, followed by an empty line."""
    print(format_table(table, styled=supports_styles()))


def print_frame(frame: Any, *, text_columns: int) -> None:
    """Print `frame`, a pandas data frame whose first `text_columns` columns hold text."""
    rows = [list(map(_format_value, row)) for row in frame.itertuples(index=False)]
    headers = [name.replace("_", " ") for name in frame.columns]
    print_table(Table(headers=headers, rows=rows, text_columns=text_columns))


def print_plan(rows: Sequence[dict[str, Any]]) -> None:
    """Print `rows`, the JSON objects of a plan."""
    is_timed = "seconds" in rows[0]
    default_encodings = DEFAULT_ENCODINGS.codec, DEFAULT_ENCODINGS.weights
    is_encoded = any((row["codec"], row["weights"]) != default_encodings for row in rows)

    def make_cells(row: dict[str, Any]) -> list[str]:
        prefix = "~" if row["estimated"] else ""
        options = f" ({format_settings(row['options'])})" if row["options"] else ""
        cost = ["", ""]
        if row.get("seconds"):
            cost = [_format_duration(row["seconds"]), format_size(row["memory_bytes"])]
        return [
            (row["variant"] or row["strategy"]) + options,
            row["backbone"],
            *["{codec}, {weights}".format(**row)] * is_encoded,
            row["budget"] or "unbudgeted",
            _format_plan_bytes(row, prefix),
            f"{prefix}{row['model_bytes']:,}",
            f"{prefix}{row['exemplars']}" if row["fits"] else f"does not fit; needs {row['needs_bytes']:,}",
            *cost * is_timed,
        ]

    text_headers = ["strategy", "backbone", *["stored as"] * is_encoded]
    headers = [
        *text_headers,
        "budget",
        "bytes",
        "model bytes",
        "buffer size",
        *["time per run", "memory"] * is_timed,
    ]
    print_table(Table(headers=headers, rows=list(map(make_cells, rows)), text_columns=len(text_headers)))
    for backbone, image_count in {row["backbone"]: row["backbone_in_images"] for row in rows}.items():
        print(f"One {backbone} costs {image_count} images.")
    if any(row["estimated"] for row in rows):
        print("~ marks an estimate from a dry run: the size may depend on training or on a codec.")
    if is_timed:
        seconds = sum((row["seconds"] or 0) * row["seeds"] for row in rows)
        print(f"About {_format_duration(seconds)} for all seeds on this machine, one run at a time.")


def _format_plan_bytes(row: dict[str, Any], prefix: str) -> str:
    """Return the budget of `row` in bytes, or else the bytes that its run keeps, after `prefix`."""
    return f"{row['budget_bytes']:,}" if row["budget_bytes"] else f"{prefix}{row['total_bytes']:,}"


def _render_cell(cell: str | Cell) -> Text:
    cell = as_cell(cell)
    text = " " * cell.has_one_integer_digit + sanitize_text(str(cell))
    return Text(text + BEST_MARK, style="bold green") if cell.rank == 1 else Text(text)


def _format_value(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return MISSING
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 1 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
