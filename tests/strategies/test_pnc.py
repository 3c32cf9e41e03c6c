"""The mechanism of partial network cloning, on networks constructed to have a known answer."""

import copy

import pytest
import torch

import cilbench
from cilbench.networks.backbones import Backbone, make_backbone
from cilbench.networks.network import ExpandableNetwork
from cilbench.networks.pruning import ChannelDependencyGraph, apply_channel_masks, apply_gate
from cilbench.networks.units import ConvNormAct, GlobalPool
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.runtime.device import Hardware
from cilbench.strategies.pnc.cloning import Cloner, CloningOptions
from cilbench.strategies.pnc.local_models import draw_patch_masks, fit_ridge_regression
from cilbench.strategies.pnc.network import ClonedNetwork, MaskedSourceModule, count_stored_bytes
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_noise_task, randomize_batch_norm, sum_billed_bytes
from tests.support.settings import TINY

CPU = Hardware.choose("cpu", "fp32")


def make_random_network(name, classes):
    return randomize_batch_norm(ExpandableNetwork(make_backbone(name, (3, 16, 16)), classes))


def make_cloner(network, source, columns, data=None, steps=5, connected_feature_size=0, **options):
    task = make_noise_task(1, "", CPU, "fast", steps, count=40, augmentation=(), batch_size=32)
    task.old_classes, task.classes = network.class_count, network.class_count + len(columns)
    images, labels = data or (task.images, torch.arange(40) % task.classes)
    vars(settings := CloningOptions()).update(options)
    return Cloner(
        task=task,
        options=settings,
        network=network,
        source=source,
        source_classes=columns,
        images=images,
        labels=labels,
        connected_feature_size=connected_feature_size,
    )


