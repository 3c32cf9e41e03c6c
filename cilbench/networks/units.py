"""The layers and blocks that the built-in backbones are made of."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FusableModule(nn.Module):
    """A module with a smaller equivalent for inference, which replaces it when it is frozen."""

    def fuse(self) -> nn.Module:
        """Return a new module that computes what this one does in evaluation mode."""
        raise NotImplementedError


class ConvNormAct(nn.Module):
    """Convolution, 2x2 max pooling if `pool`, BatchNorm, an optional shortcut, and ReLU if `relu`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 3,
        stride: int = 1,
        bias: bool = False,
        pool: bool = False,
        relu: bool = True,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel, stride, (kernel - 1) // 2, groups=groups, bias=bias
        )
        self.norm = nn.BatchNorm2d(out_channels)
        self.pool, self.relu = pool, relu

    def forward(self, feature_maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        feature_maps = self.conv(feature_maps)
        feature_maps = self.norm(F.max_pool2d(feature_maps, 2) if self.pool else feature_maps)
        feature_maps = feature_maps if shortcut is None else feature_maps.add_(shortcut)
        return feature_maps.relu_() if self.relu else feature_maps


def is_plain_layer(module: nn.Module) -> bool:
    """Return whether `module` is a `ConvNormAct` without replaced parts or forward hooks."""
    if (
        type(module) is not ConvNormAct
        or type(module.conv) is not nn.Conv2d
        or type(module.norm) is not nn.BatchNorm2d
    ):
        return False
    has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    return not has_hooks and module.norm.affine and module.norm.track_running_stats


def compute_scale_and_shift(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the scale and shift, (channels,), of a `ConvNormAct`'s bias and BatchNorm at inference."""
    conv, norm = layer.conv, layer.norm
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    return scale, norm.bias + scale * ((0 if conv.bias is None else conv.bias) - norm.running_mean)


class BasicBlock(nn.Module):
    """The CIFAR block of He et al. (2016), whose downsampling shortcut has no parameters."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.first = ConvNormAct(in_channels, out_channels, stride=2 if self.added_channels else 1)
        self.second = ConvNormAct(out_channels, out_channels)

    def forward(self, feature_maps: Tensor) -> Tensor:
        shortcut = feature_maps
        if self.added_channels:
            # Every other pixel. Unlike slicing, pooling keeps the gradient channels-last.
            halved = F.avg_pool2d(feature_maps, kernel_size=1, stride=2)
            shortcut = F.pad(halved, (0, 0, 0, 0, 0, self.added_channels))
        return self.second(self.first(feature_maps), shortcut)


class ProjectedBlock(nn.Module):
    """The ImageNet block of He et al. (2016), basic or bottleneck, laid out as in torchvision."""

    def __init__(self, in_channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            units = [
                ConvNormAct(in_channels, width, 1),
                ConvNormAct(width, width, 3, stride),
                ConvNormAct(width, self.outputs, 1),
            ]
        else:
            units = [ConvNormAct(in_channels, width, 3, stride), ConvNormAct(width, width)]
        self.units = nn.ModuleList(units)
        needs_projection = stride > 1 or in_channels != self.outputs
        self.shortcut = (
            ConvNormAct(in_channels, self.outputs, 1, stride, relu=False)
            if needs_projection
            else nn.Identity()
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        shortcut = self.shortcut(feature_maps)
        *inner, last = self.units
        for unit in inner:
            feature_maps = unit(feature_maps)
        return last(feature_maps, shortcut)


class Residual(nn.Sequential):
    """Adds its input to the output of its layers."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps + super().forward(feature_maps)


class GlobalPool(nn.Module):
    """Averages feature maps, (N, channels, height, width), to fp32 features, (N, channels)."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Averaging over the flattened positions keeps the gradient channels-last.
        return feature_maps.permute(0, 2, 3, 1).flatten(1, 2).mean(1, dtype=torch.float32)
