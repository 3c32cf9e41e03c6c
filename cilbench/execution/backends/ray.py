"""Training on a Ray cluster, whose nodes need no shared disk.

Each remote call trains one task and returns the checkpoint. So the driver always holds the progress, and a
call whose worker died can be repeated on any node.
"""

import math
import os
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cilbench.data.images import CHUNK_BYTES
from cilbench.errors import InputError
from cilbench.execution.backends import ray_node
from cilbench.execution.backends.ray_node import TaskRequest, TaskResponse
from cilbench.execution.backends.worker import STOP_POLL_SECONDS, RunCancelled, Worker
from cilbench.execution.events import EventHandler
from cilbench.files import get_cache_directory, open_atomic
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record
from cilbench.records.versions import RECIPE_VERSIONS
from cilbench.registry.local_modules import is_user_file
from cilbench.runtime.device import Hardware
from cilbench.suites.schema import Suite

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise InputError("--ray needs Ray on every node: pip install ray") from error

MAX_RETRIES = 3
CLEANUP_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class ClusterAllocation:
    """The number of concurrent runs, and the options of each remote call."""

    job_count: int
    thread_count: int
    gpu_fraction: float
    reuses_processes: bool

    def get_remote_options(self) -> dict[str, Any]:
        """Return the arguments of `ray.remote`."""
        return {
            "num_cpus": self.thread_count,
            "num_gpus": self.gpu_fraction,
            "max_calls": 0 if self.reuses_processes else 1,
            # With any other value, Ray repeats a call that runs out of memory without limit.
            "max_retries": 0,
        }