def has_equal_state(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_local_models_recover_a_linear_function():
    masks, slopes = draw_patch_masks(torch.device("cpu")), torch.randn(3, 16, 2)
    fitted = fit_ridge_regression(masks, 0.5 + masks @ slopes)
    assert masks[0].all() and (fitted - torch.cat([torch.full((3, 1, 2), 0.5), slopes], 1)).abs().max() < 0.02


def test_cloning_touches_neither_model_and_revoking_restores_every_bit():
    target, source, inputs = (
        make_random_network("small4", 3),
        make_random_network("resnet14", 6),
        torch.randn(4, 3, 16, 16),
    )
    originals, network, history = copy.deepcopy((target, source)), ClonedNetwork(target), []
    for columns in ([0, 1], [5], [2, 3]):
        history.append((network.eval()(inputs), count_stored_bytes(network)))
        network.branches.append(make_cloner(network, source, columns).make_clone(20_000))
    assert has_equal_state(target, originals[0]) and has_equal_state(source, originals[1])
    without_middle = copy.deepcopy(network)
    without_middle.remove_clone(1)
    torch.testing.assert_close(without_middle(inputs)[:, 5:], network(inputs)[:, 6:])
    for logits, size in reversed(history):
        network.remove_clone(-1)
        assert network(inputs).equal(logits) and count_stored_bytes(network) == size
    assert network(inputs).equal(target(inputs))


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_clones_classes_depend_on_an_earlier_clone_only_if_they_are_connected(is_connected):
    network, source = ClonedNetwork(make_random_network("small4", 3)), make_random_network("small4", 4)
    network.branches.append(first := make_cloner(network, source, [0, 1]).make_clone(20_000))
    cloner = make_cloner(network, source, [2, 3], connected_feature_size=is_connected * first.feature_size)
    network.branches.append(second := cloner.make_clone(20_000))
    assert count_stored_bytes(second) <= 20_000
    inputs = torch.randn(4, 3, 16, 16)
    logits = network.eval()(inputs)
    first.register_forward_hook(lambda module, arguments, features: features + 1)
    assert network(inputs)[:, 5:].equal(logits[:, 5:]) != is_connected


@pytest.mark.parametrize("name", ["small4", "convnet2", "resnet14", "resnet10", "resnet26-bottleneck"])
@pytest.mark.parametrize("start", [0, 1])
def test_pruned_blocks_compute_what_masked_ones_do(name, start):
    torch.manual_seed(0)
    blocks = make_random_network(name, 2).branches[0].double()
    graph = ChannelDependencyGraph(blocks)
    masks = [
        torch.randperm(size) < (size // 3 + 1 if index else size)
        for index, size in enumerate(graph.group_sizes)
    ]
    feature_maps, entering = (
        blocks[:start](torch.randn(2, 3, 16, 16).double()),
        masks[graph.block_inputs[start]],
    )
    with apply_channel_masks(blocks[start:], graph.get_layer_masks(masks, start)):
        expected = blocks[start:](apply_gate(feature_maps, entering))[:, masks[graph.block_inputs[-1]]]
    pruned = graph.prune(masks, start)
    assert expected.any()
    for module in (pruned, MaskedSourceModule(graph, masks, start)):
        torch.testing.assert_close(module(feature_maps[:, entering]), expected, atol=1e-5, rtol=1e-5)
    assert count_stored_bytes(pruned.float()) == graph.count_pruned_bytes(
        [int(mask.sum()) for mask in masks], start
    )


@pytest.mark.parametrize("name", ["small8", "resnet14"])
def test_a_clone_holds_copies_of_its_sources_filters_in_the_planned_bytes(name):
    network, source = ClonedNetwork(make_random_network(name, 3)), make_random_network(name, 5)
    cloner, inputs = make_cloner(network, source, [3, 4]), torch.randn(4, 3, 16, 16)
    network.branches.append(clone := cloner.make_clone(15_000))
    size_model, graph = cloner.size_model, cloner.graph
    planned = {
        index: size_model.count_bytes(size_model.fit_counts(index, 15_000), index)
        for index in cloner.get_positions()
    }
    assert count_stored_bytes(clone) == planned[clone.position]
    assert all(12_000 < size <= 15_000 for size in planned.values())
    bits = (clone.masks[:, None] >> torch.arange(7, -1, -1) & 1).flatten().bool()
    masks = bits[: sum(graph.group_sizes)].split(graph.group_sizes)
    filters = [weight for weight in clone.module.parameters() if weight.ndim == 4]
    for weight, (layer, input_group, output_group) in zip(
        filters, graph.get_connections(clone.position), strict=True
    ):
        assert weight.equal(layer.conv.weight[masks[output_group]][:, masks[input_group]])
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in clone.state_dict().values())
    before = network(inputs)
    for tensor in source.state_dict().values():
        tensor.zero_()
    assert network(inputs).equal(before)


def make_color_images(count=64):
    """Class c is bright in color c, on a darker background."""
    labels = torch.arange(count) % 3
    images = torch.randint(60, 120, (count, 3, 16, 16), dtype=torch.uint8)
    images[torch.arange(count), labels] += 120
    return images, labels


def make_linear_network(weights, head):
    """1x1 layers that compute relu(weight @ feature_maps)."""
    layers = [ConvNormAct(weight.shape[1], len(weight), kernel=1) for weight in weights]
    network = ExpandableNetwork(Backbone([*layers, GlobalPool()], 0, len(weights[-1])), len(head))
    for layer, weight in zip(layers, weights, strict=True):
        layer.conv.weight.data = weight[..., None, None].float()
    network.head.weight.data = head.float()
    return network.eval()


@pytest.mark.parametrize("cloned_class", [0, 1])
def test_the_masks_find_the_filters_that_serve_the_class(cloned_class):
    torch.manual_seed(0)
    # Each layer has a shuffled set of 10 filters for each class. The other set has the larger weights.
    first, second = (torch.randperm(20) % 2 for _ in range(2))
    gains = [torch.where(owner == cloned_class, 1.0, 5.0)[:, None] for owner in (first, second)]
    weights = [gains[0] * torch.eye(3)[first], gains[1] * (second[:, None] == first) / 10]
    source = make_linear_network(weights, 0.3 * (torch.arange(3)[:, None] == second) / gains[1].T ** 2)
    images, labels = make_color_images()
    data = images[labels == cloned_class], labels[labels == cloned_class] * 0 + 3
    precisions = {}
    for method in ("learned", "magnitude"):
        cloner = make_cloner(
            ClonedNetwork(source), source, [cloned_class], data, 300, masks=method, recalibrate=False
        )
        _, *masks = cloner.localize([[3, 10, 10]]).compute_masks([3, 10, 10])
        precisions[method] = (torch.cat([first, second])[torch.cat(masks)] == cloned_class).float().mean()
    assert precisions["learned"] >= 0.9 and precisions["magnitude"] == 0


@pytest.mark.parametrize("last_informative_block", [1, 3])
def test_the_search_inserts_before_the_target_loses_the_information(last_informative_block):
    torch.manual_seed(0)
    # The new classes are green and blue. From this block on, the target passes only red.
    red = torch.diag(torch.tensor([1.0, 0, 0]))
    target = make_linear_network(
        [torch.eye(3) if index < last_informative_block else red for index in range(6)], 3 * red[:1]
    )
    source, (images, labels) = (
        make_linear_network([torch.eye(3)] * 6, 3 * torch.eye(3)),
        make_color_images(300),
    )
    network = ClonedNetwork(target)
    network.branches.append(
        clone := make_cloner(network, source, [1, 2], (images, labels), 150).make_clone(10**6)
    )
    positions, losses = clone.search.T
    assert positions.tolist() == [5, 4, 3, 2, 1, 0] and clone.position <= last_informative_block
    assert (
        losses[positions > last_informative_block].min() > losses[positions <= last_informative_block].max()
    )

    def compute_new_accuracy():
        return (network(normalize(images)).argmax(1) == labels)[labels > 0].float().mean()

    assert compute_new_accuracy() > 0.95
    clone.module.register_forward_hook(lambda module, inputs, features: 0 * features)
    assert compute_new_accuracy() < 0.6


def test_the_three_accounting_modes(run, cli, tmp_path):
    grid = {"pnc": {"zoo": ["extracted", "device", "remote"]}}
    runs = run(["pnc", "replay"], options={}, grid=grid, budget=["40KiB", "44KiB"], out=tmp_path / "out")
    extracted, device, remote, replay = (tasks[-1] for tasks in runs.tasks[:4])
    source = sum_billed_bytes(replay, attribute="network")
    assert sum_billed_bytes(extracted, attribute="sources") == 0
    assert 1.8 * source < sum_billed_bytes(remote, "remote zoo") <= 2 * source
    assert remote["bytes"] == sum_billed_bytes(remote) - sum_billed_bytes(
        remote, "remote zoo"
    ) - sum_billed_bytes(remote, "fetched")
    assert sum_billed_bytes(device) - sum_billed_bytes(device, attribute="memory") > 2.9 * source
    assert device["exemplars"] < extracted["exemplars"] < remote["exemplars"]
    assert runs.ranked.tolist() == [True, True, False, True] * 2
    table, _, areas = cli("report out")[1].partition("Area under the curve")
    assert '"remote"), not ranked' in table and "remote" not in areas.partition("\n\n")[0]


def test_the_clone_size_follows_the_budget_and_the_plan_shows_it(run):
    settings = {"budget": ["40KiB", "70KiB"], "backbone": "small4", "options": {}}
    plan, runs = cilbench.plan("quickstart", strategy="pnc", **TINY | settings), run("pnc", **settings)
    assert plan.estimated.all() and plan.model_bytes[0] < plan.model_bytes[1]
    for planned, result in zip(plan.model_bytes, runs.itertuples(), strict=True):
        target, total = (sum_billed_bytes(result.tasks[index], attribute="network") for index in (0, -1))
        assert total - target <= get_builtin_strategies()["pnc"].share * (result.budget_bytes - target)
        assert total == pytest.approx(planned, rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {}},
        {"options": {}, "weights": "int8"},
        {"options": {"pnc": {"zoo": "device"}}},
        {"options": {"pnc": {"zoo": "device", "tune_module": True}}},
        {"options": {"pnc": {"zoo": "remote"}}},
    ],
    ids=str,
)
def test_the_plan_counts_at_least_the_bytes_of_the_run(run, settings):
    settings = settings | {"budget": "90KiB"}
    [planned] = cilbench.plan("quickstart", strategy="pnc", **TINY | settings).model_bytes
    last = run("pnc", **settings).tasks[0][-1]
    actual = last["bytes"] - sum_billed_bytes(last, attribute="memory")
    assert actual <= planned < 1.3 * actual
