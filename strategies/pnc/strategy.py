import copy
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilbench.budgets.ledger import Category
from cilbench.networks.backbones import Backbone
from cilbench.networks.network import ExpandableNetwork, freeze
from cilbench.networks.pruning import ChannelDependencyGraph, find_conv_layers
from cilbench.strategies.pnc.cloning import Cloner, CloningOptions
from cilbench.strategies.pnc.masks import CloneSizeModel, NestedDropout
from cilbench.strategies.pnc.network import Clone, ClonedNetwork, count_stored_bytes, get_blocks
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.options import Fraction, Weight
from cilbench.training.task import Task


class PNC(CloningOptions, Replay):
    """Partial Network Cloning (Ye et al., 2023): each task's classes are cloned from a temporary source.

    The first task's network is the target, and is frozen permanently. The paper has no task stream.
    """

    name = "pnc"
    version = 3
    first_task = "cross-entropy"
    sized_by_training = True
    size_depends_on_budget = True
    classifier: Literal["linear"] = "linear"
    share: Fraction = 0.18
    """The bytes of all clones together, as a fraction of the budget minus the target.

    Under an exemplar budget, it is the bytes of one clone as a fraction of the target.
    """
    zoo: Literal["extracted", "device", "remote"] = "extracted"
    """Whether sources are discarded after pruning, kept and billed, or kept in unbilled remote storage."""
    sparsity: Weight = 0.0
    """The weight of an L1 loss on the source's BatchNorm scales, which makes it easier to prune."""
    dropout: Annotated[float, Field(ge=0, le=1)] = 0.6
    """The fraction of the source's training steps that use only its largest filters."""
    connect_clones: bool = False
    """Whether a clone's head also reads the features of earlier clones."""
    clones: bool = True
    """If false, this is the control: a head on the frozen target."""

    network: Any
    sources: nn.ModuleList

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            super().before_task(task)
            ChannelDependencyGraph(get_blocks(self.network))  # Raises if the backbone cannot be pruned.
            self.sources = nn.ModuleList()
        elif not self.clones:
            freeze(self.network.branches[0])
            super().before_task(task)
        elif task.index == 1:
            self.network = ClonedNetwork(self.network)

    def train(self, task: Task) -> None:
        if task.index == 0 or not self.clones:
            return super().train(task)
        images, labels = self.memory.concatenate(task.images, task.labels)
        source = self.train_source(task, images, labels)
        cloner = Cloner(
            task=task,
            options=self,
            network=self.network,
            source=source,
            source_classes=range(task.old_classes, task.classes),
            images=images,
            labels=labels,
            connected_feature_size=self._count_connected_features(),
        )
        if self.zoo != "extracted":
            self.sources.append(source)
        max_bytes, prune = self.get_clone_bytes(task), self.zoo != "device"
        if task.context.is_dry_run:
            clone = self._select_largest_clone(task, cloner.make_untrained_clones(max_bytes, prune))
        else:
            clone = cloner.make_clone(max_bytes, prune)
        self.network.branches.append(clone)

    def _count_connected_features(self) -> int:
        return sum(clone.feature_size for clone in self.network.branches) if self.connect_clones else 0

    def _select_largest_clone(self, task: Task, clones: Iterable[Clone]) -> Clone:
        """A dry run cannot know which position training will select, so it plans for the largest bill."""

        def measure_free_bytes(clone: Clone) -> int:
            self.network.branches.append(clone)
            free_bytes = task.free_bytes or 0
            del self.network.branches[-1]
            return free_bytes

        clones = list(clones)
        for clone in clones:
            copied = {} if self.tune_module else dict(clone.module.named_parameters("module"))
            _perturb(tensor for name, tensor in clone.state_dict().items() if name not in copied)
        return min(clones, key=measure_free_bytes)

    def get_clone_bytes(self, task: Task) -> int:
        """Return the limit for one clone in fp32 bytes. It is larger if weights are stored in fewer bits."""
        if task.budget is None:
            return int(self.share * count_stored_bytes(self.network.shared))
        budget = task.budget * torch.float32.itemsize // task.context.encodings.weight_bytes
        free_bytes = budget - count_stored_bytes(self.network.shared) - count_stored_bytes(self.network.head)
        return int(self.share * free_bytes / max(task.total_tasks - 1, 1))

    def train_source(self, task: Task, images: Tensor, labels: Tensor) -> ExpandableNetwork:
        """Return a frozen copy of the target, fine-tuned on uint8 `images` and `labels` of all classes.

        The old classes are included, so that the source learns to reject them.
        """
        head = self.network.head
        backbone = Backbone(
            blocks=copy.deepcopy(self.network.shared), split=0, feature_size=head.weight.shape[1]
        )
        source = ExpandableNetwork(backbone, task.classes)
        source.head = head.make_expanded(source.feature_size, task.classes)
        scales = [layer.norm.weight for layer in find_conv_layers(source.requires_grad_())]
        graph = ChannelDependencyGraph(get_blocks(source))
        size_model = CloneSizeModel(
            graph=graph,
            target_channels=[],
            earlier_feature_size=source.feature_size + self._count_connected_features(),
            old_class_count=task.old_classes,
            new_class_count=task.classes - task.old_classes,
            position_count=self.positions,
        )
        counts = size_model.fit_counts(0, self.get_clone_bytes(task))
        dropout = NestedDropout(graph, counts, self.dropout, task.count_steps(labels, task.phase))

        def compute_loss(batch: Batch) -> Tensor:
            with dropout.apply_random_masks() if self.dropout else nullcontext():
                loss = F.cross_entropy(self.adjust_logits(source(batch.images), batch), batch.labels)
            return (
                loss + self.sparsity * sum(scale.abs().sum() for scale in scales) if self.sparsity else loss
            )

        task.fit(source, compute_loss, images, labels)
        if task.context.is_dry_run:
            _perturb(source.state_dict().values())
        return source.requires_grad_(False).eval()

    def get_ledger_categories(self) -> dict[Category, Sequence[Tensor]]:
        if self.zoo != "remote" or not self.sources:
            return {}
        modules = [] if self.tune_module else [clone.module for clone in self.network.branches]
        return {
            Category.REMOTE_MODEL: list(self.sources.state_dict().values()),
            Category.REMOTE_WEIGHTS: list(nn.ModuleList(modules).parameters()),
        }


def _perturb(tensors: Iterable[Tensor]) -> None:
    """Change the floats among `tensors` as training would. The meter does not bill unchanged copies."""
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 10)
