import copy

import torch
from torch import nn

from cilbench.networks import parnet
from cilbench.networks.network import ExpandableNetwork, freeze
from cilbench.strategies.der import DER
from cilbench.training.options import Count
from cilbench.training.task import Task

MIN_FEATURE_MAP_SIDE, MAX_DOWNSAMPLINGS = 8, 3


class ParallelStreams(DER):
    """Ours, after ParNet (Goyal et al., 2022): each task adds a narrow stream beside the others.

    The stem and the older streams are frozen and fused. The size grows, and the depth stays at 12 layers.
    """

    name = "parallel-streams"
    version = 1
    first_task = "cross-entropy"
    width: Count | None = None
    """The channels of an added stream. The default is a quarter of the backbone's feature size."""

    stem_depth: int

    def make_network(self, task: Task) -> ExpandableNetwork:
        backbone = task.make_backbone()
        self.stem_depth = backbone.stem
        return ExpandableNetwork(backbone.split_at(backbone.stem), task.classes, share_shallow=True)

    def grow_network(self, task: Task) -> None:
        network = self.network
        freeze(network.shared)
        network.add_branch(
            self._make_stream(task) if task.index == 1 else copy.deepcopy(network.branches[-1])
        )
        network.grow(task.classes)

    def _make_stream(self, task: Task) -> nn.Module:
        channels, *sides = task.compute_output_shape(self.network.shared)
        downsamplings = 0
        while downsamplings < MAX_DOWNSAMPLINGS and all(
            side % 2 == 0 and side > MIN_FEATURE_MAP_SIDE for side in sides
        ):
            downsamplings, sides = downsamplings + 1, [side // 2 for side in sides]
        feature_size = self.network.branch_feature_dim
        width, layer_count = self.width or max(feature_size // 4, 1), parnet.DEPTH - self.stem_depth - 2
        stream = nn.Sequential(
            *parnet.make_stream(channels, width, downsamplings, layer_count),
            *parnet.make_tail(width, feature_size),
        )
        return stream.to(task.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
