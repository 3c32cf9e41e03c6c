"""The interface between readers and the cache: undecoded labeled images, and the options for reading them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic
from pydantic import BeforeValidator, Field

from cilbench.errors import InputError, make_unknown_name_error
from cilbench.validation import format_validation_error

MIN_SIDE, MAX_SIDE = 8, 1024
GENERATED = "generated"
"""The value of `test_split` that requests a seeded split of the training images."""


def _convert_to_size(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value, value)


def _convert_to_name(value: Any) -> Any:
    """A split column may hold 0 and 1, or true and false, which TOML does not parse as strings."""
    return str(value) if isinstance(value, int) else value


Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_convert_to_size)] | None
SplitName = Annotated[str | None, BeforeValidator(_convert_to_name)]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "strict": True})
class DatasetOptions:
    """The suite keys that determine how a data set is read.

    Attributes:
        image_size: (height, width) in pixels. None derives it from the training images.
        test_crop: The central fraction of each test image's sides that is kept.
        test_share: The fraction of each class in a generated test split.
        split_seed: The seed of a generated test split.
        image_column: The column of a table that holds the images or their paths.
        label_column: The column that holds the labels, or a directory level such as "level2".
        split_column: The column that holds the split names. "" declares that there is none.
        domain_column: The column that holds the domains, if any.
        train_split: The name of the directory, file, array or column value to train on.
        test_split: The name of the one to score, or "generated".
    """

    image_size: ImageSize = None
    test_crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    domain_column: str | None = None
    train_split: SplitName = None
    test_split: SplitName = None


def validate_dataset_options(settings: Mapping[str, Any]) -> DatasetOptions:
    """Return the options for a user's `settings`, or raise InputError for an unknown key or invalid value."""
    keys = [field.name for field in fields(DatasetOptions)]
    for key in settings.keys() - keys:
        raise make_unknown_name_error("data setting", key, keys)
    try:
        return DatasetOptions(**settings)
    except pydantic.ValidationError as error:
        raise InputError(format_validation_error(error)) from error


class Example(NamedTuple):
    """One undecoded image.

    Attributes:
        location: The text that identifies the image in error messages.
        content: A path, encoded bytes, a Pillow image, or an array of shape (height, width, channels).
        label: The label as the source spells it, or None if the image has none.
        domain: The name of the image's domain, or "" if the data set has no domains.
    """

    location: str
    content: Any
    label: Any
    domain: str = ""


Examples = Callable[[], Iterable[Example]]
"""Returns a new iterator over a split on each call."""


@dataclass(frozen=True, kw_only=True)
class RawSplit:
    """One undecoded split.

    Attributes:
        examples: Its images.
        files: The files that its content depends on. None disables caching, as for data in memory.
        labels: Returns its labels, where that is much cheaper than iterating over `examples`.
    """

    examples: Examples
    files: Sequence[Path] | None
    labels: Callable[[], Iterable[Any]] | None = None

    @classmethod
    def from_image_files(cls, examples: list[Example], list_files: Sequence[Path] = ()) -> "RawSplit":
        """Wrap `examples` whose content is a path. `list_files` are the files that list them."""
        return cls(examples=examples.copy, files=[*list_files, *(example.content for example in examples)])


@dataclass(frozen=True, kw_only=True)
class Source:
    """An undecoded data set, as a reader returns it.

    Attributes:
        layout: A description of the storage layout, for the summary.
        train: The training split.
        test: The test split, or None if one must be generated from `train`.
        split_description: The names of the selected splits, for the summary.
    """

    layout: str
    train: RawSplit
    test: RawSplit | None
    split_description: str

    @property
    def splits(self) -> list[RawSplit]:
        """The training split, then the test split if there is one."""
        return [self.train, self.test] if self.test else [self.train]

    @property
    def files(self) -> list[Path] | None:
        """The files of all splits, or None if the data cannot be cached."""
        if self.train.files is None:
            return None
        return [file for split in self.splits for file in split.files or ()]
