"""Parsing of the text formats that list images: CSV, JSON Lines, and lines of `path label`."""

import csv
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cilbench.data.readers.columns import LABEL_COLUMNS, PATH_COLUMNS, normalize_column_name
from cilbench.data.readers.inventory import IMAGE_SUFFIXES, get_suffix
from cilbench.data.split_names import parse_split_name
from cilbench.errors import InputError
from cilbench.files import read_text

PLAIN_SUFFIXES = {".txt", ".lst", ".list"}
SUFFIXES = {".csv", ".tsv", ".jsonl", *PLAIN_SUFFIXES}
_MAX_TITLE_LINES = 8
_IMAGE_SUFFIX = rf"\.(?:{'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})"
_PATH_AND_LABEL = re.compile(rf'"?(.+?{_IMAGE_SUFFIX})"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_PATH_AND_NUMBER = re.compile(r"(.+?)(?:\s+(-?\d+))?")


@dataclass(frozen=True, kw_only=True)
class TextTable:
    """The column `names` of a text file, and its `rows`, by line number, with one cell per name."""

    names: list[str]
    rows: dict[int, list[str]]


def read_table(file: Path) -> TextTable:
    """Parse `file` according to its suffix. A file without a header has the columns `path` and `label`."""
    text = read_text(file)
    if file.suffix.lower() == ".jsonl":
        return _parse_json_lines(file, text)
    first_line = text.lstrip().partition("\n")[0]
    has_header = _has_column(re.split(r'["\',;\t]+', first_line), PATH_COLUMNS)
    if file.suffix.lower() in PLAIN_SUFFIXES and not has_header:
        return _parse_plain_lines(file, text)
    return _parse_csv(file, text)


def is_image_list(file: Path) -> bool:
    """Return whether the first lines of `file` name images, which those of a log or a README do not."""
    with file.open("rb") as stream:
        # Without NUL bytes, UTF-16 is detected too, and is then refused instead of ignored.
        lines = stream.read(4096).replace(b"\0", b"").decode(errors="ignore").splitlines()
    lines = [line.strip() for line in lines if line.strip()]
    if file.suffix.lower() in PLAIN_SUFFIXES:
        return any(
            _PATH_AND_LABEL.fullmatch(line) or re.fullmatch(r"\S+/\S+( \d+)?", line) for line in lines[:3]
        )
    header = re.split(r"[^\w ]+", lines[0]) if lines else []
    if _is_header(header) or (_has_column(header, LABEL_COLUMNS) and parse_split_name(file.stem)):
        return True  # Its paths may lack a suffix.
    return any(re.search(rf"{_IMAGE_SUFFIX}\b", line, re.IGNORECASE) for line in lines[:5])


def read_lines(file: Path) -> dict[int, str]:
    """Return the stripped lines of `file` that are neither blank nor comments, by line number."""
    return _number_lines(read_text(file))


def _has_column(names: Iterable[str], candidates: Iterable[str]) -> bool:
    return not set(map(normalize_column_name, names)).isdisjoint(map(normalize_column_name, candidates))


def _is_header(cells: list[str]) -> bool:
    return _has_column(cells, PATH_COLUMNS) and _has_column(cells, LABEL_COLUMNS)


def _number_lines(text: str) -> dict[int, str]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return {number: line for number, line in lines if line and not line.startswith("# ")}


def _parse_plain_lines(file: Path, text: str) -> TextTable:
    rows: dict[int, list[str]] = {}
    for number, line in _number_lines(text).items():
        if not rows and len(words := line.split()) == 2 and _has_column(words[:1], PATH_COLUMNS):
            continue  # A header.
        match = _PATH_AND_LABEL.fullmatch(line) or _PATH_AND_NUMBER.fullmatch(line)
        assert match is not None  # The second pattern matches every nonempty line.
        path, label = match[1], (match[2] or "").strip('"')
        if re.search(r"[\s,;]-?\d[\d.]*$", label) or re.match(r"-?\d+\s", label):
            raise InputError(
                f"{file}, line {number}, has {label!r} after the path; expected one label. For more "
                "columns, use a CSV file with a header"
            )
        rows[number] = [path, label]
    if any(label for _, label in rows.values()):
        return TextTable(names=["path", "label"], rows=rows)
    return TextTable(names=["path"], rows={number: row[:1] for number, row in rows.items()})


def _parse_json_lines(file: Path, text: str) -> TextTable:
    objects = {}
    for number, line in _number_lines(text).items():
        try:
            objects[number] = dict(json.loads(line).items())
        except (ValueError, AttributeError) as error:
            raise InputError(f"{file}, line {number}, is not a JSON object ({error})") from error
    names = list(dict.fromkeys(name for each in objects.values() for name in each))
    rows = {
        number: ["" if each.get(name) is None else str(each[name]).strip() for name in names]
        for number, each in objects.items()
    }
    return TextTable(names=names, rows=rows)


def _parse_csv(file: Path, text: str) -> TextTable:
    if declared := re.match(r'\s*"?sep=(.)"?[,;\t]*\n', text):  # Excel's delimiter declaration.
        delimiter, text = declared[1], "\n" * declared[0].count("\n") + text[declared.end() :]
    else:
        # Spreadsheets use semicolons where the comma is the decimal mark.
        delimiter = max(",;\t|", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True
    )
    rows = {}
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows[reader.line_num] = [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}, cannot be read as CSV ({error})") from error
    first_number, names = next(iter(rows.items()), (0, ["path"]))
    later_lines = islice(rows.items(), 1, _MAX_TITLE_LINES)
    header_number = next((number for number, cells in later_lines if _is_header(cells)), None)
    if header_number and not _is_header(names):
        raise InputError(f"{file} has its header in line {header_number}; remove any lines above the header")
    if get_suffix(names[0]) in IMAGE_SUFFIXES and len(names) <= 2:
        names = ["path", "label"][: len(names)]
    else:
        rows.pop(first_number, None)
    for number, cells in rows.items():
        if any(cells[len(names) :]):
            raise InputError(
                f"{file}, line {number} has more cells than the header {delimiter.join(names)!r}; remove any "
                f"lines above the header, and quote cells that contain {delimiter!r}"
            )
        cells += [""] * (len(names) - len(cells))
    return TextTable(names=names, rows=rows)
