"""Decoding of a source into the cache.

Images are stored by class, and within a class by a hash of their pixels. The same images therefore give the
same digest and the same results, whatever their file names, their order or their container.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from cilbench.data import cache, known, pixels
from cilbench.data.examples import DatasetOptions, Example, Examples, Source
from cilbench.data.images import ImageSet, Label, split_into_chunks
from cilbench.data.labels import clean_label, sort_classes
from cilbench.data.splits import find_copy_groups, make_holdout_mask, merge_copy_groups
from cilbench.errors import InputError
from cilbench.files import get_cache_directory

CACHE_FORMAT = 2
MAX_CONFLICT_FRACTION = 0.02
"""The fraction of images that may also occur with another label. CIFAR-100 has 0.05%."""
_BATCH_SIZE = 256
_MIN_THREADED_BYTES = 3 * 64 * 64  # For smaller images, thread overhead exceeds the decoding time.


@dataclass(frozen=True, kw_only=True)
class DecodedImages:
    """The images of all splits in source order, with their pixels in the temporary file `path`.

    `hashes` is uint64 of shape (images,). The first `train_count` images are the training split.
    """

    path: Path
    shape: pixels.ArrayShape
    hashes: np.ndarray
    labels: list[Label]
    domains: list[str]
    locations: list[str]
    train_count: int

    def iterate_chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the images at `indices` in chunks of shape (images, height, width, channels)."""
        # The chunks are small, because the kernel also maps the pages around each scattered image.
        for chunk in split_into_chunks(indices, int(np.prod(self.shape)) + 2**16):
            yield np.memmap(self.path, np.uint8, "r", shape=(len(self.labels), *self.shape))[chunk]


def load_cached_dataset(name: str, source: Source, options: DatasetOptions) -> ImageSet:
    """Return `source` decoded with `options`, from the cache unless a source or cache file has changed.

    The result is named `name`, unless its content is that of a known data set.
    """
    if (files := source.files) is None:
        return _open_entry(name, _decode_source(source, options))
    # Registering a fingerprint can change how a file is recognized, but not a data set that has a name.
    fingerprints = [each.fingerprint for each in known.get_known_datasets().values()] if files else []
    key = hashlib.sha256(repr((CACHE_FORMAT, name, options, source.layout, fingerprints)).encode())
    key.update(repr([len(split.files or ()) for split in source.splits]).encode())
    for file in files:
        key.update(repr((str(file), cache.get_file_signature(file))).encode())
    entry_path = get_cache_directory("data") / f"{key.hexdigest()[:16]}.jsonl"
    with FileLock(entry_path.with_suffix(".lock")):
        with suppress(cache.DamagedCacheError):
            return _open_entry(name, cache.read_checked_json(entry_path))
        cache.write_checked_json(entry_path, entry := _decode_source(source, options))
        return _open_entry(name, entry)


def _open_entry(name: str, entry: dict[str, Any]) -> ImageSet:
    return replace(replace(cache.open_dataset(entry["digest"]), name=name), **entry)


def _decode_source(source: Source, options: DatasetOptions) -> dict[str, Any]:
    """Write `source` to the cache, and return its digest and the other ImageSet fields that it determines."""
    if source.test is None and options.test_crop < 1:
        raise InputError(
            f"test_crop is {options.test_crop}, which needs data with its own test split; set it to 1"
        )
    shape = pixels.choose_shape(source.train.examples, options.image_size)
    white_levels = pixels.measure_white_levels(*(split.examples for split in source.splits))
    entry: dict[str, Any] = {"white_levels": white_levels}
    with tempfile.TemporaryDirectory(dir=get_cache_directory("data")) as directory:
        decoded = _decode_images(source, shape, options.test_crop, white_levels, Path(directory, "images"))
        if options.domain_column and not all(decoded.domains):
            raise InputError(
                f"domain_column is {options.domain_column!r}, but the data is not a table: its layout is "
                f"{source.layout}"
            )
        if match := _recognize(source, decoded, options.test_crop, white_levels):
            name, known_labels = match
            entry |= {"name": name, "is_recognized": True}
            if any(isinstance(label, str) for label in known_labels):
                entry["class_names"] = sorted(known_labels, key=known_labels.__getitem__)
                decoded = replace(decoded, labels=[known_labels[label] for label in decoded.labels])
        entry |= _check_label_conflicts(decoded)
        return entry | {"digest": _write_dataset(decoded, source.test is None, options)}


def _iterate_decoded(
    examples: Examples, shape: pixels.ArrayShape, crop: float, white_levels: pixels.WhiteLevels
) -> Iterator[tuple[Example, np.ndarray]]:
    decode = partial(pixels.decode, shape=shape, crop=crop, white_levels=white_levels)
    with ThreadPoolExecutor() as pool:
        map_function = pool.map if np.prod(shape) >= _MIN_THREADED_BYTES else map
        for batch in batched(examples(), _BATCH_SIZE):
            yield from zip(batch, map_function(decode, batch), strict=True)


def _decode_images(
    source: Source, shape: pixels.ArrayShape, test_crop: float, white_levels: pixels.WhiteLevels, path: Path
) -> DecodedImages:
    labels, domains, locations, hashes, train_count = [], [], [], bytearray(), 0
    with path.open("wb") as stream:
        for split, crop in zip(source.splits, (1.0, test_crop), strict=False):
            for example, image in _iterate_decoded(split.examples, shape, crop, white_levels):
                try:
                    labels.append(clean_label(example.label))
                except ValueError as error:
                    raise InputError(f"{example.location}: {error}") from error
                domains.append(example.domain)
                locations.append(example.location)
                hashes += known.hash_image(image)
                stream.write(image.tobytes())
            train_count = train_count or len(labels)
    return DecodedImages(
        path=path,
        shape=shape,
        hashes=np.frombuffer(hashes, "<u8"),
        labels=labels,
        domains=domains,
        locations=locations,
        train_count=train_count,
    )


