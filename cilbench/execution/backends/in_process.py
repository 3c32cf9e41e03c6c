"""Training in the calling process."""

import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from cilbench.execution.backends.worker import Worker
from cilbench.execution.events import EventHandler
from cilbench.execution.job_runner import run_job
from cilbench.execution.resources import CpuAllocation
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record


@dataclass(frozen=True, kw_only=True)
class LocalSettings:
    """What all the workers of one command on this machine share."""

    allocation: CpuAllocation
    first_task_directory: Path | None
    concurrent_runs: int
    """The number of runs that train on one device at the same time."""

    def run_job(self, job: Job, checkpoint_path: Path, on_event: EventHandler) -> Record:
        """Continue `job` from `checkpoint_path` in the calling thread, with its share of the cores."""
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(self.allocation.choose_thread_count(job.plan))
        try:
            record = run_job(
                job,
                checkpoint_path,
                first_task_directory=self.first_task_directory,
                on_progress=on_event,
                on_task=on_event,
            )
        finally:
            torch.set_num_threads(previous_thread_count)
        record.environment["concurrent_runs"] = self.concurrent_runs
        return record


class InProcessWorker(Worker):
    """Runs jobs in the calling thread, under `settings`."""

    def __init__(self, settings: LocalSettings) -> None:
        self.settings = settings

    def run(
        self, job: Job, checkpoint_path: Path, *, on_event: EventHandler, stop_event: threading.Event
    ) -> Record:
        return self.settings.run_job(job, checkpoint_path, on_event)
