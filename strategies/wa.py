import math

import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.distillation import Distillation
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.options import Positive, Weight
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task


class WeightAligning(Strategy):
    """A mixin that scales the head's new rows to the mean norm of its old rows after each task."""

    def after_task(self, task: Task) -> None:
        if task.index:
            # Aligning removes the new classes' advantage in image count. Balanced batches give them none, and
            # their rows are then short only because they have trained for fewer steps.
            max_factor = 1 if task.recipe.replay_fraction else math.inf
            task.decisions["alignment_factor"] = self.network.head.align_weights(task.old_classes, max_factor)
        super().after_task(task)


class WA(WeightAligning, Distillation, Replay):
    """Weight Aligning (Zhao et al., 2020): distillation, then new head rows scaled to the old ones' norm.

    As in the code of Zhou et al. (2023), the distillation loss has a constant weight, and the head's weights
    are not clipped to be positive.
    """

    name = "wa"
    version = 2
    first_task = "cross-entropy"
    strength: Weight = 2.0
    """The weight of the distillation loss."""
    temperature: Positive = 2.0

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        loss = F.cross_entropy(self.adjust_logits(logits, batch), batch.labels)
        if self.task.index:
            loss = loss + self.strength * self.compute_distillation_loss(logits, batch.images)
        return loss
