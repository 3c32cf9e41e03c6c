"""The functions that run on the nodes of a Ray cluster."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from cilbench.execution.events import CompletedTask
from cilbench.execution.job_runner import Paused, run_job_until
from cilbench.files import get_cache_directory, open_atomic
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record
from cilbench.records.versions import RECIPE_VERSIONS
from cilbench.registry.user_files import SourceBundle
from cilbench.runtime.device import Hardware


@dataclass(frozen=True, kw_only=True)
class TaskRequest:
    """Asks a node to continue `job` from `checkpoint` through the task numbered `task_index` from 0."""

    job: Job
    checkpoint: bytes
    task_index: int
    first_task_key: str
    """Names the node's directory of shared first tasks. It is empty if they are not shared."""
    thread_count: int
    recipe_versions: Mapping[str, int]
    """Those of the driver."""


@dataclass(frozen=True, kw_only=True)
class TaskResponse:
    """The state of a job after a `TaskRequest`. `completed_task` is None if the task failed."""

    outcome: Record | Paused
    checkpoint: bytes
    completed_task: CompletedTask | None


def choose_hardware(device: str, precision: str, cuda_graphs: bool) -> Hardware:
    """Resolve the suite keys `device`, `precision` and `cuda_graphs` on this node."""
    return Hardware.choose(device, precision, cuda_graphs)


def train_task(request: TaskRequest, uploads: Mapping[str, list[Any] | None]) -> TaskResponse | None:
    """Answer `request`, or return None if this node lacks a file that has not been uploaded.

    `uploads` maps the cache path of each of the job's files to the references of its chunks, or to None.
    """
    if request.recipe_versions != RECIPE_VERSIONS:
        raise RuntimeError(
            f"a node has the recipe versions {RECIPE_VERSIONS}, expected {request.recipe_versions}; "
            "install the driver's version of cilbench on every node"
        )
    if not all(_download_file(get_cache_directory(".") / name, chunks) for name, chunks in uploads.items()):
        return None
    torch.set_num_threads(request.thread_count)
    job, key = request.job, request.first_task_key
    if isinstance(job.plan.spec.source, SourceBundle):
        spec = replace(job.plan.spec, source=job.plan.spec.source.copy_to_cache())
        job = replace(job, plan=replace(job.plan, spec=spec))
    tasks: list[CompletedTask] = []
    with tempfile.TemporaryDirectory(dir=get_cache_directory("checkpoints")) as directory:
        checkpoint_path = Path(directory, "checkpoint")
        checkpoint_path.write_bytes(request.checkpoint)
        outcome = job.check_worker_source() or run_job_until(
            job,
            checkpoint_path,
            request.task_index + 1,
            first_task_directory=get_cache_directory(f"first-tasks/{key}") if key else None,
            on_task=tasks.append,
        )
        return TaskResponse(
            outcome=outcome,
            checkpoint=checkpoint_path.read_bytes(),
            completed_task=tasks[-1] if len(tasks) > request.task_index else None,
        )


def delete_first_tasks(first_task_key: str) -> None:
    """Delete this node's shared first tasks of the command with `first_task_key`."""
    shutil.rmtree(get_cache_directory("first-tasks") / first_task_key, ignore_errors=True)


def _download_file(path: Path, chunks: list[Any] | None) -> bool:
    """Write `chunks` to `path` unless it exists, and return whether it exists afterwards."""
    import ray

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if chunks is not None and not path.exists():
            with open_atomic(path) as stream:
                for chunk in chunks:
                    stream.write(ray.get(chunk))
    return path.exists()
