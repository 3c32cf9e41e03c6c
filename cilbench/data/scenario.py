"""A scenario: the experiences of an Avalanche benchmark, read as uint8 tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.data.domains import transform_images
from cilbench.data.images import ImageSet, Label, Split, get_pixel_statistics, split_into_chunks
from cilbench.data.stream import DEFAULT_STREAM_OPTIONS, Domain, LongTail, StreamOptions
from cilbench.quiet import suppress_avalanche_warnings


@dataclass(frozen=True, kw_only=True)
class Experience:
    """One task of a scenario. Its indices refer to the training and the test images of the whole stream."""

    train_indices: np.ndarray
    test_indices: np.ndarray
    new_classes: Sequence[Label]
    """The data set's labels of this task's classes. With domains, every task has the same."""
    class_count: int
    """The number of classes seen, this task's included."""
    domain: Domain | None = None

    @property
    def old_class_count(self) -> int:
        """The number of classes that only earlier tasks have."""
        return self.class_count - len(self.new_classes)


@dataclass(frozen=True, kw_only=True)
class EvaluationChunk:
    """N test images that fit in memory together."""

    images: Tensor
    """uint8, (N, channels, height, width)."""
    labels: Tensor
    """Class indices in order of arrival, (N,)."""
    task_indices: Tensor
    """The task that each image belongs to, (N,)."""


@dataclass(frozen=True, kw_only=True)
class _SplitSubset:
    """The images at `indices` of `split`."""

    split: Split
    indices: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels[self.indices]

    def find_domain(self, domain: Domain) -> np.ndarray:
        return np.flatnonzero(domain.make_mask(self.split.domains[self.indices]))

    def to_avalanche(
        self, subset_indices: np.ndarray, labels: np.ndarray, domain: Domain | None = None
    ) -> Any:
        """Return an Avalanche data set of the images at `subset_indices`, with `labels` as its targets."""
        from avalanche.benchmarks.utils import DataAttribute, make_avalanche_dataset

        return make_avalanche_dataset(
            _NormalizedImages(self.split.images, self.indices[subset_indices], labels, domain),
            data_attributes=[
                DataAttribute(labels.tolist(), "targets"),
                DataAttribute(subset_indices.tolist(), "subset_index"),
            ],
        )


class _NormalizedImages(torch.utils.data.Dataset):
    """The `images` at `indices`, in `domain`, as the normalized floats that stock Avalanche code expects."""

    def __init__(
        self, images: np.ndarray, indices: np.ndarray, labels: np.ndarray, domain: Domain | None
    ) -> None:
        self.images, self.indices, self.labels, self.domain = images, indices, labels, domain
        self.mean, self.deviation = torch.tensor(get_pixel_statistics(images.shape[3]))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self.images[self.indices[index]]
        if self.domain:
            [pixels] = transform_images(pixels[None], self.domain)
        image = (torch.tensor(pixels) / 255 - self.mean) / self.deviation
        return image.permute(2, 0, 1), int(self.labels[index])


