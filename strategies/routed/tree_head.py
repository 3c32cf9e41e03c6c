from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from cilbench.networks.heads import IncrementalClassifier
from cilbench.strategies.replay import Replay
from cilbench.strategies.routed.routing import RouteHeads, make_top_k_operating_points
from cilbench.training.options import Count
from cilbench.training.task import Task


class TreeHead(IncrementalClassifier):
    """A linear router over one leaf classifier per task. In evaluation mode only the `top_k` leaves run."""

    top_k: int | None = None

    def __init__(self, feature_size: int, class_count: int, rejects: bool) -> None:
        super().__init__(feature_size, 1)
        self.leaves = RouteHeads(rejects)
        self.leaves.add_head(feature_size, class_count)

    def forward(self, features: Tensor) -> Tensor:
        top_k = None if self.training else self.top_k
        return self.leaves(super().forward(features), top_k, lambda route, indices: features[indices])

    @torch.no_grad()
    def make_expanded(self, feature_size: int, class_count: int) -> "TreeHead":
        """Add a leaf that raises the classes to `class_count`, and return this head."""
        router = super().make_expanded(feature_size, len(self.leaves) + 1)
        self.weight, self.bias = router.weight, router.bias
        self.leaves.add_head(feature_size, class_count)
        return self.to(self.weight.device)


class RoutedHead(Replay):
    """Replay under a tree-shaped classifier (Ioannou et al., 2016), with a leaf for each task."""

    name = "routed-head"
    version = 1
    classifier: Literal["linear"] = "linear"
    top_k: Count = 2
    """The number of leaves that run for an image at test time."""
    rejects: bool = False
    """Whether leaves have an output for other leaves' classes."""

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index == 0:
            head = TreeHead(self.network.feature_size, task.classes, self.rejects)
            self.network.head = head.to(task.device)

    def predict(self, images: Tensor) -> Tensor:
        head: Any = self.network.head
        head.top_k = self.top_k
        return super().predict(images)

    def operating_points(self) -> Sequence[dict[str, Any]]:
        return make_top_k_operating_points(len(self.network.head.weight))
