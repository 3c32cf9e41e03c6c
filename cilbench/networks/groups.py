"""Filter groups (Ioannou et al., 2016), for any backbone made of `ConvNormAct` layers."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from torch import nn

from cilbench.errors import InputError
from cilbench.networks.units import ConvNormAct


def find_groupable_layers(blocks: Sequence[nn.Module]) -> list[ConvNormAct]:
    """Return the layers of `blocks` except the first and the 1x1 convolutions, which mix the groups."""
    _, *layers = (module for block in blocks for module in block.modules() if isinstance(module, ConvNormAct))
    return [layer for layer in layers if layer.conv.kernel_size != (1, 1)]


def group_filters(blocks: Sequence[nn.Module], group_counts: Sequence[int], name: str) -> None:
    """Replace the groupable convolutions of the backbone `name`, whose blocks are `blocks`, by grouped ones.

    `group_counts` has one number for all of them, or one for each.
    """
    layers = find_groupable_layers(blocks)
    if len(group_counts) not in (1, len(layers)):
        raise InputError(
            f"{name} has {len(group_counts)} group counts; expected 1, or {len(layers)} for its 3x3 layers"
        )
    for layer, requested_count in zip(layers, cycle(group_counts)):
        dense: Any = layer.conv
        in_channels, out_channels = dense.in_channels, dense.out_channels
        count = math.lcm(requested_count, dense.groups)
        if in_channels % count or out_channels % count:
            raise InputError(
                f"{name}: {count} groups do not divide {in_channels} and {out_channels} channels"
            )
        layer.conv = nn.Conv2d(
            in_channels,
            out_channels,
            dense.kernel_size,
            dense.stride,
            dense.padding,
            groups=count,
            bias=dense.bias is not None,
        )
        # The dense layer's initial weights, rescaled to the smaller fan-in.
        layer.conv.weight.data = dense.weight.data[:, : in_channels // count] * (count / dense.groups) ** 0.5
