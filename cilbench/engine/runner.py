"""One run: each task goes through the task loop, and is then evaluated, recorded and checkpointed."""

import time
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from cilbench.budgets.snapshot import Snapshot
from cilbench.data.online import split_task
from cilbench.data.scenario import Scenario
from cilbench.engine import checkpoint
from cilbench.engine.callbacks import ProgressHandler, ProgressUpdate, ReportProgress, RunCallback
from cilbench.engine.continuation import MonitoredScenarioInfo, compute_continuation_key
from cilbench.engine.evaluation import Evaluator
from cilbench.engine.first_task_cache import FirstTaskCache
from cilbench.engine.latency import measure_operating_points
from cilbench.engine.learner import Learner, TaskData, TaskResult, TrainFunction, train_strategy
from cilbench.engine.online import OnlineStream
from cilbench.engine.rng import SeedStages, derive_seed
from cilbench.engine.spec import RunSpec
from cilbench.engine.state_audit import audit_prediction
from cilbench.records.schema import TaskRecord
from cilbench.registry.module_state import ModuleState
from cilbench.runtime.device import Hardware
from cilbench.training.strategy import is_user_defined


@dataclass(frozen=True, kw_only=True)
class Runner:
    """Executes `spec` on `scenario`, continuing from `checkpoint_path` if that exists."""

    spec: RunSpec
    scenario: Scenario
    seed: int
    hardware: Hardware
    checkpoint_path: Path
    on_progress: ProgressHandler
    pretrained_digest: str = ""
    first_task_directory: Path | None = None
    """Where the runs of one command share their first task, if they do."""
    callbacks: Sequence[RunCallback] = ()
    restores_state: bool = True
    """If false, each task starts from the objects that ended the last. Only conformance checks do that."""

    def run_tasks(self) -> Generator[TaskRecord, None, None]:
        """Yield the record of each task, starting with those in the checkpoint."""
        self.hardware.prepare()
        strategy_class = self.spec.load_strategy_class()
        with ModuleState(strategy_class).isolate_state():
            context = self.spec.make_context(self.hardware, self.pretrained_digest)
            scenario_info = MonitoredScenarioInfo(context.scenario)
            learner = Learner(
                strategy_class=strategy_class,
                options=self.spec.options,
                context=replace(context, scenario=scenario_info),
                callbacks=[SeedStages(self.seed), *self.callbacks],
            )
            snapshot, records = checkpoint.load(self.checkpoint_path, strategy_class, self.hardware.device)
            yield from records
            for index in range(len(records), len(self.scenario.experiences)):
                if snapshot and self.restores_state:
                    learner.restore(snapshot)
                elif snapshot:
                    learner.boundary.restore(snapshot)  # Resets the module state that evaluation changed.
                progress = ReportProgress(
                    self.on_progress,
                    task_index=index,
                    earlier_steps=sum(done.train_steps for done in records),
                )
                result = learner.run_task(
                    self._read_task(index),
                    self.spec.memory_budget,
                    train=self._get_train_function(),
                    trainer_callbacks=[progress],
                    stream=self._make_stream(learner, index) if self.spec.scenario_name == "online" else None,
                )
                start, snapshot = time.perf_counter(), result.snapshot
                assert snapshot is not None
                record = self._evaluate(learner, snapshot, result, index)
                # The run that trained a shared first task may have read the stream's length in a user's code.
                is_unmonitored = result.metrics.is_reused and is_user_defined(strategy_class)
                has_earlier_keys = all(done.continuation_key for done in records)
                if has_earlier_keys and not (scenario_info.was_length_read or is_unmonitored):
                    record.continuation_key = compute_continuation_key(self.spec, index + 1, snapshot)
                records.append(record)
                record.overhead_seconds = result.overhead_seconds + time.perf_counter() - start
                checkpoint.save(self.checkpoint_path, strategy_class, snapshot, records)
                # The checkpoint cannot include its own write time, but the yielded record does.
                record.overhead_seconds = result.overhead_seconds + time.perf_counter() - start
                self.on_progress(ProgressUpdate(completed_tasks=index + 1))
                yield record

    def _get_train_function(self) -> TrainFunction:
        if self.first_task_directory is None:
            return train_strategy
        return FirstTaskCache(
            directory=self.first_task_directory, seed=self.seed, options=self.spec.options
        ).train

    def _read_task(self, index: int) -> TaskData:
        experience = self.scenario.experiences[index]
        images, labels = self.scenario.get_train_data(index)
        return TaskData(
            index=index,
            old_classes=experience.old_class_count,
            classes=experience.class_count,
            images=images.to(self.hardware.device),
            labels=labels.to(self.hardware.device),
        )

    def _make_stream(self, learner: Learner, index: int) -> OnlineStream:
        def compute_accuracy(snapshot: Snapshot) -> float:
            learner.start_stage("evaluation", index)
            evaluator = Evaluator(scenario=self.scenario, last_task_index=index, hardware=self.hardware)
            return evaluator.compute_scores(learner.boundary.restore(snapshot)).accuracy

        seed = derive_seed(self.seed, index, "stream")
        return OnlineStream(
            batches=split_task(self.scenario, index, batch_size=self.spec.recipe.batch_size, seed=seed),
            earlier_image_count=self.scenario.count_train_images(index - 1),
            compute_accuracy=compute_accuracy,
        )

    def _evaluate(self, learner: Learner, snapshot: Snapshot, result: TaskResult, index: int) -> TaskRecord:
        learner.start_stage("evaluation", index)
        evaluator = Evaluator(scenario=self.scenario, last_task_index=index, hardware=self.hardware)
        restore_strategy = partial(learner.boundary.restore, snapshot)
        scores = evaluator.compute_scores(restore_strategy())
        is_last = index == len(self.scenario.experiences) - 1
        operating_points = measure_operating_points(restore_strategy, evaluator, scores) if is_last else []
        learner.boundary.module_state.check_storable()
        if is_last or is_user_defined(type(learner.strategy)):
            audit_prediction(
                snapshot=snapshot,
                restore=restore_strategy,
                image_shape=self.spec.image_shape,
                hardware=self.hardware,
            )
        metrics, exemplar_count = result.metrics, len(learner.strategy.memory)
        return TaskRecord(
            classes=list(self.scenario.experiences[index].new_classes),
            bytes=self.spec.memory_budget.rule.count_billed_bytes(snapshot.ledger),
            exemplars=exemplar_count,
            holds_all_data=exemplar_count >= self.scenario.count_train_images(index),
            ledger=snapshot.ledger,
            train_steps=metrics.steps,
            train_seconds=metrics.train_seconds,
            trained_by_another_run=metrics.is_reused,
            overhead_seconds=result.overhead_seconds,
            train_macs=round(metrics.mac_counter.macs),
            peak_memory_bytes=max(metrics.peak_memory_bytes, self.hardware.get_memory_usage()),
            decisions=result.decisions,
            logs=metrics.get_downsampled_logs(),
            operating_points=operating_points,
            ignores_budget=not result.has_read_budget,
            anytime_accuracies=[
                (image_count, scores.accuracy if accuracy is None else accuracy)
                for image_count, accuracy in result.anytime_accuracies
            ],
            **asdict(scores),
        )
