"""Progress on stderr: bars in a terminal, and a line for each task in a log file."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from cilbench.engine.callbacks import ProgressUpdate
from cilbench.execution.events import CompletedTask
from cilbench.records.schema import Record
from cilbench.reporting.summary import format_budget, format_outcome, format_strategy_name


@dataclass(kw_only=True)
class _ActiveRun:
    bar: TaskID
    completed_tasks: float = 0.0


class ProgressReporter:
    """A context that shows the progress of `runs`, which may report from several threads.

    Args:
        reused_count: The number of other runs, which already have records.
        is_enabled: If false, nothing is printed.
    """

    def __init__(self, runs: list[Record], reused_count: int, is_enabled: bool) -> None:
        self.console = Console(stderr=True, quiet=not is_enabled, markup=False, highlight=False, emoji=False)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            disable=not (is_enabled and self.console.is_terminal),
        )
        task_count = sum(len(run.protocol.tasks) for run in runs if run.status != "does-not-fit")
        self.overall_bar = self.bars.add_task(f"{len(runs)} runs", total=task_count, status="")
        self.active_runs: dict[str, _ActiveRun] = {}
        self.start_time: float | None = None
        self.timed_tasks = 0.0
        self.lock = threading.Lock()
        if reused_count:
            self.log(f"{reused_count} of {reused_count + len(runs)} runs are already recorded")

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.bars.stop()

    def log(self, text: str) -> None:
        """Print the line `text` above the bars."""
        self.console.print(text, soft_wrap=True)

    def advance(self, run: Record, update: ProgressUpdate) -> None:
        """Move the bar of `run` to `update`, and show the update's values beside it."""
        with self.lock:
            state = self._move_bar(run, update.completed_tasks, is_timed=True)
            if update.values:
                self.bars.update(state.bar, status=_format_values(update.values))

    def complete_task(self, run: Record, task: CompletedTask) -> None:
        """Show that `task` of `run` has ended. In a log file, print its accuracy and last training values."""
        with self.lock:
            self._move_bar(run, task.index + 1, is_timed=not task.is_restored)
            if not self.console.is_terminal and not task.is_restored:
                values = {name: series[-1][1] for name, series in task.record.logs.items()}
                parts = [
                    f"task {task.index + 1} of {len(run.protocol.tasks)}",
                    f"accuracy {task.record.accuracy:.1f}",
                    _format_values(values),
                    self._format_remaining_time(),
                ]
                self.log(f"{_format_title(run)}: {'; '.join(filter(None, parts))}")

    def finish(self, run: Record) -> None:
        """Replace the bar of `run` with a line that gives its outcome."""
        with self.lock:
            if state := self.active_runs.pop(run.id, None):
                self.bars.remove_task(state.bar)
                self.bars.advance(self.overall_bar, len(run.protocol.tasks) - state.completed_tasks)
            self.log(f"{_format_title(run)}: {format_outcome(run)}")

    def _move_bar(self, run: Record, completed_tasks: float, *, is_timed: bool) -> _ActiveRun:
        if run.id not in self.active_runs:
            bar = self.bars.add_task(_format_title(run), total=len(run.protocol.tasks), status="")
            self.active_runs[run.id] = _ActiveRun(bar=bar)
        state = self.active_runs[run.id]
        increment = max(completed_tasks - state.completed_tasks, 0)  # A task's later phases count from 0.
        state.completed_tasks += increment
        if is_timed and self.start_time is None:
            self.start_time = monotonic()
        elif is_timed:
            self.timed_tasks += increment
        self.bars.update(state.bar, completed=state.completed_tasks)
        self.bars.advance(self.overall_bar, increment)
        self.bars.update(self.overall_bar, status=self._format_remaining_time())
        return state

    def _format_remaining_time(self) -> str:
        """Extrapolate from the whole command, since Rich's estimate uses only the last 30 seconds."""
        remaining_tasks = self.bars.tasks[0].remaining or 0
        if self.start_time is None or not self.timed_tasks or round(remaining_tasks, 6) <= 0:
            return ""
        seconds = (monotonic() - self.start_time) * remaining_tasks / self.timed_tasks
        return f"about {timedelta(seconds=round(seconds))} left in all"


def _format_title(record: Record) -> str:
    budget = record.budget_label or format_budget(record.budget_bytes)
    return f"{format_strategy_name(record)}, {budget}, {record.replicate}"


def _format_values(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
