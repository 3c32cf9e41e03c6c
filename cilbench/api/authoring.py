"""Writing and checking a strategy, and listing the available components."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cilbench.suites import BUILTIN_SUITES

if TYPE_CHECKING:
    from cilbench.authoring.conformance import CheckResult

CIFAR_IMAGE_SHAPE = (3, 32, 32)


@dataclass(frozen=True, kw_only=True)
class Components:
    """The names that a suite can use.

    Attributes:
        suites: The description of each built-in suite.
        strategies: The one-line summary of each built-in strategy.
        backbones: The parameter count of each built-in backbone for CIFAR images.
        datasets: The names of the built-in and installed data sets.
        installed: The entry point names in the groups "strategies" and "backbones".
    """

    suites: dict[str, str]
    strategies: dict[str, str]
    backbones: dict[str, int]
    datasets: list[str]
    installed: dict[str, list[str]]


def create_strategy_file(name: str) -> Path:
    """Write `NAME.py`, a working strategy called `name`, in the current directory, and return its path."""
    from cilbench.authoring.template import write_template

    return write_template(name)


def check_strategy(strategy: str, settings: Mapping[str, Any]) -> Iterator[CheckResult]:
    """Yield the result of each conformance check of `strategy`, a name or a file, under suite `settings`."""
    from cilbench.authoring.conformance import check

    return check(strategy, settings)


def get_suite_names() -> list[str]:
    """Return the names of the built-in suites."""
    return list(BUILTIN_SUITES)


def list_components() -> Components:
    """Return the available suites, strategies, backbones and data sets."""
    from cilbench.data.sources import get_dataset_names
    from cilbench.extensions import get_entry_point_names
    from cilbench.networks.backbones import BACKBONES, make_backbone
    from cilbench.registry.discovery import get_builtin_strategies, get_strategy_summary
    from cilbench.suites.loader import load_suite

    return Components(
        suites={name: load_suite(name).description for name in BUILTIN_SUITES},
        strategies={
            name: get_strategy_summary(strategy_class)
            for name, strategy_class in get_builtin_strategies().items()
        },
        backbones={name: make_backbone(name, CIFAR_IMAGE_SHAPE).parameter_count for name in BACKBONES},
        datasets=list(get_dataset_names()),
        installed={group: list(get_entry_point_names(group)) for group in ("strategies", "backbones")},
    )
