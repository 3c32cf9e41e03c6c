"""Exemplars that are excluded from training, so that they can calibrate a threshold or a router."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from cilbench.memory.buffer import ReplayBuffer
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import FitSpec, TrainerCallback
from cilbench.training.recipes import Phase
from cilbench.training.task import Task

CALIBRATION_PHASE = Phase(length=60, unit="steps", lr_schedule="linear", weight_decay=0)


class ExcludeHoldout(TrainerCallback):
    """Removes the images that `memory` holds out from every phase that has any others."""

    def __init__(self, memory: ReplayBuffer) -> None:
        self.memory = memory

    def on_fit_start(self, spec: FitSpec) -> FitSpec:
        """Return `spec` with the held-out images removed from its indices."""
        indices = spec.indices
        if indices is None:
            indices = torch.arange(len(spec.labels), device=spec.labels.device)
        train_indices = indices[~self.memory.is_held_out(spec.images)[indices]]
        return replace(spec, indices=train_indices) if len(train_indices) else spec


def calibrate(
    task: Task, module: nn.Module, loss: Callable[[Batch], Tensor], images: Tensor, labels: Tensor
) -> None:
    """Fit the few parameters of `module` to held-out `images`, in a fixed number of steps."""
    task.fit(module, loss, images, labels, phase=CALIBRATION_PHASE)
