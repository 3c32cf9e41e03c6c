"""Masking a backbone's channels, and removing the masked ones."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.errors import InputError
from cilbench.networks.folding import FusedConvAct
from cilbench.networks.units import BasicBlock, ConvNormAct, GlobalPool, ProjectedBlock, Residual


class Connection(NamedTuple):
    """A convolution layer, with the indices of the channel groups that it reads and writes."""

    layer: Any
    input_group: int
    output_group: int


def find_conv_layers(blocks: nn.Module) -> list[Any]:
    """Return every `ConvNormAct` in `blocks`, fused or not, in order."""
    return [module for module in blocks.modules() if isinstance(module, ConvNormAct | FusedConvAct)]


class ChannelDependencyGraph:
    """The groups of channels in `blocks` that must be pruned alike, such as the terms of a residual sum.

    Group 0 is the input. In the methods, `start` is the index of the first block to include.

    Raises:
        InputError: If `blocks` has a layer that cannot be pruned.
    """

    def __init__(self, blocks: nn.Sequential) -> None:
        self.group_sizes = [find_conv_layers(blocks)[0].conv.in_channels]
        self.block_inputs = [0]
        """The group that enters each block, and last the group that leaves the last block."""
        self._groups: dict[nn.Module, tuple[int, int]] = {}
        for block in blocks:
            self.block_inputs.append(self._trace(block, self.block_inputs[-1]))
        self.blocks = blocks

    def _trace(self, module: nn.Module, input_group: int, output_group: int | None = None) -> int:
        """Record the layers of `module`, and return its output group, which is new unless it is given."""
        if isinstance(module, ConvNormAct) and module.conv.groups == 1:
            if output_group is None:
                output_group = len(self.group_sizes)
                self.group_sizes.append(module.conv.out_channels)
            self._groups[module] = input_group, output_group
            return output_group
        if isinstance(module, nn.MaxPool2d | GlobalPool | nn.Identity):
            return input_group
        if isinstance(module, BasicBlock):
            shortcut_group = None if module.added_channels else input_group
            output_group = self._trace_sequence([module.first, module.second], input_group, shortcut_group)
            self._groups[module] = input_group, output_group
            return output_group
        if isinstance(module, ProjectedBlock):
            return self._trace_sequence(
                list(module.units), input_group, self._trace(module.shortcut, input_group)
            )
        if type(module) in (nn.Sequential, Residual):
            shortcut_group = input_group if isinstance(module, Residual) else None
            return self._trace_sequence(list(module.children()), input_group, shortcut_group)
        name = "grouped convolution" if isinstance(module, ConvNormAct) else f"{type(module).__name__} layer"
        raise InputError(
            f"a {name} cannot be pruned; expected an ungrouped small, convnet or resnet backbone"
        )

    def _trace_sequence(
        self, modules: Sequence[nn.Module], input_group: int, output_group: int | None
    ) -> int:
        for module in modules[:-1]:
            input_group = self._trace(module, input_group)
        return self._trace(modules[-1], input_group, output_group)

    def get_connections(self, start: int = 0) -> list[Connection]:
        """Return each convolution layer with its groups, in order."""
        layers = find_conv_layers(self.blocks[start:])
        return [Connection(layer, self._groups[layer][0], self._groups[layer][1]) for layer in layers]

    def get_layer_masks(self, masks: Sequence[Tensor], start: int = 0) -> list[Tensor]:
        """Return the mask of each convolution layer's output, from `masks`, which has one for each group."""
        return [masks[connection.output_group] for connection in self.get_connections(start)]

    def count_filter_weights(self, counts: Sequence[Any], start: int = 0) -> Any:
        """Return the number of convolution weights if each group keeps `counts[group]` channels."""
        return sum(
            layer.conv.weight[0, 0].numel() * counts[input_group] * counts[output_group]
            for layer, input_group, output_group in self.get_connections(start)
        )

    def count_pruned_bytes(self, counts: Sequence[int], start: int = 0) -> int:
        """Return the fp32 bytes of the pruned blocks if each group keeps `counts[group]` channels."""
        size = 4 * self.count_filter_weights(counts, start)
        for layer, _, output_group in self.get_connections(start):
            # BatchNorm has four vectors and a counter.
            size += 4 * counts[output_group] * (4 + (layer.conv.bias is not None)) + 8
        padding_blocks = _find_padding_blocks(self.blocks[start:])
        return size + sum(2 * counts[self._groups[block][1]] for block in padding_blocks)

    @torch.no_grad()
    def prune(self, masks: Sequence[Tensor], start: int = 0) -> nn.Sequential:
        """Return smaller copies of the blocks that compute what those do under the groups' `masks`."""
        memo: dict[int, Any] = {
            id(layer): _prune_layer(layer, masks[input_group], masks[output_group])
            for layer, input_group, output_group in self.get_connections(start)
        }
        for block in _find_padding_blocks(self.blocks[start:]):
            input_mask, output_mask = (masks[group] for group in self._groups[block])
            memo[id(block)] = MappedBlock(
                memo[id(block.first)], memo[id(block.second)], input_mask, output_mask
            )
        return nn.Sequential(*copy.deepcopy(list(self.blocks[start:]), memo))


