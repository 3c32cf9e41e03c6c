"""State that a strategy keeps outside its instance, which the harness bills, stores and resets."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from cilbench.budgets.meter import UnstorableError, is_setting, measure
from cilbench.errors import format_source_location
from cilbench.registry.code_graph import CodeGraph
from cilbench.registry.scopes import DefaultsScope, Scope
from cilbench.training.strategy import Strategy

_isolated_classes: list[type[Strategy]] = []


class ModuleState:
    """The globals, class attributes, closures, defaults and function attributes of a strategy's local code.

    Variables are named `file:name`, `Class.name` or `file:function.name`. A built-in strategy has none.
    """

    def __init__(self, strategy_class: type[Strategy]) -> None:
        self.strategy_class, self.graph = strategy_class, CodeGraph(strategy_class)
        self._scopes = {scope.prefix: scope for scope in self.graph.scopes}
        self._files = self.graph.local_modules.find_import_closure(self.graph.namespaces)
        self._loaded_modules = set(sys.modules)

    def get_state(self) -> dict[str, Any]:
        """Return the variables that hold data, by label.

        Raises:
            UnstorableError: If the code holds state that cannot be billed, as for `check_storable`.
        """
        self.check_storable()
        return self._read_state()

    def check_storable(self) -> None:
        """Raise `UnstorableError` if a `functools` cache has entries, or if untracked code was imported."""
        for function in self.graph.caches:
            if entry_count := function.cache_info().currsize:
                location = format_source_location(function.__wrapped__)
                raise UnstorableError(
                    f"the functools cache of {function.__name__}{location} "
                    f"has {entry_count} entries; expected none, since a cache cannot be billed. Keep the "
                    "values on self, or in task.scratch if one task needs them"
                )
        # Outside a run, as under `as_avalanche`, the caller's script may import anything between tasks.
        if self.strategy_class in _isolated_classes:
            self._check_imports()

    def _check_imports(self) -> None:
        directories = {
            Path(namespace["__file__"]).parent for namespace in self._files if namespace.get("__file__")
        }
        for name in sorted(sys.modules.keys() - self._loaded_modules) if directories else ():
            namespace = getattr(sys.modules[name], "__dict__", {})
            is_beside = not directories.isdisjoint(Path(namespace.get("__file__") or "").parents)
            if is_beside and not name.startswith("cilbench") and self.graph.local_modules.contains(namespace):
                del sys.modules[name]  # Or a second attempt in this process would not notice it.
                raise UnstorableError(
                    f"the local module {name!r} was imported by a computed name during the run, so its code "
                    "and state are not tracked; expected an import statement"
                )

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Make the variables equal to `state`, a result of `get_state`, and empty the caches."""
        for label in self._read_state().keys() - state.keys():
            scope, name = self._find_variable(label)
            if name in scope.initial:
                scope.write(name, scope.initial[name])
            else:
                scope.delete(name)
        for label, value in state.items():
            scope, name = self._find_variable(label)
            scope.write(name, value)
        for function in self.graph.caches:
            function.cache_clear()

    def update_state(self, saved: Mapping[str, Any]) -> None:
        """Assign the variables in `saved`, from an earlier version of the code, whose holders still exist."""
        known = {label: value for label, value in saved.items() if _get_prefix(label) in self._scopes}
        self.set_state(self._read_state() | known)

    @contextmanager
    def isolate_state(self) -> Iterator[None]:
        """Run the block on copies of the variables, so that nothing passes from one run to the next."""
        original = self._read_state()
        self.set_state(measure(original).restore())
        _isolated_classes.append(self.strategy_class)
        try:
            yield
        finally:
            _isolated_classes.remove(self.strategy_class)
            self.set_state(original)

    def _find_variable(self, label: str) -> tuple[Scope, str]:
        prefix = _get_prefix(label)
        return self._scopes[prefix], label.removeprefix(prefix)

    def _read_state(self) -> dict[str, Any]:
        return {
            scope.prefix + name: value
            for scope in self.graph.scopes
            for name, value in scope.read().items()
            if self._is_state(scope, name, value)
        }

    def _is_state(self, scope: Scope, name: str, value: Any) -> bool:
        if isinstance(value, ModuleType | logging.Logger):
            return False
        if scope.is_rebound(name, value):
            return True
        if isinstance(scope, DefaultsScope) and _is_literal(value):
            return False
        if isinstance(value, MethodType | BuiltinMethodType):
            is_bound_to_data = not isinstance(value.__self__, ModuleType | type | None)
            return is_bound_to_data and not self.graph.is_library_member(value)
        if isinstance(value, partial) or (
            type(value) in self.graph.classes and not isinstance(value, type | Enum)
        ):
            return True
        # Functions, properties and other descriptors are code. The graph has scopes for what they hold.
        is_code = isinstance(value, type | Enum) or hasattr(type(value), "__get__")
        return not is_code and type(value).__module__ != "typing"


def _get_prefix(label: str) -> str:
    return label[: max(label.rfind("."), label.rfind(":")) + 1]


def _is_literal(value: Any) -> bool:
    """Return whether `value` is a small immutable default, such as `1e-5` or `(0.9, 0.999)`."""
    return all(
        item is None or is_setting(item)
        for item in (value if type(value) is tuple and len(value) <= 8 else [value])
    )
