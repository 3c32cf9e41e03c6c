import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

from cilbench.networks import compilation
from cilbench.networks.backbones import make_backbone
from cilbench.networks.units import ConvNormAct
from cilbench.runtime.device import Hardware
from cilbench.strategies.replay import Replay
from cilbench.training import trainer
from tests.support.helpers import make_strategy_at_task


@pytest.fixture
def traced_graphs(monkeypatch):
    """Trace as on a GPU, without generating kernels. Returns the list that receives the graphs."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    forward = torch.compile(ConvNormAct.forward, dynamic=False, backend=record_graph)
    monkeypatch.setattr(compilation, "_get_compiled_forward", lambda: forward)
    return graphs


def test_layers_of_one_shape_share_a_graph_and_keep_their_own_state(traced_graphs):
    eager = nn.Sequential(*make_backbone("resnet20", (3, 8, 8)).blocks[:4])
    compiled, images = copy.deepcopy(eager), torch.randn(4, 3, 8, 8)
    eager(images).square().sum().backward()
    with compilation.compile_layers([compiled]):
        compiled(images).square().sum().backward()

    # The stem, and the first and second layer of the three blocks.
    assert len(traced_graphs) == 3
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    gradients = [[parameter.grad for parameter in network.parameters()] for network in (compiled, eager)]
    torch.testing.assert_close(*gradients)
    assert not any("forward" in vars(module) for module in compiled.modules())


def test_layers_with_hooks_or_in_evaluation_mode_are_not_compiled(traced_graphs):
    network, calls = nn.Sequential(ConvNormAct(3, 4), ConvNormAct(4, 4).eval()), []
    network[0].norm.register_forward_hook(lambda *arguments: calls.append(1))
    with compilation.compile_layers([network]):
        network(torch.randn(2, 3, 4, 4))
    assert (traced_graphs, calls) == ([], [1])


@pytest.mark.parametrize(("min_steps", "is_compiled"), [(3, True), (4, False)])
def test_only_the_full_batches_of_a_long_phase_are_compiled(
    monkeypatch, traced_graphs, min_steps, is_compiled
):
    monkeypatch.setattr(trainer, "MIN_COMPILED_STEPS", min_steps)
    monkeypatch.setattr(trainer, "GraphedStep", nullcontext)
    hardware = replace(Hardware.choose("cpu", "fp32"), cuda_graphs=True, compiles_layers=True)
    # The phase's first step counts MACs, its second has a full batch, and its third has the two other images.
    strategy, task = make_strategy_at_task(Replay, 1, "convnet2", hardware, steps=3, count=10, batch_size=4)
    strategy.train(task)
    assert task.trainer.metrics.steps == 3 and len(traced_graphs) == (2 if is_compiled else 0)
