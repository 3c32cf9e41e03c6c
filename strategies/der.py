import torch.nn.functional as F
from torch import Tensor

from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.strategies.replay import Replay
from cilbench.strategies.wa import WeightAligning
from cilbench.training.batch import Batch
from cilbench.training.options import Weight
from cilbench.training.task import Task


class DER(WeightAligning, Replay):
    """Dynamically Expandable Representation (Yan et al., 2021): a new backbone for each task.

    This is not Dark Experience Replay. As in Zhou et al. (2023), nothing is pruned, and weight aligning
    replaces the original's retraining of the head.
    """

    name = "der"
    version = 1
    first_task = "cross-entropy"
    auxiliary_weight: Weight = 1.0
    """The weight of the auxiliary head's cross-entropy."""

    def make_network(self, task: Task) -> ExpandableNetwork:
        """Return the network for the first `task`, on the CPU."""
        return ExpandableNetwork(task.make_backbone(), task.classes)

    def grow_network(self, task: Task) -> None:
        """Add a branch and the head's rows for a later `task`."""
        self.network.grow(task.classes, add_branch=True)

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            self.network = self.make_network(task).to(task.device)
            return
        self.grow_network(task)
        head = IncrementalClassifier(self.network.branch_feature_dim, 1 + task.classes - task.old_classes)
        task.scratch.auxiliary = head.to(task.device)

    def loss(self, batch: Batch) -> Tensor:
        features = self.network.features(batch.images)
        loss = F.cross_entropy(self.adjust_logits(self.network.head(features), batch), batch.labels)
        if old_classes := self.task.old_classes:
            # The newest branch alone must classify the new classes. All old classes have the label 0.
            logits = self.task.scratch.auxiliary(features[:, -self.network.branch_feature_dim :])
            labels = (batch.labels - old_classes + 1).clamp(min=0)
            loss = loss + self.auxiliary_weight * F.cross_entropy(logits, labels)
        return loss