def _recognize(
    source: Source, decoded: DecodedImages, test_crop: float, white_levels: pixels.WhiteLevels
) -> tuple[str, dict[Label, Label]] | None:
    """Return the name of the known data set that `source` equals, and its label for each source label."""
    count = decoded.train_count
    for candidate in known.get_known_datasets().values():
        if list(candidate.sizes) != [count, len(decoded.labels) - count] or any(decoded.domains):
            continue
        height, width, channels = candidate.shape
        if (height, width, channels) == decoded.shape and test_crop == 1:
            hashes = [bytes(row) for row in decoded.hashes.view(np.uint8).reshape(-1, known.HASH_BYTES)]
        else:  # A fingerprint describes the images at their native size.
            hashes = [
                known.hash_image(image)
                for split in source.splits
                for _, image in _iterate_decoded(split.examples, (height, width, channels), 1, white_levels)
            ]
        pairs = list(zip(decoded.labels, hashes, strict=True))
        fingerprint, labels = known.compute_fingerprint([pairs[:count], pairs[count:]])
        # With other class numbers, class_order selects other classes, so the results are not comparable.
        is_comparable = labels == list(candidate.labels) or all(isinstance(label, str) for label in labels)
        if fingerprint == candidate.fingerprint and is_comparable:
            return candidate.name, dict(zip(labels, candidate.labels, strict=True))
    return None


def _check_label_conflicts(decoded: DecodedImages) -> dict[str, Any]:
    """Count the images that occur with several labels, and refuse data in which they are common."""
    conflicts = [
        group for group in find_copy_groups(decoded.hashes) if len({decoded.labels[i] for i in group}) > 1
    ]
    if not conflicts:
        return {}
    count, (first, *others) = sum(map(len, conflicts)), min(conflicts)
    second = next(index for index in others if decoded.labels[index] != decoded.labels[first])
    example = " and ".join(f"{decoded.locations[i]} (label {decoded.labels[i]!r})" for i in (first, second))
    if count > MAX_CONFLICT_FRACTION * len(decoded.labels):
        raise InputError(
            f"{count:,} of {len(decoded.labels):,} images have a copy with another label, such as {example}; "
            f"expected at most {MAX_CONFLICT_FRACTION:.0%}. Keep one label for each image"
        )
    return {"conflict_count": count, "conflict_example": example}


def _write_dataset(decoded: DecodedImages, generate_split: bool, options: DatasetOptions) -> str:
    """Write `decoded` to the cache in canonical order, and return its digest."""
    classes = sort_classes(decoded.labels[: decoded.train_count])
    domain_names = sorted(set(decoded.domains))
    if unknown := set(decoded.labels).difference(classes):
        index = next(index for index, label in enumerate(decoded.labels) if label in unknown)
        raise InputError(
            f"{decoded.locations[index]} has the label {decoded.labels[index]!r}, which no training image "
            "has; correct or remove it, or set test_split to another split"
        )
    labels, domains = _get_indices(decoded.labels, classes), _get_indices(decoded.domains, domain_names)
    order = np.lexsort((domains, decoded.hashes, labels))
    if generate_split:
        is_test = _generate_test_mask(decoded.hashes[order], labels[order], domains[order], options)
    else:
        is_test = order >= decoded.train_count
    if not is_test.any():
        raise InputError("the data has no test images; each class needs two or more distinct images")
    splits = {"train": order[~is_test], "test": order[is_test]}

    has_domains = any(domain_names)
    content = hashlib.sha256(json.dumps([decoded.shape, classes, *[domain_names] * has_domains]).encode())
    for indices in splits.values():
        content.update(b"%d" % len(indices) + decoded.hashes[indices].tobytes() + labels[indices].tobytes())
        content.update(domains[indices].tobytes() if has_domains else b"")
    digest = content.hexdigest()[:16]

    for split, indices in splits.items():
        shape = len(indices), *decoded.shape
        cache.write_array(digest, f"{split}-images", shape, decoded.iterate_chunks(indices))
        cache.write_array(digest, f"{split}-labels", indices.shape, [labels[indices]])
        cache.write_array(digest, f"{split}-domains", indices.shape, [domains[indices]])
    train_hashes, test_hashes = (decoded.hashes[indices] for indices in splits.values())
    cache.write_metadata(
        digest,
        classes=classes,
        domain_names=domain_names if has_domains else [],
        overlap=float(np.isin(test_hashes, train_hashes).mean()),
        copy_groups=find_copy_groups(train_hashes),
    )
    return digest


def _get_indices(values: Sequence[Label], choices: Sequence[Label]) -> np.ndarray:
    indices = {choice: index for index, choice in enumerate(choices)}
    return np.array([indices[value] for value in values], dtype="<i8")


def _generate_test_mask(
    hashes: np.ndarray, labels: np.ndarray, domains: np.ndarray, options: DatasetOptions
) -> np.ndarray:
    """Draw `test_share` of the distinct images of each class and domain. Arrays are in canonical order."""
    is_first_copy = np.r_[True, (hashes[1:] != hashes[:-1]) | (labels[1:] != labels[:-1])]
    strata = labels * (domains.max() + 1) + domains
    mask = make_holdout_mask(strata[is_first_copy], options.test_share, options.split_seed)
    return merge_copy_groups(mask[is_first_copy.cumsum() - 1], labels, find_copy_groups(hashes))
