"""Fitting one entropy threshold for all exits to N held-out images."""

import torch
from torch import Tensor

ALWAYS_EXIT_THRESHOLD = 1.01
CANDIDATE_COUNT = 101
MIN_COST_PER_CHANGE = 0.25


def fit_to_tolerance(
    entropies: Tensor, *, predictions: Tensor, host_predictions: Tensor, labels: Tensor, tolerance: float
) -> Tensor:
    """Return the highest threshold whose expected loss of accuracy is at most `tolerance`, from 0 to 1.

    `entropies` and `predictions` have shape (N, exits), and `host_predictions` and `labels` (N,).

    A few hundred labels cannot resolve a loss of one point. So the loss is estimated as the number of
    predictions that change, times the mean cost of a change over all images and exits.
    """
    is_changed = predictions != host_predictions[:, None]
    lost_count = (host_predictions == labels).sum() * predictions.shape[1] - (
        predictions == labels[:, None]
    ).sum()
    cost_per_change = (lost_count / is_changed.sum().clamp(min=1)).clamp(min=MIN_COST_PER_CHANGE)
    candidates = torch.linspace(0, 1, CANDIDATE_COUNT, device=entropies.device)
    is_confident = entropies < candidates[:, None, None]
    is_exiting = is_confident & (is_confident.cumsum(2) == 1)
    is_tolerated = cost_per_change * (is_exiting & is_changed).sum((1, 2)) <= tolerance * len(labels)
    # The data says nothing about entropies above the highest observed.
    is_observed = candidates <= entropies.max()
    return candidates[(is_tolerated & is_observed).cumprod(0).sum() - 1]


def fit_to_exit_fraction(entropies: Tensor, fraction: float) -> Tensor:
    """Return the threshold at which `fraction` of the images exit early, from `entropies`, (N, exits)."""
    return entropies.amin(1).quantile(fraction)
