"""Label normalization and class ordering."""

import math
import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

from cilbench.errors import InputError

Label = int | str

_WORD_SEPARATORS = re.compile(r"(?<=[^\W_])[ _-]+(?=[^\W_])")


def clean_label(label: Any) -> Label:
    """Return `label` as an int if it spells a whole number, else as NFC text with normalized spaces.

    Raises:
        ValueError: `label` is empty, negative, fractional, or contains control characters.
    """
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str):
        text = re.sub("[\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", label)).strip()
        if number := re.fullmatch(r"([-+]?\d{1,18})(\.0*)?", text):
            label = int(number[1])
        elif re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d", text):  # The format of numpy.savetxt.
            label = float(text)
        elif text and not re.search(r"[\x00-\x1f]", text):
            return " ".join(text.split())
    if isinstance(label, Real) and float(label).is_integer() and float(label) >= 0:
        return int(label)  # type: ignore[call-overload]
    raise ValueError(f"the label is {label!r}; expected a name on one line, or a whole number from 0")


def clean_domain(domain: Any) -> str:
    """Return the name `domain` as text, normalized as a label is, so that 3, "3" and "3.0" are one domain.

    Raises:
        ValueError: `domain` is empty, or is neither a name nor a number.
    """
    is_finite_number = isinstance(domain, Real) and math.isfinite(domain)
    text = str(domain) if is_finite_number else domain
    if isinstance(text, str) and re.fullmatch(r"-\d+(\.0*)?", text.strip()):
        return str(int(float(text)))
    try:
        return str(clean_label(text))
    except ValueError as error:
        raise ValueError(f"the domain is {domain!r}; expected a name on one line, or a number") from error


def sort_classes(labels: Iterable[Label]) -> list[Label]:
    """Return the distinct `labels`: numbers in ascending order, then names in code point order."""
    classes = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    # Single letters are exempt: in handwriting data, a and A are two classes.
    check_distinct_spellings((name for name in classes if isinstance(name, str) and len(name) > 1), "labels")
    return classes


def check_distinct_spellings(names: Iterable[str], kind: str) -> None:
    """Raise InputError if two of `names`, which are of the plural `kind`, look like one name typed twice."""
    spellings: dict[str, str] = {}
    for name in names:
        key = _WORD_SEPARATORS.sub(" ", name.casefold()).rstrip(".,;")
        if (other := spellings.setdefault(key, name)) != name and key:
            difference = "case" if other.casefold() == name.casefold() else "punctuation"
            raise InputError(
                f"the {kind} {other!r} and {name!r} differ only in {difference}; rename one of them"
            )
