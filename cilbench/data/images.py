"""Decoded data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from cilbench.data.labels import Label
from cilbench.data.splits import CopyGroups, make_holdout_mask, merge_copy_groups

CHUNK_BYTES = 2**25


@dataclass(frozen=True, kw_only=True)
class Split:
    """The training or test images of a cached data set, sorted by class.

    Attributes:
        path: The .npy file of the images.
        labels: Indices into the data set's `classes`, int64, shape (images,).
        domains: Indices into the data set's `domain_names`, int64, shape (images,). All 0 without domains.
    """

    path: Path
    labels: np.ndarray
    domains: np.ndarray

    @property
    def images(self) -> np.ndarray:
        """uint8, shape (images, height, width, channels). Each access maps the file again to free pages."""
        return np.load(self.path, mmap_mode="r")


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    """The properties of a data set that planning needs.

    Attributes:
        name: The name in records and headings.
        shape: (channels, height, width).
        counts: The number of training images by label, in sorted order.
        mirrorable: Whether recipes flip the images by default.
        copy_groups: The indices of identical training images.
        class_names: The names of numbered classes, where the source of a known data set has them.
        domain_names: The sorted domains, or none.
    """

    name: str
    shape: tuple[int, int, int]
    counts: dict[Label, int]
    mirrorable: bool = False
    copy_groups: CopyGroups = field(default=(), repr=False)
    class_names: Sequence[Label] = field(default=(), repr=False)
    domain_names: Sequence[str] = field(default=(), repr=False)

    @property
    def image_bytes(self) -> int:
        """The size of one raw image in bytes."""
        return int(np.prod(self.shape))

    def make_validation_mask(self, fraction: float) -> np.ndarray:
        """Return a boolean mask, shape (training images,), of the validation images.

        It holds `fraction` of each class, and all copies of an image are on one side.
        """
        labels = self._make_labels()
        return merge_copy_groups(make_holdout_mask(labels, fraction), labels, self.copy_groups)

    def count_moved_copies(self, fraction: float) -> int:
        """Return the number of images that `make_validation_mask(fraction)` moves to join their copies."""
        if not (fraction and self.copy_groups):
            return 0
        return int(
            (self.make_validation_mask(fraction) != make_holdout_mask(self._make_labels(), fraction)).sum()
        )

    def count_validation_images(self, fraction: float) -> dict[Label, int]:
        """Return the number of images by label in `make_validation_mask(fraction)`."""
        if not fraction:
            return dict.fromkeys(self.counts, 0)
        labels = self._make_labels()[self.make_validation_mask(fraction)]
        return dict(zip(self.counts, np.bincount(labels, minlength=len(self.counts)).tolist(), strict=True))

    def resolve_class_names(self, labels: Sequence[Label]) -> list[Label]:
        """Return `labels`, with each member of `class_names` replaced by the label of its class."""
        labels_by_name = dict(zip(self.class_names, self.counts, strict=False))
        return [labels_by_name.get(label, label) for label in labels]

    def _make_labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), list(self.counts.values()))


@dataclass(frozen=True, kw_only=True)
class ImageSet:
    """A decoded data set in the cache.

    The attributes up to `copy_groups` are determined by `digest`. The others describe the source that the
    images were loaded from, and keep their defaults in the result of `cache.open_dataset`.

    Attributes:
        train: The training split.
        test: The test split.
        classes: The sorted labels.
        domain_names: The sorted domains, or none.
        digest: A hash of the pixels, labels, domains and split.
        overlap: The fraction of test images that are also training images.
        copy_groups: The indices of identical training images.
        name: The name in records and headings.
        is_recognized: Whether the content is that of the known data set `name`.
        mirrorable: Whether recipes flip the images by default.
        class_names: The names of numbered classes, where the source of a known data set has them.
        white_levels: The source's pixel value for white, by storage type.
        generated_split: Whether cilbench drew the test split.
        split_description: The origin of the split.
        layout: The source's storage layout.
        skipped_files: The visible files below the source's directory that were not read.
        conflict_count: The number of images that also occur with another label.
        conflict_example: The locations and labels of one such image.
    """

    train: Split
    test: Split
    classes: Sequence[Label]
    domain_names: Sequence[str]
    digest: str
    overlap: float
    copy_groups: CopyGroups = field(repr=False)
    name: str = ""
    is_recognized: bool = False
    mirrorable: bool = False
    class_names: Sequence[Label] = field(default=(), repr=False)
    white_levels: Mapping[str, int] = field(default_factory=dict)
    generated_split: bool = False
    split_description: str = ""
    layout: str = ""
    skipped_files: Sequence[str] = field(default=(), repr=False)
    conflict_count: int = 0
    conflict_example: str = ""

    @cached_property
    def dataset_info(self) -> DatasetInfo:
        """The properties that planning needs."""
        height, width, channels = self.train.images.shape[1:]
        return DatasetInfo(
            name=self.name,
            shape=(channels, height, width),
            counts=dict(zip(self.classes, np.bincount(self.train.labels).tolist(), strict=True)),
            mirrorable=self.mirrorable,
            copy_groups=self.copy_groups,
            class_names=self.class_names,
            domain_names=self.domain_names,
        )


def split_into_chunks(indices: np.ndarray, image_bytes: int) -> list[np.ndarray]:
    """Split `indices` into consecutive chunks whose images, of `image_bytes` each, fit in CHUNK_BYTES."""
    size = max(CHUNK_BYTES // image_bytes, 1)
    return np.split(indices, range(size, len(indices), size))


def get_pixel_statistics(channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and standard deviation, per channel, that normalize pixels in [0, 1].

    They are constants, because statistics of the data would include future tasks. With 3 `channels`, they
    are the published CIFAR-100 values.
    """
    if channels == 3:
        return (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
    return (0.5,) * channels, (0.25,) * channels
