"""Plans and runs on a timm backbone."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import cilbench
from cilbench.errors import InputError
from cilbench.networks.timm_layers import TokenEmbedding
from cilbench.planning.planner import make_plan
from cilbench.records import store
from cilbench.suites.loader import load_suite
from tests.support.helpers import get_results
from tests.support.settings import TINY
from tests.support.tiny_vit import get_tiny_vit_digest, get_tiny_vit_settings

BACKBONE_BYTES, HEAD_BYTES = 4 * 300_096, 4 * 4 * 65
TRAIN_COUNT, TEST_COUNT = 24, 12


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    digits, path = load_digits(n_class=4), tmp_path_factory.mktemp("data") / "digits.npz"
    images, labels = (15 * digits.images).astype(np.uint8), digits.target
    train, test = slice(TRAIN_COUNT), slice(TRAIN_COUNT, TRAIN_COUNT + TEST_COUNT)
    np.savez(path, x_train=images[train], y_train=labels[train], x_test=images[test], y_test=labels[test])
    return TINY | get_tiny_vit_settings() | {"data": path, "tasks": [2, 2], "steps": 2, "budget": "4MiB"}


@pytest.fixture
def image_counts(monkeypatch):
    """The number of images in each real forward pass of a transformer."""
    counts, forward = [], TokenEmbedding.forward

    def record_count(module, inputs):
        counts.extend([] if inputs.is_meta else [len(inputs)])
        return forward(module, inputs)

    monkeypatch.setattr(TokenEmbedding, "forward", record_count)
    return counts


def plan_run(strategy, settings, **changes):
    return cilbench.plan("quickstart", strategy=strategy, **settings | changes).iloc[0]


def test_a_fine_tuned_backbone_is_billed_whole_and_exemplars_at_their_stored_size(run, settings):
    budget = BACKBONE_BYTES + HEAD_BYTES + 10 * (8 * 8 + 2)
    planned, result = (
        plan_run("replay", settings, budget=budget),
        run(**settings | {"budget": budget}).iloc[0],
    )
    assert (planned.model_bytes, planned.exemplars) == (BACKBONE_BYTES + HEAD_BYTES, 10)
    assert (result.tasks[-1]["bytes"], result.tasks[-1]["exemplars"]) == (budget, 10)


def test_the_record_names_the_checkpoint_and_the_preprocessing(run, settings, tmp_path):
    run("simplecil", **settings, out=tmp_path)
    [record] = map(store.read, tmp_path.rglob("*.record.json"))
    digest = get_tiny_vit_digest()
    assert (record.pretrained, record.pretrained_digest) == (f"tiny-vit.safetensors {digest[:6]}", digest)
    assert record.input_size == 32
    assert record.preprocessing == {"interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    ledger = {entry.kind: entry.bytes for entry in record.tasks[-1].ledger}
    assert ledger["pretrained"] == BACKBONE_BYTES
    assert record.tasks[-1].bytes == sum(ledger.values()) - BACKBONE_BYTES


@pytest.mark.parametrize("weights", ["fp32", "int8"])
def test_a_second_command_computes_no_features_and_gives_the_same_results(
    run, settings, weights, image_counts, monkeypatch, tmp_path
):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path))
    # Otherwise the counts would include the padding of batches.
    monkeypatch.setattr("cilbench.networks.feature_cache.MAX_CPU_BATCH_SIZE", 1)
    settings = settings | {"accounting": "strict", "weights": weights}
    cold, cold_count = run("simplecil", **settings).iloc[0], sum(image_counts)
    image_counts.clear()
    warm = run("simplecil", **settings).iloc[0]
    # Latency and the audit of `predict` run the backbone in both.
    assert cold_count - sum(image_counts) == TRAIN_COUNT + TEST_COUNT and sum(image_counts) > 0
    assert get_results(cold) == get_results(warm)
    assert cold.tasks[-1]["inference_macs"] == warm.tasks[-1]["inference_macs"] > BACKBONE_BYTES / 4
    assert warm.tasks[-1]["bytes"] == plan_run("simplecil", settings).model_bytes
    assert (warm.tasks[-1]["bytes"] < BACKBONE_BYTES / 3) == (weights == "int8")


@pytest.mark.parametrize("strategy", ["ewc", "fetril", "latent-replay", "memo"])
def test_a_plan_runs_no_backbone_and_needs_no_weights(settings, image_counts, strategy):
    planned = plan_run(strategy, settings, pretrained="absent.safetensors")
    assert planned.model_bytes > BACKBONE_BYTES and not image_counts


@pytest.mark.parametrize("strategy", ["simplecil", "feature-replay"])
def test_an_estimate_times_a_frozen_backbone_without_filling_the_cache(
    settings, image_counts, strategy, monkeypatch, tmp_path
):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path))
    assert plan_run(strategy, settings, estimate=True).memory_bytes > 0
    assert set(image_counts) == {2} and not (tmp_path / "features").exists()


def test_a_plan_bills_a_branch_that_trained_before_it_was_frozen(settings):
    assert plan_run("der", settings).model_bytes > 2 * BACKBONE_BYTES


@pytest.mark.parametrize(
    ("strategy", "changes", "message"),
    [
        ("podnet", {}, "podnet cannot run on timm/test_vit: it needs convolutional maps"),
        ("parallel-streams", {}, "it needs convolutional maps"),
        ("replay", {"options": {"replay": {"exits": "plain"}}}, "exits = 'plain' needs convolutional maps"),
        ("routed", {"options": {"routed": {"router": "pooled"}}}, "router = 'pooled' needs"),
        ("pnc", {}, "built-in backbones only"),
        ("der-pruned", {"backbone": "timm/test_resnet"}, "built-in backbones only"),
        ("replay", {"input_size": 20}, "cannot take input_size = 20"),
        ("replay", {"backbone": "small2"}, "only a timm backbone resizes"),
        ("replay", {"backbone": "small2", "input_size": None}, "not identical to it"),
    ],
)
def test_a_plan_refuses_what_the_backbone_cannot_do(settings, strategy, changes, message):
    with pytest.raises(InputError, match=message):
        plan_run(strategy, settings, **changes)


def test_a_timm_convolutional_network_has_feature_maps(settings):
    assert plan_run("podnet", settings, backbone="timm/test_resnet").fits


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("adamw", 1e-4)),
        ({"recipe": "paper"}, ("adamw", 1e-4)),
        ({"optimizer": "sgd"}, ("sgd", 1e-3)),
        ({"optimizer": "sgd", "learning_rate": 0.05}, ("sgd", 0.05)),
    ],
)
def test_the_default_learning_rate_is_for_fine_tuning(settings, changes, expected):
    [plan] = make_plan(load_suite("quickstart", settings | changes | {"strategy": "replay"}))
    recipe = plan.spec.recipe
    for phase in (recipe.initial_phase, recipe.incremental_phase):
        assert (phase.optimizer, phase.learning_rate) == pytest.approx(expected)
