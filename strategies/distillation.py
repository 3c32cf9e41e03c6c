"""Knowledge distillation from the network of the previous task."""

from torch import Tensor

from cilbench.training.losses import compute_distillation_loss
from cilbench.training.options import Positive
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task


class Distillation(Strategy):
    """A mixin that keeps a frozen copy of the previous task's network in `task.scratch.teacher`."""

    temperature: Positive
    """Divides the teacher's and the student's logits. Each strategy declares its default."""

    def before_task(self, task: Task) -> None:
        if task.index:
            task.scratch.teacher = task.frozen_copy(self.network)
        super().before_task(task)

    def compute_teacher_logits(self, images: Tensor) -> Tensor:
        """Return the distillation targets for N normalized `images`, (N, old classes)."""
        return self.task.scratch.teacher(images)

    def compute_distillation_loss(self, logits: Tensor, images: Tensor) -> Tensor:
        """Return the scalar distillation loss of the student's `logits`, (N, classes), for `images`."""
        return compute_distillation_loss(logits, self.compute_teacher_logits(images), self.temperature)
