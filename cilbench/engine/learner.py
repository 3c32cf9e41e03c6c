"""The task loop, which runs, dry runs and `as_avalanche` all use."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.budgets import image_codec
from cilbench.budgets.memory_budget import UNLIMITED_BUDGET, MemoryBudget
from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.boundary import Boundary
from cilbench.engine.callbacks import RunCallback, Stage
from cilbench.engine.hooks import StrategyHooks, watch_hook
from cilbench.engine.online import AnytimeAccuracies, OnlineFeeder, OnlineStream
from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.domain_buffer import DomainReplayBuffer
from cilbench.memory.encoded_buffer import EncodedReplayBuffer
from cilbench.records.schema import convert_decisions
from cilbench.training.context import RunContext
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.metrics import TrainingMetrics
from cilbench.training.online import OnlineTask, OnlineTrainer
from cilbench.training.strategy import Strategy, apply_options, has_capability
from cilbench.training.task import Task
from cilbench.training.trainables import find_instances
from cilbench.training.trainer import NoOpTrainer, Trainer


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """The input of one task. The fields have the meanings of `Task`'s."""

    index: int
    old_classes: int
    classes: int
    images: Tensor
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """What remains of a task after its boundary."""

    snapshot: Snapshot | None
    """The stored state, or None if the task was run without a budget to meter it against."""
    metrics: TrainingMetrics
    decisions: dict[str, Any]
    overhead_seconds: float
    """The time for growth, codecs, exemplar selection and metering."""
    has_read_budget: bool
    """Whether the budget may have changed more than the number of exemplars."""
    anytime_accuracies: AnytimeAccuracies = field(default_factory=list)


TrainFunction = Callable[[Strategy, Task], None]


def train_strategy(strategy: Strategy, task: Task) -> None:
    """Call the `train` hook of `strategy`, and time it."""
    with task.trainer.metrics.time_training(), watch_hook(strategy, task, is_train_hook=True):
        strategy.train(task)


