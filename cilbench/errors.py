"""Errors that a user can act on, and helpers that format their messages."""

import inspect
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix; the CLI prints it and exits with status 2."""


def format_source_location(code: Any) -> str:
    """Return " (FILE, line N)" for the function or class `code`, or "" if it has no source file."""
    try:
        return f" ({Path(inspect.getfile(code)).name}, line {inspect.getsourcelines(code)[1]})"
    except (OSError, TypeError):  # Defined in the REPL, or built in.
        return ""


def format_names(names: Iterable[Any], limit: int = 12) -> str:
    """Return the first `limit` of `names`, quoted and separated by commas, sorted unless a sequence."""
    ordered = names if isinstance(names, Sequence) else sorted(names)
    return ", ".join([*map(repr, ordered[:limit]), *["..."] * (len(ordered) > limit)])


def make_unknown_name_error(what: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not among `choices`. `what` is its kind, such as "strategy"."""
    names = list(choices)
    suggestion = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), names, n=1))
    return InputError(f"unknown {what} {name!r}.{suggestion} Choose from: {', '.join(names) or 'none'}")
