"""Distributing jobs to workers, and storing their results."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cilbench.engine.callbacks import ProgressUpdate
from cilbench.engine.checkpoint import get_checkpoint_path
from cilbench.execution.backends.worker import RunCancelled, Worker
from cilbench.execution.equivalent_runs import EquivalentRuns
from cilbench.execution.events import CompletedTask, RunEvent
from cilbench.execution.loggers import RunLogger
from cilbench.execution.options import ExecutionOptions
from cilbench.execution.progress import ProgressReporter
from cilbench.planning.jobs import Job
from cilbench.records import store
from cilbench.records.schema import Record
from cilbench.serialization import saved_model
from cilbench.suites.schema import Suite

LOCK_POLL_SECONDS = 0.2


def is_complete(record: Record, options: ExecutionOptions) -> bool:
    """Return whether the output directory has all that `options` asks for of the run in `record`."""
    if record.status == "done" and options.save_model:
        return saved_model.get_model_path(options.out, record).exists()
    return record.status != "failed"


class JobQueue:
    """Gives each of `jobs` to the next idle worker, under a lock file that excludes other commands.

    Args:
        stored: The records that were in or below the output directory at the start, by id.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        *,
        suite: Suite,
        options: ExecutionOptions,
        stored: Mapping[str, Record],
        progress: ProgressReporter,
    ) -> None:
        self.pending, self.suite, self.options = deque(jobs), suite, options
        self.stored, self.progress = stored, progress
        self.records: dict[str, Record] = {}
        self.equivalent_runs = EquivalentRuns(stored.values())
        self.lock_attempts: Counter[str] = Counter()
        self.stop_event = threading.Event()
        # Saving a model installs its strategy's local modules, which are global to the process.
        self.save_lock = threading.Lock()

    def run(self, workers: Sequence[Worker]) -> dict[str, Record]:
        """Run the jobs, and return their records by id. The first of `workers` uses the calling thread."""
        (self.options.out / ".locks").mkdir(exist_ok=True)
        with ThreadPoolExecutor(len(workers)) as executor:
            try:
                futures = [executor.submit(self._feed_worker, worker) for worker in workers[1:]]
                self._feed_worker(workers[0])
                for future in futures:
                    future.result()
            finally:
                self.stop_event.set()
        return self.records

    def _feed_worker(self, worker: Worker) -> None:
        try:
            with closing(worker), suppress(RunCancelled):
                worker.start()
                while not self.stop_event.is_set() and (job := self._pop_job()):
                    with self.equivalent_runs.reserve(job) as may_start:
                        if may_start:
                            self._try_job(job, worker)
                        else:
                            self._requeue(job)
        except BaseException:
            self.stop_event.set()
            raise

    def _pop_job(self) -> Job | None:
        try:
            return self.pending.popleft()
        except IndexError:
            return None

    def _try_job(self, job: Job, worker: Worker) -> None:
        lock_path = self.options.out / ".locks" / job.record.id
        try:
            with FileLock(lock_path, timeout=0):
                record = self._run_job(job, worker)
        except Timeout:
            return self._postpone(job, lock_path)
        except OSError as error:
            record = job.make_failed_record(
                f"its files could not be written ({error.strerror}); run the suite again to continue"
            )
        self.records[record.id] = record
        self.equivalent_runs.add(record)
        self.progress.finish(record)
        if record.status == "failed" and self.options.debug:
            self.stop_event.set()
            print(record.traceback or record.message, file=sys.stderr)

    def _postpone(self, job: Job, lock_path: Path) -> None:
        self.lock_attempts[job.record.id] += 1
        if self.lock_attempts[job.record.id] == 2:  # Every other job has had its turn.
            self.progress.log(
                f"waiting for the lock {lock_path}; delete that file if no other command is using "
                f"{self.options.out}"
            )
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self.pending.append(job)
        self.stop_event.wait(LOCK_POLL_SECONDS)

    def _run_job(self, job: Job, worker: Worker) -> Record:
        directory = self.options.out
        path = store.get_record_path(directory, job.record)
        previous = store.read(path) if path.exists() else self.stored.get(job.record.id)
        if previous and is_complete(previous, self.options):
            return previous
        # A run that is repeated for its model keeps its first record, which may already be in a paper.
        is_new = previous is None or previous.status == "failed"
        checkpoint_path = get_checkpoint_path(
            output_directory=directory, record=job.record, hardware=job.hardware
        )
        record = job.record
        if not job.plan.infeasible_reason:
            record = self._train(job, worker, checkpoint_path, self.options.log if is_new else ())
        if record.status == "done" and self.options.save_model:
            with self.save_lock:
                record = saved_model.save_final(
                    spec=job.plan.spec,
                    record=record,
                    checkpoint_path=checkpoint_path,
                    directory=directory,
                    test_crop=self.suite.test_crop,
                )
        if is_new:
            store.write(directory, record)
        if record.status != "failed":
            checkpoint_path.unlink(missing_ok=True)
        return previous if previous and previous.status == record.status == "done" else record

    def _train(self, job: Job, worker: Worker, checkpoint_path: Path, logger_names: Sequence[str]) -> Record:
        def handle_event(event: RunEvent) -> None:
            logger.log_event(event)
            if isinstance(event, ProgressUpdate):
                self.progress.advance(job.record, event)
            else:
                self.progress.complete_task(job.record, event)
            if self.stop_event.is_set():
                raise RunCancelled

        logger = RunLogger(logger_names, job.record, directory=self.options.out, warn=self.progress.log)
        is_done = False
        try:
            # A model is saved from the run's own checkpoint, which a copy does not have.
            if not self.options.save_model and (record := self.equivalent_runs.make_copy(job)):
                for index, task in enumerate(record.tasks):
                    handle_event(CompletedTask(index=index, record=task, is_restored=True))
            else:
                record = worker.run(job, checkpoint_path, on_event=handle_event, stop_event=self.stop_event)
            is_done = record.status == "done"
        finally:
            logger.close(is_done=is_done)
        return record
