"""Each baseline's defining mechanism, against a value computed by hand."""

import copy
from dataclasses import replace
from math import exp, log

import pytest
import torch
from torch import nn

import cilbench
from cilbench.budgets.ledger import Category
from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.engine.learner import Learner
from cilbench.networks.pruning import ChannelDependencyGraph
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.strategies.bic import BiasCorrectionLayer
from cilbench.strategies.der_pruned import ChannelGates
from cilbench.strategies.fetril import translate_features
from cilbench.strategies.foster import compute_class_weights
from cilbench.strategies.podnet import ProxyHead, compute_nca_loss, compute_pooled_distance
from cilbench.training.augmentation import normalize
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.recipes import make_paper_recipe
from tests.support.helpers import (
    capture_fit_specs,
    make_context,
    make_noise_task_data,
    make_strategy_at_task,
    sum_billed_bytes,
)
from tests.support.second_task import (
    fill_memory_from_task,
    make_strategy_at_second_task,
    make_task_batch,
    set_constant_logits,
)

# The teacher's (2 log 3, 0) softens to (3/4, 1/4), and the student's (0, 2 log 2) to (1/3, 2/3).
DISTILLATION_LOSS = -(0.75 * log(1 / 3) + 0.25 * log(2 / 3))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lwf", -log(1 / 4) + 3 * DISTILLATION_LOSS),
        ("wa", -log(1 / 9) + 2 * DISTILLATION_LOSS),
        ("bic", (-log(1 / 9) + DISTILLATION_LOSS) / 2),
    ],
)
def test_distillation_losses(name, expected):
    strategy, task = make_strategy_at_second_task(name)
    set_constant_logits(task.scratch.teacher.head, 2 * log(3), 0)
    set_constant_logits(strategy.network.head, 0, 2 * log(2), 0, log(3))
    assert strategy.loss(make_task_batch(task, 2, 2)).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["wa", "der", "memo"])
@pytest.mark.parametrize(
    ("recipe", "new_norms", "expected_norms", "expected_factor"),
    [
        ("paper", [4, 12], [1, 3], 0.25),
        ("fast", [4, 12], [1, 3], 0.25),
        ("paper", [0.5, 1.5], [1, 3], 2),
        ("fast", [0.5, 1.5], [0.5, 1.5], 2),
    ],
)
def test_aligning_enlarges_new_rows_only_after_unbalanced_batches(
    name, recipe, new_norms, expected_norms, expected_factor
):
    strategy, task = make_strategy_at_second_task(name, recipe=recipe)
    weight = strategy.network.head.weight.data.zero_()
    weight[:, 0] = torch.tensor([1, 3, *new_norms])
    strategy.after_task(task)
    assert weight[:, 0].tolist() == [1, 3, *expected_norms]
    assert task.decisions["alignment_factor"] == expected_factor


@pytest.mark.parametrize("logit_adjustment", [False, True])
@pytest.mark.parametrize("name", ["finetune", "lwf", "ewc"])
def test_a_task_of_one_class_is_learned_without_exemplars(run, name, logit_adjustment):
    options = {name: {"logit_adjustment": logit_adjustment}}
    [tasks] = run(name, tasks=[4, 1, 1], steps=30, budget="64KiB", options=options).tasks
    assert all(task["task_accuracies"][-1] > 80 for task in tasks[1:])


def test_ewc_averages_its_fisher_terms_by_class_count():
    strategy, task = make_strategy_at_task(get_builtin_strategies()["ewc"], 3, "small2", train=False)
    task.labels = 4 + task.labels % 2
    strategy.fisher.fill_(3)
    strategy.compute_fisher = lambda task: torch.full_like(strategy.fisher, 9)
    strategy.train(task)
    assert strategy.fisher.unique().tolist() == pytest.approx([(4 * 3 + 2 * 9) / 6])


def test_ewc_has_the_surveys_schedule():
    phase = make_paper_recipe("ewc", "finetune").incremental_phase
    assert (phase.length, phase.milestones) == (180, (70, 120, 150))


