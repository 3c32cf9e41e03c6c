"""Inference in which an image that takes an early exit reaches no deeper layer."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.strategies.exits.side_exits import SideExits, compute_entropy, get_tapped_blocks


class _AllExitedError(Exception):
    pass


class EarlyExitInference:
    """One pass of N normalized `images` through the host's `predict`, whose batch shrinks at each exit.

    An image takes the first of `exits` at which its normalized entropy is below `threshold`.
    """

    def __init__(self, exits: SideExits, threshold: float, images: Tensor) -> None:
        self.exits, self.threshold, self.images = exits, threshold, images
        self.logit_offsets = exits.recency()
        self.remaining = torch.arange(len(images), device=images.device)
        """The indices of the images that have not exited."""
        self._remaining_by_count = {len(images): self.remaining}
        self.states: list[Tensor] = []
        self.scores = torch.empty(len(images), self.logit_offsets.shape[1], device=images.device)
        self.exit_indices = torch.full_like(self.remaining, len(exits.taps))
        """The exit that each image took, (N,). The host's own classifier is the last exit."""
        self.logits: list[Tensor] = []
        """For each exit, the logits of the images that reached it."""

    def run(self, network: Any, predict: Callable[[Tensor], Tensor]) -> Tensor:
        """Call `predict`, which runs `network` once, and return `scores`, (N, classes)."""
        blocks = get_tapped_blocks(network)
        with ExitStack() as hooks, suppress(_AllExitedError):
            for index, tap in enumerate(self.exits.taps):
                hooks.enter_context(blocks[tap - 1].register_forward_hook(partial(self._run_exit, index)))
            for branch in network.branches:
                hooks.enter_context(branch.register_forward_pre_hook(self._drop_exited_samples))
            scores = predict(self.images)
            self.scores[self.remaining] = scores.float()
        return self.scores

    def _run_exit(self, index: int, block: nn.Module, inputs: Any, feature_maps: Tensor) -> Tensor:
        if len(self.states) > index:
            raise TypeError("predict ran the network twice; the option exits expects one pass")
        self.states.append(self.exits.branches[index](feature_maps))
        self.logits.append(logits := self.exits.classifier(self.states) + self.logit_offsets[index])
        is_exiting = compute_entropy(logits) < self.threshold
        if not is_exiting.any():
            return feature_maps
        exited, is_remaining = self.remaining[is_exiting], ~is_exiting
        self.scores[exited], self.exit_indices[exited] = logits[is_exiting], index
        if len(exited) == len(self.remaining):
            raise _AllExitedError
        self.remaining = self.remaining[is_remaining]
        self.states = [state[is_remaining] for state in self.states]
        self._remaining_by_count[len(self.remaining)] = self.remaining
        return feature_maps[is_remaining]

    def _drop_exited_samples(self, branch: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A branch's input may predate an exit. The batch only shrinks, so its size identifies it."""
        [feature_maps] = inputs
        if len(feature_maps) == len(self.remaining):
            return feature_maps
        return feature_maps[torch.isin(self._remaining_by_count[len(feature_maps)], self.remaining)]
