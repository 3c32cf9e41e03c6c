import copy

from cilbench.networks.network import ExpandableNetwork, freeze
from cilbench.strategies.der import DER
from cilbench.training.options import Count
from cilbench.training.task import Task


class MEMO(DER):
    """MEMO (Zhou et al., 2023): shared shallow layers, and a new deep block for each task."""

    name = "memo"
    version = 1
    first_task = "cross-entropy"
    split: Count | None = None
    """The number of shared blocks. The default is the backbone's own split."""
    freeze_shallow: bool = False
    """Whether to freeze the shared blocks. The paper does if the first task has over about 20 classes."""
    freeze_deep: bool = True
    """Whether to freeze the deep blocks of earlier tasks."""

    def make_network(self, task: Task) -> ExpandableNetwork:
        return ExpandableNetwork(task.make_backbone().split_at(self.split), task.classes, share_shallow=True)

    def grow_network(self, task: Task) -> None:
        network = self.network
        if self.freeze_shallow:
            freeze(network.shared)
        if not self.freeze_deep:
            network.branches.append(copy.deepcopy(network.branches[-1]))
        network.grow(task.classes, add_branch=self.freeze_deep)
