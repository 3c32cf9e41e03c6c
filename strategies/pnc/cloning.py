"""Cloning some classes of a source into a network: localize, search for the position, refine, prune."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.networks.pruning import ChannelDependencyGraph, apply_channel_masks
from cilbench.strategies.pnc.local_models import (
    AnchorBatch,
    LocalModels,
    compute_local_loss,
    draw_patch_masks,
)
from cilbench.strategies.pnc.masks import CloneSizeModel, FilterScores, MaskedModule, compute_filter_norms
from cilbench.strategies.pnc.network import Adapter, Clone, ClonedNetwork, MaskedSourceModule, get_blocks
from cilbench.strategies.splits import split_by_fraction
from cilbench.training.augmentation import normalize
from cilbench.training.batch import Batch
from cilbench.training.losses import compute_distillation_loss, compute_log_prior
from cilbench.training.options import Count, Positive
from cilbench.training.task import Task

log = logging.getLogger(__name__)

MAX_ANCHORS, MAX_SCORED_IMAGES, HOLDOUT_FRACTION = 256, 512, 0.1
ANCHORS_PER_IMAGE = 0.25
TEMPERATURE = 2.0
# The length of each phase, as a fraction of the recipe's.
LOCALIZATION_LENGTH_FACTOR, SEARCH_LENGTH_FACTOR, REFINEMENT_LENGTH_FACTOR = 0.2, 0.08, 0.2
SCORE_RANGE = 10.0  # The range of the localized scores. With less, refinement swaps filters at every step.
ANNEALING_FRACTION = 0.6  # The fraction of localization over which the masks shrink to their final size.


class CloningOptions:
    """The options that the strategy `pnc` shares with `cilbench clone`."""

    logit_adjustment: bool = True
    masks: Literal["learned", "random", "magnitude"] = "learned"
    """How the source's filters are ranked."""
    positions: Count = 6
    """The number of evenly spaced block boundaries to try, the input image among them."""
    recalibrate: bool = True
    """Whether to estimate the module's BatchNorm statistics again, since pruning invalidates them."""
    tune_module: bool = False
    """Whether to train the pruned weights too. The module is then no longer a part of its source."""
    settling: Positive = 0.6
    """The length of the last phase, as a fraction of the recipe's."""


