from collections.abc import Sequence

from torch import Tensor

from cilbench.training.strategy import Rehearsal
from cilbench.training.task import Task


class Joint(Rehearsal):
    """The unbudgeted upper bound: every image seen is kept and trained on."""

    name = "joint"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    budgeted = False
    first_task = "cross-entropy"

    def select_exemplars(self, task: Task, quotas: Sequence[int]) -> Tensor:
        return task.labels.argsort(stable=True)
