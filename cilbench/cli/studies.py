"""The commands `probe`, `search` and `clone`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from cilbench.api import studies
from cilbench.cli.overrides import parse_overrides, split_commas
from cilbench.cli.parameters import Budgets, Data, Format, Seeds, Settings, Strategies, SuiteName, TableFormat

OutputDirectory = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="By default, a directory in results.")
]


def probe_backbone(
    suite: SuiteName,
    strategy: Strategies = None,
    budget: Budgets = None,
    seed: Seeds = None,
    data: Data = None,
    settings: Settings = None,
    out: OutputDirectory = None,
    output_format: Format = TableFormat.TABLE,
) -> None:
    """Measure how much each block of a backbone changes from task to task, and suggest a split."""
    overrides = parse_overrides(settings, strategies=strategy, budgets=budget, seeds=seed, data=data)
    with redirect_stdout(sys.stderr):
        result = studies.run_probe_study(suite, overrides, out=out)
    _print_result(result, output_format, text_columns=0)


def search_backbones(
    suite: SuiteName,
    strategy: Strategies = None,
    budget: Budgets = None,
    seed: Seeds = None,
    data: Data = None,
    settings: Settings = None,
    trials: Annotated[int, typer.Option(metavar="N", help="Trials of each search method.")] = 20,
    out: OutputDirectory = None,
    output_format: Format = TableFormat.TABLE,
) -> None:
    """Search for a width and filter groups under the budget, on the first task's training data."""
    overrides = parse_overrides(settings, strategies=strategy, budgets=budget, seeds=seed, data=data)
    with redirect_stdout(sys.stderr):
        result = studies.run_search_study(suite, overrides, trials=trials, out=out)
    _print_result(result, output_format, text_columns=2)


def clone_classes(
    zoo: Annotated[
        list[Path], typer.Argument(metavar="ZOO...", help="Saved models, or directories of them.")
    ],
    data: Annotated[str, typer.Option(metavar="NAME|PATH", help="The data set to train and score on.")],
    classes: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="All the classes of the result.")
    ] = None,
    package: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start from this package instead.")
    ] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Remove these classes' clones.")
    ] = None,
    refit: Annotated[
        int | None, typer.Option(metavar="N", help="Refit adapters and heads on N images per class.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also score ensembling and fine-tuning.")
    ] = False,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as size=0.1.")
    ] = None,
    out: OutputDirectory = None,
    output_format: Format = TableFormat.TABLE,
) -> None:
    """Add classes to a trained model by cloning them from other models."""
    result = studies.run_clone_study(
        zoo,
        data,
        parse_overrides(settings),
        classes=split_commas(classes),
        package=package,
        revoke=split_commas(revoke),
        refit=refit,
        compare=compare,
        out=out,
    )
    _print_result(result, output_format, text_columns=1)


def _print_result(result: studies.StudyResult, output_format: TableFormat, *, text_columns: int) -> None:
    from cilbench.reporting.tables import sanitize_text
    from cilbench.reporting.terminal import print_frame

    is_json = output_format is TableFormat.JSON
    if is_json:
        print(result.table.to_json(orient="records", indent=2))
    else:
        print_frame(result.table, text_columns=text_columns)
    print(*map(sanitize_text, result.notes), sep="\n", file=sys.stderr if is_json else sys.stdout)
