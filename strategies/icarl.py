from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.distillation import Distillation
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.options import Positive


class ICaRL(Distillation, Replay):
    """iCaRL (Rebuffi et al., 2017): replay, distillation, and a nearest-mean classifier.

    Both losses use a softmax, as in Zhou et al. (2023). The original has a sigmoid for each class.
    """

    name = "icarl"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    first_task = "cross-entropy"
    classifier: Literal["linear", "nearest-mean"] = "nearest-mean"
    temperature: Positive = 2.0

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        loss = F.cross_entropy(self.adjust_logits(logits, batch), batch.labels)
        return loss + self.compute_distillation_loss(logits, batch.images) if self.task.index else loss
