"""The modules that early exits add to a strategy's stored state."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.errors import InputError
from cilbench.networks.units import ConvNormAct, GlobalPool

POOLED_SIDE = 4


def get_tapped_blocks(network: Any) -> Any:
    """Return the blocks of `network` that exits follow: the shared ones, or else the newest branch."""
    if not (hasattr(network, "shared") and hasattr(network, "branches")):
        raise InputError(
            f"the option exits expects a network with `shared` and `branches`; found {type(network).__name__}"
        )
    return network.shared if len(network.shared) else network.branches[-1]


def select_taps(network: Any, exit_blocks: Sequence[int] | None) -> list[int]:
    """Return the number of blocks before each exit: `exit_blocks` in order, or the default for `network`."""
    blocks = get_tapped_blocks(network)
    depth = sum(not isinstance(block, GlobalPool) for block in blocks)
    default = {-(-depth // 2), depth} if blocks is network.shared else {depth // 3, 2 * depth // 3} - {0}
    taps = sorted(default if exit_blocks is None else set(exit_blocks))
    if not taps:
        raise InputError(f"the backbone has {depth} block; the option exits expects 2 or more")
    if taps[-1] > depth:
        raise InputError(f"exit_blocks has {taps[-1]}; expected blocks from 1 to {depth}")
    return taps


class Branch(nn.Module):
    """Maps feature maps of `shape` (channels, height, width) to an exit's state of `width` features.

    It pools them to about 4x4 positions, applies one convolution, and averages over the positions.
    """

    def __init__(self, shape: Sequence[int], width: int, kernel_size: int) -> None:
        super().__init__()
        self.channels, self.window = shape[0], max(min(shape[1:]) // POOLED_SIDE, 1)
        self.unit = ConvNormAct(self.channels, width, kernel_size).to(memory_format=torch.channels_last)
        self.pool = GlobalPool()

    def forward(self, feature_maps: Tensor) -> Tensor:
        pooled = F.avg_pool2d(feature_maps, self.window) if self.window > 1 else feature_maps
        return self.pool(self.unit(pooled))


class RecencyBiasCorrection(nn.Module):
    """An offset for old classes' logits at each exit, linear in the class's age (Szatkowski et al., 2024)."""

    ages: Tensor
    """The number of tasks since each class arrived, (classes,)."""

    def __init__(self, exit_count: int) -> None:
        super().__init__()
        self.terms = nn.Parameter(torch.zeros(exit_count, 2))
        self.register_buffer("ages", torch.zeros(0, dtype=torch.int16))

    def grow(self, class_count: int) -> None:
        """Start a task that raises the classes to `class_count`, and reset the offsets to 0."""
        self.ages = F.pad(self.ages + 1, (0, class_count - len(self.ages)))
        self.terms.data.zero_()

    def forward(self) -> Tensor:
        """Return the offsets, (exits, classes)."""
        relative_ages = self.ages / self.ages.max().clamp(min=1)
        return self.terms[:, :1] * relative_ages + self.terms[:, 1:] * (self.ages > 0)


class SideExits(nn.Module):
    """The exits after the blocks numbered `taps` from 1, whose states have `width` features."""

    threshold: Tensor
    """The fitted entropy below which an image exits."""

    def __init__(self, taps: list[int], width: int, classifier: nn.Module) -> None:
        super().__init__()
        self.taps, self.width = taps, width
        self.classifier: Any = classifier
        self.branches: Any = nn.ModuleList(nn.Identity() for _ in taps)
        self.recency = RecencyBiasCorrection(len(taps))
        self.register_buffer("threshold", torch.zeros(()))

    def update_branches(self, shapes: Sequence[Sequence[int]], kernel_size: int) -> None:
        """Make a new branch for each tap whose channels differ from `shapes`, as they do after pruning."""
        for index, shape in enumerate(shapes):
            if getattr(self.branches[index], "channels", None) != shape[0]:
                self.branches[index] = Branch(shape, self.width, kernel_size)


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the softmax over the last dimension of `logits`, normalized to 0 to 1."""
    return torch.special.entr(logits.float().softmax(-1)).sum(-1) / math.log(max(logits.shape[-1], 2))
