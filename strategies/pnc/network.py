"""A frozen target network with clones inserted into it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork, set_frozen_to_eval
from cilbench.networks.pruning import ChannelDependencyGraph, apply_channel_masks


def get_blocks(network: ExpandableNetwork) -> nn.Sequential:
    """Return the shared blocks of `network` followed by those of its first branch, without copying them."""
    return nn.Sequential(*network.shared, *network.branches[0].children())


def count_stored_bytes(module: nn.Module) -> int:
    """Return the bytes of all parameters and buffers of `module`, with no encoding or deduplication."""
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """What the target and the clones so far compute for N images."""

    feature_maps: Sequence[Tensor]
    """The input of each of the target's blocks."""
    features: Tensor
    """The target's features followed by each clone's, (N, features)."""
    logits: Tensor


class Adapter(nn.Module):
    """Maps the target's feature maps to the channels and the `size` (height, width) that a module expects."""

    def __init__(self, in_channels: int, out_channels: int, size: Sequence[int]) -> None:
        super().__init__()
        self.conv, self.size = nn.Conv2d(in_channels, out_channels, 1), tuple(size)
        if in_channels == out_channels:
            # A source that was fine-tuned from the target has nearly the target's channels.
            nn.init.dirac_(self.conv.weight)
            nn.init.zeros_(self.conv.bias)  # type: ignore[arg-type]

    def forward(self, feature_maps: Tensor) -> Tensor:
        if feature_maps.shape[2:] != self.size:
            feature_maps = F.interpolate(feature_maps, self.size, mode="bilinear")
        return self.conv(feature_maps).relu()

    def prune(self, mask: Tensor) -> "Adapter":
        """Return a copy with only the output channels at which the boolean `mask` is true."""
        adapter = copy.deepcopy(self)
        adapter.conv.out_channels = int(mask.sum())
        for parameter in adapter.parameters():
            parameter.data = parameter.data[mask]
        return adapter


class Clone(nn.Module):
    """A module cut from a source, with its adapter and its part of the head.

    Args:
        position: The index of the target's block whose input the adapter reads.
        head: Maps features to the logits of the cloned classes. It reads the target's, then those of any
            earlier clones that it is connected to, and last the module's.
        old_class_weight: Maps the module's features to an offset for earlier logits, (old classes, features).
    """

    masks: Tensor
    """One bit for each of the source's channels, packed into uint8."""
    search: Tensor
    """Each position that was tried, with its held-out loss, (positions, 2)."""

    def __init__(
        self,
        *,
        position: int,
        adapter: nn.Module,
        module: nn.Module,
        head: IncrementalClassifier,
        old_class_weight: Tensor,
    ) -> None:
        super().__init__()
        self.position, self.adapter, self.module = position, adapter, module
        self.head, self.older = head, nn.Parameter(old_class_weight)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return self.module(self.adapter(feature_maps))

    @property
    def feature_size(self) -> int:
        """The number of the module's features."""
        return self.older.shape[1]

    @property
    def earlier_feature_size(self) -> int:
        """The number of features of the target and earlier clones that the head reads."""
        return self.head.weight.shape[1] - self.feature_size

    def extend_outputs(self, earlier: Outputs) -> Outputs:
        """Return `earlier` with this clone's features and classes appended, and its logit offsets added."""
        features = self(earlier.feature_maps[self.position])
        with torch.autocast(features.device.type, enabled=False):
            old_logits = earlier.logits + F.linear(features, self.older)
        new_logits = self.head(torch.cat([earlier.features[:, : self.earlier_feature_size], features], dim=1))
        return Outputs(
            feature_maps=earlier.feature_maps,
            features=torch.cat([earlier.features, features], dim=1),
            logits=torch.cat([old_logits, new_logits], dim=1),
        )

    def record_search(self, masks: Sequence[Tensor], position_losses: Tensor) -> None:
        """Store the boolean `masks` of all channel groups and `position_losses` as buffers."""
        bits = np.packbits(torch.cat(list(masks)).cpu().numpy())
        self.register_buffer("masks", torch.from_numpy(bits).to(self.older.device))
        self.register_buffer("search", position_losses)


class MaskedSourceModule(nn.Module):
    """Computes what `graph.prune(masks, position)` does, by masking the source's full-size blocks."""

    kept: Tensor
    inputs: Tensor
    outputs: Tensor

    def __init__(self, graph: ChannelDependencyGraph, masks: Sequence[Tensor], position: int) -> None:
        super().__init__()
        self.blocks = graph.blocks[position:]
        layer_masks = graph.get_layer_masks(masks, position)
        self.sizes = [len(mask) for mask in layer_masks]
        self.width = graph.group_sizes[graph.block_inputs[position]]
        self.register_buffer("kept", torch.cat(layer_masks))
        for name, index in (("inputs", position), ("outputs", -1)):
            self.register_buffer(name, masks[graph.block_inputs[index]].nonzero()[:, 0].clone())

    def forward(self, feature_maps: Tensor) -> Tensor:
        zeros = feature_maps.new_zeros(len(feature_maps), self.width, *feature_maps.shape[2:])
        with apply_channel_masks(self.blocks, self.kept.split(self.sizes)):
            return self.blocks(zeros.index_copy(1, self.inputs, feature_maps))[:, self.outputs]


class ClonedNetwork(nn.Module):
    """A frozen copy of `target`, with clones in `branches`, whose modules read the target only.

    The classes are the target's, then each clone's.
    """

    def __init__(self, target: ExpandableNetwork) -> None:
        super().__init__()
        target = copy.deepcopy(target).requires_grad_(False).eval()
        self.shared, self.head = get_blocks(target), target.head
        self.branches: Any = nn.ModuleList()

    @property
    def class_count(self) -> int:
        """The number of classes of the target and all clones."""
        return sum(len(part.head.weight) for part in (self, *self.branches))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the input of each of the target's blocks for normalized `images`, and last its features."""
        feature_maps = [images]
        for block in self.shared:
            feature_maps.append(block(feature_maps[-1]))
        return feature_maps

    def compute_outputs(self, images: Tensor) -> Outputs:
        """Return the feature maps, features and logits of normalized `images`."""
        *feature_maps, features = self.compute_feature_maps(images)
        outputs = Outputs(feature_maps=feature_maps, features=features, logits=self.head(features))
        for clone in self.branches:
            outputs = clone.extend_outputs(outputs)
        return outputs

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_outputs(images).logits

    def features(self, images: Tensor) -> Tensor:
        """Return the target's and all clones' features of N normalized `images`, (N, features)."""
        feature_maps = self.compute_feature_maps(images)
        clone_features = [clone(feature_maps[clone.position]) for clone in self.branches]
        return torch.cat([feature_maps[-1], *clone_features], dim=1)

    def remove_clone(self, index: int) -> None:
        """Remove the clone at `index` and its classes. Removing the newest restores the network exactly.

        No later clone may be connected to it.
        """
        clone = self.branches[index]
        start = len(clone.older)
        for later in list(self.branches)[index % len(self.branches) + 1 :]:
            later.older.data = torch.cat([later.older[:start], later.older[start + len(clone.head.weight) :]])
        del self.branches[index]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        set_frozen_to_eval(self.shared, *self.branches)
        return self
