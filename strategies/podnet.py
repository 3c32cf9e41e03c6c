import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.memory.selection import select_first_per_class
from cilbench.networks.heads import IncrementalClassifier, compute_nearest_mean_scores
from cilbench.networks.pruning import find_conv_layers
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.options import Count, Weight
from cilbench.training.task import Task

# 20 epochs at a learning rate of 0.005, after 160 at 0.1.
BALANCED_LENGTH_FACTOR, BALANCED_LR_FACTOR = 1 / 8, 0.05
DEFAULT_MARGIN = 0.6
SHORT_SCHEDULE_SHARPNESS = 18


class ProxyHead(IncrementalClassifier):
    """A cosine classifier with `proxies` weight rows per class, whose cosines are merged by their softmax.

    `sharpness` multiplies the cosines in that softmax, and is the initial value of the learned logit scale.
    """

    def __init__(self, feature_size: int, class_count: int, proxies: int, sharpness: float) -> None:
        super().__init__(feature_size, class_count * proxies)
        self.register_parameter("bias", None)
        self.proxies, self.sharpness, self.frozen_rows = proxies, sharpness, 0
        self.scale = nn.Parameter(torch.tensor(float(sharpness)))

    def forward(self, features: Tensor) -> Tensor:
        cosines = compute_nearest_mean_scores(features, F.normalize(self.weight))
        cosines = cosines.unflatten(1, (-1, self.proxies))
        return self.scale * ((self.sharpness * cosines).softmax(2) * cosines).sum(2)

    @torch.no_grad()
    def make_expanded(self, feature_size: int, class_count: int) -> "ProxyHead":
        """Return a head for `class_count` classes whose first `frozen_rows` are this one's proxies."""
        head = ProxyHead(feature_size, class_count, self.proxies, self.sharpness).to(self.weight.device)
        head.weight[: len(self.weight)] = self.weight
        head.scale, head.frozen_rows = self.scale, len(self.weight)
        return head


class _RestoreFrozenProxies(TrainerCallback):
    """Undoes each step on the frozen rows of `head`. A zero gradient would not stop weight decay."""

    def __init__(self, head: ProxyHead) -> None:
        self.rows = head.weight.data[: head.frozen_rows]
        self.values = self.rows.clone()

    def on_step_end(self) -> None:
        self.rows.copy_(self.values)


class PODNet(Replay):
    """PODNet (Douillard et al., 2020): pooled feature maps are distilled, under a head of cosine proxies.

    Under the `paper` recipe it follows the code of Zhou et al. (2023): the logit scale starts at 1, the loss
    is a cross-entropy, and the backbone has no final ReLU. A short schedule cannot raise the scale from 1, so
    other recipes start it higher, and use the paper's hinged NCA loss.
    """

    name = "podnet"
    version = 2
    proxies: Count = 10
    """The number of proxies per class."""
    margin: Weight | None = None
    """The margin of the hinged NCA loss, in logits. The default is 0.6, or cross-entropy under `paper`."""
    spatial: Weight = 5.0
    """The weight of the distillation loss on pooled feature maps."""
    flat: Weight = 1.0
    """The weight of the distillation loss on the final features."""

    def before_task(self, task: Task) -> None:
        if task.index:
            task.scratch.old_blocks = task.frozen_copy(self.network.branches[0])
        super().before_task(task)
        network: Any = self.network
        if task.index:
            task.trainer.callbacks.append(_RestoreFrozenProxies(network.head))
            return
        is_paper = task.recipe.name == "paper"
        sharpness = 1 if is_paper else SHORT_SCHEDULE_SHARPNESS
        network.head = ProxyHead(network.feature_size, task.classes, self.proxies, sharpness).to(task.device)
        if is_paper and (relu_layers := [layer for layer in find_conv_layers(network) if layer.relu]):
            relu_layers[-1].relu = False

    def compute_classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss of `logits`, (N, classes), for `labels`, (N,)."""
        if self.margin is None and self.task.recipe.name == "paper":
            return F.cross_entropy(logits, labels)
        return compute_nca_loss(logits, labels, DEFAULT_MARGIN if self.margin is None else self.margin)

    def loss(self, batch: Batch) -> Tensor:
        task = self.task
        stages, features = compute_stage_outputs(self.network.branches[0], batch.images)
        logits = self.adjust_logits(self.network.head(features), batch)
        loss = self.compute_classification_loss(logits, batch.labels)
        if task.index:
            old_stages, old_features = compute_stage_outputs(task.scratch.old_blocks, batch.images)
            flat_loss = 1 - F.cosine_similarity(features, old_features).mean()
            spatial_loss = compute_pooled_distance(stages, old_stages)
            weight = math.sqrt(task.classes / (task.classes - task.old_classes))
            loss = loss + weight * (self.spatial * spatial_loss + self.flat * flat_loss)
        return loss

    def train(self, task: Task) -> None:
        super().train(task)
        if task.index:
            self.fine_tune_balanced(task)

    def fine_tune_balanced(self, task: Task) -> None:
        """Train on a class-balanced set that is no larger than the replay buffer."""
        quota = max(len(self.memory) // task.classes, 1)
        new_indices = self.select_exemplars(task, [quota] * (task.classes - task.old_classes))
        images, labels = self.memory.concatenate(task.images[new_indices], task.labels[new_indices])
        phase = task.phase.scaled(BALANCED_LENGTH_FACTOR, BALANCED_LR_FACTOR)
        indices = select_first_per_class(labels, [quota] * task.classes)
        task.fit(self.network, self.loss, images, labels, phase=phase, rows=indices)


def compute_nca_loss(logits: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the mean hinge of the other classes' log-sum-exp against the true logit minus `margin`.

    `logits` has shape (N, classes), and `labels` (N,).
    """
    true_logits = logits.gather(1, labels[:, None])[:, 0] - margin
    other_logits = logits.scatter(1, labels[:, None], torch.finfo(logits.dtype).min).logsumexp(1)
    return (other_logits - true_logits).relu().mean()


def compute_stage_outputs(blocks: nn.Module, images: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the last feature maps of each resolution in `blocks` for `images`, and the final features."""
    stages, outputs = {}, images
    for block in blocks.children():
        if (outputs := block(outputs)).ndim == 4:
            stages[outputs.shape[2:]] = outputs
    return list(stages.values()), outputs


def compute_pooled_distance(stages: Sequence[Tensor], old_stages: Sequence[Tensor]) -> Tensor:
    """Return the POD-spatial loss between two lists of feature maps, each (N, channels, height, width)."""

    def pool_squares(feature_maps: Tensor) -> Tensor:
        squares = feature_maps.permute(0, 2, 3, 1).square()
        return F.normalize(torch.cat([squares.sum(1), squares.sum(2)], dim=1).flatten(1).float())

    pairs = zip(stages, old_stages, strict=True)
    return torch.stack(
        [(pool_squares(new) - pool_squares(old)).norm(dim=1).mean() for new, old in pairs]
    ).mean()
