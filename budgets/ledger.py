"""An itemized list of what a strategy keeps between two tasks."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Category(StrEnum):
    """What a ledger entry holds. The values are stored in records."""

    WEIGHTS = "weights"
    PRETRAINED = "pretrained"
    """Tensors of a timm backbone that are byte-identical to the suite's checkpoint."""
    BATCH_NORM_STATS = "statistics"
    HEAD = "head"
    CLASS_MEANS = "class means"
    EXEMPLARS = "exemplars"
    LABELS = "labels"
    EXEMPLAR_FIELDS = "exemplar fields"
    OTHER = "other"
    LOGITS = "logits"
    """The exemplars' logits, in records of format 1."""
    REMOTE_MODEL = "remote zoo"
    REMOTE_WEIGHTS = "fetched"


REMOTE_CATEGORIES = frozenset({Category.REMOTE_MODEL, Category.REMOTE_WEIGHTS})
BUFFER_CATEGORIES = frozenset(
    {Category.EXEMPLARS, Category.LABELS, Category.EXEMPLAR_FIELDS, Category.LOGITS}
)
LABEL_BYTES = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """The `bytes` of one category in the strategy's `attribute`."""

    attribute: str
    kind: Category
    bytes: int


Ledger = list[Entry]


def sum_bytes(entries: Iterable[Entry], category: Category | None = None) -> int:
    """Return the total size of `entries`, or of those in `category`."""
    return sum(entry.bytes for entry in entries if category in (None, entry.kind))


def get_fixed_entries(ledger: Ledger) -> Ledger:
    """Return the entries of `ledger` apart from the replay buffer, which gets the bytes that they leave."""
    return [entry for entry in ledger if entry.kind not in BUFFER_CATEGORIES]


def format_largest_entries(ledger: Ledger, count: int = 3) -> str:
    """Return the `count` largest entries of `ledger` as text for a message."""
    entries = sorted(ledger, key=lambda entry: -entry.bytes)[:count]
    return ", ".join(f"{entry.attribute} ({entry.kind}, {entry.bytes:,} bytes)" for entry in entries)
