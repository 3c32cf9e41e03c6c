"""Strategies, backbones and data sets that installed packages add through entry points."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from cilbench.errors import InputError

Group = Literal["strategies", "backbones", "datasets"]


@cache
def _get_entry_points(group: Group) -> list[EntryPoint]:
    return list(entry_points(group=f"cilbench.{group}"))


def get_entry_point_names(group: Group) -> list[str]:
    """Return the sorted names that installed packages declare in `cilbench.GROUP`, importing none."""
    return sorted({entry.name for entry in _get_entry_points(group)})


def _find_entry_point(group: Group, name: str) -> EntryPoint:
    entry, *conflicts = {
        entry.value: entry for entry in _get_entry_points(group) if entry.name == name
    }.values()
    if conflicts:
        raise InputError(f"{entry.value} and {conflicts[0].value} are both installed as {name!r}; remove one")
    return entry


def load(group: Group, name: str) -> Any:
    """Import the entry point `name` of `group`. No other is imported, so a broken one affects only itself."""
    entry = _find_entry_point(group, name)
    try:
        return entry.load()
    except Exception as error:
        raise InputError(
            f"{name!r} is installed as {entry.value}, which does not import: {error!r}"
        ) from error
