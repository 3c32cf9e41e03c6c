"""The commands `report`, `leaderboard` and `runs`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cilbench.api import results
from cilbench.cli.overrides import split_budgets, split_commas
from cilbench.cli.parameters import Budgets, Reference, Verbose
from cilbench.errors import InputError

if TYPE_CHECKING:
    from cilbench.reporting.report import Report


class ReportFormat(StrEnum):
    """The `--format` of a report."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    LATEX = "latex"
    HTML = "html"


class Spread(StrEnum):
    """What follows "±": the standard deviation, or half the 95% confidence interval."""

    STD = "std"
    CI = "ci"


class PlotWidth(StrEnum):
    """The width of a figure on a two-column page."""

    COLUMN = "column"
    PAGE = "page"


Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A directory that `run` wrote to.")]
OutputFormat = Annotated[ReportFormat, typer.Option("--format", help="The output format.")]
StrategyFilter = Annotated[
    list[str] | None,
    typer.Option("--strategy", metavar="A,B", help="Show only these strategies or variants."),
]
SpreadOption = Annotated[Spread, typer.Option(help="Standard deviation, or 95% confidence interval.")]


@results.pause_garbage_collection()
def print_report(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Directories of records.")],
    output_format: OutputFormat = ReportFormat.TABLE,
    strategy: StrategyFilter = None,
    budget: Budgets = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="NAME", help="Pair every row with this one.")
    ] = None,
    spread: SpreadOption = Spread.STD,
    reference: Reference = False,
    all_versions: Annotated[
        bool, typer.Option("--all-versions", help="Also show runs of a strategy's older code.")
    ] = False,
    verbose: Verbose = False,
    plots: Annotated[list[str] | None, typer.Option(metavar="png,pdf,svg", help="Also save figures.")] = None,
    plot_width: Annotated[PlotWidth, typer.Option(help="The figures' width in a paper.")] = PlotWidth.COLUMN,
    plot_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget of the figures that show only one.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where figures go. By default, the first DIR.")
    ] = None,
) -> None:
    """Compare recorded runs, as tables and figures."""
    if not plots and (out or plot_budget):
        raise InputError("--out and --plot-budget apply to figures; expected --plots too, as in --plots pdf")
    report = results.report(
        *directories,
        strategy=split_commas(strategy),
        budget=split_budgets(budget),
        baseline=baseline,
        spread=spread.value,
        reference=reference,
        all_versions=all_versions,
    )
    if plots:
        saved = report.save_plots(
            out or directories[0], split_commas(plots), width=plot_width.value, budget=plot_budget
        )
        _print_notes([f"Plot: {path}" for path in saved.paths])
        if saved.omitted_labels:
            _print_notes(
                [f"The figures omit {'; '.join(saved.omitted_labels)}. Select rows with --strategy."]
            )
    _print_rendered(report, output_format, verbose)


def print_leaderboard(
    suite: Annotated[str | None, typer.Argument(metavar="[SUITE]", help="Only this built-in suite.")] = None,
    output_format: OutputFormat = ReportFormat.TABLE,
    strategy: StrategyFilter = None,
    budget: Budgets = None,
    spread: SpreadOption = Spread.STD,
    verbose: Verbose = False,
) -> None:
    """Show the baselines that ship with cilbench."""
    report = results.leaderboard(
        suite, strategy=split_commas(strategy), budget=split_budgets(budget), spread=spread.value
    )
    _print_rendered(report, output_format, verbose)


@results.pause_garbage_collection()
def list_runs(directory: Directory) -> None:
    """List the runs, with their start time and whether their code is current."""
    from cilbench.reporting.run_listing import get_code_states, make_run_table
    from cilbench.reporting.terminal import print_table

    records = results.read_records(directory)
    print_table(make_run_table(records, get_code_states(records)))


def show_run(
    directory: Directory,
    run_id: Annotated[str, typer.Argument(metavar="ID", help="A run's id, or its first characters.")],
    source: Annotated[bool, typer.Option("--source", help="Print the strategy's source instead.")] = False,
) -> None:
    """Show one run: its settings, tasks and ledger, and its traceback if it failed."""
    from cilbench.reporting.run_listing import format_run, format_source, get_code_states
    from cilbench.reporting.terminal import supports_styles

    records = results.read_records(directory)
    [record] = results.find_runs(records, [run_id])
    if not source:
        print(format_run(record, get_code_states(records)[record.id], styled=supports_styles()), end="")
    elif record.strategy_source:
        print(format_source(record), end="")
    else:
        raise InputError(f"run {record.id} of {record.strategy_version} has no stored source")


def delete_runs(
    directory: Directory,
    run_ids: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Run ids, or their first characters.")
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """Delete runs' records and saved models, after listing them and asking."""
    from cilbench.reporting.run_listing import get_code_states, make_run_table
    from cilbench.reporting.tables import sanitize_text
    from cilbench.reporting.terminal import print_table

    records = results.read_records(directory)
    selected = results.find_runs(records, run_ids)
    paths = results.find_run_files(directory, selected)
    print_table(make_run_table(selected, get_code_states(records)))
    print(*(sanitize_text(str(path)) for path in paths), sep="\n")
    if not yes:
        typer.confirm(f"Delete these {len(paths)} file(s)?", abort=True)
    for path in paths:
        path.unlink()
    print(f"Deleted {len(paths)} file(s).")


def _print_rendered(report: "Report", output_format: ReportFormat, verbose: bool) -> None:
    from cilbench.reporting.exports import generate_json
    from cilbench.reporting.notes import get_warnings
    from cilbench.reporting.terminal import supports_styles

    if output_format is ReportFormat.JSON:  # It is as large as the records, so it is streamed.
        sys.stdout.writelines(generate_json(report.sections))
    else:
        print(report.render(output_format.value, verbose=verbose, styled=supports_styles()), end="")
    if output_format in (ReportFormat.JSON, ReportFormat.CSV, ReportFormat.LATEX):  # These show no notes.
        _print_notes([warning for section in report.sections for warning in get_warnings(section)])


def _print_notes(notes: list[str]) -> None:
    from cilbench.reporting.tables import sanitize_text

    for note in notes:
        print(sanitize_text(note), file=sys.stderr)