def test_ewc_penalizes_each_weights_shift_by_its_fisher_term():
    strategy, task = make_strategy_at_second_task("ewc", options={"strength": 4})
    set_constant_logits(strategy.network.head, 9.0, 9, 0, 0)
    strategy.fisher.zero_()[:2] = torch.tensor([0.5, 1e9])
    strategy.get_penalized_parameters()[0].data[0, 0, 0, :2] += torch.tensor([3, 0.1])
    # The second is capped at 1 / the learning rate.
    assert strategy.loss(make_task_batch(task, 2, 3)).item() == pytest.approx(
        log(2) + (4 * 0.5 * 9 + 10 * 0.01) / 2
    )


def test_ewcs_fisher_term_squares_each_images_gradient():
    strategy, task = make_strategy_at_task(get_builtin_strategies()["ewc"], 1, "small2", count=2)
    shift = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 16))
    nn.init.zeros_(shift[2].weight), nn.init.zeros_(shift[2].bias)
    strategy.network.branches[0] = shift
    strategy.network.head.weight.data.zero_()[0, 0] = 3
    # Both classes have probability 1/2, so the first bias's gradients are -3/2 and +3/2, with a mean of 0.
    assert strategy.compute_fisher(task)[-16].item() == pytest.approx(9 / 4)


def test_bic_corrects_one_tasks_logits():
    correction = BiasCorrectionLayer(1, 3)
    correction.scale.data[:], correction.shift.data[:] = 0.5, -1
    assert correction(torch.tensor([[4.0, 4, 6, 4]])).tolist() == [[4, 1, 2, 4]]


def test_bic_holds_out_from_its_memory_and_corrects_a_frozen_network():
    strategy, task = make_strategy_at_second_task("bic", count=80, steps=40, batch_size=8)
    fill_memory_from_task(strategy, task)
    states = []
    first, second = capture_fit_specs(
        strategy, task, lambda: states.append(copy.deepcopy(strategy.network.state_dict()))
    )
    assert second.labels.bincount().tolist() == [2] * 4 and len(first.indices) == 80 - 8
    assert not any(image.equal(held) for image in first.images[first.indices] for held in second.images)
    torch.testing.assert_close(states[1], strategy.network.state_dict(), atol=0, rtol=0)
    assert strategy.corrections[0].shift.item() != 0
    assert (second.phase.length, second.phase.learning_rate) == (
        first.phase.length,
        first.phase.learning_rate,
    )


def test_podnets_losses():
    # The true class, less the margin, against the two others only. The second image is past the hinge.
    logits = torch.tensor([[1.0, log(2), log(3)], [0, 9, 0]])
    assert compute_nca_loss(logits, torch.tensor([0, 1]), 0.6).item() == pytest.approx((log(5) - 0.4) / 2)
    # Squares pooled along each side give (1, 0, 1, 0) and (0, 4, 4, 0), which are 60 degrees apart.
    new, old = torch.tensor([[[[1.0, 0], [0, 0]]]]), torch.tensor([[[[0.0, 2], [0, 0]]]])
    assert compute_pooled_distance([new, new], [old, new]).item() == pytest.approx(1 / 2)


