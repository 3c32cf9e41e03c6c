"""Adapters, APER and EASE."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.transformer import get_transformer
from cilbench.strategies.ease import SubspaceEnsemble
from cilbench.strategies.tuning.adapters import AdaptedBackbone
from cilbench.training.augmentation import normalize
from tests.support.tiny_vit import make_tiny_vit
from tests.support.transformer_runs import DEPTH, WIDTH, make_task_data, run_task, train_tasks


def have_equal_parameters(first, second):
    return all(a.equal(b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


def compute_task_means(extractor, learner, index):
    features = extractor.eval()(normalize(make_task_data(learner, index).images))
    return torch.stack([features[0::2].mean(0), features[1::2].mean(0)])


def test_an_adapter_starts_at_zero_and_adds_to_the_mlp_from_the_tokens_after_attention():
    backbone, images = FrozenBackbone(make_tiny_vit()), torch.randn(2, 3, 32, 32)
    adapted = AdaptedBackbone(backbone, rank=3).eval()
    torch.testing.assert_close(adapted(images), backbone(images))
    assert sum(map(torch.numel, adapted.adapters.parameters())) == DEPTH * (2 * WIDTH * 3 + 3 + WIDTH)

    adapter, block = adapted.adapters[2], get_transformer(backbone.blocks).blocks[2]
    nn.init.normal_(adapter.up.weight)
    features, attended = adapted(images), []
    block.norm2.register_forward_pre_hook(lambda _, inputs: attended.extend(inputs))
    block.register_forward_hook(lambda *call: call[2] + 0.1 * adapter.up(adapter.down(attended[0]).relu()))
    torch.testing.assert_close(features, backbone(images))


def test_aper_tunes_on_the_first_task_and_keeps_means_without_and_with_adapters():
    learner = train_tasks("aper", 1)
    first_adapters = copy.deepcopy(learner.strategy.network.adapted.adapters)
    assert all(adapter.up.weight.any() for adapter in first_adapters)
    run_task(learner, 1)
    network = learner.strategy.network.eval()
    assert have_equal_parameters(network.adapted.adapters, first_adapters)
    means = [
        torch.cat([compute_task_means(extractor, learner, index) for index in (0, 1)])
        for extractor in (network.backbone, network.adapted)
    ]
    torch.testing.assert_close(network.prototypes, torch.cat(means, dim=1))
    images = torch.randn(3, 3, 16, 16)
    features = torch.cat([network.backbone(images), network.adapted(images)], dim=1)
    expected = F.cosine_similarity(features[:, None], network.prototypes, dim=2)
    torch.testing.assert_close(learner.strategy.predict(images), expected)


def test_ease_trains_new_adapters_and_measures_new_classes_under_all_adapters():
    learner = train_tasks("ease", 1)
    first = copy.deepcopy(learner.strategy.network)
    run_task(learner, 1)
    network = learner.strategy.network
    assert have_equal_parameters(network.subspaces[0], first.subspaces[0])
    assert network.subspaces[1].adapters[0].up.weight.any()
    assert network.prototypes[0, :2].equal(first.prototypes[0])
    for subspace, prototypes in zip(network.subspaces, network.prototypes, strict=True):
        torch.testing.assert_close(prototypes[2:], compute_task_means(subspace, learner, 1))
    assert network.prototypes[1, :2].all()


def make_ensemble(prototypes):
    """Return an ensemble of three tasks with one class each, and `prototypes`, (tasks, classes, 2)."""
    ensemble = SubspaceEnsemble(FrozenBackbone(make_tiny_vit()), other_weight=0.1)
    for class_count in (1, 2, 3):
        ensemble.grow(class_count, rank=1)
    ensemble.prototypes = torch.tensor(prototypes)
    return ensemble


def test_ease_synthesizes_a_prototype_from_the_classes_that_are_similar_under_its_own_adapters():
    stale = [9.0, 9.0]
    ensemble = make_ensemble(
        [[[2.0, 0], [3, 0], [0, 5]], [stale, [1, 0], [0, 1]], [stale, stale, [4, 6]]],
    )
    ensemble.synthesize_prototypes()
    # Under its own adapters, class 0 has the cosines 1 and 0 with classes 1 and 2.
    weight = math.e / (math.e + 1)
    expected = [[[2.0, 0], [3, 0], [0, 5]], [[weight, 1 - weight], [1, 0], [0, 1]], [[4, 6]] * 3]
    torch.testing.assert_close(ensemble.prototypes, torch.tensor(expected))


def test_ease_weights_a_classs_own_adapters_by_one_and_the_others_by_a_tenth_in_all():
    right, up, left = [2.0, 0], [0, 3.0], [-1.0, 0]
    ensemble = make_ensemble([[right, right, up], [right, up, left], [left, right, right]])
    ensemble.subspaces = nn.ModuleList(nn.Identity() for _ in range(3))
    expected = [[1 + 0.05 * (1 - 1), 0 + 0.05 * (1 + 1), 1 + 0.05 * (0 - 1)]]
    torch.testing.assert_close(ensemble(torch.tensor([[5.0, 0]])), torch.tensor(expected))
