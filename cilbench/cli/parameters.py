"""The arguments and options that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer

from cilbench.api.authoring import get_suite_names


class TableFormat(StrEnum):
    """The `--format` of a command that prints one table."""

    TABLE = "table"
    JSON = "json"


def _complete_suite_name(incomplete: str) -> list[str]:
    return [name for name in get_suite_names() if name.startswith(incomplete)]


SuiteName = Annotated[
    str,
    typer.Argument(
        metavar="SUITE", help="A built-in suite or a TOML file.", autocompletion=_complete_suite_name
    ),
]
Strategies = Annotated[list[str] | None, typer.Option(metavar="A,B", help="Names, or paths of .py files.")]
Budgets = Annotated[
    list[str] | None, typer.Option(metavar="B,B", help="Such as 7.6MiB, 1MiB..8MiB, 20/class or match:der.")
]
Seeds = Annotated[list[str] | None, typer.Option(metavar="0,1", help="Seeds for weights and sampling.")]
Data = Annotated[str | None, typer.Option(metavar="NAME|PATH", help="A data set in place of the suite's.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a suite key.")
]
Format = Annotated[TableFormat, typer.Option("--format", help="The output format.")]
Reference = Annotated[
    bool, typer.Option("--reference", help="Add the leaderboard's matching results, without training them.")
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Print every table.")]
Debug = Annotated[bool, typer.Option("--debug", help="Stop at the first failure, with its full traceback.")]
