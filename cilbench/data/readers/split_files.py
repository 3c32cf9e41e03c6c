"""Data sets in lists, parquet files or .npz files, whose names or directories may state their splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, takewhile
from pathlib import Path

from cilbench.data.examples import DatasetOptions, Example, RawSplit, Source
from cilbench.data.readers import arrays, image_lists, text_tables
from cilbench.data.readers.columns import MissingLabelsError
from cilbench.data.split_names import (
    Role,
    contains_labels,
    find_name,
    group_by_path,
    parse_split_name,
    parse_split_names,
    select_source,
    select_splits,
    select_train_name,
)
from cilbench.errors import InputError, format_names

FileGroups = Mapping[str, Sequence[Path]]
"""Files by split name."""


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """A format with the description `layout`, whose `read_splits` returns the splits in a group of files."""

    layout: str
    suffixes: set[str]
    read_splits: Callable[[Sequence[Path], DatasetOptions], dict[str, RawSplit]]


def _read_parquet(files: Sequence[Path], options: DatasetOptions) -> dict[str, RawSplit]:
    from cilbench.data.readers import parquet  # Importing pyarrow is slow.

    return parquet.read_splits(files, options)


IMAGE_LIST = FileFormat(
    layout="image list", suffixes=text_tables.SUFFIXES, read_splits=image_lists.read_splits
)
PARQUET = FileFormat(layout="parquet", suffixes={".parquet"}, read_splits=_read_parquet)
NPZ = FileFormat(layout="NumPy arrays", suffixes={".npz"}, read_splits=arrays.read_splits)
FORMATS = (IMAGE_LIST, PARQUET, NPZ)
SUFFIXES = {suffix for file_format in FORMATS for suffix in file_format.suffixes}


def group_files(files: Sequence[Path], use_directories: bool) -> dict[str, list[Path]]:
    """Group `files` by their names without shard numbers.

    With `use_directories`, a file without a split name takes the name of its directory.
    """
    stems = _remove_shard_numbers(files)
    parsed = parse_split_names(set(stems.values()))
    groups = defaultdict(list)
    for file, stem in stems.items():
        groups[file.parent.name if use_directories and stem not in parsed else stem].append(file)
    return groups


def read(location: Path, file_format: FileFormat, groups: FileGroups, options: DatasetOptions) -> Source:
    """Return the data set in the files `groups` of `file_format`. Error messages name `location`."""

    def read_group(name: str, options: DatasetOptions) -> dict[str, RawSplit]:
        _check_shards(location, name, groups[name])
        return file_format.read_splits(groups[name], options)

    # train_split may name a file, or a split inside the training file.
    requested = find_name(groups, options.train_split) if options.train_split else None
    primary = select_train_name(location, groups, requested)
    splits = read_group(primary, options)
    if len(splits) == 1:
        splits = _name_single_split(primary, splits, len(groups) == 1, options)
    elif requested and find_name(splits, requested) is None:
        options = replace(options, train_split=None)
    others = [name for name in groups if name != primary]
    if repeated := [name for name in others if find_name(splits, name) is not None]:
        raise InputError(
            f"the split {repeated[0]!r} is both in {groups[primary][0]} and in {groups[repeated[0]][0]}; "
            'remove one, or set split_column = "" to use the files'
        )

    @cache
    def get_split(name: str) -> RawSplit:
        if name in splits:
            return splits[name]
        # A split column that is named for the training file need not exist in the other files.
        inner = read_group(name, replace(options, split_column=None) if options.split_column else options)
        split, *extra = inner.values()
        if extra:
            raise InputError(
                f"{groups[name][0]} contains the splits {format_names(inner)}; expected one. Set "
                'split_column = "" to use all its rows'
            )
        return split

    def has_labels(name: str) -> bool:
        try:
            return contains_labels(get_split(name))
        except MissingLabelsError:
            return False

    names = [*splits, *others]
    selection = select_splits(location, names, options, has_labels)
    source = selection.make_source(file_format.layout, get_split)
    if file_format is IMAGE_LIST:
        if source.test and not options.test_split and _are_disjoint(source.splits):
            source = _pool_few_shot_splits(source, {n: get_split(n) for n in parse_split_names(names)})
        image_lists.check_source(source)
    return source


def read_domain_lists(root: Path, groups: FileGroups, options: DatasetOptions) -> Source | None:
    """Return the data set if `groups` are lists named DOMAIN_SPLIT beside DOMAIN directories (DomainNet)."""
    matches = [re.fullmatch(r"(.+)[_-]([^_-]+)", name) for name in parse_split_names(groups)]
    pairs = [match for match in matches if match and parse_split_name(match[2])]
    domains = {match[1] for match in pairs}
    if len(domains) < 2 or len(pairs) < len(matches) or not all((root / name).is_dir() for name in domains):
        return None
    if options.domain_column or (options.train_split and find_name(groups, options.train_split)):
        return None
    examples: dict[str, list[Example]] = defaultdict(list)
    files: dict[str, list[Path]] = defaultdict(list)
    for match in pairs:
        for split in image_lists.read_splits(groups[match[0]], replace(options, split_column="")).values():
            examples[match[2].casefold()] += [each._replace(domain=match[1]) for each in split.examples()]
        files[match[2].casefold()] += groups[match[0]]
    splits = {name: RawSplit.from_image_files(examples[name], files[name]) for name in examples}
    image_lists.check_source(source := select_source(root, "image lists by domain", splits, options))
    return source


def _remove_shard_numbers(files: Sequence[Path]) -> dict[Path, str]:
    """Return each file's stem. `train-00001-of-00004` and consecutive numbers denote parquet shards."""
    stems = {file: file.stem for file in files}
    numbered: dict[tuple[Path, str], dict[Path, int]] = defaultdict(dict)
    for file in (file for file in files if file.suffix.lower() in PARQUET.suffixes):
        if match := re.fullmatch(r"(.*?)[-_.]?\d+-of-\d+.*|(.*?part)-\d{5}-.*", file.stem):
            stems[file] = match[1] or match[2] or ""
        elif match := re.fullmatch(r"(.*?)[-_.]?(\d+)", file.stem):
            numbered[file.parent, match[1]][file] = int(match[2])
    for (_, stem), numbers in numbered.items():
        if (first := min(numbers.values())) <= 1 and max(numbers.values()) == first + len(numbers) - 1:
            stems |= dict.fromkeys(numbers, stem)
    return stems


