from torch import Tensor

from cilbench.strategies.distillation import Distillation
from cilbench.strategies.finetune import Finetune
from cilbench.training.batch import Batch
from cilbench.training.options import Positive, Weight


class LwF(Distillation, Finetune):
    """Learning without Forgetting (Li and Hoiem, 2017): distillation on the new images, no exemplars."""

    name = "lwf"
    version = 2
    scenarios = ("class-incremental", "domain-incremental")
    first_task = "cross-entropy"
    strength: Weight = 3.0
    """The weight of the distillation loss."""
    temperature: Positive = 2.0

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        loss = self.compute_new_class_loss(logits, batch)
        if self.task.index:
            loss = loss + self.strength * self.compute_distillation_loss(logits, batch.images)
        return loss
