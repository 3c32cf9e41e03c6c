"""Training in an online stream, where a strategy asks for each optimizer step with `task.step`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.memory.buffer import Exemplars
from cilbench.training.augmentation import augment, normalize
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import FitSpec
from cilbench.training.losses import MASKED_LOGIT
from cilbench.training.optimizers import LearningRateTable
from cilbench.training.sampler import BatchSampler
from cilbench.training.step_log import StepLog
from cilbench.training.task import Task
from cilbench.training.trainables import find_trainable_modules
from cilbench.training.trainer import FitState, Trainer


class _FixedBatchSampler(BatchSampler):
    """Gives `Trainer.train_step` the one `batch`, in a sequence of `step_count` steps."""

    def __init__(self, batch: Batch, step_count: int) -> None:
        self.batch, self.step_count = batch, step_count

    def draw_batch(self, size: int) -> Batch:
        return self.batch


class OnlineTrainer(Trainer):
    """Takes single steps at a constant learning rate, in a task of `batch_count` batches.

    One optimizer lasts until the task ends, or until the strategy has other parameters to train.
    """

    def __init__(self, *, batch_count: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.batch_count = batch_count
        self._state: FitState | None = None
        self._parameter_ids: list[int] = []
        self._completed_steps = 0
        self._step_macs: dict[tuple[object, int], float] = {}

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The optimizer that `step` keeps between batches, or None before the first step."""
        return self._state.optimizer if self._state else None

    def fit(self, spec: FitSpec) -> None:
        """Train the phase `spec` on shuffled batches, since it never has the task's images to pair with."""
        super().fit(replace(spec, task_image_count=sys.maxsize))

    def step(self, spec: FitSpec, batch: Batch) -> None:
        """Take one optimizer step on `batch`, with the modules and the loss of `spec`."""
        for callback in self.callbacks:
            spec = callback.on_fit_start(spec)
        state = replace(self._get_state(spec), spec=spec, sampler=_FixedBatchSampler(batch, self.batch_count))
        batch_size, mac_counter = len(batch.labels), self.metrics.mac_counter
        # Counting is slow, so a step stands for the later ones with its loss and batch size.
        key = getattr(spec.loss, "__code__", type(spec.loss)), batch_size
        if key in self._step_macs:
            self.train_step(state, batch_size)
            mac_counter.macs += self._step_macs[key]
        else:
            earlier_macs = mac_counter.macs
            self.train_step(state, batch_size, mac_counter.count(1))
            self._step_macs[key] = mac_counter.macs - earlier_macs
        state.optimizer.zero_grad()
        self._completed_steps += 1
        self.end_step(state, self._completed_steps)

    def close_stream(self) -> None:
        """Report the values of the last steps, and drop the optimizer."""
        state, completed_steps = self._state, self._completed_steps
        if state and not state.step_log.is_due(completed_steps):
            self._report(state.step_log.read(completed_steps), state.callbacks, 1.0)
        self._state, self._step_log, self._completed_steps = None, None, 0

    def _get_state(self, spec: FitSpec) -> FitState:
        modules = nn.ModuleList([spec.network, *spec.extra_modules])
        parameters = [*modules.parameters(), *spec.extra_parameters]
        parameter_ids = [id(parameter) for parameter in parameters if parameter.requires_grad]
        if self._state is None or parameter_ids != self._parameter_ids:
            self.close_stream()
            modules.train()
            self._state, self._parameter_ids = self._make_state(spec), parameter_ids
            self._step_macs.clear()
        elif self._completed_steps == self.batch_count:  # The strategy takes several steps for a batch.
            device, self._completed_steps = self.context.hardware.device, 0
            self._state = replace(
                self._state,
                learning_rates=LearningRateTable(self._state.optimizer, [1.0] * self.batch_count, device),
                step_log=StepLog(self.batch_count, self.task_index, device),
                step_index=torch.zeros_like(self._state.step_index),
            )
        self._step_log = self._state.step_log
        return self._state