def _check_shards(location: Path, name: str, files: Sequence[Path]) -> None:
    if len(directories := {file.parent for file in files}) > 1:
        raise InputError(
            f"{location} has the split {name!r} in {len(directories)} directories; set data to one of "
            f"{format_names(map(str, directories))}"
        )
    declared = re.search(r"\d-of-(\d+)", files[0].name)
    if declared and int(declared[1]) != len(files):
        raise InputError(
            f"{files[0].parent} has {len(files)} {name} files, but their names say there are "
            f"{int(declared[1])}; restore the missing ones or remove the extra ones"
        )


def _name_single_split(
    file_name: str, splits: dict[str, RawSplit], is_only_file: bool, options: DatasetOptions
) -> dict[str, RawSplit]:
    """Name the only split of a file, or divide it if there is no other file and its paths state splits."""
    [(name, split)] = splits.items()
    if is_only_file and len(split.files or ()) > 1:
        examples = list(takewhile(lambda example: isinstance(example.content, Path), split.examples()))
        names_file = options.train_split and find_name([file_name], options.train_split)
        path_options = replace(options, train_split=None) if names_file else options
        groups = group_by_path(examples, path_options) if examples else {}
        if groups and len(examples) == sum(1 for _ in split.examples()):
            return {name: RawSplit(examples=each.copy, files=split.files) for name, each in groups.items()}
    is_requested = options.train_split and find_name([name], options.train_split)
    return {name if is_requested else file_name: split}


def _are_disjoint(splits: Sequence[RawSplit]) -> bool:
    labels = [{example.label for example in split.examples()} for split in splits]
    return all(first.isdisjoint(second) for first, second in combinations(labels, 2))


def _pool_few_shot_splits(source: Source, splits: Mapping[str, RawSplit]) -> Source:
    """Pool train, val and test lists that divide the classes and not the images, as mini-ImageNet's do."""
    roles = [name.role for name in parse_split_names(splits).values()]
    if sorted(roles) != sorted(Role) or not _are_disjoint(list(splits.values())):
        return source
    examples = [example for split in splits.values() for example in split.examples()]
    files = [file for split in splits.values() for file in split.files or ()]
    return replace(
        source,
        train=RawSplit(examples=examples.copy, files=files),
        test=None,
        split_description=f"pools {format_names(splits)}, which have no class in common",
    )
