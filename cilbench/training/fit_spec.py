"""The arguments of one training phase, and the callbacks that can alter or observe it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from cilbench.training.batch import Batch
from cilbench.training.recipes import Phase
from cilbench.training.replay_rows import find_old_labels


@dataclass(frozen=True, kw_only=True)
class FitSpec:
    """What `Trainer.fit` trains, on which data and for how long."""

    network: nn.Module
    loss: Callable[[Batch], Tensor]
    images: Tensor
    """(N, ...): uint8 images if `has_images`, or else inputs that the loss receives unchanged."""
    labels: Tensor
    phase: Phase
    old_classes: int
    classes: int
    task_image_count: int
    """The number of training images in the task, which `images` may be a selection of."""
    has_images: bool = True
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """Named tensors with a row for each of `images`."""
    indices: Tensor | None = None
    """The subset of `images` to train on. None selects all."""
    is_replay: Tensor | None = None
    """Which of `images` are of earlier tasks, (N,). None selects the labels below `old_classes`."""
    old_fraction: float | None = None
    """The earlier tasks' fraction of balanced data. None means `old_classes / classes`."""
    extra_modules: Sequence[nn.Module] = ()
    """Trained together with `network`."""
    extra_parameters: Sequence[nn.Parameter] = ()
    configure_optimizer: Callable[[list[nn.Parameter], Phase], torch.optim.Optimizer] | None = None
    """Replaces the recipe's optimizer."""
    transform_batch: Callable[[Batch], Batch] | None = None
    callbacks: Sequence["TrainerCallback"] = ()
    """Active during this phase only. Their `on_fit_start` is not called."""

    def find_replay_rows(self, labels: Tensor, indices: Tensor | None) -> Tensor:
        """Return which rows of a batch with `labels`, at `indices` of `images`, are of earlier tasks.

        `indices` is None for a batch that an Avalanche plugin loaded.
        """
        if self.is_replay is None or indices is None:
            return find_old_labels(labels, self.old_classes)
        return self.is_replay[indices]


class TrainerCallback:
    """Hooks into the trainer. Every method does nothing by default."""

    supports_cuda_graph = True
    """False if `on_batch_start` or `after_backward` must run Python code at every step."""

    def on_fit_start(self, spec: FitSpec) -> FitSpec:
        """Return the specification to train in place of `spec`."""
        return spec

    def on_batch_start(self, batch: Batch) -> None:
        """Observe `batch` before the loss is computed."""

    def after_backward(self) -> None:
        """Read or change the gradients before the optimizer uses them."""

    def on_step_end(self) -> None:
        """Run after a step was queued. This is outside any CUDA graph, and must not draw random numbers."""

    def on_log(self, values: dict[str, float], step: int, phase_fraction: float) -> None:
        """Receive the mean `values` since the last call, at the task's `step`.

        `phase_fraction` is the completed part of the current phase, from 0 to 1.
        """
