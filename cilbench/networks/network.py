"""One network for every strategy: shared layers, one or more branches, and a head on all their features."""

import copy
from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn

from cilbench.networks.backbones import Backbone
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.units import FusableModule


class CachedBranches(nn.ModuleList):
    """Stands in for a network's `branches` during one training phase.

    `get_frozen_features` maps the images and the shared layers' feature maps to the features of all
    branches but the last, faster than running those.
    """

    def __init__(
        self, branches: Iterable[nn.Module] = (), get_frozen_features: Callable[..., Tensor] | None = None
    ) -> None:
        super().__init__(branches)
        self.get_frozen_features = get_frozen_features

    def __deepcopy__(self, memo: dict) -> nn.ModuleList:
        # A copy of the network is not the one being trained.
        return nn.ModuleList(copy.deepcopy(branch, memo) for branch in self)


def is_frozen(module: nn.Module) -> bool:
    """Return whether no parameter of `module` requires a gradient."""
    return not any(parameter.requires_grad for parameter in module.parameters())


def set_frozen_to_eval(*parts: nn.Module) -> None:
    """Put the frozen ones of `parts` in evaluation mode, which keeps their BatchNorm statistics constant."""
    for part in filter(is_frozen, parts):
        part.eval()


def freeze(module: nn.Module) -> None:
    """Freeze `module` permanently. Each `FusableModule` in it is replaced by its smaller equivalent."""
    _fuse_children(module)
    module.requires_grad_(False).eval()


def _fuse_children(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, FusableModule):
            setattr(module, name, child.fuse())
        else:
            _fuse_children(child)


class ExpandableNetwork(nn.Module):
    """Maps normalized images, (N, channels, height, width), to logits, (N, classes).

    It has `shared` blocks, one or more `branches` on their output, and a `head` on all branches' features.
    With `share_shallow`, the blocks before `backbone.split` are shared. Otherwise none is.
    """

    def __init__(self, backbone: Backbone, classes: int, share_shallow: bool = False) -> None:
        super().__init__()
        split = backbone.split if share_shallow else 0
        self.shared = nn.Sequential(*backbone.blocks[:split])
        self.branches = nn.ModuleList([nn.Sequential(*backbone.blocks[split:])])
        self.branch_feature_dim = backbone.feature_size
        self.head = IncrementalClassifier(self.branch_feature_dim, classes)

    @property
    def feature_size(self) -> int:
        """The number of features of all branches together."""
        return self.branch_feature_dim * len(self.branches)

    def features(self, images: Tensor) -> Tensor:
        """Return all branches' features of N normalized `images`, (N, feature_size), oldest branch first."""
        return self.compute_branch_features(images, self.shared(images))

    def compute_branch_features(self, images: Tensor, feature_maps: Tensor) -> Tensor:
        """Return `features(images)`, given `feature_maps`, the shared blocks' output for `images`."""
        if isinstance(self.branches, CachedBranches) and self.branches.get_frozen_features:
            frozen_features = self.branches.get_frozen_features(images, feature_maps)
            return torch.cat([frozen_features, self.branches[-1](feature_maps)], dim=1)
        # The newest runs first, since early exits may drop images inside it.
        return torch.cat([branch(feature_maps) for branch in reversed(self.branches)][::-1], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def grow(self, classes: int, add_branch: bool = False) -> None:
        """Widen the head to `classes` outputs. With `add_branch`, first add a copy of the last branch."""
        if add_branch:
            self.add_branch(copy.deepcopy(self.branches[-1]))
        self.head = self.head.make_expanded(self.feature_size, classes)

    def add_branch(self, branch: nn.Module) -> None:
        """Freeze the last branch, and append `branch`. Call `grow` afterwards, to widen the head."""
        freeze(self.branches[-1])
        self.branches.append(branch)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        set_frozen_to_eval(self.shared, *self.branches)
        return self
