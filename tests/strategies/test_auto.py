import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cilbench
from cilbench.strategies.auto import growth
from cilbench.strategies.auto.choices import select_storage
from cilbench.strategies.auto.strategy import Auto
from cilbench.training.losses import compute_distillation_loss
from cilbench.training.task import Task
from tests.support.helpers import make_batch, make_noise, make_strategy_at_task, sum_billed_bytes
from tests.support.runs import measure_accuracy, run_and_save

CIFAR = (3, 32, 32), 50_000, 100


def test_the_plan_shows_its_choices_and_the_caller_can_overrule_them():
    def get_planned_storage(**settings):
        plan = cilbench.plan("quickstart", strategy="auto", budget=["16KiB", "64KiB"], **settings)
        return list(zip(plan.backbone, plan.codec, plan.weights, strict=True))

    assert get_planned_storage() == [("small3", "png", "int8"), ("small8", "png", "int8")]
    assert get_planned_storage(backbone="small3", exemplars="webp")[1] == ("small3", "webp-75", "int8")
    assert get_planned_storage(pins={"auto": "small3", "replay": "small6"})[0][0] == "small3"


@given(st.integers(10**5, 10**8))
def test_a_larger_budget_never_selects_a_narrower_network(budget):
    small, large = (
        int(select_storage(size, *CIFAR)[0].removeprefix("small")) for size in (budget, 2 * budget)
    )
    assert small <= large


def test_the_encodings_follow_the_budget():
    chosen = [select_storage(size, *CIFAR)[1] for size in (10**6, 3 * 10**6, 8 * 10**6, 2 * 10**7, 2 * 10**8)]
    assert [encodings.exemplars for encodings in chosen] == ["avif"] * 4 + ["png"]
    assert [round(encodings.size_fraction, 2) for encodings in chosen[:4]] == [0.07, 0.1, 0.1, 0.17]
    assert [encodings.weights for encodings in chosen] == ["int8", "int8", "int8", "fp16", "fp16"]


def test_the_quality_is_lower_for_data_that_compresses_less(tmp_path):
    noise = make_noise(128, (32, 32, 3)).astype(float)
    labels, qualities = np.arange(128) % 4, []
    for amplitude in (0.05, 0.3):
        images, path = (128 + amplitude * (noise - 128)).astype(np.uint8), tmp_path / f"{amplitude}.npz"
        np.savez(path, x_train=images[8:], y_train=labels[8:], x_test=images[:8], y_test=labels[:8])
        [codec] = cilbench.plan("quickstart", strategy="auto", data=path, tasks=[2, 2], budget="24KiB").codec
        qualities.append(int(codec.removeprefix("avif-")))
    assert qualities[0] > qualities[1] + 10


def test_distillation_uses_the_previous_tasks_network():
    strategy, task = make_strategy_at_task(Auto, 2, "small2")
    batch = make_batch(torch.randn(4, 3, 16, 16), torch.arange(4), log_prior=torch.zeros(4))
    logits, old = strategy.network.eval()(batch.images), task.scratch.teacher(batch.images)
    distilled, strategy.strength = strategy.loss(batch), 0
    assert old.shape[1] == task.old_classes
    torch.testing.assert_close(
        distilled - strategy.loss(batch), 3 * compute_distillation_loss(logits, old, 2)
    )


def test_held_out_images_are_never_trained_on_in_any_task(run, monkeypatch, tmp_path):
    trained, held_out, fit, decide_growth = set(), set(), Task.fit, growth.decide_growth

    def record_fit(task, network, loss, images, labels, rows, **rest):
        trained.update(image.numpy().tobytes() for image in images[rows])
        fit(task, network, loss, images, labels, rows=rows, **rest)

    def record_decision(task, network, candidate, split):
        held_out.update(image.numpy().tobytes() for image in split.images[split.holdout_indices])
        return decide_growth(task, network, candidate, split)

    monkeypatch.setattr(Task, "fit", record_fit)
    monkeypatch.setattr("cilbench.strategies.auto.strategy.decide_growth", record_decision)
    tasks = run("auto", budget="200KiB", backbone="small3").tasks[0]
    assert len(held_out) > 40 and not held_out & trained
    assert all({"grew", "gain", "gain_error"} <= task["decisions"].keys() for task in tasks)


def test_no_steps_or_images_are_spent_on_a_block_that_would_displace_exemplars(run):
    runs = [
        run("auto", budget="16KiB", options={"auto": {"grows": grows}}).tasks[0] for grows in (True, False)
    ]
    assert not runs[0][-1]["holds_all_data"]
    assert [task["decisions"] for task in runs[0]] == [{"grew": False}] * len(runs[0])
    assert [task["train_steps"] for task in runs[0]] == [task["train_steps"] for task in runs[1]]


def test_other_test_images_and_later_tasks_change_no_decision(run, tmp_path):
    images, labels, decisions = make_noise(400), np.arange(400) % 4, []
    settings = {"tasks": [2, 2], "class_order": [0, 1, 2, 3], "budget": "1MiB", "steps": 40}
    settings["backbone"] = "small3"
    for seed in (1, 2):
        images[labels >= 2], path = make_noise(200, seed=seed), tmp_path / f"{seed}.npz"
        np.savez(path, x_train=images, y_train=labels, x_test=make_noise(8, seed=seed + 2), y_test=labels[:8])
        decisions.append([task["decisions"] for task in run("auto", data=path, **settings).tasks[0]])
    assert decisions[0][0] == decisions[1][0] and decisions[0][1] != decisions[1][1]


@pytest.mark.parametrize("exits", ["none", "imitation"])
def test_a_block_that_helps_is_added(run, tmp_path, monkeypatch, exits):
    # The candidate's phase is so much longer than the task's own training that the block must help.
    monkeypatch.setattr("cilbench.strategies.auto.strategy.CANDIDATE_LENGTH_FACTOR", 40)
    monkeypatch.setattr("cilbench.strategies.auto.strategy.CANDIDATE_LR_FACTOR", 3)
    settings = {"steps": 2, "tasks": [6, 2], "backbone": "small4", "options": {"auto": {"exits": exits}}}
    row, path = run_and_save(run, tmp_path, "auto", budget="200KiB", precision="fp32", **settings)
    first, model = row.tasks[0]["decisions"], cilbench.load_model(path)
    assert first["gain"] > first["gain_error"] and first["grew"]
    assert len(model.strategy.network.branches) == 1 + sum(task["decisions"]["grew"] for task in row.tasks)
    assert (
        measure_accuracy(model) == pytest.approx(row.last_accuracy)
        and sum_billed_bytes(row.tasks[-1]) <= row.budget_bytes
    )


def test_a_merged_block_gives_the_logits_that_it_was_scored_on():
    strategy, task = make_strategy_at_task(Auto, 1, "small2")
    candidate, images = growth.CandidateBlock(task, strategy.network.eval()).eval(), torch.randn(4, 3, 16, 16)
    torch.nn.init.normal_(candidate.head.weight), torch.nn.init.normal_(candidate.head.bias)
    expected = candidate(strategy.network, images)[:, 1]
    candidate.merge_into(strategy.network)
    torch.testing.assert_close(strategy.network.eval()(images), expected)
