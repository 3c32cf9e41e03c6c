"""Choosing the workers on this machine."""

import math
import multiprocessing
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cilbench.execution.backends.cuda_streams import CudaStreamWorker
from cilbench.execution.backends.in_process import InProcessWorker, LocalSettings
from cilbench.execution.backends.processes import ProcessWorker, start_fork_server
from cilbench.execution.backends.worker import Worker
from cilbench.execution.options import ExecutionOptions
from cilbench.execution.resources import CpuAllocation, choose_stream_count
from cilbench.files import get_cache_directory
from cilbench.planning.jobs import Job
from cilbench.records.versions import has_local_code
from cilbench.registry.user_files import SourceBundle
from cilbench.runtime.cuda_streams import MAX_CONCURRENT_RUNS
from cilbench.runtime.device import Hardware
from cilbench.suites.schema import Suite


class LocalBackend:
    """Trains the runs of `suite` on this machine, as many at a time as `options` and the cores allow."""

    def __init__(self, suite: Suite, options: ExecutionOptions) -> None:
        self.options, self.shares_first_task = options, suite.share_first_task
        self.hardware = Hardware.choose(suite.device, suite.precision, suite.cuda_graphs)
        self.gpu_count = torch.cuda.device_count() if self.hardware.device.type == "cuda" else 0
        self.allocation = CpuAllocation.detect(options.jobs)
        self.first_task_directory = Path(tempfile.mkdtemp(dir=get_cache_directory("first-tasks")))

    def make_workers(self, jobs: Sequence[Job]) -> list[Worker]:
        """Return one worker for each run of `jobs` that may train at the same time, and at least one."""
        uses_streams = self.hardware.cuda_graphs and self.gpu_count == 1 and all(map(_is_built_in, jobs))
        choose_count = self._choose_stream_count if uses_streams else self._choose_job_count
        requested_count = self.options.jobs or choose_count(jobs)
        if requested_count == 1 or not jobs:
            return [InProcessWorker(self._make_settings(1))]
        count = min(requested_count, len(jobs))
        if uses_streams:
            count = min(count, MAX_CONCURRENT_RUNS)
            # The host lock lets one run at a time use the CPU, so each may take all cores.
            allocation = replace(self.allocation, requested_jobs=None, is_explicit=True)
            settings = replace(self._make_settings(count), allocation=allocation)
            return [CudaStreamWorker(settings) for _ in range(count)]

        settings = self._make_settings(count)
        workers: list[Worker] = [
            ProcessWorker(
                settings,
                gpu_index=index % self.gpu_count if self.gpu_count else None,
                imports_main=any(isinstance(job.plan.spec.source, type) for job in jobs),
            )
            for index in range(count)
        ]
        # This process trains while the others start, unless it has to load their strategies to save them.
        if self.options.jobs is None and not self.options.save_model:
            workers[0] = InProcessWorker(settings)
        return workers

    def close(self) -> None:
        """Delete the shared first tasks."""
        shutil.rmtree(self.first_task_directory, ignore_errors=True)

    def _choose_stream_count(self, jobs: Sequence[Job]) -> int:
        if self.options.debug or len(jobs) < 2:
            return 1
        free_bytes, _ = torch.cuda.mem_get_info()
        return choose_stream_count([job.plan for job in jobs], free_bytes)

    def _choose_job_count(self, jobs: Sequence[Job]) -> int:
        if not _may_choose_job_count(self.hardware, self.options) or not all(
            map(_is_loadable_by_workers, jobs)
        ):
            return 1
        return min(self.allocation.choose_job_count([job.plan for job in jobs]), len(jobs))

    def _make_settings(self, worker_count: int) -> LocalSettings:
        return LocalSettings(
            allocation=self.allocation,
            first_task_directory=self.first_task_directory if self.shares_first_task else None,
            concurrent_runs=math.ceil(worker_count / (self.gpu_count or 1)),
        )


def prepare_workers(suite: Suite, options: ExecutionOptions) -> None:
    """If `suite` is likely to use worker processes, let their imports run while this process plans it."""
    if options.ray or len(suite.strategies) * len(suite.budgets) * len(suite.replicates) == 1:
        return
    allocation, hardware = CpuAllocation.detect(options.jobs), Hardware.choose(suite.device, "fp32")
    if options.jobs:
        is_likely = options.jobs > 1 and hardware.device.type == "cpu"
    else:
        has_spare_cores = allocation.core_count > 1 and not allocation.is_explicit
        is_likely = has_spare_cores and _may_choose_job_count(hardware, options)
    if is_likely:
        start_fork_server()


def _may_choose_job_count(hardware: Hardware, options: ExecutionOptions) -> bool:
    return (
        hardware.device.type == "cpu"
        and not options.debug  # A debugger needs the strategy in this process.
        and multiprocessing.parent_process() is None  # Otherwise the caller divides the cores.
    )


def _is_built_in(job: Job) -> bool:
    """Return whether the strategy is a built-in one that no script has patched."""
    return not has_local_code(job.record)


def _is_loadable_by_workers(job: Job) -> bool:
    """Return whether a new process can load the same strategy without the calling script or notebook."""
    source = job.plan.spec.source
    return isinstance(source, SourceBundle) or (isinstance(source, str) and _is_built_in(job))
