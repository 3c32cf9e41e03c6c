"""The tables, plots and numbers that the project's Markdown pages generate from records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cilbench.errors import InputError, make_unknown_name_error
from cilbench.records.schema import Record, compute_digest
from cilbench.reporting.assembly import ReportOptions, make_sections
from cilbench.reporting.comparisons import compute_paired_difference
from cilbench.reporting.contents import Detail, make_contents
from cilbench.reporting.documents import escape_markdown, get_caption, render_markdown_table
from cilbench.reporting.exports import make_summary_row
from cilbench.reporting.grouping import SeedGroup, has_current_recipe
from cilbench.reporting.notes import get_warnings
from cilbench.reporting.protocols import get_settings, make_table_protocol
from cilbench.reporting.published import find_published_results
from cilbench.reporting.section import Section
from cilbench.reporting.summary import METRIC_TITLES, PRIMARY_METRICS
from cilbench.reporting.tables import MISSING, Cell, Table, make_estimate_cell

INLINE_KINDS = ("value", "difference")
MEASUREMENTS_KIND = "measurements"
"""A block of this kind shows a benchmark's table, and reads no records of runs."""
ARGUMENT_NAMES = ("strategy", "budget", "baseline", "spread", "name", "file", "metric", "columns")
PROTOCOL_PREFIX = "protocol."
DIGEST_KEY = "Source"
"""The PNG metadata key for a digest of a plot's runs. Its pixels vary by platform."""
WHOLE_NUMBER_COLUMNS = ("bytes", "model_bytes", "exemplars", "inference_macs", "train_seconds")
NO_RECORDS = "This track has no records."


@dataclass(frozen=True, kw_only=True)
class Block:
    """A block's `kind`, the `directories` of its records, and its `arguments` by name."""

    kind: str
    directories: list[str]
    arguments: dict[str, str]

    def __post_init__(self) -> None:
        if self.kind not in (kinds := [*_RENDERERS, MEASUREMENTS_KIND]):
            raise make_unknown_name_error("block", self.kind, kinds)
        for name in self.arguments:
            if name not in ARGUMENT_NAMES and not name.startswith(PROTOCOL_PREFIX):
                raise make_unknown_name_error("argument", name, [*ARGUMENT_NAMES, f"{PROTOCOL_PREFIX}KEY"])

    def get_required(self, name: str) -> str:
        """Return the argument `name`, or raise `InputError` if the block lacks it."""
        if name not in self.arguments:
            raise InputError(f"the {self.kind} block has no {name}; expected {name}=VALUE")
        return self.arguments[name]

    def get_list(self, name: str) -> list[str]:
        """Return the comma-separated items of the argument `name`."""
        return list(filter(None, self.arguments.get(name, "").split(",")))


@dataclass(frozen=True, kw_only=True)
class BlockPlot:
    """The figure `name` of `section`, or its main one if `name` is empty, in the PNG file `file_name`."""

    section: Section
    name: str
    file_name: str

    @property
    def digest(self) -> str:
        """A digest of the figure's name and runs."""
        runs = [
            (group.display_label, record.id, [task.accuracy for task in record.tasks])
            for group in self.section.comparison.groups
            for record in group.records
        ]
        return compute_digest([self.name, self.section.spread, self.section.published_strategies, runs])

    def render(self) -> bytes:
        """Return the content of the file."""
        from cilbench.reporting.plots import Plots

        plots = Plots(self.section, width="page")
        if self.name and self.name not in plots.names:
            raise make_unknown_name_error("plot", self.name, plots.names)
        return plots.render(self.name or plots.main_name, "png", metadata={DIGEST_KEY: self.digest})


@dataclass(frozen=True, kw_only=True)
class BlockContent:
    """The Markdown `text` of a block, and the `plots` that it links."""

    text: str
    plots: list[BlockPlot] = field(default_factory=list)


def render_block(block: Block, records: Sequence[Record]) -> BlockContent:
    """Return the content of `block` from `records`, those in its directories."""
    return _RENDERERS[block.kind](block, _filter_by_protocol(block, records))


def _filter_by_protocol(block: Block, records: Sequence[Record]) -> list[Record]:
    expected = {
        name.removeprefix(PROTOCOL_PREFIX): value
        for name, value in block.arguments.items()
        if name.startswith(PROTOCOL_PREFIX)
    }

    def is_selected(record: Record) -> bool:
        settings = get_settings(make_table_protocol(record)) | {"data": record.protocol.data}
        return all(_format_setting(settings.get(key, "unset")) == value for key, value in expected.items())

    return list(filter(is_selected, records)) if expected else list(records)


