import copy
from dataclasses import replace
from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.losses import compute_distillation_loss
from cilbench.training.options import Positive
from cilbench.training.task import Task

COMPRESSION_LENGTH_FACTOR = 130 / 170
BOOSTING_BETA, COMPRESSION_BETA = 0.96, 0.97
Beta = Annotated[float, Field(ge=0, lt=1)]


class FOSTER(Replay):
    """FOSTER (Wang et al., 2022): boost with a second backbone, then compress both into one.

    Only the compressed network is kept, so it is the one that is billed, used for herding and scored.
    """

    name = "foster"
    version = 1
    first_task = "cross-entropy"
    boosting_beta: Beta | None = None
    """The beta of the class weights in the boosting loss. 0 gives equal weights."""
    compression_beta: Beta | None = None
    """The beta of the class weights in the compression loss."""
    temperature: Positive = 2.0

    def before_task(self, task: Task) -> None:
        if task.index:
            task.scratch.old_head = task.frozen_copy(self.network.head)
            boosted = task.scratch.boosted = copy.deepcopy(self.network)
            boosted.grow(task.classes, add_branch=True)
            enhancement_head = IncrementalClassifier(boosted.branch_feature_dim, task.classes)
            task.scratch.enhancement_head = enhancement_head.to(task.device)
        super().before_task(task)

    def train(self, task: Task) -> None:
        if not task.index:
            return super().train(task)
        scratch = task.scratch
        images, labels = self.memory.concatenate(task.images, task.labels)
        scratch.image_count = len(labels)
        task.fit(
            scratch.boosted, self.compute_boosting_loss, images, labels, extras=[scratch.enhancement_head]
        )
        scratch.teacher = task.frozen_copy(scratch.boosted)
        phase = replace(task.phase.scaled(COMPRESSION_LENGTH_FACTOR), weight_decay=0)
        task.fit(self.network, self.loss, images, labels, phase=phase)

    def get_class_weights(self, batch: Batch, beta: float | None, published_beta: float) -> Tensor:
        """Return the weights, (classes,), from each class's draws per epoch in the phase of `batch`.

        If `beta` is None, it is `published_beta`, or 0 if `logit_adjustment` already balances the classes.
        """
        if beta is None:
            beta = 0 if self.logit_adjustment else published_beta
        class_counts = (batch.log_prior.exp() * self.task.scratch.image_count).round()
        return compute_class_weights(class_counts, beta)

    def compute_boosting_loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss of the two-branch network on `batch`."""
        scratch = self.task.scratch
        boosted: ExpandableNetwork = scratch.boosted
        features = boosted.features(batch.images)
        old_features, new_features = features.chunk(2, dim=1)
        logits = boosted.head(features)
        class_weights = self.get_class_weights(batch, self.boosting_beta, BOOSTING_BETA)
        return (
            F.cross_entropy(self.adjust_logits(logits, batch) / class_weights, batch.labels)
            + F.cross_entropy(scratch.enhancement_head(new_features), batch.labels)
            + compute_distillation_loss(logits, scratch.old_head(old_features), self.temperature)
        )

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.index:
            return super().loss(batch)
        # This offset multiplies the teacher's softened probabilities by the class weights.
        offset = (
            self.temperature * self.get_class_weights(batch, self.compression_beta, COMPRESSION_BETA).log()
        )
        logits = self.network(batch.images)
        teacher_logits = self.task.scratch.teacher(batch.images) + offset
        return compute_distillation_loss(logits, teacher_logits, self.temperature)


def compute_class_weights(class_counts: Tensor, beta: float) -> Tensor:
    """Return the inverse effective image count of each class (Cui et al., 2019), scaled to a mean of 1.

    `class_counts` has shape (classes,), and `beta` is from 0 (equal weights) to below 1.
    """
    weights = (1 - beta) / (1 - beta ** class_counts.clamp(min=1))
    return weights / weights.mean()
