"""The base class of the strategies that train only the new rows of a linear head."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from cilbench.strategies.finetune import Finetune
from cilbench.training.task import Task


class TaskLocalStrategy(Finetune):
    """Trains a transformer's network with a cross-entropy over the current task's classes."""

    needs_transformer: ClassVar[bool] = True
    size_depends_on_budget = True

    def train(self, task: Task) -> None:
        self.fit_new_classes(task)

    def fit_new_classes(self, task: Task, fields: Mapping[str, Tensor] | None = None) -> None:
        """Minimize `loss` on `task`, whose batches get `fields`, and keep the head's old rows."""
        old_rows = [parameter.detach()[: task.old_classes] for parameter in self.network.head.parameters()]
        old_values = [rows.clone() for rows in old_rows]
        task.fit(self.network, self.loss, task.images, task.labels, fields=fields)
        for rows, values in zip(old_rows, old_values, strict=True):
            rows.copy_(values)  # They have no gradient, but weight decay shrinks them.
