"""A strategy's options, including those of the mixins that an option can enable."""

import typing
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, ClassVar

from pydantic import TypeAdapter, ValidationError

from cilbench.errors import InputError, make_unknown_name_error
from cilbench.strategies.exits.wrapper import Exits
from cilbench.training.strategy import Strategy
from cilbench.validation import format_validation_error

MIXINS: dict[str, Any] = {"exits": Exits}
"""Mixins for strategies with a replay buffer, by the option that enables each.

A mixin declares that option as a `Literal` whose default disables it, and declares its own `version`.
"""

_HOST_ATTRIBUTE = "__host_class__"


def validate_options(strategy_class: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `options` that change a default of `strategy_class`, as their declared types.

    Raises:
        InputError: If an option is unknown or invalid, or belongs to a mixin that `options` does not mention.
    """
    if not options:
        return {}
    available = _get_available_mixins(strategy_class, MIXINS)
    holder = _apply_mixins(strategy_class, available)
    declared = get_declared_options(holder)
    changed = {}
    for name, value in options.items():
        if name not in declared:
            raise make_unknown_name_error(f"{strategy_class.name} option", name, declared)
        try:
            value = TypeAdapter(declared[name]).validate_python(value)
        except ValidationError as error:
            raise InputError(
                f"options.{strategy_class.name}.{name} {format_validation_error(error)}"
            ) from error
        if value != getattr(holder, name):
            changed[name] = value
    for switch in (name for name in available if name not in changed):
        unused = [
            name for name in options if hasattr(MIXINS[switch], name) and not hasattr(strategy_class, name)
        ]
        if unused and switch not in options:
            choices = [
                choice for choice in typing.get_args(declared[switch]) if choice != getattr(holder, switch)
            ]
            expected = " or ".join(f'"{choice}"' for choice in choices)
            raise InputError(f"options.{strategy_class.name}.{unused[0]} needs {switch} = {expected}")
        changed = {name: value for name, value in changed.items() if name not in unused}
    return changed


def configure_strategy_class(strategy_class: Any, options: Mapping[str, Any]) -> type[Strategy]:
    """Return `strategy_class` with the mixins that `options`, a result of `validate_options`, enable."""
    return _apply_mixins(strategy_class, _get_available_mixins(strategy_class, options))


def get_host_class(strategy_class: type[Strategy]) -> type[Strategy]:
    """Return the class that `configure_strategy_class` made `strategy_class` from, or else itself."""
    return vars(strategy_class).get(_HOST_ATTRIBUTE, strategy_class)


def get_declared_options(strategy_class: type[Strategy]) -> dict[str, Any]:
    """Return the type of each option of `strategy_class`: an annotated class attribute with a default."""
    declared = {
        name: hint
        for name, hint in typing.get_type_hints(strategy_class, include_extras=True).items()
        if typing.get_origin(hint) is not ClassVar and hasattr(strategy_class, name)
    }
    if declared.get("classifier") is str:  # Only a label, unless a subclass gives it choices.
        del declared["classifier"]
    return declared


def _get_available_mixins(strategy_class: type[Strategy], names: Iterable[str]) -> tuple[str, ...]:
    """A strategy that has an attribute named like a mixin's option keeps that name for itself."""
    usable = [name for name in MIXINS if strategy_class.rehearses and not hasattr(strategy_class, name)]
    return tuple(name for name in usable if name in names)


@cache
def _apply_mixins(strategy_class: type[Strategy], names: tuple[str, ...]) -> type[Strategy]:
    if not names:
        return strategy_class
    mixins = [MIXINS[name] for name in names]
    members = {
        "name": strategy_class.name,
        "__module__": strategy_class.__module__,
        _HOST_ATTRIBUTE: strategy_class,
    }
    class_name = strategy_class.__name__ + "".join(f"With{mixin.__name__}" for mixin in mixins)
    return type(class_name, (*mixins, strategy_class), members)
