"""Deciding whether one more deep block fits in spare bytes, and whether it gains accuracy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.budgets import image_codec
from cilbench.budgets.ledger import LABEL_BYTES, sum_bytes
from cilbench.budgets.meter import measure
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.strategies.splits import DataSplit
from cilbench.training.task import Task


class CandidateBlock(nn.Module):
    """A new deep block for `network`, with its own columns of the head, which start at zero."""

    def __init__(self, task: Task, network: ExpandableNetwork) -> None:
        super().__init__()
        self.block = nn.Sequential(*task.make_backbone().blocks[len(network.shared) :])
        self.head = IncrementalClassifier(network.branch_feature_dim, task.classes)
        nn.init.zeros_(self.head.weight)
        self.to(task.device)

    def forward(self, network: ExpandableNetwork, images: Tensor) -> Tensor:
        """Return the logits of `network` without and with the block, (N, 2, classes), for N `images`."""
        feature_maps = network.shared(images)
        logits = network.head(network.compute_branch_features(images, feature_maps))
        return torch.stack([logits, logits + self.head(self.block(feature_maps))], dim=1)

    def merge_into(self, network: ExpandableNetwork) -> None:
        """Add the block to `network` as a branch. Unlike in MEMO, the older blocks stay trainable."""
        network.branches.append(self.block.train())
        network.head.weight = nn.Parameter(torch.cat([network.head.weight, self.head.weight], dim=1).detach())
        network.head.bias.data += self.head.bias.data


def has_spare_bytes(task: Task, network: ExpandableNetwork) -> bool:
    """Return whether the budget holds `network`, one more block and every training image of the stream.

    A block that displaces exemplars gains less accuracy than they do.
    """
    if task.budget is None:
        return False
    encodings = task.context.encodings
    snapshot = measure({"modules": (network, CandidateBlock(task, network))}, weight_type=encodings.weights)
    exemplar_bytes = image_codec.estimate_bytes_per_image(task.images, encodings) + LABEL_BYTES
    return sum_bytes(snapshot.ledger) + exemplar_bytes * task.context.scenario.image_count <= task.budget


def decide_growth(
    task: Task, network: ExpandableNetwork, candidate: CandidateBlock, split: DataSplit
) -> dict[str, Any]:
    """Score `candidate` on the held-out images of `split`, and return the entries for `task.decisions`.

    `grew` is the decision. `gain` and its standard error `gain_error` are in points of class-balanced
    accuracy, and `held_out` counts images.
    """
    frozen_network, frozen_candidate = task.frozen_copy(network), task.frozen_copy(candidate)
    images, labels = split.images[split.holdout_indices], split.labels[split.holdout_indices]
    logits = task.infer(lambda inputs: frozen_candidate(frozen_network, inputs), images)
    without_block, with_block = 100.0 * (logits.argmax(2) == labels[:, None]).T
    weights = F.normalize(1 / labels.bincount()[labels], p=1, dim=0)
    gain = float(weights @ (with_block - without_block))
    gain_error = float((weights * (with_block - without_block - gain)).norm())
    return {"grew": gain > gain_error, "gain": gain, "gain_error": gain_error, "held_out": len(labels)}
