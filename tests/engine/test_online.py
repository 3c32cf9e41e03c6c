"""The guarantees of an online stream: one pass, a budget that holds between batches, and repeatable runs."""

import gc
import types
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import cilbench
from cilbench.budgets.memory_budget import DoesNotFitError, MemoryBudget
from cilbench.data.online import split_task
from cilbench.engine import online
from cilbench.engine.learner import Learner
from cilbench.execution.job_runner import run_job
from cilbench.planning.jobs import make_jobs
from cilbench.planning.online_timing import OnlineTiming
from cilbench.planning.planner import make_plan
from cilbench.runtime.device import Hardware
from cilbench.strategies.dark_replay import DarkReplay
from cilbench.strategies.er_ace import ERACE
from cilbench.strategies.finetune import Finetune
from cilbench.strategies.replay import Replay
from cilbench.suites.loader import load_suite
from cilbench.training.fit_spec import TrainerCallback
from tests.support.helpers import make_context, make_noise_task_data

SETTINGS = {
    "scenario": "online",
    "tasks": [2, 2],
    "backbone": "small2",
    "budget": "12KiB",
    "batch_size": 10,
    "steps": 60,
    "evaluation_interval": 200,
}
BUILT_INS = "finetune", "replay", "er-ace", "dark-replay", "gdumb", "slda"
SIDE, IMAGE_BYTES, BATCH_BYTES = 8, 3 * 8 * 8, 10 * 3 * 8 * 8


def make_job(strategy, **settings):
    suite = load_suite("quickstart", SETTINGS | {"strategy": strategy} | settings)
    [job] = make_jobs(suite, make_plan(suite), Hardware.choose("cpu", "fp32"))
    return job


def summarize_tasks(record):
    assert record.status == "done", record.traceback or record.message
    return [(task.task_accuracies, task.ledger, task.logs, task.train_macs) for task in record.tasks]


def make_learner(strategy_class, optimizer="sgd"):
    context = make_context("small2", recipe="online", side=SIDE)
    recipe = context.recipe.map_phases(lambda phase: phase.with_optimizer(optimizer))
    context = replace(context, recipe=recipe, scenario=replace(context.scenario, name="online"))
    return Learner(strategy_class=strategy_class, options={}, context=context)


def run_task(learner, index=0, *, limit_bytes=20_000, image_count=200, **arguments):
    data = make_noise_task_data(index, learner.context, image_count)
    data = replace(data, labels=data.old_classes + data.labels % 2)
    budget = MemoryBudget(limit_bytes=limit_bytes, image_and_label_bytes=IMAGE_BYTES + 2)
    return learner.run_task(data, budget, **arguments)


def count_bytes(result, attribute=None):
    return sum(entry.bytes for entry in result.snapshot.ledger if attribute in (None, entry.attribute))


@pytest.fixture(scope="module")
def model_bytes():
    return count_bytes(run_task(make_learner(Finetune), image_count=10))


def test_the_stream_has_each_image_once_in_an_order_that_the_seed_decides():
    scenario = make_job("finetune").load_scenario()
    batches, repeated, other = (split_task(scenario, 1, batch_size=10, seed=seed) for seed in (0, 0, 1))
    assert sorted(torch.cat(batches).tolist()) == list(range(len(scenario.get_train_data(1)[1])))
    assert {len(batch) for batch in batches[:-1]} == {10}
    assert torch.cat(batches).equal(torch.cat(repeated)) and not torch.cat(batches).equal(torch.cat(other))


HOARDS = {
    "attribute": lambda strategy: vars(strategy).setdefault("hoard", []),
    "scratch": lambda strategy: vars(strategy.task.scratch).setdefault("hoard", []),
    "task attribute": lambda strategy: vars(strategy.task).setdefault("hoard", []),
    "decisions": lambda strategy: strategy.task.decisions.setdefault("hoard", []),
    "optimizer": lambda strategy: strategy.task.trainer.optimizer.state.setdefault("hoard", []),
}


@pytest.mark.parametrize("base", [Finetune, Replay])
@pytest.mark.parametrize("location", HOARDS)
def test_a_strategy_that_keeps_the_stream_is_stopped_at_the_first_batch_over_budget(
    location, base, model_bytes
):
    class Hoarder(base):
        def observe(self, batch):
            super().observe(batch)
            HOARDS[location](self).append(batch.raw_images)

    learner = make_learner(Hoarder)
    # Three batches fit, beside the two exemplars to which a replay buffer can shrink.
    with pytest.raises(DoesNotFitError, match=r"^batch 4, needs"):
        run_task(learner, limit_bytes=model_bytes + 4 * BATCH_BYTES - 1)
    assert len(HOARDS[location](learner.strategy)) == 4


