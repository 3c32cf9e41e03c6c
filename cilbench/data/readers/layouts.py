"""Detection of the layout of a file or directory, and of splits that are stored beside it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cilbench.data.examples import GENERATED, DatasetOptions, Source
from cilbench.data.readers import builtin, cub, directories, split_files, text_tables, unread_splits
from cilbench.data.readers.inventory import Inventory, get_suffix, list_visible_entries, scan_directory
from cilbench.data.readers.split_files import FORMATS, IMAGE_LIST, NPZ, PARQUET, FileGroups, group_files
from cilbench.data.split_names import Role, find_name, parse_split_name, parse_split_names
from cilbench.errors import InputError, format_names

_MAX_FILE_DEPTH = 4
_LIST_DIRECTORIES = ("meta", "labels", "lists", "split", "splits", "annotations")


@dataclass(frozen=True, kw_only=True)
class ResolvedData:
    """An undecoded data set.

    Attributes:
        name: The name in records, unless the content is that of a known data set.
        source: Its splits.
        is_named: Whether `name` is a built-in data set's, rather than a file's or directory's.
        skipped_files: The files below its directory that are not read, as relative paths.
    """

    name: str
    source: Source
    is_named: bool = False
    skipped_files: Sequence[str] = ()


def read_path(path: Path, options: DatasetOptions) -> ResolvedData:
    """Detect the layout of the existing file or directory `path`, and read it with `options`."""
    # A symbolic link keeps its own name and siblings, which may state the split.
    path = path.resolve() if ".." in path.parts else path.absolute()
    if path.is_file():
        if path.name in cub.FILE_NAMES and path.with_name(cub.LABELS_FILE).exists():
            return read_path(path.parent, options)
        return ResolvedData(name=path.stem, source=_read_file(path, options))
    if found := builtin.find_download(path):
        download, root = found
        return ResolvedData(
            name=download.dataset_info.name, source=download.read(root, options), is_named=True
        )
    if path.name == "images" and _has_split_lists(path.parent) and not _selects_levels(options):
        path = path.parent
    if siblings := _find_sibling_directories(path):
        options = _request_train_split(path, path.name, [sibling.name for sibling in siblings], options)
        scanned = [path] if options.test_split == GENERATED else [path, *siblings]
        inventory = scan_directory(path.parent, [directory.name for directory in scanned])
    else:
        inventory = scan_directory(path)
    source = _read_inventory(inventory, options)
    skipped_files = inventory.find_skipped_files(source.files or ())
    if source.test is None and options.test_split != GENERATED:
        unread_splits.check_directory(inventory, skipped_files)
    return ResolvedData(name=path.name, source=source, skipped_files=skipped_files)


def _read_file(path: Path, options: DatasetOptions) -> Source:
    """Read `path`, with the other splits beside it if its name or its directory's name is a split name."""
    file_format = next((each for each in FORMATS if path.suffix.lower() in each.suffixes), None)
    if not file_format:
        raise InputError(
            f"{path} has the suffix {path.suffix!r}; expected a directory or one of "
            f"{', '.join(sorted(split_files.SUFFIXES))}. Unpack or convert it"
        )
    siblings = _find_sibling_directories(path.parent)
    # A list may exist in several formats. The format of `path` takes precedence.
    files = [
        file
        for file in _list_files([path.parent, *siblings], file_format.suffixes)
        if file != path and (file.suffix == path.suffix or not file.with_suffix(path.suffix).exists())
    ]
    if file_format is IMAGE_LIST:
        files = _select_image_lists(files, [path])
    groups = group_files(sorted([path, *files]), use_directories=bool(siblings))
    name = next(name for name, group in groups.items() if path in group)
    if name in parse_split_names(groups):
        options = _request_train_split(path, name, groups, options)
    elif not (options.test_split and find_name(groups, options.test_split)):
        groups = {path.stem: [path]}
    else:
        options = replace(options, train_split=options.train_split or name)
    source = split_files.read(path, file_format, groups, options)
    if source.test is None and options.test_split != GENERATED:
        unread_splits.check_beside_file(path, source)
    return source


def _read_inventory(inventory: Inventory, options: DatasetOptions) -> Source:
    root = inventory.root
    if _selects_levels(options):
        return directories.read(inventory, options)
    if cub_roots := [parts for parts, names in inventory.files.items() if cub.LABELS_FILE in names]:
        if len(cub_roots) > 1:
            raise InputError(f"{root} holds {len(cub_roots)} data sets; set data to the directory of one")
        return cub.read(root.joinpath(*cub_roots[0]), options)
    if files := list(inventory.find_files(PARQUET.suffixes, _MAX_FILE_DEPTH)):
        return split_files.read(root, PARQUET, _group_below(root, files), options)
    if groups := _select_list_groups(inventory, options):
        domain_root = next(iter(groups.values()))[0].parent
        source = split_files.read_domain_lists(domain_root, groups, options)
        return source or split_files.read(root, IMAGE_LIST, groups, options)
    if len(inventory.images) < 2 and (files := list(inventory.find_files(NPZ.suffixes, _MAX_FILE_DEPTH))):
        return split_files.read(root, NPZ, _group_below(root, files), options)
    return directories.read(inventory, options)


