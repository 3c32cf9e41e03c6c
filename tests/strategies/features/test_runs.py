"""Whole runs of the strategies on frozen features: their sizes, their backbones and online streams."""

import numpy as np
import pytest

import cilbench
from tests.support.builtins import FROZEN_FEATURE_STRATEGIES
from tests.support.helpers import get_results, sum_billed_bytes, write_npz
from tests.support.runs import measure_accuracy, run_and_save
from tests.support.tiny_vit import get_tiny_vit_settings

FEATURE_SIZE, CLASS_COUNT = 64, 4


def get_settings(**changes):
    return get_tiny_vit_settings() | {"tasks": [2, 2], "validation": 0.8} | changes


@pytest.mark.parametrize(
    ("name", "size_name", "size", "expected_bytes"),
    [
        ("ranpac", "width", 50, 4 * (50 * 51 // 2 + CLASS_COUNT * 50)),
        ("fecam", "rank", 3, CLASS_COUNT * (4 + 2 * 3) * FEATURE_SIZE),
        ("fecam", "rank", FEATURE_SIZE, CLASS_COUNT * 4 * 64 * 65 // 2),
    ],
)
def test_the_size_is_the_largest_that_fits_after_the_last_task(run, name, size_name, size, expected_bytes):
    runs = run(name, **get_settings(budget=[expected_bytes - 1, expected_bytes])).sort_values("budget_bytes")
    smaller, exact = (tasks[-1] for tasks in runs.tasks)
    assert (exact["bytes"], exact["decisions"][size_name]) == (expected_bytes, size)
    assert smaller["decisions"][size_name] < size


def test_a_width_that_is_set_is_not_reduced_to_fit():
    settings = get_settings(budget=10_000, options={"ranpac": {"width": 100}})
    assert not cilbench.plan("quickstart", strategy="ranpac", **settings).fits.any()


@pytest.mark.parametrize(
    ("encoding", "row_bytes", "codebook_bytes"),
    [("fp16", 2 * 64, 0), ("int8", 64 + 2, 0), ("pq", 32, 256 * 64 * 2)],
)
def test_feature_replay_fills_the_budget_with_features(run, tmp_path, encoding, row_bytes, codebook_bytes):
    budget = codebook_bytes + 40 * (row_bytes + 2)
    settings = get_settings(budget=budget, options={"feature-replay": {"encoding": encoding}}, validation=0.0)
    row, path = run_and_save(run, tmp_path, "feature-replay", precision="fp32", **settings)
    assert (row.tasks[-1]["bytes"], row.tasks[-1]["exemplars"]) == (budget, 40)
    assert cilbench.plan("quickstart", strategy="feature-replay", **settings).exemplars.tolist() == [40]
    assert measure_accuracy(cilbench.load_model(path)) == pytest.approx(row.last_accuracy)


def test_codes_longer_than_the_features_are_refused():
    options = {"feature-replay": {"encoding": "pq", "code_bytes": 65}}
    with pytest.raises(cilbench.InputError, match="code_bytes is 65; expected at most 64"):
        cilbench.plan("quickstart", strategy="feature-replay", **get_settings(options=options))


def test_ranpac_tunes_adapters_in_the_first_task_only_and_pays_for_them_in_width(run):
    variants = {"tuned": {"strategy": "ranpac", "adapter_rank": 2}}
    runs = run(["ranpac", "tuned"], **get_settings(variants=variants, steps=3)).sort_values("variant")
    plain, tuned = runs.tasks
    assert [[task["train_steps"] for task in tasks] for tasks in (plain, tuned)] == [[0, 0], [3, 0]]
    assert sum_billed_bytes(tuned[-1], "weights") == 4 * 6 * (2 * 2 * FEATURE_SIZE + 2 + FEATURE_SIZE)
    assert tuned[-1]["decisions"]["width"] < plain[-1]["decisions"]["width"]


def test_a_backbone_from_scratch_is_trained_in_the_first_task_and_then_frozen(run, tmp_path):
    weights = []
    for tasks in ([3], [3, 2, 2]):
        row, path = run_and_save(run, tmp_path / str(len(tasks)), "slda", tasks=tasks)
        weights.append(cilbench.load_model(path).strategy.network.state_dict())
    assert [task["train_steps"] for task in row.tasks] == [6, 0, 0]
    assert all(tensor.equal(weights[1][name]) for name, tensor in weights[0].items())


def test_classes_of_one_image_can_be_learned(run, tmp_path):
    path = write_npz(tmp_path, [1, 1, 2, 5])
    runs = run(FROZEN_FEATURE_STRATEGIES, **get_settings(data=str(path), validation=0.0, budget="40KiB"))
    assert set(runs.status) == {"done"}, runs.message.tolist()


def test_online_slda_ends_as_offline_slda_does(run):
    offline, online = (
        run("slda", **get_settings(), **scenario).iloc[0] for scenario in ({}, {"scenario": "online"})
    )
    assert online.tasks[-1]["bytes"] == offline.tasks[-1]["bytes"]
    np.testing.assert_allclose(get_results(online)[-1][0], get_results(offline)[-1][0], atol=0.5)
