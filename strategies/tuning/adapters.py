"""Adapters (Chen et al., 2022): a small bottleneck beside the MLP of each block of a frozen transformer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.heads import compute_nearest_mean_scores
from cilbench.networks.transformer import get_transformer
from cilbench.strategies.finetune import compute_task_cross_entropy
from cilbench.strategies.tuning.transformer import run_blocks
from cilbench.training.batch import Batch
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

PUBLISHED_RANK = 64
OUTPUT_SCALE = 0.1
DROPOUT = 0.1


class BottleneckAdapter(nn.Module):
    """Maps tokens, (N, tokens, width), through `rank` units to an update of that shape, at first zero."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return OUTPUT_SCALE * self.up(F.dropout(self.down(tokens).relu(), DROPOUT, self.training))


class AdaptedBackbone(nn.Module):
    """Maps normalized images to fp32 features, (N, feature_size), by `backbone` with `adapters` of `rank`.

    `backbone` is shared and stays unchanged. Raises `InputError` unless it is a vision transformer.
    """

    def __init__(self, backbone: FrozenBackbone, rank: int) -> None:
        super().__init__()
        transformer = get_transformer(backbone.blocks)
        self.backbone, self.rank, self.feature_size = backbone, rank, backbone.feature_size
        self.adapters = nn.ModuleList(BottleneckAdapter(transformer.width, rank) for _ in transformer.blocks)

    def forward(self, images: Tensor) -> Tensor:
        transformer = get_transformer(self.backbone.blocks)
        tokens = run_blocks(transformer, transformer.embed(images), adapters=list(self.adapters))
        return transformer.pool(tokens).float()


class ScaledCosineClassifier(nn.Module):
    """Maps (N, feature_size) to its cosines with `class_count` vectors, times a learned scale."""

    def __init__(self, feature_size: int, class_count: int) -> None:
        super().__init__()
        bound = feature_size**-0.5
        self.weight = nn.Parameter(torch.empty(class_count, feature_size).uniform_(-bound, bound))
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * compute_nearest_mean_scores(features, F.normalize(self.weight))


def train_adapters(strategy: Strategy, task: Task, adapted: AdaptedBackbone) -> None:
    """Train the adapters of `adapted` on the classes of `task`, and freeze them.

    The loss is the cross-entropy of a cosine classifier, which is then discarded, with the logit adjustment
    of `strategy`.
    """
    head = ScaledCosineClassifier(adapted.feature_size, task.classes).to(task.device)

    def compute_loss(batch: Batch) -> Tensor:
        logits = strategy.adjust_logits(head(adapted(batch.images)), batch)
        return compute_task_cross_entropy(
            logits[:, : task.old_classes], logits[:, task.old_classes :], batch.labels
        )

    task.fit(adapted, compute_loss, task.images, task.labels, extras=[head])
    adapted.requires_grad_(False).eval()
