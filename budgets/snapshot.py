"""Stored state: pickled attributes, with the storage of their tensors and arrays kept separately."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import quantization
from .ledger import Ledger
from .pretrained_weights import PretrainedWeights


@dataclass(kw_only=True)
class Snapshot:
    """A strategy's state at a task boundary, as `meter.measure` returns it."""

    names: list[str]
    """Of the attributes, in the order of `pickles`."""
    pickles: bytes = b""
    blocks: list[Tensor] = field(default_factory=list)
    """Raw bytes, each stored once however many arrays read or copy them."""
    constants: list[Any] = field(default_factory=list)
    """Shapes, strides and element types."""
    pretrained: PretrainedWeights | None = None
    """The checkpoint to which `pickles` refer for its unchanged tensors, if they refer to any."""
    ledger: Ledger = field(default_factory=list)

    def restore(self, owner: object = None) -> dict[str, Any]:
        """Return new copies of the attributes by name, in which `owner` replaces their former owner."""
        reader = _Reader(self, owner)
        return {name: reader.load() for name in self.names}


class _Reader(pickle.Unpickler):
    def __init__(self, snapshot: Snapshot, owner: object) -> None:
        super().__init__(io.BytesIO(snapshot.pickles))
        self.snapshot, self.owner = snapshot, owner
        self.load_pretrained = snapshot.pretrained and snapshot.pretrained.make_loader()

    def persistent_load(self, reference: str) -> Any:
        kind, _, index = reference.partition(" ")
        if kind == "owner":
            return self.owner
        if kind == "pretrained" and self.load_pretrained:
            return self.load_pretrained(index)
        return (self.snapshot.blocks if kind == "block" else self.snapshot.constants)[int(index)]


def rebuild_tensor(block: Tensor, layout: tuple, attributes: dict[str, Any]) -> Tensor:
    """Return the tensor or parameter that views the uint8 `block` as `layout` says, with `attributes`."""
    dtype, offset, shape, stride, is_parameter, requires_grad = layout
    tensor = torch.empty(0, dtype=dtype, device=block.device)
    tensor.set_(block.untyped_storage(), offset, shape, stride)
    tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def rebuild_weights(block: Tensor, layout: tuple, attributes: dict[str, Any]) -> Tensor:
    """Return the fp32 parameter that `block` encodes as `layout` says, with `attributes`."""
    weight_type, shape, stride, requires_grad = layout
    values = torch.empty_strided(shape, stride, device=block.device)
    parameter = nn.Parameter(values.copy_(quantization.decode(block, weight_type, shape)), requires_grad)
    vars(parameter).update(attributes)
    return parameter


def rebuild_pretrained(values: Tensor, block: Tensor, layout: tuple, attributes: dict[str, Any]) -> Tensor:
    """Return the checkpoint's `values` as `layout` says, with `attributes`, on the device of `block`."""
    stride, is_parameter, requires_grad = layout
    if (values.device, values.stride()) != (block.device, stride):
        values = torch.empty_strided(values.shape, stride, dtype=values.dtype, device=block.device).copy_(
            values
        )
    tensor = nn.Parameter(values, requires_grad) if is_parameter else values.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def rebuild_array(block: Tensor, layout: tuple) -> np.ndarray:
    """Return the array that views the uint8 `block` as `layout` says."""
    dtype, offset, shape, strides = layout
    return np.ndarray(shape, dtype, block.numpy(), offset, strides)


def copy_block(block: Tensor) -> Tensor:
    """Return a copy of `block`, so that restored tensors never write to the snapshot."""
    return block.clone()