def test_plan_refuses_a_strategy_that_keeps_the_stream(strategy_file):
    path = strategy_file("""
        scenarios = ("online",)
        def observe(self, batch):
            vars(self.task.scratch).setdefault("hoard", []).append(batch.raw_images)
    """)
    assert not cilbench.plan("quickstart", strategy=path, **SETTINGS).fits.any()


def test_the_time_estimate_covers_the_training_at_each_evaluation():
    estimate = OnlineTiming(image_seconds=1, task_end_seconds=1000, inference_seconds=0, peak_memory_bytes=0)
    plan = make_job("gdumb").plan
    # Two task ends, and the evaluations after 200 and 400 images.
    assert estimate.estimate_seconds(plan, 0.2) == sum(map(sum, plan.spec.image_counts)) + 4 * 1000
    assert cilbench.plan("quickstart", strategy="gdumb", estimate=True, **SETTINGS).seconds.notna().all()


def test_the_task_leads_to_no_image_beyond_the_batch():
    def find_largest_uint8_storage(root):
        pending, visited, largest = [root], {}, 0
        while pending:
            value = pending.pop()
            if id(value) in visited or isinstance(value, type | types.ModuleType):
                continue
            visited[id(value)] = value
            if isinstance(value, torch.Tensor) and value.dtype == torch.uint8:
                largest = max(largest, value.untyped_storage().nbytes())
            elif isinstance(value, types.FunctionType):
                pending += value.__closure__ or ()
            else:
                pending += gc.get_referents(value)
        return largest

    class Inspector(Finetune):
        def before_task(self, task):
            super().before_task(task)
            self.sizes = [find_largest_uint8_storage(task)]

        def observe(self, batch):
            super().observe(batch)
            self.sizes.append(find_largest_uint8_storage([self.task, batch]))

        def after_task(self, task):
            self.sizes.append(len(task.images))

    run_task(learner := make_learner(Inspector), image_count=30)
    assert learner.strategy.sizes == [0, BATCH_BYTES, BATCH_BYTES, BATCH_BYTES, 0]


def test_optimizer_state_is_billed_and_takes_the_room_of_exemplars():
    sgd, adam = make_learner(Replay), make_learner(Replay, "adam")
    sgd_result, adam_result = run_task(sgd, limit_bytes=30_000), run_task(adam, limit_bytes=30_000)
    parameter_bytes = sum(parameter.nbytes for parameter in adam.strategy.network.parameters())
    state_bytes = count_bytes(adam_result, online.OPTIMIZER_ENTRY)
    assert count_bytes(sgd_result, online.OPTIMIZER_ENTRY) == 0
    assert 2 * parameter_bytes <= state_bytes < 2 * parameter_bytes + 200
    assert len(sgd.strategy.memory) - len(adam.strategy.memory) == pytest.approx(state_bytes / 194, abs=1)
    assert 30_000 - 194 < count_bytes(adam_result) <= 30_000


def test_gradients_that_outlast_a_batch_are_billed():
    class Accumulator(Finetune):
        def observe(self, batch):
            self.loss(batch).backward()

    result = run_task(learner := make_learner(Accumulator), image_count=20)
    parameter_bytes = sum(parameter.nbytes for parameter in learner.strategy.network.parameters())
    assert count_bytes(result, online.GRADIENTS_ENTRY) == parameter_bytes


def test_replacing_the_preallocated_buffer_is_refused():
    class Appender(Replay):
        def observe(self, batch):
            self.memory.add(batch.raw_images, batch.labels)

    with pytest.raises(TypeError, match="expected in-place changes only"):
        run_task(make_learner(Appender))


def test_several_steps_for_a_batch_are_all_counted():
    class Repeater(Finetune):
        def observe(self, batch):
            for _ in range(3):
                super().observe(batch)

    once, thrice = (run_task(make_learner(cls), image_count=40).metrics for cls in (Finetune, Repeater))
    assert (once.steps, thrice.steps) == (4, 12)
    assert thrice.mac_counter.macs == 3 * once.mac_counter.macs > 0


