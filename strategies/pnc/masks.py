"""Which of a source's filters a module keeps, and how many fit in its bytes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.networks.pruning import ChannelDependencyGraph, apply_channel_masks, apply_gate
from cilbench.networks.units import compute_scale_and_shift
from cilbench.strategies.sizing import choose_largest_size

FRACTION_RESOLUTION = 256
MIN_WIDTH_FACTOR, MAX_WIDTH_FACTOR = 0.8, 1.15
NESTED_DROPOUT_FRACTION = 0.92  # The remaining steps run unmasked, so that BatchNorm's statistics converge.


class FilterScores(nn.Module):
    """Trainable `scores`, one for each channel of groups whose sizes are `group_sizes`."""

    def __init__(self, group_sizes: Sequence[int], scores: Tensor) -> None:
        super().__init__()
        self.group_sizes, self.scores = list(group_sizes), nn.Parameter(scores)

    def compute_masks(self, counts: Sequence[Any] | Tensor) -> list[Tensor]:
        """Return a boolean mask for each group that keeps its `counts[group]` best channels."""
        groups = zip(self.scores.split(self.group_sizes), counts, strict=True)
        return [scores.argsort(descending=True).argsort() < count for scores, count in groups]

    def make_evenly_spaced(self, score_range: float) -> "FilterScores":
        """Return scores in the same order within each group, evenly spaced from 0 to `score_range`."""
        ranks = [scores.argsort().argsort() / len(scores) for scores in self.scores.split(self.group_sizes)]
        return FilterScores(self.group_sizes, score_range * torch.cat(ranks))

    def forward(self, counts: Sequence[Any] | Tensor) -> list[Tensor]:
        """Return `compute_masks(counts)` as floats, with a straight-through gradient to the scores."""
        gates = torch.cat(self.compute_masks(counts)) + (self.scores - self.scores.detach())
        return list(gates.split(self.group_sizes))


def compute_filter_norms(graph: ChannelDependencyGraph) -> Tensor:
    """Return the L1 norm of the filters that write each channel of `graph`, times BatchNorm's scale."""
    connections = graph.get_connections()
    norms = [connections[0].layer.conv.weight.new_zeros(size) for size in graph.group_sizes]
    for layer, _, output_group in connections:
        scale, _ = compute_scale_and_shift(layer)
        norms[output_group] += (layer.conv.weight.abs().sum((1, 2, 3)) * scale.abs()).detach()
    return torch.cat(norms)


class MaskedModule(nn.Module):
    """The blocks of `graph` from `position` on, at full size, masked to the best `counts` of `scores`."""

    def __init__(
        self, graph: ChannelDependencyGraph, scores: FilterScores, counts: Sequence[int], position: int
    ) -> None:
        super().__init__()
        self.graph, self.scores, self.counts, self.position = graph, scores, counts, position
        self.blocks = graph.blocks[position:]

    def forward(self, feature_maps: Tensor) -> Tensor:
        gates = self.scores(self.counts)
        if self.position:
            feature_maps = apply_gate(feature_maps, gates[self.graph.block_inputs[self.position]])
        with apply_channel_masks(self.blocks, self.graph.get_layer_masks(gates, self.position)):
            return self.blocks(feature_maps)


class NestedDropout:
    """Masks a source to about `counts` of each group's largest filters, so that those work without the rest.

    Each of the phase's `step_count` steps is masked with `probability`, except the last few.
    """

    def __init__(
        self, graph: ChannelDependencyGraph, counts: Sequence[int], probability: float, step_count: int
    ) -> None:
        self.graph, self.probability, self.last_step = (
            graph,
            probability,
            NESTED_DROPOUT_FRACTION * step_count,
        )
        self.scores = FilterScores(graph.group_sizes, compute_filter_norms(graph))
        self.full_counts, self.counts = map(self.scores.scores.new_tensor, (graph.group_sizes, counts))
        self.step = self.counts.new_zeros(())

    def apply_random_masks(self) -> AbstractContextManager[None]:
        """Advance by one step, and return a context in which that step's masks apply."""
        is_unmasked = (torch.rand_like(self.step) >= self.probability) | (self.step.add_(1) > self.last_step)
        counts = torch.empty_like(self.step).uniform_(MIN_WIDTH_FACTOR, MAX_WIDTH_FACTOR) * self.counts
        masks = self.scores.compute_masks(torch.where(is_unmasked, self.full_counts, counts))
        return apply_channel_masks(self.graph.blocks, self.graph.get_layer_masks(masks))


@dataclass(frozen=True, kw_only=True)
class CloneSizeModel:
    """Predicts the fp32 bytes of a clone of the source in `graph`, without building it."""

    graph: ChannelDependencyGraph
    target_channels: Sequence[int]
    """The channels that enter each of the target's blocks."""
    earlier_feature_size: int
    """The number of features of the target and earlier clones that the clone's head reads."""
    old_class_count: int
    new_class_count: int
    position_count: int

    def count_bytes(self, counts: Sequence[int], position: int) -> int:
        """Return the bytes of a clone from block `position` on that keeps `counts` channels per group."""
        graph = self.graph
        input_channels, feature_size = counts[graph.block_inputs[position]], counts[graph.block_inputs[-1]]
        adapter_size = input_channels * (self.target_channels[position] + 1) if position else 0
        head_size = self.new_class_count * (self.earlier_feature_size + feature_size + 1)
        head_size += self.old_class_count * feature_size
        search_bytes = -(-sum(graph.group_sizes) // 8) + 8 * self.position_count
        return graph.count_pruned_bytes(counts, position) + 4 * (adapter_size + head_size) + search_bytes

    def fit_counts(self, position: int, max_bytes: int) -> list[int]:
        """Return channel counts with the largest equal fraction of each group that fits in `max_bytes`.

        Every group keeps at least one channel, even if that does not fit.
        """
        graph = self.graph
        output_groups = [connection.output_group for connection in graph.get_connections(position)]
        pruned_groups = {graph.block_inputs[position], *output_groups} - {0}

        def get_counts(numerator: int) -> list[int]:
            return [
                max(size * numerator // FRACTION_RESOLUTION, 1) if group in pruned_groups else size
                for group, size in enumerate(graph.group_sizes)
            ]

        def count_clone_bytes(numerator: int) -> int:
            return self.count_bytes(get_counts(numerator), position)

        return get_counts(choose_largest_size(count_clone_bytes, max_bytes, range(FRACTION_RESOLUTION + 1)))
