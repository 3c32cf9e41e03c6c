"""What holds for all six strategies that tune a transformer."""

from dataclasses import replace

import pytest
import torch

import cilbench
from cilbench.budgets.memory_budget import DoesNotFitError
from cilbench.training.pretrained_recipes import adapt_recipe
from cilbench.training.recipes import RECIPES
from tests.support.tiny_vit import get_tiny_vit_settings, make_tiny_vit
from tests.support.transformer_runs import TASK_COUNT, make_learner, run_task, train_tasks

SIZE_OPTIONS = {
    "aper": "rank",
    "ease": "rank",
    "slca": "rank",
    "l2p": "pool_size",
    "dualprompt": "expert_length",
    "coda-prompt": "pool_size",
}


@pytest.fixture(scope="module", params=SIZE_OPTIONS)
def strategy(request):
    strategy = train_tasks(request.param, TASK_COUNT).strategy
    strategy.network.eval()
    return strategy


@torch.no_grad()
def test_a_prediction_ignores_the_other_images_of_its_batch(strategy):
    images = torch.randn(12, 3, 16, 16) + 3 * torch.randn(12, 3, 1, 1)
    alone = torch.cat([strategy.predict(image[None]) for image in images])
    torch.testing.assert_close(strategy.predict(images), alone, atol=1e-4, rtol=0)


def test_only_slca_changes_the_pretrained_tensors(strategy):
    network = strategy.network
    backbone = network.branches if strategy.name == "slca" else network.backbone
    pretrained = torch.nn.Sequential(*make_tiny_vit((3, 16, 16)).blocks)
    is_equal = {a.equal(b) for a, b in zip(backbone.parameters(), pretrained.parameters(), strict=True)}
    assert is_equal == {strategy.name != "slca"}


@pytest.mark.parametrize(
    ("name", "weights", "budget"),
    [
        ("aper", "fp32", 40_000),
        ("aper", "int8", 20_000),
        ("ease", "fp32", 60_000),
        ("slca", "fp32", None),
        ("l2p", "fp16", 40_000),
        ("dualprompt", "fp32", 40_000),
        ("coda-prompt", "fp32", 100_000),
    ],
)
def test_the_size_is_the_largest_that_fits_in_the_budget(name, weights, budget):
    def run_all_tasks(budget, options=None):
        learner = make_learner(name, options, budget=budget, weights=weights)
        first, *_, last = (run_task(learner, index) for index in range(TASK_COUNT))
        billed_bytes = learner.context.memory_budget.rule.count_billed_bytes(last.snapshot.ledger)
        return first.decisions[SIZE_OPTIONS[name]], billed_bytes

    size, billed_bytes = run_all_tasks(budget or 4 * make_tiny_vit().parameter_count + 10_000)
    assert run_all_tasks(billed_bytes) == (size, billed_bytes)
    assert run_all_tasks(billed_bytes - 1)[0] == size - (TASK_COUNT if name == "coda-prompt" else 1)


def test_a_size_that_is_set_is_not_reduced_to_fit():
    with pytest.raises(DoesNotFitError):
        train_tasks("aper", 1, {"rank": 32}, budget=40_000)


def test_a_plan_predicts_the_billed_bytes(run):
    settings = get_tiny_vit_settings() | {"budget": "2MiB", "tasks": [2, 2], "steps": 1, "validation": 0.8}
    settings["options"] = {"slca": {"alignment_samples": 4}, "l2p": {"pool_size": 8}}
    planned = cilbench.plan("quickstart", strategy=list(SIZE_OPTIONS), **settings)
    runs = run(list(SIZE_OPTIONS), **settings)
    billed_bytes = {row.strategy: row.tasks[-1]["bytes"] for row in runs.itertuples()}
    assert billed_bytes == dict(zip(planned.strategy, planned.model_bytes, strict=True))


@pytest.mark.parametrize("name", SIZE_OPTIONS)
def test_a_plan_refuses_a_convolutional_backbone(name):
    with pytest.raises(ValueError, match=f"{name} cannot run on small4: .*vision transformer"):
        cilbench.plan("quickstart", strategy=name, backbone="small4")


def test_the_fast_recipe_changes_only_the_optimizer_and_other_strategies_keep_theirs():
    shared = RECIPES["fast"]()
    adapted = adapt_recipe(shared, "my-prompts", "l2p", "finetune")
    assert adapted.initial_phase.optimizer == "adam"
    assert adapted.map_phases(lambda phase: phase.with_optimizer("sgd")) == shared.map_phases(
        lambda phase: replace(phase.with_optimizer("sgd"), weight_decay=0.0)
    )
    assert adapt_recipe(shared, "replay") is shared
