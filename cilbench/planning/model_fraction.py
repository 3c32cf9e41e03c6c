"""Choosing the widest backbone of a family whose final model fits in a number of bytes."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache

import torch

from cilbench.errors import InputError
from cilbench.networks.backbones import MAX_WIDTH, Shape, make_backbone

MIN_WIDTH = 2
MAX_GROWTH = 4
"""A limit on the ratio of a candidate's parameter count to that of the last one, which bounds memory."""

_PUBLISHED_FAMILIES = (
    ("convnet2", "resnet14", "resnet20", "resnet26", "resnet32"),
    ("convnet4", "resnet10", "resnet18", "resnet26-bottleneck", "resnet34", "resnet50"),
)


def get_family(backbone: str) -> Sequence[str]:
    """Return the backbones that differ from `backbone` in size only, by ascending parameter count."""
    if match := re.fullmatch(r"(small|parnet)\d+((?:-s\d)?(?:-half)?)", backbone):
        return [f"{match[1]}{width}{match[2]}" for width in range(MIN_WIDTH, MAX_WIDTH + 1)]
    for family in _PUBLISHED_FAMILIES:
        if backbone in family:
            return family
    raise InputError(
        f"model_fraction chooses within the family of backbone = {backbone!r}, which has none; "
        "expected smallN, parnetN, a convnet or a resnet, without filter groups"
    )


def find_widest_backbone(
    backbone: str, shape: Shape, *, max_bytes: float, measure_bytes: Callable[[str], int]
) -> str:
    """Return the largest of the family of `backbone` that takes at most `max_bytes`, or else the smallest.

    `measure_bytes` returns the size of the final model on a backbone, for images of `shape`. It is slow, and
    nearly linear in the parameter count, so each candidate is interpolated from the last two measurements.
    """
    family = get_family(backbone)
    low, high = -1, len(family)  # The largest index known to fit, and the smallest known not to.
    index = family.index(backbone) if backbone in family else 0
    previous_count = previous_bytes = 0
    while high - low > 1:
        count, size = _count_parameters(family[index], shape), measure_bytes(family[index])
        low, high = (index, high) if size <= max_bytes else (low, index)
        slope = (size - previous_bytes) / (count - previous_count)
        target = count + (max_bytes - size) / slope if slope > 0 else MAX_GROWTH * count * (size <= max_bytes)
        stop = bisect_right(
            family,
            min(target, MAX_GROWTH * count),
            low + 1,
            high,
            key=lambda name: _count_parameters(name, shape),
        )
        index, previous_count, previous_bytes = max(stop - 1, low + 1), count, size
    return family[max(low, 0)]


@cache
def _count_parameters(backbone: str, shape: Shape) -> int:
    with torch.device("meta"):
        return make_backbone(backbone, shape).parameter_count
