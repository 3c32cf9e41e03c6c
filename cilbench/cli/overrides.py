"""Parsing command-line options into overrides of suite keys."""

import re
import tomllib
from collections.abc import Sequence
from typing import Any

from cilbench.errors import InputError


def parse_overrides(
    assignments: Sequence[str] | None,
    *,
    strategies: Sequence[str] | None = None,
    budgets: Sequence[str] | None = None,
    seeds: Sequence[str] | None = None,
    data: str | None = None,
) -> dict[str, Any]:
    """Return the suite keys that the options override.

    `assignments` are the values of `--set`. `strategies`, `budgets`, `seeds` and `data` are those of the
    selectors, which take precedence.
    """
    selected = {
        "strategies": split_commas(strategies) if strategies else None,
        "budgets": split_budgets(budgets) if budgets else None,
        "seeds": [parse_value(seed) for seed in split_commas(seeds)] if seeds else None,
        "data": data,
    }
    assigned = dict(map(parse_assignment, assignments or ()))
    return assigned | {key: value for key, value in selected.items() if value is not None}


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value. A bare word is a string, in a list too, since shells remove quotes."""
    text = text.strip()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):
            return [parse_value(item) for item in split_commas([text[1:-1]])]
        return text


def parse_assignment(text: str) -> tuple[str, Any]:
    """Return the key and the parsed value of `text`, one value of `--set`."""
    key, separator, value = text.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set is {text!r}; expected KEY=VALUE, as in --set steps=200")
    return key.strip(), parse_value(value)


def split_commas(values: Sequence[str] | None) -> list[str]:
    """Return the comma-separated items in `values`, the occurrences of one option."""
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def split_budgets(values: Sequence[str] | None) -> list[str]:
    """Split the `values` of `--budget`, and reject a comma that may be a thousands or decimal separator."""
    for value in values or ():
        if re.search(r"(^|,|\.\.)\s*\d{1,3},\d|:\d{1,3},\d{3}(?![\w.])", value):
            raise InputError(
                f"--budget {value} is ambiguous, since commas separate budgets; write 7998016 or 7.6MiB"
            )
    return split_commas(values)
