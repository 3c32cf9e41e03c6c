"""The checks that a strategy must pass for its results to be meaningful, run on the digits data set."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cilbench.budgets.snapshot import Snapshot
from cilbench.engine import checkpoint
from cilbench.engine.boundary import Boundary
from cilbench.engine.evaluation import prepare_for_inference
from cilbench.engine.rng import SeedStages
from cilbench.errors import format_source_location
from cilbench.execution.backends.processes import get_process_context
from cilbench.execution.job_runner import Paused, run_job, run_job_until
from cilbench.files import get_cache_directory
from cilbench.planning.jobs import Job, make_jobs
from cilbench.planning.planner import make_plan
from cilbench.records.schema import Record
from cilbench.runtime.device import Hardware
from cilbench.suites.loader import load_suite
from cilbench.training.inference import infer

_DEFAULT_SETTINGS = {"backbone": "small4", "steps": 50, "validation": 0.2}
_ONLINE_SETTINGS = {"batch_size": 5}  # One pass over a task of digits needs small batches to learn.
EXEMPLAR_BYTES = 200 * 66
"""The budget beyond what the strategy's dry run needs: 200 digits with their labels."""
MIN_FIRST_TASK_ACCURACY = 50  # Twice chance.
COMPARED_IMAGE_COUNT = 8
SCORE_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """The outcome of the check `name` for the strategy named `strategy`."""

    strategy: str
    name: str
    error: str
    """Empty if the check passed."""
    traceback: str = ""
    """Of the exception that failed the check's run, if there was one."""


def check(source: str, settings: Mapping[str, Any] | None = None) -> Iterator[CheckResult]:
    """Yield the result of each check, for each strategy that the name or file `source` provides.

    `settings` override the keys of the quickstart suite.
    """
    # Narrower weights are rounded when they are stored, which the checks of restoring would report.
    fixed = {"strategy": source, "budget": "1TB", "weights": "fp32"}
    settings = dict(settings or {})
    defaults = _DEFAULT_SETTINGS | (_ONLINE_SETTINGS if settings.get("scenario") == "online" else {})
    suite = load_suite("quickstart", defaults | settings | fixed)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for job in make_jobs(suite, make_plan(suite), Hardware.choose("cpu", "fp32")):
            with tempfile.TemporaryDirectory(dir=get_cache_directory("checkpoints")) as directory:
                yield from _run_checks(_tighten_budget(job), Path(directory))
    finally:
        torch.set_num_threads(thread_count)


def _tighten_budget(job: Job) -> Job:
    plan = job.plan
    if not plan.spec.memory_budget.limit_bytes:
        return job
    memory_budget = replace(plan.spec.memory_budget, limit_bytes=plan.required_bytes + EXEMPLAR_BYTES)
    return replace(job, plan=replace(plan, spec=replace(plan.spec, memory_budget=memory_budget)))


def _run_checks(job: Job, directory: Path) -> Iterator[CheckResult]:
    make_result = partial(CheckResult, strategy=job.record.strategy)
    record = run_job(job, directory / "first")
    error = record.message if record.status != "done" else ""
    if record.status == "does-not-fit":
        error += ". It outgrew its dry run"
        if job.plan.spec.scenario_name != "online":  # There, scratch is billed too.
            error += ": keep what grows with the data in task.scratch"
    yield make_result(name="runs within its budget", error=error, traceback=record.traceback)
    if record.status != "done":
        return
    yield make_result(name="learns", error=_check_learning(record))
    error = _check_batch_independence(job, _load_snapshot(job, directory / "first"))
    yield make_result(name="predicts each image independently of its batch", error=error)
    expected = _summarize_run(job, record, directory / "first")

    def compare_rerun(*, name: str, run: Any, advice: str) -> CheckResult:
        rerun = run(job, directory / name)
        if rerun.status != "done":
            return make_result(name=name, error=f"{rerun.message}. {advice}", traceback=rerun.traceback)
        is_equal = _summarize_run(job, rerun, directory / name) == expected
        return make_result(name=name, error="" if is_equal else f"the results differ. {advice}")

    repeated = compare_rerun(
        name="repeats with the same seed",
        run=run_job,
        advice="Draw from the global generators of torch, NumPy or random, which are seeded, and keep "
        "nothing in files or other libraries",
    )
    yield repeated
    if repeated.error:
        return  # The other checks would fail for the same reason.
    yield compare_rerun(
        name="is unchanged by storing and restoring",
        run=partial(run_job, restores_state=False),
        advice="Something does not survive being stored: a gradient, a custom __getstate__, or the identity "
        "of an object. Keep it as a plain tensor, or rebuild it in before_task",
    )
    yield compare_rerun(
        name="is unchanged by a new process for each task",
        run=_run_in_new_processes,
        advice="It has state that the meter cannot see, such as in another library. Keep that on self, where "
        "it is billed",
    )


