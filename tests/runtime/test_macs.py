"""Counts of multiply-accumulates, against hand-computed values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cilbench.runtime.macs import MacCounter


def test_macs_by_hand(run):
    task = run("finetune", backbone="convnet2", budget="1MB", steps=2).iloc[0].tasks[0]
    first, second, head = 8 * 8 * 9 * 64, 4 * 4 * 9 * 64 * 64, 64 * 3
    assert task["inference_macs"] == first + second + head
    # Backward costs twice the forward pass, but for the first layer, whose input needs no gradient.
    assert task["train_macs"] == 2 * 16 * (2 * first + 3 * second + 3 * head)


def count_macs(function):
    counter = MacCounter()
    with counter.count(1):
        function()
    return counter.macs


@pytest.mark.parametrize("convolution_class", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_grouped_convolutions_backward_pass_costs_twice_its_forward_pass(convolution_class):
    convolution, inputs = (
        convolution_class(8, 8, 3, padding=1, groups=4),
        torch.ones(1, 8, 5, 5, requires_grad=True),
    )
    assert count_macs(lambda: convolution(inputs).sum().backward()) == 3 * (5 * 5 * 8 * 2 * 9)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_transformer_layer_is_counted_on_every_path(mode):
    layer, tokens = (
        nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True).eval(),
        torch.ones(3, 5, 16),
    )
    expected = 3 * 5 * (4 * 16 * 16 + 2 * 5 * 16 + 2 * 16 * 24)
    with mode():
        assert count_macs(lambda: layer(tokens)) == expected
        assert count_macs(lambda: layer.self_attn(tokens, tokens, tokens)) == expected - 3 * 5 * 2 * 16 * 24


def test_attention_is_counted_in_training():
    tokens = torch.ones(1, 2, 5, 8, requires_grad=True)
    macs = count_macs(lambda: F.scaled_dot_product_attention(tokens, tokens, tokens).sum().backward())
    assert macs == 3 * (2 * 5 * 5 * 2 * 8)
