"""Trees of image files whose directory names give the split, the domain and the class."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cilbench.data.examples import DatasetOptions, Example, RawSplit, Source
from cilbench.data.readers.inventory import UNSUPPORTED_IMAGE_SUFFIXES, Inventory, Parts, get_suffix
from cilbench.data.split_names import (
    are_requested,
    are_split_names,
    group_by_path,
    parse_split_name,
    parse_split_names,
    select_source,
    select_splits,
)
from cilbench.errors import InputError, format_names
from cilbench.files import read_text

LEVELS_PATTERN = re.compile(r"level[1-9](/level[1-9])*")
"""The values of `label_column` that select directory levels."""
_MIN_DOMAIN_COVERAGE = 0.8
"""The fraction of (domain, class) pairs that must exist for a tree to be read as DOMAIN/CLASS."""
_TINY_IMAGENET_LABELS = "val_annotations.txt"


@dataclass(frozen=True, kw_only=True)
class ImageDirectory:
    """A directory with images. `levels` are the indices of those `parts` that may name a domain or class."""

    parts: Parts
    levels: Sequence[int]

    @property
    def names(self) -> list[str]:
        """The directory names at `levels`."""
        return [self.parts[level] for level in self.levels]

    def drop_level(self, index: int) -> "ImageDirectory":
        """Return a copy without the member of `levels` at `index`, if there is one."""
        return replace(self, levels=[*self.levels[:index], *self.levels[index + 1 :]])


def read(inventory: Inventory, options: DatasetOptions) -> Source:
    """Return the data set of the image tree `inventory`, read with `options`."""
    root, splits = inventory.root, _group_by_split(inventory, options)
    if options.domain_column:
        raise InputError(
            f"domain_column is {options.domain_column!r}, but {root} has image directories and no table; "
            "remove it. The directories above the class directories are the domains"
        )
    selection = select_splits(root, splits, options, lambda name: _has_labels(inventory, splits[name]))
    annotations = _find_annotations(inventory, splits[selection.test]) if selection.test else None
    names = [selection.train, *([selection.test] if selection.test and not annotations else [])]
    directories = _drop_constant_levels({name: splits[name] for name in names})
    if empty := [name for name in names if not directories[name]]:
        raise InputError(
            f"{root / empty[0]} has no class directories; expected train/CLASS/ and test/CLASS/, two or more "
            "class directories alone, lists of images, or .parquet or .npz files"
        )
    selected = [directory for name in names for directory in directories[name]]
    class_levels = _select_class_levels(root, selected, options.label_column)
    _refuse_empty_classes(inventory, selected, class_levels[-1])

    def get_split(name: str) -> RawSplit:
        if annotations and name == selection.test:
            return _read_annotations(annotations)
        return RawSplit.from_image_files(
            [
                each
                for directory in directories[name]
                for each in _list_examples(inventory, directory, class_levels)
            ]
        )

    source = selection.make_source(_describe_layout(selected, class_levels), get_split)
    if "" in splits and (groups := group_by_path(list(source.train.examples()), options)):
        by_name = {name: RawSplit.from_image_files(examples) for name, examples in groups.items()}
        return select_source(root, source.layout, by_name, options)
    return source


def has_labeled_splits(inventory: Inventory, options: DatasetOptions) -> bool:
    """Return whether `inventory` has two or more split directories that contain class directories."""
    splits = _group_by_split(inventory, options)
    return sum(_has_labels(inventory, directories) for directories in splits.values()) > 1


def _group_by_split(inventory: Inventory, options: DatasetOptions) -> dict[str, list[ImageDirectory]]:
    """Return the image directories by split name. Without split directories, the only name is ""."""
    paths = list(inventory.images)
    depth = max(map(len, paths), default=0)
    names_by_level = [{parts[level] for parts in paths if len(parts) > level} for level in range(depth)]
    if (level := _find_split_level(paths, names_by_level, options)) is None:
        return {"": [ImageDirectory(parts=parts, levels=range(len(parts))) for parts in paths]}
    varying_levels = [each for each in range(level) if len(names_by_level[each]) > 1]
    splits = defaultdict(list)
    for parts in paths:
        if len(parts) > level:
            levels = [*varying_levels, *range(level + 1, len(parts))]
            splits[parts[level]].append(ImageDirectory(parts=parts, levels=levels))
        elif varying_levels and len(parts) > varying_levels[0]:
            raise InputError(
                f"{inventory.root.joinpath(*parts)} has images outside the split directories "
                f"{format_names(names_by_level[level])}; move them into one"
            )
    index = len(varying_levels)
    for name, directories in splits.items():
        # Archives often unpack to train/train/CLASS or train/images/CLASS.
        nested, *others = {"".join(directory.names[index : index + 1]) for directory in directories}
        if not others and (nested == "images" or parse_split_name(nested)):
            splits[name] = [directory.drop_level(index) for directory in directories]
    return splits


def _find_split_level(
    paths: list[Parts], names_by_level: list[set[str]], options: DatasetOptions
) -> int | None:
    for level, names in enumerate(names_by_level):
        if are_requested(names, options) or are_split_names(names):
            return level
    # One split name among other names may be a class, but a class directory rarely has subdirectories.
    for level, names in enumerate(names_by_level):
        parsed = parse_split_names(names) if len(names) > 1 and not options.label_column else {}
        if any(parts[level] in parsed for parts in paths if set(parts[level + 1 :]) - {"images"}):
            return level
    return None


def _has_labels(inventory: Inventory, directories: list[ImageDirectory]) -> bool:
    return any(each.levels for each in directories) or bool(_find_annotations(inventory, directories))


def _drop_constant_levels(splits: dict[str, list[ImageDirectory]]) -> dict[str, list[ImageDirectory]]:
    """Drop the levels that have one name throughout, and the directories that then have no level."""
    index = 0
    while names := {d.names[index] for each in splits.values() for d in each if len(d.levels) > index}:
        if len(names) == 1:
            splits = {name: [d.drop_level(index) for d in each] for name, each in splits.items()}
        else:
            index += 1
    return {name: [directory for directory in each if directory.levels] for name, each in splits.items()}


def _select_class_levels(root: Path, directories: list[ImageDirectory], requested: str | None) -> list[int]:
    """Return the indices into `ImageDirectory.names` that form the label."""
    depths = {len(directory.levels) for directory in directories}
    if requested:
        levels = sorted(int(digit) - 1 for digit in re.findall(r"\d", requested))
        if not LEVELS_PATTERN.fullmatch(requested) or levels[-1] >= min(depths):
            choices = [f"level{level + 1}" for level in range(min(depths))]
            raise InputError(
                f"label_column is {requested!r} for the image directories in {root}; expected one of "
                f"{format_names(choices)}"
            )
        return levels
    pairs = {tuple(directory.names[:2]) for directory in directories if len(directory.levels) > 1}
    outer, inner = ({pair[index] for pair in pairs} for index in (0, 1))
    if len(inner) == len(pairs):  # No subdirectory name repeats, so none can be a class in several domains.
        return [0]
    coverage = len(pairs) / (len(outer) * len(inner))
    if depths == {2} and len(outer) <= len(inner) and coverage >= _MIN_DOMAIN_COVERAGE:
        return [1]
    raise InputError(
        f"cannot identify the class directories of {root}; set label_column to level1 "
        f"({format_names(outer, 3)}), to level2 ({format_names(inner, 3)}) with level1 as the domain, or to "
        "level1/level2"
    )


def _refuse_empty_classes(inventory: Inventory, directories: list[ImageDirectory], class_level: int) -> None:
    class_paths = {each.parts[: each.levels[class_level] + 1] for each in directories}
    parents, names = {parts[:-1] for parts in class_paths}, {parts[-1] for parts in class_paths}
    nonempty = {parts[: depth + 1] for parts in inventory.images for depth in range(len(parts))}
    for parts in inventory.files:
        if parts and parts[:-1] in parents and parts not in nonempty and parts[-1] not in names:
            path = inventory.root.joinpath(*parts)
            raise InputError(f"the class directory {path} has no images; add images or remove it")


def _list_examples(inventory: Inventory, directory: ImageDirectory, class_levels: list[int]) -> list[Example]:
    path, names = inventory.root.joinpath(*directory.parts), directory.names
    label, domain = "/".join(names[level] for level in class_levels), "/".join(names[: class_levels[0]])
    files = [path / name for name in inventory.images[directory.parts]]
    if unsupported := [file for file in files if get_suffix(file.name) in UNSUPPORTED_IMAGE_SUFFIXES]:
        raise InputError(f"{unsupported[0]} is in a format that Pillow does not read; convert it to PNG")
    return [Example(location=str(file), content=file, label=label, domain=domain) for file in files]


def _describe_layout(directories: list[ImageDirectory], class_levels: list[int]) -> str:
    has_subdirectories = any(len(each.levels) > class_levels[-1] + 1 for each in directories)
    pattern = "DOMAIN/" * bool(class_levels[0]) + "CLASS/" + "*/" * has_subdirectories
    return f"image directories ({pattern}image)"


def _find_annotations(inventory: Inventory, directories: list[ImageDirectory]) -> Path | None:
    """Return the label file of Tiny-ImageNet's val/images, if `directories` is that directory."""
    parts = directories[0].parts
    if parts[-1:] == ("images",) and _TINY_IMAGENET_LABELS in inventory.files[parts[:-1]]:
        return inventory.root.joinpath(*parts[:-1], _TINY_IMAGENET_LABELS)
    return None


def _read_annotations(file: Path) -> RawSplit:
    rows = [[*line.split(), ""] for line in read_text(file).splitlines() if line.strip()]
    paths = [file.parent / "images" / row[0] for row in rows]
    examples = [
        Example(location=str(path), content=path, label=row[1]) for path, row in zip(paths, rows, strict=True)
    ]
    return RawSplit.from_image_files(examples, [file])