def capture_last_batch(strategy_class):
    """Return a strategy with its task, and the last batch that its loss got, in the second task."""
    learner, batches, callback = make_learner(strategy_class), [], TrainerCallback()
    callback.on_batch_start = lambda batch: batches.append((batch, learner.strategy.task))
    run_task(learner, 0)
    run_task(learner, 1, trainer_callbacks=[callback])
    batch, learner.strategy.task = batches[-1]
    return learner.strategy, batch


def test_er_ace_masks_the_incoming_images_only():
    strategy, batch = capture_last_batch(ERACE)
    assert batch.is_replay.tolist() == [False] * 10 + [True] * 10
    assert batch.labels[10:].min() < 2 <= batch.labels[10:].max()
    logits, labels = strategy.network(batch.images), batch.labels
    expected = F.cross_entropy(logits[:10, 2:], labels[:10] - 2) + F.cross_entropy(logits[10:], labels[10:])
    assert strategy.loss(batch).item() == pytest.approx(expected.item())


def test_dark_replay_stores_the_logits_of_the_classes_that_an_exemplar_has_seen():
    _, batch = capture_last_batch(DarkReplay)
    is_missing = batch.fields["logits"][batch.is_replay].isnan()
    assert is_missing.sum(1).tolist() == [2 * (label < 2) for label in batch.labels[10:].tolist()]


def test_the_log_prior_mixes_the_incoming_labels_with_the_buffer():
    strategy, batch = capture_last_batch(Replay)
    stored = strategy.memory.labels.bincount() / len(strategy.memory)
    assert batch.log_prior.exp().tolist() == pytest.approx(
        (torch.tensor([0, 0, 0.25, 0.25]) + stored / 2).tolist()
    )


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_learns_as_planned_and_neither_evaluation_nor_resuming_changes_it(
    name, tmp_path, monkeypatch
):
    job = make_job(name)
    record = run_job(job, tmp_path / "first")
    expected, last_task = summarize_tasks(record), record.tasks[-1]
    assert record.tasks[0].accuracy > 70  # Chance is 50 ± 5, and slda has a random backbone.
    assert [count for task in record.tasks for count, _ in task.anytime_accuracies] == [
        200,
        pytest.approx(405, abs=5),
    ]
    assert last_task.exemplars == job.plan.exemplars
    assert job.plan.model_bytes <= last_task.bytes <= record.budget_bytes

    # The largest ledger is also the same if every batch is measured.
    monkeypatch.setattr(online, "METERING_INTERVAL", 1)
    job = make_job(name, evaluation_interval=10_000)
    run_job(job, tmp_path / "second", task_limit=1)
    assert summarize_tasks(run_job(job, tmp_path / "second")) == expected


def test_an_anytime_evaluation_scores_the_run_as_if_its_task_ended_there(tmp_path):
    options = {"options": {"replay": {"classifier": "nearest-mean"}}}
    image_count = make_job("replay").load_scenario().count_train_images(0)
    first_task, _ = run_job(
        make_job("replay", evaluation_interval=image_count, **options), tmp_path / "a"
    ).tasks
    assert first_task.anytime_accuracies == [(image_count, first_task.accuracy)]
    first_task, _ = run_job(make_job("replay", **options), tmp_path / "b").tasks
    [(_, accuracy)] = first_task.anytime_accuracies  # Only `refresh` computes the class means.
    assert accuracy > 75


def test_what_an_evaluation_writes_to_a_global_does_not_reach_training(strategy_file, tmp_path):
    path = strategy_file(
        """
        scenarios = ("online",)
        def observe(self, batch):
            assert not TEST_IMAGES
            super().observe(batch)
        def predict(self, images):
            TEST_IMAGES.append(images)
            return super().predict(images)
        """,
        top="TEST_IMAGES = []",
    )
    record = run_job(make_job(path), tmp_path / "checkpoint")
    assert record.status == "done", record.message
    assert record.tasks[0].anytime_accuracies


@pytest.mark.parametrize("budget, counts", [("30 exemplars", [30, 30]), ("5/class", [10, 20])])
def test_an_exemplar_budget_sizes_the_buffer(budget, counts, tmp_path):
    record = run_job(make_job("replay", budget=budget), tmp_path / "checkpoint")
    assert [task.exemplars for task in record.tasks] == counts
