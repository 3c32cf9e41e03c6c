"""Data from a Python caller: torch data sets and Avalanche benchmarks."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from cilbench.data.examples import DatasetOptions, Example, RawSplit, Source
from cilbench.data.readers.arrays import convert_image
from cilbench.data.split_names import select_source
from cilbench.errors import InputError

_DETERMINISM_CHECK_COUNT = 16


def read(data: Any, options: DatasetOptions) -> Source:
    """Return `data`, read with `options`: a benchmark, a (train, test) pair of data sets, or one data set."""
    if is_benchmark(data):
        # The recipe augments and normalizes, so the benchmark's own transforms are removed.
        datasets = {
            name: [experience.dataset.remove_current_transform_group() for experience in stream]
            for name, stream in (("train", data.train_stream), ("test", data.test_stream))
        }
    elif isinstance(data, list | tuple) and len(data) == 2:
        datasets = {"train": [data[0]], "test": [data[1]]}
    else:
        datasets = {"train": [data]}
    splits = {
        name: RawSplit(examples=partial(read_examples, f"the {name} split", each), files=None)
        for name, each in datasets.items()
    }
    for split in splits.values():
        passes = [list(islice(split.examples(), _DETERMINISM_CHECK_COUNT)) for _ in range(2)]
        for first, second in zip(*passes, strict=True):
            if not np.array_equal(first.content, second.content, equal_nan=True):
                raise InputError(f"{first.location} differs between reads; remove the random transforms")
    layout = "Avalanche benchmark" if is_benchmark(data) else "torch data set"
    return select_source("the data from Python", layout, splits, options)


def is_benchmark(data: Any) -> bool:
    """Return whether `data` is an Avalanche benchmark."""
    return hasattr(data, "train_stream")


def get_benchmark_tasks(benchmark: Any) -> list[list[int]]:
    """Return the sorted labels of each training experience of the class-incremental `benchmark`."""
    tasks = [sorted(set(map(int, experience.dataset.targets))) for experience in benchmark.train_stream]
    if len(set().union(*tasks)) < sum(map(len, tasks)):
        raise InputError(
            "a class is in several of the benchmark's experiences, so it is not class-incremental"
        )
    return tasks


def read_examples(name: str, datasets: Sequence[Any]) -> Iterator[Example]:
    """Yield the (image, label) items of `datasets` in order. `name` identifies them in error messages."""
    from torch.utils.data import IterableDataset

    index = 0
    try:
        for dataset in datasets:
            is_iterable = isinstance(dataset, IterableDataset)
            for item in dataset if is_iterable else map(dataset.__getitem__, range(len(dataset))):
                if not isinstance(item, tuple | list):
                    raise TypeError(f"it is a {type(item).__name__}")
                image, label, *_ = item
                label = label.item() if hasattr(label, "item") else label
                yield Example(location=f"item {index} of {name}", content=convert_image(image), label=label)
                index += 1
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise InputError(f"item {index} of {name} is not a valid (image, label) pair: {error}") from error
