"""A backbone that never trains, and whose features the harness can therefore cache."""

from typing import Self

from torch import Tensor, nn

from cilbench.networks.backbones import Backbone
from cilbench.networks.feature_cache import find_or_compute_features
from cilbench.networks.network import freeze


class FrozenBackbone(nn.Module):
    """Freezes `backbone`, and maps normalized images to its fp32 features, (N, feature_size).

    In `task.infer` and in evaluations, a timm backbone's features come from the feature cache.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.blocks, self.feature_size = nn.Sequential(*backbone.blocks), backbone.feature_size
        freeze(self)

    def forward(self, images: Tensor) -> Tensor:
        return find_or_compute_features(self.blocks, images)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)
