"""The forms in which a budget is written: sizes, ranges, ladders, exemplar counts and matches."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .ladders import LADDER_LABELS, LADDERS
from .units import UNITS, parse_size

ACCEPTED_FORMS = (
    'a size ("7.6MiB" or 7998016), a doubling range ("1MiB..32MiB"), an exemplar count ("2000 exemplars" or '
    '"20/class"), a strategy\'s size ("match:der" or "match:der:500"), or a published ladder '
    f"({', '.join(LADDERS)})"
)
DEFAULT_MATCHED_EXEMPLARS = 2000

_COUNT = re.compile(
    r"(\d+(?:_\d+)*)\s*(?:exemplars?|(?:exemplars?\s*)?(?P<per_class>/|per)\s*class)", re.IGNORECASE
)
_MATCH = re.compile(r"match\s*:\s*([^:\s][^:]*?)\s*(?::\s*([^:]+))?", re.IGNORECASE)
_PUBLISHED_BYTES = {
    label.lower(): size
    for ladder, sizes in LADDERS.items()
    for label, size in zip(LADDER_LABELS[ladder], sizes, strict=True)
}


@dataclass(frozen=True, kw_only=True)
class ExemplarBudget:
    """A limit of `count` exemplars, in total or `per_class`, with no limit on bytes."""

    count: int
    per_class: bool = False

    def __str__(self) -> str:
        return f"{self.count}/class" if self.per_class else f"{self.count} exemplars"

    def get_limit(self, class_count: int) -> int:
        """Return the total number of exemplars that may be kept after `class_count` classes."""
        return self.count * class_count if self.per_class else self.count


@dataclass(frozen=True, kw_only=True)
class MatchedBudget:
    """The bytes that `strategy`, a name or a variant's label, keeps after its last task with `exemplars`."""

    strategy: str
    exemplars: ExemplarBudget

    def __str__(self) -> str:
        return f"match:{self.strategy}:{self.exemplars}"


type Budget = int | ExemplarBudget
"""The limit of a run: bytes, or exemplars."""


def parse_budgets(values: Iterable[object]) -> dict[Budget | MatchedBudget, str]:
    """Return the distinct budgets in `values`, in the order of `get_sort_key`, each with its first label.

    Raises:
        ValueError: If a value has none of the `ACCEPTED_FORMS`.
    """
    labels: dict[Budget | MatchedBudget, str] = {}
    for value in values:
        try:
            labels = _parse_text(" ".join(str(value).split())) | labels
        except ValueError as error:
            cause = str(error).partition(";")[0]
            raise ValueError(f"{cause}; expected {ACCEPTED_FORMS}") from error
    return {budget: labels[budget] for budget in sorted(labels, key=get_sort_key)}


def parse_byte_budget(size: object) -> int:
    """Return `size` in bytes, where a published label such as "12.4MiB" means its published budget."""
    return _PUBLISHED_BYTES.get("".join(str(size).lower().split())) or parse_size(size)


def get_sort_key(budget: Budget | MatchedBudget | None) -> tuple[int, int, str]:
    """Return a key that sorts total counts, counts per class, sizes, matches and last None."""
    if isinstance(budget, ExemplarBudget):
        return int(budget.per_class), budget.count, ""
    if isinstance(budget, MatchedBudget):
        return 3, 0, str(budget)
    return (4, 0, "") if budget is None else (2, budget, "")


def _parse_text(text: str) -> dict[Budget | MatchedBudget, str]:
    if text in LADDERS:
        return dict(zip(LADDERS[text], LADDER_LABELS[text], strict=True))
    if match := _MATCH.fullmatch(text):
        count = match[2] or str(DEFAULT_MATCHED_EXEMPLARS)
        if not (exemplars := _parse_count(f"{count} exemplars") or _parse_count(count)):
            raise ValueError(f"{count!r} in {text!r} is not an exemplar count")
        return {MatchedBudget(strategy=match[1], exemplars=exemplars): text}
    if ".." in text:
        return _expand_range(text)
    return {_parse_count(text) or parse_byte_budget(text): text}


def _parse_count(text: str) -> ExemplarBudget | None:
    if not (match := _COUNT.fullmatch(text)):
        return None
    if not int(match[1]):
        raise ValueError(f"{text!r} has a count of 0, and the minimum is 1")
    return ExemplarBudget(count=int(match[1]), per_class=bool(match["per_class"]))


def _expand_range(text: str) -> dict[Budget | MatchedBudget, str]:
    """Return the size and label of the first budget of `text`, and of each double up to its last."""
    first_label, _, last_label = (part.strip() for part in text.partition(".."))
    if first_label[-1:].isalpha() != last_label[-1:].isalpha():
        raise ValueError(f"the range {text!r} has a unit at one end only")
    first, last = parse_byte_budget(first_label), parse_byte_budget(last_label)
    if first > last:
        raise ValueError(f"the range {text!r} starts above its end")
    sizes = [first << exponent for exponent in range((last // first).bit_length())]
    typed_labels = {last: last_label, first: first_label}
    return {size: typed_labels.get(size) or _format_exact_size(size) for size in sizes}


def _format_exact_size(size: int) -> str:
    """Return the shortest label with a whole number that `parse_byte_budget` reads as `size` bytes."""
    labels = [f"{size // factor}{unit}" for unit, factor in UNITS.items()]
    return min((label for label in labels if label[0] != "0" and parse_byte_budget(label) == size), key=len)
