import copy

import pytest
import torch
from torch import fx, nn

import cilbench
from cilbench.networks import parnet
from cilbench.networks.backbones import make_backbone
from cilbench.networks.folding import fuse_for_inference
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork, freeze
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_strategy_at_task, randomize_batch_norm, sum_billed_bytes


class Tracer(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, parnet.SqueezeExcite | IncrementalClassifier) or super().is_leaf_module(
            module, name
        )


def compute_depth(network):
    """Return the number of convolutions and heads on the longest path, not counting squeeze-excitation."""
    depths = {}
    for node in Tracer().trace(network).nodes:
        is_layer = node.op == "call_module" and (
            node.target == "head" or isinstance(network.get_submodule(node.target), nn.Conv2d)
        )
        depths[node] = max((depths[earlier] for earlier in node.all_input_nodes), default=0) + is_layer
    return max(depths.values())


@pytest.mark.parametrize("side", [32, 64, 224])
@pytest.mark.parametrize("name", ["parnet2", "parnet18", "parnet4-s2", "parnet4-s1", "parnet4-half"])
def test_parnet_is_twelve_layers_deep(name, side):
    network = ExpandableNetwork(make_backbone(name, (3, side, side)), 5)
    assert compute_depth(network) == 12 and network.eval()(torch.zeros(1, 3, side, side)).shape == (1, 5)


@pytest.mark.parametrize("backbone", ["parnet2", "small2"])
def test_added_streams_keep_the_depth(backbone):
    assert (
        compute_depth(
            make_strategy_at_task(get_builtin_strategies()["parallel-streams"], 4, backbone, side=32)[
                0
            ].network
        )
        == 12
    )


def test_parameter_counts():
    assert [make_backbone(f"parnet{w}", (3, 32, 32)).parameter_count for w in (16, 18, 32)] == [
        349_744,
        441_954,
        1_389_152,
    ]


@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "groups"),
    [
        (parnet.Block(6), 6, 6, 1),
        (parnet.Downsample(6, 10), 6, 10, 1),
        (parnet.Downsample(3, 4, 1), 3, 4, 1),
        (parnet.Fusion(4, 12, 2), 8, 12, 2),
    ],
)
def test_fusing_keeps_the_output_and_drops_the_narrow_branch(layer, inputs, outputs, groups):
    feature_maps, frozen = torch.randn(3, inputs, 8, 8), copy.deepcopy(randomize_batch_norm(layer))
    freeze(frozen)
    for fused in (frozen, fuse_for_inference(layer, torch.float32)):
        torch.testing.assert_close(fused(feature_maps), layer(feature_maps), atol=1e-4, rtol=1e-4)
    before, after = (
        sum(tensor.nbytes for tensor in module.state_dict().values()) for module in (layer, frozen)
    )
    # Fusing removes the 1x1 kernel and two BatchNorms, and adds a bias.
    assert before - after == 4 * (inputs * outputs // groups + 2 * 4 * outputs - outputs) + 2 * 8
    assert not any("narrow" in name for name in frozen.state_dict())


def test_streams_are_independent_at_three_resolutions_and_all_learn():
    network, images = (
        ExpandableNetwork(make_backbone("parnet4", (3, 32, 32)), 5).eval(),
        torch.randn(2, 3, 32, 32),
    )
    streams, outputs_by_stream = network.branches[0][3], {}
    blocks = {"first": streams.first[2], "second": streams.second[-1], "third": streams.third[-1]}
    for name, block in blocks.items():
        block.register_forward_hook(
            lambda module, inputs, feature_maps, name=name: outputs_by_stream.update({name: feature_maps})
        )
    network(images).square().sum().backward()
    assert [feature_maps.shape[-1] for feature_maps in outputs_by_stream.values()] == [32, 16, 8]
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.parameters())
    for name, block in blocks.items():
        logits, before = network(images), dict(outputs_by_stream)
        block.convolutions.wide.norm.bias.data += 5
        assert not network(images).equal(logits)
        assert [other for other in blocks if not outputs_by_stream[other].equal(before[other])] == [name]


def test_only_the_gate_has_a_global_receptive_field():
    block, feature_maps = randomize_batch_norm(parnet.Block(4)), torch.randn(1, 4, 8, 8)
    changed = feature_maps.clone()
    changed[..., 0, 0] += 10
    assert not block(feature_maps)[..., -1, -1].equal(block(changed)[..., -1, -1])
    block.gate.conv.weight.data.zero_()
    assert block(feature_maps)[..., -1, -1].equal(block(changed)[..., -1, -1])


def test_frozen_streams_keep_their_features_bit_for_bit():
    strategy, task = make_strategy_at_task(
        get_builtin_strategies()["parallel-streams"], 3, "parnet2", steps=3
    )
    network, inputs = strategy.network, normalize(task.images)
    before = network.eval().features(inputs)
    strategy.train(task)
    after = network.eval().features(inputs)
    assert before[:, :16].equal(after[:, :16]) and not before[:, 16:].equal(after[:, 16:])
    assert ["narrow" in str(branch) for branch in (network.shared, *network.branches)] == [
        False,
        False,
        False,
        True,
    ]


def test_a_stream_displaces_its_bytes_of_exemplars(run):
    second, third = run("parallel-streams", backbone="parnet2", budget="50KiB").tasks[0][1:]
    added = sum_billed_bytes(third, attribute="network") - sum_billed_bytes(second, attribute="network")
    assert added > 0 and second["exemplars"] - third["exemplars"] in (added // 66, added // 66 + 1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"backbone": "parnet4", "image_size": 10}, "multiples of 4"),
        ({"backbone": "parnet4", "strategy": "pnc"}, "cannot be pruned"),
        ({"backbone": "small4-g2", "strategy": "der-pruned"}, "grouped convolution cannot be pruned"),
        ({"backbone": "small6-g4"}, "4 groups do not divide 6 and 12 channels"),
        ({"backbone": "small8-g2.2"}, "or 5 for its 3x3 layers"),
        ({"backbone": "small9999"}, "the limit is 512"),
        ({"options.icarl.exits": "plain", "options.icarl.exit_blocks": [7]}, "expected blocks from 1 to 6"),
        ({"options.icarl.exit_width": 8}, "needs exits"),
        ({"options.finetune.exits": "plain"}, "unknown finetune option"),
    ],
)
def test_plan_refuses_what_cannot_work(settings, reason):
    with pytest.raises(cilbench.InputError, match=reason):
        cilbench.plan("quickstart", **{"strategy": "icarl"} | settings)