class Learner:
    """Owns a strategy and takes it through tasks.

    Args:
        options: Values for the strategy's options.
        callbacks: Observers of the stages.
        extra_plugins: Avalanche plugins beside the strategy's own. They are neither stored nor billed.
        skips_steps: If set, `task.fit` takes no optimizer steps.
    """

    def __init__(
        self,
        *,
        strategy_class: type[Strategy],
        options: Mapping[str, Any],
        context: RunContext,
        callbacks: Sequence[RunCallback] = (),
        extra_plugins: Sequence[Any] = (),
        skips_steps: bool = False,
    ) -> None:
        self.context, self.callbacks = context, callbacks
        self.extra_plugins, self.skips_steps = extra_plugins, skips_steps
        self.boundary = Boundary(strategy_class, context)
        self.start_stage("construction", 0)
        self.strategy = strategy_class()
        apply_options(self.strategy, options)
        self.strategy.memory = _make_replay_buffer(context)

    def run_task(
        self,
        data: TaskData,
        memory_budget: MemoryBudget | None,
        *,
        train: TrainFunction = train_strategy,
        trainer_callbacks: Sequence[TrainerCallback] = (),
        stream: OnlineStream | None = None,
    ) -> TaskResult:
        """Grow the strategy, train it with `train`, and store it within `memory_budget`.

        With no `memory_budget`, the task ends after `after_task`: nothing is selected or stored. In an online
        scenario, the strategy's `observe` takes the place of `train`, and gets the batches of `stream`. By
        default those follow the order of `data`.
        """
        start = time.perf_counter()
        task = self.begin_task(data, trainer_callbacks)
        metrics = task.trainer.metrics
        for callback in self.callbacks:
            callback.on_train_start(self.strategy, task)
        overhead_seconds = time.perf_counter() - start - metrics.train_seconds

        self.start_stage("training", task.index)
        feeder = None
        if not isinstance(task, OnlineTask):
            train(self.strategy, task)
        start, train_seconds = time.perf_counter(), metrics.train_seconds
        if isinstance(task, OnlineTask):  # Its metering and evaluations are overhead.
            feeder = self._feed_stream(task, data, memory_budget or UNLIMITED_BUDGET, stream)

        self.start_stage("boundary", task.index)
        with watch_hook(self.strategy, task):
            self.strategy.after_task(task)
        snapshot = None
        if memory_budget and feeder:
            snapshot = feeder.close_task(self.strategy, task)
        elif memory_budget:
            snapshot = self.boundary.close_task(self.strategy, task, data.images, memory_budget)
        _check_settings_took_effect(self.strategy, task)
        for callback in self.callbacks:
            callback.on_task_end(self.strategy, task)
        # A phase of training at the boundary is not overhead.
        overhead_seconds += time.perf_counter() - start - (metrics.train_seconds - train_seconds)
        return TaskResult(
            snapshot=snapshot,
            metrics=metrics,
            decisions=convert_decisions(task.decisions),
            overhead_seconds=overhead_seconds,
            has_read_budget=task.has_read_budget or feeder is not None,
            anytime_accuracies=feeder.anytime_accuracies if feeder else [],
        )

    def _feed_stream(
        self, task: OnlineTask, data: TaskData, memory_budget: MemoryBudget, stream: OnlineStream | None
    ) -> OnlineFeeder:
        if stream is None:
            batches = torch.arange(len(data.labels)).split(self.context.recipe.batch_size)
            # A built-in strategy has its full size after one step, which a dry run therefore takes.
            stream = OnlineStream(batches=batches[:1] if self.skips_steps else batches)
        feeder = OnlineFeeder(
            strategy=self.strategy,
            task=task,
            boundary=self.boundary,
            memory_budget=memory_budget,
            make_task_copy=partial(self._make_online_task, _remove_images(data), callbacks=(), batch_count=1),
        )
        feeder.feed_stream(data.images, data.labels, stream)
        return feeder

    def begin_task(self, data: TaskData, trainer_callbacks: Sequence[TrainerCallback] = ()) -> Task:
        """Make the task for `data`, give it to the strategy, and call `before_task`."""
        self.start_stage("growth", data.index)
        self.boundary.class_count = data.classes
        self.strategy.memory.begin_task(data.index, data.classes)
        self.strategy.task = task = self.make_task(data, trainer_callbacks)
        with watch_hook(self.strategy, task):
            self.strategy.before_task(task)
        # Plugins are made after the network, since some take it as an argument.
        if data.index == 0 and (plugins := list(self.strategy.make_plugins())):
            from cilbench.training.avalanche.plugin_support import check_plugin

            for plugin in plugins:
                check_plugin(plugin)
            self.strategy.avalanche_plugins = plugins
        return task

    def make_task(self, data: TaskData, trainer_callbacks: Sequence[TrainerCallback]) -> Task:
        """Return the strategy's view of `data`, with a new trainer that has `trainer_callbacks`."""
        if self.context.scenario.name == "online":
            batch_count = math.ceil(len(data.labels) / self.context.recipe.batch_size)
            return self._make_online_task(
                _remove_images(data), self.strategy, callbacks=trainer_callbacks, batch_count=batch_count
            )
        images = data.images
        if self.context.encodings.is_lossy and len(self.strategy.memory):
            # If only exemplars had a codec's artifacts, the network would learn that they mean an old class.
            images = image_codec.apply_codec(images, self.context.encodings)
        settings: dict[str, Any] = {
            "context": self.context,
            "task_index": data.index,
            "callbacks": [StrategyHooks(self.strategy), *trainer_callbacks],
            "supports_cuda_graph": has_capability(type(self.strategy), "supports_cuda_graph"),
        }
        trainer: Trainer
        if self.skips_steps:
            trainer = NoOpTrainer(**settings)
        elif self.extra_plugins or type(self.strategy).make_plugins is not Strategy.make_plugins:
            from cilbench.training.avalanche.plugin_trainer import AvalanchePluginTrainer

            trainer = AvalanchePluginTrainer(
                get_plugins=lambda: [*self.strategy.avalanche_plugins, *self.extra_plugins],
                images=images,
                labels=data.labels,
                **settings,
            )
        else:
            trainer = Trainer(**settings)
        return Task(images=images, trainer=trainer, **self._get_task_fields(data, self.strategy))

    def _make_online_task(
        self, data: TaskData, strategy: Strategy, *, callbacks: Sequence[TrainerCallback], batch_count: int
    ) -> OnlineTask:
        if type(strategy).make_plugins is not Strategy.make_plugins:
            raise TypeError(
                f"{strategy.name} overrides make_plugins; expected no plugins in an online scenario, since "
                "they need a task's whole data set"
            )
        trainer = OnlineTrainer(
            context=self.context,
            task_index=data.index,
            callbacks=[StrategyHooks(strategy), *callbacks],
            supports_cuda_graph=has_capability(type(strategy), "supports_cuda_graph"),
            batch_count=batch_count,
        )
        return OnlineTask(
            images=data.images, trainer=trainer, strategy=strategy, **self._get_task_fields(data, strategy)
        )

    def _get_task_fields(self, data: TaskData, strategy: Strategy) -> dict[str, Any]:
        return {
            "index": data.index,
            "old_classes": data.old_classes,
            "classes": data.classes,
            "labels": data.labels,
            "get_strategy_modules": partial(find_instances, nn.Module, strategy),
            "measure_strategy": partial(self.boundary.measure_ledger, strategy),
        }

    def start_stage(self, stage: Stage, task_index: int) -> None:
        """Tell the callbacks that `stage` of the task numbered `task_index` begins."""
        for callback in self.callbacks:
            callback.on_stage_start(stage, task_index)

    def restore(self, snapshot: Snapshot) -> None:
        """Continue from a new copy of `snapshot`."""
        self.strategy = self.boundary.restore(snapshot)


def _remove_images(data: TaskData) -> TaskData:
    """Return `data` with no rows. They are copied, since a view would keep every image reachable."""
    return replace(data, images=data.images[:0].clone(), labels=data.labels[:0].clone())


def _check_settings_took_effect(strategy: Strategy, task: Task) -> None:
    trainer = task.trainer
    if strategy.avalanche_plugins and not trainer.phase_count:
        raise TypeError(
            f"{strategy.name}.make_plugins() returned {len(strategy.avalanche_plugins)} plugins, but "
            f"task.fit() was not called in task {task.index + 1}. Plugins run only inside task.fit()"
        )
    has_trained = trainer.metrics.steps > 0 and not trainer.metrics.is_reused
    if strategy.logit_adjustment and has_trained and not trainer.has_read_log_prior and task.index > 0:
        raise TypeError(
            f"{strategy.name} has logit_adjustment set, but no loss read batch.log_prior in task "
            f"{task.index + 1}. Pass the logits through self.adjust_logits(logits, batch), or turn it off"
        )


def _make_replay_buffer(context: RunContext) -> ReplayBuffer:
    shape, device = context.scenario.image_shape, context.hardware.device
    is_raw = context.encodings.exemplars == "raw"
    buffer = ReplayBuffer(shape, device) if is_raw else EncodedReplayBuffer(shape, device, context.encodings)
    return DomainReplayBuffer(buffer) if context.scenario.name == "domain-incremental" else buffer
