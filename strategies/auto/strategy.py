from collections.abc import Sequence
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilbench.budgets.encodings import Encodings
from cilbench.memory.selection import select_first_per_class
from cilbench.networks.network import ExpandableNetwork
from cilbench.strategies.auto.choices import select_storage
from cilbench.strategies.auto.growth import CandidateBlock, decide_growth, has_spare_bytes
from cilbench.strategies.distillation import Distillation
from cilbench.strategies.splits import DataSplit, split_by_rank
from cilbench.training.batch import Batch
from cilbench.training.options import Positive, Weight
from cilbench.training.strategy import Rehearsal
from cilbench.training.task import Task

HOLDOUT_INTERVAL = 20
CANDIDATE_LENGTH_FACTOR, CANDIDATE_LR_FACTOR = 0.1, 0.3


class Auto(Distillation, Rehearsal):
    """Replay with distillation that chooses its backbone and encodings, and adds deep blocks that help."""

    name = "auto"
    version = 4
    classifier: Literal["linear"] = "linear"
    logit_adjustment: bool = True
    smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """The label smoothing of the cross-entropy."""
    strength: Weight = 3.0
    """The weight of the distillation loss."""
    temperature: Positive = 2.0
    grows: bool = True
    """Whether a candidate block is tried after each task, while one fits beside the whole stream."""

    @classmethod
    def choose_storage(
        cls, budget: int, shape: tuple[int, int, int], images: int, classes: int
    ) -> tuple[str, Encodings]:
        return select_storage(budget, shape, images, classes)

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            network = ExpandableNetwork(task.make_backbone(), task.classes, share_shallow=True)
            self.network, self.tries_growth = network.to(task.device), self.grows
        else:
            super().before_task(task)
        # It never turns true again, since the held-out images have been trained on by then.
        self.tries_growth = self.tries_growth and has_spare_bytes(task, self.network)
        task.scratch.seed = int(torch.randint(2**31, ()))

    def _get_shuffled_indices(self, task: Task) -> Tensor:
        """The order is the same at every call within a task."""
        generator = torch.Generator().manual_seed(task.scratch.seed)
        return torch.randperm(len(task.labels), generator=generator).to(task.device)

    def select_exemplars(self, task: Task, quotas: Sequence[int]) -> Tensor:
        """Select without herding, so that an image keeps its rank in its class, and so its split."""
        order = self._get_shuffled_indices(task)
        return order[select_first_per_class(task.labels[order] - task.old_classes, quotas)]

    def _compute_cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(
            self.adjust_logits(logits, batch), batch.labels, label_smoothing=self.smoothing
        )

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        loss = self._compute_cross_entropy(logits, batch)
        if self.task.index and self.strength:
            loss = loss + self.strength * self.compute_distillation_loss(logits, batch.images)
        return loss

    def train(self, task: Task) -> None:
        order = self._get_shuffled_indices(task)
        images, labels = self.memory.concatenate(task.images[order], task.labels[order])
        split = split_by_rank(images, labels, HOLDOUT_INTERVAL if self.tries_growth else None)
        task.fit(self.network, self.loss, images, labels, rows=split.train_indices)
        task.decisions["grew"] = False
        if len(split.holdout_indices):
            candidate = self.train_candidate(task, split)
            task.decisions |= decide_growth(task, self.network, candidate, split)
            if task.decisions["grew"]:
                candidate.merge_into(self.network)

    def train_candidate(self, task: Task, split: DataSplit) -> CandidateBlock:
        """Return a new block, trained briefly on the training part of `split` beside the frozen network."""
        candidate, network = CandidateBlock(task, self.network), task.frozen_copy(self.network)

        def compute_loss(batch: Batch) -> Tensor:
            return self._compute_cross_entropy(candidate(network, batch.images)[:, 1], batch)

        phase = task.phase.scaled(CANDIDATE_LENGTH_FACTOR, CANDIDATE_LR_FACTOR)
        task.fit(candidate, compute_loss, split.images, split.labels, phase=phase, rows=split.train_indices)
        return candidate
