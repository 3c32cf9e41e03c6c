"""The names under which a saved model stores classes. They do not depend on a class's module.

A class of cilbench is stored as `cilbench.ClassName`, so it can move freely. Renaming one needs a line in
`migrations.RENAMED_TYPES`; `tests/formats/3/type_names.txt` lists the names, and a test enforces that.
"""

import importlib
import pkgutil
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from cilbench.budgets.encodings import Encodings
from cilbench.registry.code_graph import CodeGraph

PACKAGE_PREFIX = "cilbench."
_PACKAGES = ("cilbench.memory", "cilbench.networks", "cilbench.strategies")


@cache
def get_registered_types() -> dict[type, str]:
    """Return the stored name of each class of cilbench that a saved model may hold."""
    modules = [
        importlib.import_module(found.name)
        for package in _PACKAGES
        for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    ]
    classes = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    return {cls: PACKAGE_PREFIX + cls.__name__ for cls in (*classes, Encodings)}


def get_type_names(graph: CodeGraph) -> dict[type, str]:
    """Return the stored name of each class that a model of the strategy in `graph` may hold.

    These are cilbench's registered classes, the strategy's local classes, and every loaded `nn.Module` class.
    """
    modules = {cls: _format_module_name(cls) for cls in _iterate_subclasses(nn.Module)}
    counts = Counter(cls.__qualname__ for cls in graph.classes)
    local = {
        cls: cls.__qualname__ if counts[cls.__qualname__] == 1 else graph.labels[id(cls)]
        for cls in graph.classes
    }
    return modules | get_registered_types() | local


def _format_module_name(cls: type) -> str:
    is_public = getattr(nn, cls.__name__, None) is cls
    return f"torch.nn.{cls.__name__}" if is_public else f"{cls.__module__}.{cls.__qualname__}"


def _iterate_subclasses(base: Any) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _iterate_subclasses(subclass)
