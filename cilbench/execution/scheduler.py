"""Running the part of a suite that its output directory has no records for."""

from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from cilbench.errors import InputError
from cilbench.execution import continuation, tuning
from cilbench.execution.backends.local import LocalBackend, prepare_workers
from cilbench.execution.backends.worker import Backend
from cilbench.execution.job_queue import JobQueue, is_complete
from cilbench.execution.loggers import check_loggers
from cilbench.execution.options import ExecutionOptions, parse_shard
from cilbench.execution.progress import ProgressReporter
from cilbench.execution.signals import unwind_on_sigterm
from cilbench.files import ensure_writable_directory
from cilbench.planning.jobs import Job, adopt_stored_ids, make_jobs
from cilbench.planning.planner import make_plan
from cilbench.planning.run_plan import RunPlan
from cilbench.records import store
from cilbench.records.schema import Record
from cilbench.runtime.device import Hardware
from cilbench.serialization import saved_model
from cilbench.suites.schema import Suite


def get_output_directory(suite: Suite, out: str | Path | None) -> Path:
    """Return `out`, or the default output directory of `suite` if `out` is None."""
    return Path(out).expanduser() if out else Path("results", suite.name)


@unwind_on_sigterm()
def execute(suite: Suite, options: ExecutionOptions) -> list[Record]:
    """Check all input, train the missing runs of `suite`, and return the records of all the shard's runs.

    If `options.debug` stops at a failure, the runs that have no record yet are left out.
    """
    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"jobs is {options.jobs}; expected 1 or more")
    parse_shard(options.shard)
    check_loggers(options.log)
    prepare_workers(suite, options)
    plans = make_plan(suite, saved_model.check_saveable if options.save_model else None)
    _check_any_plan_fits(plans)
    if not suite.trials:
        return _execute_plans(suite, plans, options)
    trial_suite = tuning.make_trial_suite(suite)
    trial_plans = make_plan(trial_suite)
    if suite.validation:  # The test set is not to be scored.
        return _execute_plans(trial_suite, trial_plans, options)

    final_records = [job.record for job in make_jobs(suite, plans, Hardware.choose("cpu"))]
    on_planned = options.on_planned
    # Every shard needs all the trials. The locks divide them between commands.
    trial_options = replace(
        options,
        out=options.out / "trials",
        shard=None,
        save_model=False,
        on_planned=on_planned and (lambda _: on_planned(final_records)),
    )
    trials = _execute_plans(trial_suite, trial_plans, trial_options)
    if tuning.has_failed_trials(trials, allows_divergence=not options.debug):
        return trials
    return _execute_plans(suite, tuning.select_best_configs(plans, trials), replace(options, on_planned=None))


def _execute_plans(suite: Suite, plans: list[RunPlan], options: ExecutionOptions) -> list[Record]:
    with closing(_make_backend(suite, options)) as backend:
        jobs = make_jobs(suite, plans, backend.hardware)[parse_shard(options.shard)]
        stored = {record.id: record for record in store.find(ensure_writable_directory(options.out))}
        jobs = adopt_stored_ids(jobs, stored.values(), any_precision=suite.precision == "auto")
        if options.on_planned:
            options.on_planned([job.record for job in jobs])
        records = {id: record for id, record in stored.items() if is_complete(record, options)}
        missing = [job for job in jobs if job.record.id not in records]
        missing = continuation.attach_saved_models(missing, stored.values(), options.out)
        workers = backend.make_workers([job for job in missing if not job.plan.infeasible_reason])
        if len(workers) > 1:
            missing = _move_long_jobs_first(missing)
        missing.sort(key=lambda job: not job.plan.infeasible_reason)
        reused_count = len(jobs) - len(missing)
        with ProgressReporter([job.record for job in missing], reused_count, options.progress) as progress:
            queue = JobQueue(missing, suite=suite, options=options, stored=stored, progress=progress)
            records |= queue.run(workers)
    return [_relabel(records[job.record.id], job.record) for job in jobs if job.record.id in records]


def _move_long_jobs_first(jobs: list[Job]) -> list[Job]:
    """Reorder the `jobs` of each replicate, so that no worker starts a long run while the others finish.

    A strategy whose size is an estimate tends to have further phases, such as pruning.
    """

    def is_short(job: Job) -> bool:
        return not job.plan.is_estimated

    replicates = groupby(jobs, key=lambda job: job.record.replicate)
    return [job for _, replicate_jobs in replicates for job in sorted(replicate_jobs, key=is_short)]


def _relabel(record: Record, planned: Record) -> Record:
    """Return `record`, which an earlier command may have stored, with the budget as this one typed it."""
    return record.model_copy(
        update={name: getattr(planned, name) for name in ("budget_label", "model_fraction")}
    )


def _check_any_plan_fits(plans: list[RunPlan]) -> None:
    budgeted = [plan for plan in plans if plan.spec.memory_budget.limit]
    if budgeted and all(plan.infeasible_reason for plan in budgeted):
        smallest = min(budgeted, key=lambda plan: plan.required_bytes)
        raise InputError(
            f"the budget is too small for every strategy: {smallest.spec.strategy_name} on "
            f"{smallest.spec.backbone} {smallest.infeasible_reason}. Raise the budget, or set a "
            "smaller backbone"
        )


def _make_backend(suite: Suite, options: ExecutionOptions) -> Backend:
    if options.ray:
        from cilbench.execution.backends.ray import RayBackend

        return RayBackend(suite, address=options.ray, job_count=options.jobs)
    return LocalBackend(suite, options)
