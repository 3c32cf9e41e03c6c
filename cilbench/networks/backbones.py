"""Feature extractors, each a sequence of blocks with a split into a shallow and a deep part."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial

import torch
from torch import nn

from cilbench import extensions
from cilbench.budgets.pretrained_weights import PretrainedWeights
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.networks import parnet, timm_models
from cilbench.networks.groups import group_filters
from cilbench.networks.units import BasicBlock, ConvNormAct, GlobalPool, ProjectedBlock, Residual

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Backbone:
    """A feature extractor, whose `blocks` map normalized images to features, (N, feature_size)."""

    blocks: Sequence[nn.Module]
    split: int
    """Blocks before this one are the shallow part, which MEMO shares between tasks."""
    feature_size: int
    _: KW_ONLY
    stem: int = 1
    """Blocks before this one are one layer each, and are what parallel streams branch from."""

    @property
    def depth(self) -> int:
        """The number of blocks, without the pooling at the end."""
        return max(index for index, block in enumerate(self.blocks, 1) if list(block.parameters()))

    def split_at(self, split: int | None) -> "Backbone":
        """Return this backbone with its first `split` blocks as the shallow part, or unchanged if None."""
        if self.depth == 1:
            raise InputError("it needs a backbone of several blocks, and this one cannot be divided")
        if split and split >= self.depth:
            raise InputError(f"split is {split}, but this backbone can share 1 to {self.depth - 1} blocks")
        return replace(self, split=split or self.split)

    @property
    def parameter_count(self) -> int:
        """The number of parameters in all blocks."""
        return sum(parameter.numel() for block in self.blocks for parameter in block.parameters())


def make_convnet2(shape: Shape) -> Backbone:
    """Return the two-layer network of Zhou et al. (2023) for images of `shape` (channels, height, width)."""
    first, second = (
        nn.Sequential(ConvNormAct(in_channels, 64, bias=True), nn.MaxPool2d(2))
        for in_channels in (shape[0], 64)
    )
    return Backbone([first, second, GlobalPool()], split=1, feature_size=64)


def make_cifar_resnet(blocks_per_stage: int, shape: Shape) -> Backbone:
    """Return a ResNet (He et al., 2016) with three stages of `blocks_per_stage`, for images of `shape`."""
    blocks: list[nn.Module] = [ConvNormAct(shape[0], 16)]
    for in_channels, width in ((16, 16), (16, 32), (32, 64)):
        blocks += [BasicBlock(width if index else in_channels, width) for index in range(blocks_per_stage)]
    return Backbone(
        [*_initialize_kaiming(blocks), GlobalPool()], split=1 + 2 * blocks_per_stage, feature_size=64
    )


def make_convnet4(shape: Shape) -> Backbone:
    """Return the four-layer ImageNet network of Zhou et al. (2023) for images of `shape`."""
    if min(shape[1:]) < 32:
        raise InputError(
            f"convnet4 expects image sides of 32 pixels or more, not {shape[1]}x{shape[2]}; "
            "set image_size, or use convnet2"
        )
    layers = [ConvNormAct(shape[0], 128, kernel=7, stride=2, bias=True)]
    layers += [ConvNormAct(128, width, bias=True) for width in (128, 128, 512)]
    blocks = [nn.Sequential(unit, nn.MaxPool2d(2)) for unit in layers]
    return Backbone([*blocks, GlobalPool()], split=3, feature_size=512)


def make_imagenet_resnet(depths: Sequence[int], bottleneck: bool, shape: Shape) -> Backbone:
    """Return torchvision's ResNet with `depths` basic or `bottleneck` blocks per stage, for `shape`."""
    blocks: list[nn.Module] = [
        nn.Sequential(ConvNormAct(shape[0], 64, kernel=7, stride=2), nn.MaxPool2d(3, 2, 1))
    ]
    in_channels = 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = ProjectedBlock(in_channels, 64 * 2**stage, 2 if stage and not index else 1, bottleneck)
            blocks.append(block)
            in_channels = block.outputs
    return Backbone(
        [*_initialize_kaiming(blocks), GlobalPool()], split=1 + sum(depths[:3]), feature_size=in_channels
    )


def _initialize_kaiming(blocks: list[nn.Module]) -> list[nn.Module]:
    for module in nn.ModuleList(blocks).modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return blocks


