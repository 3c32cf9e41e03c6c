"""The local classes, functions and variables that a strategy can reach."""

import dis
import gc
import logging
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from cilbench.registry.local_modules import (
    LocalModules,
    Namespace,
    find_function_syntax,
    is_script,
    iterate_code_objects,
)
from cilbench.registry.options import get_host_class
from cilbench.registry.scopes import (
    BuiltinClassScope,
    ClassScope,
    ClosureScope,
    DefaultsScope,
    ModuleScope,
    Scope,
)
from cilbench.training.strategy import DECLARED_ATTRIBUTES, Strategy

CachedFunction: Any = type(cache(print))
"""The type of a function under `functools.cache` or `functools.lru_cache`."""

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")


def is_library_class(cls: type) -> bool:
    """Return whether `cls` is defined by cilbench."""
    return cls.__module__.startswith("cilbench.")


class CodeGraph:
    """Follows names from the classes of `strategy_class`, through local code only.

    A function leads to the globals that it names, its closure, its defaults and its attributes. A module
    leads to those of its globals that any reached function uses as an attribute name or a string.

    Attributes:
        classes: The local classes.
        functions: The local functions.
        caches: The functions under `functools.cache` that local code defines.
        scopes: The variables of all these, and of the local modules that they use.
        labels: A unique name, free of paths, for the `id` of each local class, function and module.
    """

    def __init__(self, strategy_class: type[Strategy]) -> None:
        host_class = get_host_class(strategy_class)
        bases = [base for base in host_class.__mro__ if not is_library_class(base)]
        self._own_bases = [base for base in bases if issubclass(base, Strategy)]
        packages = {base.__module__.partition(".")[0] for base in self._own_bases} - {"builtins"}
        self.local_modules = LocalModules(packages=frozenset(packages))
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.caches: list[Any] = []
        self.scopes: list[Scope] = []
        self.labels: dict[int, str] = {}
        self._label_counts: Counter[str] = Counter()
        self._module_scopes: dict[int, ModuleScope] = {}
        self._module_values: list[Namespace] = []
        self._attribute_names: set[str] = set()
        self._visited: dict[int, Any] = {}  # Holding the objects keeps their ids unique.
        self._pending: deque[Any] = deque(host_class.__mro__)
        for base in strategy_class.__mro__:
            if base not in host_class.__mro__ or base in DECLARED_ATTRIBUTES:
                declared = DECLARED_ATTRIBUTES.get(base, {"name": host_class.name})
                self._add_scope(BuiltinClassScope(base, f"{self._make_label(base.__name__)}.", declared))
        self._traverse()

    @property
    def namespaces(self) -> list[Namespace]:
        """The globals of each local module that was reached."""
        return [scope.holder for scope in self._module_scopes.values()]

    def is_library_member(self, value: Any) -> bool:
        """Return whether a library exports the callable `value` under its own name, as `random.random`."""
        owner = type(value.__self__) if isinstance(value, MethodType | BuiltinMethodType) else value
        module = sys.modules.get(owner.__module__)
        if module is None or self.local_modules.contains(vars(module)):
            return False
        return getattr(module, getattr(value, "__name__", ""), None) is value

    def _traverse(self) -> None:
        while self._pending:
            while self._pending:
                if id(value := self._pending.popleft()) not in self._visited:
                    self._visited[id(value)] = value
                    self._visit(value)
            for namespace in self._module_values:
                self._reference(namespace, self._attribute_names)

    def _visit(self, value: Any) -> None:
        if isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            if self.local_modules.contains(vars(value)):
                self._module_values.append(vars(value))
                self._get_module_scope(vars(value))
        elif isinstance(value, CachedFunction):
            if not self.is_library_member(value):
                self.caches.append(value)
                self._add_scope(Scope(vars(value), f"{self._make_label(value.__name__ + '.<cache>')}."))
                self._pending.append(value.__wrapped__)
        elif not isinstance(value, logging.Logger):  # A logger leads to every other logger and handler.
            referents = (type(value), *gc.get_referents(value))
            self._pending.extend(item for item in referents if not isinstance(item, int | float | str))

    def _visit_class(self, cls: type) -> None:
        namespaces = [vars(module)] if (module := sys.modules.get(cls.__module__)) else []
        # A module that was loaded by path may be missing from sys.modules.
        namespaces = namespaces or [
            item.__globals__ for item in vars(cls).values() if isinstance(item, FunctionType)
        ]
        local = list(filter(self.local_modules.contains, namespaces))
        if not local and cls not in self._own_bases:
            return
        self.classes.append(cls)
        self.labels[id(cls)] = self._make_label(cls.__name__)
        self._add_scope(ClassScope(cls, f"{self.labels[id(cls)]}."))
        self._pending.extend([*cls.__bases__, type(cls), *get_default_factories(cls)])
        for namespace in local:
            self._get_module_scope(namespace)

    def _visit_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if not self.local_modules.contains(namespace):
            self._pending.extend(get_wrapped_values(function))
            return
        self.functions.append(function)
        label = self._make_label(self._get_module_scope(namespace).prefix + function.__code__.co_qualname)
        self.labels[id(function)] = label
        self._add_scope(Scope(vars(function), f"{label}."))
        self._add_scope(ClosureScope(function, f"{label}.<closure>."))
        self._add_scope(DefaultsScope(function, f"{label}.<defaults>."))
        codes = list(iterate_code_objects(function.__code__))
        names = {name for code in codes for name in code.co_names}
        strings = {value for code in codes for value in code.co_consts if isinstance(value, str)}
        self._attribute_names |= names | strings
        instructions = (instruction for code in codes for instruction in dis.get_instructions(code))
        global_names = {item.argval for item in instructions if item.opname in _GLOBAL_OPERATIONS}
        self._reference(namespace, global_names | strings if "globals" in global_names else global_names)
        self._pending.extend(self._find_deferred_imports(function, names))

    def _find_deferred_imports(self, function: FunctionType, names: set[str]) -> Iterator[ModuleType]:
        if not (definitions := find_function_syntax(function)):
            yield from (sys.modules[name] for name in sorted(names) if name in sys.modules)
        for definition in definitions:
            yield from self.local_modules.import_dependencies(
                definition, function.__globals__.get("__package__")
            )

    def _reference(self, namespace: Namespace, names: Iterable[str]) -> None:
        scope = self._get_module_scope(namespace)
        added = sorted(set(names) - scope.referenced)
        scope.referenced.update(added)
        self._pending.extend(scope.initial[name] for name in added if name in scope.initial)

    def _get_module_scope(self, namespace: Namespace) -> ModuleScope:
        if id(namespace) not in self._module_scopes:
            # A user's file is loaded under a name that depends on its path, which records must not contain.
            stem = Path(namespace.get("__file__") or namespace.get("__name__", "")).stem
            label = self.labels[id(namespace)] = self._make_label(f"{stem}:")
            scope = ModuleScope(namespace, label, is_script=is_script(namespace))
            self._module_scopes[id(namespace)] = scope
            self.scopes.append(scope)
        return self._module_scopes[id(namespace)]

    def _add_scope(self, scope: Scope) -> None:
        self.scopes.append(scope)
        self._pending.extend(scope.read().values())

    def _make_label(self, name: str) -> str:
        self._label_counts[name] += 1
        return name if self._label_counts[name] == 1 else f"{self._label_counts[name]}#{name}"


def get_default_factories(cls: type) -> list[Any]:
    """Return the `default_factory` of each field that has one, if `cls` is a dataclass."""
    fields = cls.__dataclass_fields__.values() if is_dataclass(cls) else ()
    return [field.default_factory for field in fields if callable(field.default_factory)]


def get_wrapped_values(function: FunctionType) -> list[Any]:
    """Return what a library's `function` was made from: the function that it decorates, or its closure."""
    if hasattr(function, "__wrapped__"):
        return [function.__wrapped__]
    is_nested = "<locals>" in function.__qualname__
    return list(ClosureScope(function, "").read().values()) if is_nested else []
