"""The `data` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cilbench.api.data import describe_data
from cilbench.cli.overrides import parse_overrides
from cilbench.cli.parameters import Format, Settings, TableFormat


def print_data_summary(
    data: Annotated[str, typer.Argument(metavar="PATH", help="A directory, a file, or a data set's name.")],
    settings: Settings = None,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Save sample images of each class.")
    ] = None,
    output_format: Format = TableFormat.TABLE,
) -> None:
    """Show how a data set is read: its layout, classes, split and pixels."""
    summary = describe_data(data, **{"sheet": sheet} | parse_overrides(settings))
    print(json.dumps(asdict(summary), indent=2) if output_format is TableFormat.JSON else summary)
