from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.budgets.ledger import Category
from cilbench.networks.heads import compute_nearest_mean_scores
from cilbench.strategies.features.base import FrozenFeatureStrategy, Head
from cilbench.strategies.features.class_statistics import compute_class_sums, pad_classes
from cilbench.training.task import Task


class SimpleCIL(FrozenFeatureStrategy):
    """SimpleCIL (Zhou et al., 2024): the cosine between frozen features and each class's mean.

    It stores sums, which have the means' directions and can be updated without the image counts.
    """

    name = "simplecil"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    classifier = "nearest-mean"
    class_sums: Tensor
    """The sum of the unnormalized features of each class, (classes, D)."""

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index == 0:
            self.class_sums = torch.zeros(0, self.network.feature_size, device=task.device)
        self.class_sums = pad_classes(self.class_sums, task.classes)

    def add_features(self, task: Task, features: Tensor, labels: Tensor) -> None:
        self.class_sums += compute_class_sums(features, labels, task.classes)

    def solve_head(self) -> Head:
        return partial(compute_nearest_mean_scores, means=F.normalize(self.class_sums))

    def get_ledger_categories(self) -> dict[Category, Sequence[Tensor]]:
        return {Category.CLASS_MEANS: [self.class_sums]}
