"""Choosing exemplars: by herding, at random, or from the front of each class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def compute_class_ranks(labels: Tensor) -> Tensor:
    """Return for each of the (N,) `labels` how many earlier ones are of its class."""
    counts = labels.bincount()
    return labels.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[labels]


def _group_indices_by_class(labels: Tensor, class_count: int) -> Sequence[Tensor]:
    return labels.argsort(stable=True).split(labels.bincount(minlength=class_count).tolist())


def select_first_per_class(labels: Tensor, quotas: Sequence[int]) -> Tensor:
    """Return the indices of the first `quotas[c]` of the (N,) `labels` that equal c, class by class."""
    groups = _group_indices_by_class(labels, len(quotas))
    return torch.cat([indices[:quota] for indices, quota in zip(groups, quotas, strict=True)])


def sample_per_class(labels: Tensor, quotas: Sequence[int]) -> Tensor:
    """Return the indices of `quotas[c]` random ones of the (N,) `labels` that equal c, class by class."""
    order = torch.randperm(len(labels), device=labels.device)
    return order[select_first_per_class(labels[order], quotas)]


def select_by_herding(features: Tensor, labels: Tensor, quotas: Sequence[int]) -> Tensor:
    """Return the indices of up to `quotas[c]` images of each class c, class by class, best first.

    This is herding (Welling, 2009), for all classes at once. Each round adds the image that brings the mean
    of the selected, normalized `features`, (N, D), closest to the mean of its class.
    """
    if not features.isfinite().all():
        raise FloatingPointError("the features for herding are not finite; training has diverged")
    groups, device = _group_indices_by_class(labels, len(quotas)), features.device
    normalized = pad_sequence([F.normalize(features[indices]) for indices in groups], batch_first=True)
    class_sizes = torch.tensor([len(indices) for indices in groups], device=device)[:, None]
    means = normalized.sum(1) / class_sizes.clamp(min=1)
    is_padding = torch.arange(normalized.shape[1], device=device) >= class_sizes
    # |residual + x|^2 differs between candidates x by |x|^2 + 2 x.residual.
    costs = normalized.square().sum(2).masked_fill(is_padding, torch.inf)
    residuals = -means
    class_indices = torch.arange(len(groups), device=device)
    round_count = min(max(quotas), normalized.shape[1])
    selections = torch.empty(len(groups), round_count, dtype=torch.long, device=device)
    for round_index in range(round_count):
        best = torch.baddbmm(costs[:, None], residuals[:, None], normalized.mT, alpha=2)[:, 0].argmin(1)
        selections[:, round_index], costs[class_indices, best] = best, torch.inf
        residuals = residuals + normalized[class_indices, best] - means
    return torch.cat(
        [
            indices[selection[: min(quota, len(indices))]]
            for indices, selection, quota in zip(groups, selections, quotas, strict=True)
        ]
    )
