"""Sums and means of features by class, in tensors with one row for each class."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_class_sums(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the sums, (class_count, D), of the `features`, (N, D), by their `labels`, (N,)."""
    # A matrix product, since adding by index is not repeatable on a GPU.
    return F.one_hot(labels, class_count).T.to(features.dtype) @ features


def compute_raw_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the means, (class_count, D), of `features`, (N, D), by `labels`. An absent class has zeros."""
    counts = labels.bincount(minlength=class_count).clamp(min=1)
    return compute_class_sums(features, labels, class_count) / counts[:, None]


def pad_classes(values: Tensor, class_count: int) -> Tensor:
    """Return `values`, which has a row for each class, with rows of zeros up to `class_count` rows."""
    return torch.cat([values, values.new_zeros(class_count - len(values), *values.shape[1:])])
