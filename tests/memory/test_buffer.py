"""Herding, buffer shrinking and nearest-mean scores."""

import pytest
import torch
import torch.nn.functional as F

from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.selection import select_by_herding
from cilbench.networks.heads import compute_class_means, compute_nearest_mean_scores


def make_unit_vectors(*degrees):
    radians = torch.tensor(degrees).deg2rad()
    return torch.stack([radians.cos(), radians.sin()], 1)


def test_herding_by_hand():
    # The mean lies at 40.7 degrees. 30 is nearest; 20 is next nearest, but 70 balances the pair better.
    features = make_unit_vectors(0.0, 20, 30, 70, 85) * torch.tensor([1, 9, 0.1, 2, 1])[:, None]
    assert select_by_herding(features, torch.zeros(5, dtype=torch.long), [3]).tolist() == [2, 3, 1]


def test_herding_all_classes_at_once_equals_the_definition():
    torch.manual_seed(0)
    features, labels = torch.randn(60, 5), torch.tensor([0] * 30 + [1] * 3 + [2] * 27)[torch.randperm(60)]
    expected = []
    for label in range(3):
        candidates, selected = (labels == label).nonzero()[:, 0].tolist(), []
        mean = F.normalize(features[candidates]).mean(0)
        while candidates and len(selected) < 10:
            best = min(
                candidates,
                key=lambda index: (F.normalize(features[[*selected, index]]).mean(0) - mean).norm(),
            )
            selected.append(candidates.pop(candidates.index(best)))
        expected += selected
    assert select_by_herding(features, labels, [10, 10, 10]).tolist() == expected


def test_herding_takes_zero_features_and_refuses_nan():
    labels = torch.zeros(3, dtype=torch.long)
    assert select_by_herding(torch.zeros(3, 2), labels, [20]).tolist() == [0, 1, 2]
    with pytest.raises(FloatingPointError):
        select_by_herding(torch.full((3, 2), torch.nan), labels, [2])


def test_the_buffer_shrinks_to_the_front_of_each_class():
    memory = ReplayBuffer((1, 1, 1), torch.device("cpu"))
    memory.add(torch.arange(5, dtype=torch.uint8).view(5, 1, 1, 1), torch.tensor([0, 0, 0, 1, 1]))
    memory.shrink([2, 1])
    assert memory.images.flatten().tolist() == [0, 1, 3]
    assert memory.images.untyped_storage().nbytes() == 3


def test_nearest_mean_by_hand():
    means = compute_class_means(torch.tensor([[10.0, 0], [0, 1], [0, -2]]), torch.tensor([0, 0, 1]), 2)
    torch.testing.assert_close(means, make_unit_vectors(45.0, -90))
    # The boundary lies halfway, at -22.5 degrees.
    assert compute_nearest_mean_scores(5 * make_unit_vectors(-22.0, -23), means).argmax(1).tolist() == [0, 1]