class Scenario:
    """A stream of tasks over `data`, with the Avalanche `benchmark` behind it.

    Args:
        tasks: Each task's labels in the data set. The stream numbers the classes from 0 in that order.
        validation: If positive, the test stream is this fraction of the training data.
        options: The stream's long tail or domains. With domains, all `tasks` have the same labels.
    """

    def __init__(
        self,
        data: ImageSet,
        tasks: Sequence[Sequence[Label]],
        validation: float = 0.0,
        options: StreamOptions = DEFAULT_STREAM_OPTIONS,
    ) -> None:
        self.options = options
        class_indices = {label: index for index, label in enumerate(data.classes)}
        class_order = list(dict.fromkeys(class_indices[label] for task in tasks for label in task))
        self._stream_labels = np.zeros(len(class_indices), dtype=np.int64)
        self._stream_labels[class_order] = np.arange(len(class_order))
        is_held_out = data.dataset_info.make_validation_mask(validation)
        train_indices = np.flatnonzero(~is_held_out & np.isin(data.train.labels, class_order))
        if options.long_tail:
            labels = self._stream_labels[data.train.labels[train_indices]]
            train_indices = train_indices[_make_long_tail_mask(labels, options.long_tail)]
        self._train = _SplitSubset(split=data.train, indices=train_indices)
        test_split, is_tested = (data.train, is_held_out) if validation else (data.test, True)
        self._test = _SplitSubset(
            split=test_split, indices=np.flatnonzero(is_tested & np.isin(test_split.labels, class_order))
        )
        # Avalanche is imported only here, since it takes seconds to load and a plan needs none of it.
        with suppress_avalanche_warnings():
            if options.domains:
                self.benchmark = self._make_domain_benchmark(options.domains)
            else:
                self.benchmark = self._make_class_benchmark(class_order, [len(task) for task in tasks])
        streams = zip(tasks, self.benchmark.train_stream, self.benchmark.test_stream, strict=True)
        self.experiences = [
            Experience(
                train_indices=np.sort(list(train.dataset.subset_index)).astype(int),
                test_indices=np.sort(list(test.dataset.subset_index)).astype(int),
                new_classes=list(labels),
                class_count=int(self._stream_labels[class_indices[labels[-1]]]) + 1,
                domain=options.domains[index] if options.domains else None,
            )
            for index, (labels, train, test) in enumerate(streams)
        ]

    def _make_class_benchmark(self, class_order: list[int], task_sizes: list[int]) -> Any:
        from avalanche.benchmarks import nc_benchmark

        train, test = (
            subset.to_avalanche(np.arange(len(subset.indices)), subset.labels)
            for subset in (self._train, self._test)
        )
        return nc_benchmark(
            train,
            test,
            n_experiences=len(task_sizes),
            task_labels=False,
            fixed_class_order=class_order,
            per_exp_classes=dict(enumerate(task_sizes)),
            class_ids_from_zero_from_first_exp=True,
        )

    def _make_domain_benchmark(self, domains: Sequence[Domain]) -> Any:
        from avalanche.benchmarks import benchmark_from_datasets

        def make_dataset(subset: _SplitSubset, domain: Domain) -> Any:
            indices = subset.find_domain(domain)
            return subset.to_avalanche(indices, self._stream_labels[subset.labels[indices]], domain)

        return benchmark_from_datasets(
            train=[make_dataset(self._train, domain) for domain in domains],
            test=[make_dataset(self._test, domain) for domain in domains],
        )

    def get_train_data(self, task_index: int) -> tuple[Tensor, Tensor]:
        """Return copies of one task's uint8 images, (N, channels, height, width), and labels, (N,)."""
        indices = self.experiences[task_index].train_indices
        return self._read(self._train, indices, np.full(len(indices), task_index))

    def count_train_images(self, last_task_index: int) -> int:
        """Return the number of training images in the tasks up to `last_task_index`, inclusive."""
        return sum(len(experience.train_indices) for experience in self.experiences[: last_task_index + 1])

    def iterate_test_data(self, last_task_index: int) -> Iterator[EvaluationChunk]:
        """Yield the test data of the tasks up to `last_task_index`, inclusive.

        The images are shuffled, since in class order an image's neighbors would reveal its task.
        """
        parts = [experience.test_indices for experience in self.experiences[: last_task_index + 1]]
        indices = np.concatenate(parts)
        task_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        order = indices.argsort(stable=True)[torch.randperm(len(indices)).numpy()]
        for chunk in split_into_chunks(order, self._test.split.images[0].nbytes):
            images, labels = self._read(self._test, indices[chunk], task_indices[chunk])
            yield EvaluationChunk(
                images=images, labels=labels, task_indices=torch.from_numpy(task_indices[chunk])
            )

    def _read(
        self, subset: _SplitSubset, indices: np.ndarray, task_indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the images at `indices` of `subset`, each in the domain of its task, and their labels."""
        split_indices = subset.indices[indices]
        images = np.empty((len(indices), *subset.split.images.shape[1:]), dtype=np.uint8)
        for chunk in split_into_chunks(np.arange(len(indices)), images[0].nbytes):
            images[chunk] = subset.split.images[split_indices[chunk]]
            for task_index, domain in enumerate(self.options.domains):
                rows = chunk[task_indices[chunk] == task_index]
                images[rows] = transform_images(images[rows], domain)
        labels = self._stream_labels[subset.split.labels[split_indices]]
        return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)


def _make_long_tail_mask(labels: np.ndarray, long_tail: LongTail) -> np.ndarray:
    """Return which images remain under `long_tail`, given their `labels` in order of arrival, (images,).

    The cache orders each class by a hash of the pixels, so its first images are a random sample.
    """
    available = np.bincount(labels)
    mask = np.zeros(len(labels), dtype=bool)
    for label, count in enumerate(long_tail.compute_counts(int(available.min()), len(available))):
        mask[np.flatnonzero(labels == label)[:count]] = True
    return mask
