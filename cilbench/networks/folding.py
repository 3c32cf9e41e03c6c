"""Fast copies of frozen layers: BatchNorm folded in, weights cast once, activations fused."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.units import FusableModule, compute_scale_and_shift, is_plain_layer
from cilbench.runtime.device import has_onednn


def fuse_for_inference[AnyModule: nn.Module](module: AnyModule, dtype: torch.dtype) -> AnyModule:
    """Return a frozen copy of `module` in evaluation mode, with its convolutions in `dtype`.

    Gradients still pass through it to its input.
    """
    # deepcopy takes what its memo already holds in place of the original.
    memo: dict[int, Any] = {
        id(layer): FusedConvAct(layer, dtype) for layer in module.modules() if is_plain_layer(layer)
    }
    memo |= {id(part): part.fuse() for part in module.modules() if isinstance(part, FusableModule)}
    return copy.deepcopy(module, memo).requires_grad_(False).eval()


def fuse_in_place(module: nn.Module, dtype: torch.dtype) -> None:
    """Replace the layers inside `module` as `fuse_for_inference` does, without copying the rest."""
    for name, child in module.named_children():
        if isinstance(child, FusableModule):
            setattr(module, name, child.fuse())
        elif is_plain_layer(child):
            setattr(module, name, FusedConvAct(child, dtype))
        else:
            fuse_in_place(child, dtype)


class FusedConvAct(nn.Module):
    """Computes what the `ConvNormAct` `layer` does in evaluation mode, with constant weights of `dtype`."""

    @torch.no_grad()
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        conv, (scale, shift) = layer.conv, compute_scale_and_shift(layer)
        self.pool, self.relu, self.sign = layer.pool, layer.relu, None
        if layer.pool and (scale < 0).any():
            # Pooling comes before BatchNorm, and a maximum commutes with positive scales only.
            self.sign = scale.sign().to(dtype)[:, None, None]
            scale = scale.abs()
        self.weight = (conv.weight * scale[:, None, None, None]).to(dtype, memory_format=torch.channels_last)
        self.shift = shift.to(dtype)
        self.geometry = list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups
        has_cudnn = self.weight.is_cuda and torch.version.cuda is not None and conv.groups == 1
        self.can_fuse = layer.relu and (has_onednn(dtype) if self.weight.is_cpu else has_cudnn)

    def forward(self, feature_maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        feature_maps = feature_maps.to(self.weight.dtype)
        if self.can_fuse and self.sign is None and not feature_maps.requires_grad:
            if shortcut is None:
                feature_maps = self._convolve_relu(feature_maps)
                return _max_pool(feature_maps) if self.pool else feature_maps
            if not self.pool and min(shortcut.shape[2:]) > 1:  # torch 2.11 fails on 1x1 maps.
                return self._convolve_add_relu(feature_maps, shortcut.to(feature_maps.dtype))
        padding, stride, dilation, groups = self.geometry
        shift = self.shift if self.sign is None else None
        feature_maps = F.conv2d(feature_maps, self.weight, shift, stride, padding, dilation, groups)
        if self.pool:
            feature_maps = _max_pool(feature_maps)
        if self.sign is not None:
            feature_maps = torch.addcmul(self.shift[:, None, None], feature_maps, self.sign)
        feature_maps = feature_maps if shortcut is None else feature_maps.add_(shortcut)
        return feature_maps.relu_() if self.relu else feature_maps

    def _convolve_relu(self, feature_maps: Tensor) -> Tensor:
        """Run one fused kernel, which has no gradient."""
        weight, (padding, stride, dilation, groups) = self.weight, self.geometry
        if feature_maps.is_cpu:
            return torch.ops.mkldnn._convolution_pointwise(
                feature_maps, weight, self.shift, padding, stride, dilation, groups, "relu", [], ""
            )
        return torch.ops.aten.cudnn_convolution_relu(
            feature_maps, weight, self.shift, stride, padding, dilation, groups
        )

    def _convolve_add_relu(self, inputs: Tensor, shortcut: Tensor) -> Tensor:
        weight, shift, (padding, stride, dilation, groups) = self.weight, self.shift, self.geometry
        if inputs.is_cpu:
            return torch.ops.mkldnn._convolution_pointwise.binary(
                inputs,
                shortcut,
                weight,
                shift,
                padding,
                stride,
                dilation,
                groups,
                "add",
                None,
                "relu",
                [],
                "",
            )
        return torch.ops.aten.cudnn_convolution_add_relu(
            inputs, weight, shortcut, 1, shift, stride, padding, dilation, groups
        )


def _max_pool(feature_maps: Tensor) -> Tensor:
    if feature_maps.requires_grad or not feature_maps.is_cpu:
        return F.max_pool2d(feature_maps, 2)
    # The CPU kernel writes a 64-bit index for every output, which only a backward pass needs.
    rows = torch.maximum(feature_maps[:, :, :-1:2], feature_maps[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