def allocate_cluster(
    nodes: Sequence[Mapping[str, float]], *, uses_gpus: bool, job_count: int | None
) -> ClusterAllocation:
    """Divide the Ray resources in `nodes` between `job_count` runs: by default one per GPU, or per core."""
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        raise InputError("the Ray cluster has no node with a CPU; add a worker node")
    gpu_counts = [int(node.get("GPU", 0)) if uses_gpus else 0 for node in nodes]
    core_counts = [int(node["CPU"]) for node in nodes]
    gpu_count = sum(gpu_counts)
    job_count = job_count or gpu_count or sum(core_counts)
    return ClusterAllocation(
        job_count=job_count,
        thread_count=1 if gpu_count else max(min(sum(core_counts) // job_count, *core_counts), 1),
        gpu_fraction=math.floor(100 / math.ceil(job_count / gpu_count)) / 100 if gpu_count else 0,
        # A process stays on the first GPU that it used, whichever Ray assigns to its next call.
        reuses_processes=max(gpu_counts) <= 1,
    )


class RayBackend:
    """Trains the runs of `suite` on the cluster at `address`, `job_count` at a time if that is given."""

    def __init__(self, suite: Suite, *, address: str, job_count: int | None) -> None:
        _check_no_local_classes(suite)
        self.first_task_key = uuid.uuid4().hex if suite.share_first_task else ""
        self.uploads: dict[str, list[Any]] = {}
        """The object references of each cached file's chunks, by the file's path in the cache."""
        self.upload_lock = threading.Lock()
        self.owns_connection = not ray.is_initialized()
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(address, ignore_reinit_error=True, logging_level="error")
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"no Ray cluster at {address} ({error}); `ray start --head` starts one"
            ) from error
        try:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            self.allocation = allocate_cluster(nodes, uses_gpus=suite.device != "cpu", job_count=job_count)
            self.hardware = self._choose_hardware(suite)
        except BaseException:
            self._disconnect()
            raise
        self.train_task = ray.remote(**self.allocation.get_remote_options())(ray_node.train_task)

    def make_workers(self, jobs: Sequence[Job]) -> list[Worker]:
        """Return one worker for each run of `jobs` that may train at the same time, and at least one."""
        return [RayWorker(self) for _ in range(max(min(self.allocation.job_count, len(jobs)), 1))]

    def upload_files(self, paths: Mapping[str, Path]) -> None:
        """Put the files in `paths` in the object store, under their keys, unless they are there."""
        with self.upload_lock:
            for name in paths.keys() - self.uploads.keys():
                with paths[name].open("rb") as stream:
                    chunks = iter(partial(stream.read, CHUNK_BYTES), b"")
                    self.uploads[name] = [ray.put(chunk) for chunk in chunks]

    def close(self) -> None:
        """Delete the shared first tasks on every node, and disconnect."""
        if self.first_task_key:
            delete = ray.remote(num_cpus=0)(ray_node.delete_first_tasks)
            calls = [
                delete.options(
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
                ).remote(self.first_task_key)
                for node in ray.nodes()
                if node["Alive"]
            ]
            ray.wait(calls, num_returns=len(calls), timeout=CLEANUP_TIMEOUT_SECONDS)
        self._disconnect()

    def _choose_hardware(self, suite: Suite) -> Hardware:
        """Ask a worker, since the driver may be a login node with other hardware."""
        choose = ray.remote(**self.allocation.get_remote_options())(ray_node.choose_hardware)
        try:
            return ray.get(choose.remote(suite.device, suite.precision, suite.cuda_graphs))
        except ray.exceptions.RayError as error:
            raise InputError(f"the Ray workers cannot run cilbench: {describe_ray_error(error)}") from error

    def _disconnect(self) -> None:
        if self.owns_connection:
            ray.shutdown()


class RayWorker(Worker):
    """Runs a job on the cluster of `backend`, with one remote call for each task."""

    def __init__(self, backend: RayBackend) -> None:
        self.backend = backend

    def run(
        self, job: Job, checkpoint_path: Path, *, on_event: EventHandler, stop_event: threading.Event
    ) -> Record:
        checkpoint, task_index = checkpoint_path.read_bytes() if checkpoint_path.exists() else b"", 0
        while True:
            request = TaskRequest(
                job=job,
                checkpoint=checkpoint,
                task_index=task_index,
                first_task_key=self.backend.first_task_key,
                thread_count=self.backend.allocation.thread_count,
                recipe_versions=RECIPE_VERSIONS,
            )
            try:
                response = self._send_with_retries(request, stop_event)
            except ray.exceptions.RayError as error:
                record = job.make_failed_record(f"Ray: {describe_ray_error(error)}")
                return record.model_copy(update={"traceback": str(error)})
            if checkpoint := response.checkpoint:
                with open_atomic(checkpoint_path) as stream:
                    stream.write(checkpoint)
            if task := response.completed_task:
                on_event(task)
            if isinstance(response.outcome, Record):
                return response.outcome
            task_index += 1

    def _send_with_retries(self, request: TaskRequest, stop_event: threading.Event) -> TaskResponse:
        cache_directory = get_cache_directory(".")
        paths = {str(path.relative_to(cache_directory)): path for path in request.job.cached_files}
        retry_count = 0
        while True:
            uploads = {name: self.backend.uploads.get(name) for name in paths}
            try:
                response = _wait_for_result(self.backend.train_task.remote(request, uploads), stop_event)
            except ray.exceptions.RayError as error:
                # A RayTaskError is an exception in the call. Any other means that its process or node died.
                if isinstance(error, ray.exceptions.RayTaskError) or retry_count == MAX_RETRIES:
                    raise
                retry_count += 1
                continue
            if response is not None:
                return response
            self.backend.upload_files(paths)  # Only on request, since the data may be many gigabytes.


def _wait_for_result(reference: Any, stop_event: threading.Event) -> Any:
    try:
        while not ray.wait([reference], timeout=STOP_POLL_SECONDS)[0]:
            if stop_event.is_set():
                raise RunCancelled
    except BaseException:
        ray.cancel(reference, force=True)
        raise
    return ray.get(reference)


def describe_ray_error(error: Exception) -> str:
    """Return one line about `error`, or about the exception in a remote call that it wraps."""
    cause = getattr(error, "cause", None) or error
    return ": ".join([type(cause).__name__, *str(cause).strip().splitlines()[:1]])


def _check_no_local_classes(suite: Suite) -> None:
    for strategy in suite.strategies:
        if isinstance(strategy, type):
            file_name = vars(sys.modules[strategy.__module__]).get("__file__", "prompt")
            if is_user_file(file_name):
                raise InputError(
                    f"to run {strategy.__name__} on Ray, give the path of its file, not the class"
                )
