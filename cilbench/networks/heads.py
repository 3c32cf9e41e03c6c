"""Classifiers on top of features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class IncrementalClassifier(nn.Module):
    """A linear layer from (N, feature_size) to (N, class_count) that can be expanded.

    It computes in fp32, since bf16 logits tie.
    """

    def __init__(self, feature_size: int, class_count: int) -> None:
        super().__init__()
        bound = math.sqrt(3 / feature_size)
        self.weight = nn.Parameter(torch.empty(class_count, feature_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(class_count))

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features.float(), self.weight, self.bias)

    @torch.no_grad()
    def make_expanded(self, feature_size: int, class_count: int) -> "IncrementalClassifier":
        """Return a larger head, `class_count` by `feature_size`, with this one's entries copied in."""
        head = IncrementalClassifier(feature_size, class_count).to(self.weight.device)
        head.weight[: len(self.weight), : self.weight.shape[1]] = self.weight
        head.bias[: len(self.bias)] = self.bias
        return head

    @torch.no_grad()
    def align_weights(self, old_classes: int, max_factor: float = math.inf) -> float:
        """Scale the rows after the first `old_classes` to the mean norm of those (Zhao et al., 2020).

        Returns the ratio of the mean norms, old over new. The factor that is applied is at most `max_factor`.
        """
        norms = self.weight.norm(dim=1)
        factor = norms[:old_classes].mean() / norms[old_classes:].mean()
        self.weight[old_classes:] *= factor.clamp(max=max_factor)
        return factor.item()


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the normalized means, (class_count, D), of normalized `features`, (N, D), by `labels`."""
    # On the CPU, since adding by index is not repeatable on a GPU.
    sums = torch.zeros(class_count, features.shape[1]).index_add_(
        0, labels.cpu(), F.normalize(features).cpu()
    )
    return F.normalize(sums).to(features.device)


def compute_nearest_mean_scores(features: Tensor, means: Tensor) -> Tensor:
    """Return the cosines, (N, classes), of `features`, (N, D), and the unit vectors `means`, (classes, D)."""
    with torch.autocast(features.device.type, enabled=False):
        return F.normalize(features.float()) @ means.T
