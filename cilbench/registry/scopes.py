"""Named variables outside a strategy's instance: globals, class attributes, closures and defaults."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from types import FunctionType
from typing import Any


def is_dunder(name: str) -> bool:
    """Return whether `name` is one that the interpreter reserves, such as `__doc__`."""
    return name.startswith("__") and name.endswith("__")


class Scope:
    """The variables in the dictionary `holder`. Subclasses read and write other kinds of holder.

    Args:
        holder: What stores the variables.
        prefix: Precedes a variable's name in the ledger, as in `losses:` or `MyStrategy.`.
    """

    def __init__(self, holder: Any, prefix: str) -> None:
        self.holder, self.prefix = holder, prefix
        self.initial: Mapping[str, Any] = self.read_all()
        """The variables when the scope was found."""

    def read_all(self) -> dict[str, Any]:
        """Return every variable by name."""
        return {name: value for name, value in self.holder.items() if not is_dunder(name)}

    def read(self) -> dict[str, Any]:
        """Return the variables that belong to the strategy."""
        return self.read_all()

    def is_rebound(self, name: str, value: Any) -> bool:
        """Return whether the variable `name` was assigned `value` after the scope was found."""
        return name not in self.initial or self.initial[name] is not value

    def write(self, name: str, value: Any) -> None:
        """Assign `value` to the variable `name`."""
        self.holder[name] = value

    def delete(self, name: str) -> None:
        """Remove the variable `name`."""
        del self.holder[name]


class ModuleScope(Scope):
    """The globals of a module that the strategy's code refers to by name, or assigns."""

    def __init__(self, holder: dict[str, Any], prefix: str, *, is_script: bool) -> None:
        super().__init__(holder, prefix)
        self.is_script = is_script
        self.referenced: set[str] = set()

    def read(self) -> dict[str, Any]:
        # A script goes on running between tasks, and assigns globals that are not the strategy's.
        return {
            name: value
            for name, value in self.read_all().items()
            if name in self.referenced or (not self.is_script and self.is_rebound(name, value))
        }


class ClassScope(Scope):
    """The attributes of a class, without those that Python generates."""

    def read_all(self) -> dict[str, Any]:
        has_generated_names = issubclass(self.holder, Enum | tuple)
        return {
            name: value
            for name, value in vars(self.holder).items()
            if not (is_dunder(name) or name == "_abc_impl" or (has_generated_names and name.startswith("_")))
            or _is_written_method(value, self.holder)
        }

    def write(self, name: str, value: Any) -> None:
        setattr(self.holder, name, value)

    def delete(self, name: str) -> None:
        delattr(self.holder, name)


def _is_written_method(value: Any, holder: type) -> bool:
    function = inspect.unwrap(value) if inspect.isroutine(value) else None
    if not isinstance(function, FunctionType) or function.__code__.co_name == "__annotate__":
        return False
    is_generated = function.__code__.co_qualname.startswith("__create_fn__")  # By dataclasses.
    module_name = function.__globals__.get("__name__", "")
    is_library = module_name in ("collections", "dataclasses", "enum", "typing")
    return not (is_generated or is_library or module_name == f"namedtuple_{holder.__name__}")


class BuiltinClassScope(ClassScope):
    """The attributes of a built-in class that differ from `declared`, those of its class statement."""

    def __init__(self, holder: type, prefix: str, declared: Mapping[str, Any]) -> None:
        super().__init__(holder, prefix)
        self.declared = declared

    def read(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.read_all().items()
            if name not in self.declared or self.declared[name] is not value
        }


class ClosureScope(Scope):
    """The variables that a function captures from enclosing functions."""

    def _get_cells(self) -> dict[str, Any]:
        return dict(zip(self.holder.__code__.co_freevars, self.holder.__closure__ or (), strict=True))

    def read_all(self) -> dict[str, Any]:
        values = {}
        for name, cell in self._get_cells().items():
            with suppress(ValueError):  # The variable is not assigned yet.
                values[name] = cell.cell_contents
        return {name: value for name, value in values.items() if not is_dunder(name)}

    def write(self, name: str, value: Any) -> None:
        self._get_cells()[name].cell_contents = value

    def delete(self, name: str) -> None:
        del self._get_cells()[name].cell_contents


class DefaultsScope(Scope):
    """The default arguments of a function, by parameter name."""

    def _get_positional(self) -> dict[str, Any]:
        code, defaults = self.holder.__code__, self.holder.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        return dict(zip(names, defaults, strict=True))

    def read_all(self) -> dict[str, Any]:
        return self._get_positional() | (self.holder.__kwdefaults__ or {})

    def write(self, name: str, value: Any) -> None:
        if name in (positional := self._get_positional()):
            self.holder.__defaults__ = tuple((positional | {name: value}).values())
        else:
            self.holder.__kwdefaults__[name] = value
