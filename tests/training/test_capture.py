"""The training step has no host state, so that a CUDA graph of it trains as the eager step does."""

import pytest
import torch

from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.options import configure_strategy_class
from cilbench.runtime.device import Hardware
from cilbench.strategies.replay import Replay
from tests.support.cpu_graph import EmulatedGraphedStep
from tests.support.step_comparison import train_second_task


@pytest.fixture(autouse=True)
def emulate_graphs(monkeypatch):
    monkeypatch.setattr("cilbench.training.trainer.GraphedStep", EmulatedGraphedStep)
    monkeypatch.setattr(EmulatedGraphedStep, "replay_count", 0)
    monkeypatch.setattr(
        "cilbench.training.frozen.run_on_streams",
        lambda modules, inputs: [module(inputs) for module in modules],
    )


def train_on_cpu(strategy_class, cuda_graphs, **settings):
    hardware = Hardware(device=torch.device("cpu"), precision="fp32", cuda_graphs=cuda_graphs)
    return train_second_task(strategy_class, hardware, **settings)


def assert_graph_equals_eager(strategy_class, **settings):
    expected_weights, expected_logs = train_on_cpu(strategy_class, False, **settings)
    weights, logs = train_on_cpu(strategy_class, True, **settings)
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)
    assert logs == expected_logs


@pytest.mark.parametrize("name", sorted(get_builtin_strategies()))
def test_a_builtin_replays_as_it_runs_eagerly(name):
    strategy_class = get_builtin_strategies()[name]
    assert_graph_equals_eager(strategy_class)
    assert (EmulatedGraphedStep.replay_count > 0) == strategy_class.supports_cuda_graph


def test_partial_batches_and_mixing_replay_as_they_run_eagerly():
    augmentation = "crop", "flip", "brightness", "resized-crop", "mixup", "cutmix"
    assert_graph_equals_eager(Replay, recipe="paper", steps=9, batch_size=5, augmentation=augmentation)
    assert EmulatedGraphedStep.replay_count == 2 * 6


def test_exits_replay_as_they_run_eagerly():
    options = {"exits": "imitation"}
    assert_graph_equals_eager(configure_strategy_class(Replay, options), options=options)
    assert EmulatedGraphedStep.replay_count > 0


class WarmUp(Replay):
    name = "warm-up"

    def loss(self, batch):
        scratch = self.task.scratch
        scratch.step = getattr(scratch, "step", 0) + 1
        return scratch.step * super().loss(batch)


def test_a_users_loss_with_python_state_gives_its_eager_result():
    assert_graph_equals_eager(WarmUp)
    assert EmulatedGraphedStep.replay_count == 0


def test_the_emulation_exposes_python_state():
    class Declared(WarmUp):
        supports_cuda_graph = True

    with pytest.raises(AssertionError, match="not equal"):
        assert_graph_equals_eager(Declared)
