"""Checks, before a test split is generated, that no unread file or directory may define one."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cilbench.data.examples import Source
from cilbench.data.readers import split_files, text_tables
from cilbench.data.readers.inventory import Inventory, get_suffix, list_visible_entries
from cilbench.data.split_names import GENERATED_HINT, Role, parse_split_name
from cilbench.errors import InputError, format_names

_SPLIT_FILE_SUFFIXES = split_files.SUFFIXES | {
    ".json",
    ".mat",
    ".pkl",
    ".npy",
    ".h5",
    ".xlsx",
    ".zip",
    ".tar",
}


def check_directory(inventory: Inventory, skipped_files: Sequence[str]) -> None:
    """Check the `skipped_files` and unread directories of `inventory`, and lists of it in its parent."""
    root, skipped = inventory.root, set(skipped_files)
    used_directories = {
        parts[:depth]
        for parts, names in inventory.files.items()
        if any("/".join((*parts, name)) not in skipped for name in names)
        for depth in range(len(parts) + 1)
    }
    # Files among the images are annotations of single images.
    files = [
        name
        for name in skipped_files
        if get_suffix(name) in _SPLIT_FILE_SUFFIXES
        and ("/" not in name or tuple(name.split("/")[:-1]) not in inventory.images)
    ]
    _check_names(
        root, files + ["/".join(parts) for parts in inventory.files if parts not in used_directories]
    )
    with suppress(PermissionError):
        entries = list_visible_entries(root.parent)
        _check_names(root.parent, [entry.name for entry in entries if _is_list_of(Path(entry), root)])


def check_beside_file(file: Path, source: Source) -> None:
    """Check the files and directories beside `file`, from which `source` was read."""
    used_files = set(source.files or ())
    parents = {used.parent for used in used_files}
    used_directories = parents.union(*(parent.parents for parent in parents))
    # A file that holds its images and has no split name may be in a directory of unrelated files.
    is_self_contained = file.suffix.lower() not in text_tables.SUFFIXES and not parse_split_name(file.stem)
    suffixes = {file.suffix.lower()} if is_self_contained else _SPLIT_FILE_SUFFIXES
    names = [
        entry.name
        for entry in list_visible_entries(file.parent)
        if (not is_self_contained if entry.is_dir() else get_suffix(entry.name) in suffixes)
        and Path(entry) not in used_files
        and Path(entry) not in used_directories
    ]
    _check_names(file.parent, names)


def _is_split_candidate(name: str) -> bool:
    parsed = parse_split_name(stem := Path(name).stem)
    return "split" in stem.casefold() or (parsed is not None and parsed.role is not Role.TRAIN)


def _is_list_of(file: Path, directory: Path) -> bool:
    """Return whether `file` may list a test split of the images in its sibling `directory`."""
    if not (
        file.suffix.lower() in text_tables.SUFFIXES and _is_split_candidate(file.name) and file.is_file()
    ):
        return False
    with file.open("rb") as stream:
        return f"{directory.name}/" in stream.read(4096).decode(errors="ignore")


def _check_names(directory: Path, names: Iterable[str]) -> None:
    if candidates := list(filter(_is_split_candidate, names)):
        raise InputError(
            f"{directory} has {format_names(candidates)}, which may define a test split but is not read. "
            f"Store both splits in one layout, and set data to their directory ({GENERATED_HINT})"
        )
