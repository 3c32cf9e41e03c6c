"""Finding strategies by name or by file."""

import importlib
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path
from types import ModuleType

import cilbench.strategies
from cilbench import extensions
from cilbench.errors import InputError, format_source_location, make_unknown_name_error
from cilbench.registry.user_files import SourceBundle, load_file
from cilbench.training.strategy import Strategy

Origin = str | type | SourceBundle
"""Where a strategy comes from: a name or the path of a file, a class, or a loaded file."""


@cache
def get_builtin_strategies() -> dict[str, type[Strategy]]:
    """Return the built-in strategy classes by name."""
    names = pkgutil.walk_packages(cilbench.strategies.__path__, "cilbench.strategies.")
    modules = [importlib.import_module(found.name) for found in names]
    return {strategy.name: strategy for module in modules for strategy in _find_named_strategies(module)}


def is_builtin(strategy_class: type[Strategy]) -> bool:
    """Return whether `strategy_class` is a built-in strategy itself, and not a subclass of one."""
    return strategy_class in get_builtin_strategies().values()


def snapshot_source(source: str | type) -> Origin:
    """Return `source` in a form that later edits do not change: a file becomes a `SourceBundle`."""
    is_file = isinstance(source, str) and source.endswith(".py")
    return load_file(Path(str(source)).expanduser().resolve()) if is_file else source


def resolve(source: Origin) -> list[type[Strategy]]:
    """Return the strategy classes of `source`. Only a file can have several."""
    source = source if isinstance(source, SourceBundle) else snapshot_source(source)
    if isinstance(source, type):
        if not issubclass(source, Strategy) or "name" not in vars(source):
            raise InputError(f"{source.__name__} must be a subclass of Strategy with a `name` of its own")
        found = [source]
    elif isinstance(source, SourceBundle):
        found = _find_named_strategies(source.load_module())
        if not found:
            location = "".join(map(format_source_location, _find_strategy_classes(source.load_module())[:1]))
            raise InputError(
                f"{source} defines no strategy; it needs a Strategy subclass with its own `name`{location}"
            )
    elif source in get_builtin_strategies():
        return [get_builtin_strategies()[source]]
    elif source in extensions.get_entry_point_names("strategies"):
        found = [extensions.load("strategies", source)]
        if (
            not isinstance(found[0], type)
            or not issubclass(found[0], Strategy)
            or vars(found[0]).get("name") != source
        ):
            raise InputError(f"the entry point {source!r} must be a Strategy subclass with that `name`")
    else:
        known = [*get_builtin_strategies(), *extensions.get_entry_point_names("strategies")]
        raise InputError(
            f"{make_unknown_name_error('strategy', source, known)}, or give the path of a .py file"
        )
    for strategy in found:
        check_label(strategy.name)
        if get_builtin_strategies().get(strategy.name, strategy) is not strategy:
            raise InputError(
                f"{source} reuses the built-in name {strategy.name!r}{format_source_location(strategy)}; "
                "choose another"
            )
    return found


def check_label(name: object) -> None:
    """Raise `InputError` unless `name` can name a strategy or a variant, and so appear in file names."""
    if not re.fullmatch(r"\w[\w.+-]{0,63}", str(name)):
        raise InputError(f"{name!r} cannot name a strategy; use up to 64 letters, digits and _.+-")


def get_strategy_summary(strategy: type[Strategy]) -> str:
    """Return the first line of the docstring of the class `strategy`."""
    return (inspect.getdoc(strategy) or "").partition("\n")[0]


def _find_strategy_classes(module: ModuleType) -> list[type[Strategy]]:
    classes = dict.fromkeys(value for value in vars(module).values() if isinstance(value, type))
    return [value for value in classes if issubclass(value, Strategy) and value.__module__ == module.__name__]


def _find_named_strategies(module: ModuleType) -> list[type[Strategy]]:
    return [strategy for strategy in _find_strategy_classes(module) if "name" in vars(strategy)]
