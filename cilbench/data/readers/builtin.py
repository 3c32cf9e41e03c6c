"""Named data sets: scikit-learn's digits, and torchvision's downloads."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from cilbench.data.examples import DatasetOptions, Example, RawSplit, Source
from cilbench.data.images import DatasetInfo, Label
from cilbench.data.readers.arrays import iterate_arrays, move_channels_last
from cilbench.data.split_names import select_splits
from cilbench.errors import InputError
from cilbench.files import get_cache_directory

_SPLITS = ("train", "test")


@dataclass(frozen=True, kw_only=True)
class Download:
    """A data set that the class `torchvision_class` downloads into `subdirectory` of its root."""

    dataset_info: DatasetInfo
    torchvision_class: str
    subdirectory: str

    def read(self, root: Path | None, options: DatasetOptions) -> Source:
        """Return the data set in torchvision's `root` directory. With None, it is downloaded on first use."""
        files = sorted((root / self.subdirectory).rglob("*")) if root else []
        return select_splits(self.dataset_info.name, _SPLITS, options, lambda name: True).make_source(
            f"torchvision's {self.torchvision_class}",
            lambda split: RawSplit(examples=partial(self._iterate_examples, root, split), files=files),
        )

    def _iterate_examples(self, root: Path | None, split: str) -> Iterator[Example]:
        import torchvision

        name, dataset_class = self.dataset_info.name, getattr(torchvision.datasets, self.torchvision_class)
        try:
            with redirect_stdout(sys.stderr):
                directory = root or get_cache_directory("downloads")
                dataset = dataset_class(directory, train=split == "train", download=root is None)
        except (OSError, RuntimeError) as error:
            action = f"read from {root}" if root else "downloaded"
            raise InputError(
                f"{name} could not be {action} ({' '.join(str(error).split())}). Set --data to a directory "
                f"with torchvision's complete {self.subdirectory}, or with parquet files"
            ) from error
        images = move_channels_last(np.asarray(dataset.data))
        return iterate_arrays(f"{name} {split}", images, np.asarray(dataset.targets))


def _make_info(
    name: str, shape: tuple[int, int, int], counts: list[int], mirrorable: bool = True
) -> DatasetInfo:
    counts_by_label: dict[Label, int] = dict(enumerate(counts))
    return DatasetInfo(name=name, shape=shape, counts=counts_by_label, mirrorable=mirrorable)


_MNIST_COUNTS = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]

DOWNLOADS = {
    download.dataset_info.name: download
    for download in (
        Download(
            dataset_info=_make_info("cifar10", (3, 32, 32), [5000] * 10),
            torchvision_class="CIFAR10",
            subdirectory="cifar-10-batches-py",
        ),
        Download(
            dataset_info=_make_info("cifar100", (3, 32, 32), [500] * 100),
            torchvision_class="CIFAR100",
            subdirectory="cifar-100-python",
        ),
        Download(
            dataset_info=_make_info("mnist", (1, 28, 28), _MNIST_COUNTS, mirrorable=False),
            torchvision_class="MNIST",
            subdirectory="MNIST",
        ),
        Download(
            dataset_info=_make_info("fashion-mnist", (1, 28, 28), [6000] * 10),
            torchvision_class="FashionMNIST",
            subdirectory="FashionMNIST",
        ),
    )
}
# It has no download, but plans need its properties. The real classes have up to 1,300 images each.
IMAGENET100 = _make_info("imagenet100", (3, 224, 224), [1300] * 100)
NAMED_DATASETS = {name: download.dataset_info for name, download in DOWNLOADS.items()} | {
    IMAGENET100.name: IMAGENET100
}
"""The data sets whose properties are known without their files."""


def find_download(directory: Path) -> tuple[Download, Path] | None:
    """Return the torchvision download in or at `directory`, and its root directory, if there is one."""
    found = [
        (download, root)
        for download in DOWNLOADS.values()
        for root in [directory.parent if directory.name == download.subdirectory else directory]
        if (root / download.subdirectory / ("raw" if "MNIST" in download.subdirectory else "")).is_dir()
    ]
    if len(found) > 1:
        example = directory / found[0][0].subdirectory
        raise InputError(f"{directory} holds {len(found)} data sets; set data to one, such as {example}")
    return found[0] if found else None


def read_digits(options: DatasetOptions) -> Source:
    """Return scikit-learn's digits. They have no official split, so every fourth image is a test image."""
    source = select_splits("digits", _SPLITS, options, lambda name: True).make_source(
        "scikit-learn's digits", lambda split: RawSplit(examples=partial(_iterate_digits, split), files=[])
    )
    if options.train_split or options.test_split:
        return source
    return replace(source, split_description="tests on every fourth image of each class")


def _iterate_digits(split: str) -> Iterator[Example]:
    # `sklearn.datasets.load_digits` reads the same file, but its import takes over a second.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",", dtype=np.int64)
    intensities, labels = table[:, :-1], table[:, -1]
    images = np.round(intensities * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    is_test = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        is_test[np.flatnonzero(labels == label)[::4]] = True
    mask = is_test == (split == "test")
    return iterate_arrays(f"digits {split}", images[mask], labels[mask])
