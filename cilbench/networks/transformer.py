"""Access to the parts of a vision transformer, for strategies that add prompts or adapters to it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from cilbench.errors import InputError
from cilbench.networks.timm_layers import TimmStage, TokenPooling


@dataclass(frozen=True, kw_only=True)
class TransformerParts:
    """References to the modules of a timm VisionTransformer, in the order in which they run."""

    embed: nn.Module
    """Maps normalized images to tokens, (N, tokens, width), with the prefix tokens and the positions."""
    blocks: list[Any]
    """timm's transformer blocks."""
    norm: nn.Module
    """The LayerNorm after the last block."""
    pool: nn.Module
    """Maps the output of `norm` to features, (N, features)."""
    width: int
    prefix_token_count: int
    """The number of class and register tokens, which precede the patches."""


def get_transformer(blocks: Iterable[Any]) -> TransformerParts:
    """Return the parts of the backbone with these `blocks`. Raises InputError unless it is a timm ViT."""
    stages = list(blocks)
    if not (isinstance(stages[-1], TimmStage) and isinstance(stages[-1].layers[-1], TokenPooling)):
        raise InputError(
            "it needs a plain vision transformer, such as timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
        )
    norm, pool = stages[-1].layers
    return TransformerParts(
        embed=stages[0],
        blocks=[stage.layers[0] for stage in stages[1:-1]],
        norm=norm,
        pool=pool,
        width=stages[0].output_shape[-1],
        prefix_token_count=cast(TokenPooling, pool).model.num_prefix_tokens,
    )
