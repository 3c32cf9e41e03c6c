"""The interface between the scheduler and its backends."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from cilbench.execution.events import EventHandler
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record
from cilbench.runtime.device import Hardware

STOP_POLL_SECONDS = 0.2


class RunCancelled(BaseException):
    """Ends a run without a record. It is no Exception, which would be recorded as the run's failure."""


class Worker(ABC):
    """Runs one job at a time. All its methods are called from one thread."""

    def start(self) -> None:  # noqa: B027
        """Block until a job can start without delay."""

    @abstractmethod
    def run(
        self, job: Job, checkpoint_path: Path, *, on_event: EventHandler, stop_event: threading.Event
    ) -> Record:
        """Continue `job` from `checkpoint_path`, and return its record.

        `on_event` raises RunCancelled once `stop_event` is set. A worker that waits for another process
        must poll `stop_event`, and raise the same.
        """

    def close(self) -> None:  # noqa: B027
        """Release the worker's resources."""


class Backend(Protocol):
    """A source of workers."""

    hardware: Hardware
    """The device and precision of the workers."""

    def make_workers(self, jobs: Sequence[Job]) -> list[Worker]:
        """Return one worker for each run of `jobs` that may train at the same time, and at least one."""

    def close(self) -> None:
        """Delete temporary files and disconnect."""
