import math
from itertools import count
from unittest.mock import Mock

import pytest

import cilbench
from cilbench.budgets.ladders import LADDERS
from cilbench.suites.loader import load_suite
from tests.support.builtins import CONVOLUTIONAL_STRATEGIES


def test_the_published_ladder_follows_from_the_networks():
    plan = cilbench.plan("cifar100-paper")
    counts = plan.pivot(index="budget_bytes", columns="strategy", values="exemplars")
    assert counts[["icarl", "der", "memo"]].values.tolist() == [
        [2000, 2096, 2118],
        [3634, 2000, 2495],
        [4900, 2000, 2768],
        [6165, 2000, 3040],
        [7431, 2000, 3312],
    ]
    assert tuple(counts.index) == LADDERS["cifar100"] and counts.replay.equals(counts.icarl)
    assert set(plan[plan.backbone == "resnet32"].backbone_in_images) == {603}
    assert plan.fits.all() and not plan.estimated.any()


def test_the_imagenet_ladder_follows_from_the_networks():
    plan = cilbench.plan("imagenet100-paper", strategy=["icarl", "der", "memo"])
    counts = plan.pivot(index="budget_bytes", columns="strategy", values="exemplars")
    assert counts[["icarl", "der", "memo"]].values.tolist() == [
        [2000, 2032, 2115],
        [3136, 2000, 2327],
        [4969, 2000, 2739],  # The paper rounds 4969.9 up.
        [5779, 2000, 2915],
        [7924, 2000, 4171],  # The paper has 4170.
        [8574, 2000, 4270],
    ]


def test_estimates_follow_the_schedule_and_skip_what_does_not_fit():
    infeasible, short = cilbench.plan(
        "quickstart", strategy="der", budget=[1000, "40KiB"], estimate=True
    ).itertuples()
    [long] = cilbench.plan(
        "quickstart", strategy="der", budget="40KiB", steps=10**8, estimate=True
    ).itertuples()
    assert math.isnan(infeasible.seconds) and short.memory_bytes > 10**8
    assert long.seconds > 1000 * short.seconds > 0


def test_estimates_include_the_codec(monkeypatch):
    monkeypatch.setattr("cilbench.planning.cost_estimate.time", Mock(perf_counter=count().__next__))
    grid = {"replay": {"exemplars": ["raw", "png", "jpeg"]}}
    plan = cilbench.plan("quickstart", strategy="replay", budget="1MB", grid=grid, estimate=True)
    raw, lossless, lossy = plan.seconds
    assert raw < lossless < lossy


def test_strict_bytes_by_hand():
    [row] = cilbench.plan(
        "cifar100-paper", strategy="icarl", budget=7_998_016, accounting="strict"
    ).itertuples()
    weights, statistics, counters, head, means = 463_504, 2272, 31, 6500, 6400
    assert row.model_bytes == 4 * (weights + statistics + head + means) + 8 * counters
    assert row.exemplars == (7_998_016 - row.model_bytes) // (3072 + 2)


def test_pins_are_inherited_and_take_the_lower_budget(strategy_file):
    pins = {"replay": {"30KiB": "small2", "40KiB": "small3"}}
    plan = cilbench.plan(
        "quickstart", strategy=strategy_file(""), budget=["20KiB", 40_959, "40KiB"], pins=pins
    )
    assert plan.backbone.tolist() == ["small2", "small2", "small3"]
    assert plan.estimated.all()


def test_the_stated_need_is_the_smallest_budget_that_fits(run):
    settings = {"strategy": "icarl", "tasks": [3, 2, 2], "backbone": "small2"}
    needs = int(cilbench.plan("quickstart", budget=1000, **settings).needs_bytes[0])
    short, enough = run("icarl", budget=[needs - 1, needs]).itertuples()
    assert short.status == "does-not-fit" and f"needs {needs:,} bytes" in short.message and not short.tasks
    assert enough.status == "done" and enough.tasks[-1]["exemplars"] == 7


@pytest.mark.parametrize("suite", ["quickstart", "cifar100-cpu"])
def test_built_in_suites_fit_and_their_budgets_bind(suite):
    plan = cilbench.plan(suite).set_index("strategy")
    assert plan.fits.all()
    images = plan.exemplars.get("joint", 50_000)
    assert (plan.drop("joint", errors="ignore").exemplars < images / 2).all()


def test_another_backbone_resets_the_split_of_a_built_in_suite():
    assert load_suite("cifar100-cpu").options["memo"] == {"split": 5}
    assert load_suite("cifar100-cpu", {"backbone": "resnet32"}).options["memo"] == {}
    overrides = {"backbone": "resnet32", "options.memo.split": 6}
    assert load_suite("cifar100-cpu", overrides).options["memo"] == {"split": 6}


def test_an_estimate_is_the_step_time_times_the_steps_of_all_phases(monkeypatch):
    # Every reading of this clock is one second after the last.
    monkeypatch.setattr("cilbench.planning.cost_estimate.time", Mock(perf_counter=count().__next__))
    settings = {"tasks": [2, 2, 2], "backbone": "small2", "budget": "99KiB", "options.icarl.exits": "plain"}
    plan = cilbench.plan(
        "quickstart", strategy=CONVOLUTIONAL_STRATEGIES, steps=10**6, estimate=True, **settings
    )
    task_lengths = plan.set_index("strategy").seconds / 10**6
    assert task_lengths[["finetune", "replay", "icarl", "der", "gdumb"]].tolist() == pytest.approx(
        [3] * 5, rel=1e-3
    )
    assert task_lengths["bic"] == pytest.approx(1 + 2 * 2, rel=1e-3)  # Later tasks add a correction phase.
    assert (task_lengths > 0.99).all()


@pytest.mark.parametrize(
    ("suite", "label", "expected"),
    [
        ("cifar100-paper", "12.4MiB", (13_018_240, "resnet14", 2000)),
        ("cifar100-paper", "16MiB", (16_906_880, "resnet20", 2000)),
        ("imagenet100-paper", "329 MiB", (345_762_048, "convnet4", 2032)),
    ],
)
def test_a_published_label_means_its_published_budget(suite, label, expected):
    [row] = cilbench.plan(suite, strategy="der", budget=label).itertuples()
    assert (row.budget_bytes, row.backbone, row.exemplars) == expected


def test_a_label_is_a_plain_size_in_bytes_or_in_another_suite():
    assert load_suite("cifar100-paper", {"budget": 16 * 2**20}).budgets == [16 * 2**20]
    assert load_suite("cifar100-cpu", {"budget": "16MiB"}).budgets == [16 * 2**20]
