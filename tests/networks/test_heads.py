"""Classifier heads."""

import torch

from cilbench.networks.heads import IncrementalClassifier


def test_weight_aligning_by_hand():
    head = IncrementalClassifier(2, 4)
    head.weight.data = torch.tensor([[3.0, 4], [0, 1], [0, 8], [4, 0]])
    head.bias.data.fill_(7)
    assert head.align_weights(2) == 0.5
    assert head.weight.tolist() == [[3, 4], [0, 1], [0, 4], [2, 0]]
    assert head.bias.tolist() == [7] * 4
