"""Division of classes into tasks, and of images into training and holdout sets."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from cilbench.data.labels import Label
from cilbench.errors import InputError

MAX_CLASSES = 32_767  # An exemplar's label is stored as int16.

CopyGroups = Sequence[Sequence[int]]
"""For each image that occurs more than once, the indices of its copies."""


def assign_task_classes(
    labels: Sequence[Label], sizes: Sequence[int], order: int | Sequence[Label]
) -> list[list[Label]]:
    """Return the labels of each task.

    Args:
        labels: The data set's classes, sorted.
        sizes: The number of classes in each task.
        order: The seed of a permutation of `labels`, or the labels in their order.
    """
    if isinstance(order, int):
        # The published order 1993 comes from NumPy's legacy generator.
        ordered = [labels[index] for index in np.random.RandomState(order).permutation(len(labels))]
    else:
        ordered, known = list(order), set(labels)
        if repeated := [label for label, count in Counter(ordered).items() if count > 1]:
            raise InputError(f"class_order repeats {repeated}; list each class once")
        if missing := [label for label in ordered if label not in known]:
            raise InputError(f"class_order has {missing}, but the labels are {labels[0]!r} to {labels[-1]!r}")
    if sum(sizes) > len(ordered):
        source = "the data" if isinstance(order, int) else "class_order"
        raise InputError(
            f"tasks add up to {sum(sizes)} classes, but {source} has {len(ordered)}; "
            f"set tasks to sizes that add up to at most {len(ordered)}"
        )
    if sum(sizes) > MAX_CLASSES:
        raise InputError(f"tasks add up to {sum(sizes)} classes; the limit is {MAX_CLASSES}")
    return [ordered[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def make_task_sizes(class_count: int, first: int, increment: int) -> list[int]:
    """Divide `class_count` classes into `first`, then `increment` per task, then any remainder."""
    task_count, remainder = divmod(max(class_count - first, 0), increment)
    return [first, *[increment] * task_count, *[remainder] * bool(remainder)]


def count_holdout_images(image_count: int, fraction: float) -> int:
    """Return `fraction` of `image_count`, rounded so that each side has an image where there are two."""
    return min(max(round(image_count * fraction), 1), image_count - 1) if fraction else 0


def make_holdout_mask(labels: np.ndarray, fraction: float, seed: int = 0) -> np.ndarray:
    """Return a boolean mask, shape (images,), of `fraction` of each class.

    `labels` holds class indices, shape (images,). The mask depends only on the arguments.
    """
    mask = np.zeros(len(labels), dtype=bool)
    indices_by_class = np.split(labels.argsort(stable=True), np.bincount(labels).cumsum()[:-1])
    for label, indices in enumerate(indices_by_class):
        permutation = np.random.RandomState([seed, label]).permutation(indices)
        mask[permutation[: count_holdout_images(len(indices), fraction)]] = True
    return mask


def find_copy_groups(hashes: np.ndarray) -> list[list[int]]:
    """Return the indices of each value that occurs more than once in `hashes`, shape (images,)."""
    order = hashes.argsort(stable=True)
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    is_repeated = counts > 1
    return [
        order[start : start + count].tolist()
        for start, count in zip(starts[is_repeated], counts[is_repeated], strict=True)
    ]


def merge_copy_groups(mask: np.ndarray, labels: np.ndarray, copy_groups: CopyGroups) -> np.ndarray:
    """Return `mask` with each group of `copy_groups` on one side. No other image changes sides.

    A group that straddles the split moves to the side that leaves every class on both sides, and then to
    the side that keeps the classes' holdout counts closest to those of `mask`. Ties go to training.

    Args:
        mask: True for held-out images, shape (images,).
        labels: Class indices, shape (images,).
        copy_groups: Indices into `mask` and `labels`.
    """
    mask = mask.copy()
    totals = np.bincount(labels).tolist()
    targets = np.bincount(labels[mask], minlength=len(totals)).tolist()
    counts = targets.copy()

    def compute_cost(changes: Counter[int], sign: int) -> tuple[int, int, int]:
        results = {label: counts[label] + sign * change for label, change in changes.items()}
        return (
            sum(count == totals[label] for label, count in results.items()),
            sum(count == 0 for count in results.values()),
            sum(
                abs(n - targets[label]) - abs(counts[label] - targets[label]) for label, n in results.items()
            ),
        )

    for group in map(np.array, copy_groups):
        sides = mask[group]
        if sides.all() or not sides.any():
            continue
        held_out, training = (Counter(labels[group[side]].tolist()) for side in (sides, ~sides))
        is_held_out = compute_cost(training, 1) < compute_cost(held_out, -1)
        mask[group] = is_held_out
        for label, change in (training if is_held_out else held_out).items():
            counts[label] += change if is_held_out else -change
    return mask
