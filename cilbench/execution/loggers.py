"""Live logging to TensorBoard and to Weights & Biases."""

import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Protocol

from cilbench.errors import InputError, make_unknown_name_error
from cilbench.execution.events import CompletedTask, RunEvent
from cilbench.records import store
from cilbench.records.schema import Record, TaskRecord

TASK_FIELDS = (
    "accuracy",
    "top5_accuracy",
    "bytes",
    "exemplars",
    "train_seconds",
    "train_macs",
    "inference_macs",
)
TENSORBOARD_FLUSH_SECONDS = 5

Axis = Literal["step", "task"]


class Writer(Protocol):
    """One run's connection to a logging service."""

    def write(self, values: Mapping[str, float], axis: Axis, position: int) -> None:
        """Log `values` at `position`, a count of optimizer steps or of tasks as `axis` says."""

    def close(self, is_done: bool) -> None:
        """Flush and disconnect. `is_done` says whether the run finished all its tasks."""


class TensorBoardWriter:
    """Writes the run in `record` to `directory`/tensorboard."""

    def __init__(self, record: Record, directory: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run logs its earlier tasks again, and `purge_step` hides the interrupted attempt.
        self.writer = SummaryWriter(
            directory / "tensorboard" / store.format_run_name(record),
            purge_step=0,
            flush_secs=TENSORBOARD_FLUSH_SECONDS,
        )

    def write(self, values: Mapping[str, float], axis: Axis, position: int) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, position)
        if axis == "task":
            self.writer.flush()

    def close(self, is_done: bool) -> None:
        self.writer.close()


class WandbWriter:
    """Writes the run in `record` to a new W&B run, whose local files are in `directory`/wandb."""

    def __init__(self, record: Record, directory: Path) -> None:
        import wandb

        # By default wandb also uploads the command line, the git state and the console output.
        settings = wandb.Settings(console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True)
        planned_fields = record.model_dump(mode="json", exclude={"tasks", "status", "strategy_source"})
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "cilbench"),
            name=store.format_run_name(record),
            id=uuid.uuid4().hex,
            config=planned_fields,
            dir=directory,
            save_code=False,
            settings=settings,
            reinit="create_new",
        )
        self.defined_names: set[str] = set()

    def write(self, values: Mapping[str, float], axis: Axis, position: int) -> None:
        for name in values.keys() - self.defined_names:
            self.run.define_metric(name, step_metric=axis)
        self.defined_names.update(values)
        self.run.log({**values, axis: position})

    def close(self, is_done: bool) -> None:
        self.run.finish(exit_code=0 if is_done else 1)


WRITERS: dict[str, Callable[[Record, Path], Writer]] = {
    "tensorboard": TensorBoardWriter,
    "wandb": WandbWriter,
}
_open_lock = threading.Lock()


def check_loggers(names: Sequence[str]) -> None:
    """Raise InputError unless each of `names` is a logger that can start."""
    for name in names:
        if name not in WRITERS:
            raise make_unknown_name_error("logger", name, WRITERS)
    if "wandb" in names:
        import wandb

        try:
            if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
                wandb.login()  # Any prompt comes now, not in the middle of the suite.
        except wandb.Error as error:
            raise InputError(
                f"log includes wandb, which cannot log in ({error}); run `wandb login`, or set "
                "WANDB_MODE=offline"
            ) from error


class RunLogger:
    """Sends the events of the run in `record` to the loggers in `names`, with their files in `directory`.

    A logger that raises is reported through `warn` and dropped, so that it never fails the run.
    """

    def __init__(
        self, names: Sequence[str], record: Record, *, directory: Path, warn: Callable[[str], None]
    ) -> None:
        self.run_name, self.warn = store.format_run_name(record), warn
        self.writers: dict[str, Writer] = {}
        self.completed_steps, self.has_live_values = 0, False
        for name in dict.fromkeys(names):
            with self._drop_on_error(name), _open_lock:
                self.writers[name] = WRITERS[name](record, directory)

    def log_event(self, event: RunEvent) -> None:
        """Log training values by optimizer step, and a completed task's results by task number."""
        if isinstance(event, CompletedTask):
            if not self.has_live_values:
                self._write_recorded_values(event.record)
            self._write(_get_task_values(event.record), "task", event.index + 1)
            self.completed_steps += event.record.train_steps
            self.has_live_values = False
        elif event.values:
            self._write_training_values(event.values, event.step)
            self.has_live_values = True

    def close(self, *, is_done: bool) -> None:
        """Close every logger. `is_done` says whether the run finished all its tasks."""
        for name, writer in list(self.writers.items()):
            with self._drop_on_error(name):
                writer.close(is_done)

    def _write_recorded_values(self, task: TaskRecord) -> None:
        """Log the curves of a task that was trained by an earlier command, another run or a Ray node."""
        values_by_step: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for name, series in task.logs.items():
            for step, value in series:
                values_by_step[step][name] = value
        for step, values in sorted(values_by_step.items()):
            self._write_training_values(values, self.completed_steps + step)

    def _write_training_values(self, values: Mapping[str, float], step: int) -> None:
        self._write({f"train/{name}": value for name, value in values.items()}, "step", step)

    def _write(self, values: Mapping[str, float], axis: Axis, position: int) -> None:
        for name, writer in list(self.writers.items()):
            with self._drop_on_error(name):
                writer.write(values, axis, position)

    @contextmanager
    def _drop_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.writers.pop(name, None)
            self.warn(f"logging {self.run_name} to {name} failed: {error}")


def _get_task_values(task: TaskRecord) -> dict[str, float]:
    values = {name: value for name in TASK_FIELDS if (value := getattr(task, name)) is not None}
    return values | {f"accuracy/task {number}": value for number, value in enumerate(task.task_accuracies, 1)}
