"""Starting a run from the saved model of a finished run that had only its first tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cilbench.engine import checkpoint
from cilbench.engine.boundary import Boundary
from cilbench.engine.continuation import compute_continuation_key
from cilbench.errors import InputError
from cilbench.planning.jobs import Job
from cilbench.records.identity import compute_record_id
from cilbench.records.schema import Record
from cilbench.serialization.saved_model import SavedModel, get_model_path


def attach_saved_models(jobs: Sequence[Job], records: Iterable[Record], directory: Path) -> list[Job]:
    """Return `jobs`, each with the model in `directory` of the longest of `records` that it extends."""
    saved = [record for record in records if get_model_path(directory, record).exists()]
    saved.sort(key=lambda record: -len(record.tasks))

    def attach_model(job: Job) -> Job:
        earlier = next((record for record in saved if is_continuable(record, job.record)), None)
        return replace(job, earlier_model_path=get_model_path(directory, earlier)) if earlier else job

    return list(map(attach_model, jobs))


def is_continuable(stored: Record, planned: Record) -> bool:
    """Return whether the run of `planned` begins with all tasks of `stored`, with equal settings and code."""
    task_count, protocol = len(stored.tasks), planned.protocol
    if stored.status != "done" or task_count >= len(protocol.tasks) or not stored.tasks[-1].continuation_key:
        return False
    if protocol.imbalance_ratio > 1:  # A long tail's class sizes depend on the number of classes.
        return False
    prefix = {
        "tasks": protocol.tasks[:task_count],
        "domains": protocol.domains[:task_count],
        "class_order": stored.protocol.class_order,
    }
    shortened = planned.model_copy(
        update={"protocol": protocol.model_copy(update=prefix), "pooled_order": stored.pooled_order}
    )
    has_same_classes = planned.class_order[: len(stored.class_order)] == stored.class_order
    return has_same_classes and compute_record_id(shortened) == compute_record_id(stored)


def write_checkpoint(job: Job, checkpoint_path: Path) -> None:
    """Write the state in `job.earlier_model_path` to `checkpoint_path`, unless the job has a checkpoint.

    Nothing is written if the model is missing or damaged, or would not give an uninterrupted run's numbers.
    """
    if job.earlier_model_path is None or checkpoint_path.exists():
        return
    spec = job.plan.spec
    strategy_class = spec.load_strategy_class()
    try:
        model = SavedModel(job.earlier_model_path, strategy_class, job.hardware.device.type)
    except InputError:
        return
    if not is_continuable(model.record, job.record):
        return
    tasks, context = model.record.tasks, spec.make_context(job.hardware, job.pretrained_digest)
    boundary = Boundary(strategy_class, context)
    with boundary.module_state.isolate_state():
        boundary.module_state.update_state(model.module_state)
        if (
            compute_continuation_key(spec, len(tasks), boundary.store(model.strategy))
            != tasks[-1].continuation_key
        ):
            return
        # The weights are already decoded, and encoding them again could round them again.
        boundary.context = replace(context, encodings=replace(context.encodings, weights="fp32"))
        snapshot = boundary.store(model.strategy)
    # Only a run's last task has operating points.
    reused = {"trained_by_another_run": True, "operating_points": []}
    checkpoint.save(
        checkpoint_path, strategy_class, snapshot, [task.model_copy(update=reused) for task in tasks]
    )
