import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.online import OnlineTask


class ERACE(Replay):
    """ER-ACE (Caccia et al., 2022): new images compete among the new classes, and replayed ones among all.

    The paper's reservoir also holds images of the current task, which is how new classes learn to outscore
    old ones. Here the buffer is filled after the task, so the new images supply that part of the replay loss.
    An online stream has the paper's reservoir, and needs no such substitute.
    """

    name = "er-ace"
    version = 1
    scenarios = ("class-incremental", "online")
    first_task = "cross-entropy"

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.index:
            return super().loss(batch)
        logits, old_classes = self.adjust_logits(self.network(batch.images), batch), self.task.old_classes
        new_labels = (batch.labels - old_classes).clamp(min=0)
        masked_losses = F.cross_entropy(logits[:, old_classes:], new_labels, reduction="none")
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        # These are the weights of the old and the new classes in a class-balanced buffer.
        old_weight = 1.0 if isinstance(self.task, OnlineTask) else old_classes / self.task.classes
        replay_loss = old_weight * _average_where(losses, batch.is_replay)
        replay_loss = replay_loss + (1 - old_weight) * _average_where(losses, ~batch.is_replay)
        return _average_where(masked_losses, ~batch.is_replay) + replay_loss


def _average_where(values: Tensor, mask: Tensor) -> Tensor:
    """Indexing by `mask` would read from the device, and give NaN for an empty selection."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