def _check_learning(record: Record) -> str:
    advice = "Check that loss depends on the labels, and that predict uses what was trained"
    class_count = 0
    for number, task in enumerate(record.tasks, 1):
        class_count += len(task.classes)
        minimum = MIN_FIRST_TASK_ACCURACY if number == 1 else 100 / class_count
        if (accuracy := task.task_accuracies[-1]) <= minimum:
            return (
                f"it scores {accuracy:.0f}% on task {number} just after training on it; expected over "
                f"{minimum:.0f}%. {advice}"
            )
    return ""


def _check_batch_independence(job: Job, snapshot: Snapshot) -> str:
    """Predict the same images in two batches of one size. Random draws for an index are then equal too."""
    strategy_class = job.plan.spec.load_strategy_class()
    boundary = Boundary(strategy_class, job.plan.spec.make_context(job.hardware, job.pretrained_digest))
    scenario = job.load_scenario()
    images = next(scenario.iterate_test_data(len(job.tasks) - 1)).images[: 8 * COMPARED_IMAGE_COUNT]
    other_images = images.clone()
    other_images[COMPARED_IMAGE_COUNT:] = images[-1]

    def predict(batch: Tensor) -> Tensor:
        SeedStages(job.record.seed).on_stage_start("evaluation", 0)
        strategy = prepare_for_inference(boundary.restore(snapshot), job.hardware)
        return infer(strategy.predict, batch, job.hardware)[:COMPARED_IMAGE_COUNT].float()

    with boundary.module_state.isolate_state():
        scores, other_scores = predict(images), predict(other_images)
    is_close = scores.isclose(other_scores, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE)
    if is_close.all():
        return ""
    return (
        f"predict{format_source_location(strategy_class.predict)} changes an image's scores by "
        f"{(scores - other_scores)[~is_close].abs().max():.3g} when the other images of its batch change; "
        "expected no change. Compute no statistics across the batch, and keep BatchNorm in evaluation mode"
    )


def _load_snapshot(job: Job, checkpoint_path: Path) -> Snapshot:
    snapshot, _ = checkpoint.load(checkpoint_path, job.plan.spec.load_strategy_class(), job.hardware.device)
    assert snapshot is not None, "a finished run has a checkpoint"
    return snapshot


def _summarize_run(job: Job, record: Record, checkpoint_path: Path) -> tuple[list, list[bytes]]:
    """Return the accuracy matrix, and the hashes of the final state's tensors."""
    blocks = _load_snapshot(job, checkpoint_path).blocks
    hashes = sorted(hashlib.sha256(block.numpy().data).digest() for block in blocks)
    return [task.task_accuracies for task in record.tasks], hashes


def _run_on_one_thread(job: Job, checkpoint_path: Path, task_limit: int) -> Record | Paused:
    torch.set_num_threads(1)
    return run_job_until(job, checkpoint_path, task_limit)


def _run_in_new_processes(job: Job, checkpoint_path: Path) -> Record:
    context = get_process_context()
    outcome: Record | Paused = Paused()
    task_limit = 0
    while isinstance(outcome, Paused):
        task_limit += 1
        with ProcessPoolExecutor(1, context) as process:
            outcome = process.submit(_run_on_one_thread, job, checkpoint_path, task_limit).result()
    return outcome
