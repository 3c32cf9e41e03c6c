"""Tables of speed and memory, which the benchmarks record and the manual shows."""

from pathlib import Path

from pydantic import BaseModel

from cilbench.reporting.documents import escape_markdown, render_markdown_table
from cilbench.reporting.tables import MISSING, Cell, Table


class Measurements(BaseModel):
    """The figures that `command` measured in `environment`, by row and then by column."""

    command: str
    environment: str
    row_header: str
    rows: dict[str, dict[str, float]] = {}


def get_measurements_path(record_directory: Path, name: str) -> Path:
    """Return the file of the table `name` below `record_directory`."""
    return record_directory / "measurements" / f"{name}.json"


def format_measurements(path: Path) -> str:
    """Return the Markdown table of the file `path`, with its command and environment."""
    measurements = Measurements.model_validate_json(path.read_bytes())
    columns = list(dict.fromkeys(column for values in measurements.rows.values() for column in values))
    table = Table(
        title="",
        headers=[measurements.row_header, *columns],
        rows=[
            [row, *(Cell(text=_format_figure(values.get(column))) for column in columns)]
            for row, values in measurements.rows.items()
        ],
        text_columns=1,
    )
    caption = f"`{measurements.command}` measured this on {escape_markdown(measurements.environment)}."
    return f"{render_markdown_table(table)}\n\n{caption}"


def _format_figure(value: float | None) -> str:
    """Return `value` with three significant digits, or as a whole number if it is larger."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