def test_podnets_proxies_merge_by_softmax():
    head = ProxyHead(2, 1, proxies=2, sharpness=3)
    head.weight.data = torch.tensor([[5.0, 0], [0, 1]])
    assert head(torch.tensor([[2.0, 0]])).item() == pytest.approx(3 * exp(3) / (exp(3) + 1))


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "adam", "adamw"])
def test_podnets_old_proxies_never_change(optimizer):
    strategy, task = make_strategy_at_second_task("podnet", options={"proxies": 1})
    weight, snapshots = strategy.network.head.weight, []

    class RecordWeight(TrainerCallback):
        def on_batch_start(self, batch):
            snapshots.append(weight.detach().clone())

    task.trainer.callbacks.append(RecordWeight())
    phase = replace(task.phase.with_length(3, "steps").with_optimizer(optimizer), weight_decay=0.1)
    task.fit(strategy.network, strategy.loss, task.images, task.labels, phase=phase)
    for later in (*snapshots[1:], weight):
        assert (later != snapshots[0]).any(1).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("recipe", "sharpness", "has_final_relu", "expected_loss"),
    [("paper", 1, False, log(4 / 3)), ("fast", 18, True, 0)],
)
def test_podnet_follows_the_survey_under_the_paper_recipe(recipe, sharpness, has_final_relu, expected_loss):
    strategy, task = make_strategy_at_task(get_builtin_strategies()["podnet"], 1, recipe=recipe)
    network = strategy.network
    assert (network.head.sharpness, network.head.scale.item()) == (sharpness, sharpness)
    assert (network.features(normalize(task.images)).min() >= 0) == has_final_relu
    loss = strategy.compute_classification_loss(torch.tensor([[log(3), 0]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(expected_loss)


def test_podnets_balanced_phase_is_no_larger_than_the_memory():
    strategy, task = make_strategy_at_second_task("podnet", count=48)
    fill_memory_from_task(strategy, task)
    _, balanced = capture_fit_specs(strategy, task)
    assert balanced.labels[balanced.indices].bincount().tolist() == [6] * 4


def test_fosters_class_weights_reweight_the_teacher():
    # 1 / (1 + 1/2) and 1, over their mean of 5/6.
    torch.testing.assert_close(compute_class_weights(torch.tensor([2, 1]), 0.5), torch.tensor([0.8, 1.2]))
    strategy, task = make_strategy_at_second_task("foster", options={"compression_beta": 0.5})
    task.scratch.image_count, task.scratch.teacher = 6, lambda images: torch.zeros(2, 4)
    set_constant_logits(strategy.network.head, 0, 2 * log(2), 0, 2 * log(2))
    expected = -(0.4 * log(1 / 6) + 0.6 * log(1 / 3))
    assert strategy.loss(
        make_task_batch(task, 0, 0, log_prior=(torch.tensor([2, 1, 2, 1]) / 6).log())
    ).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("recipe", "logit_adjustment", "draws_per_epoch"),
    [("paper", False, [1, 1, 7, 7]), ("fast", False, [4, 4, 4, 4]), ("paper", True, [1, 1, 1, 1])],
)
def test_fosters_class_weights_follow_the_batches(recipe, logit_adjustment, draws_per_epoch):
    options = {"logit_adjustment": logit_adjustment}
    strategy, task = make_strategy_at_second_task("foster", recipe=recipe, options=options)
    task.scratch.image_count, weights = 16, []

    def record_weights(batch):
        weights.append(strategy.get_class_weights(batch, None, 0.5))
        return strategy.network(batch.images).sum()

    task.fit(strategy.network, record_weights, task.images, torch.tensor([0, 1] + [2, 3] * 7))
    torch.testing.assert_close(weights[0], compute_class_weights(torch.tensor(draws_per_epoch), 0.5))


def test_foster_is_scored_on_the_one_backbone_that_it_is_billed_for(run):
    foster, replay = (tasks[-1] for tasks in run(["foster", "replay"]).tasks)
    assert (foster["ledger"], foster["inference_macs"]) == (replay["ledger"], replay["inference_macs"])
    assert (foster["train_steps"], replay["train_steps"]) == (6 + 5, 6)


def test_gdumb_trains_a_new_network_on_its_memory_alone():
    strategy, task = make_strategy_at_task(get_builtin_strategies()["gdumb"], 1, "small2")
    earlier = strategy.network
    strategy.before_task(task)
    assert not next(earlier.parameters()).equal(next(strategy.network.parameters()))
    assert capture_fit_specs(strategy, task) == []
    rows = strategy.select_exemplars(task, [3, 2])
    strategy.memory.add(task.images[rows], task.labels[rows])
    [fit_spec] = capture_fit_specs(strategy, task, hook="refresh")
    assert fit_spec.labels.tolist() == [0, 0, 0, 1, 1] and fit_spec.images.equal(task.images[rows])


def test_training_at_the_boundary_counts_as_training(monkeypatch):
    """The clock advances by one second at each optimizer step, and at no other time."""
    seconds = [0.0]

    class AdvanceClock(TrainerCallback):
        def on_step_end(self):
            seconds[0] += 1

    context = make_context("small2", steps=5)
    learner = Learner(strategy_class=get_builtin_strategies()["gdumb"], options={}, context=context)
    monkeypatch.setattr("time.perf_counter", lambda: seconds[0])
    budget = MemoryBudget(limit_bytes=None, max_exemplars=8)
    result = learner.run_task(make_noise_task_data(0, context), budget, trainer_callbacks=[AdvanceClock()])
    assert (result.metrics.steps, result.metrics.train_seconds, result.overhead_seconds) == (5, 5, 0)


def test_dark_replay_matches_an_exemplars_stored_logits():
    strategy, task = make_strategy_at_second_task("dark-replay", options={"alpha": 0.5, "beta": 3})
    set_constant_logits(strategy.network.head, 0.0, 0, 0, 0)
    fields = {"logits": torch.tensor([[2, *[torch.nan] * 3], [5, 5, 5, 5]]).half()}
    loss = strategy.loss(make_task_batch(task, 0, 3, fields=fields))
    assert loss.item() == pytest.approx((3 + 1) / 2 * log(4) + 0.5 * 2**2)


def test_dark_replay_stores_the_logits_of_an_exemplars_own_task():
    strategy, task = make_strategy_at_second_task("dark-replay")
    strategy.memory.add(task.images[:1], task.labels[:1], {"logits": torch.tensor([[1.0, 2]]).half()})
    strategy.before_task(task)
    set_constant_logits(strategy.network.head, 3.0, 4, 5, 6)
    assert strategy.memory.fields["logits"].nan_to_num(-1).tolist() == [[1, 2, -1, -1]]
    assert strategy.encode_exemplars(task, torch.tensor([2]))["logits"].tolist() == [[3, 4, 5, 6]]


def test_er_ace_masks_the_old_classes_for_new_images_only():
    strategy, task = make_strategy_at_second_task("er-ace")
    set_constant_logits(strategy.network.head, log(4), log(2), 0, log(3))
    # The exemplar has probability 4/10. The new images have 1/10 and 3/10, or 1/4 and 3/4 in their task.
    masked_loss = -(log(1 / 4) + log(3 / 4)) / 2
    replay_loss = -log(4 / 10) / 2 - (log(1 / 10) + log(3 / 10)) / 4
    assert strategy.loss(make_task_batch(task, 0, 2, 3)).item() == pytest.approx(masked_loss + replay_loss)
    assert strategy.loss(make_task_batch(task, 0, 0)).item() == pytest.approx(-log(4 / 10) / 2)


def test_fetril_translates_the_most_similar_new_class_to_each_old_mean():
    new_classes = [torch.tensor([[1.0, 0], [3, 0]]), torch.tensor([[0.0, 1], [0, 2], [0, 6]])]
    features, labels = translate_features(new_classes, old_means=torch.tensor([[1.0, 10], [9, 1]]))
    assert labels.tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3, 3]
    assert features[:5].tolist() == [[1, 8], [1, 9], [1, 13], [8, 1], [10, 1]]
    assert features[5:].equal(torch.cat(new_classes))


def test_fetril_trains_only_its_head_and_keeps_the_class_means():
    strategy, task = make_strategy_at_second_task("fetril")
    before = copy.deepcopy(strategy.network.state_dict())
    strategy.train(task)
    strategy.after_task(task)
    after = strategy.network.state_dict()
    assert [name for name in before if not before[name].equal(after[name])] == ["head.weight", "head.bias"]
    expected = strategy.network.eval().features(normalize(task.images[task.labels == 3])).mean(0)
    torch.testing.assert_close(strategy.class_means[3], expected)


def test_latent_replay_trains_the_deep_blocks_on_stored_activations():
    strategy, task = make_strategy_at_second_task("latent-replay", options={"split": 1})
    # With these constants, the first block outputs relu(2, -1) at each of 8x8 positions.
    norm = strategy.network.shared[0].norm
    norm.weight.data, norm.bias.data = torch.zeros(2), torch.tensor([2.0, -1])
    fill_memory_from_task(strategy, task)
    expected = torch.tensor([2, 0]).half()[:, None, None].expand(8, 2, 8, 8)
    assert strategy.memory.fields["latents"].equal(expected) and not strategy.memory.has_images

    strategy.memory.fields["latents"] += 1
    before = copy.deepcopy(strategy.network.state_dict())
    [spec] = capture_fit_specs(strategy, task)
    assert spec.images.equal(torch.cat([expected + 1, expected]))
    for name, tensor in strategy.network.state_dict().items():
        assert tensor.equal(before[name]) == name.startswith("shared"), name


def test_latent_replay_is_billed_for_its_activations_and_refuses_exits(run):
    last = run("latent-replay").tasks[0][-1]
    # Block 4 of small2 outputs 8 channels of 2x2 positions for a digit. A label has 2 bytes.
    assert sum_billed_bytes(last, attribute="memory") == last["exemplars"] * (8 * 2 * 2 * 2 + 2) > 0
    with pytest.raises(cilbench.InputError, match="exits expects exemplars with images"):
        run("latent-replay", options={"latent-replay": {"exits": "plain"}})


@pytest.mark.parametrize("accounting", ["strict", "paper"])
def test_dark_replays_logits_count_in_an_exemplars_bytes(run, accounting):
    last = run("dark-replay", accounting=accounting).tasks[0][-1]
    assert {entry["kind"]: entry["bytes"] for entry in last["ledger"]}[Category.EXEMPLAR_FIELDS] == last[
        "exemplars"
    ] * 7 * 2
    unused = 7 if accounting == "paper" else 1
    assert 0 <= 24 * 1024 - last["bytes"] < unused * (64 + 2 + 14)


def test_der_pruneds_sparsity_term_and_cap():
    strategy, _ = make_strategy_at_task(get_builtin_strategies()["der-pruned"], 1, "convnet2")
    gates = ChannelGates(ChannelDependencyGraph(strategy.network.branches[0]), step_count=1)
    gates.scores.data[3:67] = torch.linspace(-1, 3, 64)
    # 48 of the 64 inner gates are open, and both convolutions shrink with them.
    assert gates.compute_kept_fraction(gates()).item() == pytest.approx(48 / 64, abs=0.005)
    assert [int(mask.sum()) for mask in gates.compute_masks(1)] == [3, 48, 64]
    assert gates.compute_masks(0.5)[1].tolist() == [False] * 32 + [True] * 32
    # The gradient is that of the unscaled sigmoid, even where the steep one is flat.
    gates()[1][-1].backward()
    assert gates.scores.grad[66].item() == pytest.approx(exp(3) / (1 + exp(3)) ** 2)


@pytest.mark.parametrize("backbone", ["small4", "resnet14"])
def test_der_pruned_is_really_smaller(backbone):
    pruned, full = (
        make_strategy_at_task(get_builtin_strategies()[name], 3, backbone)[0].network
        for name in ("der-pruned", "der")
    )
    for pruned_branch, full_branch in zip(pruned.branches[:2], full.branches[:2], strict=True):
        sizes = [
            sum(w.numel() for w in branch.parameters() if w.ndim == 4)
            for branch in (pruned_branch, full_branch)
        ]
        assert 0.3 < sizes[0] / sizes[1] <= 0.4


@pytest.mark.parametrize("freeze_shallow", [False, True])
@pytest.mark.parametrize("freeze_deep", [False, True])
def test_memos_four_freezing_choices_at_any_split(freeze_shallow, freeze_deep):
    options = {"split": 2, "freeze_shallow": freeze_shallow, "freeze_deep": freeze_deep}
    strategy, task = make_strategy_at_second_task("memo", options=options, steps=2)
    parts = strategy.network.shared, *strategy.network.branches
    before = [copy.deepcopy(part.state_dict()) for part in parts]
    strategy.train(task)
    held = [
        all(map(torch.equal, part.state_dict().values(), old.values()))
        for part, old in zip(parts, before, strict=True)
    ]
    assert (len(parts[0]), held) == (2, [freeze_shallow, freeze_deep, False])


def test_the_auxiliary_loss_has_any_weight():
    strategy, task = make_strategy_at_second_task("memo", options={"auxiliary_weight": 0.25})
    set_constant_logits(strategy.network.head, 0.0, 0, 0, 0)
    set_constant_logits(task.scratch.auxiliary, 0.0, 0, 0)
    assert strategy.loss(make_task_batch(task, 0, 3)).item() == pytest.approx(log(4) + log(3) / 4)
