"""The commands `new`, `check` and `list`."""

import sys
from typing import Annotated

import typer

from cilbench.api import authoring
from cilbench.cli.debugging import print_tracebacks
from cilbench.cli.overrides import parse_overrides
from cilbench.cli.parameters import Debug, Settings


def create_strategy(name: Annotated[str, typer.Argument(metavar="NAME")]) -> None:
    """Write NAME.py, a working strategy to start from."""
    path = authoring.create_strategy_file(name)
    print(f"Wrote {path}. Next:\n  cilbench check {path}\n  cilbench run quickstart --strategy {path},memo")


def check_strategy(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Or a built-in strategy's name.")],
    settings: Settings = None,
    debug: Debug = False,
) -> None:
    """Test a strategy on digits: budget, learning, repeatability and hidden state."""
    has_failed = False
    with print_tracebacks(debug):
        for result in authoring.check_strategy(file, parse_overrides(settings)):
            has_failed |= bool(result.error)
            status, cause = ("FAILED", f": {result.error}") if result.error else ("ok", "")
            print(f"{status:6} {result.strategy} {result.name}{cause}", flush=True)
            if debug and result.error:
                print(result.traceback, end="", file=sys.stderr)
                break
    if has_failed:
        raise typer.Exit(1)


def list_components() -> None:
    """List the suites, strategies, backbones and data sets."""
    from cilbench.reporting.tables import Table
    from cilbench.reporting.terminal import print_table

    components = authoring.list_components()
    for kind, descriptions in (("suite", components.suites), ("strategy", components.strategies)):
        print_table(Table(headers=[kind, "description"], rows=list(descriptions.items()), text_columns=2))
    print("Those with exemplars can have early exits: --set options.NAME.exits=plain, or imitation.\n")
    rows = [(name, f"{count:,}") for name, count in components.backbones.items()]
    print_table(Table(headers=["backbone", "parameters for CIFAR"], rows=rows, text_columns=1))
    print("Also smallW and parnetW at any width; parnetW-s1, -s2 and -half; and NAME-g4, with 4 groups.")
    print("timm/NAME is any model of the timm package, with its pretrained weights.")
    for group, names in components.installed.items():
        if names:
            print(f"Installed {group}: {', '.join(names)}")
    datasets = ", ".join(components.datasets)
    print(f"Data: {datasets}; a directory of images or parquet files; a .csv or .npz file")
    print("`cilbench data PATH` shows how a data set is read.")
