"""The layout of CUB-200-2011: three lists joined by image id, beside `images/`."""

from collections import defaultdict
from pathlib import Path

from cilbench.data.examples import DatasetOptions, Example, RawSplit, Source
from cilbench.data.readers.image_lists import check_source, resolve_paths
from cilbench.data.readers.text_tables import read_lines
from cilbench.data.split_names import select_source
from cilbench.errors import InputError

LABELS_FILE = "image_class_labels.txt"
FILE_NAMES = ("images.txt", LABELS_FILE, "train_test_split.txt", "classes.txt")
_SPLITS = {"1": "train", "0": "test"}


def read(root: Path, options: DatasetOptions) -> Source:
    """Return the data set in `root` with its official split. Labels are names if classes.txt exists."""
    images_file, labels_file, splits_file, classes_file = files = [root / name for name in FILE_NAMES]
    paths, labels, flags = (_read_mapping(file) for file in files[:3])
    for file, mapping in ((labels_file, labels), (splits_file, flags)):
        if unmatched := paths.keys() ^ mapping.keys():
            raise InputError(f"the image id {min(unmatched)} is in only one of {images_file} and {file}")
    class_names = {value: value for _, value in labels.values() if value.isdecimal()}
    if classes_file.exists():
        class_names = {str(class_id): name for class_id, (_, name) in _read_mapping(classes_file).items()}
    resolved = dict(
        resolve_paths(images_file, {line: path.replace("\\", "/") for line, path in paths.values()})
    )
    examples = defaultdict(list)
    for image_id, (line, _) in paths.items():
        (label_line, class_id), (flag_line, flag) = labels[image_id], flags[image_id]
        if flag not in _SPLITS:
            raise InputError(f"{splits_file}, line {flag_line}, has {flag!r}; expected 1 (train) or 0 (test)")
        if class_id not in class_names:
            raise InputError(f"{labels_file}, line {label_line}, has {class_id!r}; expected a class id")
        location = f"{images_file}, line {line}"
        example = Example(location=location, content=resolved[line], label=class_names[class_id])
        examples[_SPLITS[flag]].append(example)
    lists = [file for file in files if file.exists()]
    splits = {name: RawSplit.from_image_files(each, lists) for name, each in examples.items()}
    check_source(source := select_source(splits_file, "CUB-200 lists", splits, options))
    return source


def _read_mapping(file: Path) -> dict[int, tuple[int, str]]:
    """Return the line number and the value for each id in a file of `id value` lines."""
    mapping: dict[int, tuple[int, str]] = {}
    for number, line in read_lines(file).items():
        key, *value = line.split(maxsplit=1)
        if not (key.isdecimal() and value) or int(key) in mapping:
            raise InputError(f"{file}, line {number}, is {line!r}; expected a unique id and a value")
        mapping[int(key)] = number, value[0]
    if not mapping:
        raise InputError(f"{file} is empty; expected lines with an id and a value")
    return mapping
