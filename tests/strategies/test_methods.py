import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.engine.learner import Learner
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.options import configure_strategy_class
from cilbench.runtime.device import Hardware
from cilbench.training.augmentation import normalize
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.task import Task
from tests.support import reference_losses
from tests.support.builtins import CONVOLUTIONAL_STRATEGIES, FROZEN_FEATURE_STRATEGIES, get_small_options
from tests.support.helpers import (
    make_batch,
    make_context,
    make_noise_task,
    make_noise_task_data,
    make_strategy_at_task,
)


def get_gradients(modules):
    return [parameter.grad for module in modules for parameter in module.parameters()]


def compute_relative_error(gradients, expected):
    assert [gradient is None for gradient in gradients] == [gradient is None for gradient in expected]
    actual, expected = (
        torch.cat([gradient.flatten() for gradient in side if gradient is not None])
        for side in (gradients, expected)
    )
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("backbone", ["resnet14", "convnet2", "small4"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["icarl", "der", "memo"])
def test_the_optimized_step_equals_the_reference_implementation(name, precision, backbone):
    hardware = Hardware.choose("cpu", precision)
    strategy, task = make_strategy_at_task(
        get_builtin_strategies()[name], 2, backbone, hardware, augmentation=()
    )
    strategy.train(task)
    teacher = copy.deepcopy(strategy.network).eval()
    strategy.task = task = make_noise_task(2, backbone, hardware, augmentation=())
    strategy.before_task(task)
    modules = [strategy.network] + ([] if name == "icarl" else [task.scratch.auxiliary])
    images = normalize(task.images).contiguous()

    def run_reference(uses_bf16):
        copies = [module.to(memory_format=torch.contiguous_format) for module in copy.deepcopy(modules)]
        copies[0].branches[:-1].eval()
        with torch.autocast("cpu", enabled=uses_bf16):
            if name == "icarl":
                loss = reference_losses.compute_icarl_loss(copies[0], teacher, images, task.labels)
            else:
                loss = reference_losses.compute_expansion_loss(copies[0], copies[1], 4, images, task.labels)
        loss.backward()
        return loss.item(), get_gradients(copies)

    expected_loss, expected_gradients = run_reference(uses_bf16=False)
    max_error = 2e-3
    if precision == "bf16":
        # Rounding flips ReLUs, so the bound is the error that the reference itself has under autocast.
        max_error = 1.25 * compute_relative_error(run_reference(uses_bf16=True)[1], expected_gradients)
    recorded = {}

    class RecordStep(TrainerCallback):
        def after_backward(self):
            recorded["gradients"] = get_gradients(modules)

        def on_log(self, values, step, phase_fraction):
            recorded["loss"] = values["loss"]

    task.trainer.callbacks.append(RecordStep())
    task.fit(strategy.network, strategy.loss, task.images, task.labels, extras=modules[1:])
    assert recorded["loss"] == pytest.approx(expected_loss, rel=1e-5 if precision == "fp32" else 2e-2)
    assert compute_relative_error(recorded["gradients"], expected_gradients) < max_error


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, get_small_options(name)) for name in CONVOLUTIONAL_STRATEGIES), ("der", {"exits": "plain"})],
    ids=str,
)
def test_batch_norm_statistics_change_only_inside_fit(name, options, monkeypatch):
    batch_norm, fit, call_counts = F.batch_norm, Task.fit, Counter()

    def count_batch_norm(inputs, mean, variance, weight, bias, training, *arguments):
        call_counts["inside" if call_counts["open phases"] else "outside"] += training
        return batch_norm(inputs, mean, variance, weight, bias, training, *arguments)

    def count_fit(task, *arguments, **keywords):
        call_counts["open phases"] += 1
        fit(task, *arguments, **keywords)
        call_counts["open phases"] -= 1

    monkeypatch.setattr(F, "batch_norm", count_batch_norm)
    monkeypatch.setattr(Task, "fit", count_fit)
    context = make_context("small2", side=8)
    strategy_class = configure_strategy_class(get_builtin_strategies()[name], options)
    learner = Learner(strategy_class=strategy_class, options=options, context=context)
    for index in range(2):
        data = make_noise_task_data(index, context, count=48)
        data = replace(data, labels=data.old_classes + data.labels % 2)
        learner.run_task(data, MemoryBudget(limit_bytes=None, max_exemplars=40))
    assert call_counts["outside"] == 0 < call_counts["inside"]


def test_memos_shallow_layers_get_gradient_through_the_frozen_blocks():
    strategy, task = make_strategy_at_task(get_builtin_strategies()["memo"], 2)
    network, before = strategy.network, []

    def sum_old_features(batch):
        loss = network.features(batch.images)[:, : network.branch_feature_dim].sum()
        before.append(torch.autograd.grad(loss, network.shared[0].conv.weight, retain_graph=True)[0])
        return loss

    task.fit(network, sum_old_features, task.images, task.labels)
    assert before[0].abs().sum() > 0


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize(("name", "options"), [("der", {}), ("memo", {}), ("memo", {"freeze_shallow": True})])
def test_frozen_parts_stay_bit_identical_and_the_rest_trains(name, options, recipe):
    strategy, task = make_strategy_at_task(
        get_builtin_strategies()[name], 3, options=options, recipe=recipe, steps=3
    )
    trained = torch.nn.ModuleDict({"network": strategy.network, "auxiliary": task.scratch.auxiliary})
    before = copy.deepcopy(trained.state_dict())
    strategy.train(task)
    frozen = ("network.branches.0", "network.branches.1", *(["network.shared"] if options else []))
    for key, value in trained.state_dict().items():
        assert value.equal(before[key]) == key.startswith(frozen), key


def test_a_new_branch_and_head_start_from_the_old_ones():
    strategy, _ = make_strategy_at_task(get_builtin_strategies()["der"], 2)
    network, head = strategy.network, strategy.network.head
    network.grow(6, add_branch=True)
    assert network.head.weight.shape == (6, 192) and network.head.weight[:4, :128].equal(head.weight)
    torch.testing.assert_close(network.branches[2].state_dict(), network.branches[1].state_dict())


def test_finetune_leaves_old_logits_out_of_its_loss():
    strategy, task = make_strategy_at_task(get_builtin_strategies()["finetune"], 2)
    strategy.loss(make_batch(normalize(task.images), 2 + task.labels % 2, None)).backward()
    assert (strategy.network.head.bias.grad != 0).tolist() == [False, False, True, True]


def test_icarl_predicts_from_its_exemplars_and_not_its_head():
    strategy, task = make_strategy_at_task(get_builtin_strategies()["icarl"], 1, count=2)
    strategy.memory.add(task.images, task.labels)
    strategy.refresh(task)
    strategy.network.eval().head.bias.data[0] = 1e6
    assert strategy.predict(normalize(task.images)).argmax(1).tolist() == [0, 1]


def test_rehearsal_learns_and_finetuning_forgets(run):
    runs = run(
        CONVOLUTIONAL_STRATEGIES,
        steps=60,
        batch_size=32,
        backbone="small4",
        budget="128KiB",
        validation=0.2,
    )
    last = runs.set_index("strategy").last_accuracy
    assert last.pop("finetune") < 60 and last.pop("lwf") < 75 and last.pop("ewc") < 75
    assert all(last.pop(name) > 50 for name in ("fetril", *FROZEN_FEATURE_STRATEGIES)), runs.last_accuracy
    assert (last > 75).all(), last
    for result in runs.itertuples():
        new_task_accuracies = [task["task_accuracies"][-1] for task in result.tasks]
        assert new_task_accuracies[0] > 50 and min(new_task_accuracies) > 25, result.strategy
