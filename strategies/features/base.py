"""The base class of strategies that classify the features of a frozen backbone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.networks.backbones import Backbone
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.network import ExpandableNetwork
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

Head = Callable[[Tensor], Tensor]
"""Maps fp32 features, (N, D), to scores, (N, classes)."""


class FrozenFeatureStrategy(Strategy):
    """A frozen backbone, and a head that is solved from the stored state and is not stored itself.

    A backbone without pretrained weights is first trained on the first task, under a linear head that is
    then discarded. Subclasses allocate their state in `before_task`, so that a dry run can size it.
    """

    network: Any
    """The result of `freeze_backbone`."""
    solved_head: Head
    """Only a copy for evaluation has one."""

    def before_task(self, task: Task) -> None:
        """Make the frozen backbone in the first task."""
        if task.index == 0:
            self.network = self.freeze_backbone(task.make_backbone()).to(task.device)

    def freeze_backbone(self, backbone: Backbone) -> nn.Module:
        """Return the module that is kept for `backbone`. It maps images to `feature_size` features."""
        return FrozenBackbone(backbone)

    def train(self, task: Task) -> None:
        """Adapt the backbone in the first task, and pass the features of every task to `add_features`."""
        if task.index == 0:
            self.train_backbone(task)
        self.add_features(task, self.extract_features(task, task.images), task.labels)

    def train_backbone(self, task: Task) -> None:
        """Replace a backbone that is not pretrained with one that is trained on `task`."""
        if task.is_pretrained:
            return
        backbone = task.make_backbone()
        self.network = ExpandableNetwork(backbone, task.classes).to(task.device)
        super().train(task)
        self.network = self.freeze_backbone(backbone).to(task.device)

    def extract_features(self, task: Task, images: Tensor) -> Tensor:
        """Return the fp32 features, (N, D), of the unaugmented uint8 `images`."""
        features = task.infer(self.network, images).float()
        if not features.isfinite().all():
            raise FloatingPointError("the backbone's features are not finite; training has diverged")
        return features

    def add_features(self, task: Task, features: Tensor, labels: Tensor) -> None:
        """Update the stored state with the `features`, (N, D), and the `labels`, (N,), of `task`."""
        raise NotImplementedError

    def solve_head(self) -> Head:
        """Return the classifier that the stored state determines."""
        raise NotImplementedError

    def prepare_prediction(self) -> None:
        """Solve the head once for all calls of `predict` on this copy."""
        self.solved_head = self.solve_head()

    def predict(self, images: Tensor) -> Tensor:
        """Return the head's scores, (N, classes), which are computed in fp32 under any precision."""
        features = self.network(images).float()
        with torch.autocast(features.device.type, enabled=False):
            return (self.solved_head if hasattr(self, "solved_head") else self.solve_head())(features)
