"""What a run in progress reports to the scheduler."""

from collections.abc import Callable
from dataclasses import dataclass

from cilbench.engine.callbacks import ProgressUpdate
from cilbench.records.schema import TaskRecord


@dataclass(frozen=True, kw_only=True)
class CompletedTask:
    """The `record` of the task numbered `index` from 0."""

    index: int
    record: TaskRecord
    is_restored: bool
    """Whether it comes from the checkpoint of an earlier command."""


RunEvent = ProgressUpdate | CompletedTask
EventHandler = Callable[[RunEvent], None]
