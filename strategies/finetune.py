from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.training.batch import Batch
from cilbench.training.strategy import Strategy


class Finetune(Strategy):
    """The lower bound: each task is learned alone, with no exemplars."""

    name = "finetune"
    version = 2
    scenarios: ClassVar[tuple[str, ...]] = ("class-incremental", "domain-incremental", "online")
    first_task = "cross-entropy"

    def loss(self, batch: Batch) -> Tensor:
        return self.compute_new_class_loss(self.network(batch.images), batch)

    def compute_new_class_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropy of `batch` over this task's columns of `logits`, (N, classes)."""
        old_classes = self.task.old_classes
        new_logits = self.adjust_logits(logits, batch)[:, old_classes:]
        return compute_task_cross_entropy(logits[:, :old_classes], new_logits, batch.labels)


def compute_task_cross_entropy(old_logits: Tensor, new_logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of `labels`, (N,), over `new_logits` only, as in Zhou et al. (2023).

    A softmax over one class has no gradient, so a single new class competes with `old_logits`, which are
    treated as constants. The logits have shapes (N, old classes) and (N, new classes).
    """
    if new_logits.shape[1] == 1:
        return F.cross_entropy(torch.cat([old_logits.detach(), new_logits], dim=1), labels)
    return F.cross_entropy(new_logits, labels - old_logits.shape[1])
