"""Selection of the image, label, domain and split columns of a table, for image lists and parquet files."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cilbench.data.examples import DatasetOptions
from cilbench.data.labels import clean_domain
from cilbench.data.split_names import are_split_names, parse_split_name, parse_split_names
from cilbench.errors import InputError, format_names

PATH_COLUMNS = (
    "path",
    "file",
    "filename",
    "filepath",
    "image",
    "image_path",
    "img",
    "img_path",
    "image_name",
)
LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "target", "category", "class_name", "class_id")
MISSING_VALUE = re.compile(r"nan|inf|n/a|null|<na>|#n/a|#[\w/]+[!?]|[-?\u2013\u2014]+", re.IGNORECASE)
_SPLIT_COLUMNS = ("split", "splits", "set", "subset", "partition", "usage", "phase", "data_split")
_MAX_SPLIT_COUNT = 12


class MissingLabelsError(InputError):
    """A table has no label column. A test split without one is treated as unlabeled."""


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase and without separators, so that `File Name` equals `filename`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def find_column(file: Path, names: Sequence[str], candidates: Iterable[str]) -> str | None:
    """Return the first of `candidates` among the column `names` of `file`, as `names` spells it."""
    for candidate in candidates:
        matches = [name for name in names if normalize_column_name(name) == normalize_column_name(candidate)]
        if len(matches) > 1:
            raise InputError(f"{file} has {len(matches)} columns named {candidate!r}; keep one")
        if matches:
            return matches[0]
    return None


def select_column(
    file: Path, names: Sequence[str], key: str, requested: str | None, defaults: Iterable[str]
) -> str:
    """Return the column of `file` for the suite key `key`: `requested`, else the first of `defaults`."""
    if name := find_column(file, names, [requested] if requested else defaults):
        return name
    missing = f"no column {requested!r}" if requested else f"no {key.replace('_', ' ')} with a standard name"
    error_type = MissingLabelsError if key == "label_column" else InputError
    raise error_type(f"{file} has {missing}; set {key} to one of its columns: {', '.join(names)}")


def select_domain_column(
    file: Path, names: Sequence[str], options: DatasetOptions, used: Collection[str | None]
) -> str | None:
    """Return the column of `file` that `options` names as the domain. It must not be among the `used`."""
    if not options.domain_column:
        return None
    column = select_column(file, names, "domain_column", options.domain_column, ())
    if column in used:
        raise InputError(f"domain_column is {column!r}, which holds the images or the labels of {file}")
    return column


def read_domains(file: Path, cells: Mapping[int, Any], unit: str) -> dict[int, str]:
    """Return the domain in each of the `cells` of `file`, whose keys count the `unit`, line or row."""
    domains = {}
    for number, cell in cells.items():
        try:
            domains[number] = clean_domain(cell)
        except ValueError as error:
            raise InputError(f"{file}, {unit} {number}: {error}") from error
        if MISSING_VALUE.fullmatch(domains[number]):
            raise InputError(
                f"{file}, {unit} {number}: the domain {cell!r} marks a missing value; correct the row"
            )
    return domains


def normalize_split_value(value: object) -> str:
    """Return a cell of a split column as a split name."""
    return "" if value is None else str(value).strip().casefold()


def select_split_column(
    file: Path, values: Mapping[str, Collection[str]], options: DatasetOptions
) -> str | None:
    """Return the split column of `file`, or None if no column's name or values indicate a split.

    Args:
        file: The table, for error messages.
        values: The distinct results of `normalize_split_value` for each column other than the image,
            label and domain columns.
        options: Its `split_column` overrides the detection.
    """
    if options.split_column == "":
        return None
    if options.split_column:
        column = select_column(file, list(values), "split_column", options.split_column, ())
    else:
        by_values = [
            name for name, each in values.items() if len(each) <= _MAX_SPLIT_COUNT and are_split_names(each)
        ]
        candidates = by_values or [name for name in values if _is_split_column_name(name)]
        if len(candidates) > 1:
            raise InputError(
                f"{file} has several split columns; set split_column to one of {format_names(candidates)}"
            )
        if not candidates:
            return None
        [column] = candidates
    # Rows with a misspelled split would otherwise be dropped.
    unknown = set(values[column]).difference(parse_split_names(values[column]))
    if unknown and not options.test_split:
        raise InputError(
            f"{file} has {format_names(unknown)} in the split column {column!r}; expected train, test or "
            f"val. Set train_split and test_split to two of {format_names(values[column])}, or "
            'split_column = "" if the column is not a split'
        )
    return column


def _is_split_column_name(name: str) -> bool:
    """Return whether `name` is one such as `subset`, `official_split` or `is_train`."""
    is_standard = normalize_column_name(name) in map(normalize_column_name, _SPLIT_COLUMNS)
    return is_standard or "split" in name.casefold() or parse_split_name(name) is not None