def make_small(width: int, shape: Shape) -> Backbone:
    """Return seven convolutions of `width` to 8 x `width` channels, for images of `shape`.

    They downsample early, since a CPU runs wide layers on small feature maps fastest.
    """
    side = min(shape[1:])
    stride = min(max(side // 32, 1), 4)
    blocks = [
        ConvNormAct(shape[0], width, kernel=2 * stride + 1, stride=stride, pool=side >= 16),
        ConvNormAct(width, 2 * width, pool=True),
        Residual(ConvNormAct(2 * width, 2 * width), ConvNormAct(2 * width, 2 * width)),
        ConvNormAct(2 * width, 4 * width, pool=True),
        Residual(ConvNormAct(4 * width, 4 * width)),
        ConvNormAct(4 * width, 8 * width, kernel=1),
        GlobalPool(),
    ]
    return Backbone(blocks, split=4, feature_size=8 * width)


def make_parnet(width: int, streams: int, half: bool, shape: Shape) -> Backbone:
    """Return ParNet's CIFAR layout with `streams` streams and a stem of `width` channels, for `shape`.

    From 64 and 128 pixels up, one and two layers of the stem halve the resolution. With `half`, one more
    does, which needs a quarter of the computation.
    """
    downsamplings = min(max(min(shape[1:]) // 32, 1).bit_length() - 1, 2) + half
    multiple = 4 * 2**downsamplings
    if shape[1] % multiple or shape[2] % multiple:
        raise InputError(
            f"parnet's streams halve the image, so its sides must be multiples of {multiple}, "
            f"not {shape[1]}x{shape[2]}; set image_size"
        )
    return Backbone(
        blocks=parnet.make_layers(shape[0], width, streams, downsamplings),
        split=4,
        feature_size=4 * width,
        stem=3,
    )


BACKBONES: dict[str, Callable[[Shape], Backbone]] = {
    "convnet2": make_convnet2,
    **{f"resnet{6 * blocks + 2}": partial(make_cifar_resnet, blocks) for blocks in (2, 3, 4, 5)},
    "convnet4": make_convnet4,
    "resnet10": partial(make_imagenet_resnet, (1, 1, 1, 1), False),
    "resnet18": partial(make_imagenet_resnet, (2, 2, 2, 2), False),
    "resnet26-bottleneck": partial(make_imagenet_resnet, (2, 2, 2, 2), True),
    "resnet34": partial(make_imagenet_resnet, (3, 4, 6, 3), False),
    "resnet50": partial(make_imagenet_resnet, (3, 4, 6, 3), True),
    **{f"small{width}": partial(make_small, width) for width in (2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48)},
    **{f"parnet{width}": partial(make_parnet, width, 3, False) for width in (8, 16, 18, 32)},
}
MAX_WIDTH = 512
_WIDTH = r"([1-9]\d{0,3})"


def make_timm_backbone(name: str, input_size: int | None, weights: PretrainedWeights | None) -> Backbone:
    """Return the backbone timm/NAME. Its deep part is the last quarter of the blocks after the stem."""
    stages = timm_models.get_template(name, input_size).make_stages(weights)
    inner_count = max(len(stages) - 2, 0)
    return Backbone(stages, split=1 + inner_count * 3 // 4, feature_size=stages[-1].output_shape[0])


@cache
def count_parameters(name: str, shape: Shape, input_size: int | None = None) -> int:
    """Return the number of parameters of `make_backbone(name, shape, input_size)`."""
    if timm_models.is_timm_name(name):
        return sum(map(torch.numel, timm_models.get_template(name, input_size).stages.parameters()))
    with torch.random.fork_rng([]):
        return make_backbone(name, shape).parameter_count


def make_backbone(
    name: str, shape: Shape, input_size: int | None = None, weights: PretrainedWeights | None = None
) -> Backbone:
    """Return a new backbone called `name` for images of `shape` (channels, height, width).

    A timm backbone resizes them to `input_size`, and has `weights`. Without any, it is randomly initialized.
    """
    if timm_models.is_timm_name(name):
        return make_timm_backbone(name, input_size, weights)
    factory, group_counts = _parse_name(name)
    backbone = factory(shape)
    if not isinstance(backbone, Backbone):
        raise InputError(
            f"the backbone {name!r} returned a {type(backbone).__name__}; "
            "expected a function from an image shape to a Backbone"
        )
    if group_counts:
        group_filters(backbone.blocks, group_counts, name)
    nn.ModuleList(backbone.blocks).to(memory_format=torch.channels_last)
    return backbone


def check_name(name: str) -> None:
    """Raise InputError unless `name` is a built-in, installed or timm backbone."""
    if timm_models.is_timm_name(name):
        timm_models.get_model_config(name)
    else:
        _parse_name(name)


def get_installed_factory(name: str) -> Callable[[Shape], Backbone] | None:
    """Return the function that builds the backbone `name` if another package provides it, or else None."""
    if timm_models.is_timm_name(name):
        return None
    factory, _ = _parse_name(name)
    is_builtin = getattr(getattr(factory, "func", factory), "__module__", "") == __name__
    return None if is_builtin else factory


def _parse_name(name: str) -> tuple[Callable[[Shape], Backbone], list[int]]:
    """Return the factory and the filter group counts of a name such as small32-g4 or small32-g1.2.2.4.4."""
    grouped = re.fullmatch(rf"(.+)-g({_WIDTH}(\.{_WIDTH})*)", name)
    base, group_counts = (grouped[1], list(map(int, grouped[2].split(".")))) if grouped else (name, [])
    if base in BACKBONES:
        return BACKBONES[base], group_counts
    if family := re.fullmatch(rf"small{_WIDTH}|parnet{_WIDTH}(?:-s([123]))?(-half)?", base):
        if (width := int(family[1] or family[2])) > MAX_WIDTH:
            raise InputError(f"{name} has width {width}; the limit is {MAX_WIDTH}")
        if family[1]:
            return partial(make_small, width), group_counts
        return partial(make_parnet, width, int(family[3] or 3), bool(family[4])), group_counts
    if base in extensions.get_entry_point_names("backbones"):
        return extensions.load("backbones", base), group_counts
    raise make_unknown_name_error(
        "backbone", name, [*BACKBONES, *extensions.get_entry_point_names("backbones")]
    )
