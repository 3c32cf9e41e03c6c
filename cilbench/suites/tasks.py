"""The forms of the suite keys `tasks`, `class_order` and `class_orders`."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ValidationError, WrapValidator

from cilbench.data.labels import Label, clean_label
from cilbench.suites.values import Count, NonEmpty, Seed

_SPLIT_NAME = re.compile(r"\s*B(?:ase)?[- ]?(\d+)[-\u2010-\u2013_, ]*Inc[- ]?(\d+)\s*", re.IGNORECASE)


class Increments(BaseModel, extra="forbid", strict=True):
    """Tasks of `increment` classes, after a task of `first` classes."""

    first: Count | None = None
    increment: Count


def _parse_split_name(value: Any) -> Any:
    """Return the table for a name such as "B50-Inc10", where B0 means equal tasks, or else `value`."""
    match = _SPLIT_NAME.fullmatch(value) if isinstance(value, str) else None
    return {"first": int(match[1]) or None, "increment": int(match[2])} if match else value


def _clean_labels(value: Any) -> Any:
    return [clean_label(label) for label in value] if isinstance(value, list) else value


def _remove_repeats(orders: list) -> list:
    return [order for index, order in enumerate(orders) if order not in orders[:index]]


def _describe_forms(accepted_forms: str) -> WrapValidator:
    """Return a validator that replaces the errors of a union's members by one with `accepted_forms`."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"found {value!r:.60}; expected {accepted_forms}") from error

    return WrapValidator(validate)


TaskSplit = Annotated[
    Annotated[list[Count], NonEmpty] | Increments,
    BeforeValidator(_parse_split_name),
    _describe_forms(
        'a list of sizes above 0, a name such as "B50-Inc10" or "B0-Inc10", '
        "or a table such as {first = 50, increment = 10}"
    ),
]
ClassOrder = Annotated[Seed | list[Label], BeforeValidator(_clean_labels)]
"""The seed of a permutation of the classes, or their labels in order."""
SingleClassOrder = Annotated[
    ClassOrder | Literal["seed"], _describe_forms('a seed, a list of labels, or "seed"')
]
PooledClassOrders = Annotated[
    list[ClassOrder],
    NonEmpty,
    AfterValidator(_remove_repeats),
    _describe_forms("a list of seeds, such as [1993, 1994, 1995], or a list of lists of labels"),
]
