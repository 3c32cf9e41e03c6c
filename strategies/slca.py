from dataclasses import replace
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilbench.errors import InputError
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.networks.transformer import get_transformer
from cilbench.strategies.features.class_statistics import pad_classes
from cilbench.strategies.features.correlations import (
    ClassCorrelations,
    choose_correlation_rank,
    convert_to_correlation,
)
from cilbench.strategies.tuning.sizing import count_stored_bytes
from cilbench.strategies.tuning.task_local import TaskLocalStrategy
from cilbench.training.batch import Batch
from cilbench.training.optimizers import MOMENTUM
from cilbench.training.options import Count, Positive
from cilbench.training.recipes import Phase
from cilbench.training.task import Task

ALIGNMENT_PHASE = Phase(length=5, unit="epochs", lr_schedule="cosine", weight_decay=5e-4, learning_rate=0.01)
ALIGNMENT_BATCH_SIZE = 256
LOGIT_TEMPERATURE = 0.1
OLDEST_MEAN_SCALE = 0.9
VARIANCE_FLOOR = 1e-4
CHOLESKY_JITTER = 1e-5
"""Keeps a correlation matrix positive definite after its rounding to fp32."""


class ClassGaussians:
    """A normal distribution of `feature_size` features for each class, with correlations of `rank`."""

    def __init__(self, feature_size: int, rank: int, device: torch.device) -> None:
        self.means = torch.zeros(0, feature_size, device=device)
        self.deviations = torch.zeros(0, feature_size, device=device)
        self.correlations = ClassCorrelations(feature_size, rank, device)

    def grow(self, class_count: int) -> None:
        """Reserve the storage of `class_count` classes."""
        self.means = pad_classes(self.means, class_count)
        self.deviations = pad_classes(self.deviations, class_count)
        self.correlations.grow(class_count)

    def fit_class(self, label: int, features: Tensor) -> None:
        """Estimate the distribution of the class `label` from its `features`, (N, feature_size)."""
        covariance = features.double().T.cov(correction=int(len(features) > 1))
        covariance.diagonal().add_(VARIANCE_FLOOR)
        self.means[label], self.deviations[label] = features.mean(0), covariance.diagonal().sqrt()
        self.correlations.set_matrix(label, convert_to_correlation(covariance))

    def sample_offsets(self, label: int, count: int) -> Tensor:
        """Return `count` draws, (count, feature_size), from the class `label`, minus its mean."""
        correlation = self.correlations.get_matrix(label)
        correlation.diagonal().add_(CHOLESKY_JITTER)
        factor = torch.linalg.cholesky(correlation).float()
        return torch.randn(count, len(factor), device=factor.device) @ factor.T * self.deviations[label]


def normalize_logits(logits: Tensor, class_tasks: Tensor, task_count: int) -> Tensor:
    """Divide `logits`, (N, classes), by the mean norm of each task's columns, times the temperature.

    `class_tasks`, (classes,), has the index of each class's task, which is below `task_count`.
    """
    is_member = class_tasks == torch.arange(task_count, device=logits.device)[:, None]
    mean_norms = (logits[:, None] * is_member).norm(dim=2).mean(1, keepdim=True)
    return logits / (LOGIT_TEMPERATURE * (mean_norms + 1e-7))


