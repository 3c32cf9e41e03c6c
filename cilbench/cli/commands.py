"""The `cilbench` program: its commands, global options and exit codes."""

import sys
from typing import Annotated

import typer

from cilbench.cli import authoring, data, experiments, results, studies
from cilbench.errors import InputError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("run")(experiments.run_suite)
app.command("plan")(experiments.plan_suite)
app.command("report")(results.print_report)
app.command("data")(data.print_data_summary)
app.command("leaderboard")(results.print_leaderboard)
app.command("new")(authoring.create_strategy)
app.command("check")(authoring.check_strategy)
app.command("list")(authoring.list_components)
app.command("probe")(studies.probe_backbone)
app.command("search")(studies.search_backbones)
app.command("clone")(studies.clone_classes)

runs_app = typer.Typer(help="List, inspect and delete recorded runs.", no_args_is_help=True)
runs_app.command("list")(results.list_runs)
runs_app.command("show")(results.show_run)
runs_app.command("delete")(results.delete_runs)
app.add_typer(runs_app, name="runs")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"cilbench {version('cilbench')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Class-incremental learning, compared at equal bytes."""


def main() -> None:
    """Run the program. Bad input exits with status 2, and an operating system error with status 1."""
    # Windows would otherwise write a redirected report in a legacy code page.
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="cilbench")
    except (InputError, OSError) as error:
        print(f"cilbench: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
