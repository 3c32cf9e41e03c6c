import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.memory.selection import sample_per_class
from cilbench.networks.backbones import Backbone
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork, freeze
from cilbench.networks.units import GlobalPool
from cilbench.strategies.replay import Replay
from cilbench.strategies.routed.routing import RouteHeads, make_top_k_operating_points
from cilbench.training.batch import Batch
from cilbench.training.options import Count
from cilbench.training.task import Task

REFIT_LENGTH_FACTOR, REFIT_LR_FACTOR = 0.1, 0.1


class RoutedNetwork(ExpandableNetwork):
    """A shared trunk, one route per task in `branches`, and a router whose last layer is `head`.

    The router has one output per class, pooled by task: a task's classes need have nothing in common, so one
    linear output could not identify them.

    Args:
        trunk_channels: If given, the router is linear in the trunk's pooled feature maps. Otherwise it has
            the layers of a route.
        rejects: See `RouteHeads`.
    """

    def __init__(
        self, backbone: Backbone, class_count: int, trunk_channels: int | None, rejects: bool
    ) -> None:
        super().__init__(backbone, class_count, share_shallow=True)
        self.router = GlobalPool() if trunk_channels else copy.deepcopy(self.branches[0])
        self.head = IncrementalClassifier(trunk_channels or self.branch_feature_dim, class_count)
        self.leaves = RouteHeads(rejects)
        self.leaves.add_head(self.branch_feature_dim, class_count)

    def add_route(self, class_count: int) -> None:
        """Freeze the trunk and the last route, and add a route that raises the classes to `class_count`."""
        freeze(self.shared)
        self.add_branch(copy.deepcopy(self.branches[-1]))
        self.head = self.head.make_expanded(self.head.weight.shape[1], class_count)
        self.leaves.add_head(self.branch_feature_dim, class_count)

    def pool_by_route(self, class_logits: Tensor) -> Tensor:
        """Return route logits, (N, routes), from the router's `class_logits`, (N, classes)."""
        parts = class_logits.split(self.leaves.class_counts, dim=1)
        return torch.stack([part.logsumexp(1) for part in parts], dim=1)

    def compute_training_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores with every route taken, and the router's class logits, both (N, classes)."""
        feature_maps = self.shared(images)
        features = self.compute_branch_features(images, feature_maps).split(self.branch_feature_dim, dim=1)
        class_logits = self.head(self.router(feature_maps))
        scores = self.leaves(self.pool_by_route(class_logits), None, lambda route, indices: features[route])
        return scores, class_logits

    def forward(self, images: Tensor, top_k: int | None = None) -> Tensor:
        """Return log-probabilities, (N, classes), from each image's `top_k` routes, or from all if None."""
        feature_maps = self.shared(images)
        route_logits = self.pool_by_route(self.head(self.router(feature_maps)))
        return self.leaves(
            route_logits, top_k, lambda route, indices: self.branches[route](feature_maps[indices])
        )


class Routed(Replay):
    """A conditional network (Ioannou et al., 2016): a frozen trunk, a route for each task, and a router.

    Training runs every route. At test time only the `top_k` routes run, but all are billed.
    """

    name = "routed"
    version = 2
    classifier: Literal["linear"] = "linear"
    logit_adjustment: bool = True
    top_k: Count = 2
    """The number of routes that an image takes at test time."""
    router: Literal["pooled", "deep"] = "deep"
    """A linear layer on the trunk's pooled feature maps, or a route-sized network that keeps training."""
    rejects: bool = True
    """Whether routes have an output for other routes' classes, with which they can overrule the router."""
    split: Count | None = None
    """The number of blocks in the trunk. The default is the backbone's own split."""

    network: RoutedNetwork

    def before_task(self, task: Task) -> None:
        if task.index:
            self.network.add_route(task.classes)
        else:
            backbone = task.make_backbone().split_at(self.split)
            trunk = nn.Sequential(*backbone.blocks[: backbone.split]).to(task.device)
            channels = task.compute_output_shape(trunk)[0] if self.router == "pooled" else None
            self.network = RoutedNetwork(backbone, task.classes, channels, self.rejects)
        self.network.to(task.device)

    def loss(self, batch: Batch) -> Tensor:
        outputs = [
            self.adjust_logits(logits, batch) for logits in self.network.compute_training_logits(batch.images)
        ]
        return torch.stack([F.cross_entropy(logits, batch.labels) for logits in outputs]).sum()

    def train(self, task: Task) -> None:
        super().train(task)
        if task.index:
            self.refit_router(task)

    def refit_router(self, task: Task) -> None:
        """Train the router's last layer on a class-balanced set, to remove its bias to the newest task."""
        images, labels = self.memory.concatenate(task.images, task.labels)
        indices = sample_per_class(labels, [max(len(self.memory) // task.old_classes, 1)] * task.classes)
        head = self.network.head
        extractor = task.frozen_copy(nn.Sequential(self.network.shared, self.network.router))

        def compute_loss(batch: Batch) -> Tensor:
            return F.cross_entropy(head(extractor(batch.images)), batch.labels)

        phase = task.phase.scaled(REFIT_LENGTH_FACTOR, REFIT_LR_FACTOR)
        task.fit(head, compute_loss, images, labels, phase=phase, rows=indices)

    def predict(self, images: Tensor) -> Tensor:
        return self.network(images, self.top_k)

    def operating_points(self) -> Sequence[dict[str, Any]]:
        return make_top_k_operating_points(len(self.network.branches))
