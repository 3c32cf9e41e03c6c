"""The images that strategies hold out."""

import torch

from cilbench.strategies.splits import split_by_count


def test_a_holdout_by_count_leaves_every_class_half_its_images():
    labels = torch.repeat_interleave(torch.tensor([30, 11, 4, 1]))
    split = split_by_count(torch.zeros(len(labels), 1, 1, 1), labels, class_count=4, count_per_class=10)
    assert labels[split.holdout_indices].bincount().tolist() == [10, 5, 2, 1]
    assert labels[split.train_indices].bincount().tolist() == [20, 6, 2, 1]
    assert set(split.train_indices.tolist()) & set(split.holdout_indices.tolist()) == {len(labels) - 1}
