"""Exit classifiers. Each maps the states of the exits so far, each (N, width), to logits, (N, classes)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.heads import IncrementalClassifier
from cilbench.strategies.exits.fusions import FusionName, make_fusion


class PlainClassifier(nn.Module):
    """BranchyNet (Teerapittayanon et al., 2016): each of `exit_count` exits has a head on its own state."""

    def __init__(self, exit_count: int, width: int) -> None:
        super().__init__()
        self.heads: Any = nn.ModuleList(IncrementalClassifier(width, 0) for _ in range(exit_count))

    def grow(self, feature_size: int, class_count: int) -> None:
        """Widen the heads to `class_count` classes. The host's `feature_size` has no effect here."""
        self.heads = nn.ModuleList(
            head.make_expanded(head.weight.shape[1], class_count) for head in self.heads
        )

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        return self.heads[len(states) - 1](states[-1])


class ImitatingExit(nn.Module):
    """Predicts `imitated_count` deeper states, and gates between them and the `real_count` computed ones."""

    def __init__(self, real_count: int, imitated_count: int, width: int, fusion: FusionName) -> None:
        super().__init__()
        self.imitators = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(imitated_count)
        )
        self.fuse_real = make_fusion(fusion, real_count, width)
        self.fuse_imitated = make_fusion(fusion, imitated_count, width)
        self.gate = nn.Sequential(nn.Linear(2 * width, width), nn.Sigmoid())

    def predict_deeper_states(self, state: Tensor) -> Tensor:
        """Return the imitated states, (N, imitated_count, width), from this exit's `state`, (N, width)."""
        return torch.stack([imitator(state) for imitator in self.imitators], dim=1)

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        real = self.fuse_real(torch.stack(list(states), dim=1))
        imitated = self.fuse_imitated(self.predict_deeper_states(states[-1]))
        gate = self.gate(torch.cat([real, imitated], dim=1))
        return gate * real + (1 - gate) * imitated


class ImitatingClassifier(nn.Module):
    """DeeCap (Fei et al., 2022) for classification. The deepest state projects the host's features."""

    def __init__(self, exit_count: int, width: int, fusion: FusionName) -> None:
        super().__init__()
        self.exits: Any = nn.ModuleList(
            ImitatingExit(index + 1, exit_count - index, width, fusion) for index in range(exit_count)
        )
        self.head, self.deepest = IncrementalClassifier(width, 0), IncrementalClassifier(1, width)

    def grow(self, feature_size: int, class_count: int) -> None:
        """Widen the head to `class_count` classes, and the projection to the host's `feature_size`."""
        width = self.head.weight.shape[1]
        self.head = self.head.make_expanded(width, class_count)
        self.deepest = self.deepest.make_expanded(feature_size, width)

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        return self.head(self.exits[len(states) - 1](states))

    def compute_imitation_loss(self, states: Sequence[Tensor]) -> Tensor:
        """Return 1 minus the mean cosine of imitated and real `states`, which end with the deepest."""
        # Without detaching, the targets would drift towards the predictions.
        targets = torch.stack(list(states), dim=1).detach()
        cosines = [
            F.cosine_similarity(exit.predict_deeper_states(states[index]), targets[:, index + 1 :], dim=2)
            for index, exit in enumerate(self.exits)
        ]
        return 1 - torch.cat(cosines, dim=1).mean()
