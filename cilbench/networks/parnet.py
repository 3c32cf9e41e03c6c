"""The layers of ParNet (Goyal et al., 2022): parallel streams at three resolutions, 12 layers deep."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.units import ConvNormAct, FusableModule, GlobalPool, compute_scale_and_shift

DEPTH = 12


class ParallelConvolutions(FusableModule):
    """A 3x3 and a 1x1 convolution, each with BatchNorm, added up. At stride 2 the 1x1 follows pooling."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, groups: int) -> None:
        super().__init__()
        self.wide = ConvNormAct(in_channels, out_channels, 3, stride, relu=False, groups=groups)
        self.narrow = ConvNormAct(in_channels, out_channels, 1, relu=False, groups=groups)
        self.stride = stride

    def forward(self, feature_maps: Tensor) -> Tensor:
        return self.wide(
            feature_maps, self.narrow(F.avg_pool2d(feature_maps, 2) if self.stride == 2 else feature_maps)
        )

    @torch.no_grad()
    def fuse(self) -> nn.Conv2d:
        """Return one convolution that computes what both do in evaluation mode."""
        (wide_scale, wide_shift), (scale, shift) = (
            compute_scale_and_shift(self.wide),
            compute_scale_and_shift(self.narrow),
        )
        wide, end = self.wide.conv, 1 + self.stride
        weight = wide.weight * wide_scale[:, None, None, None]
        # The pooled window covers the kernel's four lower right taps.
        weight[..., 1:end, 1:end] += self.narrow.conv.weight * scale[:, None, None, None] / self.stride**2
        # On the meta device, so that no random numbers are drawn.
        conv = nn.Conv2d(wide.in_channels, len(weight), 3, self.stride, 1, groups=wide.groups, device="meta")
        conv.weight, conv.bias = nn.Parameter(weight), nn.Parameter(wide_shift + shift)
        return conv


class SqueezeExcite(nn.Module):
    """Maps feature maps to gates from 0 to 1, (N, out_channels, 1, 1), through their spatial mean."""

    def __init__(self, in_channels: int, out_channels: int, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, groups=groups, bias=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        # A sum, since a mean's backward pass writes a whole map of quotients.
        return self.conv(
            feature_maps.sum((2, 3), keepdim=True) / (feature_maps.shape[2] * feature_maps.shape[3])
        ).sigmoid()


class Block(nn.Module):
    """A block of `width` channels that keeps the shape. Its gate has a global receptive field."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = ParallelConvolutions(width, width, 1, 1)
        self.norm, self.gate = nn.BatchNorm2d(width), SqueezeExcite(width, width)

    def forward(self, feature_maps: Tensor) -> Tensor:
        skip = self.norm(feature_maps)
        return F.silu(torch.addcmul(self.convolutions(feature_maps), skip, self.gate(skip)))


class Downsample(nn.Module):
    """Changes the number of channels, and divides the resolution by `stride`."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 2, groups: int = 1) -> None:
        super().__init__()
        self.convolutions = ParallelConvolutions(in_channels, out_channels, stride, groups)
        self.gate = SqueezeExcite(in_channels, out_channels, groups)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return F.silu(self.convolutions(feature_maps) * (2 * self.gate(feature_maps)))


class Fusion(nn.Module):
    """Merges the concatenated feature maps of two streams, each of `width` channels."""

    def __init__(self, width: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm, self.down = (
            nn.BatchNorm2d(2 * width),
            Downsample(2 * width, out_channels, stride, groups=2),
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        return _interleave_halves(self.down(_interleave_halves(self.norm(feature_maps))))


def _interleave_halves(feature_maps: Tensor) -> Tensor:
    """Alternate the channels of the two halves, keeping the channels-last memory format."""
    return (
        feature_maps.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(3, 4).flatten(3).permute(0, 3, 1, 2)
    )


def _make_blocks(width: int, count: int) -> list[nn.Module]:
    return [Block(width) for _ in range(count)]


class Streams(nn.Module):
    """Layers 4 to 9: `count` streams (2 or 3) on `width` channels, of which the first two are merged."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.first = nn.Sequential(*_make_blocks(width, 3), Downsample(width, 2 * width))
        self.halve, self.second = Downsample(width, 2 * width), nn.Sequential(*_make_blocks(2 * width, 4))
        self.third = (
            nn.Sequential(Downsample(2 * width, 4 * width), *_make_blocks(4 * width, 4))
            if count == 3
            else None
        )
        self.fusion = Fusion(2 * width, 4 * width, stride=2)

    def forward(self, feature_maps: Tensor) -> Tensor:
        halved = self.halve(feature_maps)
        fused = self.fusion(torch.cat([self.first(feature_maps), self.second(halved)], dim=1))
        return fused if self.third is None else torch.cat([fused, self.third(halved)], dim=1)


def make_tail(in_channels: int, feature_size: int) -> list[nn.Module]:
    """Return the last 1x1 convolution, from `in_channels` to `feature_size`, and the global pooling."""
    return [nn.Sequential(ConvNormAct(in_channels, feature_size, 1, relu=False), nn.SiLU()), GlobalPool()]


def make_stream(in_channels: int, width: int, downsamplings: int, layer_count: int) -> list[nn.Module]:
    """Return `layer_count` layers of `width` channels, whose first `downsamplings` halve the resolution."""
    downsampling_layers = [
        Downsample(width if index else in_channels, width, 2 if downsamplings else 1)
        for index in range(downsamplings or 1)
    ]
    return [*downsampling_layers, *_make_blocks(width, layer_count - len(downsampling_layers))]


def make_layers(channels: int, width: int, streams: int, stem_downsamplings: int) -> list[nn.Module]:
    """Return the blocks for images of `channels`: a stem, `streams` streams, a tenth layer and a tail.

    The stem has three layers of `width` channels, whose first `stem_downsamplings` halve the resolution.
    """
    stem = make_stream(channels, width, stem_downsamplings, 3)
    middle = Streams(width, streams) if streams > 1 else nn.Sequential(*make_stream(width, 4 * width, 2, 6))
    tenth = Fusion(4 * width, 4 * width, stride=1) if streams == 3 else Block(4 * width)
    return [*stem, middle, tenth, *make_tail(4 * width, 4 * width)]
