"""A single traversal of a data directory, shared by layout detection and the readers."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import Image

from cilbench.errors import InputError

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".png", ".apng", ".bmp", ".dib", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi", ".sgi"),
}
UNSUPPORTED_IMAGE_SUFFIXES = {".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".arw"}
_TEXT_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".md"}
_SNIFFED_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}

Parts = tuple[str, ...]
"""A directory's path components, relative to the inventory's root."""


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """The visible files below `root`: `files` maps every directory to its sorted file names."""

    root: Path
    files: dict[Parts, list[str]]

    @cached_property
    def images(self) -> dict[Parts, list[str]]:
        """The names of the image files, for each directory that has any."""
        images = {
            parts: [name for name in names if _is_image(directory, name)]
            for parts, names in self.files.items()
            for directory in [self.root.joinpath(*parts)]
        }
        return {parts: names for parts, names in images.items() if names}

    def find_files(self, suffixes: Collection[str], max_depth: int) -> Iterator[Path]:
        """Yield the files with one of the lowercase `suffixes`, at most `max_depth` directories deep."""
        for parts, names in self.files.items():
            if len(parts) <= max_depth:
                yield from (self.root.joinpath(*parts, n) for n in names if get_suffix(n) in suffixes)

    def find_skipped_files(self, used_files: Collection[Path]) -> list[str]:
        """Return the paths, relative to `root`, of the files that are not among `used_files`."""
        used, skipped = set(map(str, used_files)), []
        for parts, names in self.files.items():
            prefix = os.path.join(self.root, *parts, "")  # noqa: PTH118
            skipped += ["/".join((*parts, name)) for name in names if prefix + name not in used]
        return skipped


def scan_directory(root: Path, subdirectories: Collection[str] | None = None) -> Inventory:
    """List the files below `root`, or only below those of its directories named in `subdirectories`."""
    files: dict[Parts, list[str]] = {}

    def visit(parts: Parts, ancestors: frozenset[Path]) -> None:
        directory = root.joinpath(*parts)
        if (target := directory.resolve()) in ancestors:  # A symbolic link cycle.
            return
        names = files[parts] = []
        for entry in list_visible_entries(directory):
            if not parts and subdirectories is not None and entry.name not in subdirectories:
                continue
            if entry.is_dir():
                visit((*parts, entry.name), ancestors | {target})
            elif entry.is_file():
                names.append(entry.name)
            elif entry.is_symlink():
                raise InputError(f"{entry.path} is a broken symbolic link; restore its target or remove it")

    visit((), frozenset())
    return Inventory(root=root, files=files)


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the sorted entries of `directory`, without hidden files, system files and cilbench's results."""
    with os.scandir(directory) as entries:
        visible = [
            entry
            for entry in entries
            if not (entry.name.startswith(".") or entry.name in _SYSTEM_NAMES)
            and not (entry.name == "results" and any(Path(entry).rglob(".locks")))
        ]
    return sorted(visible, key=lambda entry: entry.name)


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of the file `name`, without the cost of constructing a Path."""
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def _is_image(directory: Path, name: str) -> bool:
    if (suffix := get_suffix(name)) in _TEXT_SUFFIXES:
        return False
    if suffix in IMAGE_SUFFIXES or suffix in UNSUPPORTED_IMAGE_SUFFIXES:
        return True
    try:
        Image.open(directory / name, formats=_SNIFFED_FORMATS).close()
    except OSError:
        return False
    return True
