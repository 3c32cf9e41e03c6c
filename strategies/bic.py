from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.strategies.distillation import Distillation
from cilbench.strategies.replay import Replay
from cilbench.strategies.splits import split_by_count
from cilbench.training.batch import Batch
from cilbench.training.options import Fraction, Positive
from cilbench.training.task import Task


class BiasCorrectionLayer(nn.Module):
    """One scale and one shift for the logits of the classes from `start` to `end - 1`."""

    def __init__(self, start: int, end: int) -> None:
        super().__init__()
        self.start, self.end = start, end
        self.scale, self.shift = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, logits: Tensor) -> Tensor:
        corrected = self.scale * logits[:, self.start : self.end] + self.shift
        return torch.cat([logits[:, : self.start], corrected, logits[:, self.end :]], dim=1)


class BiC(Distillation, Replay):
    """Bias Correction (Wu et al., 2019): distillation, then a scale and a shift fitted on held-out images.

    The old classes' held-out images come from the replay buffer, so they are inside the budget.
    """

    name = "bic"
    version = 3
    first_task = "cross-entropy"
    classifier: Literal["linear"] = "linear"
    held_out: Fraction = 0.1
    """The images held out per class, as a fraction of the exemplars per old class. At most half are."""
    temperature: Positive = 2.0

    corrections: nn.Sequential

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index:
            self.corrections.append(BiasCorrectionLayer(task.old_classes, task.classes).to(task.device))
        else:
            self.corrections = nn.Sequential()

    def compute_teacher_logits(self, images: Tensor) -> Tensor:
        return self.corrections[:-1](super().compute_teacher_logits(images))

    def loss(self, batch: Batch) -> Tensor:
        # Earlier corrections stay applied, or distilling from a corrected teacher would apply them twice.
        logits = self.corrections[:-1](self.network(batch.images))
        loss = F.cross_entropy(self.adjust_logits(logits, batch), batch.labels)
        if old_fraction := self.task.old_classes / self.task.classes:
            loss = (1 - old_fraction) * loss + old_fraction * self.compute_distillation_loss(
                logits, batch.images
            )
        return loss

    def train(self, task: Task) -> None:
        if not task.index:
            return super().train(task)
        images, labels = self.memory.concatenate(task.images, task.labels)
        count_per_class = max(int(self.held_out * len(self.memory) / task.old_classes), 1)
        split = split_by_count(images, labels, task.classes, count_per_class)
        task.fit(self.network, self.loss, images, labels, rows=split.train_indices)
        self.fit_correction(task, images[split.holdout_indices], labels[split.holdout_indices])

    def fit_correction(self, task: Task, images: Tensor, labels: Tensor) -> None:
        """Fit the newest correction to the held-out uint8 `images` and their `labels`, and freeze it."""
        logits = self.corrections[:-1](task.infer(task.frozen_copy(self.network), images))
        correction = self.corrections[-1]

        def compute_loss(batch: Batch) -> Tensor:
            return F.cross_entropy(correction(logits[batch.indices]), batch.labels)

        phase = replace(task.phase, weight_decay=0)
        task.fit(correction, compute_loss, images, labels, phase=phase)
        correction.requires_grad_(False)

    def predict(self, images: Tensor) -> Tensor:
        return self.corrections(self.network(images))
