"""Recognition of named data sets by their content."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np

from cilbench.data.cache import DamagedCacheError, read_checked_json, write_checked_json
from cilbench.data.images import ImageSet, Label
from cilbench.files import get_cache_directory

HASH_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class KnownDataset:
    """The content fingerprint of a named data set.

    Attributes:
        name: Its name as a value of `data`.
        shape: (height, width, channels) of its images.
        sizes: The numbers of training and test images.
        fingerprint: The hash from `compute_fingerprint`.
        labels: Its labels in the order from `compute_fingerprint`.
        copy_groups: The indices of identical training images, with which planning needs no download.
    """

    name: str
    shape: Sequence[int]
    sizes: Sequence[int]
    fingerprint: str
    labels: Sequence[Label]
    copy_groups: Sequence[Sequence[int]]


def hash_image(image: np.ndarray) -> bytes:
    """Return HASH_BYTES bytes of the SHA-256 of the pixels of `image`."""
    return hashlib.sha256(image.tobytes()).digest()[:HASH_BYTES]


def compute_fingerprint(splits: Iterable[Iterable[tuple[Label, bytes]]]) -> tuple[str, list[Label]]:
    """Hash a data set independently of its row order and of its labels' spelling.

    Args:
        splits: The (label, image hash) pairs of the training split, then those of the test split.

    Returns:
        The hash, and the labels in an order that depends only on the images of their classes.
    """
    entries = defaultdict(list)
    for split_index, split in enumerate(splits):
        for label, image_hash in split:
            entries[label].append(bytes([split_index]) + image_hash)
    class_hashes = {label: hashlib.sha256(b"".join(sorted(each))).digest() for label, each in entries.items()}
    labels = sorted(class_hashes, key=class_hashes.__getitem__)
    return hashlib.sha256(b"".join(class_hashes[label] for label in labels)).hexdigest()[:16], labels


def get_known_datasets() -> dict[str, KnownDataset]:
    """Return, by name, the data sets whose fingerprints are packaged or were registered by a download."""
    registered = {}
    for path in sorted(get_cache_directory("fingerprints").glob("*.jsonl")):
        with suppress(DamagedCacheError):  # The next use of the name registers it again.
            registered[path.stem] = KnownDataset(**read_checked_json(path))
    return registered | _load_packaged_datasets()


def measure_dataset(name: str, image_set: ImageSet) -> KnownDataset:
    """Return the fingerprint of `image_set`, which must be the data set `name` at its native size."""
    splits = image_set.train, image_set.test
    fingerprint, labels = compute_fingerprint(
        zip((image_set.classes[index] for index in split.labels), map(hash_image, split.images), strict=True)
        for split in splits
    )
    return KnownDataset(
        name=name,
        shape=list(image_set.train.images.shape[1:]),
        sizes=[len(split.labels) for split in splits],
        fingerprint=fingerprint,
        labels=labels,
        copy_groups=image_set.copy_groups,
    )


def register_dataset(name: str, image_set: ImageSet) -> None:
    """Store the fingerprint of the download `image_set` in the cache, unless `name` has one."""
    if name not in get_known_datasets():
        path = get_cache_directory("fingerprints") / f"{name}.jsonl"
        write_checked_json(path, asdict(measure_dataset(name, image_set)))


@cache
def _load_packaged_datasets() -> dict[str, KnownDataset]:
    lines = Path(__file__).with_name("fingerprints.jsonl").read_bytes().splitlines()
    return {entry["name"]: KnownDataset(**entry) for entry in map(json.loads, lines)}
