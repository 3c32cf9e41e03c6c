from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.heads import compute_nearest_mean_scores
from cilbench.strategies.features.class_statistics import compute_raw_means, pad_classes
from cilbench.strategies.tuning.adapters import PUBLISHED_RANK, AdaptedBackbone, train_adapters
from cilbench.strategies.tuning.sizing import choose_size
from cilbench.training.options import Count
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task


class APERNetwork(nn.Module):
    """Maps normalized images to the cosines, (N, classes), of their features and the `prototypes`."""

    adapted: AdaptedBackbone
    prototypes: Tensor
    """Each class's mean features, (classes, 2 * width)."""

    def __init__(self, backbone: FrozenBackbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("prototypes", torch.zeros(0, 2 * backbone.feature_size))

    def features(self, images: Tensor) -> Tensor:
        """Return the features of `images` without the adapters and with them, (N, 2 * width)."""
        return torch.cat([self.backbone(images), self.adapted(images)], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return compute_nearest_mean_scores(self.features(images), F.normalize(self.prototypes))


class APER(Strategy):
    """APER (Zhou et al., 2024): adapters from the first task, and class means of two feature vectors.

    One transformer gives both vectors, with its adapters off and on, where the authors' code keeps two.
    """

    name = "aper"
    version = 1
    needs_transformer: ClassVar[bool] = True
    size_depends_on_budget = True
    classifier = "nearest-mean"
    rank: Count | None = None
    """The adapters' bottleneck width. By default it fills the budget, up to the transformer's width."""

    network: APERNetwork  # type: ignore[assignment]

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            self.network = APERNetwork(FrozenBackbone(task.make_backbone())).to(task.device)
            task.decisions["rank"] = rank = self.rank or self.choose_rank(task)
            self.network.adapted = AdaptedBackbone(self.network.backbone, rank).to(task.device)
        self.network.prototypes = pad_classes(self.network.prototypes, task.classes)

    def choose_rank(self, task: Task) -> int:
        """Return the largest rank that fits in the budget of `task` beside the prototypes of all classes."""
        backbone, prototypes = self.network.backbone, pad_classes(self.network.prototypes, task.total_classes)
        return choose_size(
            task,
            lambda rank: [prototypes, *AdaptedBackbone(backbone, rank).adapters.parameters()],
            sizes=range(1, backbone.feature_size + 1),
            published=PUBLISHED_RANK,
        )

    def train(self, task: Task) -> None:
        if task.index == 0:
            train_adapters(self, task, self.network.adapted)
        means = compute_raw_means(task.infer(self.network.features, task.images), task.labels, task.classes)
        self.network.prototypes[task.old_classes :] = means[task.old_classes :]