class SLCA(TaskLocalStrategy):
    """SLCA (Zhang et al., 2023): slow fine-tuning, then a head that is aligned on each class's Gaussian.

    Training resumes from the head before alignment, so both heads are billed, with the whole transformer.
    """

    name = "slca"
    version = 1
    rank: Annotated[int, Field(ge=0)] | None = None
    """The rank of each class's correlations. By default it fills the budget, up to the full matrix."""
    backbone_lr_factor: Positive = 0.01
    """The transformer's learning rate as a multiple of the head's."""
    alignment_samples: Count = 256
    """The number of features that each epoch of alignment draws for a class."""

    unaligned_head: dict[str, Tensor]
    class_tasks: Tensor
    """The index of each class's task."""

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            backbone = task.make_backbone()
            final_norm = get_transformer(backbone.blocks).norm
            if isinstance(final_norm, nn.LayerNorm):  # A model that normalizes after pooling has none.
                final_norm.reset_parameters()
            self.network = ExpandableNetwork(backbone, task.classes).to(task.device)
            self.class_tasks = torch.zeros(0, dtype=torch.int16, device=task.device)
            task.decisions["rank"] = rank = self.choose_rank(task)
            self.gaussians = ClassGaussians(backbone.feature_size, rank, task.device)
        else:
            self.network.head.load_state_dict(self.unaligned_head)
            self.network.grow(task.classes)
        self.class_tasks = F.pad(self.class_tasks, (0, task.classes - task.old_classes), value=task.index)
        self.gaussians.grow(task.classes)

    def choose_rank(self, task: Task) -> int:
        """Return `rank`, or else the largest that fits in the budget of `task` once all classes are seen."""
        width = self.network.feature_size
        if self.rank is not None and self.rank > width:
            raise InputError(f"rank is {self.rank}; expected at most the number of features, {width}")
        if self.rank is not None or task.budget is None:
            return width if self.rank is None else self.rank
        # `task.free_bytes` may leave out the transformer, which is still unchanged.
        backbone_bytes = count_stored_bytes(self.network.branches.state_dict(keep_vars=True).values(), task)
        with torch.random.fork_rng([]):
            head_row = IncrementalClassifier(width, 1)
        mean_and_deviations, class_task = torch.empty(2, width), self.class_tasks.new_empty(1)
        class_tensors = [
            *head_row.parameters(),
            *head_row.state_dict().values(),
            mean_and_deviations,
            class_task,
        ]
        bytes_per_class = (task.budget - backbone_bytes) // task.total_classes
        return choose_correlation_rank(width, bytes_per_class - count_stored_bytes(class_tensors, task))

    def configure_optimizer(self, parameters: list[nn.Parameter], phase: Phase) -> torch.optim.Optimizer:
        head_parameters = set(self.network.head.parameters())
        fast = [parameter for parameter in parameters if parameter in head_parameters]
        slow = [parameter for parameter in parameters if parameter not in head_parameters]
        optimizer: torch.optim.Optimizer
        if phase.optimizer in ("sgd", "muon"):  # The recipes' own SGD takes no further groups.
            optimizer = torch.optim.SGD(
                fast, phase.learning_rate, momentum=MOMENTUM, weight_decay=phase.weight_decay, fused=True
            )
        else:
            optimizer = super().configure_optimizer(fast, phase)
        if slow:
            optimizer.add_param_group({"params": slow, "lr": self.backbone_lr_factor * phase.learning_rate})
        return optimizer

    def after_task(self, task: Task) -> None:
        self.unaligned_head = {
            name: values.clone() for name, values in self.network.head.state_dict().items()
        }
        if task.context.is_dry_run:
            return
        features = task.infer(self.network.features, task.images).float()
        for label in range(task.old_classes, task.classes):
            self.gaussians.fit_class(label, features[task.labels == label])
        if task.index:
            self.align_head(task)

    def sample_features(self, task: Task) -> Tensor:
        """Return `alignment_samples` features of each class, in order. Older tasks' means are scaled down."""
        recency = (self.class_tasks + 1) / (task.index + 1)
        means = self.gaussians.means * (OLDEST_MEAN_SCALE + (1 - OLDEST_MEAN_SCALE) * recency)[:, None]
        return torch.cat(
            [
                mean + self.gaussians.sample_offsets(label, self.alignment_samples)
                for label, mean in enumerate(means)
            ]
        )

    def align_head(self, task: Task) -> None:
        """Train the head on all classes of `task` and before, with new features in each epoch."""
        head = self.network.head
        labels = torch.arange(task.classes, device=task.device).repeat_interleave(self.alignment_samples)

        def compute_loss(batch: Batch) -> Tensor:
            logits = normalize_logits(head(batch.images), self.class_tasks, task.index + 1)
            return F.cross_entropy(logits, batch.labels)

        # The batches are the recipe's, so the published learning rate is scaled to their size.
        epoch = replace(ALIGNMENT_PHASE, length=1).scaled(rate=task.recipe.batch_size / ALIGNMENT_BATCH_SIZE)
        for factor in ALIGNMENT_PHASE.compute_lr_factors(ALIGNMENT_PHASE.length, steps_per_epoch=1):
            task.fit(head, compute_loss, self.sample_features(task), labels, phase=epoch.scaled(rate=factor))