@dataclass(eq=False, kw_only=True)
class OnlineTask(Task):
    """A task of an online stream. Its `images` and `labels` are the batch in `observe`, and else empty."""

    trainer: OnlineTrainer
    strategy: Any
    """The strategy whose modules `step` trains."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._harness_attributes = {*vars(self), "_harness_attributes"} - {"decisions"}

    def get_strategy_attributes(self) -> dict[str, Any]:
        """Return `decisions`, and any attribute that the strategy has added to this task."""
        return {name: value for name, value in vars(self).items() if name not in self._harness_attributes}

    def step(self, loss: Callable[[Batch], Tensor], batch: Batch, replayed: Exemplars | None = None) -> None:
        """Take one optimizer step on a new augmented view of `batch`, followed by the exemplars `replayed`.

        It trains `network`, and the trainable modules and parameters on the strategy and in `scratch`.

        Args:
            loss: Maps the joined batch to a scalar tensor. `is_replay` marks the rows of `replayed`.
            batch: The argument of `observe`.
            replayed: A result of `memory.sample`.
        """
        joined = self._join_batches(batch, replayed)
        modules = find_trainable_modules(self.strategy, self.scratch)
        constant_phase = replace(self.phase, lr_schedule="milestones", milestones=())
        spec = FitSpec(
            network=getattr(self.strategy, "network", nn.Identity()),
            extra_modules=modules,
            loss=loss,
            # The optimizer outlives this batch, and so does the specification that it was made from.
            images=joined.raw_images.new_zeros(1, *joined.raw_images.shape[1:]),
            labels=joined.labels.new_zeros(1),
            phase=constant_phase.with_length(self.trainer.batch_count, "steps"),
            old_classes=self.old_classes,
            classes=self.classes,
            task_image_count=len(self.labels),
        )
        with self.hook_monitor.pause():
            self.trainer.step(spec, joined)

    def make_incoming_batch(self) -> Batch:
        """Return `images` and `labels` as the argument of `observe`, which is not augmented."""
        return Batch(
            images=normalize(self.images),
            labels=self.labels,
            indices=torch.arange(len(self.labels), device=self.device),
            raw_images=self.images,
            is_replay=torch.zeros_like(self.labels, dtype=torch.bool),
            _get_log_prior=partial(self._compute_log_prior, self.labels, 0),
        )

    def _join_batches(self, batch: Batch, replayed: Exemplars | None) -> Batch:
        new_count, fields = len(batch.labels), {}
        parts = [(batch.raw_images, batch.labels, batch.indices)]
        if replayed:
            if replayed.images is None:
                raise TypeError(
                    f"task.step got exemplars with only the fields {list(replayed.fields)}; expected images. "
                    'Return "images" from encode_exemplars too, or read the exemplars in the loss'
                )
            parts.append((replayed.images, replayed.labels, replayed.indices))
            fields = {
                name: torch.cat([values.new_zeros(new_count, *values.shape[1:]), values])
                for name, values in replayed.fields.items()
            }
        elif new_count == 1:
            # BatchNorm refuses one value per channel, which a single image can be pooled to.
            parts, new_count = parts * 2, 2
        raw_images, labels, indices = map(torch.cat, zip(*parts, strict=True))
        return Batch(
            images=normalize(augment(raw_images, self.recipe.augmentation)),
            labels=labels,
            indices=indices,
            raw_images=raw_images,
            is_replay=torch.arange(len(labels), device=self.device) >= new_count,
            fields=fields,
            _get_log_prior=partial(self._compute_log_prior, labels[:new_count], len(labels) - new_count),
        )

    def _compute_log_prior(self, new_labels: Tensor, replay_count: int) -> Tensor:
        """Return the log of the expected class frequencies, for exemplars that are drawn uniformly."""
        self.trainer.has_read_log_prior = True
        counts, stored_labels = (
            new_labels.bincount(minlength=self.classes).float(),
            self.strategy.memory.labels,
        )
        if replay_count:
            counts += (
                stored_labels.long().bincount(minlength=self.classes) * replay_count / len(stored_labels)
            )
        return (counts / counts.sum()).log().clamp(min=MASKED_LOGIT)
