"""Tests that need a GPU, and are skipped without one."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from cilbench.networks.backbones import make_backbone
from cilbench.networks.folding import fuse_for_inference
from cilbench.networks.network import ExpandableNetwork
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.runtime.device import Hardware
from cilbench.runtime.macs import MacCounter
from cilbench.training import trainer
from tests.support.builtins import FROZEN_FEATURE_STRATEGIES, get_small_settings
from tests.support.helpers import randomize_batch_norm
from tests.support.step_comparison import train_second_task

pytestmark = pytest.mark.filterwarnings("error:The AccumulateGrad node's stream")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")


@pytest.mark.parametrize(
    ("device", "graphs"),
    [
        pytest.param("cuda", False, marks=needs_cuda),
        pytest.param("cuda", True, marks=needs_cuda),
        pytest.param("mps", False, marks=needs_mps),
    ],
)
@pytest.mark.parametrize("name", ["icarl", "der", "memo"])
def test_a_gpu_learns_and_is_billed_as_a_cpu_is(run, name, device, graphs):
    settings = {"strategy": name, "steps": 60, "backbone": "small3", "budget": "64KiB"}
    gpu_runs, cpu_runs = run(**settings, device=device, cuda_graphs=graphs), run(**settings)
    assert (gpu_runs.last_accuracy > 70).all(), gpu_runs.message.tolist()
    assert [tasks[-1]["ledger"] for tasks in gpu_runs.tasks] == [
        tasks[-1]["ledger"] for tasks in cpu_runs.tasks
    ]


@needs_cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 17, 35)])
@pytest.mark.parametrize("name", ["convnet2", "resnet14", "resnet10", "small3", "small8-g2"])
def test_folding_on_a_gpu_keeps_the_features_and_the_macs(name, shape, dtype, tolerance):
    network, images = (
        randomize_batch_norm(ExpandableNetwork(make_backbone(name, shape), 5)),
        torch.randn(6, *shape),
    )
    expected_macs, fused_macs = MacCounter(), MacCounter()
    with torch.no_grad():
        with expected_macs.count(1):
            expected = network.features(images)
        frozen = fuse_for_inference(network.cuda(), dtype)
        with fused_macs.count(1):
            features = frozen.features(images.cuda()).float().cpu()
    assert (features - expected).norm() < tolerance * expected.norm()
    assert fused_macs.macs == expected_macs.macs > 0


@needs_cuda
@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("name", get_builtin_strategies())
def test_a_captured_step_trains_as_an_eager_one(monkeypatch, name, recipe):
    # In these tiny networks, nine steps turn an error of TF32's size into one above the tolerance.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    # Under `paper`, batches of 5 leave a partial batch, which has a graph of its own.
    settings = {"recipe": recipe, "steps": 9, "batch_size": 5}
    eager, captured = (
        train_second_task(get_builtin_strategies()[name], Hardware.choose("cuda", "fp32", graphs), **settings)
        for graphs in (False, True)
    )
    torch.testing.assert_close(captured, eager, atol=1e-2, rtol=1e-2)


@needs_cuda
@pytest.mark.parametrize("name", ["replay", "icarl", "der", "memo"])
def test_compiled_layers_train_as_eager_ones(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(trainer, "MIN_COMPILED_STEPS", 1)
    settings = {"recipe": "paper", "steps": 9, "batch_size": 5}
    hardware = Hardware.choose("cuda", "fp32")
    eager, compiled = (
        train_second_task(get_builtin_strategies()[name], each, **settings)
        for each in (hardware, replace(hardware, cuda_graphs=True, compiles_layers=True))
    )
    assert counters["stats"]["unique_graphs"]
    torch.testing.assert_close(compiled, eager, atol=1e-2, rtol=1e-2)


@needs_cuda
def test_runs_on_separate_streams_learn_as_they_do_alone(run):
    settings = {"strategy": ["replay", "icarl", "der", "memo"], "steps": 100, "backbone": "small3"}
    settings |= {"budget": "64KiB", "device": "cuda", "cuda_graphs": True}
    alone, concurrent = run(**settings, jobs=1), run(**settings)
    assert [environment["concurrent_runs"] for environment in concurrent.environment] == [4] * 4
    assert concurrent.average_accuracy.tolist() == pytest.approx(alone.average_accuracy.tolist(), abs=3)


@needs_cuda
def test_l2p_scores_in_a_graph_as_it_does_eagerly(run):
    """Input prompts learn too little on a random transformer for a threshold."""
    settings = {"steps": 100, "device": "cuda"} | get_small_settings("l2p")
    eager, captured = (run("l2p", **settings, cuda_graphs=graphs) for graphs in (False, True))
    assert [environment["cuda_graphs"] for environment in [*eager.environment, *captured.environment]] == [
        False,
        True,
    ]
    assert captured.last_accuracy.tolist() == pytest.approx(eager.last_accuracy.tolist(), abs=2)


WITHOUT_EXITS = [(name, {}) for name in get_builtin_strategies() if name != "l2p"]
EXITS = [("icarl", {"exits": "plain"}), ("der", {"exits": "imitation", "exit_freezing": True})]


@needs_cuda
@pytest.mark.parametrize(("name", "options"), WITHOUT_EXITS + EXITS)
def test_every_strategy_learns_in_a_graph(run, name, options):
    settings = {"steps": 100, "backbone": "small4", "budget": "160KiB", "options": {name: options}}
    settings |= {} if options else get_small_settings(name)
    [result] = run(name, **settings, device="cuda", cuda_graphs=True).itertuples()
    assert result.status == "done", result.message
    trains_on_exemplars = get_builtin_strategies()[name].rehearses and name not in FROZEN_FEATURE_STRATEGIES
    assert result.last_accuracy > (70 if trains_on_exemplars else 20)
