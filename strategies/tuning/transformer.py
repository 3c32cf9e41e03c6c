"""A frozen transformer's forward pass with adapters or prefixes, which changes none of its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.errors import InputError
from cilbench.networks.transformer import TransformerParts


def run_blocks(
    transformer: TransformerParts,
    tokens: Tensor,
    *,
    adapters: Sequence[nn.Module] = (),
    prefixes: Sequence[Tensor] = (),
) -> Tensor:
    """Return `tokens`, (N, tokens, width), after the blocks and the final LayerNorm of `transformer`.

    Args:
        adapters: One for each block, if any. Its input is the tokens after attention, and its output is
            added to the MLP's.
        prefixes: Each image's additional keys and values, (N, 2, length, width), for the first blocks.
    """
    for index, block in enumerate(transformer.blocks):
        inputs = block.norm1(tokens)
        if index < len(prefixes):
            tokens = tokens + block.ls1(attend_with_prefix(block.attn, inputs, prefixes[index]))
        else:
            tokens = tokens + block.ls1(block.attn(inputs))
        update = block.ls2(block.mlp(block.norm2(tokens)))
        tokens = tokens + (update + adapters[index](tokens) if adapters else update)
    return transformer.norm(tokens)


def attend_with_prefix(attention: Any, tokens: Tensor, prefix: Tensor) -> Tensor:
    """Apply timm's `attention` to `tokens`, (N, tokens, width), with more keys and values.

    `prefix`, (N, 2, length, width), is prepended to the projected keys and values (Li and Liang, 2021).
    """

    def split_heads(vectors: Tensor) -> Tensor:
        return vectors.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)

    queries, keys, values = map(split_heads, attention.qkv(tokens).chunk(3, dim=2))
    prefix_keys, prefix_values = map(split_heads, prefix.to(values.dtype).unbind(1))
    outputs = F.scaled_dot_product_attention(
        attention.q_norm(queries),
        torch.cat([prefix_keys, attention.k_norm(keys)], dim=2),
        torch.cat([prefix_values, values], dim=2),
    )
    return attention.proj(attention.norm(outputs.transpose(1, 2).flatten(2)))


def compute_prefixed_features(
    transformer: TransformerParts, images: Tensor, prefixes: Sequence[Tensor]
) -> Tensor:
    """Return the features, (N, width), of normalized `images` with `prefixes` in the first blocks."""
    return transformer.pool(run_blocks(transformer, transformer.embed(images), prefixes=prefixes))


def check_depth(transformer: TransformerParts, block_count: int) -> None:
    """Raise `InputError` unless `transformer` has the `block_count` blocks that receive prefixes."""
    if len(transformer.blocks) < block_count:
        raise InputError(
            f"the transformer has {len(transformer.blocks)} blocks; expected at least {block_count}, "
            "since that many receive prefixes"
        )