def _find_padding_blocks(blocks: nn.Module) -> list[BasicBlock]:
    return [block for block in blocks.modules() if isinstance(block, BasicBlock) and block.added_channels]


def _prune_layer(layer: ConvNormAct, input_mask: Tensor, output_mask: Tensor) -> ConvNormAct:
    pruned: Any = copy.deepcopy(layer)
    pruned.conv.in_channels = int(input_mask.sum())
    pruned.conv.out_channels = pruned.norm.num_features = int(output_mask.sum())
    for tensor in (*pruned.parameters(), pruned.norm.running_mean, pruned.norm.running_var):
        kept = tensor[output_mask]
        tensor.data = kept[:, input_mask].clone(memory_format=torch.channels_last) if kept.ndim == 4 else kept
    return pruned


class MappedBlock(nn.Module):
    """A pruned downsampling `BasicBlock`. Its shortcut needs an index map, since both ends lost channels."""

    sources: Tensor
    """For each output channel, 1 plus the index of its input channel, or 0 for padding."""

    def __init__(
        self, first: ConvNormAct, second: ConvNormAct, input_mask: Tensor, output_mask: Tensor
    ) -> None:
        super().__init__()
        self.first, self.second = first, second
        indices = F.pad(input_mask.cumsum(0) * input_mask, (0, len(output_mask) - len(input_mask)))
        self.register_buffer("sources", indices[output_mask].short())

    def forward(self, feature_maps: Tensor) -> Tensor:
        padded = F.pad(F.avg_pool2d(feature_maps, kernel_size=1, stride=2).permute(0, 2, 3, 1), (1, 0))
        return self.second(self.first(feature_maps), padded[..., self.sources.long()].permute(0, 3, 1, 2))


def apply_gate(feature_maps: Tensor, gate: Tensor) -> Tensor:
    """Return `feature_maps`, (N, channels, height, width), multiplied by `gate`, (channels,)."""
    return feature_maps * gate.to(feature_maps.dtype)[:, None, None]


@contextmanager
def apply_channel_masks(blocks: nn.Module, gates: Sequence[Tensor]) -> Iterator[None]:
    """Multiply the output of each convolution layer in `blocks` by its entry of `gates` during the body."""

    # The mask follows BatchNorm, whose shift would otherwise pass through.
    def mask_output(gate: Tensor, layer: nn.Module, inputs: Any, feature_maps: Tensor) -> Tensor:
        return apply_gate(feature_maps, gate)

    with ExitStack() as hooks:
        for layer, gate in zip(find_conv_layers(blocks), gates, strict=True):
            hooks.enter_context(layer.register_forward_hook(partial(mask_output, gate)))
        yield
