from typing import Any

import torch
from torch import Tensor, nn

from cilbench.networks.pruning import ChannelDependencyGraph, apply_channel_masks
from cilbench.strategies.der import DER
from cilbench.training.batch import Batch
from cilbench.training.options import Fraction, Weight
from cilbench.training.task import Task

MASKED_LENGTH_FACTOR = 0.6
INITIAL_SCORE, MAX_GATE_SLOPE = 0.3, 100


class ChannelGates(nn.Module):
    """A gate sigmoid(slope x score) for each channel of `graph`, whose slope rises over `step_count` calls.

    The input channels and the output features are never gated.
    """

    step: Tensor

    def __init__(self, graph: ChannelDependencyGraph, step_count: int) -> None:
        super().__init__()
        self.graph, self.step_count = graph, step_count
        self.scores = nn.Parameter(INITIAL_SCORE * (1 + torch.rand(sum(graph.group_sizes)) / 10))
        self.register_buffer("step", torch.zeros(()))

    def _split_by_group(self, gates: Tensor) -> list[Tensor]:
        ungated_groups = 0, self.graph.block_inputs[-1]
        return [
            torch.ones_like(part) if group in ungated_groups else part
            for group, part in enumerate(gates.split(self.graph.group_sizes))
        ]

    def forward(self) -> list[Tensor]:
        """Advance the slope by one step, and return the gates of each channel group."""
        self.step += 1
        soft = self.scores.sigmoid()
        steep = (MAX_GATE_SLOPE ** (self.step / self.step_count) * self.scores).sigmoid()
        # The paper's gradient compensation: at any slope, the gradient is that of sigmoid(score).
        return self._split_by_group(steep.detach() + soft - soft.detach())

    def compute_kept_fraction(self, gates: list[Tensor]) -> Tensor:
        """Return the fraction of the convolution weights that `gates`, one tensor per group, keep."""
        kept_count = self.graph.count_filter_weights([gate.sum() for gate in gates])
        return kept_count / self.graph.count_filter_weights(self.graph.group_sizes)

    def compute_masks(self, max_fraction: float) -> list[Tensor]:
        """Return each group's mask of open gates, closing the weakest until at most `max_fraction` is kept.

        Every group keeps its best channel.
        """
        scores = self.scores.detach().cpu()
        is_best = torch.cat([part == part.max() for part in scores.split(self.graph.group_sizes)])
        for threshold in [0, *scores[scores > 0].sort().values.tolist()]:
            masks = self._split_by_group((scores > threshold) | is_best)
            if self.compute_kept_fraction(masks) <= max_fraction:
                break
        return [mask.to(self.scores.device) for mask in masks]


class PrunedDER(DER):
    """DER with its learned channel masks (Yan et al., 2021): each branch is pruned to its real size.

    So that its size can be planned, the sparsity loss stops at `keep`, which the masks never exceed.
    The pruned branch trains for the rest of the task's steps.
    """

    name = "der-pruned"
    version = 1
    sized_by_training = True
    keep: Fraction = 0.4
    """The largest fraction of a branch's convolution weights that is kept."""
    sparsity: Weight = 2.0
    """The weight of the sparsity loss."""

    def grow_network(self, task: Task) -> None:
        """Add a full-size backbone whose first filters are those of the last, pruned branch."""
        branch = nn.Sequential(*task.make_backbone().blocks).to(task.device)
        pruned_state = self.network.branches[-1].state_dict()
        for name, tensor in branch.state_dict().items():
            tensor[tuple(map(slice, pruned_state[name].shape))] = pruned_state[name]
        self.network.add_branch(branch)
        self.network.grow(task.classes)

    def train(self, task: Task) -> None:
        images, labels = self.memory.concatenate(task.images, task.labels)
        branch: Any = self.network.branches[-1]
        extras = [task.scratch.auxiliary] if task.index else []
        phase, graph = task.phase.scaled(MASKED_LENGTH_FACTOR), ChannelDependencyGraph(branch)
        channel_gates = ChannelGates(graph, task.count_steps(labels, phase)).to(task.device)

        def compute_masked_loss(batch: Batch) -> Tensor:
            gates = channel_gates()
            with apply_channel_masks(branch, graph.get_layer_masks(gates)):
                loss = self.loss(batch)
            return loss + self.sparsity * (channel_gates.compute_kept_fraction(gates) - self.keep).relu()

        task.fit(
            self.network, compute_masked_loss, images, labels, extras=[*extras, channel_gates], phase=phase
        )
        self.network.branches[-1] = graph.prune(channel_gates.compute_masks(self.keep))
        phase = task.phase.scaled(1 - MASKED_LENGTH_FACTOR)
        task.fit(self.network, self.loss, images, labels, extras=extras, phase=phase)
