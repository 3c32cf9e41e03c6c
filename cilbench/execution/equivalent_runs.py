"""Training a run once for all the budgets at which it would be identical."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cilbench.budgets.forms import ExemplarBudget
from cilbench.planning.jobs import Job
from cilbench.planning.run_plan import RunPlan
from cilbench.records.identity import compute_record_id
from cilbench.records.schema import Record, TaskRecord


class EquivalentRuns:
    """Finished runs whose strategy never read its budget, starting with those among `records`.

    Such a run depends on its budget only through the exemplars that it may keep. Methods are thread-safe.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._sources: defaultdict[str, list[Record]] = defaultdict(list)
        self._is_running: dict[tuple[str, tuple[int, ...]], bool] = {}
        self._lock = threading.Lock()
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        """Make `record` available to `make_copy`, if it is finished and never read its budget."""
        if record.status == "done" and all(task.ignores_budget for task in record.tasks):
            with self._lock:
                self._sources[_compute_key(record)].append(record)

    def make_copy(self, job: Job) -> Record | None:
        """Return the record of `job` with the results of an identical run, or None if there is none."""
        with self._lock:
            sources = list(self._sources.get(_compute_key(job.record), ()))
        for source in sources:
            if all(_is_task_identical(task, source, job.plan) for task in source.tasks):
                # The key continues the source's saved model, which the copy does not have.
                changes = {"trained_by_another_run": True, "continuation_key": ""}
                results = {name: getattr(source, name) for name in ("status", "environment", "started_at")}
                tasks = [task.model_copy(update=changes) for task in source.tasks]
                return job.record.model_copy(update=results | {"tasks": tasks})
        return None

    @contextmanager
    def reserve(self, job: Job) -> Iterator[bool]:
        """Yield False while the first job that may be identical to `job` is running, and otherwise True."""
        group = _compute_key(job.record), tuple(job.plan.exemplars_by_task)
        with self._lock:
            is_first = group not in self._is_running
            may_start = not self._is_running.setdefault(group, True) or is_first
        try:
            yield may_start
        finally:
            if is_first:
                self._is_running[group] = False


def _compute_key(record: Record) -> str:
    return compute_record_id(record.model_copy(update={"budget_bytes": None, "exemplar_budget": None}))


def _is_task_identical(task: TaskRecord, source: Record, plan: RunPlan) -> bool:
    """Return whether the state after `task` of `source` fits `plan`, which keeps the same exemplars."""
    budget = plan.spec.memory_budget.with_exemplars_of(task.ledger)
    if not budget.is_satisfied(task.ledger):
        return False
    if not plan.exemplars:  # The strategy does not rehearse.
        return not task.exemplars
    # These select by other quotas than those of a total count.
    has_class_limit = any(
        limit and limit.per_class for limit in (source.exemplar_budget, budget.exemplar_budget)
    )
    if has_class_limit or plan.spec.encodings.exemplars != "raw":
        return False
    if task.holds_all_data:
        count = task.exemplars
    elif budget.max_exemplars and source.exemplar_budget == ExemplarBudget(count=budget.max_exemplars):
        count = budget.max_exemplars
    else:
        return False
    return budget.get_exemplar_limit(task.ledger, minimum=0, available=count) == count
