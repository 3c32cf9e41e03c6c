"""Text files that list image paths, with labels in a column or in the paths' directories."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cilbench.data.examples import DatasetOptions, Example, RawSplit, Source
from cilbench.data.readers import columns
from cilbench.data.readers.inventory import IMAGE_SUFFIXES, get_suffix, list_visible_entries
from cilbench.data.readers.text_tables import read_table
from cilbench.data.split_names import parse_split_name
from cilbench.errors import InputError, format_names

_IMPLIED_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG")
"""Tried for a path without an image suffix, as in Food-101's lists."""


def read_splits(files: Sequence[Path], options: DatasetOptions) -> dict[str, RawSplit]:
    """Return the splits of the one list in `files`, by split column value, or under "" without a column."""
    file, *others = files
    if others:
        raise InputError(f"{format_names(map(str, files))} list the same split; set data to one of them")
    table = read_table(file)
    if not table.rows:
        raise InputError(f"{file} lists no images")
    names = table.names
    image = columns.select_column(file, names, "image_column", options.image_column, columns.PATH_COLUMNS)
    label = columns.find_column(
        file, names, [options.label_column] if options.label_column else columns.LABEL_COLUMNS
    )
    domain = columns.select_domain_column(file, names, options, (image, label))
    cells = {number: row[names.index(domain)] for number, row in table.rows.items()} if domain else {}
    domains = columns.read_domains(file, cells, "line")
    values = {
        name: {columns.normalize_split_value(row[index]) for row in table.rows.values()}
        for index, name in enumerate(names)
        if name and name not in (image, label, domain)
    }
    split = columns.select_split_column(file, values, options)
    paths = {number: row[names.index(image)].replace("\\", "/") for number, row in table.rows.items()}
    if label:
        labels = {number: row[names.index(label)] for number, row in table.rows.items()}
    else:
        labels = {number: ["", *path.split("/")][-2] for number, path in paths.items()}
        # Another column may hold the labels, so the directories are used only if there is none.
        has_other_columns = bool(values.keys() - {split}) and file.stem != "metadata"
        if options.label_column or has_other_columns or len(set(labels.values())) < 2:
            columns.select_column(file, names, "label_column", options.label_column, ())
    paths_by_split: dict[str, dict[int, str]] = defaultdict(dict)
    for number, row in table.rows.items():
        name = columns.normalize_split_value(row[names.index(split)]) if split else ""
        paths_by_split[name][number] = paths[number]
    splits = {}
    for name, split_paths in paths_by_split.items():
        examples = [
            Example(
                location=f"{file}, line {number} ({path.name})",
                content=path,
                label=labels[number],
                domain=domains.get(number, ""),
            )
            for number, path in resolve_paths(file, split_paths, name)
        ]
        splits[name] = RawSplit.from_image_files(examples, [file])
    return splits


def resolve_paths(
    file: Path, paths: Mapping[int, str], split: str = "", unit: str = "line"
) -> Iterator[tuple[int, Path]]:
    """Yield the key and the existing file for each of `paths`, which `file` lists for `split`.

    The keys of `paths` count the `unit`, line or row. All paths start from one base directory: the first
    candidate that contains the first path.
    """
    first_path = next(iter(paths.values()))
    bases = _iterate_base_directories(file, split)
    base = next((base for base in bases if _find_file(base, first_path)), file.parent)
    for number, written in paths.items():
        if not (path := _find_file(base, written)):
            raise InputError(f"{file}, {unit} {number}: there is no file {written!r} in {base}")
        yield number, path


def check_source(source: Source) -> None:
    """Refuse a `source` that lists an image twice, or has labels that would become spurious classes."""
    by_path: dict[str, Example] = {}
    for example in (example for split in source.splits for example in split.examples()):
        if (first := by_path.setdefault(str(example.content), example)) is not example:
            raise InputError(
                f"one image is listed twice, in {first.location} with the label {first.label!r} and in "
                f"{example.location} with the label {example.label!r}; keep one"
            )
    check_labels({example.label: example for example in reversed(by_path.values())})


def check_labels(examples: Mapping[str, Example]) -> None:
    """Refuse missing-value markers, formatted numbers and multi-label cells among the keys of `examples`."""
    has_numbers = any(label.isdecimal() for label in examples)
    spellings: dict[tuple[str, ...], str] = {}
    for label, example in examples.items():
        if isinstance(example.content, Path) and label == example.content.parent.name:
            continue
        prefix = f"{example.location}: the label {label!r}"
        if columns.MISSING_VALUE.fullmatch(label):
            raise InputError(f"{prefix} marks a missing value; correct or remove the row")
        words = tuple(sorted(re.split(r"[\s,;|]+", label)))
        is_reordered = spellings.setdefault(words, label).split() != label.split()
        if label.startswith("[") or (len(words) > 1 and (is_reordered or set(words) <= examples.keys())):
            raise InputError(
                f"{prefix} lists several classes; expected one label per image. If it is one class, join "
                "its words with _"
            )
        # A spreadsheet's scientific notation is exact only if it shows every digit.
        scientific = re.fullmatch(r"\d\.(\d+)[eE]\+(\d\d)", label)
        is_exact = (
            len(scientific[1]) >= int(scientific[2]) if scientific else re.fullmatch(r"\d+(\.0+)?|\w+", label)
        )
        if has_numbers and re.search(r"\d", label) and not is_exact:
            raise InputError(f"{prefix} is among whole numbers; expected digits only")


def _iterate_base_directories(file: Path, split: str) -> Iterator[Path]:
    """Yield the list's directory and its parent, each followed by its split's and its `images` directory."""
    split_names = list(filter(None, map(parse_split_name, (split, file.stem))))
    for directory in (file.parent, file.parent.parent):
        yield directory
        for split_name in split_names:
            for entry in list_visible_entries(directory):
                parsed = parse_split_name(entry.name) if entry.is_dir() else None
                if parsed and parsed.role is split_name.role and parsed.affix in ((), split_name.affix):
                    yield Path(entry)
        yield directory / "images"


def _find_file(base: Path, written: str) -> Path | None:
    suffixes = ("",) if get_suffix(written) in IMAGE_SUFFIXES else ("", *_IMPLIED_SUFFIXES)
    # macOS stores accents decomposed, and lists usually have them composed.
    forms = written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)
    for name in (form + suffix for form in dict.fromkeys(forms) for suffix in suffixes):
        if os.path.isfile(path := os.path.join(base, name)):  # noqa: PTH113, PTH118
            return Path(path).resolve() if ".." in name else Path(path)
    return None
