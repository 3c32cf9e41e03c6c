"""The class that is mixed into a host strategy when its `exits` option is set."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilbench.errors import InputError
from cilbench.strategies.exits import thresholds
from cilbench.strategies.exits.classifiers import ImitatingClassifier, PlainClassifier
from cilbench.strategies.exits.fusions import FusionName
from cilbench.strategies.exits.inference import EarlyExitInference
from cilbench.strategies.exits.side_exits import SideExits, compute_entropy, get_tapped_blocks, select_taps
from cilbench.strategies.exits.training import ExitLoss, RandomFreezing, compute_depth_weights
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import FitSpec, TrainerCallback
from cilbench.training.holdout import ExcludeHoldout, calibrate
from cilbench.training.options import Count, Fraction, Weight
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

MAX_DEFAULT_WIDTH = 128


class _TrainExitsJointly(TrainerCallback):
    """Adds the exits of `strategy` to every phase of `task` that trains its network."""

    def __init__(self, strategy: "Exits", task: Task) -> None:
        self.strategy, self.task = strategy, task

    def on_fit_start(self, spec: FitSpec) -> FitSpec:
        strategy, network = self.strategy, self.strategy.network
        if spec.network is not network:
            return spec
        blocks = [*network.shared, *network.branches[-1].children()]
        freezing = [RandomFreezing(blocks)] if strategy.exit_freezing and self.task.index else []
        return replace(
            spec,
            loss=strategy.prepare_exit_loss(self.task, network).add_to(spec.loss),
            extra_modules=[*spec.extra_modules, strategy.side_exits],
            callbacks=[*spec.callbacks, *freezing],
        )


class Exits(Strategy):
    """A mixin that trains early-exit classifiers with its host, for use on confident test images."""

    version = 1
    sized_by_training = True
    exits: Literal["none", "plain", "imitation"] = "none"
    """The exit classifier: BranchyNet's (`plain`) or DeeCap's (`imitation`)."""
    exit_blocks: Annotated[list[Count], Field(min_length=1, max_length=8)] | None = None
    """An exit follows each of these blocks, counted from 1."""
    exit_width: Count | None = None
    """The size of an exit's state. The default is half the host's feature size, up to 128."""
    exit_kernel: Literal[1, 3] = 1
    """The kernel size of an exit's convolution."""
    exit_fusion: FusionName = "average"
    """How an imitating exit merges several states."""
    exit_weights: Literal["depth", "equal"] = "depth"
    """Whether the exits' losses are weighted in proportion to their depth, or equally."""
    exit_imitation: Weight = 1.0
    """The weight of the imitation loss."""
    exit_freezing: bool = False
    """Whether shallow blocks are frozen at random steps after the first task."""
    exit_tolerance: Weight = 1.0
    """The points of held-out accuracy that the threshold may cost."""
    exit_share: Fraction | None = None
    """If set, the fraction of images that should exit early. It replaces `exit_tolerance`."""

    side_exits: SideExits
    threshold = None  # An operating point sets this, to replace the fitted threshold.

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index == 0:
            self.side_exits = self._make_side_exits()
        self.side_exits.classifier.grow(self.network.head.weight.shape[1], task.classes)
        self.side_exits.recency.grow(task.classes)
        self.side_exits.to(task.device)
        task.scratch.exits_are_trained = False
        task.trainer.callbacks += [ExcludeHoldout(self.memory), _TrainExitsJointly(self, task)]

    def _make_side_exits(self) -> SideExits:
        taps = select_taps(self.network, self.exit_blocks)
        width = self.exit_width or min(-(-self.network.head.weight.shape[1] // 2), MAX_DEFAULT_WIDTH)
        if self.exits == "plain":
            return SideExits(taps, width, PlainClassifier(len(taps), width))
        return SideExits(taps, width, ImitatingClassifier(len(taps), width, self.exit_fusion))

    def prepare_exit_loss(self, task: Task, network: Any) -> ExitLoss:
        """Fit the exits' branches to the channels of `network`, and return their loss for one phase."""
        exits, blocks, count = self.side_exits, get_tapped_blocks(network), len(self.side_exits.taps)
        exits.update_branches(
            [task.compute_output_shape(blocks[:tap]) for tap in exits.taps], self.exit_kernel
        )
        exits.to(task.device)
        task.scratch.exits_are_trained = True
        return ExitLoss(
            exits=exits,
            network=network,
            teacher=getattr(task.scratch, "teacher", None),
            adjust_logits=self.adjust_logits,
            exit_weights=compute_depth_weights(count)
            if self.exit_weights == "depth"
            else [1 / count] * count,
            imitation_weight=self.exit_imitation,
        )

    def _train_exits_alone(self, task: Task) -> None:
        """This serves a host that assembles its network from other phases, and never trains it whole."""
        network = task.frozen_copy(self.network)
        images, labels = self.memory.concatenate(task.images, task.labels)
        exit_loss = self.prepare_exit_loss(task, network)
        task.fit(
            self.side_exits, exit_loss.add_to(lambda batch: 0 * network(batch.images).mean()), images, labels
        )

    def refresh(self, task: Task) -> None:
        if not self.memory.has_images:
            raise InputError(
                f"{self.name} stores only the fields {list(self.memory.fields)}; "
                "the option exits expects exemplars with images"
            )
        super().refresh(task)
        if not task.scratch.exits_are_trained:
            self._train_exits_alone(task)
        self.side_exits.threshold.zero_()
        if (is_held_out := self.memory.is_held_out(self.memory.images)).any():
            self.fit_threshold(task, self.memory.images[is_held_out], self.memory.labels[is_held_out].long())

    def fit_threshold(self, task: Task, images: Tensor, labels: Tensor) -> None:
        """Fit the recency correction, and then the threshold, to held-out uint8 `images` and their `labels`.

        Without the correction, images of old classes would exit with the label of a new class.
        """
        recency = self.side_exits.recency
        recency.terms.data.zero_()
        frozen = self.make_frozen_copy(task)

        def compute_all_logits(inputs: Tensor) -> Tensor:
            inference = frozen.run_with_exits(inputs, 0.0)
            return torch.stack([*inference.logits, inference.scores], dim=1)

        logits = task.infer(compute_all_logits, images)
        exit_logits = logits[:, :-1]

        def compute_loss(batch: Batch) -> Tensor:
            corrected = (exit_logits[batch.indices] + recency() + batch.log_prior).mT
            return F.cross_entropy(corrected, batch.labels[:, None].expand(-1, exit_logits.shape[1]))

        if task.index:
            calibrate(task, recency, compute_loss, images, labels)
        exit_logits = exit_logits + recency().detach()
        if self.exit_share:
            threshold = thresholds.fit_to_exit_fraction(compute_entropy(exit_logits), self.exit_share)
        else:
            threshold = thresholds.fit_to_tolerance(
                compute_entropy(exit_logits),
                predictions=exit_logits.argmax(2),
                host_predictions=logits[:, -1].argmax(1),
                labels=labels,
                tolerance=self.exit_tolerance / 100,
            )
        self.side_exits.threshold.copy_(threshold)

    def run_with_exits(self, images: Tensor, threshold: float | None) -> EarlyExitInference:
        """Return the finished inference of normalized `images`. A `threshold` of None is the fitted one."""
        threshold = self.side_exits.threshold.item() if threshold is None else threshold
        inference = EarlyExitInference(self.side_exits, threshold, images)
        inference.run(self.network, super().predict)
        return inference

    def predict(self, images: Tensor) -> Tensor:
        return self.run_with_exits(images, self.threshold).scores

    def operating_points(self) -> Sequence[dict[str, Any]]:
        values = 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, thresholds.ALWAYS_EXIT_THRESHOLD
        return [{"threshold": value} for value in values]
