from collections.abc import Sequence

import torch
from torch import Tensor

from cilbench.strategies.finetune import Finetune, compute_task_cross_entropy
from cilbench.training.batch import Batch
from cilbench.training.options import Count, Weight
from cilbench.training.task import Task


class EWC(Finetune):
    """Elastic Weight Consolidation (Kirkpatrick et al., 2017), with one running Fisher term.

    As in the online form (Schwarz et al., 2018), the anchor is the network itself, so only the Fisher term is
    kept. As in Zhou et al. (2023), it is a mean over tasks, weighted by their class counts. The old classes'
    head rows get no gradient, so they have no term. Where classes repeat, the penalty also covers the head.
    """

    name = "ewc"
    version = 2
    scenarios = ("class-incremental", "domain-incremental")
    strength: Weight = 100.0
    """The weight of the penalty: lambda in the paper."""
    fisher_images: Count = 256
    """The number of images from which a task's Fisher information is estimated."""

    fisher: Tensor
    """The diagonal Fisher information of the flattened parameters that the penalty covers."""

    def get_penalized_parameters(self) -> list[Tensor]:
        """Return the parameters that the penalty covers, in the order of `fisher`."""
        has_domains = self.task.context.scenario.name == "domain-incremental"
        return list((self.network if has_domains else self.network.branches).parameters())

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        task.scratch.anchor = _flatten(self.get_penalized_parameters()).detach()
        if task.index == 0:
            self.fisher = torch.zeros_like(task.scratch.anchor)

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        if self.task.index:
            shift = _flatten(self.get_penalized_parameters()) - self.task.scratch.anchor
            # With a larger coefficient, an SGD step would overshoot the anchor, and training would diverge.
            coefficients = (self.strength * self.fisher).clamp(max=1 / self.task.phase.learning_rate)
            loss = loss + (coefficients * shift.square()).sum() / 2
        return loss

    def train(self, task: Task) -> None:
        super().train(task)
        self.fisher.lerp_(self.compute_fisher(task), 1 - task.old_fraction)

    def compute_fisher(self, task: Task) -> Tensor:
        """Return the mean of the squared gradients of single images of `task`, in the shape of `fisher`."""
        indices = torch.randperm(len(task.labels))[: self.fisher_images].tolist()
        self.network.eval()

        def compute_squared_gradient(index: int) -> Tensor:
            logits = self.network(task.normalize(task.images[index][None]))
            old_logits, new_logits = logits.tensor_split([task.old_classes], dim=1)
            loss = compute_task_cross_entropy(old_logits, new_logits, task.labels[index][None])
            return _flatten(torch.autograd.grad(loss, self.get_penalized_parameters())).square()

        with task.trainer.metrics.mac_counter.count(len(indices)):
            first = compute_squared_gradient(indices[0])
        return sum(map(compute_squared_gradient, indices[1:]), first) / len(indices)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
