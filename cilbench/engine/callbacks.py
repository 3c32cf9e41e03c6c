"""Hooks into the task loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

# These strings are seed material: changing one changes every result.
Stage = Literal["construction", "growth", "training", "boundary", "evaluation"]
TRAINING_PROGRESS_FRACTION = 0.95


class RunCallback:
    """Observes a run. Every method does nothing by default."""

    def on_stage_start(self, stage: Stage, task_index: int) -> None:
        """Run before each `stage` of the task numbered `task_index` from 0."""

    def on_train_start(self, strategy: Strategy, task: Task) -> None:
        """Run after `before_task`. This is the time to add callbacks to `task.trainer`."""

    def on_task_end(self, strategy: Strategy, task: Task) -> None:
        """Run after the boundary, with the very objects that were trained."""


@dataclass(frozen=True, kw_only=True)
class ProgressUpdate:
    """The state of a run in progress."""

    completed_tasks: float
    """The number of finished tasks, plus the finished fraction of the current training phase."""
    step: int = 0
    """The number of optimizer steps since the start of the run."""
    values: dict[str, float] = field(default_factory=dict)
    """The mean loss and the means of the strategy's logged values since the last update."""


ProgressHandler = Callable[[ProgressUpdate], None]


class ReportProgress(TrainerCallback):
    """Sends the trainer's values to `handler`, for a task that follows `earlier_steps` optimizer steps."""

    def __init__(self, handler: ProgressHandler, *, task_index: int, earlier_steps: int) -> None:
        self.handler, self.task_index, self.earlier_steps = handler, task_index, earlier_steps

    def on_log(self, values: dict[str, float], step: int, phase_fraction: float) -> None:
        """Call the handler."""
        completed_tasks = self.task_index + TRAINING_PROGRESS_FRACTION * phase_fraction
        self.handler(
            ProgressUpdate(completed_tasks=completed_tasks, step=self.earlier_steps + step, values=values)
        )
