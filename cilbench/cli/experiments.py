"""The commands `run` and `plan`."""

import json
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from cilbench.api import experiments
from cilbench.cli.debugging import print_tracebacks
from cilbench.cli.overrides import parse_overrides, split_commas
from cilbench.cli.parameters import (
    Budgets,
    Data,
    Debug,
    Format,
    Reference,
    Seeds,
    Settings,
    Strategies,
    SuiteName,
    TableFormat,
    Verbose,
)
from cilbench.errors import InputError

DEFAULT_TERMINAL_SIZE = (120, 25)
"""Columns and lines, for output that is redirected."""
MAX_LISTED_PLOTS = 2


def run_suite(
    suite: SuiteName,
    strategy: Strategies = None,
    budget: Budgets = None,
    seed: Seeds = None,
    data: Data = None,
    settings: Settings = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, results/SUITE.")] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Concurrent runs, sharing the cores and GPUs.")
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run only shard I of N.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on this Ray cluster.")] = None,
    save_model: Annotated[bool, typer.Option("--save-model", help="Write each final model.")] = False,
    log: Annotated[
        list[str] | None, typer.Option(metavar="tensorboard,wandb", help="Also log the runs there.")
    ] = None,
    reference: Reference = False,
    verbose: Verbose = False,
    debug: Debug = False,
) -> None:
    """Train a suite's unfinished runs, and rank the strategies."""
    with print_tracebacks(debug):
        result = experiments.execute_suite(
            suite,
            parse_overrides(settings, strategies=strategy, budgets=budget, seeds=seed, data=data),
            out=out,
            reference=reference,
            debug=debug,
            jobs=jobs,
            shard=shard,
            ray=ray,
            save_model=save_model,
            log=split_commas(log),
        )
    _print_summary(result, reference=reference, verbose=verbose)
    if any(record.status == "failed" for record in result.records):
        raise typer.Exit(1)


def plan_suite(
    suite: SuiteName,
    strategy: Strategies = None,
    budget: Budgets = None,
    seed: Seeds = None,
    data: Data = None,
    settings: Settings = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Add time and memory, from a few steps.")
    ] = False,
    output_format: Format = TableFormat.TABLE,
    debug: Debug = False,
) -> None:
    """Show each strategy's bytes and buffer size, without training."""
    from cilbench.reporting.terminal import print_plan

    overrides = parse_overrides(settings, strategies=strategy, budgets=budget, seeds=seed, data=data)
    with print_tracebacks(debug), redirect_stdout(sys.stderr):  # A user's strategy may print.
        plan = experiments.plan_suite(suite, overrides, estimate=estimate)
        print(*plan.data_summary, sep="\n")
    if output_format is TableFormat.JSON:
        print(json.dumps(plan.rows, indent=2))
    else:
        print_plan(plan.rows)


def _print_summary(result: experiments.SuiteResult, *, reference: bool, verbose: bool) -> None:
    from cilbench.reporting.run_summary import render_run_summary
    from cilbench.reporting.terminal import supports_styles

    if not result.records:
        print("This shard has no runs: the suite has fewer runs than shards.")
        return
    report, directory = result.make_report(reference=reference), result.output_directory
    try:
        paths = report.save_plots(directory, "png", width="page", only_main=True).paths
    except InputError as error:  # The records matter more than the plot.
        print(f"The plot was not saved: {error}", file=sys.stderr)
        paths = []
    closing_lines = [f"Plot: {path}" for path in paths[:MAX_LISTED_PLOTS]]
    if failed_ids := [record.id for record in result.records if record.status == "failed"]:
        next_arguments = ["runs", "show", str(directory), failed_ids[0]]
    else:
        next_arguments = ["report", str(directory), *["--reference"] * reference]
    closing_lines.append(f"Next: cilbench {shlex.join(next_arguments)}")
    if verbose:
        print(report.render(verbose=True, styled=supports_styles()), *closing_lines, sep="\n")
    else:
        width = shutil.get_terminal_size(DEFAULT_TERMINAL_SIZE).columns
        print(
            render_run_summary(report.sections, closing_lines, width=width, styled=supports_styles()), end=""
        )
