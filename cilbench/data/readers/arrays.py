"""NumPy arrays of images, in memory or in an .npz file."""

import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cilbench.data.examples import DatasetOptions, Example, RawSplit
from cilbench.data.images import split_into_chunks
from cilbench.errors import InputError, format_names
from cilbench.files import get_cache_directory

_CHANNEL_COUNTS = (1, 3, 4)
_ARRAY_KIND = "(?:(?P<images>x|images?|imgs?|data)|(?P<labels>y|labels?|targets?))"
_ARRAY_NAME_PATTERNS = (
    f"{_ARRAY_KIND}(?P<split>)",
    rf"(?P<split>.+)[\W_]{_ARRAY_KIND}",
    rf"{_ARRAY_KIND}[\W_](?P<split>.+)",
    f"(?P<split>(?:train|test|val|eval|dev).*?){_ARRAY_KIND}",
    f"{_ARRAY_KIND}(?P<split>(?:train|test|val|eval|dev).*)",
)


def read_splits(files: Sequence[Path], options: DatasetOptions) -> dict[str, RawSplit]:
    """Return the splits of the one .npz file in `files`, by the split name in their arrays' names.

    `x_train` pairs with `y_train`, and `train_images` with `train_labels`. No `options` apply.
    """
    file, *others = files
    if others:
        raise InputError(f"{format_names(map(str, files))} hold the same split; set data to one of them")
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise InputError(f"{file} is not an .npz file, or is truncated; save it with numpy.savez") from error
    members: dict[str, dict[str, str]] = defaultdict(dict)
    unknown = []
    for name in names:
        matches = (re.fullmatch(pattern, name.casefold()) for pattern in _ARRAY_NAME_PATTERNS)
        match = next(filter(None, matches), None)
        kind = "images" if match and match["images"] else "labels"
        if not match:
            unknown.append(name)
        elif (other := members[match["split"]].setdefault(kind, name)) != name:
            raise InputError(f"{file} has both {other} and {name}; keep one")
    splits = {split: _make_split(file, arrays) for split, arrays in members.items() if "images" in arrays}
    # Arrays under other names may be the test split.
    has_unread_arrays = len(splits) == 1 and (unknown or len(members) > 1) and not options.test_split
    if has_unread_arrays or not any(len(arrays) == 2 for arrays in members.values()):
        raise InputError(
            f"{file} has the arrays {format_names(names)}; expected pairs such as x_train, y_train, x_test "
            "and y_test, or train_images and train_labels"
        )
    return splits


def iterate_arrays(name: str, images: np.ndarray, labels: np.ndarray, start: int = 0) -> Iterator[Example]:
    """Yield `images`, shape (images, height, width, channels), with `labels`, shape (images,).

    Their locations consist of `name` and their indices, counted from `start`.
    """
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True), start):
        yield Example(location=f"{name}, image {index}", content=image, label=label)


def convert_image(image: Any) -> Image.Image | np.ndarray:
    """Return a Pillow image unchanged, and an array or tensor as an array of (height, width, channels)."""
    if isinstance(image, Image.Image):
        return image
    array = image.numpy(force=True) if hasattr(image, "detach") else np.asarray(image)
    return move_channels_last(array[None])[0]


def move_channels_last(images: np.ndarray) -> np.ndarray:
    """Return `images` with the shape (images, height, width, channels).

    A side has at least 8 pixels, so it is never mistaken for the channel axis.
    """
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in _CHANNEL_COUNTS:
        return images
    if images.ndim == 4 and images.shape[1] in _CHANNEL_COUNTS:
        return images.transpose(0, 2, 3, 1)
    raise ValueError(
        f"an image has the shape {images.shape[1:]}; expected a height, a width and 1, 3 or 4 channels"
    )


def _make_split(file: Path, arrays: dict[str, str]) -> RawSplit:
    if "labels" not in arrays:
        return RawSplit(examples=list, files=[file])
    labels = partial(_read_labels, file, arrays["labels"])
    return RawSplit(
        examples=partial(_iterate_images, file, arrays["images"], labels), files=[file], labels=labels
    )


@contextmanager
def _open_array(file: Path, name: str) -> Iterator[Callable[[], np.ndarray]]:
    """Extract the array `name`, which may be larger than memory, and yield a function that maps it."""
    try:
        with (
            tempfile.TemporaryDirectory(dir=get_cache_directory("data")) as directory,
            zipfile.ZipFile(file) as archive,
        ):
            yield partial(np.load, archive.extract(f"{name}.npy", directory), mmap_mode="r")
    except (ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file}, {name} cannot be read: {error}") from error


def _read_labels(file: Path, name: str) -> np.ndarray:
    with _open_array(file, name) as map_labels:
        return _flatten_labels(np.array(map_labels()))


def _iterate_images(file: Path, name: str, read_labels: Callable[[], np.ndarray]) -> Iterator[Example]:
    labels = read_labels()
    with _open_array(file, name) as map_images:
        if len(move_channels_last(map_images())) != len(labels) or not len(labels):
            raise ValueError(f"it has {len(map_images())} images and {len(labels)} labels")
        for indices in split_into_chunks(np.arange(len(labels)), map_images()[0].nbytes):
            images = move_channels_last(map_images()[indices])
            yield from iterate_arrays(f"{file}, {name}", images, labels[indices], indices[0])


def _flatten_labels(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    if labels.ndim != 1:
        raise ValueError(f"its labels have the shape {labels.shape}; expected one label per image")
    return labels
