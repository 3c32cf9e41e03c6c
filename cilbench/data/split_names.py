"""The rule, shared by all readers, that recognizes split names and selects the training and test splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from cilbench.data.examples import GENERATED, DatasetOptions, Example, RawSplit, Source
from cilbench.errors import InputError, format_names

GENERATED_HINT = f'test_split = "{GENERATED}" draws a test split from the training images'


class Role(StrEnum):
    """What a split name denotes, in order of precedence."""

    TRAIN = "train"
    TEST = "test"
    VALIDATION = "val"


_ROLES = (
    dict.fromkeys(("training", "train"), Role.TRAIN)
    | dict.fromkeys(("testing", "test"), Role.TEST)
    | dict.fromkeys(("validation", "valid", "evaluation", "eval", "val", "dev"), Role.VALIDATION)
)
_SPLIT_WORD = "|".join(_ROLES)
# These words do not distinguish splits: `test_set` and `TestImages` both mean `test`.
_NEUTRAL_WORD = "dataset|metadata|data|sets?|splits?|images?|imgs?|labels?|lists?|files?|annotations?"
_KNOWN_WORD = re.compile(f"{_SPLIT_WORD}|{_NEUTRAL_WORD}")
_KNOWN_WORDS = re.compile(f"(?:{_KNOWN_WORD.pattern})+")


@dataclass(frozen=True, kw_only=True)
class ParsedName:
    """A split name. `affix` holds its other words: ("seg",) for `seg_train`, () for `train_set`."""

    role: Role
    affix: tuple[str, ...]

    def is_counterpart(self, other: "ParsedName") -> bool:
        """Return whether this name and `other` can be the training and held-out splits of one data set."""
        is_compatible = self.affix == other.affix or not (self.affix and other.affix)
        return is_compatible and (self.role is Role.TRAIN) != (other.role is Role.TRAIN)


@dataclass(frozen=True, kw_only=True)
class SplitSelection:
    """The names of the selected splits. `test` is None if the test split must be generated."""

    train: str
    test: str | None
    unused: Sequence[str]

    def make_source(self, layout: str, get_split: Callable[[str], RawSplit]) -> Source:
        """Return the source with the description `layout`. `get_split` maps a name to its split."""
        parts = [f"trains on {self.train!r}, tests on {self.test!r}"] if self.test is not None else []
        if self.unused:
            parts.append(f"{format_names(self.unused)} unused")
        return Source(
            layout=layout,
            train=get_split(self.train),
            test=None if self.test is None else get_split(self.test),
            split_description="; ".join(parts),
        )


def parse_split_name(name: str) -> ParsedName | None:
    """Return the role and affix of `name`, or None if none of its words is a split word."""
    for text in (name, re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)):
        words = [
            word
            for token in re.findall(r"[^\W\d_]+|\d+", text.casefold())
            for word in (_KNOWN_WORD.findall(token) if _KNOWN_WORDS.fullmatch(token) else [token])
        ]
        roles = {_ROLES[word] for word in words if word in _ROLES}
        if roles and not {Role.TRAIN, Role.TEST} <= roles:
            role = next(role for role in Role if role in roles)
            affix = [w for w in words if _ROLES.get(w) is not role and not re.fullmatch(_NEUTRAL_WORD, w)]
            return ParsedName(role=role, affix=tuple(affix))
    return None


def parse_split_names(names: Iterable[str]) -> dict[str, ParsedName]:
    """Parse sibling `names`, and omit those that are not split names.

    A split word inside another word counts only if a sibling has the same affix: `cifartrain` and
    `cifartest` are split names, and `contest` alone is not.
    """
    parsed: dict[str, ParsedName] = {}
    embedded: dict[tuple[str, ...], dict[str, ParsedName]] = defaultdict(dict)
    for name in names:
        if parsed_name := parse_split_name(name):
            parsed[name] = parsed_name
        elif match := re.fullmatch(f"(.*?)({_SPLIT_WORD})(.*)", name.casefold()):
            affix = match[1], match[3]
            embedded[affix][name] = ParsedName(role=_ROLES[match[2]], affix=affix)
    for group in embedded.values():
        if all(_get_affixes(group.values())):
            parsed |= group
    return parsed


def are_split_names(names: Collection[str]) -> bool:
    """Return whether sibling `names` are splits, rather than classes such as `train` and `test_tube`."""
    parsed = parse_split_names(names)
    train, held_out = _get_affixes(parsed.values())
    has_plain_counterpart = bool(train and held_out) and () in train | held_out
    return bool(train & held_out) or (has_plain_counterpart and len(parsed) == len(names))


def are_requested(names: Collection[str], options: DatasetOptions) -> bool:
    """Return whether the `train_split` or `test_split` of `options` is one of `names`."""
    return any(find_name(names, key) is not None for key in (options.train_split, options.test_split) if key)


def find_name(names: Collection[str], requested: str) -> str | None:
    """Return the member of `names` that equals `requested`, ignoring case and a file suffix."""
    by_spelling = {name.casefold(): name for name in names} | {name: name for name in names}
    spellings = requested, requested.casefold(), Path(requested).stem.casefold()
    return next((by_spelling[spelling] for spelling in spellings if spelling in by_spelling), None)


def select_train_name(location: object, names: Collection[str], requested: str | None) -> str:
    """Return the training split among `names`: the `requested` one, else the only one that qualifies.

    `location` identifies the data in error messages.
    """
    if requested:
        return _require_name(location, names, "train_split", requested)
    if len(names) == 1:
        return next(iter(names))
    parsed = {name: each for name, each in parse_split_names(names).items() if each.role is Role.TRAIN}
    candidates = [name for name, each in parsed.items() if not each.affix] or list(parsed)
    if len(candidates) != 1:
        raise InputError(
            f"cannot identify the training split of {location}; set train_split to one of "
            f"{format_names(candidates or names)}, and test_split to the split to score"
        )
    return candidates[0]


def select_splits(
    location: object, names: Collection[str], options: DatasetOptions, has_labels: Callable[[str], bool]
) -> SplitSelection:
    """Select the training and test splits, or raise InputError with the candidates.

    Args:
        location: Identifies the data in error messages.
        names: The directories, files, arrays or column values that the data is divided into.
        options: Its `train_split` and `test_split` override the rule.
        has_labels: Returns whether the split with a given name has labels.
    """
    train = select_train_name(location, names, options.train_split)
    others = [name for name in names if name != train]
    if options.test_split == GENERATED or not (others or options.test_split):
        test = None
    elif options.test_split:
        test = _require_name(location, others, "test_split", options.test_split)
    else:
        test = _select_test_name(location, train, others, has_labels)
    return SplitSelection(train=train, test=test, unused=sorted(name for name in others if name != test))


def select_source(
    location: object, layout: str, splits: Mapping[str, RawSplit], options: DatasetOptions
) -> Source:
    """Apply `select_splits` to `splits`, by name, and return a source with the description `layout`."""
    selection = select_splits(location, splits, options, lambda name: contains_labels(splits[name]))
    return selection.make_source(layout, splits.__getitem__)


def contains_labels(split: RawSplit) -> bool:
    """Return whether any image of `split` has a label. Competitions hide test labels as -1 or blanks."""
    labels = split.labels() if split.labels else (example.label for example in split.examples())
    return any(label not in (None, "", -1, "-1") for label in labels)


def group_by_path(examples: list[Example], options: DatasetOptions) -> dict[str, list[Example]]:
    """Group image files by the split that their directory or file name states.

    Returns:
        The `examples` by split name, or an empty dict if their paths state no split.
    """

    def group(names: Iterable[str]) -> dict[str, list[Example]]:
        groups = defaultdict(list)
        for name, example in zip(names, examples, strict=True):
            groups[name].append(example)
        return groups

    directories = {str(example.content.parent) for example in examples}
    for level, names in enumerate(map(set, zip(*(Path(name).parts for name in directories), strict=False))):
        if len(names) > 1 and (are_split_names(names) or are_requested(names, options)):
            return group(example.content.parts[level] for example in examples)
    roles = []
    for example in examples:
        if not (parsed := parse_split_name(example.content.stem)):
            return {}
        roles.append(parsed.role.value)
    return group(roles) if are_split_names(set(roles)) else {}


def _get_affixes(names: Collection[ParsedName]) -> tuple[set[tuple[str, ...]], set[tuple[str, ...]]]:
    """Return the affixes of the training splits, and those of the held-out splits."""
    train = {name.affix for name in names if name.role is Role.TRAIN}
    return train, {name.affix for name in names if name.role is not Role.TRAIN}


def _require_name(location: object, names: Collection[str], key: str, requested: str) -> str:
    if (name := find_name(names, requested)) is None:
        expected = f"expected one of {format_names(names)}" if any(names) else "it has no such split"
        raise InputError(f"{key} is {requested!r} for {location}; {expected}")
    return name


def _select_test_name(
    location: object, train: str, others: Sequence[str], has_labels: Callable[[str], bool]
) -> str:
    parsed = parse_split_names([train, *others])
    train_name = ParsedName(role=Role.TRAIN, affix=parsed[train].affix if train in parsed else ())
    held_out = [name for name in others if name in parsed and parsed[name].role is not Role.TRAIN]
    for role in (Role.TEST, Role.VALIDATION):
        names = [name for name in held_out if parsed[name].role is role]
        matching = [name for name in names if parsed[name].affix == train_name.affix]
        if not (labeled := [name for name in matching or names if has_labels(name)]):
            continue
        is_only_counterpart = len(held_out) == 1 and train_name.is_counterpart(parsed[labeled[0]])
        if len(labeled) == 1 and (matching or is_only_counterpart):
            return labeled[0]
        break
    else:
        if held_out:
            raise InputError(
                f"the split {format_names(held_out)} of {location} has no labels; set test_split to a "
                f"split with labels ({GENERATED_HINT})"
            )
    raise InputError(
        f"cannot identify the test split of {location} for the training split {train!r}; set test_split to "
        f"one of {format_names(others)} ({GENERATED_HINT})"
    )
