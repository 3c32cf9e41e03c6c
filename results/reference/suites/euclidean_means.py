"""A user's strategy, with which the cost of adding one to a finished table is measured."""

import torch
from torch import Tensor

from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task


class EuclideanMeans(Strategy):
    """The Euclidean distance between frozen features and each class's mean."""

    name = "euclidean-means"
    network: FrozenBackbone  # type: ignore[assignment]

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            self.network = FrozenBackbone(task.make_backbone()).to(task.device)
            self.class_means = torch.zeros(0, self.network.feature_size, device=task.device)

    def train(self, task: Task) -> None:
        features = task.infer(self.network, task.images)
        means = [features[task.labels == label].mean(0) for label in range(task.old_classes, task.classes)]
        self.class_means = torch.cat([self.class_means, torch.stack(means)])

    def predict(self, images: Tensor) -> Tensor:
        return -torch.cdist(self.network(images), self.class_means)
