"""What `task.fit` trains, logs and refuses."""

import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cilbench.strategies.replay import Replay
from cilbench.training.fit_spec import TrainerCallback
from tests.support.helpers import make_strategy_at_task


def start_task(strategy_class=Replay, **settings):
    settings = {"recipe": "fast", "steps": 3, "side": 8, "batch_size": 8} | settings
    return make_strategy_at_task(strategy_class, 1, "small2", **settings)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda network, batch: network(batch.images).sum().detach(),
        lambda network, batch: torch.tensor(1.0, requires_grad=True),
        lambda network, batch: copy.deepcopy(network)(batch.images).sum(),
    ],
    ids=["detached", "constant", "copy"],
)
def test_a_loss_without_a_gradient_is_an_error_that_names_its_line(compute_loss):
    strategy, task = start_task()
    with pytest.raises(TypeError, match=r"no gradient.*test_trainer.py, line \d+"):
        task.fit(
            strategy.network, lambda batch: compute_loss(strategy.network, batch), task.images, task.labels
        )


def test_a_non_finite_loss_names_its_step_and_the_last_finite_value():
    strategy, task = start_task(steps=20)
    losses = iter([3.0] * 6 + [2.5] + [torch.inf] * 13)
    message = r"not finite \(inf\) at step 8 of 20 in task 1; the last finite loss was 2.5"
    with pytest.raises(FloatingPointError, match=message):
        task.fit(
            strategy.network, lambda batch: 0 * strategy.loss(batch) + next(losses), task.images, task.labels
        )


def test_logged_values_are_averaged_with_one_read_for_several_steps():
    _, task = start_task(steps=100)
    layer, steps, reports = nn.Linear(1, 1), iter(range(1, 101)), []

    def compute_loss(batch):
        task.log("step", torch.tensor(next(steps)))
        return 0 * layer.weight.sum() + 2

    class Collect(TrainerCallback):
        def on_log(self, values, step, phase_fraction):
            reports.append((step, phase_fraction, values))

    task.trainer.callbacks.append(Collect())
    reads, to_list = [], torch.Tensor.tolist
    with (
        patch.object(torch.Tensor, "item", side_effect=AssertionError("a read-back")),
        patch.object(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or to_list(tensor)),
    ):
        task.fit(layer, compute_loss, task.images, task.labels)
    assert len(reads) == 20
    assert reports == [(step, step / 100, {"loss": 2, "step": step - 2}) for step in range(5, 101, 5)]
    task.log("after", 0.25)
    logs = task.trainer.metrics.get_downsampled_logs()
    assert logs["step"] == [(step, step - 4.5) for step in range(10, 101, 10)] and logs["after"] == [
        (100, 0.25)
    ]


def test_tensors_that_are_not_images_reach_the_loss_unchanged():
    _, task = start_task()
    head, features, batches = nn.Linear(5, 2), torch.randn(16, 5), []

    def compute_loss(batch):
        batches.append(batch)
        return F.cross_entropy(head(batch.images), batch.labels)

    task.fit(head, compute_loss, features, task.labels, fields={"doubled": 2 * features})
    assert len(batches) == 3
    for batch in batches:
        assert batch.images.equal(features[batch.indices]) and batch.fields["doubled"].equal(2 * batch.images)


def test_the_loss_receives_the_transformed_batch():
    class Inverted(Replay):
        def transform_batch(self, batch):
            return replace(batch, images=-batch.images)

        def loss(self, batch):
            assert batch.images.equal(-self.task.normalize(batch.raw_images))
            return super().loss(batch)

    strategy, task = start_task(Inverted, augmentation=())
    strategy.train(task)
    assert task.trainer.metrics.steps == 3


def test_the_schedule_scales_each_group_of_an_own_optimizer():
    class Constant(Replay):
        def configure_optimizer(self, parameters, phase):
            return torch.optim.SGD([{"params": [self.slow], "lr": 1}, {"params": [self.fast], "lr": 10}])

    strategy, task = start_task(Constant, recipe="paper")
    strategy.slow, strategy.fast = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    phase = replace(task.phase, milestones=(1, 2))
    task.fit(
        strategy.network, lambda batch: strategy.slow + strategy.fast, task.images, task.labels, phase=phase
    )
    assert [strategy.slow.item(), strategy.fast.item()] == pytest.approx([-1.11, -11.1])


@pytest.mark.parametrize("method", ["augment", "normalize"])
def test_images_that_are_already_normalized_are_refused(method):
    _, task = start_task()
    with pytest.raises(TypeError, match=rf"task.{method} got torch.float32 .* batch.raw_images"):
        getattr(task, method)(task.normalize(task.images))


def test_two_views_of_the_same_images_differ():
    _, task = start_task()
    first, second = task.augment(task.images), task.augment(task.images)
    assert first.dtype == torch.uint8 and first.shape == task.images.shape
    assert (first != second).flatten(1).any(1).all()
