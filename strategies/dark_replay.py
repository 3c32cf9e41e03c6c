import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.online import OnlineTask
from cilbench.training.options import Weight
from cilbench.training.task import Task


class DarkReplay(Replay):
    """Dark Experience Replay++ (Buzzega et al., 2020): exemplars keep the logits from their own task.

    Exemplars are drawn as the recipe says, not in separate batches, and only an online stream has the paper's
    reservoir. Their logits are stored in fp16, with NaN for the classes that came later.
    """

    name = "dark-replay"
    version = 2
    scenarios = ("class-incremental", "domain-incremental", "online")
    first_task = "cross-entropy"
    sized_by_training = True
    alpha: Weight = 0.1
    """The weight of the squared error of the logits."""
    beta: Weight = 1.0
    """The weight of an exemplar's cross-entropy, relative to a new image's."""

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if fields := self.memory.fields:
            missing_count = task.classes - fields["logits"].shape[1]
            fields["logits"] = F.pad(fields["logits"], (0, missing_count), value=torch.nan)

    def loss(self, batch: Batch) -> Tensor:
        if "logits" not in batch.fields:
            return super().loss(batch)
        logits, stored_logits = self.network(batch.images), batch.fields["logits"].float()
        losses = F.cross_entropy(self.adjust_logits(logits, batch), batch.labels, reduction="none")
        is_known = batch.is_replay[:, None] & ~stored_logits.isnan()
        errors = (logits - stored_logits.nan_to_num()).square()
        logit_loss = (errors * is_known).sum() / is_known.sum().clamp(min=1)
        return (losses * torch.where(batch.is_replay, self.beta, 1.0)).mean() + self.alpha * logit_loss

    def encode_exemplars(self, task: Task, indices: Tensor) -> dict[str, Tensor]:
        images = task.images[indices]
        # Fusing a copy takes longer than running the network on one batch of a stream.
        network = self.network if isinstance(task, OnlineTask) else task.frozen_copy(self.network)
        return {"images": images, "logits": task.infer(network, images).half()}
