"""Faster features for the frozen branches of an expandable network."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cilbench.networks.folding import fuse_for_inference
from cilbench.networks.network import CachedBranches, ExpandableNetwork, is_frozen
from cilbench.runtime.cuda_graph import run_on_streams
from cilbench.runtime.macs import MacCounter
from cilbench.training.augmentation import MIXING_AUGMENTATIONS, augment
from cilbench.training.batch import Batch
from cilbench.training.context import RunContext
from cilbench.training.fit_spec import FitSpec, TrainerCallback
from cilbench.training.inference import infer


class FrozenBranchCache(TrainerCallback):
    """Fused copies of a network's old branches, and their features for fixed views of a phase's images.

    The features outlive the phase, so that herding can reuse them. `mac_counter` is charged for them.
    """

    def __init__(self, context: RunContext, mac_counter: MacCounter) -> None:
        self._hardware, self._recipe, self._mac_counter = context.hardware, context.recipe, mac_counter
        self.view_features: Tensor | None = None
        """(views, images, features). View 0 is the unaugmented image."""

    @contextmanager
    def substitute(self, spec: FitSpec) -> Iterator[bool]:
        """Replace the branches of `spec.network` during the body. Yields False if none is frozen."""
        network = spec.network
        if not (isinstance(network, ExpandableNetwork) and _has_frozen_branches(network)):
            yield False
            return
        self._fill(network, spec)
        branches, network.branches = network.branches, CachedBranches(network.branches, self._get_features)
        try:
            yield True
        finally:
            network.branches = branches

    def _fill(self, network: ExpandableNetwork, spec: FitSpec) -> None:
        hardware = self._hardware
        self._fused_branches = fuse_for_inference(network.branches[:-1], hardware.dtype)
        self._images, self._weight_versions = spec.images, _get_weight_versions(network)
        self._batch: Batch | None = None
        self.view_features = None
        # While the shared layers train, the old branches' features keep changing. The features
        # of an unmixed view would give away the label of a mixed image.
        has_fixed_views = spec.has_images and MIXING_AUGMENTATIONS.isdisjoint(self._recipe.augmentation)
        if self._recipe.frozen_views and has_fixed_views and is_frozen(network.shared):
            shared = fuse_for_inference(network.shared, hardware.dtype)

            def compute_features(inputs: Tensor) -> Tensor:
                return self._run_branches(shared(inputs))

            views = map(self._make_view, range(self._recipe.frozen_views))
            self.view_features = torch.stack(
                [infer(compute_features, view, hardware, self._mac_counter) for view in views]
            )

    def _make_view(self, view_index: int) -> Tensor:
        """Return the images as they are, then flipped if the recipe flips, then randomly augmented."""
        images, recipe = self._images, self._recipe
        if view_index == 0:
            return images
        if view_index == 1 and "flip" in recipe.augmentation:
            return images.flip(3)
        chunks = images.split(recipe.batch_size)
        return torch.cat([augment(chunk, recipe.augmentation).byte() for chunk in chunks])

    def _run_branches(self, feature_maps: Tensor) -> Tensor:
        feature_maps = feature_maps.to(self._hardware.dtype)
        if self._hardware.cuda_graphs:
            return torch.cat(run_on_streams(self._fused_branches, feature_maps), dim=1)
        return torch.cat([branch(feature_maps) for branch in self._fused_branches], dim=1)

    def on_batch_start(self, batch: Batch) -> None:
        """Remember `batch`, whose images are the only ones that may take cached features."""
        self._batch, self._batch_images, self._batch_version = batch, batch.images, batch.images._version

    def _get_features(self, images: Tensor, feature_maps: Tensor) -> Tensor:
        # A strategy that alters the batch's images gets their true features.
        if (
            self.view_features is None
            or self._batch is None
            or images is not self._batch_images
            or images._version != self._batch_version
        ):
            return self._run_branches(feature_maps)
        indices = self._batch.indices
        return self.view_features[torch.randint_like(indices, len(self.view_features)), indices]

    def find_features(self, network: nn.Module, images: Tensor) -> Tensor | None:
        """Return the old branches' features of uint8 `images`, if they are cached and still valid."""
        if (
            self.view_features is None
            or type(network) is not ExpandableNetwork
            or _get_weight_versions(network) != self._weight_versions
            or not images.equal(self._images[-len(images) :])
        ):
            return None
        return self.view_features[0, -len(images) :]


def _has_frozen_branches(network: ExpandableNetwork) -> bool:
    return len(network.branches) > 1 and all(map(is_frozen, network.branches[:-1]))


def _get_weight_versions(network: ExpandableNetwork) -> list[tuple[int, int]]:
    modules = network.shared, *network.branches[:-1]
    tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
    return [(id(tensor), tensor._version) for tensor in tensors]