class Cloner:
    """Makes a clone of some classes of `source` that fits `network`. It changes neither of them.

    Args:
        source_classes: The columns of the source's logits to clone.
        images: The uint8 training images, (N, channels, height, width).
        labels: (N,). They number the classes of `network` first, and then `source_classes`.
        connected_feature_size: The number of earlier clones' features that the new head reads.
    """

    def __init__(
        self,
        *,
        task: Task,
        options: CloningOptions,
        network: ClonedNetwork,
        source: ExpandableNetwork,
        source_classes: Sequence[int],
        images: Tensor,
        labels: Tensor,
        connected_feature_size: int = 0,
    ) -> None:
        self.task, self.options, self.source, self.images, self.labels = task, options, source, images, labels
        self.network, self.old_class_count = task.frozen_copy(network), network.class_count
        self.source_classes = torch.tensor(source_classes, device=task.device)
        self.new_classes = self.old_class_count + torch.arange(len(source_classes), device=task.device)
        # The source assigns its classes to all similar images, which outweighs a few exemplars. So labels
        # alone select the position and train the last phase, unless the old classes have no images.
        self.lacks_old_classes = not (labels < self.old_class_count).any()
        self.graph = ChannelDependencyGraph(get_blocks(source))
        self.split = split_by_fraction(images, labels, HOLDOUT_FRACTION)
        shuffled = torch.cat([self.split.holdout_indices, self.split.train_indices])[: len(labels)]
        self.anchor_indices = shuffled[labels[shuffled] >= self.old_class_count][-MAX_ANCHORS:]
        self.local_models = LocalModels(
            task=task,
            compute_logits=task.frozen_copy(source),
            images=images[self.anchor_indices],
            classes=source_classes,
            # A dry run trains no clone, so it never reads the local models.
            patch_masks=draw_patch_masks(task.device)[: 1 if task.context.is_dry_run else None],
        )
        self.target_shapes = self._compute_shapes(self.network)
        self.source_shapes = self._compute_shapes(ClonedNetwork(source))
        self.size_model = CloneSizeModel(
            graph=self.graph,
            target_channels=[shape[0] for shape in self.target_shapes[:-1]],
            earlier_feature_size=self.target_shapes[-1][0] + connected_feature_size,
            old_class_count=self.old_class_count,
            new_class_count=len(source_classes),
            position_count=len(self.get_positions()),
        )

    def _compute_shapes(self, network: ClonedNetwork) -> list[torch.Size]:
        with torch.no_grad(), self.task.context.hardware.autocast():
            return [outputs.shape[1:] for outputs in network.compute_feature_maps(normalize(self.images[:1]))]

    def get_positions(self) -> list[int]:
        """Return the indices of the blocks at which a module may start, deepest first."""
        # A module has at least the last block before the pooling.
        deepest = min(len(self.target_shapes), len(self.source_shapes)) - 3
        positions = torch.linspace(0, deepest, self.options.positions).round().int().tolist()
        return sorted(set(positions), reverse=True)

    def make_clone(self, max_bytes: int, prune: bool = True) -> Clone:
        """Return a frozen clone of up to `max_bytes` in fp32. Without `prune`, it masks its whole source."""
        counts = {
            position: self.size_model.fit_counts(position, max_bytes) for position in self.get_positions()
        }
        best, position_losses = self._search_position(self.localize(list(counts.values())), counts)
        if self.options.masks == "learned" and len(counts) > 1:
            # The first ranking had to serve every position.
            best.module.scores = self.localize([counts[best.position]])
        self._fit(best, REFINEMENT_LENGTH_FACTOR)
        clone = self._extract(best, position_losses, prune)
        clone.module.requires_grad_(self.options.tune_module)
        self._fit(clone, self.options.settling, uses_anchors=self.lacks_old_classes)
        return clone.requires_grad_(False).eval()

    def make_untrained_clones(self, max_bytes: int, prune: bool) -> Iterator[Clone]:
        """Yield a clone for each position, with the shapes that `make_clone` would give it."""
        positions = self.get_positions()
        for position in positions:
            scores = torch.rand(sum(self.graph.group_sizes), device=self.task.device)
            counts = self.size_model.fit_counts(position, max_bytes)
            masked = self._insert(FilterScores(self.graph.group_sizes, scores), counts, position)
            position_losses = torch.rand(len(positions), 2, device=self.task.device)
            yield self._extract(masked, position_losses, prune).requires_grad_(False).eval()

    def _copy_graph(self) -> ChannelDependencyGraph:
        return ChannelDependencyGraph(copy.deepcopy(self.graph.blocks).requires_grad_(False))

    def localize(self, candidates: Sequence[Sequence[int]]) -> FilterScores:
        """Return one ranking of the source's filters for all `candidates`, each a count per channel group.

        Each training step masks the source to the counts of one random candidate.
        """
        task, graph, method = self.task, self._copy_graph(), self.options.masks
        noise = torch.rand(sum(graph.group_sizes), device=task.device) / 100
        scores = FilterScores(
            graph.group_sizes, compute_filter_norms(graph) if method == "magnitude" else noise
        )
        if method != "learned":
            return scores.requires_grad_(False)
        full_counts = torch.tensor(graph.group_sizes, device=task.device)
        candidate_counts = torch.tensor(candidates, device=task.device)
        labels, phase = self.labels[self.anchor_indices], task.phase.scaled(LOCALIZATION_LENGTH_FACTOR)
        step = torch.zeros((), device=task.device)
        annealing_steps = ANNEALING_FRACTION * task.count_steps(labels, phase)
        blocks, head = graph.blocks.train(self.options.recalibrate), task.frozen_copy(self.source.head)

        def compute_loss(batch: Batch) -> Tensor:
            anchors = self.local_models.draw_batch(batch.indices)
            counts = candidate_counts[torch.randint(len(candidate_counts), (1,), device=task.device)][0]
            gates = scores(
                full_counts + (counts - full_counts) * (step.add_(1) / annealing_steps).clamp(max=1)
            )
            with apply_channel_masks(blocks, graph.get_layer_masks(gates)):
                return compute_local_loss(head(blocks(anchors.images)), self.source_classes, anchors.targets)

        task.fit(scores, compute_loss, self.local_models.images, labels, phase=phase)
        return scores.make_evenly_spaced(SCORE_RANGE)

    def _search_position(self, scores: FilterScores, counts: dict[int, list[int]]) -> tuple[Clone, Tensor]:
        """Return the clone with the lowest held-out loss, and each position with its loss, (positions, 2)."""
        task, indices = self.task, self.split.holdout_indices[:MAX_SCORED_IMAGES]
        images, labels = normalize(self.images[indices]), self.labels[indices]
        # The held-out images are drawn uniformly, unlike the training batches.
        log_prior = compute_log_prior(self.labels, self.old_class_count + len(self.new_classes))
        anchors = self._draw_anchors(len(indices)) if self.lacks_old_classes else None
        clones, losses = {}, {}
        for position in counts:
            clone = clones[position] = self._insert(copy.deepcopy(scores), counts[position], position)
            self._fit(
                clone, SEARCH_LENGTH_FACTOR, self.split.train_indices, uses_anchors=self.lacks_old_classes
            )
            with torch.no_grad(), task.context.hardware.autocast(), task.trainer.metrics.mac_counter.count(1):
                losses[position] = self._compute_loss(clone.eval(), images, labels, log_prior, anchors).item()
            log.info("position %d has a held-out loss of %.4f", position, losses[position])
        return clones[min(losses, key=losses.__getitem__)], torch.tensor(
            [*losses.items()], device=task.device
        )

    def _insert(self, scores: FilterScores, counts: Sequence[int], position: int) -> Clone:
        channels, *size = self.source_shapes[position]
        adapter = Adapter(self.target_shapes[position][0], channels, size) if position else nn.Identity()
        earlier_size, source_size = self.size_model.earlier_feature_size, self.source_shapes[-1][0]
        head = IncrementalClassifier(earlier_size + source_size, len(self.source_classes))
        head.weight.data = F.pad(self.source.head.weight.data[self.source_classes], (earlier_size, 0))
        return Clone(
            position=position,
            adapter=adapter,
            module=MaskedModule(self._copy_graph(), scores, counts, position),
            head=head,
            old_class_weight=torch.zeros(self.old_class_count, source_size),
        ).to(self.task.device)

    def _extract(self, masked: Any, position_losses: Tensor, prune: bool) -> Clone:
        position, graph = masked.position, masked.module.graph
        masks = masked.module.scores.compute_masks(masked.module.counts)
        is_kept, head = masks[graph.block_inputs[-1]], copy.deepcopy(masked.head)
        head.weight.data = head.weight.data[:, F.pad(is_kept, (masked.earlier_feature_size, 0), value=True)]
        clone = Clone(
            position=position,
            adapter=masked.adapter.prune(masks[graph.block_inputs[position]]) if position else masked.adapter,
            module=graph.prune(masks, position) if prune else MaskedSourceModule(graph, masks, position),
            head=head,
            old_class_weight=masked.older.data[:, is_kept],
        )
        clone.record_search(masks, position_losses)
        return clone

    def _draw_anchors(self, batch_size: int) -> AnchorBatch:
        count = max(round(ANCHORS_PER_IMAGE * batch_size), 1)
        indices = torch.randint(len(self.anchor_indices), (count,), device=self.task.device)
        return self.local_models.draw_batch(indices)

    def _fit(
        self, clone: Clone, length_factor: float, indices: Tensor | None = None, uses_anchors: bool = True
    ) -> None:
        def compute_loss(batch: Batch) -> Tensor:
            clone.module.train(self.options.recalibrate)
            anchors = self._draw_anchors(len(batch.labels)) if uses_anchors else None
            return self._compute_loss(clone, batch.images, batch.labels, batch.log_prior, anchors)

        phase = self.task.phase.scaled(length_factor)
        self.task.fit(clone, compute_loss, self.images, self.labels, phase=phase, rows=indices)

    def _compute_loss(
        self, clone: Clone, images: Tensor, labels: Tensor, log_prior: Tensor, anchors: AnchorBatch | None
    ) -> Tensor:
        """The paper's two distillation terms do not calibrate old against new logits, so labels do."""
        images = torch.cat([images, anchors.images]) if anchors else images
        earlier, batch_size = self.network.compute_outputs(images), len(labels)
        logits = clone.extend_outputs(earlier).logits
        loss = F.cross_entropy(
            logits[:batch_size] + (log_prior if self.options.logit_adjustment else 0), labels
        )
        loss = loss + compute_distillation_loss(logits, earlier.logits, TEMPERATURE)
        return (
            loss + compute_local_loss(logits[batch_size:], self.new_classes, anchors.targets)
            if anchors
            else loss
        )