def _format_setting(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _make_sections(block: Block, records: Sequence[Record]) -> list[Section]:
    if not records:
        raise InputError(
            f"no record matches; expected some in {', '.join(block.directories) or 'a directory'}"
        )
    strategies = block.get_list("strategy")
    options = ReportOptions(
        strategies=strategies + block.get_list("baseline") if strategies else [],
        budgets=block.get_list("budget"),
        baseline=block.arguments.get("baseline") if block.kind != "difference" else None,
        spread=block.arguments.get("spread", "std"),
    )
    protocols = {record.protocol.id: record.protocol for record in records}.values()
    published = {results.title: results for results in map(find_published_results, protocols) if results}
    return make_sections(records, options, published=list(published.values()))


def _make_only_section(block: Block, records: Sequence[Record]) -> Section:
    first, *others = sections = _make_sections(block, records)
    if others:
        headings = "; ".join(section.heading for section in sections)
        raise InputError(f"the records make {len(sections)} tables ({headings}); expected a filter to one")
    return first


def _find_table(section: Section, name: str) -> Table:
    contents = make_contents(section, Detail.VERBOSE, uses_display_names=True)
    tables = {table.name: table for table in contents.tables}
    if name not in tables:
        raise make_unknown_name_error("table", name, tables)
    return tables[name]


def _make_cell(section: Section, group: SeedGroup, column: str) -> Cell:
    """Return `column` of the CSV row of `group`."""
    if column in group.estimates:
        return make_estimate_cell(group.estimates[column], section.spread)
    row = make_summary_row(section, group)
    if column not in row:
        raise make_unknown_name_error("column", column, row)
    if (value := row[column]) is None or isinstance(value, str):
        return Cell(text=value or MISSING)
    is_whole = isinstance(value, int) or column in WHOLE_NUMBER_COLUMNS
    return Cell(text=f"{value:,.0f}" if is_whole else f"{value:.2f}")


def _make_custom_table(section: Section, columns: Sequence[str]) -> Table:
    groups = [group for by_budget in section.ranking.groups.values() for group in by_budget.values()]
    titles = [METRIC_TITLES.get(column, column).replace("_", " ").capitalize() for column in columns]
    return Table(
        title="Results",
        caption=f"Accuracies are in percent. {section.describe_spread()}",
        headers=["Method", "Budget", *(title.replace("macs", "MACs") for title in titles)],
        rows=[
            [
                group.display_label,
                section.budget_labels[group.budget],
                *(_make_cell(section, group, column) for column in columns),
            ]
            for group in groups
        ],
        text_columns=2,
    )


def _format_table(block: Block, section: Section) -> str:
    if columns := block.get_list("columns"):
        table = _make_custom_table(section, columns)
    else:
        table = _find_table(section, block.arguments.get("name", "main"))
    sentences = [f"{table.title}: {section.heading}.", get_caption(table), *get_warnings(section)]
    return f"{render_markdown_table(table)}\n\n{escape_markdown(' '.join(filter(None, sentences)))}"


def _format_plot(plot: BlockPlot) -> str:
    title = (plot.name or "accuracy").replace("-", " ").capitalize()
    return f"![{title} on {escape_markdown(plot.section.comparison.protocol.data)}]({plot.file_name})"


def _format_versions(section: Section) -> str:
    protocol = section.comparison.protocol
    versions = sorted({record.strategy_version for record in section.comparison.records})
    listed = ", ".join(
        f"`{version}`" for version in [f"{protocol.recipe}@{protocol.trainer_version}", *versions]
    )
    return f"The versions in this table are {listed}."


def _render_tables(block: Block, records: Sequence[Record]) -> BlockContent:
    tables = [_format_table(block, section) for section in _make_sections(block, records)]
    return BlockContent(text="\n\n".join(tables))


def _render_plot(block: Block, records: Sequence[Record]) -> BlockContent:
    section = _make_only_section(block, records)
    plot = BlockPlot(
        section=section, name=block.arguments.get("name", ""), file_name=block.get_required("file")
    )
    return BlockContent(text=_format_plot(plot), plots=[plot])


def _get_track_priority(section: Section) -> tuple[bool, bool, int]:
    comparison = section.comparison
    return has_current_recipe(comparison.protocol), comparison.has_equal_storage, len(comparison.groups)


def _render_track(block: Block, records: Sequence[Record]) -> BlockContent:
    """Render the largest table on the test set with its plot, preferring the current recipe."""
    file_name = block.get_required("file")
    test_records = [record for record in records if not record.protocol.validation]
    if not test_records:
        return BlockContent(text=NO_RECORDS)
    section = max(_make_sections(block, test_records), key=_get_track_priority)
    plot = BlockPlot(section=section, name="", file_name=file_name)
    parts = _format_table(block, section), _format_plot(plot), _format_versions(section)
    return BlockContent(text="\n\n".join(parts), plots=[plot])


def _find_group(section: Section, name: str) -> SeedGroup:
    """Return the one group of the strategy or variant `name`. An exact label takes precedence."""
    finished = [group for group in section.comparison.groups if group.finished]
    groups = [group for group in finished if group.label == name] or [
        group for group in finished if name in ("", group.records[0].strategy, group.records[0].variant)
    ]
    if len(groups) != 1:
        found = "; ".join(f"{group.label} at {group.budget}" for group in groups)
        raise InputError(f"strategy {name!r} matches {len(groups)} results ({found}); expected one")
    return groups[0]


def _render_value(block: Block, records: Sequence[Record]) -> BlockContent:
    section, metric = _make_only_section(block, records), block.arguments.get("metric", PRIMARY_METRICS[0])
    group = _find_group(section, block.arguments.get("strategy", ""))
    cell = _make_cell(section, group, metric)
    if cell.text == MISSING:
        raise InputError(f"{group.label} has no {metric}; expected a metric that its runs record")
    return BlockContent(text=escape_markdown(str(cell) if "spread" in block.arguments else cell.text))


def _render_difference(block: Block, records: Sequence[Record]) -> BlockContent:
    section, metric = _make_only_section(block, records), block.arguments.get("metric", PRIMARY_METRICS[0])
    first, second = (_find_group(section, block.get_required(name)) for name in ("strategy", "baseline"))
    if first.budget != second.budget:
        raise InputError(f"the budgets are {first.budget} and {second.budget}; expected equal ones")
    if metric not in first.estimates:
        raise make_unknown_name_error("metric", metric, first.estimates)
    if not (gap := compute_paired_difference(first.scores[metric], second.scores[metric])):
        raise InputError(f"{first.label} and {second.label} have no seed in common; expected one or more")
    return BlockContent(text=str(make_estimate_cell(gap, "ci")))


_RENDERERS: dict[str, Callable[[Block, Sequence[Record]], BlockContent]] = {
    "table": _render_tables,
    "plot": _render_plot,
    "track": _render_track,
    "value": _render_value,
    "difference": _render_difference,
}
