import pytest
import torch

from cilbench.errors import InputError
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.transformer import get_transformer
from cilbench.strategies.tuning.transformer import attend_with_prefix, check_depth, compute_prefixed_features
from tests.support.tiny_vit import make_tiny_vit
from tests.support.transformer_runs import WIDTH


def test_without_prefixes_the_features_are_the_backbones():
    backbone, images = FrozenBackbone(make_tiny_vit()), torch.randn(3, 3, 32, 32)
    features = compute_prefixed_features(get_transformer(backbone.blocks), images, [])
    torch.testing.assert_close(features, backbone(images))


def test_a_prefix_acts_as_tokens_that_have_keys_and_values_but_no_queries():
    attention = get_transformer(make_tiny_vit().blocks).blocks[0].attn
    extra_tokens, tokens = 5 * torch.randn(3, 4, WIDTH), 5 * torch.randn(3, 5, WIDTH)
    _, keys, values = attention.qkv(extra_tokens).chunk(3, dim=2)
    expected = attention(torch.cat([extra_tokens, tokens], dim=1))[:, 4:]
    torch.testing.assert_close(
        attend_with_prefix(attention, tokens, torch.stack([keys, values], 1)), expected
    )


def test_a_transformer_with_too_few_blocks_is_refused():
    with pytest.raises(InputError, match="has 6 blocks; expected at least 7"):
        check_depth(get_transformer(make_tiny_vit().blocks), 7)