def _select_list_groups(inventory: Inventory, options: DatasetOptions) -> FileGroups:
    """Return the image lists that define the data set, or none if its directories define it."""
    root, has_class_directories = inventory.root, len(inventory.images.keys() - {()}) > 1
    files = list(inventory.find_files(IMAGE_LIST.suffixes, _MAX_FILE_DEPTH))
    parsed = parse_split_names({file.stem for file in files})
    # Text files among the images are captions or bounding boxes, of which there may be one per image.
    files = [
        file
        for file in files
        if file.suffix.lower() not in text_tables.PLAIN_SUFFIXES
        or (file.stem in parsed and not parsed[file.stem].affix)
        or file.parent.relative_to(root).parts not in inventory.images
        or file.parent == root
    ]
    groups = _group_below(root, _select_image_lists(files, []))
    roles = {name.role for name in parse_split_names(groups).values()}
    is_requested = bool(options.train_split and find_name(groups, options.train_split))
    if not groups or (Role.TRAIN in roles and len(roles) > 1):
        return groups
    if directories.has_labeled_splits(inventory, options):
        return {}
    if Role.TRAIN in roles or (roles and len(groups) > 1) or is_requested or not has_class_directories:
        return groups
    tables = [
        file
        for group in groups.values()
        for file in group
        if file.suffix.lower() not in text_tables.PLAIN_SUFFIXES
    ]
    if not tables:
        return {}
    image_count = sum(len(names) for parts, names in inventory.images.items() if parts)
    if len(tables) > 1 or len(text_tables.read_table(tables[0]).rows) < image_count:
        raise InputError(
            f"{root} has both class directories and the lists {format_names(file.name for file in tables)}; "
            "set data to a list's path, or label_column to level1 to use the directories"
        )
    return {tables[0].stem: tables}


def _select_image_lists(files: Sequence[Path], known_lists: Sequence[Path]) -> list[Path]:
    """Return the `files` that list images, and those with a split name beside such a list.

    The latter may be empty or malformed, which must be an error and not a reason to generate a split.
    """
    lists = set(filter(text_tables.is_image_list, files))
    locations = {(file.parent, file.suffix) for file in (*lists, *known_lists)}
    return [
        file
        for file in files
        if file in lists or ((file.parent, file.suffix) in locations and parse_split_name(file.stem))
    ]


def _group_below(root: Path, files: Sequence[Path]) -> FileGroups:
    parents = {file.parent.name for file in files if file.parent != root}
    return group_files(files, use_directories=bool(parse_split_names(parents)))


def _selects_levels(options: DatasetOptions) -> bool:
    return bool(directories.LEVELS_PATTERN.fullmatch(options.label_column or ""))


def _has_split_lists(root: Path) -> bool:
    """Return whether `root` has CUB-200's lists, or a split's list in itself or in _LIST_DIRECTORIES."""
    if (root / cub.LABELS_FILE).exists():
        return True
    files = _list_files([root, *(root / name for name in _LIST_DIRECTORIES)], IMAGE_LIST.suffixes)
    parsed = parse_split_names(file.stem for file in files)
    return any(file.stem in parsed and text_tables.is_image_list(file) for file in files)


def _find_sibling_directories(directory: Path) -> list[Path]:
    """Return the directories beside `directory` that are other splits of its data set, by their names."""
    if directory.parent == directory.parent.parent:  # /dev is not the validation split of /train.
        return []
    try:
        names = [entry.name for entry in list_visible_entries(directory.parent) if entry.is_dir()]
    except PermissionError:
        return []
    parsed = parse_split_names(names)
    own = parsed.get(directory.name)
    return [directory.with_name(name) for name, other in parsed.items() if own and own.is_counterpart(other)]


def _request_train_split(
    path: Path, name: str, siblings: Iterable[str], options: DatasetOptions
) -> DatasetOptions:
    """Return `options` with `name`, the split at `path`, as train_split, unless it is a held-out split."""
    if options.train_split:
        return options
    parsed = parse_split_names({name, *siblings})
    counterparts = [other for other in parsed if parsed[name].is_counterpart(parsed[other])]
    if parsed[name].role is not Role.TRAIN and counterparts:
        raise InputError(
            f"{path} is a held-out split of {format_names(counterparts)}; set data to the training split or "
            f'to the directory of both. To use it alone, set train_split = "{name}" and '
            f'test_split = "{GENERATED}"'
        )
    return replace(options, train_split=name)


def _list_files(parents: Iterable[Path], suffixes: set[str]) -> list[Path]:
    entries = (entry for parent in parents if parent.is_dir() for entry in list_visible_entries(parent))
    return [Path(entry) for entry in entries if get_suffix(entry.name) in suffixes and entry.is_file()]
