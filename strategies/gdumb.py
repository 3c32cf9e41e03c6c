from collections.abc import Sequence

from torch import Tensor

from cilbench.memory.selection import sample_per_class
from cilbench.networks.network import ExpandableNetwork
from cilbench.training.batch import Batch
from cilbench.training.strategy import Rehearsal
from cilbench.training.task import Task


class GDumb(Rehearsal):
    """GDumb (Prabhu et al., 2020): a class-balanced random buffer, and a new network trained on it alone.

    It has the recipe's augmentation in place of the paper's CutMix. The network is kept, so it is billed.
    """

    name = "gdumb"
    version = 1
    scenarios = ("class-incremental", "domain-incremental", "online")
    replacement_policy = "class-balanced"

    def before_task(self, task: Task) -> None:
        self.network = ExpandableNetwork(task.make_backbone(), task.classes).to(task.device)

    def train(self, task: Task) -> None:
        """Do nothing: the network trains in `refresh`, after the buffer has been trimmed to the budget."""

    def observe(self, batch: Batch) -> None:
        """Do nothing, as in `train`."""

    def select_exemplars(self, task: Task, quotas: Sequence[int]) -> Tensor:
        return sample_per_class(task.labels - task.old_classes, quotas)

    def refresh(self, task: Task) -> None:
        memory = self.memory
        is_replay = memory.groups < task.old_group_count
        task.fit(self.network, self.loss, memory.images, memory.labels.long(), is_replay=is_replay)
        super().refresh(task)
