"""The ways in which strategies hold out part of their training data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cilbench.memory.selection import compute_class_ranks, sample_per_class


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """Labeled images, with the indices to train on and the indices that are held out."""

    images: Tensor
    """uint8, (N, channels, height, width)."""
    labels: Tensor
    """(N,)."""
    train_indices: Tensor
    holdout_indices: Tensor


def split_by_count(images: Tensor, labels: Tensor, class_count: int, count_per_class: int) -> DataSplit:
    """Hold out `count_per_class` random images of each class, but no more than half of the class.

    A class's only image is held out and also trained on.
    """
    class_sizes = labels.bincount(minlength=class_count)
    holdout_indices = sample_per_class(labels, (class_sizes // 2).clamp(1, count_per_class).tolist())
    is_trained = torch.ones_like(labels, dtype=torch.bool)
    is_trained[holdout_indices] = class_sizes[labels[holdout_indices]] == 1
    return DataSplit(
        images=images,
        labels=labels,
        train_indices=is_trained.nonzero()[:, 0],
        holdout_indices=holdout_indices,
    )


def split_by_rank(images: Tensor, labels: Tensor, interval: int | None) -> DataSplit:
    """Hold out every `interval`-th image of each class, or none if `interval` is None."""
    if interval:
        is_held_out = (compute_class_ranks(labels) + 1) % interval == 0
    else:
        is_held_out = torch.zeros_like(labels, dtype=torch.bool)
    return DataSplit(
        images=images,
        labels=labels,
        train_indices=(~is_held_out).nonzero()[:, 0],
        holdout_indices=is_held_out.nonzero()[:, 0],
    )


def split_by_fraction(images: Tensor, labels: Tensor, fraction: float) -> DataSplit:
    """Hold out a random `fraction` of the images, and at least one. A single image is also trained on."""
    order = torch.randperm(len(labels), device=labels.device)
    holdout_count = max(round(fraction * len(order)), 1)
    return DataSplit(
        images=images,
        labels=labels,
        train_indices=order[holdout_count:] if len(order) > 1 else order,
        holdout_indices=order[:holdout_count],
    )
