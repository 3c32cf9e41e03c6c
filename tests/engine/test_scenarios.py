"""Whole runs on long tails and on domains."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import cilbench
from cilbench.data import sources
from cilbench.engine import checkpoint
from cilbench.engine.learner import Learner
from cilbench.planning.planner import make_plan
from cilbench.planning.scenarios import get_supported_scenarios
from cilbench.registry import discovery
from cilbench.strategies.ewc import EWC
from cilbench.strategies.replay import Replay
from cilbench.suites.loader import load_suite
from cilbench.training.sampler import BatchSampler
from cilbench.training.trainer import Trainer
from tests.support.helpers import get_results, make_context, make_noise_task_data
from tests.support.settings import TINY

EXEMPLAR_BYTES = 8 * 8 + 2
CLASSES = [3, 1, 4]
ROTATED = {"scenario": "domain-incremental", "rotations": [0, 90, 180], "class_order": CLASSES, "tasks": None}
LONG_TAIL = {"imbalance_ratio": 100, "tasks": [2, 2, 2]}


@pytest.fixture
def fit_specs(monkeypatch):
    """The phases that real runs train, each with its trainer's context."""
    phases, run_phase = [], Trainer.run_phase

    def record_phase(trainer, spec):
        if not trainer.context.is_dry_run:
            phases.append((spec, trainer.context))
        run_phase(trainer, spec)

    monkeypatch.setattr(Trainer, "run_phase", record_phase)
    return phases


def begin_domain_task(strategy_class, task_index):
    """Return a strategy that has begun the task `task_index` of a stream of two classes, and that task."""
    context = make_context("small2")
    context = replace(context, scenario=replace(context.scenario, name="domain-incremental"))
    learner = Learner(strategy_class=strategy_class, options={}, context=context)
    for index in range(task_index + 1):
        task = learner.begin_task(replace(make_noise_task_data(0, context), index=index))
    return learner.strategy, task


def test_half_of_each_batch_is_from_earlier_domains_and_is_marked(run, fit_specs):
    row = run(share_first_task=False, **ROTATED).iloc[0]
    spec, context = fit_specs[2]
    digits = sources.load("digits").train
    upright = {image.tobytes() for image in digits.images}

    def find_task_index(image):
        [index] = (turns for turns in range(3) if image.rot90(-turns, (1, 2)).numpy().tobytes() in upright)
        return index

    sampler = BatchSampler(spec, context.recipe)
    batch = sampler.draw_batch(sampler.prepare_step(0))
    assert batch.is_replay.tolist() == [find_task_index(image) < 2 for image in batch.raw_images]
    assert batch.is_replay.sum() == len(batch.labels) / 2

    exemplars = zip(spec.images[spec.is_replay], spec.labels[spec.is_replay].tolist(), strict=True)
    counts = np.bincount([3 * find_task_index(image) + label for image, label in exemplars])
    assert len(counts) == 6 and np.ptp(counts) <= 1 and counts.sum() == row.tasks[1]["exemplars"]


def test_domain_run_fills_the_planned_buffer_and_saves_the_scored_model(run, tmp_path):
    row = run("icarl", out=tmp_path, save_model=True, **ROTATED).iloc[0]
    planned = cilbench.plan("quickstart", strategy="icarl", **TINY | ROTATED).iloc[0]
    last = row.tasks[-1]
    assert last["exemplars"] == planned.exemplars
    assert 0 <= row.budget_bytes - last["bytes"] < EXEMPLAR_BYTES
    assert row.protocol["domains"] == ["rotation 0", "rotation 90", "rotation 180"]
    assert row.class_order == CLASSES and last["task_choice_accuracy"] is None

    model, test = cilbench.load_model(next(tmp_path.glob("*.safetensors"))), sources.load("digits").test
    images, labels = (values[np.isin(test.labels, CLASSES)] for values in (test.images, test.labels))
    expected = [100 * np.mean(model.predict(np.rot90(images, turns, (1, 2))) == labels) for turns in range(3)]
    assert last["task_accuracies"] == pytest.approx(expected)


def test_resumed_domain_run_with_encoded_exemplars_equals_an_uninterrupted_one(run, tmp_path, monkeypatch):
    settings = ROTATED | {"exemplars": "png"}
    expected, save = get_results(run("dark-replay", **settings).iloc[0]), checkpoint.save

    def save_and_stop(path, strategy_class, snapshot, tasks):
        save(path, strategy_class, snapshot, tasks)
        if len(tasks) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run("dark-replay", out=tmp_path, **settings)
    assert get_results(run("dark-replay", out=tmp_path, **settings).iloc[0]) == expected


def test_every_strategy_that_declares_domains_runs_on_them(run):
    names = [
        name
        for name, strategy_class in discovery.get_builtin_strategies().items()
        if "domain-incremental" in get_supported_scenarios(strategy_class)
    ]
    rows = run(names, **ROTATED | {"rotations": [0, 90], "steps": 2, "budget": "48KiB"})
    assert {"replay", "gdumb", "lwf"} < set(rows.strategy) == set(names)
    assert set(rows.status) == {"done"}, list(rows.message)


def test_phase_whose_exemplars_cannot_be_identified_is_refused_without_is_replay():
    strategy, task = begin_domain_task(Replay, 1)
    images, labels = task.images[:5], task.labels[:5]
    with pytest.raises(ValueError, match="pass is_replay"):
        task.fit(strategy.network, strategy.loss, images, labels)
    batches = []
    task.fit(
        strategy.network,
        lambda batch: batches.append(batch) or strategy.loss(batch),
        images,
        labels,
        is_replay=torch.arange(5) >= 3,
    )
    assert batches[0].is_replay.equal(batches[0].indices >= 3)


def test_ewc_on_domains_averages_the_fisher_terms_and_covers_the_head(monkeypatch):
    strategy, task = begin_domain_task(EWC, 3)
    assert len(strategy.fisher) == sum(parameter.numel() for parameter in strategy.network.parameters())
    strategy.fisher.fill_(1)
    monkeypatch.setattr(strategy, "compute_fisher", lambda task: torch.full_like(strategy.fisher, 5))
    strategy.train(task)
    assert strategy.fisher.unique().tolist() == [(3 * 1 + 5) / 4]


@pytest.mark.parametrize(
    ("domains", "expected"),
    [
        ({"rotations": [0, 30]}, ["mirrored-crop", "colour", "cutout"]),
        ({"permutations": 2}, ["colour", "cutout"]),
    ],
)
def test_default_augmentation_keeps_images_in_their_domain(domains, expected):
    settings = {"strategies": "replay", "scenario": "domain-incremental", "backbone": "small2"}
    [plan] = make_plan(load_suite("cifar100-cpu", settings | domains))
    assert list(plan.spec.recipe.augmentation) == expected


@pytest.mark.parametrize("accounting", ["strict", "paper"])
def test_long_tail_fills_the_buffer_and_scores_its_head_and_tail(run, accounting):
    row = run(accounting=accounting, **LONG_TAIL | {"budget": "16KiB"}).iloc[0]
    first, *_, last = row.tasks
    tail_count, image_count = 1 + 3, 130 + 51 + 20 + 8 + 3 + 1
    assert 6 * tail_count < last["exemplars"] < image_count
    assert 0 <= row.budget_bytes - last["bytes"] < EXEMPLAR_BYTES
    assert first["head_accuracy"] == pytest.approx(first["accuracy"]) and "tail_accuracy" not in first
    assert [last["head_accuracy"], last["tail_accuracy"]] == pytest.approx(last["task_accuracies"][::2])
