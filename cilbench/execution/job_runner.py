"""Running one job in this process, and turning its outcome into a record."""

import platform
import shutil
import subprocess
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from cilbench.budgets.memory_budget import DoesNotFitError
from cilbench.engine.callbacks import ProgressHandler, ProgressUpdate, RunCallback
from cilbench.engine.runner import Runner
from cilbench.execution import continuation
from cilbench.execution.events import CompletedTask, RunEvent
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record, compute_digest
from cilbench.registry.user_files import describe_error
from cilbench.runtime.device import Hardware

_PACKAGES = ("cilbench", "torch", "torchvision", "avalanche-lib", "numpy", "pillow")


@dataclass(frozen=True, kw_only=True)
class Paused:
    """The outcome of a run that stopped at its `task_limit`, and can continue from its checkpoint."""


def _ignore_event(event: RunEvent) -> None:
    pass


def run_job(
    job: Job,
    checkpoint_path: Path,
    *,
    first_task_directory: Path | None = None,
    on_progress: ProgressHandler = _ignore_event,
    on_task: Callable[[CompletedTask], None] = _ignore_event,
    callbacks: Sequence[RunCallback] = (),
    restores_state: bool = True,
    task_limit: int | None = None,
) -> Record:
    """Continue `job` from `checkpoint_path` until `task_limit` tasks are done, or to the end.

    An exception becomes a failed record. `on_task` receives each task's record, those from the checkpoint
    included. The other arguments are those of `Runner`.
    """
    record = job.record.model_copy(
        update={
            "tasks": [],
            "environment": _describe_environment(job.hardware),
            "started_at": datetime.now(UTC),
        }
    )
    has_trained = False

    def report_progress(update: ProgressUpdate) -> None:
        nonlocal has_trained
        has_trained = True
        on_progress(update)

    try:
        continuation.write_checkpoint(job, checkpoint_path)
        runner = Runner(
            spec=job.plan.spec,
            scenario=job.load_scenario(),
            seed=record.seed,
            hardware=job.hardware,
            checkpoint_path=checkpoint_path,
            on_progress=report_progress,
            pretrained_digest=job.pretrained_digest,
            first_task_directory=first_task_directory and _make_order_directory(first_task_directory, job),
            callbacks=callbacks,
            restores_state=restores_state,
        )
        with closing(runner.run_tasks()) as tasks:
            for index, task in enumerate(islice(tasks, task_limit)):
                record.tasks.append(task)
                on_task(CompletedTask(index=index, record=task, is_restored=not has_trained))
    except DoesNotFitError as error:
        record.status, record.message = "does-not-fit", f"after task {len(record.tasks) + 1}, {error}"
    except (Exception, SystemExit) as error:
        record.status, record.message = "failed", describe_error(error)
        record.error_type, record.traceback = type(error).__name__, traceback.format_exc()
    else:
        record.status = "done"
    return record


def run_job_until(job: Job, checkpoint_path: Path, task_limit: int, **settings: Any) -> Record | Paused:
    """Call `run_job` with `settings`, and return Paused if tasks remain after the first `task_limit`."""
    record = run_job(job, checkpoint_path, task_limit=task_limit, **settings)
    return Paused() if record.status == "done" and len(record.tasks) < len(job.tasks) else record


def _make_order_directory(first_task_directory: Path, job: Job) -> Path:
    """Return the subdirectory for the class order of `job`, since each order has its own first task."""
    directory = first_task_directory / compute_digest(job.tasks)
    directory.mkdir(exist_ok=True)
    return directory


def _describe_environment(hardware: Hardware) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        "device": hardware.device.type,
        "device_name": hardware.name,
        "threads": torch.get_num_threads(),
        "cuda_graphs": hardware.cuda_graphs,
        "commit": _find_commit(),
    }


@cache
def _find_commit() -> str | None:
    """Return the git commit of cilbench if it runs from a checkout, and otherwise None."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    process = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True)
    return process.stdout.strip() if process.returncode == 0 else None
