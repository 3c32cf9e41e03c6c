from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.heads import compute_nearest_mean_scores
from cilbench.strategies.features.class_statistics import compute_raw_means
from cilbench.strategies.tuning.adapters import PUBLISHED_RANK, AdaptedBackbone, train_adapters
from cilbench.strategies.tuning.sizing import choose_size
from cilbench.training.options import Count, Weight
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task


class SubspaceEnsemble(nn.Module):
    """Maps normalized images to scores, (N, classes), through `backbone` with each task's adapters.

    A class's score is the cosine with its prototype under its own task's adapters, plus `other_weight` times
    the mean of the cosines under the other tasks' adapters.
    """

    prototypes: Tensor
    """Each class's mean features under each task's adapters, (tasks, classes, width)."""
    class_tasks: Tensor
    """The index of each class's task."""

    def __init__(self, backbone: FrozenBackbone, other_weight: float) -> None:
        super().__init__()
        self.backbone, self.other_weight, self.subspaces = backbone, other_weight, nn.ModuleList()
        self.register_buffer("prototypes", torch.zeros(0, 0, backbone.feature_size))
        self.register_buffer("class_tasks", torch.zeros(0, dtype=torch.int16))

    def grow(self, class_count: int, rank: int) -> None:
        """Add adapters of `rank`, and zero prototypes for them and for the classes up to `class_count`."""
        new_classes = class_count - len(self.class_tasks)
        self.class_tasks = F.pad(self.class_tasks, (0, new_classes), value=len(self.subspaces))
        self.prototypes = F.pad(self.prototypes, (0, 0, 0, new_classes, 0, 1))
        self.subspaces.append(AdaptedBackbone(self.backbone, rank).to(self.prototypes.device))

    def synthesize_prototypes(self) -> None:
        """Estimate each class's prototypes under later tasks' adapters, which never saw its images.

        The estimate is a mean of the measured prototypes there, weighted by the softmax of each class's
        cosine with the old class under the old class's own adapters.
        """
        for later_index, later_prototypes in enumerate(self.prototypes):
            is_measured = self.class_tasks >= later_index
            for own_index, own_prototypes in enumerate(F.normalize(self.prototypes[:later_index], dim=2)):
                is_own = self.class_tasks == own_index
                weights = (own_prototypes[is_own] @ own_prototypes[is_measured].T).softmax(1)
                later_prototypes[is_own] = weights @ later_prototypes[is_measured]

    def forward(self, images: Tensor) -> Tensor:
        other_weight = self.other_weight / max(len(self.subspaces) - 1, 1)
        scores = [
            compute_nearest_mean_scores(subspace(images), F.normalize(self.prototypes[index]))
            * torch.where(self.class_tasks == index, 1.0, other_weight)
            for index, subspace in enumerate(self.subspaces)
        ]
        return torch.stack(scores).sum(0)


class EASE(Strategy):
    """EASE (Zhou et al., 2024): adapters for each task, and every class's prototype under each of them.

    A test image passes through the transformer once for each task.
    """

    name = "ease"
    version = 1
    needs_transformer: ClassVar[bool] = True
    size_depends_on_budget = True
    classifier = "nearest-mean"
    rank: Count | None = None
    """The adapters' bottleneck width. By default it fills the budget, up to the transformer's width."""
    other_weight: Weight = 0.1
    """The total weight, in a class's score, of the other tasks' adapters."""

    network: SubspaceEnsemble  # type: ignore[assignment]

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            backbone = FrozenBackbone(task.make_backbone())
            self.network = SubspaceEnsemble(backbone, self.other_weight).to(task.device)
            task.decisions["rank"] = self.chosen_rank = self.rank or self.choose_rank(task)
        self.network.grow(task.classes, self.chosen_rank)

    def choose_rank(self, task: Task) -> int:
        """Return the largest rank at which all tasks' adapters and prototypes fit in the budget of `task`."""
        backbone, task_count = self.network.backbone, task.total_tasks
        class_tasks = self.network.class_tasks.new_empty(task.total_classes)
        prototypes = torch.empty(task.total_classes, backbone.feature_size)

        def make_tensors(rank: int) -> list[Tensor]:
            return [
                class_tasks,
                *task_count * [prototypes, *AdaptedBackbone(backbone, rank).adapters.parameters()],
            ]

        return choose_size(
            task, make_tensors, sizes=range(1, backbone.feature_size + 1), published=PUBLISHED_RANK
        )

    def train(self, task: Task) -> None:
        network = self.network
        *_, newest = network.subspaces
        assert isinstance(newest, AdaptedBackbone)
        train_adapters(self, task, newest)
        for subspace, prototypes in zip(network.subspaces, network.prototypes, strict=True):
            means = compute_raw_means(task.infer(subspace, task.images), task.labels, task.classes)
            prototypes[task.old_classes :] = means[task.old_classes :]
        network.synthesize_prototypes()
